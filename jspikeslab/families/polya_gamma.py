"""Exact rejection sampling of the Polya-Gamma distribution PG(1, c) (Devroye, 2009).

4 PG(1, 2z) is the exit time from (-1, 1) of Brownian motion with drift z. Its density is the first
term of either of two series, times `1 - 3q + 5q^3 - 7q^6 + ...` with q <= exp(-2 pi), so four terms
give it to machine precision. Left of the truncation point 2 / pi the first term is an inverse
Gaussian, and right of it an exponential. The envelope joins the two without a nested rejection
loop, and its acceptance rate is at least 85%.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core.control_flow import max_over_batch
from ..core.random_stream import RandomStream, Seed

TRUNCATION_POINT = 2 / math.pi
LARGE_DRIFT_THRESHOLD = 0.87  # above it, the inverse Gaussian alone is the tighter envelope

_Carry = tuple[Seed, Float[Array, " *shape"]]  # a variate is 0 until a proposal is accepted


def draw_polya_gamma(seed: Seed, tilt: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """Return one variate of PG(1, c) for each c in `tilt`; NaN where c is not finite."""
    z = jnp.abs(tilt) / 2
    is_large_drift = z > LARGE_DRIFT_THRESHOLD
    # The inverse Gaussian transforms a normal, of which only the tails map to the left piece.
    tail_mass = jnp.where(
        is_large_drift, 1, lax.erfc((1 - z * TRUNCATION_POINT) / math.sqrt(2 * TRUNCATION_POINT))
    )
    rate = math.pi**2 / 8 + z**2 / 2
    right_mass = jnp.where(
        is_large_drift, 0, math.pi / 4 / rate * jnp.exp(z - rate * TRUNCATION_POINT)
    )
    left_probability = tail_mass / (tail_mass + right_mass)

    def propose_variates(carry: _Carry) -> _Carry:
        seed, variates = carry
        stream = RandomStream(seed, 2 + 3 * z.size, z.dtype)
        piece_uniform, quantile, acceptance_uniform = stream.draw_uniform((3, *z.shape))
        is_left = piece_uniform < left_probability
        normal = math.sqrt(2) * lax.erf_inv(1 - quantile * tail_mass)
        # The inverse Gaussian variate is one of the two roots of a quadratic equation.
        root = 2 / (2 * z + normal * (normal + jnp.sqrt(normal**2 + 4 * z)))
        is_smaller_root = piece_uniform * (1 + z * root) <= left_probability
        root = jnp.where(is_smaller_root, root, 1 / (z * root) / z)
        exit_time = jnp.where(is_left, root, TRUNCATION_POINT - jnp.log(quantile) / rate)

        s = exit_time / TRUNCATION_POINT
        q = jnp.exp(-2 * math.pi * jnp.maximum(s, 1 / s))
        acceptance_probability = 1 - q * (3 - q**2 * (5 - 7 * q**3))
        right_to_left_ratio = jnp.where(
            is_large_drift, s * jnp.sqrt(s) * jnp.exp(math.pi / 4 * (1 / s - s)), 0
        )
        acceptance_probability *= jnp.where(is_left & (s > 1), right_to_left_ratio, 1)
        next_seed = stream.draw_seed()
        is_accepted = (variates == 0) & (acceptance_uniform < acceptance_probability)
        return next_seed, jnp.where(is_accepted, exit_time / 4, variates)

    initial_variates = jnp.where(jnp.isfinite(4 * z), jnp.zeros_like(z), jnp.nan)
    return lax.while_loop(
        lambda carry: max_over_batch((carry[1] == 0).any()),
        propose_variates,
        (seed, initial_variates),
    )[1]
