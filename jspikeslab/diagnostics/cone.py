"""The cone of approximately sparse vectors over which MREV is a minimum."""

from __future__ import annotations

import numpy as np

from .bracket import Bounds
from .columns import NormalizedColumns

BOUNDARY_RTOL = 1e-9  # a smaller relative violation of the cone constraint is rounding error
NORMAL_EIGENVALUE = 2.0  # exceeds every relevant smallest eigenvalue, as the Gram diagonal is 1


class ConeProblem(Bounds):
    """Minimise b'Gb over unit vectors whose tail is at most `alpha` times their head, in l1 norm.

    The head of a vector is its t entries of largest magnitude, and its tail is the other entries.
    """

    def __init__(self, columns: NormalizedColumns, t: int, alpha: float) -> None:
        super().__init__()
        self.columns, self.t = columns, min(t, columns.count)
        self.alpha = min(alpha, columns.count / self.t - 1)  # this cone contains every vector

    @property
    def max_squared_l1_norm(self) -> float:
        """The maximum over unit vectors in the cone, attained by a constant head and tail."""
        tail_size = max(self.columns.count - self.t, 1)
        return (1 + self.alpha) ** 2 / (1 / self.t + self.alpha**2 / tail_size)

    def compute_tail_ratio(self, vectors: np.ndarray) -> np.ndarray:
        """Return the l1 norm of each vector's tail divided by that of its head."""
        magnitudes = np.sort(np.abs(vectors), axis=-1)
        return magnitudes[..., : -self.t].sum(axis=-1) / magnitudes[..., -self.t :].sum(axis=-1)

    def find_head_indices(self, vector: np.ndarray) -> np.ndarray:
        """Return the indices of the t entries of largest magnitude."""
        return np.argsort(-np.abs(vector))[: self.t]

    def try_candidate(self, indices: np.ndarray, vector: np.ndarray) -> None:
        """Shrink the tail of `vector` into the cone, and update the upper bound with the result.

        `vector` holds the coefficients of the columns at `indices`.
        """
        tail_ratio = self.compute_tail_ratio(vector)
        if tail_ratio > self.alpha:
            shrinkage = np.full(len(vector), self.alpha / tail_ratio)
            shrinkage[self.find_head_indices(vector)] = 1
            vector = vector * shrinkage
        witness = np.zeros(self.columns.count)
        witness[indices] = vector / np.linalg.norm(vector)
        self.update_upper(np.square(self.columns.take(indices) @ witness[indices]).sum(), witness)

    def try_best_candidate(
        self, indices: np.ndarray, eigenvalues: np.ndarray, eigenvectors: np.ndarray
    ) -> None:
        """Try the row of `eigenvectors` with the smallest eigenvalue among those in the cone."""
        is_in_cone = self.compute_tail_ratio(eigenvectors) <= self.alpha * (1 + BOUNDARY_RTOL)
        eigenvalues = np.where(is_in_cone, eigenvalues, np.inf)
        if eigenvalues.min() < self.upper:
            self.try_candidate(indices, eigenvectors[eigenvalues.argmin()])


def restrict_to_hyperplanes(gram: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return `gram` projected orthogonally to each normal, (..., k, k).

    The normal becomes an eigenvector with `NORMAL_EIGENVALUE`, so the smallest eigenpair of the
    result minimises b'Gb on the hyperplane.
    """
    unit_normal = normals / np.linalg.norm(normals, axis=-1, keepdims=True)
    image = unit_normal @ gram
    quadratic_form = (image * unit_normal).sum(axis=-1, keepdims=True)
    update_vector = (quadratic_form + NORMAL_EIGENVALUE) / 2 * unit_normal - image
    update = unit_normal[..., :, None] * update_vector[..., None, :]
    return gram + update + update.swapaxes(-1, -2)
