"""Lower bounds that take polynomial time. G is the Gram matrix, whose diagonal is 1."""

from __future__ import annotations

import numpy as np

from ..posterior.training import split_into_blocks
from .bracket import Bounds
from .columns import NormalizedColumns
from .operation_budget import OperationBudget, estimate_eigh_cost, estimate_product_cost

STEPS_PER_ROUND = 5  # ADMM steps between two evaluations of the bound
MAX_ROUNDS = 40
MIN_ROUNDS = 2  # before the bound, which starts below zero, is compared with the current one
MIN_RELATIVE_GAIN = 2e-3  # per round, as a fraction of the bracket's width
ADMM_PENALTY = 5.0
OVER_RELAXATION = 1.6


def compute_gershgorin_radii(
    columns: NormalizedColumns, term_count: int, budget: OperationBudget
) -> np.ndarray | None:
    """Return each column's sum of its `term_count` largest absolute correlations.

    By Gershgorin's theorem no model of `term_count` + 1 columns has an eigenvalue below 1 minus the
    largest radius. The result is None if the cost exceeds `budget`.
    """
    n, p = columns.n, columns.count
    uses_gram, blocks = columns.gram_cost < np.inf, split_into_blocks(p, p)
    streaming_cost = estimate_product_cost(p, n, p) + 5 * n * p * len(blocks)
    if not budget.try_charge((columns.gram_cost if uses_gram else streaming_cost) + 4 * p**2):
        return None
    radii = np.empty(p)
    for block in blocks:
        rows = np.abs(
            columns.gram[block]
            if uses_gram
            else columns.compute_inner_products(columns.take(block))
        )
        np.fill_diagonal(rows[:, block], 0)
        rows.partition(p - term_count, axis=1)
        radii[block] = rows[:, p - term_count :].sum(axis=1)
    return radii


def apply_interlacing_bound(
    bounds: Bounds, columns: NormalizedColumns, budget: OperationBudget
) -> None:
    """Update the lower bound with the smallest eigenvalue of G, which is zero unless n > p."""
    if bounds.is_tight or columns.count >= columns.n:
        return
    if budget.try_charge(columns.gram_cost + estimate_eigh_cost(columns.count) / 2):
        bounds.update_lower(np.linalg.eigvalsh(columns.gram)[0], "interlacing")


def apply_semidefinite_bound(
    bounds: Bounds, columns: NormalizedColumns, radius: float, budget: OperationBudget
) -> None:
    """Bound b'Gb from below over the unit vectors whose squared l1 norm is at most `radius`.

    For those, and any symmetric U, b'Gb >= lambda_min(G + U) - radius * max|U|. The best U solves
    the dual of a semidefinite program (d'Aspremont et al., 2007), and ADMM approximates it. The
    bound is evaluated exactly for each U, so it is valid whether or not ADMM has converged.
    """
    p = columns.count
    round_cost = (STEPS_PER_ROUND + 1) * estimate_eigh_cost(p)
    if bounds.is_tight or columns.gram_cost + round_cost > budget.remaining:
        return
    budget.charge(columns.gram_cost)
    penalty = ADMM_PENALTY * p * (bounds.upper - bounds.lower) / radius
    scaled_gram = columns.gram / penalty
    primal, dual = np.eye(p) / p, np.zeros((p, p))
    previous_bound = -np.inf
    for round_number in range(1, MAX_ROUNDS + 1):
        if bounds.is_tight or not budget.try_charge(round_cost):
            return
        for _ in range(STEPS_PER_ROUND):
            primal, dual = _run_admm_step(scaled_gram, primal, dual, radius)
        bound = penalty * (np.linalg.eigvalsh(scaled_gram + dual)[0] - radius * np.abs(dual).max())
        bounds.update_lower(bound, "semidefinite relaxation")
        has_stalled = bound - previous_bound < MIN_RELATIVE_GAIN * (bounds.upper - bound)
        is_dominated = round_number >= MIN_ROUNDS and 2 * bound - previous_bound < bounds.lower
        if has_stalled or is_dominated:
            return
        previous_bound = bound


def _run_admm_step(
    gram: np.ndarray, primal: np.ndarray, dual: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Project onto the positive semidefinite matrices of trace 1, and then onto the l1 ball."""
    eigenvalues, eigenvectors = np.linalg.eigh(primal - dual - gram)
    eigenvalues -= _compute_simplex_threshold(eigenvalues, 1.0)
    factor = eigenvectors[:, eigenvalues > 0] * np.sqrt(eigenvalues[eigenvalues > 0])
    target = OVER_RELAXATION * (factor @ factor.T) + (1 - OVER_RELAXATION) * primal + dual
    threshold = max(_compute_simplex_threshold(np.abs(target).ravel(), radius), 0.0)
    dual = target.clip(-threshold, threshold)
    return target - dual, dual


def _compute_simplex_threshold(values: np.ndarray, total: float) -> float:
    """Return the threshold with `sum(max(values - threshold, 0)) = total`, by Michelot's method."""
    while True:
        threshold = (values.sum() - total) / len(values)
        active_values = values[values > threshold]
        if len(active_values) in (0, len(values)):
            return float(threshold)
        values = active_values
