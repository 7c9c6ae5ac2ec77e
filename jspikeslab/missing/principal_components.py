"""Summarise a standardised matrix by its principal components and its correlated columns."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MAX_FACTOR_COUNT = 24
SKETCH_OVERSAMPLING = 12  # columns of the random sketch in addition to the maximum rank
POWER_ITERATIONS = 3
MAX_CORRELATED_PER_TARGET = 2
MIN_REGRESSOR_LIMIT = 8  # this many regressors are allowed for any number of rows
ROWS_PER_REGRESSOR = 4


class Factors(NamedTuple):
    """The approximation `Z ~ scores @ loadings`, with orthogonal scores of mean square 1."""

    scores: Float[np.ndarray, "n rank"]
    loadings: Float[np.ndarray, "rank p"]


def get_max_covariance_columns(row_count: int) -> int:
    """Return the largest dimension of a full covariance to estimate from `row_count` rows."""
    return max(MIN_REGRESSOR_LIMIT, row_count // ROWS_PER_REGRESSOR)


def compute_leading_factors(Z: Float[np.ndarray, "n p"], row_count: int | None = None) -> Factors:
    """Return the leading principal components of `Z`, from a randomised SVD.

    The rank minimises the generalised cross-validation error of a held-out entry (Josse and Husson,
    2012). `row_count` is the number of independent rows, if `Z` stacks several imputations of them.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> Z = rng.normal(size=(100, 3)) @ rng.normal(size=(3, 60)) + rng.normal(size=(100, 60))
        >>> compute_leading_factors(Z).loadings.shape
        (3, 60)
    """
    n, p = row_count or len(Z), max(int(np.count_nonzero(Z.any(axis=0))), 1)
    max_rank = min(MAX_FACTOR_COUNT, (min(n, p) - 1) // 2)
    sketch = np.random.default_rng(0).standard_normal((Z.shape[1], max_rank + SKETCH_OVERSAMPLING))
    basis = np.linalg.qr(Z @ sketch)[0]
    for _ in range(POWER_ITERATIONS):
        basis = np.linalg.qr(Z @ (Z.T @ basis))[0]
    left_vectors, singular_values, right_vectors = np.linalg.svd(basis.T @ Z, full_matrices=False)

    ranks, sum_of_squares = np.arange(max_rank + 1), np.einsum("ij,ij", Z, Z)
    explained = np.append(0, np.cumsum(singular_values[:max_rank] ** 2))
    rss = np.maximum(sum_of_squares - explained, 1e-12 * sum_of_squares)
    rank = np.argmin(rss / ((n - 1.0 - ranks) * (p - ranks)) ** 2)
    score_norm = np.sqrt(len(Z))
    return Factors(
        basis @ left_vectors[:, :rank] * score_norm,
        singular_values[:rank, None] * right_vectors[:rank] / score_norm,
    )


def find_correlated_columns(
    targets: Float[np.ndarray, "n target"],
    Z: Float[np.ndarray, "n p"],
    row_count: int | None = None,
) -> Int[np.ndarray, " correlated"]:
    """Return the columns of `Z` significantly correlated with a target, the most correlated first.

    `row_count` is as for `compute_leading_factors`.
    """
    norms = np.outer(np.linalg.norm(targets, axis=0), np.linalg.norm(Z, axis=0))
    r_squared = (targets.T @ Z / np.maximum(norms, np.finfo(float).tiny)) ** 2
    candidates = np.argsort(-r_squared, axis=1)[:, :MAX_CORRELATED_PER_TARGET]
    r_squared = np.take_along_axis(r_squared, candidates, axis=1).ravel()
    order = np.argsort(-r_squared, kind="stable")
    is_significant = r_squared[order] * (row_count or len(Z)) > 2 * np.log(Z.shape[1] + 1) + 2
    return np.array(list(dict.fromkeys(candidates.ravel()[order][is_significant])), np.intp)
