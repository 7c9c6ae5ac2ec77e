"""The move between modes: `xi -> xi XOR block`, for a block from a list that warm-up has fixed.

The proposal redraws all slab coefficients from their Gaussian approximation under the new model,
draws the spike coefficients of leaving columns from their prior, and scales sigma^2 by the ratio
of the models' residual sums of squares. It is an involution on the model and sigma^2, so the
acceptance ratio is the ratio of the importance weights. Acceptance follows Barker's rule, because
under the Metropolis rule two modes of equal weight would alternate with period 2.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..core.control_flow import select_tree
from ..core.indexing import gather_with_fill
from ..core.random_stream import RandomStream, Seed
from ..data.design_matrix import DesignMatrix
from . import variance
from .approximation import (
    approximate_posterior,
    compute_log_model_prior,
    compute_log_weight,
    replace_model,
    split_coefficients,
    subtract_spike,
)
from .protocol import Model
from .state import FlipBlocks, State

MAX_MISMATCH_COUNT = 2  # Hamming distance, within a block, from the nearer of its two modes


def flip_block(
    seed: Seed, state: State, design: DesignMatrix, model: Model, blocks: FlipBlocks
) -> tuple[State, Int[Array, ""]]:
    """Return the state after one proposal, given the latent data in `design`, and its model size.

    The size is that of the proposed model. One that exceeds the capacity is rejected, and the
    caller detects the overflow from the size.
    """
    prior, p, capacity = model.kernel.coefficient_prior, design.p, len(state.active_indices)
    stream = RandomStream(seed, 4 + capacity, design.dtype)
    block_index = (blocks.cumulative_probability[:-1] < stream.draw_uniform()).sum()
    block = blocks.indices[block_index]
    is_match = (block[:, None] == state.active_indices) & (block < p)[:, None]
    is_leaving = is_match.any(1)
    # The flip swaps the distances from the two modes, so this condition is symmetric.
    mismatch_count = (is_leaving != blocks.is_in_best_mode[block_index]).sum()
    is_near = jnp.minimum(mismatch_count, (block < p).sum() - mismatch_count) <= MAX_MISMATCH_COUNT
    retained_indices = jnp.where(is_match.any(0), p, state.active_indices)
    proposed_indices = jnp.sort(
        jnp.concatenate([retained_indices, jnp.where(is_leaving, p, block)])
    )
    proposed_size = jnp.where(is_near, (proposed_indices < p).sum(dtype=jnp.int32), 0)
    indices = jnp.stack([state.active_indices, proposed_indices[:capacity]])

    beta, spike_beta = split_coefficients(model, state)
    new_spike_beta, sigma2 = spike_beta, state.sigma2
    if prior.spike is not None:
        spike_draws = prior.spike.sample_by_column(stream.draw_key(), 1, p, design.dtype)[0]
        block_beta = gather_with_fill(spike_draws, block) * prior.get_unit(jnp.sqrt(sigma2))
        block_beta = jnp.where(is_leaving, block_beta, 0)
        new_spike_beta = spike_beta.at[block].set(block_beta, mode="drop")
    approximations = jax.vmap(
        lambda indices, spike_beta: approximate_posterior(
            prior,
            design,
            subtract_spike(prior, design, spike_beta),
            indices,
            gather_with_fill(blocks.ridge, indices),
        )
    )(indices, jnp.stack([spike_beta, new_spike_beta]))
    # The coefficients of a continuous spike determine sigma to within 1 / sqrt(p).
    if prior.spike is None and not isinstance(prior.variance, variance.Known):
        prior_rss = (
            2 * prior.variance.rate if isinstance(prior.variance, variance.InverseGamma) else 0
        )
        rss = approximations.rss + prior_rss
        sigma2 *= rss[1] / rss[0]
    scaled_normals = jnp.sqrt(sigma2) * stream.draw_normal(beta.shape)
    deviation = scaled_normals @ approximations.covariance_factor[1]
    new_beta = approximations.mean[1] + deviation

    log_weights = jax.vmap(compute_log_weight, (None, 0, 0, 0, None))(
        model,
        approximations,
        jnp.stack([beta, new_beta]),
        jnp.stack([state.sigma2, sigma2]),
        state.sigma2,
    )
    log_weights += jax.vmap(compute_log_model_prior, (None, 0))(model, indices)
    is_accepted = stream.draw_uniform() < jax.nn.sigmoid(log_weights[1] - log_weights[0])
    is_accepted &= is_near & (proposed_size <= capacity) & approximations.has_full_rank.all()
    proposal = replace_model(model, state, indices[1], new_beta, new_spike_beta, sigma2)
    return select_tree(is_accepted, proposal, state), proposed_size
