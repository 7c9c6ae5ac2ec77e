"""Credible intervals for coefficients."""

import numpy as np

from ..core.blocks import split_into_blocks
from ..core.validation import validate_real
from .draws import Draws


def validate_probability(name: str, value: float) -> float:
    """Return `value` as a float, or raise ValueError if it is not in the open interval (0, 1)."""
    return validate_real(name, value, "in (0, 1)", lambda number: 0 < number < 1)


def compute_tail_probability(level: float) -> float:
    """Return the probability of each tail outside an equal-tailed interval of mass `level`."""
    return (1 - validate_probability("level", level)) / 2


def compute_coefficient_intervals(
    draws: Draws, columns: np.ndarray, level: float, unidentified_columns: np.ndarray
) -> np.ndarray:
    """Return equal-tailed intervals over all draws, zeros included, with shape (len(columns), 2).

    The bounds are order statistics, so a bound that falls in a point-mass spike is exactly 0. The
    bounds of `unidentified_columns` are NaN.
    """
    tail_count = int(compute_tail_probability(level) * (draws.count - 1))
    bounds = np.zeros((len(columns), 2))
    # A variable that is included in at most `tail_count` sparse draws has the interval [0, 0].
    candidates = np.arange(len(columns))
    if not draws.dense:
        candidates = np.flatnonzero(draws.inclusion_counts[columns] > tail_count)
    for block in split_into_blocks(len(candidates), draws.count):
        values = np.ascontiguousarray(draws.get_coefficients(columns[candidates[block]]).T)
        values.sort(axis=1)
        bounds[candidates[block]] = values[:, [tail_count, -1 - tail_count]]
    bounds[np.isin(columns, unidentified_columns)] = np.nan
    return bounds
