"""PIPs and their standard errors, from the sums of independent chains.

Adding `(1 - PIP_j) g_j` to the inclusion time of variable j, where g_j is its control variate, is
Rao-Blackwellisation: no variance remains if j is independent of the others. The other variables'
control variates enter by regression, and the sampling of the working set has a control variate too.
Every coefficient is estimated from the replicates of other folds.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..adaptation.statistics import blend_pip
from ..kernels.protocol import Model
from ..kernels.state import Tuning
from ..kernels.working_set import CDF_BITS, get_auxiliary_count
from .accumulator import Accumulator
from .control_variates import FOLD_COUNT, ControlMoments, compute_regression_corrections

PRIOR_PROPOSAL_COUNT = 2.0  # expected proposal count at which the proposal correction is halved


class PipEstimate(NamedTuple):
    """The PIPs and their Monte Carlo standard errors."""

    pip: Float[Array, " p"]
    mcse: Float[Array, " p"]


def estimate_pip(
    accumulator: Accumulator,
    moments: ControlMoments | None,
    model: Model,
    tuning: Tuning,
    capacity: int,
) -> PipEstimate:
    """Estimate each PIP in every replicate, and return the mean and its standard error."""
    segment_count, chain_count, p, _ = accumulator.column_table.shape
    dtype, replicate_count = accumulator.column_table.dtype, segment_count * chain_count

    def split_folds(values: Array) -> Array:
        """Reshape (segment, chain, ...) to (row, fold, p or 1), padded with zeros."""
        values = values.reshape(replicate_count, -1).astype(dtype)
        values = jnp.pad(values, ((0, -replicate_count % FOLD_COUNT), (0, 0)))
        return values.reshape(-1, FOLD_COUNT, values.shape[1])

    def sum_other_folds(values: Array) -> Array:
        by_fold = values.sum(0)
        return by_fold.sum(0) - by_fold

    scalars, columns = accumulator.scalars, accumulator.columns
    time, duration, inclusion_time = map(
        split_folds, (scalars.time, scalars.duration, columns.inclusion_time)
    )
    # A run of fewer steps than segments leaves some of them empty.
    is_used = scalars.duration[:, 0] > 0
    mean_time = time.sum() / (is_used.sum() * chain_count)
    replicates = inclusion_time + (mean_time - time) * (inclusion_time.sum((0, 1)) / time.sum())

    if moments is not None:
        base_rate = jnp.exp(tuning.log_base_rate).astype(dtype)
        scaled_entry_count = split_folds(columns.expected_entry_count) / base_rate
        other_time = jnp.maximum(sum_other_folds(time), 1e-9 * mean_time)
        pip = blend_pip(
            sum_other_folds(inclusion_time) / other_time,
            sum_other_folds(scaled_entry_count) / other_time,
        )
        controls, indices = scaled_entry_count - inclusion_time, tuning.screened.indices
        replicates += (1 - pip) * controls
        visit_time = jnp.minimum(jnp.exp(-tuning.log_base_rate), tuning.duration)
        poisson_variance = scaled_entry_count.sum((0, 1))[indices] * visit_time[indices]
        if tuning.screened.proposal_cdf is None:
            replicates += compute_regression_corrections(moments, controls, poisson_variance)
        else:
            corrections = compute_regression_corrections(
                moments, controls[..., indices], poisson_variance
            )
            replicates += (
                corrections.astype(dtype)
                .at[..., tuning.screened.position]
                .get(mode="fill", fill_value=0, wrap_negative_indices=False)
            )
            step_count = sum_other_folds(duration) / tuning.duration.astype(dtype)
            coefficient = _compute_proposal_coefficient(tuning, pip, step_count, capacity)
            replicates -= coefficient * (split_folds(columns.importance_time) - duration)

    replicates = replicates.reshape(-1, p)[:replicate_count].reshape(-1, chain_count, p)
    mean, mcse = summarize_replicates(replicates / mean_time, is_used)
    is_forced = model.log_odds == jnp.inf
    return PipEstimate(jnp.where(is_forced, 1, jnp.clip(mean, 0, 1)), jnp.where(is_forced, 0, mcse))


def _compute_proposal_coefficient(
    tuning: Tuning, pip: Float[Array, "fold p"], step_count: Float[Array, "fold 1"], capacity: int
) -> Float[Array, "fold p"]:
    """Return the coefficient of the zero-mean control variate for working-set sampling."""
    assert tuning.screened.proposal_cdf is not None
    auxiliary_count = get_auxiliary_count(capacity)
    probability = jnp.diff(tuning.screened.proposal_cdf, prepend=0).astype(pip.dtype) / 2**CDF_BITS
    proposal_count = probability * auxiliary_count * step_count
    # Shrink the coefficient of a column that enters at every proposal: its inclusion time depends
    # little on the number of proposals.
    sensitivity = probability / (probability + pip / auxiliary_count + jnp.finfo(pip.dtype).tiny)
    return pip * proposal_count / (proposal_count + PRIOR_PROPOSAL_COUNT) * sensitivity


def summarize_replicates(
    replicates: Float[Array, "segment chain p"], is_used: Bool[Array, " segment"]
) -> tuple[Float[Array, " p"], Float[Array, " p"]]:
    """Return the mean over the segments in use, and its standard error."""
    segment_count, chain_count, _ = replicates.shape
    mask, used_count = is_used[:, None, None], is_used.sum().astype(replicates.dtype)
    replicate_count = used_count * chain_count
    mean = jnp.where(mask, replicates, 0).sum((0, 1)) / replicate_count
    deviations = jnp.where(mask, replicates - mean, 0)
    variance = jnp.square(deviations).sum((0, 1)) / (replicate_count * (replicate_count - 1))
    # The segments of a chain that does not mix agree, so also use the between-chain variance.
    if segment_count > 1 and chain_count > 1:
        sum_of_squares = jnp.square(deviations.sum(0) / used_count).sum(0)
        variance = jnp.maximum(variance, sum_of_squares / (chain_count * (chain_count - 1)))
    return mean, jnp.sqrt(variance)
