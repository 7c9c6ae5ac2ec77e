"""Batched execution and its `PosteriorBatch`: stacking, compaction and reruns."""

import pickle
import sys
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jspikeslab as jss
from jspikeslab.api import batching, results
from jspikeslab.core.compilation import Program
from jspikeslab.execution import attempts, compaction, scheduler
from jspikeslab.execution import settings as run_settings
from jspikeslab.inference.window import Window
from tests.helpers import exact_posteriors

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))

from bench.batches import count_calls, prepare_call

pytestmark = pytest.mark.slow

P = 8
Xs, ys = map(
    np.array, zip(*(exact_posteriors.make_data(40, P, 0.5, seed) for seed in range(6)), strict=True)
)


def make_conjugate_prior(n, p):
    return jss.SpikeSlab(jss.IIDBernoulli(p, 0.3), slab=dist.Normal(0.0, 1.0))


CONJUGATE_PRIOR = make_conjugate_prior(40, P)
# With these options, one padded shape and a batch size of 2, the tests share compiled programs.
FIXED_OPTIONS = {"num_samples": 200, "num_chains": 8, "pip_tol": 0.5}


@pytest.fixture
def step_counts(monkeypatch):
    """Record the step count of each data set in each window."""
    counts, call_program = [], Program.__call__

    def record_steps(program, *arguments):
        result = call_program(program, *arguments)
        if isinstance(result, Window):
            counts.append(np.asarray(result.step_count)[..., 0])
        return result

    monkeypatch.setattr(Program, "__call__", record_steps)
    return counts


def enumerate_posterior(X, y, probability=0.3, **options):
    log_prior = exact_posteriors.make_bernoulli_log_prior(probability)
    return exact_posteriors.enumerate_conjugate(X, y, log_prior, **options)


def assert_pips_match(post, expected):
    np.testing.assert_array_less(np.abs(post.pip - expected.pip), 5 * post.pip_mcse + 1e-3)


class TestPosteriorBatch:
    @pytest.fixture(scope="class")
    @classmethod
    def batch(cls):
        with pytest.warns(UserWarning, match="1 of 4 data sets failed"):
            return jss.fit_many(
                Xs[:4],
                [ys[0], np.ones(40), *ys[2:4]],
                CONJUGATE_PRIOR,
                batch_size=2,
                **FIXED_OPTIONS,
            )

    @pytest.mark.parametrize("name", ["pip", "pip_mcse", "coef", "sigma", "converged"])
    def test_stacked_arrays_match_items_with_nan_for_failed_fit(self, batch, name):
        stacked = getattr(batch, name)
        np.testing.assert_array_equal(
            stacked[[0, 2, 3]], [getattr(batch[i], name) for i in (0, 2, 3)]
        )
        np.testing.assert_array_equal(stacked[1], False if name == "converged" else np.nan)

    def test_supports_indexing_slicing_and_iteration(self, batch):
        first, failed, *remaining = batch
        assert isinstance(first, jss.Posterior) and isinstance(failed, jss.FailedFit)
        assert (
            batch[0] is first
            and batch[np.int64(-1)] is remaining[1]
            and batch.index(remaining[0]) == 2
        )
        assert (
            batch[2:] == remaining
            and list(reversed(batch)) == batch[::-1]
            and batch[:1] != remaining
        )
        np.testing.assert_array_equal(batch[::2].pip, batch.pip[::2])
        assert repr(batch) == "PosteriorBatch(4 data sets: 3 converged, 1 failed)"
        assert batch[1:2].pip.shape == (1, P)
        with pytest.raises(IndexError):
            batch[4]

    def test_stacking_different_column_counts_raises(self):
        batch = jss.fit_many([Xs[0], Xs[1][:, :3]], ys[:2], make_conjugate_prior)
        with pytest.raises(ValueError, match=r"p differs between the data sets: \[3, 8\]"):
            _ = batch.coef
        assert batch.sigma.shape == (2,) and batch[1:].coef.shape == (1, 3)

    @pytest.mark.parametrize("layout", ["shared", "stack", "list", "large"])
    def test_training_data_are_unchanged_by_input_mutation_and_pickling(self, layout, monkeypatch):
        if layout == "large":
            monkeypatch.setattr(batching, "MAX_COPIED_ELEMENTS", 10)
        X, y = Xs[:2].copy(), ys[:2].copy()
        X_argument = {"shared": X[1], "list": [X[0, :, :5], X[1]]}.get(layout, X)
        batch = jss.fit_many(X_argument, y, make_conjugate_prior, batch_size=2, **FIXED_OPTIONS)
        X[:], y[:] = 0, 0
        for training in (batch[1].training, pickle.loads(pickle.dumps(batch))[0:][1].training):
            np.testing.assert_array_equal(training.X, Xs[1])
            np.testing.assert_array_equal(training.y, ys[1])

    def test_buffer_trimming_and_partial_preparation_preserve_draws(self, monkeypatch):
        matrices = [Xs[0], Xs[1][:, :5], Xs[2]]
        expected = jss.fit_many(
            matrices, ys[:3], make_conjugate_prior, batch_size=1, **FIXED_OPTIONS
        )
        monkeypatch.setattr(results, "MIN_TRIMMED_BYTES", 0)
        monkeypatch.setattr(batching, "MAX_PREPARED_BYTES", 1)
        actual = jss.fit_many(matrices, ys[:3], make_conjugate_prior, batch_size=3, **FIXED_OPTIONS)
        for post, reference in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(post.draws("beta"), reference.draws("beta"))


class TestStackedPreparation:
    def test_constant_non_finite_and_badly_scaled_data_behave_as_in_single_fit(self):
        X, y = Xs.copy(), ys.copy()
        X[0, :, 2], X[1, 5, 1], y[2, 7] = 7.0, np.inf, np.nan
        X[4] = X[4] * np.geomspace(1e-6, 1e6, P) + np.where(np.arange(P) == 4, 1e9, 0)
        with pytest.warns(UserWarning, match=r"indices 1\).*'x1' of X is infinite in row 5"):
            batch = jss.fit_many(X, y, make_conjugate_prior, batch_size=2, **FIXED_OPTIONS)
        assert batch[0].pip[2] == 0 and batch[2].rows_dropped == 1
        assert_pips_match(batch[2], enumerate_posterior(np.delete(X[2], 7, 0), np.delete(y[2], 7)))
        for i in (3, 4, 5):
            exact_posteriors.assert_posterior_matches(
                batch[i], enumerate_posterior(X[i], y[i]), atol=1e-3, max_standard_error=0.03
            )
            assert batch[i].predict(X[i]).mean() == pytest.approx(y[i].mean(), abs=1e-5)

    def test_shared_tall_matrix_with_weights_and_always_matches_enumeration(self):
        X, y = exact_posteriors.make_data(600, P, 0.5, signal=0.1)
        weights, responses = np.resize([1, 1, 0], 600), np.stack([y, y[::-1]])
        prior = jss.SpikeSlab(jss.IIDBernoulli(P - 1, 0.3), slab=dist.Normal(0.0, 1.0))
        batch = jss.fit_many(
            X, responses, prior, weights=weights, always=[3], batch_size=2, **FIXED_OPTIONS
        )
        for post, response in zip(batch, responses, strict=True):
            rows = weights > 0
            expected = enumerate_posterior(X[rows], response[rows], always=[3])
            exact_posteriors.assert_posterior_matches(
                post, expected, atol=1e-3, max_standard_error=0.02
            )

    def test_matrices_with_different_missing_values_run_in_one_batch(self, step_counts):
        X = Xs[:2].copy()
        X[0, :4, 0] = X[1, 10:13, 0] = np.nan
        batch = jss.fit_many(X, ys[:2], CONJUGATE_PRIOR, batch_size=2, **FIXED_OPTIONS)
        assert {counts.shape for counts in step_counts} == {(2,)}
        assert [post.missing for post in batch] == [{"x0": 4}, {"x0": 3}]
        swapped = jss.fit_many(X[::-1], ys[1::-1], CONJUGATE_PRIOR, batch_size=2, **FIXED_OPTIONS)[
            ::-1
        ]
        standard_error = np.hypot(batch.pip_mcse, swapped.pip_mcse)
        np.testing.assert_array_less(np.abs(batch.pip - swapped.pip), 5 * standard_error + 1e-4)
        # The two data sets are distinguishable, so the comparison would detect swapped results.
        assert (np.abs(batch.pip[0] - batch.pip[1]) > 10 * standard_error.max()).any()

    def test_stack_with_gaussian_spike_matches_integration(self, step_counts):
        spike, slab = (dist.Normal(0.0, sd) for sd in (0.1, 1.0))
        prior = jss.SpikeSlab(jss.IIDBernoulli(3, 0.3), spike, slab)
        batch = jss.fit_many(Xs[:2, :, :3], ys[:2], prior, batch_size=2, **FIXED_OPTIONS)
        assert {counts.shape for counts in step_counts} == {(2,)}
        for X, y, post in zip(Xs[:, :, :3], ys, batch, strict=False):
            expected = exact_posteriors.integrate_posterior(
                X,
                y,
                exact_posteriors.make_bernoulli_log_prior(0.3),
                stats.norm(0, 0.1),
                stats.norm(),
                None,
            )
            exact_posteriors.assert_posterior_matches(
                post, expected, atol=2e-3, max_standard_error=0.03
            )


class TestCompaction:
    """Response 1 depends on nearly collinear columns, and needs more steps than the others."""

    X = exact_posteriors.make_data(60, P, correlation=0.97)[0]
    ys = np.random.default_rng(0).normal(size=(4, 60))
    ys[1] = exact_posteriors.make_data(60, P, correlation=0.97, signal=3.0)[1]

    @pytest.fixture(scope="class")
    @classmethod
    def expected_posterior(cls):
        # The likelihood is wider than the slab's narrowest component, so more points are needed.
        return exact_posteriors.integrate_default_prior(cls.X, cls.ys[1], point_count=2**14)

    def test_finished_datasets_are_compacted_and_results_are_deterministic(
        self, step_counts, expected_posterior, monkeypatch
    ):
        monkeypatch.setattr(compaction, "BATCH_SIZE_RATIO", 2)
        monkeypatch.setattr(compaction, "CPU_OVERHEAD_CHAINS", 16)
        monkeypatch.setattr(compaction, "ACCELERATOR_OVERHEAD_CHAINS", 16)
        batch = jss.fit_many(self.X, self.ys, pip_tol=0.004, batch_size=4)
        assert step_counts[0].shape == (4,) and step_counts[-1].shape == (2,)
        assert batch.converged.all() and batch.pip_mcse.max() <= 0.004
        draw_counts = [post.samples.count for post in batch]
        assert np.median(draw_counts) == 256 < draw_counts[1]
        assert_pips_match(batch[1], expected_posterior)
        repeated = jss.fit_many(self.X, self.ys, pip_tol=0.004, batch_size=4)
        np.testing.assert_array_equal([repeated.pip, repeated.coef], [batch.pip, batch.coef])

    def test_slowly_mixing_dataset_is_rerun_with_more_chains(self, expected_posterior, monkeypatch):
        monkeypatch.setattr(attempts, "MAX_SERIAL_JUMPS", dict.fromkeys(["cpu", "gpu", "tpu"], 1))
        batch = jss.fit_many(self.X, self.ys, pip_tol=0.004, batch_size=4)
        assert [post.samples.shape[0] for post in batch] == [8, 128, 8, 8]
        assert_pips_match(batch[1], expected_posterior)

    @pytest.mark.parametrize("max_jump_capacity", [64, 8], ids=["collapsed", "sweep"])
    def test_overflowed_datasets_are_rerun(self, max_jump_capacity, request, monkeypatch):
        monkeypatch.setattr(run_settings, "BATCH_INITIAL_CAPACITY", 8)
        monkeypatch.setattr(attempts, "MAX_JUMP_CAPACITY", max_jump_capacity)
        # One chunk of 3 data sets in batches of 2, so the rerun uses the other tests' programs.
        monkeypatch.setattr(scheduler, "get_chunk_size", lambda *_: 3)
        monkeypatch.setattr(scheduler, "MAX_BATCH_SIZE", 2)
        rng = np.random.default_rng(0)
        X = rng.normal(size=(60, 10))
        responses = np.outer([1, 0, 0.5], X.sum(1)) + rng.normal(size=(3, 60))
        prior = jss.SpikeSlab(jss.IIDBernoulli(10, 0.1), slab=dist.Normal(0.0, 1.0))
        batch = jss.fit_many(X, responses, prior, **FIXED_OPTIONS)
        assert [post.samples.index.shape[2] for post in batch] == [16, 8, 16]
        assert batch[0].kernel == batch[2].kernel == request.node.callspec.id
        for post, response in zip(batch, responses, strict=True):
            expected = enumerate_posterior(X, response, probability=0.1)
            exact_posteriors.assert_posterior_matches(
                post, expected, atol=1e-3, max_standard_error=0.03
            )


@pytest.mark.parametrize(("interface", "max_call_count"), [("fit_many", 100), ("Study", 300)])
def test_python_call_count_per_dataset_is_bounded(interface, max_call_count, monkeypatch):
    """Both calls run one batch of 16, so this excludes the calls for additional batches."""
    monkeypatch.setattr(compaction, "BATCH_SIZE_RATIO", 16)
    options = {"batch_size": 16, "num_warmup": 2, "num_samples": 8, "pip_tol": 0.9}
    calls = [prepare_call(interface, count, 0, {"n": 40, "p": 12}, **options) for count in (9, 16)]
    for call in calls:
        call()
    small_call_count, large_call_count = map(count_calls, calls)
    assert 0 < (large_call_count - small_call_count) / (16 - 9) <= max_call_count
