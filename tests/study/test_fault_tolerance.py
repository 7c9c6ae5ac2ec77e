"""Studies under SIGKILL, a full disk, a concurrent run, several devices and a lost worker."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import jspikeslab as jss
from tests.helpers.studies import DATA_SETTINGS, ENUMERATED_PRIOR

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="uses signals and resource limits"),
]

STUDY_KEYWORDS = dict(seed=5, prior=ENUMERATED_PRIOR, data=DATA_SETTINGS)
UNREACHABLE_REPLICATE_COUNT = 10**6
TIMEOUT_SECONDS = 600


def run_study(directory, replicates, **options):
    """Run the study, and return the lines of its results."""
    jss.Study(replicates=replicates, **STUDY_KEYWORDS).run(directory, **options)
    return read_exported_rows(directory)


def read_exported_rows(directory):
    path = directory / "results.csv"
    return path.read_text().splitlines()[1:] if path.exists() else []


def read_stored_rows(directory):
    """Return the rows in the database. A run of one finished replicate only exports them."""
    return run_study(directory, 1)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def get_expected_rows(tmp_path_factory):
    """A function that returns the first rows of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    return lambda replicates: run_study(directory, replicates)[:replicates]


@pytest.fixture(scope="module")
def cache_environment(tmp_path_factory):
    """Environment variables that give the child processes one compilation cache."""
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(tmp_path_factory.mktemp("cache"))
    return {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


@pytest.fixture
def start_subprocess(cache_environment):
    """A context manager that runs `preamble` and then the study in a child process."""

    @contextmanager
    def start_study(directory, replicates, preamble=""):
        program = (
            f"import pickle, jspikeslab as jss\n{preamble}\n"
            f"jss.Study(replicates={replicates}, **pickle.loads({pickle.dumps(STUDY_KEYWORDS)}))"
            f".run({str(directory)!r}, chunk_size=3, progress=False)"
        )
        options = dict(env=os.environ | cache_environment, stderr=subprocess.PIPE, text=True)
        with subprocess.Popen([sys.executable, "-c", program], **options) as process:
            try:
                yield process
            finally:
                process.kill()

    return start_study


def test_rows_survive_sigkill_a_concurrent_run_and_a_new_device_count(
    tmp_path, start_subprocess, get_expected_rows
):
    stored_rows, rng = [], np.random.default_rng(0)
    for device_count in (1, 3):
        preamble = f"import jax; jax.config.update('jax_num_cpu_devices', {device_count})"
        with start_subprocess(tmp_path, UNREACHABLE_REPLICATE_COUNT, preamble) as process:
            wait_until(
                lambda previous_rows=stored_rows: (
                    len(read_exported_rows(tmp_path)) > len(previous_rows) or process.poll()
                )
            )
            with pytest.raises(BlockingIOError, match="Another run is writing"):
                run_study(tmp_path, 1)
            time.sleep(rng.uniform(0, 0.2))
            exported_rows = read_exported_rows(tmp_path)
            process.kill()
            assert process.wait() == -signal.SIGKILL
        stored_rows = read_stored_rows(tmp_path)
        assert exported_rows and stored_rows[: len(exported_rows)] == exported_rows
    assert run_study(tmp_path, len(stored_rows) + 4) == get_expected_rows(len(stored_rows) + 4)


KILL_DURING_TRANSACTION = """
import os
from jspikeslab.study.store import RowStore
def add_rows_or_exit(store, setting_index, rows, add_rows=RowStore.add_rows):
    if 3 in rows:
        store._database.execute("PRAGMA cache_size = 1")  # spill the open transaction to disk
        large_rows = [(replicate, "x" * 10**5) for replicate in rows]
        store._database.executemany("INSERT INTO rows VALUES (0, ?, ?)", large_rows)
        os.kill(os.getpid(), 9)
    add_rows(store, setting_index, rows)
RowStore.add_rows = add_rows_or_exit
"""


def test_partially_written_chunk_is_rolled_back(tmp_path, start_subprocess, get_expected_rows):
    with start_subprocess(tmp_path, 9, KILL_DURING_TRANSACTION) as process:
        assert process.wait(TIMEOUT_SECONDS) == -signal.SIGKILL
    assert (tmp_path / "rows.sqlite").stat().st_size > 10**5
    (tmp_path / ".partial-x").mkdir()
    (tmp_path / ".partial-x" / "results.csv").write_text("setting,repl")
    assert read_stored_rows(tmp_path) == get_expected_rows(3)
    assert not list(tmp_path.glob(".partial-*"))


def test_full_disk_raises_and_preserves_the_finished_rows(
    tmp_path, start_subprocess, get_expected_rows
):
    preamble = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))"
    with start_subprocess(tmp_path, UNREACHABLE_REPLICATE_COUNT, preamble) as process:
        message = process.communicate(timeout=TIMEOUT_SECONDS)[1].splitlines()[-1]
    assert message.startswith("OSError: Cannot write") and "The disk may be full" in message
    exported_rows = read_exported_rows(tmp_path)
    assert len(exported_rows) >= 3 and exported_rows == read_stored_rows(tmp_path)
    assert run_study(tmp_path, len(exported_rows) + 4) == get_expected_rows(len(exported_rows) + 4)


def test_study_finishes_after_a_worker_is_lost(tmp_path, cache_environment, get_expected_rows):
    distributed = pytest.importorskip("distributed")
    options = dict(host="127.0.0.1", dashboard_address=None, threads_per_worker=1)
    with (
        distributed.LocalCluster(n_workers=2, env=cache_environment, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        worker_address, pid = client.run(os.getpid).popitem()
        os.kill(pid, signal.SIGSTOP)  # so that the chunks assigned to it are pending when it dies
        try:
            future = pool.submit(
                run_study, tmp_path, 24, scheduler=cluster.scheduler_address, chunk_size=2
            )
            wait_until(lambda: client.processing()[worker_address] or future.done())
            assert not future.done()
        finally:
            os.kill(pid, signal.SIGKILL)
        assert future.result(TIMEOUT_SECONDS) == get_expected_rows(24)
        assert run_study(tmp_path, 26, scheduler=client) == get_expected_rows(26)
        assert client.status == "running"


def test_unreachable_scheduler_raises_and_creates_no_directory(tmp_path):
    dask = pytest.importorskip("dask")
    with (
        socket.socket() as closed_port,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
    ):
        closed_port.bind(("127.0.0.1", 0))  # reserved, but not listening
        address = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"
        with pytest.raises(ConnectionError, match="Cannot connect to a Dask scheduler"):
            run_study(tmp_path / "out", 1, scheduler=address)
    assert not (tmp_path / "out").exists()
