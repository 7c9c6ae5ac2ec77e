"""Posterior draws of the missing values of X."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..data.arrays import to_array_or_pandas
from ..data.schema import Schema

if TYPE_CHECKING:
    import pandas as pd


class Imputations(NamedTuple):
    """Posterior draws of the missing values, ordered by column and then by row.

    Attributes:
        rows: The row of each missing value, as an index into the X that was passed to the fit.
        columns: The column of each missing value. A factor has one column for each dummy.
        values: `values[d, k]` is entry `(rows[k], columns[k])` in draw d, in the units of the data.
    """

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class MissingCounts(NamedTuple):
    """Counts of missing values. The field names are keys in saved results."""

    columns: np.ndarray  # the incomplete columns
    cell_counts: np.ndarray  # the number of missing values in each
    row_count: np.ndarray  # the number of incomplete rows, a scalar


def count_missing(imputed: Imputations | None) -> MissingCounts:
    """Count the imputed values by column, and the rows that have any."""
    rows, columns = (np.empty(0, np.intp),) * 2 if imputed is None else imputed[:2]
    return MissingCounts(*np.unique(columns, return_counts=True), np.array(len(np.unique(rows))))


def fill_training_table(
    imputed: Imputations | None, schema: Schema, X: object, draw: int | None
) -> np.ndarray | pd.DataFrame:
    """Return a copy of the training table `X`, filled with one `draw` or the posterior mean."""
    encoded = schema.encode(X)
    filled = np.array(encoded, np.float64)
    if imputed is not None:
        rows, columns, values = imputed
        if rows.max() >= len(filled) or not np.isnan(filled[rows, columns]).all():
            is_present = rows < len(filled)
            match_count = np.isnan(filled[rows[is_present], columns[is_present]]).sum()
            raise ValueError(
                f"X must have the {len(rows)} missing values of the training table, got "
                f"{match_count} of them. Pass the training table with its rows in the same order; "
                "predict accepts new rows with missing values."
            )
        filled[rows, columns] = values.mean(axis=0) if draw is None else values[draw]
    table = to_array_or_pandas(X, "X")
    if isinstance(table, np.ndarray):
        return filled.reshape(table.shape)
    return _fill_frame(table, schema, filled, np.isnan(filled) != np.isnan(encoded))


def _fill_frame(
    table: pd.DataFrame | pd.Series, schema: Schema, filled: np.ndarray, is_imputed: np.ndarray
) -> pd.DataFrame:
    """Copy the imputed entries of the encoded matrix `filled` into a copy of `table`.

    A factor keeps its dtype and labels, and gets its most probable level. An incomplete numeric
    column becomes floating point.
    """
    import pandas as pd

    frame = pd.DataFrame(table).copy()
    index_by_name = {str(label).strip(): k for k, label in enumerate(frame.columns)}
    offsets, names = schema.column_offsets, schema.columns or schema.names
    has_all_names = all(name in index_by_name for name in names)
    for j in np.flatnonzero(is_imputed[:, offsets[:-1]].any(axis=0)):
        frame_index = index_by_name[names[j]] if has_all_names else j
        row_mask = is_imputed[:, offsets[j]]
        column, values = frame.iloc[:, frame_index].copy(), filled[:, offsets[j] : offsets[j + 1]]
        if names[j] in schema.levels:
            codes = np.column_stack([1 - values.sum(axis=1), values]).argmax(axis=1)
            observed_rows = np.flatnonzero(~row_mask & ~np.isnan(values[:, 0]))
            row_by_code = dict(zip(codes[observed_rows], observed_rows, strict=True))
            donor_rows = [row_by_code[code] for code in codes[row_mask]]
            column.iloc[row_mask] = column.iloc[donor_rows].to_numpy()
        else:
            column = pd.Series(values[:, 0], frame.index)
        frame.isetitem(frame_index, column)
    return frame
