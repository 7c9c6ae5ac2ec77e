"""The PIP estimator: its control variates, and the calibration of `pip_mcse`."""

import runpy
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jspikeslab as jss
from jspikeslab.core.compilation import bounded_jit
from jspikeslab.inference.estimator import estimate_pip, summarize_replicates
from tests.helpers import exact_posteriors
from tests.helpers.loop_helpers import build_model, run_loop

CALIBRATION_SCRIPT = runpy.run_path(
    str(Path(__file__).resolve().parents[2] / "scripts" / "calibrate_errors.py")
)


def test_mcse_ignores_empty_segments_and_includes_between_chain_variance():
    values = np.random.default_rng(0).normal(size=(4, 4, 1))
    values -= values[1:].mean(0)
    values[0] = np.nan
    is_used = np.arange(4) > 0
    _, mcse = summarize_replicates(values, is_used)
    assert mcse[0] == pytest.approx(stats.sem(values[1:].ravel()), rel=1e-5)
    offsets = 10.0 * np.arange(4)[:, None]
    mean, mcse = summarize_replicates(values + offsets, is_used)
    assert (mean[0], mcse[0]) == pytest.approx((15, stats.sem(offsets.ravel())), rel=1e-5)


@pytest.mark.slow
def test_each_control_variate_reduces_variance_without_bias():
    X, y = exact_posteriors.make_data(40, 12, correlation=0.6, signal=0.8)
    model = build_model(X, y, jss.SpikeSlab(jss.IIDBernoulli(12, 0.1), slab=dist.Normal(0.0, 1.0)))
    estimate, pips = partial(bounded_jit(estimate_pip), capacity=16), []
    for seed in range(40):
        state = run_loop(model, capacity=16, seed=seed, num_samples=64)[0][-1]
        moments = state.sampling.moments
        # Time fractions, then Rao-Blackwellisation, then also the regression.
        variants = None, jax.tree.map(np.zeros_like, moments), moments
        with jax.enable_x64(True):
            results = [estimate(state.accumulator, x, model, state.tuning) for x in variants]
            pips.append([np.asarray(result.pip) for result in results])
    log_prior = exact_posteriors.make_bernoulli_log_prior(0.1)
    errors = np.array(pips)[..., :12] - exact_posteriors.enumerate_conjugate(X, y, log_prior).pip
    exact_posteriors.assert_mean_matches(errors, 0, max_standard_error=0.003)
    # Each variant has a lower squared error than the previous one, in a paired comparison.
    error_reductions = -np.diff(np.square(errors).sum(2), axis=1)
    np.testing.assert_array_less(3 * stats.sem(error_reductions), error_reductions.mean(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "min_ratio"), [("gaussian", 0.6), ("binary", 1), ("missing", 1), ("sample", 1)]
)
def test_pip_mcse_matches_std_over_seeds(case, min_ratio):
    """Compare `pip_mcse` with the standard deviation over seeds, which run in vmapped batches.

    The tolerance is 3 standard errors of the log of one variable's standard deviation, which bounds
    that of the mean ratio. In the Gaussian case the regression reduces the errors to about 1e-4,
    and `pip_mcse` overestimates them.
    """
    seed_count = 48
    ratio = CALIBRATION_SCRIPT["measure_ratio"](case, seed_count, correlation=0.3, batch_size=4)
    tolerance = np.exp(3 / np.sqrt(2 * seed_count))
    assert min_ratio / tolerance < ratio < tolerance
