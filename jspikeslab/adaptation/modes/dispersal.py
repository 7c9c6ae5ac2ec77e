"""Use the result of the mode search: restart chains in the modes, and build flip blocks."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from ...core.control_flow import select_tree
from ...kernels.approximation import match_ridge, replace_model, split_coefficients
from ...kernels.protocol import Model
from ...kernels.slab_scale import fix_slab_scale
from ...kernels.state import FlipBlocks, State
from .scoring import ScoredModel
from .search import MODE_COUNT, SearchResult

MAX_BLOCK_SIZE = 48  # also the maximum number of a mode's variables that a warning lists
MAX_NEGLIGIBLE_BLOCK_SIZE = 12  # maximum size of a flip block to a mode of negligible mass
MAX_LOG_DEFICIT = 7.0  # log posterior below the best mode, beyond which a mode is negligible
# Scores are conditional on one chain's latent data or spike coefficients, if there are any. The
# Gaussian approximation of a weak group is as inaccurate.
CONDITIONAL_LOG_ERROR = 6.0
BLOCK_WEIGHT_EXPONENT = 0.5  # a block is proposed in proportion to this power of its mode's mass


class Modes(NamedTuple):
    """The part of the search result that the inference loop stores."""

    is_pending: Bool[Array, ""]  # whether the search has not run yet
    required_capacity: Int[Array, ""]  # the size of a mode that exceeds the capacity, or 0
    indices: Int[Array, "mode block_size"]  # each mode's first columns, padded with p
    model_hash: UInt32[Array, " mode"]
    log_posterior: Float[Array, " mode"]  # relative to the best mode; -inf if absent
    log_error: Float[Array, " mode"]  # error estimate for `log_posterior`


def init_modes(model: Model) -> tuple[Modes, FlipBlocks]:
    """Return the modes and the blocks of a run that has not searched yet."""
    p, dtype = model.design.p, model.design.dtype
    indices = jnp.full((MODE_COUNT, min(MAX_BLOCK_SIZE, p)), p, jnp.int32)
    zeros = jnp.zeros(MODE_COUNT, dtype)
    hashes = zeros.astype(jnp.uint32)
    modes = Modes(jnp.array(True), jnp.int32(0), indices, hashes, zeros - jnp.inf, zeros)
    return modes, FlipBlocks(indices, indices < p, zeros, jnp.zeros(p, dtype))


def hash_model(indices: Int[Array, "*model slot"], p: int) -> UInt32[Array, "*model"]:
    """Return a hash of the column indices below `p` that does not depend on their order."""
    mixed = (indices.astype(jnp.uint32) + 1) * jnp.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> 15) * jnp.uint32(0x85EBCA77)
    return jnp.where(indices < p, mixed ^ mixed >> 13, 0).sum(-1, dtype=jnp.uint32)


def disperse_chains(
    model: Model, result: SearchResult, chains: State, conditional_coef: Float[Array, " p"]
) -> tuple[Modes, FlipBlocks, State]:
    """Return the modes, the flip blocks between them, and the chains after any restart.

    If any chain is in a negligible mode, all chains restart. Otherwise the odd-numbered chains
    restart if there is a flip block. The restarts are stratified by the modes' posterior mass.
    """
    scored, p = result.modes, model.design.p
    chain_count, capacity = chains.active_indices.shape
    groups, spike = model.kernel.groups, model.kernel.coefficient_prior.spike
    is_approximate = any(part is not None for part in (model.augmentation, spike, groups))
    conditional_error = CONDITIONAL_LOG_ERROR * is_approximate
    best_index = jnp.argmax(scored.log_posterior)
    is_present = scored.log_posterior > -jnp.inf
    log_posterior = jnp.where(
        is_present, scored.log_posterior - scored.log_posterior[best_index], -jnp.inf
    )
    is_significant = log_posterior > -MAX_LOG_DEFICIT - conditional_error
    sizes = (scored.indices < p).sum(1, dtype=jnp.int32)
    required_capacity = jnp.where(is_significant & (sizes > capacity), sizes, 0).max()
    contains_chain = (jnp.arange(MODE_COUNT) == MODE_COUNT - 1) & result.is_chain_mode_present

    max_block_size = min(MAX_BLOCK_SIZE, p)
    indices, block_sizes, is_separate = _compute_differences(
        scored.indices, best_index, max_block_size, p
    )
    has_block = is_significant | contains_chain & (block_sizes <= MAX_NEGLIGIBLE_BLOCK_SIZE)
    has_block &= (
        is_separate & is_present & (block_sizes <= max_block_size) & (required_capacity == 0)
    )
    weights = has_block * jnp.exp(
        BLOCK_WEIGHT_EXPONENT * jnp.maximum(log_posterior, -MAX_LOG_DEFICIT)
    )
    cumulative_weights, indices = jnp.cumsum(weights), jnp.where(has_block[:, None], indices, p)
    slab_scale = None if scored.slab_scale is None else scored.slab_scale[best_index]
    prior = fix_slab_scale(model, slab_scale).kernel.coefficient_prior
    sigma = jnp.sqrt(scored.sigma2[best_index])
    compute_ridges = partial(match_ridge, prior, model.design, sigma=sigma)
    if groups is None:
        ridge = compute_ridges(jnp.arange(p), conditional_coef)
    else:  # a lead alone, with its group's norm as the coefficient, has the ridge of the group
        ridge = jax.vmap(compute_ridges)(jnp.arange(p)[:, None], conditional_coef[:, None])
        ridge = groups.tables.broadcast_leads(ridge[:, 0])
    ridge = ridge.at[jnp.where(is_significant[:, None], scored.indices, p)].min(
        scored.ridge, mode="drop"
    )
    blocks = FlipBlocks(
        indices,
        (indices[..., None] == scored.indices[best_index]).any(2) & (indices < p),
        cumulative_weights / jnp.where(has_block.any(), cumulative_weights[-1], 1),
        ridge,
    )

    # Mode 0 is the last round's base: the first chain's model, or the previous round's best.
    has_negligible_start = (
        (contains_chain | (jnp.arange(MODE_COUNT) == 0)) & ~is_significant
    ).any()
    restarts = has_negligible_start | has_block.any() & (jnp.arange(chain_count) % 2 == 1)
    restarts &= is_present.any() & (required_capacity == 0)
    cumulative_mass = jnp.cumsum(jnp.exp(log_posterior) * is_significant)
    quantiles = (jnp.arange(chain_count) + 0.5) / chain_count * cumulative_mass[-1]
    target_modes = jax.tree.map(lambda x: x[(cumulative_mass < quantiles[:, None]).sum(1)], scored)
    chains = jax.vmap(_restart_chain, (None, 0, 0, 0))(model, chains, target_modes, restarts)

    padding = (0, 0), (0, max(max_block_size - scored.indices.shape[1], 0))
    modes = Modes(
        jnp.array(False),
        required_capacity,
        jnp.pad(scored.indices[:, :max_block_size], padding, constant_values=p),
        hash_model(scored.indices, p),
        log_posterior,
        scored.log_error + conditional_error,
    )
    return modes, blocks, chains


def _compute_differences(
    models: Int[Array, "mode slot"], best_index: Int[Array, ""], max_block_size: int, p: int
) -> tuple[Int[Array, "mode block_size"], Int[Array, " mode"], Bool[Array, " mode"]]:
    """Return each model's symmetric difference from `models[best_index]`, and its size.

    The third result is whether the difference exceeds a single flip or swap.
    """
    is_shared = models[:, :, None] == models[best_index]
    added = jnp.where(is_shared.any(2), p, models)
    removed = jnp.where(is_shared.any(1), p, models[best_index])
    counts = jnp.stack([(added < p).sum(1), (removed < p).sum(1)])
    indices = jnp.hstack([added, removed, jnp.full((len(models), max_block_size), p, jnp.int32)])
    return jnp.sort(indices)[:, :max_block_size], counts.sum(0), counts.max(0) > 1


def _restart_chain(
    model: Model, state: State, mode: ScoredModel, restarts: Bool[Array, ""]
) -> State:
    """Return `state` moved to `mode` if `restarts`, with spike coefficients in their support."""
    prior, capacity = model.kernel.coefficient_prior, len(state.active_indices)
    _, spike_beta = split_coefficients(model, state)
    if prior.spike is not None:
        scales = [prior.get_unit(jnp.sqrt(sigma2)) for sigma2 in (state.sigma2, mode.sigma2)]
        spike_beta = prior.spike.move_into_support(spike_beta / scales[0]) * scales[1]
        spike_beta *= model.design.inverse_scale > 0
    restarted = replace_model(
        model, state, mode.indices[:capacity], mode.beta[:capacity], spike_beta, mode.sigma2
    )
    return select_tree(restarts, restarted._replace(slab_scale=mode.slab_scale), state)
