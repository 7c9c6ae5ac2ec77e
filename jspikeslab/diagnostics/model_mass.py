"""The prior probabilities of the true model, of its supersets and of each model size."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from ..priors.models import ModelPrior, compute_log_binomials

MAX_ENUMERATED_COLUMNS = 16
MAX_RECURRENCE_ELEMENTS = 10**7


class ModelMass(NamedTuple):
    """Log probabilities. The two arrays are NaN where they cannot be computed."""

    log_empty: float
    log_true_model: np.ndarray
    log_sizes: np.ndarray  # of each size from 0 to p
    log_supersets: np.ndarray  # of the supersets of the true model with 1, 2, ... more columns

    def compute_tail_exponent(self, log_p: float) -> float:
        """Return the largest A2 with P(size > t) <= p^(-A2 t) for every t >= 1."""
        with np.errstate(divide="ignore", invalid="ignore"):
            tail = np.logaddexp.accumulate(self.log_sizes[:1:-1])[::-1]
            head = np.logaddexp.accumulate(self.log_sizes)[1:-1]
            tail = np.where(head < tail, np.log1p(-np.exp(head)), tail)  # accurate near 1
        exponents = np.maximum(-tail, 0) / np.arange(1, len(tail) + 1)
        return float(exponents.min(initial=np.inf) / log_p)

    @np.errstate(invalid="ignore", over="ignore")
    def compute_overfit_odds(self, max_added: ArrayLike) -> np.ndarray:
        """Return the first factor of r_n, over supersets with up to `max_added` more columns."""
        counts = np.arange(1, self.log_supersets.shape[-1] + 1)
        log_odds = (self.log_supersets - np.expand_dims(self.log_true_model, -1)) / counts
        is_counted = counts <= np.maximum(max_added, 1)[..., None]
        odds = np.exp(log_odds.max(-1, where=is_counted, initial=-np.inf))
        odds = np.where(self.log_true_model == -np.inf, np.inf, odds)
        return np.where(np.isnan(max_added), np.nan, odds)


def compute_model_mass(model: Distribution, support: np.ndarray) -> ModelMass:
    """Return the masses for the mask `support`, under any distribution over inclusion vectors.

    For a batch of masks, `log_true_model` and `log_supersets` have a leading axis.
    """
    if support.ndim == 2:
        return _compute_batch_mass(model, support)
    if isinstance(model, ModelPrior):
        log_odds, log_weight = map(np.asarray, model.factors())
        return _compute_mass_from_factors(log_odds, log_weight, support)
    if len(support) <= MAX_ENUMERATED_COLUMNS:
        return _compute_mass_by_enumeration(model, support)
    log_empty, log_true_model = _evaluate_log_prob(
        model, np.stack([np.zeros_like(support), support])
    )
    return ModelMass(
        log_empty, log_true_model, np.full(len(support) + 1, np.nan), np.array([np.nan])
    )


def _compute_batch_mass(model: Distribution, supports: np.ndarray) -> ModelMass:
    """Evaluate each distinct mask once or, under an exchangeable prior, each distinct size."""
    is_exchangeable = isinstance(model, ModelPrior) and len(np.unique(model.factors()[0])) == 1
    keys = supports.sum(1) if is_exchangeable else supports
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True, axis=0)
    masses = [compute_model_mass(model, support) for support in supports[first_indices]]
    log_supersets = np.full((len(masses), supports.shape[1]), -np.inf)
    for row, mass in zip(log_supersets, masses, strict=True):
        row[: len(mass.log_supersets)] = mass.log_supersets
    log_true_model, inverse = np.array([mass.log_true_model for mass in masses]), inverse.ravel()
    return masses[0]._replace(
        log_true_model=log_true_model[inverse], log_supersets=log_supersets[inverse]
    )


def _compute_mass_from_factors(
    log_odds: np.ndarray, log_weight: np.ndarray, support: np.ndarray
) -> ModelMass:
    is_forced = log_odds == np.inf
    forced_count, s = int(is_forced.sum()), int(support.sum())
    log_sizes = np.concatenate(
        [np.full(forced_count, -np.inf), _compute_log_symmetric_polynomials(log_odds[~is_forced])]
    )
    log_sizes += log_weight
    log_support_odds = (
        -np.inf if (is_forced & ~support).any() else log_odds[support & ~is_forced].sum()
    )
    log_supersets = _compute_log_symmetric_polynomials(log_odds[~support & ~is_forced])
    log_supersets += log_support_odds + log_weight[s : s + len(log_supersets)]
    return ModelMass(log_sizes[0], log_supersets[0], log_sizes, log_supersets[1:])


def _compute_log_symmetric_polynomials(log_odds: np.ndarray) -> np.ndarray:
    """Return the logs of the elementary symmetric polynomials e_0, e_1, ... of some odds.

    With thousands of unequal odds, the higher ones are replaced by the upper bounds that Newton's
    inequalities give: e_k / binom(m, k) is log-concave. Derived bounds remain valid.
    """
    result = np.full(len(log_odds) + 1, -np.inf)
    log_odds = log_odds[log_odds > -np.inf]
    m, log_binomials = len(log_odds), compute_log_binomials(len(log_odds))
    is_exchangeable = (log_odds == log_odds[:1]).all()
    exact_order = min(m, 1 if is_exchangeable else max(MAX_RECURRENCE_ELEMENTS // m, 1))
    # partial_sums[i] is log e_k of the first i + k odds.
    result[0], partial_sums = 0.0, np.zeros(m + 1)
    for k in range(1, exact_order + 1):
        partial_sums = np.logaddexp.accumulate(partial_sums[:-1] + log_odds[k - 1 :])
        result[k] = partial_sums[-1]
    if exact_order < m:  # exact if the odds are equal
        log_means = result[: m + 1] - log_binomials
        log_mean = log_means[exact_order]
        slope = log_mean - log_means[exact_order - 1]
        steps = np.arange(m - exact_order + 1)
        result[exact_order : m + 1] = log_binomials[exact_order:] + log_mean + slope * steps

    return result


def _compute_mass_by_enumeration(model: Distribution, support: np.ndarray) -> ModelMass:
    p = len(support)
    models = (np.arange(2**p)[:, None] >> np.arange(p)) % 2 == 1
    log_prob, sizes = _evaluate_log_prob(model, models), models.sum(axis=1)
    log_prob -= np.logaddexp.reduce(log_prob)

    def sum_by_size(selection: np.ndarray | slice) -> np.ndarray:
        total = np.full(p + 1, -np.inf)
        np.logaddexp.at(total, sizes[selection], log_prob[selection])
        return total

    log_supersets = sum_by_size(models[:, support].all(axis=1))[support.sum() :]
    return ModelMass(log_prob[0], log_supersets[0], sum_by_size(slice(None)), log_supersets[1:])


def _evaluate_log_prob(model: Distribution, models: np.ndarray) -> np.ndarray:
    with jax.enable_x64(True):
        return np.array(jax.vmap(model.log_prob)(models.astype(np.int32)), np.float64)
