"""Properties of a spike or a slab, computed from its log density.

If the hyperparameters differ between columns, the worst case over the columns is reported.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jaxtyping import Array, Float
from numpyro.distributions import Distribution
from scipy.special import logsumexp, ndtri_exp

from ..core.array_types import ArrayT
from ..core.compilation import bounded_jit
from ..kernels.distribution_pytree import DistributionPytree
from ..priors.distributions import is_dirac, unwrap_distribution

GRID_ELEMENTS, BATCH_GRID_ELEMENTS = 2**21, 2**24
MIN_POINTS, MAX_POINTS = 129, 2049
INTERVAL_LOG_RANGE, MODE_LOG_RANGE = 15.0, 40.0  # a grid is geometric over this many powers of e
MODE_SEARCH_RADIUS = 1e8  # the largest absolute value at which the slab's mode is sought
LOG_OFFSETS = np.arange(-40.0, 60.0, 0.25)
MAX_LOG_ARGUMENT = 340.0  # about half of float64's range, so that a density may square its argument
BISECTION_STEPS = 45
DRAW_COUNT = 101
MAX_CACHED_DISTRIBUTIONS = 8  # by identity: the rows of a study share one prior
LOG_DENSITY_RTOL = 1e-14  # rounding error, which a tiny step would turn into a spurious slope

_compiled_log_density = bounded_jit(DistributionPytree.log_density)


class SlabProperties(NamedTuple):
    """The log density's minimum and Lipschitz constant on an interval, and its global maximum."""

    min_log_density: np.ndarray | float
    lipschitz: np.ndarray | float
    max_log_density: np.ndarray | float


def evaluate_log_density(distribution: Distribution, points: np.ndarray) -> np.ndarray:
    """Return the log density in float64 at `points`, of shape (count, 1) or (count, p)."""
    with jax.enable_x64(True):
        pytree = DistributionPytree.from_distribution(distribution)
        return np.asarray(_compiled_log_density(pytree, points), np.float64)


@lru_cache(MAX_CACHED_DISTRIBUTIONS)
def compute_tail_quantile(spike: Distribution, n: int) -> float:
    """Return the z at which the two-sided tail is exp(-n), or infinity if z exceeds 1e147."""
    distribution = unwrap_distribution(spike)
    if is_dirac(distribution):
        return 0.0
    if type(distribution) in (dist.Normal, dist.Laplace) and not np.any(distribution.loc):
        standard_quantile = n if type(distribution) is dist.Laplace else -ndtri_exp(-n - np.log(2))
        return float(np.max(distribution.scale)) * float(standard_quantile)
    # The quadrature could step over a narrow peak far from zero, so start inside the bulk.
    draws = np.abs(np.asarray(distribution.sample(jax.random.key(0), (DRAW_COUNT,)), np.float64))
    bulk = max(np.quantile(draws, 0.3, axis=0).max(), np.exp(-MAX_LOG_ARGUMENT))
    low, high = np.log(bulk), MAX_LOG_ARGUMENT
    if _compute_log_tail(distribution, np.exp(high)) > -n:
        return np.inf
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        is_too_low = _compute_log_tail(distribution, np.exp(middle)) > -n
        low, high = (middle, high) if is_too_low else (low, middle)
    return float(np.exp(high))


def _compute_log_tail(distribution: Distribution, z: float) -> float:
    """Return log P(|x| > z).

    With x = z (1 + exp(u)), the trapezoid rule in u converges geometrically.
    """
    points = z * (1 + np.exp(LOG_OFFSETS))[:, None]
    log_two_sided = np.logaddexp(
        evaluate_log_density(distribution, points), evaluate_log_density(distribution, -points)
    )
    step = LOG_OFFSETS[1] - LOG_OFFSETS[0]
    return float(logsumexp(log_two_sided + LOG_OFFSETS[:, None], axis=0).max() + np.log(z * step))


def measure_slab(slab: Distribution, radius: np.ndarray) -> SlabProperties:
    """Measure the slab on [-radius, radius], on a grid that is refined around each extreme.

    For a vector of radii, the grids are evaluated and reduced on the device.
    """
    distribution = unwrap_distribution(slab)
    column_count = int(np.prod(distribution.batch_shape))
    point_count = int(np.clip(GRID_ELEMENTS // column_count, MIN_POINTS, MAX_POINTS)) | 1
    max_log_density = _find_max_log_density(distribution, point_count)
    if np.ndim(radius) == 0:  # this compiles only the density
        log_density = partial(evaluate_log_density, distribution)
        interval_properties = _measure_interval(log_density, np.asarray(radius), point_count)
        return SlabProperties(*interval_properties, max_log_density)
    batch_size = max(BATCH_GRID_ELEMENTS // (point_count * column_count), 1)
    with jax.enable_x64(True):
        min_log_density, lipschitz = _measure_intervals(
            DistributionPytree.from_distribution(distribution),
            radius,
            point_count=point_count,
            batch_size=batch_size,
        )
    return SlabProperties(np.asarray(min_log_density), np.asarray(lipschitz), max_log_density)


@lru_cache(MAX_CACHED_DISTRIBUTIONS)
def _find_max_log_density(distribution: Distribution, point_count: int) -> np.ndarray:
    grid = _build_grid(np.array(MODE_SEARCH_RADIUS), MODE_LOG_RANGE, point_count)
    return _maximize_on_grid(partial(evaluate_log_density, distribution), grid)


@bounded_jit
def _measure_intervals(
    slab: DistributionPytree, radii: Float[Array, " batch"], *, point_count: int, batch_size: int
) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    measure = partial(_measure_interval, slab.log_density, point_count=point_count)
    return lax.map(measure, radii, batch_size=batch_size)


def _measure_interval(
    log_density: Callable[[ArrayT], ArrayT], radius: ArrayT, point_count: int
) -> tuple[ArrayT, ArrayT]:
    """Return the minimum log density and the Lipschitz constant on [-radius, radius]."""
    xp = radius.__array_namespace__()

    def compute_slopes(points: ArrayT) -> ArrayT:
        log_densities = log_density(points)
        rounding_error = LOG_DENSITY_RTOL * (1 + abs(log_densities[1:]))
        increments = xp.maximum(abs(xp.diff(log_densities, axis=0)) - rounding_error, 0)
        return increments / xp.diff(points, axis=0)

    grid = _build_grid(radius, INTERVAL_LOG_RANGE, point_count)
    min_log_density = -_maximize_on_grid(lambda points: -log_density(points), grid)
    with np.errstate(invalid="ignore"):
        max_slope = _maximize_on_grid(compute_slopes, grid)
        return min_log_density, xp.where(min_log_density > -np.inf, max_slope, np.inf)[()]


def _build_grid(radius: ArrayT, log_range: float, point_count: int) -> ArrayT:
    """Return a sinh-spaced grid on [-radius, radius], (point_count, 1)."""
    offsets = np.sinh(np.linspace(-log_range, log_range, point_count))
    return radius * offsets[:, None] / np.sinh(log_range)


def _maximize_on_grid(function: Callable[[ArrayT], ArrayT], grid: ArrayT) -> ArrayT:
    """Return the maximum of `function` on `grid` and on a finer grid around its argmax."""
    xp, coarse_values = grid.__array_namespace__(), function(grid)
    best_index, points = coarse_values.argmax(axis=0), grid[:, 0]
    low = points[xp.maximum(best_index - 1, 0)]
    high = points[xp.minimum(best_index + 2, len(points) - 1)]
    return xp.fmax(coarse_values.max(), function(xp.linspace(low, high, len(points))).max())
