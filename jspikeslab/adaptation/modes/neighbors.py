"""Find each column's nearest neighbours and its paired column, without a p x p product.

Neighbours have the largest absolute correlation with the column. The paired column explains most
of the residual jointly with it.

Up to `MAX_EXHAUSTIVE_COLUMNS`, all pairs are compared, a tile of rows at a time. Beyond it, pairs
are compared within tiles of consecutive columns: first in the order of X, where genetic markers
in linkage disequilibrium are adjacent, and then in orders given by sign-invariant SimHash codes.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ...core.chunking import get_balanced_chunk_size

NEIGHBOR_COUNT = 6
MAX_EXHAUSTIVE_COLUMNS = 6144
ROW_TILE_SIZE, HASH_TILE_SIZE = 256, 128
HASH_TABLE_COUNT, HASH_BIT_COUNT = 8, 20
PAIR_RIDGE = 1e-5  # added to 1 - r^2, above float32's rounding error


class Neighbors(NamedTuple):
    """Entry 0 is a column's paired column, and the others are its neighbours."""

    score: Float[Array, "column entry"]
    indices: Int[Array, "column entry"]


def find_neighbors(
    sketch: Float[Array, "p d"], correlation: Float[Array, " p"]
) -> Int[Array, "p entry"]:
    """Return each column's paired column and then its `NEIGHBOR_COUNT` neighbours.

    `correlation` is that of each column with the residual.
    """
    p, sketch_length = sketch.shape
    all_indices = jnp.arange(p, dtype=jnp.int32)

    def compare_tiles(rows: Array, columns: Array | None) -> Neighbors:
        selection = slice(None) if columns is None else columns
        indices, r = all_indices[selection], sketch[rows] @ sketch[selection].T
        is_other = rows[:, None] != indices
        gain = (correlation[selection] - r * correlation[rows, None]) ** 2
        gain /= jnp.maximum(1 - r**2, 0) + PAIR_RIDGE
        gain, paired = lax.top_k(jnp.where(is_other, gain, -1), 1)
        abs_correlation, neighbors = lax.top_k(jnp.where(is_other, jnp.abs(r), -1), NEIGHBOR_COUNT)
        return Neighbors(
            jnp.hstack([gain, abs_correlation]), indices[jnp.hstack([paired, neighbors])]
        )

    def split_tiles(order: Int[Array, " p"], tile_size: int) -> Int[Array, "tile tile_size"]:
        return jnp.pad(order, (0, -p % tile_size), mode="wrap").reshape(-1, tile_size)

    if p <= MAX_EXHAUSTIVE_COLUMNS:
        tiles = split_tiles(all_indices, get_balanced_chunk_size(p, ROW_TILE_SIZE))
        neighbors = lax.map(lambda rows: compare_tiles(rows, None).indices, tiles)
        return neighbors.reshape(-1, 1 + NEIGHBOR_COUNT)[:p]

    def search_hash_table(best: Neighbors, inputs: tuple[Array, Array]) -> tuple[Neighbors, None]:
        is_hashed, directions = inputs
        is_positive = sketch @ directions > 0
        bits = is_positive[:, 1:] == is_positive[:, :1]
        code = (bits << jnp.arange(HASH_BIT_COUNT, dtype=jnp.int32)).sum(1, dtype=jnp.int32)
        order = jnp.argsort(code * is_hashed).astype(jnp.int32)
        tiles = split_tiles(order, HASH_TILE_SIZE)
        candidates = lax.map(lambda tile: compare_tiles(tile, tile), tiles)
        position = jnp.zeros_like(order).at[order].set(all_indices, unique_indices=True)
        candidates = Neighbors._make(
            x.reshape(-1, 1 + NEIGHBOR_COUNT)[position] for x in candidates
        )
        return _merge_neighbors(best, candidates), None

    shape = HASH_TABLE_COUNT, sketch_length, 1 + HASH_BIT_COUNT
    directions = np.random.default_rng(1).standard_normal(shape, np.float32)
    empty = jnp.full((p, 1 + NEIGHBOR_COUNT), -1, jnp.int32)
    initial_neighbors = Neighbors(empty.astype(jnp.float32), empty)
    tables = jnp.arange(HASH_TABLE_COUNT) > 0, jnp.asarray(directions)
    return lax.scan(search_hash_table, initial_neighbors, tables)[0].indices


def _merge_neighbors(old: Neighbors, new: Neighbors) -> Neighbors:
    """Return the higher-scoring paired column, and the highest-scoring distinct neighbours."""
    is_better = new.score[:, :1] > old.score[:, :1]
    paired = (jnp.where(is_better, b[:, :1], a[:, :1]) for a, b in zip(old, new, strict=True))
    is_duplicate = (new.indices[:, 1:, None] == old.indices[:, None, 1:]).any(2)
    score = jnp.hstack([old.score[:, 1:], jnp.where(is_duplicate, -2, new.score[:, 1:])])
    score, positions = lax.top_k(score, NEIGHBOR_COUNT)
    indices = jnp.take_along_axis(
        jnp.hstack([old.indices[:, 1:], new.indices[:, 1:]]), positions, 1
    )
    return Neighbors._make(map(jnp.hstack, zip(paired, (score, indices), strict=True)))
