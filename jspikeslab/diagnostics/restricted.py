"""The minimum restricted eigenvalue (Definition 3.3)."""

from __future__ import annotations

import math
from itertools import combinations, product

import numpy as np

from ..core.validation import validate_integer, validate_real
from .bracket import EIGENVALUE_TOLERANCE, Bracket
from .certificates import apply_semidefinite_bound, compute_gershgorin_radii
from .columns import NormalizedColumns
from .cone import ConeProblem, restrict_to_hyperplanes
from .cone_search import search_cone
from .operation_budget import CALL_COST, DEFAULT_MAX_OPERATIONS, OperationBudget, estimate_eigh_cost
from .sparse import NO_COLUMNS, solve_subset_problem

MAX_ENUMERATED_COLUMNS = 12


def mrev(X: object, t: int, alpha: float = 1.0, *, work: float = DEFAULT_MAX_OPERATIONS) -> Bracket:
    """Bracket the minimum restricted eigenvalue of X'X / n.

    It is the minimum of b'X'Xb / n over the unit vectors b whose l1 norm outside some t columns is
    at most `alpha` >= 1 times their l1 norm on them. The witness is such a vector. The other
    arguments and the conventions are those of `msev`.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(12, 6))
        >>> bracket = mrev(X, 1, 1.0)
        >>> bracket.exact, round(bracket.upper, 3)
        (True, 0.248)
    """
    t, budget = validate_integer("t", t, 1), OperationBudget.from_work(work)
    alpha = validate_real("alpha", alpha, ">= 1", lambda value: value >= 1)
    columns = NormalizedColumns(X)
    problem = ConeProblem(columns, t, alpha)
    _initialize_from_subsets(problem, budget.allocate_fraction(0.15))
    _apply_closed_form_bounds(problem, budget.allocate_fraction(0.6))
    _enumerate_faces(problem, budget.allocate_fraction(0.6))
    search_cone(problem, budget.allocate_fraction(0.3))
    apply_semidefinite_bound(problem, columns, problem.max_squared_l1_norm, budget)
    witness = np.zeros(columns.dataset.p)
    witness[columns.original_indices] = problem.witness
    return problem.to_bracket(witness)


def _initialize_from_subsets(problem: ConeProblem, budget: OperationBudget) -> None:
    """Try the worst-conditioned models of t and (1 + alpha) t columns, which lie in the cone."""
    for size in (problem.t, int((1 + problem.alpha) * problem.t)):
        subset_budget = budget.allocate_fraction(0.5)
        indices = solve_subset_problem(
            problem.columns, size, NO_COLUMNS, subset_budget, requires_full_rank=False
        ).witness
        Z = problem.columns.take(indices)
        problem.try_candidate(indices, np.linalg.eigh(Z.T @ Z)[1][:, 0])


def _apply_closed_form_bounds(problem: ConeProblem, budget: OperationBudget) -> None:
    """Apply the coherence bound and, if n > p, the interlacing bound."""
    columns = problem.columns
    if not problem.is_tight and (radii := compute_gershgorin_radii(columns, 1, budget)) is not None:
        problem.update_lower(1 - radii.max() * (problem.max_squared_l1_norm - 1), "coherence")
    if problem.is_tight or columns.count >= columns.n:
        return
    if budget.try_charge(columns.gram_cost + estimate_eigh_cost(columns.count)):
        eigenvalues, eigenvectors = np.linalg.eigh(columns.gram)
        problem.update_lower(eigenvalues[0], "interlacing")
        problem.try_candidate(np.arange(columns.count), eigenvectors[:, 0])


def _enumerate_faces(problem: ConeProblem, budget: OperationBudget) -> None:
    """Find the exact minimum if there are at most `MAX_ENUMERATED_COLUMNS` columns.

    A minimiser of minimal support size is the smallest eigenvector on its support, either without
    a constraint or on a hyperplane where the cone constraint is active. A support's hyperplanes
    are skipped if its smallest eigenvalue is not below the upper bound.
    """
    p, t = problem.columns.count, problem.t
    if problem.is_tight or p > MAX_ENUMERATED_COLUMNS:
        return
    if not budget.try_charge(2**p * (estimate_eigh_cost(p) + 30 * CALL_COST)):
        return
    models = []
    for size in range(1, p + 1):
        for indices in map(np.array, combinations(range(p), size)):
            eigenvalues, eigenvectors = np.linalg.eigh(
                problem.columns.gram[np.ix_(indices, indices)]
            )
            problem.try_best_candidate(indices, eigenvalues[:1], eigenvectors.T[:1])
            if size > (1 + problem.alpha) * t:  # a smaller support lies entirely in the cone
                models.append((eigenvalues[0], indices))
    for min_eigenvalue, indices in sorted(models, key=lambda model: model[0]):
        size = len(indices)
        if min_eigenvalue >= problem.upper - EIGENVALUE_TOLERANCE / 2:
            break
        if not budget.try_charge(math.comb(size, t) * 2 ** (size - 1) * estimate_eigh_cost(size)):
            problem.update_lower(min_eigenvalue, "enumeration of faces")
            return
        _try_faces(problem, indices)
    problem.update_lower(problem.upper, "enumeration of faces")


def _try_faces(problem: ConeProblem, indices: np.ndarray) -> None:
    """Try the minimiser on every face of the cone whose support is `indices`."""
    gram = problem.columns.gram[np.ix_(indices, indices)]
    signs = np.array(list(product([1.0], *[[1.0, -1.0]] * (len(indices) - 1))))
    for head in combinations(range(len(indices)), problem.t):
        normals = signs.copy()
        normals[:, head] *= -problem.alpha
        eigenvalues, eigenvectors = np.linalg.eigh(restrict_to_hyperplanes(gram, normals))
        problem.try_best_candidate(indices, eigenvalues[:, 0], eigenvectors[:, :, 0])
