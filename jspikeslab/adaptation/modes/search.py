"""Search for modes: propose starting models, optimise each, and score the best by the posterior.

Each round has a base model: the first chain's in round 0, and then the best model so far. Its
starting models are the chains' models, the base with a block added, the columns that expectation
propagation selects, and the base with one column removed and made tabu. Another round
follows if the log posterior improved by more than `MIN_IMPROVEMENT`, or if expectation propagation
(EP) has another attempt at a dense signal.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.control_flow import compute_if, select_tree
from ...core.indexing import gather_with_fill
from ...core.padding import round_up
from ...data.design_matrix import DesignMatrix
from ...kernels.approximation import split_coefficients, subtract_spike
from ...kernels.protocol import Model
from ...kernels.state import State
from . import expectation_propagation
from .blocks import find_blocks
from .local_search import MIN_GAIN, PoolObjective, Tableau, build_tableau, optimize_model
from .projections import compute_residuals, project_columns
from .scoring import ScoredModel, score_model

MODE_COUNT = 8
MAX_ROUND_COUNT = 6
MIN_IMPROVEMENT = 5.0  # in log posterior; a larger improvement starts another round
MAX_CHAIN_STARTS, MAX_TABU_STARTS = 16, 24
MAX_SEARCH_SIZE = 256  # maximum model size, unless the capacity is larger
EXTRA_POOL_SIZE = 64  # pool columns for blocks and substitutes
MAX_DIRECT_COLUMNS = 24  # for p up to it, backward elimination replaces the blocks and EP
MAX_SMALL_ROW_COUNT = 256  # for n up to it, EP always runs, and may be repeated
MIN_PROPAGATED_PIP = 0.02
SUBSTITUTES_PER_RESIDUAL = 4
MIN_BARRIER = 4.0  # in log score; the jump process crosses lower barriers without block flips
MAX_SCORE_DEFICIT = 20.0  # in log score; a model further below the base is not scored


class SearchResult(NamedTuple):
    """The scored modes. An absent mode has a log posterior of -inf.

    The first mode is the last round's base. The last mode is the lowest-scoring local optimum
    that is reached from a chain's model and is separated from the base by a barrier.
    """

    modes: ScoredModel
    is_chain_mode_present: Bool[Array, ""]  # whether the last mode exists, even at -inf


class _StartingModels(NamedTuple):
    pool_indices: Int[Array, " pool"]
    masks: Bool[Array, "start pool"]
    has_dense_signal: Bool[Array, ""]
    uses_backward_elimination: bool  # whether tabu searches start from the full model


class _RoundCarry(NamedTuple):
    base: Int[Array, " slot"]
    best_log_posterior: Float[Array, ""]
    round_index: Int[Array, ""]
    continues: Bool[Array, ""]
    result: SearchResult


def search_modes(model: Model, chains: State) -> SearchResult:
    """Return the modes that the search finds, scored given the first chain's latent data."""
    first_chain = jax.tree.map(lambda x: x[0], chains)
    prior, augmentation = model.kernel.coefficient_prior, model.augmentation
    p, n = model.design.columns.shape
    design = initial_design = model.design
    if augmentation is not None:
        initial_design = augmentation.condition_design(augmentation.init(design), design)
        design = augmentation.condition_design(first_chain.latent, design)
    # For every family, the search objective is a linear model of the initial working response.
    linear_design = replace(
        design, sqrt_weight=model.design.sqrt_weight, response=initial_design.response
    )
    _, spike_beta = split_coefficients(model, first_chain)
    response = subtract_spike(prior, design, spike_beta)
    linear_response = response if augmentation is None else linear_design.get_weighted_response()
    chain_models = chains.active_indices[:MAX_CHAIN_STARTS]
    capacity = chain_models.shape[1]
    slot_count = max(min(round_up(n // 3, 8, 8), MAX_SEARCH_SIZE, p), capacity)

    def score_if_present(candidate: tuple[Int[Array, " slot"], Bool[Array, ""]]) -> ScoredModel:
        indices, is_present = candidate
        return compute_if(
            is_present,
            lambda: score_model(
                model, design, response, first_chain.sigma2, first_chain.slab_scale, indices
            ),
            absent_model,
        )

    def run_round(carry: _RoundCarry) -> _RoundCarry:
        base, previous_best, round_index, *_ = carry
        starts = _propose_starts(
            model, linear_design, linear_response, base, chain_models, round_index
        )
        indices, is_present = _optimize_starts(
            model, linear_design, linear_response, base, starts, len(chain_models)
        )
        if model.kernel.groups is not None:
            indices = jax.vmap(model.kernel.groups.complete_model)(indices)
        modes = lax.map(score_if_present, (indices, is_present))
        best_index = jnp.argmax(modes.log_posterior)
        reference = jnp.maximum(modes.log_posterior[0], previous_best)
        is_improved = modes.log_posterior[best_index] > reference + MIN_IMPROVEMENT
        has_attempts = round_index + 1 < _count_propagation_attempts(n)
        repeats_propagation = starts.has_dense_signal & has_attempts
        continues = (is_improved | repeats_propagation) & (round_index + 1 < MAX_ROUND_COUNT)
        result = SearchResult(modes, is_present[-1])
        return _RoundCarry(
            indices[best_index], modes.log_posterior[best_index], round_index + 1, continues, result
        )

    zeros = jnp.zeros(slot_count, design.dtype)
    negative_infinity = jnp.array(-jnp.inf, design.dtype)
    absent_model = ScoredModel(
        jnp.full(slot_count, p, jnp.int32),
        negative_infinity,
        zeros[0],
        zeros,
        zeros,
        first_chain.sigma2,
        first_chain.slab_scale,
    )
    modes = jax.tree.map(lambda x: jnp.broadcast_to(x, (MODE_COUNT, *x.shape)), absent_model)
    base = jnp.pad(first_chain.active_indices, (0, slot_count - capacity), constant_values=p)
    empty_result = SearchResult(modes, jnp.array(False))
    initial_carry = _RoundCarry(
        base, negative_infinity, jnp.int32(0), jnp.array(True), empty_result
    )
    return lax.while_loop(lambda carry: carry.continues, run_round, initial_carry).result


def _count_propagation_attempts(row_count: int) -> int:
    return len(expectation_propagation.SIGNAL_FRACTIONS) if row_count <= MAX_SMALL_ROW_COUNT else 1


def _propose_starts(
    model: Model,
    design: DesignMatrix,
    response: Float[Array, " n"],
    base: Int[Array, " slot"],
    chain_models: Int[Array, "chain capacity"],
    round_index: Int[Array, ""],
) -> _StartingModels:
    """Return the pool and the starting models: the base, the chains' models, then the proposals."""
    (p, n), log_odds = design.columns.shape, model.log_odds

    def to_pool_masks(pool_indices: Array, models: Array) -> Array:
        return (models[..., None] == pool_indices).any(-2)

    if p <= MAX_DIRECT_COLUMNS:
        pool_indices = jnp.arange(p, dtype=jnp.int32)
        known_masks = to_pool_masks(pool_indices, base), to_pool_masks(pool_indices, chain_models)
        start_masks = jnp.vstack([*known_masks, jnp.ones(p, bool)])
        return _StartingModels(
            pool_indices, start_masks, jnp.array(False), uses_backward_elimination=True
        )

    residuals = compute_residuals(design, response, log_odds, base)
    projections = project_columns(design, log_odds, residuals)
    blocks = find_blocks(projections, residuals, design.dof)
    has_dense_signal, pip = jnp.array(False), jnp.zeros(p, jnp.float32)
    if expectation_propagation.is_applicable(design):
        has_dense_signal = expectation_propagation.has_dense_signal(projections, design.dof)
        is_due = has_dense_signal | (n <= MAX_SMALL_ROW_COUNT) & (round_index == 0)
        pip = compute_if(
            is_due & (round_index < _count_propagation_attempts(n)),
            lambda: expectation_propagation.propagate_expectations(
                design, log_odds, residuals, projections, round_index
            ),
            pip,
        )

    squared_correlations = jnp.square(projections.correlation).T
    substitutes = lax.top_k(squared_correlations, SUBSTITUTES_PER_RESIDUAL)[1]
    substitutes = jnp.where(residuals.rss_ratio[:, None] > 0, substitutes, p)
    # Priorities for the pool: base 6, blocks 5, EP 3 + PIP, the chains' models 3, substitutes 2,
    # and any other column its largest squared correlation with a residual.
    priority = jnp.where(
        pip > MIN_PROPAGATED_PIP, 3 + pip, jnp.minimum(squared_correlations.max(0), 1)
    )
    groups = substitutes, chain_models, blocks.indices, base
    group_priorities = [
        jnp.full(group.size, value, jnp.float32)
        for group, value in zip(groups, (2, 3, 5, 6), strict=True)
    ]
    priority = priority.at[jnp.concatenate([x.ravel() for x in groups])].max(
        jnp.concatenate(group_priorities), mode="drop"
    )
    pool_size = min(len(base) + chain_models.shape[1] + EXTRA_POOL_SIZE, p)
    pool_indices = lax.top_k(jnp.where(log_odds > -jnp.inf, priority, -1), pool_size)[1]

    is_in_base = to_pool_masks(pool_indices, base)
    block_masks = to_pool_masks(pool_indices, blocks.indices)
    removed = blocks.removed_index[:, None]
    is_retained = is_in_base & (pool_indices != removed) & (removed >= 0)
    is_addition = removed == p
    masks = (
        is_in_base,
        to_pool_masks(pool_indices, chain_models),
        jnp.where(block_masks.any(1, keepdims=True), is_retained | block_masks, is_in_base),
        is_in_base | (block_masks & is_addition).any(0),
        is_in_base | (pip[pool_indices] > MIN_PROPAGATED_PIP),
    )
    return _StartingModels(
        pool_indices, jnp.vstack(masks), has_dense_signal, uses_backward_elimination=False
    )


def _optimize_starts(
    model: Model,
    design: DesignMatrix,
    response: Float[Array, " n"],
    base: Int[Array, " slot"],
    starts: _StartingModels,
    chain_count: int,
) -> tuple[Int[Array, "mode slot"], Bool[Array, " mode"]]:
    """Return the local optima to score, in the order of `SearchResult`, and which are present."""
    pool_indices, start_masks, _, uses_backward_elimination = starts
    slot_count, start_count = len(base), len(start_masks)
    size_log_odds = model.model_odds.approximate_by_size(base, pool_indices)[: slot_count + 1]
    # A model of nearly n columns interpolates any response, so limit the size to 0.6 * dof.
    max_size = jnp.minimum(slot_count, jnp.maximum(0.6 * design.dof, (base < design.p).sum()))
    objective = PoolObjective(
        gather_with_fill(model.log_odds, pool_indices),
        jnp.maximum(size_log_odds, -jnp.finfo(jnp.float32).max).astype(design.dtype),
        design.dof,
        max_size.astype(jnp.int32),
    )

    def optimize_start(origin: Tableau, index: Array) -> tuple[Tableau, tuple[Array, Array, Array]]:
        """Optimise start `index`; each index from `start_count` makes one base column tabu."""
        is_removable = origin.is_included & jnp.isfinite(objective.log_odds)
        is_tabu = is_removable & (jnp.cumsum(is_removable) == index - start_count + 1)
        start = jnp.where(
            index < start_count,
            start_masks[jnp.minimum(index, start_count - 1)],
            (origin.is_included | uses_backward_elimination & is_tabu.any()) & ~is_tabu,
        )
        tableau, gains = optimize_model(objective, origin, start, is_tabu)
        origin = select_tree(
            index == 0, tableau._replace(score=jnp.zeros_like(origin.score)), origin
        )
        return origin, (tableau.is_included, jnp.where(index == 0, 0, tableau.score), gains)

    empty_tableau = build_tableau(design.get_weighted_columns(pool_indices), response)
    indices = jnp.arange(start_count + min(MAX_TABU_STARTS, slot_count))
    masks, scores, gains = lax.scan(optimize_start, empty_tableau, indices)[1]

    is_added, is_removed = masks & ~masks[0], masks[0] & ~masks
    barrier = -jnp.minimum(jnp.where(is_added, gains, 0), jnp.where(is_removed, gains[0], 0)).min(1)
    is_separate = (is_added.sum(1) > 1) | (is_removed.sum(1) > 1)
    is_separate &= (barrier > MIN_BARRIER) & (gains.max(1) <= MIN_GAIN)
    is_duplicate = jnp.tril((masks[:, None] == masks).all(2), -1).any(1)
    is_candidate = ~is_duplicate & ((is_separate & (scores > -MAX_SCORE_DEFICIT)) | (scores > 0))
    priority, other_indices = lax.top_k(
        jnp.where(is_candidate, scores, -jnp.inf).astype(jnp.float32), MODE_COUNT - 2
    )
    contains_chain = (indices >= 1) & (indices <= chain_count) & ~is_duplicate & is_separate
    worst_index = jnp.argmin(jnp.where(contains_chain, scores, jnp.inf))
    is_worst_present = contains_chain.any()
    selected_indices = jnp.hstack([0, other_indices, worst_index])
    is_present = jnp.hstack(
        [True, (priority > -jnp.inf) & ~(is_worst_present & (other_indices == worst_index))]
    )
    models = jnp.sort(jnp.where(masks[selected_indices], pool_indices, design.p))[:, :slot_count]
    return models, jnp.append(is_present, is_worst_present)
