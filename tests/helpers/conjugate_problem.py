"""A small conjugate regression with an exact posterior, for the JAX and NumPyro interfaces."""

import jax
import numpy as np
import numpyro.distributions as dist

import jspikeslab as jss
from tests.helpers.exact_posteriors import (
    assert_mean_matches,
    enumerate_conjugate,
    make_data,
    make_size_log_prior,
)

N, P = 24, 6
X, y = make_data(N, P, correlation=0.7, signal=0.8)
INCOMPLETE_X = X.copy()
INCOMPLETE_X[3, 2] = np.nan
KEY = jax.random.key(0)
CAPACITY = 4
# Log weights of the model sizes. Only under the uniform weights can a model reach CAPACITY.
TRUNCATED_LOG_W = np.where(np.arange(P + 1) < CAPACITY, 0.0, -np.inf)
UNIFORM_LOG_W = np.zeros(P + 1)
VARIANCE_PRIOR = dist.InverseGamma(3.0, 2.0)
BATCH_COUNT = 16


def make_prior(log_w=TRUNCATED_LOG_W, sd=1.0):
    return jss.SpikeSlab(jss.SizePrior(log_w), slab=dist.Normal(0.0, sd), variance=VARIANCE_PRIOR)


def compute_exact_posterior(X=X, y=y, log_w=TRUNCATED_LOG_W, sd=1.0, **options):
    """Enumerate the posterior under `make_prior(log_w, sd)`."""
    return enumerate_conjugate(X, y, make_size_log_prior(log_w), sd=sd, a=3.0, b=2.0, **options)


def compute_batch_means(draws):
    """Return the means of `BATCH_COUNT` contiguous segments of (chain, draw, ...) `draws`."""
    draws = np.asarray(draws, float)
    return draws.reshape(BATCH_COUNT, -1, *draws.shape[2:]).mean(1)


def assert_draws_match(xi, beta, sigma2, expected):
    """Compare the means of the draws with the exact posterior, within the Monte Carlo error."""
    xi, beta, sigma = map(compute_batch_means, (xi, beta, np.sqrt(sigma2)))
    assert_mean_matches(xi, expected.pip, max_standard_error=0.015, atol=1e-3)
    assert_mean_matches(beta, expected.coef, max_standard_error=0.02, atol=1e-3)
    assert_mean_matches(sigma / expected.sigma, 1, max_standard_error=0.01)
