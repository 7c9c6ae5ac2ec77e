"""The data that kernels read: columns in their stored dtype, standardised on access."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from ..core.pytrees import STATIC, register_pytree
from ..core.tracing import get_array_namespace
from .cluster_design import ClusterDesign


@register_pytree
@dataclass(frozen=True)
class DesignMatrix:
    """A regression of `response` on `columns` with a flat intercept and known row weights.

    Rows of weight 0 and columns of inverse scale 0 are padding, which lets data sets of similar
    shapes share one compiled program. The methods are annotated for use in such a program. On the
    host they also accept and return NumPy arrays.
    """

    columns: Shaped[np.ndarray | Array, "*batch p n"]
    center: Float[np.ndarray | Array, " p"]
    inverse_scale: Float[np.ndarray | Array, " p"]
    # The noise in row i has standard deviation sigma / sqrt_weight[i].
    sqrt_weight: Float[np.ndarray | Array, " n"]
    response: Float[np.ndarray | Array, "*batch n"]  # unweighted
    dof: Float[np.ndarray | Array, ""]  # the number of observations, minus 1 for the intercept
    is_centered: bool = field(default=True, metadata=STATIC)  # whether the weighted means are 0
    clusters: ClusterDesign | None = None  # random intercepts, integrated out of weighted values

    @property
    def p(self) -> int:
        """The number of columns, including padding. It is also the padding index."""
        return self.columns.shape[-2]

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which kernels compute."""
        return self.response.dtype

    def get_standardized_columns(
        self, indices: Int[np.ndarray | Array, " *index"]
    ) -> Float[Array, "*index n"]:
        """Return the unweighted columns at `indices`, with zeros for the padding index."""
        xp = get_array_namespace(self, indices)
        columns, center, inverse_scale = (
            xp.asarray(values)[xp.minimum(indices, self.p - 1)]
            for values in (self.columns, self.center, self.inverse_scale)
        )
        return (columns - center[..., None]) * (inverse_scale * (indices < self.p))[..., None]

    def get_weighted_columns(
        self, indices: Int[np.ndarray | Array, " *index"]
    ) -> Float[Array, "*index n"]:
        """Return the standardised columns at `indices`, centred and weighted for least squares."""
        return self._center_and_weight(self.get_standardized_columns(indices))

    def get_all_weighted_columns(self) -> Float[Array, "*batch p n"]:
        """Return `get_weighted_columns` for every column. `columns` may have batch axes."""
        return self._center_and_weight(
            (self.columns - self.center[:, None]) * self.inverse_scale[:, None]
        )

    def get_weighted_response(self) -> Float[Array, "*batch n"]:
        """Return the response, centred and weighted for least squares."""
        return self._center_and_weight(self.response)

    def compute_weighted_predictor(self, beta: Float[Array, " p"]) -> Float[Array, " n"]:
        """Return `X @ beta`, centred and weighted for least squares."""
        return self._center_and_weight(beta @ self.get_standardized_columns(jnp.arange(self.p)))

    def compute_weighted_mean(
        self, values: Float[np.ndarray | Array, "*batch n"]
    ) -> Float[Array, " *batch"]:
        """Return the mean over rows, with weights `sqrt_weight**2`."""
        weight = self.sqrt_weight**2
        return values @ weight / weight.sum()

    def _center_and_weight(
        self, values: Float[np.ndarray | Array, "*batch n"]
    ) -> Float[Array, "*batch n"]:
        if self.clusters is not None:
            values = self.clusters.center_partially(values, self.sqrt_weight**2)
        elif not self.is_centered:
            values = values - self.compute_weighted_mean(values)[..., None]
        return values * self.sqrt_weight
