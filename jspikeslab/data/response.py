"""Validate the response and the observation weights."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np

from .arrays import FLOAT64_EPS, ArrayOrPandas, check_finite, get_rounding_error, to_array_or_pandas
from .columns import parse_numeric_column

MAX_COUNT = 1e9
COUNT_CONSTRAINT = "an integer in [0, 1e9]"


class Response(NamedTuple):
    """A validated response vector."""

    values: np.ndarray  # (n,) float64, NaN where missing
    eps: float  # the relative rounding error of the input's dtype
    labels: tuple[Hashable, Hashable] | None  # the classes encoded as 0 and 1
    display_name: str  # for error messages


class ResponseSpecification(Protocol):
    """The part of a `Family` that validating and laying out the data requires."""

    @property
    def name(self) -> str:
        """The value of the `family` argument."""

    @property
    def has_noise_variance(self) -> bool:
        """Whether y is the linear predictor plus noise of unknown scale. If not, sigma is 1."""

    @property
    def is_gaussian(self) -> bool:
        """Whether that noise is Gaussian, so that the likelihood needs no augmentation."""

    @property
    def row_input_names(self) -> tuple[str, ...]:
        """The fields of `RowInputs` that the likelihood uses. Every family accepts clusters."""

    def encode_response(self, vector: ArrayOrPandas, display_name: str) -> Response:
        """Convert a one-dimensional response to float64, or raise ValueError if it is invalid."""

    def encode_batch(self, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Encode float64 responses, (batch, n), and return them with a mask of the valid ones."""


class GaussianResponse:
    """The specification of a real-valued response with Gaussian noise."""

    name = "gaussian"
    has_noise_variance = True
    is_gaussian = True
    row_input_names: tuple[str, ...] = ("offset", "censored")

    def encode_response(self, vector: ArrayOrPandas, display_name: str) -> Response:
        hint = ". For two classes, use the binomial family"
        values = parse_numeric_vector(vector, display_name, hint)
        eps = get_rounding_error(values.dtype)
        return Response(values.astype(np.float64), eps, None, display_name)

    def encode_batch(self, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return ys, np.ones(len(ys), bool)


GAUSSIAN_RESPONSE = GaussianResponse()


def read_response(y: object, family: ResponseSpecification, has_trials: bool = False) -> Response:
    """Validate `y`, and encode it for `family`, or with `has_trials` as a number of successes."""
    vector = to_vector(y, "y")
    name = getattr(vector, "name", None)
    encode = encode_counts if has_trials else family.encode_response
    return encode(vector, "y" if name is None else f"The response {name!r}")


def is_count(values: np.ndarray) -> np.ndarray:
    """Return whether each value is an integer in [0, MAX_COUNT]."""
    return (values >= 0) & (values <= MAX_COUNT) & (values == np.floor(values))


def encode_counts(vector: ArrayOrPandas, display_name: str) -> Response:
    """Return a response of counts, or raise ValueError if one is negative or fractional."""
    values = parse_numeric_vector(vector, display_name).astype(np.float64)
    remedy = "Pass counts, not rates or proportions; offset or trials gives their denominator."
    check_rows(display_name, values, is_count(values) | np.isnan(values), COUNT_CONSTRAINT, remedy)
    return Response(values, FLOAT64_EPS, None, display_name)


def check_rows(
    name: str, values: np.ndarray, is_valid: np.ndarray, constraint: str, remedy: str
) -> None:
    """Raise ValueError for the first row of the input `name` that violates `constraint`."""
    if not is_valid.all():
        row_index = int(np.argmin(is_valid))
        raise ValueError(
            f"{name} must be {constraint}, got {values[row_index].item()!r} in row {row_index} "
            f"(zero-based). {remedy}"
        )


def read_weights(weights: object) -> np.ndarray:
    """Return precision weights in float64. Raise ValueError if one is negative or missing."""
    values = parse_numeric_vector(to_vector(weights, "weights"), "weights").astype(np.float64)
    remedy = "Give each row a positive weight, or 0 to exclude it."
    check_rows("weights", values, values >= 0, ">= 0", remedy)
    return values


def to_vector(data: object, name: str) -> ArrayOrPandas:
    """Return `data` with one axis, or raise ValueError if it has several columns."""
    vector = to_array_or_pandas(data, name)
    if vector.ndim == 1:
        return vector
    if vector.shape[1] != 1:
        raise ValueError(f"{name} must have one value per row, got shape {vector.shape}.")
    return vector[:, 0] if isinstance(vector, np.ndarray) else vector.iloc[:, 0]


def parse_numeric_vector(vector: ArrayOrPandas, name: str, hint: str = "") -> np.ndarray:
    """Return `vector` as a numeric array with no infinite value. `hint` extends a parse error."""
    if not isinstance(vector, np.ndarray):
        vector = parse_numeric_column(vector, name, hint)
    check_finite(vector, name)
    return vector
