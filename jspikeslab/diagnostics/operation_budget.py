"""A limit on computation that counts operations, so that no result depends on elapsed time."""

from __future__ import annotations

from ..core.validation import validate_real

DEFAULT_MAX_OPERATIONS = 1e10
"""One operation is about one pass over one array element, or a nanosecond on one CPU core."""

CALL_COST = 2e3
"""The overhead of one NumPy call, in operations."""


def estimate_product_cost(row_count: int, inner_size: int, column_count: int) -> float:
    """Return the operations of a (row_count, inner_size) by (inner_size, column_count) product."""
    arithmetic_cost = row_count * inner_size * column_count / 20
    return arithmetic_cost + inner_size * (row_count + column_count) / 4 + CALL_COST


def estimate_eigh_cost(size: int) -> float:
    """Return the operations of the eigendecomposition of a symmetric (size, size) matrix."""
    return size**3 / 12 + 80 * size**2


class OperationBudget:
    """A count of remaining operations. A charge to a budget is also a charge to its parent."""

    def __init__(self, max_operations: float, parent: OperationBudget | None = None) -> None:
        self.remaining, self._parent = max_operations, parent

    @classmethod
    def from_work(cls, work: float) -> OperationBudget:
        """Validate the public keyword `work`, and return a budget of that many operations."""
        return cls(validate_real("work", work, ">= 0", lambda value: value >= 0))

    def allocate_fraction(
        self, fraction: float, max_operations: float = float("inf")
    ) -> OperationBudget:
        """Return a child budget of `fraction` of the remaining operations, up to a maximum."""
        return OperationBudget(min(fraction * self.remaining, max_operations), self)

    def charge(self, cost: float) -> None:
        """Subtract `cost`, even if it exceeds the remaining operations."""
        self.remaining -= cost
        if self._parent is not None:
            self._parent.charge(cost)

    def try_charge(self, cost: float) -> bool:
        """Subtract `cost` if enough operations remain, and return whether it was subtracted."""
        if cost > self.remaining:
            return False
        self.charge(cost)
        return True
