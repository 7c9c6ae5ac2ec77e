"""Priors of the noise variance sigma^2, and its updates."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from .distribution_pytree import DistributionPytree

GRID_SIZE = 32  # the number of points in each lattice
RANDOM_UINT32_COUNT = 16  # an upper bound for either update


class InverseGamma(NamedTuple):
    """The conjugate prior. With both parameters 0 it is the Jeffreys prior."""

    concentration: Float[np.ndarray | Array, ""]
    rate: Float[np.ndarray | Array, ""]

    def log_density(self, sigma2: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Return the unnormalised log density."""
        return -(self.concentration + 1) * jnp.log(sigma2) - self.rate / sigma2


class Known(NamedTuple):
    """A point mass."""

    value: Float[np.ndarray | Array, ""]


VariancePrior = InverseGamma | Known | DistributionPytree


def init(prior: VariancePrior, design: DesignMatrix) -> Float[Array, ""]:
    """Return the variance of the response, or another value if that is outside the support."""
    if isinstance(prior, Known):
        return jnp.asarray(prior.value)
    sigma2 = jnp.square(design.get_weighted_response()).sum() / design.dof
    if isinstance(prior, DistributionPytree):
        return prior.move_into_support(sigma2[None])[0]
    return sigma2


def draw_variance(
    stream: RandomStream,
    prior: VariancePrior,
    sigma2: Float[Array, ""],
    dof: Float[np.ndarray | Array, ""],
    rss: Float[Array, ""],
) -> Float[Array, ""]:
    """Update sigma^2 under the likelihood `sigma^-dof * exp(-rss / (2 sigma^2))`."""
    if isinstance(prior, InverseGamma):
        return (prior.rate + rss / 2) / stream.draw_gamma(prior.concentration + dof / 2)
    return draw_variance_on_lattice(stream, prior, sigma2, dof, lambda values: -rss / (2 * values))


def draw_variance_on_lattice(
    stream: RandomStream,
    prior: VariancePrior,
    sigma2: Float[Array, ""],
    dof: Float[np.ndarray | Array, ""],
    compute_log_factor: Callable[[Float[Array, " grid"]], Float[Array, " grid"]],
) -> Float[Array, ""]:
    """Update sigma^2 under any prior and the likelihood `sigma^-dof * exp(log_factor(sigma^2))`.

    Each pass is a Gibbs draw from a lattice in log sigma^2 that contains the current value at a
    random position. The coarse passes cross orders of magnitude; the last resolves the posterior.
    """
    if isinstance(prior, Known):
        return sigma2

    def draw_lattice_point(
        current: Float[Array, ""], inputs: tuple[Float[Array, ""], Float[Array, "3"]]
    ) -> tuple[Float[Array, ""], None]:
        spacing, (jitter, position, uniform) = inputs
        steps = jnp.arange(GRID_SIZE, dtype=current.dtype) - jnp.floor(position * GRID_SIZE)
        log_ratio = steps * spacing * (0.5 + jitter)
        values = current * jnp.exp(log_ratio)
        log_weight = prior.log_density(values) + (1 - dof / 2) * log_ratio
        log_weight += compute_log_factor(values)
        log_weight = jnp.where(jnp.isnan(log_weight), -jnp.inf, log_weight)
        cumulative_weight = jnp.cumsum(jnp.exp(log_weight - log_weight.max()))
        index = (cumulative_weight[:-1] < uniform * cumulative_weight[-1]).sum()
        return jnp.where(log_weight[index] > -jnp.inf, values[index], current), None

    min_spacing = jnp.sqrt(2 / dof) / 4
    spacings = jnp.stack([jnp.ones_like(min_spacing), jnp.sqrt(min_spacing), min_spacing])
    return lax.scan(draw_lattice_point, sigma2, (spacings, stream.draw_uniform((3, 3))))[0]
