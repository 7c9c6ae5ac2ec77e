"""The options of `fit` and `fit_many`, and their run-time behaviour.

Each distinct chain count is traced and compiled again, so tests use only the two default counts.
"""

import inspect
import signal
import threading
from functools import cache

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jspikeslab as jss
from jspikeslab.core.compilation import Program
from jspikeslab.execution import settings
from jspikeslab.execution.settings import BATCH_CHAIN_COUNT, CPU_CHAIN_COUNT
from jspikeslab.inference.window import Window
from tests.helpers.exact_posteriors import (
    assert_mean_matches,
    assert_posterior_matches,
    enumerate_conjugate,
    integrate_default_prior,
    make_bernoulli_log_prior,
    make_data,
)
from tests.helpers.two_devices import run_on_two_devices

N, P = 60, 8
X, y = make_data(N, P, correlation=0.8, signal=1.0)
CONJUGATE = jss.SpikeSlab(jss.IIDBernoulli(P, 0.3), slab=dist.Normal(0.0, 1.0))
CONJUGATE_LOG_PRIOR = make_bernoulli_log_prior(0.3)

INVALID_VALUES = {
    "prior": "default",
    "expected_size": P,
    "always": [P],
    "weights": -y,
    "groups": [0],
    "offset": np.inf,
    "trials": 3,
    "censored": 2,
    "clusters": "one label",
    "seed": -1,
    "pip_tol": 0,
    "num_chains": 0,
    "num_warmup": -1,
    "num_samples": 1.5,
    "max_draws": 0,
    "dtype": "float16",
}

ignore_convergence = pytest.mark.filterwarnings("ignore::jspikeslab.ConvergenceWarning")


def fit_as_batch(X, y, *prior, **options):
    [post] = jss.fit_many(X, [y], *prior, **options)
    if isinstance(post, jss.FailedFit):
        raise ValueError(post.reason)
    return post


@pytest.fixture(scope="module", params=[jss.fit, fit_as_batch], ids=["fit", "fit_many"])
def fit(request):
    return request.param


@cache
def fit_baseline(fit):
    return fit(X, y)


@cache
def compute_exact_default_posterior():
    return integrate_default_prior(X, y)


def assert_pip_matches_exact(post):
    error = np.abs(post.pip - compute_exact_default_posterior().pip)
    np.testing.assert_array_less(error, 6 * post.pip_mcse + 1e-4)


def get_draw_shape(post):
    return post.draws("sigma2").shape


def has_float32_draws(post):
    sigma2 = post.draws("sigma2")
    return np.array_equal(sigma2, sigma2.astype(np.float32))


def test_keyword_table_covers_signatures():
    keywords = {*INVALID_VALUES, "family", "progress"}
    assert set(inspect.signature(jss.fit).parameters) == {"X", "y", *keywords}
    assert set(inspect.signature(jss.fit_many).parameters) == {"Xs", "ys", "batch_size", *keywords}


@pytest.mark.filterwarnings("ignore:1 of 1 data sets failed")
@pytest.mark.parametrize("keyword", INVALID_VALUES)
def test_invalid_value_error_names_keyword(fit, keyword):
    with pytest.raises((ValueError, TypeError), match=keyword):
        fit(X, y, **{keyword: INVALID_VALUES[keyword]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "poisson"}, "family"),
        ({"num_samples": 10, "max_draws": 100}, "num_samples and max_draws are mutually exclusive"),
        (
            {"prior": CONJUGATE, "expected_size": 2},
            "expected_size and prior are mutually exclusive",
        ),
        ({"prior": CONJUGATE, "always": [0]}, "p = 8, but X has 7"),
        ({"prior": lambda n, p: None}, "must be a SpikeSlab"),
    ],
)
def test_incompatible_options_raise(fit, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(X, y, **options)


@pytest.mark.filterwarnings("ignore:1 of 1 data sets failed")
def test_family_determines_response_validation(fit):
    with pytest.raises(ValueError, match="60 classes"):
        fit(X, y, family="binomial")


def test_conjugate_prior_is_enumerated(fit):
    post = fit(X, y, prior=CONJUGATE)
    assert post.kernel == "enumeration"
    np.testing.assert_allclose(post.pip, enumerate_conjugate(X, y, CONJUGATE_LOG_PRIOR).pip, 1e-5)


@pytest.mark.slow
@ignore_convergence
class TestKeywordEffects:
    def test_expected_size_increases_model_size(self, fit):
        assert fit(X, y, expected_size=4).pip.sum() > fit_baseline(fit).pip.sum() + 0.1

    def test_always_forces_inclusion(self, fit):
        assert fit(X, y, always=[3]).pip[3] == 1 > fit_baseline(fit).pip[3]

    def test_weights_scale_sigma(self, fit):
        assert fit(X, y, weights=np.full(N, 4.0)).sigma > 1.9 * fit_baseline(fit).sigma

    def test_seed_gives_new_draws_from_same_posterior(self, fit):
        post = fit(X, y, seed=1)
        assert not np.isin(post.draws("sigma2"), fit_baseline(fit).draws("sigma2")).any()
        assert_pip_matches_exact(post)

    def test_pip_tol_bounds_standard_error(self, fit):
        post = fit(X, y, pip_tol=0.003)
        assert post.pip_mcse.max() <= 0.003 < fit_baseline(fit).pip_mcse.max()

    def test_num_chains_sets_chain_axis(self, fit):
        chain_count = BATCH_CHAIN_COUNT if fit is jss.fit else CPU_CHAIN_COUNT
        assert get_draw_shape(fit_baseline(fit))[0] != chain_count
        assert get_draw_shape(fit(X, y, num_chains=chain_count))[0] == chain_count

    @pytest.mark.parametrize("num_warmup", [3, 10])
    def test_num_warmup_sets_step_count(self, fit, num_warmup, monkeypatch):
        call_program, step_counts = Program.__call__, []

        def record_steps(program, *arguments):
            result = call_program(program, *arguments)
            if isinstance(result, Window):
                step_counts.append(np.asarray(result.step_count))
            return result

        monkeypatch.setattr(Program, "__call__", record_steps)
        chain_count, _ = get_draw_shape(fit(X, y, num_warmup=num_warmup, num_samples=20))
        # The groups of chains that the workers run are padded with repeated chains.
        simulated_chain_count, remainder = divmod(sum(map(np.sum, step_counts)), num_warmup + 20)
        assert remainder == 0 and chain_count <= simulated_chain_count < 2 * chain_count

    def test_num_samples_sets_draw_axis(self, fit):
        assert get_draw_shape(fit(X, y, num_samples=37))[1] == 37

    def test_max_draws_bounds_total_draws(self, fit):
        assert np.prod(get_draw_shape(fit(X, y, max_draws=160))) <= 160

    def test_dtype_sets_kernel_precision(self, fit):
        post = fit(X, y, dtype="float32", num_chains=CPU_CHAIN_COUNT)
        assert has_float32_draws(post) and not has_float32_draws(fit_baseline(fit))
        assert_pip_matches_exact(post)

    def test_progress_controls_progress_bar(self, fit, capsys):
        fit(X, y, progress=False)
        assert capsys.readouterr() == ("", "")
        fit(X, y, progress=True)
        assert "/s" in capsys.readouterr().err.replace(" steps", "").replace(" data sets", "")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="enumeration"),
        pytest.param({"num_samples": 200}, id="sampler", marks=pytest.mark.slow),
    ],
)
def test_integer_weights_match_repeated_rows_with_adjusted_dof(options):
    """The reference has 120 rows, so its variance prior's `a` removes 60 degrees of freedom."""
    weights = np.resize([1, 3], N)
    repeated_X, repeated_y = np.repeat(X, weights, axis=0), np.repeat(y, weights)
    expected = enumerate_conjugate(repeated_X, repeated_y, CONJUGATE_LOG_PRIOR, a=-30.0)
    post = jss.fit(X, y, CONJUGATE, weights=weights, **options)
    assert_posterior_matches(post, expected, max_standard_error=0.02)


@pytest.mark.parametrize(
    "prior",
    [
        pytest.param(None, id="sampler", marks=pytest.mark.slow),
        pytest.param(CONJUGATE, id="enumeration"),
    ],
)
def test_seed_determines_result(fit, prior):
    first, second, other_seed = (fit(X, y, prior, seed=seed) for seed in (5, 5, 6))
    np.testing.assert_array_equal([first.pip, first.coef], [second.pip, second.coef])
    np.testing.assert_array_equal(first.draws("beta"), second.draws("beta"))
    assert not np.isin(first.draws("sigma2"), other_seed.draws("sigma2")).any()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "limit"), [("max_draws", 400), ("num_samples", 20)])
def test_draw_limit_warning_names_parameter_and_remedy(fit, name, limit):
    with pytest.warns(jss.ConvergenceWarning, match=rf"{name} = {limit}.*Raise {name} about \d+"):
        post = fit(X, y, pip_tol=1e-5, **{name: limit})
    assert not post.converged
    assert_pip_matches_exact(post)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prob", "num_warmup"), [(0.85, None), (0.65, 0)], ids=["during warm-up", "during sampling"]
)
def test_capacity_growth_preserves_large_models(prob, num_warmup, monkeypatch):
    monkeypatch.setattr(settings, "INITIAL_CAPACITY", 8)
    X, y = make_data(20, 10)
    prior = jss.SpikeSlab(jss.IIDBernoulli(10, prob), slab=dist.Normal(0.0, 0.2))
    post = jss.fit(X, y, prior, num_warmup=num_warmup, num_samples=300)
    expected = enumerate_conjugate(X, y, make_bernoulli_log_prior(prob), sd=0.2)
    overflow_mass = expected.probability @ (expected.models.sum(1) > 8)
    overflow_by_chain = (post.draws("size") > 8).mean(1)
    assert_mean_matches(overflow_by_chain, overflow_mass, max_standard_error=overflow_mass / 6)
    assert_posterior_matches(post, expected, max_standard_error=0.02)


@pytest.mark.slow
def test_keyboard_interrupt_stops_run_and_threads(fit, monkeypatch):
    call_program, calls, threads = Program.__call__, [], set()

    def interrupt_tenth_window(program, *arguments):
        if isinstance(program.output_shapes, Window):
            calls.append(program)
            threads.add(threading.current_thread())
            if len(calls) == 10:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return call_program(program, *arguments)

    monkeypatch.setattr(Program, "__call__", interrupt_tenth_window)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(X, y, pip_tol=1e-5)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    for thread in threads:
        thread.join()
    assert len(calls) <= 20 + len(threads)  # the complete run would take about 2000 windows


@pytest.mark.slow
def test_new_data_and_hyperparameters_do_not_recompile(fit):
    fit(X, y)
    slab = jss.Multiscale(dist.Cauchy(0.0, 2.0, validate_args=False), 0.1)
    prior = jss.SpikeSlab(jss.Complexity(11), slab=slab)
    compile_events = []

    def record_compilation(event, duration, **_):
        if "compile" in event:
            compile_events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        fit(*make_data(75, 11, seed=1), prior, seed=3, pip_tol=0.005)
        assert not compile_events
        jax.jit(lambda x: x + 1)(1.0)
        assert compile_events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_fit_ignores_and_preserves_jax_enable_x64(fit, x64):
    baseline = fit_baseline(fit)
    with jax.enable_x64(x64):
        config_before = dict(jax.config.values)
        post = fit(X, y)
        assert dict(jax.config.values) == config_before
    assert post.pip.dtype == np.float64
    np.testing.assert_array_equal(post.pip, baseline.pip)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("is_shared", [True, False], ids=["shared X", "stacked X"])
def test_batch_matches_exact_posterior_of_each_dataset(is_shared, batch_size):
    datasets = [make_data(40, P, 0.5, seed) for seed in range(5)]
    Xs, ys = map(np.array, zip(*datasets, strict=True))
    Xs, ys[1] = Xs[0] if is_shared else Xs, 3.0
    options = {"num_samples": 200, "num_chains": 8, "pip_tol": 0.5, "batch_size": batch_size}
    with pytest.warns(UserWarning, match="1 of 5 data sets failed"):
        posts = jss.fit_many(Xs, ys, CONJUGATE, **options)
    with pytest.raises(AttributeError, match="y is constant"):
        _ = posts[1].pip
    for index in (0, 2, 3, 4):
        expected = enumerate_conjugate(
            Xs if is_shared else Xs[index], ys[index], CONJUGATE_LOG_PRIOR
        )
        assert_posterior_matches(posts[index], expected, atol=1e-3, max_standard_error=0.02)

    # A result depends on its seed, and not on the batch composition.
    [single] = jss.fit_many(Xs if is_shared else Xs[4:], ys[4:], CONJUGATE, seed=4, **options)
    np.testing.assert_array_equal(single.pip, posts[4].pip)


@pytest.mark.slow
def test_batch_accepts_datasets_of_different_shapes():
    small_X, small_y = make_data(25, 3)
    posts = jss.fit_many([X, small_X], [y, small_y], seed=[7, 7])
    assert [post.p for post in posts] == [P, 3]


def test_empty_batch_gives_empty_result():
    assert jss.fit_many(X, []) == []


@pytest.mark.parametrize(
    ("Xs", "ys", "options", "message"),
    [
        (X, [y], {"batch_size": 0}, "batch_size"),
        (X, y, {}, "ys must be"),
        ([X, X], [y], {}, "2 matrices, 1 responses"),
        (X, [y, y], {"seed": [1]}, "1 seeds"),
    ],
)
def test_malformed_batch_raises(Xs, ys, options, message):
    with pytest.raises(ValueError, match=message):
        jss.fit_many(Xs, ys, **options)


def check_fits_on_two_devices():
    call_program, used_devices = Program.__call__, set()

    def record_device(program, *arguments):
        result = call_program(program, *arguments)
        if isinstance(result, Window):
            used_devices.update(result.step_count.devices())
        return result

    Program.__call__ = record_device
    expected = enumerate_conjugate(X, y, CONJUGATE_LOG_PRIOR)
    options = {"prior": CONJUGATE, "num_samples": 200, "num_chains": BATCH_CHAIN_COUNT}
    ys, seeds = [y] * 4, [0] * 4

    posts = jss.fit_many(X, ys, seed=seeds, **options)
    assert len(used_devices) == 2
    for post in posts:
        np.testing.assert_array_equal(post.pip, posts[0].pip)
    assert_posterior_matches(posts[0], expected, max_standard_error=0.02)

    used_devices.clear()
    assert_posterior_matches(jss.fit(X, y, **options), expected, max_standard_error=0.02)
    assert len(used_devices) == 2

    used_devices.clear()
    posts = jss.fit_many(X, ys, seed=seeds, batch_size=2, **options)
    assert len(used_devices) == 2
    assert_posterior_matches(posts[3], expected, max_standard_error=0.02)

    used_devices.clear()
    with jax.default_device(jax.devices()[1]):
        assert_posterior_matches(jss.fit(X, y, **options), expected, max_standard_error=0.02)
        jss.fit_many(X, ys, seed=seeds, **options)
    assert used_devices == {jax.devices()[1]}


@pytest.mark.slow
def test_fits_use_all_devices_and_agree_across_them():
    run_on_two_devices(check_fits_on_two_devices)
