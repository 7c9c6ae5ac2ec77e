"""The contraction report, compared with the theorems' definitions applied to arrays of draws."""

import dataclasses
import tracemalloc

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jspikeslab as jss
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.diagnostics import achieved_bounds, contraction, draw_statistics, muev, set_masses
from jspikeslab.posterior.draws import Draws
from jspikeslab.posterior.result import Posterior
from tests.helpers.synthetic_posteriors import (
    build_posterior,
    sample_exact_posterior,
    simulate_regression,
)

N, P, S = 60, 8, 2
BETA = np.r_[2.0, -0.35, np.zeros(P - S)]
COLUMN_SCALES = np.geomspace(0.01, 100, P)
SLAB = dist.Normal(0.0, 1.0)
PRIOR = jss.SpikeSlab(jss.IIDBernoulli(P, 0.2), slab=SLAB)
EPSILON = np.sqrt(S * np.log(P) / N)


@pytest.fixture(scope="module")
def data():
    return simulate_regression(N, P, beta=BETA)


@pytest.fixture(scope="module")
def post(data):
    return sample_exact_posterior(*data, prior=PRIOR)


@pytest.fixture(scope="module")
def continuous_spike_post(data, post):
    """Return the draws of `post`, with spike coefficients that sometimes exceed z0n."""
    xi = post.draws("xi").reshape(-1, P)
    noise = np.random.default_rng(0).normal(0, 0.01, xi.shape)
    beta = np.where(xi, post.draws("beta").reshape(-1, P), noise)
    prior = jss.SpikeSlab(PRIOR.model, dist.Laplace(0.0, 0.02 / N), SLAB)
    sigma2 = post.draws("sigma2").ravel()
    return build_posterior(prepare_dataset(*data), xi, beta, None, sigma2, dense=True, prior=prior)


def get_statuses(report):
    return {row.condition.split(",")[0]: row.verdict for row in report.rows}


@pytest.mark.parametrize("fixture_name", ["post", "continuous_spike_post"])
def test_masses_match_definitions(fixture_name, data, request):
    post, X = request.getfixturevalue(fixture_name), data[0]
    sigma, K, M1, M2 = 1.1, 0.5, 0.6, 1.3
    report = contraction(post, X, BETA, sigma, K=K, M1=M1, M2=M2)
    xi, sigma2 = post.draws("xi").reshape(-1, P), post.draws("sigma2").ravel()
    beta = post.draws("beta").reshape(-1, P) * X.std(axis=0)
    difference, variance_ratio = beta - BETA * X.std(axis=0), sigma2 / sigma**2
    gram = np.corrcoef(X.T)
    lam = min(np.linalg.eigvalsh(gram[np.ix_([0, 1, j], [0, 1, j])])[0] for j in range(S, P))
    max_ratio = (1 + M1 * EPSILON) / (1 - M1 * EPSILON)
    radius = M2 * sigma * EPSILON / np.sqrt(lam)
    meets_variance = (1 / max_ratio <= variance_ratio) & (variance_ratio <= max_ratio)
    meets_size = xi[:, S:].sum(axis=1) <= K * S
    meets_spike = np.abs(beta * ~xi).max(axis=1) <= np.sqrt(sigma2) * report.z0n
    meets_radius = np.linalg.norm(difference, axis=1) <= radius
    meets_radius_on_model = np.linalg.norm(difference * xi, axis=1) <= radius
    meets_common, is_superset = meets_variance & meets_size & meets_spike, xi[:, :S].all(axis=1)
    masks = {
        "variance": meets_variance,
        "size": meets_size,
        "spike": meets_spike,
        "l2": meets_radius,
        "contraction": meets_common & meets_radius,
        "supersets": is_superset,
        "overfitted": meets_common & is_superset & meets_radius_on_model,
        "true_model": (xi == (BETA != 0)).all(axis=1),
    }
    for name, mask in masks.items():
        assert 0 < mask.mean() < 1 or (name, fixture_name) == ("spike", "post"), name
        assert report.scalars()[f"mass_{name}"] == mask.mean(), name

    error = (post.coef - BETA) * X.std(axis=0)
    assert report.epsilon_n == pytest.approx(EPSILON)
    assert report.lambda_lower == report.lambda_upper == pytest.approx(lam)
    assert report.l2_ratio == pytest.approx(np.linalg.norm(error) / (sigma * EPSILON))
    assert report.prediction_error == pytest.approx(np.sqrt(error @ gram @ error))
    M3 = np.sqrt(8 * max(report.A2, report.A3) * K)
    margin = 0.35 * X[:, 1].std() / (M3 * sigma * EPSILON / np.sqrt(lam))
    assert report.beta_min_margin_lower == pytest.approx(margin)
    r_n = (P - S) * 0.25 * P**1.1 / np.sqrt(2 * np.pi * N * lam)
    assert report.r_n_upper == pytest.approx(r_n)


@pytest.mark.parametrize("level", [0.5, 0.95])
def test_achieved_constants_are_minimal_for_level(level, data, post):
    achieved = contraction(post, data[0], BETA, 1.0, level=level)
    K = max(achieved.K_achieved, 1e-9)

    def compute_masses(factor):
        M1, M2 = factor * achieved.M1_achieved, factor * achieved.M2_achieved_upper
        report = contraction(post, data[0], BETA, 1.0, K=factor * K, M1=M1, M2=M2)
        return np.array([report.mass_variance, report.mass_l2, report.mass_size])

    assert (compute_masses(1 + 1e-9) >= level).all()
    M1, M2 = (1 + 1e-9) * np.array([achieved.M1_achieved, achieved.M2_achieved_upper])
    joint_mass = contraction(post, data[0], BETA, 1.0, K=K, M1=M1, M2=M2).mass_contraction
    assert achieved.mass_contraction_achieved == joint_mass < level
    smaller_M2 = achieved.M2_achieved_upper * (1 - 1e-9)
    assert contraction(post, data[0], BETA, 1.0, K=K, M2=smaller_M2).mass_l2 < level
    assert compute_masses(1 - 1e-9)[0] < level
    assert achieved.K_achieved == 0 or compute_masses(1 - 1e-9)[2] < level


def test_default_constants_follow_theorem_and_are_vacuous_at_small_n(data, post):
    report = contraction(post, data[0], BETA, 1.0)
    assert report.M1 == report.M2 == pytest.approx(np.sqrt(8 * max(report.A2, 1) * report.K))
    assert report.M1 * EPSILON > 1
    statuses = get_statuses(report)
    assert statuses["3.7 mass: variance"] == statuses["3.7 mass: false positives"] == "vacuous"
    assert statuses["3.7 mass: all four"] == "vacuous"
    assert statuses["4.1 beta-min over its threshold"] == "not met"
    assert "Vacuous at this size" in str(report)
    is_achieved = [row.condition.startswith(("mean", "achieved")) for row in report.rows]
    assert is_achieved == sorted(is_achieved, reverse=True) and is_achieved[0]
    assert "below the minimum" in str(contraction(post, data[0], BETA, 1.0, K=1))


@pytest.mark.slow
def test_all_conditions_are_met_at_large_n():
    n, p, beta = 20_000, 9, np.r_[1.0, np.zeros(8)]
    X, y = simulate_regression(n, p, beta=beta)
    prior = jss.SpikeSlab(jss.IIDBernoulli(p, 0.005), slab=SLAB, variance=dist.LogNormal(0.0, 3.0))
    report = contraction(
        sample_exact_posterior(X, y, prob=0.005, draw_count=400, prior=prior), X, beta, 1.0
    )
    assert {row.verdict for row in report.rows} == {"met", ""}


def test_upper_bound_is_not_used_as_lambda(data, post):
    report = contraction(post, data[0], BETA, 1.0, K=2, work=0)
    assert report.lambda_lower == 0 < muev(data[0], 6, [0, 1]).upper <= report.lambda_upper
    assert (report.r_n_upper, report.beta_min_margin_lower) == (np.inf, 0)
    assert get_statuses(report)["3.2 lambda = MUEV((K + 1) s)"] == "undecided"
    assert report.scalars().keys() == contraction(post, data[0]).scalars().keys()


def test_report_is_invariant_to_units_and_column_order(data, post):
    X, y = data
    frame = pd.DataFrame(X * COLUMN_SCALES + 7, columns=list("abcdefgh"))
    rescaled = sample_exact_posterior(frame, 50 * y, prior=PRIOR)
    beta = pd.Series(50 * BETA / COLUMN_SCALES, frame.columns).iloc[::-1]
    actual = contraction(rescaled, frame.iloc[:, ::-1], beta, 50.0).scalars()
    for name, value in contraction(post, X, BETA, 1.0).scalars().items():
        has_response_units = name.endswith(("error", "radius")) or name.startswith(
            "beta_min_threshold"
        )
        factor = 50 if has_response_units or name in ("sigma", "beta_min") else 1
        assert actual[name] == pytest.approx(factor * value, rel=1e-5), name


def test_estimate_replaces_omitted_true_parameters(data, post):
    report, centred = contraction(post, data[0]), data[0] - data[0].mean(axis=0)
    is_selected = np.isin(np.arange(P), post.top_models(1).variables[0])
    estimate = is_selected * np.linalg.lstsq(centred * is_selected, centred @ post.coef)[0]
    explicit = contraction(post, data[0], estimate, post.sigma)
    assert report.scalars() == pytest.approx(explicit.scalars())
    assert report.estimated
    assert not explicit.estimated
    assert "posterior estimate" in str(report)
    assert "posterior estimate" not in str(explicit)


def test_estimate_retains_signal_split_among_duplicates(data):
    X = data[0].copy()
    X[:, 5] = X[:, 6] = X[:, 0]
    xi = np.eye(P, dtype=bool)[np.tile([0, 5, 6, 0, 5], 4)]
    synthetic_post = build_posterior(prepare_dataset(X, data[1]), xi, 2.0 * xi, prior=PRIOR)
    report = contraction(synthetic_post, X)
    assert synthetic_post.pip.max() < 0.5
    assert len(report.support) == 1
    assert report.prediction_error < 1e-6


@pytest.mark.slow
def test_sampled_fit_attains_rate_and_report_survives_saving(tmp_path):
    data = jss.simulate.dataset(n=100, p=200, s=3, seed=0, signal=1.0)
    post = jss.fit(data.X, data.y, seed=0)
    report = contraction(post, data.X, data.beta, 1.0)
    assert report.mass_supersets == 1
    assert report.l2_error < report.l2_radius < 2 * report.epsilon_n
    assert report.lambda_achieved_lower > 0
    post.save(tmp_path / "fit.npz")
    loaded = contraction(jss.load(tmp_path / "fit.npz"), data.X, data.beta, 1.0)
    assert loaded.scalars() == pytest.approx(report.scalars())


def test_summary_fit_requires_X_in_same_units(data):
    X, y = data[0] * COLUMN_SCALES, data[1]
    centred_X, centred_y = X - X.mean(axis=0), y - y.mean()
    summary = jss.fit_summary(
        centred_X.T @ centred_X, centred_X.T @ centred_y, centred_y @ centred_y, N, PRIOR
    )
    fits = summary, jss.fit(X, y, PRIOR, seed=0)
    first, second = (contraction(post, X, BETA / COLUMN_SCALES, 1.0).l2_error for post in fits)
    assert first == pytest.approx(second)
    with pytest.raises(ValueError, match="in the same units"):
        contraction(summary, data[0])


def test_empty_true_model_and_g_prior(data, post):
    null_report = contraction(post, data[0], np.zeros(P), 1.0)
    assert (null_report.s, null_report.mass_supersets, null_report.mass_true_model) == (1, 1, 0)
    g_prior_post = dataclasses.replace(
        post, stated_prior=jss.SpikeSlab(PRIOR.model, slab=jss.GPrior(N))
    )
    report = contraction(g_prior_post, data[0], BETA, 1.0)
    assert np.isnan([report.K, report.mass_contraction, report.lambda_lower]).all()
    assert get_statuses(report)["3.7 mass: all four"] == "undecided"
    assert report.M2_achieved_upper == contraction(post, data[0], BETA, 1.0).M2_achieved_upper
    assert contraction(g_prior_post, data[0], BETA, 1.0, K=1).mass_contraction > 0.5


def test_forced_and_constant_columns(data):
    X, y = np.c_[data[0], np.full(N, 7.0)], data[1]
    xi = np.tile(np.isin(np.arange(P + 1), [0, 1, 5]), (8, 1))
    for p in (P - 1, P):  # a prior may count the constant column or not
        prior = jss.SpikeSlab(jss.IIDBernoulli(p, 0.2))
        synthetic_post = build_posterior(prepare_dataset(X, y, always=[5]), xi, prior=prior)
        report = contraction(synthetic_post, X, np.r_[BETA, 0], 1.0)
        assert (report.s, report.p, report.mass_true_model) == (3, p + 1, 1)
        assert pytest.approx(-np.log(0.2**2 * 0.8 ** (p - 2)) / (3 * np.log(p + 1))) == report.A1


@pytest.mark.parametrize("fixture_name", ["post", "continuous_spike_post"])
@pytest.mark.slow
def test_draw_functions_match_under_jit_and_vmap(fixture_name, request):
    samples = request.getfixturevalue(fixture_name).samples  # each chain acts as a posterior
    true_betas = BETA * np.linspace(0.9, 1.1, 4)[:, None]

    def summarize_draws(index, beta, sigma2, true_beta):
        draws = draw_statistics(index, beta, sigma2, true_beta, 1.0, dense=samples.dense)
        masses = set_masses(draws, variance_error=0.1, extra=1, z0n=0.02, radius=0.35)
        return masses | achieved_bounds(draws, 0.9)

    arrays = samples.index, samples.beta, samples.sigma2, true_betas
    batch = jax.jit(jax.vmap(summarize_draws))(*arrays)
    for i, posterior_arrays in enumerate(zip(*arrays, strict=True)):
        for name, value in summarize_draws(*posterior_arrays).items():
            assert batch[name][i] == pytest.approx(value, rel=1e-4), name


@pytest.mark.slow
def test_peak_memory_is_linear_in_size_of_X():
    n, p, rng = 100, 50_000, np.random.default_rng(0)
    X = rng.integers(0, 3, (n, p), np.int8)
    X[:, 40_000] = np.where(np.arange(n) < 5, 1, X[:, 0])
    beta = np.r_[1.0, 1.0, np.zeros(p - 2)]
    index = np.tile(np.array([0, 1, 7, 9], np.int32), (2, 50, 1))
    draws = Draws(p, index, beta[index] + 0.1, np.zeros((2, 50)), np.ones((2, 50)))
    estimates = dict(pip=beta, pip_mcse=0 * beta, coef=beta, intercept=0, sigma=1, converged=True)
    dataset, prior = prepare_dataset(X, X[:, 0] + rng.normal(size=n)), jss.presets.castillo(n, p)
    synthetic_post = Posterior.from_fit(
        dataset, draws, kernel="synthetic", prior=prior, **estimates
    )
    tracemalloc.start()
    report = contraction(synthetic_post, X, beta, 1.0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * n * p * 2
    near_duplicate_eigenvalue = 1 - np.corrcoef(X[:, 0], X[:, 40_000])[0, 1]
    assert 0 < report.lambda_upper <= report.lambda_achieved_upper <= near_duplicate_eigenvalue


def test_plot_marks_achieved_radius(data, post):
    plt = pytest.importorskip("matplotlib.pyplot")
    report = contraction(post, data[0], BETA, 1.0)
    figure = report.plot()
    assert figure.axes[0].lines[0].get_xdata()[0] == report.l2_radius
    assert sum(bar.get_height() for bar in figure.axes[2].patches) == pytest.approx(1)
    plt.close(figure)


def test_invalid_input_error_names_cause(data, post):
    X, y = data
    cases = {
        "59 rows but the fit used 60": lambda: contraction(post, X[1:]),
        "7 columns": lambda: contraction(post, X[:, 1:]),
        "missing values": lambda: contraction(post, np.where(np.eye(N, P), np.nan, X)),
        "beta has 2 entries": lambda: contraction(post, X, BETA[:2]),
        "in the same units": lambda: contraction(post, 2 * X),
        "only the description": lambda: contraction(
            dataclasses.replace(post, stated_prior="custom"), X
        ),
        "level must be .*got 95": lambda: contraction(post, X, level=95),
        "K must be .*got -1": lambda: contraction(post, X, K=-1),
        "got a binomial fit": lambda: contraction(dataclasses.replace(post, family="binomial"), X),
        "got a weighted fit": lambda: contraction(
            sample_exact_posterior(X, y, weights=np.arange(1.0, N + 1)), X
        ),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="post must be"):
        contraction(X, post)
