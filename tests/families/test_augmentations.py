"""Geweke tests of the augmentations, and the error of their approximate samplers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jspikeslab.api.traced import build_raw_design
from jspikeslab.core.random_stream import RandomStream, draw_seeds
from jspikeslab.data.row_inputs import RowInputs
from jspikeslab.families import counts, gumbel_mixture, polya_gamma_series, shape_parameter
from jspikeslab.families.augmentation import Draw
from jspikeslab.families.censoring import invert_truncated_normal
from jspikeslab.families.offset import build_response_augmentation
from jspikeslab.families.registry import get_family
from tests.helpers.likelihood_cases import PARAMETER_NAMES, build_reference

N, REPLICATE_COUNT, SWEEP_COUNT = 6, 4000, 12
COLUMN, OFFSET = np.linspace(-1.5, 1.5, N), np.array([-1, 0, 1, -0.5, 0.5, 2])
PRIOR_STD, NOISE_STD, CENSORING_BOUND = 0.5, 0.7, -0.3

# The offsets and the trials give both small and extreme counts, which have different samplers.
GEWEKE_CASES = {
    "negative binomial": ("negative_binomial", {"offset": 2.5 * OFFSET}),
    "trials": ("binomial", {"offset": 4 * OFFSET, "trials": np.array([1e3, 1, 200, 30, 7, 1e5])}),
    "binary with offset": ("binomial", {"offset": OFFSET}),
    "student t": ("student_t", {}),
    "censored": ("gaussian", {"censored": None}),
}


@pytest.fixture(autouse=True)
def use_float64():
    with jax.enable_x64(True):
        yield


def get_parameter_prior(family):
    """Return the CDF and the quantile function of the dispersion or of the df."""
    if family == "negative_binomial":
        return lambda r: np.exp(-(r**-0.5)), lambda u: np.log(u) ** -2
    gamma = stats.gamma(2, scale=10)
    return lambda df: 1 - gamma.sf(df) / gamma.sf(1), lambda u: gamma.isf((1 - u) * gamma.sf(1))


@pytest.mark.parametrize(("family", "rows"), GEWEKE_CASES.values(), ids=GEWEKE_CASES)
def test_alternating_data_and_parameter_updates_preserves_the_prior(family, rows):
    """Geweke's test, with independent chains that start from the prior."""
    rng, (compute_cdf, compute_quantile) = np.random.default_rng(0), get_parameter_prior(family)
    name, likelihood = PARAMETER_NAMES.get(family), get_family(family)
    sigma = NOISE_STD if likelihood.has_noise_variance else 1.0

    @jax.jit
    @jax.vmap
    def update_latent(key, y, theta, parameter):
        design = build_raw_design(COLUMN[None], y, N - 1, np.ones(1))
        inputs = {"censored": y == CENSORING_BOUND} if "censored" in rows else rows
        augmentation = build_response_augmentation(likelihood, RowInputs(**inputs), design)
        latent = augmentation.init(design)
        latent = latent._replace(**{name: parameter}) if name else latent
        draw = Draw(jnp.zeros(1, int), theta[1:], jnp.array(sigma**2), theta[0])
        latent = augmentation.update(key, latent, design, draw, False)
        design = augmentation.condition_design(latent, design)
        parameter = augmentation.get_extras(latent).get(name, parameter)
        return design.response, design.sqrt_weight**2 / sigma**2, parameter

    Z, theta = np.column_stack([np.ones(N), COLUMN]), rng.normal(0, PRIOR_STD, (REPLICATE_COUNT, 2))
    parameter = initial_parameter = compute_quantile(rng.random(REPLICATE_COUNT))
    for sweep in range(SWEEP_COUNT):
        integer_rows = rows | {"trials": np.asarray(rows.get("trials", 1), int)}
        reference = build_reference(family, theta @ Z.T, sigma, parameter[:, None], integer_rows)
        y = reference.rvs(random_state=rng).astype(float)
        y = np.minimum(y, CENSORING_BOUND) if "censored" in rows else y
        keys = jax.random.split(jax.random.key(sweep), REPLICATE_COUNT)
        response, weight, parameter = map(np.asarray, update_latent(keys, y, theta, parameter))
        covariance = np.linalg.inv(Z.T @ (weight[..., None] * Z) + np.eye(2) / PRIOR_STD**2)
        noise = np.linalg.cholesky(covariance) @ rng.normal(size=(REPLICATE_COUNT, 2, 1))
        theta = (covariance @ ((weight * response) @ Z)[..., None] + noise)[..., 0]

    # The residuals of the last data detect errors that leave the marginal priors intact.
    reference = build_reference(family, theta @ Z.T, sigma, parameter[:, None], integer_rows)
    is_discrete = hasattr(reference.dist, "pmf")
    lower = reference.cdf(y - is_discrete)
    upper = np.where((y == CENSORING_BOUND) & ("censored" in rows), 1, reference.cdf(y))
    ranks = [*stats.norm.cdf(theta.T / PRIOR_STD), *rng.uniform(lower, upper).T]
    if family == "student_t":
        ranks += list(stats.chi2.cdf(parameter * weight.T * sigma**2, parameter))
    if name:
        ranks.append(compute_cdf(parameter))
        assert stats.spearmanr(parameter, initial_parameter).statistic < 0.5
    assert stats.kstest(ranks, "uniform", axis=1).pvalue.min() > 1e-3 / len(ranks)


def compute_polya_gamma_cumulant(order, tilt):
    """Return a cumulant of PG(1, tilt), from 1e5 terms of its series and a tail integral."""
    k = np.arange(100_000)[:, None] + 0.5
    total = ((2 * (np.pi * k) ** 2 + np.square(tilt) / 2) ** -order).sum(0)
    return [total + 1 / (2 * np.pi**2 * len(k)), total, 2 * total][order - 1]


def test_polya_gamma_series_has_the_stated_cumulant_errors():
    tilt = np.r_[0, 0.29, 0.31, np.geomspace(0.01, 300, 40)]
    scales, mean, variance = polya_gamma_series.compute_unit_terms(jnp.asarray(tilt))
    actual = [
        scales.sum(0) + mean,
        (scales**2).sum(0) + variance,
        2 * (scales**3).sum(0) + 3 * variance**2 / mean,
    ]
    for order, limit in enumerate([1e-7, 1e-7, np.where(tilt <= 6, 1e-3, 0.03)], 1):
        error = np.abs(actual[order - 1] / compute_polya_gamma_cumulant(order, tilt) - 1)
        np.testing.assert_array_less(error, limit)


def test_polya_gamma_draws_match_the_laplace_transform():
    draw_count = 20_000
    shape, tilt = np.array([[0.05, 0.7, 2.5, 2.5, 31.4, 1e5], [0, 3, -0.2, 12, 2, 1.0]])

    @jax.jit
    @jax.vmap
    def draw_variates(seed):
        stream = RandomStream(seed, counts.ROW_UINT32_COUNT * len(tilt), float)
        gammas = stream.draw_gamma(jnp.asarray(shape), (polya_gamma_series.TERM_COUNT, len(tilt)))
        arguments = gammas, jnp.asarray(shape), jnp.asarray(tilt)
        return polya_gamma_series.draw_polya_gamma_series(stream, *arguments)

    omega = np.asarray(draw_variates(draw_seeds(jax.random.key(0), (draw_count,))))
    for multiple in (0.2, 1.0):
        t = multiple / np.sqrt(shape * compute_polya_gamma_cumulant(2, tilt))
        log_expected = shape * np.log(np.cosh(tilt / 2) / np.cosh(np.sqrt(tilt**2 / 4 + t / 2)))
        ratio = np.exp(-t * omega - log_expected)
        np.testing.assert_array_less(np.abs(ratio.mean(0) - 1), 4.5 * stats.sem(ratio))


def test_gumbel_mixture_has_the_stated_error():
    x = np.random.default_rng(0).uniform(gumbel_mixture.MIN_LOG_RATE, np.log(1e10), 40_000)
    *_, probabilities = gumbel_mixture.evaluate_components(x, gumbel_mixture.compute_weight_table())
    assert np.abs(probabilities.sum(0) - 1).max() < 2e-5
    assert probabilities[[0, -1]].sum(0).max() < 1e-4  # a step rarely leaves its window


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_count_precision_is_within_a_factor_of_the_information(dtype):
    successes, failures = np.array([[1e5, 2, 0, 30, 1e5, 3], [5, 1e6, 1e9, 1e5, 1e10, 4]])
    psi = np.log(np.maximum(successes, 1) / failures)
    arguments = (jnp.asarray(values, dtype) for values in (successes, failures, psi))
    draw = jax.jit(jax.vmap(counts.draw_working_data, (0, None, None, None)))
    response, precision = draw(draw_seeds(jax.random.key(0), (4000,)), *arguments)
    information = (successes + failures) / (2 + 2 * np.cosh(psi))
    np.testing.assert_array_less(np.mean(precision, 0), 8 * information)
    # The expected gradient of the Gaussian log likelihood is that of the true one (Fisher).
    gradient = np.asarray(precision * (response - psi.astype(dtype)), float)
    expected = successes - (successes + failures) / (1 + np.exp(-psi))
    np.testing.assert_array_less(np.abs(gradient.mean(0) - expected), 4.5 * stats.sem(gradient))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_truncated_normal_matches_scipy_far_in_the_tail(dtype):
    uniform, bound = (a.ravel() for a in np.meshgrid([1e-7, 0.1, 0.9], [-40, 0, 5, 9.9, 10, 30]))
    actual = jax.jit(invert_truncated_normal)(
        jnp.asarray(uniform, dtype), jnp.asarray(bound, dtype)
    )
    expected = stats.truncnorm.isf(uniform, bound, np.inf)
    np.testing.assert_allclose(actual - bound, expected - bound, rtol=2e-3)


def test_stirling_error_matches_scipy():
    x = np.geomspace(1e-3, 1e4, 200)
    expected = special.gammaln(x) - (x - 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2
    actual = jax.jit(shape_parameter.compute_stirling_error)(x)
    np.testing.assert_allclose(actual, expected, atol=4e-8)
