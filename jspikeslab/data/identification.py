"""Find the columns whose effects are confounded with those of the `always` columns."""

from collections.abc import Callable

import numpy as np

from ..core.blocks import split_into_blocks
from .arrays import format_list
from .moments import BLOCK_ELEMENTS
from .schema import Schema

COLLINEARITY_TOLERANCE = 1e-8
"""A column is collinear with others if its residual variance fraction, 1 - R^2, is below this."""

SCREENING_ROW_COUNT = 64  # in addition to one row per column of the basis


def find_spanned_columns(
    read_block: Callable[[slice, np.ndarray], np.ndarray],
    basis: np.ndarray,
    candidates: np.ndarray,
    sum_of_squares: float,
) -> np.ndarray:
    """Return the `candidates` that are linear combinations of the columns of `basis`, (n, k).

    Args:
        read_block: Maps a slice of rows and column indices to that standardised submatrix.
        basis: The spanning columns.
        candidates: The indices of the columns to test.
        sum_of_squares: The sum of squares of a standardised column.
    """
    # The RSS on the first rows is a lower bound on the RSS, and excludes most columns cheaply.
    for rows in (slice(basis.shape[1] + SCREENING_ROW_COUNT), slice(None)):
        Q = np.linalg.qr(basis[rows])[0]
        is_spanned = np.zeros(len(candidates), bool)
        for block in split_into_blocks(len(candidates), len(Q), BLOCK_ELEMENTS):
            Z = read_block(rows, candidates[block])
            rss = np.square(Z - Q @ (Q.T @ Z)).sum(axis=0)
            is_spanned[block] = rss < COLLINEARITY_TOLERANCE * sum_of_squares
        candidates = candidates[is_spanned]
    return candidates


def collect_identification_warnings(unidentified: np.ndarray, schema: Schema) -> list[Warning]:
    """Return a warning that names the columns `unidentified`, if there are any."""
    if not len(unidentified):
        return []
    names = format_list(schema.names[j] for j in unidentified)
    return [
        UserWarning(
            f"The effect of {names} is not identified: each is a linear combination of the always "
            "columns, as a treatment is if it is constant within the levels of an always factor. "
            "It is excluded from every model, which is not evidence against an effect. Drop it, or "
            "remove the columns that determine it from always."
        )
    ]
