"""Indexing with padding indices, which are one past the end of the array."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def gather_with_fill(values: ArrayLike, index: ArrayLike, fill: float = 0) -> Array:
    """Return `values[index]`, with `fill` where `index` is out of range."""
    return jnp.asarray(values).at[index].get(mode="fill", fill_value=fill)
