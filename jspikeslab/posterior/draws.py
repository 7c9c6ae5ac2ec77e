"""Sparse storage of posterior draws, whose cost scales with the model size instead of p."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..data.groups import ColumnGroups

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

MAX_DENSE_BYTES = 2**32
SELECT_VARIABLES_HINT = (
    "Pass variables= to select a subset, such as np.flatnonzero(post.pip > 0.01)."
)


@dataclass(frozen=True, eq=False, repr=False)
class Draws:
    """Unweighted draws from several chains.

    A flat draw index runs over the chains in order: `chain * shape[1] + draw`.

    Attributes:
        p: The number of variables.
        index: The indices of the included columns, unordered and padded with p, with shape
            (chain, draw, capacity).
        beta: The coefficients in the units of the data, aligned with `index`. If `dense`, the
            shape is (chain, draw, p).
        intercept: The intercepts, with shape (chain, draw).
        sigma2: The noise variances, with shape (chain, draw).
        dense: Whether excluded variables have coefficients too, as under a continuous spike.
        extras: Further parameters by name, such as "dispersion", with shape (chain, draw, ...).
        groups: The groups of columns that were selected together, or None. `index` omits a column
            that is a linear combination of earlier ones in its group.
    """

    p: int
    index: np.ndarray
    beta: np.ndarray
    intercept: np.ndarray
    sigma2: np.ndarray
    dense: bool = False
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    groups: ColumnGroups | None = None

    def __repr__(self) -> str:
        return f"Draws({self.shape[0]} chains of {self.shape[1]}, p={self.p})"

    def __getstate__(self) -> dict[str, object]:
        """Return the fields without the cached properties."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chains and the number of draws per chain."""
        return self.index.shape[0], self.index.shape[1]

    @property
    def count(self) -> int:
        """The total number of draws."""
        return self.shape[0] * self.shape[1]

    @property
    def scalar_extra_names(self) -> list[str]:
        """The names of the `extras` that have one value in each draw."""
        return [name for name, values in self.extras.items() if values.ndim == 2]

    @property
    def flat_index(self) -> np.ndarray:
        """`index` with shape (count, capacity)."""
        return self.index.reshape(self.count, self.index.shape[2])

    @cached_property
    def size(self) -> np.ndarray:
        """The number of columns in each draw, with shape (chain, draw)."""
        return np.count_nonzero(self.index < self.p, axis=2)

    @property
    def lead_indices(self) -> np.ndarray:
        """The column that represents each column's group, (p,); without groups, itself."""
        return np.arange(self.p) if self.groups is None else self.groups.lead_indices

    @property
    def is_lead(self) -> np.ndarray:
        """Whether each column represents its group, (p,)."""
        return self.lead_indices == np.arange(self.p)

    @property
    def by_group(self) -> Draws:
        """The draws in which each included group has only its lead column."""
        return self if self.groups is None else self._lead_draws

    @cached_property
    def _lead_draws(self) -> Draws:
        is_lead = np.append(self.is_lead, False)
        return replace(self, index=np.where(is_lead[self.index], self.index, self.p), groups=None)

    def expand_groups(self, columns: np.ndarray) -> np.ndarray:
        """Return the columns of the groups of `columns`, in that order."""
        return columns if self.groups is None else self.groups.expand_columns(columns)

    @cached_property
    def used_columns(self) -> np.ndarray:
        """The sorted indices of the columns that have a coefficient in at least one draw."""
        if self.dense:
            return np.arange(self.p)
        is_used = np.zeros(self.p + 1, bool)
        is_used[self.index] = True
        return np.flatnonzero(is_used[:-1])

    @cached_property
    def csr_matrix(self) -> csr_array:
        """A (count, p) matrix with one entry per inclusion: the coefficient, or 1 if `dense`."""
        from scipy.sparse import csr_array

        entries = np.flatnonzero(self.index < self.p)
        values = np.ones(len(entries)) if self.dense else self.beta.take(entries).astype(np.float64)
        offsets = np.concatenate([[0], np.cumsum(self.size)])
        return csr_array((values, self.index.take(entries), offsets), shape=(self.count, self.p))

    @cached_property
    def csc_matrix(self) -> csc_array:
        """`csr_matrix` in compressed sparse column format."""
        return self.csr_matrix.tocsc()

    @property
    def inclusion_counts(self) -> np.ndarray:
        """The number of draws that include each variable, with shape (p,)."""
        return np.diff(self.csc_matrix.indptr)

    def find_including_draws(self, column: int) -> np.ndarray:
        """Return the flat indices of the draws that include `column`."""
        matrix = self.csc_matrix
        return matrix.indices[matrix.indptr[column] : matrix.indptr[column + 1]]

    def get_indicators(self, columns: np.ndarray) -> np.ndarray:
        """Return the inclusion indicators of `columns`, with shape (count, len(columns))."""
        self.check_memory(len(columns), 1, SELECT_VARIABLES_HINT)
        indicators = self.csc_matrix[:, self.lead_indices[columns]]
        indicators.data = np.ones(indicators.nnz, bool)
        return indicators.toarray()

    def get_coefficients(self, columns: np.ndarray) -> np.ndarray:
        """Return the coefficients of `columns`, with shape (count, len(columns))."""
        self.check_memory(len(columns), 8, SELECT_VARIABLES_HINT)
        if self.dense:
            return self.beta.reshape(self.count, self.p)[:, columns].astype(np.float64)
        return self.csc_matrix[:, columns].toarray()

    def get_vector_site(self, site: str, columns: np.ndarray) -> np.ndarray:
        """Return the draws of "xi" or "beta", with shape (chain, draw, len(columns))."""
        values = self.get_indicators(columns) if site == "xi" else self.get_coefficients(columns)
        return values.reshape(*self.shape, len(columns))

    def get_scalar_site(self, site: str) -> np.ndarray:
        """Return a copy of "sigma2", "intercept", "size" or an extra, with shape (chain, draw)."""
        if site in self.extras:
            return self.extras[site].astype(np.float64)
        if site == "size":
            return np.array(self.by_group.size, int)
        return np.array(getattr(self, site), np.float64)

    def get_coefficient_matrix(
        self, columns: np.ndarray, draw_indices: np.ndarray
    ) -> np.ndarray | csr_array:
        """Return the (len(draw_indices), len(columns)) coefficients, sparse unless `dense`."""
        if self.dense:
            flat_beta = self.beta.reshape(self.count, self.p)
            return flat_beta[draw_indices][:, columns].astype(np.float64)
        return self.csr_matrix[draw_indices][:, columns]

    def select_thinned_indices(self, max_count: int) -> np.ndarray:
        """Return at most `max_count` flat draw indices, evenly spaced over all chains."""
        thinned_count = min(max_count, self.count)
        return np.arange(thinned_count) * self.count // thinned_count

    def check_memory(self, values_per_draw: int, itemsize: int, remedy: str) -> None:
        """Raise ValueError if a (count, values_per_draw) array would exceed `MAX_DENSE_BYTES`."""
        required_bytes = self.count * values_per_draw * itemsize
        if required_bytes > MAX_DENSE_BYTES:
            raise ValueError(
                f"A dense array of draws must not exceed {MAX_DENSE_BYTES // 2**30} GiB, but "
                f"{self.count} draws of {values_per_draw} values require "
                f"{required_bytes / 2**30:.1f} GiB. {remedy}"
            )
