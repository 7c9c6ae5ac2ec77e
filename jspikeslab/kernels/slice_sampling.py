"""Slice sampling of a positive parameter in log space, by shrinking a bracket (Neal, 2003).

A candidate matters only if all earlier ones were rejected, so the sequence of candidates does not
depend on the density, and all of them can be evaluated at once.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..core.random_stream import RandomStream, Shape

SLICE_WIDTH = 8.0  # of the initial bracket in the log of the parameter
CANDIDATE_COUNT = 16  # each rejection shrinks the bracket by about 40%, to a final width of 0.003
RANDOM_UINT32_COUNT = CANDIDATE_COUNT + 2  # for each update


class SliceDraws(NamedTuple):
    """The random values of one update, or of several."""

    factors: Float[Array, "candidate ..."]  # 1, then the multipliers of the parameter
    depth: Float[Array, "..."]  # of the slice below the current log density

    def select_candidate(self, log_density: Float[Array, " candidate"]) -> Int[Array, ""]:
        """Return the index of the first candidate in the slice, or 0 if there is none."""
        return jnp.argmax((log_density > log_density[0] - self.depth).at[0].set(False))


def draw_slice(stream: RandomStream, shape: Shape = ()) -> SliceDraws:
    """Return the random values of an array of updates."""

    def shrink_bracket(bracket: Array, uniform: Array) -> tuple[Array, Array]:
        lower, upper = bracket
        point = lower + uniform * (upper - lower)
        return jnp.where(point < 0, jnp.stack([point, upper]), jnp.stack([lower, point])), point

    lower = -SLICE_WIDTH * stream.draw_uniform(shape)
    bracket = jnp.stack([lower, lower + SLICE_WIDTH])
    _, points = lax.scan(shrink_bracket, bracket, stream.draw_uniform((CANDIDATE_COUNT, *shape)))
    factors = jnp.exp(jnp.concatenate([jnp.zeros_like(points[:1]), points]))
    return SliceDraws(factors, stream.draw_exponential(shape))
