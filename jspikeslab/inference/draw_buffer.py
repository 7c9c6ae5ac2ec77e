"""A fixed-size buffer that retains evenly spaced draws from a run of any length.

Step t is stored at index `t % length` if it is a multiple of the stride, the smallest power of 2 at
which all such steps fit. The length is odd, so those steps have distinct indices, and a draw never
has to move when the stride doubles.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ..families.augmentation import Draw
from ..kernels.chain import get_extras
from ..kernels.protocol import Model
from ..kernels.state import State


def init_draw_buffer(model: Model, state: State, chain_count: int, min_length: int) -> Draw:
    """Return arrays (chain, length, ...) for chains like `state`, with `length >= min_length`."""
    capacity, extras = len(state.active_indices), get_extras(state, model)
    shape, dtype = (chain_count, min_length | 1), model.design.dtype
    beta_count = model.design.p if model.kernel.has_continuous_spike else capacity
    return Draw(
        active_indices=jnp.full((*shape, capacity), model.design.p, jnp.int32),
        beta=jnp.zeros((*shape, beta_count), dtype),
        sigma2=jnp.zeros(shape, dtype),
        intercept=None if model.augmentation is None else jnp.zeros(shape, dtype),
        extras={name: jnp.zeros(shape + jnp.shape(value), dtype) for name, value in extras.items()},
    )


def record_draws(
    buffer: Draw, draws: Draw, previous_steps: Int[Array, ""], step_count: Int[Array, ""]
) -> Draw:
    """Store the first `step_count` of `draws`, (chain, step, ...), after `previous_steps`."""
    length, total_steps = buffer.sigma2.shape[1], previous_steps + step_count
    steps = previous_steps + jnp.arange(draws.sigma2.shape[1], dtype=jnp.int32)
    is_retained = (steps < total_steps) & (steps % _get_stride(total_steps, length) == 0)
    indices = jnp.where(is_retained, steps % length, length)
    return jax.tree.map(lambda old, new: old.at[:, indices].set(new, mode="drop"), buffer, draws)


def read_draws(buffer: Draw, total_steps: Int[Array, ""]) -> tuple[Draw, Int[Array, ""]]:
    """Return the buffer with the retained draws first, in order, and their count per chain."""
    length = buffer.sigma2.shape[1]
    stride = _get_stride(total_steps, length)
    indices = jnp.arange(length, dtype=jnp.int32) * stride % length
    return jax.tree.map(lambda x: x[:, indices], buffer), -(-total_steps // stride)


def _get_stride(total_steps: Int[Array, ""], length: int) -> Int[Array, ""]:
    """Return the smallest power of 2 for which `total_steps <= stride * length`."""
    return 1 << (32 - lax.clz(jnp.maximum(total_steps - 1, 0) // length))
