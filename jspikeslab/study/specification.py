"""The stored specification, which identifies the study that an output directory belongs to."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from ..io.files import write_atomically
from .grid import Labels

FORMAT_VERSION = 1
FILE_NAME = "specification.json"
FINGERPRINT_RTOL = 1e-4  # for the sums that identify a custom simulator

Fingerprint = str | list[float] | None
"""A hash, the sums of a simulator's trial data set, or None if the labels identify the object."""


class SettingRecord(TypedDict):
    """The labels of one setting, and the fingerprints of its data source, prior and method."""

    labels: Labels
    fingerprints: dict[str, Fingerprint]


class Specification(TypedDict):
    """The contents of `specification.json`."""

    format_version: int
    replicates: int
    options: Labels
    labels: list[str]  # the result columns that describe a setting
    scores: list[str]
    settings: list[SettingRecord]


def read_specification(directory: Path) -> Specification:
    """Return the specification in `directory`. Raise if it is absent, damaged or unsupported."""
    path = directory / FILE_NAME
    if not path.is_file():
        raise FileNotFoundError(f"{directory} is not a study directory: it has no {FILE_NAME}.")
    try:
        specification = json.loads(path.read_bytes())
        version = specification["format_version"]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged ({error!r}). Restore it, or use another directory."
        ) from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{directory} has format version {version}, but this jspikeslab reads version "
            f"{FORMAT_VERSION}. Upgrade jspikeslab, or use another directory."
        )
    return specification


def write_specification(directory: Path, specification: Specification) -> None:
    """Write `specification` to `directory` atomically."""
    with write_atomically(directory / FILE_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(specification, indent=1) + "\n", encoding="utf-8")


def check_compatible(path: Path, stored: Specification, requested: Specification) -> None:
    """Raise ValueError, naming the first difference, if anything but `replicates` differs."""
    difference = next(_iterate_differences(stored, requested), None)
    if difference:
        raise ValueError(
            f"{path} contains a different study: {difference}. Nothing was changed. Only "
            "`replicates` may differ between runs in one directory; use another for this study."
        )


def _iterate_differences(stored: Specification, requested: Specification) -> Iterator[str]:
    def compare_labels(old: Labels, new: Labels, prefix: str = "") -> Iterator[str]:
        for key in {**old, **new}:
            if old.get(key) != new.get(key):
                yield f"{prefix}{key} was {old.get(key)!r}, got {new.get(key)!r}"

    yield from compare_labels(stored["options"], requested["options"])
    old_settings, new_settings = stored["settings"], requested["settings"]
    if len(old_settings) != len(new_settings):
        yield f"the number of settings was {len(old_settings)}, got {len(new_settings)}"
    for index, (old, new) in enumerate(zip(old_settings, new_settings, strict=False)):
        yield from compare_labels(old["labels"], new["labels"], f"in setting {index}, ")
        for component in old["fingerprints"] | new["fingerprints"]:
            stored_fingerprint = old["fingerprints"].get(component)
            fingerprint = new["fingerprints"].get(component)
            if stored_fingerprint is None and fingerprint and component == "prior":
                yield (
                    f"in setting {index}, the default prior had the slab of jspikeslab 0.1, got "
                    f"{fingerprint}. Study.load still reads the rows, and version 0.1 can add more"
                )
            elif not _is_same_fingerprint(stored_fingerprint, fingerprint):
                yield f"in setting {index}, the {component} has the same name but has changed"


def _is_same_fingerprint(old: Fingerprint, new: Fingerprint) -> bool:
    if not (isinstance(old, list) and isinstance(new, list)):
        return old == new
    pairs = zip(old, new, strict=True)
    return all(math.isclose(*pair, rel_tol=FINGERPRINT_RTOL) for pair in pairs)
