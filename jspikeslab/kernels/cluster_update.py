"""Given the coefficients, draw the variance ratio, the intercept and the cluster effects jointly.

The ratio is drawn with the intercept and the effects integrated out, so that it mixes near 0. With
small clusters the data determine little more than the total variance, so the same move scales
sigma^2 in proportion to the residual sum of squares. That map has a Jacobian of 1 in log space.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Draw, compute_linear_predictor
from ..families.random_intercepts import ClusterAugmentation, ClusterState, count_effects
from . import slice_sampling, variance
from .protocol import CoefficientPrior, Model
from .state import State

Scalar = Float[Array, ""]


def count_random_uint32(model: Model) -> int:
    """Return the number of random values that `draw_intercepts` consumes, besides the intercept."""
    effect_count = count_effects(model.augmentation)
    return effect_count and effect_count + slice_sampling.RANDOM_UINT32_COUNT


def draw_intercepts(
    stream: RandomStream, state: State, draw: Draw, design: DesignMatrix, model: Model
) -> tuple[State, Draw]:
    """Return `state` and `draw` with a new ratio, sigma^2, intercept and effects."""
    augmentation, prior = model.augmentation, model.kernel.coefficient_prior
    assert isinstance(augmentation, ClusterAugmentation)
    index, weight = augmentation.cluster_index, design.sqrt_weight**2
    predictor = compute_linear_predictor(design, draw, model.kernel.has_continuous_spike)
    residual = design.response - predictor
    means, total_weight = index.compute_means(residual, weight)
    within_rss = weight @ (residual - index.expand_to_rows(means)) ** 2 + prior.rss_floor

    slice_draws = slice_sampling.draw_slice(stream)
    ratios = state.latent.variance_ratio * slice_draws.factors  # the first is the current ratio
    precision = total_weight / (1 + ratios[:, None] * total_weight)  # of each cluster's mean
    intercept_precision = precision.sum(1)
    intercept_mean = precision @ means / intercept_precision
    between_rss = (precision * (means - intercept_mean[:, None]) ** 2).sum(1)
    log_determinant = jnp.log1p(ratios[:, None] * total_weight).sum(1)
    log_density = augmentation.compute_log_prior(ratios)
    log_density -= (log_determinant + jnp.log(intercept_precision)) / 2
    # The coefficients of a continuous spike determine sigma to within 1 / sqrt(p).
    if prior.spike is None and not isinstance(prior.variance, variance.Known):
        relative_change = (between_rss - between_rss[0]) / (within_rss + between_rss[0])
        sigma2 = draw.sigma2 * (within_rss + between_rss) / (within_rss + between_rss[0])
        log_density -= design.dof / 2 * jnp.log1p(relative_change)
        log_density += jax.vmap(lambda x: _compute_log_prior(prior, draw, x, design.p))(sigma2)
    else:
        sigma2 = jnp.full_like(ratios, draw.sigma2)
        log_density -= between_rss / (2 * sigma2)
    selected = slice_draws.select_candidate(log_density)

    ratio, sigma2 = ratios[selected], sigma2[selected]
    standard_error = jnp.sqrt(sigma2 / intercept_precision[selected])
    intercept = intercept_mean[selected] + standard_error * stream.draw_normal()
    effect_variance = ratio / (1 + ratio * total_weight)  # in units of sigma^2
    effects = effect_variance * total_weight * (means - intercept)
    effects += jnp.sqrt(effect_variance * sigma2) * stream.draw_normal(effects.shape)
    latent = ClusterState(ratio, jnp.sqrt(ratio * sigma2), effects, state.latent.inner)
    state = state._replace(sigma2=sigma2, latent=latent)
    return state, draw._replace(sigma2=sigma2, intercept=intercept)


def _compute_log_prior(prior: CoefficientPrior, draw: Draw, sigma2: Scalar, p: int) -> Scalar:
    """Return the prior log density of log sigma^2 and of the active coefficients."""
    assert prior.log_slab is not None and not isinstance(prior.variance, variance.Known)
    unit = prior.get_unit(jnp.sqrt(sigma2))
    log_slab = prior.log_slab(draw.active_indices, draw.beta / unit) - jnp.log(unit)
    log_density = jnp.where(draw.active_indices < p, log_slab, 0).sum()
    return log_density + prior.variance.log_density(sigma2) + jnp.log(sigma2)
