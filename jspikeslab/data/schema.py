"""The names and factor levels of the covariates, and the encoding of tables that match them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from difflib import get_close_matches
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from .arrays import (
    ArrayOrPandas,
    check_finite,
    format_list,
    get_rounding_error,
    is_library_instance,
    make_default_names,
    to_array_or_pandas,
    to_native_dtype,
)
from .columns import check_numeric_identifiers, encode_dummies, find_levels, parse_numeric_column
from .labels import Labels, get_column_labels, make_default_labels, match_labels, reorder_values

if TYPE_CHECKING:  # fitting a NumPy array must not import pandas
    import pandas as pd


class SchemaDict(TypedDict):
    """The JSON representation of a `Schema` in saved results."""

    width: int  # `Schema.input_column_count`
    columns: list[str] | None
    levels: dict[str, list[str]]


@dataclass(frozen=True)
class Schema:
    """The mapping from the input columns to the p columns of the model.

    A numeric column maps to itself. A factor maps to a 0/1 dummy for each level but the first,
    named ``factor[level]``; a factor with one level maps to one constant column.

    Attributes:
        input_column_count: The number of input columns.
        columns: The names of the input columns, or None if the input is unlabelled.
        levels: The levels of each factor, by name, the reference level first.

    Examples:
        >>> schema = Schema(2, ("age", "site"), {"site": ("a", "b", "c")})
        >>> schema.names
        ['age', 'site[b]', 'site[c]']
        >>> schema.encode({"site": ["c"], "age": [31]}).tolist()
        [[31, 0, 1]]
    """

    input_column_count: int
    columns: tuple[str, ...] | None = None
    levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def from_column_count(cls, p: int) -> Schema:
        """Return the schema of an unlabelled matrix, whose columns are named x0, x1, ..."""
        return cls(p)

    @classmethod
    def from_labels(cls, labels: Labels | None, p: int) -> Schema:
        """Return the schema of p numeric columns, which are numbered if `labels` is None."""
        return cls(p, None if labels is None else tuple(map(str, labels.to_names().values)))

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, *, has_names: bool = True) -> Schema:
        """Infer the names and levels of `frame`. Pass `has_names=False` for generated names."""
        names = _get_column_names(frame)
        check_unique_names(names)
        check_numeric_identifiers(frame, names)
        levels = {}
        for j, dtype in enumerate(frame.dtypes):
            if dtype.kind not in "biuf":
                column_levels = find_levels(frame.iloc[:, j], f"Column {names[j]!r}")
                if column_levels:
                    levels[names[j]] = column_levels
        schema = cls(len(names), tuple(names) if has_names else None, levels)
        check_unique_names(schema.names)
        return schema

    @cached_property
    def names(self) -> list[str]:
        """The name of each of the model's p columns."""
        if not self.levels:
            return self._input_names
        return [name for input_name in self._input_names for name in self._expand_name(input_name)]

    @property
    def factors(self) -> list[np.ndarray]:
        """The indices of the dummies of each factor."""
        return [self.find_named_columns(input_name) for input_name in self.levels]

    @property
    def column_offsets(self) -> np.ndarray:
        """The index of the first model column of each input column, followed by p."""
        return np.cumsum(
            [0, *(len(self._expand_name(input_name)) for input_name in self._input_names)]
        )

    def find_named_columns(self, name: str) -> np.ndarray:
        """Return the indices of the model's columns of the column or factor `name`."""
        model_names = self._expand_name(name)
        if model_names[0] not in self._index_by_name:
            raise ValueError(format_unknown_column(name, self._input_names))
        return np.array([self._index_by_name[candidate] for candidate in model_names])

    def match_columns(self, labels: Labels, columns: np.ndarray | None = None) -> np.ndarray | None:
        """Return `match_labels` of column names against the model's `columns`, by default all.

        A factor's name expands to all of its dummies.
        """
        indices = range(len(self.names)) if columns is None else columns.tolist()
        names = tuple(self.names[j] for j in indices)
        if self.columns is None:
            # X has no labels, so it is ambiguous whether permuted positions request a reordering.
            positions = Labels("X", tuple(map(str, indices)), is_default=True)
            match_labels(labels, positions, allow_reorder=False)
        default_names = make_default_labels("X", self.input_column_count).values
        is_default = self.columns in (None, default_names)
        expansions = [self._expand_name(str(label)) for label in labels.values]
        dummy_labels = labels._replace(values=tuple(chain.from_iterable(expansions)))
        order = match_labels(dummy_labels, Labels("X", names, is_default))
        if len(dummy_labels.values) == len(expansions):
            return order
        return reorder_values(np.repeat(range(len(expansions)), list(map(len, expansions))), order)

    def align_values(
        self, values: object, input_name: str, columns: np.ndarray | None = None
    ) -> np.ndarray:
        """Return one value for each of `columns` as an array, by label from a Series or a dict."""
        labels = get_column_labels(values, input_name)
        array = np.asarray(list(values.values()) if isinstance(values, Mapping) else values)
        return (
            array if labels is None else reorder_values(array, self.match_columns(labels, columns))
        )

    def find_columns(self, selection: object, input_name: str) -> np.ndarray:
        """Return the columns that names, indices or a boolean mask select, in the order given."""
        p = len(self.names)
        is_label_index = self.columns is not None and is_library_instance(
            "pandas", selection, "Index"
        )
        items = selection.tolist() if hasattr(selection, "tolist") else selection
        items = (
            list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]
        )
        if items and all(isinstance(item, bool | np.bool_) for item in items):
            mask = self.align_values(selection, input_name)
            if mask.shape == (p,):
                return np.flatnonzero(mask)
        columns: list[int] = []
        for item in items:
            if is_label_index or isinstance(item, str | date):
                columns.extend(self.find_named_columns(str(item).strip()))
            elif np.ndim(item) == 0 and np.asarray(item).dtype.kind in "iu" and -p <= item < p:
                columns.append(int(item) % p)
            else:
                raise ValueError(
                    f"{input_name} must be column names, indices from 0 to {p - 1} or a mask of "
                    f"{p} booleans, got the entry {item!r}."
                )
        return np.array(columns, np.intp)

    def encode(self, X_new: object) -> np.ndarray:
        """Return new rows as an (m, p) matrix in the user's units, NaN where missing.

        A table is matched by name, in any order, and its other columns are ignored. An array is
        matched by position, and a vector is one row (or the one column, when there is only one).
        """
        table = to_array_or_pandas(X_new, "X")
        if table.ndim == 1:
            table = self._reshape_vector(table)
        if self._matches_by_name(X_new, table):
            table = self._select_columns(table)
        if table.shape[1] != self.input_column_count:
            raise ValueError(
                f"X has {table.shape[1]} columns but the training data had "
                f"{self.input_column_count} ({format_list(self._input_names)}). "
                "Pass the same columns as in the training data."
            )
        if isinstance(table, np.ndarray) and not self.levels:
            X = to_native_dtype(table)
        else:
            X, _ = self.encode_frame(table)
        if X.dtype.kind == "f":
            for j in np.flatnonzero(np.isinf(X).any(axis=0)):
                check_finite(X[:, j], f"Column {self.names[j]!r} of X")
        return X

    def encode_frame(self, table: ArrayOrPandas) -> tuple[np.ndarray, np.ndarray]:
        """Encode `table`, whose columns are in schema order, as an (m, p) matrix.

        Also return each column's relative rounding error, (p,).
        """
        import pandas as pd

        frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
        offsets = self.column_offsets
        indices_by_dtype: dict[np.dtype, list[int]] = {}
        blocks: list[tuple[np.ndarray, np.ndarray]] = []
        for j, (input_name, dtype) in enumerate(zip(self._input_names, frame.dtypes, strict=True)):
            if input_name in self.levels:
                block = encode_dummies(
                    frame.iloc[:, j], self.levels[input_name], f"Column {input_name!r}"
                )
            elif isinstance(dtype, np.dtype) and dtype.kind in "biuf":
                indices_by_dtype.setdefault(dtype, []).append(j)
                continue
            else:
                block = parse_numeric_column(frame.iloc[:, j], f"Column {input_name!r}")[:, None]
            blocks.append((np.arange(offsets[j], offsets[j + 1]), block))
        for indices in indices_by_dtype.values():
            # Slicing a wide frame is much faster than indexing it with a list.
            is_contiguous = indices[-1] - indices[0] + 1 == len(indices)
            indexer = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
            block = frame.iloc(axis=1)[indexer].to_numpy()
            blocks.append((offsets[indices], block))
        return _assemble_blocks(blocks, (len(frame), int(offsets[-1])))

    def to_dict(self) -> SchemaDict:
        """Return the schema as JSON-serialisable values."""
        return {
            "width": self.input_column_count,
            "columns": None if self.columns is None else list(self.columns),
            "levels": {name: list(levels) for name, levels in self.levels.items()},
        }

    @classmethod
    def from_dict(cls, saved: SchemaDict) -> Schema:
        """Rebuild a schema from the result of `to_dict`."""
        columns = None if saved["columns"] is None else tuple(saved["columns"])
        levels = {name: tuple(levels) for name, levels in saved["levels"].items()}
        return cls(saved["width"], columns, levels)

    @cached_property
    def _input_names(self) -> list[str]:
        if self.columns is None:
            return make_default_names(self.input_column_count)
        return list(self.columns)

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.names)}

    def _expand_name(self, input_name: str) -> list[str]:
        levels = self.levels.get(input_name)
        if levels is None:
            return [input_name]
        return [f"{input_name}[{level}]" for level in levels[1:] or levels]

    def _reshape_vector(self, vector: ArrayOrPandas) -> ArrayOrPandas:
        if isinstance(vector, np.ndarray):
            return vector[:, None] if self.input_column_count == 1 else vector[None, :]
        return (
            vector.to_frame(self._input_names[0])
            if self.input_column_count == 1
            else vector.to_frame().T
        )

    def _matches_by_name(self, data: object, table: ArrayOrPandas) -> bool:
        if isinstance(table, np.ndarray) or not has_column_names(data):
            return False
        return self.columns is not None or set(self._input_names) <= set(_get_column_names(table))

    def _select_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        names = _get_column_names(frame)
        if names == self._input_names:  # reordering a wide frame is slow
            return frame
        index_by_name = {name: j for j, name in enumerate(names)}
        missing_names = [
            input_name for input_name in self._input_names if input_name not in index_by_name
        ]
        if missing_names:
            raise ValueError(
                f"The new data lack {len(missing_names)} of the training columns: "
                f"{format_list(missing_names)}. Their columns are {format_list(names)}."
            )
        check_unique_names(
            [name for name in names if name in self.levels or name in self._index_by_name]
        )
        return frame.take([index_by_name[input_name] for input_name in self._input_names], axis=1)


def format_unknown_column(name: str, names: Sequence[str]) -> str:
    """Return the error message for the unknown column `name`, with close matches in `names`."""
    matches = [candidate for candidate in names if candidate.lower() == name.lower()]
    matches = matches or get_close_matches(name, names)
    hint = (
        f"Did you mean {format_list(matches)}?"
        if matches
        else f"The columns are {format_list(names)}."
    )
    return f"There is no column {name!r}. {hint}"


def has_column_names(data: object) -> bool:
    """Return whether `data` is a table or a labelled row, as opposed to an array or a list."""
    dtype = getattr(data, "dtype", None)
    return (
        isinstance(data, Mapping)
        or hasattr(data, "columns")
        or hasattr(data, "iloc")
        or bool(getattr(dtype, "names", None))
    )


def _get_column_names(frame: pd.DataFrame) -> list[str]:
    return [str(label).strip() for label in frame.columns.tolist()]


def check_unique_names(names: Sequence[str]) -> None:
    """Raise ValueError if `names` has duplicates."""
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise ValueError(
            f"More than one column is named {format_list(duplicates)}. Rename or drop one."
        )


def _assemble_blocks(
    blocks: list[tuple[np.ndarray, np.ndarray]], shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Assemble (column indices, block) pairs into one matrix of the narrowest common dtype.

    Also return each column's relative rounding error.
    """
    dtype = np.result_type(*{_get_narrowest_dtype(to_native_dtype(block)) for _, block in blocks})
    eps = np.empty(shape[1])
    for indices, block in blocks:
        eps[indices] = get_rounding_error(block.dtype)
    if len(blocks) == 1:
        return to_native_dtype(blocks[0][1]).astype(dtype, copy=False), eps
    X = np.empty(shape, dtype, order="F")
    for indices, block in blocks:
        X[:, indices] = block
    return X, eps


def _get_narrowest_dtype(block: np.ndarray) -> np.dtype:
    int8 = np.iinfo(np.int8)
    fits_int8 = block.dtype.kind in "iu" and (
        int8.min <= block.min(initial=0) and block.max(initial=0) <= int8.max
    )
    return int8.dtype if fits_int8 else block.dtype
