"""Convert an estimate to a `PenalizedFit` in user units, with standard errors and warnings."""

import numpy as np

from ..data.arrays import format_list
from ..data.standardization import Standardization, to_user_units
from .batch import index_tree
from .completion import Completion, compute_completion
from .criterion import TuningResult
from .em import EMResult
from .model import Params, get_slopes
from .penalties import Penalty
from .pilot import PilotFit, find_exact_fit_nodes, find_separating_columns
from .problem import Problem
from .result import CovariateDistribution, PenalizedFit
from .sandwich import compute_corrected_se, compute_louis_information, compute_sandwich_se
from .settings import PenalizedSettings

NOT_CONVERGED_MESSAGE = (
    "EM did not converge: some parameters are weakly identified, so the estimates may be "
    "inaccurate. Remove the columns that are mostly missing, or use jss.fit."
)
REGULARIZATION_MESSAGE = (
    "The likelihood has no clear maximum ({cause}), so each standardised slope was given a weakly "
    "informative normal prior. The magnitudes of large coefficients depend on that prior."
)


def build_result(
    pilot: PilotFit,
    em_result: EMResult[np.ndarray],
    tuning: TuningResult,
    penalty: Penalty[np.ndarray],
    settings: PenalizedSettings,
) -> PenalizedFit:
    """Return the `PenalizedFit` of `em_result`, which was computed with `penalty`."""
    problem, params = pilot.problem, em_result.params
    dataset, layout = problem.dataset, problem.layout
    beta = get_slopes(layout, params)
    is_active = (beta != 0) | problem.forced_mask
    completion = compute_completion(problem, params, pilot.sample)
    information = compute_louis_information(
        problem, params, completion, is_active, pilot.prior_precision
    )
    compute_se = compute_corrected_se if settings.se == "corrected" else compute_sandwich_se
    active_se = compute_se(information, index_tree(penalty, is_active), beta[is_active])

    # `problem` also divides y by `y_scale`, which `to_user_units` does not undo.
    selected, y_scale = problem.columns[is_active], problem.y_scale
    standardization = Standardization(
        dataset.center, dataset.scale, problem.y_center, np.asarray(y_scale), dataset.n
    )
    coef, se = np.zeros(dataset.p), np.zeros(dataset.p)
    centered_intercept = y_scale * params.coef[layout.response_node, 0]
    coef[selected], intercept = to_user_units(
        standardization, y_scale * beta[is_active], centered_intercept, selected
    )
    se[selected], _ = to_user_units(standardization, y_scale * active_se, 0.0, selected)
    se[dataset.unidentified] = np.nan

    missing_counts = np.zeros(dataset.p, dtype=int)
    missing_counts[dataset.incomplete] = np.isnan(dataset.X[:, dataset.incomplete]).sum(axis=0)
    converged = bool(em_result.converged and pilot.converged)
    uses_student_t = layout.is_linear and settings.se == "corrected"
    return PenalizedFit(
        coef=coef,
        se=se,
        selected=np.isin(np.arange(dataset.p), selected),
        intercept=float(intercept),
        sigma=float(y_scale * np.sqrt(params.variance[layout.response_node])),
        lam=float(tuning.lam),
        converged=converged,
        penalty=settings.penalty,
        tuning=tuning.tuning,
        family=dataset.family.name,
        n=dataset.n,
        rows_dropped=dataset.rows_dropped,
        missing=missing_counts,
        labels=dataset.labels,
        degrees_of_freedom=max(dataset.n - 1 - len(selected), 1) if uses_student_t else np.inf,
        notes=_collect_notes(pilot, params, selected, converged),
        schema=dataset.schema,
        covariates=_estimate_covariate_distribution(problem, completion),
    )


def _estimate_covariate_distribution(
    problem: Problem, completion: Completion
) -> CovariateDistribution:
    end, columns = problem.layout.response_index, problem.columns
    moments = completion.moments[:end, :end] / problem.n
    mean = moments[0, 1:]
    covariance = moments[1:, 1:] - np.outer(mean, mean)
    std, scale = np.sqrt(np.diag(covariance)), problem.dataset.scale[columns]
    center = problem.dataset.center[columns]
    return CovariateDistribution(
        columns, center + scale * mean, scale * std, covariance / np.outer(std, std)
    )


def _collect_notes(
    pilot: PilotFit, params: Params[np.ndarray], selected: np.ndarray, converged: bool
) -> tuple[str, ...]:
    layout, names = pilot.problem.layout, pilot.problem.dataset.schema.names
    notes = [str(warning) for warning in pilot.problem.dataset.collect_warnings()]
    if not converged:
        notes.append(NOT_CONVERGED_MESSAGE)
    if pilot.is_regularized:
        cause = "too few rows are complete"
        if not layout.is_linear:
            separating_names = format_list(names[j] for j in find_separating_columns(pilot))
            cause = f"the classes are nearly separated, mainly by {separating_names}"
        notes.append(REGULARIZATION_MESSAGE.format(cause=cause))
    if layout.response_node in find_exact_fit_nodes(params):
        selected_names = format_list(names[j] for j in sorted(selected))
        notes.append(
            f"The response is an exact function of {selected_names}. "
            "Check that none of these columns is derived from the response."
        )
    return tuple(notes)
