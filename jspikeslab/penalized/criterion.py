"""Select lambda by an information criterion along a regularisation path.

`tuning="likelihood"` minimises -2 log likelihood + c_n, on the observed data. `tuning="icq"`
minimises IC_Q = -2 Q(estimate at lambda | unpenalised estimate) + c_n. Q counts the unpenalised
fit's imputations as data, so IC_Q selects more false variables as the missing fraction grows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .batch import index_tree, run_paths
from .em import StoppingRule
from .likelihood import compute_log_likelihood, compute_q_function
from .model import Params, get_slopes
from .pilot import PilotFit

CRITERIA = ("bic", "aic", "ebic")
PATH_LENGTH = 48
PATH_STOPPING_RULE = StoppingRule(1e-3, 100)
"""Accurate enough to rank the fits of a path. The selected fit is refined afterwards."""

MIN_Z_SCORE = 0.25
"""The smallest lambda of a path retains a coefficient with this absolute z-score."""


class TuningResult(NamedTuple):
    """The selected lambda, an approximate estimate at it, and the rule that selected it."""

    lam: float
    initial_params: Params[np.ndarray]
    tuning: str | None


def compute_cost_per_variable(criterion: str | None, n: int, p: int) -> float:
    """Return c_n divided by the model size. None means "bic", or "ebic" if p > n / 2.

    Examples:
        >>> compute_cost_per_variable("aic", 60, 8)
        2.0
        >>> round(compute_cost_per_variable(None, 60, 8), 2)
        4.09
    """
    criterion = criterion or ("ebic" if 2 * p > n else "bic")
    multiplicity_cost = 2 * np.log(max(p, 1)) if criterion == "ebic" else 0.0
    return 2.0 if criterion == "aic" else float(np.log(n) + multiplicity_cost)


def compute_lambda_range(pilot: PilotFit, penalty: str) -> tuple[float, float]:
    """Return a lambda that selects nearly every variable, and one that selects none."""
    problem, y_index = pilot.problem, pilot.problem.layout.response_index
    moments = pilot.completion.moments / problem.n
    forced = np.flatnonzero([True, *problem.forced_mask])
    null_coef = np.linalg.solve(moments[np.ix_(forced, forced)], moments[forced, y_index])
    variance = pilot.params.variance[problem.layout.response_node]
    score = np.abs(moments[1:y_index, y_index] - moments[1:y_index, forced] @ null_coef) / variance
    if penalty == "scad":
        min_lambda = MIN_Z_SCORE / np.sqrt(problem.n)
        entry_lambdas = np.maximum(score * pilot.slope_scale, abs(pilot.beta) / pilot.slope_scale)
    else:
        min_lambda, entry_lambdas = MIN_Z_SCORE**2 / problem.n, score * abs(pilot.beta)
    return min_lambda, 1.5 * entry_lambdas[problem.penalized_mask].max(initial=min_lambda)


def tune_by_criterion(
    pilots: Sequence[PilotFit], penalty: str, tuning: str, criterion: str | None
) -> list[TuningResult]:
    """Return the point that minimises the criterion on the path of each pilot fit."""
    layout = pilots[0].problem.layout
    grids = [np.geomspace(*compute_lambda_range(pilot, penalty), PATH_LENGTH) for pilot in pilots]
    penalties = [
        pilot.build_penalty(penalty, grid[:, None])
        for pilot, grid in zip(pilots, grids, strict=True)
    ]
    paths = run_paths(layout, [pilot.task for pilot in pilots], penalties, PATH_STOPPING_RULE)
    return [
        _select_path_point(pilot, grid, path.params, tuning, criterion)
        for pilot, grid, path in zip(pilots, grids, paths, strict=True)
    ]


def _select_path_point(
    pilot: PilotFit, grid: np.ndarray, path: Params[np.ndarray], tuning: str, criterion: str | None
) -> TuningResult:
    problem = pilot.problem
    cost = compute_cost_per_variable(criterion, problem.n, int(problem.penalized_mask.sum()))
    model_costs = cost * np.count_nonzero(get_slopes(problem.layout, path), axis=1)
    compute_fit = compute_q_function if tuning == "icq" else compute_log_likelihood
    best_index = int(np.nanargmin(model_costs - 2 * compute_fit(pilot, path)))
    return TuningResult(float(grid[best_index]), index_tree(path, best_index), tuning)
