"""Checks, made before fitting, that a data set has a unique unpenalised estimate."""

import numpy as np

from ..data.dataset import COLLINEARITY_TOLERANCE, Dataset

MIN_EXCESS_ROWS = 3
"""An unpenalised estimate requires this many more rows than columns."""


def describe_nonidentifiability(dataset: Dataset, columns: np.ndarray) -> str | None:
    """Return why `columns` have no unique unpenalised estimate, or None if no cause is found."""
    if len(columns) > dataset.n - MIN_EXCESS_ROWS:
        return f"p = {len(columns)} columns are too many for n = {dataset.n} rows"
    Z = dataset.standardize_columns(columns)
    if cause := _describe_insufficient_observations(Z, [dataset.schema.names[j] for j in columns]):
        return cause
    pivots = np.diag(np.linalg.qr(np.nan_to_num(Z), mode="r"))
    dependent_columns = columns[pivots**2 < COLLINEARITY_TOLERANCE * dataset.n]
    if len(dependent_columns):
        name = dataset.schema.names[dependent_columns[0]]
        return f"column {name!r} is collinear with the preceding columns"
    return None


def _describe_insufficient_observations(Z: np.ndarray, names: list[str]) -> str | None:
    """Name a column or a pair that is observed too rarely for a meaningful maximum, if any."""
    (n, p), is_missing = Z.shape, np.isnan(Z)
    incomplete = np.flatnonzero(is_missing.any(axis=0))
    if not len(incomplete):
        return None
    observed = 1.0 - is_missing[:, incomplete]
    pair_counts = observed.T @ observed
    row_counts = pair_counts.diagonal()
    # With few observed rows, EM imputes a mostly missing column so that it explains y.
    min_row_count = max(p + MIN_EXCESS_ROWS, min(2 * p, n // 2))
    if row_counts.min() < min_row_count:
        return (
            f"column {names[incomplete[row_counts.argmin()]]!r} is observed in "
            f"{int(row_counts.min())} rows, and p = {p} requires {min_row_count}"
        )
    if not pair_counts.all():
        first, second = (names[j] for j in incomplete[np.argwhere(pair_counts == 0)[0]])
        return f"columns {first!r} and {second!r} are never observed in the same row"
    return None
