"""Compare `fit_summary` with susieR on real LD, and measure the detection of flipped alleles.

    python scripts/check_summary_statistics.py DATA_DIRECTORY [CHECK ...] [--loci N]

DATA_DIRECTORY contains n3finemapping.csv.gz and mice.csv.gz. The check `sets` requires susieR. The
exit status is 1 if any target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import jspikeslab as jss

DATASETS = ("n3finemapping", "mice")
SAMPLE_SIZES = (5_000, 50_000, 300_000)
LD_SOURCES = ("in-sample", "adjusted", "panel 200", "panel 500", "panel 2000")
VARIABLE_COUNT, SIGNAL_COUNT = 500, 3
VARIANCE_EXPLAINED = (0.002, 0.01)  # the range for each signal
MIN_MINOR_FRACTION = 0.02  # of the rows that differ from a marker's most frequent genotype
COMPONENT_COUNT = 5  # principal components, for which the "adjusted" z-scores are adjusted
MIN_TRUE_SET_RATIO, MAX_FALSE_SET_FRACTION = 0.9, 0.07
MIN_DETECTION_RATE, MAX_FALSE_ALARM_RATE = 0.9, 0.05
MIN_NEIGHBOR_CORRELATION = 0.5

# susieR recommends estimating the residual variance only with in-sample LD.
SUSIE_PROGRAM = r"""
suppressMessages(library(susieR))
input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  fields <- strsplit(line, "\t")[[1]]
  p <- as.integer(fields[2])
  values <- readBin(fields[1], "double", p * (p + 1))
  seconds <- system.time(sets <- tryCatch(
    suppressMessages(suppressWarnings(susie_rss(
      values[1:p], matrix(values[-(1:p)], p), as.numeric(fields[3]), L = 10,
      estimate_residual_variance = as.logical(fields[4])
    )))$sets$cs,
    error = function(error) list()
  ))
  members <- vapply(sets, function(set) paste(set - 1, collapse = ","), "")
  cat(seconds[1] + seconds[2], members, "\n")
  flush(stdout())
}
"""


class Population(NamedTuple):
    genotypes: np.ndarray  # standardised
    covariates: np.ndarray


class Locus(NamedTuple):
    z: np.ndarray
    R: np.ndarray
    n: int
    signals: np.ndarray


def read_population(path: Path) -> Population:
    """Return the markers, and a random binary covariate with their principal components."""
    X = pd.read_csv(path).iloc[:, 1:].select_dtypes("number").to_numpy(float)
    X = X[:, np.mean(np.median(X, axis=0) != X, axis=0) >= MIN_MINOR_FRACTION]
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    thinned = X[:, :: max(1, X.shape[1] // 500)]
    components = np.linalg.svd(thinned, full_matrices=False)[0][:, :COMPONENT_COUNT]
    sex = np.random.default_rng(0).integers(2, size=len(X))
    return Population(X, np.column_stack([sex, components]))


def compute_correlations(X: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the correlations of a sample that has row i `counts[i]` times; NaN if constant."""
    covariance = np.cov(X, rowvar=False, fweights=counts)
    std = np.sqrt(np.where(np.diag(covariance) > 1e-12, np.diag(covariance), np.nan))
    return covariance / std / std[:, None]


def simulate_locus(population: Population, n: int, ld_source: str, seed: list[int]) -> Locus:
    """Sample n individuals from the population's rows, and return their t statistics and an R."""
    rng, row_count = np.random.default_rng(seed), len(population.genotypes)
    start = rng.integers(population.genotypes.shape[1] - VARIABLE_COUNT + 1)
    X = population.genotypes[:, start : start + VARIABLE_COUNT]
    signals = rng.choice(VARIABLE_COUNT, SIGNAL_COUNT, replace=False)
    beta = rng.choice([-1, 1], SIGNAL_COUNT) * rng.uniform(*VARIANCE_EXPLAINED, SIGNAL_COUNT) ** 0.5
    counts = rng.multinomial(n, np.full(row_count, 1 / row_count))
    # Individuals with one genotype enter the statistics through their mean and residual sum of
    # squares, so the n rows need not be built.
    weights = np.sqrt(counts)
    y = weights * (X[:, signals] @ beta) + rng.normal(size=row_count) * (counts > 0)
    within_rss = rng.chisquare(n - np.count_nonzero(counts))
    covariates = np.ones((row_count, 1))
    if ld_source == "adjusted":
        covariates = np.column_stack([covariates, population.covariates])
    basis = np.linalg.qr(covariates * weights[:, None])[0]
    Z = X * weights[:, None]
    Z, y = Z - basis @ (basis.T @ Z), y - basis @ (basis.T @ y)
    r = y @ Z / np.linalg.norm(Z, axis=0) / np.sqrt(y @ y + within_rss)
    z = r * np.sqrt((n - 1 - covariates.shape[1]) / (1 - r**2))
    if ld_source.startswith("panel"):
        counts = rng.multinomial(int(ld_source.split()[1]), np.full(row_count, 1 / row_count))
    return Locus(z, compute_correlations(X, counts), n, signals)


def iterate_loci(options: argparse.Namespace) -> Iterator[tuple[dict[str, object], Locus]]:
    """Yield the condition and the data of each locus. The LD sources share their samples."""
    populations = [read_population(options.data_directory / f"{name}.csv.gz") for name in DATASETS]
    for index, dataset_index, n, ld_source in product(
        range(options.loci), range(len(DATASETS)), SAMPLE_SIZES, LD_SOURCES
    ):
        seed = [options.seed, dataset_index, n, index]
        condition = {"dataset": DATASETS[dataset_index], "ld": ld_source, "n": n}
        yield condition, simulate_locus(populations[dataset_index], n, ld_source, seed)


def run_susie(
    process: subprocess.Popen[str], path: Path, locus: Locus, is_in_sample: bool
) -> tuple[list[np.ndarray], float]:
    """Return the credible sets of `susie_rss`, and its CPU seconds."""
    retained = np.flatnonzero(~np.isnan(np.diag(locus.R)))
    R = locus.R[np.ix_(retained, retained)]
    np.concatenate([locus.z[retained], ((R + R.T) / 2).ravel()]).tofile(path)
    print(path, len(R), locus.n, is_in_sample, sep="\t", file=process.stdin, flush=True)
    seconds, *sets = process.stdout.readline().split()
    return [retained[np.array(text.split(","), int)] for text in sets], float(seconds)


def run_fit_summary(locus: Locus, max_draws: int | None) -> tuple[list[np.ndarray], float]:
    """Return the credible sets of the fit, and its CPU seconds."""
    start = time.process_time()
    try:
        post = jss.fit_summary(z=locus.z, R=locus.R, n=locus.n, max_draws=max_draws, progress=False)
    except ValueError as error:
        print(f"Rejected: {error}")
        return [], np.nan
    return [group.variables for group in post.credible_sets()], time.process_time() - start


def check_sets(options: argparse.Namespace) -> bool:
    """Count the credible sets with and without a signal, for both methods."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        program_path, data_path = Path(directory, "susie.R"), Path(directory, "locus.bin")
        program_path.write_text(SUSIE_PROGRAM)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([options.rscript, program_path], text=True, **pipes) as process:
            for condition, locus in iterate_loci(options):
                results = {
                    "ours": run_fit_summary(locus, options.max_draws),
                    "susie": run_susie(process, data_path, locus, condition["ld"] == "in-sample"),
                }
                for method, (sets, seconds) in results.items():
                    true_sets = [group for group in sets if np.isin(locus.signals, group).any()]
                    counts = {"true": len(true_sets), "false": len(sets) - len(true_sets)}
                    counts["members"] = sum(map(len, true_sets))
                    rows.append(condition | counts | {"method": method, "seconds": seconds})
                    print(*rows[-1].values(), sep=",", file=sys.stderr, flush=True)
    table = pd.DataFrame(rows)
    totals = table.pivot_table(["true", "false", "members"], ["ld", "n"], "method", "sum")
    true_counts, false_counts = totals["true"], totals["false"]
    allowed = MAX_FALSE_SET_FRACTION * (true_counts.ours + false_counts.ours)
    is_met = true_counts.ours >= MIN_TRUE_SET_RATIO * true_counts.susie
    is_met &= false_counts.ours <= np.maximum(false_counts.susie, allowed)
    print(totals.assign(met=is_met).to_string())
    print(table.pivot_table(["true", "false"], ["dataset", "ld"], "method", "sum").to_string())
    print("Median CPU seconds:", table.pivot_table("seconds", "ld", "method", "median"), sep="\n")
    return bool(is_met.all())


def find_flagged_variables(locus: Locus, z: np.ndarray, R: np.ndarray) -> list[int] | None:
    """Return the variables that `check_ld` flags, or None if it rejects the input."""
    try:
        return np.flatnonzero(jss.diagnostics.check_ld(z, R, locus.n).flipped).tolist()
    except ValueError:
        return None


def check_flips(options: argparse.Namespace) -> bool:
    """Flip the z-score of a random neighbour of the strongest signal, and square R."""
    rng, rows = np.random.default_rng(options.seed), []
    for condition, locus in iterate_loci(options):
        z, R = locus.z, locus.R
        row = condition | {"false alarm": find_flagged_variables(locus, z, R) != []}
        row["squared R rejected"] = find_flagged_variables(locus, z, R**2) is None
        signal = locus.signals[np.abs(z[locus.signals]).argmax()]
        neighbors = np.flatnonzero(np.abs(R[signal]) >= MIN_NEIGHBOR_CORRELATION)
        if len(neighbors := neighbors[neighbors != signal]):
            flipped = rng.choice(neighbors)
            flagged = find_flagged_variables(
                locus, np.where(np.arange(len(z)) == flipped, -z, z), R
            )
            row["named"] = flipped in (flagged or [])
        rows.append(row)
    table = pd.DataFrame(rows).drop(columns="dataset").set_index(["ld", "n"]).astype(float)
    for level in ("ld", "n"):
        print(table.groupby(level).agg(["sum", "count"]).astype(int).to_string())
    rates = table.mean()
    print(rates.round(3).to_string())
    return rates["named"] >= MIN_DETECTION_RATE and rates["false alarm"] <= MAX_FALSE_ALARM_RATE


def main() -> int:
    checks = {"sets": check_sets, "flips": check_flips}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(checks)}")
    parser.add_argument(
        "--loci", type=int, default=10, help="for each data set, n and source of LD"
    )
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--max-draws", type=int, help="bounds the time of a slowly mixing fit")
    parser.add_argument("--rscript", default="Rscript")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = [checks[name](options) for name in options.checks or checks]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
