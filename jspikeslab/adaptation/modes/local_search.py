"""Greedy additions, removals and swaps among a pool of columns, with the sweep operator.

The objective is a BIC-like score. `scoring` evaluates the posterior of the resulting local optima.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.control_flow import compute_if
from ...core.linalg import get_rank_tolerance

MIN_GAIN = 1e-2  # in log score; it exceeds the rounding error, so the search cannot cycle
MAX_LOG_ODDS = 1e4  # replaces infinite log odds, whose differences would be NaN
MAX_STEPS_PER_COLUMN = 2


class PoolObjective(NamedTuple):
    """The parameters of the score of a model that consists of pool columns."""

    log_odds: Float[Array, " pool"]  # -inf excludes a column, and +inf forces its inclusion
    size_log_odds: Float[Array, " size"]  # prior log odds of one more variable, by model size
    dof: Float[np.ndarray | Array, ""]
    max_size: Int[Array, ""]


class Tableau(NamedTuple):
    """The correlation matrix of [pool columns, response], swept on the included columns."""

    table: Float[Array, "pool_and_response pool_and_response"]
    is_included: Bool[Array, " pool"]
    score: Float[Array, ""]


class _SearchCarry(NamedTuple):
    tableau: Tableau
    gains: Float[Array, " pool"]
    is_pending: Bool[Array, " pool"]  # flips that precede the next greedy move
    step_count: Int[Array, ""] | int
    is_moving: Bool[Array, ""]


def build_tableau(columns: Float[Array, "pool n"], response: Float[Array, " n"]) -> Tableau:
    """Return the tableau of the empty model."""
    rows = jnp.vstack([columns, response])
    rows *= lax.rsqrt((rows**2).sum(1, keepdims=True) + jnp.finfo(rows.dtype).tiny)
    return Tableau(rows @ rows.T, jnp.zeros(len(columns), bool), jnp.zeros((), rows.dtype))


def compute_flip_gains(objective: PoolObjective, tableau: Tableau) -> Float[Array, " pool"]:
    """Return the change in score from flipping each column; -inf if that is not allowed."""
    table, is_included, _ = tableau
    pivot, model_size = jnp.diagonal(table)[:-1], is_included.sum()
    gain = _compute_fit_gain(objective, table, table[-1, :-1] ** 2 / pivot)
    log_odds = (
        objective.log_odds + objective.size_log_odds[jnp.maximum(model_size - is_included, 0)]
    )
    # Each coefficient has the BIC penalty log(dof) / 2, plus 1 for a typical slab log density.
    log_odds = jnp.clip(log_odds, -MAX_LOG_ODDS, MAX_LOG_ODDS) - jnp.log(objective.dof) / 2 - 1
    can_enter = (pivot > _get_min_pivot(table)) & (model_size < objective.max_size)
    is_allowed = jnp.where(is_included, pivot < 0, can_enter) & jnp.isfinite(objective.log_odds)
    gain = jnp.where(is_allowed, gain + jnp.where(is_included, -log_odds, log_odds), -jnp.inf)
    # An `always` column enters once, at no gain.
    return jnp.where((objective.log_odds == jnp.inf) & ~is_included & can_enter, 0, gain)


def optimize_model(
    objective: PoolObjective,
    origin: Tableau,
    start: Bool[Array, " pool"],
    is_tabu: Bool[Array, " pool"],
) -> tuple[Tableau, Float[Array, " pool"]]:
    """Return the local optimum that is reached from the model `start`, and its flips' gains.

    `origin` is the tableau of the empty model or of a local optimum; it is first swept to `start`.
    Greedy moves do not flip the columns in `is_tabu`.
    """
    pool_size = len(start)
    positions = jnp.arange(pool_size)

    def take_step(carry: _SearchCarry) -> _SearchCarry:
        tableau, gains, is_pending, step_count, _ = carry
        is_pending &= gains > -jnp.inf
        greedy_gains = jnp.where(is_tabu, -jnp.inf, gains)
        is_converged = ~is_pending.any() & (greedy_gains.max() <= MIN_GAIN)
        differs_from_origin = (tableau.is_included != origin.is_included).any()
        is_pending = compute_if(
            is_converged & differs_from_origin,
            lambda: _find_swap(objective, tableau, is_tabu),
            is_pending,
        )
        # Removals come first, and then additions in the order of the pool.
        pending_priority = jnp.where(
            is_pending, 2 * pool_size * (1 + tableau.is_included) - positions, 0
        )
        position = jnp.argmax(jnp.where(is_pending.any(), pending_priority, greedy_gains))
        is_moving = is_pending.any() | ~is_converged
        tableau = _flip_column(tableau, position, gains[position], is_moving)
        is_pending &= positions != position
        gains = compute_flip_gains(objective, tableau)
        return _SearchCarry(tableau, gains, is_pending, step_count + 1, is_moving)

    is_pending = start != origin.is_included
    requires_search = is_pending.any() | ~origin.is_included.any()
    tableau, gains, *_ = lax.while_loop(
        lambda carry: carry.is_moving & (carry.step_count < MAX_STEPS_PER_COLUMN * pool_size),
        take_step,
        _SearchCarry(origin, compute_flip_gains(objective, origin), is_pending, 0, requires_search),
    )
    return tableau, gains


def _flip_column(
    tableau: Tableau, position: Int[Array, ""], gain: Float[Array, ""], is_moving: Bool[Array, ""]
) -> Tableau:
    """Apply the sweep operator, or its inverse, at `position` if `is_moving`."""
    table, is_included, score = tableau
    row = table[position]
    is_flipped = is_moving & (jnp.arange(len(row)) == position)
    inverse_pivot = jnp.where(is_moving, 1 / row[position], 0)
    swept_row = jnp.where(is_flipped, -inverse_pivot, row * jnp.abs(inverse_pivot))
    table = jnp.where(is_flipped, swept_row[:, None], table - (row * inverse_pivot)[:, None] * row)
    table = jnp.where(is_flipped[:, None], swept_row, table)
    return Tableau(table, is_included ^ is_flipped[:-1], score + jnp.where(is_moving, gain, 0))


def _find_swap(
    objective: PoolObjective, tableau: Tableau, is_tabu: Bool[Array, " pool"]
) -> Bool[Array, " pool"]:
    """Return the mask of the swap with the largest RSS reduction, if it raises the score."""
    table, is_included, _ = tableau
    pivot, cross, correlation = jnp.diagonal(table)[:-1], table[:-1, :-1], table[-1, :-1]
    is_candidate = jnp.isfinite(objective.log_odds) & ~is_tabu
    ratio = cross / pivot[:, None]  # indexed by (leaving column, entering column)
    entering_pivot = pivot - cross * ratio
    reduction = (correlation - ratio * correlation[:, None]) ** 2 / entering_pivot
    is_allowed = is_candidate & ~is_included & (entering_pivot > _get_min_pivot(table))
    reduction = jnp.where(is_allowed, reduction, -1)
    net_reduction = reduction.max(1) + correlation**2 / pivot
    leaving_index = jnp.argmax(jnp.where(is_candidate & is_included, net_reduction, -jnp.inf))
    entering_index = jnp.argmax(reduction[leaving_index])
    gain = _compute_fit_gain(objective, table, net_reduction[leaving_index])
    gain += objective.log_odds[entering_index] - objective.log_odds[leaving_index]
    positions = jnp.arange(len(is_included))
    is_better = (gain > MIN_GAIN) & (is_candidate & is_included)[leaving_index]
    return is_better & ((positions == leaving_index) | (positions == entering_index))


def _compute_fit_gain(objective: PoolObjective, table: Array, rss_reduction: Array) -> Array:
    """Return the gain in profile log likelihood; `rss_floor` bounds it for an exact fit."""
    rss_floor = 1e3 * jnp.finfo(table.dtype).eps
    rss = jnp.maximum(table[-1, -1], 0)
    return (
        -objective.dof
        / 2
        * jnp.log((jnp.maximum(rss - rss_reduction, 0) + rss_floor) / (rss + rss_floor))
    )


def _get_min_pivot(table: Array) -> float:
    return 4 * get_rank_tolerance(table.dtype)
