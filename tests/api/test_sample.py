"""`sample` under `jit`, `vmap`, `scan` and `shard_map`."""

import os
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from jax.sharding import Mesh, PartitionSpec

import jspikeslab as jss
from tests.helpers.conjugate_problem import (
    CAPACITY,
    INCOMPLETE_X,
    KEY,
    TRUNCATED_LOG_W,
    UNIFORM_LOG_W,
    N,
    P,
    X,
    assert_draws_match,
    compute_batch_means,
    compute_exact_posterior,
    make_prior,
    y,
)
from tests.helpers.exact_posteriors import (
    assert_mean_matches,
    enumerate_conjugate,
    make_data,
    make_size_log_prior,
)
from tests.helpers.two_devices import run_on_two_devices

CHAIN_COUNT, DRAW_COUNT = 16, 320
RUN_LENGTH = {"num_warmup": 32, "num_samples": DRAW_COUNT}
SITES = ("xi", "beta", "sigma2")
OUTPUT_PATH_VARIABLE = "JSPIKESLAB_TEST_OUTPUT_PATH"

BASELINE = {"X": X, "y": y, "log_w": TRUNCATED_LOG_W, "sd": 1.0}
CASES = {
    "baseline": BASELINE,
    "other_prior": BASELINE | {"sd": 0.3, "log_w": TRUNCATED_LOG_W - np.arange(P + 1)},
    "other_data": BASELINE | dict(zip("Xy", make_data(N, P, seed=1), strict=True)),
    "rescaled_columns": BASELINE | {"X": X * np.geomspace(1, 1e4, P) + 1e3},
    "constant_column": BASELINE | {"X": np.where(np.arange(P) == 1, 7.0, X)},
    "nan_in_X": BASELINE | {"X": INCOMPLETE_X},
    "nan_in_y": BASELINE | {"y": np.where(y == y[3], np.nan, y)},
    "overflow": BASELINE | {"log_w": UNIFORM_LOG_W},
}


def sample_cases_on_two_devices():
    """Run all CASES in one program: sharded over 2 devices, scanned over 2, vmapped over 2."""

    def sample_case(key, case):
        prior = make_prior(case["log_w"], case["sd"])
        options = {"max_size": CAPACITY, "num_chains": CHAIN_COUNT, **RUN_LENGTH}
        return jss.sample(key, case["X"], case["y"], prior, **options)

    def sample_shard(inputs):
        return jax.lax.scan(lambda _, pair: (None, jax.vmap(sample_case)(*pair)), None, inputs)[1]

    assert len(jax.devices()) == 2
    mesh, spec = Mesh(jax.devices(), ("case",)), PartitionSpec("case")
    run = jax.shard_map(sample_shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    cases = jax.tree.map(lambda *leaves: np.stack(leaves), *CASES.values())
    inputs = jax.random.split(KEY, len(CASES)), cases
    result = jax.jit(run)(jax.tree.map(lambda leaf: leaf.reshape(4, 2, *leaf.shape[1:]), inputs))
    assert len(result.pip.devices()) == 2
    result = jax.tree.map(lambda leaf: np.concatenate(np.asarray(leaf)), result)
    Path(os.environ[OUTPUT_PATH_VARIABLE]).write_bytes(pickle.dumps(result))


@pytest.fixture(scope="module")
def batched_result(tmp_path_factory):
    """The `Samples` of all CASES, stacked along the first axis."""
    output_path = tmp_path_factory.mktemp("sample") / "result.pickle"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(OUTPUT_PATH_VARIABLE, str(output_path))
        run_on_two_devices(sample_cases_on_two_devices)
    return pickle.loads(output_path.read_bytes())


def select_case(batched_result, name):
    return jax.tree.map(lambda leaf: leaf[list(CASES).index(name)], batched_result)


@pytest.mark.slow
class TestTracedInputs:
    @pytest.mark.parametrize("name", ["baseline", "other_prior", "other_data", "rescaled_columns"])
    def test_each_case_matches_its_exact_posterior(self, batched_result, name):
        case, result = CASES[name], select_case(batched_result, name)
        expected = compute_exact_posterior(**case)
        assert result.kernel == "collapsed"
        xi, beta, sigma2 = (np.asarray(result.draws(site)) for site in SITES)
        assert_draws_match(xi, beta, sigma2, expected)
        # The standard deviation of 16 batch means is 4 standard errors of the mean of the draws,
        # whose variance is at least that of the estimate.
        for field, draws in {"pip": xi, "coef": beta, "sigma": np.sqrt(sigma2)}.items():
            error = np.abs(getattr(result, field) - getattr(expected, field))
            np.testing.assert_array_less(error, compute_batch_means(draws).std(0) + 1e-3)
        expected_intercept = case["y"].mean() - case["X"].mean(0) @ result.coef
        assert result.intercept == pytest.approx(expected_intercept, rel=1e-4)

    def test_constant_column_is_never_included(self, batched_result):
        result = select_case(batched_result, "constant_column")
        log_prior = make_size_log_prior(TRUNCATED_LOG_W)
        expected = enumerate_conjugate(
            np.delete(X, 1, axis=1), y, lambda xi: log_prior(np.append(xi, False)), a=3.0, b=2.0
        )
        assert result.pip[1] == result.coef[1] == 0
        pip, mcse = np.delete(result.pip, 1), np.delete(result.pip_mcse, 1)
        assert mcse.max() < 0.0025
        np.testing.assert_array_less(np.abs(pip - expected.pip), 4 * mcse)

    @pytest.mark.parametrize("name", ["nan_in_X", "nan_in_y"])
    def test_nan_input_gives_nan_estimates(self, batched_result, name):
        result = select_case(batched_result, name)
        assert np.isnan([result.pip, result.coef]).all()

    def test_overflow_gives_nan_estimates(self, batched_result):
        assert batched_result.overflow.tolist() == [name == "overflow" for name in CASES]
        result = select_case(batched_result, "overflow")
        for field in ("pip", "pip_mcse", "coef", "intercept", "sigma", "values", "sigma2"):
            assert np.isnan(getattr(result, field)).all()

    def test_draws_preserve_batch_axes(self, batched_result):
        assert batched_result.draws("xi").shape == (len(CASES), CHAIN_COUNT, DRAW_COUNT, P)


@pytest.mark.slow
def test_single_chains_match_exact_posterior_for_frame_with_always_column_in_float64():
    frame, log_w = pd.DataFrame(X, columns=list("abcdef")), np.zeros(P)
    expected = compute_exact_posterior(log_w=log_w, always=[2])

    @jax.jit
    @jax.vmap
    def run(key):
        return jss.sample(key, frame, y, make_prior(log_w), always=["c"], **RUN_LENGTH)

    with jax.enable_x64(True):
        keys = jax.random.split(KEY, CHAIN_COUNT)
        result, repeated_result = jax.device_get((run(keys), run(keys)))
        draws = [np.asarray(result.draws(site))[:, 0] for site in SITES]
    assert result.kernel == "collapsed" and result.pip.dtype == np.float64
    assert (result.pip[:, 2] == 1).all() and not result.overflow.any()
    assert_draws_match(*draws, expected)
    assert_mean_matches(result.pip, expected.pip, max_standard_error=0.005, atol=1e-3)
    assert_mean_matches(result.coef, expected.coef, max_standard_error=0.01)
    assert_mean_matches(result.sigma / expected.sigma, 1, max_standard_error=0.004)
    np.testing.assert_allclose(result.intercept, y.mean() - result.coef @ X.mean(0))
    np.testing.assert_array_equal(result.values, repeated_result.values)


INVALID_CALLS = {
    "no missing values.*got 1 incomplete columns": lambda: jss.sample(KEY, INCOMPLETE_X, y),
    "jax.vmap for a batch": lambda: jax.jit(jss.sample)(KEY, X, np.stack([y, y])),
    "max_size must be .* >= 2, got 1": lambda: jss.sample(KEY, X, y, always=[0, 1], max_size=1),
    "num_samples must be .* got 0": lambda: jss.sample(KEY, X, y, num_samples=0),
    "p = 6, but X has 5": lambda: jax.jit(jss.sample)(KEY, X[:, 1:], y, make_prior()),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_raises_descriptive_error(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()
