"""Pad the arrays of a covariate model, so that similar data sets share one compiled program."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import DTypeLike

from ..core.padding import round_up

MAX_FULLY_PADDED_SHAPE = (256, 8)  # rows and incomplete variables


def pad_to_shape(
    values: np.ndarray | Sequence[int | float],
    shape: int | tuple[int, ...],
    fill: int | float,
    dtype: DTypeLike = np.int32,
) -> np.ndarray:
    """Return an array of `shape` that starts with `values` on each axis and is `fill` elsewhere."""
    padded = np.full(shape, fill, dtype)
    padded[tuple(map(slice, np.shape(values)))] = values
    return padded


def tabulate_by_row(
    missing_mask: Bool[np.ndarray, "n column"],
    labels: Int[np.ndarray, " column"],
    padding_index: int,
) -> tuple[Int[np.ndarray, " row"], Int[np.ndarray, "row missing"]]:
    """Return the incomplete rows, padded with 0, and the `labels` of each one's missing entries.

    The table of labels is padded with `padding_index`.
    """
    rows = np.flatnonzero(missing_mask.any(axis=1))
    missing_counts = missing_mask[rows].sum(axis=1)
    order = np.argsort(~missing_mask[rows], axis=1, kind="stable")
    order = order[:, : missing_counts.max(initial=0)]
    is_missing = np.arange(order.shape[1]) < missing_counts[:, None]
    table = np.where(is_missing, labels[order], padding_index)
    # For a small mask, the padded shape does not depend on the pattern of missing values.
    is_small = np.less_equal(missing_mask.shape, MAX_FULLY_PADDED_SHAPE).all()
    row_count, column_count = missing_mask.shape if is_small else order.shape
    shape = round_up(row_count, 1, 128), round_up(column_count, 2, 4)
    return pad_to_shape(rows, shape[0], 0), pad_to_shape(table, shape, padding_index)
