"""Compiled float64 metrics of a batch of estimates against their true parameters."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real

from ..core.compilation import bounded_jit
from ..data.arrays import get_rounding_error
from ..data.moments import Moments, compute_moments
from ..data.standardization import Standardization, to_user_units
from ..diagnostics.batch import PosteriorComparison
from ..diagnostics.concentration import achieved_bounds, draw_statistics
from ..inference.loop import Estimates
from ..posterior.intervals import compute_tail_probability
from ..posterior.selection import hash_models, mask_discoveries

BLOCK_CELL_COUNT = 2**21  # elements of X that are converted to float64 at a time

Scores = dict[str, Array]


class GroundTruth(NamedTuple):
    """The true parameters of a data set.

    In a batch, every field except the last two and a shared X has a leading axis.

    Attributes:
        X: The complete covariates.
        support: The indices of the nonzero entries of `beta`, padded with p.
        is_forced: The `always` columns, which are in the true model but are not discoveries.
        lead_indices: The first column of each column's group, or None without groups. A group is a
            signal if any of its coefficients is nonzero, and it counts once.
    """

    X: Real[Array, "*batch n p"]
    beta: Float[Array, "*batch p"]
    sigma: Float[Array, "*batch"]
    support: Int[Array | np.ndarray, "*batch size"]
    is_forced: Bool[Array | np.ndarray, " p"]
    lead_indices: Int[Array | np.ndarray, " p"] | None = None

    @property
    def is_signal(self) -> Bool[Array, " p"]:
        """Whether each column, or its group, has a nonzero coefficient."""
        is_nonzero, leads = self.beta != 0, self.lead_indices
        return is_nonzero if leads is None else is_nonzero.at[leads].max(is_nonzero)[leads]

    @property
    def is_lead(self) -> Bool[Array | np.ndarray, " p"]:
        """Whether each column counts as a variable."""
        columns = np.arange(len(self.is_forced))
        return (
            np.ones(len(columns), bool)
            if self.lead_indices is None
            else self.lead_indices == columns
        )


@bounded_jit
def score_point_estimate(
    truth: GroundTruth,
    coef: Float[Array, " p"],
    is_selected: Bool[Array, " p"],
    intervals: Float[Array, "p 2"],
) -> Scores:
    """Score one point estimate and its confidence intervals."""
    bounds = intervals.at[truth.support].get(mode="clip").T
    return _score_estimate(truth, _compute_column_moments(truth.X), coef, is_selected, bounds)


@bounded_jit
def score_posteriors(
    truth: GroundTruth,
    estimates: Estimates,
    standardization: Standardization,
    *,
    has_continuous_spike: bool,
    rule: str,
    level: float,
) -> tuple[Scores, PosteriorComparison]:
    """Score a batch of posteriors, and compare each of their draws with `truth`."""
    axes = GroundTruth(0 if truth.X.ndim == 3 else None, 0, 0, 0, None, None)  # type: ignore[arg-type]
    score = partial(
        _score_posterior, has_continuous_spike=has_continuous_spike, rule=rule, level=level
    )
    return jax.vmap(score, (axes, 0, 0))(truth, estimates, standardization)


def _score_posterior(
    truth: GroundTruth,
    estimates: Estimates,
    standardization: Standardization,
    has_continuous_spike: bool,
    rule: str,
    level: float,
) -> tuple[Scores, PosteriorComparison]:
    p, (chain_count, buffer_length) = len(truth.beta), estimates.draws.sigma2.shape
    is_valid = jnp.tile(jnp.arange(buffer_length) < estimates.draw_count, chain_count)
    draws = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), estimates.draws)
    indices, zero_intercept = jnp.minimum(draws.active_indices, p), jnp.zeros(())
    coef, _ = to_user_units(standardization, estimates.coef, zero_intercept)
    beta, _ = to_user_units(
        standardization, draws.beta, zero_intercept, None if has_continuous_spike else indices
    )
    if has_continuous_spike:
        signal_beta = beta.T.at[truth.support].get(mode="clip")
    else:
        signal_beta = jnp.where(indices == truth.support[:, None, None], beta, 0).sum(2)
    # As in `Posterior.coef_interval`, the bounds are order statistics.
    max_rank = is_valid.sum() - 1
    rank = jnp.floor(compute_tail_probability(level) * max_rank).astype(int)
    bounds = jnp.sort(jnp.where(is_valid, signal_beta, jnp.inf))[
        :, jnp.stack([rank, max_rank - rank])
    ].T

    pip, moments = estimates.pip[:p].astype(float), _compute_column_moments(truth.X)
    pip *= truth.is_lead
    is_selected = _select_model(rule, jnp.where(truth.is_forced, 0, pip), indices, is_valid)
    scale = moments.scale if has_continuous_spike else jnp.take(moments.scale, indices, mode="clip")
    statistics = draw_statistics(
        indices,
        beta * scale,
        draws.sigma2.astype(float),
        truth.beta * moments.scale,
        truth.sigma,
        support=truth.is_signal | truth.is_forced,
        dense=has_continuous_spike,
    )
    is_true_model = (statistics.missed == 0) & (statistics.false_positives == 0)
    scores = _score_estimate(truth, moments, coef, is_selected, bounds) | {
        "true_model_mass": is_true_model.mean(where=is_valid, dtype=float),
        "model_size": pip.sum(),
        "sigma_hat": estimates.sigma,
        "max_pip_mcse": estimates.pip_mcse.max(),
    }
    achieved = achieved_bounds(statistics, level, where=is_valid)
    return scores, PosteriorComparison(moments, statistics, is_valid, achieved)


def _select_model(
    rule: str,
    pip: Float[Array, " p"],
    indices: Int[Array, "draw k"],
    is_valid: Bool[Array, " draw"],
) -> Bool[Array, " p"]:
    """Return the mask of `Posterior.select(rule)`, except in the `always` columns."""
    if rule == "median":
        return pip > 0.5
    if rule == "fdr":
        return mask_discoveries(pip)
    hashes = jnp.where(is_valid, hash_models(indices, len(pip)), 0)
    sorted_hashes = jnp.sort(hashes)
    counts = jnp.searchsorted(sorted_hashes, sorted_hashes, "right") - jnp.arange(
        len(sorted_hashes)
    )
    mode = sorted_hashes[jnp.where(sorted_hashes > 0, counts, 0).argmax()]
    return jnp.zeros(len(pip), bool).at[indices[(hashes == mode).argmax()]].set(True, mode="drop")


def _compute_column_moments(X: Real[Array, "n p"]) -> Moments:
    n, eps = len(X), get_rounding_error(X.dtype)

    def reduce_column(column: Array) -> Moments:
        return compute_moments(column.astype(float), jnp.full(n, 1 / n), eps)

    return lax.map(reduce_column, X.T, batch_size=max(BLOCK_CELL_COUNT // n, 1))


def _score_estimate(
    truth: GroundTruth,
    moments: Moments,
    coef: Float[Array, " p"],
    is_selected: Bool[Array, " p"],
    bounds: Float[Array, "2 size"],
) -> Scores:
    """Return the scores that all methods share, with NaN for an undefined one.

    Errors are on centred columns of mean square 1, the scale of epsilon_n.
    """
    error = jnp.where(moments.constant, 0, coef - truth.beta)
    residual = ((truth.X - moments.center) * error).sum(1)
    is_candidate = truth.is_lead & ~truth.is_forced
    is_selected, is_signal = is_selected & is_candidate, truth.is_signal & is_candidate
    true_count, false_count = (is_selected & is_signal).sum(), (is_selected & ~is_signal).sum()
    (lower, upper), is_scored = bounds, truth.support < len(coef)
    signal_beta = truth.beta.at[truth.support].get(mode="clip")
    return {
        "l2_error": jnp.linalg.norm(error * moments.scale),
        "prediction_error": jnp.sqrt(jnp.square(residual).mean()),
        "true_discoveries": true_count,
        "false_discoveries": false_count,
        "power": true_count / is_signal.sum(),
        "fdp": false_count / jnp.maximum(true_count + false_count, 1),
        "exact_recovery": (is_selected == is_signal).all(),
        "coverage": ((lower <= signal_beta) & (signal_beta <= upper)).mean(
            where=is_scored, dtype=float
        ),
        "interval_width": (upper - lower).mean(where=is_scored),
    }
