"""NumPyro models and kernels for the priors that no baseline library supports."""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs

import jspikeslab as jss
from bench.library_sampler import PRIORS

DRAWS_PER_EFFORT = 10
WARMUP_STEP_COUNT = 100
MAX_TREE_DEPTH = 7  # deeper trees cost more than they gain here


def _observe_response(X: jax.Array, y: jax.Array, scaled_beta: jax.Array) -> None:
    """Add Jeffreys' prior, and the likelihood with n - 1 degrees of freedom for centred data."""
    log_sigma = numpyro.sample("log_sigma", dist.ImproperUniform(dist.constraints.real, (), ()))
    scaled_residual = y / jnp.exp(log_sigma) - X @ scaled_beta
    numpyro.factor("y", -(len(y) - 1) * log_sigma - scaled_residual @ scaled_residual / 2)


def indicator_model(X: jax.Array, y: jax.Array, prior: jss.SpikeSlab) -> None:
    """Define the model for a Dirac spike, which requires discrete indicator sites."""
    with numpyro.plate("columns", prior.p):
        xi = numpyro.sample("xi", dist.Bernoulli(prior.model.prob))
        value = numpyro.sample("value", prior.slab)
    _observe_response(X, y, xi * value)
    numpyro.deterministic("pip", xi)


def mixture_model(X: jax.Array, y: jax.Array, prior: jss.SpikeSlab) -> None:
    """Define the model for a continuous spike, with marginalised, Rao-Blackwellised indicators."""
    spike_std = prior.spike.variance**0.5
    value = spike_std * numpyro.sample(
        "z", dist.ImproperUniform(dist.constraints.real, (), (prior.p,))
    )
    log_prob_included = jnp.log(prior.model.prob) + prior.slab.log_prob(value)
    log_prob_excluded = jnp.log1p(-prior.model.prob) + prior.spike.log_prob(value)
    numpyro.factor("prior", jnp.logaddexp(log_prob_included, log_prob_excluded).sum())
    _observe_response(X, y, value)
    numpyro.deterministic("pip", jax.nn.sigmoid(log_prob_included - log_prob_excluded))


@cache
def _build_sampler(
    name: str, n: int, p: int, s: float, draw_count: int
) -> Callable[..., jax.Array]:
    prior = PRIORS[name.replace("numpyro", "jspikeslab")](n, p, s)
    if isinstance(prior.spike, dist.Delta):
        kernel = DiscreteHMCGibbs(
            NUTS(indicator_model, max_tree_depth=MAX_TREE_DEPTH), modified=True
        )
    else:
        kernel = NUTS(mixture_model, max_tree_depth=MAX_TREE_DEPTH)

    @jax.jit
    def run_chain(key: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
        mcmc = MCMC(
            kernel, num_warmup=WARMUP_STEP_COUNT, num_samples=draw_count, progress_bar=False
        )
        mcmc.run(key, X, y, prior)
        return mcmc.get_samples()["pip"].mean(0)

    return run_chain


def run_sampler(
    name: str, X: np.ndarray, y: np.ndarray, s: float, family: str, effort: float, seed: int
) -> np.ndarray:
    """Return the PIPs from one float32 chain, compiled as a single program."""
    run_chain = _build_sampler(name, *X.shape, s, round(DRAWS_PER_EFFORT * effort))
    return np.asarray(run_chain(jax.random.key(seed), X, y))
