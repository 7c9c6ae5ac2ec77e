"""Check for bias, which cost ignores, against another algorithm and against enumeration."""

import numpy as np

import jspikeslab as jss
from bench.library_sampler import make_benchmark_prior
from bench.runs import Runs
from bench.workloads import Problem

MAX_Z_SCORE = 5.0
"""The maximum accepted difference between a PIP and its reference, in standard errors."""

MIN_COMPARED_PIP = 0.01
MIN_STANDARD_ERROR = 2e-4
"""A lower bound on standard errors, whose estimate is 0 if every seed gives a PIP of exactly 1."""

SUBSET_COLUMN_COUNT = 22
SUBSET_PIP_TOLERANCE = 0.002

REFERENCES = {
    "jspikeslab": "millipede",
    "millipede": "jspikeslab",
    "pyblip": "jspikeslab-unscaled",
    "BGLR": "jspikeslab-unscaled",
}
"""For each sampler, another algorithm on the same prior."""


def compute_max_z(pip: np.ndarray, reference: np.ndarray, standard_error: np.ndarray) -> float:
    """Return the maximum absolute z-score over the PIPs that exceed `MIN_COMPARED_PIP`."""
    z_scores = np.abs(pip - reference) / np.maximum(standard_error, MIN_STANDARD_ERROR)
    return float(z_scores[~(np.maximum(pip, reference) <= MIN_COMPARED_PIP)].max(initial=0.0))


def compute_max_z_between(runs: Runs, reference: Runs) -> float:
    """Return the maximum two-sample z-score between the mean PIPs of two samplers."""
    standard_error = np.sqrt(
        runs.variance / len(runs.pips) + reference.variance / len(reference.pips)
    )
    return compute_max_z(runs.pips.mean(axis=0), reference.pips.mean(axis=0), standard_error)


def enumerate_pip(X: np.ndarray, y: np.ndarray, prob: float) -> np.ndarray:
    """Return exact PIPs under the benchmark's prior, for centred data of full rank.

    Each column doubles the list of models. A model carries the Schur complement of its columns
    in [X y]'[X y] plus the slab's precision, whose last entry is its residual sum of squares.
    """
    n, p = X.shape
    data = np.column_stack([X, y])
    schur = (data.T @ data + np.diag([1.0] * p + [0.0]))[None]
    log_weight = np.zeros(1)
    for _ in range(p):
        pivot, row, submatrix = schur[:, :1, :1], schur[:, :1, 1:], schur[:, 1:, 1:]
        log_weight_included = log_weight + np.log(prob / (1 - prob)) - np.log(pivot[:, 0, 0]) / 2
        log_weight = np.concatenate([log_weight, log_weight_included])
        schur = np.concatenate([submatrix, submatrix - row.mT * row / pivot])
    log_weight -= (n - 1) / 2 * np.log(schur[:, 0, 0])
    weight = np.exp(log_weight - log_weight.max())
    return np.array([weight.reshape(-1, 2, 2**j)[:, 1].sum() for j in range(p)]) / weight.sum()


def compute_max_z_on_subset(problem: Problem, pip: np.ndarray) -> float:
    """Return the maximum z-score of `jss.fit` against enumeration on a subset of the columns.

    The subset has the most probable columns that are not collinear. The result is NaN if the fit
    itself used enumeration, because then no sampler was checked.
    """
    # In a large model the leading PIPs are all 1, so skip to the uncertain ones.
    ranked = np.argsort(-pip)
    ranked = np.delete(
        ranked, slice(SUBSET_COLUMN_COUNT // 2, max(SUBSET_COLUMN_COUNT // 2, problem.s - 5))
    )
    X = problem.X[:, ranked[: 2 * SUBSET_COLUMN_COUNT]]
    is_independent = np.abs(np.diag(np.linalg.qr(X, mode="r"))) > 1e-2 * np.sqrt(len(X))
    X = X[:, np.flatnonzero(is_independent)[:SUBSET_COLUMN_COUNT]]
    p, prob = X.shape[1], problem.s / len(pip)
    prior = make_benchmark_prior(len(X), p, p * prob)
    post = jss.fit(X, problem.y, prior, seed=0, pip_tol=SUBSET_PIP_TOLERANCE, progress=False)
    if not post.pip_mcse.any():
        return np.nan
    return compute_max_z(post.pip, enumerate_pip(X, problem.y, prob), post.pip_mcse)
