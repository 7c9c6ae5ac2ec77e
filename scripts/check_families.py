"""Compare fits of counts, trials, Student's t noise and censored data with numerical integration.

Each row gives the largest error, in Monte Carlo standard errors, over the PIPs and the posterior
means of the coefficients, the intercept, log sigma and the dispersion or the df.
Usage: python scripts/check_families.py [--cases counts poisson ...] [--dtype float32]
       python scripts/check_families.py --melanoma e1684.csv
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from reproduce_penalized import read_melanoma_data

import jspikeslab as jss

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.helpers.likelihood_cases import Case, build_prior, integrate_posterior, summarize_chains

CASES = {
    "counts": Case("negative_binomial", max_offset=1.0),
    "counts-1e5": Case("negative_binomial", 11.5, (0.2, 0.1), 5.0, max_offset=1.0),
    "poisson": Case("negative_binomial", 1.0, (0.2, 0.1), 1e9, max_offset=1.0),
    "poisson-1e5": Case("negative_binomial", 11.5, (0.002, 0.0015), 1e9, max_offset=1.0),
    "mostly-zeros": Case("negative_binomial", -2.5, (0.8, 0.1), 0.3, 100, max_offset=1.0),
    "trials": Case("binomial", 0.3, (0.25, 0.1), trials=10, max_offset=1.0),
    "rare-trials": Case("binomial", -11.0, (0.1, 0.05), trials=1e6, max_offset=1.0),
    "student-t": Case("student_t"),
    "cauchy": Case("student_t", beta=(0.7, 0.3), parameter=1.0),
    "censored": Case("gaussian", censored_fraction=0.4),
    "censored-95": Case("gaussian", beta=(0.5, 0.1), row_count=120, censored_fraction=0.95),
}


def build_melanoma_table(path: Path, seed: int) -> pd.DataFrame:
    """Return default fits of trial E1684: of the censored log times, and of a dichotomy."""
    X, has_survived = read_melanoma_data(path)
    table, options = pd.read_csv(path).loc[X.index], {"seed": seed, "pip_tol": 0.02}
    fits = {
        "censored": jss.fit(X, np.log(table.survtime), censored=table.scens == 0, **options),
        "dichotomised": jss.fit(X, has_survived, family="binomial", **options),
    }
    print(f"{table.scens.sum()} deaths, {(~has_survived).sum()} early", *fits.values(), sep="\n\n")
    return pd.concat({name: fit.summary()[["pip", "coef"]] for name, fit in fits.items()}, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--pip-tol", type=float, default=0.01)
    parser.add_argument("--dtype", default="float64")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--melanoma", type=Path, help="analyse this file instead")
    options = parser.parse_args()
    if options.melanoma:
        print(build_melanoma_table(options.melanoma, options.seed).round(3))
        return
    print("| case | exact PIPs | fitted PIPs | largest error | draws | CPU seconds |")
    print("|---|---|---|---|---|---|")
    for name in options.cases:
        case = CASES[name]
        X, y, rows = case.simulate(options.seed)
        expected = integrate_posterior(case.family, X, y, rows, 2**15)
        start = time.process_time()
        post = jss.fit(
            X,
            y,
            build_prior(),
            family=case.family,
            pip_tol=options.pip_tol,
            dtype=options.dtype,
            seed=options.seed,
            **rows,
        )
        seconds, (actual, standard_error) = time.process_time() - start, summarize_chains(post)
        # 1e-4 allows for the error of the integration, where a PIP has almost none of its own.
        errors = (actual - expected) / (
            standard_error + 1e-4 * (np.arange(len(actual)) < 2) + 1e-12
        )
        cells = [name, expected[:2].round(3), actual[:2].round(3), f"{np.abs(errors).max():.1f}"]
        print(
            "|",
            " | ".join(map(str, [*cells, post.samples.count, f"{seconds:.1f}"])),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
