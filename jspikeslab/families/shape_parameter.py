"""The update of a positive parameter of a likelihood, with the latent variables integrated out."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core.random_stream import RandomStream

GRID_SIZE = 8
MAX_GRID_SPACING = 2.0  # suits the prior; the minimum, 2 / sqrt(dof), suits informative rows
RANDOM_UINT32_COUNT = 2 + GRID_SIZE
SERIES_SHIFT = 4  # above it, three terms of Stirling's series have an error below 4e-8


def update_parameter(
    stream: RandomStream,
    value: Float[Array, ""],
    compute_log_density: Callable[[Float[Array, " grid"]], Float[Array, " grid"]],
    bounds: tuple[float, float],
    dof: Float[np.ndarray | Array, ""],
) -> Float[Array, ""]:
    """Draw from the conditional on a geometric grid that contains `value` at a random index.

    `compute_log_density` is the density of the parameter's logarithm, truncated to `bounds`.
    """
    jitter, position = stream.draw_uniform((2,))
    steps = jnp.arange(GRID_SIZE, dtype=value.dtype) - jnp.floor(position * GRID_SIZE)
    grid = value * jnp.exp(steps * MAX_GRID_SPACING * dof ** (-jitter / 2))
    scores = compute_log_density(grid) - jnp.log(stream.draw_exponential((GRID_SIZE,)))
    return grid[jnp.argmax(jnp.where((bounds[0] <= grid) & (grid <= bounds[1]), scores, -jnp.inf))]


def compute_stirling_error(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return `lgamma(x)` minus Stirling's formula. Differences of it do not cancel in float32."""
    is_shifted = x < SERIES_SHIFT
    z = jnp.where(is_shifted, x + SERIES_SHIFT, x)
    rising_factorial = math.prod(x + k for k in range(SERIES_SHIFT))
    correction = (z - 0.5) * jnp.log(z) - (x - 0.5) * jnp.log(x) - jnp.log(rising_factorial)
    series = (1 / 12 - (1 / 360 - 1 / (1260 * z**2)) / z**2) / z
    return series + jnp.where(is_shifted, correction - SERIES_SHIFT, 0)
