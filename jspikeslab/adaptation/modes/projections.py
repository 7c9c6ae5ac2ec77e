"""Inputs of the mode search: residuals of a base model, and sketches of the columns of X."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ...core.chunking import fill_in_chunks
from ...core.indexing import gather_with_fill
from ...core.linalg import compute_min_ridge, invert_cholesky
from ...data.design_matrix import DesignMatrix

PARTIAL_RESIDUAL_COUNT = 16  # most significant base columns that are searched for substitutes
SIGNIFICANT_CHI_SQUARE = 50.0  # expectation propagation conditions on base columns above it
CHUNK_ELEMENT_COUNT = 2**19  # elements of X that are converted to float32 at a time
FLOAT32_TINY = float(np.finfo(np.float32).tiny)


class Residuals(NamedTuple):
    """Least-squares residuals of a base model and of some of its submodels."""

    vectors: Float[Array, "vector n"]  # of unit norm; the first is that of the base model
    rss_ratio: Float[Array, " vector"]  # RSS over that of the base model; 0 for a padding vector
    removed_index: Int[Array, " vector"]  # the omitted column; p for none, -1 for all candidates
    significant_basis: Float[Array, "slot n"]  # orthonormal basis of the significant columns


class Projections(NamedTuple):
    """Float32 summaries of every column, which is scaled so that its sketch has unit norm."""

    sketch: Float[Array, "p d"]  # a CountSketch of the rows; 0 for an excluded column
    correlation: Float[Array, "p vector"]  # with each of `Residuals.vectors`


def compute_residuals(
    design: DesignMatrix,
    response: Float[Array, " n"],
    log_odds: Float[Array, " p"],
    base: Int[Array, " slot"],
) -> Residuals:
    """Return the residuals of `base`, of its `always` columns, and of `base` less one column."""
    columns, is_used = design.get_weighted_columns(base), base < design.p
    gram = columns @ columns.T
    min_ridge = compute_min_ridge(jnp.diagonal(gram))
    is_forced = gather_with_fill(log_odds, base) == jnp.inf

    def fit_subset(index: Array, fits: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Fit all columns (`index` 0), the `always` ones (1), or also the significant ones (2)."""
        inverse_factors, residuals, _ = fits
        factor, basis = inverse_factors[0], inverse_factors[0] @ columns
        beta = (basis @ response) @ factor
        rss = jnp.square(residuals[0]).sum()
        chi_square = design.dof * beta**2 / ((factor**2).sum(0) * rss + FLOAT32_TINY)
        is_significant = (index == 2) & (chi_square > SIGNIFICANT_CHI_SQUARE)
        is_in_subset = is_used & ((index == 0) | is_forced | is_significant)
        factor = invert_cholesky(gram, min_ridge, is_in_subset)
        residual = response - (factor @ (columns @ response)) @ factor @ columns
        return inverse_factors.at[index].set(factor), residuals.at[index].set(residual), chi_square

    initial_fits = (
        jnp.zeros((3, *gram.shape), gram.dtype),
        jnp.zeros((3, len(response)), gram.dtype),
    )
    inverse_factors, residuals, chi_square = lax.fori_loop(
        0, 3, fit_subset, (*initial_fits, min_ridge)
    )
    priority = jnp.where(is_used & ~is_forced, chi_square, -1).astype(jnp.float32)
    priority, slot_indices = lax.top_k(priority, min(PARTIAL_RESIDUAL_COUNT, len(base)))
    # Removing column j adds the response's projection on j's dual basis vector to the residual.
    duals = inverse_factors[0][:, slot_indices].T @ inverse_factors[0] @ columns
    dual_coef = duals @ response / ((duals**2).sum(1) + FLOAT32_TINY)
    partial_residuals = residuals[0] + duals * dual_coef[:, None]
    vectors = jnp.concatenate(
        [residuals[:2], jnp.where(priority[:, None] >= 0, partial_residuals, 0)]
    )
    rss = (vectors**2).sum(1)
    return Residuals(
        (vectors * lax.rsqrt(rss + FLOAT32_TINY)[:, None]).astype(jnp.float32),
        (rss / (rss[0] + FLOAT32_TINY)).astype(jnp.float32),
        jnp.concatenate([jnp.array([design.p, -1], jnp.int32), base[slot_indices]]),
        (inverse_factors[2] @ columns).astype(jnp.float32),
    )


def get_sketch_length(p: int, n: int) -> int:
    """Return the length of a column's sketch, which decreases with p to bound time and memory."""
    return min(n, 256 if p <= 2**11 else 128 if p <= 2**17 else 64)


def project_columns(
    design: DesignMatrix, log_odds: Float[Array, " p"], residuals: Residuals
) -> Projections:
    """Sketch every column and correlate it with the residuals, in one pass over X."""
    p, n = design.columns.shape
    sketch_length, chunk_size = get_sketch_length(p, n), min(max(CHUNK_ELEMENT_COUNT // n, 1), p)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), n)

    def project_chunk(start: Int[Array, ""]) -> Projections:
        indices = start + jnp.arange(chunk_size, dtype=start.dtype)
        columns = design.get_weighted_columns(indices).astype(jnp.float32)
        sketch = jnp.pad(columns * signs, ((0, 0), (0, -n % sketch_length)))
        sketch = sketch.reshape(chunk_size, -1, sketch_length).sum(1)
        scale = lax.rsqrt((sketch**2).sum(1) + FLOAT32_TINY) * jnp.isfinite(log_odds[indices])
        products = columns @ residuals.vectors.T
        return Projections(sketch * scale[:, None], products * scale[:, None])

    output = Projections(
        jnp.zeros((p, sketch_length), jnp.float32),
        jnp.zeros((p, len(residuals.vectors)), jnp.float32),
    )
    return fill_in_chunks(project_chunk, output, chunk_size, axis=0)
