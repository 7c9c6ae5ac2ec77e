"""The design matrix of the theory: centred columns of unit norm, computed on demand."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..data.arrays import format_list, to_array_or_pandas
from ..data.dataset import prepare_covariates
from ..posterior.training import split_into_blocks
from .operation_budget import estimate_product_cost

MAX_GRAM_COLUMNS = 5120
"""No Gram matrix is formed, and no search is run, on more columns than this (200 MiB)."""


class NormalizedColumns:
    """The non-constant columns of X, centred and scaled to norm 1.

    Their inner products are the entries of the paper's X'X / n. Methods use local indices, from 0
    to `count` - 1, which `original_indices` maps to the columns of X.
    """

    def __init__(self, X: object) -> None:
        table = to_array_or_pandas(X, "X")
        if len(table) < 2:
            raise ValueError(f"X must have at least 2 rows to be centred, got {len(table)}.")
        self.dataset = dataset = prepare_covariates(X)
        if dataset.incomplete.any():
            names = format_list(dataset.schema.names[j] for j in np.flatnonzero(dataset.incomplete))
            raise ValueError(
                f"X must be complete for the theory to apply, got missing values in {names}. "
                "Pass the complete X, or its complete rows."
            )
        self.original_indices = np.flatnonzero(~dataset.constant)
        self.n, self.count = dataset.n, len(self.original_indices)
        if not self.count:
            raise ValueError(f"X must have a non-constant column, got {dataset.p} constant ones.")

    def to_local_indices(self, support: np.ndarray) -> np.ndarray:
        """Return the local indices of the true model, which must have no constant column."""
        for j in support[self.dataset.constant[support]]:
            raise ValueError(
                f"Column {self.dataset.schema.names[j]!r} is constant, so it cannot be in the true "
                "model: the intercept absorbs its effect. Remove it from the true model."
            )
        return np.searchsorted(self.original_indices, support)

    def take(self, indices: np.ndarray | slice) -> np.ndarray:
        """Return the columns at these local indices, (n, k)."""
        Z = self.dataset.standardize_columns(self.original_indices[indices])
        Z /= np.sqrt(self.n)
        return Z

    def iterate_blocks(self) -> Iterator[np.ndarray]:
        """Yield all columns in consecutive blocks of bounded memory, each (n, k)."""
        for block in split_into_blocks(self.count, self.n):
            yield self.take(block)

    def compute_inner_products(self, vectors: np.ndarray) -> np.ndarray:
        """Return the inner products of (n, k) vectors with every column, (k, count)."""
        return np.concatenate([vectors.T @ Z for Z in self.iterate_blocks()], axis=1)

    def combine_columns(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the linear combination, (n,), for one coefficient per column of X, (p,)."""
        local_coefficients = coefficients[self.original_indices]
        nonzero, total = np.flatnonzero(local_coefficients), np.zeros(self.n)
        for block in split_into_blocks(len(nonzero), self.n):
            total += self.take(nonzero[block]) @ local_coefficients[nonzero[block]]
        return total

    def select_search_pool(self, reference_indices: np.ndarray) -> np.ndarray:
        """Return the sorted local indices to search.

        These are all columns or, above `MAX_GRAM_COLUMNS`, the reference columns and the columns
        most correlated with them.
        """
        if self.count <= MAX_GRAM_COLUMNS:
            return np.arange(self.count)
        references = self.take(reference_indices)
        max_correlations = np.concatenate(
            [np.abs(references.T @ Z).max(axis=0) for Z in self.iterate_blocks()]
        )
        most_correlated = np.argpartition(-max_correlations, MAX_GRAM_COLUMNS)[:MAX_GRAM_COLUMNS]
        return np.union1d(most_correlated, reference_indices)

    @cached_property
    def gram(self) -> np.ndarray:
        """The Gram matrix, (count, count). The caller must charge `gram_cost` first."""
        Z = self.take(slice(None))
        return Z.T @ Z

    @property
    def gram_cost(self) -> float:
        """The operations that `gram` needs: 0 if it is cached, and infinite if it is too large."""
        if "gram" in vars(self):
            return 0.0
        if self.count > MAX_GRAM_COLUMNS:
            return np.inf
        return estimate_product_cost(self.count, self.n, self.count) / 2 + 3 * self.count**2
