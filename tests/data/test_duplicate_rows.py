"""Duplicate rows raise an error only where they would let a model interpolate the noise."""

from itertools import product

import jax
import numpy as np
import pytest

import jspikeslab as jss
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.data.duplicate_rows import check_duplicate_rows
from jspikeslab.families.registry import get_family


def simulate_bootstrap(n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    y = 2 * X[:, 0] - X[:, 1] + rng.normal(size=n)
    rows = rng.integers(n, size=n)
    return X[rows], y[rows], rows


@pytest.mark.parametrize("fit", [jss.fit, jss.fit_penalized])
@pytest.mark.parametrize("p", [24, 200])
def test_wide_bootstrap_resample_raises_with_the_duplicate_row_indices(fit, p):
    X, y, rows = simulate_bootstrap(40, p)
    y[0] = np.nan  # so that the message must count rows in the user's table
    X[rows == rows[5], 3] = np.nan
    index = next(i for i in range(2, 40) if rows[i] in rows[1:i])
    original = 1 + rows[1:].tolist().index(rows[index])
    duplicate_count = 39 - len(set(rows[1:]))
    with pytest.raises(
        ValueError,
        match=rf"{duplicate_count} of the 39 rows duplicate.*\(row {index} = row {original},",
    ):
        fit(X, y)


def test_sample_rejects_a_concrete_bootstrap_resample():
    X, y, _ = simulate_bootstrap(40, 200)
    with pytest.raises(ValueError, match="rows duplicate an earlier row"):
        jss.sample(jax.random.key(0), X, y)


@pytest.mark.parametrize("fit_many", [jss.fit_many, jss.fit_penalized_many])
def test_batch_reports_bootstrap_resamples_as_failed(fit_many):
    X, y, _ = simulate_bootstrap(40, 200)
    with pytest.warns(UserWarning, match="2 of 2 data sets failed"):
        assert "Drop the duplicate rows" in fit_many(X, np.stack([y, -y]))[1].reason


def test_duplicates_that_cannot_be_interpolated_are_accepted():
    X, y, rows = simulate_bootstrap(40, 200)
    rng = np.random.default_rng(1)
    factorial = np.tile(list(product([0, 1], repeat=3)), (5, 1))
    distinct = np.unique(rows, return_index=True)[1]
    one_duplicate = [*distinct, distinct[0]]
    datasets = [
        prepare_dataset(*simulate_bootstrap(200, 20)[:2]),  # tall
        prepare_dataset(X, np.round(y + rng.normal(size=40))),  # replicates with independent noise
        prepare_dataset(rng.normal(size=(40, 200)), np.round(y)),  # ties in y only
        prepare_dataset(X[one_duplicate], y[one_duplicate]),
        prepare_dataset(X, y > 0, family=get_family("binomial")),
        prepare_dataset(factorial, factorial @ [1, 2, 0]),
        prepare_dataset({"site": list("abc") * 30}, [1, 2, 4] * 30),
    ]
    assert [check_duplicate_rows(dataset) for dataset in datasets] == [None] * len(datasets)
