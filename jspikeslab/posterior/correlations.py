"""The absolute correlations that credible sets require, stored without the training rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..core.blocks import split_into_blocks
from ..data.groups import ColumnGroups
from ..data.schema import Schema
from .group_correlations import Correlator
from .training import TrainingData, raise_rows_required

# These two parameters of the search for credible sets determine which pairs it can query.
DEFAULT_MIN_PURITY = 0.5
MIN_SEED_PIP = 1e-3  # a signal that is divided evenly among more than 950 variables gets no set

MAX_DENSE_COLUMNS = 512  # up to this many columns, all pairs are stored
THRESHOLD_MARGIN = 0.01  # allows for rounding, and for near duplicates of a credible set's members


class StoredCorrelations(NamedTuple):
    """A sparse upper triangle of absolute correlations. The field names are stored keys.

    Attributes:
        first: The smaller column index of each pair.
        second: The larger column index of each pair.
        values: The absolute correlation of each pair.
        min_purity: A scalar: the smallest `min_purity` for which the search for credible sets
            requires no other pair.
    """

    first: np.ndarray
    second: np.ndarray
    values: np.ndarray
    min_purity: np.ndarray

    @classmethod
    def from_rows(
        cls,
        training: TrainingData,
        schema: Schema,
        groups: ColumnGroups | None,
        candidate_columns: np.ndarray,
        pip: np.ndarray,
    ) -> StoredCorrelations:
        """Compute the pairs among the sorted `candidate_columns`, given all p values of `pip`."""
        columns, min_purity = _select_columns(training, groups, candidate_columns, pip)
        correlate = training.build_correlator(columns, groups)
        # The correlations of a column that identifies a single row would disclose that row.
        is_single_row = training.find_single_row_columns(schema)
        is_single_row = is_single_row[np.searchsorted(training.columns, columns)]
        thresholds = np.where(is_single_row, DEFAULT_MIN_PURITY, min_purity) - THRESHOLD_MARGIN
        parts = [(columns[:0], columns[:0], np.empty(0))]
        for block in split_into_blocks(len(columns), len(columns)):
            values = correlate(block, slice(block.start, None))
            is_stored = values >= np.maximum(thresholds[block, None], thresholds[block.start :])
            first, second = np.nonzero(np.triu(is_stored, 1))
            remaining = columns[block.start :]
            parts.append((remaining[first], remaining[second], values[first, second]))
        first, second, values = map(np.concatenate, zip(*parts, strict=True))
        dtype = np.min_scalar_type(len(pip))
        return cls(first.astype(dtype), second.astype(dtype), values, np.array(min_purity))

    def build_correlator(self, columns: np.ndarray, p: int, min_purity: float) -> Correlator:
        """Return the `Correlator` of `columns`, which gives 0 for a pair that is not stored."""
        from scipy.sparse import coo_array, eye_array

        if min_purity < self.min_purity:
            raise_rows_required(f"min_purity={min_purity:g}, which is below {self.min_purity:g},")
        upper = coo_array((self.values, (self.first, self.second)), shape=(p, p))
        matrix = (upper + upper.T + eye_array(p)).tocsr()[columns][:, columns]
        return lambda first, second: matrix[first][:, second].toarray()


def _select_columns(
    training: TrainingData, groups: ColumnGroups | None, columns: np.ndarray, pip: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the subset of `columns` to store, and the smallest `min_purity` that it supports."""
    if len(columns) <= MAX_DENSE_COLUMNS:
        return columns, 0.0
    correlate = training.build_correlator(columns, groups, np.float32)
    seeds = np.flatnonzero(pip[columns] >= MIN_SEED_PIP)
    seed_correlation = np.zeros(len(columns))
    for block in split_into_blocks(len(seeds), len(columns)):
        seed_correlation = np.maximum(seed_correlation, correlate(seeds[block], slice(None)).max(0))
    cutoff = np.ceil(100 * np.sort(seed_correlation)[-MAX_DENSE_COLUMNS]) / 100
    min_purity = min(float(cutoff), DEFAULT_MIN_PURITY)
    return columns[seed_correlation >= min_purity - THRESHOLD_MARGIN], min_purity
