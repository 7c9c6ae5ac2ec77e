"""The fixed-shape tables through which the sampler reads groups of different ranks.

A group is represented by its lead column: its rates and statistics are at that index, and those of
its other columns, the followers, are 0. The columns of a forced group are not followers, because
they never leave.

If a step samples a working set, groups up to a rank `narrow_width` are padded to that width and are
screened or sampled like single columns. Wider groups and forced columns are always screened.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from ...core.indexing import gather_with_fill
from ...core.padding import round_up
from ...core.pytrees import STATIC, register_pytree
from ...data.group_basis import GroupBasis

WIDTH_RATIO = 4  # between the rank limits of consecutive tables
TYPICAL_NARROW_COUNT = 96  # of groups in a working set, for the choice of `narrow_width`

# Each row has the indices of one group's columns, the lead first, padded with the vector's length.
Table = Int[np.ndarray | Array, "_ _"]


class GroupTables(NamedTuple):
    """The groups of rank 2 or more, as indices into the design or into a working set."""

    candidates: tuple[Table, ...]  # by increasing width
    forced: tuple[Table, ...]

    def sum_at_leads(self, values: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        """Replace the value of each lead by the sum over its group."""
        for table in (*self.candidates, *self.forced):
            sums = values.at[..., table].get(mode="fill", fill_value=0).sum(-1)
            values = values.at[..., table[:, 0]].set(sums, mode="drop")
        return values

    def broadcast_leads(self, values: Shaped[Array, " size"]) -> Shaped[Array, " size"]:
        """Replace the value of each column by that of its lead."""
        for table in (*self.candidates, *self.forced):
            values = values.at[table].set(gather_with_fill(values, table[:, :1]), mode="drop")
        return values


@register_pytree
@dataclass(frozen=True)
class GroupLayout:
    """The groups of a design whose columns are those of `basis`."""

    basis: GroupBasis
    ranks: Float[np.ndarray | Array, " p"]  # of each column's group
    is_follower: Bool[np.ndarray | Array, " p"]
    tables: GroupTables  # if `narrow_width > 1`, the first candidates are the narrow groups
    narrow_members: Int[np.ndarray | Array, "p narrow_width"]  # by lead; other rows are padding
    resident_indices: Int[np.ndarray | Array, " resident"]  # always screened; padded with p
    min_narrow_rank: int = field(metadata=STATIC)

    # Exempts the dataclass `__init__` from jaxtyping: JAX calls it with placeholders for arrays.
    __no_type_check__ = True

    @property
    def narrow_width(self) -> int:
        return self.narrow_members.shape[-1]

    def count_reserved_slots(self, group_count: int) -> int:
        """Return an upper bound on the followers of any `group_count` candidate groups."""
        shapes = [table.shape[-2:] for table in reversed(self.tables.candidates)]
        return sum([width - 1 for count, width in shapes for _ in range(count)][:group_count])

    def expand_narrow_groups(self, leads: Int[Array, " group"]) -> Int[Array, "group narrow_width"]:
        """Return the columns of the narrow groups `leads`, and padding for any other index."""
        return gather_with_fill(self.narrow_members, leads, len(self.ranks))

    def complete_model(self, indices: Int[Array, " slot"]) -> Int[Array, " slot"]:
        """Return the sorted columns of the groups of `indices`; without followers that do not fit.

        A model that is too large for the slots keeps only its forced columns and single columns.
        """
        p, leads = len(self.ranks), jnp.asarray(self.basis.lead_indices)
        is_listed = (
            jnp.zeros(p, bool).at[gather_with_fill(leads, indices, p)].set(True, mode="drop")
        )
        is_included = self.tables.broadcast_leads(is_listed & (leads == jnp.arange(p)))
        is_optional = GroupTables(self.tables.candidates, ()).sum_at_leads(jnp.ones(p)) > 1
        is_included &= (is_included.sum() <= len(indices)) | ~(is_optional | self.is_follower)
        return jnp.flatnonzero(is_included, size=len(indices), fill_value=p).astype(jnp.int32)

    def pool_log_evidence(self, values: Float[Array, "*batch p"]) -> Float[Array, "*batch p"]:
        """Convert half the squared z-score of each column to a comparable score at each lead.

        A group's score is its log Bayes factor at the best slab scale, on the scale of one column.
        """
        sums = self.tables.sum_at_leads(values)
        ranks = jnp.asarray(self.ranks, values.dtype)
        penalty = (ranks - 1) / 2 * (1 + jnp.log(jnp.maximum(2 * sums / ranks, 1)))
        return jnp.where(self.is_follower, 0, jnp.maximum(sums - penalty, 0))


def build_layout(basis: GroupBasis, log_odds: Float[np.ndarray, " p"]) -> GroupLayout:
    """Return the layout of the columns whose `log_odds` are above -inf."""
    p, leads = len(log_odds), np.asarray(basis.lead_indices)
    is_used, is_forced = log_odds > -np.inf, log_odds == np.inf
    ranks = np.where(is_used, np.bincount(leads[is_used], minlength=p)[leads], 1)
    is_lead = is_used & (leads == np.arange(p))
    is_candidate_lead = is_lead & ~is_forced
    order = np.flatnonzero(is_used)[np.argsort(leads[is_used], kind="stable")]
    starts = np.searchsorted(leads[order], np.arange(p))

    def build_table(is_selected: np.ndarray, width: int) -> np.ndarray:
        """Return a row for every column, which is padding unless `is_selected`."""
        positions = np.arange(width)
        columns = order[np.minimum(starts[is_selected, None] + positions, len(order) - 1)]
        return np.where(positions < ranks[is_selected, None], columns, p).astype(np.int32)

    def build_padded_table(is_selected: np.ndarray) -> np.ndarray:
        table = build_table(is_selected, int(ranks[is_selected].max()))
        padding = (0, round_up(len(table), 4, 1) - len(table)), (0, 0)
        return np.pad(table, padding, constant_values=p)

    classes = np.ceil(np.log(ranks) / np.log(WIDTH_RATIO) - 1e-9)
    class_widths = [
        int(ranks[is_candidate_lead & (classes == number)].max())
        for number in np.unique(classes[is_candidate_lead & (ranks > 1)])
    ]
    candidate_ranks = ranks[is_candidate_lead]
    narrow_width = min(
        [1, *class_widths],
        key=lambda x: TYPICAL_NARROW_COUNT * x + candidate_ranks[candidate_ranks > x].sum(),
    )
    is_narrow = is_candidate_lead & (ranks <= narrow_width)
    narrow_members = np.full((p, narrow_width), p, np.int32)
    narrow_members[is_narrow] = build_table(is_narrow, narrow_width)
    classes[ranks <= narrow_width] = 0
    tables = (
        tuple(build_padded_table(mask & (classes == x)) for x in np.unique(classes[mask]))
        for mask in (is_candidate_lead & (ranks > 1), is_lead & is_forced & (ranks > 1))
    )
    resident_indices = np.flatnonzero(is_forced | (ranks > narrow_width)).astype(np.int32)
    return GroupLayout(
        basis,
        ranks.astype(log_odds.dtype),
        is_used & ~is_forced & ~is_lead,
        GroupTables(*tables),
        narrow_members,
        np.pad(resident_indices, (0, -len(resident_indices) % 8), constant_values=p),
        int(ranks[is_narrow].min(initial=narrow_width)),
    )
