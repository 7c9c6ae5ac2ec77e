"""Missing values in groups: they are imputed by column, and read in each group's basis."""

from dataclasses import dataclass, fields, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..core.padding import round_up
from ..core.pytrees import register_pytree
from ..data.design_matrix import DesignMatrix
from ..data.group_basis import GroupBasis, iterate_groups
from ..families.augmentation import Augmentation, Draw
from .augmentation import MissingAugmentation, MissingState
from .imputed_design import ImputedDesign


@register_pytree
@dataclass(frozen=True, kw_only=True)
class GroupedMissingAugmentation(MissingAugmentation):
    """The augmentation of a design that `rotate_design` has orthonormalised within groups."""

    basis: GroupBasis
    unrotated_design: DesignMatrix  # without a response
    # Like `value_index`, but an entry of a group indexes the basis values, which follow `values`.
    rotated_index: Int[np.ndarray | Array, "padded_p n"]
    # Each basis value is a weighted sum of the imputed values of one group in one row.
    source_indices: Int[np.ndarray | Array, "basis_value source"]
    source_weights: Float[np.ndarray | Array, "basis_value source"]

    def condition_design(self, latent: MissingState, design: DesignMatrix) -> DesignMatrix:
        imputed, values = super().condition_design(latent, design), jnp.asarray(latent.values)
        assert isinstance(imputed, ImputedDesign)
        basis_values = (values[self.source_indices] * self.source_weights).sum(1)
        return replace(
            imputed, value_index=self.rotated_index, values=jnp.append(values, basis_values)
        )

    def update(
        self,
        key: PRNGKeyArray,
        latent: MissingState,
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> MissingState:
        beta = self.basis.convert_coefficients(draw.active_indices, draw.beta)
        design = replace(self.unrotated_design, response=design.response)
        return super().update(key, latent, design, draw._replace(beta=beta), has_continuous_spike)


def rotate_imputations(
    augmentation: Augmentation | None, design: DesignMatrix, basis: GroupBasis
) -> Augmentation | None:
    """Return `augmentation` of the unrotated `design`, converted for the rotated design."""

    def is_missing_model(node: object) -> bool:
        return isinstance(node, MissingAugmentation)

    return jax.tree.map(
        lambda node: _rotate_values(node, design, basis) if is_missing_model(node) else node,
        augmentation,
        is_leaf=is_missing_model,
    )


def _rotate_values(
    augmentation: MissingAugmentation, design: DesignMatrix, basis: GroupBasis
) -> GroupedMissingAugmentation:
    value_index, value_count = (
        np.asarray(augmentation.value_index),
        len(augmentation.initial_values),
    )
    rotated_index, next_index = value_index.astype(np.int32), value_count
    parts = []
    for members in iterate_groups(np.asarray(basis.lead_indices), value_index.shape[1]):
        groups, rows = np.nonzero((value_index[members] < value_count - 1).any(1))
        columns, size = members[groups], members.shape[1]
        if len(rows):
            new_indices = next_index + np.arange(columns.size).reshape(columns.shape)
            rotated_index[columns, rows[:, None]] = new_indices
            next_index += columns.size
            indices = np.repeat(value_index[columns, rows[:, None]], size, axis=0)
            weights = basis.get_weights(columns[:, :, None], columns[:, None])
            parts.append((indices, weights.reshape(-1, size)))
    shape = (
        round_up(next_index - value_count + 1, 2, 64),
        max((indices.shape[1] for indices, _ in parts), default=1),
    )
    source_indices, source_weights = np.zeros(shape, np.int32), np.zeros(shape, design.dtype)
    start = 0
    for indices, weights in parts:
        block = slice(start, start + len(indices)), slice(indices.shape[1])
        source_indices[block], source_weights[block] = indices, weights
        start += len(indices)
    return GroupedMissingAugmentation(
        **{field.name: getattr(augmentation, field.name) for field in fields(augmentation)},
        basis=basis,
        unrotated_design=replace(design, response=np.zeros(0, design.dtype)),
        rotated_index=rotated_index,
        source_indices=source_indices,
        source_weights=source_weights,
    )
