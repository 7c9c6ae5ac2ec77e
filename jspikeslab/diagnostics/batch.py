"""The scalars of `contraction` for a batch of posteriors, computed on the device."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Real

from ..core.array_types import AnyArray
from ..core.compilation import bounded_jit
from ..data.moments import Moments
from ..priors.spike_slab import SpikeSlab
from .batch_eigenvalues import bracket_united_eigenvalues
from .concentration import DrawStatistics, set_masses
from .conditions import compute_conditions
from .theorems import DEFAULT_ETA, Theorems, Thresholds, compute_min_constants


class PosteriorComparison(NamedTuple):
    """Posteriors compared with the true parameters, as device arrays with a leading batch axis."""

    moments: Moments  # of the columns of X
    draws: DrawStatistics
    is_valid_draw: Bool[Array, "batch draw"]
    achieved: dict[str, AnyArray]  # from `achieved_bounds`


def compute_contraction_scalars(
    prior: SpikeSlab,
    X: Real[Array, "*batch n p"],
    beta: Float[np.ndarray, "batch p"],
    sigma: Float[np.ndarray, " batch"],
    always: np.ndarray,
    candidates: np.ndarray,
    comparison: PosteriorComparison,
    level: float,
) -> dict[str, np.ndarray | float]:
    """Return the report's scalars that involve the prior or the draws, for a shared or stacked X.

    `beta` is in the units of X, and `candidates` are the columns that the model prior covers.
    """
    scale, achieved = jax.device_get((comparison.moments.scale, comparison.achieved))
    magnitudes, n = np.abs(beta * scale), X.shape[-2]
    support = beta != 0
    beta_min = np.where(support, magnitudes, np.inf).min(1)
    conditions = compute_conditions(
        prior, n, support[:, candidates], magnitudes.max(1), sigma, len(always)
    )
    constants = compute_min_constants(conditions, None)
    support[:, always] = True
    extra_counts = np.stack(
        [constants.compute_max_false_positives(conditions.s), achieved["extra"]], axis=1
    )
    eigenvalue, achieved_eigenvalue = bracket_united_eigenvalues(
        X, comparison.moments, support, extra_counts
    )

    def compute_set_masses(thresholds: Thresholds) -> dict[str, np.ndarray]:
        stacked = np.stack(thresholds, axis=-1)  # one copy to the device
        return jax.device_get(
            _compute_batch_set_masses(comparison.draws, comparison.is_valid_draw, stacked)
        )

    theorems = Theorems(
        conditions,
        constants,
        compute_set_masses,
        achieved,
        eigenvalue,
        achieved_eigenvalue,
        beta_min,
        sigma,
        level,
        DEFAULT_ETA,
    )
    return conditions.scalars | theorems.compute_scalars()


@bounded_jit
def _compute_batch_set_masses(
    draws: DrawStatistics,
    is_valid: Bool[Array, "batch draw"],
    thresholds: Float[Array, "set batch 4"],
) -> dict[str, AnyArray]:
    def compute_dataset_masses(
        draws: DrawStatistics, is_valid: Bool[Array, " draw"], thresholds: Float[Array, " 4"]
    ) -> dict[str, AnyArray]:
        keywords = dict(zip(Thresholds._fields, thresholds, strict=True))
        return set_masses(draws, **keywords, where=is_valid)

    return jax.vmap(partial(jax.vmap(compute_dataset_masses), draws, is_valid))(thresholds)
