"""Prediction intervals from simulated responses, for counts and for Student's t noise."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from ..families.protocol import Family

SIMULATION_COUNT = 8000  # per row, at least; a tail probability of 0.05 has an error of 0.0024
MIN_TAIL_SIMULATIONS = 100
MAX_SIMULATION_COUNT = 10**6


@runtime_checkable
class PredictiveSampler(Protocol):
    """A `Family` that simulates new responses on the host."""

    def draw_predictive(
        self, generator: np.random.Generator, eta: np.ndarray, noise_variance: np.ndarray
    ) -> np.ndarray:
        """Return one response for each entry of `eta`."""


def simulate_intervals(
    family: Family,
    eta: np.ndarray,
    eta_variance: np.ndarray | float,
    noise_variance: np.ndarray,
    parameters: Mapping[str, np.ndarray],
    tail_probability: float,
) -> np.ndarray:
    """Return the (rows, 2) bounds for `eta`, (rows, draws), to which the other arrays broadcast.

    Every row starts from the same seed, so its interval does not depend on the other rows.
    """
    count = np.clip(MIN_TAIL_SIMULATIONS / tail_probability, SIMULATION_COUNT, MAX_SIMULATION_COUNT)
    normals = np.random.default_rng(0).standard_normal(
        (-(-int(count) // eta.shape[1]), eta.shape[1])
    )
    eta_std, bounds = np.broadcast_to(np.sqrt(eta_variance), eta.shape), np.empty((len(eta), 2))
    for row in range(len(eta)):
        sampler = family.bind(
            {name: np.broadcast_to(values, eta.shape)[row] for name, values in parameters.items()}
        )
        assert isinstance(sampler, PredictiveSampler)
        y = sampler.draw_predictive(
            np.random.default_rng(1), eta[row] + eta_std[row] * normals, noise_variance
        )
        levels = tail_probability, 1 - tail_probability
        bounds[row] = np.quantile(y, levels, method="inverted_cdf")
    return bounds
