"""The inference loop as compiled programs, for one data set or a fixed number of them."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from ..core.compilation import Program, compile_program
from ..inference import loop
from ..inference.capacity_growth import grow_capacity
from ..inference.mode_search import SearchState, run_search
from ..inference.schedule import Budget
from ..inference.state import Estimates, InferenceState, Problem
from ..inference.update import update_state
from ..inference.window import Window, advance_chains
from ..kernels.protocol import Model
from ..kernels.state import State, Tuning
from .model_batch import ModelBatch, take_rows


class RunSpecification(NamedTuple):
    """The parameters that all data sets of a run share, besides the shapes of their models."""

    budget: Budget
    forced_indices: np.ndarray  # the `always` columns, padded to the capacity
    chain_count: int
    draw_buffer_length: int


class WindowReport(NamedTuple):
    """Each data set's progress after a window, transferred to the host as one float32 array."""

    status: np.ndarray
    window_steps: np.ndarray  # maximum for the next window, before the limit of its length
    jumps_per_step: np.ndarray
    accumulated_steps: np.ndarray
    projected_steps: np.ndarray
    max_mcse: np.ndarray
    at_capacity_fraction: np.ndarray  # fraction of the chains that have reached the capacity
    requires_search: np.ndarray

    @classmethod
    def from_array(cls, array: Float[Array | np.ndarray, "*batch 8"]) -> "WindowReport":
        return cls(*np.asarray(array).T)


class LoopPrograms:
    """The programs of one run. Each is traced while the previous one compiles.

    Args:
        models: A single model, or stacked ones. Only their shapes are read.
        specification: The budget and the array sizes of the run.
        batch_shape: () for a single model, otherwise (the number of data sets,).
        group_size: The number of chains in one call of `advance`.
        overflowed_state: A state that `init` resumes with a larger capacity, instead of seeds.
    """

    def __init__(
        self,
        models: ModelBatch,
        specification: RunSpecification,
        batch_shape: tuple[int, ...],
        group_size: int,
        overflowed_state: InferenceState | None = None,
    ) -> None:
        budget, forced_indices, chain_count, length = specification
        seeds_or_state = overflowed_state or jax.ShapeDtypeStruct(
            (*batch_shape, chain_count, 2), np.uint32
        )
        compile_control: Callable[..., Program] = partial(compile_program, profile="control")
        self.init = compile_control(
            _init_states, models, budget, seeds_or_state, forced_indices, draw_buffer_length=length
        )
        state, _ = self.init.output_shapes
        self.chain_groups = _split_chains(chain_count, group_size)
        step_count = jax.ShapeDtypeStruct(batch_shape, np.int32)
        self.advance = compile_program(
            _advance_chain_group,
            models,
            state.chains,
            state.tuning,
            step_count,
            self.chain_groups[0],
            profile="sampling",
        )
        self.window_length = self.advance.output_shapes.trace.statistics.time.shape[-1]
        windows = [self.advance.output_shapes] * len(self.chain_groups)
        self.update = compile_control(
            _update_states, models, budget, state, windows, donate_argnums=(2,)
        )
        is_due, jump_count = jax.ShapeDtypeStruct(batch_shape, bool), state.schedule.jumps_per_step
        # A run that has searched already, like most small batches, never compiles the search.
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), models)
        self.compile_search = cache(
            partial(compile_control, _search_modes, shapes, state.search_state, is_due, jump_count)
        )
        self.finalize = compile_control(_finalize_states, models, budget, state)

    def run_search(
        self, models: ModelBatch, state: InferenceState, is_due: np.ndarray
    ) -> InferenceState:
        """Run the mode search where `is_due`, which is `WindowReport.requires_search`, is not 0."""
        if not is_due.any():
            return state
        jump_count = state.schedule.jumps_per_step
        return state._replace(
            **self.compile_search()(models, state.search_state, is_due > 0, jump_count)._asdict()
        )


def make_chain_seeds(seeds: Sequence[int], chain_count: int) -> UInt32[np.ndarray, "seed chain 2"]:
    """Return the seed of each chain of each data set."""
    states = [np.random.SeedSequence(seed).generate_state(2 * chain_count) for seed in seeds]
    return np.reshape(states, (len(seeds), chain_count, 2))


def _split_chains(chain_count: int, group_size: int) -> list[np.ndarray | None]:
    """Return each group's chain indices, padded with repeats, or [None] for one group of all."""
    if group_size >= chain_count:
        return [None]
    indices = np.arange(chain_count + -chain_count % group_size, dtype=np.int32) % chain_count
    return list(indices.reshape(-1, group_size))


def _init_states(
    models: ModelBatch,
    budget: Budget,
    seeds_or_state: Array | InferenceState,
    forced_indices: Array,
    draw_buffer_length: int,
) -> tuple[InferenceState, Array]:
    def init_state(
        model: Model, seeds_or_state: Array | InferenceState
    ) -> tuple[InferenceState, Array]:
        if isinstance(seeds_or_state, InferenceState):
            state = grow_capacity(seeds_or_state, model, len(forced_indices))
        else:
            state = loop.init(
                seeds_or_state, forced_indices, Problem(model, budget), draw_buffer_length
            )
        return state, _build_report(state, budget)

    return models.map(init_state, seeds_or_state)


def _search_modes(
    models: ModelBatch, state: SearchState, is_due: Array, jump_count: Array
) -> SearchState:
    return models.map(run_search, state, is_due, jump_count)


def _advance_chain_group(
    models: ModelBatch,
    chains: State,
    tuning: Tuning,
    step_count: Int[Array, "*batch"],
    chain_indices: Int[Array, " group"] | None,
) -> Window:
    def advance_group(model: Model, chains: State, tuning: Tuning, step_count: Array) -> Window:
        length = loop.get_window_length(len(chains.seed))
        group = chains if chain_indices is None else take_rows(chains, chain_indices)
        return advance_chains(group, model, tuning, step_count, length)

    return models.map(advance_group, chains, tuning, step_count)


def _update_states(
    models: ModelBatch, budget: Budget, state: InferenceState, windows: list[Window]
) -> tuple[InferenceState, Array]:
    def update_dataset(
        model: Model, state: InferenceState, groups: list[Window]
    ) -> tuple[InferenceState, Array]:
        chain_count = len(state.chains.seed)
        window = jax.tree.map(lambda *parts: jnp.concatenate(parts)[:chain_count], *groups)
        state = update_state(state, window, Problem(model, budget))
        return state, _build_report(state, budget)

    return models.map(update_dataset, state, windows)


def _finalize_states(models: ModelBatch, budget: Budget, state: InferenceState) -> Estimates:
    """Return the estimates with a leading batch axis, also for a single model."""
    estimates = models.map(lambda model, state: loop.finalize(state, Problem(model, budget)), state)
    return jax.tree.map(lambda x: x[None], estimates) if models.is_single else estimates


def _build_report(state: InferenceState, budget: Budget) -> Float[Array, " 8"]:
    """Return the fields of `WindowReport`, packed into one array."""
    assert state.sampling is not None
    schedule, capacity = state.schedule, state.chains.active_indices.shape[1]
    fields = (
        state.status,
        jnp.minimum(loop.get_max_window_steps(state), loop.MAX_WINDOW_LENGTH),
        schedule.jumps_per_step,
        schedule.accumulated_steps,
        schedule.projected_steps,
        state.sampling.estimate.mcse.max(),
        (state.max_size >= capacity).mean(),
        loop.requires_search(state, budget),
    )
    return jnp.stack([field.astype(jnp.float32) for field in fields])
