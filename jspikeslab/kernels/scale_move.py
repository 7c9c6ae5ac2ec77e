"""Rescale the linear predictor of a family without a noise variance.

Given the latent variables, the predictor's scale has a narrow conditional distribution, above all
for well-separated classes. This parameter-expansion move integrates them out, and multiplies the
intercept and all coefficients by one factor, drawn from its conditional on a random lattice.
The factor also multiplies any cluster effects and their standard deviation.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Augmentation
from ..families.random_intercepts import ClusterAugmentation
from .protocol import LogSlab

GRID_SIZE = 8  # of the lattice in the log of the factor, which contains 0 at a random position
MAX_GRID_SPACING = 0.4  # suits separated classes; the minimum, 1 / sqrt(dof), suits weak signals
RANDOM_UINT32_COUNT = 2 + GRID_SIZE


def draw_scale_factor(
    stream: RandomStream,
    augmentation: Augmentation,
    latent: PyTree,
    observed_design: DesignMatrix,
    conditioned_design: DesignMatrix,
    log_slab: LogSlab,
    active_indices: Int[Array, " capacity"],
    beta: Float[Array, " capacity"],
    intercept: Float[Array, ""],
) -> Float[Array, ""]:
    """Draw the factor by which to multiply `beta` and `intercept`.

    `observed_design` has the observed response, and `conditioned_design` has any imputed values.
    """
    is_used = active_indices < observed_design.p
    jitter, position = stream.draw_uniform((2,))
    spacing = MAX_GRID_SPACING * (MAX_GRID_SPACING**2 * observed_design.dof) ** (-jitter / 2)
    steps = jnp.arange(GRID_SIZE, dtype=observed_design.dtype) - jnp.floor(position * GRID_SIZE)
    log_factors = steps * spacing
    factors = jnp.exp(log_factors)[:, None]

    eta = intercept + beta @ conditioned_design.get_standardized_columns(active_indices)
    if isinstance(augmentation, ClusterAugmentation):
        eta += augmentation.cluster_index.expand_to_rows(latent.effects)
    log_likelihood = augmentation.compute_log_likelihood(factors * eta, latent, observed_design)
    log_prior = jnp.where(is_used, log_slab(active_indices, factors * beta), 0).sum(1)
    if isinstance(augmentation, ClusterAugmentation):
        log_prior += augmentation.compute_log_prior(factors[:, 0] ** 2 * latent.variance_ratio)
    log_weights = log_likelihood + log_prior + (is_used.sum() + 1) * log_factors
    # The Gumbel-max trick samples a lattice point in proportion to its weight.
    return factors[jnp.argmax(log_weights - jnp.log(stream.draw_exponential((GRID_SIZE,)))), 0]
