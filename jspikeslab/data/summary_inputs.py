"""Validate summary statistics, and align them by label."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..core.validation import validate_integer, validate_real
from .arrays import FLOAT64_EPS, format_list, get_rounding_error
from .gram_factors import INCONSISTENCY_MESSAGE
from .labels import Labels, get_labels, make_default_labels, match_labels, reorder_values
from .schema import Schema, check_unique_names

SYMMETRY_TOLERANCE = 1e-5  # on the correlation scale; above float32 rounding error
DIAGONAL_TOLERANCE = 1e-3  # of the diagonal of R from 1
MIN_SAMPLE_SIZE = 3
MATRIX_COPY_COUNT = 3  # float64 copies of a (p, p) matrix of full rank that exist at once
# Centring leaves rounding error of a constant column. Cross-products lack its mean, so the bound
# on its standard deviation is relative to 1, or to the largest standard deviation if smaller.
MAX_CONSTANT_STD = 16 * FLOAT64_EPS


class CrossProducts(NamedTuple):
    """Validated cross-products of centred data, in float64."""

    XtX: np.ndarray
    Xty: np.ndarray
    yty: float
    n: int
    is_constant: np.ndarray
    schema: Schema
    rounding_error: float  # relative, of the coarser input dtype


class Trait(NamedTuple):
    """The statistics of one trait, for the variables that have no missing value."""

    indices: np.ndarray  # of those variables
    correlations: np.ndarray  # with the trait
    n: int  # the largest sample size
    sample_fractions: np.ndarray  # the sample sizes over `n`
    scale: np.ndarray  # the standard deviations over the trait's; 1 without standard errors


class ZScores(NamedTuple):
    """Validated z-scores of one or more traits, in float64."""

    R: np.ndarray
    z: np.ndarray  # (traits, p); NaN if the variable lacks a statistic, a sample size or its LD
    n: np.ndarray  # (traits, p)
    se: np.ndarray | None  # (traits, p)
    schema: Schema
    rounding_error: float

    def get_trait(self, index: int) -> Trait:
        """Return the statistics in row `index`."""
        indices = np.flatnonzero(~np.isnan(self.z[index]))
        if not len(indices):
            raise ValueError("Every variable has a missing value in its statistics, in n or in R.")
        z, sizes = self.z[index, indices], self.n[index, indices]
        norms = np.hypot(z, np.sqrt(sizes - 2))
        scale = np.ones(len(z)) if self.se is None else 1 / (self.se[index, indices] * norms)
        return Trait(indices, z / norms, round(sizes.max()), sizes / sizes.max(), scale)

    def get_submatrix(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows and columns of R at the sorted `indices`."""
        return self.R if len(indices) == len(self.R) else self.R[np.ix_(indices, indices)]


class _AlignedInputs(NamedTuple):
    matrix: np.ndarray
    vectors: list[np.ndarray]  # each is two-dimensional, with the variables along the last axis
    schema: Schema
    rounding_error: float


def estimate_matrix_memory(name: str, matrix: ArrayLike) -> dict[str, int]:
    """Return the argument of `check_allocations` for factorising `matrix`."""
    purpose = f"copies of {name}: fit fewer variables at a time"
    return {purpose: MATRIX_COPY_COUNT * 8 * np.size(matrix)}


def read_cross_products(
    XtX: ArrayLike, Xty: ArrayLike, yty: ArrayLike, n: object, names: Sequence[str] | None
) -> CrossProducts:
    """Validate the arguments of that name of `fit_summary`."""
    if np.ndim(n):  # type: ignore[arg-type]  # np.ndim accepts any object
        raise ValueError("With cross-products, n must be one integer, got an array. Pass z and R.")
    row_count = _validate_sample_size("n", n)
    matrix, [vectors], schema, rounding_error = _align_inputs("XtX", XtX, {"Xty": Xty}, names)
    if len(vectors) != 1:
        raise ValueError(f"Xty must have one value per variable, got shape {vectors.shape}.")
    if np.size(yty) != 1:
        raise ValueError(f"yty must be a scalar, the sum y @ y, got shape {np.shape(yty)}.")
    yty = validate_real("yty", np.asarray(yty).item(), "> 0", lambda value: value > 0)
    is_finite = np.isfinite(matrix @ np.ones(len(matrix))) & np.isfinite(vectors[0])
    if not is_finite.all():
        raise ValueError(
            "XtX and Xty must be finite, got NaN or infinity for "
            f"{format_list(schema.names[j] for j in np.flatnonzero(~is_finite))}."
        )
    squared_norms = np.diagonal(matrix)
    if squared_norms.min() < 0:
        raise ValueError(
            f"{INCONSISTENCY_MESSAGE} XtX has the negative diagonal entry "
            f"{squared_norms.min():.3g}."
        )
    max_constant_norm = MAX_CONSTANT_STD**2 * min(row_count, squared_norms.max())
    if yty <= max_constant_norm:
        raise ValueError(
            f"y is constant up to rounding error (yty = {yty:.3g}). Check that it is the intended "
            "column."
        )
    is_constant = squared_norms <= max_constant_norm
    # The Cauchy-Schwarz inequality bounds X'y of a constant column.
    if (vectors[0, is_constant] ** 2 > max_constant_norm * yty).any():
        raise ValueError(f"{INCONSISTENCY_MESSAGE} a constant column has a non-zero entry in Xty.")
    _check_symmetry(matrix, ~is_constant / np.sqrt(np.where(is_constant, 1, squared_norms)))
    return CrossProducts(matrix, vectors[0], yty, row_count, is_constant, schema, rounding_error)


def read_z_scores(
    statistics: dict[str, ArrayLike], R: ArrayLike, n: object, names: Sequence[str] | None
) -> ZScores:
    """Validate `statistics`, which has the key "z" or the keys "beta_hat" and "se", R and n."""
    if np.ndim(n) == 0:  # type: ignore[arg-type]  # np.ndim accepts any object
        n = _validate_sample_size("n", n)
    inputs = {**statistics, "n": n}
    matrix, vectors, schema, rounding_error = _align_inputs("R", R, inputs, names)
    for name, values in zip(inputs, vectors, strict=True):
        is_invalid, constraint = np.isinf(values), "finite"
        if name == "se":
            is_invalid, constraint = is_invalid | (values <= 0), "finite and > 0"
        if name == "n":
            is_invalid |= values < MIN_SAMPLE_SIZE
            constraint = f"finite and >= {MIN_SAMPLE_SIZE}"
        for trait, j in np.argwhere(is_invalid):
            raise ValueError(
                f"{name} must be {constraint}, got {values[trait, j]:g} for {schema.names[j]!r}. "
                "Correct the value, or mark it as missing with NaN."
            )
    se = vectors[1] if "se" in statistics else None
    z, sizes = vectors[0] if se is None else vectors[0] / se, vectors[-1]
    is_missing = _find_missing_variables(matrix)
    if is_missing.any():
        matrix = np.where(is_missing | is_missing[:, None], 0, matrix)
    diagonal_error = np.abs(np.diagonal(matrix) - 1)[~is_missing].max(initial=0)
    if diagonal_error > DIAGONAL_TOLERANCE:
        raise ValueError(
            "R must be a correlation matrix with a unit diagonal, got a diagonal entry that "
            f"differs from 1 by {diagonal_error:.3g}."
        )
    _check_symmetry(matrix, np.ones(len(matrix)))
    z = np.where(is_missing | np.isnan(sizes), np.nan, z)
    return ZScores(matrix, z, sizes, se, schema, rounding_error)


def validate_reference_size(reference_size: object) -> int | None:
    """Return `reference_size` as an int or None, or raise ValueError."""
    if reference_size is None:
        return None
    return _validate_sample_size("reference_size", reference_size)


def _validate_sample_size(name: str, value: object) -> int:
    """Accept an integer, or a float with an integer value such as 5e4."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return validate_integer(name, value, MIN_SAMPLE_SIZE)


def _find_missing_variables(R: np.ndarray) -> np.ndarray:
    """Return a mask of variables whose rows and columns contain every NaN of R."""
    is_missing = np.zeros(len(R), bool)
    if np.isfinite(R @ np.ones(len(R))).all():
        return is_missing
    for row, column in np.argwhere(np.isinf(R)):
        raise ValueError(f"R[{row}, {column}] must be a correlation or NaN, got {R[row, column]}.")
    is_nan = np.isnan(R)
    if (is_nan != is_nan.T).any():
        raise ValueError("R has NaN in only one of its triangles. Pass both triangles.")
    counts = is_nan.sum(axis=0)
    while counts.any():
        j = counts.argmax()
        is_missing[j] = True
        counts = np.where(is_missing, 0, counts - is_nan[j])
    return is_missing


def _check_symmetry(matrix: np.ndarray, inverse_norms: np.ndarray) -> None:
    """Test symmetry with a random projection, which needs no copy of the matrix."""
    vector = np.random.default_rng(0).standard_normal(len(matrix)) * inverse_norms
    asymmetry = np.abs((matrix @ vector - vector @ matrix) * inverse_norms).max()
    if asymmetry > SYMMETRY_TOLERANCE * np.sqrt(len(matrix) + 1):
        raise ValueError(f"{INCONSISTENCY_MESSAGE} XtX or R is not symmetric. Pass both triangles.")


def _align_inputs(
    matrix_name: str, matrix: ArrayLike, vectors: dict[str, object], names: Sequence[str] | None
) -> _AlignedInputs:
    """Put the rows of `matrix` and each of `vectors` in the order of the columns of `matrix`.

    The first of `vectors` determines the number of traits, to which the others are broadcast.
    """
    values = np.asarray(matrix)
    if values.ndim != 2 or values.shape[0] != values.shape[1] or not values.size:
        raise ValueError(
            f"{matrix_name} must have one row and one column per variable, got shape "
            f"{values.shape}."
        )
    p = len(values)
    columns = _get_name_labels(matrix, matrix_name, axis=1)
    rows = _get_name_labels(matrix, f"{matrix_name}.index", axis=0)
    row_order, can_reorder = match_labels(rows, columns), columns is not None
    if columns is None or (columns.is_default and row_order is None):
        columns = rows or make_default_labels(matrix_name, p)
    labels = None if columns.is_default else columns
    arrays: list[np.ndarray] = []
    rounding_error = get_rounding_error(values.dtype)
    for name, vector in vectors.items():
        array, entries = _read_vector(name, vector, matrix_name, p)
        rounding_error = max(rounding_error, get_rounding_error(array.dtype))
        # The positions of an array are not labels, so a permutation of them is ambiguous.
        order = match_labels(entries, labels or columns, allow_reorder=can_reorder)
        if order is not None:
            array, labels = array[:, order], labels or columns
        elif labels is None and entries is not None and not entries.is_default:
            labels, can_reorder = entries, True
        if arrays and len(array) not in (1, len(arrays[0])):
            raise ValueError(
                f"{name} has {len(array)} rows but {next(iter(vectors))} has {len(arrays[0])}. "
                "Give both one row per trait."
            )
        arrays.append(np.broadcast_to(array.astype(float), (len((arrays or [array])[0]), p)))
    values = np.asarray(reorder_values(values, row_order), float)
    return _AlignedInputs(values, arrays, _build_schema(labels, names, p), rounding_error)


def _get_name_labels(data: object, input_name: str, axis: int) -> Labels | None:
    labels = get_labels(data, input_name, axis)
    return labels and labels.to_names()


def _read_vector(
    name: str, vector: object, matrix_name: str, p: int
) -> tuple[np.ndarray, Labels | None]:
    """Return `vector` as a (traits, p) array, and the labels of its variables."""
    array = np.asarray(vector)
    if array.dtype.kind not in "biuf":
        try:
            array = np.asarray(vector, float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must contain only numbers and NaN: {error}.") from None
    if name == "n" and (array.ndim == 0 or (array.shape[1:] == (1,) and len(array) != p)):
        return array.reshape(-1, 1), None  # one sample size for each trait
    if array.shape in ((p,), (p, 1)) or array.size == p == 1:
        return array.reshape(1, p), _get_name_labels(vector, name, axis=0)
    if array.ndim == 2 and array.shape[1] == p and len(array):
        return array, _get_name_labels(vector, name, axis=1)
    size = f"{array.size} values" if array.ndim < 2 else f"shape {array.shape}"
    hint = f"; if its columns are traits, pass {name}.T" if array.shape[:1] == (p,) else ""
    raise ValueError(
        f"{matrix_name} has shape {(p, p)} but {name} has {size}. {name} must have one value per "
        f"variable{hint}."
    )


def _build_schema(labels: Labels | None, names: Sequence[str] | None, p: int) -> Schema:
    schema = Schema.from_labels(labels, p)
    if names is not None:
        if len(names) != p:
            raise ValueError(
                f"names must have one entry per variable, got {len(names)} names for {p} variables."
            )
        # `names` replaces the labels, but a permutation of the labels would misname the variables.
        match_labels(Labels("names", tuple(names), is_default=True).to_names(), labels)
        schema = Schema(p, tuple(map(str, names)))
    check_unique_names(schema.names)
    return schema
