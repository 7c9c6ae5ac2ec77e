"""Compare the sweep kernel with exact posteriors, and test the switch from the jump process."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import linalg, special, stats

import jspikeslab as jss
from jspikeslab.execution import attempts
from tests.helpers.exact_posteriors import (
    assert_mean_matches,
    assert_posterior_matches,
    enumerate_conjugate,
    integrate_posterior,
    make_bernoulli_log_prior,
    make_beta_bernoulli_log_prior,
    make_data,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def force_sweep_kernel(monkeypatch):
    monkeypatch.setattr(attempts, "MAX_JUMP_CAPACITY", 4)


@pytest.mark.usefixtures("force_sweep_kernel")
def test_sweep_matches_enumeration_with_linearly_dependent_columns():
    X, y = make_data(40, 10, correlation=0.4, signal=0.8)
    X[:, 2], X[:, 7], X[:, 5] = X[:, 0], 3 - 2 * X[:, 0], X[:, 3] - X[:, 4]
    probabilities = np.linspace(0.5, 0.8, 9)
    prior = jss.SpikeSlab(jss.IIDBernoulli(9, probabilities), slab=dist.Normal(0.0, 0.5))
    post = jss.fit(X, y, prior, always=[9], num_samples=400)
    assert post.kernel == "sweep"
    xi = post.draws("xi")
    assert xi[..., [0, 2, 7]].sum(-1).max() == 1 and not xi[..., 3:6].all(-1).any()
    log_prior = make_bernoulli_log_prior(probabilities)
    assert_posterior_matches(post, enumerate_conjugate(X, y, log_prior, sd=0.5, always=[9]))


@pytest.mark.usefixtures("force_sweep_kernel")
def test_sweep_matches_numerical_integration_with_a_cauchy_slab():
    X, y = make_data(12, 3, correlation=0.6, signal=0.8)
    prior = jss.SpikeSlab(jss.BetaBernoulli(3, 1, 1))
    post = jss.fit(X, y, prior, num_samples=600, dtype="float32")
    assert post.kernel == "sweep"
    log_prior = make_beta_bernoulli_log_prior(1, 1)
    expected = integrate_posterior(X, y, log_prior, None, stats.cauchy(), None)
    assert_posterior_matches(post, expected, atol=2e-3)


def test_large_model_grows_the_capacity_and_switches_to_sweeps():
    """With orthogonal columns and a known variance, the indicators are independent."""
    X = linalg.hadamard(512)[:, 1:].astype(float)
    rng = np.random.default_rng(0)
    y = X[:, :280] @ rng.normal(0, 0.3, 280) + rng.normal(size=512)
    prior = jss.SpikeSlab(
        jss.IIDBernoulli(511, 0.6), slab=dist.Normal(0.0, 0.3), variance=dist.Delta(1.0)
    )
    pivot = 512 + 0.3**-2
    expected = special.expit(np.log(1.5 / 0.3 / pivot**0.5) + (y @ X) ** 2 / (2 * pivot))
    post = jss.fit(X, y, prior)
    assert post.kernel == "sweep" and post.draws("size").min() > 256
    np.testing.assert_allclose(post.pip, expected, atol=1e-8)
    assert_mean_matches(post.draws("size").mean(1), expected.sum(), max_standard_error=1)
