"""Every family against a SciPy distribution. A new family needs one row in `REFERENCES`."""

from itertools import product
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import jspikeslab as jss
from jspikeslab.families import likelihoods, registry
from jspikeslab.families.protocol import Family
from jspikeslab.families.registry import get_family

# The distribution of y given the linear predictor, with sigma = 1.
REFERENCES = {
    "gaussian": stats.norm,
    "binomial": lambda eta: stats.bernoulli(expit(eta)),
    "probit": lambda eta: stats.bernoulli(stats.norm.cdf(eta)),
    "negative_binomial": lambda eta: stats.nbinom(2.5, 2.5 / (2.5 + np.exp(eta))),
    "student_t": lambda eta: stats.t(7.0, eta),
}
PARAMETERS = {"dispersion": 2.5, "df": 7.0}
BUILT_IN_NAMES = list(registry.FAMILY_NAMES)
ETA = np.linspace(-3, 3, 25)
N, INCLUSION_PROBABILITY = 40, 0.4

for_each_family = pytest.mark.parametrize("name", REFERENCES)


@pytest.fixture(autouse=True)
def install_probit(monkeypatch):
    """Have the same effect as copying `plugins/probit.py` into `families/likelihoods`."""
    directories = [*likelihoods.__path__, str(Path(__file__).parent / "plugins")]
    monkeypatch.setattr(likelihoods, "__path__", directories)
    monkeypatch.setattr(registry, "FAMILY_NAMES", [*BUILT_IN_NAMES, "probit"])


def compute_reference_log_density(name, y, eta):
    reference = REFERENCES[name](eta)
    return reference.logpdf(y) if hasattr(reference, "logpdf") else reference.logpmf(y)


def integrate_posterior(name, X, y):
    """Return the PIPs of two standardised columns with N(0, 1) slabs, by quadrature."""
    grid, spacing = np.linspace(-3, 3, 41, retstep=True)
    models, log_evidence = np.array(list(product([False, True], repeat=2))), []
    for xi in models:
        points = np.array(list(product(grid, repeat=1 + xi.sum())))
        intercept, beta = points[:, :1], points[:, 1:]
        log_density = compute_reference_log_density(name, y, intercept + beta @ X[:, xi].T).sum(1)
        log_density += (stats.norm.logpdf(beta) + np.log(spacing)).sum(1)
        log_prior = stats.bernoulli(INCLUSION_PROBABILITY).logpmf(xi).sum()
        log_evidence.append(logsumexp(log_density) + log_prior)
    return np.exp(log_evidence - logsumexp(log_evidence)) @ models


def test_every_family_has_a_reference_and_implements_the_protocol():
    assert set(REFERENCES) == {*BUILT_IN_NAMES, "probit"}
    for name in REFERENCES:
        assert isinstance(get_family(name), Family) and get_family(name).name == name


@pytest.mark.parametrize("function", [jss.fit, jss.fit_penalized, jss.fit_sias])
def test_unknown_family_raises(function):
    with pytest.raises(ValueError, match=r"family must be one of .*got 'poisson'"):
        function(np.eye(4, 2), np.arange(4), family="poisson")


@pytest.mark.parametrize("function", [jss.fit_penalized, jss.fit_sias])
def test_linear_and_logistic_methods_reject_other_families(function):
    with pytest.raises(ValueError, match=r"family must be one of .*got 'probit'"):
        function(np.eye(4, 2), np.arange(4) % 2, family="probit")


@for_each_family
def test_mean_and_log_likelihood_match_reference(name):
    family = get_family(name).bind(PARAMETERS)
    y = REFERENCES[name](ETA).rvs(random_state=0).astype(float)
    expected = compute_reference_log_density(name, y, ETA)
    np.testing.assert_allclose(family.compute_mean(ETA), REFERENCES[name](ETA).mean(), atol=1e-12)
    np.testing.assert_allclose(family.compute_log_likelihood(y, ETA, 0.0, np.ones(1)), expected)
    with jax.enable_x64(True):
        np.testing.assert_allclose(family.build_distribution(ETA, 1.0).log_prob(y), expected, 1e-6)


@for_each_family
def test_normal_error_in_predictor_is_integrated_out(name):
    family = get_family(name).bind(PARAMETERS)
    y = REFERENCES[name](ETA).rvs(random_state=0).astype(float)
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    eta, weights = ETA + 1.2 * nodes[:, None], weights / weights.sum()
    density = np.exp(family.compute_log_likelihood(y, ETA, 1.2**2, np.ones(1)))
    expected_density = weights @ np.exp(compute_reference_log_density(name, y, eta))
    # 0.01 is the documented error of the logistic family's probit approximation.
    np.testing.assert_allclose(density, expected_density, atol=0.01)
    expected_mean = weights @ REFERENCES[name](eta).mean()
    np.testing.assert_allclose(family.compute_mean(ETA, 1.2**2), expected_mean, atol=0.01)


@for_each_family
def test_simulated_response_has_reference_moments(name):
    eta, reference = np.full(20_000, 0.7, np.float32), REFERENCES[name](0.7)
    family, noise = (
        get_family(name).bind(PARAMETERS),
        REFERENCES[name](0.0).rvs(len(eta), random_state=0),
    )
    y = family.draw_response(jax.random.key(0), eta, lambda: noise)
    for power in (1, 2):
        values = np.asarray(y, float) ** power
        assert abs(values.mean() - reference.moment(power)) < 4.5 * stats.sem(values)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gaussian", "binomial", "probit"])
def test_pip_matches_quadrature(name):
    """`test_likelihoods.py` covers the families with a learned parameter."""
    X = stats.zscore(np.random.default_rng(0).normal(size=(N, 2)))
    y = REFERENCES[name](0.3 + X @ [0.25, 0.1]).rvs(random_state=0)
    model = jss.IIDBernoulli(2, INCLUSION_PROBABILITY)
    prior = jss.SpikeSlab(model, slab=dist.Normal(0.0, 1.0), variance=dist.Delta(1.0))
    post = jss.fit(X, y, prior=prior, family=name, pip_tol=0.003)
    expected = integrate_posterior(name, X, y)
    assert ((expected > 0.05) & (expected < 0.95)).all() and post.pip_mcse.max() <= 0.003
    np.testing.assert_array_less(np.abs(post.pip - expected), 4.5 * post.pip_mcse + 1e-4)
    eta = post.draws("intercept")[..., None] + post.draws("beta") @ X[:3].T
    means = REFERENCES[name](eta).mean().mean(1)  # by chain
    np.testing.assert_array_less(np.abs(post.predict(X[:3]) - means.mean(0)), 5 * stats.sem(means))
