"""Run many data sets in lockstep on one device, compacting the unfinished ones.

The states stay on the device, in a pool. In each round the host reads their reports, gathers those
that are still running into batches of a few fixed sizes, runs a window, and scatters them back.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from ..core.compilation import Program, compile_program
from ..core.devices import get_platform
from ..inference.state import Estimates, InferenceState
from ..inference.status import Status
from .model_batch import ModelBatch, take_rows
from .programs import LoopPrograms, RunSpecification, WindowReport, make_chain_seeds

Tree = TypeVar("Tree")

BATCH_SIZE_RATIO = 8  # between consecutive batch sizes; each size is compiled separately
# The fixed cost of a window, in units of the cost of one chain.
CPU_OVERHEAD_CHAINS, ACCELERATOR_OVERHEAD_CHAINS = 32, 2048


def split_into_batches(dataset_count: int, max_batch_size: int, chain_count: int) -> list[int]:
    """Return the decreasing sizes of the lowest-cost batches that hold `dataset_count` data sets.

    Examples:
        >>> with jax.default_device("cpu"):
        ...     split_into_batches(300, max_batch_size=256, chain_count=8)
        [256, 32, 4, 4, 4]
    """
    is_cpu = get_platform() == "cpu"
    overhead = (CPU_OVERHEAD_CHAINS if is_cpu else ACCELERATOR_OVERHEAD_CHAINS) / chain_count
    full_batch_count, remainder = divmod(dataset_count, max_batch_size)
    remainder_sizes = [max_batch_size] * (remainder > 0)
    if remainder and max_batch_size > max(overhead, BATCH_SIZE_RATIO):
        smaller_sizes = split_into_batches(
            remainder, max_batch_size // BATCH_SIZE_RATIO, chain_count
        )
        if sum(smaller_sizes) + overhead * len(smaller_sizes) < max_batch_size + overhead:
            remainder_sizes = smaller_sizes
    return [max_batch_size] * full_batch_count + remainder_sizes


class StatePool:
    """The inference states of `rows` of `models`. Position i of the pool belongs to `rows[i]`.

    Attributes:
        report: The latest `WindowReport` for each position.
    """

    def __init__(
        self,
        models: ModelBatch,
        rows: np.ndarray,
        seeds: Sequence[int],
        specification: RunSpecification,
        max_batch_size: int,
    ) -> None:
        self._models, self._rows = models, rows.astype(np.int32)
        self._specification, self._max_batch_size = specification, max_batch_size
        self._programs: dict[int, LoopPrograms] = {}
        self._row_programs: dict[tuple[str, int], Program[PyTree]] = {}
        budget, forced_indices, chain_count, _ = specification
        chain_seeds, states, reports = make_chain_seeds(seeds, chain_count), [], []
        for _, positions in self._split_batches(np.arange(len(rows))):
            programs = self._get_programs(len(positions))
            programs.compile_search()
            state, report = programs.init(
                self._take_models(positions), budget, chain_seeds[positions], forced_indices
            )
            states.append(state)
            reports.append(report)
        self._states = (
            states[0] if len(states) == 1 else compile_program(_concatenate_trees, states)(states)
        )
        self._reports = np.concatenate(reports)[: len(rows)]
        self.report = WindowReport.from_array(self._reports)

    def run_round(self) -> bool:
        """Run a window for the data sets with the lowest jump count per step.

        A batched step takes as long as its slowest data set, so the data sets with long steps are
        deferred until the others have stopped. Return False if no data set is running.
        """
        report = self.report
        is_running = report.status == Status.RUNNING
        if not is_running.any():
            return False
        is_due = is_running & (report.jumps_per_step == report.jumps_per_step[is_running].min())
        due_positions = np.flatnonzero(is_due)
        due_positions = due_positions[
            np.argsort(-report.window_steps[due_positions], kind="stable")
        ]
        results = [self._run_window(*batch) for batch in self._split_batches(due_positions)]
        for positions, packed_report in results:
            self._reports[positions] = np.asarray(packed_report)[: len(positions)]
        return True

    def finalize(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, Estimates]]:
        """Yield batches of `positions` with their estimates, which may end with padding rows."""
        # Sort, so that data sets with similar draw counts are copied to the host together.
        positions = positions[np.argsort(self.report.accumulated_steps[positions], kind="stable")]
        for dataset_count, padded_positions in self._split_batches(positions):
            finalize, state = (
                self._get_programs(len(padded_positions)).finalize,
                self._take_states(padded_positions),
            )
            models = self._take_models(padded_positions)
            yield (
                padded_positions[:dataset_count],
                finalize(models, self._specification.budget, state),
            )

    def _run_window(self, dataset_count: int, positions: np.ndarray) -> tuple[np.ndarray, Array]:
        """Run a window for one batch; return its unpadded positions and its packed report."""
        programs, is_valid = (
            self._get_programs(len(positions)),
            np.arange(len(positions)) < dataset_count,
        )
        models, state = self._take_models(positions), self._take_states(positions)
        state = programs.run_search(
            models, state, self.report.requires_search[positions] * is_valid
        )
        # End the window at the median step count; the other data sets continue in the next round.
        steps = self.report.window_steps[positions]
        steps = (np.minimum(steps, steps[dataset_count // 2]) * is_valid).astype(np.int32)
        window = programs.advance(models, state.chains, state.tuning, steps, None)
        state, packed_report = programs.update(models, self._specification.budget, state, [window])
        target_positions = np.where(is_valid, positions, len(self._states.status)).astype(np.int32)
        self._states = self._move_rows("put", _put_rows, self._states, target_positions, state)
        return positions[:dataset_count], packed_report

    def _split_batches(self, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each batch's number of data sets, and their positions, padded with repeats."""
        chain_count = self._specification.chain_count
        for batch_size in split_into_batches(len(positions), self._max_batch_size, chain_count):
            batch, positions = positions[:batch_size], positions[batch_size:]
            yield len(batch), np.resize(batch, batch_size).astype(np.int32)

    def _take_models(self, positions: np.ndarray) -> ModelBatch:
        leaves = self._move_rows(
            "models", take_rows, self._models.stacked_leaves, self._rows[positions]
        )
        return replace(self._models, stacked_leaves=leaves)

    def _take_states(self, positions: np.ndarray) -> InferenceState:
        return self._move_rows("states", take_rows, self._states, positions)

    def _move_rows(
        self,
        name: str,
        function: Callable[..., Tree],
        arrays: Tree,
        rows: np.ndarray,
        *values: Tree,
    ) -> Tree:
        """Gather rows, or with `values` scatter them in place.

        Programs are cached by `name` and batch size, which avoids reading every array's shape.
        """
        key = name, len(rows)
        if key not in self._row_programs:
            self._row_programs[key] = compile_program(
                function, arrays, rows, *values, donate_argnums=(0,) if values else ()
            )
        return self._row_programs[key](arrays, rows, *values)

    def _get_programs(self, batch_size: int) -> LoopPrograms:
        if batch_size not in self._programs:
            models, specification = (
                self._take_models(np.zeros(batch_size, int)),
                self._specification,
            )
            programs = LoopPrograms(models, specification, (batch_size,), specification.chain_count)
            self._programs[batch_size] = programs
        return self._programs[batch_size]


def _concatenate_trees(parts: list[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def _put_rows(arrays: Tree, rows: Int[Array, " batch"], values: Tree) -> Tree:
    return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), arrays, values)
