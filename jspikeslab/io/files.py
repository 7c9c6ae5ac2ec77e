"""Atomic file writes: a reader sees the old contents or the new, never a partial file."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which replaces `path` if the block succeeds.

    Examples:
        >>> with write_atomically(output_directory / "note.txt") as temporary_path:
        ...     _ = temporary_path.write_text("complete")
        >>> os.listdir(output_directory)
        ['note.txt']
    """
    target = Path(path).resolve()
    check_writable(path)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as directory:
        temporary_path = Path(directory, Path(path).name)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise OSError if `path` is not writable, so that callers can fail before a computation."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a directory or a device. Give a file name.")
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: the directory {target.parent} does not exist."
        )
    if not all(os.access(entry, os.W_OK) for entry in (target.parent, target) if entry.exists()):
        raise PermissionError(f"Cannot write {path}: the file or its directory is read-only.")
