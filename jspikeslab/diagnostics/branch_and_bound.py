"""Branch and bound: a proof that no model has an eigenvalue below a given level.

A model is above the level exactly when its submatrix of G - level * I is positive definite, so no
eigenvalue is computed. A node of the tree is a set of selected columns and their Schur complement
C, scaled to unit diagonal. If r more columns make C indefinite then, by Gershgorin's theorem, their
largest entry is at least 1 / (r - 1). So the tree branches on those few entries, two columns at a
time. A branch assumes that its entry is the largest, so its subtree excludes all larger entries.
An excluded entry is NaN: it fails every comparison and propagates to all dependent entries.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..core.array_types import AnyArray, ArrayT
from ..core.blocks import split_into_blocks
from ..core.compilation import bounded_jit
from .bracket import EIGENVALUE_TOLERANCE
from .operation_budget import CALL_COST, OperationBudget, estimate_eigh_cost
from .subsets import SubsetProblem

BATCH_ELEMENTS = 2**16
MAX_STACK_ELEMENTS = 2**26  # of the Schur complements on one path from the root
MIN_COMPILED_COLUMNS = 256  # from this size a batch is one node, so the compiled shapes are fixed
MIN_COMPILED_OPERATIONS = 1e9
NUMPY_ELEMENT_COST, COMPILED_ELEMENT_COST = 6.0, 1.5  # operations per array element
MAX_SPECTRAL_COLUMNS = 64  # up to this size, nodes are pruned by their smallest eigenvalue
PILOT_BUDGET_FRACTION = 0.03  # spent before the cost of the tree is extrapolated
MAX_PROJECTED_BUDGET_RATIO = 1.2  # of the extrapolated cost to the budget
MAX_RESTART_FRACTION = 0.1  # a traversal restarts at a lower level if it has explored less
TIE_FACTOR = 1 + 1e-9  # entries within rounding error of the largest are not excluded

_compile_function = partial(bounded_jit, profile="xla")


class _CounterexampleFound(Exception):
    """An admissible model is below the level."""


class _BudgetExceeded(Exception):
    """The tree needs more operations or memory than are available."""


def prove_lower_bound(problem: SubsetProblem, level: float, budget: OperationBudget) -> bool:
    """Try to raise the lower bound to `level`, and return whether the budget sufficed.

    A model below the level becomes the witness. The traversal then restarts just below its value
    or, after `MAX_RESTART_FRACTION` of the tree, continues and visits every model below the level.
    """
    while not problem.is_tight:
        level = min(level, problem.upper - EIGENVALUE_TOLERANCE / 2)
        try:
            with jax.enable_x64(True):
                _SearchTree(problem, budget).search_below(level)
        except _BudgetExceeded:
            return False
        except _CounterexampleFound:
            level -= EIGENVALUE_TOLERANCE / 4  # terminates even if rounding made the counterexample
        else:
            problem.update_lower(min(level, problem.upper), "branch and bound")
            break
    return True


def _factor_pairs(
    C: AnyArray, node: AnyArray, i: AnyArray, j: AnyArray
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the Cholesky rows of the pairs (i, j) and each column's next pivot, all (pair, p)."""
    xp = C.__array_namespace__()
    entry, first_row, second_row = C[node, i, j][:, None], C[node, i], C[node, j]
    is_allowed = xp.maximum(abs(first_row), abs(second_row)) <= TIE_FACTOR * abs(entry)
    second_row = (second_row - entry * first_row) / xp.sqrt(1 - entry**2)
    return first_row, second_row, xp.where(is_allowed, 1 - first_row**2 - second_row**2, xp.nan)


def _compute_next_pivots(C: AnyArray, node: AnyArray, i: AnyArray, j: AnyArray) -> AnyArray:
    return _factor_pairs(C, node, i, j)[2]


def _compute_children(C: AnyArray, node: AnyArray, i: AnyArray, j: AnyArray) -> AnyArray:
    """Return the scaled Schur complements after selecting the pairs (i, j), (pair, p, p)."""
    xp = C.__array_namespace__()
    first_row, second_row, pivots = _factor_pairs(C, node, i, j)
    scale = 1 / xp.sqrt(xp.where(pivots > 0, pivots, xp.nan))
    parent = C[node]
    child = xp.where(abs(parent) <= TIE_FACTOR * abs(C[node, i, j])[:, None, None], parent, xp.nan)
    child -= (
        first_row[:, :, None] * first_row[:, None] + second_row[:, :, None] * second_row[:, None]
    )
    return child * (scale[:, :, None] * scale[:, None])


def _is_above_threshold(C: ArrayT, threshold: float) -> ArrayT:
    return abs(C) >= threshold


def _append_branch_columns(selected: np.ndarray, branches: np.ndarray) -> np.ndarray:
    """Return, for each branch (node, i, j), the columns `selected[node]` followed by i and j."""
    return np.concatenate([selected[branches[:, 0]], branches[:, 1:]], axis=1)


def _split_batches(rows: np.ndarray, elements_per_row: int) -> Iterator[np.ndarray]:
    return (rows[block] for block in split_into_blocks(len(rows), elements_per_row, BATCH_ELEMENTS))


class _SearchTree:
    """One depth-first traversal.

    Methods take a batch of nodes: their Schur complements `C`, (node, p, p), and the columns that
    they have added to the base, `selected`, (node, depth). A branch is a row (node, i, j).
    """

    def __init__(self, problem: SubsetProblem, budget: OperationBudget) -> None:
        self.problem, self.budget = problem, budget
        self.column_count = problem.columns.count
        self.is_compiled = (
            self.column_count >= MIN_COMPILED_COLUMNS
            and budget.remaining >= MIN_COMPILED_OPERATIONS
        )
        self.element_cost = COMPILED_ELEMENT_COST if self.is_compiled else NUMPY_ELEMENT_COST
        self.rng = np.random.default_rng(0)
        self.initial_budget = 0.0  # the operations that remain once the root is formed
        self.explored_fraction = 0.0  # of the tree, assuming that sibling subtrees have equal size

    def search_below(self, level: float) -> None:
        """Traverse the tree, whose root is the Schur complement of the base."""
        columns, base, max_added = self.problem.columns, self.problem.base, self.problem.max_added
        p = self.column_count
        root_cost = columns.gram_cost + NUMPY_ELEMENT_COST * p**2 if max_added > 1 else 0.0
        is_too_deep = max_added // 2 * p**2 > MAX_STACK_ELEMENTS
        if is_too_deep or not self.budget.try_charge(root_cost + 5 * columns.n * p):
            raise _BudgetExceeded
        self.initial_budget = self.budget.remaining
        base_rows = columns.compute_inner_products(columns.take(base))
        cholesky_factor = np.linalg.cholesky(base_rows[:, base] - level * np.eye(len(base)))
        whitened_rows = np.linalg.solve(cholesky_factor, base_rows)
        pivots = 1 - level - (whitened_rows**2).sum(axis=0)
        pivots[base] = np.nan
        self._check_counterexamples(np.flatnonzero(pivots <= 0)[:, None])
        if max_added > 1:
            scale = 1 / np.sqrt(np.where(pivots > 0, pivots, np.nan))
            C = columns.gram - whitened_rows.T @ whitened_rows
            C *= scale
            C *= scale[:, None]
            np.fill_diagonal(C, np.nan)
            root = jnp.asarray(C[None]) if self.is_compiled else C[None]
            self._explore_nodes(root, np.empty((1, 0), np.intp), max_added, 1.0)

    def _explore_nodes(
        self, C: AnyArray, selected: np.ndarray, max_added: int, tree_fraction: float
    ) -> None:
        """Traverse the subtrees of a batch of nodes, each of which may add `max_added` columns."""
        branches = self._find_branches(C, selected, max_added)
        branch_fraction = tree_fraction / max(len(branches), 1)
        if not len(branches):
            self.explored_fraction += tree_fraction
        for batch in _split_batches(branches, self.column_count):
            open_branches = self._filter_branches(C, selected, batch, max_added - 2)
            self.explored_fraction += branch_fraction * (len(batch) - len(open_branches))
            for open_batch in _split_batches(open_branches, self.column_count**2):
                self._charge_elements(len(open_batch) * self.column_count**2)
                children = self._call_function(_compute_children, C, *open_batch.T)
                self._explore_nodes(
                    children,
                    _append_branch_columns(selected, open_batch),
                    max_added - 2,
                    branch_fraction * len(open_batch),
                )

    def _filter_branches(
        self, C: AnyArray, selected: np.ndarray, branches: np.ndarray, max_added: int
    ) -> np.ndarray:
        """Test each branch plus every single column, and return the branches that have children."""
        p = self.column_count
        self._charge_elements(2 * len(branches) * p)
        padded = np.resize(branches, (BATCH_ELEMENTS // p, 3)) if self.is_compiled else branches
        pivots = np.asarray(self._call_function(_compute_next_pivots, C, *padded.T))
        pivots = pivots[: len(branches)]
        row, column = np.divmod(np.flatnonzero(pivots <= 0), p)
        self._check_counterexamples(
            np.column_stack([_append_branch_columns(selected, branches[row]), column])
        )
        if max_added < 2:
            return branches[:0]
        # No entry of a child exceeds (entry + 1 - min_pivot) / min_pivot.
        min_pivot = np.fmin.reduce(pivots, axis=1)
        entry = TIE_FACTOR * abs(np.asarray(C)[*branches.T])
        return branches[(entry + 1 - min_pivot) * (max_added - 1) >= min_pivot]

    def _find_branches(self, C: AnyArray, selected: np.ndarray, max_added: int) -> np.ndarray:
        """Return the branches in random order, so that any prefix gives an unbiased cost."""
        is_large = np.asarray(self._call_function(_is_above_threshold, C, 1 / (max_added - 1)))
        node, i, j = np.unravel_index(np.flatnonzero(is_large), is_large.shape)
        self._charge_elements(20 * len(node) / self.element_cost)
        branches = np.column_stack([node, i, j])[i < j]
        C = np.asarray(C)
        is_indefinite = abs(C[*branches.T]) >= 1
        self._check_counterexamples(_append_branch_columns(selected, branches[is_indefinite]))
        branches = branches[~is_indefinite]
        if max_added > 3 and self.column_count <= MAX_SPECTRAL_COLUMNS:
            self.budget.charge(len(C) * estimate_eigh_cost(self.column_count) / 2)
            is_definite = np.linalg.eigvalsh(np.nan_to_num(C))[:, 0] > -1
            branches = branches[~is_definite[branches[:, 0]]]
        return branches[self.rng.permutation(len(branches))]

    def _check_counterexamples(self, models: np.ndarray) -> None:
        """Evaluate models below the level. Each one is a counterexample or is inadmissible."""
        problem, base = self.problem, self.problem.base
        n, k = problem.columns.n, len(base) + models.shape[1]
        for added in _split_batches(models, n * k):
            cost = len(added) * (estimate_eigh_cost(k) + 5 * n * k)
            self._charge_elements(cost / self.element_cost)
            indices = np.column_stack([np.tile(base, (len(added), 1)), added])
            Z = problem.columns.take(indices.ravel()).T.reshape(len(added), k, -1)
            eigenvalues = problem.compute_min_eigenvalues(Z @ Z.transpose(0, 2, 1))
            if eigenvalues.min() < np.inf:
                problem.update_upper(eigenvalues.min(), added[eigenvalues.argmin()])
                # The traversal skips a counterexample's supersets, so it must restart if any exist.
                has_supersets = added.shape[1] < problem.max_added
                if has_supersets or self.explored_fraction < MAX_RESTART_FRACTION:
                    raise _CounterexampleFound

    def _call_function(
        self, function: Callable[..., AnyArray], *args: AnyArray | float
    ) -> AnyArray:
        return (_compile_function(function) if self.is_compiled else function)(*args)

    def _charge_elements(self, element_count: float) -> None:
        """Charge for a step, or raise `_BudgetExceeded` if the projected cost is too high."""
        spent = self.initial_budget - self.budget.remaining
        max_fraction = PILOT_BUDGET_FRACTION + MAX_PROJECTED_BUDGET_RATIO * self.explored_fraction
        cost = self.element_cost * element_count + 20 * CALL_COST
        if spent > max_fraction * self.initial_budget or not self.budget.try_charge(cost):
            raise _BudgetExceeded
