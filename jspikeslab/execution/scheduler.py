"""Assign threads and devices to a single fit, or to chunks of many data sets."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, as_completed
from contextlib import contextmanager

import jax
import numpy as np

from ..core.devices import get_worker_devices
from .memory import get_chunk_size
from .programs import WindowReport
from .progress import ProgressBar
from .settings import Settings
from .single_fit import Workers
from .solver import Solver
from .threads import open_thread_pool

MAX_BATCH_SIZE = 1024  # data sets, of 8 chains each
THREADS_PER_WORKER = 2  # overlaps one thread's host computation with the other's device computation


@contextmanager
def open_solver(settings: Settings, show_progress: bool | None) -> Iterator[Solver]:
    """Yield a solver that distributes one data set's chains over all workers."""
    devices = get_worker_devices()
    total_steps = settings.num_samples and settings.num_samples + (settings.num_warmup or 0)
    with (
        ProgressBar(show_progress, "steps", total_steps) as bar,
        open_thread_pool(len(devices)) as executor,
        settings.use_precision(),
    ):

        def update_progress(step_count: int, report: WindowReport) -> None:
            bar.advance(step_count)
            if report.projected_steps:
                bar.update_projection(int(report.projected_steps), float(report.max_mcse))

        yield Solver(settings, update_progress, workers=Workers(executor, devices))


def run_chunks(
    process_chunk: Callable[[Solver, np.ndarray], None],
    dataset_count: int,
    element_count: int,
    settings: Settings,
    batch_size: int | None,
) -> None:
    """Call `process_chunk` with ranges of data set indices, on all workers concurrently.

    The chunks do not depend on thread timing, so neither do the results. `element_count` is the
    number of elements in one data set's X.
    """
    chunk_size = batch_size or get_chunk_size(element_count, dataset_count)
    max_batch_size = min(
        batch_size or MAX_BATCH_SIZE, 1 << (min(chunk_size, dataset_count) - 1).bit_length()
    )
    chunk_starts, is_stopped = iter(range(0, dataset_count, chunk_size)), threading.Event()

    def raise_if_stopped(step_count: int, report: WindowReport) -> None:
        if is_stopped.is_set():
            raise CancelledError

    def run_worker(device: jax.Device, first_start: int) -> None:
        solver = Solver(settings, raise_if_stopped, max_batch_size)
        with settings.use_precision(), jax.default_device(device):
            start: int | None = first_start
            while start is not None and not is_stopped.is_set():
                process_chunk(solver, np.arange(start, min(start + chunk_size, dataset_count)))
                start = next(chunk_starts, None)

    devices = THREADS_PER_WORKER * get_worker_devices()
    assignments = list(zip(devices, chunk_starts, strict=False))
    with open_thread_pool(len(assignments)) as executor:
        try:
            for future in as_completed(
                [executor.submit(run_worker, *pair) for pair in assignments]
            ):
                future.result()
        finally:
            is_stopped.set()
