"""Split an axis into chunks of one size, which bounds the memory of a computation."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

Tree = TypeVar("Tree")


def get_balanced_chunk_size(length: int, max_chunk_size: int) -> int:
    """Return the smallest chunk size that requires no more chunks than `max_chunk_size` does.

    Examples:
        >>> get_balanced_chunk_size(300, max_chunk_size=256)
        150
    """
    chunk_count = -(-length // max_chunk_size)
    return -(-length // chunk_count)


def fill_in_chunks(
    compute_chunk: Callable[[Int[Array, ""]], Tree], output: Tree, chunk_size: int, axis: int
) -> Tree:
    """Return `output` with every slice of `chunk_size` along `axis` set to `compute_chunk(start)`.

    The last chunk overlaps the previous one unless `chunk_size` divides the length of the axis.
    """
    length = jax.tree.leaves(output)[0].shape[axis]

    def write_chunk(chunk_index: Int[Array, ""], output: Tree) -> Tree:
        start = jnp.minimum(chunk_index * chunk_size, length - chunk_size)
        return jax.tree.map(
            lambda array, chunk: lax.dynamic_update_slice_in_dim(array, chunk, start, axis),
            output,
            compute_chunk(start),
        )

    return lax.fori_loop(0, -(-length // chunk_size), write_chunk, output)
