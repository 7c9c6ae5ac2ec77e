"""Saved results and pickled estimators contain no row-level data unless it is requested."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jspikeslab as jss
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.missing.imputation import Imputations
from jspikeslab.posterior import correlations
from jspikeslab.sklearn import SpikeSlabRegressor
from tests.helpers.synthetic_posteriors import (
    build_posterior,
    sample_exact_posterior,
    simulate_regression,
)

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
N = 61  # no other axis has this length, so it identifies row-level arrays


def save_and_load(post, directory, **options):
    post.save(directory / "fit.npz", **options)
    return jss.load(directory / "fit.npz")


def read_arrays(post, directory):
    post.save(directory / "fit.npz")
    with np.load(directory / "fit.npz") as archive:
        return dict(archive)


def assert_bytes_absent(values, content):
    assert not any(value.tobytes() in content for value in values[np.isfinite(values)])


def list_sets(post, *arguments):
    return [
        (credible_set.names, credible_set.coverage, credible_set.purity)
        for credible_set in post.credible_sets(*arguments)
    ]


def make_wide_posterior(rows=slice(None)):
    """Return 40 x 120 data in blocks of 4 correlated columns, with a signal in two blocks."""
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(40, 30)), 4, axis=1) + 0.5 * rng.normal(size=(40, 120))
    xi = rng.random((2000, 120)) < np.where(np.arange(120) < 16, 0.01, 0.0005)
    for start in (0, 8):
        xi[np.arange(2000), start + rng.integers(4, size=2000)] = True
    return X, build_posterior(prepare_dataset(X[rows], X[rows, 0] + X[rows, 8]), xi)


@pytest.fixture(scope="module")
def incomplete_fit():
    X, y = simulate_regression(N)
    X[:, 2] = X[:, 0] + 0.05 * X[:, 2]
    weights = np.random.default_rng(1).uniform(0.5, 2, N)
    post = sample_exact_posterior(X, y, weights=weights, draw_count=400)
    rows, columns = np.array([3, 9, 9]), np.array([0, 0, 4])
    imputed = Imputations(rows, columns, X[rows, columns] + np.linspace(-0.1, 0.1, 8)[:, None])
    X[rows, columns] = np.nan
    return X, y, weights, replace(post, training=replace(post.training, X=X), imputed=imputed)


def test_default_file_contains_no_row_level_value(incomplete_fit, tmp_path):
    X, y, weights, post = incomplete_fit
    assert not any(N in array.shape for array in read_arrays(post, tmp_path).values())
    for values in (X, y, weights, post.imputed.values):
        assert_bytes_absent(values, (tmp_path / "fit.npz").read_bytes())


def test_predictions_and_sets_are_unchanged_without_rows(incomplete_fit, tmp_path):
    X, _, weights, post = incomplete_fit
    loaded = save_and_load(save_and_load(post, tmp_path), tmp_path)
    assert repr(loaded) == repr(post) and loaded.missing == {"x0": 2, "x4": 1}
    assert ("x0", "x2") in [tuple(sorted(names)) for names, *_ in list_sets(loaded)]
    for arguments in [(0.95, 0.5), (0.5, 0.9), (0.999, 0.0)]:
        assert list_sets(loaded, *arguments) == list_sets(post, *arguments)
    pd.testing.assert_frame_equal(loaded.summary(), post.summary())
    np.testing.assert_array_equal(loaded.predict(X), post.predict(X))
    np.testing.assert_array_equal(
        loaded.predict_interval(X, weights=weights), post.predict_interval(X, weights=weights)
    )
    with pytest.raises(ValueError, match="weights is required after a weighted fit"):
        loaded.predict_interval(X)
    assert list(loaded.to_arviz().children) == ["posterior"]


def test_operations_that_require_rows_name_include_data(incomplete_fit, tmp_path):
    X, *_, post = incomplete_fit
    loaded = save_and_load(post, tmp_path)
    for call in (
        lambda post: post.impute(X),
        lambda post: post.to_arviz(log_likelihood=True),
        lambda post: post.save(tmp_path / "copy.npz", include_data=True),
    ):
        with pytest.raises(ValueError, match=r"include_data=True \(--include-data"):
            call(loaded)
    loaded = save_and_load(post, tmp_path, include_data=True)
    np.testing.assert_array_equal(loaded.impute(X, 3), post.impute(X, 3))
    assert loaded.to_arviz().identical(post.to_arviz())


def test_wide_file_is_invariant_to_row_order(tmp_path):
    (X, post), (_, permuted) = make_wide_posterior(), make_wide_posterior(slice(None, None, -1))
    first, second = read_arrays(post, tmp_path), read_arrays(permuted, tmp_path)
    for name in first.keys() - {"jspikeslab"}:  # the sign of a factor loading is arbitrary
        np.testing.assert_allclose(np.abs(first[name]), np.abs(second[name]), atol=1e-9)
    assert len(first["row_model/loadings"]) < len(X)


def test_only_neighbors_of_seeds_are_stored_above_max_dense_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(correlations, "MAX_DENSE_COLUMNS", 8)
    _, post = make_wide_posterior()
    loaded = save_and_load(post, tmp_path)
    assert loaded.training.correlations.values.min() > 0.48 and len(list_sets(post)) == 2
    assert list_sets(loaded) == list_sets(post)
    with pytest.raises(ValueError, match=r"min_purity=0\.2, which is below 0\.5.*include_data"):
        loaded.credible_sets(min_purity=0.2)


@pytest.mark.parametrize("rare_level", ["a", "z"], ids=["reference", "dummy"])
def test_single_row_level_does_not_disclose_its_covariates(rare_level, tmp_path):
    X, y = simulate_regression(N, 3)
    site = np.where(np.arange(N) == 7, rare_level, np.resize(["m", "n"], N))
    dataset = prepare_dataset(pd.DataFrame(X).assign(site=site), y)
    loaded = save_and_load(build_posterior(dataset, np.ones((8, 5), bool)), tmp_path)
    loadings, stored = loaded.row_model.loadings, loaded.training.correlations
    single_row_columns = [3, 4] if rare_level == "a" else [4]
    assert not (loadings.T @ loadings)[single_row_columns, :3].any()
    assert not (np.isin(stored.second, single_row_columns) & (stored.first < 3)).any()


@pytest.mark.parametrize("include_data", [False, True])
def test_pickled_estimator_has_rows_only_with_include_data(include_data):
    X, y = simulate_regression(N)
    prior = jss.SpikeSlab(jss.IIDBernoulli(6, 0.2), slab=dist.Normal(0.0, 1.0))
    model = SpikeSlabRegressor(prior, **{"include_data": True} if include_data else {}).fit(X, y)
    content = pickle.dumps(model)
    assert (y.tobytes() in content) == include_data and model.posterior_.training.has_response
    if not include_data:
        assert_bytes_absent(np.append(X, y), content)
    X[0, 0] = np.nan
    np.testing.assert_array_equal(
        pickle.loads(content).predict_interval(X), model.predict_interval(X)
    )


def test_format_1_file_loads_with_rows_and_converts(tmp_path):
    """The file contains a fit of these data, written by the last release that used format 1."""
    X, y = simulate_regression(20, 3)
    X[[2, 5], 0] = np.nan
    post = jss.load(STORED_DIRECTORY / "version1_incomplete.npz")
    np.testing.assert_array_equal(post.training.X, X)
    np.testing.assert_array_equal(post.to_arviz()["observed_data"]["y"], y)
    np.testing.assert_array_equal(post.impute(X, 1)[[2, 5], 0], post.imputed.values[1])
    converted = save_and_load(post, tmp_path)
    assert_bytes_absent(np.append(X, y), (tmp_path / "fit.npz").read_bytes())
    np.testing.assert_array_equal(converted.predict_interval(X), post.predict_interval(X))
