"""Credible sets: small groups of correlated variables, at least one of which is in the model.

The coverage of a group is the fraction of joint draws that include at least one member. It is not
the sum of the PIPs, which double-counts the draws that include two members. Groups are disjoint.
Each grows greedily from a seed, the unassigned variable with the largest PIP, in one of two passes:

1. Add *substitutes*: variables that are included far more often when the group is absent than when
   it is present. A correlated neighbour that carries another signal is not a substitute, so it
   remains available for a separate set.
2. For the remaining seeds, add the neighbour that covers the most additional draws. This finds
   blocks that contain several signals which the data cannot separate.

Redundant members are then removed, and exact duplicates of the remaining members are added.
A group of columns that was selected as a whole is one variable here, represented by its lead.
"""

from dataclasses import dataclass

import numpy as np

from ..core.blocks import split_into_blocks
from ..core.validation import validate_real
from .correlations import MIN_SEED_PIP
from .group_correlations import Correlator
from .intervals import validate_probability
from .record import PosteriorRecord, find_candidate_columns, get_variable_name
from .training import TrainingData

MIN_SUBSTITUTE_RATIO = 2.0  # P(variable | group absent) / P(variable | group present)
DUPLICATE_CORRELATION = 1 - 1e-5  # 1, up to the rounding error of float32 products


@dataclass(frozen=True, eq=False)
class CredibleSet:
    """A group of variables of which, with high probability, at least one is in the model.

    Attributes:
        variables: The column indices, in order of decreasing inclusion probability.
        names: The names of those columns.
        coverage: The posterior probability that at least one of them is in the model.
        purity: The minimum absolute correlation between two of them; 1 for a single variable.
        members: The labels of the groups that the set consists of, or `names` without groups.
    """

    variables: np.ndarray
    names: tuple[str, ...]
    coverage: float
    purity: float
    members: tuple[str, ...]


def find_credible_sets(
    post: PosteriorRecord, coverage: float, min_purity: float
) -> list[CredibleSet]:
    """Return disjoint credible sets, in order of decreasing maximum PIP."""
    coverage = validate_probability("coverage", coverage)
    min_purity = validate_real("min_purity", min_purity, "in [0, 1]", lambda r: 0 <= r <= 1)
    inclusion_counts = post.samples.inclusion_counts
    required_count = coverage * post.samples.count
    columns = find_candidate_columns(post)
    columns = columns[np.argsort(-post.pip[columns], kind="stable")]
    is_singleton = inclusion_counts[columns] >= required_count
    groups = list(columns[is_singleton, None])
    if inclusion_counts[columns[~is_singleton]].sum() >= required_count:
        search = _GroupSearch(post, columns[~is_singleton], required_count, min_purity)
        groups += search.find_groups()
    groups.sort(key=lambda group: -post.pip[group[0]])
    return [_build_credible_set(post, group, min_purity) for group in groups]


def _build_correlator(
    post: PosteriorRecord, columns: np.ndarray, min_purity: float, dtype: type[np.floating]
) -> Correlator:
    if isinstance(post.training, TrainingData):
        return post.training.build_correlator(columns, post.samples.groups, dtype)
    return post.training.correlations.build_correlator(columns, post.samples.p, min_purity)


def _build_credible_set(post: PosteriorRecord, group: np.ndarray, min_purity: float) -> CredibleSet:
    is_covered = np.zeros(post.samples.count, bool)
    for column in group:
        is_covered[post.samples.find_including_draws(column)] = True
    purity = 1.0
    if len(group) > 1:
        correlate = _build_correlator(post, group, min_purity, np.float64)
        purity = round(float(correlate(slice(None), slice(None)).min()), 12)
    columns = post.samples.expand_groups(group)
    names = tuple(post.schema.names[j] for j in columns)
    members = tuple(get_variable_name(post, j) for j in group)
    return CredibleSet(columns, names, float(is_covered.mean()), purity, members)


class _GroupSearch:
    """The greedy search for groups of several variables that cover `required_count` draws.

    `columns` is sorted by decreasing PIP. Seeds, neighbours and members are indices into it.
    """

    def __init__(
        self, post: PosteriorRecord, columns: np.ndarray, required_count: float, min_purity: float
    ) -> None:
        self.samples, self.columns, self.required_count = post.samples, columns, required_count
        self.min_correlation = min(min_purity, DUPLICATE_CORRELATION)
        self.inclusion_counts = post.samples.inclusion_counts[columns]
        self.correlate = _build_correlator(post, columns, min_purity, np.float32)
        self.is_available = np.ones(len(columns), bool)
        self.seed_count = int(np.count_nonzero(post.pip[columns] >= MIN_SEED_PIP))
        # The inverse of `columns`. All other columns, and padding, map to `len(columns)`.
        self.index_by_column = np.full(post.samples.p + 1, len(columns))
        self.index_by_column[columns] = np.arange(len(columns))

    def find_groups(self) -> list[np.ndarray]:
        """Return the groups, as column indices of the design matrix."""
        neighbors_by_seed = self._find_neighbors()
        groups = []
        for substitute_ratio in (MIN_SUBSTITUTE_RATIO, 0.0):
            has_failed = np.zeros_like(self.is_available)
            for seed, neighbors in neighbors_by_seed.items():
                neighbors = neighbors[self.is_available[neighbors]]
                if (
                    has_failed[seed]
                    or not self.is_available[seed]
                    or self.inclusion_counts[neighbors].sum() < self.required_count
                ):
                    continue
                members, member_counts = self._grow_group(seed, neighbors, substitute_ratio)
                if np.count_nonzero(member_counts) < self.required_count:
                    has_failed[members] = True  # as seeds, they would fail in the same way
                    continue
                group = self._add_duplicates(self._prune_group(members, member_counts), neighbors)
                self.is_available[group] = False
                groups.append(self.columns[group])
        return groups

    def _find_neighbors(self) -> dict[int, np.ndarray]:
        """Return the variables correlated with each seed, if they can reach `required_count`."""
        neighbors_by_seed = {}
        for block in split_into_blocks(self.seed_count, len(self.columns) // 8):
            seeds = np.arange(self.seed_count)[block]
            is_neighbor = self.correlate(seeds, slice(None)) >= self.min_correlation
            max_covered_counts = is_neighbor @ self.inclusion_counts.astype(np.float32)
            for row in np.flatnonzero(max_covered_counts >= self.required_count):
                neighbors_by_seed[block.start + int(row)] = np.flatnonzero(is_neighbor[row])
        return neighbors_by_seed

    def _grow_group(
        self, seed: int, neighbors: np.ndarray, substitute_ratio: float
    ) -> tuple[list[int], np.ndarray]:
        """Add members until `required_count` draws are covered or no neighbour qualifies.

        Returns:
            The members, and the number of members that each draw includes.
        """
        draw_count = self.samples.count
        inclusion_counts = self.inclusion_counts[neighbors]
        gains = inclusion_counts.copy()  # the uncovered draws that include each neighbour
        member_counts = np.zeros(draw_count, np.int32)
        members, covered_count, new_member = [], 0, seed
        while True:
            members.append(new_member)
            draw_indices = self._find_including_draws(new_member)
            newly_covered = draw_indices[member_counts[draw_indices] == 0]
            member_counts[draw_indices] += 1
            covered_count += len(newly_covered)
            if covered_count >= self.required_count:
                break
            included = self.index_by_column[self.samples.flat_index[newly_covered]].ravel()
            gains -= np.bincount(included, minlength=len(self.columns) + 1)[neighbors]
            correlations = self.correlate(np.array([new_member]), neighbors)[0]
            keep_mask = (gains > 0) & (correlations >= self.min_correlation)
            neighbors, inclusion_counts, gains = (
                values[keep_mask] for values in (neighbors, inclusion_counts, gains)
            )
            if covered_count + gains.sum() < self.required_count:
                break
            # P(neighbour | group absent) - substitute_ratio * P(neighbour | group present)
            scores = (
                gains / (draw_count - covered_count)
                - substitute_ratio * (inclusion_counts - gains) / covered_count
            )
            if scores.max() <= 0:
                break
            new_member = int(neighbors[scores.argmax()])
        return members, member_counts

    def _prune_group(self, members: list[int], member_counts: np.ndarray) -> list[int]:
        """Remove redundant members in order of increasing PIP. This updates `member_counts`."""
        surplus_count = np.count_nonzero(member_counts) - self.required_count
        retained_members = []
        for member in sorted(members, reverse=True):
            draw_indices = self._find_including_draws(member)
            exclusive_count = np.count_nonzero(member_counts[draw_indices] == 1)
            if exclusive_count <= surplus_count:
                surplus_count -= exclusive_count
                member_counts[draw_indices] -= 1
            else:
                retained_members.append(member)
        return retained_members

    def _add_duplicates(self, members: list[int], neighbors: np.ndarray) -> np.ndarray:
        max_correlations = self.correlate(np.array(members), neighbors).max(axis=0)
        return np.union1d(members, neighbors[max_correlations >= DUPLICATE_CORRELATION])

    def _find_including_draws(self, member: int) -> np.ndarray:
        return self.samples.find_including_draws(self.columns[member])
