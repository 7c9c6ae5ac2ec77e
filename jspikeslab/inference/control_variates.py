"""A cross-fitted regression of the PIPs' errors on the screened columns' control variates.

At stationarity variable k enters as often as it leaves, so its control variate

    g_k = (expected entries) / (base rate of k) - (time included)

has mean 0 and may be added to any estimate with any coefficient. The coefficients for each fold of
the replicates are fitted to the steps of the other folds, so they add no bias.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..core.linalg import invert_cholesky
from ..kernels.protocol import Model
from ..kernels.state import JumpStatistics, Tuning

FOLD_COUNT = 4
MAX_CONTROL_COUNT = 224
STEPS_PER_CONTROL = 8  # with fewer, fitting a control would add more variance than it removes
COLUMN_RIDGE, COMMON_RIDGE = 0.01, 0.05  # times a control's sum of squares, and their median
MIN_POISSON_FRACTION = 0.25  # of `poisson_variance`; see `compute_regression_corrections`


class ControlMoments(NamedTuple):
    """Sums over steps, for each fold."""

    products: Float[Array, "fold screened twice_screened"]  # controls.T @ [controls, errors]
    step_count: Float[Array, " fold"]


def init_moments(model: Model, tuning: Tuning) -> ControlMoments | None:
    """Return moments of zeros, or None if the kernel has no control variates."""
    if not model.kernel.has_control_variates:
        return None
    screened_count, dtype = len(tuning.screened.indices), model.design.dtype
    return ControlMoments(
        jnp.zeros((FOLD_COUNT, screened_count, 2 * screened_count), dtype),
        jnp.zeros(FOLD_COUNT, dtype),
    )


def add_moments(
    moments: ControlMoments,
    model: Model,
    tuning: Tuning,
    statistics: JumpStatistics,
    step_count: Int[Array, ""],
    first_replicate: Int[Array, ""],
    pip: Float[Array, " screened"],
) -> ControlMoments:
    """Add the first `step_count` steps, (chain, step, ...), of consecutive replicates.

    Replicate r is in fold `r % FOLD_COUNT`, and errors are deviations from `pip`.
    """
    indices, (chain_count, window_length) = tuning.screened.indices, statistics.time.shape
    inclusion_time = statistics.inclusion_time[..., : len(indices)]
    entry_count = statistics.expected_entry_count[..., : len(indices)]
    controls = entry_count / jnp.exp(tuning.log_base_rate[indices]) - inclusion_time
    controls *= model.log_odds[indices] < jnp.inf  # an `always` column neither enters nor leaves
    errors = inclusion_time + (1 - pip) * controls - pip * statistics.time[..., None]
    is_valid = jnp.arange(window_length)[:, None] < step_count
    rows = jnp.where(is_valid, jnp.concatenate([controls, errors], axis=2), 0)
    rows = jnp.pad(rows, ((0, -chain_count % FOLD_COUNT), (0, 0), (0, 0)))
    rows = rows.reshape(-1, FOLD_COUNT, *rows.shape[1:])
    increment = ControlMoments(
        jnp.einsum("cfsi,cfsj->fij", rows[..., : len(indices)], rows),
        step_count * np.bincount(np.arange(chain_count) % FOLD_COUNT, minlength=FOLD_COUNT),
    )
    if chain_count % FOLD_COUNT:
        increment = jax.tree.map(lambda x: jnp.roll(x, first_replicate, axis=0), increment)
    return jax.tree.map(lambda old, new: old + new.astype(old.dtype), moments, increment)


def compute_regression_corrections(
    moments: ControlMoments,
    controls: Float[Array, "row fold screened"],
    poisson_variance: Float[Array, " screened"],
) -> Float[Array, "row fold screened"]:
    """Return the additive corrections for `controls`, with coefficients from the other folds.

    `poisson_variance` is the sum of squares that each control's expected entry count implies. If
    the observed sum is far smaller, the rare visits that give the control a mean of 0 have not
    occurred yet. The control is then a function of the model, and regressing on it would
    understate the errors, so the ridge raises its sum to `MIN_POISSON_FRACTION` of the implied one.
    """
    screened_count = controls.shape[2]
    total_products = moments.products.sum(0)
    # The ridge uses every fold, because a variable may have flipped in only one fold.
    sum_of_squares = jnp.diagonal(total_products)
    is_median = _rank_descending(sum_of_squares) == (sum_of_squares > 0).sum() // 2
    ridge = (
        COLUMN_RIDGE * sum_of_squares + COMMON_RIDGE * jnp.where(is_median, sum_of_squares, 0).sum()
    )
    ridge += jnp.maximum(MIN_POISSON_FRACTION * poisson_variance - sum_of_squares, 0)

    def correct_fold(products: Array, step_count: Array, fold_controls: Array) -> Array:
        gram, cross = products[:, :screened_count], products[:, screened_count:]
        fold_ridge = ridge + jnp.maximum(sum_of_squares - FOLD_COUNT * jnp.diagonal(gram), 0)
        diagonal = jnp.maximum(jnp.diagonal(gram) + fold_ridge, jnp.finfo(gram.dtype).tiny)
        explained = jnp.square(cross).sum(1) / diagonal
        control_count = jnp.minimum(step_count // STEPS_PER_CONTROL, MAX_CONTROL_COUNT)
        is_used = (_rank_descending(explained) < control_count) & (explained > 0)
        inverse_cholesky = invert_cholesky(gram, fold_ridge, is_used)
        return -(fold_controls @ inverse_cholesky.T @ inverse_cholesky) @ cross

    other_step_counts = moments.step_count.sum() - moments.step_count
    return jax.vmap(correct_fold, (0, 0, 1), 1)(
        total_products - moments.products, other_step_counts, controls
    )


def _rank_descending(values: Float[Array, " k"]) -> Int[Array, " k"]:
    """Return each value's position in a stable descending sort."""
    is_earlier = np.tri(len(values), k=-1, dtype=bool)
    return jnp.where(is_earlier, values >= values[:, None], values > values[:, None]).sum(1)
