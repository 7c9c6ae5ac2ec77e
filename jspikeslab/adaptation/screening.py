"""Screening scores: approximate PIPs of all p columns, computed from the chains' residuals.

The scores select the working sets, so they affect the mixing rate but not the stationary
distribution.
"""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ..core.array_types import AnyArray
from ..core.chunking import fill_in_chunks
from ..data.design_matrix import DesignMatrix
from ..kernels.chain import ScreeningInput
from ..kernels.groups.layout import GroupLayout

ADDITION_CHAIN_COUNT = 8  # chains whose residuals are tested for additions
SUBSTITUTED_COLUMN_COUNT = 40  # active columns that are tested for substitutes
CHUNK_ELEMENT_COUNT = 2**21  # elements of X that are converted to floating point at a time


def correlate_columns(
    design: DesignMatrix, vectors: Float[Array, "k n"], dtype: DTypeLike
) -> Float[Array, "k p"]:
    """Return the inner products of weighted, centred `vectors` with every standardised column."""
    p, n = design.columns.shape
    # Uncentred floating-point columns may have large means, so the products keep their precision.
    product_dtype = jnp.promote_types(dtype, design.columns.dtype)
    vectors = vectors * design.sqrt_weight
    vector_sums, vectors = vectors.sum(1, keepdims=True), vectors.astype(product_dtype)

    def correlate_chunk(columns: AnyArray, center: AnyArray, inverse_scale: AnyArray) -> Array:
        products = vectors @ columns.astype(product_dtype).T
        return ((products - vector_sums * center) * inverse_scale).astype(dtype)

    arrays = design.columns, design.center, design.inverse_scale
    chunk_size = max(CHUNK_ELEMENT_COUNT // n, 1)
    if p <= chunk_size:
        return correlate_chunk(*arrays)

    def correlate_slice(start: Int[Array, ""]) -> Float[Array, "k chunk"]:
        return correlate_chunk(*(lax.dynamic_slice_in_dim(x, start, chunk_size) for x in arrays))

    return fill_in_chunks(correlate_slice, jnp.zeros((len(vectors), p), dtype), chunk_size, axis=1)


def score_columns(
    design: DesignMatrix,
    log_odds: Float[Array, " p"],
    active_indices: Int[Array, "chain capacity"],
    screening_input: ScreeningInput,
    squared_norm: Float[Array, ""],
    groups: GroupLayout | None,
) -> Float[Array, " p"]:
    """Return each column's screening score, which approximates its PIP, from the chains' states.

    The score is high if adding the column would improve a chain's model, or if it could replace
    an active column. `squared_norm` is the mean squared norm of the weighted columns.
    """
    chain_count, capacity = active_indices.shape
    flat_indices = active_indices.ravel()
    inclusion_counts = jnp.zeros(design.p, jnp.int32).at[flat_indices].add(1, mode="drop")
    positions = jnp.arange(len(flat_indices), dtype=jnp.int32)
    positions = jnp.zeros_like(inclusion_counts).at[flat_indices].max(positions, mode="drop")
    column_count = min(SUBSTITUTED_COLUMN_COUNT, len(flat_indices), 2 * capacity)
    frequency, tested_indices = lax.top_k(
        inclusion_counts.astype(jnp.float32) / chain_count, column_count
    )
    positions = positions[tested_indices]
    beta = screening_input.beta.ravel()[positions, None]
    partial_residuals = screening_input.residual[positions // capacity]
    partial_residuals += beta * design.get_weighted_columns(tested_indices)

    residuals = screening_input.residual[:ADDITION_CHAIN_COUNT]
    mean_size = (active_indices < design.p).sum() / chain_count
    reference_log_odds = jnp.log((mean_size + 1) / design.p) - jnp.log(squared_norm) / 2
    is_candidate = jnp.isfinite(log_odds)
    mean_log_odds = jnp.where(is_candidate, log_odds, 0).sum() / jnp.maximum(is_candidate.sum(), 1)
    offset = jnp.where(is_candidate, log_odds - mean_log_odds + reference_log_odds, -jnp.inf)
    vectors = jnp.concatenate([residuals, partial_residuals]) * lax.rsqrt(2 * squared_norm)
    log_score = correlate_columns(design, vectors, jnp.float32) ** 2
    if groups is not None:
        log_score = groups.pool_log_evidence(log_score)
    log_score += offset.astype(jnp.float32)

    # A score may exceed 1, which preserves the ranking of columns whose PIP is near 1.
    additions, substitutions = log_score[: len(residuals)], log_score[len(residuals) :]
    score = (jnp.exp(jnp.minimum(additions, 0)) + jnp.maximum(additions, 0) / 100).mean(0)
    shift = jnp.maximum(substitutions.max(1), 0)
    odds = jnp.exp(substitutions - shift[:, None])
    return score + frequency / (jnp.exp(-shift / 2) + odds.sum(1)) ** 2 @ odds
