"""Read the arguments of a `Study` from a TOML file."""

import sys
import tomllib
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import NotRequired, TypedDict, cast

from ..core.validation import format_choice_hint, validate_choice
from ..data.tables import read_table
from .grid import NamedValue, Table, Tables, as_tables, unwrap_value
from .rivals import is_estimator


class StudyConfig(TypedDict):
    """The top-level keys of a TOML file. `Study` validates their values."""

    seed: NotRequired[int]
    replicates: int
    level: NotRequired[float]
    diagnostics: NotRequired[bool]
    data: Tables
    prior: NotRequired[Tables]
    fit: NotRequired[Tables]


TOP_LEVEL_KEYS = tuple(StudyConfig.__annotations__)


def read_config(path: Path) -> StudyConfig:
    """Return the keyword arguments of `Study`. File names are relative to `path.parent`."""
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not valid TOML: {error}. Put strings in quotes and lists in [ ]."
        ) from None
    for key in config:
        if key not in TOP_LEVEL_KEYS:
            hint = format_choice_hint(key, TOP_LEVEL_KEYS)
            raise ValueError(f"{path} has the unknown top-level key {key!r}. {hint}")
    for key in ("replicates", "data"):
        if key not in config:
            raise ValueError(
                f"{path} has no top-level key {key!r}. It requires `replicates = N` before the "
                "first [table], and a [data] table."
            )
    resolver = _FileResolver(path.parent)
    for section in config.keys() & {"data", "prior", "fit"}:
        config[section] = list(map(resolver.resolve_table, as_tables(section, config[section])))
    return cast(StudyConfig, config)


class _FileResolver:
    """Loads the matrices and functions that a table refers to by file name."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._get_module = cache(self._import_file)

    def resolve_table(self, table: Table) -> Table:
        """Return `table` with each file name replaced by the object that it refers to."""
        resolved = dict(table)
        if "X" in table and "simulator" not in table:
            exclude = _as_list(resolved.pop("exclude", []))
            resolved["X"] = [self._load_matrix(name, exclude) for name in _as_list(table["X"])]
        for key in table.keys() & {"simulator", "preset", "method"}:
            references = table[key]
            if isinstance(references, dict):
                resolved[key] = {
                    name: unwrap_value(self._load_function(key, reference))
                    for name, reference in references.items()
                }
            else:
                resolved[key] = [self._load_function(key, name) for name in _as_list(references)]
        return resolved

    def _load_matrix(self, file_name: object, exclude: list[object]) -> NamedValue:
        if not isinstance(file_name, str):
            raise ValueError(f"X must be the quoted file name of a table, got {file_name!r}.")
        frame = read_table(self._directory / file_name)
        for column in exclude:
            if column not in frame:
                raise ValueError(f"exclude must contain columns of {file_name}, got {column!r}.")
        frame = frame.drop(columns=exclude)
        for column, values in frame.items():
            if values.dtype.kind not in "biuf" or values.hasnans:
                raise ValueError(
                    f"X must be numeric and complete, but column {column!r} of {file_name} has "
                    f"text or missing values. Correct it, or omit it with exclude = [{column!r}]."
                )
        return NamedValue(file_name, frame.to_numpy(float))

    def _load_function(self, key: str, reference: object) -> object:
        """Load a reference of the form "file.py:name". A built-in name is returned as is."""
        file_name, _, function_name = str(reference).rpartition(":")
        if not file_name.endswith(".py"):
            if key == "simulator":
                raise ValueError(
                    f"simulator must have the form 'file.py:function', got {reference!r}."
                )
            return reference
        members = vars(self._get_module(file_name))
        functions = {
            name: member
            for name, member in members.items()
            if callable(member) or is_estimator(member)
        }
        validate_choice(f"The function in {file_name}", function_name, functions)
        return NamedValue(function_name, functions[function_name])

    def _import_file(self, file_name: str) -> ModuleType:
        """Import a file but not into `sys.modules`, so that Dask pickles its functions by value."""
        path = self._directory / file_name
        spec = spec_from_file_location(f"_jspikeslab_study_{path.stem}", path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise FileNotFoundError(f"{path} does not exist. Paths are relative to the TOML file.")
        sys.modules[spec.name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        finally:
            del sys.modules[spec.name]
        return module


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
