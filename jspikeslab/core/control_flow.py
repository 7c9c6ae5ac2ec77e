"""Control flow that stays cheap under `vmap`, where a batched predicate runs every branch."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Tree = TypeVar("Tree")


@jax.custom_batching.custom_vmap
def max_over_batch(value: Array) -> Array:
    """Return `value`, or under `vmap` its maximum over all batch axes.

    With one loop condition for the whole batch, `vmap` does not copy the carry in each iteration.
    """
    return value


@max_over_batch.def_vmap
def _max_over_batch_rule(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return max_over_batch(values.max()), False


def select_tree(predicate: Array, on_true: Tree, on_false: Tree) -> Tree:
    """Apply `jnp.where` to each pair of leaves."""
    return jax.tree.map(lambda new, old: jnp.where(predicate, new, old), on_true, on_false)


def compute_if(predicate: Array, compute: Callable[[], Tree], default: Tree) -> Tree:
    """Return `compute()` if `predicate` holds, and `default` otherwise.

    Under `vmap`, `compute` is skipped when `predicate` is false for the whole batch.
    """
    return lax.cond(
        max_over_batch(predicate),
        lambda: select_tree(predicate, compute(), default),
        lambda: default,
    )
