"""Model-averaged predictions, prediction intervals and the pointwise log likelihood."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from ..core.blocks import split_into_blocks
from ..data.labels import check_row_labels
from ..data.row_inputs import RowInputs, check_new_row_inputs, read_row_inputs
from ..families.registry import get_family
from .clusters import RowEffects
from .predictive_draws import PredictiveSampler, simulate_intervals
from .record import PosteriorRecord

MAX_INTERVAL_DRAWS = 2000  # draws used for a prediction interval
MAX_PROBABILITY_DRAWS = 8000  # draws used for a predicted probability
TAIL_TOLERANCE = 0.02  # relative error of a tail probability, before the final Newton step
MAX_FINAL_STEP = 0.05  # in standard deviations of the narrowest mixture component
MAX_NEWTON_STEPS = 200
BISECTION_PERIOD = 8  # steps between forced bisections, which break 2-cycles of Newton's method


def read_new_rows(
    post: PosteriorRecord, X_new: object, row_inputs: RowInputs[object], weights: object = None
) -> tuple[np.ndarray, RowInputs[np.ndarray]]:
    """Return the encoded (m, p) matrix of new rows, and their validated `row_inputs`."""
    check_new_row_inputs(row_inputs, post.row_input_names)
    X = post.schema.encode(X_new)
    if len(X) > 1:  # the index of a single row, passed as a Series, contains column names
        check_row_labels(X_new=X_new, weights=weights, **row_inputs.to_dict())
    return X, read_row_inputs(row_inputs, np.ones(len(X), bool))


def predict_mean(post: PosteriorRecord, X: np.ndarray, inputs: RowInputs[np.ndarray]) -> np.ndarray:
    """Return the posterior mean response for each row of the encoded (m, p) matrix X."""
    means = np.empty(len(X))
    draw_indices = post.samples.select_thinned_indices(MAX_PROBABILITY_DRAWS)
    family = get_family(post.family, post.row_input_names)
    # The intercept is correlated with the cluster effects, so both must come from the same draws.
    if not post.likelihood.has_noise_variance or inputs.clusters is not None:
        for block, eta, eta_variance in _iterate_linear_predictors(post, X, inputs, draw_indices):
            means[block] = family.compute_mean(eta, eta_variance).mean(axis=1)
        return means if inputs.trials is None else inputs.trials * means
    columns = post.training.columns
    for block in split_into_blocks(len(X), post.samples.p):
        rows = X[block]
        if _has_missing_values(rows):
            rows = np.where(post.coef != 0, rows, 0.0).astype(np.float64)
            rows[:, columns] = post.row_model.condition_rows(X[block][:, columns])[0]
        means[block] = post.intercept + rows @ post.coef
    if inputs.offset is not None:
        means += inputs.offset
    # These rows lack a column that has a non-zero mean coefficient but is in no retained draw.
    nan_rows = np.flatnonzero(np.isnan(means))
    if len(nan_rows):
        inputs = inputs.map(lambda values: values[nan_rows])
        for block, eta, _ in _iterate_linear_predictors(post, X[nan_rows], inputs, draw_indices):
            means[nan_rows[block]] = eta.mean(axis=1)
    return means


def compute_prediction_intervals(
    post: PosteriorRecord,
    X: np.ndarray,
    inputs: RowInputs[np.ndarray],
    tail_probability: float,
    weights: np.ndarray,
) -> np.ndarray:
    """Return (m, 2) equal-tailed bounds for new responses, or for the probability of a class."""
    draw_indices = post.samples.select_thinned_indices(MAX_INTERVAL_DRAWS)
    sigma2 = post.samples.sigma2.take(draw_indices).astype(np.float64)
    bounds, family = np.empty((len(X), 2)), get_family(post.family, inputs.to_dict())
    if isinstance(family, PredictiveSampler):
        for block, eta, eta_variance in _iterate_linear_predictors(post, X, inputs, draw_indices):
            parameters = _get_parameters(post, inputs, block, draw_indices)
            bounds[block] = simulate_intervals(
                family, eta, eta_variance, sigma2, parameters, tail_probability
            )
        return bounds
    for block, eta, eta_variance in _iterate_linear_predictors(post, X, inputs, draw_indices):
        variance = sigma2 / weights[block, None] + eta_variance
        has_variance = variance.any(axis=1)
        if not has_variance.all():
            bounds[block] = np.quantile(eta, [tail_probability, 1 - tail_probability], axis=1).T
        eta = eta[has_variance]
        std = np.sqrt(np.maximum(variance[has_variance], np.finfo(float).tiny))
        bounds[block][has_variance, 0] = compute_mixture_quantile(eta, std, tail_probability)
        bounds[block][has_variance, 1] = -compute_mixture_quantile(-eta, std, tail_probability)
    return post.likelihood.compute_mean(bounds)


def validate_new_weights(
    post: PosteriorRecord, weights: ArrayLike | None, row_count: int
) -> np.ndarray:
    """Return the precision weight of each new row. An infinite weight excludes the noise."""
    if not post.likelihood.is_gaussian:
        if weights is not None:
            raise ValueError(
                f"weights must be None for a {post.family} fit, which has no Gaussian noise to "
                f"scale, got weights with shape {np.shape(weights)}."
            )
        return np.full(row_count, np.inf)
    if weights is None:
        if post.training.is_weighted:
            raise ValueError(
                "weights is required after a weighted fit, got None: the noise variance of a new "
                "row depends on its weight. Pass weights=, a scalar or one value per row, on the "
                "scale of the fit's weights."
            )
        return np.ones(row_count)
    weights = np.asarray(weights, np.float64)
    if weights.shape not in ((), (row_count,)):
        raise ValueError(
            f"weights must be a scalar or have one value per row, got shape {weights.shape} for "
            f"{row_count} rows."
        )
    weights = np.broadcast_to(weights, row_count)
    if not (weights > 0).all():
        row = np.argmin(weights > 0)
        raise ValueError(f"weights must be positive, got {weights[row]} in row {row}.")
    return weights


def compute_mixture_quantile(means: np.ndarray, stds: np.ndarray, probability: float) -> np.ndarray:
    """Return the lower-tail quantile of each row's equally weighted mixture of normals.

    `means` and `stds` have shape (mixture, component). Newton's method starts at the quantile of
    the moment-matched normal. A step that would leave the bracket, as happens between separated
    modes, is replaced by bisection.

    Examples:
        >>> means, stds = np.array([[0.0, 100.0]]), np.ones((1, 2))
        >>> compute_mixture_quantile(means, stds, 0.0125).round(2).tolist()
        [-1.96]
    """
    from scipy.special import ndtr, ndtri

    z = ndtri(probability)
    component_quantiles = means + z * stds
    lower, upper = component_quantiles.min(axis=1), component_quantiles.max(axis=1)
    x = means.mean(axis=1) + z * np.sqrt(means.var(axis=1) + (stds**2).mean(axis=1))
    x = x.clip(lower, upper)
    quantiles, rows = x.copy(), np.arange(len(x))
    for step in range(MAX_NEWTON_STEPS):
        with np.errstate(all="ignore"):
            t = (x[:, None] - means) / stds
            cdf_error = ndtr(t).mean(axis=1) - probability
            density = (np.exp(-0.5 * t * t) / stds).mean(axis=1) / np.sqrt(2 * np.pi)
            newton_x = x - cdf_error / density
        lower, upper = np.where(cdf_error < 0, x, lower), np.where(cdf_error < 0, upper, x)
        use_newton = (lower <= newton_x) & (newton_x <= upper)
        midpoint = (lower + upper) / 2
        # Between separated modes, a small CDF error does not imply a small quantile error.
        is_long_step = np.abs(newton_x - x) > MAX_FINAL_STEP * stds.min(axis=1)
        is_converged = (np.abs(cdf_error) < TAIL_TOLERANCE * probability) & ~is_long_step
        use_newton &= is_converged | (step % BISECTION_PERIOD < BISECTION_PERIOD - 1)
        quantiles[rows] = x = np.where(use_newton, newton_x, np.where(is_converged, x, midpoint))
        is_active = ~is_converged & (lower < midpoint) & (midpoint < upper)
        if not is_active.any():
            break
        rows, x, lower, upper, means, stds = (
            values[is_active] for values in (rows, x, lower, upper, means, stds)
        )
    return quantiles


def compute_pointwise_log_likelihood(post: PosteriorRecord) -> np.ndarray:
    """Return the log density of each training response in each draw, with shape (draws, n).

    Missing covariates are integrated out, so leaving out a row removes no parameter.
    """
    training, samples = post.training.get_rows("The pointwise log likelihood"), post.samples
    if training.y is None:
        raise ValueError(
            "log_likelihood=True requires the training rows, but a fit to summary statistics has "
            "no rows. Pass log_likelihood=False."
        )
    samples.check_memory(post.n, 8, "Pass log_likelihood=False, or fit with fewer draws.")
    sigma2 = samples.sigma2.ravel().astype(np.float64)
    log_density = np.empty((post.n, samples.count))
    for block, eta, eta_variance in _iterate_linear_predictors(
        post, training.X, training.row_inputs, np.arange(samples.count), is_column_subset=True
    ):
        weights = 1 if training.weights is None else training.weights[block, None]
        parameters = _get_parameters(post, training.row_inputs, block, slice(None))
        log_density[block] = post.likelihood.bind(parameters).compute_log_likelihood(
            training.y[block, None], eta, eta_variance, sigma2 / weights
        )
    return log_density.T


def _get_parameters(
    post: PosteriorRecord,
    inputs: RowInputs[np.ndarray],
    rows: slice,
    draw_indices: np.ndarray | slice,
) -> dict[str, np.ndarray]:
    """Return the argument of `Family.bind`, whose values broadcast to (rows, draws)."""
    return inputs.map(lambda values: values[rows, None]).to_dict() | {
        name: post.samples.get_scalar_site(name).ravel()[draw_indices]
        for name in post.likelihood.parameter_names
    }


def _iterate_linear_predictors(
    post: PosteriorRecord,
    X: np.ndarray,
    inputs: RowInputs[np.ndarray],
    draw_indices: np.ndarray,
    is_column_subset: bool = False,
) -> Iterator[tuple[slice, np.ndarray, np.ndarray | float]]:
    """Yield row slices with the mean and variance of their linear predictors, (rows, draws).

    The variance is due to missing covariates and new clusters, and broadcasts to that shape. With
    `is_column_subset`, X has only the columns `post.training.columns`, instead of all p.
    """
    columns = post.training.columns
    beta = post.samples.get_coefficient_matrix(columns, draw_indices)
    intercept = post.samples.intercept.take(draw_indices)
    has_clusters = "clusters" in post.row_input_names
    effects = RowEffects(post, inputs.clusters, draw_indices) if has_clusters else None
    for block in split_into_blocks(len(X), max(len(draw_indices), len(columns))):
        rows = X[block] if is_column_subset else X[block][:, columns]
        eta_variance: np.ndarray | float = 0.0
        if _has_missing_values(rows):
            rows, eta_variance = post.row_model.condition_rows(rows, beta)
        eta = np.add((beta @ rows.T.astype(np.float64)).T, intercept, order="C")
        if inputs.offset is not None:
            eta += inputs.offset[block, None]
        if effects is not None:
            effect_mean, effect_variance = effects.compute_moments(block)
            eta, eta_variance = eta + effect_mean, eta_variance + effect_variance
        yield block, eta, eta_variance


def _has_missing_values(X: np.ndarray) -> bool:
    return X.dtype.kind == "f" and bool(np.isnan(X).any())
