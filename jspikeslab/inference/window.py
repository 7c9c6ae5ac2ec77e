"""Advance chains by one window of steps under a fixed tuning."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ..core.control_flow import max_over_batch, select_tree
from ..kernels import chain
from ..kernels.chain import ScreeningInput, StepInfo
from ..kernels.protocol import Model
from ..kernels.state import State, Tuning

MIN_WINDOW_LENGTH = 2
MAX_TRACE_BYTES = 2**21  # per chain and window
MAX_WINDOW_ELEMENTS = 2**27  # elements of X read per chain and window; bounds Ctrl-C latency
# A block flip costs more than two sweep steps, and rarely matters among many small effects.
LEARNED_SCALE_SWEEP_FLIP_PERIOD = 16  # in steps, from the start of a window


class Window(NamedTuple):
    """The result of a window. Every array has a leading chain axis."""

    chains: State
    screening_input: ScreeningInput  # of the last step
    trace: StepInfo  # (chain, window length, ...); entries from `step_count` on are arbitrary
    step_count: Int[Array, " chain"]


def count_bytes(arrays: object) -> int:
    """Return the size in bytes of a pytree of arrays or of `jax.ShapeDtypeStruct`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def advance_chains(
    chains: State, model: Model, tuning: Tuning, step_count: Int[Array, ""], max_length: int
) -> Window:
    """Take `step_count` steps, or a window's length if that is less.

    The window's length is `max_length`, reduced to meet `MAX_TRACE_BYTES` and
    `MAX_WINDOW_ELEMENTS`, but not below `MIN_WINDOW_LENGTH`.
    """
    # `jit` caches the trace, so `eval_shape` and the loop body share it.
    step = jax.jit(jax.vmap(chain.step, (0, None, None)), inline=True)
    _, info, screening_input = step.eval_shape(chains, model, tuning)
    chain_count, working_set_size = info.statistics.inclusion_time.shape
    length = min(
        MAX_TRACE_BYTES * chain_count // count_bytes(info),
        MAX_WINDOW_ELEMENTS // (working_set_size * model.design.response.size),
    )
    length = min(max(length, MIN_WINDOW_LENGTH), max_length)
    step_count = jnp.minimum(step_count, length)

    def run_step(index: Array, window: Window) -> Window:
        # In a batch, a data set that has taken its steps makes no jumps and keeps its state.
        is_active = index < step_count
        active_tuning = tuning._replace(duration=jnp.where(is_active, tuning.duration, 0))
        if model.kernel.name == "sweep" and model.slab_scale_prior is not None and tuning.blocks:
            is_due = index % LEARNED_SCALE_SWEEP_FLIP_PERIOD == 0
            probability = is_due * tuning.blocks.cumulative_probability
            blocks = tuning.blocks._replace(cumulative_probability=probability)
            active_tuning = active_tuning._replace(blocks=blocks)
        chains, info, screening_input = step(window.chains, model, active_tuning)
        record = partial(lax.dynamic_update_index_in_dim, index=index, axis=1)
        return Window(
            *select_tree(is_active, (chains, screening_input), window[:2]),
            jax.tree.map(record, window.trace, info),
            window.step_count,
        )

    initial_window = Window(
        chains,
        jax.tree.map(jnp.zeros_like, screening_input),
        jax.tree.map(lambda x: jnp.zeros((chain_count, length, *x.shape[1:]), x.dtype), info),
        jnp.full(chain_count, step_count),
    )
    return lax.fori_loop(jnp.int32(0), max_over_batch(step_count), run_step, initial_window)
