"""Gaussian elimination of small positive definite matrices, without LAPACK.

It uses array operations only, so under `vmap` it is faster than one LAPACK call for each matrix.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

PivotRule = Callable[[Array, Array], tuple[Array, Array]]
"""Maps a pivot's index and the augmented matrix to each row's multiplier and the new pivot row."""


def invert_cholesky_by_elimination(
    matrix: Float[Array, "size size"], pivot_count: Int[Array, ""]
) -> Float[Array, "size size"]:
    """Return the lower triangular R with `R @ matrix @ R.T = I`.

    Only the first `pivot_count` columns are eliminated, so the remaining rows and columns of
    `matrix` must be those of the identity.
    """

    def normalize_pivot(k: Array, augmented: Array) -> tuple[Array, Array]:
        pivot_row = augmented[k] * lax.rsqrt(augmented[k, k])
        return pivot_row[: len(matrix)], pivot_row

    return _eliminate_columns(matrix, pivot_count, normalize_pivot)[:, len(matrix) :]


def invert_ldl_by_elimination(
    matrix: Float[Array, "size size"], min_pivots: Float[Array, " size"]
) -> tuple[Float[Array, "size size"], Float[Array, " size"]]:
    """Return the unit lower triangular U and the pivots d with `U @ matrix @ U.T = diag(d)`.

    Each pivot is clipped from below at `min_pivots`, which avoids division by zero.
    """

    def clip_pivot(k: Array, augmented: Array) -> tuple[Array, Array]:
        return augmented[:, k] / jnp.maximum(augmented[k, k], min_pivots[k]), augmented[k]

    reduced = _eliminate_columns(matrix, len(matrix) - 1, clip_pivot)
    return reduced[:, len(matrix) :], jnp.maximum(jnp.diagonal(reduced), min_pivots)


def _eliminate_columns(
    matrix: Float[Array, "size size"], pivot_count: Int[Array, ""] | int, pivot_rule: PivotRule
) -> Float[Array, "size 2*size"]:
    """Return `[matrix | I]` after forward elimination of its first `pivot_count` columns."""
    row_index = jnp.arange(len(matrix), dtype=jnp.int32)[:, None]

    def eliminate_column(k: Array, augmented: Array) -> Array:
        multipliers, pivot_row = pivot_rule(k, augmented)
        update = jnp.where(row_index > k, multipliers[:, None], 0) * pivot_row
        return jnp.where(row_index == k, pivot_row, augmented - update)

    augmented = jnp.concatenate([matrix, jnp.eye(len(matrix), dtype=matrix.dtype)], axis=1)
    return lax.fori_loop(np.int32(0), pivot_count, eliminate_column, augmented)
