"""Compare the default prior's prediction error with the lasso's, on the same folds.

    python scripts/cross_validate.py TABLE [--repeats 10] [--pip-tol 0.01] [--only METHOD]

The response is the table's first column. The lasso is `LassoCV` on standardised columns.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.linear_model import LassoCV
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

from jspikeslab.data.tables import read_table
from jspikeslab.sklearn import SpikeSlabRegressor

FOLD_COUNT = 5


def compute_cv_errors(
    model: BaseEstimator, X: np.ndarray, y: np.ndarray, repeat_count: int
) -> np.ndarray:
    """Return the mean squared error of each repeat, whose index is the seed of its folds."""
    splits = [KFold(FOLD_COUNT, shuffle=True, random_state=seed) for seed in range(repeat_count)]
    predictions = (cross_val_predict(model, X, y, cv=cv) for cv in tqdm(splits, disable=None))
    return np.array([np.mean((prediction - y) ** 2) for prediction in predictions])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--pip-tol", type=float, default=0.01)
    parser.add_argument("--only", choices=("jspikeslab", "lasso"))
    options = parser.parse_args()
    table = read_table(options.table).to_numpy(float)
    models = {
        "jspikeslab": SpikeSlabRegressor(pip_tol=options.pip_tol),
        "lasso": make_pipeline(StandardScaler(), LassoCV()),
    }
    mean_errors = []
    for name in [options.only] if options.only else models:
        start_time = time.process_time()
        errors = compute_cv_errors(models[name], table[:, 1:], table[:, 0], options.repeats)
        seconds = (time.process_time() - start_time) / (FOLD_COUNT * options.repeats)
        mean_errors.append(errors.mean())
        print(
            f"{name}: mean squared error {errors.mean():.4g} (repeats from {errors.min():.4g} to "
            f"{errors.max():.4g}), {seconds:.2f} CPU seconds per fit",
            flush=True,
        )
    if len(mean_errors) == 2:
        print(f"ratio {mean_errors[0] / mean_errors[1]:.3f}")


if __name__ == "__main__":
    main()
