"""A right-censored Gaussian response, completed by draws above its lower bounds."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float

from ..core.pytrees import register_pytree
from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from .augmentation import Draw, compute_linear_predictor

MAX_INVERTED_BOUND = 10.0  # the normal tail probability underflows in float32 not far above it


def invert_truncated_normal(
    uniform: Float[Array, " n"], bound: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Return the standard normal value whose tail probability is `uniform` times that of `bound`.

    Above `MAX_INVERTED_BOUND`, the distance from the bound has a relative error below 0.2%.
    """
    asymptote = jnp.sqrt(bound**2 - 2 * jnp.log(uniform) / (1 + bound**-2))
    return jnp.where(bound < MAX_INVERTED_BOUND, -ndtri(uniform * ndtr(-bound)), asymptote)


@register_pytree
@dataclass(frozen=True)
class CensoringAugmentation:
    """The `Augmentation` whose latent variable is the uncensored response."""

    censored: Float[np.ndarray | Array, " n"]

    has_noise_variance = True

    def compute_log_likelihood(
        self, eta: Float[Array, "*batch n"], latent: Float[Array, " n"], design: DesignMatrix
    ) -> Float[Array, "*batch"]:
        raise TypeError("The scale move requires has_noise_variance=False, got True.")

    def get_extras(self, latent: Float[Array, " n"]) -> dict[str, Array]:
        return {}

    def init(self, design: DesignMatrix) -> Float[Array, " n"]:
        return jnp.asarray(design.response)

    def condition_design(self, latent: Float[Array, " n"], design: DesignMatrix) -> DesignMatrix:
        return replace(design, response=latent, is_centered=False)

    def update(
        self,
        key: Array,
        latent: Float[Array, " n"],
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> Float[Array, " n"]:
        assert draw.intercept is not None
        eta = draw.intercept + compute_linear_predictor(design, draw, has_continuous_spike)
        std = jnp.sqrt(draw.sigma2) / jnp.where(design.sqrt_weight > 0, design.sqrt_weight, 1)
        uniform = RandomStream(jax.random.key_data(key), len(eta), jnp.float32).draw_uniform(
            eta.shape
        )
        noise = invert_truncated_normal(
            uniform, ((design.response - eta) / std).astype(jnp.float32)
        )
        return jnp.where(self.censored > 0, eta + std * noise, design.response)
