"""Convert the coefficients of standardised columns to the user's units."""

from typing import NamedTuple

import numpy as np

from ..core.array_types import ArrayT


class Standardization(NamedTuple):
    """The centres and scales of X and y, as NumPy or JAX arrays, with a leading axis in a batch."""

    center: np.ndarray  # (p,)
    scale: np.ndarray  # (p,)
    y_mean: np.ndarray | float
    y_std: np.ndarray  # NaN for a binary response
    total_weight: np.ndarray | float  # of the rows; inf if the model has no intercept


def to_user_units(
    standardization: Standardization,
    beta: ArrayT,
    intercept: ArrayT | float,
    indices: ArrayT | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Convert coefficients, (..., k), and intercepts of the centred response, (...).

    The coefficients belong to the columns `indices`, where p or more is padding and gives 0.
    Without `indices` they belong to all columns in order, and any padding is dropped.

    Examples:
        >>> center, scale = np.array([10.0, 0]), np.array([2.0, 1])
        >>> standardization = Standardization(center, scale, 5.0, 1.0, 100)
        >>> beta, indices = np.array([4.0, 9]), np.array([0, 2])
        >>> beta, intercept = to_user_units(standardization, beta, 0.0, indices)
        >>> beta.tolist(), float(intercept)
        ([2.0, 0.0], -15.0)
    """
    xp, p = beta.__array_namespace__(), len(standardization.scale)
    center, scale = map(xp.asarray, standardization[:2])
    if indices is None:
        beta = beta[..., :p] / scale
    else:
        columns = xp.minimum(indices, p - 1)
        beta, center = xp.where(indices < p, beta / scale[columns], 0), center[columns]
    return beta, standardization.y_mean + intercept - xp.vecdot(beta, center)
