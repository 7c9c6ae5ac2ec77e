"""The inference loop for one data set: `init`, `run_window` until the status changes, `finalize`.

Every function is pure and has fixed shapes, so a batch is a `vmap`. `run_window` is
`run_search` when it is due, `advance_chains` and then `update_state`. The host calls these three
separately, to distribute the chains over its workers.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from ..adaptation import warmup
from ..adaptation.modes.dispersal import init_modes
from ..core.control_flow import max_over_batch
from ..kernels import chain
from ..kernels.protocol import Model
from .accumulator import count_segments, init_accumulator
from .control_variates import init_moments
from .draw_buffer import init_draw_buffer, read_draws
from .estimator import PipEstimate
from .mode_check import NO_MODE
from .mode_search import is_search_due, run_search
from .schedule import Budget, init_schedule, locate_segment, make_budget
from .state import Estimates, InferenceState, Problem, SamplingPhaseState
from .status import STATUSES_WITH_RESULT, Status
from .update import update_state
from .window import advance_chains

MAX_WINDOW_LENGTH = 32
FIXED_SCHEDULE_JUMP_COUNT = 32  # per step; a fixed schedule never switches to long steps


def init(
    chain_seeds: UInt32[Array, "chain 2"],
    forced_indices: Int[Array, " capacity"],
    problem: Problem,
    draw_buffer_length: int,
) -> InferenceState:
    """Start every chain from the `always` columns, which `forced_indices` pads to the capacity.

    With a `draw_buffer_length` of 0 the run ends with its warm-up, and has no estimates.
    """
    (model, budget), chain_count, capacity = problem, len(chain_seeds), len(forced_indices)
    initial_chain = chain.init(model, forced_indices)
    adaptation = warmup.init_adaptation(model, initial_chain, chain_count)
    modes, blocks = init_modes(model)
    tuning = warmup.init_tuning(model, adaptation, blocks, capacity, budget.num_warmup != 0)
    accumulator, sampling = init_accumulator(model, chain_count), None
    if draw_buffer_length:
        draws = init_draw_buffer(model, initial_chain, chain_count, draw_buffer_length)
        zeros = jnp.zeros(model.design.p, accumulator.column_table.dtype)
        estimate = PipEstimate(zeros, zeros)
        sampling = SamplingPhaseState(
            init_moments(model, tuning), draws, estimate, jnp.int32(NO_MODE)
        )
    chains = jax.vmap(lambda seed: initial_chain._replace(seed=seed))(chain_seeds)
    status, schedule = jnp.int32(Status.RUNNING), init_schedule(budget)
    max_size = jnp.zeros(chain_count, jnp.int32)
    return InferenceState(
        status, schedule, chains, tuning, adaptation, modes, accumulator, max_size, sampling
    )


def get_max_window_steps(state: InferenceState) -> Int[Array, ""]:
    """Return the maximum steps that the next window may take; 0 once the run has stopped."""
    _, remaining_steps = locate_segment(state.schedule, len(state.accumulator.scalar_table))
    return jnp.where(state.status == Status.RUNNING, remaining_steps, 0)


def requires_search(state: InferenceState, budget: Budget) -> Bool[Array, ""]:
    """Return whether the mode search must run before the next window."""
    return (state.status == Status.RUNNING) & is_search_due(state.modes, state.schedule, budget)


def get_window_length(chain_count: int) -> int:
    """Return the maximum number of steps in a window, which lies within one segment."""
    return MAX_WINDOW_LENGTH // min(count_segments(chain_count), 2)


def run_window(state: InferenceState, problem: Problem) -> InferenceState:
    """Search for modes if that is due, take a window of steps, and update the state."""
    is_due, jump_count = requires_search(state, problem.budget), state.schedule.jumps_per_step
    state = state._replace(
        **run_search(problem.model, state.search_state, is_due, jump_count)._asdict()
    )
    length = get_window_length(len(state.chains.seed))
    window = advance_chains(
        state.chains, problem.model, state.tuning, get_max_window_steps(state), length
    )
    return update_state(state, window, problem)


def run_to_completion(state: InferenceState, problem: Problem) -> InferenceState:
    """Run windows until the status is no longer `RUNNING`."""
    return lax.while_loop(
        lambda state: max_over_batch(state.status == Status.RUNNING),
        lambda state: run_window(state, problem),
        state,
    )


def run_fixed_schedule(
    model: Model,
    chain_seeds: UInt32[Array, "chain 2"],
    forced_indices: Int[Array, " capacity"],
    num_warmup: int,
    num_samples: int,
) -> tuple[InferenceState, Problem]:
    """Run a fixed number of steps. A model that reaches the capacity does not stop the run."""
    budget = make_budget(
        num_warmup=num_warmup,
        num_samples=num_samples,
        jumps_per_step=FIXED_SCHEDULE_JUMP_COUNT,
        stops_on_overflow=False,
    )
    problem = Problem(model, jax.tree.map(jnp.asarray, budget))
    initial_state = init(chain_seeds, forced_indices, problem, num_samples)
    return run_to_completion(initial_state, problem), problem


def pad_forced_indices(always: Sequence[int] | np.ndarray, capacity: int, p: int) -> np.ndarray:
    """Return the `forced_indices` of `init`, for a design of p columns."""
    return np.pad(np.asarray(always, np.int32), (0, capacity - len(always)), constant_values=p)


def finalize(state: InferenceState, problem: Problem) -> Estimates:
    """Return the estimates of a run that has stopped. They are NaN if the run failed."""
    assert state.sampling is not None
    step_count, (pip, mcse) = state.schedule.accumulated_steps, state.sampling.estimate
    if (groups := problem.model.kernel.groups) is not None:
        pip, mcse = (values[groups.basis.lead_indices] for values in (pip, mcse))
    total_draw_count = len(state.chains.seed) * step_count.astype(pip.dtype)
    scalars, sums = state.accumulator.scalars, state.accumulator.pooled_columns
    coef = sums.coef / total_draw_count
    if not problem.model.kernel.has_continuous_spike:
        # `pip` has a lower variance than the fraction of draws that include the column.
        coef = pip * sums.coef / jnp.maximum(sums.inclusion_count, 1)
    has_result = jnp.isin(state.status, np.array(STATUSES_WITH_RESULT))
    intercept = scalars.intercept.sum() / total_draw_count
    sigma = scalars.sigma.sum() / total_draw_count
    pip, mcse, coef, intercept, sigma = (
        jnp.where(has_result, values, jnp.nan) for values in (pip, mcse, coef, intercept, sigma)
    )
    draws, draw_count = read_draws(state.sampling.draws, step_count)
    summaries = pip, mcse, coef, intercept, sigma
    missed_indices = state.modes.indices[state.sampling.missed_mode]
    return Estimates(
        state.status, *summaries, draws, draw_count, state.chains.latent, missed_indices
    )
