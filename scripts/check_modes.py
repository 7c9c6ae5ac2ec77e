"""Measure the success rate of the mode search over data seeds, for each case.

A fit succeeds if it has converged and every column of the true model has a PIP above 0.5.
Usage: python scripts/check_modes.py [--seeds 20] [--cases pair-proxy triple ...]
"""

import argparse
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import numpyro.distributions as dist

import jspikeslab as jss

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.helpers.multimodal_data import make_equal_signals, make_masked_set

FIRST_SEED = 1000  # above the seeds of the tests


def compute_gap(correlation: float) -> float:
    """Return the `gap` at which a pair has this correlation."""
    return (correlation**-2 - 1) ** 0.5


def make_binary_pair(seed: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    X, y, true_indices = make_masked_set(200, 1000, 2, seed, compute_gap(0.99))
    return X, y > 0, true_indices


def make_incomplete_pair(seed: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    X, y, true_indices = make_masked_set(200, 100, 2, seed, compute_gap(0.99))
    X[np.random.default_rng(seed).random(X.shape) < 0.05] = np.nan
    return X, y, true_indices


def build_logistic_slab(n: int, p: int) -> jss.SpikeSlab:
    return jss.SpikeSlab(jss.IIDBernoulli(p, 5 / p), slab=dist.Logistic(0.0, 5.0))


def make_pair_case(n: int, p: int, correlation: float, **options: float) -> partial:
    return partial(make_masked_set, n, p, 2, gap=compute_gap(correlation), **options)


CASES = {
    "pair-proxy": (make_pair_case(200, 1000, 0.99, proxy_noise=0.5), {}),
    "pair-0.999": (make_pair_case(200, 1000, 0.999), {}),
    "pair-0.98-p5000": (make_pair_case(200, 5000, 0.98), {}),
    "triple": (partial(make_masked_set, 200, 1000, 3, gap=0.2), {}),
    "triple-p100": (partial(make_masked_set, 200, 100, 3), {}),
    **{f"set-{k}": (partial(make_masked_set, 200, 1000, k), {}) for k in (4, 5, 7, 10)},
    **{f"pair-{r}-p50000": (make_pair_case(200, 50_000, r), {}) for r in (0.99, 0.9)},
    **{f"set-{k}-p50000": (partial(make_masked_set, 200, 50_000, k), {}) for k in (3, 5)},
    "pair-0.99-p500000": (make_pair_case(200, 500_000, 0.99), {}),
    "pair-binomial": (make_binary_pair, {"family": "binomial"}),
    "pair-missing": (make_incomplete_pair, {}),
    "pair-generic": (make_pair_case(200, 1000, 0.99), {"prior": build_logistic_slab}),
    **{f"signals-{k}": (partial(make_equal_signals, 100, 1000, k), {}) for k in range(16, 27, 2)},
    **{f"signals-{k}-n200": (partial(make_equal_signals, 200, 1000, k), {}) for k in (40, 48, 56)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--pip-tol", type=float, default=0.01)
    options = parser.parse_args()
    warnings.simplefilter("ignore", jss.ConvergenceWarning)
    print("| case | true model | another model, converged | not converged |\n|---|---|---|---|")
    for name in options.cases:
        (make_data, fit_options), outcome_counts = CASES[name], np.zeros(3, int)
        for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
            X, y, true_indices = make_data(seed)
            post = jss.fit(X, y, progress=False, pip_tol=options.pip_tol, **fit_options)
            outcome_counts[int((post.pip[true_indices] <= 0.5).any()) if post.converged else 2] += 1
        print(f"| {name} |", " | ".join(map(str, outcome_counts)), "|", flush=True)


if __name__ == "__main__":
    main()
