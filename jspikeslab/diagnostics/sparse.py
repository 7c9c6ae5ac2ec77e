"""The minimum sparse, non-zero and united eigenvalues (Definitions 3.4, 3.5 and 3.1)."""

from __future__ import annotations

import math

import numpy as np

from ..core.validation import validate_integer
from .bracket import Bracket
from .branch_and_bound import prove_lower_bound
from .certificates import (
    apply_interlacing_bound,
    apply_semidefinite_bound,
    compute_gershgorin_radii,
)
from .columns import NormalizedColumns
from .operation_budget import DEFAULT_MAX_OPERATIONS, OperationBudget
from .subset_search import initialize_witness, search_subsets
from .subsets import SubsetProblem

NO_COLUMNS = np.empty(0, np.intp)
BISECTION_STEPS = 4
MIN_SEARCH_OPERATIONS = 1e6
# With fewer columns the relaxation precedes bisection. Its step costs p^3, and a tree node p^2.
RELAXATION_FIRST_COLUMN_LIMIT = 400


def msev(X: object, t: int, *, work: float = DEFAULT_MAX_OPERATIONS) -> Bracket:
    """Bracket the minimum sparse eigenvalue: the smallest eigenvalue of any t columns of X'X / n.

    As in a fit, the columns are first centred and scaled to norm sqrt(n), and constant ones are
    dropped. Eigenvalues up to 1e-10 count as zero.

    Args:
        X: An (n, p) array or a data frame, without missing values.
        t: The maximum model size.
        work: The maximum number of operations; one core runs up to 1e9 per second. A larger value
            gives a narrower bracket. Reading X and evaluating one model are exempt from the limit.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(100, 30))
        >>> bracket = msev(X, 4)
        >>> bracket.exact, round(bracket.upper, 3), bracket.witness.tolist()
        (True, 0.51, [0, 9, 21, 23])
    """
    t, budget = validate_integer("t", t, 1), OperationBudget.from_work(work)
    columns = NormalizedColumns(X)
    problem = solve_subset_problem(columns, t, NO_COLUMNS, budget, requires_full_rank=False)
    return _build_bracket(problem)


def mnev(X: object, t: int, *, work: float = DEFAULT_MAX_OPERATIONS) -> Bracket:
    """Bracket the minimum non-zero eigenvalue of any t columns of X'X / n.

    Removing a dependent column cannot raise a model's smallest non-zero eigenvalue, so the
    witness has full rank. The arguments and conventions are those of `msev`.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(100, 30))
        >>> duplicated = np.hstack([X, X])
        >>> msev(duplicated, 4).upper, round(mnev(duplicated, 4).upper, 3)
        (0.0, 0.51)
    """
    t, budget = validate_integer("t", t, 1), OperationBudget.from_work(work)
    columns = NormalizedColumns(X)
    problem = solve_subset_problem(columns, t, NO_COLUMNS, budget, requires_full_rank=True)
    return _build_bracket(problem)


def muev(X: object, t: int, support: object, *, work: float = DEFAULT_MAX_OPERATIONS) -> Bracket:
    """Bracket the minimum united eigenvalue, the lambda of the contraction theorems.

    It is the smallest eigenvalue of X'X / n on the union of the true model with any model of full
    rank, over the unions of at most t columns. The witness is such a union. `support` gives the
    true model as indices, names or a mask. The other arguments are those of `msev`.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(100, 30))
        >>> round(muev(X, 4, [0, 1]).upper, 3)
        0.57
    """
    t, budget = validate_integer("t", t, 1), OperationBudget.from_work(work)
    columns = NormalizedColumns(X)
    support_indices = np.unique(columns.dataset.schema.find_columns(support, "support"))
    if t < len(support_indices):
        raise ValueError(
            f"t must be at least the {len(support_indices)} columns of support, got {t}. "
            "It is the size of the union, which includes support."
        )
    return bracket_united_eigenvalue(columns, t, support_indices, budget)


def bracket_united_eigenvalue(
    columns: NormalizedColumns, t: int, support: np.ndarray, budget: OperationBudget
) -> Bracket:
    """Return `muev` for validated arguments. `support` holds column indices of X."""
    base = columns.to_local_indices(support)
    return _build_bracket(solve_subset_problem(columns, t, base, budget, requires_full_rank=True))


def solve_subset_problem(
    columns: NormalizedColumns,
    t: int,
    base: np.ndarray,
    budget: OperationBudget,
    *,
    requires_full_rank: bool,
) -> SubsetProblem:
    """Narrow the bracket with each method, in order of cost, until it is tight."""
    problem = SubsetProblem(columns, t, base, requires_full_rank)
    initialize_witness(problem)
    max_size = len(base) + problem.max_added
    if problem.max_added == 0 or max_size == 1:
        problem.update_lower(problem.upper, "a single model")
    if problem.is_tight:
        return problem

    radii = None
    # Up to two columns added to a base are cheaper to enumerate than to bound.
    if not base.size or problem.max_added > 2:
        radii = compute_gershgorin_radii(columns, max_size - 1, budget.allocate_fraction(0.5))
    if radii is None:
        start_columns = np.random.default_rng(0).permutation(columns.count)
    else:
        problem.update_lower(1 - radii.max(), "Gershgorin")
        start_columns = np.argsort(-radii)
    apply_interlacing_bound(problem, columns, budget.allocate_fraction(0.7))
    model_count = math.comb(columns.count, min(problem.max_added, columns.count // 2))
    max_search_operations = max(min(model_count, budget.remaining), MIN_SEARCH_OPERATIONS)
    search_budget = budget.allocate_fraction(0.2, max_search_operations)
    search_subsets(problem, start_columns[::2], search_budget)
    prove_lower_bound(problem, problem.upper, budget.allocate_fraction(0.85))
    search_subsets(problem, start_columns[1::2], budget.allocate_fraction(0.2))
    if columns.count < RELAXATION_FIRST_COLUMN_LIMIT:
        apply_semidefinite_bound(problem, columns, max_size, budget.allocate_fraction(0.8))
        _bisect_lower_bound(problem, budget)
    else:
        _bisect_lower_bound(problem, budget)
        apply_semidefinite_bound(problem, columns, max_size, budget)
    return problem


def _bisect_lower_bound(problem: SubsetProblem, budget: OperationBudget) -> None:
    """Bisect for the highest level that the budget can prove. A lower level has a smaller tree."""
    failed_level = problem.upper
    for _ in range(BISECTION_STEPS):
        level = (problem.lower + min(failed_level, problem.upper)) / 2
        if not prove_lower_bound(problem, level, budget.allocate_fraction(0.6)):
            failed_level = level


def _build_bracket(problem: SubsetProblem) -> Bracket:
    local_indices = np.union1d(problem.base, problem.witness)
    return problem.to_bracket(problem.columns.original_indices[local_indices])
