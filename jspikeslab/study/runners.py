"""Run a stream of tasks in this process or on a Dask cluster."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from distributed import Client, Future
    from distributed.deploy import Cluster

TASKS_PER_THREAD = 2  # one running and one queued; more would only use memory
POLL_INTERVAL_SECONDS = 1.0  # the longest delay before a new worker receives a task
RESUME_HINT = "The finished rows are stored: run the study again to resume."

_logger = logging.getLogger(__name__)

Task = TypeVar("Task")
Result = TypeVar("Result")
Scheduler: TypeAlias = "str | Cluster | Client"


class Runner(Protocol):
    """Yields each task with `function(task)`, in any order, and consumes `tasks` lazily."""

    def __call__(
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[tuple[Task, Result]]: ...


@contextmanager
def open_runner(scheduler: Scheduler | None) -> Iterator[Runner]:
    """Yield the runner for None (this process), a scheduler's address, a cluster or a client."""
    if scheduler is None:
        yield _run_locally
        return
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("scheduler requires Dask: pip install 'jspikeslab[dask]'") from None
    with ExitStack() as stack:
        if isinstance(scheduler, Client):
            client = scheduler
        else:
            try:
                client = stack.enter_context(Client(scheduler, set_as_default=False))
            except (OSError, ValueError) as error:
                raise ConnectionError(
                    f"Cannot connect to a Dask scheduler at {scheduler} ({error}). Start one with "
                    "`dask scheduler`, and pass the address that it prints."
                ) from None
        if not client.nthreads():
            _logger.warning("The Dask scheduler has no workers. The study starts when one joins.")
        yield _DaskRunner(client)


def _run_locally(
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> Iterator[tuple[Task, Result]]:
    for task in tasks:
        yield task, function(task)


class _DaskRunner:
    """Keeps every worker's queue full. The scheduler reassigns the tasks of a lost worker."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def __call__(
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[tuple[Task, Result]]:
        from distributed import KilledWorker

        pending: dict[Future, Task] = {}
        try:
            yield from self._stream_results(function, iter(tasks), pending)
        except KilledWorker as error:
            raise OSError(
                f"{error.allowed_failures + 1} workers died while running the same chunk, possibly "
                f"out of memory: see their logs, or lower chunk_size. {RESUME_HINT}"
            ) from None
        except CancelledError as error:
            raise ConnectionError(
                f"The Dask cluster cancelled a task ({error}). {RESUME_HINT}"
            ) from None
        finally:
            for future in pending:
                future.release()

    def _stream_results(
        self, function: Callable[[Task], Result], tasks: Iterator[Task], pending: dict[Future, Task]
    ) -> Iterator[tuple[Task, Result]]:
        from distributed import wait

        while True:
            max_pending = TASKS_PER_THREAD * max(1, sum(self._client.nthreads().values()))
            for task in islice(tasks, max(0, max_pending - len(pending))):
                pending[self._client.submit(function, task, pure=False)] = task
            if not pending:
                return
            try:
                with self._client.as_current():
                    completed = wait(list(pending), POLL_INTERVAL_SECONDS, "FIRST_COMPLETED").done
            except TimeoutError:
                continue
            for future in completed:
                if future.status != "lost":  # a result that was lost with its worker is recomputed
                    result = future.result()
                    yield pending.pop(future), result
