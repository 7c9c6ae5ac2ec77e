"""Find near copies, sums and other tight linear relations among columns with missing values."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ..core.blocks import split_into_blocks

TIGHT_VARIANCE = 0.1
"""A relation is tight if it leaves at most this fraction of a column's variance unexplained."""

MAX_RELATION_SIZE = 64
MIN_VARIANCE = 1e-12  # a smaller residual variance is rounding error
MIN_TESTED_FRACTION = 1e-3  # discrete columns can match exactly by chance
FALSE_DISCOVERY_PROBABILITY = 0.01
MAX_VARIANCE_RATIO = 0.75  # at which a longer relation replaces a shorter one
MAX_EXTRAPOLATION = 3.0  # of an implied missing value over the largest observed one
START_COUNT = 3  # near copies of one column from which a search starts
MAX_EXHAUSTIVE_OPERATIONS = 2**28  # n p^2, up to which complete columns are targets too
BLOCK_ELEMENTS = 2**22  # of a temporary array in the search


class LinearRelation(NamedTuple):
    """`intercept + Z[:, columns] @ weights` has mean 0 and this variance. `weights[0]` is 1."""

    columns: Int[np.ndarray, " size"]
    weights: Float[np.ndarray, " size"]
    intercept: float
    variance: float


class _PathRegressions(NamedTuple):
    """The regression of each path's first column on its others, in rows where all are observed.

    A path is a target column, followed by the columns that forward selection has added.
    """

    weights: Float[np.ndarray, "path size"]
    intercept: Float[np.ndarray, " path"]
    variance: Float[np.ndarray, " path"]
    residuals: Float[np.ndarray, "path n"]  # 0 where `is_row_used` is false
    is_row_used: Bool[np.ndarray, "path n"]
    is_column_needed: Bool[np.ndarray, "path size"]
    is_tight: Bool[np.ndarray, " path"]  # and statistically significant


def find_tight_relations(
    Z: Float[np.ndarray, "n p"],
    targets: Int[np.ndarray, " target"],
    factors: Sequence[Int[np.ndarray, " dummy"]] = (),
) -> list[LinearRelation]:
    """Return the tight relations that involve a column of `targets`, the tightest first.

    Each column is regressed on others by forward selection. `Z` is standardised, with NaN for a
    missing value. The dummies of one of the `factors` are not regressed on each other.

    Examples:
        >>> Z = X[:, :20].copy()
        >>> Z[:, 5] = (Z[:, 0] - Z[:, 1]) / np.sqrt(2)
        >>> Z[:30, 0] = np.nan
        >>> relations = find_tight_relations(Z, np.array([0]))
        >>> [sorted(relation.columns.tolist()) for relation in relations]
        [[0, 1, 5]]
    """
    (n, p), search = Z.shape, _ForwardSearch(Z, factors)
    searched_columns = np.arange(p) if n * p**2 <= MAX_EXHAUSTIVE_OPERATIONS else targets
    elements_per_column = max(p, n * min(p, MAX_RELATION_SIZE))
    relations = {
        frozenset(relation.columns.tolist()): relation
        for block in split_into_blocks(len(searched_columns), elements_per_column, BLOCK_ELEMENTS)
        for relation in search.find_relations(searched_columns[block])
    }
    target_set = set(targets.tolist())
    target_relations = (
        relations[columns] for columns in relations if not columns.isdisjoint(target_set)
    )
    return sorted(target_relations, key=lambda relation: relation.variance)


class _ForwardSearch:
    """Orthogonal matching pursuit for many target columns at once."""

    def __init__(self, Z: Float[np.ndarray, "n p"], factors: Sequence[np.ndarray]) -> None:
        self._Z, self._p = Z, Z.shape[1]
        self._values = np.nan_to_num(Z.astype(np.float32), copy=False)
        self._squares, self._observed = self._values**2, (~np.isnan(Z)).astype(np.float32)
        self._variable_index = np.arange(self._p)
        for dummies in factors:
            self._variable_index[dummies] = dummies[:1]
        self._min_gain = 2 * np.log(self._p + 1)

    def find_relations(self, targets: Int[np.ndarray, " target"]) -> Iterator[LinearRelation]:
        """Yield the best tight relation along each path that starts at one of `targets`."""
        paths = self._extend_paths(targets[:, None], self._regress_paths(targets[:, None]))[1]
        best_variance = np.full(len(paths), np.inf)
        path_index = np.arange(len(paths))
        best_paths: dict[int, np.ndarray] = {}
        while len(paths):
            fits = self._regress_paths(paths)
            is_improved = fits.variance < MAX_VARIANCE_RATIO * best_variance[path_index]
            for k in np.flatnonzero(fits.is_tight & is_improved):
                best_variance[path_index[k]] = fits.variance[k]
                best_paths[path_index[k]] = paths[k, fits.is_column_needed[k]]
            source_index, paths = self._extend_paths(paths, fits)
            path_index = path_index[source_index]
        for columns in best_paths.values():
            fit = self._regress_paths(columns[None])
            relation = LinearRelation(columns, fit.weights[0], fit.intercept[0], fit.variance[0])
            if fit.is_tight[0] and self._is_feasible_in_incomplete_rows(relation):
                yield relation

    def _is_feasible_in_incomplete_rows(self, relation: LinearRelation) -> bool:
        """Return whether missing values of a plausible size can satisfy the relation in each row.

        Forward selection can add a column merely because it is missing where the relation fails.
        """
        values = self._Z[:, relation.columns]
        missing_weight = np.isnan(values) @ np.abs(relation.weights)
        residuals = relation.intercept + np.nan_to_num(values) @ relation.weights
        max_value = MAX_EXTRAPOLATION * np.nanmax(np.abs(values))
        max_residual = max_value * (missing_weight + np.sqrt(relation.variance))
        return bool((np.abs(residuals) <= max_residual)[missing_weight > 0].all())

    def _extend_paths(
        self, paths: Int[np.ndarray, "path size"], fits: _PathRegressions
    ) -> tuple[Int[np.ndarray, " extended"], Int[np.ndarray, "extended size+1"]]:
        """Return the indices of the paths with a significant best column, and their extensions."""
        size, residuals = paths.shape[1], fits.residuals.astype(np.float32)
        is_row_used = fits.is_row_used.astype(np.float32)
        row_count = is_row_used @ self._observed
        norms = (residuals**2 @ self._observed) * (is_row_used @ self._squares)
        r_squared = (residuals @ self._values) ** 2 / np.maximum(norms, np.finfo(np.float32).tiny)
        gain = (size + 1 - row_count) * np.log1p(-np.minimum(r_squared, 1 - MIN_TESTED_FRACTION))
        # The largest term of a sum of MAX_RELATION_SIZE terms explains at least this much.
        gain[r_squared * (MAX_RELATION_SIZE + 1 - size) < 1] = 0
        gain[self._variable_index == self._variable_index[paths[:, :1]]] = 0
        gain[(fits.variance <= MIN_VARIANCE) | (size == MAX_RELATION_SIZE)] = 0
        np.put_along_axis(gain, paths, 0, axis=1)
        source_indices, added_columns, index = [], [], np.arange(len(paths))
        for rank in range(START_COUNT if size == 1 else 1):
            best_columns = gain.argmax(axis=1)
            is_extended = gain[index, best_columns] > self._min_gain
            is_near_copy = r_squared[index, best_columns] >= 1 - TIGHT_VARIANCE
            is_extended &= (rank == 0) | is_near_copy
            source_indices.append(index[is_extended])
            added_columns.append(best_columns[is_extended])
            gain[index, best_columns] = 0
        source_index = np.concatenate(source_indices)
        return source_index, np.column_stack([paths[source_index], np.concatenate(added_columns)])

    def _regress_paths(self, paths: Int[np.ndarray, "path size"]) -> _PathRegressions:
        values, size = self._Z.T[paths], paths.shape[1]
        is_row_used = ~np.isnan(values).any(axis=1)
        row_count = np.maximum(is_row_used.sum(axis=1), size + 1)
        values = np.where(is_row_used[:, None], values, 0)
        means = values.sum(axis=2) / row_count[:, None]
        values -= means[..., None] * is_row_used[:, None]
        gram = values @ values.mT + MIN_VARIANCE * len(self._Z) * np.eye(size)
        slopes = np.linalg.solve(gram[:, 1:, 1:], gram[:, 1:, :1])[..., 0]
        weights = np.insert(-slopes, 0, 1, axis=1)
        residuals = (weights[:, None] @ values)[:, 0]
        rss, tss = np.square(residuals).sum(axis=1), gram[:, 0, 0]  # residual and total squares
        variance = np.maximum(rss / (row_count - size), MIN_VARIANCE)

        slope_variance = variance[:, None] * np.linalg.inv(gram[:, 1:, 1:]).diagonal(0, 1, 2)
        is_needed = np.insert(slopes**2 > self._min_gain * slope_variance, 0, True, axis=1)
        # An outlier or a rare level puts a column's variance in few rows, and only those count.
        fourth_moment = np.square(np.square(values[:, 0])).sum(axis=1) + tss * MIN_VARIANCE
        effective_count = np.minimum(3 * tss**2 / fourth_moment, row_count)
        is_tight = (variance * (row_count - 1) <= TIGHT_VARIANCE * tss) & (
            tss > TIGHT_VARIANCE * row_count / self._p
        )
        is_tight &= self._is_significant(rss / tss, effective_count, size)
        intercept = -(weights * means).sum(axis=1)
        return _PathRegressions(
            weights, intercept, variance, residuals, is_row_used, is_needed, is_tight
        )

    def _is_significant(
        self, unexplained_fraction: Float[np.ndarray, " path"], row_count: np.ndarray, size: int
    ) -> Bool[np.ndarray, " path"]:
        """Bound the beta tail of 1 - R^2, and correct it for every choice of `size` columns."""
        from scipy.special import betaln, gammaln  # loading a saved result must not import SciPy

        a, b = np.maximum(row_count - size, 1) / 2, max(size - 1, 2) / 2
        log_tail = (
            a * np.log(np.maximum(unexplained_fraction, MIN_TESTED_FRACTION))
            - np.log(a)
            - betaln(a, b)
        )
        log_choices = gammaln(self._p + 1) - gammaln(self._p + 1 - size) - gammaln(size)
        return log_tail + log_choices < np.log(FALSE_DISCOVERY_PROBABILITY)


def stack_relations(
    relations: Sequence[LinearRelation], columns: Int[np.ndarray, " column"]
) -> tuple[Float[np.ndarray, "relation 1+column"], Float[np.ndarray, " relation"]]:
    """Return each relation's weights on a constant and `columns`, and its variance."""
    position = {column: 1 + k for k, column in enumerate(columns.tolist())}
    weights = np.zeros((len(relations), 1 + len(columns)))
    for row, relation in zip(weights, relations, strict=True):
        row[0] = relation.intercept
        row[[position[column] for column in relation.columns.tolist()]] = relation.weights
    return weights, np.array([relation.variance for relation in relations])


def compute_prior_gram(
    relations: Sequence[LinearRelation], columns: Int[np.ndarray, " column"], scale: float = 1.0
) -> Float[np.ndarray, "1+column 1+column"]:
    """Return `scale * I` for a constant and `columns`, shrunk along each relation.

    A conjugate prior adds this matrix to the data's cross-products. Unshrunk, it would add about
    `scale` to a relation's residual sum of squares, however small that is. Shrunk, it adds at most
    `variance / TIGHT_VARIANCE`: the residuals of ten rows.
    """
    weights, variance = stack_relations(relations, columns)
    excess = np.maximum(scale * TIGHT_VARIANCE / variance - 1 / np.square(weights).sum(axis=1), 0)
    _, singular_values, basis = np.linalg.svd(weights * np.sqrt(excess)[:, None])
    squares = np.pad(singular_values**2, (0, len(basis) - len(singular_values)))
    return scale * (basis.T / (1 + squares)) @ basis


def project_onto_relations(
    relations: Sequence[LinearRelation],
    columns: Int[np.ndarray, " column"],
    values: Float[np.ndarray, "n column"],
    missing_mask: Bool[np.ndarray, "n column"],
) -> Float[np.ndarray, "n column"]:
    """Return `values` with the masked entries moved as little as the relations allow."""
    weights, variance = stack_relations(relations, columns)
    weights /= np.sqrt(variance)[:, None]
    residuals, projected = weights[:, 0] + values @ weights[:, 1:].T, values.copy()
    patterns, pattern_index = np.unique(missing_mask, axis=0, return_inverse=True)
    row_groups = np.split(np.argsort(pattern_index), np.cumsum(np.bincount(pattern_index))[:-1])
    for pattern, rows in zip(patterns, row_groups, strict=True):
        left_vectors, singular_values, right_vectors = np.linalg.svd(
            weights[:, 1:][:, pattern], False
        )
        gain = singular_values / (1 + singular_values**2)
        projected[np.ix_(rows, pattern)] -= (residuals[rows] @ left_vectors * gain) @ right_vectors
    return projected
