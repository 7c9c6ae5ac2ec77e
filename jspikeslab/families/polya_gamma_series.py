"""Approximate draws of PG(b, c) for any real shape b > 0, at a cost that does not depend on b.

PG(b, c) is the sum over k >= 1 of Gamma(b) variates divided by `2 pi^2 (k - 1/2)^2 + c^2 / 2`. The
first `TERM_COUNT` terms are drawn exactly. The others are replaced by one inverse Gaussian with
their mean and variance, which is also the limit of PG(b, c) for large c. The first two cumulants
are therefore exact. The relative error of the third is below 0.1% for |c| <= 6 and 3% for any c.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.random_stream import RandomStream

TERM_COUNT = 2
RANDOM_UINT32_COUNT = 2  # for each variate, besides its gamma variates
MAX_TAYLOR_TILT = 0.3  # below it, the closed form of the variance cancels
VARIANCE_TAYLOR_COEFFICIENTS = (-31 / 181440, 17 / 13440, -1 / 120, 1 / 24)  # in c^2


def compute_unit_mean(tilt: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the mean of PG(1, `tilt`)."""
    tilt = jnp.maximum(jnp.abs(tilt), 1e-10)
    return jnp.tanh(tilt / 2) / (2 * tilt)


def compute_unit_terms(
    tilt: Float[Array, " n"],
) -> tuple[Float[Array, "term n"], Float[Array, " n"], Float[Array, " n"]]:
    """Return the scales of the exact terms of PG(1, `tilt`), and the others' mean and variance."""
    scales = jnp.stack(
        [1 / (2 * (math.pi * (k + 0.5)) ** 2 + tilt**2 / 2) for k in range(TERM_COUNT)]
    )
    mean = compute_unit_mean(tilt)
    variance = jnp.where(
        jnp.abs(tilt) < MAX_TAYLOR_TILT,
        jnp.polyval(jnp.array(VARIANCE_TAYLOR_COEFFICIENTS, tilt.dtype), tilt**2),
        (mean - 1 / 4) / tilt**2 + mean**2,
    )
    return scales, mean - scales.sum(0), variance - jnp.square(scales).sum(0)


def draw_polya_gamma_series(
    stream: RandomStream,
    gammas: Float[Array, "term n"],
    shape: Float[Array, " n"],
    tilt: Float[Array, " n"],
) -> Float[Array, " n"]:
    """Return variates of PG(`shape`, `tilt`), given independent Gamma(`shape`) variates."""
    scales, mean, variance = compute_unit_terms(tilt)
    # The inverse Gaussian variate is its mean times `root` or divided by it (Michael et al., 1976).
    half_square = stream.draw_normal(tilt.shape) ** 2 * variance / (2 * shape * mean**2)
    root = 1 + half_square + jnp.sqrt(half_square * (half_square + 2))
    ratio = jnp.where(stream.draw_uniform(tilt.shape) * (1 + root) < 1, root, 1 / root)
    return (gammas * scales).sum(0) + shape * mean * ratio
