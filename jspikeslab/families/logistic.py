"""A binary response as a weighted Gaussian regression (Polson, Scott and Windle, 2013).

Given `omega_i ~ PG(1, eta_i)`, the likelihood of the linear predictor eta is that of the response
`(y_i - 1/2) / omega_i` with noise variance `1 / omega_i`.

The variates and the terms of the log likelihood are computed in float32, whose logarithms a CPU
vectorises. Their error of about 1e-7 is far below any Monte Carlo error.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core.pytrees import register_pytree
from ..data.design_matrix import DesignMatrix
from .augmentation import Draw, compute_linear_predictor
from .polya_gamma import draw_polya_gamma


@register_pytree
@dataclass(frozen=True)
class LogisticAugmentation:
    """The `Augmentation` for a response of 0 or 1. The latent variable is omega."""

    has_noise_variance = False

    def compute_log_likelihood(
        self, eta: Float[Array, "*batch n"], latent: Float[Array, " n"], design: DesignMatrix
    ) -> Float[Array, "*batch"]:
        margin = ((2 * design.response - 1) * eta).astype(jnp.float32)
        # `log_sigmoid` calls `log1p`, which is 3 times slower, and only absolute errors matter.
        log_probability = jnp.minimum(margin, 0) - jnp.log(1 + jnp.exp(-jnp.abs(margin)))
        return (log_probability * design.sqrt_weight).sum(-1)

    def get_extras(self, latent: Float[np.ndarray | Array, " n"]) -> dict[str, Array]:
        return {}

    def init(self, design: DesignMatrix) -> Float[Array, " n"]:
        return jnp.full_like(design.response, 1 / 4)  # the mean of PG(1, 0)

    def condition_design(
        self, latent: Float[np.ndarray | Array, " n"], design: DesignMatrix
    ) -> DesignMatrix:
        return replace(
            design,
            sqrt_weight=design.sqrt_weight * latent**0.5,
            response=(design.response - 0.5) / latent,
            is_centered=False,
        )

    def update(
        self,
        key: Array,
        latent: Float[np.ndarray | Array, " n"],
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> Float[Array, " n"]:
        assert draw.intercept is not None
        predictor = compute_linear_predictor(design, draw, has_continuous_spike)
        eta = (draw.intercept + predictor).astype(jnp.float32)
        return draw_polya_gamma(jax.random.key_data(key), eta).astype(design.dtype)
