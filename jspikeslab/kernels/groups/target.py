"""The Bayes factors of whole groups, under the rank-one updates of the collapsed kernel.

For a group with the Schur complement D (k x k, including its ridge) and the correlations r, the
terms `log(d_j)` and `r_j^2 / d_j` of a single column become `log det D` and `r' inv(D) r`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.control_flow import max_over_batch, select_tree
from ...core.indexing import gather_with_fill
from ...core.linalg import compute_pivots, get_rank_tolerance
from ..collapsed import CollapsedTableau, CollapsedTarget
from ..span import Span, build_span, toggle_column
from ..working_set import OnDemandGram
from .layout import Table

MAX_UNROLLED_WIDTH = 4
MAX_ELIMINATION_WIDTH = 16  # for a wider group, LAPACK is faster than rank-one updates

# The Schur complements of one table's groups, without their own ridges, for each ridge of `Span`.
Blocks = Float[Array, "_ _ 2 _"]  # (width, width, ridge, group)
_ToggleCarry = tuple[CollapsedTableau, tuple[Blocks, ...]]


class GroupTableau(NamedTuple):
    columns: CollapsedTableau
    blocks: tuple[Blocks, ...]
    log_determinant: Float[Array, " working"]  # inf unless the column is a lead that can enter
    explained: Float[Array, " working"]  # r' inv(D) r

    @property
    def span(self) -> Span:
        return self.columns.span

    @property
    def is_stale(self) -> Bool[Array, ""]:
        return self.columns.is_stale


class GroupTarget(NamedTuple):
    """The `JumpTarget` whose jumps add or remove all columns of a group."""

    columns: CollapsedTarget  # a lead has the offset of its whole group
    tables: tuple[Table, ...]
    lead_indices: Int[Array, " working"]
    entry_sizes: Float[Array, " working"]  # the rank at a lead, and 0 at a follower

    @property
    def odds_dtype(self) -> np.dtype:
        return self.columns.odds_dtype

    def build_tableau(self, active_working_indices: Int[Array, " capacity"]) -> GroupTableau:
        target = self.columns
        span, projections = build_span(
            target.working_set, active_working_indices, target.span_ridges
        )
        blocks = []
        for table in self.tables:
            rows = jnp.take(projections, table, axis=2, mode="clip")
            products = jnp.einsum("rcgi,rcgj->ijrg", rows, rows)
            blocks.append(self._compute_grams(table)[:, :, None] - products)
        return self._evaluate_groups(target.complete_tableau(span), tuple(blocks))

    def compute_log_bayes_factors(self, tableau: GroupTableau) -> Float[Array, " working"]:
        log_factors = self.columns.combine_terms(
            tableau.log_determinant.astype(self.odds_dtype), tableau.explained, tableau.columns.rss
        )
        return jnp.where(tableau.log_determinant < jnp.inf, log_factors, -jnp.inf)

    def compute_entry_coef(self, tableau: GroupTableau) -> Float[Array, " working"]:
        """Return a group's root mean square norm of coefficients, with D replaced by a scalar."""
        rank = jnp.maximum(self.entry_sizes, 1)
        variance = jnp.exp(-tableau.log_determinant / rank)
        norm = jnp.sqrt((tableau.explained + (rank - 1) * self.columns.sigma2) * variance)
        return jnp.where(rank > 1, norm, tableau.columns.correlation * variance)

    def toggle_column(self, tableau: GroupTableau, working_index: Int[Array, ""]) -> GroupTableau:
        target, is_member = self.columns, self.lead_indices == working_index
        member_counts = jnp.cumsum(is_member, dtype=jnp.int32)
        is_wide = member_counts[-1] > MAX_ELIMINATION_WIDTH
        member_count = jnp.where(is_wide, 0, member_counts[-1])

        def toggle_member(position: Int[Array, ""], carry: _ToggleCarry) -> _ToggleCarry:
            columns, blocks = carry
            index = (member_counts <= jnp.minimum(position, member_count - 1)).sum(dtype=jnp.int32)
            span, pivot = toggle_column(columns.span, index, target.working_set, target.span_ridges)
            span = span._replace(is_stale=span.is_stale | columns.is_stale)
            rows = [jnp.take(pivot.rows, table, axis=1, mode="clip") for table in self.tables]
            new_blocks = tuple(
                block - jnp.einsum("rgi,rgj,r->ijrg", row, row, 1 / pivot.values)
                for block, row in zip(blocks, rows, strict=True)
            )
            # Under `vmap`, a smaller group repeats its last column and discards the result. That
            # leaves the Gram rows valid, so they are not selected, which would copy them.
            columns, blocks = select_tree(
                position < member_count,
                (target.apply_pivot(columns, span, pivot, index), new_blocks),
                carry,
            )
            return columns._replace(span=columns.span._replace(gram_rows=span.gram_rows)), blocks

        carry = tableau.columns, tableau.blocks
        columns, blocks = lax.fori_loop(
            jnp.int32(0), max_over_batch(member_count), toggle_member, carry
        )
        if self.tables[-1].shape[1] > MAX_ELIMINATION_WIDTH:
            # A wide group only changes the indices, and the stale tableau is then refactorised.
            span, old_span = columns.span, tableau.span
            indices = jnp.flatnonzero(
                old_span.is_included ^ is_member,
                size=len(span.active_working_indices),
                fill_value=len(is_member),
            )
            indices = jnp.where(is_wide, indices.astype(jnp.int32), span.active_working_indices)
            span = span._replace(active_working_indices=indices, is_stale=span.is_stale | is_wide)
            columns = columns._replace(span=span)
        return self._evaluate_groups(columns, blocks)

    def _compute_grams(self, table: Table) -> Float[Array, "width width group"]:
        working_set = self.columns.working_set
        if isinstance(working_set.gram, OnDemandGram):
            columns = jnp.take(working_set.gram.columns, table, axis=0, mode="clip")
            return jnp.einsum("gin,gjn->ijg", columns, columns)
        # A Gram matrix is cached only for the data in which the basis is orthogonal.
        diagonal = gather_with_fill(working_set.diagonal, table.T)
        return np.eye(table.shape[1], dtype=diagonal.dtype)[..., None] * diagonal

    def _evaluate_groups(
        self, columns: CollapsedTableau, blocks: tuple[Blocks, ...]
    ) -> GroupTableau:
        target, span = self.columns, columns.span
        pivots, size = target.compute_pivots(columns), target.working_set.size
        log_determinant, explained = jnp.log(pivots), columns.correlation**2 / pivots
        for table, block in zip(self.tables, blocks, strict=True):
            is_used = size > table.T
            ridges = jnp.moveaxis(jnp.take(target.span_ridges, table.T, axis=1, mode="clip"), 0, 1)
            pivots, quadratic_form = _eliminate_blocks(
                jnp.where((is_used & is_used[:, None])[:, :, None], block, 0),
                jnp.where(is_used[:, None], ridges, 1),
                gather_with_fill(columns.correlation, table.T),
                columns.rss,
            )
            diagonal = gather_with_fill(target.working_set.diagonal, table.T)
            is_independent = (pivots[:, 1] > get_rank_tolerance(pivots.dtype) * diagonal).all(0)
            log_pivot_sum = jnp.where(is_independent, jnp.log(pivots[:, 0]).sum(0), jnp.inf)
            log_determinant = log_determinant.at[table[:, 0]].set(log_pivot_sum, mode="drop")
            explained = explained.at[table[:, 0]].set(quadratic_form, mode="drop")
        max_size = jnp.minimum(len(span.active_working_indices), target.design.dof)
        can_enter = (self.entry_sizes > 0) & (span.is_included.sum() + self.entry_sizes <= max_size)
        log_determinant = jnp.where(can_enter, log_determinant, jnp.inf)
        return GroupTableau(columns, blocks, log_determinant, explained)


def _eliminate_blocks(
    blocks: Float[Array, "width width 2 group"],
    ridges: Float[Array, "width 2 group"],
    correlations: Float[Array, "width group"],
    rss: Float[Array, ""],
) -> tuple[Float[Array, "width 2 group"], Float[Array, " group"]]:
    """Return the pivots of `D = blocks + diag(ridges)`, and `r' inv(D) r` for the first ridge."""
    width = len(blocks)
    blocks += np.eye(width, dtype=blocks.dtype)[..., None, None] * ridges
    border = jnp.stack([correlations, jnp.zeros_like(correlations)], axis=1)
    table = jnp.concatenate([blocks, border[:, None]], axis=1)
    if width > MAX_ELIMINATION_WIDTH:
        # The last pivot of the bordered matrix is `2 * rss - r' inv(D) r`, which is positive.
        last_row = jnp.concatenate([border, jnp.broadcast_to(2 * rss, border[:1].shape)])
        matrices = jnp.concatenate([table, last_row[None]]).reshape(width + 1, width + 1, -1)
        pivots = jax.vmap(compute_pivots, (2, None, None), 1)(
            matrices, 0.0, np.ones(width + 1, bool)
        ).reshape(width + 1, *ridges.shape[1:])
        return pivots[:-1], 2 * rss - pivots[-1, 0]

    def eliminate_column(k: Int[Array, ""] | int, table: Array) -> Array:
        row = table[k]
        multipliers = row[:-1] / jnp.maximum(row[k], jnp.asarray(ridges)[k])
        is_below = jnp.arange(width)[:, None, None] > k
        return table - jnp.where(is_below, multipliers, 0)[:, None] * row

    table = lax.fori_loop(0, width - 1, eliminate_column, table, unroll=width <= MAX_UNROLLED_WIDTH)
    pivots = jnp.maximum(table[np.arange(width), np.arange(width)], ridges)
    return pivots, (table[:, -1, 0] ** 2 / pivots[:, 0]).sum(0)
