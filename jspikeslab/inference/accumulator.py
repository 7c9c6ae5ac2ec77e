"""Running sums over the steps under one tuning.

A replicate is one segment of one chain. Each replicate has separate sums, so no scatter-add has
duplicate indices: on an accelerator their order, and thus the rounding, is not deterministic.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from ..adaptation.statistics import ColumnSums
from ..core.control_flow import max_over_batch
from ..kernels.chain import StepInfo
from ..kernels.protocol import Model
from ..kernels.state import Tuning

MIN_REPLICATE_COUNT = 16  # with fewer chains, each is split into segments for the standard error
MAX_FLOAT64_COLUMNS = 2**17  # for larger p, the column sums are float32 to save memory
# The fields that `JumpStatistics` and `ColumnSums` have in common.
JUMP_FIELDS = ("inclusion_time", "expected_entry_count", "entry_coef_sum")


class ScalarSums(NamedTuple):
    """Sums over steps of the scalar statistics."""

    time: Float[Array, "*replicate"]
    duration: Float[Array, "*replicate"]  # the expectation of `time`
    jump_count: Float[Array, "*replicate"]
    size: Float[Array, "*replicate"]  # number of active columns
    sigma: Float[Array, "*replicate"]
    intercept: Float[Array, "*replicate"]


class Accumulator(NamedTuple):
    """The fields of `ScalarSums` and of `ColumnSums`, stacked to reduce the operation count."""

    scalar_table: Float[Array, "segment chain 6"]
    column_table: Float[Array, "segment chain p 6"]

    @property
    def scalars(self) -> ScalarSums:
        """Arrays of shape (segment, chain)."""
        return ScalarSums(*jnp.unstack(self.scalar_table, axis=-1))

    @property
    def columns(self) -> ColumnSums:
        """Arrays of shape (segment, chain, p)."""
        return ColumnSums(*jnp.unstack(self.column_table, axis=-1))

    @property
    def pooled_columns(self) -> ColumnSums:
        """Arrays of shape (p,), summed over replicates."""
        return ColumnSums(*jnp.unstack(self.column_table.sum((0, 1)), axis=-1))


def count_segments(chain_count: int) -> int:
    """Return the number of segments in each chain."""
    return -(-MIN_REPLICATE_COUNT // chain_count)


def init_accumulator(model: Model, chain_count: int) -> Accumulator:
    """Return an accumulator of zeros."""
    p, dtype = model.design.p, model.design.dtype
    shape = count_segments(chain_count), chain_count
    column_dtype = np.float32 if p > MAX_FLOAT64_COLUMNS else dtype
    return Accumulator(
        jnp.zeros((*shape, len(ScalarSums._fields)), dtype),
        jnp.zeros((*shape, p, len(ColumnSums._fields)), column_dtype),
    )


def accumulate_window(
    accumulator: Accumulator,
    model: Model,
    tuning: Tuning,
    trace: StepInfo,
    step_count: Int[Array, ""],
    segment: Int[Array, ""],
) -> Accumulator:
    """Add the first `step_count` steps of `trace`, (chain, step, ...), to one segment."""
    statistics, draw, p = trace.statistics, trace.draw, model.design.p
    chain_count, window_length = statistics.time.shape
    chain_indices, table = np.arange(chain_count)[:, None], accumulator.column_table
    is_valid = jnp.arange(window_length) < step_count
    has_continuous_spike = model.kernel.has_continuous_spike

    def sum_steps(values: Array) -> Array:
        return jnp.where(is_valid.reshape(-1, *[1] * (values.ndim - 2)), values, 0).sum(1)

    scalars = _stack_fields(
        ScalarSums._fields,
        accumulator.scalar_table.dtype,
        time=statistics.time,
        duration=tuning.duration,
        jump_count=statistics.jump_count,
        size=(draw.active_indices < p).sum(2),
        sigma=jnp.sqrt(draw.sigma2),
        intercept=0 if draw.intercept is None else draw.intercept,
    )
    stack_columns = partial(_stack_fields, ColumnSums._fields, table.dtype)

    # The screened columns are the same in every step, so one scatter-add covers the window.
    screened = jnp.arange(p) if trace.working_indices is None else tuning.screened.indices
    sums = {
        name: sum_steps(getattr(statistics, name)[..., : len(screened)]) for name in JUMP_FIELDS
    }
    table = table.at[segment, chain_indices, screened].add(
        stack_columns(**sums), unique_indices=True
    )
    if has_continuous_spike:
        table = table.at[segment].add(stack_columns(coef=sum_steps(trace.mean)))

    def add_step(step_index: Array, table: Array) -> Array:
        """Add the active and the auxiliary columns of one step."""
        info = jax.tree.map(lambda x: x[:, step_index], trace)
        columns = info.draw.active_indices
        values = stack_columns(
            coef=0 if has_continuous_spike else info.mean, inclusion_count=jnp.ones(columns.shape)
        )
        if info.working_indices is not None:
            auxiliary_values = stack_columns(
                **{name: getattr(info.statistics, name) for name in JUMP_FIELDS},
                importance_time=tuning.duration * info.importance_weight,
            )
            columns, values = jax.vmap(_merge_duplicates, (0, 0, None))(
                jnp.concatenate([columns, info.working_indices[:, len(screened) :]], axis=1),
                jnp.concatenate([values, auxiliary_values[:, len(screened) :]], axis=1),
                p,
            )
        columns = jnp.where(step_index < step_count, columns, p)
        return table.at[segment, chain_indices, columns].add(values, mode="drop")

    return Accumulator(
        accumulator.scalar_table.at[segment].add(sum_steps(scalars)),
        lax.fori_loop(jnp.int32(0), max_over_batch(step_count), add_step, table),
    )


def _stack_fields(names: tuple[str, ...], dtype: np.dtype, **fields: ArrayLike) -> Array:
    """Stack `fields` on a new last axis in the order of `names`, with 0 for any that is omitted."""
    arrays = (jnp.asarray(fields.get(name, 0), dtype) for name in names)
    return jnp.stack(jnp.broadcast_arrays(*arrays), axis=-1)


def _merge_duplicates(
    columns: Int[Array, " k"], values: Float[Array, "k field"], padding_index: int
) -> tuple[Int[Array, " k"], Float[Array, "k field"]]:
    """Sum each column's values at its first occurrence, and replace later ones by padding."""
    is_same = columns[:, None] == columns
    is_duplicate = (is_same & np.tri(len(columns), k=-1, dtype=bool)).any(1)
    values = jnp.where((columns < padding_index)[:, None], values, 0)
    return jnp.where(is_duplicate, padding_index, columns), is_same.astype(values.dtype) @ values
