"""Run one function on concrete values with NumPy, and on traced values with JAX."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from .array_types import AnyArray


def is_traced(*values: object) -> bool:
    """Return whether a JAX transformation is tracing any leaf of `values`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def get_array_namespace(*values: object) -> ModuleType:
    """Return `jax.numpy` if any value is traced, else NumPy, which keeps float64."""
    return jnp if is_traced(values) else np


def to_float_array(value: object) -> AnyArray:
    """Return `value` as a floating-point array, in float64 if it is concrete."""
    return get_array_namespace(value).asarray(value, dtype=float)
