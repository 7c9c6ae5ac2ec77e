"""Calibration of the results of real fits. scripts/check_results.py runs it at full size."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import jspikeslab as jss
from jspikeslab.posterior.prediction import MAX_INTERVAL_DRAWS

pytestmark = pytest.mark.slow

SCRIPT = runpy.run_path(str(Path(__file__).resolve().parents[2] / "scripts" / "check_results.py"))


def assert_targets_met(measurements):
    measurements = [item for item in measurements if item.meets_target is not None]
    assert measurements
    assert not [item.description for item in measurements if not item.meets_target]


def test_credible_sets_contain_the_three_signals_in_real_genotypes(shared_data):
    X, y = SCRIPT["read_dataset"](shared_data / "n3finemapping.csv.gz")
    sets = jss.fit(X, y, seed=0).credible_sets()
    signals = sorted(sorted({402, 652, 772} & set(credible_set.variables)) for credible_set in sets)
    assert signals == [[402], [652], [772]]
    assert min(credible_set.purity for credible_set in sets) > 0.8
    assert max(len(credible_set.variables) for credible_set in sets) < 35


def test_credible_sets_and_fdr_selection_are_calibrated_under_the_prior():
    X = jss.simulate.dataset(n=100, p=200, correlation="ar1", rho=0.95).X[:, :12]
    assert_targets_met(SCRIPT["measure_false_discovery_rates"](X, 150))


def test_prediction_intervals_have_nominal_coverage_when_p_exceeds_n():
    assert_targets_met(SCRIPT["measure_interval_coverage"](12))


def estimate_quantile_error(post, X, probability):
    """Return the Monte Carlo standard error of the mean conditional quantile of each response."""
    eta = post.draws("intercept")[..., None] + post.draws("beta") @ X.T
    quantiles = eta + stats.norm.ppf(probability) * np.sqrt(post.draws("sigma2"))[..., None]
    chain_variance = quantiles.mean(axis=1).var(axis=0, ddof=1) / len(quantiles)
    thinning_variance = quantiles.var(axis=(0, 1)) / MAX_INTERVAL_DRAWS
    return np.sqrt(chain_variance + thinning_variance)


def test_duplicates_are_in_one_set_and_predictions_are_shift_invariant():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 200))
    X[:, 2] = X[:, 0]
    y = 2 * X[:, 0] - X[:, 1] + rng.normal(size=100)
    post = jss.fit(X, y, seed=0)
    sets = post.credible_sets()
    assert [sorted(credible_set.variables) for credible_set in sets] == [[1], [0, 2]]
    shifted_X = X + 1e9 * (np.arange(200) == 1)
    shifted_post = jss.fit(shifted_X, y, seed=0)
    lower, upper = (shifted_post.predict_interval(shifted_X) - post.predict_interval(X)).T
    differences = {0.05: lower, 0.5: shifted_post.predict(shifted_X) - post.predict(X), 0.95: upper}
    for probability, difference in differences.items():
        standard_error = np.sqrt(2) * estimate_quantile_error(post, X, probability)
        assert standard_error.max() < 0.03
        # The fits have the same seed, so they differ by less than independent fits would.
        np.testing.assert_array_less(np.abs(difference), 2 * standard_error)
