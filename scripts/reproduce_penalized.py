"""Reproduce the penalised analyses of Garcia, Ibrahim and Zhu (2010).

    python scripts/reproduce_penalized.py table selection coverage theorems rates
    python scripts/reproduce_penalized.py melanoma real --data DIRECTORY
    python scripts/reproduce_penalized.py times misaem --python PYTHON

DIRECTORY contains e1684.csv and the files in REAL_DATA. PYTHON is an interpreter with the package
misaem installed. The designs and the missingness mechanism are inferred from the paper's
supplement; the main text was not available.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from jspikeslab.penalized.fit import fit_penalized, fit_penalized_many
from jspikeslab.penalized.result import PenalizedFit

BETA = np.array([3, 1.5, 0, 0, 2, 0, 0, 0])
SUPPORT = np.flatnonzero(BETA)
COVARIANCE = 0.5 ** np.abs(np.subtract.outer(np.arange(8), np.arange(8)))
DESIGNS = ((40, 3.0), (40, 1.0), (60, 1.0))
"""The paper's (n, sigma)."""

MISSING_LOGIT = -1.68
"""With this intercept, 65% of rows are complete."""

PAPER_METHODS: dict[str, dict[str, object]] = {
    "SCAD-RE": {"penalty": "scad", "tuning": "re"},
    "SCAD-ICQ": {"penalty": "scad", "tuning": "icq"},
    "ALASSO-RE": {"penalty": "alasso", "tuning": "re"},
    "ALASSO-ICQ": {"penalty": "alasso", "tuning": "icq"},
}
LIKELIHOOD_METHODS: dict[str, dict[str, object]] = {
    "SCAD-likelihood": {"penalty": "scad", "tuning": "likelihood"},
    "ALASSO-likelihood": {"penalty": "alasso", "tuning": "likelihood"},
}
"""Not in the paper: the information criterion on the observed-data likelihood."""

ORACLE = {"Oracle": {"lam": 0, "auxiliary": np.flatnonzero(BETA == 0)}}
PUBLISHED_TABLE = {
    "SCAD-RE": (0.138, 0.164, 0.042, 0.170, 0.187, 0.039, 0.160, 0.180, 0.039),
    "SCAD-ICQ": (0.141, 0.161, 0.039, 0.178, 0.180, 0.048, 0.163, 0.175, 0.038),
    "ALASSO-RE": (0.157, 0.161, 0.031, 0.183, 0.180, 0.035, 0.165, 0.173, 0.036),
    "ALASSO-ICQ": (0.139, 0.164, 0.039, 0.198, 0.185, 0.037, 0.166, 0.176, 0.038),
    "Oracle": (0.138, 0.155, 0.036, 0.179, 0.157, 0.040, 0.147, 0.139, 0.028),
}
"""Table 1.1 of the supplement: SD, SD_m and SD_mad for each of beta 1, 2 and 5."""

MAD_OF_NORMAL = 0.6745
SURVIVAL_YEARS = 0.55

REAL_DATA = {
    "ozone_la.csv": "gaussian",
    "nhanes.csv": "gaussian",
    "pima_train.csv": "binomial",
    "leukemia.csv.gz": "binomial",
}
WORKLOADS = (
    ("gaussian", 60, 8, 0.05),
    ("gaussian", 500, 50, 0.1),
    ("gaussian", 50_000, 20, 0.0),
    ("gaussian", 200, 20_000, 0.0),
    ("binomial", 200, 8, 0.2),
)
"""The family, n, p and fraction of missing values of each timed fit."""

MISAEM_PROGRAM = """
import sys, time, warnings
import numpy as np
from misaem import SAEMLogisticRegression
warnings.simplefilter("ignore")
data = np.load(sys.argv[1])
start = time.perf_counter()
for X, y in zip(data["Xs"], data["ys"]):
    SAEMLogisticRegression(random_state=0).fit(X, y, progress_bar=False)
print(time.perf_counter() - start)
"""


def simulate_paper_design(
    n: int, sigma: float, replicates: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return (replicates, n, 8) covariates and (replicates, n) responses.

    The first two covariates are missing at random: the log odds of a missing value increase by one
    per standard deviation of a fully observed covariate, the third and the fifth respectively.
    Replicate k does not depend on `replicates`.
    """
    Xs, ys = np.empty((replicates, n, len(BETA))), np.empty((replicates, n))
    cholesky_factor = np.linalg.cholesky(COVARIANCE)
    for k in range(replicates):
        rng = np.random.default_rng([seed, k])
        X = rng.standard_normal((n, len(BETA))) @ cholesky_factor.T
        ys[k] = X @ BETA + sigma * rng.standard_normal(n)
        X[:, :2][rng.random((n, 2)) < expit(MISSING_LOGIT + X[:, [2, 4]])] = np.nan
        Xs[k] = X
    return Xs, ys


def compute_selection_scores(selected: np.ndarray, coef: np.ndarray) -> dict[str, float]:
    """Return the accuracy of a method's (replicates, 8) selections and estimates."""
    error = coef - BETA
    return {
        "true model": (selected == (BETA != 0)).all(axis=1).mean(),
        "correct zeros": (~selected[:, BETA == 0]).sum(axis=1).mean(),
        "wrong zeros": (~selected[:, SUPPORT]).sum(axis=1).mean(),
        "model error": float(np.median((error @ COVARIANCE * error).sum(axis=1))),
    }


def compute_coverage(fits: Sequence[PenalizedFit]) -> np.ndarray:
    """Return the coverage of the fits' 95% intervals for each nonzero coefficient."""
    lower, upper = np.moveaxis([fit.coef_interval() - BETA[:, None] for fit in fits], 2, 0)
    return ((lower <= 0) & (upper >= 0)).mean(axis=0)[SUPPORT]


def compute_standard_error_table(replicates: int = 1000, seed: int = 0) -> pd.DataFrame:
    """Return Table 1.1 as reproduced and as published, with the paper's sandwich formula."""
    Xs, ys = simulate_paper_design(60, 1.0, replicates, seed)
    rows = {}
    for name, method in (PAPER_METHODS | ORACLE).items():
        fits = fit_penalized_many(Xs, ys, se="sandwich", seed=seed, **method)
        coef, se = (
            _stack_attribute(fits, "coef")[:, SUPPORT],
            _stack_attribute(fits, "se")[:, SUPPORT],
        )
        sd = np.median(abs(coef - BETA[SUPPORT]), axis=0) / MAD_OF_NORMAL
        median = np.median(se, axis=0)
        mad = np.median(abs(se - median), axis=0) / MAD_OF_NORMAL
        rows[name, "ours"] = np.column_stack([sd, median, mad]).ravel()
        rows[name, "published"] = np.array(PUBLISHED_TABLE[name])
    columns = [[f"beta{j + 1}" for j in SUPPORT], ["SD", "SD_m", "SD_mad"]]
    return _build_table(rows, ["method", "source"]).set_axis(
        pd.MultiIndex.from_product(columns), axis=1
    )


def compute_selection_table(replicates: int = 1000, seed: int = 0) -> pd.DataFrame:
    """Return the accuracy of `PAPER_METHODS` and `LIKELIHOOD_METHODS` on each of `DESIGNS`."""
    rows = {}
    for n, sigma in DESIGNS:
        Xs, ys = simulate_paper_design(n, sigma, replicates, seed)
        for name, method in (PAPER_METHODS | LIKELIHOOD_METHODS).items():
            fits = fit_penalized_many(Xs, ys, seed=seed, **method)
            rows[n, sigma, name] = compute_selection_scores(
                _stack_attribute(fits, "selected"), _stack_attribute(fits, "coef")
            )
    return _build_table(rows, ["n", "sigma", "method"])


def compute_coverage_table(replicates: int = 1000, seed: int = 0) -> pd.DataFrame:
    """Return the coverage of 95% intervals for the three nonzero coefficients at n = 60."""
    Xs, ys = simulate_paper_design(60, 1.0, replicates, seed)
    rows = {}
    for name, method in (PAPER_METHODS | LIKELIHOOD_METHODS | ORACLE).items():
        has_sandwich_row = name in ("SCAD-likelihood", "Oracle")
        for se in ("corrected", "sandwich") if has_sandwich_row else ("corrected",):
            fits = fit_penalized_many(Xs, ys, se=se, seed=seed, **method)
            coverage = compute_coverage(fits)
            rows[name, se] = {
                f"beta{j + 1}": value for j, value in zip(SUPPORT, coverage, strict=True)
            }
    return _build_table(rows, ["method", "se"])


def compute_asymptotics_table(
    replicates: int = 1000,
    seed: int = 0,
    sizes: Sequence[int] = (60, 200, 600, 2000),
    tunings: Sequence[str] = ("likelihood", "icq", "re"),
) -> pd.DataFrame:
    """Return, for each n, the exact recovery rate and the errors relative to the oracle's."""
    rows = {}
    for n in sizes:
        Xs, ys = simulate_paper_design(n, 1.0, replicates, seed)
        oracle = fit_penalized_many(Xs, ys, **ORACLE["Oracle"])
        for penalty, tuning in product(("scad", "alasso"), tunings):
            fits = fit_penalized_many(Xs, ys, penalty, tuning, seed=seed)
            se, oracle_se = (_stack_attribute(batch, "se")[:, SUPPORT] for batch in (fits, oracle))
            mse, oracle_mse = (
                np.mean((_stack_attribute(batch, "coef") - BETA)[:, SUPPORT] ** 2)
                for batch in (fits, oracle)
            )
            is_recovered = (_stack_attribute(fits, "selected") == (BETA != 0)).all(axis=1)
            rows[penalty, tuning, n] = {
                "true model": is_recovered.mean(),
                "|se / oracle's - 1|": np.mean(abs(se / oracle_se - 1)),
                "rmse / oracle's": np.sqrt(mse / oracle_mse),
                "median n lambda": n * np.median(_stack_attribute(fits, "lam")),
            }
    return _build_table(rows, ["penalty", "tuning", "n"]).sort_index()


def compare_missing_rates(replicates: int = 1000, seed: int = 0) -> pd.DataFrame:
    """Return SCAD's accuracy at n = 100 when every column has values missing at the same rate."""
    rng, rows = np.random.default_rng(seed), {}
    Xs = rng.standard_normal((replicates, 100, len(BETA))) @ np.linalg.cholesky(COVARIANCE).T
    ys = Xs @ BETA + rng.standard_normal(Xs.shape[:2])
    uniform = rng.random(Xs.shape)
    for rate, tuning in product((0.2, 0.3), ("likelihood", "icq")):
        fits = fit_penalized_many(np.where(uniform < rate, np.nan, Xs), ys, tuning=tuning)
        scores = compute_selection_scores(
            _stack_attribute(fits, "selected"), _stack_attribute(fits, "coef")
        )
        rows[rate, tuning] = scores | {"coverage": compute_coverage(fits).mean()}
    return _build_table(rows, ["missing rate", "tuning"])


def read_melanoma_data(path: Path) -> tuple[pd.DataFrame, pd.Series]:
    """Return the covariates of trial E1684, and whether each patient survived 0.55 years."""
    table = pd.read_csv(path).query("survtime > 0")
    covariates = table.drop(columns=["failtime", "rfscens", "survtime", "scens"])
    return covariates, table["survtime"] >= SURVIVAL_YEARS


def compute_melanoma_table(path: Path, seed: int = 0) -> pd.DataFrame:
    """Return estimates and standard errors, unpenalised and by each method."""
    X, y = read_melanoma_data(path)
    methods: dict[str, dict[str, object]] = (
        {"Unpenalised": {"lam": 0}} | PAPER_METHODS | LIKELIHOOD_METHODS
    )
    fits = {
        name: fit_penalized(X, y, family="binomial", seed=seed, **method)
        for name, method in methods.items()
    }
    return pd.concat({name: fit.summary()[["coef", "se"]] for name, fit in fits.items()}, axis=1)


def compute_real_data_table(directory: Path) -> pd.DataFrame:
    """Return the variables that the default fit selects in each real data set."""
    rows = {}
    for name, family in REAL_DATA.items():
        table = pd.read_csv(directory / name)
        fit = fit_penalized(table.iloc[:, 1:], table.iloc[:, 0], family=family)
        selected = ", ".join(np.array(fit.names)[fit.selected])
        rows[name, family] = {"n": fit.n, "p": len(fit.coef), "selected": selected}
    return _build_table(rows, ["file", "family"])


def measure_fit_times(seed: int = 0) -> pd.DataFrame:
    """Return the seconds of a first default fit, which compiles, and of a second one."""
    rng, rows = np.random.default_rng(seed), {}
    for family, n, p, missing_fraction in WORKLOADS:
        X = rng.standard_normal((n, p))
        y = 2 * X[:, 0] - X[:, 1] + rng.logistic(size=n)
        X[rng.random((n, p)) < missing_fraction] = np.nan
        timestamps = [time.perf_counter()]
        for _ in range(2):
            fit_penalized(X, y if family == "gaussian" else y > 0, family=family)
            timestamps.append(time.perf_counter())
        rows[family, n, p, missing_fraction] = dict(
            zip(("first", "second"), np.diff(timestamps), strict=True)
        )
    return _build_table(rows, ["family", "n", "p", "missing"])


def measure_misaem_time(python: str, count: int = 100, seed: int = 0) -> float:
    """Time misaem on data sets of Table 1.1's size. It is logistic only, so y is made binary."""
    Xs, ys = simulate_paper_design(60, 3.0, count, seed)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "data.npz"
        np.savez(path, Xs=Xs, ys=(ys > 0).astype(int))
        return float(subprocess.check_output([python, "-c", MISAEM_PROGRAM, path]))


def _stack_attribute(fits: Sequence[PenalizedFit], name: str) -> np.ndarray:
    return np.array([getattr(fit, name) for fit in fits])


def _build_table(rows: Mapping[tuple, object], names: list[str]) -> pd.DataFrame:
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows, names=names))


def main() -> None:
    parts = {
        "table": lambda: compute_standard_error_table(args.replicates, args.seed),
        "selection": lambda: compute_selection_table(args.replicates, args.seed),
        "coverage": lambda: compute_coverage_table(args.replicates, args.seed),
        "theorems": lambda: compute_asymptotics_table(args.replicates, args.seed),
        "rates": lambda: compare_missing_rates(args.replicates, args.seed),
        "melanoma": lambda: compute_melanoma_table(args.data / "e1684.csv", args.seed),
        "real": lambda: compute_real_data_table(args.data),
        "times": lambda: measure_fit_times(args.seed),
        "misaem": lambda: pd.Series(
            {
                f"seconds for {args.fits} fits": measure_misaem_time(
                    args.python, args.fits, args.seed
                )
            }
        ),
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, metavar="DIRECTORY")
    parser.add_argument("--python", help="for misaem")
    parser.add_argument("--fits", type=int, default=100, help="for misaem")
    args = parser.parse_args()
    for part, option in (("melanoma", "data"), ("real", "data"), ("misaem", "python")):
        if part in args.parts and getattr(args, option) is None:
            parser.error(f"{part} needs --{option}")
    for part in args.parts:
        start = time.perf_counter()
        print(parts[part]().to_string(float_format="{:.3f}".format))
        print(f"{part}: {time.perf_counter() - start:.1f} s, compilation included\n", flush=True)


if __name__ == "__main__":
    main()
