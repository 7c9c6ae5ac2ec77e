"""Orthonormal bases of groups of columns, in which a group's slab is spherical.

The basis of a group is its Gram-Schmidt orthonormalisation. It replaces the group's standardised
columns, and a column that depends linearly on earlier ones becomes 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from ..core.blocks import split_into_blocks
from ..core.padding import round_up
from ..core.tracing import get_array_namespace
from .design_matrix import DesignMatrix
from .identification import COLLINEARITY_TOLERANCE


class GroupBasis(NamedTuple):
    """Basis column j is `sum(weights[offsets[j] + positions[k]] * column k)` over j's group."""

    lead_indices: Int[np.ndarray | Array, " p"]  # as in `ColumnGroups`
    positions: Int[np.ndarray | Array, " p"]  # within the group
    offsets: Int[np.ndarray | Array, " p"]  # 0 for a group of one column
    weights: Float[np.ndarray | Array, " weight"]  # the first is 1

    @property
    def is_independent(self) -> np.ndarray:
        """Whether each column has a basis column, (p,)."""
        return np.asarray(self.weights[self.offsets + self.positions] > 0)

    def get_weights(
        self,
        basis_indices: Int[np.ndarray | Array, "..."],
        column_indices: Int[np.ndarray | Array, "..."],
    ) -> Float[Array, "..."]:
        """Return the weight of each column in each basis column, and 0 for the padding index."""
        xp, p = get_array_namespace(self, basis_indices), len(self.lead_indices)
        leads, positions, offsets, weights = map(xp.asarray, self)
        is_used = (basis_indices < p) & (column_indices < p)
        rows, columns = (xp.minimum(x, p - 1) for x in (basis_indices, column_indices))
        is_used &= leads[rows] == leads[columns]
        return weights[(offsets[rows] + positions[columns]) * is_used] * is_used

    def convert_coefficients(
        self, indices: Int[Array, " slot"], beta: Float[Array, "*batch slot"]
    ) -> Float[Array, "*batch slot"]:
        """Convert the coefficients of basis columns to those of the standardised columns."""
        return beta @ self.get_weights(indices[:, None], indices)

    def pad(self, p: int, dtype: np.dtype) -> "GroupBasis":
        """Return the basis for a design that is padded to `p` columns."""
        padding = (0, p - len(self.lead_indices))
        leads = np.concatenate([self.lead_indices, np.arange(len(self.lead_indices), p)])
        weights = np.resize(self.weights, round_up(len(self.weights), 1, 64))
        indices = leads, np.pad(self.positions, padding), np.pad(self.offsets, padding)
        return GroupBasis(*(x.astype(np.int32) for x in indices), weights.astype(dtype))  # type: ignore[call-arg]


def iterate_groups(lead_indices: np.ndarray, row_count: int) -> Iterator[np.ndarray]:
    """Yield the columns of the groups of two or more, as (group, size) chunks of bounded memory."""
    sizes = np.bincount(lead_indices)[lead_indices]
    order = np.argsort(lead_indices, kind="stable")
    for size in np.unique(sizes[sizes > 1]).tolist():
        members = order[sizes[order] == size].reshape(-1, size)
        for chunk in split_into_blocks(len(members), size * max(row_count, size)):
            yield members[chunk]


def compute_group_basis(
    read_columns: Callable[[np.ndarray], np.ndarray],
    lead_indices: np.ndarray,
    row_weights: np.ndarray,
) -> GroupBasis:
    """Return the basis whose columns have a weighted mean square of 1.

    Args:
        read_columns: Maps k column indices to their (n, k) standardised values, NaN if missing.
        lead_indices: As in `ColumnGroups`.
        row_weights: (n,) precision weights.
    """
    positions, offsets = np.zeros((2, len(lead_indices)), np.intp)
    weights, weight_count = [np.ones(1)], 1
    for members in iterate_groups(lead_indices, len(row_weights)):
        group_count, size = members.shape
        columns = read_columns(members.ravel()).T.reshape(group_count, size, -1)
        observed_weight = ~np.isnan(columns).all(1) @ row_weights
        columns = np.nan_to_num(columns, copy=False)
        grams = (columns * row_weights) @ columns.mT / observed_weight[:, None, None]
        weights.append(_orthonormalize_columns(grams).ravel())
        positions[members] = np.arange(size)
        offsets[members] = weight_count + size * np.arange(members.size).reshape(members.shape)
        weight_count += grams.size
    return GroupBasis(lead_indices, positions, offsets, np.concatenate(weights))


def _orthonormalize_columns(grams: np.ndarray) -> np.ndarray:
    """Return lower triangular matrices U for which `U @ gram @ U.T` is diagonal, with 0 or 1."""
    transforms = np.zeros_like(grams)
    for j, unit_vector in enumerate(np.eye(grams.shape[1])):
        row = np.broadcast_to(unit_vector, grams.shape[:2])[:, None]
        for _ in range(2):  # the second pass removes the rounding error of the first
            row = row - (row @ grams @ transforms.mT) @ transforms
        variance = (row @ grams @ row.mT)[:, 0]
        is_independent = variance > COLLINEARITY_TOLERANCE * grams[:, j, j, None]
        transforms[:, j] = row[:, 0] / np.sqrt(np.where(is_independent, variance, np.inf))
    return transforms


def rotate_design(design: DesignMatrix, basis: GroupBasis) -> DesignMatrix:
    """Return `design` with the columns of `basis`, which is padded like it."""
    columns = np.array(design.columns, design.dtype)
    center, inverse_scale = np.array(design.center), np.array(design.inverse_scale)
    source = replace(design, columns=np.asarray(design.columns))
    for members in iterate_groups(np.asarray(basis.lead_indices), columns.shape[1]):
        transforms = basis.get_weights(members[:, :, None], members[:, None])
        columns[members] = transforms @ source.get_standardized_columns(members)
        center[members], inverse_scale[members] = 0, transforms.any(2)
    return replace(design, columns=columns, center=center, inverse_scale=inverse_scale)
