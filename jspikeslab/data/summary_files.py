"""Read a table of GWAS statistics and an LD matrix, and match their variables."""

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from .arrays import format_list
from .schema import format_unknown_column
from .tables import DEFAULT_MISSING_MARKERS

COLUMN_ALIASES = {
    "id": ("id", "snp", "rsid", "variant", "variant_id", "markername", "variable"),
    "z": ("z", "zscore", "z_score", "z_stat", "t_stat", "stat"),
    "beta": ("beta", "beta_hat", "b", "effect"),
    "se": ("se", "stderr", "standard_error"),
    "n": ("n", "obs_ct", "nmiss"),
}
"""The column names, in lower case, that are recognised without the option of that name."""

BIM_COLUMN_COUNT, BIM_ID_COLUMN = 6, 1


def find_columns(
    frame: pd.DataFrame, roles: list[str], requested: Mapping[str, str | None]
) -> dict[str, str]:
    """Map each of `roles` to its `requested` column, or else to its alias if there is one."""
    columns = {}
    for role in roles:
        name = requested[role]
        if name is not None and name not in frame.columns:
            raise ValueError(f"--{role}: {format_unknown_column(name, list(frame.columns))}")
        aliases = COLUMN_ALIASES[role]
        matches = [name] if name else [c for c in frame if c.lower().lstrip("#") in aliases]
        if len(matches) > 1:
            raise ValueError(
                f"The columns {format_list(matches)} are ambiguous. Choose one with --{role} NAME."
            )
        if matches:
            columns[role] = matches[0]
    return columns


def read_ld_matrix(path: Path, id_path: Path | None) -> tuple[np.ndarray, list[str] | None]:
    """Return a square matrix from a .npy or text file, and the identifiers of its variables.

    The identifiers come from `id_path`, a header row, or the .vars file that PLINK 2 writes.
    """
    try:
        matrix, identifiers = (
            (np.load(path, mmap_mode="r"), None) if path.suffix == ".npy" else _read_text(path)
        )
        if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or matrix.dtype.kind not in "iuf":
            raise ValueError(f"it has the shape {matrix.shape} and the dtype {matrix.dtype}")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path} must be a square matrix of correlations, as from PLINK's --r square, "
            f"separated by commas only if it is a .csv file: {str(error).strip()}"
        ) from error
    variables_path = path.with_name(f"{path.name}.vars")
    if id_path is None and identifiers is None and variables_path.is_file():
        id_path = variables_path
    if id_path is not None:
        listed_identifiers = _read_identifiers(id_path)
        if len(listed_identifiers) != len(matrix):
            raise ValueError(
                f"{id_path} has {len(listed_identifiers)} identifiers, but {path} has "
                f"{len(matrix)} variables. List one per line, without a header."
            )
        if identifiers not in (None, listed_identifiers):
            raise ValueError(f"{id_path} differs from the header of {path}. Omit --ld-ids.")
        identifiers = listed_identifiers
    return matrix, identifiers


def match_variables(
    statistics: pd.DataFrame,
    table_identifiers: pd.Series | None,
    ld_identifiers: list[str] | None,
    p: int,
) -> tuple[pd.DataFrame, list[str] | None]:
    """Return the rows of `statistics` in the order of the p variables of LD, and their names."""
    if ld_identifiers is None:
        if len(statistics) != p:
            raise ValueError(
                f"The table has {len(statistics)} rows but the LD matrix has {p} variables, and no "
                "identifiers by which to match them. List those in a file for --ld-ids."
            )
        if table_identifiers is None:
            return statistics, None
        for row in table_identifiers.index[table_identifiers.isna()]:
            raise ValueError(f"Column {table_identifiers.name!r} is empty in data row {row}.")
        return statistics, table_identifiers.tolist()
    if table_identifiers is None:
        raise ValueError(
            "The LD matrix has identifiers, but no column of the table is recognised as theirs. "
            "Name it with --id NAME."
        )
    is_matched = table_identifiers.isin(ld_identifiers)
    matched, unmatched = table_identifiers[is_matched], table_identifiers[~is_matched]
    if matched.empty:
        raise ValueError(
            f"The table and the LD matrix share no identifier: they have {format_list(unmatched)} "
            f"and {format_list(ld_identifiers)}. Choose another column with --id NAME."
        )
    if not matched.is_unique:
        raise ValueError(
            f"The table has more than one row for {format_list(matched[matched.duplicated()])}. "
            "Keep one row per variable."
        )
    if len(unmatched):
        warnings.warn(
            f"{len(unmatched)} rows of the table are not in the LD matrix, and were left out: "
            f"{format_list(unmatched)}.",
            stacklevel=2,
        )
    return statistics[is_matched].set_axis(matched).reindex(ld_identifiers), ld_identifiers


def _read_text(path: Path) -> tuple[np.ndarray, list[str] | None]:
    """Read a matrix that may have a header row, and then row labels too."""
    separator = "," if ".csv" in (suffix.lower() for suffix in path.suffixes) else r"\s+"
    read = partial(pd.read_csv, path.resolve(), sep=separator, skipinitialspace=True)
    first_row = read(header=None, nrows=1, dtype=str, na_values=DEFAULT_MISSING_MARKERS).iloc[0]
    if pd.to_numeric(first_row, errors="coerce").count() == first_row.count():
        return read(header=None, dtype=float).to_numpy(), None
    frame = read()
    if frame.shape[1] == len(frame) + 1:
        frame = frame.set_index(frame.columns[0])
    identifiers = [name.strip() for name in frame.columns]
    row_labels = [str(label).strip() for label in frame.index]
    if not isinstance(frame.index, pd.RangeIndex) and row_labels != identifiers:
        raise ValueError("its row labels differ from its column names")
    return frame.to_numpy(float), identifiers


def _read_identifiers(path: Path) -> list[str]:
    try:
        table = pd.read_csv(path.resolve(), sep=r"\s+", header=None, dtype=str, na_filter=False)
        if table.shape[1] not in (1, BIM_COLUMN_COUNT):
            raise ValueError(f"it has {table.shape[1]} columns")
    except ValueError as error:
        raise ValueError(
            f"{path} must have one identifier per line, or be a PLINK .bim file: {error}"
        ) from error
    return table[0 if table.shape[1] == 1 else BIM_ID_COLUMN].tolist()
