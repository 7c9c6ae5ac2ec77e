"""Estimate a model's log posterior probability under the user's prior, by importance sampling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ...core.random_stream import RandomStream
from ...data.design_matrix import DesignMatrix
from ...kernels import variance
from ...kernels.approximation import (
    GaussianApproximation,
    approximate_posterior,
    compute_log_model_prior,
    compute_log_weight,
    match_ridge,
)
from ...kernels.protocol import Model
from ...kernels.slab_scale import QUADRATURE_LOG_ERROR, build_quadrature, fix_slab_scale

IMPORTANCE_SAMPLE_SIZE = 8
RIDGE_ITERATION_COUNT = 2  # least squares, then a ridge that matches the slab at that estimate

_RidgeCarry = tuple[Array, GaussianApproximation, Array]  # the ridge, its approximation, and sigma2


class ScoredModel(NamedTuple):
    """A model, its estimated log posterior, and parameters with which a chain can start in it."""

    indices: Int[Array, "*model slot"]  # padded with p
    log_posterior: Float[Array, "*model"]  # up to a constant
    log_error: Float[Array, "*model"]  # the range of the log importance weights; inf if unbounded
    beta: Float[Array, "*model slot"]  # the sample with the largest importance weight
    ridge: Float[Array, "*model slot"]
    sigma2: Float[Array, "*model"]
    slab_scale: Float[Array, "*model"] | None  # the most probable multiplier, if there is one


def score_model(
    model: Model,
    design: DesignMatrix,
    response: Float[Array, " n"],
    reference_sigma2: Float[Array, ""],
    reference_slab_scale: Float[Array, ""] | None,
    indices: Int[Array, " slot"],
) -> ScoredModel:
    """Score the model `indices`, conditional on the latent data in `design`.

    All models use common random numbers, so under a conjugate prior score differences are exact.
    A multiplier of the slab is integrated out by quadrature around `reference_slab_scale`.
    """
    prior = model.kernel.coefficient_prior
    seed = jnp.zeros(2, jnp.uint32)

    def integrate_slab_scale(
        approximation: GaussianApproximation, beta: Float[Array, " slot"], sigma2: Float[Array, ""]
    ) -> tuple[Float[Array, ""], Float[Array, ""] | None]:
        """Return the marginal log importance weight of `beta`, and the most probable multiplier."""

        def compute_conditional_weight(slab_scale: Float[Array, ""] | None) -> Float[Array, ""]:
            fixed_model = fix_slab_scale(model, slab_scale)
            return compute_log_weight(fixed_model, approximation, beta, sigma2, reference_sigma2)

        if model.slab_scale_prior is None or reference_slab_scale is None:
            return compute_conditional_weight(None), None
        nodes, log_weights = build_quadrature(model.slab_scale_prior, reference_slab_scale)
        log_weights += jax.vmap(compute_conditional_weight)(nodes)
        return jax.nn.logsumexp(log_weights), nodes[jnp.argmax(log_weights)]

    def update_ridge(_: Array, carry: _RidgeCarry) -> _RidgeCarry:
        approximation = approximate_posterior(prior, design, response, indices, carry[0])
        random_stream = RandomStream(seed, variance.RANDOM_UINT32_COUNT, design.dtype)
        sigma2 = variance.draw_variance(
            random_stream, prior.variance, reference_sigma2, design.dof, approximation.rss
        )
        fixed_prior = prior
        if reference_slab_scale is not None:
            _, slab_scale = integrate_slab_scale(approximation, approximation.mean, sigma2)
            fixed_prior = fix_slab_scale(model, slab_scale).kernel.coefficient_prior
        ridge = match_ridge(fixed_prior, design, indices, approximation.mean, jnp.sqrt(sigma2))
        return ridge, approximation, sigma2

    ridge = jnp.zeros(len(indices), design.dtype)
    shapes = jax.eval_shape(lambda: approximate_posterior(prior, design, response, indices, ridge))
    initial_carry = ridge, jax.tree.map(jnp.zeros_like, shapes), reference_sigma2
    ridge, approximation, sigma2 = lax.fori_loop(
        0, RIDGE_ITERATION_COUNT, update_ridge, initial_carry
    )

    normals = np.random.default_rng(3).standard_normal((IMPORTANCE_SAMPLE_SIZE, len(indices)))
    betas = (
        approximation.mean
        + jnp.sqrt(sigma2) * normals.astype(ridge.dtype) @ approximation.covariance_factor
    )
    log_weights, slab_scales = jax.vmap(integrate_slab_scale, (None, 0, None))(
        approximation, betas, sigma2
    )
    log_posterior = jax.nn.logsumexp(log_weights) + compute_log_model_prior(model, indices)
    is_valid = approximation.has_full_rank & ~jnp.isnan(log_posterior)
    log_error = jnp.nan_to_num(log_weights.max() - log_weights.min(), nan=jnp.inf, posinf=jnp.inf)
    best_index = jnp.argmax(log_weights)
    return ScoredModel(
        indices,
        jnp.where(is_valid, log_posterior, -jnp.inf),
        log_error if slab_scales is None else log_error + QUADRATURE_LOG_ERROR,
        betas[best_index],
        ridge,
        sigma2,
        None if slab_scales is None else slab_scales[best_index],
    )
