"""Locate the missing values of a data set, and classify its incomplete columns."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ..data.dataset import Dataset

MAX_MISSING_VALUES = 2**22  # each chain stores every missing value
MAX_LOGIT_COUNT = 2**23  # each chain draws a Polya-Gamma variable per entry of an incomplete dummy


class MissingIndices(NamedTuple):
    """The missing entries of X, ordered by column and then by row.

    Constant columns are omitted, because they never enter a model.
    """

    rows: Int[np.ndarray, " value"]
    columns: Int[np.ndarray, " value"]
    continuous_columns: Int[np.ndarray, " continuous"]  # the incomplete columns modelled as normal
    factor_columns: list[
        np.ndarray
    ]  # the dummies of each incomplete binary or categorical variable

    @property
    def dummy_columns(self) -> Int[np.ndarray, " dummy"]:
        """The concatenation of `factor_columns`."""
        return np.concatenate([np.empty(0, np.intp), *self.factor_columns])


def is_two_valued(values: Float[np.ndarray, "n column"]) -> Bool[np.ndarray, " column"]:
    """Return whether each column has no observed value between its minimum and its maximum."""
    is_extreme = (values == np.fmin.reduce(values)) | (values == np.fmax.reduce(values))
    return (np.isnan(values) | is_extreme).all(axis=0)


def find_missing_indices(
    dataset: Dataset, continuous_columns: Int[np.ndarray, " continuous"] | tuple[()] = ()
) -> MissingIndices:
    """Return the missing entries of `dataset`.

    A column with two observed values is binary, unless it is in `continuous_columns`.
    """
    columns = np.flatnonzero(dataset.incomplete & ~dataset.constant)
    values = dataset.X[:, columns]
    missing_mask = np.isnan(values)
    binary_columns = np.setdiff1d(columns[is_two_valued(values)], continuous_columns)
    factors = [np.intersect1d(dummies, binary_columns) for dummies in dataset.schema.factors]
    factors = [dummies for dummies in factors if len(dummies)]
    standalone_columns = np.setdiff1d(
        binary_columns, np.concatenate([binary_columns[:0], *factors])
    )
    factors += list(standalone_columns[:, None])
    _check_count("missing values", int(np.count_nonzero(missing_mask)), MAX_MISSING_VALUES)
    _check_count(
        "entries in incomplete binary or categorical columns",
        len(binary_columns) * dataset.n,
        MAX_LOGIT_COUNT,
    )
    column_index, rows = np.nonzero(missing_mask.T)
    return MissingIndices(
        rows, columns[column_index], np.setdiff1d(columns, binary_columns), factors
    )


def _check_count(description: str, count: int, max_count: int) -> None:
    if count > max_count:
        raise ValueError(
            f"X must have at most {max_count:,} {description}, got {count:,}. Fit fewer columns "
            "at a time, or impute the least relevant columns before the fit."
        )
