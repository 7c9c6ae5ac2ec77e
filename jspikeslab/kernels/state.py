"""The state of a chain, the parameters that warm-up tunes, and the outputs of a step.

Shapes are those of one chain. `capacity` is the number of slots for active (included) columns.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core.random_stream import Seed


class State(NamedTuple):
    """The state of one chain. Coefficients are those of the standardised columns."""

    seed: Seed
    active_indices: Int[Array, " capacity"]  # padded with p
    beta: Float[Array, " coef"]  # by column if `Kernel.stores_all_coefficients`, otherwise by slot
    sigma2: Float[Array, ""]
    latent: PyTree = None  # the latent variables of the augmentation
    slab_scale: Float[Array, ""] | None = None  # the slab's multiplier, if it has a hyperprior


def build_unseeded_state(
    active_indices: Int[Array, " capacity"], beta: Float[Array, " coef"], sigma2: Float[Array, ""]
) -> State:
    """Return a state with a seed of zeros, which the caller must replace for each chain."""
    return State(jnp.zeros(2, jnp.uint32), active_indices, beta, sigma2)


class ScreenedSet(NamedTuple):
    """The columns in every working set, and the proposal for its auxiliary columns."""

    indices: Int[Array, " screened"]
    position: Int[Array, " p"] | None  # in `indices`, or -1; None without a proposal
    proposal_cdf: Int[Array, " p"] | None  # in units of 2**-CDF_BITS
    columns: Float[Array, "screened n"] | None  # None if the data change from step to step
    gram: Float[Array, "screened screened"] | None


class FlipBlocks(NamedTuple):
    """Sets of columns that a chain proposes to flip jointly. Each maps a mode to the best mode."""

    indices: Int[Array, "block block_size"]  # padded with p
    is_in_best_mode: Bool[Array, "block block_size"]
    cumulative_probability: Float[Array, " block"]  # all 0 if there is no block
    ridge: Float[Array, " p"]  # of the Gaussian approximation that proposes the coefficients


class Tuning(NamedTuple):
    """Parameters that affect how fast a chain mixes, but not its stationary distribution."""

    screened: ScreenedSet
    # A column leaves at its base rate, and enters at that rate times its conditional odds.
    log_base_rate: Float[Array, " p"]
    duration: Float[Array, ""]  # of the jump process in one step
    pseudo_prior_location: Float[Array, " p"]  # an estimate of each coefficient given inclusion
    sigma: Float[Array, ""]  # an estimate of the noise standard deviation
    freeze_probability: Float[Array, ""]  # of each indicator in each step; it disperses the chains
    blocks: FlipBlocks | None = None


class JumpStatistics(NamedTuple):
    """Time integrals of the jump process over one step, with vectors in working-set order."""

    time: Float[Array, ""]
    jump_count: Float[Array, ""]
    inclusion_time: Float[Array, " working"]
    expected_entry_count: Float[Array, " working"]
    entry_coef_sum: Float[Array, " working"]  # the coefficient at entry, over the expected entries
    max_model_size: Int[Array, ""]


class Update(NamedTuple):
    """The outputs of a kernel's step other than the new state."""

    beta: Float[Array, " coef"]  # a draw of the coefficients, as in `Draw`
    mean: Float[Array, " coef"]  # has the expectation of `beta`, and no more variance
    residual: Float[Array, " n"]  # weighted
    statistics: JumpStatistics
    working_indices: Int[Array, " working"] | None = None  # None means all columns, in order
    importance_weight: Float[Array, " working"] | None = None  # of each proposed auxiliary column
