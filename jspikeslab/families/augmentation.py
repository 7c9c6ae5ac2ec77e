"""Data augmentation: latent variables, given which the data are a weighted Gaussian regression."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from ..data.design_matrix import DesignMatrix


class Draw(NamedTuple):
    """An unweighted posterior draw, for the standardised columns. Arrays may have leading axes."""

    active_indices: Int[Array, "*draw capacity"]  # padded with p
    beta: Float[Array, "*draw coef"]  # by slot under a Dirac spike, otherwise by column
    sigma2: Float[Array, " *draw"]
    # None without an augmentation: given sigma, it is then independent of the other parameters.
    intercept: Float[Array, " *draw"] | None = None
    # Further parameters by name, such as "dispersion", in the units of the data.
    extras: Mapping[str, Float[Array, "..."]] = {}


@runtime_checkable
class Augmentation(Protocol):
    """A pytree that initialises, conditions on and updates the latent variables."""

    @property
    def has_noise_variance(self) -> bool:
        """Whether sigma is a parameter. If not, it is 1."""

    def compute_log_likelihood(
        self, eta: Float[Array, "*batch n"], latent: PyTree, design: DesignMatrix
    ) -> Float[Array, "*batch"]:
        """Return the log likelihood of linear predictors, which exclude any offset.

        It is conditional on `get_extras(latent)`, with the other latent variables integrated out.
        Only the scale move calls it, and only if `has_noise_variance` is false.
        """

    def get_extras(self, latent: PyTree) -> dict[str, Float[Array, "..."]]:
        """Return the parameters in `latent` whose draws the result retains, by name."""

    def init(self, design: DesignMatrix) -> PyTree:
        """Return the initial latent variables."""

    def condition_design(self, latent: PyTree, design: DesignMatrix) -> DesignMatrix:
        """Return the Gaussian regression given `latent`, with `is_centered=False`."""

    def update(
        self,
        key: Array,
        latent: PyTree,
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> PyTree:
        """Return new latent variables given the parameters in `draw`."""


def compute_linear_predictor(
    design: DesignMatrix, draw: Draw, has_continuous_spike: bool
) -> Float[Array, " n"]:
    """Return the unweighted `X @ beta` of one draw, without the intercept."""
    indices = jnp.arange(design.p) if has_continuous_spike else draw.active_indices
    return draw.beta @ design.get_standardized_columns(indices)
