"""The generic spike-and-slab prior."""

import copy
from typing import ClassVar, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Array
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.distributions.transforms import IdentityTransform

from ..core.tracing import is_traced
from .distributions import (
    GPrior,
    Jeffreys,
    Multiscale,
    compute_log_density,
    describe_distribution,
    is_dirac,
    unwrap_distribution,
)
from .models import IIDBernoulli
from .validation import check_hyperparameter, check_hyperparameters, check_positive


class Parameters(NamedTuple):
    """The components of a value of `SpikeSlab`."""

    xi: Array
    beta: Array
    sigma2: Array


class _PackedConstraint(constraints.Constraint):
    """Vectors `[xi, beta, sigma2]`. Gradient samplers do not apply, because `xi` is discrete."""

    event_dim = 1

    def __call__(self, value: ArrayLike) -> Array:
        xi, beta, sigma2 = SpikeSlab.unpack(value)
        return ((xi == 0) | (xi == 1)).all(-1) & jnp.isfinite(beta).all(-1) & (sigma2 > 0)

    def feasible_like(self, prototype: ArrayLike) -> Array:
        return jnp.zeros_like(prototype).at[..., -1].set(1)

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, object]]]:
        return (), ((), {})


def _raise_gradient_error(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "NUTS, HMC and variational inference cannot handle a SpikeSlab site: its inclusion "
        "indicators are discrete, and they would miss a point mass at zero without any warning. "
        "Use jspikeslab.SpikeSlabGibbs, or HMCGibbs with jspikeslab.gibbs_block, which updates "
        "this site by Gibbs and leaves the others to NUTS."
    )


_forbid_gradient = jax.custom_jvp(lambda value: value)
_forbid_gradient.defjvp(_raise_gradient_error)


class _NonDifferentiableTransform(IdentityTransform):
    """Pass through the initial value of `HMCGibbs`, and raise for any gradient-based sampler."""

    domain = constraints.real_vector
    codomain = _PackedConstraint()
    log_abs_det_jacobian = _raise_gradient_error

    def __call__(self, value: ArrayLike) -> Array:
        # An infeasible value would fail NumPyro's validation before `_raise_gradient_error` runs.
        is_feasible = self.codomain(value)[..., None]
        return _forbid_gradient(jnp.where(is_feasible, value, self.codomain.feasible_like(value)))


biject_to.register(_PackedConstraint, lambda _: _NonDifferentiableTransform())


class SpikeSlab(Distribution):
    """The prior `sigma^2 ~ variance`, `xi ~ model`, `beta_j / sigma ~ slab if xi_j else spike`.

    The coefficients are those of columns centred and scaled to norm sqrt(n). A value is the vector
    `[xi, beta, sigma2]`, of length 2p + 1; `unpack` splits it. The restriction to models of full
    rank needs X, so the samplers apply it, while `sample` and `log_prob` do not.

    Args:
        model: Any distribution over inclusion vectors, such as `BetaBernoulli(p, 1, p)`.
        spike: `Delta(0.0)`, the default, or any continuous distribution on the reals.
        slab: Any continuous distribution on the reals, or `GPrior`. By default `Cauchy(0, 1)`,
            which a binomial fit replaces with `StudentT(4, 0, 1)`. The spike and the slab may have
            one hyperparameter for each column; a fit matches a pandas Series by label.
        variance: Any continuous positive distribution, or `Jeffreys()`, the default.
        scale_by_sigma: If false, the spike and the slab are the distributions of `beta_j` itself.
        slab_scale: Any proper positive distribution, as the hyperprior of one multiplier of the
            slab that all coefficients share. A fit returns it as `draws("slab_scale")`. It is not
            part of a value: `sample` integrates it out, and `log_prob` is unavailable.

    Examples:
        >>> prior = SpikeSlab(IIDBernoulli(4, 0.5), variance=dist.InverseGamma(2.0, 1.0))
        >>> xi, beta, sigma2 = prior.unpack(prior.sample(jax.random.key(0)))
        >>> bool(((beta != 0) == xi).all())
        True
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = _PackedConstraint()
    pytree_data_fields = ("model", "spike", "slab", "variance", "slab_scale")
    pytree_aux_fields = (
        "scale_by_sigma",
        "has_default_slab",
        "slab_is_centered",
        "is_gaussian_pair",
    )
    variance: Distribution = None  # the prior of sigma^2; overrides NumPyro's moment property

    def __init__(
        self,
        model: Distribution,
        spike: Distribution | None = None,
        slab: Distribution | None = None,
        variance: Distribution | None = None,
        *,
        scale_by_sigma: bool = True,
        slab_scale: Distribution | None = None,
    ) -> None:
        self.model, self.has_default_slab = _validate_model_prior(model), slab is None
        # NumPyro's validation of the defaults would compile several programs on a cold start.
        spike = dist.Delta(0.0, validate_args=False) if spike is None else spike
        slab = dist.Cauchy(0.0, 1.0, validate_args=False) if slab is None else slab
        self.spike = _validate_scalar_distribution("spike", spike, self.p)
        self.slab = _validate_scalar_distribution("slab", slab, self.p)
        self.variance = _validate_positive_prior(
            "variance", Jeffreys() if variance is None else variance
        )
        self.slab_scale = None if slab_scale is None else _validate_slab_scale(slab_scale)
        self.scale_by_sigma = bool(scale_by_sigma)
        self._check_combination()
        # These flags choose the kernel, and cannot be computed from traced values under `jit`.
        self.slab_is_centered = _is_centered(self.slab)
        self.is_gaussian_pair = _is_gaussian_pair(
            unwrap_distribution(self.spike), unwrap_distribution(self.slab)
        )
        super().__init__(event_shape=(2 * self.p + 1,), validate_args=False)

    def replace_parts(
        self, *, has_default_slab: bool = False, **parts: Distribution
    ) -> "SpikeSlab":
        """Return a copy with another `model`, `spike` or `slab`, which are not validated.

        With `has_default_slab`, a family may replace the new `slab` with its own default.
        """
        prior = copy.copy(self)
        for name, part in parts.items():
            setattr(prior, name, part)
        if "slab" in parts:
            prior.slab_is_centered, prior.has_default_slab = (
                _is_centered(prior.slab),
                has_default_slab,
            )
        if parts.keys() & {"spike", "slab"}:
            prior.is_gaussian_pair = _is_gaussian_pair(
                unwrap_distribution(prior.spike), unwrap_distribution(prior.slab)
            )
        return prior

    def _check_combination(self) -> None:
        if is_dirac(self.slab):
            raise ValueError(
                "slab must be continuous, such as Normal, got the point mass "
                f"{describe_distribution(self.slab)}."
            )
        if is_dirac(self.spike):
            check_hyperparameter(
                "A Delta spike's location", unwrap_distribution(self.spike).v, lambda v: v == 0, "0"
            )
        if len({*self.spike.batch_shape, *self.slab.batch_shape} - {1}) > 1:
            raise ValueError(
                "spike and slab must have hyperparameters for the same number of columns, got "
                f"{self.spike.batch_shape[0]} and {self.slab.batch_shape[0]}. "
                "Give one value, or one for each column."
            )
        if isinstance(self.spike, Jeffreys) or isinstance(self.slab, Jeffreys):
            raise ValueError(
                "spike and slab must be proper, got Jeffreys(), which is a variance prior."
            )
        if isinstance(self.spike, GPrior):
            raise ValueError(
                f"spike must not be a GPrior, got {self.spike!r}. "
                "Pass it as slab=, with a Delta(0.0) spike."
            )
        if isinstance(self.slab, GPrior) and not (is_dirac(self.spike) and self.scale_by_sigma):
            raise ValueError(
                "A GPrior slab requires a Delta(0.0) spike and scale_by_sigma=True, got "
                f"spike={describe_distribution(self.spike)} and "
                f"scale_by_sigma={self.scale_by_sigma}."
            )
        if isinstance(self.slab, GPrior) and self.slab_scale is not None:
            raise ValueError(
                "slab_scale must be None with a GPrior slab, got "
                f"{describe_distribution(self.slab_scale)}. Use a Normal slab, or a fixed g."
            )

    @property
    def p(self) -> int:
        """The number of variables in the model prior."""
        return self.model.event_shape[0]

    @staticmethod
    def unpack(value: ArrayLike) -> Parameters:
        """Split values of this distribution into `xi`, `beta` and `sigma2`."""
        packed = jnp.asarray(value)
        p = packed.shape[-1] // 2
        return Parameters(packed[..., :p], packed[..., p:-1], packed[..., -1])

    @staticmethod
    def pack(xi: ArrayLike, beta: ArrayLike, sigma2: ArrayLike) -> Array:
        """Join `xi`, `beta` and `sigma2` into a value of this distribution."""
        parts = [jnp.asarray(xi), jnp.asarray(beta), jnp.expand_dims(sigma2, -1)]
        return jnp.concatenate(parts, axis=-1, dtype=float)

    def unit(self, sigma2: ArrayLike) -> Array:
        """Return the factor that turns a draw of the spike or the slab into a coefficient."""
        return jnp.sqrt(sigma2) if self.scale_by_sigma else jnp.ones_like(sigma2)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, 4)
        xi = self.model.sample(keys[0], sample_shape)
        sigma2 = self.variance.sample(keys[1], sample_shape)
        spike = self.spike.expand((self.p,)).sample(keys[2], sample_shape)
        slab = self.slab.expand((self.p,)).sample(keys[3], sample_shape)
        if self.slab_scale is not None:
            slab *= self.slab_scale.sample(jax.random.fold_in(key, 4), (*sample_shape, 1))
        return self.pack(xi, jnp.where(xi, slab, spike) * self.unit(sigma2)[..., None], sigma2)

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        """Return the log density; under a Dirac spike, of the included coefficients alone."""
        if self.slab_scale is not None:
            raise NotImplementedError(
                "log_prob requires slab_scale=None, because a value does not contain the "
                f"multiplier, got slab_scale={describe_distribution(self.slab_scale)}. In a "
                "NumPyro model, sample the multiplier as its own site and build the slab from it."
            )
        xi, beta, sigma2 = self.unpack(value)
        unit = self.unit(sigma2)[..., None]
        slab = compute_log_density(self.slab, beta / unit) - jnp.log(unit)
        if is_dirac(self.spike):
            spike = jnp.where(beta == 0, 0.0, -jnp.inf)
        else:
            spike = compute_log_density(self.spike, beta / unit) - jnp.log(unit)
        log_density = jnp.where(xi == 1, slab, spike).sum(-1)
        log_model_prior = self.model.log_prob(xi.astype(jnp.int32))
        log_density += log_model_prior + compute_log_density(self.variance, sigma2)
        return jnp.where(self.support(value), log_density, -jnp.inf)

    def __repr__(self) -> str:
        parts = [
            f"{name}={describe_distribution(getattr(self, name))}"
            for name in SpikeSlab.pytree_data_fields
            if getattr(self, name) is not None
        ]
        scale_argument = "" if self.scale_by_sigma else ", scale_by_sigma=False"
        return f"SpikeSlab({', '.join(parts)}{scale_argument})"


def _is_centered(distribution: Distribution) -> bool:
    distribution = unwrap_distribution(distribution)
    if isinstance(distribution, Multiscale):
        return _is_centered(distribution.base)
    location = vars(distribution).get("loc", 1.0)
    return not is_traced(location) and not np.any(np.asarray(location))


def _is_gaussian_pair(spike: Distribution, slab: Distribution) -> bool:
    """Return whether both are zero-mean Gaussians, and the spike is known to be narrower."""
    if not all(type(part) is dist.Normal and _is_centered(part) for part in (spike, slab)):
        return False
    if is_traced(spike.scale, slab.scale):
        return False
    return bool(np.all(np.asarray(spike.scale) < np.asarray(slab.scale)))


def _check_distribution_type(component_name: str, distribution: object) -> None:
    if not isinstance(distribution, Distribution):
        raise TypeError(
            f"The {component_name} must be an instance of a NumPyro distribution, "
            f"got {distribution!r}."
        )


def _validate_model_prior(model: Distribution) -> Distribution:
    _check_distribution_type("model prior", model)
    shape = model.shape()
    if len(shape) != 1:
        raise ValueError(
            f"The model prior must be over inclusion vectors, got values of shape {shape}. "
            "Use a distribution over {0, 1}^p, such as IIDBernoulli(p, prob)."
        )
    if isinstance(unwrap_distribution(model), dist.BernoulliProbs | dist.BernoulliLogits):
        prob = unwrap_distribution(model).probs
        return IIDBernoulli(shape[0], prob if np.shape(prob) == shape else jnp.full(shape, prob))
    if not model.support.is_discrete:
        raise ValueError(
            f"The model prior must be discrete, got {describe_distribution(model)}. "
            "Use a distribution over {0, 1}^p, such as IIDBernoulli(p, prob)."
        )
    return model if model.event_shape else model.to_event(1)


def _validate_scalar_distribution(
    component_name: str, distribution: Distribution, p: int
) -> Distribution:
    _check_distribution_type(component_name, distribution)
    while isinstance(distribution, dist.Independent):
        distribution = distribution.base_dist
    if distribution.event_shape or len(distribution.batch_shape) > 1:
        raise ValueError(
            f"The {component_name} must be univariate, got values of shape {distribution.shape()}. "
            "Give hyperparameters that are scalars or have one entry for each column."
        )
    if distribution.batch_shape and 1 < distribution.batch_shape[0] < p:
        raise ValueError(
            f"The {component_name} must have hyperparameters for all p = {p} variables of the "
            f"model prior, got {distribution.batch_shape[0]}. "
            "Give one value, or one for each column."
        )
    if distribution.support.is_discrete:
        raise ValueError(
            f"The {component_name} must be continuous, got {describe_distribution(distribution)}. "
            "Only the spike may be a point mass, Delta(0.0)."
        )
    check_hyperparameters(component_name, unwrap_distribution(distribution))
    return distribution


def _validate_positive_prior(name: str, distribution: Distribution) -> Distribution:
    """Validate the prior of the positive scalar `name`, which may be a point mass."""
    _validate_scalar_distribution(f"{name} prior", distribution, 0)
    if distribution.batch_shape:
        raise ValueError(
            f"The {name} prior must have scalar arguments, got shape {distribution.batch_shape}."
        )
    if is_dirac(distribution):
        check_positive(f"A known {name}", unwrap_distribution(distribution).v)
        return distribution
    lower_bound = getattr(distribution.support, "lower_bound", -np.inf)
    if not is_traced(lower_bound) and lower_bound < 0:
        raise ValueError(
            f"The {name} prior must have no mass on negative values, got "
            f"{describe_distribution(distribution)}. Use a positive distribution, such as "
            "InverseGamma or LogNormal."
        )
    return distribution


def _validate_slab_scale(distribution: Distribution) -> Distribution:
    distribution = _validate_positive_prior("slab_scale", distribution)
    if isinstance(unwrap_distribution(distribution), Jeffreys | dist.ImproperUniform):
        raise ValueError(
            "The slab_scale prior must be proper, or the posterior is improper too, got "
            f"{describe_distribution(distribution)}. Use LogUniform(low, high)."
        )
    lower, upper = (
        getattr(distribution.support, f"{end}_bound", None) for end in ("lower", "upper")
    )
    if upper is not None and not is_traced(lower, upper) and not lower < upper:
        raise ValueError(
            f"The slab_scale prior must have low < high, got {describe_distribution(distribution)}."
        )
    return distribution
