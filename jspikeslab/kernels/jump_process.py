"""The rejection-free, continuous-time Markov jump process over models.

Variable j enters at rate `base_rate_j * odds_j` and leaves at rate `base_rate_j`. Simulating it for
a fixed time, with exponential holding times, preserves the posterior; simulating a fixed number of
jumps would not.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.control_flow import max_over_batch
from ..core.random_stream import RandomStream, Seed
from .span import Span
from .state import JumpStatistics
from .working_set import WorkingSet

JUMPS_PER_REFACTORIZATION = 384  # the maximum number of consecutive rank-one updates
SEARCH_BLOCK_SIZE = 16  # a jump is sampled in two levels: a block of rates, then an index in it


@runtime_checkable
class Tableau(Protocol):
    """A pytree of the quantities that give a model's Bayes factors, under rank-one updates."""

    @property
    def span(self) -> Span: ...

    @property
    def is_stale(self) -> Bool[Array, ""]:
        """Whether cancellation requires a refactorisation."""


TableauT = TypeVar("TableauT", bound=Tableau)


@runtime_checkable
class JumpTarget(Protocol[TableauT]):
    """The Bayes factors of the models in one step's working set."""

    @property
    def odds_dtype(self) -> np.dtype:
        """The dtype of rates and statistics."""

    def build_tableau(self, active_working_indices: Int[Array, " capacity"]) -> TableauT:
        """Return a model's tableau, from a new factorisation."""

    def compute_log_bayes_factors(self, tableau: TableauT) -> Float[Array, " working"]:
        """Return the log Bayes factor of adding each excluded column."""

    def compute_entry_coef(self, tableau: TableauT) -> Float[Array, " working"] | None:
        """Return each excluded column's coefficient at entry, or None if warm-up needs none."""

    def toggle_column(self, tableau: TableauT, working_index: Int[Array, ""]) -> TableauT:
        """Return the tableau after the column at `working_index` has entered or left."""


class JumpRates(NamedTuple):
    """The factors of the rates that do not depend on the response."""

    working_set: WorkingSet
    log_exit_rate: Float[Array, " working"]
    # A function of the active working indices.
    compute_log_entry_rate: Callable[[Int[Array, " capacity"]], Float[Array, " working"]]
    duration: Float[Array, ""]
    entry_sizes: Int[Array, " working"] | None = None  # the slots that an entry fills; 1 if None


class _ProcessState(NamedTuple):
    active_working_indices: Int[Array, " capacity"]
    remaining_time: Float[Array, ""]
    statistics: JumpStatistics


def run_jump_process(
    seed: Seed,
    target: JumpTarget[TableauT],
    rates: JumpRates,
    active_working_indices: Int[Array, " capacity"],
) -> tuple[Int[Array, " capacity"], JumpStatistics]:
    """Simulate for `rates.duration`. Return the final active working indices and the statistics."""
    dtype = target.odds_dtype

    def run_jump_block(carry: tuple[Seed, _ProcessState]) -> tuple[Seed, _ProcessState]:
        seed, process = carry
        stream = RandomStream(seed, 2 + 3 * JUMPS_PER_REFACTORIZATION, dtype)
        uniforms = stream.draw_uniform((JUMPS_PER_REFACTORIZATION, 2))
        exponentials = stream.draw_exponential((JUMPS_PER_REFACTORIZATION,))

        def make_next_jump(
            carry: tuple[Int[Array, ""], TableauT, _ProcessState, Bool[Array, ""]],
        ) -> tuple[Int[Array, ""], TableauT, _ProcessState, Bool[Array, ""]]:
            index, tableau, process, is_running = carry
            return index + 1, *_make_jump(
                target, rates, tableau, process, is_running, uniforms[index], exponentials[index]
            )

        tableau = target.build_tableau(process.active_working_indices)
        _, _, process, _ = lax.while_loop(
            lambda carry: (carry[0] < JUMPS_PER_REFACTORIZATION) & max_over_batch(carry[-1]),
            make_next_jump,
            (jnp.int32(0), tableau, process, process.remaining_time > 0),
        )
        return stream.draw_seed(), process

    zero, zeros = jnp.zeros((), dtype), jnp.zeros(rates.working_set.size, dtype)
    entry_coef_sum = jnp.zeros_like(rates.working_set.diagonal)
    statistics = JumpStatistics(zero, zero, zeros, zeros, entry_coef_sum, jnp.int32(0))
    process = _ProcessState(active_working_indices, rates.duration.astype(dtype), statistics)
    _, process = lax.while_loop(
        lambda carry: carry[1].remaining_time > 0, run_jump_block, (seed, process)
    )
    return process.active_working_indices, process.statistics


def _make_jump(
    target: JumpTarget[TableauT],
    rates: JumpRates,
    tableau: TableauT,
    process: _ProcessState,
    is_running: Bool[Array, ""],
    uniforms: Float[Array, "2"],
    exponential: Float[Array, ""],
) -> tuple[TableauT, _ProcessState, Bool[Array, ""]]:
    """Return `tableau`, `process` and `is_running` after one jump.

    Unless `is_running`, `process` is unchanged, and the returned tableau is invalid and never used.
    """
    span, (active_working_indices, remaining_time, statistics) = tableau.span, process
    dtype = exponential.dtype
    log_entry_rate = target.compute_log_bayes_factors(tableau)
    log_entry_rate += rates.compute_log_entry_rate(active_working_indices).astype(dtype)
    log_entry_rate = jnp.where(span.is_independent(rates.working_set), log_entry_rate, -jnp.inf)
    log_rate = jnp.where(span.is_included, rates.log_exit_rate.astype(dtype), log_entry_rate)
    # Log odds reach thousands and their differences matter, so they are shifted and not clipped.
    log_shift = jnp.maximum(log_rate.max(), 0)
    rate = jnp.exp(log_rate - log_shift)
    working_index, total_rate = _sample_index(rate, uniforms)

    time_unit = jnp.exp(-log_shift)  # `rate` counts jumps per `time_unit`
    holding_time = jnp.where(total_rate > 0, exponential * time_unit / total_rate, jnp.inf)
    has_jumped = is_running & (holding_time < remaining_time)
    # A state that ends in a jump is weighted by its mean holding time, which is unbiased and has
    # less variance than the realised time. If that mean exceeds the duration, the latter is used.
    is_short_lived = total_rate * rates.duration.astype(total_rate.dtype) > time_unit
    weight = jnp.where(
        is_short_lived,
        has_jumped / total_rate,
        jnp.minimum(holding_time, remaining_time) / time_unit,
    )
    time = jnp.where(is_running, weight * time_unit, 0)
    entry_count = jnp.where(is_running & ~span.is_included, rate * weight, 0)
    entry_coef = target.compute_entry_coef(tableau)
    model_size = (active_working_indices < len(rate)).sum(dtype=jnp.int32)
    if rates.entry_sizes is not None:  # so that an entry that does not fit is an overflow
        model_size += jnp.where(span.is_included | ~is_running, 1, rates.entry_sizes).max() - 1
    statistics = JumpStatistics(
        time=statistics.time + time,
        jump_count=statistics.jump_count + has_jumped,
        inclusion_time=statistics.inclusion_time + jnp.where(span.is_included, time, 0),
        expected_entry_count=statistics.expected_entry_count + entry_count,
        entry_coef_sum=statistics.entry_coef_sum
        + (0 if entry_coef is None else jnp.where(entry_count > 0, entry_count * entry_coef, 0)),
        max_model_size=jnp.maximum(statistics.max_model_size, model_size),
    )

    has_moved = has_jumped & (rate[working_index] > 0)
    tableau = target.toggle_column(tableau, working_index)
    # A NaN rate ends the step, and propagates to the statistics.
    remaining_time = jnp.where(
        is_running, jnp.where(has_jumped, remaining_time - holding_time, 0), remaining_time
    )
    active_working_indices = jnp.where(
        has_moved, tableau.span.active_working_indices, active_working_indices
    )
    process = _ProcessState(active_working_indices, remaining_time, statistics)
    return tableau, process, has_moved & ~tableau.is_stale


def _sample_index(
    rate: Float[Array, " working"], uniforms: Float[Array, "2"]
) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """Return an index sampled in proportion to `rate`, and the sum of `rate`."""

    def invert_cdf(
        weights: Float[Array, " size"], uniform: Float[Array, ""]
    ) -> tuple[Int[Array, ""], Float[Array, ""]]:
        cdf = (np.tri(len(weights), dtype=rate.dtype) * weights).sum(1)  # faster than cumsum
        return (cdf[:-1] < uniform * cdf[-1]).sum(dtype=jnp.int32), cdf[-1]

    block_size = SEARCH_BLOCK_SIZE * max(1, round(len(rate) ** 0.5 / SEARCH_BLOCK_SIZE))
    blocks = jnp.pad(rate, (0, -len(rate) % block_size)).reshape(-1, block_size)
    block_index, total_rate = invert_cdf(blocks.sum(1), uniforms[0])
    return block_index * block_size + invert_cdf(blocks[block_index], uniforms[1])[0], total_rate
