"""Find small sets of correlated columns that explain a residual jointly, but not one at a time.

A block consists of a seed column, its paired column and a prefix of its nearest neighbours (see
`neighbors`). Its score is its gain in log likelihood beyond that of its best single column, less
log(p) / 2 for each column.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ...core.chunking import get_balanced_chunk_size
from .neighbors import NEIGHBOR_COUNT, find_neighbors
from .projections import Projections, Residuals

BLOCK_SIZE = 2 + NEIGHBOR_COUNT
CANDIDATE_COUNT = 8  # half are additions to the base model, and half replace an active column
MIN_SCORE = -30.0  # low, because a substitute of equal posterior probability may fit worse
MIN_REPLACED_CHI_SQUARE = 20.0  # below it, the additions already include the substitutes
CHUNK_SIZE = 256  # blocks evaluated at a time
MIN_PIVOT = 1e-5  # a column with a smaller Cholesky pivot is treated as linearly dependent
MIN_UNEXPLAINED_FRACTION = 1e-3  # resolution limit of the sketch


# The reduced table, the unexplained fraction, and its minimum over the block's single columns.
_Elimination = tuple[Array, Array, Array]


class BlockCandidates(NamedTuple):
    """The blocks from which the local search starts."""

    indices: Int[Array, "candidate block_size"]  # padded with p; all p for an absent candidate
    removed_index: Int[Array, " candidate"]  # as in `Residuals`


def find_blocks(
    projections: Projections, residuals: Residuals, dof: Float[np.ndarray | Array, ""]
) -> BlockCandidates:
    """Return the highest-scoring blocks of two kinds, additions and substitutions.

    Blocks of the same kind have no column in common, except for the paired column of a block
    with more than two columns.
    """
    sketch, correlation = projections
    p, dof = len(sketch), dof.astype(jnp.float32)
    seed_indices = jnp.arange(p, dtype=jnp.int32)[:, None]
    blocks = jnp.hstack([seed_indices, find_neighbors(sketch, correlation[:, 0])])
    penalties = jnp.log(jnp.float32(p)) / 2 * jnp.arange(1, BLOCK_SIZE + 1, dtype=jnp.float32)
    # A substitute must also recover the fit of the column that it replaces. Only the columns above
    # `MIN_REPLACED_CHI_SQUARE` are searched for substitutes.
    is_searched = dof * jnp.log(residuals.rss_ratio) > MIN_REPLACED_CHI_SQUARE
    max_unexplained = jnp.where(is_searched, 1 / residuals.rss_ratio, 0).at[0].set(1)

    def score_chunk(indices: Int[Array, "block_size chunk"]) -> Float[Array, "prefix vector chunk"]:
        """Return the score of each prefix of each block, for each residual."""
        rows = sketch[indices.T]
        gram = jnp.moveaxis(rows @ rows.mT, 0, 2)
        table = jnp.concatenate([gram, correlation[indices].transpose(0, 2, 1)], axis=1)
        is_removed = indices[:, None] == residuals.removed_index[:, None]

        def add_column(carry: _Elimination, k: Int[Array, ""]) -> tuple[_Elimination, Array]:
            reduced, unexplained, min_single_unexplained = carry
            pivot = reduced[k, k]
            row = reduced[k] * jnp.where(pivot > MIN_PIVOT, lax.rsqrt(pivot), 0)
            unexplained = jnp.maximum(unexplained - row[BLOCK_SIZE:] ** 2, MIN_UNEXPLAINED_FRACTION)
            single_unexplained = jnp.maximum(
                1 - table[k, BLOCK_SIZE:] ** 2, MIN_UNEXPLAINED_FRACTION
            )
            min_single_unexplained = jnp.minimum(
                min_single_unexplained, jnp.where(is_removed[k], 0, single_unexplained)
            )
            baseline = jnp.minimum(min_single_unexplained, max_unexplained[:, None])
            score = dof / 2 * jnp.log(baseline / unexplained) - penalties[k]
            reduced -= row[:BLOCK_SIZE, None] * row
            return (reduced, unexplained, min_single_unexplained), score

        ones = jnp.ones(is_removed.shape[1:], jnp.float32)
        scores = lax.scan(add_column, (table, ones, ones), jnp.arange(BLOCK_SIZE))[1]
        return scores[1:]

    def maximize_over_prefixes(indices: Int[Array, "chunk block_size"]) -> tuple[Array, Array]:
        """Return each block's best score of each kind, and the (prefix, residual) that has it."""
        scores = score_chunk(indices.T)
        is_addition = jnp.arange(scores.shape[1])[:, None] == 0
        scores_by_kind = jnp.stack(
            [jnp.where(is_addition == x, scores, -jnp.inf) for x in (True, False)]
        )
        score, best_index = lax.top_k(
            scores_by_kind.reshape(2, -1, len(indices)).transpose(2, 0, 1), 1
        )
        return score[..., 0], best_index[..., 0]

    chunk_size = get_balanced_chunk_size(p, CHUNK_SIZE)
    chunks = jnp.pad(blocks, ((0, -p % chunk_size), (0, 0))).reshape(-1, chunk_size, BLOCK_SIZE)
    scores, best_indices = (x.reshape(-1, 2)[:p].T for x in lax.map(maximize_over_prefixes, chunks))

    def select_best_block(scores: Array, kind: Array) -> tuple[Array, BlockCandidates]:
        seed_index = jnp.argmax(scores[kind])
        prefix_index, vector_index = jnp.divmod(best_indices[kind], len(residuals.vectors))
        is_in_prefix = jnp.arange(BLOCK_SIZE) <= 1 + prefix_index[:, None]
        prefixes = jnp.where(is_in_prefix, blocks, p)
        indices = jnp.where(scores[kind, seed_index] > MIN_SCORE, prefixes[seed_index], p)
        is_selected = jnp.zeros(p + 1, bool).at[indices].set(True).at[p].set(False)
        # Many seeds have the same paired column, so it counts as an overlap only in a block of two.
        overlaps = is_selected[prefixes] & (
            (jnp.arange(BLOCK_SIZE) != 1) | (prefix_index[:, None] == 0)
        )
        scores = scores.at[kind].set(jnp.where(overlaps.any(1), -jnp.inf, scores[kind]))
        return scores, BlockCandidates(indices, residuals.removed_index[vector_index[seed_index]])

    return lax.scan(
        select_best_block, scores, jnp.arange(CANDIDATE_COUNT) // (CANDIDATE_COUNT // 2)
    )[1]
