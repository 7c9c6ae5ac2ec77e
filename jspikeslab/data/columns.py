"""Parse a pandas column as numbers or as the levels of a factor.

`name` is the column's description in error messages, such as "Column 'dose'".
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Sequence
from decimal import Decimal
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from .arrays import format_list, is_library_instance

if TYPE_CHECKING:  # fitting a NumPy array must not import pandas
    import pandas as pd

MAX_TEXT_LEVELS = 100
"""A text column with more distinct values than this must be declared categorical."""

_FORMATTED_NUMBER = re.compile(r"[-+\u2212($€£¥\s]*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[-%)$€£¥\s]*")
_IDENTIFIER_NAME = re.compile(r"(?i:^id$|[\W_]id$)|[a-z]I[dD]$")
_EXCLUDE_HINT = "Drop the column (--exclude on the command line)"
_CATEGORICAL_HINT = (
    "declare it categorical (astype('category'), or --categorical on the command line)"
)


def format_level(value: object) -> str:
    """Return the canonical text of a level, so that 2, 2.0 and " 2" are the same level.

    Examples:
        >>> format_level(2.0), format_level(" north ")
        ('2', 'north')
    """
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()


def factorize_column(column: pd.Series, name: str) -> tuple[np.ndarray, list[Hashable]]:
    """Return each row's integer code, and the distinct values with whitespace stripped.

    A missing value or an empty string has code -1.
    """
    import pandas as pd

    try:
        codes, uniques = pd.factorize(column)
    except (TypeError, NotImplementedError) as error:
        raise TypeError(
            f"{name} must contain scalars, got lists or other containers. Give one value per cell."
        ) from error
    code_by_value: dict[Hashable, int] = {}
    stripped = [value.strip() if isinstance(value, str) else value for value in uniques.tolist()]
    merged_codes = [
        -1 if value == "" else code_by_value.setdefault(value, len(code_by_value))
        for value in stripped
    ]
    return np.array([*merged_codes, -1])[codes], list(code_by_value)


def sort_levels(column: pd.Series, values: list[Hashable]) -> list[Hashable]:
    """Sort `values` by the categories of a categorical `column`, else numbers before strings."""
    if _is_categorical(column):
        rank = {format_level(level): i for i, level in enumerate(column.cat.categories)}
        return sorted(values, key=lambda value: rank[format_level(value)])
    return sorted(values, key=lambda value: (isinstance(value, str), value))


def _is_categorical(column: pd.Series) -> bool:
    return is_library_instance("pandas", column.dtype, "CategoricalDtype")


def _parse_number(value: object) -> float | None:
    if isinstance(value, Real | Decimal | np.bool_):
        return float(value)
    if not isinstance(value, str) or "_" in value:
        return None
    try:
        return float(value.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def _format_row_label(column: pd.Series, codes: np.ndarray, code: int) -> str:
    """Return the index label of the first row with `code`, for an error message."""
    row_index = int(np.argmax(codes == code))
    return f"{column.index.name or 'row'} {column.index[row_index]}"


def _get_numeric_dtype(column: pd.Series, name: str) -> np.dtype | None:
    """Return the NumPy dtype of a numeric column, or None for a text or categorical column."""
    dtype = column.dtype
    if dtype.kind in "cmM":
        raise TypeError(
            f"{name} has the unsupported dtype {dtype}. Convert it to real numbers, or drop it."
        )
    if dtype.kind not in "biuf":
        return None
    return np.dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)))


def parse_numeric_column(column: pd.Series, name: str, hint: str = "") -> np.ndarray:
    """Return `column` as a numeric array, with NaN for missing values.

    Raises:
        ValueError: If a value is not a number. The message ends with `hint`.
    """
    dtype = _get_numeric_dtype(column, name)
    if dtype is not None:
        if not column.hasnans:
            return column.to_numpy(dtype=dtype)
        return column.to_numpy(dtype=dtype if dtype.kind == "f" else np.float64, na_value=np.nan)
    codes, values = factorize_column(column, name)
    parsed = [_parse_number(value) for value in values]
    if None in parsed:
        code = parsed.index(None)
        if _FORMATTED_NUMBER.fullmatch(str(values[code])):
            remedy = "Use a decimal point, and no comma, thousands separator or unit"
        else:
            remedy = "Correct the cell, or leave it empty if the value is missing"
        raise ValueError(
            f"{name} must be numeric, got {values[code]!r} in "
            f"{_format_row_label(column, codes, code)}. {remedy}{hint}."
        )
    return np.array([*parsed, np.nan], dtype=np.float64)[codes]


def find_levels(column: pd.Series, name: str) -> tuple[str, ...] | None:
    """Return the levels of a factor, the reference level first, or None for a numeric column."""
    if _get_numeric_dtype(column, name) is not None:
        return None
    _, values = factorize_column(column, name)
    if not values:
        return None
    if not _is_categorical(column):
        if any(
            _parse_number(value) is not None or _FORMATTED_NUMBER.fullmatch(str(value))
            for value in values
        ):
            parse_numeric_column(column, name, f". If the column is a factor, {_CATEGORICAL_HINT}")
            return None
        _check_text_factor(values, int(column.count()), name)
    return tuple(dict.fromkeys(map(format_level, sort_levels(column, values))))


def _check_text_factor(values: list[Hashable], row_count: int, name: str) -> None:
    """Raise unless `values` are strings, few enough, and distinct after normalisation."""
    for value in values:
        if not isinstance(value, str):
            raise TypeError(
                f"{name} must contain numbers or text, got {type(value).__name__} values such as "
                f"{value}. Convert them to numbers, or drop the column."
            )
    if len(values) > min(MAX_TEXT_LEVELS, max(2, row_count / 2)):
        raise ValueError(
            f"{name} looks like an identifier or free text: it has {len(values)} distinct values "
            f"in {row_count} rows ({format_list(values)}). {_EXCLUDE_HINT}, or if it is a factor, "
            f"{_CATEGORICAL_HINT}."
        )
    first_spellings: dict[str, str] = {}
    for level in map(str, values):
        tokens = unicodedata.normalize("NFKC", level).casefold().rstrip(".").split()
        normalized = "".join(filter(str.isprintable, " ".join(tokens)))
        first_spelling = first_spellings.setdefault(normalized, level)
        if first_spelling != level:
            raise ValueError(
                f"{name} has both {first_spelling!a} and {level!a}, which look like two spellings "
                f"of one level. Use one spelling, or if they are distinct, {_CATEGORICAL_HINT}."
            )


def check_numeric_identifiers(frame: pd.DataFrame, names: Sequence[str]) -> None:
    """Raise ValueError if a column is named like an identifier and contains unique integers."""
    for j, name in enumerate(names):
        if _IDENTIFIER_NAME.search(name):
            column = frame.iloc[:, j]
            if column.dtype.kind in "iuf" and column.is_unique and (column % 1 == 0).all():
                raise ValueError(
                    f"Column {name!r} looks like an identifier: it has a distinct integer in "
                    f"every row. {_EXCLUDE_HINT}, or rename it if it is a covariate."
                )


def encode_dummies(column: pd.Series, levels: Sequence[str], name: str) -> np.ndarray:
    """Return a 0/1 column for each level but the first. A missing value gives a row of NaN."""
    codes, values = factorize_column(column, name)
    index_by_level = {level: i for i, level in enumerate(levels)}
    for code, value in enumerate(values):
        if format_level(value) not in index_by_level:
            raise ValueError(
                f"{name} has the level {format_level(value)!r} in "
                f"{_format_row_label(column, codes, code)}, which is not in the training data. "
                f"The known levels are {format_list(levels)}."
            )
    level_indices = np.array([*(index_by_level[format_level(value)] for value in values), -1])[
        codes
    ]
    dummy_levels = np.arange(min(1, len(levels) - 1), len(levels))
    dummies = (level_indices[:, None] == dummy_levels).view(np.int8)
    if level_indices.min(initial=0) >= 0:
        return dummies
    return np.where(level_indices[:, None] < 0, np.nan, dummies)
