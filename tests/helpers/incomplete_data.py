"""Data with missing values, and an importance sampling reference for their posterior."""

from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logsumexp

MODELS = np.array(list(product([False, True], repeat=3)))


def make_small_data(beta):
    """Return 14 rows of 3 correlated columns with 4 missing values, and the response."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(14, 3)) @ [[1, 0.6, 0], [0, 0.8, 0.5], [0, 0, 2]] + [1, -0.5, 2]
    y = X @ beta + 0.8 * rng.normal(size=14)
    X[[0, 0, 3, 5], [1, 2, 1, 2]] = np.nan
    return X, y


def assert_matches_importance_sampling(
    post, X, compute_log_covariate_density, compute_log_evidence, sample_count=40_000, proposal=None
):
    """Compare the PIPs, and the means and variances of the imputations, with importance sampling.

    Both functions take a stack of completed X. The prior over models is uniform.
    """
    rows, columns = post.imputed.rows, post.imputed.columns
    if proposal is None:
        proposal = stats.t(5, np.nanmean(X, axis=0)[columns], np.nanstd(X, axis=0)[columns])
    proposed_values = proposal.rvs((sample_count, len(rows)), np.random.default_rng(0))
    completed = np.tile(X, (sample_count, 1, 1))
    completed[:, rows, columns] = proposed_values
    log_weight = np.array([compute_log_evidence(completed, model) for model in MODELS])
    log_weight += compute_log_covariate_density(completed) - proposal.logpdf(proposed_values).sum(
        axis=1
    )
    weight = np.exp(log_weight - logsumexp(log_weight))

    pip = weight.sum(axis=1) @ MODELS
    standard_error = np.hypot(np.linalg.norm((MODELS - pip).T @ weight, axis=1), post.pip_mcse)
    assert standard_error.max() < 0.008 and pip.min() > 0.1 and np.sort(pip)[1] < 0.9
    np.testing.assert_array_less(np.abs(post.pip - pip), 4.5 * standard_error)
    draws = post.imputed.values
    np.testing.assert_array_less(
        np.abs(draws.mean(axis=0) - weight.sum(axis=0) @ proposed_values),
        4.5 * draws.std(axis=0) / np.sqrt(len(draws)),
    )
    squares = (draws - weight.sum(axis=0) @ proposed_values) ** 2
    variance = weight.sum(axis=0) @ (proposed_values - weight.sum(axis=0) @ proposed_values) ** 2
    np.testing.assert_array_less(np.abs(squares.mean(axis=0) - variance), 4.5 * stats.sem(squares))


def make_mixed_table(n=100, seed=0):
    """Return a complete table, a copy with missing values, and y. `proxy` is `dose` plus noise."""
    rng = np.random.default_rng(seed)
    dose, age = rng.normal(size=(2, n))
    site = np.where(age + 0.3 * rng.normal(size=n) > 0.5, "north", rng.choice(["east", "west"], n))
    complete = pd.DataFrame(
        {
            "dose": 1e6 + 10 * dose,
            "proxy": dose + 0.4 * rng.normal(size=n),
            "age": age,
            "site": site,
            "smoker": rng.integers(2, size=n).astype(float),
            "seven": 7.0,
        }
    )
    y = 2 * dose + 3 * complete.smoker + 2 * (site == "north") + 0.5 * rng.normal(size=n)
    incomplete = complete.mask((rng.random(complete.shape) < 0.15) & (complete.columns != "age"))
    incomplete.iloc[5] = np.nan  # a row with no observed value
    return complete, incomplete, y.mask(np.arange(n) == 2)
