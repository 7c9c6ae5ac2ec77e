"""Groups of columns that enter and leave a model together."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from .arrays import format_list
from .labels import get_column_labels
from .schema import Schema

GroupLabel = str | int


class ColumnGroups(NamedTuple):
    """A partition of the p columns. Groups are numbered in the order of their first columns.

    Attributes:
        labels: The label of each group.
        codes: (p,) the number of each column's group.
        lead_indices: (p,) the first non-constant column of each column's group, which represents
            the group in a model. A constant column is in no model, and has its own index.
    """

    labels: tuple[GroupLabel, ...]
    codes: np.ndarray
    lead_indices: np.ndarray

    @classmethod
    def from_labels(cls, labels: list[GroupLabel], is_constant: np.ndarray) -> "ColumnGroups":
        """Return the groups of the columns with equal `labels`."""
        code_by_label = {label: code for code, label in enumerate(dict.fromkeys(labels))}
        codes, columns = np.array([code_by_label[x] for x in labels]), np.arange(len(labels))
        first_columns = np.full(len(code_by_label), len(codes))
        np.minimum.at(first_columns, codes[~is_constant], columns[~is_constant])
        lead_indices = np.where(is_constant, columns, first_columns[codes])
        return cls(tuple(code_by_label), codes, lead_indices)

    def to_schema(self) -> Schema:
        """Return the schema that has one variable for each group, for a labelled prior."""
        return Schema(len(self.labels), tuple(map(str, self.labels)))

    def select_representatives(self, priority: np.ndarray) -> np.ndarray:
        """Return each group's first column of maximum `priority`, (p,)."""
        order = np.lexsort((-priority.astype(float), self.codes))
        return order[np.searchsorted(self.codes[order], np.arange(len(self.labels)))]

    def expand_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return the non-constant columns of the groups of `columns`, in the order of `columns`."""
        leads = dict.fromkeys(self.lead_indices[columns].tolist())
        members = [np.flatnonzero(self.lead_indices == lead) for lead in leads]
        return np.concatenate([np.empty(0, np.intp), *members])


def read_group_labels(groups: object, schema: Schema) -> list[GroupLabel]:
    """Return the `groups` argument of a fit as one label for each of the model's p columns."""
    import pandas as pd

    if isinstance(groups, Mapping) or get_column_labels(groups, "groups") is not None:
        labels = schema.align_values(pd.Series(groups, dtype=object), "groups")
    else:
        labels = np.array(groups, object)
    p, input_count = len(schema.names), schema.input_column_count
    if labels.shape == (input_count,):
        labels = np.repeat(labels, np.diff(schema.column_offsets))
    if labels.shape != (p,):
        counts = f"{p}" if p == input_count else f"{input_count}, or {p} with the dummy variables"
        raise ValueError(
            f"groups must have one label for each column of X ({counts}), got shape "
            f"{labels.shape}. Columns with equal labels form a group."
        )
    invalid_columns = np.flatnonzero(pd.isna(labels) | (labels == ""))
    if len(invalid_columns):
        names = format_list(schema.names[j] for j in invalid_columns)
        raise ValueError(
            f"groups must have no missing label, got none for {names}. Give an ungrouped column a "
            "label of its own, such as its name."
        )
    return list(map(_to_group_label, labels))


def get_factor_labels(schema: Schema, always: np.ndarray) -> list[GroupLabel]:
    """Return the default label of each of the p columns: the name of its input column.

    If only some dummy variables of a factor are in `always`, each of those is its own group.
    """
    labels: list[GroupLabel] = list(schema.names)
    for name, dummies in zip(schema.levels, schema.factors, strict=True):
        candidates = np.setdiff1d(dummies, always)
        for column in candidates if len(candidates) else dummies:
            labels[column] = name
    return labels


def get_input_labels(schema: Schema) -> list[GroupLabel]:
    """Return the labels of columns that are selected separately; a binary factor has its name."""
    labels: list[GroupLabel] = list(schema.names)
    for name, dummies in zip(schema.levels, schema.factors, strict=True):
        if len(dummies) == 1:
            labels[dummies[0]] = name
    return labels


def _to_group_label(label: Hashable) -> GroupLabel:
    """Return `label` as a value that JSON preserves."""
    if not isinstance(label, Hashable):
        raise TypeError(
            f"groups must have one scalar label for each column of X, got the entry {label!r}. "
            "For example, [0, 0, 1] groups the first two of three columns."
        )
    is_number = isinstance(label, int | float | np.integer | np.floating)
    return int(label) if is_number and float(label).is_integer() else str(label).strip()  # type: ignore[arg-type,call-overload]
