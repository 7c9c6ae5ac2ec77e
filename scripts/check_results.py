"""Check the calibration of credible sets, selections and intervals, and time each result method.

    python scripts/check_results.py DATA_DIRECTORY [CHECK ...] [--replicates N]

DATA_DIRECTORY contains n3finemapping.csv.gz and mice.csv.gz, each with the response in its first
column. The exit status is 1 if any target is missed.
"""

import argparse
import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpy.typing import ArrayLike

import jspikeslab as jss

FDR_LEVELS = (0.05, 0.1, 0.2)
MAX_FDR_Z_SCORE = 3  # the realised rate may exceed its nominal level by this many standard errors
MIN_SET_COVERAGE = 0.93  # of 95% credible sets
TEST_ROW_COUNT = 200
AR1_DESIGN = dict(p=200, s=5, correlation="ar1", rho=0.5, pattern="ramp", signal_unit="threshold")


class Measurement(NamedTuple):
    description: str
    meets_target: bool | None = None  # None if there is no target


def read_dataset(path: Path) -> tuple[pd.DataFrame, pd.Series]:
    """Return X and y from a table whose first column is y."""
    table = pd.read_csv(path)
    return table.iloc[:, 1:], table.iloc[:, 0]


def estimate_mean(values: ArrayLike) -> tuple[float, float]:
    """Return the mean of independent `values` and its standard error."""
    return float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(np.size(values)))


def summarize_set_coverage(contains_signal: list[bool]) -> Measurement:
    coverage, standard_error = estimate_mean(contains_signal)
    description = f"95% sets containing a true variable: {coverage:.3f} +- {standard_error:.3f}"
    return Measurement(description, coverage >= MIN_SET_COVERAGE)


def measure_set_coverage(X: np.ndarray, replicate_count: int) -> Iterator[Measurement]:
    """Fit the default prior to three signals of 0.3 sigma each, about 20% of the variance."""
    design = jss.simulate.Design(X=X, s=3, signal=0.3, pattern="random_sign")
    contains_signal, set_sizes = [], []
    for seed in range(replicate_count):
        dataset = design.simulate(seed)
        post = jss.fit(X, dataset.y, seed=seed, progress=False)
        for credible_set in post.credible_sets(0.95):
            contains_signal.append(np.isin(credible_set.variables, dataset.support).any())
            set_sizes.append(len(credible_set.variables))
    yield summarize_set_coverage(contains_signal)
    yield Measurement(
        f"{len(set_sizes)} sets for {3 * replicate_count} signals, "
        f"median size {np.median(set_sizes)}"
    )


def measure_false_discovery_rates(X: np.ndarray, replicate_count: int) -> Iterator[Measurement]:
    """Simulate responses from a prior, and fit them under the same prior."""
    (n, p), slab_std = X.shape, 10 / np.sqrt(len(X))
    prior = jss.SpikeSlab(
        jss.IIDBernoulli(p, 4 / p), slab=dist.Normal(0, slab_std), variance=dist.InverseGamma(3, 2)
    )
    Z, rng = (X - X.mean(axis=0)) / X.std(axis=0), np.random.default_rng(0)
    true_models, responses = [], []
    while len(responses) < replicate_count:
        xi = rng.random(p) < 4 / p
        if xi.any() and np.linalg.matrix_rank(Z[:, xi]) < xi.sum():
            continue
        signal = Z[:, xi] @ rng.normal(0, slab_std, xi.sum())
        true_models.append(xi)
        responses.append((signal + rng.normal(size=n)) / np.sqrt(rng.gamma(3, 1 / 2)))
    posteriors = jss.fit_many(X, responses, prior, pip_tol=0.02, progress=False)
    fits = list(zip(true_models, posteriors, strict=True))
    for level in FDR_LEVELS:
        is_false = [~xi[post.select(fdr=level)] for xi, post in fits]
        rate, standard_error = estimate_mean([mask.sum() / max(len(mask), 1) for mask in is_false])
        mean_selected_count = np.mean([len(mask) for mask in is_false])
        yield Measurement(
            f"false discovery rate at {level}: {rate:.3f} +- {standard_error:.3f}, "
            f"{mean_selected_count:.1f} selected",
            rate <= level + MAX_FDR_Z_SCORE * standard_error and mean_selected_count > 0,
        )
    yield summarize_set_coverage(
        [
            xi[credible_set.variables].any()
            for xi, post in fits
            for credible_set in post.credible_sets(0.95)
        ]
    )


def measure_interval_coverage(replicate_count: int, n: int = 100) -> Iterator[Measurement]:
    """Fit the default prior to five signals of 1 to 4 times the detection threshold; p = 200."""
    signal = np.sqrt(1 + TEST_ROW_COUNT / n)  # converts the threshold to that of n rows
    design = jss.simulate.Design(n=n + TEST_ROW_COUNT, signal=signal, **AR1_DESIGN)
    coverages = []
    for seed in range(replicate_count):
        dataset = design.simulate(seed)
        post = jss.fit(dataset.X[:n], dataset.y[:n], seed=seed, progress=False)
        lower, upper = post.predict_interval(dataset.X[n:], 0.9).T
        coverages.append(np.mean((lower < dataset.y[n:]) & (dataset.y[n:] < upper)))
    coverage, standard_error = estimate_mean(coverages)
    description = f"90% prediction intervals, {n} x 200: {coverage:.3f} +- {standard_error:.3f}"
    yield Measurement(description, 0.87 <= coverage <= 0.93)


def measure_min_seconds(function: Callable[[], object], repeat_count: int) -> float:
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_method_times(
    name: str, X: ArrayLike, y: ArrayLike, repeat_count: int, always: list[str] | None = None
) -> Iterator[Measurement]:
    """Time each method on a result with empty caches. The target is the time of a compiled fit."""
    import matplotlib.pyplot as plt

    run_fit = partial(jss.fit, X, y, always=always, seed=0, progress=False)
    post = run_fit()
    fit_seconds = measure_min_seconds(run_fit, repeat_count - 1)
    yield Measurement(f"{name} fit, {post.samples.count} draws: {1000 * fit_seconds:.1f} ms")

    def call_uncached(method: Callable[[jss.Posterior], object]) -> object:
        return method(replace(post, samples=copy(post.samples)))

    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "fit.npz")
        methods: dict[str, Callable[[jss.Posterior], object]] = {
            "print": str,
            "summary": lambda post: post.summary(),
            "credible_sets": lambda post: post.credible_sets(),
            "coef_interval": lambda post: post.coef_interval(),
            "top_models": lambda post: post.top_models(),
            "select": lambda post: post.select(fdr=0.05),
            "predict": lambda post: post.predict(X),
            "predict_interval": lambda post: post.predict_interval(X),
            "to_arviz": lambda post: post.to_arviz(),
            "save": lambda post: post.save(path),
            "load": lambda post: jss.load(path),
            "plot": lambda post: plt.close(post.plot()),
        }
        for label, method in methods.items():
            seconds = measure_min_seconds(partial(call_uncached, method), repeat_count)
            yield Measurement(f"{name} {label}: {1000 * seconds:.1f} ms", seconds <= fit_seconds)
    seconds = measure_min_seconds(partial(post.plot().savefig, io.BytesIO()), 1)
    yield Measurement(f"{name} Matplotlib writing that plot as PNG: {1000 * seconds:.1f} ms")
    plt.close("all")
    Z, centered_y = post.schema.encode(X).astype(float), np.asarray(y - np.mean(y))
    Z -= Z.mean(axis=0)
    statistics = Z.T @ Z, Z.T @ centered_y, centered_y @ centered_y, len(centered_y)
    run_summary_fit = partial(jss.fit_summary, *statistics, always=post.always, progress=False)
    seconds = measure_min_seconds(run_summary_fit, repeat_count)
    yield Measurement(f"{name} fit_summary: {1000 * seconds:.1f} ms")


def build_checks(
    data_directory: Path, replicate_count: int
) -> dict[str, Callable[[], Iterator[Measurement]]]:
    def read_genotypes() -> np.ndarray:
        return read_dataset(data_directory / "n3finemapping.csv.gz")[0].to_numpy()

    return {
        "sets": lambda: measure_set_coverage(read_genotypes(), replicate_count),
        "fdr": lambda: measure_false_discovery_rates(read_genotypes(), replicate_count),
        "intervals": lambda: measure_interval_coverage(replicate_count),
        "time-small": lambda: measure_method_times(
            "100 x 200", *jss.simulate.dataset(n=100, **AR1_DESIGN)[:2], repeat_count=6
        ),
        "time-mice": lambda: measure_method_times(
            "mice", *read_dataset(data_directory / "mice.csv.gz"), repeat_count=2, always=["GENDER"]
        ),
    }


def main() -> int:
    check_names = ", ".join(build_checks(Path(), 0))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory of the data sets")
    parser.add_argument("checks", nargs="*", help=f"any of {check_names}; by default, all")
    parser.add_argument("--replicates", type=int, default=200)
    arguments = parser.parse_args()
    checks = build_checks(arguments.data, arguments.replicates)
    if unknown_names := set(arguments.checks) - set(checks):
        parser.error(f"checks must be among {check_names}, got {', '.join(sorted(unknown_names))}")
    has_missed_target = False
    for name in arguments.checks or checks:
        for description, meets_target in checks[name]():
            status = "" if meets_target is None else "met" if meets_target else "MISSED"
            print(f"{name:<11}{status:<7}{description}", flush=True)
            has_missed_target |= status == "MISSED"
    return int(has_missed_target)


if __name__ == "__main__":
    sys.exit(main())
