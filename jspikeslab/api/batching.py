"""Run a batch of data sets, one chunk at a time, from the raw inputs to the posteriors."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from typing import TypeVar, cast

import numpy as np

from ..core.blocks import split_into_blocks
from ..core.devices import count_usable_cores
from ..data.batches import (
    BatchInputs,
    FailedFit,
    Indexable,
    is_numeric_array,
    is_stackable,
    warn_about_batch,
)
from ..data.dataset import Dataset
from ..data.design_builder import MAX_COPIED_ELEMENTS
from ..data.labels import Labels
from ..execution.progress import ProgressBar
from ..execution.scheduler import run_chunks
from ..execution.settings import Settings
from ..execution.solver import SolvedBlock, Solver
from ..kernels.model_builder import IncompatiblePriorError
from ..posterior.batch import BatchEntry, PosteriorBatch
from .preparation import DataReader, DatasetOptions, FitGroup, PreparedFit, stack_fits
from .results import ERRORS_BY_STATUS, FittedBlock

Table = TypeVar("Table")

COPY_BLOCK_ELEMENTS = 2**22  # array elements that one thread copies at a time
MAX_PREPARED_BYTES = 2**30  # even a shared X has one design for each pattern of missing responses


@dataclass(frozen=True)
class BatchPlan:
    """The validated options of a batch.

    Attributes:
        dataset_options: The keyword arguments of `DatasetBuilder`.
        prepare_stack: Prepares a chunk in one vectorised pass, or returns None if it cannot.
    """

    settings: Settings
    batch_size: int | None
    dataset_options: DatasetOptions
    prepare_fit: Callable[[Dataset], PreparedFit]
    prepare_stack: Callable[[DataReader, np.ndarray], FitGroup | None] | None = None

    def run(
        self,
        inputs: BatchInputs,
        on_solved: Callable[[FitGroup, SolvedBlock], None],
        on_progress: Callable[[int], None] = lambda count: None,
    ) -> dict[int, FailedFit]:
        """Fit every data set, and return the failures by index in the batch.

        Worker threads call `on_solved` with each block of estimates while it is on its device.
        """
        reader = DataReader.from_inputs(inputs, self.dataset_options)
        failures: dict[int, FailedFit] = {}

        def process_chunk(solver: Solver, indices: np.ndarray) -> None:
            for group in self._prepare_groups(reader, indices, failures):
                seeds = [inputs.seeds[index] for index in group.indices.tolist()]
                forced_indices = group.partition.forced_indices
                for block in solver.solve(group.models, group.rows, seeds, forced_indices):
                    status = np.asarray(block.estimates.status)[: len(block.rows)]
                    for position in np.flatnonzero(np.isin(status, list(ERRORS_BY_STATUS))):
                        _, message = ERRORS_BY_STATUS[status[position]]
                        failures[int(group.indices[block.rows[position]])] = FailedFit(message)
                    on_solved(group, block)
                    on_progress(len(block.rows))

        # The device holds a shared X once, whatever the chunk size.
        element_count = _count_elements(inputs.ys[0] if inputs.has_shared_matrix else inputs.Xs[0])
        run_chunks(process_chunk, len(inputs.seeds), element_count, self.settings, self.batch_size)
        return failures

    def _prepare_groups(
        self, reader: DataReader, indices: np.ndarray, failures: dict[int, FailedFit]
    ) -> Iterator[FitGroup]:
        if len(indices) > 1 and self.prepare_stack is not None:
            group = self.prepare_stack(reader, indices)
            if group is not None and len(group.rows):
                yield group
                indices = np.delete(indices, group.rows)
        remaining = iter(indices.tolist())
        while fits := self._prepare_individually(reader, remaining, failures):
            while fits:
                _, fits_by_index = fits.popitem()
                yield stack_fits(list(fits_by_index), list(fits_by_index.values()))

    def _prepare_individually(
        self, reader: DataReader, indices: Iterator[int], failures: dict[int, FailedFit]
    ) -> dict[Hashable, dict[int, PreparedFit]]:
        """Prepare data sets one by one until their designs occupy `MAX_PREPARED_BYTES`."""
        fits: dict[Hashable, dict[int, PreparedFit]] = defaultdict(dict)
        byte_count = 0
        for index in indices:
            try:
                fit = self.prepare_fit(reader.read_dataset(index))
            except (ValueError, FloatingPointError) as error:
                if isinstance(error, IncompatiblePriorError) and index == 0:
                    raise
                failures[index] = FailedFit(str(error))
                continue
            fits[fit.group_key][index] = fit
            byte_count += fit.model.design.columns.nbytes
            if byte_count >= MAX_PREPARED_BYTES:
                break
        return fits


def fit_batch(plan: BatchPlan, inputs: BatchInputs, show_progress: bool | None) -> PosteriorBatch:
    """Run a batch and fetch its results. Warnings point at the public function's caller."""
    dataset_count = len(inputs.seeds)
    if not dataset_count:
        return PosteriorBatch([])
    inputs = inputs._replace(
        Xs=_copy_if_small(inputs.Xs) if inputs.has_shared_matrix else _copy_tables(inputs.Xs, 2),
        ys=_copy_tables(inputs.ys, 1),
    )
    entries: dict[int, BatchEntry] = {}
    dataset_warnings: dict[int, list[Warning]] = {}
    index_by_columns: dict[tuple[str, ...] | None, int] = {}

    def store_block(group: FitGroup, solved: SolvedBlock) -> None:
        block = FittedBlock(group, solved, inputs.seeds)
        indices = block.indices.tolist()
        # A large X was not copied, so its results must copy the columns that they need now.
        if max(map(_count_elements, map(inputs.get_matrix, indices))) > MAX_COPIED_ELEMENTS:
            block.build_posteriors()
        entries.update(zip(indices, zip(repeat(block), range(len(indices))), strict=False))
        run_warnings = block.collect_warnings(plan.settings)
        for index, row in zip(indices, solved.rows.tolist(), strict=True):
            if not inputs.has_shared_matrix:
                index_by_columns.setdefault(group.schemas[row].columns, index)
            if all_warnings := group.data_warnings[row] + run_warnings.get(index, []):
                dataset_warnings[index] = all_warnings

    with ProgressBar(show_progress, "data sets", dataset_count) as bar:
        failures = plan.run(inputs, store_block, bar.advance)
    warn_about_batch(dataset_count, failures, dataset_warnings, stacklevel=4)
    entries.update(failures)
    shape: tuple[int, ...] = getattr(inputs.get_matrix(0), "shape", ())
    return PosteriorBatch(
        [entries[index] for index in range(dataset_count)],
        shape[1] if len(shape) == 2 else 0,
        [Labels(f"Xs[{index}]", names) for names, index in index_by_columns.items() if names],
    )


def _count_elements(table: object) -> int:
    return math.prod(getattr(table, "shape", ()))


def _copy_if_small(table: Table) -> Table:
    """Copy `table` unless it has more than `MAX_COPIED_ELEMENTS` elements.

    Posteriors are built lazily, so they need data that the caller cannot mutate.
    """
    return copy.deepcopy(table) if _count_elements(table) <= MAX_COPIED_ELEMENTS else table


def _copy_tables(inputs: Indexable, ndim: int) -> Indexable:
    """Apply `_copy_if_small` to each table, and stack them if they are arrays of one shape."""
    tables = cast(Sequence[np.ndarray], inputs)  # entries are used as arrays only if `is_stack`
    is_stack = is_numeric_array(tables, ndim + 1) or is_stackable(tables, ndim)
    if not is_stack or tables[0].size > MAX_COPIED_ELEMENTS:
        return [_copy_if_small(table) for table in tables]
    stack = np.empty((len(tables), *tables[0].shape), tables[0].dtype)
    blocks = split_into_blocks(len(stack), tables[0].size, COPY_BLOCK_ELEMENTS)
    with ThreadPoolExecutor(count_usable_cores()) as executor:
        list(executor.map(lambda block: np.copyto(stack[block], tables[block]), blocks))
    return stack
