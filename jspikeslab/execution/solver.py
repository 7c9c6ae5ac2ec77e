"""Compute estimates from models, with a rerun of each data set whose status requires one."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np

from ..core.devices import get_devices
from ..inference.state import Estimates, InferenceState
from ..inference.status import Status
from ..kernels import enumeration, sweep_builder
from ..kernels.protocol import Model
from .attempts import Attempt, plan_first_attempt
from .compaction import StatePool
from .memory import get_pool_limits
from .model_batch import ModelBatch, take_rows
from .programs import WindowReport
from .settings import BATCH_CHAIN_COUNT, Settings
from .single_fit import WindowCallback, Workers, run_single_fit


class SolvedBlock(NamedTuple):
    """Data sets that have a final status."""

    rows: np.ndarray  # of the `ModelBatch`
    estimates: Estimates  # on the device, with a row for each of `rows`, and then any padding
    kernel: str


def is_enumerated(model: Model, settings: Settings) -> bool:
    """Return whether a fit tries to enumerate all models before it samples."""
    return settings.has_automatic_length and enumeration.is_enumerable(model)


@dataclass(frozen=True)
class Solver:
    """Runs the inference loop on the current device, in the current precision.

    Attributes:
        settings: The validated run options.
        on_window: Called after each window. It may raise an exception to stop the run.
        max_batch_size: The maximum number of data sets, of `BATCH_CHAIN_COUNT` chains, in a vmap.
        workers: Threads for the chains of a single data set.
    """

    settings: Settings
    on_window: WindowCallback
    max_batch_size: int = 1
    workers: Workers | None = None

    def solve(
        self, models: ModelBatch, rows: np.ndarray, seeds: Sequence[int], always: np.ndarray
    ) -> Iterator[SolvedBlock]:
        """Yield each of `rows` in exactly one block. `seeds` is indexed by row of `models`."""
        template = models.to_model()
        first_attempt = plan_first_attempt(template, always, self.settings)
        uses_pool = len(rows) > 1 and not is_enumerated(models.get_model(rows[0]), self.settings)
        if uses_pool:
            models = jax.device_put(models, get_devices()[0])
        pending: dict[Attempt, list[int]] = defaultdict(list, {first_attempt: rows.tolist()})
        while pending:
            attempt = next(iter(pending))
            rows = np.sort(pending.pop(attempt))
            pool_size, max_batch_size = get_pool_limits(template, attempt) if uses_pool else (1, 1)
            for pool_rows in np.array_split(rows, -(-len(rows) // pool_size)):
                if len(pool_rows) == 1:
                    model, seed = models.get_model(pool_rows[0]), seeds[pool_rows[0]]
                    yield SolvedBlock(pool_rows, *self._solve_single(model, seed, attempt))
                    continue
                report = yield from self._run_pool(
                    models, pool_rows, seeds, attempt, max_batch_size
                )
                for position in np.flatnonzero(~_is_final(report.status)):
                    rerun = attempt.plan_rerun(template, take_rows(report, position))
                    pending[rerun].append(pool_rows[position])

    def _solve_single(self, model: Model, seed: int, attempt: Attempt) -> tuple[Estimates, str]:
        """Return the estimates and the kernel's name. A run resumes after an overflow."""
        if is_enumerated(model, self.settings):
            exact_result = _estimate_by_enumeration(model, seed, self.settings.chain_count)
            if exact_result is not None:
                return exact_result, "enumeration"
        get_sweep_model = cache(partial(sweep_builder.build_sweep_model, model))
        start: int | InferenceState = seed
        while True:
            run_model = get_sweep_model() if attempt.uses_sweeps else model
            specification = attempt.build_run_specification(run_model)
            run = run_single_fit(run_model, specification, start, self.workers, self.on_window)
            if _is_final(run.report.status):
                return run.finalize(), run_model.kernel.name
            previous_attempt, attempt = attempt, attempt.plan_rerun(model, run.report)
            is_resumable = replace(previous_attempt, capacity=attempt.capacity) == attempt
            start = run.state if is_resumable else seed

    def _run_pool(
        self,
        models: ModelBatch,
        rows: np.ndarray,
        seeds: Sequence[int],
        attempt: Attempt,
        max_batch_size: int,
    ) -> Generator[SolvedBlock, None, WindowReport]:
        """Yield the rows that reach a final status, and return the report for all `rows`."""
        model_rows = rows
        if attempt.uses_sweeps:
            sweep_models = [sweep_builder.build_sweep_model(models.get_model(row)) for row in rows]
            models = jax.device_put(ModelBatch.stack(sweep_models), get_devices()[0])
            model_rows = np.arange(len(rows))
        template, row_seeds = models.to_model(), [seeds[row] for row in rows]
        specification, batch_size = attempt.build_run_specification(template), self.max_batch_size
        if self.settings.num_chains is None:
            batch_size = batch_size * BATCH_CHAIN_COUNT // specification.chain_count
        batch_size = min(max(batch_size, 2), max_batch_size)
        pool = StatePool(models, model_rows, row_seeds, specification, batch_size)
        while pool.run_round():
            self.on_window(0, pool.report)
        for positions, estimates in pool.finalize(np.flatnonzero(_is_final(pool.report.status))):
            yield SolvedBlock(rows[positions], estimates, template.kernel.name)
        return pool.report


def _is_final(status: np.ndarray) -> np.ndarray:
    return ~np.isin(status, (Status.OVERFLOW, Status.SWITCH_KERNEL, Status.MORE_CHAINS))


def _estimate_by_enumeration(model: Model, seed: int, chain_count: int) -> Estimates | None:
    """Return exact estimates with a batch axis of 1, or None if `enumerate_models` does."""
    exact_result = enumeration.enumerate_models(model, seed, chain_count)
    if exact_result is None:
        return None
    pip, coef, sigma, draws = exact_result
    is_in_support = model.model_odds.is_in_support(draws.active_indices[:, -1], model.log_odds)
    status = Status.CONVERGED if is_in_support else Status.OUTSIDE_SUPPORT
    fields = (status, pip, np.zeros_like(pip), coef, 0.0, sigma, draws, draws.sigma2.shape[1])
    return Estimates(*jax.tree.map(lambda x: np.asarray(x)[None], fields))
