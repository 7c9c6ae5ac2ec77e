"""The shared multiplier tau of the slab, for every kernel: given tau, a kernel's slab is fixed.

The centred update conditions on the coefficients, and mixes well if the data determine them. The
non-centred update conditions on `beta / tau`, and mixes well if many are weakly determined. A step
makes both (Yu and Meng, 2011), each by slice sampling in log tau.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.random_stream import RandomStream, Seed
from ..data.design_matrix import DesignMatrix
from . import slice_sampling
from .approximation import replace_model, split_coefficients, subtract_spike
from .distribution_pytree import DistributionPytree
from .protocol import Model
from .state import State

QUADRATURE_SPACING, QUADRATURE_RADIUS = 0.25, 64  # in log tau; nodes on each side of the centre
QUADRATURE_LOG_ERROR = 2.0  # allowance for the rule's error where the integrand is narrow

Scalar = Float[Array, ""]


def fix_slab_scale(model: Model, slab_scale: Scalar | None) -> Model:
    """Return the model conditional on `slab_scale`, which is None if it has no hyperprior."""
    if slab_scale is None:
        return model
    return model._replace(kernel=model.kernel.scale_slab(slab_scale), slab_scale_prior=None)


def init_slab_scale(model: Model) -> Scalar | None:
    """Return 1, or a value in the hyperprior's support; None without a hyperprior."""
    if model.slab_scale_prior is None:
        return None
    return model.slab_scale_prior.move_into_support(jnp.ones(1, model.design.dtype))[0]


def update_slab_scale(seed: Seed, state: State, design: DesignMatrix, model: Model) -> State:
    """Return `state` after both updates, given the latent data in `design`."""
    hyperprior, prior = model.slab_scale_prior, model.kernel.coefficient_prior
    log_slab, indices, old_scale = prior.log_slab, state.active_indices, state.slab_scale
    assert hyperprior is not None and log_slab is not None and old_scale is not None
    stream = RandomStream(seed, 2 * slice_sampling.RANDOM_UINT32_COUNT, design.dtype)
    factors, depths = slice_sampling.draw_slice(stream, (2,))
    beta, spike_beta = split_coefficients(model, state)
    # An active coefficient is exactly 0 only in the initial state, where it is ignored.
    is_used = (indices < design.p) & (beta != 0)
    values = beta / (old_scale * prior.get_unit(jnp.sqrt(state.sigma2)))

    def select_factor(
        update_index: int, scale: Scalar, compute_log_likelihood: Callable[[Scalar], Scalar]
    ) -> Scalar:
        """Return the first candidate in the slice, or 1 if there is none."""
        candidates = factors[:, update_index]
        log_density = _compute_log_prior(hyperprior, scale * candidates)
        log_density += jax.vmap(compute_log_likelihood)(candidates)
        slice_draws = slice_sampling.SliceDraws(candidates, depths[update_index])
        return candidates[slice_draws.select_candidate(log_density)]

    def compute_log_slab(factor: Scalar) -> Scalar:
        log_densities = log_slab(indices, values / factor) - jnp.log(factor)
        return jnp.where(is_used, log_densities, 0).sum()

    scale = old_scale * select_factor(0, old_scale, compute_log_slab)

    fitted = beta @ design.get_weighted_columns(indices)
    residual = subtract_spike(prior, design, spike_beta) - fitted
    slope, curvature = fitted @ residual / state.sigma2, fitted @ fitted / state.sigma2
    factor = select_factor(1, scale, lambda c: (c - 1) * (slope - (c - 1) * curvature / 2))
    state = replace_model(model, state, indices, factor * beta, spike_beta, state.sigma2)
    return state._replace(slab_scale=factor * scale)


def build_quadrature(
    hyperprior: DistributionPytree, center: Scalar
) -> tuple[Float[Array, " node"], Float[Array, " node"]]:
    """Return the nodes and log weights of a trapezoidal rule in log tau around `center`."""
    steps = jnp.arange(-QUADRATURE_RADIUS, QUADRATURE_RADIUS + 1, dtype=center.dtype)
    support = hyperprior.distribution.support
    bounds = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    nodes = jnp.clip(center * jnp.exp(QUADRATURE_SPACING * steps), *bounds).astype(center.dtype)
    widths = jnp.asarray(jnp.gradient(jnp.log(nodes)))
    return nodes, _compute_log_prior(hyperprior, nodes) + jnp.log(widths)


def _compute_log_prior(
    hyperprior: DistributionPytree, scales: Float[Array, " node"]
) -> Float[Array, " node"]:
    """Return the log density of log tau, truncated where the slab's precision could overflow."""
    log_scales = jnp.log(scales)
    is_representable = 3 * jnp.abs(log_scales) < jnp.log(jnp.finfo(scales.dtype).max)
    log_density = hyperprior.log_density(scales).astype(scales.dtype) + log_scales
    return jnp.where(is_representable, log_density, -jnp.inf)
