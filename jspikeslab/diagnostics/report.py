"""Reports: tables of condition, value, threshold and verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MET, NOT_MET, VACUOUS, UNDECIDED = "met", "not met", "vacuous", "undecided"

RowValue = float | tuple[float, float]
"""A number, or the lower and upper bounds of a bracket."""

ScalarOrBatch = float | np.ndarray
"""A scalar for one set of true parameters, or a vector for a batch of them."""

Interval = tuple[ScalarOrBatch, ScalarOrBatch]


class Row(NamedTuple):
    """One row of a report. A measurement without a test has no threshold and an empty verdict."""

    condition: str
    value: RowValue
    threshold: float | None = None
    verdict: str = ""


def get_status(is_met: bool, is_violated: bool, *, is_vacuous: bool = False) -> str:
    """Return a `Row.verdict`. A comparison with NaN is neither met nor violated: `UNDECIDED`."""
    return VACUOUS if is_vacuous else MET if is_met else NOT_MET if is_violated else UNDECIDED


def to_row_value(value: ScalarOrBatch | Interval) -> RowValue:
    """Convert a scalar, or an interval of scalars, to Python floats."""
    return (float(value[0]), float(value[1])) if isinstance(value, tuple) else float(value)


def build_minimum_row(
    condition: str, value: ScalarOrBatch | Interval, threshold: float, *, is_vacuous: bool = False
) -> Row:
    """Return the row that tests `value >= threshold`."""
    value = to_row_value(value)
    low, high = _get_endpoints(value)
    status = get_status(low >= threshold, high < threshold, is_vacuous=is_vacuous)
    return Row(condition, value, threshold, status)


def build_maximum_row(
    condition: str, value: ScalarOrBatch | Interval, threshold: float, *, is_vacuous: bool = False
) -> Row:
    """Return the row that tests `value < threshold`."""
    value = to_row_value(value)
    low, high = _get_endpoints(value)
    status = get_status(high < threshold, low >= threshold, is_vacuous=is_vacuous)
    return Row(condition, value, threshold, status)


class Report:
    """A table of conditions, which prints as text. Each entry of `scalars()` is also an attribute.

    Attributes:
        rows: The rows of the table.
        notes: Remarks on how to interpret the rows.
    """

    def __init__(
        self,
        title: str,
        rows: Sequence[Row],
        scalars: Mapping[str, ScalarOrBatch],
        notes: Sequence[str],
    ) -> None:
        self.title, self.rows, self.notes = title, tuple(rows), tuple(notes)
        self._scalars = {name: float(value) for name, value in scalars.items()}

    def __getattr__(self, name: str) -> float:
        try:
            return vars(self)["_scalars"][name]
        except KeyError:
            raise AttributeError(f"The report has no attribute {name!r}; see scalars().") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._scalars]

    def __repr__(self) -> str:
        table = [Row._fields]
        for condition, value, threshold, status in self.rows:
            table.append((condition, _format_value(value), _format_value(threshold), status))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        template = "{{:<{}}}  {{:>{}}}  {{:>{}}}  {{}}".format(*widths)
        lines = [template.format(*fields).rstrip() for fields in table]
        return "\n".join([self.title, *lines, *self.notes])

    def scalars(self) -> dict[str, float]:
        """Return every scalar by name. The names do not depend on the data."""
        return dict(self._scalars)

    def to_frame(self) -> pd.DataFrame:
        """Return the table. `value` and `value_upper` bound a bracket, and are equal otherwise."""
        import pandas as pd

        records = [
            (row[0], *_get_endpoints(row.value), row.threshold, row.verdict) for row in self.rows
        ]
        names = ["condition", "value", "value_upper", "threshold", "verdict"]
        return pd.DataFrame(records, columns=names).astype({"threshold": float})


def _get_endpoints(value: RowValue) -> tuple[float, float]:
    return value if isinstance(value, tuple) else (value, value)


def _format_value(value: RowValue | None) -> str:
    if value is None:
        return ""
    low, high = ("unknown" if np.isnan(end) else f"{end:.4g}" for end in _get_endpoints(value))
    return low if low == high else f"{low} to {high}"
