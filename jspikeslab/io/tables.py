"""Write tables as CSV or TSV (optionally compressed), Parquet or xlsx, according to the suffix."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from .files import write_atomically

_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "xlsx", ".tsv": "tsv", ".tab": "tsv"}
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".zst")
_REQUIRED_LIBRARIES = {"parquet": "pyarrow", "xlsx": "openpyxl", ".zst": "zstandard"}
_FORMULA_PREFIX = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def get_table_format(path: str | os.PathLike[str]) -> str:
    """Return the format that the suffix of `path` implies, and check that its library is installed.

    Examples:
        >>> get_table_format("genes.TSV.gz"), get_table_format("genes.txt")
        ('tsv', 'csv')
    """
    name = Path(Path(path).name.lower())
    suffix = Path(name.stem).suffix if name.suffix in _COMPRESSION_SUFFIXES else name.suffix
    if suffix in (".xls", ".ods"):
        raise ValueError(f"{path} is in the {suffix} format, which is not supported. Use .xlsx.")
    table_format = _FORMATS.get(suffix, "csv")
    for library in filter(None, map(_REQUIRED_LIBRARIES.get, (table_format, name.suffix))):
        if find_spec(library) is None:
            raise ImportError(f"{path} requires {library}: pip install 'jspikeslab[tables]'.")
    return table_format


def get_default_separator(table_format: str) -> str:
    """Return the field separator of the format "csv" or "tsv"."""
    return "\t" if table_format == "tsv" else ","


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `frame` atomically and without its index, in the format of the suffix of `path`.

    Text that a spreadsheet would evaluate as a formula is escaped, except in Parquet.

    Examples:
        >>> write_table(pd.DataFrame({"name": ["=1+1"], "coef": [-2]}), output_directory / "a.csv")
        >>> (output_directory / "a.csv").read_text().split()
        ['name,coef', "'=1+1,-2"]
    """
    table_format = get_table_format(path)
    with write_atomically(path) as temporary_path:
        if table_format == "parquet":
            frame.to_parquet(temporary_path, index=False)
        elif table_format == "xlsx":
            escape_frame_formulas(frame).to_excel(temporary_path, index=False, engine="openpyxl")
        else:
            separator = get_default_separator(table_format)
            escape_frame_formulas(frame).to_csv(temporary_path, index=False, sep=separator)


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula.

    Examples:
        >>> escape_formula("=1+1"), escape_formula("dose"), escape_formula(-1)
        ("'=1+1", 'dose', -1)
    """
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def escape_frame_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `frame` with `escape_formula` applied to every column name and text cell."""
    escaped = frame.rename(columns=escape_formula)
    for j in find_text_columns(escaped):
        escaped.isetitem(j, escaped.iloc[:, j].astype(object).map(escape_formula))
    return escaped


def find_text_columns(frame: pd.DataFrame) -> list[int]:
    """Return the indices of the columns that can contain strings."""
    return [j for j, dtype in enumerate(frame.dtypes) if dtype.kind in "OU"]
