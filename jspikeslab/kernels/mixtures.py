"""Scale mixtures of normals: slabs that are Gaussian given a latent precision L.

The precision of an excluded variable has no effect on the posterior, so it may be drawn from any
pseudo-prior q if the variable's odds are multiplied by `prior(L) / q(L)`. Here q is the conditional
distribution of L given an estimate of the coefficient, the pseudo-prior location. The odds then
depend little on the draw, and the process mixes almost as if L had been integrated out.

Each hyperparameter is a scalar or has one entry for each column.
"""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int

from ..core.indexing import gather_with_fill
from ..core.random_stream import GAMMA_UINT32_COUNT, RandomStream
from ..priors.distributions import compute_log_scale_terms, compute_log_scales

# The weight of a component of q at location 0, which bounds the odds if the estimate is poor.
DEFENSIVE_WEIGHT = 0.02
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

Hyperparameter = Float[np.ndarray | Array, " *column"]
# Maps a value for each column, and a fill value for the padding index, to a subset of the values.
Gather = Callable[[Float[Array, " p"], float], Float[Array, " column"]]


@runtime_checkable
class ConditionalMixture(Protocol):
    """The methods of a slab that `draw_precisions` calls."""

    def log_density(self, value: Float[Array, "..."]) -> Float[Array, "..."]: ...

    def draw_precision(
        self, stream: RandomStream, value: Float[Array, " column"]
    ) -> Float[Array, " column"]: ...


class Normal(NamedTuple):
    scale: Hyperparameter

    @property
    def random_uint32_count(self) -> int:
        """The number of random values that `draw_precisions` consumes for each column."""
        return 0

    def log_density(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        return -jnp.log(self.scale) - LOG_SQRT_2PI - (value / self.scale) ** 2 / 2

    def draw_precision(
        self, stream: RandomStream, value: Float[Array, " column"]
    ) -> Float[Array, " column"]:
        """Return L, which is constant."""
        return jnp.broadcast_to(self.scale, value.shape) ** -2


class Cauchy(NamedTuple):
    scale: Hyperparameter

    @property
    def random_uint32_count(self) -> int:
        return 2

    def log_density(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        return jnp.log(self.scale / (math.pi * (self.scale**2 + value**2)))

    def draw_precision(
        self, stream: RandomStream, value: Float[Array, " column"]
    ) -> Float[Array, " column"]:
        """Draw L from its exponential distribution given the coefficient `value`."""
        return 2 * stream.draw_exponential(value.shape) / (self.scale**2 + value**2)


class StudentT(NamedTuple):
    scale: Hyperparameter
    df: Hyperparameter

    @property
    def random_uint32_count(self) -> int:
        return 1 + GAMMA_UINT32_COUNT

    def log_density(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        exponent, scaled_df = (self.df + 1) / 2, self.df * self.scale**2
        log_normalizer = gammaln(exponent) - gammaln(self.df / 2) - jnp.log(math.pi * scaled_df) / 2
        return log_normalizer - exponent * jnp.log1p(value**2 / scaled_df)

    def draw_precision(
        self, stream: RandomStream, value: Float[Array, " column"]
    ) -> Float[Array, " column"]:
        """Draw L from its gamma distribution given the coefficient `value`."""
        gamma = stream.draw_gamma((self.df + 1) / 2, value.shape)
        return 2 * gamma / (self.df * self.scale**2 + value**2)


class Laplace(NamedTuple):
    scale: Hyperparameter

    @property
    def random_uint32_count(self) -> int:
        return 3

    def log_density(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        return -jnp.log(2 * self.scale) - jnp.abs(value) / self.scale

    def draw_precision(
        self, stream: RandomStream, value: Float[Array, " column"]
    ) -> Float[Array, " column"]:
        """Draw L from its inverse Gaussian distribution given the coefficient `value`.

        The formulas use the variance 1 / L, so that they remain valid at `value == 0`.
        """
        inverse_mean = self.scale * jnp.abs(value)
        half_square = (self.scale * stream.draw_normal(value.shape)) ** 2 / 2
        variance = inverse_mean + half_square
        variance += jnp.sqrt(half_square * (half_square + 2 * inverse_mean))
        is_first_root = stream.draw_uniform(value.shape) * (variance + inverse_mean) <= variance
        return jnp.where(is_first_root, 1 / variance, variance / inverse_mean**2)


BaseMixture = Normal | Cauchy | StudentT | Laplace


class Multiscale(NamedTuple):
    """The kernel's form of `jspikeslab.Multiscale`."""

    base: BaseMixture
    min_scale: Float[np.ndarray | Array, ""]

    @property
    def random_uint32_count(self) -> int:
        return 1 + max(self.base.random_uint32_count, 1)

    def log_density(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        return jax.nn.logsumexp(self._compute_log_terms(value), axis=0)

    def draw_precision(
        self, stream: RandomStream, value: Float[Array, " column"]
    ) -> Float[Array, " column"]:
        """Draw the component given the coefficient `value`, and then L given both."""
        inverse_scale = self.draw_inverse_scale(stream, self._compute_log_terms(value))
        return self.base.draw_precision(stream, value * inverse_scale) * inverse_scale**2

    def draw_inverse_scale(
        self, stream: RandomStream, log_terms: Float[Array, "scale column"]
    ) -> Float[Array, " column"]:
        """Draw a component in proportion to `exp(log_terms)`, and return 1 over its factor."""
        weights = jax.nn.softmax(log_terms, axis=0)
        uniform = stream.draw_uniform(log_terms.shape[1:])
        component = sum(cumulative < uniform for cumulative in accumulate(weights[:-1]))
        return jnp.exp(-compute_log_scales(self.min_scale))[component]

    def _compute_log_terms(self, value: Float[Array, "..."]) -> Float[Array, "scale ..."]:
        value, *_ = jnp.broadcast_arrays(value, *self.base)
        return compute_log_scale_terms(self.base.log_density, self.min_scale, value)


ScaleMixture = BaseMixture | Multiscale


def gather_hyperparameters(slab: ScaleMixture, gather: Gather) -> ScaleMixture:
    """Return the slab of the columns that `gather` selects. Padding gets hyperparameters of 1."""
    return jax.tree.map(lambda values: gather(values, 1) if values.ndim else values, slab)


def scale_slab(slab: ScaleMixture, factor: Float[Array, ""]) -> ScaleMixture:
    """Return the distribution of `factor` times a draw of `slab`."""
    if isinstance(slab, Multiscale):
        return slab._replace(base=slab.base._replace(scale=factor * slab.base.scale))
    return slab._replace(scale=factor * slab.scale)


def compute_log_slab(
    slab: ScaleMixture, indices: Int[Array, " slot"], values: Float[Array, "*batch slot"]
) -> Float[Array, "*batch slot"]:
    """Return the slab's log density at `values`, for the columns `indices`."""
    slab = gather_hyperparameters(slab, lambda x, fill: gather_with_fill(x, indices, fill))
    return slab.log_density(values)


def draw_precisions(
    stream: RandomStream,
    slab: ConditionalMixture,
    is_included: Bool[Array, " column"],
    value: Float[Array, " column"],
    pseudo_prior_location: Float[Array, " column"],
) -> tuple[Float[Array, " column"], Float[Array, " column"]]:
    """Draw L given the coefficient `value` where `is_included`, and from q elsewhere.

    Return L and its term in the log odds, the log of `sqrt(L) * prior(L) / q(L)`.
    """
    if isinstance(slab, Normal):
        scale = jnp.broadcast_to(slab.scale, is_included.shape)
        return scale**-2, -jnp.log(scale)
    zero = jnp.zeros((), pseudo_prior_location.dtype)
    is_defensive = stream.draw_uniform(is_included.shape) < DEFENSIVE_WEIGHT
    pseudo_value = jnp.where(is_defensive, zero, pseudo_prior_location)
    precision = slab.draw_precision(stream, jnp.where(is_included, value, pseudo_value))

    def compute_log_tilt(location: Float[Array, "..."], weight: float) -> Float[Array, " column"]:
        log_normal = math.log(weight) - precision * location**2 / 2 - LOG_SQRT_2PI
        return log_normal - slab.log_density(location)

    return precision, -jnp.logaddexp(
        compute_log_tilt(pseudo_prior_location, 1 - DEFENSIVE_WEIGHT),
        compute_log_tilt(zero, DEFENSIVE_WEIGHT),
    )
