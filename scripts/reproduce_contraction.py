"""Reproduce Jiang and Sun's contraction and selection theorems by simulation.

    python scripts/reproduce_contraction.py --out contraction [--replicates 200]

It writes the study and two figures to the directory --out, and prints the tables of
docs/validation/contraction.md. A second run resumes, and a larger --replicates extends the study.
"""

import argparse
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from sklearn.linear_model import LassoCV

import jspikeslab as jss

DATA_SETTINGS = {
    "n": [100, 300, 900],
    "p": 200,
    "s": 4,
    "correlation": "ar1",
    "signal": 0.8,
    "pattern": "random_sign",
}
DPI = 110


def make_normal_prior(n: int, p: int, slab_std: float = 1.0) -> jss.SpikeSlab:
    """Meet Assumption 2.1 with the model prior of Example 2.2 and a Gaussian slab."""
    slab, variance = dist.Normal(0.0, slab_std), dist.InverseGamma(1.0, 1.0)
    return jss.SpikeSlab(jss.IIDBernoulli(p, 1 / p), slab=slab, variance=variance)


def make_thin_slab_prior(n: int, p: int) -> jss.SpikeSlab:
    """Violate Assumption 2.1(d): the slab density at a fixed signal is exponentially small in n."""
    return make_normal_prior(n, p, n**-0.5)


PRIORS = {
    "jiang_sun": "jiang_sun",
    "normal slab": make_normal_prior,
    "thin slab": make_thin_slab_prior,
}


def format_slope(rows: pd.DataFrame, score: str) -> str:
    """Return the least-squares slope of log `score` on log epsilon_n, with its standard error.

    The slope is linear in the independent means of the settings, whose variances may differ.
    """
    groups = np.log(rows[score]).groupby(np.log(rows["epsilon_n"]))
    means = groups.mean()
    centered = means.index.to_numpy() - np.mean(means.index)
    weights = centered / (centered @ centered)
    slope, standard_error = weights @ means, np.linalg.norm(weights * groups.sem())
    return "" if np.isnan(slope) else f"{slope:.3f} ({standard_error:.3f})"


def print_slopes(table: pd.DataFrame) -> None:
    """Print each method's slopes beside the verdicts on its prior."""
    print("| Method | Assumption 2.1 met | A3 | Slope of the error | Slope of the radius |")
    for method, rows in table.groupby("method", sort=False):
        verdicts = f"{rows['assumption_met'].sum():.0f} of {rows['assumption_met'].count()}"
        A3_range = f"{rows['A3'].min():.2f} to {rows['A3'].max():.2f}"
        slopes = " | ".join(format_slope(rows, score) for score in ("l2_error", "l2_radius"))
        print(f"| {method} | {verdicts} | {A3_range} | {slopes} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="the study's output directory")
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    arguments = parser.parse_args()
    study = jss.Study(
        seed=1,
        replicates=arguments.replicates,
        data=DATA_SETTINGS,
        prior={"preset": PRIORS},
        fit={"method": ["bayes", LassoCV(eps=0.01)], "pip_tol": 0.03},
    )
    result = study.run(arguments.out, scheduler=arguments.scheduler)

    table = result.table.assign(method=lambda rows: rows["setting"].map(result.methods))
    print(
        f"{len(table)} fits: {table['error'].count()} failed, {table['converged'].sum()} converged"
    )
    print_slopes(table)
    constants = ["K", "K_achieved", "M2", "M2_achieved_upper", "lambda_achieved_lower"]
    print(result.to_markdown([*constants, "lambda_achieved_upper"], digits=2))
    print(result.to_markdown(["l2_error", "fdp"], baseline="jiang_sun"))

    rate_figure = result.plot(["l2_error", "l2_radius"], x="epsilon_n", xscale="log", yscale="log")
    rate_figure.savefig(arguments.out / "contraction_rate.png", dpi=DPI)
    selection_figure = result.plot(["mass_supersets", "true_model_mass", "fdp"], x="n")
    selection_figure.savefig(arguments.out / "contraction_selection.png", dpi=DPI)


if __name__ == "__main__":
    main()
