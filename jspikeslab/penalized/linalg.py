"""Factorisations and solves of positive definite matrices, mostly small and under `vmap`."""

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float

from ..core.elimination import invert_ldl_by_elimination
from .model import VARIANCE_FLOOR

MAX_ELIMINATION_SIZE = 16
"""Up to this size, elimination by array operations is faster than one LAPACK call per matrix."""


def compute_inverse_ldl(
    matrix: Float[Array, "size size"],
) -> tuple[Float[Array, "size size"], Float[Array, " size"]]:
    """Return a unit lower triangular U and pivots d such that U matrix U' = diag(d).

    For a matrix of moments, row k of U gives the residual of entry k on the entries before it, and
    d[k] its sum of squares. Pivots are kept positive, so a singular matrix gives finite results.
    """
    min_pivots = VARIANCE_FLOOR * jnp.diagonal(matrix) / 2 + jnp.finfo(matrix.dtype).tiny
    if len(matrix) > MAX_ELIMINATION_SIZE:
        return _compute_inverse_ldl_by_cholesky(matrix + jnp.diag(min_pivots))
    return invert_ldl_by_elimination(matrix, min_pivots)


def invert_batch(
    matrices: Float[Array, "size size batch"], vectors: Float[Array, "size batch"]
) -> tuple[Float[Array, "size size batch"], Float[Array, "size batch"]]:
    """Return the inverses of `matrices` and the solutions for `vectors`, by the sweep operator.

    With the batch axis last, every operation runs along contiguous memory. The vectors are swept
    too, since multiplying them by the inverse of a nearly singular matrix would lose all accuracy.
    """
    size = len(matrices)
    min_pivots = VARIANCE_FLOOR * jnp.diagonal(matrices).T / 2

    def sweep_pivot(k: Array, augmented: Array) -> Array:
        is_pivot = (jnp.arange(size + 1) == k)[:, None]
        pivot_row = jnp.where(is_pivot, -1.0, augmented[k])
        multipliers = pivot_row[:size] / jnp.maximum(augmented[k, k], min_pivots[k])
        masked = jnp.where(is_pivot[:size, None] | is_pivot, 0.0, augmented)
        return masked - multipliers[:, None] * pivot_row

    swept = jax.lax.fori_loop(0, size, sweep_pivot, jnp.hstack([matrices, vectors[:, None]]))
    return -swept[:, :size], swept[:, size]


def solve_subset(
    matrix: Float[Array, "size size"], vector: Float[Array, " size"], mask: Bool[Array, " size"]
) -> Float[Array, " size"]:
    """Solve the equations selected by `mask`, with the other unknowns fixed at zero."""
    matrix = jnp.where(mask[:, None] & mask, matrix, jnp.eye(len(matrix)))
    vector = jnp.where(mask, vector, 0.0)
    if len(matrix) > MAX_ELIMINATION_SIZE:
        return _solve_by_cholesky(matrix + jnp.diag(VARIANCE_FLOOR * jnp.diagonal(matrix)), vector)
    transform, pivots = compute_inverse_ldl(matrix)
    return ((transform * vector).sum(axis=1) / pivots * transform.T).sum(axis=1)


# The blocks of a batch already occupy all cores, so LAPACK receives one matrix at a time.
@sequential_vmap
def _compute_inverse_ldl_by_cholesky(
    matrix: Float[Array, "size size"],
) -> tuple[Float[Array, "size size"], Float[Array, " size"]]:
    cholesky_factor = jnp.linalg.cholesky(matrix)
    diagonal = jnp.diagonal(cholesky_factor)
    inverse = jax.scipy.linalg.solve_triangular(cholesky_factor, jnp.eye(len(matrix)), lower=True)
    return diagonal[:, None] * inverse, diagonal**2


@sequential_vmap
def _solve_by_cholesky(
    matrix: Float[Array, "size size"], vector: Float[Array, " size"]
) -> Float[Array, " size"]:
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), vector)
