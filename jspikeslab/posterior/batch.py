"""The result of a batch of fits."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Protocol, overload

import numpy as np

from ..data.batches import FailedFit
from ..data.labels import Labels, match_labels
from .result import Posterior


class ResultBlock(Protocol):
    """The stacked estimates of several data sets, with a factory for each one's `Posterior`."""

    pip: np.ndarray
    pip_mcse: np.ndarray
    coef: np.ndarray
    sigma: np.ndarray
    converged: np.ndarray

    def get_posterior(self, position: int) -> Posterior: ...


BatchEntry = tuple[ResultBlock, int] | FailedFit  # a block and an index into it, or a failure


class PosteriorBatch(Sequence[Posterior | FailedFit]):
    """The results of `fit_many`: a sequence with a `Posterior` or a `FailedFit` per data set.

    The stacked attributes do not construct the items; each item is constructed on first access. A
    slice is another `PosteriorBatch`. A failed fit has NaN in the stacked arrays, and False in
    `converged`. `pip`, `pip_mcse` and `coef` raise ValueError if p differs between data sets, or if
    two data sets have the same column names in different orders.

    Examples:
        >>> batch = jss.fit_many(X, [y, -y])  # y = 2 x0 - x1 + noise
        >>> batch.coef[:, :2].round().tolist(), batch.converged.tolist()
        ([[2.0, -1.0], [-2.0, 1.0]], [True, True])
        >>> batch[1].select().tolist()
        [0, 1]
    """

    def __init__(
        self,
        entries: Sequence[BatchEntry],
        default_column_count: int = 0,
        column_labels: Sequence[Labels] = (),
    ) -> None:
        self._entries, self._default_column_count = entries, default_column_count
        self._column_labels = column_labels

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Posterior | FailedFit: ...
    @overload
    def __getitem__(self, index: slice) -> "PosteriorBatch": ...
    def __getitem__(self, index: int | slice) -> "Posterior | FailedFit | PosteriorBatch":
        if isinstance(index, slice):
            return PosteriorBatch(
                self._entries[index], self._default_column_count, self._column_labels
            )
        entry = self._entries[index]
        return entry if isinstance(entry, FailedFit) else entry[0].get_posterior(entry[1])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PosteriorBatch | list):
            return NotImplemented
        return len(self) == len(other) and list(self) == list(other)

    def __repr__(self) -> str:
        failed_count = sum(isinstance(entry, FailedFit) for entry in self._entries)
        return (
            f"PosteriorBatch({len(self)} data sets: {self.converged.sum()} converged, "
            f"{failed_count} failed)"
        )

    @cached_property
    def pip(self) -> np.ndarray:
        """The posterior inclusion probabilities, with shape (batch, p)."""
        return self._stack_vectors("pip")

    @cached_property
    def pip_mcse(self) -> np.ndarray:
        """The Monte Carlo standard errors of `pip`, with shape (batch, p)."""
        return self._stack_vectors("pip_mcse")

    @cached_property
    def coef(self) -> np.ndarray:
        """The posterior mean coefficients, with shape (batch, p)."""
        return self._stack_vectors("coef")

    @cached_property
    def sigma(self) -> np.ndarray:
        """The posterior mean noise standard deviations, with shape (batch,)."""
        return self._stack_attribute("sigma", np.full(len(self), np.nan))

    @cached_property
    def converged(self) -> np.ndarray:
        """Whether each fit reached `pip_tol`, with shape (batch,)."""
        return self._stack_attribute("converged", np.zeros(len(self), bool))

    def _stack_vectors(self, name: str) -> np.ndarray:
        column_counts = {
            entry[0].pip.shape[1] for entry in self._entries if isinstance(entry, tuple)
        }
        if len(column_counts) > 1:
            raise ValueError(
                f"{name} cannot be stacked, because p differs between the data sets: "
                f"{sorted(column_counts)}. Read it from each item, as in batch[0].{name}."
            )
        references: dict[frozenset[Hashable], Labels] = {}
        for labels in self._column_labels:
            reference = references.setdefault(frozenset(labels.values), labels)
            match_labels(labels, reference, allow_reorder=False)
        column_count = column_counts.pop() if column_counts else self._default_column_count
        return self._stack_attribute(name, np.full((len(self), column_count), np.nan))

    def _stack_attribute(self, name: str, stacked: np.ndarray) -> np.ndarray:
        """Write attribute `name` of each successful fit into its row of `stacked`."""
        for index, entry in enumerate(self._entries):
            if isinstance(entry, tuple):
                block, block_index = entry
                stacked[index] = getattr(block, name)[block_index]
        return stacked
