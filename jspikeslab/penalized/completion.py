"""The conditional distribution of the missing values, as weighted completions of each row.

In the linear-normal model the completions are a cubature rule, exact for the polynomials of
degree four that Louis's matrix needs. Otherwise the levels of missing factors are enumerated and
missing continuous values are importance sampled. The points stay fixed while EM runs and only their
weights change, so EM maximises one smooth likelihood and converges.
"""

import math
from functools import cache
from itertools import combinations, product
from typing import Generic, NamedTuple

import numpy as np
from scipy.special import ndtri

from ..core.array_types import ArrayT
from .model import LogisticCoding, Params, compute_log_density, compute_whitening_matrix
from .problem import MissingPattern, Problem

PROPOSAL_SCALE = 1.15
"""The proposal's standard deviation over that of the conditional distribution's normal part."""

MAX_COMBINATIONS = 256
"""A row with more combinations of missing levels than this has them sampled."""

MIN_DRAWS = 8
"""The minimum number of continuous draws for each combination of levels."""

MAX_COMPLETION_VALUES = 50_000_000
"""The maximum number of array elements in the completions of a data set."""


class Completion(NamedTuple):
    """Complete rows whose weights sum to 1 for each row of the data."""

    values: np.ndarray  # (point, column)
    row_index: np.ndarray  # (point,); the points of a row are adjacent
    weight: np.ndarray  # (point,)

    @property
    def moments(self) -> np.ndarray:
        """The expected sum of v v' over the rows."""
        return (self.values.T * self.weight) @ self.values


class ImportanceSample(NamedTuple, Generic[ArrayT]):
    """Unweighted completions. Points that are all zero are padding."""

    values: ArrayT  # (point, column)
    row_index: ArrayT  # (point,)
    log_inverse_proposal: ArrayT  # minus the log proposal density, up to a per-row constant
    coding: LogisticCoding


def check_memory(problem: Problem, num_draws: int) -> None:
    """Raise ValueError if the completions would exceed `MAX_COMPLETION_VALUES` elements."""
    is_exact, point_count = problem.layout.has_exact_e_step, 0
    for pattern in problem.patterns:
        if is_exact:
            points_per_row = 2 * len(pattern.continuous_indices) ** 2 + 1
        else:
            points_per_row = math.prod(_get_sample_shape(pattern, num_draws))
        point_count += len(pattern.rows) * points_per_row
    element_count = point_count * problem.layout.column_count
    if point_count > problem.n and element_count > MAX_COMPLETION_VALUES:
        remedy = "fewer rows or columns" if is_exact else "a smaller num_draws"
        raise ValueError(
            f"Integrating over the missing values requires {element_count:,} array elements, and "
            f"fit_penalized allows at most {MAX_COMPLETION_VALUES:,}. Use {remedy}, or jss.fit."
        )


def draw_importance_sample(
    problem: Problem, params: Params, num_draws: int, seed: int
) -> ImportanceSample[np.ndarray]:
    """Draw completions from a proposal near their conditional distribution under `params`.

    Calls with the same `seed` use common random numbers.
    """
    rng = np.random.default_rng(seed)
    pattern_points = []
    whitener = compute_whitening_matrix(problem.layout, params)
    for pattern in problem.patterns:
        combination_count, draw_count = _get_sample_shape(pattern, num_draws)
        filled, log_inverse_proposal = _fill_levels(problem, pattern, combination_count, rng)
        normal = _draw_stratified_normal(
            rng, (len(pattern.rows), combination_count, draw_count, len(pattern.continuous_indices))
        )
        values = _fill_continuous(
            filled, pattern.continuous_indices, whitener, PROPOSAL_SCALE * normal
        )
        log_inverse_proposal = log_inverse_proposal[..., None] + (normal**2).sum(axis=-1) / 2
        pattern_points.append(_flatten_points(pattern, values, log_inverse_proposal))
    values, row_index, log_inverse_proposal = map(np.concatenate, zip(*pattern_points, strict=True))
    return ImportanceSample(values, row_index, log_inverse_proposal, problem.coding)


def compute_completion(
    problem: Problem, params: Params, sample: ImportanceSample[np.ndarray] | None
) -> Completion:
    """Return the completions under `params`: by cubature, or by weighting `sample` if given."""
    if sample is None:
        return _complete_by_cubature(problem, params)
    return Completion(
        sample.values, sample.row_index, compute_importance_weights(problem, params, sample)[0]
    )


def compute_importance_weights(
    problem: Problem, params: Params, sample: ImportanceSample[np.ndarray]
) -> tuple[np.ndarray, float]:
    """Return weights that sum to 1 in each row, and the sum of the rows' log normalisers."""
    log_weight = sample.log_inverse_proposal + compute_log_density(
        problem.layout, params, sample.coding, sample.values
    )
    max_log_weight = np.full(problem.n, -np.inf)
    np.maximum.at(max_log_weight, sample.row_index, log_weight)
    weight = np.exp(log_weight - max_log_weight[sample.row_index])
    row_sums = np.bincount(sample.row_index, weight)
    return weight / row_sums[sample.row_index], (max_log_weight + np.log(row_sums)).sum()


def _complete_by_cubature(problem: Problem, params: Params) -> Completion:
    pattern_points = []
    whitener = compute_whitening_matrix(problem.layout, params)
    for pattern in problem.patterns:
        normal, weight = _build_degree_five_rule(len(pattern.continuous_indices))
        filled = problem.values[pattern.rows, None]
        values = _fill_continuous(filled, pattern.continuous_indices, whitener, normal)
        pattern_points.append(_flatten_points(pattern, values, weight))
    return Completion(*map(np.concatenate, zip(*pattern_points, strict=True)))


@cache
def _build_degree_five_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return 2 size^2 + 1 points and weights with the standard normal's moments up to five."""
    axes = math.sqrt(3) * np.eye(size)
    pairs = [a + sign * b for a, b in combinations(axes, 2) for sign in (1, -1)]
    half_points = np.array([*axes, *pairs]).reshape(size**2, size)
    weight = np.repeat([(4 - size) / 18, 1 / 36], [size, len(pairs)])
    points = np.vstack([np.zeros((1, size)), half_points, -half_points])
    return points, np.array([1 - 2 * weight.sum(), *weight, *weight])


def _get_sample_shape(pattern: MissingPattern, num_draws: int) -> tuple[int, int]:
    """Return a row's number of combinations of levels, and of continuous draws for each."""
    combination_count = min(
        math.prod(len(factor.levels) for factor in pattern.factors), MAX_COMBINATIONS
    )
    draw_count = (
        max(num_draws // combination_count, MIN_DRAWS) if len(pattern.continuous_indices) else 1
    )
    return combination_count, draw_count


def _fill_levels(
    problem: Problem, pattern: MissingPattern, combination_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return rows with imputed levels, (row, combination, column), and `-log` of the proposal."""
    level_counts = [len(factor.levels) for factor in pattern.factors]
    shape = len(pattern.rows), combination_count
    filled = np.repeat(problem.values[pattern.rows, None], shape[1], axis=1)
    log_inverse_proposal = np.zeros(shape)
    is_enumerated = math.prod(level_counts) == combination_count
    grid = np.array(list(product(*map(range, level_counts)))).T if is_enumerated else None
    for k, factor in enumerate(pattern.factors):
        if grid is None:
            level_index = rng.choice(level_counts[k], shape, p=factor.frequency)
            log_inverse_proposal -= np.log(factor.frequency[level_index])
        else:
            level_index = grid[k]
        filled[..., factor.indices] = factor.levels[level_index]
    return filled, log_inverse_proposal


def _fill_continuous(
    filled: np.ndarray, missing_indices: np.ndarray, whitener: np.ndarray, normal: np.ndarray
) -> np.ndarray:
    """Map standard normal points to the missing values' distribution under the linear nodes."""
    values = np.repeat(filled[:, :, None], normal.shape[-2], axis=2)
    if len(missing_indices):
        basis, upper_factor = np.linalg.qr(whitener[:, missing_indices])
        shift = (filled @ (whitener.T @ basis))[:, :, None]
        values[..., missing_indices] = (normal - shift) @ np.linalg.inv(upper_factor).T
    return values


def _draw_stratified_normal(
    rng: np.random.Generator, shape: tuple[int, int, int, int]
) -> np.ndarray:
    """Return standard normal Latin hypercubes along the third axis."""
    strata = rng.permuted(np.broadcast_to(np.arange(shape[2])[:, None], shape), axis=2)
    return ndtri((strata + rng.random(shape)) / shape[2])


def _flatten_points(
    pattern: MissingPattern, values: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flatten (row, combination, draw) to one axis; return values, row indices and weights."""
    row_index = np.repeat(pattern.rows, math.prod(values.shape[1:3]))
    weight = np.broadcast_to(weight, values.shape[:3])
    return values.reshape(-1, values.shape[3]), row_index, weight.ravel()
