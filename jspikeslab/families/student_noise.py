"""Student's t noise as Gaussian noise with a Gamma(df / 2, rate df / 2) precision in each row.

As in `logistic`, the variates and the logarithms of each row are computed in float32.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.pytrees import STATIC, register_pytree
from ..core.random_stream import GAMMA_UINT32_COUNT, RandomStream
from ..data.design_matrix import DesignMatrix
from . import shape_parameter
from .augmentation import Draw, compute_linear_predictor
from .shape_parameter import compute_stirling_error

DF_PRIOR_SHAPE, DF_PRIOR_RATE = 2.0, 0.1  # of a gamma distribution, truncated at `min_df`
INITIAL_DF = 4.0


class StudentState(NamedTuple):
    """The latent variables of Student's t noise."""

    precision: Float[Array, " n"]
    df: Float[Array, ""]


@register_pytree
@dataclass(frozen=True)
class StudentAugmentation:
    """The `Augmentation` for Student's t noise with unknown degrees of freedom."""

    min_df: float = field(metadata=STATIC)

    has_noise_variance = True

    def compute_log_likelihood(
        self, eta: Float[Array, "*batch n"], latent: StudentState, design: DesignMatrix
    ) -> Float[Array, "*batch"]:
        raise TypeError("The scale move requires has_noise_variance=False, got True.")

    def get_extras(self, latent: StudentState) -> dict[str, Array]:
        return {"df": latent.df}

    def init(self, design: DesignMatrix) -> StudentState:
        return StudentState(jnp.ones_like(design.response), jnp.array(INITIAL_DF, design.dtype))

    def condition_design(self, latent: StudentState, design: DesignMatrix) -> DesignMatrix:
        sqrt_weight = design.sqrt_weight * jnp.sqrt(latent.precision)
        return replace(design, sqrt_weight=sqrt_weight, is_centered=False)

    def update(
        self,
        key: Array,
        latent: StudentState,
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> StudentState:
        assert draw.intercept is not None
        eta = draw.intercept + compute_linear_predictor(design, draw, has_continuous_spike)
        squares = jnp.square((design.response - eta) * design.sqrt_weight) / draw.sigma2
        uint32_count = shape_parameter.RANDOM_UINT32_COUNT + GAMMA_UINT32_COUNT * len(eta)
        stream = RandomStream(jax.random.key_data(key), uint32_count, jnp.float32)

        def compute_log_density(df: Float[Array, " grid"]) -> Float[Array, " grid"]:
            log_constant = compute_stirling_error((df + 1) / 2) - compute_stirling_error(df / 2)
            log_constant += df / 2 * jnp.log1p(1 / df) - 0.5
            log_terms = jnp.log1p((squares / df[:, None]).astype(jnp.float32))
            log_kernel = -(df + 1) / 2 * log_terms.sum(1, dtype=df.dtype)
            log_prior = DF_PRIOR_SHAPE * jnp.log(df) - DF_PRIOR_RATE * df
            return (design.dof + 1) * log_constant + log_kernel + log_prior

        df = shape_parameter.update_parameter(
            stream, latent.df, compute_log_density, (self.min_df, jnp.inf), design.dof
        )
        gammas = stream.draw_gamma((df.astype(jnp.float32) + 1) / 2, eta.shape)
        return StudentState(2 * gammas / (df + squares), df)
