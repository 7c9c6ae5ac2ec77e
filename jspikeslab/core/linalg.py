"""Cholesky factorisations and rank tests that are safe under `vmap` on many threads.

On a CPU, jaxlib distributes a batch of LAPACK calls over XLA's thread pool and blocks on it from
inside that pool. As many concurrent batches as there are cores deadlock, so no call is batched.

Matrices have a fixed number of slots, and the mask `is_used` excludes those that are padding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .control_flow import max_over_batch
from .elimination import invert_cholesky_by_elimination

MAX_ELIMINATION_SIZE = 48  # for larger matrices, one LAPACK call each is faster

SlotMatrix = Float[Array, "slot slot"]
SlotMask = Bool[np.ndarray | Array, " slot"]
Ridge = Float[np.ndarray | Array, " *slot"] | float  # a scalar or a value for each slot


class RidgeSolution(NamedTuple):
    """A first solution of the ridge normal equations, and one step of iterative refinement."""

    initial_coef: Float[Array, " slot"]
    residual: Float[Array, " n"]  # at `initial_coef`
    gradient: Float[Array, " slot"]  # the residual of the normal equations at `initial_coef`
    correction: Float[Array, " slot"]  # to be added to `initial_coef`


def invert_cholesky(gram: SlotMatrix, ridge: Ridge, is_used: SlotMask) -> SlotMatrix:
    """Return the lower triangular R with `R.T @ R = inv(gram + diag(ridge))`; 0 in unused slots."""
    slot_count = len(is_used)
    matrix = _mask_gram(gram, ridge, is_used)
    if slot_count <= MAX_ELIMINATION_SIZE:
        pivot_count = jnp.where(is_used, jnp.arange(1, slot_count + 1, dtype=jnp.int32), 0).max()
        return invert_cholesky_by_elimination(matrix, max_over_batch(pivot_count)) * is_used
    return _apply_sequentially(_invert_cholesky_with_lapack, matrix) * is_used


def compute_pivots(gram: SlotMatrix, ridge: Ridge, is_used: SlotMask) -> Float[Array, " slot"]:
    """Return each column's squared distance from the span of earlier ones; 1 in unused slots."""
    cholesky_factor = _apply_sequentially(_compute_cholesky, _mask_gram(gram, ridge, is_used))
    return jnp.diagonal(cholesky_factor) ** 2


def compute_min_eigenvalue(gram: SlotMatrix, is_used: SlotMask) -> Float[Array, ""]:
    """Return the smallest eigenvalue over the used slots, for a `gram` of unit diagonal."""
    return _apply_sequentially(
        lambda matrix: jnp.linalg.eigvalsh(matrix)[0], _mask_gram(gram, 0, is_used)
    )


def solve_ridge(
    apply_inverse: Callable[[Float[Array, " slot"]], Float[Array, " slot"]],
    columns: Float[Array, "slot n"],
    response: Float[Array, " n"],
    ridge: Float[Array, " slot"],
    gram_factor: Float[Array, ""] | float = 1.0,
) -> RidgeSolution:
    """Solve `A @ coef = columns @ response`, with `A = gram_factor * Gram + diag(ridge)`.

    `apply_inverse` multiplies a vector by an approximate inverse of A. The refinement computes its
    residual from `columns`, because the Gram matrix would lose digits to cancellation.
    """
    coef = apply_inverse(columns @ response)
    residual = response - gram_factor * coef @ columns
    gradient = columns @ residual - ridge * coef
    return RidgeSolution(coef, residual, gradient, apply_inverse(gradient))


def get_rank_tolerance(dtype: DTypeLike) -> float:
    """Return the fraction of a column's squared norm that must lie outside the others' span."""
    return 1e-8 if np.dtype(dtype) == np.float64 else 1e-4


def has_full_rank(inverse_cholesky: SlotMatrix, diagonal: Float[Array, " slot"]) -> Bool[Array, ""]:
    """Return whether a Gram matrix has full rank, from its `invert_cholesky` and its diagonal."""
    variance_inflation = (inverse_cholesky**2).sum(0) * diagonal
    return variance_inflation.max() * get_rank_tolerance(inverse_cholesky.dtype) < 1


def compute_min_ridge(diagonal: Float[Array, " slot"]) -> Float[Array, " slot"]:
    """Return a ridge of 16 rounding errors, which keeps a Gram matrix positive definite."""
    return 16 * jnp.finfo(diagonal.dtype).eps * diagonal


def _mask_gram(gram: SlotMatrix, ridge: Ridge, is_used: SlotMask) -> SlotMatrix:
    """Return `gram + diag(ridge)`, with the rows and columns of the identity in unused slots."""
    identity = jnp.eye(len(is_used), dtype=gram.dtype)
    return jnp.where(is_used & is_used[:, None], gram + identity * ridge, identity)


def _apply_sequentially(function: Callable[[SlotMatrix], Array], matrix: SlotMatrix) -> Array:
    """Return `function(matrix)`. On a CPU, `vmap` turns it into a loop."""
    sequential_function = jax.custom_batching.sequential_vmap(function)
    return lax.platform_dependent(matrix, cpu=sequential_function, default=function)


def _compute_cholesky(matrix: SlotMatrix) -> SlotMatrix:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _invert_cholesky_with_lapack(matrix: SlotMatrix) -> SlotMatrix:
    cholesky_factor = _compute_cholesky(matrix)
    identity = jnp.eye(len(cholesky_factor), dtype=cholesky_factor.dtype)
    return lax.linalg.triangular_solve(cholesky_factor, identity, left_side=True, lower=True)
