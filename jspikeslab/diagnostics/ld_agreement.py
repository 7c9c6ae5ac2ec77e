"""Find flipped z-scores, and reject z-scores and correlations that disagree as a whole."""

from typing import NamedTuple

import numpy as np

from .ld_model import LDFit, LDModel

MIN_FLIPPED_Z = 1.0
FLIP_CANDIDATE_COUNT = 3  # refitted in each round
MIN_FLIP_GAIN = 8.0  # in penalised log likelihood
# In conditional standard deviations, whose errors have heavy tails in real genotypes.
MIN_FLIPPED_RESIDUAL, MAX_RESTORED_RESIDUAL = 6.0, 3.5
MAX_RESTORED_FRACTION = 0.2  # of the residual before the correction, if that bound is larger
MAX_FLIPS = 100
MAX_INDEPENDENT_FRACTION = 0.5  # of the mean square of u, that R may leave unexplained
MIN_DISAGREEMENT = 15.0  # the log likelihood ratio at which that fraction counts as exceeded
MAX_NEGATIVE_FRACTION = 0.2
SQUARE_TEST_SIZE = 200  # variables around the largest z-score
MIN_SQUARE_EVIDENCE = 8.0  # the log likelihood ratio of sqrt(R) against R
WEAK_CORRELATION, MIN_WEAK_COUNT = 0.01, 100  # that many sample values cannot all be positive
MAX_ROOT_NEGATIVE_FRACTION = 1e-4


class Agreement(NamedTuple):
    """The result of comparing u, the marginal correlations times sqrt(n), with R."""

    is_flipped: np.ndarray
    fit: LDFit  # to u with the flipped entries negated


def check_agreement(model: LDModel, u: np.ndarray, n: float) -> Agreement:
    """Return the flipped variables, or raise ValueError if the others disagree with R too."""
    if model.negative_fraction > MAX_NEGATIVE_FRACTION:
        raise ValueError(
            "R must be a correlation matrix up to small errors, but its negative eigenvalues sum "
            f"to {model.negative_fraction:.0%} of its trace. Compute all correlations from "
            "one panel, and do not set the small ones to 0."
        )
    agreement = _find_flips(model, u, n)
    u = np.where(agreement.is_flipped, -u, u)
    if model.R.min() >= 0 and _is_squared(model, u, n):
        raise ValueError(
            "R and z disagree: R has no negative entry, and appears to contain squared or absolute "
            "correlations. Pass signed correlations, as from PLINK's --r and not --r2."
        )
    max_variance = MAX_INDEPENDENT_FRACTION * max(np.mean(np.square(u / model.noise_scales)), 1)
    if model.measure_disagreement(agreement.fit, max_variance) > MIN_DISAGREEMENT:
        raise ValueError(
            f"R and z disagree: more than {MAX_INDEPENDENT_FRACTION:.0%} of the variation in z is "
            "unrelated to R. Check that both have the same variables in the same order, that they "
            "count the same alleles, and that R has signed correlations from the same population."
        )
    return agreement


def _is_squared(model: LDModel, u: np.ndarray, n: float) -> bool:
    """Return whether a non-negative R has lost its signs, or its square root fits u better."""
    indices = np.argsort(-model.R[np.abs(u).argmax()])[:SQUARE_TEST_SIZE]
    R, fractions = model.R[np.ix_(indices, indices)], model.sample_fractions[indices]
    root_model = LDModel(np.sqrt(R), fractions)
    # Correlation functions such as AR(1) are positive too, but their square roots are valid.
    weak_count = np.count_nonzero((model.R > 0) & (model.R < WEAK_CORRELATION))
    if weak_count >= MIN_WEAK_COUNT and root_model.negative_fraction > MAX_ROOT_NEGATIVE_FRACTION:
        return True
    gain = root_model.fit(u[indices], n).score - LDModel(R, fractions).fit(u[indices], n).score
    return gain > MIN_SQUARE_EVIDENCE


def _find_flips(model: LDModel, u: np.ndarray, n: float) -> Agreement:
    """Negate entries greedily, then undo each change that has not restored agreement.

    Every candidate is compared with the best sparse effects of the unchanged u, so real effects
    that resemble a flip are preferred if they explain u as well.
    """
    signs, fit = np.ones(len(u)), model.fit(u, n)
    for _ in range(MAX_FLIPS):
        # Selected effects would absorb a flip, so the candidates come from a fit without them.
        mean, std = model.predict_from_others(u * signs, model.fit(u * signs, n, max_signals=0))
        gains = np.where((signs > 0) & (np.abs(u) >= MIN_FLIPPED_Z), -2 * u * mean / std**2, 0)
        fits = {
            j: model.fit(np.where(np.arange(len(u)) == j, -u, u * signs), n)
            for j in np.argsort(-gains)[:FLIP_CANDIDATE_COUNT]
            if gains[j] > MIN_FLIP_GAIN / 4
        }
        best = max(fits, key=lambda j: fits[j].score, default=None)
        if best is None or fits[best].score < fit.score + MIN_FLIP_GAIN:
            break
        signs[best], fit = -1, fits[best]
    if (signs > 0).all():
        return Agreement(signs < 0, fit)
    mean, std = model.predict_from_others(u * signs, fit)
    before, after = np.abs(u - mean) / std, np.abs(u + mean) / std
    is_restored = after < np.maximum(MAX_RESTORED_RESIDUAL, MAX_RESTORED_FRACTION * before)
    is_flipped = (signs < 0) & is_restored & (before > MIN_FLIPPED_RESIDUAL)
    if (is_flipped != (signs < 0)).any():
        fit = model.fit(np.where(is_flipped, -u, u), n)
    return Agreement(is_flipped, fit)
