"""Choose the groups of a data set, from the user's labels or from its factors."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import format_list
from .group_basis import GroupBasis, compute_group_basis, iterate_groups
from .groups import ColumnGroups, GroupLabel, get_factor_labels, read_group_labels
from .identification import COLLINEARITY_TOLERANCE
from .schema import Schema

MAX_GROUP_SIZE = 512  # columns of a group; the cost of a jump is cubic in it

ColumnReader = Callable[[np.ndarray], np.ndarray]  # maps k indices to (n, k) standardised values


class Grouping(NamedTuple):
    """The groups of a data set, and their bases."""

    groups: ColumnGroups
    basis: GroupBasis
    is_explicit: bool  # whether the user passed `groups`

    @property
    def has_joint_columns(self) -> bool:
        """Whether some group has more than one column."""
        return len(self.groups.labels) < len(self.groups.codes)


class GroupingBuilder(NamedTuple):
    """The covariates whose columns are grouped."""

    read_columns: ColumnReader
    schema: Schema
    is_constant: np.ndarray
    row_weights: np.ndarray

    def build_explicit(self, groups: object) -> Grouping:
        """Return the grouping of the `groups` argument of a fit."""
        labels = read_group_labels(groups, self.schema)
        [(label, size)] = Counter(labels).most_common(1)
        if size > MAX_GROUP_SIZE:
            raise ValueError(
                f"A group must have at most {MAX_GROUP_SIZE} columns, got {size} with the label "
                f"{label!r}. Split it, or replace its columns by their principal components."
            )
        return self._build_grouping(labels, is_explicit=True)

    def build_default(self, always: np.ndarray) -> Grouping | None:
        """Return the grouping by factor, or None if that leaves every column on its own.

        A factor is not a group if it exceeds `MAX_GROUP_SIZE`, or if `always` partly determines it.
        """
        if all(len(levels) <= 2 for levels in self.schema.levels.values()):
            return None
        labels = get_factor_labels(self.schema, always)
        for dummies in self.schema.factors:
            if len(dummies) > MAX_GROUP_SIZE:
                labels[dummies[0] : dummies[-1] + 1] = [self.schema.names[j] for j in dummies]
        grouping = self._build_grouping(labels, is_explicit=False)
        confounded_columns = self._find_confounded_columns(grouping, always)
        if not len(confounded_columns):
            return grouping
        for column in confounded_columns:
            labels[column] = self.schema.names[column]
        return self._build_grouping(labels, is_explicit=False)

    def check_identified(self, grouping: Grouping, always: np.ndarray) -> None:
        """Raise ValueError if the columns `always` determine part of a group."""
        codes = np.unique(grouping.groups.codes[self._find_confounded_columns(grouping, always)])
        if len(codes):
            labels = format_list(grouping.groups.labels[code] for code in codes)
            raise ValueError(
                f"A combination of the columns of the group {labels} is collinear with the always "
                "columns, so every model with that group is rank deficient. Split the group, or "
                "remove the redundant columns."
            )

    def _build_grouping(self, labels: list[GroupLabel], is_explicit: bool) -> Grouping:
        groups = ColumnGroups.from_labels(labels, self.is_constant)
        basis = compute_group_basis(self.read_columns, groups.lead_indices, self.row_weights)
        return Grouping(groups, basis, is_explicit)

    def _find_confounded_columns(self, grouping: Grouping, always: np.ndarray) -> np.ndarray:
        """Return the columns of the groups whose span intersects, but exceeds, that of `always`."""
        basis, weights = grouping.basis, np.sqrt(self.row_weights / self.row_weights.sum())
        confounded = [always[:0]]
        if not len(always):
            return always

        def read_weighted(columns: np.ndarray) -> np.ndarray:
            return np.nan_to_num(self.read_columns(columns)).T * weights

        Q = np.linalg.qr(read_weighted(always[basis.is_independent[always]]).T)[0]
        for members in iterate_groups(grouping.groups.lead_indices, len(Q)):
            transforms = basis.get_weights(members[:, :, None], members[:, None])
            columns = transforms @ read_weighted(members.ravel()).reshape(*members.shape, -1)
            residuals = columns - columns @ Q @ Q.T
            ranks = (np.linalg.eigvalsh(residuals @ residuals.mT) > COLLINEARITY_TOLERANCE).sum(1)
            is_confounded = (ranks > 0) & (ranks < basis.is_independent[members].sum(1))
            confounded.append(members[is_confounded].ravel())
        return np.concatenate(confounded)
