"""Convert a data set to the rows v of the sequence of regressions in `model`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..data.dataset import Dataset
from .model import LogisticCoding, RowLayout

MAX_PARAMETERS = 4000
"""The standard errors invert a matrix with one row for each parameter of all nodes."""


class IncompleteFactor(NamedTuple):
    """A binary or categorical variable with missing values."""

    indices: np.ndarray  # of its dummies in v
    levels: np.ndarray  # (level, dummy): the standardised dummies of each level
    frequency: np.ndarray  # (level,)


class MissingPattern(NamedTuple):
    """The rows in which the same entries are missing."""

    rows: np.ndarray
    continuous_indices: np.ndarray  # in v, of the missing continuous entries
    factors: list[IncompleteFactor]  # those that are missing


@dataclass(frozen=True, eq=False)
class Problem:
    """A standardised data set, with its columns in the order of v."""

    dataset: Dataset
    layout: RowLayout
    columns: np.ndarray  # entry k + 1 of v is column `columns[k]` of the data set
    values: np.ndarray  # (n, column), 0 where missing
    missing_mask: np.ndarray  # (n, column)
    factors: list[IncompleteFactor]
    coding: LogisticCoding
    forced_mask: np.ndarray  # over `columns`: those in `always`
    excluded_mask: np.ndarray  # over `columns`: those in `auxiliary`
    y_center: float
    y_scale: float

    @property
    def n(self) -> int:
        """The number of rows."""
        return len(self.values)

    @property
    def penalized_mask(self) -> np.ndarray:
        """A mask over `columns` of the candidates for selection."""
        return ~(self.forced_mask | self.excluded_mask)

    @cached_property
    def patterns(self) -> list[MissingPattern]:
        """The rows, grouped by missingness pattern."""
        groups: dict[bytes, list[int]] = {}
        for row_index, is_missing in enumerate(self.missing_mask):
            groups.setdefault(is_missing.tobytes(), []).append(row_index)
        end = self.layout.first_node_index + self.layout.continuous_count
        return [
            MissingPattern(
                np.array(rows),
                np.flatnonzero(self.missing_mask[rows[0], :end]),
                [
                    factor
                    for factor in self.factors
                    if self.missing_mask[rows[0], factor.indices[0]]
                ],
            )
            for rows in groups.values()
        ]

    @cached_property
    def compressed_rows(self) -> list[np.ndarray]:
        """For each pattern, at most `column_count` rows with the same sum of v v' as its rows."""
        blocks = (self.values[pattern.rows] for pattern in self.patterns)
        return [
            block if len(block) <= self.layout.column_count else _compute_qr_factor(block)
            for block in blocks
        ]

    def get_column_name(self, index: int) -> str:
        """Return the name of the covariate at `index` in v."""
        return self.dataset.schema.names[self.columns[index - 1]]


def build_problem(
    dataset: Dataset, columns: np.ndarray, auxiliary: np.ndarray, mnar: bool
) -> Problem:
    """Return the problem for `columns`, which must not be constant.

    If `mnar` is true, v ends with one missingness indicator for each incomplete variable.
    """
    complete = columns[~dataset.incomplete[columns]]
    continuous, groups = _split_incomplete_columns(dataset, columns[dataset.incomplete[columns]])
    order = np.array([*complete, *continuous, *(j for group in groups for j in group)], dtype=int)
    indicator_columns = [*continuous, *(group[0] for group in groups)] if mnar else []
    is_linear = dataset.family.is_gaussian
    layout = RowLayout(
        len(complete), len(continuous), sum(map(len, groups)), len(indicator_columns), is_linear
    )
    _check_parameter_count(layout)
    center, scale = (dataset.y.mean(), dataset.y.std()) if is_linear else (0.0, 1.0)
    values = np.column_stack(
        [
            np.ones(dataset.n),
            dataset.standardize_columns(order),
            (dataset.y - center) / scale,
            np.isnan(dataset.X[:, indicator_columns]),
        ]
    )
    offsets = np.cumsum([layout.first_node_index + layout.continuous_count, *map(len, groups)])
    factors = [
        _build_factor(values, np.arange(offsets[k], offsets[k + 1])) for k in range(len(groups))
    ]
    missing_mask = np.isnan(values)
    return Problem(
        dataset=dataset,
        layout=layout,
        columns=order,
        values=np.where(missing_mask, 0.0, values),
        missing_mask=missing_mask,
        factors=factors,
        coding=_build_coding(layout, factors),
        forced_mask=np.isin(order, dataset.always),
        excluded_mask=np.isin(order, auxiliary),
        y_center=float(center),
        y_scale=float(scale),
    )


def _compute_qr_factor(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.qr(rows, mode="r"))


def _split_incomplete_columns(
    dataset: Dataset, incomplete: np.ndarray
) -> tuple[list[int], list[list[int]]]:
    """Return the continuous columns, and the dummy columns of each factor or binary variable."""
    first_dummy = {j: int(dummies[0]) for dummies in dataset.schema.factors for j in dummies}
    continuous = []
    groups: dict[int, list[int]] = {}
    for j in incomplete.tolist():
        column = dataset.X[:, j]
        if len(np.unique(column[~np.isnan(column)])) == 2:
            groups.setdefault(first_dummy.get(j, j), []).append(j)
        else:
            continuous.append(j)
    return continuous, list(groups.values())


def _build_factor(values: np.ndarray, indices: np.ndarray) -> IncompleteFactor:
    observed = values[~np.isnan(values[:, indices[0]])][:, indices]
    is_active = np.eye(len(indices) + 1, len(indices), -1, dtype=bool)
    fractions = (observed > 0).mean(axis=0)
    levels = np.where(is_active, observed.max(axis=0), observed.min(axis=0))
    return IncompleteFactor(indices, levels, np.array([max(1 - fractions.sum(), 0.0), *fractions]))


def _build_coding(layout: RowLayout, factors: list[IncompleteFactor]) -> LogisticCoding:
    outcome = np.eye(layout.column_count)
    at_risk = np.zeros_like(outcome)
    at_risk[0] = 1.0
    for indices, levels, _ in factors:
        for k, j in enumerate(indices):
            low, high = levels[0, k], levels[k + 1, k]
            outcome[[0, j], j] = -low / (high - low), 1 / (high - low)
            at_risk[:, indices[k + 1 :]] -= outcome[:, [j]]
    node_indices = layout.first_node_index + layout.logistic_nodes
    return LogisticCoding(outcome[:, node_indices], at_risk[:, node_indices])


def _check_parameter_count(layout: RowLayout) -> None:
    parameter_count = layout.node_count * (layout.first_node_index + layout.column_count - 1) // 2
    if parameter_count > MAX_PARAMETERS:
        raise ValueError(
            f"fit_penalized supports at most {MAX_PARAMETERS} coefficients, got {parameter_count} "
            f"for {layout.response_index - 1} columns of which {layout.response_node} are "
            "incomplete. Use jss.fit, or fewer columns."
        )
