"""Expand tables of settings, in which each list is an axis, into their Cartesian product."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

MAX_SETTINGS = 10_000
# The keys whose single value is a list.
VECTOR_KEYS = ("beta", "always", "groups", "auxiliary", "se", "exclude")
SEQUENCE_TYPES = (list, tuple, range, np.ndarray)

Table = Mapping[str, object]
Tables = Table | Sequence[Table]
Label: TypeAlias = "str | int | float | list[Label] | None"
"""The value of a setting as it appears in JSON and in the results."""

Labels = dict[str, Label]


class NamedValue(NamedTuple):
    """A value on an axis, and the name that represents it in the results."""

    name: str
    value: object


def as_tables(section: str, value: object) -> list[Table]:
    """Return the value of `section`, one table or a sequence of tables, as a nonempty list."""
    tables = [value] if isinstance(value, Mapping) else value
    if not isinstance(tables, list | tuple) or not all(
        isinstance(table, Mapping) for table in tables
    ):
        raise ValueError(
            f"{section} must be a table of settings or a list of tables, got {value!r}."
        )
    if not tables:
        raise ValueError(f"{section} must contain at least one table, got an empty list.")
    return list(tables)


def iterate_combinations(table: Table, order: Collection[str] = ()) -> Iterator[Table]:
    """Yield every combination of one value from each axis.

    The keys in `order` vary slowest, in that order, followed by the others in alphabetical order.
    The result therefore does not depend on the order of the keys in `table`.

    Examples:
        >>> list(iterate_combinations({"p": 5, "n": [10, 20]}))
        [{'n': 10, 'p': 5}, {'n': 20, 'p': 5}]
    """
    keys = [key for key in order if key in table] + sorted(set(table).difference(order))
    axes = [_get_axis_values(key, table[key]) for key in keys]
    check_grid_size(math.prod(map(len, axes)))
    for values in product(*axes):
        yield dict(zip(keys, values, strict=True))


def check_grid_size(setting_count: int) -> None:
    """Raise ValueError if `setting_count` exceeds `MAX_SETTINGS`."""
    if setting_count > MAX_SETTINGS:
        raise ValueError(
            f"The grid must have at most {MAX_SETTINGS} settings, got at least {setting_count}. "
            "Shorten its lists, or split it into several studies."
        )


def to_label(key: str, value: object) -> Label:
    """Convert the value of the setting `key` to a JSON-serialisable label, or raise ValueError."""
    if isinstance(value, NamedValue):
        return value.name
    if isinstance(value, SEQUENCE_TYPES):
        return [to_label(key, entry) for entry in value]
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int | float):
        if value != value:
            raise ValueError(f"{key} must not be NaN.")
        return value
    raise ValueError(
        f"{key} must be a number, a string or a list to be recorded in the results, got a "
        f"{type(value).__name__}. Give it a name: {key}={{'name': value}}."
    )


def unwrap_value(value: object) -> object:
    """Return the value of a `NamedValue`, and any other value unchanged."""
    return value.value if isinstance(value, NamedValue) else value


def _get_axis_values(key: str, value: object) -> Collection[object]:
    values: Collection[object] = [value]
    if isinstance(value, Mapping):
        values = [NamedValue(str(name), entry) for name, entry in value.items()]
    elif isinstance(value, SEQUENCE_TYPES) and not _is_single_value(key, value):
        values = value
    if len(values) == 0:
        raise ValueError(f"{key} must have at least one value, got an empty list.")
    return values


def _is_single_value(key: str, sequence: Collection[object]) -> bool:
    """Return whether `sequence` is one value of `key`, as opposed to an axis of values."""
    if isinstance(sequence, NamedValue):
        return True
    if key == "X":
        return isinstance(sequence, np.ndarray) or not all(
            hasattr(entry, "shape") or isinstance(entry, NamedValue) for entry in sequence
        )
    if key == "se" and any(isinstance(entry, str) for entry in sequence):  # `fit_penalized`'s se
        return False
    return key in VECTOR_KEYS and not any(isinstance(entry, SEQUENCE_TYPES) for entry in sequence)
