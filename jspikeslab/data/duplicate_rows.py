"""Detect duplicate observations that would let a Gaussian model interpolate the noise."""

import numpy as np
from jaxtyping import Bool, Float

from .dataset import Dataset

MIN_DUPLICATE_FRACTION = 0.1
MAX_ROWS_PER_COLUMN = 4  # a taller table with few distinct rows is a replicated discrete design
MAX_LISTED_PAIRS = 5


def has_tied_responses(y: Float[np.ndarray, "*batch n"]) -> Bool[np.ndarray, "*batch"]:
    """Return whether `y` has enough ties that `check_duplicate_rows` could raise."""
    tie_count = np.count_nonzero(np.diff(np.sort(y)) == 0, axis=-1)
    return np.asarray(tie_count >= MIN_DUPLICATE_FRACTION * y.shape[-1])


def check_duplicate_rows(dataset: Dataset) -> None:
    """Raise ValueError if duplicate rows let the columns interpolate y, as in a wide bootstrap.

    Each duplicate counts as a residual degree of freedom, but has no independent noise. With about
    as many columns as distinct rows, the likelihood then favours a saturated model with sigma = 0.
    Replicates with different responses identify the noise variance, so they are always accepted.

    Examples:
        >>> from jspikeslab.data.dataset import prepare_dataset
        >>> dataset = prepare_dataset(X[[0, 1, 2, 0]], y[[0, 1, 2, 0]])
        >>> check_duplicate_rows(dataset)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: 1 of the 4 rows duplicate an earlier row in both X and y (row 3 = row 0)...
    """
    n, p = dataset.n, int(np.count_nonzero(~dataset.constant))
    if not dataset.family.has_noise_variance or not has_tied_responses(dataset.y):
        return
    first_index_by_row: dict[bytes, int] = {}
    original_index = np.empty(n, np.intp)
    for index, row in enumerate(dataset.X):
        original_index[index] = original = first_index_by_row.setdefault(row.tobytes(), index)
        if dataset.y[index] != dataset.y[original] or len(first_index_by_row) >= 2 * p:
            return
    distinct_count = len(first_index_by_row)
    is_replicated_design = p < distinct_count and n > MAX_ROWS_PER_COLUMN * p
    if is_replicated_design or n - distinct_count < MIN_DUPLICATE_FRACTION * n:
        return
    duplicates = np.flatnonzero(original_index != np.arange(n))
    pairs = [
        f"row {dataset.row_indices[index]} = row {dataset.row_indices[original_index[index]]}"
        for index in duplicates[:MAX_LISTED_PAIRS]
    ]
    listing = ", ".join(pairs + ["..."] * (len(duplicates) > MAX_LISTED_PAIRS))
    raise ValueError(
        f"{len(duplicates)} of the {n} rows duplicate an earlier row in both X and y ({listing}). "
        f"With p = {p} columns for {distinct_count} distinct rows, the fit would interpolate the "
        "noise. Drop the duplicate rows; to resample, draw rows without replacement."
    )
