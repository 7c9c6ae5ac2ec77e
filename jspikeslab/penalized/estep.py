"""The compiled E-step: exact in the linear-normal model, and by importance weights otherwise."""

from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core.array_types import ArrayT
from .completion import ImportanceSample
from .linalg import invert_batch
from .model import Params, RowLayout, compute_log_density, compute_whitening_matrix
from .problem import Problem

MIN_MISSING_CAPACITY = 4
"""Padding to this many missing values per row is cheap, and avoids most recompilation."""


class PatternStatistics(NamedTuple, Generic[ArrayT]):
    """Sufficient statistics of the linear-normal model. Zeros are padding.

    Attributes:
        complete_moments: (column, column) the sum of v v' over the complete rows.
        values: (row, column) the incomplete rows, as in `Problem.compressed_rows`.
        missing_indices: (row, capacity) the columns that are missing in each of those rows.
        row_weight: (row,) the number of data rows that each of those rows represents.
    """

    complete_moments: ArrayT
    values: ArrayT
    missing_indices: ArrayT
    row_weight: ArrayT


def compute_pattern_statistics(problem: Problem) -> PatternStatistics[np.ndarray]:
    """Compress the rows, so that the cost of an E-step grows with the number of patterns, not n."""
    layout, patterns = problem.layout, problem.patterns
    sizes = [len(rows) for rows in problem.compressed_rows]
    values = np.vstack(problem.compressed_rows)
    is_missing = problem.missing_mask[np.repeat([pattern.rows[0] for pattern in patterns], sizes)]
    row_weight = np.repeat(np.divide([len(pattern.rows) for pattern in patterns], sizes), sizes)
    is_complete = ~is_missing.any(axis=1)
    capacity = max(is_missing.sum(axis=1).max(), min(layout.continuous_count, MIN_MISSING_CAPACITY))
    indices = np.sort(is_missing[~is_complete] * np.arange(layout.column_count), axis=1)[:, ::-1]
    return PatternStatistics(
        values[is_complete].T @ values[is_complete],
        values[~is_complete],
        indices[:, :capacity],
        row_weight[~is_complete],
    )


def compute_exact_moments(
    layout: RowLayout, params: Params[Array], statistics: PatternStatistics[Array]
) -> Float[Array, "column column"]:
    """Return the expected sum of v v' in the linear-normal model."""
    if not layout.continuous_count:
        return statistics.complete_moments
    whitening = compute_whitening_matrix(layout, params)
    precision = whitening.T @ whitening
    values, indices = statistics.values.T, statistics.missing_indices.T
    is_valid = indices > 0
    pair_indices = indices[:, None] * layout.column_count + indices
    is_valid_pair = is_valid[:, None] & is_valid
    blocks = jnp.where(
        is_valid_pair, precision.ravel()[pair_indices], jnp.eye(len(indices))[..., None]
    )
    gradient = is_valid * jnp.take_along_axis(precision @ values, indices, axis=0)
    covariance, shift = invert_batch(blocks, gradient)
    values = values.at[indices, jnp.arange(values.shape[1])].add(-shift)
    weighted_covariance = is_valid_pair * covariance * statistics.row_weight
    covariance_sum = jnp.zeros(precision.size).at[pair_indices].add(weighted_covariance)
    return statistics.complete_moments + values @ values.T + covariance_sum.reshape(precision.shape)


def compute_sample_weights(
    layout: RowLayout, params: Params[Array], sample: ImportanceSample
) -> Float[Array, " point"]:
    """Return the importance weight of each point, normalised within its data row."""
    intercept = sample.values[:, 0]  # 0 in padding
    if not layout.response_node:
        return intercept
    log_density = compute_log_density(layout, params, sample.coding, sample.values)
    log_weight = jnp.where(intercept > 0, sample.log_inverse_proposal + log_density, -jnp.inf)
    row_index, point_count = sample.row_index, len(intercept)
    max_log_weight = jax.ops.segment_max(log_weight, row_index, point_count)
    weight = jnp.exp(log_weight - max_log_weight[row_index])
    return weight / jax.ops.segment_sum(weight, row_index, point_count)[row_index]
