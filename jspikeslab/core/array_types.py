"""Types for functions that take NumPy arrays on the host and JAX arrays on a device."""

from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:  # so that reading a saved result does not import JAX
    from jax import Array

AnyArray: TypeAlias = "np.ndarray | Array"
ArrayT = TypeVar("ArrayT", np.ndarray, "Array")
