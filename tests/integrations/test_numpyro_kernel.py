"""`SpikeSlabGibbs` and `gibbs_block` inside NumPyro's samplers."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, SVI, HMCGibbs, Trace_ELBO, autoguide
from scipy import special, stats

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
    ExactPosterior,
    assert_mean_matches,
    iterate_models,
    make_size_log_prior,
)
from tests.helpers.two_devices import run_on_two_devices


def run_and_check_mcmc(chain_method, key=KEY, **options):
    """Run two chains of `SpikeSlabGibbs`, and compare them with the exact posterior."""
    mcmc = MCMC(
        jss.SpikeSlabGibbs(make_prior(), **options),
        num_warmup=10,
        num_samples=3200,
        num_chains=2,
        chain_method=chain_method,
        progress_bar=False,
    )
    mcmc.run(key, X, y, extra_fields=["overflow"])
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    assert_draws_match(draws["xi"], draws["beta"], draws["sigma2"], compute_exact_posterior())
    # Given sigma2, the intercept of the centred columns is N(mean(y), sigma2 / N).
    centered_intercept = draws["intercept"] + draws["beta"] @ X.mean(0)
    z_scores = (centered_intercept - y.mean()) / np.sqrt(draws["sigma2"] / N)
    assert stats.kstest(z_scores.ravel(), "norm").pvalue > 1e-4
    assert_uncorrelated(*draws["sigma2"])
    assert not mcmc.get_extra_fields()["overflow"].any()
    return mcmc


def assert_uncorrelated(first, second):
    """Allow 5 standard errors of the correlation of independent, rapidly mixing sequences."""
    assert abs(np.corrcoef(first, second)[0, 1]) < 5 / np.sqrt(len(first))


@pytest.mark.slow
def test_sequential_chains_match_exact_posterior_with_raw_key():
    run_and_check_mcmc("sequential", jax.random.PRNGKey(0), max_size=CAPACITY)


@pytest.mark.slow
def test_vectorized_chains_match_exact_posterior_and_convert_to_arviz():
    mcmc = run_and_check_mcmc("vectorized", max_size=CAPACITY)
    inference_data = pytest.importorskip("arviz").from_numpyro(mcmc, log_likelihood=True)
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    mean = draws["intercept"][..., None] + draws["beta"] @ X.T
    expected = stats.norm(mean, np.sqrt(draws["sigma2"])[..., None]).logpdf(y)
    np.testing.assert_allclose(inference_data["log_likelihood"]["y"], expected, atol=1e-3)
    np.testing.assert_array_equal(inference_data["posterior"]["xi"], draws["xi"])


@pytest.mark.slow
def test_run_resumes_from_warmup_state_with_new_key():
    kernel = jss.SpikeSlabGibbs(make_prior(), max_size=CAPACITY)
    mcmc = MCMC(kernel, num_warmup=20, num_samples=400, progress_bar=False)
    mcmc.warmup(KEY, X, y)

    def draw_variances(key):
        mcmc.run(key, X, y)
        return np.asarray(mcmc.get_samples()["sigma2"])

    first, independent, repeated = (draw_variances(jax.random.key(seed)) for seed in (1, 2, 1))
    np.testing.assert_array_equal(first, repeated)
    assert (first != independent)[:20].all()  # the new key applies from the first step
    assert_uncorrelated(first, independent)
    mcmc.post_warmup_state = mcmc.last_state
    continued = draw_variances(mcmc.last_state.rng_key)
    assert not np.isin(continued[:20], first).any()
    assert_uncorrelated(first, continued)


@pytest.mark.slow
def test_chain_is_nan_after_overflow():
    kernel = jss.SpikeSlabGibbs(make_prior(UNIFORM_LOG_W), max_size=CAPACITY)
    state = kernel.init(KEY, 0, None, (X, y), {})
    for _ in range(20):
        state = kernel.sample(state, (X, y), {})
    assert state.overflow and np.isnan(state.z["beta"]).all() and np.isnan(state.z["sigma2"])


def run_parallel_chains():
    assert len(jax.devices()) == 2
    run_and_check_mcmc("parallel")


@pytest.mark.slow
def test_parallel_chains_match_exact_posterior_with_automatic_capacity():
    run_on_two_devices(run_parallel_chains)


GROUP = np.arange(N) % 4
Z = (X - X.mean(0)) / X.std(0) + 0.3  # a non-zero mean, which `gibbs_block` must not remove
GROUPED_Y = (
    0.6 * Z[:, 0] + np.array([1.5, -1, 0, 0.5])[GROUP] + np.random.default_rng(2).normal(size=N)
)


def random_effects_model():
    effect_std = numpyro.sample("effect_std", dist.LogNormal(0.0, 0.5))
    effects = numpyro.sample("effects", dist.Normal(np.zeros(4), effect_std))
    _, beta, sigma2 = jss.SpikeSlab.unpack(numpyro.sample("selection", make_prior()))
    numpyro.sample("y", dist.Normal(effects[GROUP] + Z @ beta, sigma2**0.5), obs=GROUPED_Y)


def make_gibbs_block(prior):
    return jss.gibbs_block(
        prior, Z, GROUPED_Y, lambda sites: sites["effects"][GROUP], max_size=CAPACITY
    )


def integrate_random_effects_model():
    """Return the exact posterior, and the posterior mean of `effect_std`.

    Given xi, sigma and `ratio = effect_std / sigma`, y is Gaussian. The last two are integrated on
    logarithmic grids.
    """
    ratio, sigma = np.geomspace(0.02, 20, 60)[:, None], np.geomspace(0.3, 4, 60)
    log_prior = stats.lognorm(0.5).logpdf(ratio * sigma)
    log_prior += stats.invgamma(3, scale=2).logpdf(sigma**2)
    log_prior += np.log(ratio * sigma**3)  # the Jacobian
    model_log_prior = make_size_log_prior(TRUNCATED_LOG_W)
    models, log_joint, conditional_coef = np.array(list(iterate_models(P, CAPACITY - 1))), [], []
    for xi in models:
        covariance = np.eye(N) + Z * xi @ Z.T + ratio[..., None] ** 2 * (GROUP[:, None] == GROUP)
        solution, log_det = np.linalg.solve(covariance, GROUPED_Y), np.linalg.slogdet(covariance)[1]
        quadratic_form = (solution @ GROUPED_Y)[:, None] / sigma**2
        log_likelihood = -N * np.log(sigma) - (log_det[:, None] + quadratic_form) / 2
        log_joint.append(model_log_prior(xi) + log_prior + log_likelihood)
        conditional_coef.append(solution @ Z * xi)
    weight = special.softmax(log_joint)
    probability, coef = weight.sum((1, 2)), np.einsum("mrs,mrj->j", weight, conditional_coef)
    exact = ExactPosterior(probability @ models, coef, (weight * sigma).sum(), models, probability)
    return exact, (weight * ratio * sigma).sum()


@pytest.mark.slow
def test_gibbs_block_with_random_effects_matches_exact_posterior():
    gibbs_fn = make_gibbs_block(make_prior())
    kernel = HMCGibbs(NUTS(random_effects_model), gibbs_fn, gibbs_sites=["selection"])

    @jax.jit
    def run_mcmc(key):
        mcmc = MCMC(kernel, num_warmup=300, num_samples=6400, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples(group_by_chain=True)

    draws, (expected, expected_std) = run_mcmc(KEY), integrate_random_effects_model()
    assert_draws_match(*jss.SpikeSlab.unpack(draws["selection"]), expected)
    assert_mean_matches(
        compute_batch_means(draws["effect_std"]), expected_std, max_standard_error=0.015
    )


def build_dependent_prior(sites):
    return jss.SpikeSlab(
        jss.IIDBernoulli(P, sites["prob"]),
        slab=dist.Normal(0.0, sites["slab_variance"] ** 0.5),
        variance=dist.InverseGamma(3.0, 2.0),
    )


def integrate_dependent_model(response):
    """Return the posterior under `prob ~ Beta(1, 2)` and `slab_variance ~ InverseGamma(2, 0.2)`."""
    variance, shape = np.geomspace(1e-3, 100, 80), 3 + N / 2
    models, log_joint, coef, rate = np.array(list(iterate_models(P))), [], [], []
    for xi in models:
        covariance = np.eye(N) + variance[:, None, None] * (Z * xi @ Z.T)
        solution = np.linalg.solve(covariance, response)
        rate.append(2 + solution @ response / 2)
        log_prior = stats.invgamma(2, scale=0.2).logpdf(variance) + np.log(variance)
        log_prior += special.betaln(1 + xi.sum(), 2 + P - xi.sum())
        log_joint.append(
            log_prior - np.linalg.slogdet(covariance)[1] / 2 - shape * np.log(rate[-1])
        )
        coef.append(variance[:, None] * solution @ Z * xi)
    weight = special.softmax(log_joint)
    sigma = (weight * np.sqrt(rate)).sum() * special.poch(shape, -0.5)
    probability, mean_coef = weight.sum(1), np.einsum("mv,mvj->j", weight, coef)
    return ExactPosterior(probability @ models, mean_coef, sigma, models, probability)


@pytest.mark.slow
def test_gibbs_block_with_dependent_prior_matches_exact_posterior():
    """The other sites are conjugate, so exact draws replace NUTS."""
    response = GROUPED_Y - np.array([1.5, -1, 0, 0.5])[GROUP]
    gibbs_fn = jss.gibbs_block(build_dependent_prior, Z, response)

    def update_sites(value, key):
        (xi, beta, sigma2), keys = jss.SpikeSlab.unpack(value), jax.random.split(key, 3)
        size, rate = xi.sum(), 0.2 + beta @ beta / sigma2 / 2
        sites = {
            "prob": jax.random.beta(keys[0], 1 + size, 2 + P - size),
            "slab_variance": rate / jax.random.gamma(keys[1], 2 + size / 2),
        }
        value = gibbs_fn(keys[2], {"selection": value}, sites)["selection"]
        return value, value

    empty_model = jss.SpikeSlab.pack(np.zeros(P), np.zeros(P), 1.0)
    _, draws = jax.lax.scan(update_sites, empty_model, jax.random.split(KEY, 12900))
    assert_draws_match(
        *jss.SpikeSlab.unpack(draws[None, 100:]), integrate_dependent_model(response)
    )


@pytest.mark.slow
def test_gibbs_block_returns_nan_on_overflow():
    gibbs_fn = make_gibbs_block(make_prior(30.0 * np.arange(P + 1)))
    empty_model = jss.SpikeSlab.pack(np.zeros(P), np.zeros(P), 1.0)
    sites = gibbs_fn(KEY, {"selection": empty_model}, {"effects": np.zeros(4)})
    assert np.isnan(sites["selection"]).all()


def run_nuts():
    MCMC(NUTS(random_effects_model), num_warmup=1, num_samples=1).run(KEY)


def run_svi():
    guide = autoguide.AutoNormal(random_effects_model)
    svi = SVI(random_effects_model, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
    svi.run(KEY, 1, progress_bar=False)


@pytest.mark.slow
@pytest.mark.parametrize("run_inference", [run_nuts, run_svi])
def test_gradient_based_inference_raises_error_that_names_gibbs_interfaces(run_inference):
    with pytest.raises(ValueError, match=r"SpikeSlabGibbs.*gibbs_block"):
        run_inference()


INVALID_CALLS = {
    "only jspikeslab.fit models": lambda: jss.gibbs_block(make_prior(), INCOMPLETE_X, y, dict.get),
    "max_size must be .* got 0": lambda: jss.SpikeSlabGibbs(max_size=0),
    "init_params must be None": lambda: jss.SpikeSlabGibbs().init(KEY, 0, {}, (X, y), {}),
    "proper variance prior": lambda: make_gibbs_block(jss.presets.default(N, P)),
    "slab_scale=None": lambda: make_gibbs_block(
        jss.SpikeSlab(make_prior().model, variance=dist.Delta(1.0), slab_scale=dist.HalfNormal())
    ),
    "must be the SpikeSlab": lambda: make_gibbs_block(jss.presets.default),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_raises_descriptive_error(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()
