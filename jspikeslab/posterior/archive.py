"""The file format of a result: a NumPy .npz archive with a JSON header and no pickled objects."""

import json
import os
import zipfile
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from ..data.groups import ColumnGroups, GroupLabel
from ..data.row_inputs import RowInputs
from ..data.schema import Schema, SchemaDict
from ..io.files import write_atomically
from ..missing.imputation import Imputations, MissingCounts
from ..missing.new_rows import NewRowModel
from .aggregates import TrainingAggregates
from .correlations import StoredCorrelations
from .draws import Draws
from .record import LDReport, PosteriorRecord, RecordT, remove_training_rows
from .saved_prior import Recipe, SavedPrior
from .training import TrainingData

FORMAT_VERSION = 2
HEADER_KEY = "jspikeslab"  # the first archive member, so its name identifies the file type
ZIP_SIGNATURE = b"PK\x03\x04"
ZIP_NAME_OFFSET = 30  # the byte offset of the first member's name

# Arrays are stored as "group/field", so these field names, and those of `Imputations` and of the
# named tuples in `AGGREGATE_GROUPS`, are part of the format.
VECTOR_FIELDS = ("pip", "pip_mcse", "coef", "always", "unidentified")
DRAW_FIELDS = ("index", "beta", "intercept", "sigma2")
GROUP_FIELDS = ("codes", "lead_indices")
TRAINING_FIELDS = ("columns", "X", "y", "weights")
AGGREGATE_FIELDS = ("columns", "std", "is_weighted")
AGGREGATE_GROUPS = ("row_model", "correlations", "missing_counts")
# The exceptions that zipfile, NumPy and the constructors raise on truncated or corrupted files.
CORRUPT_FILE_ERRORS = (
    zipfile.BadZipFile,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _PriorHeader(TypedDict):
    description: str
    recipe: Recipe | None


class _LDHeader(TypedDict):
    error: float
    ridge: float
    background: float
    flipped: list[str]
    missing: list[str]


class _Header(TypedDict):
    version: int
    intercept: float
    sigma: float
    converged: bool
    kernel: str
    family: str
    n: int
    rows_dropped: int
    labels: list[str | int | float] | None
    dense: bool
    schema: SchemaDict
    prior: _PriorHeader
    members: list[str]  # the keys of all arrays, so that a lost member is detected
    ld: NotRequired[_LDHeader]
    group_labels: NotRequired[list[GroupLabel]]
    row_input_names: NotRequired[list[str]]


def write_archive(post: PosteriorRecord, path: str | os.PathLike[str], include_data: bool) -> None:
    """Write `post` to `path` atomically, with its training rows only if `include_data`."""
    if not isinstance(include_data, bool | np.bool_):
        raise TypeError(f"include_data must be True or False, got {include_data!r}.")
    if include_data:
        post.training.get_rows("Saving the data")
    else:
        post = remove_training_rows(post)
    prior, column_groups = SavedPrior.from_prior(post.stated_prior), post.samples.groups
    groups = {
        "estimates": {name: getattr(post, name) for name in VECTOR_FIELDS},
        "draws": {name: getattr(post.samples, name) for name in DRAW_FIELDS},
        "groups": {name: getattr(column_groups, name, None) for name in GROUP_FIELDS},
        "extras": post.samples.extras,
        **_split_training(post.training),
        "prior": prior.arrays,
        "imputed": {} if post.imputed is None else post.imputed._asdict(),
    }
    arrays = {
        f"{group_name}/{name}": array
        for group_name, group in groups.items()
        for name, array in group.items()
        if array is not None
    }
    header = _Header(
        version=FORMAT_VERSION,
        intercept=post.intercept,
        sigma=post.sigma,
        converged=post.converged,
        kernel=post.kernel,
        family=post.family,
        n=post.n,
        rows_dropped=post.rows_dropped,
        labels=None if post.labels is None else [_to_json_label(label) for label in post.labels],
        dense=bool(post.samples.dense),
        schema=post.schema.to_dict(),
        prior={"description": prior.description, "recipe": prior.recipe},
        members=list(arrays),
    )
    if post.row_input_names:
        header["row_input_names"] = list(post.row_input_names)
    if column_groups is not None:
        header["group_labels"] = list(column_groups.labels)
    if post.ld is not None:
        header["ld"] = cast(_LDHeader, post.ld._asdict())
    arrays = {HEADER_KEY: np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}
    with write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        np.savez(file, **arrays)


def read_archive(path: str | os.PathLike[str], record_type: type[RecordT]) -> RecordT:
    """Verify the file at `path`, and return its content as an instance of `record_type`."""
    with open(path, "rb") as file:
        _check_signature(file.read(ZIP_NAME_OFFSET + len(HEADER_KEY)), path)
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                if corrupt_member := archive.zip.testzip():
                    raise ValueError(f"the checksum of {corrupt_member} does not match")
                header: _Header = json.loads(archive[HEADER_KEY].tobytes())
                if header["version"] <= FORMAT_VERSION:
                    return _read_record(header, archive, record_type)
        except CORRUPT_FILE_ERRORS as error:
            raise ValueError(
                f"{path} is truncated or damaged ({error}). Copy it again, or refit."
            ) from error
    raise ValueError(
        f"{path} has format version {header['version']}, from a newer jspikeslab, but this release "
        f"supports versions up to {FORMAT_VERSION}. Upgrade jspikeslab to load it."
    )


def _split_training(
    training: TrainingData | TrainingAggregates,
) -> dict[str, dict[str, np.ndarray]]:
    """Return the arrays of `training` by group name and field name."""
    if isinstance(training, TrainingData):
        return {
            "training": {name: getattr(training, name) for name in TRAINING_FIELDS},
            "row_inputs": training.row_inputs.to_dict(),
        }
    return {
        "aggregates": {name: getattr(training, name) for name in AGGREGATE_FIELDS},
        **{name: getattr(training, name)._asdict() for name in AGGREGATE_GROUPS},
    }


def _to_json_label(label: object) -> str | int | float:
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | int | float) else str(label)


def _check_signature(prefix: bytes, path: str | os.PathLike[str]) -> None:
    """Raise ValueError unless `prefix` can start a saved result, possibly a truncated one."""
    member_name = prefix[ZIP_NAME_OFFSET:]
    if not (ZIP_SIGNATURE.startswith(prefix[:4]) and HEADER_KEY.encode().startswith(member_name)):
        raise ValueError(f"{path} is not a saved jspikeslab result. Write one with post.save().")


def _read_record(
    header: _Header, archive: np.lib.npyio.NpzFile, record_type: type[RecordT]
) -> RecordT:
    def read_group(name: str) -> dict[str, Any]:  # scalar fields are read as 0-d arrays
        prefix = f"{name}/"
        keys = [key for key in header["members"] if key.startswith(prefix)]
        return {key.removeprefix(prefix): archive[key] for key in keys}

    estimates = read_group("estimates")
    training: TrainingData | TrainingAggregates
    if training_arrays := read_group("training"):
        training = TrainingData(**training_arrays, row_inputs=RowInputs(**read_group("row_inputs")))
    else:
        training = TrainingAggregates(
            **read_group("aggregates"),
            row_model=NewRowModel(**read_group("row_model")),
            correlations=StoredCorrelations(**read_group("correlations")),
            missing_counts=MissingCounts(**read_group("missing_counts")),
        )
    imputed_arrays, labels = read_group("imputed"), header.get("group_labels")
    post = record_type(
        **estimates,
        intercept=header["intercept"],
        sigma=header["sigma"],
        converged=header["converged"],
        kernel=header["kernel"],
        family=header["family"],
        n=header["n"],
        rows_dropped=header["rows_dropped"],
        labels=None if header["labels"] is None else tuple(header["labels"]),
        samples=Draws(
            len(estimates["pip"]),
            **read_group("draws"),
            dense=header["dense"],
            extras=read_group("extras"),
            groups=ColumnGroups(tuple(labels), **read_group("groups")) if labels else None,
        ),
        schema=Schema.from_dict(header["schema"]),
        training=training,
        stated_prior=SavedPrior(**header["prior"], arrays=read_group("prior")),
        imputed=Imputations(**imputed_arrays) if imputed_arrays else None,
        ld=LDReport(**header["ld"]) if "ld" in header else None,
        row_input_names=tuple(header.get("row_input_names", ())),
    )
    _check_draws(post.samples)
    return post


def _check_draws(draws: Draws) -> None:
    """Validate shapes and indices, because SciPy's sparse routines do not check bounds."""
    index = draws.index
    shapes = (draws.beta.shape, draws.intercept.shape, draws.sigma2.shape)
    expected = ((*draws.shape, draws.p) if draws.dense else index.shape, draws.shape, draws.shape)
    if shapes != expected:
        raise ValueError(f"beta, intercept and sigma2 must have shapes {expected}, got {shapes}")
    min_index, max_index = index.min(initial=0), index.max(initial=0)
    if min_index < 0 or max_index > draws.p:
        raise ValueError(f"draws/index must be in [0, {draws.p}], got [{min_index}, {max_index}]")
