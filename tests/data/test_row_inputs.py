"""Validation of offset, trials, censored and clusters, and their path to a result."""

from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jspikeslab as jss
from jspikeslab.data.batches import read_batch
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.data.row_inputs import RowInputs
from tests.helpers.synthetic_posteriors import simulate_regression

N, P = 60, 4
X, y = simulate_regression(N, P, beta=(0.4, -0.3))
OFFSET = np.linspace(-5, 5, N)
ENUMERATED_PRIOR = jss.SpikeSlab(jss.IIDBernoulli(P, 0.3), slab=dist.Normal(0.0, 1.0))


def test_inputs_of_dropped_rows_are_neither_validated_nor_retained():
    inputs = RowInputs(offset=[0.5, np.nan, 1, 2], clusters=[" a", None, 2.0, "2"])
    rows = prepare_dataset(X[:4], [1, None, 0, 3], row_inputs=inputs).row_inputs
    assert rows.offset.tolist() == [0.5, 1, 2] and rows.clusters.tolist() == ["a", "2", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": OFFSET[1:]}, "offset must have one value per row of X, got 59 values for 60"),
        ({"offset": np.r_[0, np.nan, OFFSET[2:]]}, "offset must be finite, got nan in row 1"),
        ({"offset": np.r_[-np.inf, OFFSET[1:]]}, "offset is infinite in row 0"),
        ({"offset": y}, "y - offset is constant"),
        ({"offset": pd.Series(OFFSET)[::-1]}, "y and offset have the same labels in different"),
        ({"clusters": ["a", None] * 30}, "clusters must be a label, got '' in row 1"),
        ({"trials": 5}, "trials cannot be combined with family='gaussian'"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        jss.fit(X, pd.Series(y), **options)


def test_batch_inputs_are_shared_or_split():
    inputs = RowInputs(offset=np.stack([OFFSET, -OFFSET]), trials=3, clusters=list("ab") * 30)
    entries = read_batch(X, [y, y], 0, inputs).row_inputs
    assert entries.offset[1][0] == 5 and entries.trials[1] == 3 and len(entries.clusters[1]) == N
    with pytest.raises(ValueError, match="got 2 vectors for 3 data sets"):
        read_batch(X, [y, y, y], 0, inputs)


def test_gaussian_offset_shifts_response_and_predictions(tmp_path):
    expected = jss.fit(X, y, ENUMERATED_PRIOR)
    post = jss.fit_many(X, [y, y + OFFSET], ENUMERATED_PRIOR, offset=[0 * y, OFFSET], seed=[1, 0])[
        1
    ]
    post.save(tmp_path / "fit.npz", include_data=True)
    post = jss.load(tmp_path / "fit.npz")
    np.testing.assert_allclose(post.pip, expected.pip, rtol=1e-9)
    np.testing.assert_allclose(post.predict(X, offset=OFFSET), expected.predict(X) + OFFSET)
    np.testing.assert_allclose(
        post.predict_interval(X, offset=100), expected.predict_interval(X) + 100, atol=0.1
    )
    actual_means, expected_means = (
        result.to_arviz()["log_likelihood"]["y"].values.mean((0, 1)) for result in (post, expected)
    )
    np.testing.assert_allclose(actual_means, expected_means, atol=0.05)
    with pytest.raises(ValueError, match="offset is required"):
        post.predict(X)
    with pytest.raises(ValueError, match="the fit had no offset"):
        expected.predict(X, offset=0)


def test_extra_draws_are_saved_and_exported(tmp_path):
    post = jss.fit(X, y, ENUMERATED_PRIOR)
    values = np.random.default_rng(0).random(post.samples.shape)
    post.samples = replace(post.samples, extras={"df": values, "effects": values[..., None]})
    post.save(tmp_path / "fit.npz")
    post = jss.load(tmp_path / "fit.npz")
    np.testing.assert_array_equal(post.draws("df"), values)
    np.testing.assert_array_equal(post.to_arviz()["posterior"]["df"], values)
    assert post.samples.extras["effects"].shape == (*values.shape, 1)
