"""The priors as distributions, compared with SciPy and closed forms. No posterior is sampled."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer import Predictive
from scipy import special, stats

import jspikeslab as jss
from jspikeslab.presets import PRESETS
from tests.helpers import exact_posteriors

KEY = jax.random.key(0)
jit = partial(
    jax.jit, compiler_options={"xla_backend_optimization_level": 0}
)  # each program runs once


def make_size_log_weights(p):
    return np.where(np.arange(p + 1) <= 3, np.sin(np.arange(p + 1)), -np.inf)


def make_size_log_pmf(log_w):
    return exact_posteriors.make_size_log_prior(special.log_softmax(log_w))


def make_beta_bernoulli_log_pmf(a, b):
    return lambda xi: (
        exact_posteriors.make_beta_bernoulli_log_prior(a, b)(xi) - special.betaln(a, b)
    )


def make_inclusion_probabilities(p):
    return np.linspace(1, 0, p)  # one variable is always included, and one always excluded


# Each entry maps p to a model prior and its reference log probability function.
MODELS = {
    "bernoulli": lambda p: (
        jss.IIDBernoulli(p, 0.3),
        exact_posteriors.make_bernoulli_log_prior(0.3),
    ),
    "per-variable bernoulli": lambda p: (
        jss.IIDBernoulli(p, make_inclusion_probabilities(p)),
        exact_posteriors.make_bernoulli_log_prior(make_inclusion_probabilities(p)),
    ),
    "beta-bernoulli": lambda p: (jss.BetaBernoulli(p, 0.5, p), make_beta_bernoulli_log_pmf(0.5, p)),
    "complexity": lambda p: (
        jss.Complexity(p, 0.7, 0.5),
        make_size_log_pmf(-np.arange(p + 1) * np.log(0.7 * p**0.5)),
    ),
    "sizes": lambda p: (
        jss.SizePrior(make_size_log_weights(p)),
        make_size_log_pmf(make_size_log_weights(p)),
    ),
}


def enumerate_models(p):
    return (np.arange(2**p)[:, None] >> np.arange(p)) & 1


def compute_log_prob_from_factors(distribution, xi):
    variable_log_odds, size_log_weight = distribution.factors()
    with np.errstate(invalid="ignore"):
        terms = np.where(
            variable_log_odds == np.inf,
            np.where(xi, 0, -np.inf),
            np.where(xi, variable_log_odds, 0),
        )
    return terms.sum(-1) + size_log_weight[xi.sum(-1)]


def test_model_priors_sum_to_one():
    distributions = [build_case(p)[0] for build_case in MODELS.values() for p in range(1, 13)]
    totals = [
        np.exp(compute_log_prob_from_factors(distribution, enumerate_models(distribution.p))).sum()
        for distribution in distributions
    ]
    np.testing.assert_allclose(totals, 1, rtol=1e-12)
    compute_totals = jit(
        lambda: [
            jnp.exp(distribution.log_prob(enumerate_models(distribution.p))).sum()
            for distribution in distributions[::11]
        ]
    )
    np.testing.assert_allclose(compute_totals(), 1, rtol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_model_prior_log_prob_and_samples_match_reference(name):
    (distribution, log_prior), models = MODELS[name](5), enumerate_models(5)
    expected = np.array([log_prior(xi > 0) for xi in models])
    np.testing.assert_allclose(
        compute_log_prob_from_factors(distribution, models), expected, rtol=1e-12
    )

    @jit
    def evaluate_traced(distribution):
        return (
            distribution.log_prob(models),
            distribution.log_prob(2 * models[1]),
            distribution.sample(KEY, (100, 200)),
        )

    log_prob, nonbinary_log_prob, draws = map(np.asarray, evaluate_traced(distribution))
    np.testing.assert_allclose(log_prob, expected, rtol=1e-5)
    assert nonbinary_log_prob == -np.inf and draws.shape == (100, 200, 5)
    counts, is_in_support = (
        np.bincount(draws.reshape(-1, 5) @ 2 ** np.arange(5), minlength=32),
        expected > -np.inf,
    )
    assert not counts[~is_in_support].any()
    assert (
        stats.chisquare(counts[is_in_support], 20_000 * np.exp(expected[is_in_support])).pvalue
        > 1e-4
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 100_000), st.floats(0.01, 100), st.floats(0.01, 1e6))
def test_beta_bernoulli_sizes_are_beta_binomial(p, a, b):
    expected = stats.betabinom(p, a, b).logpmf(np.arange(p + 1))
    np.testing.assert_allclose(jss.BetaBernoulli(p, a, b).log_size_pmf(), expected, 1e-9, 1e-6)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 100_000), st.floats(0.01, 100), st.floats(0, 5))
def test_complexity_prior_decays_geometrically(p, c, a):
    log_pmf = jss.Complexity(p, c, a).log_size_pmf()
    assert special.logsumexp(log_pmf) == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(np.diff(log_pmf), -np.log(c * p**a), atol=1e-8)


P = 3
PROBS, SCALES = np.array([0.2, 0.5, 0.7]), np.array([0.5, 1.0, 2.0])
# The spike, slab and variance prior, each paired with its SciPy equivalent, then `scale_by_sigma`.
PRIORS = {
    "dirac, cauchy": (
        (dist.Delta(0.0), None),
        (dist.Cauchy(0.0, SCALES), stats.cauchy(0, SCALES)),
        (dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2)),
        True,
    ),
    "dirac, multiscale": (
        (dist.Delta(0.0), None),
        (
            jss.Multiscale(dist.Laplace(0.0, SCALES), 0.02),
            exact_posteriors.MultiscaleReference(stats.laplace(0, SCALES), 0.02),
        ),
        (dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2)),
        True,
    ),
    "laplace, exponential": (
        (dist.Laplace(0.0, 0.1 * SCALES), stats.laplace(0, 0.1 * SCALES)),
        (dist.Exponential(2.0), stats.expon(0, 0.5)),
        (dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
        True,
    ),
    "normal, uniform, unscaled": (
        (dist.Normal(0.0, 0.1), stats.norm(0, 0.1)),
        (dist.Uniform(-1.0, 2.0), stats.uniform(-1, 3)),
        (dist.Uniform(2.0, 5.0), stats.uniform(2, 3)),
        False,
    ),
}


def build_prior(name):
    *pairs, scale_by_sigma = PRIORS[name]
    distributions = (distribution for distribution, _ in pairs)
    return jss.SpikeSlab(jss.IIDBernoulli(P, PROBS), *distributions, scale_by_sigma=scale_by_sigma)


def assert_drawn_from(name, values):
    (_, spike), (_, slab), (_, variance), scale_by_sigma = PRIORS[name]
    values = np.asarray(values, float).reshape(-1, 2 * P + 1)
    xi, beta, sigma2 = values[:, :P] == 1, values[:, P:-1], values[:, -1]
    standardized_beta = beta / np.sqrt(sigma2[:, None]) ** scale_by_sigma
    exact_posteriors.assert_mean_matches(xi, PROBS, max_standard_error=0.01)
    uniforms = [variance.cdf(sigma2), *(slab.cdf(standardized_beta)[xi[:, j], j] for j in range(P))]
    if spike is None:
        assert not beta[~xi].any()
    else:
        uniforms += [spike.cdf(standardized_beta)[~xi[:, j], j] for j in range(P)]
    assert min(stats.kstest(u, "uniform").pvalue for u in uniforms) > 1e-4
    assert (
        stats.spearmanr(np.abs(standardized_beta[:, 0]), np.abs(standardized_beta[:, 1])).pvalue
        > 1e-4
    )


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.slow
def test_samples_follow_component_distributions(name):
    draws = jit(lambda prior: prior.sample(KEY, (50, 100)))(build_prior(name))
    assert draws.shape == (50, 100, 2 * P + 1)
    assert_drawn_from(name, draws)


@pytest.mark.parametrize("name", PRIORS)
def test_log_prob_matches_scipy_inside_and_outside_support(name):
    (_, spike), (_, slab), (_, variance), scale_by_sigma = PRIORS[name]
    rng = np.random.default_rng(0)
    xi, sigma2 = rng.random((200, P)) < 0.6, rng.uniform(-0.5, 6, 200)
    beta = rng.normal(0.5, 1, (200, P)) * (xi | (rng.random((200, P)) < 0.3))
    unit = np.abs(sigma2[:, None]) ** (0.5 * scale_by_sigma)
    spike_log_density = (
        np.where(beta == 0, 0, -np.inf)
        if spike is None
        else spike.logpdf(beta / unit) - np.log(unit)
    )
    terms = np.where(
        xi, slab.logpdf(beta / unit) - np.log(unit / PROBS), spike_log_density + np.log1p(-PROBS)
    )
    expected = terms.sum(1) + variance.logpdf(sigma2)
    assert 20 < np.isfinite(expected).sum() < 180

    @jit
    def compute_log_probs(prior):
        values = prior.pack(xi, beta, sigma2)
        nonbinary_log_prob = prior.log_prob(values.at[:, 0].set(0.5))
        return prior.log_prob(values), jax.vmap(prior.log_prob)(values), nonbinary_log_prob

    *actual, nonbinary_log_prob = compute_log_probs(build_prior(name))
    np.testing.assert_allclose(actual, [expected, expected], rtol=1e-4, atol=1e-4)
    assert np.isneginf(nonbinary_log_prob).all()


def test_prior_samples_as_numpyro_site():
    name = "laplace, exponential"

    def model():
        with numpyro.plate("responses", 2):
            _, beta, sigma2 = jss.SpikeSlab.unpack(numpyro.sample("selection", build_prior(name)))
            numpyro.sample("y", dist.Normal(beta.sum(-1), sigma2**0.5))

    draws = jit(Predictive(model, num_samples=2500, parallel=True))(KEY)
    assert draws["selection"].shape == (2500, 2, 2 * P + 1)
    assert_drawn_from(name, draws["selection"])
    _, beta, sigma2 = map(np.asarray, jss.SpikeSlab.unpack(draws["selection"]))
    errors = (np.asarray(draws["y"]) - beta.sum(-1)) / np.sqrt(sigma2)
    assert stats.kstest(errors.ravel(), "norm").pvalue > 1e-4


def test_hyperparameters_can_be_vmapped():
    def sample_sizes_and_density(b, scale):
        prior = jss.SpikeSlab(
            jss.BetaBernoulli(P, 1.0, b), slab=dist.Normal(0.0, scale), variance=dist.Delta(4.0)
        )
        xi = prior.unpack(prior.sample(KEY, (4000,))).xi
        return xi.sum(-1), prior.log_prob(np.array([1.0, 0, 0, 0.7, 0, 0, 4]))

    b, scale = np.array([1.0, 5.0]), np.array([0.5, 2.0])
    sizes, density = map(np.asarray, jit(jax.vmap(sample_sizes_and_density))(b, scale))
    exact_posteriors.assert_mean_matches(sizes.T, P / (1 + b), max_standard_error=0.02)
    expected = stats.betabinom(P, 1, b).pmf(1) / P * stats.norm(0, 2 * scale).pdf(0.7)
    np.testing.assert_allclose(np.exp(density), expected, rtol=1e-5)


@pytest.mark.parametrize("component", [{"variance": jss.Jeffreys()}, {"slab": jss.GPrior(9)}])
def test_unsupported_sample_raises_with_remedy(component):
    prior = jss.SpikeSlab(jss.IIDBernoulli(P, 0.5), **{"variance": dist.Delta(1.0)} | component)
    with pytest.raises(NotImplementedError, match=r"cannot be sampled.*[Uu]se a"):
        jax.eval_shape(prior.sample, KEY)


PRESET_REPRS = {
    "default": "BetaBernoulli(400, 1, 400), spike=Delta(0), slab=Multiscale(Cauchy(0, 1), 0.3)",
    "jiang_sun": "Complexity(400, 1, 1), spike=Delta(0), slab=Cauchy(0, 1)",
    "castillo": "Complexity(400, 1, 1), spike=Delta(0), slab=Laplace(0, 1)",
    "george_mcculloch": "IIDBernoulli(400, 0.025), spike=Normal(0, 0.01), slab=Normal(0, 1)",
    "narisetty_he": "IIDBernoulli(400, 0.01762), spike=Normal(0, 0.03162), slab=Normal(0, 5.397)",
    "polygenic": "SizePrior(<401 values>), spike=Delta(0), slab=StudentT(4, 0, 1)",
    "spike_slab_lasso": "BetaBernoulli(400, 1, 400), spike=Laplace(0, 0.005), slab=Laplace(0, 1)",
}


@pytest.mark.parametrize("name", PRESETS)
def test_preset_has_documented_components_and_accepts_any_shape(name):
    preset = getattr(jss.presets, name)
    variance = "InverseGamma(0.01, 1e-20)" if name == "jiang_sun" else "Jeffreys()"
    hyperprior = ", slab_scale=LogUniform(0.05, 1)" if name == "polygenic" else ""
    expected = f"SpikeSlab(model={PRESET_REPRS[name]}, variance={variance}{hyperprior})"
    assert repr(preset(100, 400)) == expected
    for n, p in [(2, 0), (3, 1), (10, 11), (10**6, 2), (50, 10**6)]:
        log_weights = preset(n, p).model.factors()[1]
        assert np.isfinite(log_weights[: n // 2 + 1] if name == "polygenic" else log_weights).all()


@pytest.mark.parametrize(("n", "p", "size"), [(100, 400, 10), (200_000, 5000, 12)])
def test_narisetty_he_size_tail_probability_is_one_tenth(n, p, size):
    assert stats.binom(p, jss.presets.narisetty_he(n, p).model.prob).sf(size) == pytest.approx(0.1)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 5000), st.floats(0.01, 0.99))
def test_expected_size_equals_prior_mean(p, size_fraction):
    log_pmf = jss.presets.default(10, p, expected_size=size_fraction * p).model.log_size_pmf()
    assert np.exp(log_pmf) @ np.arange(p + 1) == pytest.approx(size_fraction * p)


@pytest.mark.parametrize(
    ("name", "options", "expected_text"),
    [
        ("default", {"family": "binomial"}, "slab=Multiscale(StudentT(4, 0, 1), 0.3)"),
        (
            "castillo",
            {"c": 2, "a": 3, "scale": 0.5},
            "(400, 2, 3), spike=Delta(0), slab=Laplace(0, 0.5)",
        ),
        ("narisetty_he", {"y_variance": 10}, "spike=Normal(0, 0.1), slab=Normal(0, 17.07)"),
        (
            "george_mcculloch",
            {"ratio": 5, "c": 10, "prob": 0.2},
            "0.2), spike=Normal(0, 0.02), slab=Normal(0, 0.2)",
        ),
        (
            "george_mcculloch",
            {"se": 3.0},
            "Normal(0, 30), variance=Jeffreys(), scale_by_sigma=False",
        ),
        (
            "spike_slab_lasso",
            {"spike_rate": 50, "slab_rate": 4},
            "Laplace(0, 0.02), slab=Laplace(0, 0.25)",
        ),
    ],
)
def test_preset_keywords_set_hyperparameters(name, options, expected_text):
    assert expected_text in repr(PRESETS[name](100, 400, **options))


def make_prior_factory(**components):
    return lambda: jss.SpikeSlab(**{"model": jss.IIDBernoulli(P, 0.5)} | components)


INVALID_PRIORS = {
    "slab must be continuous, got Poisson.1.": make_prior_factory(slab=dist.Poisson(1.0)),
    "spike must be continuous, got Bernoulli": make_prior_factory(spike=dist.Bernoulli(0.1)),
    "variance prior must be continuous, got Poisson": make_prior_factory(
        variance=dist.Poisson(1.0)
    ),
    "slab must be continuous.* point mass Delta.1.": make_prior_factory(slab=dist.Delta(1.0)),
    r"min_scale must be in \(0, 1\], got 2": lambda: jss.Multiscale(dist.Cauchy(), 2.0),
    "base must be .* on the reals": lambda: jss.Multiscale(dist.Exponential(1.0), 0.1),
    "location must be 0": make_prior_factory(spike=dist.Delta(1.0)),
    "no mass on negative values, got Normal.1, 1.": make_prior_factory(
        variance=dist.Normal(1.0, 1.0)
    ),
    "no mass on negative values, got Uniform": make_prior_factory(variance=dist.Uniform(-1.0, 1.0)),
    "known variance must be positive": make_prior_factory(variance=dist.Delta(0.0)),
    "scalar arguments": make_prior_factory(variance=dist.LogNormal(0.0, SCALES)),
    "slab's scale": make_prior_factory(slab=dist.Normal(0.0, -1.0, validate_args=False)),
    "spike's scale.* got nan": make_prior_factory(
        spike=dist.Laplace(0.0, np.nan, validate_args=False)
    ),
    "slab must be univariate": make_prior_factory(slab=dist.Normal(0.0, np.ones((P, P)))),
    "all p = 3 variables .* got 2": make_prior_factory(slab=dist.Normal(0.0, np.ones(2))),
    "for 5 columns, but X has 3": make_prior_factory(slab=dist.Normal(0.0, np.ones(5))),
    "same number of columns, got 3 and 4": make_prior_factory(
        spike=dist.Normal(0.0, SCALES), slab=dist.Normal(0.0, np.ones(4))
    ),
    "instance of a NumPyro distribution": make_prior_factory(slab=dist.Normal),
    "GPrior slab requires a Delta.* got spike=Normal": make_prior_factory(
        slab=jss.GPrior(3), spike=dist.Normal(0.0, 0.1)
    ),
    "requires .* scale_by_sigma=True, got .*=False": make_prior_factory(
        slab=jss.GPrior(3), scale_by_sigma=False
    ),
    "spike must not be a GPrior": make_prior_factory(spike=jss.GPrior(3)),
    "must be proper, got Jeffreys": make_prior_factory(slab=jss.Jeffreys()),
    "p = 4, but X has 3": make_prior_factory(model=jss.IIDBernoulli(4, 0.5)),
    "model prior must be discrete": make_prior_factory(model=dist.Normal(np.zeros(P), 1.0)),
    "must be over inclusion vectors": make_prior_factory(model=dist.Bernoulli(0.5)),
    "other than 0 and 1": make_prior_factory(model=dist.DiscreteUniform(np.zeros(P, int), 100)),
    "cannot cross": make_prior_factory(model=jss.SizePrior([0, -np.inf, -np.inf, 0])),
    "must be a SpikeSlab": partial(jss.IIDBernoulli, P, 0.5),
    "prob must be in .0, 1., got 1.5": partial(jss.IIDBernoulli, P, 1.5),
    "prob must be a scalar .* got shape .2,.": partial(jss.IIDBernoulli, P, [0.1, 0.2]),
    "p must be an integer >= 0, got 2.5": partial(jss.IIDBernoulli, 2.5, 0.5),
    "b must be positive": partial(jss.BetaBernoulli, P, 1.0, 0.0),
    "a must be a scalar": partial(jss.BetaBernoulli, P, SCALES),
    "a must be finite and >= 0": partial(jss.Complexity, P, 1.0, -1.0),
    "-inf for every size": partial(jss.SizePrior, [-np.inf] * 4),
    "finite or -inf": partial(jss.SizePrior, [0, np.nan, 0, 0]),
    "g must be positive": partial(jss.GPrior, 0),
    "c must be > 1, got 1": partial(jss.presets.george_mcculloch, 12, P, c=1),
    "se must be positive": partial(jss.presets.george_mcculloch, 12, P, se=0.0),
    "scale must be positive": partial(jss.presets.castillo, 12, P, scale=-1.0),
    "y_variance must be positive": partial(jss.presets.narisetty_he, 12, P, y_variance=0),
    "spike_rate must be positive": partial(jss.presets.spike_slab_lasso, 12, P, spike_rate=0),
}


@pytest.mark.parametrize("message_pattern", INVALID_PRIORS)
def test_invalid_prior_raises(message_pattern):
    with pytest.raises((ValueError, TypeError), match=message_pattern):
        jss.fit(*exact_posteriors.make_data(12, P), INVALID_PRIORS[message_pattern]())
