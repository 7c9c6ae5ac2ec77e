"""Concentration of posterior draws around the true parameters, as pure functions of arrays.

On NumPy arrays they compile nothing. On JAX arrays they work under `jax.jit` and `jax.vmap`.
Coefficients are those of the standardised columns.
"""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..core.array_types import AnyArray


class DrawStatistics(NamedTuple):
    """The statistics that define the theorems' sets. Every field has shape (draws,)."""

    variance_ratio: AnyArray  # sigma^2 / sigma*^2
    false_positives: AnyArray  # the size of xi \ xi*
    missed: AnyArray  # the size of xi* \ xi
    spike: AnyArray  # the largest |beta_j| / sigma outside xi
    distance: AnyArray  # ||beta - beta*||
    distance_on_model: AnyArray  # the same over the columns of xi

    @property
    def variance_error(self) -> AnyArray:
        """The smallest M1 epsilon_n whose variance interval contains the draw."""
        xp = _select_namespace(self.variance_ratio)
        return xp.abs(self.variance_ratio - 1) / (self.variance_ratio + 1)


def draw_statistics(
    index: AnyArray,
    beta: AnyArray,
    sigma2: AnyArray,
    true_beta: AnyArray,
    true_sigma: AnyArray | float,
    *,
    support: AnyArray | None = None,
    dense: bool = False,
) -> DrawStatistics:
    """Compare each draw with the true parameters, in time linear in the size of the draws.

    Args:
        index: The included columns in any order, padded with p, (draws, capacity).
        beta: The coefficients that match `index`, padded with 0, (draws, capacity); or all
            coefficients, (draws, p), if `dense`.
        sigma2: The noise variances, (draws,).
        true_beta: The true coefficients, (p,).
        true_sigma: The true noise standard deviation, a scalar.
        support: The true model as a mask; by default the non-zeros of `true_beta`.
        dense: Whether excluded columns have coefficients too. It must be static under `jax.jit`.

    Examples:
        >>> index, beta = np.array([[0, 3], [0, 2]]), np.array([[2.0, 0.0], [1.0, 0.5]])
        >>> statistics = draw_statistics(index, beta, np.ones(2), np.array([2.0, 0, 0]), 1.0)
        >>> statistics.false_positives.tolist(), statistics.distance.round(3).tolist()
        ([0, 1], [0.0, 1.118])
    """
    xp = _select_namespace(index, beta, sigma2, true_beta, true_sigma, support)
    p = true_beta.shape[0]
    support = true_beta != 0 if support is None else support
    is_active = index < p
    true_positives = xp.append(support, False)[index].sum(axis=1)
    false_negatives = support.sum() - true_positives
    active_true_beta = xp.append(true_beta, 0)[index]
    active_beta = beta
    if dense:
        gathered = xp.take_along_axis(beta, xp.minimum(index, p - 1), axis=1)
        active_beta = xp.where(is_active, gathered, 0)
    active_squared_error = xp.square(active_beta - active_true_beta).sum(axis=1)
    if dense:
        squared_error = xp.square(beta - true_beta).sum(axis=1)
        max_excluded = _compute_max_excluded(index, beta)
    else:
        missed_signal = xp.square(true_beta).sum() - xp.square(active_true_beta).sum(axis=1)
        missed_signal = xp.where(false_negatives > 0, xp.maximum(missed_signal, 0), 0)
        squared_error = active_squared_error + missed_signal
        max_excluded = xp.zeros_like(sigma2)
    return DrawStatistics(
        variance_ratio=sigma2 / true_sigma**2,
        false_positives=is_active.sum(axis=1) - true_positives,
        missed=false_negatives,
        spike=max_excluded / xp.sqrt(sigma2),
        distance=xp.sqrt(squared_error),
        distance_on_model=xp.sqrt(active_squared_error),
    )


def set_masses(
    draws: DrawStatistics,
    *,
    variance_error: AnyArray | float,
    extra: AnyArray | float,
    z0n: AnyArray | float,
    radius: AnyArray | float,
    where: AnyArray | bool = True,
) -> dict[str, AnyArray]:
    """Return the posterior mass of each set in Theorems 3.7, 4.2 and 4.3.

    Args:
        draws: The result of `draw_statistics`.
        variance_error: M1 epsilon_n. A value of 1 or more allows every variance.
        extra: K s, the maximum number of false positives.
        z0n: The width of the spike.
        radius: M2 sigma* epsilon_n / sqrt(lambda).
        where: A mask of the draws to count.

    Examples:
        >>> index, beta = np.array([[0, 3], [0, 2]]), np.array([[2.0, 0.0], [1.0, 0.5]])
        >>> statistics = draw_statistics(index, beta, np.ones(2), np.array([2.0, 0, 0]), 1.0)
        >>> masses = set_masses(statistics, variance_error=0.1, extra=1, z0n=0.0, radius=1.0)
        >>> float(masses["mass_size"]), float(masses["mass_contraction"])
        (1.0, 0.5)
    """
    meets_variance = draws.variance_error <= variance_error
    meets_size = draws.false_positives <= extra
    meets_spike = draws.spike <= z0n
    meets_radius = draws.distance <= radius
    is_superset = draws.missed == 0
    meets_common = meets_variance & meets_size & meets_spike
    masks = {
        "mass_variance": meets_variance,
        "mass_size": meets_size,
        "mass_spike": meets_spike,
        "mass_l2": meets_radius,
        "mass_contraction": meets_common & meets_radius,
        "mass_supersets": is_superset,
        "mass_overfitted": meets_common & is_superset & (draws.distance_on_model <= radius),
        "mass_true_model": is_superset & (draws.false_positives == 0),
    }
    return {name: mask.mean(where=where, dtype=float) for name, mask in masks.items()}


def achieved_bounds(
    draws: DrawStatistics, level: float = 0.95, *, where: AnyArray | bool = True
) -> dict[str, AnyArray]:
    """Return the smallest `variance_error`, `extra` and `radius` that each cover `level`.

    Args:
        draws: The result of `draw_statistics`.
        level: The fraction of the draws that each bound must cover.
        where: A mask of the draws to count.

    Examples:
        >>> index, beta = np.array([[0, 3], [0, 2]]), np.array([[2.0, 0.0], [1.0, 0.5]])
        >>> statistics = draw_statistics(index, beta, np.ones(2), np.array([2.0, 0, 0]), 1.0)
        >>> [int(achieved_bounds(statistics, level)["extra"]) for level in (0.5, 0.95)]
        [0, 1]
    """
    xp = _select_namespace(*draws, where)
    draw_count = xp.broadcast_to(where, draws.distance.shape).sum()
    rank = xp.maximum(xp.ceil(xp.round(level * draw_count, 6)).astype(int) - 1, 0)
    fields = {
        "variance_error": draws.variance_error,
        "extra": draws.false_positives,
        "radius": draws.distance,
    }
    return {
        name: xp.sort(xp.where(where, x, x.max(where=where, initial=0)))[rank]
        for name, x in fields.items()
    }


def _select_namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any argument is a JAX array, traced or not, and NumPy otherwise."""
    return jnp if any(isinstance(array, jnp.ndarray) for array in arrays) else np


def _compute_max_excluded(index: AnyArray, beta: AnyArray) -> AnyArray:
    """Return each draw's largest absolute coefficient outside `index`, (draws,)."""
    xp = _select_namespace(index, beta)
    magnitudes = xp.pad(abs(beta), ((0, 0), (0, 1)))
    rows = np.arange(len(index))[:, None]
    if xp is jnp:
        return magnitudes.at[rows, index].set(0).max(axis=1)
    magnitudes[rows, index] = 0
    return magnitudes.max(axis=1)
