"""Validate the inputs of a fit, and store them in the form that every method takes."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .arrays import (
    ArrayOrPandas,
    check_finite,
    get_rounding_error,
    to_array_or_pandas,
    to_native_dtype,
)
from .grouping import Grouping, GroupingBuilder
from .identification import (
    COLLINEARITY_TOLERANCE,
    collect_identification_warnings,
    find_spanned_columns,
)
from .labels import check_row_labels
from .moments import Moments, compute_column_moments, is_constant, standardize_matrix
from .response import (
    GAUSSIAN_RESPONSE,
    Response,
    ResponseSpecification,
    check_rows,
    read_response,
    read_weights,
)
from .row_inputs import NO_ROW_INPUTS, RowInputs, check_supported, read_row_inputs
from .schema import Schema, has_column_names

RESPONSE_RANGE = (1e-140, 1e140)
"""Bounds on max(y) - min(y), outside which the noise variance is not representable in float64."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Validated data in the user's units.

    Attributes:
        X: (n, p), in a compact dtype. It may alias the user's array, so it must not be modified.
            NaN is a missing value, and a factor is a contiguous block of 0/1 dummies.
        y: (n,) float64; for the binomial family, the number of successes.
        weights: (n,) precision weights, so that row i has noise variance sigma^2 / w_i, or None.
        center: (p,) weighted means of the observed values.
        scale: (p,) such that (X - center) / scale has weighted mean square 1; 1 where constant.
        constant: (p,) whether a column is constant at the precision of its dtype.
        incomplete: (p,) whether a column has missing values.
        always: The sorted indices of the columns that are in every model.
        unidentified: The indices of other columns that are linear combinations of `always`.
        family: The family that encoded y.
        labels: The classes encoded as y = 0 and y = 1; None for the Gaussian family.
        row_indices: (n,) the index of each row in the user's table.
        rows_dropped: The number of rows dropped for a missing response, or no weight or trials.
        y_eps: The relative rounding error of the inputs: the maximum over X and y.
        schema: The column names, and the encoding of new data.
        row_inputs: The offset, trials, censoring and clusters of the retained rows.
        grouping: The user's groups of columns, or those of the factors; None if there are none.
    """

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    center: np.ndarray
    scale: np.ndarray
    constant: np.ndarray
    incomplete: np.ndarray
    always: np.ndarray
    unidentified: np.ndarray
    family: ResponseSpecification
    labels: tuple[Hashable, Hashable] | None
    row_indices: np.ndarray
    rows_dropped: int
    y_eps: float
    schema: Schema
    row_inputs: RowInputs[np.ndarray] = NO_ROW_INPUTS
    grouping: Grouping | None = None

    @property
    def n(self) -> int:
        """The number of retained rows."""
        return self.X.shape[0]

    @property
    def p(self) -> int:
        """The number of columns, including dummies and constant columns."""
        return self.X.shape[1]

    @property
    def adjusted_y(self) -> np.ndarray:
        """The response that kernels read: y, minus any offset if the noise is additive."""
        return _subtract_offset(self.y, self.row_inputs, self.family)

    def collect_warnings(self) -> list[Warning]:
        """Return the warnings about the data that apply to every fitting method."""
        return collect_identification_warnings(self.unidentified, self.schema)

    def standardize_columns(self, columns: ArrayLike | slice | None = None) -> np.ndarray:
        """Return a new (n, k) float64 array of standardised `columns`; constant ones are 0."""
        moments = Moments(self.center, self.scale, self.constant, self.incomplete)
        return _standardize_columns(self.X, moments, slice(None) if columns is None else columns)


class _Covariates(NamedTuple):
    X: np.ndarray
    moments: Moments
    always: np.ndarray
    unidentified: np.ndarray
    eps: float
    schema: Schema
    grouping: Grouping | None


class DatasetBuilder:
    """Builds data sets that share one X, which is reprocessed only if the retained rows change.

    Examples:
        >>> builder = DatasetBuilder([[1.0], [2.0], [4.0]])
        >>> first, second = builder.build_dataset([0, 1, 3]), builder.build_dataset([5, 2, 2])
        >>> first.center is second.center
        True
    """

    def __init__(
        self,
        X: object,
        *,
        family: ResponseSpecification = GAUSSIAN_RESPONSE,
        always: object = None,
        groups: object = None,
        weights: object = None,
    ) -> None:
        if weights is not None and not family.is_gaussian:
            raise ValueError(
                "weights scale the noise variance, so they require the Gaussian family, got "
                f"family={family.name!r}. Omit weights."
            )
        self._table, self._has_column_names = _to_matrix(X), has_column_names(X)
        self._family, self._always, self._groups = family, always, groups
        self._weights = None if weights is None else read_weights(weights)
        self._labelled_inputs = {"X": self._table, "weights": weights}
        if self._weights is not None:
            self._check_length(len(self._weights), "weights")
        self._cache: tuple[np.ndarray, _Covariates] | None = None

    @property
    def row_count(self) -> int:
        """The number of rows of X."""
        return len(self._table)

    def build_dataset(self, y: object, row_inputs: RowInputs[object] = NO_ROW_INPUTS) -> Dataset:
        """Return the data set of X, the response `y` and its `row_inputs`."""
        check_supported(row_inputs, self._family)
        response = read_response(y, self._family, has_trials=row_inputs.trials is not None)
        self._check_length(len(response.values), "y")
        check_row_labels(**self._labelled_inputs, y=y, **row_inputs.to_dict())
        keep_mask = ~np.isnan(response.values)
        if self._weights is not None:
            keep_mask &= self._weights > 0
        rows = read_row_inputs(row_inputs, keep_mask)
        if rows.trials is not None:
            is_valid = (response.values <= rows.trials) | ~keep_mask
            remedy = "With trials, it is the number of successes."
            check_rows(response.display_name, response.values, is_valid, "<= trials", remedy)
            keep_mask &= rows.trials > 0
        values, rows = response.values[keep_mask], rows.map(lambda vector: vector[keep_mask])
        _check_response_range(values, rows, self._family, response)
        weights = None if self._weights is None else self._weights[keep_mask]
        cache = self._cache
        if cache is None or not np.array_equal(cache[0], keep_mask):
            cache = self._cache = keep_mask, self._prepare_covariates(keep_mask, weights)
        covariates = cache[1]
        return Dataset(
            X=covariates.X,
            y=values,
            weights=weights,
            **covariates.moments._asdict(),
            always=covariates.always,
            unidentified=covariates.unidentified,
            family=self._family,
            labels=response.labels,
            row_indices=np.flatnonzero(keep_mask),
            rows_dropped=len(keep_mask) - len(values),
            y_eps=max(covariates.eps, response.eps),
            schema=covariates.schema,
            row_inputs=rows,
            grouping=covariates.grouping,
        )

    def _check_length(self, length: int, name: str) -> None:
        row_count, column_count = self._table.shape
        if length != row_count:
            hint = "; if its rows are variables, pass X.T" if length == column_count else ""
            raise ValueError(
                f"X has {row_count} rows but {name} has {length}. "
                f"Give X one row per observation{hint}."
            )

    def _prepare_covariates(self, keep_mask: np.ndarray, weights: np.ndarray | None) -> _Covariates:
        table = self._table if keep_mask.all() else self._table[keep_mask]
        eps: np.ndarray | float
        if isinstance(table, np.ndarray):
            schema, X = Schema.from_column_count(table.shape[1]), to_native_dtype(table)
            eps = get_rounding_error(table.dtype)
        else:
            schema = Schema.from_frame(table, has_names=self._has_column_names)
            X, eps = schema.encode_frame(table)

        def raise_invalid_column(j: int) -> None:
            column = np.full(len(keep_mask), np.nan)
            column[keep_mask] = X[:, j]
            _raise_invalid_column(column, f"Column {schema.names[j]!r} of X")

        moments = compute_column_moments(X, weights, eps, raise_invalid_column)
        always = find_always_columns(self._always, schema)
        read_columns = partial(_standardize_columns, X, moments)
        row_weights = np.ones(len(X)) if weights is None else weights
        builder = GroupingBuilder(read_columns, schema, moments.constant, row_weights)
        grouping, independent = None, always
        if self._groups is not None:
            grouping = builder.build_explicit(self._groups)
            always = np.sort(grouping.groups.expand_columns(always))
            independent = always[grouping.basis.is_independent[always]]
        if always.size:
            _check_always_columns(read_columns(independent), independent, moments, schema)
        if grouping is None:
            grouping = builder.build_default(always)
        else:
            builder.check_identified(grouping, always)
        unidentified = np.setdiff1d(_find_unidentified_columns(X, moments, independent), always)
        return _Covariates(X, moments, always, unidentified, float(np.max(eps)), schema, grouping)


def prepare_dataset(
    X: object,
    y: object,
    *,
    family: ResponseSpecification = GAUSSIAN_RESPONSE,
    always: object = None,
    groups: object = None,
    weights: object = None,
    row_inputs: RowInputs[object] = NO_ROW_INPUTS,
) -> Dataset:
    """Validate the inputs of a fit, and compute the moments of the columns.

    Args:
        X: A NumPy or JAX array, a list of rows, a pandas or Polars frame, or a dict of columns.
        y: The response. Rows where it is missing are dropped.
        family: The family that validates and encodes y.
        always: Indices or names of the columns that are in every model, or a mask of them.
        groups: A label for each column. By default, each factor is a group.
        weights: Precision weights. Rows of weight zero are dropped.
        row_inputs: The other inputs with one value for each row.

    Examples:
        >>> table = {"dose": [1, 2, 3, 9], "arm": list("abba")}
        >>> dataset = prepare_dataset(table, [0.5, 1.0, 2.0, None])
        >>> dataset.schema.names, dataset.n, dataset.rows_dropped
        (['dose', 'arm[b]'], 3, 1)
    """
    builder = DatasetBuilder(X, family=family, always=always, groups=groups, weights=weights)
    dataset = builder.build_dataset(y, row_inputs)
    for warning in dataset.collect_warnings():
        warnings.warn(warning, stacklevel=3)
    return dataset


def prepare_covariates(X: object, always: object = None) -> Dataset:
    """Return the data set of `X` with a placeholder response."""
    builder = DatasetBuilder(X, always=always)
    return builder.build_dataset(np.arange(builder.row_count, dtype=np.float64))


def find_always_columns(always: object, schema: Schema) -> np.ndarray:
    """Return the sorted indices of columns given by index, by name or by a boolean mask."""
    if always is None:
        return np.empty(0, dtype=np.intp)
    return np.unique(schema.find_columns(always, "always"))


def _to_matrix(X: object) -> ArrayOrPandas:
    table = to_array_or_pandas(X, "X")
    if table.ndim == 1:
        if isinstance(table, np.ndarray):
            table = table[:, None]
        else:
            table = table.to_frame("x0" if table.name is None else table.name)
    for size, axis_name in zip(table.shape, ("rows", "columns"), strict=True):
        if size == 0:
            raise ValueError(f"X must not be empty, got no {axis_name} (shape {table.shape}).")
    return table


def _standardize_columns(X: np.ndarray, moments: Moments, columns: ArrayLike | slice) -> np.ndarray:
    if not isinstance(columns, slice):
        columns = np.atleast_1d(columns) if np.size(columns) else np.empty(0, dtype=np.intp)
    Z = X[:, columns].astype(np.float64, order="C")
    return standardize_matrix(Z, *(values[columns] for values in moments[:3]))


def find_regular_responses(
    ys: np.ndarray, family: ResponseSpecification
) -> tuple[np.ndarray, np.ndarray]:
    """Validate a numeric array of responses, (batch, n), in one pass.

    Return them encoded like `Dataset.y`, and a (batch,) mask of those that are complete and valid.
    Pass the others to `DatasetBuilder.build_dataset`, which drops rows or raises an error.
    """
    values = ys.astype(np.float64)
    low, high = values.min(axis=1), values.max(axis=1)
    with np.errstate(all="ignore"):
        is_regular = ~is_constant(low, high, get_rounding_error(ys.dtype))
        is_regular &= _has_usable_range(low, high)
    values, is_valid = family.encode_batch(values)
    is_regular &= is_valid
    return np.where(is_regular[:, None], values, 0), is_regular


def _has_usable_range(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (RESPONSE_RANGE[0] < high - low) & (high - low < RESPONSE_RANGE[1])


def _subtract_offset(
    y: np.ndarray, rows: RowInputs[np.ndarray], family: ResponseSpecification
) -> np.ndarray:
    return y - rows.offset if rows.offset is not None and family.has_noise_variance else y


def _check_response_range(
    y: np.ndarray, rows: RowInputs[np.ndarray], family: ResponseSpecification, response: Response
) -> None:
    if len(y) < 2:
        raise ValueError(
            f"{response.display_name} has {len(y)} usable rows (observed, with a positive weight) "
            f"out of {len(response.values)}. A fit requires at least 2."
        )
    name, adjusted_y = response.display_name, _subtract_offset(y, rows, family)
    if rows.trials is not None:
        name, y = f"{name} / trials", y / rows.trials
    elif adjusted_y is not y:
        name, y = f"{name} - offset", adjusted_y
    low, high = y.min(), y.max()
    if is_constant(low, high, response.eps):
        raise ValueError(
            f"{name} is constant (every value is {low:g}). Check that it is the intended column."
        )
    if not _has_usable_range(low, high):
        raise ValueError(
            f"{name} ranges from {low:g} to {high:g}, so its variance is not "
            "representable in float64. Rescale it."
        )


def _raise_invalid_column(column: np.ndarray, name: str) -> None:
    check_finite(column, name)
    if np.isnan(column).all():
        raise ValueError(f"{name} has no observed value in the retained rows. Drop the column.")
    raise ValueError(f"{name} has a range that overflows float64. Rescale it.")


def _find_unidentified_columns(X: np.ndarray, moments: Moments, always: np.ndarray) -> np.ndarray:
    complete_always = always[~moments.incomplete[always]]
    if not len(complete_always):
        return complete_always
    basis = np.column_stack([np.ones(len(X)), _standardize_columns(X, moments, complete_always)])
    candidates = np.setdiff1d(np.flatnonzero(~moments.constant & ~moments.incomplete), always)
    return find_spanned_columns(
        lambda rows, columns: _standardize_columns(X[rows], moments, columns),
        basis,
        candidates,
        len(X),
    )


def _check_always_columns(
    Z: np.ndarray, always: np.ndarray, moments: Moments, schema: Schema
) -> None:
    n, k = Z.shape
    for j in always[moments.constant[always]]:
        raise ValueError(
            f"The always column {schema.names[j]!r} is constant, and every model already has an "
            "intercept. Remove it from always."
        )
    if k >= n:
        raise ValueError(
            f"always must have at most {n - 1} columns for {n} rows, got {k}. Remove columns "
            "from always."
        )
    Z = np.nan_to_num(Z)
    Z -= Z.mean(axis=0)
    residual_fraction = np.diag(np.linalg.qr(Z, mode="r")) ** 2 / np.square(Z).sum(axis=0)
    for j in always[residual_fraction < COLLINEARITY_TOLERANCE]:
        raise ValueError(
            f"The always column {schema.names[j]!r} is collinear with the preceding always "
            "columns, so every model is rank deficient. Remove it from always."
        )
