"""The contraction report: the paper's assumptions and theorems, evaluated at one posterior."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..core.validation import validate_real
from ..posterior.result import Posterior
from ..posterior.training import split_into_blocks
from ..priors.spike_slab import SpikeSlab
from .columns import NormalizedColumns
from .concentration import DrawStatistics, achieved_bounds, draw_statistics, set_masses
from .conditions import Conditions, compute_conditions, validate_beta, validate_sigma
from .operation_budget import OperationBudget
from .plots import plot_contraction
from .report import VACUOUS, Interval, Report, Row
from .sparse import bracket_united_eigenvalue
from .theorems import DEFAULT_ETA, Constants, Theorems, Thresholds, compute_min_constants

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The default budget grows with X, so that it always covers a search of the columns.
BASE_REPORT_OPERATIONS, OPERATIONS_PER_ELEMENT = 1e8, 60
GRAM_COST_FACTOR = 6  # and, where the Gram matrix fits, the lower bounds that require it
MAX_COMPARED_COLUMNS, SCALE_TOLERANCE = 64, 1e-3  # for the check that X matches the fit


class ContractionReport(Report):
    """The report of `contraction`.

    Attributes:
        estimated: Whether a posterior estimate replaced the true `beta` or `sigma`.
        support: The columns of the true model.
        distances: ||beta - beta*|| on the standardised columns, for each draw.
        variance_ratios: sigma^2 / sigma*^2, for each draw.
        false_positives: The number of columns outside the true model, for each draw.
    """

    estimated: bool
    support: np.ndarray
    distances: np.ndarray
    variance_ratios: np.ndarray
    false_positives: np.ndarray

    def plot(self) -> Figure:
        """Plot the posterior of the distance, the variance ratio and the false positives."""
        return plot_contraction(self, self.distances, self.variance_ratios, self.false_positives)


def contraction(
    post: Posterior,
    X: object,
    beta: object = None,
    sigma: float | None = None,
    *,
    K: float | None = None,
    M1: float | None = None,
    M2: float | None = None,
    level: float = 0.95,
    eta: float = DEFAULT_ETA,
    work: float | None = None,
) -> ContractionReport:
    """Evaluate the paper's assumptions and theorems at a posterior.

    Errors and distances refer to the coefficients of columns scaled to norm sqrt(n).

    Args:
        post: An unweighted fit of the Gaussian family.
        X: The rows that `post` was fitted to, without missing values.
        beta: The true coefficients, in the units of the data: a vector, or a series indexed by
            `post.names`. By default, the projection of the posterior mean's fitted values onto the
            most probable model; the report then has `estimated` set.
        sigma: The true noise standard deviation; by default its posterior mean.
        K: The bound on false positives, as a multiple of s; by default the smallest that
            Theorem 3.7 accepts.
        M1: The constant of the variance interval; by default the smallest accepted.
        M2: The constant of the l2 radius; by default the smallest accepted.
        level: The posterior mass that a set must contain.
        eta: The small exponent in r_n.
        work: The maximum number of operations for bracketing lambda, as in `msev`; by default
            1e8 + 60 n p, plus (18 + 0.15 n) p^2 if p <= 5120.

    Examples:
        >>> import jspikeslab as jss
        >>> data = jss.simulate.dataset(n=100, p=200, s=3, seed=0, signal=1.0)
        >>> post = jss.fit(data.X, data.y, seed=0)
        >>> report = contraction(post, data.X, beta=data.beta, sigma=1.0)
        >>> report.mass_supersets, report.l2_ratio < 2
        (1.0, True)
    """
    level = validate_real("level", level, "in (0, 1]", lambda value: 0 < value <= 1)
    eta = validate_real("eta", eta, "in [0, 1]", lambda value: 0 <= value <= 1)
    given_constants = {
        name: validate_real(name, value, "> 0", lambda number: number > 0)
        for name, value in {"K": K, "M1": M1, "M2": M2}.items()
        if value is not None
    }
    columns = _read_fit_columns(post, X)
    gram_operations = 0.0
    if work is None:
        work = BASE_REPORT_OPERATIONS + OPERATIONS_PER_ELEMENT * post.n * post.p
        gram_operations = GRAM_COST_FACTOR * np.nan_to_num(columns.gram_cost, posinf=0)
    budget = OperationBudget.from_work(work)
    estimated = [name for name, value in {"beta": beta, "sigma": sigma}.items() if value is None]
    if beta is None:
        true_beta = _estimate_true_beta(post, columns)
    else:
        true_beta = _standardize_beta(beta, post, columns)
    sigma = post.sigma if sigma is None else validate_sigma(sigma)
    support = np.union1d(np.flatnonzero(true_beta), post.always)

    conditions = _compute_fit_conditions(post, columns, true_beta, sigma)
    min_constants = compute_min_constants(conditions, given_constants.get("K"))
    constants = min_constants._replace(**given_constants)
    draws = _compute_draw_statistics(post, columns.dataset.scale, true_beta, sigma, support)
    achieved = {name: float(value) for name, value in achieved_bounds(draws, level).items()}
    extra_counts = float(constants.compute_max_false_positives(conditions.s)), achieved["extra"]
    eigenvalue, achieved_eigenvalue = _bracket_eigenvalues(
        columns, support, extra_counts, budget, gram_operations
    )
    theorems = Theorems(
        conditions=conditions,
        constants=constants,
        compute_set_masses=partial(_compute_set_masses, draws),
        achieved=achieved,
        eigenvalue=eigenvalue,
        achieved_eigenvalue=achieved_eigenvalue,
        beta_min=min(np.abs(true_beta[true_beta != 0]), default=np.nan),
        sigma=sigma,
        level=level,
        eta=eta,
    )
    rate = sigma * float(conditions.epsilon_n)
    error_rows, errors = _compute_mean_errors(post, columns, true_beta, rate)

    rows = error_rows + theorems.build_rows()
    notes = conditions.notes + _collect_notes(rows, estimated, conditions, constants, min_constants)
    scalars = {**conditions.scalars, **theorems.compute_scalars(), **errors, "sigma": sigma}
    center = "the posterior estimate" if estimated else "the true parameters"
    title = f"Contraction around {center}, {conditions.size_description}"
    report = ContractionReport(title, rows, scalars, notes)
    report.estimated, report.support = bool(estimated), support
    report.distances = np.asarray(draws.distance)
    report.variance_ratios = np.asarray(draws.variance_ratio)
    report.false_positives = np.asarray(draws.false_positives)
    return report


def _read_fit_columns(post: Posterior, X: object) -> NormalizedColumns:
    """Check that the theory covers `post` and that X matches it, and return the columns of X."""
    if not isinstance(post, Posterior):
        raise TypeError(f"post must be a result of jspikeslab.fit, got {type(post).__name__}.")
    if not post.likelihood.is_gaussian or post.training.is_weighted:
        fit_type = "weighted" if post.likelihood.is_gaussian else post.family
        raise ValueError(
            f"post must be an unweighted Gaussian fit, got a {fit_type} fit: the theorems assume "
            "homoscedastic Gaussian noise. The eigenvalue functions and check_prior need no fit."
        )
    if post.row_input_names:
        raise ValueError(
            f"post must be a plain linear regression, got a fit with {post.row_input_names[0]}, "
            "which the theorems do not cover. The eigenvalue functions and check_prior need no fit."
        )
    if not post.samples.is_lead.all():
        raise ValueError(
            "post must select single columns, got a fit with groups or factors, which the theorems "
            f"do not cover. Refit with groups=range({post.p})."
        )
    if not isinstance(post.prior, SpikeSlab):
        raise ValueError(
            f"post.prior must be a SpikeSlab, got only the description {post.prior!r}, as after "
            "loading a fit with custom distributions. Restore it with "
            "dataclasses.replace(post, stated_prior=prior)."
        )
    columns = NormalizedColumns(post.schema.encode(X))
    if columns.n != post.n:
        hint = f", without the {post.rows_dropped} whose response is missing"
        raise ValueError(
            f"X has {columns.n} rows but the fit used {post.n}. "
            f"Pass the rows of the fit{hint if post.rows_dropped else ''}."
        )
    _check_scales(post, columns)
    return columns


def _check_scales(post: Posterior, columns: NormalizedColumns) -> None:
    """Raise ValueError if the column scales differ from the fit's, which would bias distances."""
    stored_columns = post.training.columns
    indices = stored_columns[:: len(stored_columns) // MAX_COMPARED_COLUMNS + 1]
    fit_std, given_std = post.training.compute_std(indices, post.n), columns.dataset.scale[indices]
    is_mismatch = abs(fit_std - given_std) > (SCALE_TOLERANCE + 1 / post.n) * fit_std
    for k in np.flatnonzero(is_mismatch & ~columns.dataset.constant[indices]):
        raise ValueError(
            f"Column {post.names[indices[k]]!r} has standard deviation {given_std[k]:.4g} in X but "
            f"had {fit_std[k]:.4g} in the fit. Pass the X of the fit, in the same units."
        )


def _estimate_true_beta(post: Posterior, columns: NormalizedColumns) -> np.ndarray:
    """Project the posterior mean onto the most probable model.

    The median probability model would drop a signal whose PIP is split among correlated columns.
    """
    estimate, map_indices = np.zeros(post.p), post.select("map")
    fitted_values = columns.combine_columns(post.coef * columns.dataset.scale)
    Z = columns.take(columns.to_local_indices(map_indices))
    estimate[map_indices] = np.linalg.lstsq(Z, fitted_values)[0]
    return estimate


def _standardize_beta(beta: object, post: Posterior, columns: NormalizedColumns) -> np.ndarray:
    values = validate_beta(post.schema.align_values(beta, "beta"))
    if len(values) != post.p:
        raise ValueError(
            f"beta has {len(values)} entries but the fit has {post.p} variables. Pass one for "
            "each of post.names, including the zeros and excluding the intercept."
        )
    return values * columns.dataset.scale


def _compute_fit_conditions(
    post: Posterior, columns: NormalizedColumns, true_beta: np.ndarray, sigma: float
) -> Conditions:
    """Return the constants of the fit's prior.

    The model prior covers the columns outside `always`, with or without the constant ones.
    """
    columns.to_local_indices(np.flatnonzero(true_beta))  # raises for a constant true column
    prior, candidates = post.prior, np.delete(np.arange(post.p), post.always)
    assert isinstance(prior, SpikeSlab)
    if prior.p != len(candidates):
        candidates = candidates[~columns.dataset.constant[candidates]]
    if prior.p != len(candidates):
        raise ValueError(
            f"The fit's prior has p = {prior.p}, but X has {len(candidates)} candidate columns. "
            "Pass the X of the fit."
        )
    support, max_abs_beta = true_beta[candidates] != 0, np.abs(true_beta).max()
    return compute_conditions(prior, post.n, support, max_abs_beta, sigma, len(post.always))


def _compute_draw_statistics(
    post: Posterior, scale: np.ndarray, true_beta: np.ndarray, sigma: float, support: np.ndarray
) -> DrawStatistics:
    """Return `draw_statistics` of the standardised draws, computed in blocks of bounded memory."""
    samples, support_mask = post.samples, np.isin(np.arange(post.p), support)
    beta = samples.beta.reshape(samples.count, samples.beta.shape[2])
    sigma2, padded_scale = samples.sigma2.ravel().astype(np.float64), np.append(scale, 0)

    def compute_block(block: slice) -> DrawStatistics:
        index = samples.flat_index[block]
        scaled_beta = beta[block] * (scale if samples.dense else padded_scale[index])
        return draw_statistics(
            index,
            scaled_beta,
            sigma2[block],
            true_beta,
            sigma,
            support=support_mask,
            dense=samples.dense,
        )

    blocks = map(compute_block, split_into_blocks(samples.count, beta.shape[1]))
    return DrawStatistics(*map(np.concatenate, zip(*blocks, strict=True)))


def _compute_set_masses(draws: DrawStatistics, thresholds: Thresholds) -> dict[str, np.ndarray]:
    masses = [
        set_masses(draws, **dict(zip(Thresholds._fields, values, strict=True)))
        for values in zip(*thresholds, strict=True)
    ]
    return {name: np.array([entry[name] for entry in masses]) for name in masses[0]}


def _bracket_eigenvalues(
    columns: NormalizedColumns,
    support: np.ndarray,
    extra_counts: tuple[float, float],
    budget: OperationBudget,
    gram_operations: float,
) -> tuple[Interval, Interval]:
    """Bracket lambda at two numbers of false positives. It is non-increasing in that number.

    The smaller number, at which a positive lower bound is more likely, has `gram_operations` more.
    """
    intervals: dict[float, tuple[float, float]] = {}
    for extra_count in sorted({count for count in extra_counts if not np.isnan(count)}):
        t = max(len(support) + int(min(extra_count, columns.count)), 1)
        bracket_budget = budget
        if not intervals:
            bracket_budget = OperationBudget(0.7 * budget.remaining + gram_operations)
            budget.charge(0.7 * budget.remaining)
        bracket = bracket_united_eigenvalue(columns, t, support, bracket_budget)
        upper = min([bracket.upper, *(high for _, high in intervals.values())])
        intervals[extra_count] = min(bracket.lower, upper), upper
    first, second = (intervals.get(count, (np.nan, np.nan)) for count in extra_counts)
    return first, second


def _compute_mean_errors(
    post: Posterior, columns: NormalizedColumns, true_beta: np.ndarray, rate: float
) -> tuple[list[Row], dict[str, float]]:
    """Return the errors of the posterior mean, and their ratios to `rate` = sigma epsilon_n."""
    difference = post.coef * columns.dataset.scale - true_beta
    l2_error = float(np.linalg.norm(difference))
    prediction_error = float(np.linalg.norm(columns.combine_columns(difference)))
    errors = {
        "l2_error": l2_error,
        "prediction_error": prediction_error,
        "l2_ratio": l2_error / rate,
        "prediction_ratio": prediction_error / rate,
    }
    rows = [
        Row("mean: l2 error / (sigma epsilon_n)", errors["l2_ratio"]),
        Row("mean: prediction error / (sigma epsilon_n)", errors["prediction_ratio"]),
    ]
    return rows, errors


def _collect_notes(
    rows: list[Row],
    estimated: list[str],
    conditions: Conditions,
    constants: Constants,
    min_constants: Constants,
) -> list[str]:
    notes = []
    if estimated:
        notes.append(
            f"No true {' or '.join(estimated)} was given. The report measures concentration around "
            "the posterior estimate, not the accuracy of that estimate."
        )
    if any(row.verdict == VACUOUS for row in rows):
        notes.append(
            "Vacuous at this size: the bound imposes no constraint. The achieved constants are "
            "those that the posterior attains."
        )
    if any(isinstance(row.value, tuple) and row.value[0] < row.value[1] for row in rows):
        notes.append(
            "A range follows from the bracket on lambda, whose lower end is proved. Its upper end "
            "is the smallest eigenvalue that a search found, which is only an upper bound."
        )
    K, M1, M2, _ = constants
    if K < conditions.K or M1 < min_constants.M1 or M2 < min_constants.M2:
        notes.append("The given K, M1 or M2 is below the minimum that Theorem 3.7 accepts.")
    if np.isnan(np.array([K, M1, M2])).any():
        notes.append("Pass K, M1 and M2 to compute the masses of the undecided sets.")
    return notes
