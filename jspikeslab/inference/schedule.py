"""The schedule: warm-up epochs that double in length, then sampling epochs.

An epoch ends with adaptation or with the stopping test; a warm-up epoch is what Stan calls an
adaptation window. An epoch is executed in windows of a few steps, and no window crosses the end of
a segment. All step counts are per chain.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

AUTOMATIC = -1  # as `num_warmup` or `num_samples`
MAX_STEP_COUNT = 2**26  # so that products with the number of segments fit in int32
FIRST_EPOCH_LENGTH, MAX_WARMUP_EPOCH_LENGTH = 2, 256
MIN_WARMUP_STEPS, MAX_WARMUP_STEPS = 8, 512  # of an automatic warm-up
# Short steps reach the minimum draw count soonest, and long steps have the lowest cost per jump.
SHORT_STEP_JUMP_COUNT, LONG_STEP_JUMP_COUNT = 16, 160
WARMUP_FRACTION = 1 / 12  # re-adapt while less than this fraction of the required steps has run


class Budget(NamedTuple):
    """The stopping criteria. The fields are array scalars, so new values need no recompilation."""

    pip_tol: Float[Array, ""]
    num_warmup: Int[Array, ""]
    num_samples: Int[Array, ""]
    min_steps: Int[Array, ""]  # length of the first sampling epoch after an adaptation
    max_steps: Int[Array, ""]  # limit on the sampling steps
    jumps_per_step: Float[Array, ""]  # initial value; see `plan_sampling_epoch`
    max_serial_jumps: Float[Array, ""]  # per chain; a larger projection gives `MORE_CHAINS`
    stops_on_overflow: Bool[Array, ""]


def make_budget(
    *,
    pip_tol: float = 0.0,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    min_steps: int = 0,
    max_steps: int = MAX_STEP_COUNT,
    jumps_per_step: int = SHORT_STEP_JUMP_COUNT,
    max_serial_jumps: float = np.inf,
    stops_on_overflow: bool = True,
) -> Budget:
    """Return a `Budget` of NumPy scalars. A `num_warmup` or `num_samples` of None is automatic."""
    counts = (num_warmup, num_samples, min_steps, max_steps)
    steps = (np.int32(AUTOMATIC if x is None else min(x, MAX_STEP_COUNT)) for x in counts)
    jumps = np.float32(jumps_per_step), np.float32(max_serial_jumps)
    fields: list = [np.asarray(pip_tol, jnp.result_type(float)), *steps, *jumps]
    return Budget._make([*fields, np.bool_(stops_on_overflow)])


class Schedule(NamedTuple):
    """The step counters and the current epoch of a run."""

    is_warmup: Bool[Array, ""]
    epoch_length: Int[Array, ""]
    epoch_steps: Int[Array, ""]  # taken in this epoch
    accumulated_steps: Int[Array, ""]  # taken since the last adaptation; summed in the accumulator
    phase_steps: Int[Array, ""]  # taken in warm-up, or since its end
    jumps_per_step: Float[Array, ""]
    projected_steps: Float[Array, ""]  # still needed to reach `pip_tol`, or 0 if unknown


def init_schedule(budget: Budget) -> Schedule:
    """Return the schedule at the start of the first epoch."""
    zero = jnp.int32(0)
    schedule = Schedule(
        jnp.array(True), zero, zero, zero, zero, budget.jumps_per_step, jnp.float32(0)
    )
    return plan_warmup_epoch(schedule, budget, is_stationary=False)


def locate_segment(schedule: Schedule, segment_count: int) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Return the segment of the next step, and the steps that remain in it.

    A sampling epoch is divided evenly among the segments. All warm-up steps are in segment 0.
    """
    used_segment_count = jnp.where(schedule.is_warmup, jnp.int32(1), segment_count)
    length = jnp.maximum(schedule.epoch_length, 1)
    segment = jnp.minimum(
        ((schedule.epoch_steps + 1) * used_segment_count - 1) // length, used_segment_count - 1
    )
    return segment, (
        segment + 1
    ) * schedule.epoch_length // used_segment_count - schedule.epoch_steps


def advance_schedule(schedule: Schedule, step_count: Int[Array, ""]) -> Schedule:
    """Return the schedule `step_count` steps later."""
    return schedule._replace(
        epoch_steps=schedule.epoch_steps + step_count,
        accumulated_steps=schedule.accumulated_steps + step_count,
        phase_steps=schedule.phase_steps + step_count,
    )


def plan_warmup_epoch(schedule: Schedule, budget: Budget, is_stationary: ArrayLike) -> Schedule:
    """Return the schedule at the start of the next warm-up epoch, or of sampling."""
    steps, is_automatic = schedule.phase_steps, budget.num_warmup == AUTOMATIC
    remaining_steps = budget.num_warmup - steps
    length = jnp.clip(steps, FIRST_EPOCH_LENGTH, MAX_WARMUP_EPOCH_LENGTH)
    is_last_epoch = ~is_automatic & (remaining_steps < jnp.where(steps > 0, 3 * length, length))
    is_complete = (steps >= MIN_WARMUP_STEPS) & is_stationary | (steps >= MAX_WARMUP_STEPS)
    is_warmup = jnp.where(is_automatic, ~is_complete, remaining_steps > 0)
    first_length = jnp.minimum(budget.min_steps, budget.max_steps)
    first_length = jnp.where(budget.num_samples == AUTOMATIC, first_length, budget.num_samples)
    return schedule._replace(
        is_warmup=is_warmup,
        epoch_length=jnp.where(
            is_warmup, jnp.where(is_last_epoch, remaining_steps, length), first_length
        ),
        epoch_steps=jnp.int32(0),
        accumulated_steps=jnp.int32(0),
        phase_steps=jnp.where(is_warmup, steps, 0),
    )


def plan_sampling_epoch(
    schedule: Schedule,
    budget: Budget,
    max_mcse: Float[Array, ""],
    effective_steps: Float[Array, ""],
    prefers_long_steps: bool,
    can_adapt: bool,
) -> Schedule:
    """Return the schedule at the start of the next epoch, after one with `max_mcse > pip_tol`.

    The result has `accumulated_steps` 0, which requests an adaptation, if the steps so far are less
    than `WARMUP_FRACTION` of the projected run. `effective_steps` is their total duration divided
    by the current duration of a step.
    """
    jumps = jnp.float32(LONG_STEP_JUMP_COUNT) if prefers_long_steps else schedule.jumps_per_step
    completed_steps = effective_steps * schedule.jumps_per_step / jumps
    required_steps = completed_steps * (max_mcse / budget.pip_tol) ** 2
    remaining_steps = budget.max_steps - schedule.phase_steps
    adapts = can_adapt & (budget.num_warmup == AUTOMATIC)
    adapts &= completed_steps < WARMUP_FRACTION * jnp.minimum(required_steps, remaining_steps)
    length = jnp.where(
        adapts,
        jnp.maximum(jnp.minimum(4 * completed_steps, required_steps / 4), budget.min_steps),
        jnp.ceil(
            jnp.clip(
                1.05 * required_steps - completed_steps, completed_steps / 8, 2 * completed_steps
            )
        ),
    )
    projected_steps = jnp.clip(
        required_steps - jnp.where(adapts, 0, completed_steps), length, remaining_steps
    )
    return schedule._replace(
        epoch_length=jnp.clip(length, 1, remaining_steps).astype(jnp.int32),
        epoch_steps=jnp.int32(0),
        accumulated_steps=jnp.where(adapts, 0, schedule.accumulated_steps),
        jumps_per_step=jumps,
        projected_steps=projected_steps.astype(jnp.float32),
    )
