"""The subset selection problem of which MSEV, MNEV and MUEV are special cases."""

from __future__ import annotations

import numpy as np

from .bracket import EIGENVALUE_TOLERANCE, Bounds
from .columns import NormalizedColumns


class SubsetProblem(Bounds):
    """Minimise the smallest Gram eigenvalue of `base` plus at most `max_added` other columns.

    If `requires_full_rank`, the added columns must have full rank among themselves. The witness
    holds the local indices of the added columns.
    """

    def __init__(
        self, columns: NormalizedColumns, t: int, base: np.ndarray, requires_full_rank: bool
    ) -> None:
        super().__init__()
        self.columns, self.base, self.requires_full_rank = columns, base, requires_full_rank
        # Centred columns have rank n - 1 at most, so more than n of them cannot lower the minimum.
        self.max_added = min(min(t, columns.count) - len(base), columns.n - requires_full_rank)

    def compute_min_eigenvalues(self, grams: np.ndarray) -> np.ndarray:
        """Return the smallest eigenvalue of each Gram matrix, or infinity if it is inadmissible.

        `grams` has shape (batch, k, k), with the base columns first.
        """
        min_eigenvalues = np.linalg.eigvalsh(grams)[:, 0]
        singular, s = np.flatnonzero(min_eigenvalues <= EIGENVALUE_TOLERANCE), len(self.base)
        if self.requires_full_rank and singular.size and grams.shape[1] > s:
            added_min_eigenvalues = np.linalg.eigvalsh(grams[singular, s:, s:])[:, 0]
            min_eigenvalues[singular[added_min_eigenvalues <= EIGENVALUE_TOLERANCE]] = np.inf
        return min_eigenvalues

    def try_candidate(self, added_indices: np.ndarray) -> float:
        """Return the objective of `base` plus these columns, and update the upper bound with it."""
        Z = self.columns.take(np.concatenate([self.base, added_indices]))
        value = float(self.compute_min_eigenvalues((Z.T @ Z)[None])[0])
        self.update_upper(value, added_indices)
        return value
