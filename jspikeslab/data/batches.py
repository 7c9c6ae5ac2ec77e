"""The inputs of a batch of fits, and the reporting of its failures and warnings."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Protocol, TypeGuard, runtime_checkable

import numpy as np

from ..core.validation import validate_integer
from .arrays import format_list, is_library_instance
from .row_inputs import NO_ROW_INPUTS, RowInputs


@dataclass(frozen=True)
class FailedFit:
    """The entry of a batch result for a data set whose fit failed.

    Attributes:
        reason: The message of the error that a single fit of this data set would raise.
    """

    reason: str
    converged = False

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"This fit failed, so it has no {name}: {vars(self).get('reason')}")


@runtime_checkable
class Indexable(Protocol):
    """A sequence, an array or a table."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class BatchInputs(NamedTuple):
    """The data sets of a batch, before validation."""

    Xs: Indexable  # one X if `has_shared_matrix`, else a sequence of them or a (batch, n, p) array
    ys: Indexable
    seeds: Sequence[int]
    has_shared_matrix: bool
    row_inputs: RowInputs[Indexable] = NO_ROW_INPUTS  # each with an entry for every data set

    def get_matrix(self, index: int) -> object:
        """Return the X of data set `index`."""
        return self.Xs if self.has_shared_matrix else self.Xs[index]

    def iterate_datasets(self) -> Iterator[tuple[object, object, int]]:
        """Yield the X, y and seed of each data set."""
        return ((self.get_matrix(i), self.ys[i], seed) for i, seed in enumerate(self.seeds))


def read_batch(
    Xs: object, ys: object, seed: int | Sequence[int], row_inputs: RowInputs[object] = NO_ROW_INPUTS
) -> BatchInputs:
    """Check that the arguments describe the same number of data sets, and combine them."""
    Xs, ys = _to_indexable(Xs, "Xs"), _to_indexable(ys, "ys")
    if hasattr(ys, "columns") or hasattr(ys, "iloc") or (len(ys) and _get_entry_ndim(ys) == 0):
        raise ValueError(
            "ys must be a (batch, n) array or a list of response vectors, got a table or a "
            f"single vector of type {type(ys).__name__}."
        )
    is_table = hasattr(Xs, "columns") or isinstance(Xs, dict)
    has_shared_matrix = is_table or (len(Xs) > 0 and _get_entry_ndim(Xs) == 1)
    seeds: Sequence[int]
    if np.ndim(seed) == 0:
        first_seed = validate_integer("seed", seed, 0)
        seeds = range(first_seed, first_seed + len(ys))
    else:
        seeds = [validate_integer("seed", entry, 0) for entry in np.asarray(seed, object)]
    matrix_count = len(ys) if has_shared_matrix else len(Xs)
    if not matrix_count == len(ys) == len(seeds):
        raise ValueError(
            f"Xs, ys and seed must have one entry per data set, got {matrix_count} matrices, "
            f"{len(ys)} responses and {len(seeds)} seeds."
        )
    entries = {name: _split_row_input(v, name, len(ys)) for name, v in row_inputs.to_dict().items()}
    return BatchInputs(Xs, ys, seeds, has_shared_matrix, RowInputs(**entries))


def _split_row_input(values: object, name: str, dataset_count: int) -> Indexable:
    """Return a copy of `values` with an entry for each data set. A vector is shared by all."""
    values = copy.deepcopy(values)  # posteriors are built lazily
    is_sequence = isinstance(values, list | tuple) or is_library_instance("jax", values, "Array")
    if is_sequence or isinstance(values, np.ndarray):
        entries = _to_indexable(values, name)
        if getattr(entries, "ndim", 1) and len(entries) and _get_entry_ndim(entries):
            if len(entries) != dataset_count:
                raise ValueError(
                    f"{name} must be one vector for all data sets or have one for each, got "
                    f"{len(entries)} vectors for {dataset_count} data sets."
                )
            return entries
    return [values] * dataset_count


def _to_indexable(values: object, name: str) -> Indexable:
    if is_library_instance("jax", values, "Array"):
        return np.asarray(values)
    if not isinstance(values, Indexable):
        raise TypeError(f"{name} must be an array or a sequence, got {type(values).__name__}.")
    return values


def _get_entry_ndim(values: Indexable) -> int:
    return np.ndim(values[0])  # type: ignore[arg-type]  # np.ndim accepts any object


def is_numeric_array(values: object, ndim: int) -> TypeGuard[np.ndarray]:
    """Return whether `values` is a real NumPy or JAX array with `ndim` axes, and not a subclass."""
    if type(values) is not np.ndarray and not is_library_instance("jax", values, "Array"):
        return False
    return values.ndim == ndim and values.dtype.kind in "biuf" and values.dtype.isnative  # type: ignore[attr-defined]


def is_stackable(arrays: Sequence[object], ndim: int) -> bool:
    """Return whether all of `arrays` are numeric, with `ndim` axes and one shape and dtype."""
    signatures = set()
    for array in arrays:
        if not is_numeric_array(array, ndim):
            return False
        signatures.add((array.shape, array.dtype))
    return len(signatures) == 1


def warn_about_batch(
    dataset_count: int,
    failures: Mapping[int, FailedFit],
    dataset_warnings: Mapping[int, Sequence[Warning]],
    stacklevel: int = 3,
) -> None:
    """Issue one warning for the failures and one per warning category, listing the data sets."""
    groups: dict[tuple[str, type[Warning]], dict[int, str]] = {}
    for index in sorted(failures):
        groups.setdefault(("failed", UserWarning), {})[index] = failures[index].reason
    for index in sorted(dataset_warnings):
        for warning in dataset_warnings[index]:
            groups.setdefault(("have a warning", type(warning)), {})[index] = str(warning)
    for (outcome, category), messages in groups.items():
        warnings.warn(
            f"{len(messages)} of {dataset_count} data sets {outcome} "
            f"(indices {format_list(messages)}). The first: {next(iter(messages.values()))}",
            category,
            stacklevel=stacklevel,
        )
