"""The centre and scale of each column, in float64, without a float copy of the matrix."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.array_types import AnyArray, ArrayT
from ..core.blocks import split_into_blocks

CONSTANT_ULPS = 4
"""A column is constant when its range is within this many rounding errors of its values."""

BLOCK_ELEMENTS = 2**17
MIN_BLOCK_COLUMNS = 16


class Moments(NamedTuple):
    """The weighted mean and standard deviation of each column's observed values, each (p,)."""

    center: np.ndarray
    scale: np.ndarray
    constant: np.ndarray  # whether the column is constant up to rounding error
    incomplete: np.ndarray  # whether the column has missing values


def is_constant(low: ArrayT, high: ArrayT, eps: np.ndarray | float) -> ArrayT:
    """Return whether `low` and `high` are equal up to the relative rounding error `eps`.

    Examples:
        >>> bool(is_constant(np.float64(0.3), np.float64(0.1 + 0.2), 2.0**-52))
        True
    """
    tolerance = CONSTANT_ULPS * eps
    return (high - low <= tolerance * abs(low)) | (high - low <= tolerance * abs(high))


def compute_moments(
    X: ArrayT, row_weights: ArrayT, eps: np.ndarray | float, has_missing: bool = False
) -> Moments:
    """Return the column moments of a floating-point NumPy or JAX matrix; NumPy's is overwritten.

    `row_weights` must sum to 1, and `has_missing=True` requires NumPy input. A column's centre is
    non-finite if its range is non-finite, or if it contains NaN and `has_missing` is false.
    """
    xp = X.__array_namespace__()
    low: ArrayT
    high: ArrayT
    low, high = (np.fmin.reduce(X), np.fmax.reduce(X)) if has_missing else (X.min(0), X.max(0))
    constant = is_constant(low, high, eps) | (high - low < xp.finfo(X.dtype).tiny)
    constant &= xp.isfinite(high - low)
    value_range = xp.where(constant, 1, high - low)
    is_observed = ~xp.isnan(X) if has_missing else None

    def compute_mean(values: ArrayT) -> ArrayT:
        if is_observed is None:
            return row_weights @ values
        return row_weights @ xp.where(is_observed, values, 0) / (row_weights @ is_observed)

    # Mapping each column to [0, 1] avoids cancellation from a large offset, and overflow.
    X -= low
    X *= 1 / value_range
    mean = compute_mean(X)
    X -= mean
    X *= X
    scale = xp.where(constant, 1, value_range * xp.sqrt(compute_mean(X)))
    incomplete = xp.zeros_like(constant) if is_observed is None else ~is_observed.all(0)
    return Moments(low + value_range * mean, scale, constant, incomplete)


def standardize_matrix(X: ArrayT, center: AnyArray, scale: AnyArray, constant: AnyArray) -> ArrayT:
    """Centre and scale the columns of a floating-point NumPy or JAX matrix. NumPy's is overwritten.

    Constant columns become 0.
    """
    X -= center
    X /= scale
    if isinstance(X, np.ndarray):
        X[:, constant] = 0
        return X
    return X * ~constant


def compute_column_moments(
    X: np.ndarray,
    weights: np.ndarray | None,
    eps: np.ndarray | float,
    raise_invalid_column: Callable[[int], None],
) -> Moments:
    """Return the moments of `X`, (n, p), converting one block of columns at a time to float64.

    `raise_invalid_column(j)` is called for the first column that is infinite or entirely missing.
    """
    n, p = X.shape
    row_weights = np.full(n, 1 / n) if weights is None else weights / weights.sum()
    eps, block_moments = np.broadcast_to(eps, p), []
    for columns in split_into_blocks(p, n, BLOCK_ELEMENTS, MIN_BLOCK_COLUMNS):
        block = X[:, columns].astype(np.float64, order="C")
        has_missing = X.dtype.kind == "f" and bool(np.isnan(block).any())
        with np.errstate(all="ignore"):
            block_moments.append(compute_moments(block, row_weights, eps[columns], has_missing))
    moments = Moments(*map(np.concatenate, zip(*block_moments, strict=True)))
    if not np.isfinite(moments.center).all():
        raise_invalid_column(int(np.argmin(np.isfinite(moments.center))))
    return moments
