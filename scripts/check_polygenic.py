"""Compare `presets.polygenic` with ridge regression and BGLR in held-out correlation and in cost.

    python scripts/check_polygenic.py MICE_TABLE [--problems mice wheat] [--folds 5] [--seeds 2]

MICE_TABLE has the body mass index, the sex and the markers of BGLR's `mice`; `wheat` is read from
BGLR. The cost is the Monte Carlo variance of the predictions, from the seeds, times the CPU seconds
of a run. The exit status is 1 if the correlation is more than 0.02 below the better baseline's.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold

import jspikeslab as jss

FOLD_COUNT, MAX_CORRELATION_DEFICIT = 5, 0.02
RIDGE_PENALTIES_PER_COLUMN = np.geomspace(0.01, 100, 41)
WHEAT_PROGRAM = "data(wheat, package = 'BGLR'); write.csv(cbind(wheat.Y[, 1], wheat.X), stdout())"
# BayesC learns the slab's variance and the inclusion probability. Its settings are the defaults.
BGLR_PROGRAM = """
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
set.seed(as.integer(arguments[3]))
data <- matrix(readBin("data", "double", file.size("data") / 8), as.integer(arguments[2]))
terms <- list(list(X = data[, -1], model = "BayesC"))
seconds <- system.time(fit <- BGLR::BGLR(data[, 1], ETA = terms, verbose = FALSE))
writeBin(c(seconds[[1]] + seconds[[2]], fit$ETA[[1]]$b), "result")
"""

# Maps X, y and a seed to the coefficients and the CPU seconds.
Method = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, float]]


def load_problem(name: str, options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardised markers and the response, which for `mice` is adjusted for sex."""
    if name == "mice":
        table = pd.read_csv(options.mice_table)
        y = table.iloc[:, 0] - table.iloc[:, 0].groupby(table["GENDER"]).transform("mean")
        X = table.iloc[:, 2:]
    else:
        command = [options.rscript, "-e", WHEAT_PROGRAM]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            table = pd.read_csv(process.stdout, index_col=0)
        X, y = table.iloc[:, 1:], table.iloc[:, 0]
    return ((X - X.mean()) / X.std()).to_numpy(), (y / y.std()).to_numpy()


def fit_ridge(X: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
    start = time.process_time()
    ridge = RidgeCV(RIDGE_PENALTIES_PER_COLUMN * X.shape[1]).fit(X, y)
    return ridge.coef_, time.process_time() - start


def fit_bglr(rscript: str, X: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
    with tempfile.TemporaryDirectory() as directory:
        np.vstack([y, X.T]).tofile(Path(directory, "data"))
        arguments = [directory, str(len(y)), str(seed)]
        subprocess.run([rscript, "-e", BGLR_PROGRAM, *arguments], check=True)
        result = np.fromfile(Path(directory, "result"))
    return result[1:], result[0]


def fit_polygenic(
    max_draws: int, X: np.ndarray, y: np.ndarray, seed: int
) -> tuple[np.ndarray, float]:
    start = time.process_time()
    post = jss.fit(X, y, jss.presets.polygenic, seed=seed, max_draws=max_draws)
    return post.coef, time.process_time() - start


def evaluate_method(
    method: Method, X: np.ndarray, y: np.ndarray, fold_count: int, seed_count: int
) -> dict[str, float]:
    """Return the mean correlation over folds, and the cost in the first fold."""
    folds = list(KFold(FOLD_COUNT, shuffle=True, random_state=0).split(X))[:fold_count]
    runs = [method(X[train], y[train], 0) for train, _ in folds]
    correlations = [
        np.corrcoef(X[test] @ coef, y[test])[0, 1]
        for (coef, _), (_, test) in zip(runs, folds, strict=True)
    ]
    train, test = folds[0]
    repeats = [method(X[train], y[train], seed) for seed in range(1, seed_count)]
    result = {"correlation": np.mean(correlations)}
    if repeats:  # the first run is not timed, because it includes compilation
        predictions = [X[test] @ coef for coef, _ in [runs[0], *repeats]]
        variance = np.var(predictions, axis=0, ddof=1).mean()
        seconds = np.mean([seconds for _, seconds in repeats])
        result |= {"seconds": seconds, "variance": variance, "cost": variance * seconds}
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mice_table", type=Path)
    problems = ["mice", "wheat"]
    parser.add_argument("--problems", nargs="+", choices=problems, default=problems)
    parser.add_argument("--folds", type=int, default=FOLD_COUNT, help="how many of the 5 to fit")
    parser.add_argument("--seeds", type=int, default=2, help="runs in the first fold")
    parser.add_argument("--max-draws", type=int, default=500)
    parser.add_argument("--rscript", default="Rscript")
    options = parser.parse_args()
    methods: dict[str, tuple[Method, int]] = {
        "ridge": (fit_ridge, 1),
        "BGLR": (partial(fit_bglr, options.rscript), options.seeds),
        "polygenic": (partial(fit_polygenic, options.max_draws), options.seeds),
    }
    deficits = []
    for problem in options.problems:
        X, y = load_problem(problem, options)
        correlations = {}
        for name, (method, seed_count) in methods.items():
            result = evaluate_method(method, X, y, options.folds, seed_count)
            correlations[name] = result["correlation"]
            values = ", ".join(f"{key} {value:.3g}" for key, value in result.items())
            print(f"{problem}, {name}: {values}", flush=True)
        deficits.append(max(correlations.values()) - correlations["polygenic"])
    return int(max(deficits) > MAX_CORRELATION_DEFICIT)


if __name__ == "__main__":
    sys.exit(main())
