"""Metropolis-Hastings updates of the coefficients given the model, for any spike and slab."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..core.indexing import gather_with_fill
from ..core.linalg import compute_min_ridge, invert_cholesky
from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from . import variance
from .distribution_pytree import DistributionPytree

RANDOM_WALK_SCALE = 2.4  # the optimal step size, in conditional standard errors
MIN_PROPOSAL_PROBABILITY = 0.15  # of both the random walk and the draw from the prior
PROPOSAL_AUTOCORRELATIONS = (0.0, 0.7, 0.97)  # of the joint proposals, from independent to local


class CoefficientState(NamedTuple):
    active_indices: Int[Array, " capacity"]
    beta: Float[Array, " p"]
    residual: Float[Array, " n"]  # weighted


class CoefficientScale(NamedTuple):
    sigma: Float[Array, ""]
    unit: Float[Array, ""]  # beta / unit follows the spike or the slab
    standard_error: Float[Array, ""]  # of beta / unit, given the other coefficients

    @classmethod
    def from_design(
        cls, design: DesignMatrix, sigma2: Float[Array, ""], scale_by_sigma: bool
    ) -> "CoefficientScale":
        sigma = jnp.sqrt(sigma2)
        unit = sigma if scale_by_sigma else jnp.ones_like(sigma)
        information = design.dof + 1 if design.is_centered else (design.sqrt_weight**2).sum()
        return cls(sigma, unit, sigma / unit / jnp.sqrt(information))


class PriorProposals(NamedTuple):
    """Draws from the prior for each column. The last two fields are None for a Dirac spike."""

    slab: Float[Array, " p"]
    spike: Float[Array, " p"] | None
    # In [0, 1]; it is near 1 if the spike is wider than the standard error.
    relative_spike_width: Float[Array, " p"] | None


def count_random_uint32(swept_count: int, capacity: int) -> int:
    """Return an upper bound on the random values for both updates and that of the variance."""
    joint_count = len(PROPOSAL_AUTOCORRELATIONS) * (capacity + 1)
    return joint_count + 3 * swept_count + variance.RANDOM_UINT32_COUNT


def update_active_coefficients(
    stream: RandomStream,
    coefficients: CoefficientState,
    design: DesignMatrix,
    slab: DistributionPytree,
    scale: CoefficientScale,
) -> CoefficientState:
    """Update all active coefficients jointly, so that those of collinear columns mix.

    The autoregressive proposal is reversible for the Gaussian likelihood, so the acceptance ratio
    is the ratio of slab densities.
    """
    active_indices, beta, residual = coefficients
    is_used, columns = active_indices < design.p, design.get_weighted_columns(active_indices)
    gram = columns @ columns.T
    inverse_cholesky = invert_cholesky(gram, compute_min_ridge(jnp.diagonal(gram)), is_used)
    initial_beta = gather_with_fill(beta, active_indices)
    least_squares = initial_beta + (inverse_cholesky @ (columns @ residual)) @ inverse_cholesky

    def compute_log_slab(active_beta: Float[Array, " capacity"]) -> Float[Array, ""]:
        log_densities = slab.log_density_at(active_indices, active_beta / scale.unit)
        return jnp.where(is_used, log_densities, 0).sum()

    def apply_proposal(
        current: Float[Array, " capacity"],
        inputs: tuple[Float[Array, ""], Float[Array, " capacity"], Float[Array, ""]],
    ) -> tuple[Float[Array, " capacity"], None]:
        autocorrelation, normal, exponential = inputs
        proposal = least_squares + autocorrelation * (current - least_squares)
        proposal += jnp.sqrt(1 - autocorrelation**2) * scale.sigma * normal @ inverse_cholesky
        is_accepted = compute_log_slab(proposal) + exponential > compute_log_slab(current)
        return jnp.where(is_accepted, proposal, current), None

    autocorrelations = jnp.array(PROPOSAL_AUTOCORRELATIONS, beta.dtype)
    normals = stream.draw_normal((len(autocorrelations), len(is_used)))
    exponentials = stream.draw_exponential(autocorrelations.shape)
    new_beta, _ = lax.scan(apply_proposal, initial_beta, (autocorrelations, normals, exponentials))
    return CoefficientState(
        active_indices,
        beta.at[active_indices].set(new_beta, mode="drop"),
        residual - (new_beta - initial_beta) @ columns,
    )


def sweep_coefficients(
    stream: RandomStream,
    coefficients: CoefficientState,
    design: DesignMatrix,
    spike: DistributionPytree | None,
    slab: DistributionPytree,
    scale: CoefficientScale,
    proposals: PriorProposals,
) -> CoefficientState:
    """Update each non-zero coefficient in turn, proposing a random walk or a draw of its prior."""
    active_indices, beta, residual = coefficients
    indices = active_indices if spike is None else jnp.arange(design.p, dtype=jnp.int32)
    current = gather_with_fill(beta, indices) / scale.unit
    walk_proposal = current + (
        RANDOM_WALK_SCALE * scale.standard_error * stream.draw_normal(indices.shape)
    )
    prior_probability: Float[Array, " p"] | float
    if spike is None:
        prior_proposal = gather_with_fill(proposals.slab, indices)
        prior_probability = MIN_PROPOSAL_PROBABILITY
        log_ratio = slab.log_density_at(indices, walk_proposal)
        log_ratio -= slab.log_density_at(indices, current)
    else:
        assert proposals.spike is not None and proposals.relative_spike_width is not None
        is_included = jnp.zeros(design.p, bool).at[active_indices].set(True, mode="drop")
        prior_proposal = jnp.where(is_included, proposals.slab, proposals.spike)
        prior_probability = jnp.clip(
            jnp.where(is_included, 0, 1 - proposals.relative_spike_width),
            MIN_PROPOSAL_PROBABILITY,
            1 - MIN_PROPOSAL_PROBABILITY,
        )
        log_slab_ratio, log_spike_ratio = (
            prior.log_density_by_column(walk_proposal) - prior.log_density_by_column(current)
            for prior in (slab, spike)
        )
        log_ratio = jnp.where(is_included, log_slab_ratio, log_spike_ratio)
    is_prior_proposal = stream.draw_uniform(indices.shape) < prior_probability
    changes = scale.unit * (jnp.where(is_prior_proposal, prior_proposal, walk_proposal) - current)
    # A change is accepted if it increases rss / 2 by less than its threshold.
    thresholds = scale.sigma**2 * (
        jnp.where(is_prior_proposal, 0, log_ratio) + stream.draw_exponential(indices.shape)
    )

    def update_coefficient(
        residual: Float[Array, " n"],
        inputs: tuple[Int[Array, ""], Float[Array, ""], Float[Array, ""]],
    ) -> tuple[Float[Array, " n"], Float[Array, ""]]:
        index, change, threshold = inputs
        column = design.get_weighted_columns(index)
        half_rss_reduction = change * (column @ residual - change * (column @ column) / 2)
        change = jnp.where(half_rss_reduction + threshold > 0, change, 0)
        return residual - change * column, change

    residual, changes = lax.scan(update_coefficient, residual, (indices, changes, thresholds))
    beta = beta.at[indices].add(changes, mode="drop") * (design.inverse_scale > 0)
    return CoefficientState(active_indices, beta, residual)
