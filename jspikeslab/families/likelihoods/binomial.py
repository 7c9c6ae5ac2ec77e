"""Logistic regression: `y ~ Bernoulli(sigmoid(eta))`, or a binomial count of successes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ...data.arrays import FLOAT64_EPS, ArrayOrPandas, format_list
from ...data.columns import factorize_column, sort_levels
from ...data.response import Response, parse_numeric_vector
from ..protocol import Family, Parameters, apply_light_tailed_slab
from ..quadrature import integrate_log_odds

if TYPE_CHECKING:
    from jax import Array
    from numpyro.distributions import Distribution

    from ...data.dataset import Dataset
    from ...priors.spike_slab import SpikeSlab
    from ..augmentation import Augmentation

LOGISTIC_VARIANCE = 2.89  # of the normal distribution whose CDF is closest to the logistic CDF


class Binomial(Family):
    """A response with two classes, encoded as 0 and 1 in the order of their labels.

    Examples:
        >>> response = FAMILY.encode_response(np.array([7, 3, np.nan]), "y")
        >>> response.values.tolist(), response.labels
        ([1.0, 0.0, nan], (3.0, 7.0))
    """

    name = "binomial"
    has_noise_variance = False
    is_gaussian = False
    row_input_names: tuple[str, ...] = ("offset", "trials")

    def bind(self, parameters: Parameters) -> Family:
        return BinomialCounts(parameters["trials"]) if "trials" in parameters else self

    def encode_response(self, vector: ArrayOrPandas, display_name: str) -> Response:
        values, labels = _encode_binary_response(vector, display_name)
        return Response(values, FLOAT64_EPS, labels, display_name)

    def encode_batch(self, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_low, is_high = ys == ys.min(axis=1)[:, None], ys == ys.max(axis=1)[:, None]
        return is_high.astype(np.float64), (is_low | is_high).all(axis=1)

    def compute_mean(self, eta: np.ndarray, eta_variance: np.ndarray | float = 0.0) -> np.ndarray:
        from scipy.special import expit

        return expit(_attenuate_log_odds(eta, eta_variance))

    def compute_log_likelihood(
        self,
        y: np.ndarray,
        eta: np.ndarray,
        eta_variance: np.ndarray | float,
        noise_variance: np.ndarray,
    ) -> np.ndarray:
        return -np.logaddexp(0, _attenuate_log_odds(eta, eta_variance) * (1 - 2 * y))

    def build_distribution(self, eta: Array, noise_variance: Array) -> Distribution:
        from numpyro.distributions import BernoulliLogits

        return BernoulliLogits(eta)

    def draw_response(self, key: Array, eta: Array, draw_noise: Callable[[], Array]) -> Array:
        from jax import nn, random

        return (random.uniform(key, eta.shape, eta.dtype) < nn.sigmoid(eta)).astype(eta.dtype)

    def build_augmentation(self) -> Augmentation:
        from ..logistic import LogisticAugmentation

        return LogisticAugmentation()

    def apply_default_slab(self, prior: SpikeSlab) -> SpikeSlab:
        return apply_light_tailed_slab(prior)

    def requires_propriety_check(self, prior: SpikeSlab) -> bool:
        from ..separation import has_heavy_tails

        return has_heavy_tails(prior)

    def check_propriety(self, dataset: Dataset, prior: SpikeSlab) -> None:
        from ..separation import check_separation

        check_separation(dataset, prior)


@dataclass(frozen=True, eq=False)
class BinomialCounts(Binomial):
    """The number of successes in `trials`. The mean is that of one trial."""

    trials: np.ndarray | float

    def compute_mean(self, eta: np.ndarray, eta_variance: np.ndarray | float = 0.0) -> np.ndarray:
        return np.exp(integrate_log_odds(1.0, 0.0, eta, eta_variance))

    def compute_log_likelihood(
        self,
        y: np.ndarray,
        eta: np.ndarray,
        eta_variance: np.ndarray | float,
        noise_variance: np.ndarray,
    ) -> np.ndarray:
        from scipy.special import betaln

        log_coefficient = -betaln(y + 1, self.trials - y + 1) - np.log1p(self.trials)
        return log_coefficient + integrate_log_odds(y, self.trials - y, eta, eta_variance)

    def draw_predictive(
        self, generator: np.random.Generator, eta: np.ndarray, noise_variance: np.ndarray
    ) -> np.ndarray:
        return generator.binomial(np.asarray(self.trials, np.int64), self.compute_mean(eta))

    def build_distribution(self, eta: Array, noise_variance: Array) -> Distribution:
        from numpyro.distributions import BinomialLogits

        return BinomialLogits(eta, self.trials)

    def draw_response(self, key: Array, eta: Array, draw_noise: Callable[[], Array]) -> Array:
        from jax import nn, random

        return random.binomial(key, self.trials, nn.sigmoid(eta), dtype=eta.dtype)

    def build_augmentation(self) -> Augmentation:
        from ..counts import TrialsAugmentation

        assert not isinstance(self.trials, float)
        return TrialsAugmentation(self.trials)

    def check_propriety(self, dataset: Dataset, prior: SpikeSlab) -> None:
        """A row with both outcomes rules out separation, and the others are binary rows."""
        fraction = dataset.y / dataset.row_inputs.trials
        if np.isin(fraction, (0, 1)).all():
            super().check_propriety(replace(dataset, y=fraction), prior)


FAMILY = Binomial()


def _encode_binary_response(
    vector: ArrayOrPandas, name: str
) -> tuple[np.ndarray, tuple[Hashable, Hashable]]:
    if vector.dtype.kind in "biufV":
        values = parse_numeric_vector(vector, name)
        is_missing = np.isnan(values)
        labels = np.unique(values[~is_missing]).tolist()
        _check_two_classes(labels, name)
        return np.where(is_missing, np.nan, values == labels[1]), (labels[0], labels[1])
    codes, classes = factorize_column(vector, name)
    labels = sort_levels(vector, classes)
    _check_two_classes(labels, name)
    return np.where(codes < 0, np.nan, codes == classes.index(labels[1])), (labels[0], labels[1])


def _check_two_classes(labels: list[Hashable], name: str) -> None:
    if len(labels) == 1:
        raise ValueError(
            f"{name} is constant: it has only one class, {labels[0]!r}. "
            "A binomial response must have two classes."
        )
    if len(labels) != 2:
        raise ValueError(
            f"{name} has {len(labels)} classes ({format_list(labels)}), but a binomial response "
            "must have exactly two: 0 and 1, booleans, or two labels. For numbers of successes, "
            "pass trials."
        )


def _attenuate_log_odds(eta: np.ndarray, eta_variance: np.ndarray | float) -> np.ndarray:
    """Return the marginal log odds for a normal linear predictor, by the probit approximation.

    The absolute error of the probability is at most about 0.01.
    """
    return eta / np.sqrt(1 + eta_variance / LOGISTIC_VARIANCE)
