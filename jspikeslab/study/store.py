"""Durable storage of a study's rows in its output directory.

The rows and their specification are in an SQLite database. A transaction stores each chunk of rows
atomically, the primary key prevents duplicates, and an exclusive lock, which is released when its
process exits, prevents concurrent runs. The CSV files are exports and are replaced atomically.
"""

import errno
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from . import specification
from .specification import Specification

DATABASE_FILE_NAME = "rows.sqlite"
RESULTS_FILE_NAME = "results.csv"
SUMMARY_FILE_NAME = "summary.csv"
LOCK_TIMEOUT_SECONDS = 1.0

ResultRow = Mapping[str, float | str]


class RowStore:
    """The finished rows of a study, keyed by setting index and replicate index."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add_rows(self, setting_index: int, rows: Mapping[int, ResultRow]) -> None:
        """Store `rows`, which are keyed by replicate index, in one transaction."""
        records = [(setting_index, replicate, json.dumps(row)) for replicate, row in rows.items()]
        with self._database:
            self._database.executemany("INSERT INTO rows VALUES (?, ?, ?)", records)

    def find_unfinished_replicates(self, setting_index: int, replicates: range) -> list[int]:
        """Return the indices in `replicates`, a range with step 1, that have no row."""
        query = "SELECT replicate FROM rows WHERE setting = ? AND replicate >= ? AND replicate < ?"
        cursor = self._database.execute(query, (setting_index, replicates.start, replicates.stop))
        return sorted(set(replicates).difference(replicate for (replicate,) in cursor))

    def count_rows(self, replicate_count: int) -> int:
        """Count the rows of the first `replicate_count` replicates, over all settings."""
        query = "SELECT count(*) FROM rows WHERE replicate < ?"
        return self._database.execute(query, (replicate_count,)).fetchone()[0]

    def __iter__(self) -> Iterator[tuple[int, int, ResultRow]]:
        query = "SELECT setting, replicate, row FROM rows ORDER BY setting, replicate"
        for setting_index, replicate, row in self._database.execute(query):
            yield setting_index, replicate, json.loads(row)


@contextmanager
def open_store(directory: Path, requested: Specification) -> Iterator[RowStore]:
    """Lock `directory`, which must be new or contain the study `requested`, and yield its store."""
    _validate_directory(directory, requested)  # before locking, so that an error creates no files
    directory.mkdir(parents=True, exist_ok=True)
    _check_file_locks(directory)
    path = directory / DATABASE_FILE_NAME
    with (
        _translate_storage_errors(directory),
        closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS)) as database,
    ):
        with database:
            database.execute("BEGIN EXCLUSIVE")
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # hold the lock until closed
            database.execute(
                "CREATE TABLE IF NOT EXISTS rows (setting INTEGER, replicate INTEGER, row TEXT, "
                "PRIMARY KEY (setting, replicate))"
            )
            stored = _validate_directory(directory, requested)
            _record_specification(
                database, directory, requested, has_specification_file=stored is not None
            )
        if stored is None or stored["replicates"] < requested["replicates"]:
            specification.write_specification(directory, requested)
        _remove_temporary_files(directory)
        yield RowStore(database)


def _validate_directory(directory: Path, requested: Specification) -> Specification | None:
    """Return the stored specification, if any. Raise if a run could destroy existing results."""
    sizes = {path.name: path.stat().st_size for path in _list_output_files(directory)}
    exports = [name for name in (RESULTS_FILE_NAME, SUMMARY_FILE_NAME) if name in sizes]
    if not (directory / specification.FILE_NAME).exists():
        if exports:
            raise FileExistsError(
                f"{directory} has a {exports[0]} but no {specification.FILE_NAME}, so that file "
                "may not belong to a study. Nothing was changed; use another directory."
            )
        return None
    stored = specification.read_specification(directory)
    specification.check_compatible(directory, stored, requested)
    if exports and not sizes.get(DATABASE_FILE_NAME):
        raise FileExistsError(
            f"{directory} has results but its {DATABASE_FILE_NAME} is missing or empty, so it "
            "cannot be resumed. Restore that file, or use another directory."
        )
    return stored


def _record_specification(
    database: sqlite3.Connection,
    directory: Path,
    requested: Specification,
    has_specification_file: bool,
) -> None:
    """Record that the rows belong to `requested`, or raise if they may belong to another study."""
    database.execute("CREATE TABLE IF NOT EXISTS specification (content TEXT)")
    if record := database.execute("SELECT content FROM specification").fetchone():
        stored = json.loads(record[0])
        specification.check_compatible(directory / DATABASE_FILE_NAME, stored, requested)
        return
    # If the database has rows but no specification, only the specification file identifies them.
    if not has_specification_file and database.execute("SELECT 1 FROM rows").fetchone():
        raise FileExistsError(
            f"{directory} has a {DATABASE_FILE_NAME} but no {specification.FILE_NAME}, so its rows "
            "may be those of a different study. Nothing was changed; restore that file, or use "
            "another directory."
        )
    database.execute("INSERT INTO specification VALUES (?)", (json.dumps(requested),))


def _check_file_locks(directory: Path) -> None:
    """Raise if the file system has no locks, which SQLite reports as a busy or failing disk."""
    if os.name != "posix":
        return
    import fcntl

    # Closing any descriptor of the database would release this process's lock on it.
    with tempfile.TemporaryFile(dir=directory) as temporary_file:
        try:
            fcntl.lockf(temporary_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise OSError(
                error.errno,
                f"The file system of {directory} does not support file locks ({error.strerror}), "
                "which a study requires. Use a directory on a local disk, or mount it with "
                "locking.",
            ) from None


def _remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files of atomic writes that a killed process did not finish."""
    for name in (RESULTS_FILE_NAME, SUMMARY_FILE_NAME, specification.FILE_NAME):
        for temporary_path in list(directory.glob(f".partial-*/{name}")):
            shutil.rmtree(temporary_path.parent)


def _list_output_files(directory: Path) -> list[Path]:
    names = RESULTS_FILE_NAME, SUMMARY_FILE_NAME, DATABASE_FILE_NAME
    return [directory / name for name in names if (directory / name).exists()]


@contextmanager
def _translate_storage_errors(directory: Path) -> Iterator[None]:
    """Re-raise disk and lock failures as OSError with a message that states the remedy."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        primary_code = error.sqlite_errorcode & 0xFF
        if primary_code == sqlite3.SQLITE_BUSY:
            raise BlockingIOError(
                f"Another run is writing to {directory}. Wait for it to end, or use another "
                "directory."
            ) from None
        if primary_code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise _build_write_error(directory, error) from None
        raise OSError(f"Cannot use {directory / DATABASE_FILE_NAME}: {error}.") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise _build_write_error(directory, error) from None


def _build_write_error(directory: Path, cause: Exception) -> OSError:
    return OSError(
        f"Cannot write to {directory} ({cause}). The disk may be full. The finished rows are "
        "stored: free disk space, then run the study again to resume."
    )
