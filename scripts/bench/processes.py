"""Run each measurement in a new process, pinned to a given number of cores (Linux only)."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

SCRIPTS_DIRECTORY = Path(__file__).resolve().parents[1]
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
ACCELERATOR_ENVIRONMENT_VARIABLE = "BENCHMARK_ACCELERATOR"
"""Set in a process that uses all cores and accelerators, and is timed by the wall clock."""


TargetRows = Iterator[tuple[str, str, str]]  # the quantity, its target and its measured value


class SamplerError(RuntimeError):
    """A process failed to start, or exited without a result."""


def time_call(function: Callable[[], object]) -> float:
    """Return the wall-clock seconds of `function()`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def start_process(command: list[str], cores: int | None) -> subprocess.Popen:
    """Start `command` on the last `cores` cores or, if None, on all cores and accelerators."""
    allowed_cores = os.sched_getaffinity(0)
    python_path = os.pathsep.join(
        filter(None, [str(SCRIPTS_DIRECTORY), os.environ.get("PYTHONPATH")])
    )
    env = {**os.environ, "PYTHONPATH": python_path, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    if cores is None:
        env[ACCELERATOR_ENVIRONMENT_VARIABLE] = "1"
    else:
        env |= dict.fromkeys(THREAD_COUNT_VARIABLES, str(cores)) | {"JAX_PLATFORMS": "cpu"}
        os.sched_setaffinity(0, sorted(allowed_cores)[-cores:])  # the child inherits the affinity
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)
    except OSError as error:
        raise SamplerError(f"Could not start {command[0]}: {error.strerror}.") from error
    finally:
        os.sched_setaffinity(0, allowed_cores)


def run_python(code: str, cores: int | None) -> str:
    """Run Python code, and return its standard output."""
    with start_process([sys.executable, "-c", code], cores) as process:
        stdout = process.communicate()[0]
    if process.returncode:
        raise SamplerError(f"`{code}` failed; see its message above.")
    return stdout


def call_in_process(function: Callable[..., Any], *arguments: Any, cores: int | None) -> Any:
    """Call `function` in a new process. Its arguments must be literals, and its result JSON."""
    module, name = function.__module__, function.__name__
    print(f"measuring {name}{arguments}", file=sys.stderr)
    code = f"import json, {module}; print(json.dumps({module}.{name}(*{arguments!r})))"
    return json.loads(run_python(code, cores).splitlines()[-1])
