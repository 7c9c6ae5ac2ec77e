"""Counts with mean `mu = exp(eta)` and variance `mu + mu^2 / dispersion`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...data.arrays import ArrayOrPandas
from ...data.response import Response, encode_counts, is_count
from ..protocol import Family, Parameters, apply_light_tailed_slab
from ..quadrature import integrate_log_odds

if TYPE_CHECKING:
    from jax import Array
    from numpyro.distributions import Distribution

    from ...priors.spike_slab import SpikeSlab
    from ..augmentation import Augmentation

MAX_POISSON_RATE = 1e18  # NumPy's limit
MAX_SIMULATED_POISSON_RATE = 1e4  # above it, JAX's sampler loses accuracy in float32


@dataclass(frozen=True, eq=False)
class NegativeBinomial(Family):
    """A Poisson count whose mean has a gamma-distributed factor. A large dispersion is Poisson."""

    dispersion: np.ndarray | float = np.nan

    name = "negative_binomial"
    has_noise_variance = False
    is_gaussian = False
    row_input_names = ("offset",)
    parameter_names = ("dispersion",)
    cluster_prior_df = 1e6  # half-normal: under a heavier tail, a new cluster's mean is infinite

    def bind(self, parameters: Parameters) -> Family:
        return NegativeBinomial(parameters.get("dispersion", self.dispersion))

    def encode_response(self, vector: ArrayOrPandas, display_name: str) -> Response:
        return encode_counts(vector, display_name)

    def encode_batch(self, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return ys, np.asarray(is_count(ys).all(axis=1))

    def compute_mean(self, eta: np.ndarray, eta_variance: np.ndarray | float = 0.0) -> np.ndarray:
        return np.exp(eta + eta_variance / 2)

    def compute_log_likelihood(
        self,
        y: np.ndarray,
        eta: np.ndarray,
        eta_variance: np.ndarray | float,
        noise_variance: np.ndarray,
    ) -> np.ndarray:
        from scipy.special import betaln

        r = self.dispersion
        log_coefficient = -betaln(r, y + 1) - np.log(y + r)
        return log_coefficient + integrate_log_odds(y, r, eta - np.log(r), eta_variance)

    def draw_predictive(
        self, generator: np.random.Generator, eta: np.ndarray, noise_variance: np.ndarray
    ) -> np.ndarray:
        rate = generator.gamma(self.dispersion, np.exp(eta) / self.dispersion)
        return generator.poisson(np.minimum(rate, MAX_POISSON_RATE))

    def build_distribution(self, eta: Array, noise_variance: Array) -> Distribution:
        import jax.numpy as jnp
        from numpyro.distributions import NegativeBinomial2

        return NegativeBinomial2(jnp.exp(eta), self.dispersion)

    def draw_response(self, key: Array, eta: Array, draw_noise: Callable[[], Array]) -> Array:
        import jax.numpy as jnp
        from jax import random

        gamma_key, poisson_key, normal_key = random.split(key, 3)
        factor = random.gamma(gamma_key, self.dispersion, eta.shape, eta.dtype) / self.dispersion
        rate = jnp.exp(eta) * factor
        counts = random.poisson(poisson_key, jnp.minimum(rate, MAX_SIMULATED_POISSON_RATE))
        # The Cornish-Fisher expansion, with the Poisson distribution's skewness.
        normal = random.normal(normal_key, eta.shape, eta.dtype)
        large_counts = jnp.round(rate + jnp.sqrt(rate) * normal + (normal**2 - 1) / 6)
        return jnp.where(rate < MAX_SIMULATED_POISSON_RATE, counts.astype(eta.dtype), large_counts)

    def build_augmentation(self) -> Augmentation:
        from ..counts import NegativeBinomialAugmentation

        return NegativeBinomialAugmentation()

    def apply_default_slab(self, prior: SpikeSlab) -> SpikeSlab:
        return apply_light_tailed_slab(prior)


FAMILY = NegativeBinomial()
