"""A probit family in one file. `test_families.py` adds this directory to the built-in ones."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import special
from scipy.stats import norm

from jspikeslab.core.pytrees import register_pytree
from jspikeslab.families.augmentation import compute_linear_predictor
from jspikeslab.families.likelihoods.binomial import Binomial


@register_pytree
@dataclass(frozen=True)
class ProbitAugmentation:
    """Albert and Chib's latent response, N(eta, 1), which is positive if and only if y is 1."""

    has_noise_variance = False

    def compute_log_likelihood(self, eta, latent, design):
        return special.log_ndtr((2 * design.response - 1) * eta) @ design.sqrt_weight

    def get_extras(self, latent):
        return {}

    def init(self, design):
        return jnp.asarray(design.response) - 0.5

    def condition_design(self, latent, design):
        return replace(design, response=latent, is_centered=False)

    def update(self, key, latent, design, draw, has_continuous_spike):
        eta = draw.intercept + compute_linear_predictor(design, draw, has_continuous_spike)
        sign = 2 * design.response - 1
        uniform = 1 - jax.random.uniform(key, eta.shape, eta.dtype)
        return eta - sign * special.ndtri(uniform * special.ndtr(sign * eta))


class Probit(Binomial):
    name = "probit"
    row_input_names = ("offset",)

    def compute_mean(self, eta, eta_variance=0.0):
        return norm.cdf(eta / np.sqrt(1 + eta_variance))

    def compute_log_likelihood(self, y, eta, eta_variance, noise_variance):
        return norm.logcdf((2 * y - 1) * eta / np.sqrt(1 + eta_variance))

    def build_distribution(self, eta, noise_variance):
        return dist.BernoulliProbs(special.ndtr(eta))

    def draw_response(self, key, eta, draw_noise):
        return (eta + jax.random.normal(key, eta.shape, eta.dtype) > 0).astype(eta.dtype)

    def build_augmentation(self):
        return ProbitAugmentation()


FAMILY = Probit()
