"""The two Bayesian models of Garcia, Ibrahim and Zhu (2010), sections S2 and S4 of the supplement.

Both have George and McCulloch's prior, `beta_j ~ N(0, t_j^2)` or `N(0, c^2 t_j^2)` with equal
probabilities. As printed, the other priors are in the units of the data:

- Linear: no intercept, `1 / sigma^2 ~ Gamma(nu / 2, nu omega / 2)`, and rows `N(mu, Sigma)` with
  `mu ~ N(0, Sigma / delta)` and `inv(Sigma) ~ Wishart(p, I)`.
- Logistic: the q incomplete continuous columns are jointly normal given the complete ones, with
  coefficients `N(0, Sigma / delta)` and `inv(Sigma) ~ Wishart(q, I)`. An incomplete binary one is
  logistic given all those, with coefficients `N(0, 1 / delta)`.

The printed slab is narrower than a strong signal, and the other priors depend on units. So by
default there is an intercept, the slab's scale is an upper bound on the coefficient, omega is
relative to the residual variance, and the covariate model is that of `fit`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy.special import expit

from .. import presets
from ..core.validation import validate_choice, validate_integer, validate_real
from ..data import design_builder
from ..data.batches import read_batch
from ..data.dataset import Dataset, prepare_dataset
from ..data.design_matrix import DesignMatrix
from ..data.duplicate_rows import check_duplicate_rows
from ..execution.settings import validate_settings
from ..families.augmentation import Augmentation
from ..families.protocol import Family
from ..families.registry import get_family
from ..kernels import model_builder
from ..missing.augmentation_builder import build_missing_augmentation
from ..missing.hyperparameters import WishartPrior
from ..missing.indices import find_missing_indices
from ..posterior.batch import PosteriorBatch
from ..posterior.result import Posterior
from ..priors.spike_slab import SpikeSlab
from ..priors.validation import check_positive
from .batching import BatchPlan, fit_batch
from .fit import run_fit
from .preparation import PreparedFit, assemble_fit

SIAS_FAMILIES = ("gaussian", "binomial")  # the paper's linear and logistic models
DELTA = NU = OMEGA = 0.001
PRINTED_C = 10.0
LOGISTIC_STD = np.pi / np.sqrt(3)
MAX_COLUMNS = 100  # the covariance is full, and the spike is set from a fit of all columns
MAX_NEWTON_STEPS = 20  # under separation the steps stay of order 1 and never converge


def fit_sias(
    X: object,
    y: object,
    *,
    family: str = "gaussian",
    ratio: float = 1.0,
    c: float | None = None,
    squared: bool | None = None,
    se: object = None,
    intercept: bool | None = None,
    as_printed: bool = False,
    seed: int = 0,
    pip_tol: float = 0.01,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    max_draws: int | None = None,
    progress: bool | None = None,
) -> Posterior:
    """Fit the SIAS model (simultaneously impute and select) of Garcia, Ibrahim and Zhu.

    The paper's selected model is the result's `select("map")`. Other arguments are as for `fit`.

    Args:
        ratio: A coefficient's standard error over the spike's standard deviation.
        c: The slab's standard deviation over the spike's. By default the slab's is an upper bound
            on the coefficient, given the standard deviation of y, and c is at least 10. With
            `squared` or `as_printed`, the default is the supplement's value, 10.
        squared: Whether `ratio` and `c` are ratios of variances, as the supplement prints them,
            which is the default. George and McCulloch's are of standard deviations.
        se: The standard errors of the full model's coefficients, one per column, matched by label
            if they have labels. By default, those of maximum likelihood on the complete rows.
        intercept: Whether there is a flat intercept; by default there is. False gives the paper's
            linear model, whose priors on sigma and on the covariates depend on the data's units.
        as_printed: Whether to use the supplement's settings and priors, with no intercept in the
            linear model. They shrink strong signals so much that intervals fail to cover them.

    Examples:
        >>> X = np.where(np.eye(100, 4), np.nan, X[:, :4])  # y = 2 x0 - x1 + noise
        >>> fit_sias(X, y, pip_tol=0.05).select("map").tolist()
        [0, 1]
    """
    settings = validate_settings(pip_tol, num_chains, num_warmup, num_samples, max_draws, None)
    options = _validate_options(family, ratio, c, squared, se, intercept, as_printed)
    seed = validate_integer("seed", seed, 0)
    with settings.use_precision():
        prepared = _prepare_fit(
            options, settings.dtype, prepare_dataset(X, y, family=options.family)
        )
    return run_fit(prepared, settings, seed, progress)


def fit_sias_many(
    Xs: object,
    ys: object,
    *,
    family: str = "gaussian",
    ratio: float = 1.0,
    c: float | None = None,
    squared: bool | None = None,
    se: object = None,
    intercept: bool | None = None,
    as_printed: bool = False,
    seed: int | Sequence[int] = 0,
    pip_tol: float = 0.01,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    max_draws: int | None = None,
    progress: bool | None = None,
) -> PosteriorBatch:
    """Fit the SIAS model to many data sets.

    `Xs`, `ys` and `seed` are as for `fit_many`, and the other arguments as for `fit_sias`.

    Examples:
        >>> X = np.where(np.eye(100, 4), np.nan, X[:, :4])
        >>> [round(fit.coef[0]) for fit in fit_sias_many(X, [y, -y], pip_tol=0.05)]
        [2, -2]
    """
    run_options = pip_tol, num_chains, num_warmup, num_samples, max_draws
    plan = plan_batch(family, ratio, c, squared, se, intercept, as_printed, *run_options)
    return fit_batch(plan, read_batch(Xs, ys, seed), progress)


def plan_batch(
    family: str,
    ratio: float,
    c: float | None,
    squared: bool | None,
    se: object,
    intercept: bool | None,
    as_printed: bool,
    pip_tol: float,
    num_chains: int | None,
    num_warmup: int | None,
    num_samples: int | None,
    max_draws: int | None,
) -> BatchPlan:
    """Validate the options of `fit_sias_many`."""
    settings = validate_settings(pip_tol, num_chains, num_warmup, num_samples, max_draws, None)
    options = _validate_options(family, ratio, c, squared, se, intercept, as_printed)
    prepare_fit = partial(_prepare_fit, options, settings.dtype)
    return BatchPlan(settings.to_batched(), None, {"family": options.family}, prepare_fit)


class _SiasOptions(NamedTuple):
    family: Family
    ratio: float  # of standard deviations
    c: float | None  # None to derive it from the data
    se: object
    has_intercept: bool
    has_printed_priors: bool  # on sigma and on the covariates


def _validate_options(
    family: str,
    ratio: float,
    c: float | None,
    squared: bool | None,
    se: object,
    intercept: bool | None,
    as_printed: bool,
) -> _SiasOptions:
    likelihood = get_family(validate_choice("family", family, SIAS_FAMILIES))
    is_binomial = not likelihood.is_gaussian
    exponent = 0.5 if squared is None or squared else 1
    ratio = validate_real("ratio", ratio, "> 0", lambda value: value > 0) ** exponent
    if c is not None or squared is not None or as_printed:
        c = PRINTED_C if c is None else c
        c = validate_real("c", c, "> 1", lambda value: value > 1) ** exponent
    intercept = is_binomial or not as_printed if intercept is None else bool(intercept)
    if is_binomial and not intercept:
        raise ValueError(
            "family='binomial' requires an intercept, got intercept=False. Omit intercept."
        )
    return _SiasOptions(likelihood, ratio, c, se, intercept, as_printed or not intercept)


def _validate_dataset(dataset: Dataset, options: _SiasOptions) -> Dataset:
    """Return `dataset` if SIAS can fit it; uncentred, if there is no intercept."""
    if dataset.p > MAX_COLUMNS:
        raise ValueError(
            f"X must have at most {MAX_COLUMNS} columns for SIAS, got {dataset.p}. Use fit, which "
            "models missing values in any number of columns."
        )
    check_duplicate_rows(dataset)
    if options.has_intercept:
        return dataset
    for j in np.flatnonzero(dataset.constant):
        raise ValueError(
            f"Column {dataset.schema.names[j]!r} of X is constant, which is not allowed with "
            "intercept=False. Remove it, and pass intercept=True to fit an intercept."
        )
    return replace(dataset, center=np.zeros(dataset.p))


def _build_prior(dataset: Dataset, options: _SiasOptions) -> SpikeSlab:
    if options.se is None:
        se = _estimate_standard_errors(dataset, options.has_intercept)
    else:
        se = _validate_standard_errors(options.se, dataset)
    min_se = np.min(np.broadcast_to(se, dataset.p), where=~dataset.constant, initial=se.max())
    c = options.c
    if c is None:
        # |beta_j| is at most sd(y) sqrt(VIF_j), and se_j is proportional to sqrt(VIF_j).
        centered = dataset.y - options.has_intercept * dataset.y.mean()
        y_std = np.sqrt(np.mean(centered**2)) if options.family.is_gaussian else LOGISTIC_STD
        c = max(PRINTED_C, options.ratio * max(PRINTED_C, y_std / min_se))
    preset = presets.george_mcculloch(
        dataset.n, dataset.p, se=se, ratio=options.ratio, c=c, prob=0.5
    )
    omega = OMEGA if options.has_printed_priors else OMEGA * dataset.n * min_se**2
    variance = dist.InverseGamma(NU / 2, NU * omega / 2)
    return SpikeSlab(preset.model, preset.spike, preset.slab, variance, scale_by_sigma=False)


def _prepare_fit(options: _SiasOptions, dtype: np.dtype, dataset: Dataset) -> PreparedFit:
    dataset, has_intercept = _validate_dataset(dataset, options), options.has_intercept
    prior, partition = model_builder.resolve_prior(
        _build_prior(dataset, options), dataset.n, dataset.constant, dataset.always, options.family
    )
    columns = np.nan_to_num(dataset.standardize_columns()).T
    y_mean = has_intercept * design_builder.compute_response_mean(dataset, dataset.y)
    design = design_builder.build_padded_design(
        columns,
        dataset.y - y_mean,
        dataset.n - has_intercept,
        dataset.constant,
        dtype,
        minimal_padding=True,
    )
    prepared = assemble_fit(
        dataset, design, _build_augmentation(dataset, design, options), prior, partition, y_mean
    )
    if has_intercept:
        return prepared
    return prepared._replace(
        standardization=prepared.standardization._replace(total_weight=np.array(np.inf))
    )


def _build_augmentation(
    dataset: Dataset, design: DesignMatrix, options: _SiasOptions
) -> Augmentation | None:
    family = options.family.build_augmentation()
    if not (dataset.incomplete & ~dataset.constant).any():
        return family
    if not options.has_printed_priors:
        wishart_prior = None
    elif family is None:
        # The conditional prior of the incomplete columns, implied by the joint prior of all.
        wishart_prior = WishartPrior(
            np.arange(dataset.p), int((~dataset.constant).sum()), DELTA, 1, DELTA
        )
    else:
        columns = find_missing_indices(dataset).continuous_columns
        wishart_prior = WishartPrior(columns, len(columns), DELTA, DELTA, DELTA)
    augmentation = build_missing_augmentation(dataset, design, family, wishart_prior=wishart_prior)
    return replace(augmentation, has_intercept=options.has_intercept)


def _validate_standard_errors(se: object, dataset: Dataset) -> np.ndarray:
    """Return the user's `se` for the standardised columns."""
    standard_errors = dataset.schema.align_values(se, "se").astype(float)
    if standard_errors.shape not in ((), (dataset.p,)):
        raise ValueError(
            f"se must be a scalar or have one entry for each of the {dataset.p} columns of X, got "
            f"shape {standard_errors.shape}."
        )
    check_positive("se", standard_errors)
    return standard_errors * dataset.scale


def _estimate_standard_errors(dataset: Dataset, has_intercept: bool) -> np.ndarray:
    """Return the complete-case standard errors of the standardised columns' coefficients."""
    varying_columns = np.flatnonzero(~dataset.constant)
    Z = np.column_stack(
        [dataset.standardize_columns(varying_columns), np.ones((dataset.n, int(has_intercept)))]
    )
    is_complete = ~np.isnan(Z).any(axis=1)
    Z, y, coefficient_count = Z[is_complete], dataset.y[is_complete], Z.shape[1]
    variance = None
    if len(Z) > coefficient_count and np.linalg.matrix_rank(Z) == coefficient_count:
        variance = (
            _compute_ols_variance(Z, y)
            if dataset.family.is_gaussian
            else _compute_logistic_variance(Z, y)
        )
    if variance is None:
        raise ValueError(
            f"SIAS sets its spike from the standard errors of the full model, but the {len(Z)} "
            f"complete rows do not determine its {coefficient_count} coefficients: they are too "
            "few, collinear or perfectly separated. Pass se=, or use fit."
        )
    standard_errors = np.ones(dataset.p)
    standard_errors[varying_columns] = np.sqrt(variance[: len(varying_columns)])
    return standard_errors


def _compute_ols_variance(Z: np.ndarray, y: np.ndarray) -> np.ndarray:
    pseudoinverse = np.linalg.pinv(Z)
    rss = np.square(y - Z @ (pseudoinverse @ y)).sum()
    return np.square(pseudoinverse).sum(axis=1) * rss / (len(Z) - len(pseudoinverse))


def _compute_logistic_variance(Z: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Return the asymptotic variances of the MLE, or None if Newton's method does not converge."""

    coef = np.zeros(Z.shape[1])
    for _ in range(MAX_NEWTON_STEPS):
        probability = expit(Z @ coef)
        covariance = np.linalg.pinv(Z.T * (probability * (1 - probability)) @ Z)
        step = covariance @ ((y - probability) @ Z)
        if np.abs(step).max() < 1e-8:
            return np.diag(covariance)
        coef += step
    return None
