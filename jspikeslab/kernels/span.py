"""The span of a model's columns, under rank-one updates on a fixed number of slots.

For each ridge L in a stack, with A = G_SS + L_S, a span stores inv(A) and, for every column j of
the working set, the Schur complement G_jj - G_jS inv(A) G_Sj. The last ridge is nearly 0, so its
complement is the squared distance of column j from the model's span, which gives the rank test.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.indexing import gather_with_fill
from ..core.linalg import get_rank_tolerance, invert_cholesky
from .working_set import WorkingSet


class Pivot(NamedTuple):
    """One rank-one update. `column` is that of the first ridge.

    It adds `outer(column, column) / value` to inv(A), and subtracts `row**2 / value` from the Schur
    complements.
    """

    slot: Int[Array, ""]
    is_leaving: Bool[Array, ""]
    column: Float[Array, " capacity"]
    rows: Float[Array, "ridge working"]
    values: Float[Array, " ridge"]  # negative if `is_leaving`
    gram_row: Float[Array, " working"]


class Span(NamedTuple):
    active_working_indices: Int[Array, " capacity"]  # padded with the working set's size
    is_included: Bool[Array, " working"]
    gram_rows: Float[Array, "capacity working"]  # of the active columns
    inverse: Float[Array, "ridge capacity capacity"]
    schur: Float[Array, "ridge working"]
    is_stale: Bool[Array, ""]  # whether cancellation requires a refactorisation

    def is_independent(self, working_set: WorkingSet) -> Bool[Array, " working"]:
        """Return whether the model would keep full rank if each column entered."""
        return self.schur[-1] > get_rank_tolerance(self.schur.dtype) * working_set.diagonal


def get_cancellation_limit(dtype: np.dtype) -> float:
    """Return the factor by which subtraction may reduce a quantity before it is recomputed."""
    return float(np.finfo(dtype).eps) ** -0.4


def build_span(
    working_set: WorkingSet,
    active_working_indices: Int[Array, " capacity"],
    ridges: Float[Array, "ridge working"],
) -> tuple[Span, Float[Array, "ridge capacity working"]]:
    """Return the span of the active columns, from a Cholesky factorisation for each ridge.

    The second result has the coordinates of each column's projection on that span.
    """
    gram_rows = working_set.get_gram_rows(active_working_indices)
    gram, active_ridges = (
        jnp.take(values, active_working_indices, axis=1, mode="clip")
        for values in (gram_rows, ridges)
    )
    inverse_cholesky = jax.vmap(invert_cholesky, (None, 0, None))(
        gram, active_ridges, active_working_indices < working_set.size
    )
    projections = inverse_cholesky @ gram_rows
    schur = working_set.diagonal - (projections**2).sum(1)
    is_included = (
        active_working_indices[:, None]
        == jnp.arange(working_set.size, dtype=active_working_indices.dtype)
    ).any(0)
    inverse = inverse_cholesky.mT @ inverse_cholesky
    span = Span(active_working_indices, is_included, gram_rows, inverse, schur, jnp.array(False))
    return span, projections


def toggle_column(
    span: Span,
    working_index: Int[Array, ""],
    working_set: WorkingSet,
    ridges: Float[Array, "ridge working"],
) -> tuple[Span, Pivot]:
    """Add the column at `working_index`, or remove it if it is included, without branching."""
    active_working_indices, padding_index = span.active_working_indices, working_set.size
    is_leaving = span.is_included[working_index]
    replaced_index = jnp.where(is_leaving, working_index, padding_index)
    slot = lax.argmax(active_working_indices == replaced_index, 0, jnp.int32)
    is_slot = jnp.arange(len(active_working_indices), dtype=jnp.int32) == slot
    gram_row = working_set.gram.get_row(working_index)
    # Writing before any read lets XLA update the rows in place.
    gram_rows = lax.dynamic_update_index_in_dim(span.gram_rows, gram_row, slot, 0)

    column = span.inverse @ jnp.where(is_leaving, is_slot, gram_rows[:, working_index])
    value = jnp.where(
        is_leaving, -column[:, slot], span.schur[:, working_index] + ridges[:, working_index]
    )
    column = jnp.where(is_slot & ~is_leaving, -1, column)
    row = column @ gram_rows
    keep_mask = ~(is_slot & is_leaving)
    scaled_column = column / value[:, None]
    squared_distance = jnp.where(is_leaving, -1 / value[-1], value[-1])  # from the others' span
    relative_distance = squared_distance / gather_with_fill(working_set.diagonal, working_index)
    updated_span = Span(
        active_working_indices=jnp.where(
            is_slot, jnp.where(is_leaving, padding_index, working_index), active_working_indices
        ),
        is_included=span.is_included
        ^ (jnp.arange(working_set.size, dtype=jnp.int32) == working_index),
        gram_rows=gram_rows,
        inverse=(span.inverse + column[:, :, None] * scaled_column[:, None])
        * (keep_mask & keep_mask[:, None]),
        schur=span.schur - row * row * (1 / value)[:, None],
        is_stale=~(relative_distance**2 * get_cancellation_limit(gram_rows.dtype) > 1),
    )
    return updated_span, Pivot(slot, is_leaving, column[0], row, value, gram_row)
