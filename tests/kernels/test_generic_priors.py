"""Compare fits under many spikes, slabs, variance and model priors with numerical integration."""

from types import SimpleNamespace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import jspikeslab as jss
from tests.helpers.exact_posteriors import (
    MultiscaleReference,
    assert_mean_matches,
    assert_posterior_matches,
    integrate_posterior,
    make_bernoulli_log_prior,
    make_beta_bernoulli_log_prior,
    make_data,
)

pytestmark = pytest.mark.slow

P = 3
INTEGRATION_ERROR = 2e-3
SCALES = np.array([0.5, 1.0, 2.0])


class Triangle(dist.Distribution):
    """A user-defined distribution, with an attribute that is not a pytree field."""

    arg_constraints: ClassVar = {}
    support = constraints.real

    def __init__(self, half_width):
        self.half_width = half_width
        super().__init__()

    def sample(self, key, sample_shape=()):
        return self.half_width * (jax.random.uniform(key, (2, *sample_shape)).sum(0) - 1)

    def log_prob(self, value):
        return jnp.log(jnp.maximum(self.half_width - jnp.abs(value), 0) / self.half_width**2)


class TruncatedInverseGamma(dist.Distribution):
    """InverseGamma(1, 2) truncated to [1, 2]. Its reciprocal is a truncated exponential."""

    support = constraints.interval(1.0, 2.0)

    def sample(self, key, sample_shape=()):
        return -2 / jnp.log(jax.random.uniform(key, sample_shape, float, np.exp(-2), np.exp(-1)))

    def log_prob(self, value):
        return jnp.log(2 / (np.exp(-1) - np.exp(-2)) / value**2) - 2 / value


class IsingPrior(dist.Distribution):
    """A user-defined model prior that favours the joint inclusion of adjacent variables."""

    support = constraints.independent(constraints.boolean, 1)

    def __init__(self):
        super().__init__(event_shape=(P,))

    def log_prob(self, xi):
        return 1.5 * (xi[..., 1:] * xi[..., :-1]).sum(-1) - xi.sum(-1)


# Each entry pairs a NumPyro distribution with its argument for `integrate_posterior`.
SPIKES = {
    "dirac": (dist.Delta(0.0), None),
    "normal": (dist.Normal(0.0, 0.1), stats.norm(0, 0.1)),
    "laplace": (dist.Laplace(0.0, 0.15), stats.laplace(0, 0.15)),
    "narrow laplace": (dist.Laplace(0.0, 1e-4), stats.laplace(0, 1e-4)),
    "triangle": (Triangle(0.3), stats.triang(0.5, -0.3, 0.6)),
}
SLABS = {
    "normal": (dist.Normal(0.0, 1.0), stats.norm()),
    "cauchy": (dist.Cauchy(0.0, 0.7), stats.cauchy(0, 0.7)),
    "student": (dist.StudentT(3.0, 0.0, SCALES), stats.t(3, 0, SCALES)),
    "multiscale": (
        jss.Multiscale(dist.Cauchy(0.0, SCALES), 0.05),
        MultiscaleReference(stats.cauchy(0, SCALES), 0.05),
    ),
    "laplace": (dist.Laplace(0.0, 0.8), stats.laplace(0, 0.8)),
    "uniform": (dist.Uniform(-0.5 * SCALES, 1.0), stats.uniform(-0.5 * SCALES, 1 + 0.5 * SCALES)),
    "exponential": (dist.Exponential(1.5), stats.expon(0, 1 / 1.5)),
}
VARIANCES = {
    "jeffreys": (jss.Jeffreys(), None),
    "inverse gamma": (dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2)),
    "log-normal": (dist.LogNormal(0.3, 0.5), stats.lognorm(0.5, scale=np.exp(0.3))),
    "truncated": (
        TruncatedInverseGamma(),
        SimpleNamespace(support=lambda: (1, 2), logpdf=stats.invgamma(1, scale=2).logpdf),
    ),
    "known": (dist.Delta(1.3), 1.3),
}
MODEL_PRIORS = {
    "bernoulli": (
        dist.Bernoulli(np.array([0.3, 0.5, 0.6])),
        make_bernoulli_log_prior([0.3, 0.5, 0.6]),
    ),
    "beta-bernoulli": (
        jss.BetaBernoulli(P, 1.0, 1.0),
        make_beta_bernoulli_log_prior(1, 1),
    ),
    "ising": (IsingPrior(), lambda xi: 1.5 * (xi[1:] & xi[:-1]).sum() - xi.sum()),
}
SLAB_SCALES = {
    "log-uniform": (dist.LogUniform(0.05, 3.0), stats.loguniform(0.05, 3)),
    "half-cauchy": (dist.HalfCauchy(0.3), stats.halfcauchy(0, 0.3)),
    None: (None, None),
}
MIXTURE, WHITENED = "collapsed, scale mixture", "collapsed, whitened"
CASES = [  # model prior, spike, slab, variance prior, scale_by_sigma, expected kernel
    ("beta-bernoulli", "dirac", "cauchy", "jeffreys", True, MIXTURE),
    ("beta-bernoulli", "dirac", "multiscale", "jeffreys", True, MIXTURE),
    ("bernoulli", "dirac", "student", "truncated", True, MIXTURE),
    ("ising", "dirac", "laplace", "inverse gamma", False, MIXTURE),
    ("bernoulli", "normal", "normal", "inverse gamma", True, WHITENED),
    ("bernoulli", "triangle", "uniform", "known", False, "generic"),
    ("bernoulli", "laplace", "laplace", "jeffreys", True, "generic"),
    ("beta-bernoulli", "narrow laplace", "laplace", "jeffreys", True, "generic"),
    ("beta-bernoulli", "dirac", "exponential", "log-normal", True, "generic"),
]
CASES = [(*case, None) for case in CASES] + [  # and the hyperprior of the slab's multiplier
    ("beta-bernoulli", "dirac", "multiscale", "jeffreys", True, MIXTURE, "log-uniform"),
    ("bernoulli", "laplace", "exponential", "jeffreys", False, "generic", "half-cauchy"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: ", ".join(map(str, case[:5] + case[6:])))
def test_fit_matches_numerical_integration(case):
    *names, scale_by_sigma, kernel, hyperprior_name = case
    hyperprior, reference_hyperprior = SLAB_SCALES[hyperprior_name]
    tables = (MODEL_PRIORS, SPIKES, SLABS, VARIANCES)
    pairs = (table[name] for table, name in zip(tables, names, strict=True))
    distributions, references = zip(*pairs, strict=True)
    prior = jss.SpikeSlab(*distributions, scale_by_sigma=scale_by_sigma, slab_scale=hyperprior)
    X, y = make_data(12, P, correlation=0.6, signal=0.8)
    for has_duplicate in (False, True):  # the full-rank condition applies under every spike
        X[:, 1] = X[:, 0] if has_duplicate else X[:, 1]
        expected = integrate_posterior(
            X, y, *references, scale_by_sigma=scale_by_sigma, slab_scale=reference_hyperprior
        )
        post = jss.fit(X, y, prior, num_samples=1500 if kernel == "generic" else 500)
        assert post.kernel == kernel
        assert_posterior_matches(post, expected, atol=INTEGRATION_ERROR)
        if hyperprior is not None:
            log_scales = np.log(post.draws("slab_scale")).mean(1)
            assert_mean_matches(log_scales, expected.log_slab_scale, max_standard_error=0.06)


@pytest.mark.parametrize(("name", "kernel"), [("normal", WHITENED), ("laplace", "generic")])
def test_continuous_spike_supports_always_and_constant_columns(name, kernel):
    (spike, reference_spike), (slab, reference_slab) = SPIKES[name], SLABS[name]
    X, y = make_data(12, P, seed=1)

    def build_prior(n, p):
        return jss.SpikeSlab(jss.IIDBernoulli(p, 0.5), spike, slab)

    X_with_constant = np.column_stack([X, np.full(12, 7)])
    post = jss.fit(X_with_constant, y, build_prior, always=[1], num_samples=400)
    assert post.kernel == kernel and post.pip[1] == 1
    assert post.pip[P] == post.coef[P] == 0 and not post.draws("beta")[..., P].any()
    expected = integrate_posterior(
        X, y, lambda xi: 0 if xi[1] else -np.inf, reference_spike, reference_slab, None
    )
    expected = expected._replace(pip=np.append(expected.pip, 0), coef=np.append(expected.coef, 0))
    assert_posterior_matches(post, expected, atol=INTEGRATION_ERROR)


def test_gaussian_spike_draws_match_ridge_posterior_variances():
    """With inclusion probability 0, the model is ridge regression."""
    X, y = make_data(12, P, correlation=0.6)
    prior = jss.SpikeSlab(jss.IIDBernoulli(P, 0.0), dist.Normal(0.0, 0.4), dist.Normal(0.0, 1.0))
    post = jss.fit(X, y, prior, num_samples=100)
    Z = stats.zscore(X)
    inverse = np.linalg.inv(Z.T @ Z + np.eye(P) / 0.4**2)
    sigma2 = (len(y) * y.var() - y @ Z @ inverse @ Z.T @ y) / (len(y) - 3)
    variance_ratios = post.draws("beta").var(1, ddof=1) * X.var(0) / (sigma2 * np.diag(inverse))
    assert_mean_matches(variance_ratios, 1, max_standard_error=0.06)
