"""Select the fastest exact kernel for a prior, and convert the prior to that kernel's form.

All functions accept both NumPy arrays and traced arrays, so `fit` and `sample` share them.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float, Int, Real

from .. import presets
from ..core.tracing import get_array_namespace, is_traced, to_float_array
from ..core.validation import validate_real
from ..data.design_matrix import DesignMatrix
from ..data.schema import Schema
from ..families.augmentation import Augmentation
from ..families.protocol import Family
from ..priors.alignment import align_prior
from ..priors.distributions import (
    GPrior,
    Jeffreys,
    Multiscale,
    describe_distribution,
    is_dirac,
    unwrap_distribution,
)
from ..priors.models import ModelPrior
from ..priors.spike_slab import SpikeSlab
from . import mixtures, variance, whitening
from .collapsed import CollapsedKernel, Zellner
from .distribution_pytree import DistributionPytree
from .generic import GenericKernel
from .model_odds import CERTAIN_LOG_ODDS, GenericOdds, SizeOdds
from .protocol import Model

PriorFactory = Callable[[int, int], SpikeSlab]
PriorLike = SpikeSlab | PriorFactory | None
UncheckedPrior = TypeVar("UncheckedPrior")

MAX_FLOAT32_LOG_ODDS_ROWS = 4096  # up to here, float32 log odds are accurate to about 1e-4
MIN_RELATIVE_NOISE = 1e-11  # relative to y; below it, the kernel would fit its own rounding errors
SCALE_MIXTURES: dict[type, type[mixtures.BaseMixture]] = {
    dist.Normal: mixtures.Normal,
    dist.Cauchy: mixtures.Cauchy,
    dist.StudentT: mixtures.StudentT,
    dist.Laplace: mixtures.Laplace,
}


class IncompatiblePriorError(ValueError):
    """The prior's dimensions, labels or slab do not match the data."""


class ColumnPartition(NamedTuple):
    """The forced and the candidate columns among the `p` columns of X."""

    p: int
    forced_indices: np.ndarray
    candidate_indices: np.ndarray  # the model prior's variables, in its order


def resolve_prior(
    prior: object,
    n: int | np.integer,
    is_constant: np.ndarray,
    forced_indices: np.ndarray,
    family: Family,
    schema: Schema | None = None,
) -> tuple[SpikeSlab, ColumnPartition]:
    """Build and validate the user's `prior` argument, and align its labels with `schema`.

    Constant columns are candidates for a `SpikeSlab`, but not for a function of (n, p).
    """
    p, forced_count = len(is_constant), len(forced_indices)
    is_candidate = np.ones(p, bool)
    is_candidate[forced_indices] = False
    if not isinstance(prior, SpikeSlab):
        is_candidate &= ~is_constant
        prior = _build_prior(prior, int(n), int(is_candidate.sum()), family)
    candidate_indices = np.flatnonzero(is_candidate)
    if prior.p != len(candidate_indices):
        exclusion = f" besides the {forced_count} in always" if forced_count else ""
        raise IncompatiblePriorError(
            f"The model prior has p = {prior.p}, but X has {len(candidate_indices)} columns"
            f"{exclusion} (a factor has one for each level but the first). Build the prior for "
            f"p = {len(candidate_indices)}, or pass a function of (n, p)."
        )
    for name, distribution in (("spike", prior.spike), ("slab", prior.slab)):
        if distribution.batch_shape not in ((), (1,), (p,)):
            raise IncompatiblePriorError(
                f"The {name} has hyperparameters for {distribution.batch_shape[0]} columns, but X "
                f"has {p}. Pass a scalar, or one value for each column of X, including constant "
                "columns and those in always."
            )
    try:
        prior = align_prior(prior, schema or Schema.from_column_count(p), candidate_indices)
    except ValueError as error:
        raise IncompatiblePriorError(str(error)) from None
    return family.apply_default_slab(prior), ColumnPartition(p, forced_indices, candidate_indices)


def apply_expected_size(
    prior: UncheckedPrior, expected_size: object
) -> UncheckedPrior | PriorFactory:
    """Return the prior that a fit's `prior` and `expected_size` arguments specify together."""
    if expected_size is None:
        return prior
    if prior is not None:
        raise ValueError(
            f"expected_size and prior are mutually exclusive, got expected_size={expected_size!r} "
            f"and prior={prior!r}. Omit one: expected_size is a setting of the default prior."
        )
    size = validate_real("expected_size", expected_size, "> 0", lambda size: size > 0)
    return partial(presets.default, expected_size=size)


def cache_prior(prior: object, family: Family) -> SpikeSlab | PriorFactory:
    """Return a `SpikeSlab` with its default slab set, or a function that is cached by (n, p)."""
    if isinstance(prior, SpikeSlab):
        return family.apply_default_slab(prior)
    return cache(partial(_build_prior, prior, family=family))


def _build_prior(factory: object, n: int, p: int, family: Family) -> SpikeSlab:
    prior = presets.default if factory is None else factory
    if callable(prior) and not isinstance(prior, dist.Distribution):
        prior = prior(n, p)
    if not isinstance(prior, SpikeSlab):
        raise TypeError(
            f"prior must be a SpikeSlab, or a function of (n, p) that returns one, got {prior!r}. "
            "Use jspikeslab.presets.default, or SpikeSlab(model=..., slab=...)."
        )
    return family.apply_default_slab(prior)


def build_model(
    design: DesignMatrix,
    prior: SpikeSlab,
    partition: ColumnPartition,
    *,
    row_count: int | np.integer,
    rounding_error: float | np.floating,
    robust_std: ArrayLike | None = None,
    augmentation: Augmentation | None = None,
    whiten: bool = True,
) -> Model:
    """Return the `Model` of `design` and `prior`, with the fastest kernel that is exact for it.

    Args:
        design: Its `response` and `columns` may have a leading batch axis.
        prior: The result of `resolve_prior`.
        partition: The forced and candidate columns.
        row_count: The number of observations, which selects the dtype of the log odds.
        rounding_error: The relative rounding error of the data.
        robust_std: The result of `Family.compute_robust_std`.
        augmentation: The latent variables of the family and of any missing values.
        whiten: Whether a Gaussian spike may be integrated out by whitening the design.
    """
    eps = float(np.finfo(design.dtype).eps)
    relative_floor = max(8 * rounding_error, 8 * eps, MIN_RELATIVE_NOISE) ** 2
    rss_floor = relative_floor * (design.get_weighted_response() ** 2).sum(-1)
    if robust_std is not None:  # an outlier would raise the floor above the noise
        rss_floor = _pad_hyperparameter(relative_floor * row_count * robust_std**2, design)
    has_unit_variance = augmentation is not None and not augmentation.has_noise_variance
    variance_prior = (
        variance.Known(_pad_hyperparameter(1, design))
        if has_unit_variance
        else _build_variance_prior(prior.variance, design)
    )
    spike, slab = unwrap_distribution(prior.spike), unwrap_distribution(prior.slab)
    build_collapsed_kernel = partial(
        CollapsedKernel,
        variance=variance_prior,
        rss_floor=rss_floor,
        dense_component=None,
        scale_by_sigma=prior.scale_by_sigma,
        use_float32_log_odds=bool(row_count <= MAX_FLOAT32_LOG_ODDS_ROWS),
    )
    # A scaled slab may be narrower than the spike, which whitening does not allow.
    whiten &= prior.slab_scale is None
    kernel: CollapsedKernel | GenericKernel
    if isinstance(slab, GPrior):
        if has_unit_variance:
            raise IncompatiblePriorError(
                "A GPrior slab requires a Gaussian response, got a family without a noise "
                "variance, such as 'binomial'. Use a StudentT slab."
            )
        kernel = build_collapsed_kernel(Zellner(_pad_hyperparameter(slab.g, design)))
    elif has_mixture_slab(prior):
        kernel = build_collapsed_kernel(_build_mixture(slab, design))
    elif prior.is_gaussian_pair and prior.scale_by_sigma and augmentation is None and whiten:
        spike_scale, slab_scale = to_float_array(spike.scale), to_float_array(slab.scale)
        sparse_scale = _pad_hyperparameter((slab_scale**2 - spike_scale**2) ** 0.5, design)
        design, dense_component = whitening.whiten_design(
            design, _pad_hyperparameter(spike_scale, design)
        )
        kernel = build_collapsed_kernel(
            mixtures.Normal(sparse_scale), dense_component=dense_component
        )
    else:
        kernel = GenericKernel(
            None if is_dirac(spike) else DistributionPytree.from_distribution(prior.spike),
            DistributionPytree.from_distribution(prior.slab),
            variance_prior,
            rss_floor,
            prior.scale_by_sigma,
        )
    model_odds, log_odds = _build_model_odds(prior.model, partition, design)
    slab_scale_prior = (
        None if prior.slab_scale is None else DistributionPytree.from_distribution(prior.slab_scale)
    )
    # A NumPy `log_odds` becomes a JAX array when the model is passed to a compiled program.
    return Model(design, kernel, model_odds, log_odds, augmentation, slab_scale_prior)  # type: ignore[arg-type]


def has_mixture_slab(prior: SpikeSlab) -> bool:
    """Return whether `prior` has a Dirac spike and a slab of the collapsed kernel."""
    slab = unwrap_distribution(prior.slab)
    is_mixture = type(_get_mixture_base(slab)) in SCALE_MIXTURES and prior.slab_is_centered
    return is_dirac(prior.spike) and (isinstance(slab, GPrior) or is_mixture)


def _get_mixture_base(slab: dist.Distribution) -> dist.Distribution:
    return unwrap_distribution(slab.base) if type(slab) is Multiscale else slab


def _build_mixture(slab: dist.Distribution, design: DesignMatrix) -> mixtures.ScaleMixture:
    """Return the centred `slab` as a scale mixture of normals."""
    base = _get_mixture_base(slab)
    mixture_type = SCALE_MIXTURES[type(base)]
    mixture = mixture_type(
        *(_pad_hyperparameter(getattr(base, name), design) for name in mixture_type._fields)
    )
    if base is slab:
        return mixture
    return mixtures.Multiscale(mixture, _pad_hyperparameter(slab.min_scale, design))


def _pad_hyperparameter(value: object, design: DesignMatrix) -> Float[np.ndarray | Array, "..."]:
    """Return `value` as a scalar, or padded with 1 to an entry for each column of `design`."""
    xp = get_array_namespace(value)
    array = xp.asarray(value, design.dtype)
    if array.size == 1:
        return array.reshape(())
    return xp.pad(array, (0, design.p - len(array)), constant_values=1)


def _build_variance_prior(
    distribution: dist.Distribution, design: DesignMatrix
) -> variance.VariancePrior:
    if isinstance(distribution, Jeffreys):
        return variance.InverseGamma(_pad_hyperparameter(0, design), _pad_hyperparameter(0, design))
    if type(distribution) is dist.InverseGamma:
        parameters = (distribution.concentration, distribution.rate)
        return variance.InverseGamma(*(_pad_hyperparameter(value, design) for value in parameters))
    if is_dirac(distribution):
        return variance.Known(_pad_hyperparameter(unwrap_distribution(distribution).v, design))
    return DistributionPytree.from_distribution(distribution)


def _build_model_odds(
    model_prior: dist.Distribution, partition: ColumnPartition, design: DesignMatrix
) -> tuple[SizeOdds | GenericOdds, Float[np.ndarray | Array, " p"]]:
    """Return the fields `model_odds` and `log_odds` of `Model`."""
    candidate_count = len(partition.candidate_indices)
    candidate_index = np.full(design.p, candidate_count, np.int32)
    candidate_index[partition.candidate_indices] = np.arange(candidate_count)
    model_odds: SizeOdds | GenericOdds
    if isinstance(model_prior, ModelPrior):
        candidate_log_odds, log_size_weight = model_prior.factors()
        forced_count = len(partition.forced_indices)
        model_odds = SizeOdds(_compute_size_log_odds(log_size_weight, forced_count, design))
    else:
        candidate_log_odds = np.zeros(candidate_count)
        model_odds = GenericOdds(
            DistributionPytree.from_distribution(model_prior),
            candidate_index,
            _draw_feasible_model(model_prior),
        )

    xp = get_array_namespace(candidate_log_odds, design)
    log_odds = xp.minimum(candidate_log_odds, CERTAIN_LOG_ODDS)
    log_odds = xp.concatenate([log_odds, xp.array([-np.inf])])[candidate_index]
    log_odds = xp.where(np.isin(np.arange(design.p), partition.forced_indices), np.inf, log_odds)
    return model_odds, xp.where(design.inverse_scale > 0, log_odds, -np.inf).astype(design.dtype)


def _compute_size_log_odds(
    log_size_weight: Real[np.ndarray | Array, " size"], forced_count: int, design: DesignMatrix
) -> Float[np.ndarray | Array, " padded_size"]:
    """Return `SizeOdds.log_odds_by_size`. `log_size_weight` does not count the forced columns."""
    xp = get_array_namespace(log_size_weight)
    is_allowed = log_size_weight > -np.inf
    is_at_least_min_size = xp.cumsum(is_allowed) > 0
    if not is_traced(log_size_weight):
        sizes = np.flatnonzero(is_allowed)
        if np.ptp(sizes) >= len(sizes):
            excluded_size = sizes[np.argmax(np.diff(sizes) > 1)] + 1
            raise ValueError(
                "The model prior must allow a contiguous range of sizes, got weight 0 for size "
                f"{excluded_size} between sizes {sizes[0]} and {sizes[-1]}. A chain that adds or "
                "removes one variable at a time cannot cross that gap. Give it a positive weight."
            )
    log_odds = xp.diff(xp.where(is_allowed, log_size_weight, 0))
    log_odds = xp.where(is_allowed[1:], log_odds, -np.inf)
    log_odds = xp.where(is_at_least_min_size[:-1], log_odds, CERTAIN_LOG_ODDS)
    padding = (forced_count, design.p + 1 - forced_count - len(log_odds))
    return xp.pad(log_odds, padding, constant_values=-np.inf).astype(design.dtype)


def _draw_feasible_model(model_prior: dist.Distribution) -> Int[np.ndarray | Array, " event"]:
    """Return a draw of `model_prior` with a fixed key, or the empty model if it has no sampler."""
    try:
        xi = model_prior.sample(jax.random.key(0))
    except NotImplementedError:
        return np.zeros(model_prior.event_shape, np.int32)
    if not is_traced(xi) and not np.isin(xi, (0, 1)).all():
        raise ValueError(
            f"The model prior {describe_distribution(model_prior)} must have binary draws, but "
            f"gives values other than 0 and 1, such as {np.setdiff1d(xi, (0, 1))[0]:g}."
        )
    return xi.astype(jnp.int32)
