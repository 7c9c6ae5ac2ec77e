"""Working sets that contain whole groups.

The screened columns are followed by the followers of the auxiliary groups, and then by their leads.
So the leads have the positions and the importance weights of auxiliary columns.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.indexing import gather_with_fill
from ...core.random_stream import RandomStream
from ...data.design_matrix import DesignMatrix
from .. import working_set
from ..state import ScreenedSet
from ..working_set import WorkingSet
from .layout import GroupLayout, GroupTables

MIN_GROUP_COUNT = 32  # of screened and of auxiliary groups, unless a model cannot have so many


def count_screened_groups(layout: GroupLayout, column_limit: int, capacity: int) -> int:
    """Return the number of screened narrow groups, given the limit for single columns."""
    return max(column_limit // layout.narrow_width, min(MIN_GROUP_COUNT, capacity))


def count_auxiliary_groups(layout: GroupLayout, design: DesignMatrix, capacity: int) -> int:
    """Return the number of auxiliary groups, which bounds the active groups among them.

    It may be below the number of groups that the capacity allows only if the capacity can grow.
    """
    max_active_count = capacity // layout.min_narrow_rank + 1
    if 2 * capacity < design.columns.shape[1]:
        max_active_count = min(max_active_count, MIN_GROUP_COUNT)
    return max(working_set.get_auxiliary_count(capacity) // layout.narrow_width, max_active_count)


def select_screened_columns(
    layout: GroupLayout, priority: Float[Array, " p"], screened_count: int
) -> Int[Array, " screened"]:
    """Return the resident columns, then those of the narrow groups of highest `priority`."""
    group_count = (screened_count - len(layout.resident_indices)) // layout.narrow_width
    is_narrow_lead = layout.narrow_members[:, 0] < len(priority)
    _, leads = lax.top_k(jnp.where(is_narrow_lead, priority, -1), group_count)
    return jnp.concatenate([layout.resident_indices, layout.expand_narrow_groups(leads).ravel()])


def find_auxiliary_leads(
    layout: GroupLayout, screened: ScreenedSet, active_indices: Int[Array, " capacity"]
) -> Bool[Array, " capacity"]:
    """Return which slots hold the lead of a group outside the screened set."""
    assert screened.position is not None
    is_follower = gather_with_fill(layout.is_follower, active_indices, True)
    return (gather_with_fill(screened.position, active_indices) < 0) & ~is_follower


def draw_working_set(
    stream: RandomStream,
    design: DesignMatrix,
    layout: GroupLayout,
    screened: ScreenedSet,
    active_indices: Int[Array, " capacity"],
) -> tuple[WorkingSet, Int[Array, " capacity"]]:
    """Return a random working set, and the working indices of `active_indices`.

    Active groups beyond `count_auxiliary_groups` are dropped, and the kernel reports an overflow.
    """
    cdf, capacity = screened.proposal_cdf, len(active_indices)
    if cdf is None or screened.position is None:
        return working_set.draw_working_set(stream, design, screened, active_indices)
    group_count = count_auxiliary_groups(layout, design, capacity)
    is_auxiliary_lead = find_auxiliary_leads(layout, screened, active_indices)
    group_indices = jnp.where(is_auxiliary_lead, jnp.cumsum(is_auxiliary_lead) - 1, group_count)
    leads = working_set.draw_auxiliary_indices(stream, cdf, group_count)
    leads = leads.at[group_indices].set(active_indices, mode="drop")
    auxiliary_indices = _order_by_lead_last(layout.expand_narrow_groups(leads))

    is_active = jnp.arange(group_count)[:, None] < is_auxiliary_lead.sum()
    is_active = _order_by_lead_last(jnp.repeat(is_active, layout.narrow_width, axis=1))
    is_match = is_active & (auxiliary_indices == active_indices[:, None])
    indices = jnp.concatenate([screened.indices, auxiliary_indices])
    match_indices = len(screened.indices) + lax.argmax(is_match, 1, jnp.int32)
    position = gather_with_fill(screened.position, active_indices, len(indices))
    active_working_indices = jnp.where(
        position >= 0, position, jnp.where(is_match.any(1), match_indices, len(indices))
    )

    # With much padding, caching the auxiliary rows of the Gram matrix costs more than it saves.
    if len(auxiliary_indices) > 2 * working_set.get_auxiliary_count(capacity):
        screened = screened._replace(gram=None)
    gram = working_set.build_gram(design, screened, auxiliary_indices)
    log_probability = working_set.compute_log_proposal_probability(cdf, leads)
    drawn_set = WorkingSet(indices, gram, gram.compute_diagonal(), log_probability)
    return drawn_set, active_working_indices


def locate_groups(layout: GroupLayout, screened: ScreenedSet, drawn_set: WorkingSet) -> GroupTables:
    """Return the tables of the working indices of the groups in `drawn_set`."""
    position, size, width = screened.position, drawn_set.size, layout.narrow_width
    if position is None:
        return layout.tables
    candidates, forced = (
        tuple(gather_with_fill(position, table, size) for table in tables)
        for tables in layout.tables
    )
    if width == 1:
        return GroupTables(candidates, forced)
    screened_count = len(screened.indices)
    followers, leads = np.split(
        np.arange(screened_count, size), [(size - screened_count) // width * (width - 1)]
    )
    narrow_table = np.vstack(
        [
            np.arange(len(layout.resident_indices), screened_count).reshape(-1, width),
            np.column_stack([leads, followers.reshape(-1, width - 1)]),
        ]
    ).astype(np.int32)
    is_used = drawn_set.indices[narrow_table] < len(position)
    return GroupTables((jnp.where(is_used, narrow_table, size), *candidates[1:]), forced)


def _order_by_lead_last(members: Array) -> Array:
    """Flatten a (group, width) table in the order of the auxiliary positions."""
    return jnp.concatenate([members[:, 1:].ravel(), members[:, 0]])
