"""Validate hyperparameters, which may be concrete (NumPy) or traced (JAX)."""

from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from ..core.array_types import AnyArray
from ..core.tracing import is_traced, to_float_array


def check_hyperparameter(
    name: str,
    value: object,
    predicate: Callable[[np.ndarray], ArrayLike],
    constraint_description: str,
) -> None:
    """Raise ValueError if an entry of `value` fails `predicate`. A traced value is not checked."""
    if is_traced(value):
        return
    values = np.asarray(value, dtype=float)
    is_valid = np.asarray(predicate(values))
    if not is_valid.all():
        raise ValueError(
            f"{name} must be {constraint_description}, got {values[~is_valid].flat[0]:g}."
        )


def check_positive(name: str, value: object) -> None:
    """Raise ValueError unless every entry of `value` is positive and finite."""
    check_hyperparameter(name, value, lambda x: (x > 0) & np.isfinite(x), "positive and finite")


def check_scalar(name: str, value: ArrayLike) -> None:
    """Raise ValueError if `value` has an axis."""
    if np.ndim(value):
        raise ValueError(
            f"{name} must be a scalar, got shape {np.shape(value)}. "
            "For a batch of priors, build the prior inside jax.vmap."
        )


def validate_positive_scalar(name: str, value: ArrayLike) -> AnyArray:
    """Return `value` as a floating-point array, if it is a positive and finite scalar."""
    check_scalar(name, value)
    check_positive(name, value)
    return to_float_array(value)


def check_hyperparameters(component_name: str, distribution: Distribution) -> None:
    """Check the argument constraints, which NumPyro does only in some versions and settings."""
    for name, constraint in distribution.arg_constraints.items():
        value = vars(distribution).get(name)
        if value is None or constraints.is_dependent(constraint) or constraint.event_dim:
            continue
        with jax.ensure_compile_time_eval():
            check_hyperparameter(
                f"The {component_name}'s {name}", value, constraint, f"in {constraint}"
            )
