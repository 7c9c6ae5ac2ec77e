"""The interface that each likelihood implements."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from ..data.response import ResponseSpecification

if TYPE_CHECKING:  # predicting from a saved result must not import JAX
    from jax import Array
    from numpyro.distributions import Distribution

    from ..data.dataset import Dataset
    from ..priors.spike_slab import SpikeSlab
    from .augmentation import Augmentation

Parameters = Mapping[str, np.ndarray | float]


@runtime_checkable
class Family(ResponseSpecification, Protocol):
    """A likelihood that is a weighted Gaussian regression given latent variables.

    `eta` is the linear predictor. In a row with missing covariates it is normally distributed, with
    variance `eta_variance`; that is 0 in a complete row. Subclasses inherit the defaults below.
    """

    @property
    def cluster_prior_df(self) -> float:
        """The degrees of freedom of the half-Student-t prior of `cluster_sd / sigma`, of scale 1.

        Without a noise variance, a half-Cauchy prior gives an improper posterior if the clusters
        separate the response.
        """
        return 1.0 if self.has_noise_variance else 4.0

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The learned parameters of the likelihood besides sigma, as keys of `Draw.extras`."""
        return ()

    def compute_robust_std(self, y: np.ndarray) -> np.ndarray | None:
        """Return the spread of y for a likelihood that allows outliers, and otherwise None.

        It replaces the standard deviation as the scale of y's rounding errors.
        """
        return None

    def bind(self, parameters: Parameters) -> Family:
        """Return the likelihood with these values of its learned parameters and its row inputs.

        The values broadcast against `eta`. Entries for which it has no use are ignored.
        """
        return self

    def compute_mean(self, eta: np.ndarray, eta_variance: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the mean response. With `eta_variance` 0, this is the inverse link."""

    def compute_log_likelihood(
        self,
        y: np.ndarray,
        eta: np.ndarray,
        eta_variance: np.ndarray | float,
        noise_variance: np.ndarray,
    ) -> np.ndarray:
        """Return the log density of each `y`, with the normal error of `eta` integrated out."""

    def build_distribution(self, eta: Array, noise_variance: Array) -> Distribution:
        """Return the distribution of y, for the model of a NumPyro kernel."""

    def draw_response(self, key: Array, eta: Array, draw_noise: Callable[[], Array]) -> Array:
        """Simulate y in the dtype of `eta`. `draw_noise` draws the design's additive noise."""

    def build_augmentation(self) -> Augmentation | None:
        """Return the sampler of the latent variables, or None if it needs none."""

    def apply_default_slab(self, prior: SpikeSlab) -> SpikeSlab:
        """Return `prior` with this family's default slab, unless the user specified a slab."""
        return prior

    def requires_propriety_check(self, prior: SpikeSlab) -> bool:
        """Return whether some data sets would make the posterior under `prior` improper."""
        return False

    def check_propriety(self, dataset: Dataset, prior: SpikeSlab) -> None:
        """Raise ValueError if the posterior may be improper."""
        return


def apply_light_tailed_slab(prior: SpikeSlab) -> SpikeSlab:
    """Replace a default slab by StudentT(4), for a likelihood that may not decay along a direction.

    That happens with separated classes, and with a group whose counts are all 0 or whose rows are
    all censored. Under a Cauchy slab the posterior then has no mean, or is improper.
    """
    from numpyro.distributions import StudentT

    from ..priors.distributions import Multiscale

    if not prior.has_default_slab:
        return prior
    slab = StudentT(4.0, 0.0, 1.0)
    if isinstance(prior.slab, Multiscale):
        slab = Multiscale(slab, prior.slab.min_scale)
    return prior.replace_parts(slab=slab)
