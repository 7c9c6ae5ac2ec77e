"""The models of several data sets that one compiled program can run."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array

from ..core.pytrees import STATIC, register_pytree
from ..kernels.protocol import Model

Result = TypeVar("Result")
Tree = TypeVar("Tree")


@register_pytree
@dataclass(frozen=True)
class ModelBatch:
    """The leaves of a `Model`. Each is in one of two lists, with None at its index in the other.

    Attributes:
        stacked_leaves: The leaves with a row for each data set. A single model has none.
        shared_leaves: The leaves that all data sets have in common, such as one X.
    """

    stacked_leaves: list[Array | None]
    shared_leaves: list[Array | None]
    structure: PyTreeDef = field(metadata=STATIC)

    @classmethod
    def from_model(cls, model: Model, stacked: Sequence[object] = ()) -> "ModelBatch":
        """Wrap a model, whose leaves in `stacked` have a leading batch axis."""
        leaves, structure = jax.tree.flatten(model)
        stacked_ids = set(map(id, stacked))
        return cls(
            [leaf if id(leaf) in stacked_ids else None for leaf in leaves],
            [None if id(leaf) in stacked_ids else _to_array(leaf) for leaf in leaves],
            structure,
        )

    @classmethod
    def stack(cls, models: Sequence[Model]) -> "ModelBatch":
        """Stack models with equal `get_signature`. X is shared if all have the same object."""
        if len(models) == 1:
            return cls.from_model(models[0])
        first_columns = models[0].design.columns
        shares_columns = all(model.design.columns is first_columns for model in models)

        def stack_leaves(*leaves: Array) -> Array | np.ndarray:
            return leaves[0] if shares_columns and leaves[0] is first_columns else np.stack(leaves)

        model = jax.tree.map(stack_leaves, *models)
        return cls.from_model(model, [x for x in jax.tree.leaves(model) if x is not first_columns])

    @property
    def is_single(self) -> bool:
        return not jax.tree.leaves(self.stacked_leaves)

    def to_model(self) -> Model:
        """Return the model, in which the stacked leaves keep their batch axis."""
        pairs = zip(self.stacked_leaves, self.shared_leaves, strict=True)
        leaves = [shared if stacked is None else stacked for stacked, shared in pairs]
        return self.structure.unflatten(leaves)

    def get_model(self, row: int) -> Model:
        """Return one data set's model, with its stacked leaves on the host."""
        leaves = jax.tree.map(lambda x: np.asarray(x[row]), self.stacked_leaves)
        return replace(self, stacked_leaves=leaves).to_model()

    def map(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call `function(model, *arguments)` for each data set, under `vmap` unless `is_single`."""
        if self.is_single:
            return function(self.to_model(), *arguments)

        def call_function(leaves: list[Array | None], *rows: object) -> Result:
            return function(replace(self, stacked_leaves=leaves).to_model(), *rows)

        return jax.vmap(call_function)(self.stacked_leaves, *arguments)


def get_signature(model: Model) -> Hashable:
    """Return a key that is equal for models that can be stacked."""
    leaves, structure = jax.tree.flatten(model)
    return structure, *((array.shape, array.dtype) for array in map(_to_array, leaves))


def take_rows(arrays: Tree, rows: Array | np.ndarray | np.integer | int | slice) -> Tree:
    """Index the leading axis of every array."""
    return jax.tree.map(lambda array: array[rows], arrays)


def _to_array(leaf: Array | float) -> Array:
    return leaf if hasattr(leaf, "dtype") else np.asarray(leaf)  # type: ignore[return-value]
