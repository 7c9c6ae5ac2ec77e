"""Per-column sums over steps, from which adaptation and the estimator compute PIPs."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class ColumnSums(NamedTuple):
    """Sums over steps for each column. The first three fields are those of `JumpStatistics`."""

    inclusion_time: Float[Array, "*replicate p"]
    expected_entry_count: Float[Array, "*replicate p"]
    entry_coef_sum: Float[Array, "*replicate p"]
    # The duration times the importance weight; for an auxiliary column its mean is the duration.
    importance_time: Float[Array, "*replicate p"]
    coef: Float[Array, "*replicate p"]  # sum of the coefficient's conditional means
    inclusion_count: Float[Array, "*replicate p"]  # number of draws that include the column


def compute_pooled_pip(
    sums: ColumnSums, total_time: Float[Array, ""], log_base_rate: Float[Array, " p"]
) -> Float[Array, " p"]:
    """Return the PIPs from `sums` and `total_time`, which are both summed over all replicates."""
    time = jnp.maximum(total_time, jnp.finfo(jnp.float32).tiny)
    entry_ratio = sums.expected_entry_count / jnp.exp(log_base_rate) / time
    return blend_pip(sums.inclusion_time / time, entry_ratio)


def blend_pip(
    time_fraction: Float[Array, "*fold p"], entry_ratio: Float[Array, "*fold p"]
) -> Float[Array, "*fold p"]:
    """Combine two PIP estimates: the fraction of time included, and entry rate over base rate.

    `time_fraction` has the lower variance for a PIP near 1, and `entry_ratio` for a PIP near 0.
    """
    return jnp.clip(time_fraction**2 + (1 - time_fraction) * jnp.minimum(entry_ratio, 1), 0, 1)
