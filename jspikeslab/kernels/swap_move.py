"""Replace active columns by others under the logistic likelihood, without the latent weights.

The weights tie the linear predictor to its current value, above all for well-separated classes, so
a kernel that conditions on them rarely exchanges two columns that predict almost equally well.

One swap selects a random slot, and draws its column from the screened set in proportion to the
likelihood and the column's prior odds. The coefficient keeps its magnitude, and its sign relative
to the tuned sign of its column. A sequence of swaps is reversible with respect to those factors,
so one Metropolis test accounts for the rest of the prior, including the rank constraint.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..core.control_flow import select_tree
from ..core.linalg import compute_min_ridge, has_full_rank, invert_cholesky
from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Draw
from ..families.logistic import LogisticAugmentation
from ..families.random_intercepts import ClusterAugmentation
from .approximation import replace_model, split_coefficients
from .protocol import Model
from .state import State, Tuning

SWAP_COUNT = 4  # per step
JUMP_COUNT = 8  # per step with swaps; further jumps under the same weights gain too little

_Carry = tuple[Int[Array, " capacity"], Float[Array, " capacity"], Float[Array, " n"]]


def supports_swaps(model: Model) -> bool:
    """Return whether the response is binary, and each column is selected alone by a Dirac spike."""

    def is_logistic(node: object) -> bool:
        return isinstance(node, LogisticAugmentation)

    nodes = jax.tree.leaves(model.augmentation, is_leaf=is_logistic)
    is_sparse = not model.kernel.has_continuous_spike and model.kernel.groups is None
    return is_sparse and any(map(is_logistic, nodes))


def count_random_uint32(model: Model, tuning: Tuning) -> int:
    """Return the number of random values that `swap_columns` consumes."""
    return supports_swaps(model) * (1 + SWAP_COUNT * (1 + len(tuning.screened.indices)))


def swap_columns(
    stream: RandomStream,
    state: State,
    draw: Draw,
    design: DesignMatrix,
    model: Model,
    tuning: Tuning,
) -> tuple[State, Draw]:
    """Return `state` and `draw` after the swaps. `design` has any imputed values."""
    augmentation, log_slab = model.augmentation, model.kernel.coefficient_prior.log_slab
    assert augmentation is not None and log_slab is not None and draw.intercept is not None
    p, candidates = design.p, tuning.screened.indices
    signs = jnp.where(tuning.pseudo_prior_location[candidates] < 0, -1, 1).astype(design.dtype)
    signed_columns = signs[:, None] * design.get_standardized_columns(candidates)
    log_odds = model.log_odds[candidates]
    is_candidate = jnp.isfinite(log_odds)
    used_count = jnp.cumsum(draw.active_indices < p)

    def swap_column(carry: _Carry, inputs: tuple[Array, Array]) -> tuple[_Carry, None]:
        (indices, beta, eta), (uniform, gumbel) = carry, inputs
        slot = jnp.argmax(used_count > uniform * used_count[-1])
        is_current = (candidates == indices[slot]) & is_candidate
        current = jnp.argmax(is_current)
        value = jnp.where(is_current.any(), signs[current] * beta[slot], 0)
        etas = eta + value * (signed_columns - signed_columns[current])
        log_weight = augmentation.compute_log_likelihood(etas, state.latent, model.design)
        is_allowed = is_current | is_candidate & (candidates[:, None] != indices).all(1)
        selected = jnp.argmax(jnp.where(is_allowed, log_weight + log_odds + gumbel, -jnp.inf))
        swapped = (
            indices.at[slot].set(candidates[selected]),
            beta.at[slot].set(signs[selected] * value),
            eta + value * (signed_columns[selected] - signed_columns[current]),
        )
        return select_tree(is_current.any(), swapped, carry), None

    eta = draw.intercept + draw.beta @ design.get_standardized_columns(draw.active_indices)
    if isinstance(augmentation, ClusterAugmentation):
        eta += augmentation.cluster_index.expand_to_rows(state.latent.effects)
    uniforms = stream.draw_uniform((SWAP_COUNT,))
    gumbels = -jnp.log(stream.draw_exponential((SWAP_COUNT, len(candidates))))
    initial_carry = draw.active_indices, draw.beta, eta
    (indices, beta, _), _ = lax.scan(swap_column, initial_carry, (uniforms, gumbels))

    def compute_log_prior(indices: Array, beta: Array) -> Float[Array, ""]:
        log_slabs = jnp.where(indices < p, log_slab(indices, beta), 0)
        return log_slabs.sum() + model.model_odds.compute_log_prior(indices)

    log_ratio = compute_log_prior(indices, beta) - compute_log_prior(draw.active_indices, draw.beta)
    columns = design.get_weighted_columns(indices)
    gram = columns @ columns.T
    inverse_factor = invert_cholesky(gram, compute_min_ridge(jnp.diagonal(gram)), indices < p)
    is_accepted = has_full_rank(inverse_factor, jnp.diagonal(gram))
    is_accepted &= log_ratio > -stream.draw_exponential()
    indices, beta = select_tree(is_accepted, (indices, beta), (draw.active_indices, draw.beta))
    state = replace_model(
        model, state, indices, beta, split_coefficients(model, state)[1], state.sigma2
    )
    return state, draw._replace(active_indices=indices, beta=beta)
