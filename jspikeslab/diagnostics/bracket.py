"""Lower and upper bounds on a minimum that is NP-hard to compute."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

EIGENVALUE_TOLERANCE = 1e-10
"""Smaller eigenvalues count as zero, and closer bounds as equal. Gram diagonals are 1."""


@dataclass(frozen=True, eq=False, repr=False)
class Bracket:
    """A proved lower bound on an eigenvalue, and an upper bound that a witness attains.

    Attributes:
        lower: A lower bound on the value of every admissible model or vector.
        upper: The value of the witness.
        witness: The sorted column indices of a model; for `mrev`, a unit vector of coefficients on
            the standardised columns.
        proof: The name of the method that proved `lower`.
    """

    lower: float
    upper: float
    witness: np.ndarray
    proof: str

    @property
    def exact(self) -> bool:
        """Whether the two bounds are equal."""
        return self.lower == self.upper

    def __repr__(self) -> str:
        value = f"{self.upper:.6g}" if self.exact else f"{self.lower:.6g} to {self.upper:.6g}"
        return f"Bracket({value}, exact={self.exact}, proof={self.proof!r})"


class Bounds:
    """The mutable form of a `Bracket`, which each method narrows."""

    def __init__(self) -> None:
        self.lower, self.upper = 0.0, np.inf
        self.witness = np.empty(0, np.intp)
        self.proof = "non-negativity"

    @property
    def is_tight(self) -> bool:
        """Whether the bounds are within `EIGENVALUE_TOLERANCE` of each other."""
        return self.upper - self.lower <= EIGENVALUE_TOLERANCE

    def update_lower(self, bound: float, proof: str) -> None:
        """Record a proved lower bound if it exceeds the current one."""
        if bound > max(self.lower, EIGENVALUE_TOLERANCE):
            self.lower, self.proof = float(bound), proof

    def update_upper(self, value: float, witness: np.ndarray) -> None:
        """Record the value that `witness` attains if it is below the current upper bound."""
        if value < self.upper:
            self.upper = float(value) if value > EIGENVALUE_TOLERANCE else 0.0
            self.witness = witness

    def to_bracket(self, witness: np.ndarray) -> Bracket:
        """Return the result. `witness` is `self.witness` in the column indices of the user's X."""
        return Bracket(self.upper if self.is_tight else self.lower, self.upper, witness, self.proof)
