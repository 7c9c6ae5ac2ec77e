"""Match the labels that two inputs give to the same rows or columns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from .arrays import format_list, is_pandas


class Labels(NamedTuple):
    """The labels along one axis of an input.

    Attributes:
        input_name: The input's name in error messages.
        values: One label for each position.
        is_default: Whether the labels are the positions 0, 1, ..., as in a default `RangeIndex`.
    """

    input_name: str
    values: tuple[Hashable, ...]
    is_default: bool = False

    def to_names(self) -> Labels:
        """Return the labels as column names, so that 7 and "7" are the same column."""
        return self._replace(values=tuple(str(label).strip() for label in self.values))


def get_labels(data: object, input_name: str, axis: int = 0) -> Labels | None:
    """Return the labels along an axis of a pandas object, or None for any other input."""
    if not is_pandas(data):
        return None
    import pandas as pd

    axes = data.axes
    if axis >= len(axes):
        return None
    index = axes[axis]
    is_default = (
        isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1) and not index.name
    )
    return Labels(input_name, tuple(index.tolist()), is_default)


def match_labels(
    labels: Labels | None, reference: Labels | None, *, allow_reorder: bool = True
) -> np.ndarray | None:
    """Return the indices that put `labels` in the order of `reference`, or None to keep the order.

    Default labels are paired by position, unless the other side is a permutation of them.

    Raises:
        ValueError: If the labels differ, or only their order does and reordering is ambiguous or
            not allowed.

    Examples:
        >>> match_labels(Labels("z", ("b", "c", "a")), Labels("R", ("a", "b", "c"))).tolist()
        [2, 0, 1]
    """
    if labels is None or reference is None or labels.values == reference.values:
        return None
    index_by_label = {label: index for index, label in enumerate(labels.values)}
    reference_set = set(reference.values)
    input_names = f"{reference.input_name} and {labels.input_name}"
    positional_hint = (
        f"or pass the values of {labels.input_name} as an array to match them by position."
    )
    if index_by_label.keys() != reference_set:
        if labels.is_default or reference.is_default:
            return None
        unmatched = {
            reference.input_name: [
                label for label in reference.values if label not in index_by_label
            ],
            labels.input_name: [label for label in labels.values if label not in reference_set],
        }
        differences = (
            f"only {input_name} has {format_list(values)}"
            for input_name, values in unmatched.items()
            if values
        )
        raise ValueError(
            f"{input_names} have different labels: {'; '.join(differences)}. Select the same "
            f"labels in both, {positional_hint}"
        )
    is_unique = len(index_by_label) == len(labels.values) == len(reference.values)
    if allow_reorder and is_unique and not labels.is_default:
        return np.array([index_by_label[label] for label in reference.values], np.intp)
    raise ValueError(
        f"{input_names} have the same labels in different orders: {format_list(reference.values)} "
        f"and {format_list(labels.values)}. Align them with .loc, {positional_hint}"
    )


def check_row_labels(**inputs: object) -> None:
    """Raise ValueError unless all labelled inputs have the same row labels, in the same order."""
    labelled = [(input_name, data) for input_name, data in inputs.items() if is_pandas(data)]
    for (reference_name, reference), (input_name, data) in combinations(labelled, 2):
        if not data.index.equals(reference.index):
            labels = get_labels(data, input_name)
            match_labels(labels, get_labels(reference, reference_name), allow_reorder=False)


def get_column_labels(values: object, input_name: str) -> Labels | None:
    """Return the index of a Series or the keys of a mapping as column names, else None."""
    labels = Labels(input_name, tuple(values)) if isinstance(values, Mapping) else None
    labels = labels or get_labels(values, input_name)
    return labels and labels.to_names()


def make_default_labels(input_name: str, column_count: int) -> Labels:
    """Return the default labels of `count` columns."""
    return Labels(input_name, tuple(range(column_count)), is_default=True).to_names()


def reorder_values(values: Sequence[object] | np.ndarray, indices: np.ndarray | None) -> np.ndarray:
    """Apply the permutation from `match_labels` to the first axis of `values`."""
    return np.asarray(values) if indices is None else np.asarray(values)[indices]
