"""Register dataclasses as JAX pytrees."""

from collections.abc import Hashable
from dataclasses import fields
from typing import TypeVar

import jax

Value = TypeVar("Value")

STATIC = {"static": True}
"""The `metadata` of a dataclass field whose value is compiled into the program and not traced."""


def register_pytree(cls: type[Value]) -> type[Value]:
    """Register the dataclass `cls` with JAX.

    Under `jax.tree_util.register_dataclass` (0.10 to 0.12), two classes with the same number of
    fields have equal tree structures, so one could be run by the other's compiled program.
    """
    node_fields = fields(cls)  # type: ignore[arg-type]
    static_names = [field.name for field in node_fields if field.metadata.get("static")]
    data_names = [field.name for field in node_fields if field.name not in static_names]

    def flatten(node: Value) -> tuple[list[object], tuple[Hashable, ...]]:
        values = vars(node).__getitem__
        return list(map(values, data_names)), tuple(map(values, static_names))

    def unflatten(static_values: tuple[Hashable, ...], children: list[object]) -> Value:
        names = static_names + data_names
        return cls(**dict(zip(names, (*static_values, *children), strict=True)))

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls
