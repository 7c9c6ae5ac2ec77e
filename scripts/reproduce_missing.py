"""Reproduce Garcia, Ibrahim and Zhu (2010), and measure the accuracy and cost of imputation.

    python scripts/reproduce_missing.py table selection --replicates 1000
    python scripts/reproduce_missing.py narrow wide cost --rscript RSCRIPT
    python scripts/reproduce_missing.py melanoma real --data DIRECTORY

table      The paper's Table 1.1, with the values of this library.
selection  The four penalised methods, SIAS and the default fit on the paper's three designs.
narrow     The default fit against complete cases, mean imputation and mice, at p = 8.
wide       The default fit against mean imputation at 200 x 1000, on factor and AR(1) designs.
cost       10% of missing values against none, at 200 x 1000.
melanoma   The analysis of trial E1684, from e1684.csv in DIRECTORY.
real       Default fits of the other real data sets in DIRECTORY.

RSCRIPT is an Rscript that has the package mice; without it that row is omitted. With --bayesian
the penalised methods are omitted; reproduce_penalized.py evaluates them in more detail.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import reproduce_penalized as penalized

import jspikeslab as jss

TableBuilder = Callable[..., pd.DataFrame]

PIP_TOL = 0.05  # the variation between replicates is far larger
SIAS_SETTINGS: dict[str, dict[str, bool]] = {
    "SIAS": {},
    "SIAS as printed": {"as_printed": True},
    "SIAS as printed, squared=False": {"as_printed": True, "squared": False},
}

W2_SIGNAL = {"s": 10, "signal_unit": "threshold", "pattern": "ramp"}
W2_SHAPE = (200, 1000)
WIDE_RUN_OPTIONS = {"num_warmup": 40, "num_samples": 100, "pip_tol": 0.2}  # for incomplete data
NARROW_DESIGNS = ((100, 1), (100, 3), (400, 1))  # n and sigma
FACTOR_COUNT, SHARED_VARIANCE = 5, 0.7
MICE_COPIES = 5
MICE_SCRIPT = """
arguments <- commandArgs(TRUE)
data <- read.csv(arguments[1], header = FALSE)
set.seed(1)
filled <- lapply(split(data[-1], data[[1]]), function(table) {
  imputed <- mice::mice(table, m = as.integer(arguments[2]), printFlag = FALSE)
  mice::complete(imputed, "long")[names(table)]
})
write.table(do.call(rbind, filled), arguments[1], row.names = FALSE, col.names = FALSE)
"""


def build_selection_table(replicates: int, seed: int) -> pd.DataFrame:
    """Return the accuracy of SIAS, by its most probable model, and of the default median model."""
    rows, options = {}, {"seed": seed, "pip_tol": PIP_TOL}
    for n, sigma in penalized.DESIGNS:
        Xs, ys = penalized.simulate_paper_design(n, sigma, replicates, seed)
        methods = {
            name: (jss.fit_sias_many(Xs, ys, **settings, **options), "map")
            for name, settings in SIAS_SETTINGS.items()
        }
        methods["default"] = jss.fit_many(Xs, ys, **options), "median"
        for name, (fits, rule) in methods.items():
            selected = np.array([np.isin(range(fit.p), fit.select(rule)) for fit in fits])
            coef = np.array([fit.coef for fit in fits])
            scores = penalized.compute_selection_scores(selected, coef)
            coverage = zip(penalized.SUPPORT, penalized.compute_coverage(fits), strict=True)
            scores |= {f"covers beta{j + 1}": rate for j, rate in coverage}
            recovery_rate = scores["true model"]
            standard_error = np.sqrt(recovery_rate * (1 - recovery_rate) / replicates)
            rows[n, sigma, name] = {"se": standard_error} | scores
    return pd.DataFrame(rows).T.rename_axis(["n", "sigma", "method"])


def compute_estimates(
    Xs: Iterable[np.ndarray], ys: Iterable[np.ndarray], seed: int, **run_options: float
) -> np.ndarray:
    """Return each default fit's PIPs, coefficients and intercept, in one row."""
    fits = jss.fit_many(list(Xs), list(ys), seed=seed, **(run_options or {"pip_tol": PIP_TOL}))
    return np.array([[*fit.pip, *fit.coef, fit.intercept] for fit in fits])


def compute_mice_estimates(Xs: np.ndarray, ys: np.ndarray, seed: int, rscript: str) -> np.ndarray:
    """Impute with mice's defaults and y among the predictors, then average over the copies."""
    dataset_count, n, p = Xs.shape
    table = np.dstack([np.indices(ys.shape)[0], Xs, ys]).reshape(-1, p + 2)
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "data.csv"
        script = Path(temporary_directory) / "impute.R"
        pd.DataFrame(table).to_csv(path, header=False, index=False)
        script.write_text(MICE_SCRIPT)
        subprocess.run([rscript, script, path, str(MICE_COPIES)], check=True)
        imputed = np.loadtxt(path).reshape(-1, n, p + 1)
    copy_estimates = compute_estimates(imputed[..., :p], imputed[..., p], seed)
    return copy_estimates.reshape(dataset_count, MICE_COPIES, -1).mean(axis=1)


def compare_methods(
    datasets: Sequence[jss.simulate.Simulated],
    covariance: np.ndarray,
    seed: int,
    rscript: str | None = None,
    **run_options: float,
) -> pd.DataFrame:
    """Score each method, with the standard error of its difference from the default fit.

    `wrong` counts the variables on the wrong side of a PIP of one half, and `Brier` sums the PIPs'
    squared errors. `excess` is the squared error in predicting a complete new row, less the noise.
    """
    Xs, ys, true_beta = (
        np.array([getattr(dataset, name) for dataset in datasets]) for name in ("X", "y", "beta")
    )
    mean_imputed = np.where(np.isnan(Xs), np.nanmean(Xs, axis=1, keepdims=True), Xs)
    method_estimates = {
        "default": compute_estimates(Xs, ys, seed, **run_options),
        "mean imputation": compute_estimates(mean_imputed, ys, seed),
    }
    is_complete = ~np.isnan(Xs).any(axis=2)
    if is_complete.any():
        method_estimates["complete cases"] = compute_estimates(
            Xs, np.where(is_complete, ys, np.nan), seed
        )
    if rscript is not None:
        method_estimates["mice"] = compute_mice_estimates(Xs, ys, seed, rscript)
    method_estimates["complete data"] = compute_estimates(
        [dataset.X_complete for dataset in datasets], ys, seed
    )

    p, scores = true_beta.shape[1], {}
    for name, values in method_estimates.items():
        error = values[:, p:-1] - true_beta
        intercept_error = values[:, -1] - [dataset.intercept for dataset in datasets]
        error_count = ((values[:, :p] > 0.5) != (true_beta != 0)).sum(axis=1)
        excess = (error @ covariance * error).sum(axis=1) + intercept_error**2
        brier = np.square(values[:, :p] - (true_beta != 0)).sum(axis=1)
        scores[name] = pd.DataFrame({"wrong": error_count, "Brier": brier, "excess": excess})
    rows = {
        name: method_scores.mean().map("{:.2f}".format)
        + (method_scores - scores["default"]).sem().map(" ({:.2f})".format)
        for name, method_scores in scores.items()
    }
    return pd.DataFrame(rows).T


def build_narrow_table(replicates: int, seed: int, rscript: str | None) -> pd.DataFrame:
    """Compare methods on the paper's design; 20% of X is missing, depending on y."""
    tables = {}
    for n, sigma in NARROW_DESIGNS:
        design = jss.simulate.Design(
            n=n, p=8, beta=penalized.BETA, sigma=sigma, correlation="ar1", missing="mar"
        )
        data = [design.simulate(seed + k) for k in range(replicates)]
        tables[f"n = {n}, sigma = {sigma}"] = compare_methods(
            data, penalized.COVARIANCE, seed, rscript
        )
    return pd.concat(tables)


def build_wide_table(replicates: int, seed: int) -> pd.DataFrame:
    """Compare methods on ten signals of 1 to 4 times the threshold.

    20% of X is missing, with a probability that depends on y.
    """
    rng, p = np.random.default_rng(seed), W2_SHAPE[1]
    loadings = rng.standard_normal((p, FACTOR_COUNT))
    loadings *= np.sqrt(SHARED_VARIANCE) / np.linalg.norm(loadings, axis=1, keepdims=True)
    covariances = {
        "factor": loadings @ loadings.T + (1 - SHARED_VARIANCE) * np.eye(p),
        "AR(1)": 0.6 ** np.abs(np.subtract.outer(np.arange(p), np.arange(p))),
    }
    tables = {}
    for name, covariance in covariances.items():
        Xs = rng.standard_normal((replicates, *W2_SHAPE)) @ np.linalg.cholesky(covariance).T
        data = [
            jss.simulate.dataset(X=X, missing="mar", seed=seed + k, **W2_SIGNAL)
            for k, X in enumerate(Xs)
        ]
        tables[name] = compare_methods(data, covariance, seed, **WIDE_RUN_OPTIONS)
    return pd.concat(tables)


def build_cost_table(replicates: int, seed: int) -> pd.DataFrame:
    """Return geometric means over data sets of default fits, excluding compilation.

    The cost is the sum of the PIPs' variances times the CPU seconds.
    """
    design = jss.simulate.Design(
        n=200, p=1000, correlation="ar1", rho=0.6, missing="mcar", missing_rate=0.1, **W2_SIGNAL
    )
    rows = {}
    for k in range(replicates):
        data = design.simulate(seed + k)
        for name, X in (("complete", data.X_complete), ("missing", data.X)):
            jss.fit(X, data.y, num_warmup=2, num_samples=2, pip_tol=0.9, progress=False)
            start = time.process_time()
            post = jss.fit(X, data.y, progress=False)
            seconds = time.process_time() - start
            rows[name, k] = {
                "CPU seconds": seconds,
                "draws": post.samples.count,
                "cost x 1e6": 1e6 * np.square(post.pip_mcse).sum() * seconds,
            }
    table = np.exp(np.log(pd.DataFrame(rows).T).groupby(level=0).mean())
    table.loc["ratio"] = table.loc["missing"] / table.loc["complete"]
    return table


def build_melanoma_table(data_directory: Path, seed: int) -> pd.DataFrame:
    """Return PIPs and posterior means, and whether the most probable model has each variable."""
    X, y = penalized.read_melanoma_data(data_directory / "e1684.csv")
    # One column separates the complete rows, so they give SIAS no standard errors.
    se = jss.fit_penalized(X, y, family="binomial", lam=0, seed=seed).se
    options = {"family": "binomial", "seed": seed, "pip_tol": 0.02}
    fits = {
        name: jss.fit_sias(X, y, se=se, **settings, **options)
        for name, settings in SIAS_SETTINGS.items()
    }
    fits["default"] = jss.fit(X, y, **options)
    tables = {
        name: fit.summary()[["pip", "coef"]].assign(map=np.isin(range(fit.p), fit.select("map")))
        for name, fit in fits.items()
    }
    return pd.concat(tables, axis=1)


def build_real_data_table(data_directory: Path, seed: int) -> pd.DataFrame:
    """Return the model size and the five largest PIPs of the default fit to each real data set."""
    rows = {}
    for name, family in penalized.REAL_DATA.items():
        table = pd.read_csv(data_directory / name)
        X, y = table.iloc[:, 1:], table.iloc[:, 0]
        post = jss.fit(X, y, family=family, seed=seed, pip_tol=PIP_TOL)
        rows[name] = {
            "n": post.n,
            "p": post.p,
            "missing": sum(post.missing.values()),
            "converged": post.converged,
            "size": post.pip.sum(),
            "PIPs": {
                post.names[j]: round(float(post.pip[j]), 2) for j in np.argsort(-post.pip)[:5]
            },
        }
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {
        "table": lambda: [
            penalized.compute_standard_error_table(get_replicate_count(1000), args.seed)
        ],
        "selection": lambda: build_tables(
            penalized.compute_selection_table, build_selection_table, get_replicate_count(100)
        ),
        "narrow": lambda: [build_narrow_table(get_replicate_count(60), args.seed, args.rscript)],
        "wide": lambda: [build_wide_table(get_replicate_count(20), args.seed)],
        "cost": lambda: [build_cost_table(get_replicate_count(2), args.seed)],
        "melanoma": lambda: build_tables(
            build_penalized_melanoma_table, build_melanoma_table, args.data
        ),
        "real": lambda: [build_real_data_table(args.data, args.seed)],
    }
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--replicates", type=int, help="by default, as in the manual")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, metavar="DIRECTORY")
    parser.add_argument("--rscript")
    parser.add_argument("--bayesian", action="store_true")
    args = parser.parse_args()
    if args.data is None and {"melanoma", "real"} & set(args.parts):
        parser.error("melanoma and real need --data")

    def get_replicate_count(default: int) -> int:
        return args.replicates or default

    def build_tables(
        build_penalized: TableBuilder, build_bayesian: TableBuilder, source: int | Path
    ) -> list[pd.DataFrame]:
        builders = [build_bayesian] if args.bayesian else [build_penalized, build_bayesian]
        return [build(source, args.seed) for build in builders]

    def build_penalized_melanoma_table(data_directory: Path, seed: int) -> pd.DataFrame:
        return penalized.compute_melanoma_table(data_directory / "e1684.csv", seed)

    for part in args.parts:
        start = time.process_time()
        for table in parts[part]():
            print(table.to_string(float_format="{:.3f}".format))
        print(f"{part}: {time.process_time() - start:.0f} CPU seconds\n", flush=True)


if __name__ == "__main__":
    main()
