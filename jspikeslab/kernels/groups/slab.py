"""The slab of a group of rank k: a spherical distribution on its orthonormal basis.

The k coefficients share one latent precision L, and their scale is the slab's divided by sqrt(k).
A Normal, Cauchy or Student-t slab keeps its distribution of L. A Laplace slab becomes the density
`exp(-norm / b)` of the group lasso, with b chosen so that the mean squared norm is unchanged.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int

from ...core.indexing import gather_with_fill
from ...core.random_stream import GAMMA_UINT32_COUNT, RandomStream
from ...priors.distributions import SCALE_COUNT, compute_log_scales
from .. import mixtures
from ..mixtures import LOG_SQRT_2PI

RANDOM_UINT32_COUNT = 2 + GAMMA_UINT32_COUNT  # for each column, under any slab


class SphericalSlab(NamedTuple):
    """The marginal of `dimension` of a group's coefficients, as a function of their norm."""

    slab: mixtures.ScaleMixture
    rank: Float[Array, " column"]
    dimension: Float[Array, " column"] | float  # must be `rank` for a Laplace slab

    def log_density(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        """Return the log density at norm `value`, plus `(dimension - 1) log sqrt(2 pi)`."""
        (slab, rank, k), value = self, jnp.broadcast_arrays(value, self.rank)[0]
        if isinstance(slab, mixtures.Multiscale):
            return jax.nn.logsumexp(self._compute_log_terms(slab, value), axis=0)
        if isinstance(slab, mixtures.Laplace):
            scale = self._get_laplace_scale(slab)
            log_normalizer = k * jnp.log(scale) + gammaln((k + 1) / 2) + (k + 1) * math.log(2) / 2
            return -jnp.abs(value) / scale - log_normalizer
        variance = slab.scale**2 / rank
        if isinstance(slab, mixtures.Normal):
            return -(k * jnp.log(variance) + value**2 / variance) / 2 - LOG_SQRT_2PI
        df = getattr(slab, "df", 1)
        log_normalizer = gammaln(df / 2) - gammaln((df + k) / 2) + LOG_SQRT_2PI
        log_normalizer += k * jnp.log(df * variance / 2) / 2
        return -(df + k) / 2 * jnp.log1p(value**2 / (df * variance)) - log_normalizer

    def draw_precision(
        self, stream: RandomStream, value: Float[Array, " column"]
    ) -> Float[Array, " column"]:
        """Draw L given coefficients of norm `value`."""
        slab, rank, k = self
        if isinstance(slab, mixtures.Multiscale):
            inverse_scale = slab.draw_inverse_scale(stream, self._compute_log_terms(slab, value))
            base = self._replace(slab=slab.base)
            return base.draw_precision(stream, value * inverse_scale) * inverse_scale**2
        if isinstance(slab, mixtures.Laplace):
            return mixtures.Laplace(self._get_laplace_scale(slab)).draw_precision(stream, value)
        if isinstance(slab, mixtures.Normal):
            return rank / slab.scale**2
        df = getattr(slab, "df", 1)
        gamma = stream.draw_gamma(jnp.asarray((df + k) / 2), value.shape)
        return 2 * gamma / (df * slab.scale**2 / rank + value**2)

    def _get_laplace_scale(self, slab: mixtures.Laplace) -> Float[Array, " column"]:
        return jnp.sqrt(2 / (self.rank * (self.rank + 1))) * slab.scale

    def _compute_log_terms(
        self, slab: mixtures.Multiscale, value: Float[Array, "..."]
    ) -> Float[Array, "scale ..."]:
        log_scales = compute_log_scales(slab.min_scale).reshape(-1, *[1] * value.ndim)
        log_base = self._replace(slab=slab.base).log_density(value * jnp.exp(-log_scales))
        return log_base - self.dimension * log_scales - math.log(SCALE_COUNT)


class _Conditionals(NamedTuple):
    """A `ConditionalMixture` whose pseudo-prior conditions on fewer coefficients than a draw."""

    log_density: Callable[[Float[Array, "..."]], Float[Array, "..."]]
    draw_precision: Callable[[RandomStream, Float[Array, " column"]], Float[Array, " column"]]


def draw_group_precisions(
    stream: RandomStream,
    slab: mixtures.ScaleMixture,
    rank: Float[Array, " column"],
    is_included: Bool[Array, " column"],
    norm: Float[Array, " column"],
    pseudo_prior_norm: Float[Array, " column"],
) -> tuple[Float[Array, " column"], Float[Array, " column"]]:
    """Return L and its term in the log odds, the log of `L^(k / 2) * prior(L) / q(L)`.

    The pseudo-prior q conditions on one coefficient of typical size. Given all k, it would be far
    narrower than the posterior of a weak group, and the odds would have a heavy tail.
    """
    is_laplace = isinstance(getattr(slab, "base", slab), mixtures.Laplace)
    dimension = rank if is_laplace else 1.0  # the prior of L is itself narrow for that slab
    conditionals = _Conditionals(
        SphericalSlab(slab, rank, dimension).log_density,
        SphericalSlab(slab, rank, jnp.where(is_included, rank, dimension)).draw_precision,
    )
    location = pseudo_prior_norm * jnp.sqrt(dimension / rank)
    precision, offset = mixtures.draw_precisions(stream, conditionals, is_included, norm, location)
    return precision, offset + (rank - dimension) / 2 * jnp.log(precision)


def compute_log_group_slab(
    slab: mixtures.ScaleMixture,
    lead_indices: Int[Array, " p"],
    ranks: Float[Array, " p"],
    indices: Int[Array, " slot"],
    values: Float[Array, "*batch slot"],
) -> Float[Array, "*batch slot"]:
    """Return each group's log density, divided among its slots in proportion to `values**2`.

    With these shares, each slot has the same slope in log scale as a Gaussian of the group's ridge.
    """
    leads, rank = gather_with_fill(lead_indices, indices, -1), gather_with_fill(ranks, indices, 1)
    squared_norm = values**2 @ (leads[:, None] == leads).astype(values.dtype)
    slab = mixtures.gather_hyperparameters(slab, lambda x, fill: gather_with_fill(x, indices, fill))
    log_density = SphericalSlab(slab, rank, rank).log_density(jnp.sqrt(squared_norm))
    share = jnp.where(squared_norm > 0, values**2 / squared_norm, 1 / rank)
    return share * (log_density - (rank - 1) * LOG_SQRT_2PI)
