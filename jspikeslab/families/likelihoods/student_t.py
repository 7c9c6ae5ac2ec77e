"""Robust linear regression: `y = eta + sigma * noise`, with Student's t noise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..protocol import Family, Parameters
from ..quadrature import integrate_student_noise
from .gaussian import Gaussian

if TYPE_CHECKING:
    from jax import Array
    from numpyro.distributions import Distribution

    from ...data.dataset import Dataset
    from ...priors.spike_slab import SpikeSlab
    from ..augmentation import Augmentation

MIN_DF = 1.0


@dataclass(frozen=True, eq=False)
class StudentT(Gaussian):
    """Sigma is the scale of the noise, whose variance is `sigma^2 df / (df - 2)` for df > 2."""

    df: np.ndarray | float = np.nan

    name = "student_t"
    is_gaussian = False
    row_input_names = ("offset",)
    parameter_names = ("df",)

    def compute_robust_std(self, y: np.ndarray) -> np.ndarray:
        xp = y.__array_namespace__()
        return xp.median(xp.abs(y - xp.median(y)))

    def bind(self, parameters: Parameters) -> Family:
        return StudentT(parameters.get("df", self.df))

    def compute_log_likelihood(
        self,
        y: np.ndarray,
        eta: np.ndarray,
        eta_variance: np.ndarray | float,
        noise_variance: np.ndarray,
    ) -> np.ndarray:
        return integrate_student_noise(y - eta, self.df, noise_variance, eta_variance)

    def draw_predictive(
        self, generator: np.random.Generator, eta: np.ndarray, noise_variance: np.ndarray
    ) -> np.ndarray:
        return eta + np.sqrt(noise_variance) * generator.standard_t(self.df, eta.shape)

    def build_distribution(self, eta: Array, noise_variance: Array) -> Distribution:
        from numpyro.distributions import StudentT

        return StudentT(self.df, eta, noise_variance**0.5)

    def build_augmentation(self) -> Augmentation:
        from ..student_noise import StudentAugmentation

        return StudentAugmentation(MIN_DF)

    def requires_propriety_check(self, prior: SpikeSlab) -> bool:
        return True

    def check_propriety(self, dataset: Dataset, prior: SpikeSlab) -> None:
        """If m rows fit exactly, sigma collapses to 0 unless `df > (m - 1) / (n - m)`."""
        values, counts = np.unique(dataset.adjusted_y, return_counts=True)
        tie_count = counts.max()
        if tie_count - 1 >= MIN_DF * (dataset.n - tie_count):
            raise ValueError(
                f"family='student_t' requires that at most half of y be tied, got {tie_count} of "
                f"{dataset.n} values equal to {values[counts.argmax()]:g}. The posterior would be "
                "improper, with sigma = 0. Use the Gaussian family, or one for counts."
            )


FAMILY = StudentT()
