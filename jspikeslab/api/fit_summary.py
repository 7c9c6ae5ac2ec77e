"""Fit from summary statistics."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..core.validation import validate_integer
from ..data import summary_inputs
from ..data.dataset import find_always_columns
from ..execution.memory import check_allocations
from ..execution.model_batch import ModelBatch, take_rows
from ..execution.scheduler import open_solver
from ..execution.settings import validate_settings
from ..families.registry import get_family
from ..kernels.model_builder import PriorLike, apply_expected_size, cache_prior
from ..posterior.batch import PosteriorBatch
from ..posterior.result import Posterior
from .results import fetch_estimates, raise_if_failed
from .summary_fitting import SummaryFit, SummaryPlan, fit_traits
from .summary_regression import ZScoreReducer, reduce_cross_products

Z_SCORE_FORMS = ({"z"}, {"beta_hat", "se"})


def fit_summary(
    XtX: ArrayLike | None = None,
    Xty: ArrayLike | None = None,
    yty: ArrayLike | None = None,
    n: ArrayLike | None = None,
    prior: PriorLike = None,
    *,
    z: ArrayLike | None = None,
    R: ArrayLike | None = None,
    beta_hat: ArrayLike | None = None,
    se: ArrayLike | None = None,
    reference_size: int | None = None,
    names: Sequence[str] | None = None,
    expected_size: float | None = None,
    always: object = None,
    seed: int = 0,
    pip_tol: float = 0.01,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    max_draws: int | None = None,
    progress: bool | None = None,
) -> Posterior | PosteriorBatch:
    """Fit from z-scores and a correlation matrix, or from centred cross-products.

    With z-scores the likelihood allows for error in R, and flipped alleles are negated with a
    warning; `post.ld` reports both. Cross-products, and z-scores with `reference_size=n`, are
    trusted: they give the posterior of `fit` on the underlying rows, or a ValueError if no data set
    could produce them. The intercept is 0. The other options are those of `fit`.

    Args:
        XtX: `X'X` of the centred columns, (p, p).
        Xty: `X'y` of the centred data, (p,).
        yty: `y'y` of the centred response.
        n: The sample size. With `R`, also one per variable, (p,), per trait, (traits, 1), or both.
        z: Instead of `XtX`, `Xty` and `yty`: the t statistic of each variable's univariate
            regression, (p,), or (traits, p) for two or more traits, which gives a `PosteriorBatch`.
            Coefficients and sigma refer to standardised X and y. NaN leaves a variable out.
        R: The correlation (LD) matrix of X, (p, p), from the same rows or a reference panel.
        beta_hat: With `se`, instead of `z`: the univariate coefficients. The fitted coefficients
            are in their units, and sigma is relative to the standard deviation of y.
        se: The standard errors of `beta_hat`.
        reference_size: The number of rows from which `R` was computed. By default the error in R
            is estimated from z and R.
        names: The variable names; by default the labels of a data frame or series, if any.

    Examples:
        >>> Xc, yc = X - X.mean(0), y - y.mean()  # y = 2 x0 - x1 + noise
        >>> post = fit_summary(Xc.T @ Xc, Xc.T @ yc, yc @ yc, len(y))
        >>> post.select().tolist()
        [0, 1]
    """
    settings = validate_settings(pip_tol, num_chains, num_warmup, num_samples, max_draws, "float64")
    seed = validate_integer("seed", seed, 0)
    prior = cache_prior(apply_expected_size(prior, expected_size), get_family("gaussian"))
    reference_size = summary_inputs.validate_reference_size(reference_size)
    arguments = {"XtX": XtX, "Xty": Xty, "yty": yty, "z": z, "beta_hat": beta_hat, "se": se}
    provided = {name: value for name, value in arguments.items() if value is not None}
    statistics: summary_inputs.ZScores | summary_inputs.CrossProducts
    if R is not None and set(provided) in Z_SCORE_FORMS:
        check_allocations(summary_inputs.estimate_matrix_memory("R", R))
        statistics = summary_inputs.read_z_scores(provided, R, n, names)
    elif R is None and reference_size is None and set(provided) == {"XtX", "Xty", "yty"}:
        check_allocations(summary_inputs.estimate_matrix_memory("XtX", provided["XtX"]))
        statistics = summary_inputs.read_cross_products(**provided, n=n, names=names)
    else:
        arguments |= {"R": R, "reference_size": reference_size, "n": n}
        raise ValueError(
            "Pass either XtX, Xty, yty and n, or z (or beta_hat and se), R, n and optionally "
            f"reference_size; got {[name for name in arguments if arguments[name] is not None]}."
        )
    forced_indices = find_always_columns(always, statistics.schema)
    plan = SummaryPlan(
        prior, forced_indices, statistics.schema, statistics.rounding_error, settings
    )
    if isinstance(statistics, summary_inputs.CrossProducts):
        regression = reduce_cross_products(statistics)
    else:
        reduce_trait = ZScoreReducer(statistics, reference_size).reduce_trait
        if len(statistics.z) > 1:
            plan = plan._replace(settings=settings.to_batched())
            return fit_traits(plan, reduce_trait, statistics.z.shape, seed, progress)
        regression = reduce_trait(0)

    fit = SummaryFit(plan, regression, seed)
    with open_solver(settings, progress) as solver:
        models = ModelBatch.from_model(fit.build_model(regression))
        [solved] = solver.solve(models, np.arange(1), [seed], forced_indices)
        estimates = take_rows(fetch_estimates(solved), 0)
    raise_if_failed(estimates.status)
    fit.store_estimates(estimates, solved.kernel)
    for warning in fit.warnings:
        warnings.warn(warning, stacklevel=2)
    return fit.get_posterior(0)
