"""Time the diagnostics and measure their brackets.

Usage: python scripts/benchmark_diagnostics.py {msev,brackets,report,study} [--data DIR]
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from itertools import chain, combinations
from pathlib import Path
from typing import TypeVar

import numpy as np
from bench.workloads import WORKLOADS

import jspikeslab as jss
from jspikeslab.diagnostics import contraction, mrev, msev, muev

BATCH_SIZE = 20_000  # models per call of eigvalsh
STUDY_RUN_COUNT = 4  # the first run compiles

Result = TypeVar("Result")


def time_call(
    function: Callable[..., Result], *args: object, **kwargs: object
) -> tuple[Result, float]:
    """Return the result of `function` and its CPU time in seconds."""
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def enumerate_msev(X: np.ndarray, t: int) -> tuple[float, float]:
    """Return MSEV by NumPy's batched eigvalsh, and the seconds spent in eigvalsh alone."""
    gram = np.corrcoef(X.T)
    flat_indices = chain.from_iterable(combinations(range(len(gram)), t))
    models = np.fromiter(flat_indices, np.intp).reshape(-1, t)
    min_eigenvalue, seconds = np.inf, 0.0
    for batch in np.array_split(models, len(models) // BATCH_SIZE + 1):
        eigenvalues, batch_seconds = time_call(
            np.linalg.eigvalsh, gram[batch[:, :, None], batch[:, None, :]]
        )
        min_eigenvalue, seconds = (
            min(min_eigenvalue, eigenvalues[:, 0].min()),
            seconds + batch_seconds,
        )
    return min_eigenvalue, seconds


def benchmark_msev(options: argparse.Namespace) -> None:
    """Time exact MSEV at p = 50 and t = 5. The first row includes the first call's set-up."""
    print("| n | AR(1) | MSEV | NumPy, s | msev, ms | ratio |")
    for n, rho in [(100, 0.0), (100, 0.5), (100, 0.9), (20, 0.0), (8, 0.0)]:
        X = jss.simulate.dataset(n, 50, s=1, seed=0, correlation="ar1", rho=rho).X
        bracket, seconds = time_call(msev, X, 5)
        expected, baseline_seconds = enumerate_msev(X, 5)
        if not bracket.exact or abs(bracket.upper - expected) > 1e-9:
            raise SystemExit(f"msev must equal the enumerated value {expected}, got {bracket}.")
        timings = f"{baseline_seconds:.2f} | {1e3 * seconds:.1f} | {baseline_seconds / seconds:.0f}"
        print(f"| {n} | {rho} | {expected:.4g} | {timings} |")


def benchmark_brackets(options: argparse.Namespace) -> None:
    """Print the brackets at the default `work` on Gaussian designs of 200 x 1000."""
    print("| AR(1) | t | quantity | lower | upper | proof | s |")
    for rho in options.rho:
        X = jss.simulate.dataset(200, 1000, s=1, seed=0, correlation="ar1", rho=rho).X
        for t in options.t:
            support = np.arange(t // 2) * 97
            calls = {"MSEV": (msev, X, t), "MUEV": (muev, X, t, support), "MREV": (mrev, X, t)}
            for name, call in calls.items():
                bracket, seconds = time_call(*call)
                bounds = f"{bracket.lower:.4f} | {bracket.upper:.4f}"
                print(f"| {rho} | {t} | {name} | {bounds} | {bracket.proof} | {seconds:.1f} |")


def benchmark_report(options: argparse.Namespace) -> None:
    """Time a default fit and its report twice: with compilation, and without."""
    X, y, *_ = WORKLOADS[options.workload].load(0, options.data)
    for run in ("first", "second"):
        post, fit_seconds = time_call(jss.fit, X, y, seed=0)
        report, report_seconds = time_call(contraction, post, X)
        print(f"{run} call: fit {fit_seconds:.2f} s, report {report_seconds:.2f} s")
    tracemalloc.start()
    contraction(post, X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    print(f"X takes {X.nbytes / 1e6:.0f} MB; the report's peak is {peak_bytes / 1e6:.0f} MB")
    print(report)


def benchmark_study(options: argparse.Namespace) -> None:
    """Time a default study with and without diagnostics, in alternation and after compilation."""
    n, p, s = options.shape
    data = dict(n=n, p=p, s=s, correlation="ar1", pattern="ramp", signal_unit="threshold")
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for diagnostics in [False, True] * STUDY_RUN_COUNT:
        study = jss.Study(replicates=options.replicates, data=data, diagnostics=diagnostics)
        with tempfile.TemporaryDirectory() as directory:
            result, run_seconds = time_call(study.run, directory, progress=False)
            seconds[diagnostics].append(run_seconds / options.replicates)
            table = result.table
    baseline, total = (np.median(values[1:]) for values in seconds.values())
    print(f"{1e3 * baseline:.1f} ms per row, {1e3 * total:.1f} ms with diagnostics")
    print(f"positive lower bounds: {(table['lambda_achieved_lower'] > 0).mean():.0%}")
    print(table.filter(like="achieved").median().to_string())


if __name__ == "__main__":
    tasks = {
        "msev": benchmark_msev,
        "brackets": benchmark_brackets,
        "report": benchmark_report,
        "study": benchmark_study,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--rho", type=float, nargs="+", default=[0.6, 0.0], help="for brackets")
    parser.add_argument("--t", type=int, nargs="+", default=[5, 10, 20], help="for brackets")
    parser.add_argument("--workload", choices=WORKLOADS, default="R1", help="for report")
    parser.add_argument("--shape", type=int, nargs=3, default=[100, 200, 5], help="n p s of study")
    parser.add_argument("--replicates", type=int, default=32, help="for study")
    parser.add_argument("--data", type=Path, help="the directory that contains riboflavin.csv.gz")
    arguments = parser.parse_args()
    tasks[arguments.task](arguments)
