"""Run a function in a process with two CPU devices, which must be configured before JAX starts."""

import os
import subprocess
import sys
from pathlib import Path


def run_on_two_devices(function):
    """Call `function`, a module-level function of a test module, and assert that it succeeds."""
    repository_root = Path(__file__).resolve().parents[2]
    python_path = os.pathsep.join([str(repository_root), *sys.path])
    # `conftest` sets the options that make compilation faster.
    code = f"import conftest, {function.__module__} as module; module.{function.__name__}()"
    environment = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment | {"PYTHONPATH": python_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-4000:]
