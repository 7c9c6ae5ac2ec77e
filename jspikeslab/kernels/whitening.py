"""The exact reduction of a Gaussian spike to a Dirac spike.

With a spike N(0, t0^2) and a slab N(0, t1^2), beta is the sum of a dense component N(0, t0^2) and a
sparse component N(0, t1^2 - t0^2). Integrating out the dense component leaves noise of covariance
`sigma^2 (I + X t0^2 X')`, which whitening X and y transforms to `sigma^2 I`.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core.random_stream import RandomStream
from ..core.tracing import get_array_namespace
from ..data.design_matrix import DesignMatrix


class DenseComponent(NamedTuple):
    """The parameters of the dense component's conditional distribution."""

    scale: Float[Array, " p"]  # t0
    whitening_matrix: Float[Array, "n n"]

    def draw_coefficients(
        self,
        stream: RandomStream,
        design: DesignMatrix,
        residual: Float[Array, " n"],
        sigma: Float[Array, ""],
    ) -> tuple[Float[Array, " p"], Float[Array, " p"]]:
        """Return a draw and the mean of the dense component, given the sparse one's `residual`."""
        prior_draw = sigma * self.scale * stream.draw_normal(self.scale.shape)
        noise = sigma * self.whitening_matrix @ stream.draw_normal(residual.shape)
        residuals = jnp.stack([residual - prior_draw @ design.columns - noise, residual])
        correction, mean = self.scale**2 * (residuals @ design.columns.T)
        return prior_draw + correction, mean


def whiten_design(
    design: DesignMatrix, spike_scale: Float[np.ndarray | Array, "..."]
) -> tuple[DesignMatrix, DenseComponent]:
    """Return the sparse component's design and the dense component.

    `spike_scale` is t0, as a scalar or by column. `design.columns` and `design.response` may have a
    leading batch axis.
    """
    xp = get_array_namespace(design, spike_scale)
    columns = replace(design, columns=xp.asarray(design.columns)).get_all_weighted_columns()
    scale = xp.multiply(spike_scale, design.inverse_scale > 0)
    scaled_columns = columns * scale[:, None]
    covariance = xp.eye(columns.shape[-1], dtype=design.dtype) + scaled_columns.mT @ scaled_columns
    whitening_matrix = xp.linalg.inv(xp.linalg.cholesky(covariance))
    whitened_design = replace(
        design,
        columns=columns @ whitening_matrix.mT,
        center=xp.zeros_like(design.center),
        inverse_scale=xp.ones_like(design.center),
        sqrt_weight=xp.ones_like(design.sqrt_weight),
        response=(whitening_matrix @ design.get_weighted_response()[..., None])[..., 0],
    )
    return whitened_design, DenseComponent(scale, whitening_matrix)
