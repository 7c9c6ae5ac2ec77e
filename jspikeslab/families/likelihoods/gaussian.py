"""Linear regression: `y ~ N(eta, sigma^2 / weight)`, optionally right-censored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...data.response import GaussianResponse
from ..protocol import Family, Parameters, apply_light_tailed_slab

if TYPE_CHECKING:
    from jax import Array
    from numpyro.distributions import Distribution

    from ...data.dataset import Dataset
    from ...priors.spike_slab import SpikeSlab
    from ..augmentation import Augmentation

MIN_UNCENSORED_ROWS = 3  # with 1 the posterior is improper, and with 2 sigma has no mean


class Gaussian(GaussianResponse, Family):
    """The kernels sample this likelihood directly, so it has no latent variables."""

    def bind(self, parameters: Parameters) -> Family:
        return CensoredGaussian(parameters["censored"]) if "censored" in parameters else self

    def compute_mean(self, eta: np.ndarray, eta_variance: np.ndarray | float = 0.0) -> np.ndarray:
        return eta

    def compute_log_likelihood(
        self,
        y: np.ndarray,
        eta: np.ndarray,
        eta_variance: np.ndarray | float,
        noise_variance: np.ndarray,
    ) -> np.ndarray:
        variance = noise_variance + eta_variance
        return -0.5 * ((y - eta) ** 2 / variance + np.log(2 * np.pi * variance))

    def build_distribution(self, eta: Array, noise_variance: Array) -> Distribution:
        from numpyro.distributions import Normal

        return Normal(eta, noise_variance**0.5)

    def draw_response(self, key: Array, eta: Array, draw_noise: Callable[[], Array]) -> Array:
        return eta + draw_noise()

    def build_augmentation(self) -> Augmentation | None:
        return None


@dataclass(frozen=True, eq=False)
class CensoredGaussian(Gaussian):
    """Where `censored` is 1, y is a lower bound of the response."""

    censored: np.ndarray | float

    def compute_log_likelihood(
        self,
        y: np.ndarray,
        eta: np.ndarray,
        eta_variance: np.ndarray | float,
        noise_variance: np.ndarray,
    ) -> np.ndarray:
        from scipy.special import log_ndtr

        log_survival = log_ndtr((eta - y) / np.sqrt(noise_variance + eta_variance))
        log_density = super().compute_log_likelihood(y, eta, eta_variance, noise_variance)
        return np.where(self.censored, log_survival, log_density)

    def build_augmentation(self) -> Augmentation:
        from ..censoring import CensoringAugmentation

        assert not isinstance(self.censored, float)
        return CensoringAugmentation(self.censored)

    def apply_default_slab(self, prior: SpikeSlab) -> SpikeSlab:
        return apply_light_tailed_slab(prior)

    def check_propriety(self, dataset: Dataset, prior: SpikeSlab) -> None:
        observed = dataset.adjusted_y[dataset.row_inputs.censored == 0]
        distinct_count = len(np.unique(observed))
        if len(observed) < MIN_UNCENSORED_ROWS or distinct_count < 2:
            raise ValueError(
                f"censored must leave at least {MIN_UNCENSORED_ROWS} rows uncensored, with 2 "
                f"distinct values of y, got {len(observed)} of {dataset.n} rows with "
                f"{distinct_count}: sigma is not identified. Check that censored is True for the "
                "lower bounds, and not for the events."
            )


FAMILY = Gaussian()
