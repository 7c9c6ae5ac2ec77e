"""Performance targets for batches of data sets: CPU cost, host overhead and device throughput."""

import cProfile
import pstats
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import jspikeslab as jss
from bench import processes
from bench.library_sampler import make_benchmark_prior
from bench.processes import TargetRows, time_call
from bench.report import compute_geometric_mean
from bench.runs import BenchmarkRunner
from bench.workloads import WORKLOADS
from jspikeslab.data.tables import read_table

W1 = {"n": 100, "p": 200, "s": 5}
SIGNALS = {"correlation": "ar1", "pattern": "ramp", "signal_unit": "threshold"}
CPU_DATASET_COUNT, DEVICE_DATASET_COUNT, GENOTYPE_REPLICATE_COUNT = 1000, 4096, 2000
COST_DATASET_COUNT, COST_SEED_COUNT = 16, 16  # for estimating the variances of the PIPs
BASELINE_SECONDS = 0.06
HOST_BATCH_SIZE = 256


def measure_batches(runner: BenchmarkRunner, data_seeds: list[int]) -> TargetRows:
    """Compare a batch of W1 data sets with a loop over pyblip, and two cores with one."""
    baseline_costs = [
        runner.measure(
            f"W1-{seed}", WORKLOADS["W1"].load(seed), "pyblip", COST_SEED_COUNT, BASELINE_SECONDS
        ).cost
        for seed in range(COST_DATASET_COUNT)
    ]
    seconds = processes.call_in_process(time_cpu_batch, cores=1)
    costs = (
        np.array(processes.call_in_process(measure_variances, cores=2))
        * seconds
        / CPU_DATASET_COUNT
    )
    ratios = baseline_costs / costs
    measurement = (
        f"{np.sum(baseline_costs) / costs.sum():.0f} ({seconds:.1f} s; by data set "
        f"{ratios.min():.0f} to {ratios.max():.0f}, "
        f"geometric mean {compute_geometric_mean(ratios):.0f})"
    )
    yield f"speed-up over a loop of pyblip calls, {CPU_DATASET_COUNT} data sets", "25", measurement
    ratio = seconds / processes.call_in_process(time_cpu_batch, cores=2)
    yield "speed-up on two cores, for that batch", "1.8", f"{ratio:.2f}"
    ratio = processes.call_in_process(time_long_fit, cores=1) / processes.call_in_process(
        time_long_fit, cores=2
    )
    yield "speed-up on two cores, for a long fit of W2", "", f"{ratio:.2f}"


def measure_host_calls(runner: BenchmarkRunner, data_seeds: list[int]) -> TargetRows:
    """Count the Python calls per additional W1 data set."""
    for interface, target in (("fit_many", 100), ("Study", 300)):
        count = processes.call_in_process(count_calls_per_dataset, interface, cores=runner.cores)
        yield (
            f"Python calls for each extra data set in `{interface}`",
            f"at most {target}",
            f"{count:.0f}",
        )


def measure_device_batches(runner: BenchmarkRunner, data_seeds: list[int]) -> TargetRows:
    """Time a large batch of default fits, including transfers, with and without compilation."""
    count = DEVICE_DATASET_COUNT
    cases = ("fit_many", "float64", 1), ("fit_many", "float32", 0.6), ("Study", "float64", 1.5)
    for interface, dtype, target in cases:
        first, second = processes.call_in_process(
            time_interface, interface, dtype, count, cores=None
        )
        measurement = f"{1000 * second / count:.2f} ms ({first:.0f} s in total with compilation)"
        yield f"each of {count} W1 data sets in `{interface}`, {dtype}", f"{target} ms", measurement


def measure_genotype_study(runner: BenchmarkRunner, data_seeds: list[int]) -> TargetRows:
    """Time a default study of simulated responses on the n3finemapping genotypes."""
    if runner.data_directory is None:
        yield "a study on real genotypes", "", "requires --data"
        return
    path = str(runner.data_directory / "n3finemapping.csv.gz")
    for name, measurement in processes.call_in_process(
        run_genotype_study, path, cores=None
    ).items():
        yield name, "", measurement


def prepare_call(interface: str, count: int, seed: int, shape: dict, **options: object) -> Callable:
    """Return a call of `fit_many` or `Study.run` on `count` data sets, each with a distinct X."""
    if interface == "Study":
        study = jss.Study(seed=seed, replicates=count, data=shape | SIGNALS, fit=options)
        return partial(run_study, study)
    data = jss.simulate.Design(**shape, **SIGNALS).simulate_batch(
        range(seed * count, (seed + 1) * count)
    )
    return partial(jss.fit_many, np.asarray(data.X, float), data.y, progress=False, **options)


def run_study(study: jss.Study) -> dict[str, float]:
    """Run a study of one setting in a temporary directory, and return its summary."""
    with tempfile.TemporaryDirectory() as directory:
        return study.run(directory, progress=False).summary().iloc[0].to_dict()


def time_interface(interface: str, dtype: str, count: int) -> list[float]:
    """Time the first call, which compiles, and then the faster of two on other data."""
    calls = (prepare_call(interface, count, seed, W1, dtype=dtype) for seed in range(3))
    first, *later_times = map(time_call, calls)
    return [first, min(later_times)]


def count_calls_per_dataset(interface: str) -> float:
    """Return the calls, of Python and built-in functions in all threads, that a data set adds."""
    small, large = (
        prepare_call(interface, k * HOST_BATCH_SIZE, 0, W1, batch_size=HOST_BATCH_SIZE)
        for k in (1, 2)
    )
    large()  # compilation is not counted
    return (count_calls(large) - count_calls(small)) / HOST_BATCH_SIZE


def count_calls(function: Callable) -> int:
    """Return cProfile's count of the calls that `function` makes, in its threads too."""
    profiles = [cProfile.Profile()]

    def profile_thread(*_: object) -> None:
        profiles.append(profile := cProfile.Profile())
        profile.enable()

    if sys.version_info < (3, 12):  # from 3.12, one profiler covers every thread
        threading.setprofile(profile_thread)
    try:
        profiles[0].runcall(function)
    finally:
        threading.setprofile(None)
    return pstats.Stats(*profiles).total_calls


def time_cpu_batch() -> float:
    """Time `fit_many` on data sets that each have a distinct X, excluding compilation."""
    Xs, ys, *_ = zip(*map(WORKLOADS["W1"].load, range(CPU_DATASET_COUNT)), strict=True)
    fit = partial(jss.fit_many, prior=make_benchmark_prior(**W1), progress=False)
    fit(Xs[: CPU_DATASET_COUNT // 10], ys[: CPU_DATASET_COUNT // 10])
    return time_call(partial(fit, Xs, ys))


def measure_variances() -> list[float]:
    """Return the summed variance of the PIPs over seeds, for the first data sets of that batch."""
    return [
        jss.fit_many(X, [y] * COST_SEED_COUNT, make_benchmark_prior(**W1)).pip.var(0, ddof=1).sum()
        for X, y, *_ in map(WORKLOADS["W1"].load, range(COST_DATASET_COUNT))
    ]


def time_long_fit() -> float:
    """Time a fit of several seconds, excluding compilation, with a fixed number of chains."""
    X, y, s, _ = WORKLOADS["W2"].load()
    fit = partial(jss.fit, X, y, make_benchmark_prior(*X.shape, s), pip_tol=5e-4)
    return min(time_call(fit), time_call(fit))


def run_genotype_study(path: str) -> dict[str, str]:
    """Time the study with its compilation, and return its main scores."""
    X = read_table(Path(path)).drop(columns="y").to_numpy()
    data = {"X": {"n3finemapping": X}, "s": 3, "signal": 0.3}
    study, summary = jss.Study(replicates=GENOTYPE_REPLICATE_COUNT, data=data), {}
    seconds = time_call(lambda: summary.update(run_study(study)))
    scores = ("converged", "model_size", "power", "fdp", "coverage", "l2_ratio", "mass_supersets")
    return {
        f"{GENOTYPE_REPLICATE_COUNT} responses, with compilation": f"{seconds:.0f} s",
        "failed fits": str(summary["failed"]),
        **{f"`{name}`": f"{summary[name]:.3f} ({summary[f'{name}_se']:.3f})" for name in scores},
    }
