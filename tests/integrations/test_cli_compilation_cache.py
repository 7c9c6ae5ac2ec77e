"""The persistent compilation cache of the command line."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_writable", [True, False])
def test_cli_caches_compiled_programs_if_directory_is_writable(tmp_path, is_writable):
    program = (
        "from jspikeslab.integrations import cli, commands\n"
        "commands.run_demo = lambda _: print(__import__('jax').jit(lambda x: x + 1)(1))\n"
        "raise SystemExit(cli.main())"
    )
    if not is_writable:
        (tmp_path / "jspikeslab").touch()
    environment = {k: v for k, v in os.environ.items() if "JAX_" not in k}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    process = subprocess.run(
        [sys.executable, "-c", program, "demo"], env=environment, capture_output=True
    )
    assert (process.returncode, process.stdout.strip()) == (0, b"2")
    assert bool(list(tmp_path.glob("jspikeslab/*-cache"))) == is_writable
