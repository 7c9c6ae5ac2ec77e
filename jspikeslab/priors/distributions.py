"""Coefficient and variance priors that NumPyro lacks, and utilities for any distribution."""

import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, constraints

from .models import ModelPrior, describe_value
from .validation import check_hyperparameter, check_hyperparameters, validate_positive_scalar

SCALE_COUNT = 6  # components of `Multiscale`


class Jeffreys(Distribution):
    """The improper, scale-invariant prior `1 / sigma^2` for the noise variance.

    Examples:
        >>> Jeffreys()
        Jeffreys()
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.positive

    def __init__(self) -> None:
        super().__init__(validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        raise NotImplementedError(
            "Jeffreys() is improper and cannot be sampled. To simulate from the prior, use a "
            "proper variance prior such as InverseGamma(2.0, 1.0)."
        )

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        return -jnp.log(value)

    def __repr__(self) -> str:
        return "Jeffreys()"


class GPrior(Distribution):
    """Zellner's slab: the included coefficients are jointly `N(0, g sigma^2 inv(X_xi' X_xi))`.

    It depends on X, so it can be fitted but implements neither `sample` nor `log_prob`.

    Examples:
        >>> GPrior(47)
        GPrior(47)
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real
    pytree_data_fields = ("g",)

    def __init__(self, g: ArrayLike) -> None:
        self.g = validate_positive_scalar("g", g)
        super().__init__(validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        raise NotImplementedError("GPrior depends on X and cannot be sampled. Use a Normal slab.")

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        raise NotImplementedError("GPrior depends on X and has no density. Use a Normal slab.")

    def __repr__(self) -> str:
        return f"GPrior({describe_value(self.g)})"


class Multiscale(Distribution):
    """An equal mixture of six rescaled copies of `base`, for effects of unknown magnitude.

    The six factors are spaced geometrically from `min_scale` to 1.

    Args:
        base: A continuous distribution on the reals.
        min_scale: The smallest factor, in (0, 1].

    Examples:
        >>> Multiscale(dist.Cauchy(0.0, 1.0), 0.01)
        Multiscale(Cauchy(0, 1), 0.01)
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real
    pytree_data_fields = ("base", "min_scale")

    def __init__(self, base: Distribution, min_scale: ArrayLike) -> None:
        if getattr(base, "support", None) is not constraints.real or isinstance(base, GPrior):
            raise ValueError(f"base must be a NumPyro distribution on the reals, got {base!r}.")
        check_hyperparameters("Multiscale base", unwrap_distribution(base))
        self.base, self.min_scale = base, validate_positive_scalar("min_scale", min_scale)
        check_hyperparameter("min_scale", min_scale, lambda scale: scale <= 1, "in (0, 1]")
        super().__init__(base.batch_shape, validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        base_key, scale_key = jax.random.split(key)
        draws = self.base.sample(base_key, sample_shape)
        log_scales = compute_log_scales(self.min_scale)
        return draws * jnp.exp(jax.random.choice(scale_key, log_scales, jnp.shape(draws)))

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), self.batch_shape))
        terms = compute_log_scale_terms(self.base.log_prob, self.min_scale, value)
        return jax.nn.logsumexp(terms, axis=0)

    def __repr__(self) -> str:
        return f"Multiscale({describe_distribution(self.base)}, {describe_value(self.min_scale)})"


def compute_log_scales(min_scale: ArrayLike) -> Float[Array, " scale"]:
    """Return the logarithms of the factors of a `Multiscale` distribution."""
    log_min_scale = jnp.log(min_scale)
    return log_min_scale * np.linspace(1, 0, SCALE_COUNT, dtype=log_min_scale.dtype)


def compute_log_scale_terms(
    log_base_density: Callable[[Array], Array], min_scale: ArrayLike, value: Float[Array, "..."]
) -> Float[Array, "scale ..."]:
    """Return the log joint density of each factor of a `Multiscale` distribution and `value`."""
    log_scales = compute_log_scales(min_scale).reshape(-1, *[1] * value.ndim)
    return log_base_density(value * jnp.exp(-log_scales)) - log_scales - math.log(SCALE_COUNT)


def is_dirac(distribution: Distribution) -> bool:
    """Return whether `distribution` is a point mass."""
    return isinstance(unwrap_distribution(distribution), dist.Delta)


def unwrap_distribution(distribution: Distribution) -> Distribution:
    """Return `distribution` without the wrappers that `expand` and `to_event` add."""
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    return distribution


def compute_log_density(distribution: Distribution, value: ArrayLike) -> Array:
    """Return the log density, with `-inf` outside the support, where NumPyro's is arbitrary."""
    is_in_support = distribution.support(value)
    feasible_value = jnp.where(is_in_support, value, distribution.support.feasible_like(value))
    log_prob = distribution.log_prob(feasible_value)
    return jnp.where(is_in_support & ~jnp.isnan(log_prob), log_prob, -jnp.inf)


def describe_distribution(distribution: Distribution) -> str:
    """Return a one-line description, such as `Cauchy(0, 1)`."""
    if isinstance(distribution, ModelPrior | Jeffreys | GPrior | Multiscale):
        return repr(distribution)
    distribution = unwrap_distribution(distribution)
    names = [name for name in distribution.arg_constraints if name in vars(distribution)]
    if is_dirac(distribution):
        names = ["v"]
    arguments = ", ".join(describe_value(getattr(distribution, name)) for name in names)
    return f"{type(distribution).__name__}({arguments})"
