"""The Poisson likelihood `exp(y x - e^x)` as a mixture of Gaussian functions of x.

Component k, for every integer k, is tangent to `-e^x` on the log scale at the node t_k, and its
precision exceeds the curvature there by about `max(MIN_PRECISION, CURVATURE_RATIO * e^t)`. The
factor `exp(y x)` only shifts its mean, so one mixture serves every count. Only the components
within `WINDOW_RADIUS` of x take part, and their weights make them sum to the likelihood with a
relative error below 2e-5, at any x.
"""

import math
from functools import cache

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core.array_types import ArrayT

MIN_PRECISION, CURVATURE_RATIO = 3.0, 2.0
NODE_SPACING = 1.1  # in standard deviations of the node given x
WINDOW_RADIUS = 6
TABLE_RADIUS = 1024  # the weights are constant outside it, to a relative 3e-6
WEIGHT_ITERATION_COUNT = 30
MIN_LOG_RATE = -80.0  # `exp(-e^x)` is 1 below it

# The nodes are `exp(t_k / 2) = _SCALE * softplus(_SLOPE * k)`.
_SLOPE = NODE_SPACING / (2 * math.sqrt(MIN_PRECISION))
_SCALE = math.sqrt(MIN_PRECISION / CURVATURE_RATIO)


def evaluate_components(x: ArrayT, table: ArrayT) -> tuple[ArrayT, ArrayT, ArrayT]:
    """Return the nodes, the precisions and the probabilities given x, each (window, n).

    The sum of the probabilities is the ratio of the mixture to the likelihood.
    """
    xp = x.__array_namespace__()
    softplus = xp.exp(x / 2) / _SCALE
    nearest_index = xp.round((softplus + xp.log(-xp.expm1(-softplus))) / _SLOPE)
    indices = nearest_index + xp.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1, dtype=x.dtype)[:, None]
    softplus = xp.logaddexp(0, _SLOPE * indices)
    curvature = (_SCALE * softplus) ** 2
    nodes, excess = xp.log(curvature), MIN_PRECISION * (softplus / xp.expm1(-softplus)) ** 2
    distance, precision = x - nodes, curvature + excess
    log_ratio = curvature * (xp.expm1(distance) - distance) - precision * distance**2 / 2
    weights = table[xp.clip(indices + TABLE_RADIUS, 0, 2 * TABLE_RADIUS).astype(np.int32)]
    return nodes, precision, weights * xp.exp(log_ratio)


@cache
def compute_weight_table() -> np.ndarray:
    """Return the weights at which the mixture equals the likelihood at the tabulated nodes."""
    indices = np.arange(-TABLE_RADIUS, TABLE_RADIUS + 1)
    nodes, table = 2 * np.log(_SCALE * np.logaddexp(0, _SLOPE * indices)), np.ones(len(indices))
    for _ in range(WEIGHT_ITERATION_COUNT):
        table /= evaluate_components(nodes, table)[2].sum(0)
    return table


def draw_component(
    uniform: Float[Array, " n"], count: Float[Array, " n"], x: Float[Array, " n"]
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Draw a component given x, and return its mean minus x, and its precision."""
    x, table = jnp.maximum(x, MIN_LOG_RATE), jnp.asarray(compute_weight_table(), x.dtype)
    nodes, precisions, probabilities = evaluate_components(x, table)
    cumulative = jnp.cumsum(probabilities, 0)
    index = (cumulative[:-1] < uniform * cumulative[-1]).sum(0, keepdims=True)
    node, precision = (jnp.take_along_axis(values, index, 0)[0] for values in (nodes, precisions))
    return node - x + (count - jnp.exp(node)) / precision, precision
