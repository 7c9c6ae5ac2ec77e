"""Upper bounds: a search for ill-conditioned models, by greedy growth and random replacement."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .bracket import EIGENVALUE_TOLERANCE
from .operation_budget import CALL_COST, OperationBudget, estimate_eigh_cost, estimate_product_cost
from .subsets import SubsetProblem

DECREASE_FRACTIONS = 0.5 ** np.arange(12)  # the relative eigenvalue decreases that are tested
REFERENCE_COLUMN_COUNT = 16
MAX_STEPS_WITHOUT_BASE = 5
MAX_CONSECUTIVE_FAILURES = 3  # replacements without improvement that end one start
MEAN_REPLACED_FRACTION = 0.3
REMOVAL_SCORE_LOG_STD = 1.5


class _Subset(NamedTuple):
    indices: np.ndarray  # (k,) into the search pool, with the base first
    gram_rows: np.ndarray  # (k, pool size)
    eigenvalues: np.ndarray  # (k,), ascending
    eigenvectors: np.ndarray  # (k, k)


def initialize_witness(problem: SubsetProblem) -> None:
    """Try one admissible model of maximum size, which closes the bracket if t exceeds the rank."""
    candidates = np.delete(np.arange(problem.columns.count), problem.base)
    added = candidates[: problem.max_added]
    if problem.try_candidate(added) < np.inf:
        return
    from scipy.linalg import qr

    candidates = candidates[: 4 * problem.max_added]
    R, pivot_order = qr(problem.columns.take(candidates), mode="r", pivoting=True)
    rank = np.count_nonzero(np.diag(R) ** 2 > EIGENVALUE_TOLERANCE)
    added = candidates[pivot_order[: min(rank, problem.max_added)]]
    while problem.try_candidate(added) == np.inf:
        added = added[:-1]


def search_subsets(
    problem: SubsetProblem, start_columns: np.ndarray, budget: OperationBudget
) -> None:
    """Lower the upper bound by local search from the base, then from each of `start_columns`."""
    columns, base = problem.columns, problem.base
    if problem.is_tight or not budget.try_charge(5 * columns.n * columns.count):
        return
    pool = columns.select_search_pool(base if base.size else start_columns[:REFERENCE_COLUMN_COUNT])
    search = _LocalSearch(problem, pool, budget)
    is_usable = np.isin(start_columns, pool) & ~np.isin(start_columns, base)
    start_indices = np.searchsorted(pool, start_columns[is_usable])
    # The first start is the base alone; each later one adds a different column.
    starts = [start_indices[:0]] * bool(base.size) + list(start_indices[:, None])
    for start in starts:
        if search.is_finished:
            return
        search.search_from(start)


class _LocalSearch:
    """A search over the columns in `pool`. Its methods take indices into `pool`."""

    def __init__(self, problem: SubsetProblem, pool: np.ndarray, budget: OperationBudget) -> None:
        self.problem, self.pool, self.budget = problem, pool, budget
        self.Z = problem.columns.take(pool)
        self.base = np.searchsorted(pool, problem.base)
        self.max_size = min(len(self.base) + problem.max_added, len(pool))
        self.rng = np.random.default_rng(0)
        self.gram_row_cache: dict[int, np.ndarray] = {}
        # Large models grow by several columns per step, so that one start fits in the budget.
        start_cost = problem.max_added * (self._estimate_step_cost(self.max_size) + self.Z.size / 4)
        self.columns_per_step = math.ceil(start_cost / max(budget.remaining / 2, 1))

    @property
    def is_finished(self) -> bool:
        step_cost = self._estimate_step_cost(self.max_size)
        return self.problem.is_tight or self.budget.remaining < step_cost

    def search_from(self, start: np.ndarray) -> None:
        """Grow a subset, then replace its least influential columns while the objective falls."""
        if self.base.size and start.size:
            start = self._grow_without_base(start)
        best = self._grow_subset(self._build_subset(np.concatenate([self.base, start])), start[:0])
        failure_count = 0
        while (
            failure_count < MAX_CONSECUTIVE_FAILURES
            and not self.is_finished
            and len(best.indices) > len(self.base) + 1
        ):
            removals = self._select_removals(best)
            reduced = self._build_subset(np.delete(best.indices, removals))
            trial = self._grow_subset(reduced, best.indices[removals[:1]])
            failure_count += 1
            if trial.eigenvalues[0] < best.eigenvalues[0] - EIGENVALUE_TOLERANCE:
                best, failure_count = trial, 0

    def _grow_without_base(self, start: np.ndarray) -> np.ndarray:
        """Grow `start` for a few steps without the base, which would make all starts coincide."""
        subset = self._build_subset(start)
        step_limit = min(self.max_size - len(self.base), MAX_STEPS_WITHOUT_BASE)
        for _ in range(self.rng.integers(step_limit)):
            addition = _score_additions(subset, self.base).argmin()
            enlarged = self._build_subset(np.append(subset.indices, addition))
            if enlarged.eigenvalues[0] <= EIGENVALUE_TOLERANCE:
                break
            subset = enlarged
        return subset.indices

    def _estimate_step_cost(self, k: int) -> float:
        column_cost = k * k / 20 + 3 * k + 2 * len(DECREASE_FRACTIONS)
        return 30 * CALL_COST + estimate_eigh_cost(k) + len(self.pool) * column_cost

    def _build_subset(self, indices: np.ndarray) -> _Subset:
        uncached = [j for j in indices.tolist() if j not in self.gram_row_cache]
        if uncached:
            self.gram_row_cache.update(zip(uncached, self.Z[:, uncached].T @ self.Z, strict=True))
            self.budget.charge(estimate_product_cost(len(uncached), *self.Z.shape))
        self.budget.charge(self._estimate_step_cost(len(indices)))
        gram_rows = np.array([self.gram_row_cache[j] for j in indices.tolist()])
        return _Subset(indices, gram_rows, *np.linalg.eigh(gram_rows[:, indices]))

    def _try_subset(self, subset: _Subset) -> float:
        return self.problem.try_candidate(self.pool[subset.indices[len(self.base) :]])

    def _grow_subset(self, subset: _Subset, excluded: np.ndarray) -> _Subset:
        """Add columns greedily up to `max_size`, and update the upper bound with the result."""
        while (
            len(subset.indices) < self.max_size
            and subset.eigenvalues[0] > EIGENVALUE_TOLERANCE
            and not self.is_finished
        ):
            scores = _score_additions(subset, excluded)
            addition_count = min(self.columns_per_step, self.max_size - len(subset.indices))
            additions = np.argpartition(scores, addition_count - 1)[:addition_count]
            additions = additions[scores[additions] < np.inf]
            if not additions.size:
                break
            enlarged = self._build_subset(np.concatenate([subset.indices, additions]))
            is_singular = enlarged.eigenvalues[0] <= EIGENVALUE_TOLERANCE
            if is_singular and self._try_subset(enlarged) == np.inf:
                excluded = np.concatenate([excluded, additions])
            else:
                subset = enlarged
        if subset.eigenvalues[0] < self.problem.upper:
            self._try_subset(subset)
        return subset

    def _select_removals(self, subset: _Subset) -> np.ndarray:
        """Return positions in `subset.indices` of a random number of columns outside the base.

        Columns are ranked by a noisy estimate of the eigenvalue increase that their removal causes.
        """
        s = len(self.base)
        squared_loadings = subset.eigenvectors[s:] ** 2
        gaps = subset.eigenvalues[1:] - subset.eigenvalues[0] + EIGENVALUE_TOLERANCE
        resolvent = squared_loadings[:, 1:] @ (1 / gaps)
        noise = self.rng.lognormal(0, REMOVAL_SCORE_LOG_STD, len(resolvent))
        increase = squared_loadings[:, 0] / (resolvent + EIGENVALUE_TOLERANCE) * noise
        removal_count = self.rng.geometric(1 / (1 + MEAN_REPLACED_FRACTION * len(increase)))
        return s + np.argsort(increase)[: min(removal_count, len(increase) - 1)]


def _score_additions(subset: _Subset, excluded: np.ndarray) -> np.ndarray:
    """Score every column by how far it would lower the smallest eigenvalue; lower is better.

    Adding a column takes that eigenvalue below a level exactly when the last Cholesky pivot of
    G - level * I is negative. The scores are the pivots at the lowest level that a column reaches.
    """
    levels = subset.eigenvalues[0] * (1 - DECREASE_FRACTIONS[:, None])
    squared_projections = (subset.eigenvectors.T @ subset.gram_rows) ** 2
    pivots = 1 - levels - (1 / (subset.eigenvalues - levels)) @ squared_projections
    pivots[:, subset.indices] = pivots[:, excluded] = np.inf
    reached_levels = np.flatnonzero(pivots.min(axis=1) <= 0)
    return pivots[reached_levels[0] if reached_levels.size else -1]
