"""Rank the columns by expectation propagation (EP), which iterates from a dense to a sparse fit.

EP finds many signals that mask each other when n is small relative to p. It uses a fixed prior,
not the user's: an expected model size proportional to n, and a small noise variance. Each
factorisation costs O(n^2 m) for m columns, and is followed by `MEAN_UPDATE_COUNT` updates of the
site means and one update of the site variances.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.linalg import invert_cholesky
from ...data.design_matrix import DesignMatrix
from .projections import FLOAT32_TINY, Projections, Residuals

SIGNAL_FRACTIONS = (0.2, 0.3, 0.14)  # expected model size over n, in successive attempts
NOISE_FRACTION = 0.02  # noise variance over the variance of the response
FACTORIZATION_COUNT, MEAN_UPDATE_COUNT = 3, 6
MEAN_DAMPING, VARIANCE_DAMPING = 0.5, 0.1
MAX_VARIANCE_RATIO = 10.0  # site variance over slab variance
COLUMNS_PER_ROW = 10  # EP runs on this many times n columns, selected by marginal correlation
MAX_ELEMENT_COUNT = 2**23  # elements of the selected columns
MAX_ROW_COUNT = 2048  # EP is skipped if both n and p exceed it
NULL_SAMPLE_SIZE, MIN_DENSE_SIGNAL_Z_SCORE = 16, 1.5

_Sites = tuple[Array, Array, Array]  # each column's site mean, site variance and PIP


def is_applicable(design: DesignMatrix) -> bool:
    """Return whether min(n, p) is at most `MAX_ROW_COUNT`, which bounds the factorisations."""
    return min(design.columns.shape) <= MAX_ROW_COUNT


def has_dense_signal(
    projections: Projections, dof: Float[np.ndarray | Array, ""]
) -> Bool[Array, ""]:
    """Return whether the residual correlates with the columns more than random vectors do."""
    sketch, correlation = projections
    shape = sketch.shape[1], NULL_SAMPLE_SIZE
    signs = np.random.default_rng(2).choice(np.array([-1, 1], np.float32), shape)
    null_std = jnp.square(sketch @ signs).sum(0).std()
    excess = dof * jnp.square(correlation[:, 0]).sum() - jnp.square(sketch).sum()
    return excess > MIN_DENSE_SIGNAL_Z_SCORE * null_std


def propagate_expectations(
    design: DesignMatrix,
    log_odds: Float[Array, " p"],
    residuals: Residuals,
    projections: Projections,
    attempt: Int[Array, ""],
) -> Float[Array, " p"]:
    """Return approximate PIPs, conditional on the significant columns of the base model."""
    p, n = design.columns.shape
    column_count = min(
        p, COLUMNS_PER_ROW * n, max(MAX_ELEMENT_COUNT // n, min(2 * n, MAX_ROW_COUNT * 2))
    )
    indices = jnp.arange(p)
    if column_count < p:
        indices = lax.top_k(jnp.square(projections.correlation[:, :2]).sum(1), column_count)[1]
    is_candidate = jnp.isfinite(log_odds[indices])
    columns = design.get_weighted_columns(indices).astype(jnp.float32) * is_candidate[:, None]
    rows = jnp.vstack([columns, residuals.vectors[1]])
    rows -= rows @ residuals.significant_basis.T @ residuals.significant_basis
    # All columns get one scale, from the largest norm, and the response gets unit norm.
    squared_norms = jnp.stack([(rows[:-1] ** 2).sum(1).max(), (rows[-1] ** 2).sum()])
    rows *= lax.rsqrt(squared_norms + FLOAT32_TINY)[
        np.arange(column_count + 1) // column_count, None
    ]
    if n > column_count:  # reduce to a square matrix with the same cross-products
        gram = rows @ rows.T
        rows = gram @ invert_cholesky(gram, 1e-4, np.ones(column_count + 1, bool)).T
    dof, candidate_count = (
        design.dof.astype(jnp.float32),
        jnp.isfinite(log_odds).sum(dtype=jnp.float32),
    )
    expected_size = jnp.asarray(SIGNAL_FRACTIONS, jnp.float32)[attempt] * jnp.minimum(
        dof, candidate_count
    )
    pip = _iterate_site_updates(
        rows[:-1],
        rows[-1],
        expected_size / candidate_count,
        1 / expected_size,
        NOISE_FRACTION / dof,
    )
    return jnp.zeros(p, jnp.float32).at[indices].set(jnp.nan_to_num(pip), unique_indices=True)


def _iterate_site_updates(
    columns: Float[Array, "m n"],
    response: Float[Array, " n"],
    prior_probability: Float[Array, ""],
    slab_variance: Float[Array, ""],
    noise_variance: Float[Array, ""],
) -> Float[Array, " m"]:
    """Return the PIPs after damped, parallel EP updates of every column's Gaussian site."""
    prior_log_odds = jax.scipy.special.logit(prior_probability)
    is_used = np.ones(len(response), bool)

    def run_iteration(_: Array, sites: _Sites) -> _Sites:
        site_variance = sites[1]
        inverse_cholesky = invert_cholesky(
            (columns.T * site_variance) @ columns, noise_variance, is_used
        )
        whitened, whitened_response = columns @ inverse_cholesky.T, inverse_cholesky @ response
        precision = jnp.maximum((whitened**2).sum(1), 1e-6)
        cavity_variance = jnp.maximum(1 / precision - site_variance, 1e-9)
        shrinkage = slab_variance / (slab_variance + cavity_variance)
        offset = prior_log_odds + jnp.log(cavity_variance / (slab_variance + cavity_variance)) / 2

        def update_sites(index: Array, sites: _Sites) -> _Sites:
            old_mean = sites[0]
            cavity_mean = (
                old_mean + whitened @ (whitened_response - old_mean @ whitened) / precision
            )
            pip = jax.nn.sigmoid(offset + shrinkage * cavity_mean**2 / (2 * cavity_variance))
            slab_mean = shrinkage * cavity_mean
            mean = pip * slab_mean
            variance = pip * (shrinkage * cavity_variance + (1 - pip) * slab_mean**2) + 1e-14
            min_precision = 1 / (MAX_VARIANCE_RATIO * slab_variance)
            matched_variance = 1 / jnp.maximum(1 / variance - 1 / cavity_variance, min_precision)
            is_last = index == MEAN_UPDATE_COUNT - 1
            new_variance = jnp.where(is_last, matched_variance, site_variance)
            new_mean = mean + new_variance * (mean - cavity_mean) / cavity_variance
            step_size = 1 - jnp.where(is_last, jnp.float32(VARIANCE_DAMPING), MEAN_DAMPING)
            return (
                old_mean + step_size * (new_mean - old_mean),
                site_variance + step_size * (new_variance - site_variance),
                pip,
            )

        return lax.fori_loop(0, MEAN_UPDATE_COUNT, update_sites, sites)

    zeros = jnp.zeros(len(columns), jnp.float32)
    initial_sites = zeros, zeros + prior_probability * slab_variance, zeros
    return lax.fori_loop(0, FACTORIZATION_COUNT, run_iteration, initial_sites)[2]
