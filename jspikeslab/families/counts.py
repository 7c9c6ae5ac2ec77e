"""Binomial and negative binomial counts as a weighted Gaussian regression.

Both likelihoods are `sigmoid(psi)^successes * sigmoid(-psi)^failures` in the log odds psi, which is
Gaussian given `omega ~ PG(successes + failures, psi)`. If either number is much the larger, omega
far exceeds the row's information, by 1000 times for a count of 1e5 with dispersion 5, and a chain
mixes that much more slowly. Such a row has other latent variables: given a gamma variate, its
smaller number is a Poisson count, whose likelihood is the mixture of `gumbel_mixture`. The choice
does not depend on psi, so either one preserves the posterior.

As in `logistic`, the variates and the logarithms of each row are computed in float32, from
differences that are taken in the kernel's precision.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core.control_flow import compute_if
from ..core.pytrees import register_pytree
from ..core.random_stream import GAMMA_UINT32_COUNT, RandomStream, Seed
from ..data.design_matrix import DesignMatrix
from . import gumbel_mixture, polya_gamma_series, shape_parameter
from .augmentation import Draw, compute_linear_predictor
from .shape_parameter import compute_stirling_error

DISPERSION_BOUNDS = (1e-3, 1e12)
ROW_UINT32_COUNT = (
    polya_gamma_series.TERM_COUNT * GAMMA_UINT32_COUNT + polya_gamma_series.RANDOM_UINT32_COUNT + 1
)


class WorkingData(NamedTuple):
    """The Gaussian observation of the linear predictor that replaces each count."""

    response: Float[Array, " n"]
    precision: Float[Array, " n"]

    def apply(self, design: DesignMatrix) -> DesignMatrix:
        """Return the regression of these observations on the columns of `design`."""
        sqrt_weight = design.sqrt_weight * jnp.sqrt(self.precision)
        return replace(design, sqrt_weight=sqrt_weight, response=self.response, is_centered=False)


def init_working_data(successes: Float[Array, " n"], failures: Float[Array, " n"]) -> WorkingData:
    """Return the empirical log odds and their precision."""
    successes, failures = successes + 0.5, failures + 0.5
    return WorkingData(jnp.log(successes / failures), 1 / (1 / successes + 1 / failures))


def draw_working_data(
    seed: Seed, successes: Float[Array, " n"], failures: Float[Array, " n"], psi: Float[Array, " n"]
) -> WorkingData:
    """Draw the latent variables given the log odds `psi`."""
    stream = RandomStream(seed, ROW_UINT32_COUNT * len(psi), jnp.float32)
    total, tilt = (successes + failures).astype(jnp.float32), psi.astype(jnp.float32)
    gammas = stream.draw_gamma(total, (polya_gamma_series.TERM_COUNT, len(psi)))
    omega = polya_gamma_series.draw_polya_gamma_series(stream, gammas, total, tilt).astype(
        psi.dtype
    )
    working = WorkingData((successes - failures) / (2 * omega), omega)

    count = jnp.minimum(successes, failures).astype(jnp.float32)
    sign = jnp.where(successes <= failures, 1, -1)
    empirical_log_odds = init_working_data(count, total - count).response
    mean_omega = total * polya_gamma_series.compute_unit_mean(empirical_log_odds)
    mixture_precision = (1 + gumbel_mixture.CURVATURE_RATIO) * (count + 1)
    uses_mixture = mean_omega > mixture_precision + gumbel_mixture.MIN_PRECISION
    uniform = stream.draw_uniform(psi.shape)

    def draw_mixture() -> WorkingData:
        log_rate = jnp.log(gammas[0]) + jax.nn.log_sigmoid(sign * tilt)
        residual, precision = gumbel_mixture.draw_component(uniform, count, log_rate)
        return WorkingData(
            jnp.where(uses_mixture, psi + sign * residual, working.response),
            jnp.where(uses_mixture, precision, omega),
        )

    return compute_if(uses_mixture.any(), draw_mixture, working)


def compute_log_likelihood_ratio(
    successes: Float[np.ndarray | Array, " n"],
    failures: Float[np.ndarray | Array, "..."],
    excess: Float[Array, "..."],
) -> Float[Array, "*batch n"]:
    """Return the log likelihood minus its supremum over psi, without cancellation.

    `excess` is psi minus `log(successes / failures)`, in which a 0 counts as 1.
    """
    count = jnp.minimum(successes, failures).astype(jnp.float32)
    total = jnp.asarray(successes + failures, jnp.float32)
    excess = jnp.where(successes <= failures, excess, -excess).astype(jnp.float32)
    increment = jnp.where(count > 0, count * jnp.expm1(excess), jnp.exp(excess))
    return count * excess - total * jnp.log1p(increment / total)


def _compute_log_count(counts: Float[np.ndarray | Array, " n"]) -> Float[Array, " n"]:
    return jnp.log(jnp.maximum(counts, 1))


def _sum_rows(values: Float[Array, "*batch n"], design: DesignMatrix) -> Float[Array, "*batch"]:
    return jnp.where(design.sqrt_weight > 0, values, 0).sum(-1, dtype=design.dtype)


@register_pytree
@dataclass(frozen=True)
class TrialsAugmentation:
    """The `Augmentation` for a number of successes in `trials`."""

    trials: Float[np.ndarray | Array, " n"]

    has_noise_variance = False

    def compute_log_likelihood(
        self, eta: Float[Array, "*batch n"], latent: WorkingData, design: DesignMatrix
    ) -> Float[Array, "*batch"]:
        successes, failures = self._get_counts(design)
        excess = eta - (_compute_log_count(successes) - _compute_log_count(failures))
        return _sum_rows(compute_log_likelihood_ratio(successes, failures, excess), design)

    def get_extras(self, latent: WorkingData) -> dict[str, Array]:
        return {}

    def init(self, design: DesignMatrix) -> WorkingData:
        return init_working_data(*self._get_counts(design))

    def condition_design(self, latent: WorkingData, design: DesignMatrix) -> DesignMatrix:
        return latent.apply(design)

    def update(
        self,
        key: Array,
        latent: WorkingData,
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> WorkingData:
        assert draw.intercept is not None
        eta = draw.intercept + compute_linear_predictor(design, draw, has_continuous_spike)
        return draw_working_data(jax.random.key_data(key), *self._get_counts(design), eta)

    def _get_counts(self, design: DesignMatrix) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        successes = jnp.asarray(design.response)
        return successes, self.trials - successes


class DispersionState(NamedTuple):
    """The latent variables of a negative binomial response."""

    working: WorkingData
    dispersion: Float[Array, ""]


@register_pytree
@dataclass(frozen=True)
class NegativeBinomialAugmentation:
    """The `Augmentation` for y successes before r failures, with log odds `eta - log r`.

    The prior of the dispersion is `1 / sqrt(r) ~ Exponential(1)`, within `DISPERSION_BOUNDS`.
    """

    has_noise_variance = False

    def compute_log_likelihood(
        self, eta: Float[Array, "*batch n"], latent: DispersionState, design: DesignMatrix
    ) -> Float[Array, "*batch"]:
        y, r = design.response, latent.dispersion
        return _sum_rows(compute_log_likelihood_ratio(y, r, eta - _compute_log_count(y)), design)

    def get_extras(self, latent: DispersionState) -> dict[str, Array]:
        return {"dispersion": latent.dispersion}

    def init(self, design: DesignMatrix) -> DispersionState:
        y = jnp.asarray(design.response)
        working = init_working_data(y, jnp.full_like(y, 0.5))  # log(y + 0.5)
        return DispersionState(working, jnp.ones((), y.dtype))

    def condition_design(self, latent: DispersionState, design: DesignMatrix) -> DesignMatrix:
        return latent.working.apply(design)

    def update(
        self,
        key: Array,
        latent: DispersionState,
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> DispersionState:
        assert draw.intercept is not None
        eta = draw.intercept + compute_linear_predictor(design, draw, has_continuous_spike)
        y, uint32_count = jnp.asarray(design.response), shape_parameter.RANDOM_UINT32_COUNT + 2
        stream = RandomStream(jax.random.key_data(key), uint32_count, y.dtype)

        def compute_log_density(grid: Float[Array, " grid"]) -> Float[Array, " grid"]:
            r, counts = grid[:, None].astype(jnp.float32), y.astype(jnp.float32)
            log_likelihood = compute_log_likelihood_ratio(counts, r, eta - _compute_log_count(y))
            log_likelihood += compute_stirling_error(counts + r) - compute_stirling_error(r)
            log_prior = -jnp.log(grid) / 2 - grid**-0.5
            return _sum_rows(log_likelihood - jnp.log1p(counts / r) / 2, design) + log_prior

        r = shape_parameter.update_parameter(
            stream, latent.dispersion, compute_log_density, DISPERSION_BOUNDS, design.dof
        )
        working = draw_working_data(stream.draw_seed(), y, jnp.full_like(y, r), eta - jnp.log(r))
        return DispersionState(working._replace(response=working.response + jnp.log(r)), r)
