"""Performance targets other than the cost table: priors, cold start, scaling and memory."""

import resource
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import jspikeslab as jss
from bench import processes
from bench.batches import (
    measure_batches,
    measure_device_batches,
    measure_genotype_study,
    measure_host_calls,
)
from bench.bias import compute_max_z_between
from bench.library_sampler import PRIORS, make_benchmark_prior
from bench.processes import TargetRows, time_call
from bench.report import LIBRARY_NAME, compute_geometric_mean
from bench.runs import BenchmarkRunner, Runs
from bench.workloads import WORKLOADS
from jspikeslab.presets import PRESETS

SEED_COUNT = 6
GIGABYTE = 1e9

FIRST_FIT_PROGRAM = """
import numpy as np, jspikeslab as jss
X = np.random.default_rng(0).normal(size=(100, 200))
jss.fit(X, X[:, :5] @ np.linspace(0.33, 1.3, 5) + np.random.default_rng(1).normal(size=100))
"""
COMMAND_LINE_PROGRAM = """
import os, sys
os.environ.update(JAX_ENABLE_COMPILATION_CACHE="true", JAX_COMPILATION_CACHE_DIR={directory!r})
sys.argv[1:] = ["fit", os.path.join({directory!r}, "W1.csv"), "--response", "y"]
from jspikeslab.cli import main
sys.exit(main())
"""


def measure_priors(runner: BenchmarkRunner, data_seeds: list[int]) -> TargetRows:
    """Compare the cost of other priors on W2 with the Gaussian slab's, or with NumPyro's."""

    def measure_runs(sampler: str, seed: int) -> Runs:
        return runner.measure(f"W2-{seed}", WORKLOADS["W2"].load(seed), sampler, SEED_COUNT, 1.0)

    def measure_cost(sampler: str) -> float:
        return compute_geometric_mean(measure_runs(sampler, seed).cost for seed in data_seeds)

    for name in ("default", "cauchy", "student", "laplace"):
        ratio = measure_cost(f"{LIBRARY_NAME}-{name}") / measure_cost(LIBRARY_NAME)
        yield f"cost of `{name}` relative to the Gaussian slab", "at most 3", f"{ratio:.1f}"
    for name in ("logistic", "laplaces"):
        numpyro_runs, library_runs = (
            measure_runs(f"{library}-{name}", data_seeds[0])
            for library in ("numpyro", LIBRARY_NAME)
        )
        z_score = compute_max_z_between(numpyro_runs, library_runs)
        measurement = f"{numpyro_runs.cost / library_runs.cost:.0f} (max z {z_score:.1f})"
        yield f"speed-up over NumPyro for `{name}`", "20", measurement
    for name, seconds in processes.call_in_process(time_presets, cores=runner.cores).items():
        yield f"a fit with the preset `{name}`", "", f"{seconds:.2f} s"


def time_presets() -> dict[str, float]:
    """Time each preset on W2, excluding compilation."""
    X, y, s, _ = WORKLOADS["W2"].load()
    fits = {
        name: partial(jss.fit, X, y, PRIORS[f"{LIBRARY_NAME}-{name}"](*X.shape, s))
        for name in PRESETS
    }
    return {name: min(time_call(fit), time_call(fit)) for name, fit in fits.items()}


def measure_cold_start(runner: BenchmarkRunner, data_seeds: list[int]) -> TargetRows:
    """Time a new process until its first default fit ends, as the minimum of three runs."""
    fit_seconds, import_seconds = (
        min(time_call(partial(processes.run_python, code, 2)) for _ in range(3))
        for code in (FIRST_FIT_PROGRAM, "import numpyro")
    )
    measurement = _format_time_ratio(fit_seconds, import_seconds)
    yield "cold start relative to `import numpyro`", "at most 4", measurement
    with tempfile.TemporaryDirectory() as directory:
        X, y, *_ = WORKLOADS["W1"].load()
        header = ",".join(["y", *(f"x{j}" for j in range(X.shape[1]))])
        np.savetxt(
            Path(directory) / "W1.csv", np.c_[y, X], delimiter=",", header=header, comments=""
        )
        run_command = partial(
            processes.run_python, COMMAND_LINE_PROGRAM.format(directory=directory), 2
        )
        run_command()
        fit_seconds = min(time_call(run_command) for _ in range(3))
    measurement = _format_time_ratio(fit_seconds, import_seconds)
    yield "the command line's second run relative to `import numpyro`", "at most 2", measurement


def _format_time_ratio(seconds: float, reference_seconds: float) -> str:
    return f"{seconds / reference_seconds:.1f} ({seconds:.1f} s against {reference_seconds:.1f} s)"


def measure_scaling(runner: BenchmarkRunner, data_seeds: list[int]) -> TargetRows:
    """Measure how the time per step and the peak memory scale with n and p."""
    baseline = np.array(processes.call_in_process(measure_step_and_memory, 200, 2000, cores=1))
    for axis_name, shape in (("rows", (2000, 2000)), ("columns", (200, 20000))):
        step_ratio, memory_ratio = (
            processes.call_in_process(measure_step_and_memory, *shape, cores=1) / baseline
        )
        measurement = f"{step_ratio:.1f} and {memory_ratio:.1f}"
        yield (
            f"ten times the {axis_name} of 200 x 2000: time per step, and memory",
            "at most 12",
            measurement,
        )


def measure_step_and_memory(n: int, p: int) -> tuple[float, float]:
    """Return the time of a step, as the difference of two run lengths, and the peak memory."""
    X, y = _simulate_data(n, p, "float64")
    fit = partial(jss.fit, X, y, make_benchmark_prior(n, p, 10), num_warmup=32, pip_tol=0.5)
    _, short_seconds, long_seconds = (
        time_call(partial(fit, num_samples=steps)) for steps in (64, 64, 320)
    )
    return (long_seconds - short_seconds) / 256, _get_peak_bytes()


def measure_memory(runner: BenchmarkRunner, data_seeds: list[int]) -> TargetRows:
    """Measure the peak memory of a process that simulates data and fits them, on two cores."""
    for n, p, dtype in (
        (1000, 50_000, "float64"),
        (1000, 500_000, "int8"),
        (10**6, 200, "float64"),
    ):
        seconds, peak_bytes = processes.call_in_process(measure_first_fit, n, p, dtype, cores=2)
        target_gigabytes = 1 + 2 * n * p * np.dtype(dtype).itemsize / GIGABYTE
        measurement = f"{peak_bytes / GIGABYTE:.2f} GB, and {seconds:.0f} s with compilation"
        yield f"memory for {n:,} x {p:,} {dtype}", f"{target_gigabytes:.1f} GB", measurement


def measure_first_fit(n: int, p: int, dtype: str) -> tuple[float, float]:
    """Return the seconds of a default fit, and the peak memory."""
    X, y = _simulate_data(n, p, dtype)
    return time_call(partial(jss.fit, X, y)), _get_peak_bytes()


def _simulate_data(n: int, p: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Simulate independent columns with 10 nonzero coefficients, without copying X."""
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(n, p), dtype=dtype) if dtype == "int8" else rng.normal(size=(n, p))
    beta = np.linspace(1, 4, 10) * np.sqrt(2 * np.log(p) / n) / X[:, :10].std(0)
    return X, X[:, :10] @ beta + rng.normal(size=n)


def _get_peak_bytes() -> float:
    return 1024.0 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


TARGET_PARTS = {
    "priors": measure_priors,
    "batches": measure_batches,
    "host": measure_host_calls,
    "device": measure_device_batches,
    "genotypes": measure_genotype_study,
    "cold_start": measure_cold_start,
    "scaling": measure_scaling,
    "memory": measure_memory,
}
