"""The exact posterior over all models, for few variables and a conjugate prior.

Models are the leaves of a binary tree that branches on one variable at each level. A node stores
the Schur complement of the remaining variables and the response, so all 2^p models cost O(2^p).
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ..core.linalg import get_rank_tolerance
from ..families.augmentation import Draw
from . import variance
from .collapsed import CollapsedKernel, Zellner
from .mixtures import Normal
from .model_odds import SizeOdds
from .protocol import Model

MAX_CANDIDATE_COUNT = 20
MAX_FORCED_COUNT = 200
DRAW_COUNT = 4096
# Relative to y'y, for each 100 rows; cross-products cannot resolve a smaller residual.
MIN_RELATIVE_RSS = 1e-7


class ExactPosterior(NamedTuple):
    """Results for the standardised columns. The draws are independent, with axes (chain, draw)."""

    pip: Float[np.ndarray, " p"]
    coef: Float[np.ndarray, " p"]
    sigma: float
    draws: Draw


class _Level(NamedTuple):
    """One variable's elimination step. Child nodes that include it follow those that exclude it."""

    # The pivot's row divided by the pivot, for the later variables and then the response.
    multipliers: Float[np.ndarray, "later node"]
    pivot: Float[np.ndarray, " node"]
    is_forced: bool


def is_enumerable(model: Model) -> bool:
    """Return whether each model's posterior has a closed form, and there are few enough models."""
    kernel = model.kernel
    return bool(
        isinstance(kernel, CollapsedKernel)
        and kernel.integrates_variance
        and not kernel.has_continuous_spike
        and not kernel.has_latent_precisions
        and kernel.groups is None
        and model.augmentation is None
        and isinstance(model.model_odds, SizeOdds)
        and np.isfinite(model.log_odds).sum() <= MAX_CANDIDATE_COUNT
        and np.isposinf(model.log_odds).sum() <= MAX_FORCED_COUNT
    )


def enumerate_models(
    model: Model, seed: int | np.integer, chain_count: int
) -> ExactPosterior | None:
    """Return exact estimates and independent draws; None if a model is below `MIN_RELATIVE_RSS`."""
    design, kernel, model_odds = model.design, model.kernel, model.model_odds
    assert isinstance(kernel, CollapsedKernel) and isinstance(model_odds, SizeOdds)
    assert isinstance(kernel.variance, variance.InverseGamma)
    log_odds = np.asarray(model.log_odds)
    indices = np.append(np.flatnonzero(log_odds == np.inf), np.flatnonzero(np.isfinite(log_odds)))
    rows = np.vstack(
        [design.get_weighted_columns(indices), design.get_weighted_response()], dtype=float
    )
    gram, dof = rows @ rows.T, float(design.dof)
    if isinstance(kernel.slab, Zellner):
        g = float(kernel.slab.g)
        ridge, shrinkage = np.zeros(len(indices)), g / (1 + g)
    else:
        assert isinstance(kernel.slab, Normal)
        ridge = np.broadcast_to(kernel.slab.scale, design.p)[indices].astype(float) ** -2
        shrinkage = 1.0

    levels, log_weight, size, rss = _eliminate_variables(gram, ridge, log_odds[indices])
    forced_count = sum(level.is_forced for level in levels)
    log_size_weight = np.cumsum(model_odds.log_odds_by_size[forced_count:], dtype=float)
    log_size_weight = np.concatenate([np.zeros(forced_count + 1), log_size_weight])
    log_weight += np.where(size <= dof, log_size_weight[size], -np.inf)
    if shrinkage < 1:
        log_weight += size * np.log1p(-shrinkage) / 2
    rss = shrinkage * rss + (1 - shrinkage) * gram[-1, -1] + float(kernel.rss_floor)
    concentration = float(kernel.variance.concentration) + dof / 2
    rate = rss / 2 + float(kernel.variance.rate)
    is_in_support = log_weight > -np.inf
    min_rate = MIN_RELATIVE_RSS * gram[-1, -1] * max(dof / 100, 1)
    if not is_in_support.any() or rate[is_in_support].min() < min_rate:
        return None
    rate = np.where(is_in_support, rate, 1)
    log_weight -= concentration * np.log(rate)
    probability = np.exp(log_weight - log_weight.max())
    probability /= probability.sum()

    pip, coef = np.zeros((2, design.p))
    pip[indices], coef[indices] = _compute_marginals(levels, probability)
    rng = np.random.default_rng([int(seed), 2])
    draw_shape = chain_count, -(-DRAW_COUNT // chain_count)
    leaves = rng.choice(len(probability), draw_shape, p=probability)
    sigma2 = rate[leaves] / rng.gamma(concentration, size=leaves.shape)
    is_included, beta = _draw_coefficients(levels, leaves, np.sqrt(sigma2 / shrinkage), rng)
    active_indices = np.where(is_included, indices, design.p).astype(np.int32)
    sigma = probability @ np.sqrt(rate) * _compute_gamma_ratio(concentration)
    draws = Draw(active_indices, shrinkage * beta, sigma2)  # type: ignore[arg-type]  # on the host
    return ExactPosterior(pip, shrinkage * coef, sigma, draws)


def _eliminate_variables(
    gram: Float[np.ndarray, "augmented augmented"],
    ridge: Float[np.ndarray, " variable"],
    log_odds: Float[np.ndarray, " variable"],
) -> tuple[
    list[_Level],
    Float[np.ndarray, " model"],
    Int[np.ndarray, " model"],
    Float[np.ndarray, " model"],
]:
    """Return the levels, and each model's log weight, size and residual sum of squares.

    The last row and column of `gram` are the response's. The log weight has the terms of the
    determinant and of `log_odds`, and is -inf for a rank-deficient model.
    """
    tolerance = get_rank_tolerance(np.float64)
    # The second matrix of the stack has no ridge, and gives the rank test.
    nodes = np.stack([gram + np.diag(np.append(ridge, 0)), gram])[..., None]
    levels = []
    log_weight: np.ndarray = np.zeros(1)
    size: np.ndarray = np.zeros(1, np.intp)
    for j, column_log_odds in enumerate(log_odds):
        is_forced = column_log_odds == np.inf
        is_independent = nodes[1, 0, 0] > tolerance * gram[j, j]
        pivot = np.where(is_independent, nodes[:, 0, 0], np.inf)
        multipliers, submatrix = nodes[:, 0, 1:] / pivot[:, None], nodes[:, 1:, 1:]
        log_determinant_term = (
            np.log(ridge[j] / np.where(is_independent, pivot[0], 1)) / 2 if ridge[j] else 0
        )
        levels.append(_Level(multipliers[0], pivot[0], is_forced))
        new_log_weight = log_weight + log_determinant_term + (0 if is_forced else column_log_odds)
        included = (
            submatrix - multipliers[:, :, None] * nodes[:, None, 0, 1:],
            np.where(is_independent, new_log_weight, -np.inf),
            size + 1,
        )
        children = zip((submatrix, log_weight, size), included, strict=True)
        nodes, log_weight, size = (
            included if is_forced else (np.concatenate(pair, -1) for pair in children)
        )
    return levels, log_weight, size, nodes[0, 0, 0]


def _compute_marginals(
    levels: list[_Level], probability: Float[np.ndarray, " model"]
) -> tuple[Float[np.ndarray, " variable"], Float[np.ndarray, " variable"]]:
    """Return the PIPs and the mean coefficients, by back substitution on weighted sums."""
    pip = []
    sums = probability[None]  # of the later coefficients, and in the last row of the probabilities
    for level in reversed(levels):
        node_count = len(level.pivot)
        included = sums[:, -node_count:]
        coef_sum = level.multipliers[-1] * included[-1]
        coef_sum -= (level.multipliers[:-1] * included[:-1]).sum(0)
        pip.append(1.0 if level.is_forced else included[-1].sum())
        later_sums = included if level.is_forced else sums[:, :node_count] + included
        sums = np.vstack([coef_sum, later_sums])
    return np.array(pip[::-1]), sums[:-1, 0]


def _draw_coefficients(
    levels: list[_Level],
    leaves: Int[np.ndarray, "chain draw"],
    sigma: Float[np.ndarray, "chain draw"],
    rng: np.random.Generator,
) -> tuple[Bool[np.ndarray, "chain draw variable"], Float[np.ndarray, "chain draw variable"]]:
    """Return the indicators of the models `leaves`, and coefficients drawn by back substitution."""
    xi, beta = np.zeros((2, len(levels), *leaves.shape))
    nodes = leaves
    for j, level in reversed(list(enumerate(levels))):
        xi[j] = level.is_forced or nodes >= len(level.pivot)
        nodes = nodes % len(level.pivot)
        multipliers = level.multipliers[:, nodes]
        deviation = sigma * rng.standard_normal(nodes.shape) / np.sqrt(level.pivot[nodes])
        beta[j] = xi[j] * (multipliers[-1] - (multipliers[:-1] * beta[j + 1 :]).sum(0) + deviation)
    return np.moveaxis(xi, 0, -1) > 0, np.moveaxis(beta, 0, -1)


def _compute_gamma_ratio(concentration: float) -> float:
    """Return the mean of `1 / sqrt(G)` for `G ~ Gamma(concentration, 1)`."""
    return math.exp(math.lgamma(concentration - 0.5) - math.lgamma(concentration))
