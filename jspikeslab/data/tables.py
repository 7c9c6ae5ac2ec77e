"""Read tables from CSV or TSV (optionally compressed), Parquet or xlsx files."""

import os
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import pandas as pd

from ..core.validation import validate_integer
from ..io.tables import find_text_columns, get_default_separator, get_table_format
from .arrays import format_list
from .schema import check_unique_names

DEFAULT_MISSING_MARKERS = (
    "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", ".", "?",
)  # fmt: skip
"""Text that marks a missing value, like an empty cell. "None" is excluded: it is often a level."""

MAX_SKIPPED_ROWS = 100_000
MAX_TOTALS_COLUMNS = 50  # `check_no_totals` examines only the first columns
TOTALS_RTOL = 1e-3

_TEXT_OPTIONS = ("separator", "decimal", "encoding", "skip_rows", "missing")
_OPTIONS_BY_FORMAT = {"parquet": (), "xlsx": ("sheet", "skip_rows", "missing")}
_SEPARATOR_HINTS = {
    ";": "semicolons. Pass --separator ';', and --decimal ',' if its numbers have decimal commas",
    "\t": "tabs. Pass --separator tab",
    ",": "commas. Pass --separator ','",
    "|": "vertical bars. Pass --separator '|'",
}
_TITLE_HINT = "If a title or notes precede the column names, pass --skip-rows N"
_SHEET_HINT = " If the table is on another sheet, pass --sheet NAME."


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    missing: Sequence[str] | None = None,
    sheet: str | None = None,
    text: Collection[str] = (),
) -> pd.DataFrame:
    """Read a table whose first row contains the column names. The format is never auto-detected.

    Empty rows, empty unnamed columns, surrounding whitespace, and row labels in an unnamed first
    column are dropped. The index numbers the data rows from 1.

    Args:
        path: A local file, whose suffix determines its format.
        separator: The field separator. The default is a tab for .tsv and .tab, otherwise a comma.
        decimal: The decimal mark, "." by default.
        encoding: The text encoding. The default is UTF-8, with or without a byte order mark.
        skip_rows: The number of lines before the column names.
        missing: The strings that mark a missing value, instead of `DEFAULT_MISSING_MARKERS`.
        sheet: The sheet of a workbook, the first by default.
        text: The names of columns to read as strings, even if they look numeric.

    Examples:
        >>> _ = (output_directory / "a.csv").write_text("dose ; y\\n0,5;NA\\n;\\n")
        >>> read_table(output_directory / "a.csv", separator=";", decimal=",").to_dict("list")
        {'dose': [0.5], 'y': [nan]}
    """
    path, table_format = Path(path), get_table_format(path)
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}. Give the path of a table.")
    format_options = {
        "separator": separator,
        "decimal": decimal,
        "encoding": encoding,
        "skip_rows": skip_rows,
        "missing": missing,
        "sheet": sheet,
    }
    for name, value in format_options.items():
        if value is not None and name not in _OPTIONS_BY_FORMAT.get(table_format, _TEXT_OPTIONS):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to a {table_format} file.")
    if skip_rows is not None:
        validate_integer("--skip-rows", skip_rows, 0, MAX_SKIPPED_ROWS)
    missing_markers = ["", *(DEFAULT_MISSING_MARKERS if missing is None else missing)]
    if table_format == "parquet":
        frame = _call_reader(pd.read_parquet, path)
        return _clean_frame(frame, [str(name).strip() for name in frame.columns], [""], path)
    reader_options: dict[str, object]
    if table_format == "xlsx":
        reader, reader_options = pd.read_excel, {"sheet_name": sheet or 0, "engine": "openpyxl"}
    else:
        separator = separator or get_default_separator(table_format)
        reader = pd.read_csv
        reader_options = _build_csv_options(separator, decimal or ".", encoding or "utf-8")
    reader_options |= {"skiprows": skip_rows, "keep_default_na": False}
    # The header is read separately because pandas silently renames duplicate and empty names.
    first_row = _call_reader(reader, path, header=None, nrows=1, dtype=object, **reader_options)
    header = first_row.to_numpy().ravel()
    names = [str(name).strip() for name in header]
    _check_header(names, path)
    reader_options["dtype"] = {name: str for name in header if str(name).strip() in text} or None
    frame = _call_reader(reader, path, na_values=missing_markers, **reader_options)
    frame = _clean_frame(frame, names, missing_markers, path)
    if decimal == ",":
        _check_no_decimal_points(frame, text)
    return frame


def check_no_totals(frame: pd.DataFrame) -> None:
    """Raise ValueError if the last row contains the column totals, which would dominate a fit."""
    values = frame.iloc[:, :MAX_TOTALS_COLUMNS].select_dtypes("number").astype(float)
    last_row, sums = values.iloc[-1], values.iloc[:-1].sum()
    matches_sum = ((last_row - sums).abs() <= TOTALS_RTOL * last_row.abs())[last_row.notna()]
    exceeds_other_rows = last_row.abs() > values.iloc[:-1].abs().max()
    if matches_sum.all() and exceeds_other_rows.sum() >= 2:
        raise ValueError(
            f"The last row (data row {frame.index[-1]}) contains the totals of the rows above it. "
            "Delete it from the table."
        )


def _build_csv_options(separator: str, decimal: str, encoding: str) -> dict[str, object]:
    if len(separator) != 1 or decimal not in (".", ",") or separator == decimal == ".":
        raise ValueError(
            f"--separator must be one character and --decimal a point or a comma, "
            f"got {separator!r} and {decimal!r}."
        )
    return {
        "sep": separator,
        "decimal": decimal,
        "encoding": encoding,
        "index_col": False,
        "skipinitialspace": True,
        "low_memory": False,
    }


def _call_reader(
    reader: Callable[..., pd.DataFrame], path: Path, **options: object
) -> pd.DataFrame:
    """Call a pandas reader, and convert its errors to a ValueError that states the remedy."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            return reader(path.resolve(), **options)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {options.get('encoding')} text. Save it as UTF-8, or name its "
            "encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from error
    except pd.errors.EmptyDataError as error:
        raise ValueError(f"{path} is empty.") from error
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        detail = str(error).rpartition("C error: ")[2].strip().rstrip(".")
        if isinstance(error, Warning):
            detail = "they have more cells than there are names"
        raise ValueError(
            f"The rows of {path} do not match its column names ({detail}). {_TITLE_HINT}; "
            "otherwise look for an unclosed quote, or an unquoted separator or decimal comma."
        ) from error
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each decompressor and format raises different exception types
        raise ValueError(
            f"Could not read {path} as a {get_table_format(path)} file: {error}"
        ) from error


def _check_header(names: list[str], path: Path) -> None:
    if len(names) == 1 and get_table_format(path) != "xlsx":
        for separator, hint in _SEPARATOR_HINTS.items():
            if separator in names[0]:
                raise ValueError(
                    f"{path} begins {names[0][:40]!r}, so its cells seem to be separated by "
                    f"{hint}. {_TITLE_HINT}."
                )


def _clean_frame(
    frame: pd.DataFrame, names: list[str], missing_markers: list[str], path: Path
) -> pd.DataFrame:
    check_unique_names([name for name in names if name])
    frame.columns = names = names + [""] * (frame.shape[1] - len(names))
    frame.index = pd.RangeIndex(1, len(frame) + 1, name="data row")
    for j in find_text_columns(frame):
        if isinstance(frame.dtypes.iloc[j], pd.CategoricalDtype):
            continue
        cells = frame.iloc[:, j].map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
        frame.isetitem(j, cells.mask(cells.isin(missing_markers)))
    if frame.shape[1] and frame.iloc[:, 0].hasnans:  # avoids scanning every column of a wide table
        frame = frame.dropna(how="all")
    if frame.empty:
        hint = _SHEET_HINT if get_table_format(path) == "xlsx" else ""
        raise ValueError(f"{path} has no rows of data.{hint}")
    for j, name in enumerate(names):
        if not (
            name
            or frame.iloc[:, j].isna().all()
            or (j == 0 and _is_row_label_column(frame.iloc[:, j]))
        ):
            raise ValueError(
                f"Column {j + 1} of {path} has values but no name; the first row is "
                f"{format_list(names)}. {_TITLE_HINT}; otherwise name the column."
            )
    return frame.drop(columns="") if "" in names else frame


def _is_row_label_column(column: pd.Series) -> bool:
    return column.is_unique and (column.dtype.kind != "f" or bool((column % 1 == 0).all()))


def _check_no_decimal_points(frame: pd.DataFrame, text: Collection[str]) -> None:
    for j in find_text_columns(frame):
        cells = frame.iloc[:, j].astype(str)
        if cells.name in text:
            continue
        for row, cell in cells[cells.str.fullmatch(r"[-+]?\d*\.\d+", na=False)].items():
            raise ValueError(
                f"Column {cells.name!r} has {cell!r} in data row {row}, but the decimal mark is "
                "a comma. Remove the thousands separators, or omit --decimal."
            )
