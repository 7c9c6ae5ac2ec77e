"""A Gaussian approximation of one model's coefficients, and their importance weight under it.

The weight is the joint density of (model, coefficients, log sigma^2) divided by the density of the
approximation. It evaluates the exact prior densities, so it is valid for every kernel.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..core.indexing import gather_with_fill
from ..core.linalg import compute_min_ridge, has_full_rank, invert_cholesky, solve_ridge
from ..data.design_matrix import DesignMatrix
from . import variance
from .protocol import CoefficientPrior, Model
from .state import State

SECANT_RATIO = 0.9  # the slab's slope is measured between a coefficient and this multiple of it
MIN_SECANT_STANDARD_ERRORS = 2.0  # the secant's distance from 0, where a slab may have a cusp

SpikeCoefficients = Float[Array, " p"] | Float[Array, ""]  # by column, or a scalar 0


class GaussianApproximation(NamedTuple):
    """Given sigma, the coefficients are `mean + sigma * standard_normals @ covariance_factor`."""

    indices: Int[Array, " slot"]  # padded with p
    columns: Float[Array, "slot n"]
    response: Float[Array, " n"]
    ridge: Float[Array, " slot"]
    mean: Float[Array, " slot"]
    covariance_factor: Float[Array, "slot slot"]
    rss: Float[Array, ""]  # including the ridge penalty
    has_full_rank: Bool[Array, ""]


def approximate_posterior(
    prior: CoefficientPrior,
    design: DesignMatrix,
    response: Float[Array, " n"],
    indices: Int[Array, " slot"],
    ridge: Float[Array, " slot"],
) -> GaussianApproximation:
    """Return the posterior of the coefficients under a Gaussian slab of precision `ridge`."""
    columns, is_used = design.get_weighted_columns(indices), indices < design.p
    gram = columns @ columns.T
    diagonal, gram_factor = jnp.diagonal(gram), 1 + prior.inverse_g
    min_ridge = compute_min_ridge(diagonal)
    ridge = min_ridge if prior.log_slab is None else jnp.maximum(ridge, min_ridge)
    factor, unregularized_factor = jax.vmap(invert_cholesky, (None, 0, None))(
        gram_factor * gram, jnp.stack([ridge, min_ridge]), is_used
    )
    is_full_rank = has_full_rank(unregularized_factor, gram_factor * diagonal)

    solution = solve_ridge(lambda x: (factor @ x) @ factor, columns, response, ridge, gram_factor)
    mean = solution.initial_coef + solution.correction
    fitted = mean @ columns
    rss = jnp.square(response - fitted).sum() + prior.inverse_g * fitted @ fitted + ridge @ mean**2
    return GaussianApproximation(
        indices, columns, response, ridge, mean, factor, rss + prior.rss_floor, is_full_rank
    )


def compute_log_weight(
    model: Model,
    approximation: GaussianApproximation,
    beta: Float[Array, " slot"],
    sigma2: Float[Array, ""],
    reference_sigma2: Float[Array, ""],
) -> Float[Array, ""]:
    """Return the log importance weight, up to a constant that depends on `reference_sigma2`.

    The prior probability of the model is not included.
    """
    prior = model.kernel.coefficient_prior
    indices, columns, response, ridge, mean, covariance_factor, *_ = approximation
    is_used, deviation = indices < model.design.p, beta - mean
    fitted, fitted_deviation = jnp.stack([beta, deviation]) @ columns
    squares = jnp.square(response - fitted).sum() + prior.rss_floor
    squares += prior.inverse_g * fitted @ fitted
    squares -= (1 + prior.inverse_g) * fitted_deviation @ fitted_deviation + ridge @ deviation**2
    if prior.log_slab is None:  # the determinants of a g-prior and of the approximation cancel
        slot_terms = jnp.log(prior.inverse_g / (1 + prior.inverse_g)) / 2
    else:
        sigma = jnp.sqrt(sigma2)
        unit = prior.get_unit(sigma)
        slot_terms = prior.log_slab(indices, beta / unit)
        slot_terms += jnp.log(
            math.sqrt(2 * math.pi) * sigma / unit * jnp.diagonal(covariance_factor)
        )
    log_weight = jnp.where(is_used, slot_terms, 0).sum() - squares / (2 * sigma2)
    log_weight -= model.design.dof / 2 * jnp.log(sigma2 / reference_sigma2)
    if not isinstance(prior.variance, variance.Known):
        log_weight += prior.variance.log_density(sigma2) + jnp.log(sigma2)
    return jnp.where(jnp.isnan(log_weight), -jnp.inf, log_weight).astype(beta.dtype)


def compute_log_model_prior(model: Model, indices: Int[Array, " slot"]) -> Float[Array, ""]:
    """Return the log prior probability of the model `indices`, up to a constant."""
    log_odds = gather_with_fill(model.log_odds, indices)
    if model.kernel.groups is not None:
        log_odds = jnp.where(
            gather_with_fill(model.kernel.groups.is_follower, indices), 0, log_odds
        )
    log_prior = jnp.where(log_odds < jnp.inf, log_odds, 0).sum()
    log_prior += model.model_odds.compute_log_prior(indices).astype(log_prior.dtype)
    return jnp.where((indices < model.design.p).sum() <= model.design.dof, log_prior, -jnp.inf)


def match_ridge(
    prior: CoefficientPrior,
    design: DesignMatrix,
    indices: Int[Array, " slot"],
    beta: Float[Array, " slot"],
    sigma: Float[Array, ""],
) -> Float[Array, " slot"]:
    """Return the ridge of the Gaussian whose log density has the slab's slope at `beta`."""
    if prior.log_slab is None:
        return jnp.zeros_like(beta)
    unit = prior.get_unit(sigma)
    min_magnitude = MIN_SECANT_STANDARD_ERRORS * sigma / jnp.sqrt((design.sqrt_weight**2).sum())
    endpoint = jnp.copysign(jnp.maximum(jnp.abs(beta), min_magnitude), beta) / unit
    log_inner, log_outer = jax.vmap(prior.log_slab, (None, 0))(
        indices, jnp.stack([SECANT_RATIO * endpoint, endpoint])
    )
    precision = 2 * (log_inner - log_outer) / ((1 - SECANT_RATIO**2) * endpoint**2)
    ridge = precision * (sigma / unit) ** 2
    return jnp.where(jnp.isfinite(ridge), jnp.maximum(ridge, 0), 0).astype(beta.dtype)


def split_coefficients(
    model: Model, state: State
) -> tuple[Float[Array, " capacity"], SpikeCoefficients]:
    """Return the slab coefficients by slot, and the spike coefficients."""
    if not model.kernel.stores_all_coefficients:
        return state.beta, jnp.zeros((), state.beta.dtype)
    spike_beta = state.beta.at[state.active_indices].set(0, mode="drop")
    return gather_with_fill(state.beta, state.active_indices), spike_beta


def replace_model(
    model: Model,
    state: State,
    indices: Int[Array, " capacity"],
    beta: Float[Array, " capacity"],
    spike_beta: SpikeCoefficients,
    sigma2: Float[Array, ""],
) -> State:
    """Return `state` with new parameters. `beta` and `spike_beta` follow `split_coefficients`."""
    if model.kernel.stores_all_coefficients:
        beta = spike_beta.at[indices].set(beta, mode="drop")
    return state._replace(active_indices=indices, beta=beta, sigma2=sigma2)


def subtract_spike(
    prior: CoefficientPrior, design: DesignMatrix, spike_beta: SpikeCoefficients
) -> Float[Array, " n"]:
    """Return the weighted response minus the contribution of the spike coefficients."""
    response = design.get_weighted_response()
    return response - (0 if prior.spike is None else design.compute_weighted_predictor(spike_beta))
