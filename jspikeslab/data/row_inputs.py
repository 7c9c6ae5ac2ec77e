"""The optional inputs that have one value for each row: offset, trials, censored and clusters."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from .arrays import ArrayOrPandas
from .columns import factorize_column, format_level
from .response import (
    COUNT_CONSTRAINT,
    ResponseSpecification,
    check_rows,
    is_count,
    parse_numeric_vector,
    to_vector,
)

Value = TypeVar("Value", covariant=True)
Mapped = TypeVar("Mapped")


@dataclass(frozen=True, eq=False)
class RowInputs(Generic[Value]):
    """One entry for each input, or None where it is absent. Validated entries have shape (n,).

    Attributes:
        offset: A known term of the linear predictor.
        trials: The number of trials of a binomial response.
        censored: 1 where y is only a lower bound of the response, and 0 elsewhere.
        clusters: The label of each row's cluster, as the text of `format_level`.
    """

    offset: Value | None = None
    trials: Value | None = None
    censored: Value | None = None
    clusters: Value | None = None

    def to_dict(self) -> dict[str, Value]:
        """Return the inputs that are present, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def map(self, function: Callable[[Value], Mapped]) -> RowInputs[Mapped]:
        """Apply `function` to each input that is present."""
        return RowInputs(**{name: function(value) for name, value in self.to_dict().items()})


NO_ROW_INPUTS: RowInputs[np.ndarray] = RowInputs()


class _Constraint(NamedTuple):
    is_valid: Callable[[np.ndarray], np.ndarray]
    description: str
    remedy: str


_CONSTRAINTS = {
    "offset": _Constraint(np.isfinite, "finite", "Drop the rows whose offset is unknown."),
    "trials": _Constraint(is_count, COUNT_CONSTRAINT, "Give the number of trials of each row."),
    "censored": _Constraint(
        lambda values: np.isin(values, (0, 1)),
        "True or False (1 or 0)",
        "Pass True where y is only a lower bound, such as status == 0.",
    ),
    "clusters": _Constraint(
        lambda labels: labels != "", "a label", "Give a row without a cluster a label of its own."
    ),
}


def check_supported(inputs: RowInputs[object], family: ResponseSpecification) -> None:
    """Raise ValueError if `family` has no use for one of `inputs`."""
    for name in inputs.to_dict().keys() - {"clusters", *family.row_input_names}:
        raise ValueError(
            f"{name} cannot be combined with family={family.name!r}, which accepts only "
            f"{', '.join(family.row_input_names)} and clusters. Omit {name}, or change family."
        )


def read_row_inputs(inputs: RowInputs[object], is_used: np.ndarray) -> RowInputs[np.ndarray]:
    """Return `inputs` as new (n,) arrays, and validate their values in the rows `is_used`.

    A scalar applies to every row.

    Examples:
        >>> rows = read_row_inputs(RowInputs(offset=0, clusters=["a", 2.0]), np.ones(2, bool))
        >>> rows.offset.tolist(), rows.clusters.tolist()
        ([0.0, 0.0], ['a', '2'])
    """
    arrays = {}
    for name, data in inputs.to_dict().items():
        is_scalar = np.isscalar(data) or getattr(data, "ndim", None) == 0
        vector = to_vector(np.repeat(np.asarray(data), len(is_used)) if is_scalar else data, name)
        if len(vector) != len(is_used):
            raise ValueError(
                f"{name} must have one value per row of X, got {len(vector)} values for "
                f"{len(is_used)} rows."
            )
        if name == "clusters":
            values = _read_labels(vector, name)
        else:
            values = parse_numeric_vector(vector, name).astype(np.float64)
        is_valid, description, remedy = _CONSTRAINTS[name]
        check_rows(name, values, is_valid(values) | ~is_used, description, remedy)
        arrays[name] = values
    return RowInputs(**arrays)


def check_new_row_inputs(inputs: RowInputs[object], fitted_names: Collection[str]) -> None:
    """Raise ValueError unless the inputs of a prediction suit a fit that had `fitted_names`."""
    for name in inputs.to_dict().keys() - set(fitted_names):
        raise ValueError(f"{name} must be None, because the fit had no {name}. Omit {name}.")
    if "offset" in fitted_names and inputs.offset is None:
        raise ValueError(
            "offset is required after a fit with an offset, got None. Pass one value per new row, "
            "or offset=0 for a unit of exposure."
        )


def _read_labels(vector: ArrayOrPandas, name: str) -> np.ndarray:
    """Return the canonical text of each label, which is empty for a missing one."""
    import pandas as pd

    codes, labels = factorize_column(pd.Series(vector), name)
    return np.array([*map(format_level, labels), ""])[codes]
