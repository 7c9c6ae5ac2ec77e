"""Validators of scalar arguments. Each error names the parameter, its constraint and its value."""

import difflib
import math
from collections.abc import Callable, Collection
from numbers import Integral, Real


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of the strings in `choices`, or raise ValueError."""
    if not isinstance(value, str) or value not in choices:
        message = f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}."
        raise ValueError(f"{message} {_format_closest_match(value, choices)}".rstrip())
    return value


def validate_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    """Return `value` as an int if it is an integer in [minimum, maximum], or raise ValueError.

    Examples:
        >>> validate_integer("num_chains", 0, 1, 64)
        Traceback (most recent call last):
        ValueError: num_chains must be an integer in [1, 64], got 0.
    """
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not minimum <= int(value) <= maximum
    ):
        bounds = f">= {minimum}" if maximum == math.inf else f"in [{minimum}, {maximum}]"
        raise ValueError(f"{name} must be an integer {bounds}, got {value!r}.")
    return int(value)


def validate_real(
    name: str,
    value: object,
    constraint_description: str = "",
    predicate: Callable[[float], bool] = math.isfinite,
) -> float:
    """Return `value` as a float if it is finite and satisfies `predicate`, or raise ValueError.

    Args:
        name: The parameter's name in the error message.
        value: The value received.
        constraint_description: `predicate` as text, such as "> 0" or "in [0, 1]".
        predicate: The constraint on a finite value.
    """
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and predicate(number):
            return number
    requirement = f"a finite number {constraint_description}".rstrip()
    raise ValueError(f"{name} must be {requirement}, got {value!r}.")


def format_choice_hint(value: object, choices: Collection[str]) -> str:
    """Return text that suggests the choice closest to `value`, if any, and lists all `choices`."""
    return f"{_format_closest_match(value, choices)} Choose from: {', '.join(choices)}.".lstrip()


def _format_closest_match(value: object, choices: Collection[str]) -> str:
    matches = difflib.get_close_matches(str(value), choices, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else ""
