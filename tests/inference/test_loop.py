"""The inference loop: the effects of adaptation, and each status code.

The tests share the compiled programs of two shapes, 40 x 12 and 100 x 400, at a capacity of 16.
"""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jspikeslab as jss
from jspikeslab.core.compilation import bounded_jit
from jspikeslab.inference import schedule
from jspikeslab.inference.capacity_growth import grow_capacity
from jspikeslab.inference.status import Status
from jspikeslab.kernels.sweep_builder import build_sweep_model
from jspikeslab.kernels.working_set import CDF_BITS
from tests.helpers import exact_posteriors
from tests.helpers.loop_helpers import CHAIN_COUNT, build_model, finalize, run_loop, run_window

pytestmark = pytest.mark.slow

P = 12
X, y = exact_posteriors.make_data(40, P, correlation=0.6, signal=0.8)


def make_prior(p=P, probability=0.15, sd=1.0):
    return jss.SpikeSlab(jss.IIDBernoulli(p, probability), slab=dist.Normal(0.0, sd))


def make_rank_two_matrix():
    return X[:, :2] @ np.random.default_rng(0).normal(size=(2, P))


def run_to_final_status(model, **options):
    states, _ = run_loop(model, **options)
    return states[-1].status


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.fixture(scope="module")
def model():
    return build_model(X, y, make_prior())


class TestAdaptation:
    @pytest.fixture(scope="class")
    @classmethod
    def states(cls):
        """Column 300 is uncorrelated with y, but predicts it conditional on column 7.

        Column 9 is constant, so it is excluded.
        """
        rng = np.random.default_rng(0)
        X = rng.normal(size=(100, 400))
        X[:, 9] = 5.0
        X[:, 7] = X[:, 7] + X[:, 300]
        y = 3 * (X[:, 7] - X[:, 300]) + rng.normal(size=100)
        X[:, 300] -= np.polyval(np.polyfit(y, X[:, 300], 1), y)
        model = build_model(X, y, make_prior(400, 0.01))
        return run_loop(model, capacity=16, num_warmup=32, num_samples=256)[0]

    def test_screening_finds_a_column_without_marginal_correlation(self, states):
        initial_indices = states[0].tuning.screened.indices
        final_indices = states[-1].tuning.screened.indices
        assert 7 in initial_indices and 300 not in initial_indices
        assert {7, 300} <= set(final_indices)
        assert states[-1].adaptation.pip[[7, 300]].min() > 0.95

    def test_every_allowed_column_is_screened_or_can_be_proposed(self, states):
        for state in states:
            indices, positions, cdf, *_ = state.tuning.screened
            is_proposed = np.diff(cdf, prepend=0) > 0
            np.testing.assert_array_equal(positions[indices], np.arange(len(indices)))
            np.testing.assert_array_equal(
                np.flatnonzero(is_proposed ^ (positions >= 0)), np.delete(np.arange(400), 9)
            )
            assert 0.99 * 2**CDF_BITS < cdf[-1] <= 2**CDF_BITS

    def test_only_first_epoch_freezes_variables_and_tuning_is_fixed_during_sampling(self, states):
        is_frozen = [bool(state.tuning.freeze_probability) for state in states[:3]]
        assert is_frozen == [True, False, False]
        sampling_tunings = [state.tuning for state in states if not state.schedule.is_warmup]
        assert len(sampling_tunings) > 2
        assert_trees_equal(sampling_tunings[-1], sampling_tunings[0])

    def test_tuned_duration_gives_target_jump_count(self, model):
        states, _ = run_loop(model, num_warmup=512, num_samples=512)
        mean_jump_counts = states[-1].accumulator.scalars.jump_count.sum(0) / 512
        # The duration is estimated from as many warm-up steps, which doubles the variance.
        standard_error = mean_jump_counts.std() * (2 / CHAIN_COUNT) ** 0.5
        assert abs(mean_jump_counts.mean() - schedule.SHORT_STEP_JUMP_COUNT) < 5 * standard_error


class TestStatus:
    def test_converged_at_first_epoch_that_meets_pip_tol(self, model):
        states, problem = run_loop(model, pip_tol=0.002)
        max_mcses = [state.sampling.estimate.mcse.max() for state in states]
        assert states[-1].status == Status.CONVERGED
        assert max_mcses[-1] <= 0.002 < min(max_mcse for max_mcse in max_mcses[:-1] if max_mcse > 0)
        estimates = finalize(states[-1], problem)
        log_prior = exact_posteriors.make_bernoulli_log_prior(0.15)
        expected = exact_posteriors.enumerate_conjugate(X, y, log_prior)
        np.testing.assert_array_less(
            np.abs(estimates.pip[:P] - expected.pip), 5 * estimates.pip_mcse[:P] + 1e-4
        )

    @pytest.mark.parametrize("limit", [{"max_steps": 100}, {"num_samples": 100}], ids=str)
    def test_draw_limit_at_exact_step_limit(self, model, limit):
        states, problem = run_loop(model, pip_tol=1e-6, **limit)
        assert (states[-1].status, states[-1].schedule.phase_steps) == (Status.DRAW_LIMIT, 100)
        assert np.isfinite(finalize(states[-1], problem).pip).all()

    def test_run_window_leaves_stopped_run_unchanged(self, model):
        states, problem = run_loop(model, pip_tol=0.05)
        expected = finalize(states[-1], problem)
        assert_trees_equal(finalize(run_window(states[-1], problem), problem), expected)

    def test_overflow_discards_window_and_grow_capacity_resumes_from_previous_state(self):
        # With this narrow slab the model size is about Poisson(6), which rarely reaches 16.
        rng = np.random.default_rng(0)
        prior = make_prior(400, probability=0.015, sd=0.02)
        model = build_model(rng.normal(size=(100, 400)), rng.normal(size=100), prior)
        (*_, before, after), problem = run_loop(
            model, capacity=16, num_warmup=0, num_samples=5000, seed=1
        )
        assert before.schedule.phase_steps > 0
        assert after.status == Status.OVERFLOW and after.max_size.max() == 16
        assert_trees_equal(after.chains, before.chains)
        assert_trees_equal(after.schedule, before.schedule)
        assert np.isnan(finalize(after, problem).pip).all()

        with jax.enable_x64(True):
            grown = jax.device_get(bounded_jit(grow_capacity)(after, model, capacity=24))
        assert grown.status == Status.RUNNING
        assert_trees_equal(grown.chains.active_indices[:, :16], before.chains.active_indices)
        assert (grown.chains.active_indices[:, 16:] == model.design.p).all()

    def test_more_chains_only_above_max_serial_jumps(self, model):
        statuses = [
            run_to_final_status(model, pip_tol=pip_tol, max_serial_jumps=10**5)
            for pip_tol in (0.002, 1e-5)
        ]
        assert statuses == [Status.CONVERGED, Status.MORE_CHAINS]

    def test_non_finite_after_first_window_with_nan_response(self, model):
        model = jax.tree.map(np.copy, model)
        model.design.response[3] = np.nan
        states, problem = run_loop(model, pip_tol=0.01)
        assert len(states) == 2 and states[-1].status == Status.NON_FINITE
        assert np.isnan(finalize(states[-1], problem).coef).all()

    def test_outside_support_if_prior_requires_singular_model(self):
        log_weights = np.where(np.arange(P + 1) == 3, 0.0, -np.inf)
        prior = jss.SpikeSlab(jss.SizePrior(log_weights), slab=dist.Normal(0.0, 1.0))
        models = [build_model(matrix, y, prior) for matrix in (X, make_rank_two_matrix())]
        statuses = [run_to_final_status(model, num_samples=32) for model in models]
        assert statuses == [Status.DRAW_LIMIT, Status.OUTSIDE_SUPPORT]

    def test_switch_kernel_if_sweeps_rarely_have_full_rank(self):
        prior = make_prior(probability=0.9, sd=0.05)
        models = [build_model(matrix, y, prior) for matrix in (X, make_rank_two_matrix())]
        statuses = [run_to_final_status(build_sweep_model(m), num_samples=32) for m in models]
        assert statuses == [Status.DRAW_LIMIT, Status.SWITCH_KERNEL]
