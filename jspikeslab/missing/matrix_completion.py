"""Estimate the common factors of a standardised matrix with missing values."""

import numpy as np
from jaxtyping import Float

from .principal_components import Factors, compute_leading_factors
from .tight_relations import TIGHT_VARIANCE

VALIDATION_FRACTION = 0.03
MAX_VALIDATION_COUNT = 10_000
MAX_ITERATIONS = 100
MAX_ERROR_RATIO = 0.8  # of consecutive validation errors, below which the iteration continues
MAX_TIGHT_ERROR_RATIO = 0.99  # the same, once the error is below TIGHT_VARIANCE


def fit_factors(Z: Float[np.ndarray, "n p"]) -> tuple[Factors, float]:
    """Return the leading factors, and the mean variance of a column that they leave unexplained.

    Missing values are replaced by the column mean, unless `Z` is nearly of low rank: the error of
    mean imputation would then dominate the residual variance and produce spurious factors.
    """
    values = np.nan_to_num(Z)
    factors = compute_leading_factors(values)
    if len(factors.loadings) and (tight_fit := _complete_matrix(Z)):
        return tight_fit
    total_residual_variance = (
        np.einsum("ij,ij", values, values) / len(Z) - np.square(factors.loadings).sum()
    )
    return factors, total_residual_variance / np.count_nonzero(values.any(axis=0))


def _complete_matrix(Z: Float[np.ndarray, "n p"]) -> tuple[Factors, float] | None:
    """Impute from a truncated SVD, repeatedly, while the held-out error decreases.

    Return the factors and that error, or None if it is not below `TIGHT_VARIANCE`.
    """
    is_imputed, values = np.isnan(Z), np.nan_to_num(Z)
    observed_indices = np.flatnonzero(~is_imputed & values.any(axis=0))
    validation_count = min(
        int(VALIDATION_FRACTION * len(observed_indices)) + 1, MAX_VALIDATION_COUNT
    )
    held_out = np.random.default_rng(0).choice(observed_indices, validation_count, replace=False)
    rows, columns = np.divmod(held_out, Z.shape[1])
    is_imputed[rows, columns], values[rows, columns] = True, 0
    error = np.inf
    for _ in range(MAX_ITERATIONS):
        scores, loadings = compute_leading_factors(values)
        if not len(loadings):
            return None
        predictions = np.cumsum(scores[rows].T * loadings[:, columns], axis=0)
        errors = np.square(predictions - Z[rows, columns]).mean(axis=1)
        # The smallest rank within 5% of the best: a spurious factor reproduces its own imputations.
        rank = 1 + int(np.argmax(errors <= 1.05 * errors.min()))
        previous_error, error = error, float(errors[rank - 1])
        factors = Factors(scores[:, :rank], loadings[:rank])
        max_ratio = MAX_TIGHT_ERROR_RATIO if error < TIGHT_VARIANCE else MAX_ERROR_RATIO
        if error >= max_ratio * previous_error:
            break
        values[is_imputed] = (factors.scores @ factors.loadings)[is_imputed]
    return (factors, error) if error < TIGHT_VARIANCE else None
