"""The part of the training data that a result retains."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike

from ..core.blocks import split_into_blocks
from ..data.groups import ColumnGroups
from ..data.row_inputs import NO_ROW_INPUTS, RowInputs
from ..data.schema import Schema
from .draws import Draws
from .group_correlations import Correlator, build_span_correlator

# An X up to this size is copied in full: a column that is in no draw still helps to predict the
# missing values of a new row.
MAX_FULL_COPY_ELEMENTS = 2**18


def raise_rows_required(operation: str) -> NoReturn:
    """Raise the ValueError for an `operation` on a result that was saved without its rows."""
    raise ValueError(
        f"{operation} requires the training rows, but this result was saved without them. Save the "
        "original fit with include_data=True (--include-data on the command line)."
    )


@dataclass(frozen=True, eq=False)
class TrainingData:
    """A private copy of the response and of the columns that the draws use.

    The `columns` argument of each method holds column indices of the full design matrix, all of
    which must be retained.

    Attributes:
        columns: The sorted indices of the retained columns.
        X: The retained columns. If `y` is None, any matrix whose Gram matrix equals that of the
            centred columns.
        y: The response, or None after a fit to summary statistics.
        weights: The precision weights, or None.
        row_inputs: The offset, trials, censoring and clusters.
    """

    columns: np.ndarray
    X: np.ndarray
    y: np.ndarray | None = None
    weights: np.ndarray | None = None
    row_inputs: RowInputs[np.ndarray] = NO_ROW_INPUTS

    @classmethod
    def from_draws(
        cls,
        draws: Draws,
        X: np.ndarray,
        y: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        row_inputs: RowInputs[np.ndarray] = NO_ROW_INPUTS,
    ) -> TrainingData:
        """Copy the used columns of X, or all if X is small or copying is cheaper than searching."""
        y, weights = (None if vector is None else vector.copy() for vector in (y, weights))
        if X.size <= max(draws.index.size, MAX_FULL_COPY_ELEMENTS):
            return cls(np.arange(draws.p), X.copy(), y, weights, row_inputs)
        columns = draws.used_columns
        # `take` is faster on a C-contiguous matrix, but first copies any other matrix in full.
        retained_X = X.take(columns, axis=1) if X.flags.c_contiguous else X[:, columns]
        return cls(columns, retained_X, y, weights, row_inputs)

    @property
    def has_response(self) -> bool:
        """Whether X and y are observations, as opposed to summary statistics."""
        return self.y is not None

    @property
    def is_weighted(self) -> bool:
        """Whether the fit had precision weights."""
        return self.weights is not None

    def get_rows(self, operation: str) -> TrainingData:
        """Return `self`. `TrainingAggregates.get_rows` raises an error that names `operation`."""
        return self

    def compute_std(self, columns: np.ndarray, n: int) -> np.ndarray:
        """Return the unweighted standard deviations of `columns`; NaN for an incomplete column."""
        std = np.empty(len(columns))
        for block in split_into_blocks(len(columns), len(self.X)):
            values = self.get_columns(columns[block]).astype(np.float64)
            if self.has_response:  # summary statistics are already centred
                values -= values.mean(axis=0)
            std[block] = np.linalg.norm(values, axis=0) / np.sqrt(n)
        return std

    def find_single_row_columns(self, schema: Schema) -> np.ndarray:
        """Return a mask of the retained columns that are constant except in exactly one row.

        The mask includes all dummies of a factor whose reference level occurs in exactly one row.
        """
        X = self.X
        if not self.has_response:
            return np.zeros(len(self.columns), bool)
        is_single_row = np.count_nonzero(np.fmin.reduce(X) < X, axis=0) == 1
        is_single_row |= np.count_nonzero(np.fmax.reduce(X) > X, axis=0) == 1
        for dummies in schema.factors:
            is_dummy = np.isin(self.columns, dummies)
            is_single_row[is_dummy] |= np.count_nonzero(X[:, is_dummy].sum(axis=1) == 0) == 1
        return is_single_row

    def build_correlator(
        self, columns: np.ndarray, groups: ColumnGroups | None, dtype: DTypeLike = np.float64
    ) -> Correlator:
        """Return the `Correlator` of `columns`, or of their groups, which computes in `dtype`."""
        if groups is None:
            unit_vectors = self.compute_unit_vectors(columns, dtype)
            return lambda first, second: np.abs(unit_vectors[first] @ unit_vectors[second].T)
        leads = groups.lead_indices[self.columns]
        spans = [self.compute_unit_vectors(self.columns[leads == lead]) for lead in columns]
        return build_span_correlator(spans, dtype)

    def get_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return a copy of `columns`, with shape (len(X), len(columns))."""
        return self.X[:, np.searchsorted(self.columns, columns)]

    def compute_unit_vectors(
        self, columns: np.ndarray, dtype: DTypeLike = np.float64
    ) -> np.ndarray:
        """Return (len(columns), len(X)) unit vectors whose inner products are the correlations.

        The correlations use the fit's weights. A missing value is replaced by its column's mean.
        """
        unit_vectors = np.empty((len(columns), len(self.X)), dtype)
        for block in split_into_blocks(len(columns), len(self.X)):
            Z = self.get_columns(columns[block]).T.astype(np.float64)
            if self.y is not None:
                self._center_in_place(Z)
            norm = np.sqrt(np.einsum("ij,ij->i", Z, Z))
            np.divide(Z, np.where(norm > 0, norm, 1)[:, None], out=unit_vectors[block])
        return unit_vectors

    def _center_in_place(self, Z: np.ndarray) -> None:
        """Subtract the weighted mean from each row of Z, then multiply by `sqrt(weights)`."""
        weights = np.ones(len(self.X)) if self.weights is None else self.weights
        is_missing = np.isnan(Z)
        if is_missing.any():
            Z[is_missing] = 0
            Z -= (Z @ weights / (~is_missing @ weights))[:, None]
            Z[is_missing] = 0
        else:
            Z -= (Z @ weights / weights.sum())[:, None]
        if self.weights is not None:
            Z *= np.sqrt(weights)
