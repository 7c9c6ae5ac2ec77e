"""Update the state of the loop after a window: accumulation, status checks and adaptation."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ..adaptation import warmup
from ..adaptation.statistics import compute_pooled_pip
from ..adaptation.warmup import AdaptationState, EpochSummary
from ..core.control_flow import compute_if, select_tree
from ..kernels.chain import get_extras
from ..kernels.protocol import Model
from ..kernels.state import Tuning
from .accumulator import Accumulator, accumulate_window
from .control_variates import ControlMoments, add_moments
from .draw_buffer import read_draws, record_draws
from .estimator import PipEstimate, estimate_pip
from .mode_check import NO_MODE, find_missed_mode
from .schedule import (
    AUTOMATIC,
    Schedule,
    advance_schedule,
    locate_segment,
    plan_sampling_epoch,
    plan_warmup_epoch,
)
from .state import InferenceState, Problem
from .status import Status
from .window import Window

Sums = TypeVar("Sums", Accumulator, ControlMoments)


def update_state(state: InferenceState, window: Window, problem: Problem) -> InferenceState:
    """Accumulate a window, check it, and start the next epoch if this one has ended."""
    model, budget = problem
    state, step_count = _check_capacity(state, window, problem)
    state = _accumulate_statistics(state, window, model, step_count)
    state = state._replace(status=_check_sampler_status(state, model, step_count))
    schedule = state.schedule
    has_ended = (state.status == Status.RUNNING) & (schedule.epoch_steps == schedule.epoch_length)
    ends_warmup_epoch, adapts = has_ended & schedule.is_warmup, has_ended
    accumulated_steps = schedule.accumulated_steps
    if state.sampling is not None:
        state = _check_convergence(state, problem, has_ended & ~schedule.is_warmup)
        adapts &= schedule.is_warmup | (state.schedule.accumulated_steps == 0)

    state = _adapt_tuning(state, window, model, adapts, accumulated_steps)
    next_schedule = plan_warmup_epoch(schedule, budget, state.adaptation.is_stationary)
    state = state._replace(schedule=select_tree(ends_warmup_epoch, next_schedule, state.schedule))
    if state.sampling is None:
        is_done = (state.status == Status.RUNNING) & ~state.schedule.is_warmup
        state = state._replace(
            status=jnp.where(is_done, jnp.int32(Status.DRAW_LIMIT), state.status)
        )
    return state


def is_overflow(model: Model, capacity: int, size: Array) -> Bool[Array, "..."]:
    """Return whether `capacity` may have prevented a model of `size` columns from growing."""
    max_size = jnp.minimum(model.design.dof, (model.log_odds > -jnp.inf).sum())
    return (size >= capacity) & (capacity < max_size)


def _is_first_window_of_tuning(schedule: Schedule, step_count: Int[Array, ""]) -> Bool[Array, ""]:
    """Return whether a window of `step_count` steps is the first since the last adaptation."""
    return (schedule.accumulated_steps == 0) & (step_count > 0)


def _check_capacity(
    state: InferenceState, window: Window, problem: Problem
) -> tuple[InferenceState, Int[Array, ""]]:
    """Return the state with the window's chains, and its step count; on overflow, discard both."""
    step_count, sizes = window.step_count[0], window.trace.statistics.max_model_size
    max_size = jnp.where(jnp.arange(sizes.shape[1]) < step_count, sizes, 0).max(1)
    max_size = jnp.maximum(max_size, state.modes.required_capacity)
    is_retuned = _is_first_window_of_tuning(state.schedule, step_count)
    capacity = state.chains.active_indices.shape[1]
    overflows = is_overflow(problem.model, capacity, max_size.max())
    # The first epoch is greedy, and overshoots the stationary model size.
    overflows &= problem.budget.stops_on_overflow & (state.tuning.freeze_probability == 0)
    state = state._replace(
        status=jnp.where(overflows, jnp.int32(Status.OVERFLOW), state.status),
        chains=select_tree(overflows, state.chains, window.chains),
        max_size=jnp.maximum(jnp.where(is_retuned, 0, state.max_size), max_size),
    )
    return state, jnp.where(overflows, 0, step_count)


def _accumulate_statistics(
    state: InferenceState, window: Window, model: Model, step_count: Int[Array, ""]
) -> InferenceState:
    """Add `step_count` steps of `window` to the sums, the moments and the draw buffer."""
    schedule, tuning = state.schedule, state.tuning
    segment, _ = locate_segment(schedule, len(state.accumulator.scalar_table))

    def clear_if_retuned(sums: Sums) -> Sums:
        is_stale = _is_first_window_of_tuning(schedule, step_count)
        return jax.tree.map(lambda x: jnp.where(is_stale, 0, x), sums)

    accumulator = accumulate_window(
        clear_if_retuned(state.accumulator), model, tuning, window.trace, step_count, segment
    )

    def update_moments(moments: ControlMoments) -> ControlMoments:
        indices = tuning.screened.indices
        sums = accumulator._replace(column_table=accumulator.column_table[:, :, indices])
        total_time = sums.scalars.time.sum()
        pip = compute_pooled_pip(sums.pooled_columns, total_time, tuning.log_base_rate[indices])
        statistics, first_replicate = window.trace.statistics, segment * len(window.step_count)
        moments = clear_if_retuned(moments)
        return add_moments(moments, model, tuning, statistics, step_count, first_replicate, pip)

    sampling = state.sampling
    if sampling is not None:
        moments = old_moments = sampling.moments
        if old_moments is not None:
            moments = compute_if(~schedule.is_warmup, lambda: update_moments(old_moments), moments)
        draws = record_draws(
            sampling.draws, window.trace.draw, schedule.accumulated_steps, step_count
        )
        sampling = sampling._replace(moments=moments, draws=draws)
    return state._replace(
        schedule=advance_schedule(schedule, step_count),
        accumulator=accumulator,
        sampling=sampling,
    )


def _check_sampler_status(
    state: InferenceState, model: Model, step_count: Int[Array, ""]
) -> Int[Array, ""]:
    """Return `SWITCH_KERNEL` or `NON_FINITE` if the sums call for it, or else `state.status`."""
    schedule, scalars = state.schedule, state.accumulator.scalars
    acceptance_rate = scalars.time.sum() / scalars.jump_count.sum()
    total = scalars.time.sum() + scalars.sigma.sum() + model.design.response.sum()
    requires_switch = model.kernel.requires_switch(
        acceptance_rate, schedule.accumulated_steps, jnp.zeros(())
    )
    return _select_status(
        state.status,
        step_count > 0,
        (requires_switch, Status.SWITCH_KERNEL),
        (~jnp.isfinite(total), Status.NON_FINITE),
    )


def _check_convergence(
    state: InferenceState, problem: Problem, is_due: Bool[Array, ""]
) -> InferenceState:
    """If `is_due`, estimate the PIPs, and either set a final status or plan the next epoch."""
    (model, budget), schedule, tuning = problem, state.schedule, state.tuning
    sampling, accumulator, kernel = state.sampling, state.accumulator, model.kernel
    assert sampling is not None
    chain_count, capacity = state.chains.active_indices.shape

    def evaluate_convergence() -> tuple[PipEstimate, Array]:
        draws, draw_count = read_draws(sampling.draws, schedule.accumulated_steps)
        return (
            estimate_pip(accumulator, sampling.moments, model, tuning, capacity),
            find_missed_mode(state.modes, draws.active_indices, draw_count, model.design.p),
        )

    previous = sampling.estimate, sampling.missed_mode
    estimate, missed_mode = compute_if(is_due, evaluate_convergence, previous)
    max_mcse = estimate.mcse.max()
    next_schedule = plan_sampling_epoch(
        schedule,
        budget,
        max_mcse,
        effective_steps=accumulator.scalars.duration[:, 0].sum() / tuning.duration,
        prefers_long_steps=kernel.prefers_long_steps(model),
        can_adapt=kernel.has_control_variates,  # a sweep does not benefit from adapted rates
    )
    is_converged = max_mcse <= budget.pip_tol
    is_at_limit = (budget.num_samples != AUTOMATIC) | (schedule.phase_steps >= budget.max_steps)
    is_in_support = model.model_odds.is_in_support(state.chains.active_indices, model.log_odds)
    requires_switch = kernel.requires_switch(
        jnp.ones(()), schedule.accumulated_steps, max_mcse * chain_count**0.5
    )
    serial_jumps = next_schedule.projected_steps * next_schedule.jumps_per_step
    status = _select_status(
        state.status,
        is_due,
        ((is_converged | is_at_limit) & ~is_in_support, Status.OUTSIDE_SUPPORT),
        ((is_converged | is_at_limit) & (missed_mode != NO_MODE), Status.MISSED_MODE),
        (is_converged, Status.CONVERGED),
        (is_at_limit, Status.DRAW_LIMIT),
        (~jnp.isfinite(max_mcse), Status.NON_FINITE),
        (requires_switch, Status.SWITCH_KERNEL),
        (serial_jumps > budget.max_serial_jumps, Status.MORE_CHAINS),
    )
    next_schedule = select_tree(is_due & (status == Status.RUNNING), next_schedule, schedule)
    duration = tuning.duration * (next_schedule.jumps_per_step / schedule.jumps_per_step)
    return state._replace(
        status=status,
        schedule=next_schedule,
        tuning=tuning._replace(duration=duration),
        sampling=sampling._replace(estimate=estimate, missed_mode=missed_mode),
    )


def _adapt_tuning(
    state: InferenceState,
    window: Window,
    model: Model,
    is_due: Bool[Array, ""],
    step_count: Int[Array, ""],
) -> InferenceState:
    """If `is_due`, tune the kernel from the `step_count` steps in the accumulator."""

    def compute_tuning() -> tuple[AdaptationState, Tuning]:
        scalars, active_indices = state.accumulator.scalars, state.chains.active_indices
        epoch = EpochSummary(
            sums=state.accumulator.pooled_columns,
            time=scalars.time.sum(),
            mean_sigma=scalars.sigma.sum(0) / step_count,
            mean_size=scalars.size.sum(0) / step_count,
            active_indices=active_indices,
            screening_input=window.screening_input,
            extras=get_extras(state.chains, model),
        )
        adaptation = warmup.update_adaptation(state.adaptation, model, state.tuning, epoch)
        capacity, jump_count = active_indices.shape[1], state.schedule.jumps_per_step
        jump_count = jump_count.astype(model.design.dtype)
        tuning = warmup.update_tuning(state.tuning, model, adaptation, capacity, jump_count)
        return adaptation, tuning

    adaptation, tuning = compute_if(is_due, compute_tuning, (state.adaptation, state.tuning))
    return state._replace(adaptation=adaptation, tuning=tuning)


def _select_status(
    status: Int[Array, ""], is_due: Bool[Array, ""], *cases: tuple[Array | bool, Status]
) -> Int[Array, ""]:
    """If `is_due`, return the code of the first case whose condition is true, or else `status`."""
    for condition, code in reversed(cases):
        status = jnp.where(is_due & condition, jnp.int32(code), status)
    return status
