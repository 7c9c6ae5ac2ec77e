"""SCAD and the adaptive lasso, as one family of piecewise quadratic penalties."""

from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from ..core.array_types import ArrayT
from ..core.pytrees import register_pytree

SCAD_A = 3.7
"""The SCAD penalty is constant beyond this multiple of lambda."""

EXCLUSION_RATE = 1e100
"""A rate that fixes a coefficient at zero. It is finite, because 0 times infinity is NaN."""

MIN_DENOMINATOR = 1e-100


@register_pytree
@dataclass(frozen=True, eq=False)
class Penalty(Generic[ArrayT]):
    """The penalty per row, as a function of |beta|.

    Its derivative is `rate` up to `knot`, and then decreases to 0 with slope `-concavity`.

    Examples:
        >>> penalty = build_scad_penalty(1.0)
        >>> penalty.compute_derivative(np.array([0.5, -2.35, 4.0])).round(3).tolist()
        [1.0, 0.5, 0.0]
    """

    rate: ArrayT
    knot: ArrayT
    concavity: ArrayT

    def compute_derivative(self, beta: ArrayT) -> ArrayT:
        """Return the derivative with respect to |beta|, from the right at zero."""
        decrease = self.concavity * (abs(beta) - self.knot).clip(min=0.0)
        return (self.rate - decrease).clip(min=0.0)

    def compute_second_derivative(self, beta: ArrayT) -> ArrayT:
        """Return the second derivative with respect to |beta|."""
        return -self.concavity * ((abs(beta) > self.knot) & (self.compute_derivative(beta) > 0))

    def compute_value(self, beta: np.ndarray) -> np.ndarray:
        """Return the penalty at `beta`."""
        saturation = self.knot + self.rate / np.maximum(self.concavity, MIN_DENOMINATOR)
        magnitude = np.minimum(abs(beta), saturation)
        excess = np.maximum(magnitude - self.knot, 0.0)
        return self.rate * magnitude - self.concavity / 2 * excess**2


ZERO_PENALTY: Penalty[np.ndarray] = Penalty(*np.zeros(3))


def build_scad_penalty(lam: np.ndarray | float, scale: float = 1.0) -> Penalty[np.ndarray]:
    """Return the SCAD penalty on beta / scale."""
    return Penalty(*map(np.asarray, (lam / scale, lam * scale, 1 / ((SCAD_A - 1) * scale**2))))


def build_adaptive_lasso_penalty(
    lam: np.ndarray | float, unpenalized_beta: np.ndarray
) -> Penalty[np.ndarray]:
    """Return the penalty lam |beta| / |unpenalized_beta|."""
    return replace(ZERO_PENALTY, rate=lam / np.maximum(abs(unpenalized_beta), MIN_DENOMINATOR))


def restrict_penalty(
    penalty: Penalty[np.ndarray], forced_mask: np.ndarray, excluded_mask: np.ndarray
) -> Penalty[np.ndarray]:
    """Return `penalty` with rate 0 in `forced_mask` and `EXCLUSION_RATE` in `excluded_mask`.

    The result's arrays are broadcast to one shape.
    """
    rate = np.where(forced_mask, 0.0, np.where(excluded_mask, EXCLUSION_RATE, penalty.rate))
    return Penalty(*np.broadcast_arrays(rate, penalty.knot, penalty.concavity))
