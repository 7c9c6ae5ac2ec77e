"""SCAD for complete data without a usable unpenalised estimate: many or collinear columns.

Without missing values Q is the log likelihood, so IC_Q needs no such estimate. Shrinkage is strong
here, so the estimate at lambda is the unpenalised refit of the variables that SCAD selects, whether
lambda is given or tuned.

The path starts at the null model, and each fit is warm-started from the previous one. EM runs on a
working set of columns, which grows until no other column has a gradient above lambda. The
likelihood is unbounded in sigma here, so the linear model is fitted by penalised least squares,
with y in units of its standard deviation.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ..data.dataset import Dataset
from .batch import get_padded_size, run_tasks
from .completion import ImportanceSample
from .criterion import MIN_Z_SCORE, compute_cost_per_variable
from .em import EMTask, StoppingRule
from .estep import PatternStatistics
from .identifiability import MIN_EXCESS_ROWS
from .model import EXACT_FIT_VARIANCE, RIDGE, VARIANCE_FLOOR, LogisticCoding, Params, RowLayout
from .penalties import EXCLUSION_RATE, ZERO_PENALTY, Penalty, build_scad_penalty, restrict_penalty
from .pilot import PilotFit
from .problem import build_problem

STOPPING_RULE = StoppingRule(1e-10, 2000)
LAMBDA_DECAY = 0.93
"""The ratio of consecutive lambdas on the path."""

MIN_INACTIVE_COLUMNS = 12
"""The working set has at least this many columns in addition to the active ones, if they exist."""

PATH_SIZE_MARGIN = 15
"""The path ends at twice the size of the best model so far, plus this many variables."""

KKT_MARGIN = 1 + 1e-6
"""A column violates the optimality conditions if its gradient exceeds lambda by this factor."""

CRITERION_ATOL = 1e-6


class _PathPoint(NamedTuple):
    lam: float
    intercept: float
    beta: np.ndarray
    residual: np.ndarray
    deviance: float
    converged: bool


class _PathSolver:
    """Computes penalised fits of one complete data set on working sets of its columns."""

    def __init__(self, dataset: Dataset, columns: np.ndarray) -> None:
        self.is_linear = dataset.family.is_gaussian
        self.Z = dataset.standardize_columns(columns)
        self.y = (dataset.y - dataset.y.mean()) / dataset.y.std() if self.is_linear else dataset.y
        self.forced_mask = np.isin(columns, dataset.always)
        self.ridge = 0.0 if self.is_linear else RIDGE

    def compute_scores(self, point: _PathPoint) -> np.ndarray:
        """Return the absolute gradient of each inactive column, and 0 for an active one."""
        return np.where(point.beta == 0, np.abs(point.residual @ self.Z) / len(self.y), 0.0)

    def find_active_columns(self, point: _PathPoint) -> np.ndarray:
        """Return the indices of the columns that are forced or have a nonzero coefficient."""
        return np.flatnonzero((point.beta != 0) | self.forced_mask)

    def fit_null_model(self) -> _PathPoint:
        """Return the fit with only the intercept and the forced columns."""
        beta = np.zeros(len(self.forced_mask))
        origin = _PathPoint(EXCLUSION_RATE, 0.0, beta, self.y, np.inf, False)
        return self._solve_working_set(origin, EXCLUSION_RATE, np.flatnonzero(self.forced_mask))

    def refit_unpenalized(self, point: _PathPoint) -> _PathPoint:
        """Return the unpenalised fit of the active columns of `point`."""
        refit = self._solve_working_set(point, 0.0, self.find_active_columns(point))
        return refit._replace(lam=point.lam)

    def fit_at_lambda(self, point: _PathPoint, lam: float) -> _PathPoint:
        """Return the fit at `lam`, warm-started from `point`."""
        scores = self.compute_scores(point)
        while True:
            active, priority = self.find_active_columns(point), -scores
            priority[active] = -np.inf
            size = min(get_padded_size(len(active) + MIN_INACTIVE_COLUMNS), len(scores))
            working_set = np.argpartition(priority, size - 1)[:size]
            point = self._solve_working_set(point, lam, np.sort(working_set))
            scores = self.compute_scores(point)
            is_optimal = np.delete(scores, working_set).max(initial=0) <= KKT_MARGIN * lam
            if not point.converged or is_optimal:
                return point

    def _solve_working_set(
        self, point: _PathPoint, lam: float, working_set: np.ndarray
    ) -> _PathPoint:
        n, size, padded_size = len(self.y), len(working_set), get_padded_size(len(working_set))
        layout = RowLayout(padded_size, 0, 0, 0, self.is_linear)
        values, coef = np.zeros((n, layout.column_count)), np.zeros((1, layout.column_count))
        values[:, 0], values[:, 1 : 1 + size], values[:, -1] = 1.0, self.Z[:, working_set], self.y
        coef[0, 0], coef[0, 1 : 1 + size] = point.intercept, point.beta[working_set]
        forced_mask = np.pad(self.forced_mask[working_set], (0, padded_size - size))
        is_padding = np.arange(padded_size) >= size
        penalty = restrict_penalty(build_scad_penalty(lam), forced_mask, is_padding)
        data, initial_params = self.build_em_data(values), Params(coef, np.ones(1))
        task = EMTask(data, initial_params, float(n), self.ridge, has_fixed_variance=True)
        [(params, converged)] = run_tasks(layout, [task], [penalty], STOPPING_RULE)
        beta = np.zeros_like(point.beta)
        beta[working_set] = params.coef[0, 1 : 1 + size]
        predictor = values @ params.coef[0]
        if self.is_linear:
            residual = self.y - predictor
            deviance = n * np.log(max(np.mean(residual**2), VARIANCE_FLOOR))
        else:
            residual = self.y - expit(predictor)
            deviance = 2 * np.sum(np.logaddexp(0, predictor) - self.y * predictor)
        return _PathPoint(lam, params.coef[0, 0], beta, residual, deviance, bool(converged))

    def build_em_data(self, values: np.ndarray) -> PatternStatistics[np.ndarray] | ImportanceSample:
        """Return the complete rows `values` as the `data` of an `EMTask`."""
        if self.is_linear:
            return PatternStatistics(
                values.T @ values, values[:0], np.zeros((0, 0), dtype=int), np.zeros(0)
            )
        identity, row_index = np.eye(values.shape[1]), np.arange(len(values))
        coding = LogisticCoding(identity[:, -1:], identity[:, :1])
        return ImportanceSample(values, row_index, np.zeros(len(values)), coding)


def fit_high_dimensional(
    dataset: Dataset, columns: np.ndarray, criterion: str | None, lam: float | None
) -> tuple[PilotFit, float, Penalty[np.ndarray]]:
    """Return the unpenalised refit of the selected columns, lambda, and the refit's zero penalty.

    If `lam` is None, lambda minimises `criterion`.
    """
    solver = _PathSolver(dataset, columns)
    if lam is None:
        point = _tune_lambda(solver, criterion)
    else:
        point = solver.refit_unpenalized(_follow_path(solver, lam))
    active = solver.find_active_columns(point)
    problem = build_problem(dataset, columns[active], np.empty(0, dtype=int), mnar=False)
    variance = np.exp(point.deviance / dataset.n) if solver.is_linear else 1.0
    params = Params(np.array([[point.intercept, *point.beta[active], 0.0]]), np.array([variance]))
    task = EMTask(solver.build_em_data(problem.values), params, float(dataset.n), solver.ridge)
    penalty = restrict_penalty(ZERO_PENALTY, problem.forced_mask, problem.excluded_mask)
    return PilotFit(problem, task, point.converged), point.lam, penalty


def _init_path(solver: _PathSolver) -> _PathPoint:
    """Return the null model, at the smallest lambda for which it is optimal."""
    point = solver.fit_null_model()
    return point._replace(lam=KKT_MARGIN * solver.compute_scores(point).max())


def _tune_lambda(solver: _PathSolver, criterion: str | None) -> _PathPoint:
    """Return the unpenalised refit that minimises `criterion` along the path."""
    n, forced_count = len(solver.y), int(solver.forced_mask.sum())
    cost = compute_cost_per_variable(criterion, n, len(solver.forced_mask) - forced_count)

    def count_selected(point: _PathPoint) -> int:
        return int(np.count_nonzero(point.beta)) - forced_count

    def compute_criterion(point: _PathPoint) -> float:
        return point.deviance + cost * count_selected(point)

    best = point = _init_path(solver)
    while True:
        variance = np.mean(point.residual**2)
        if variance < EXACT_FIT_VARIANCE or point.lam < MIN_Z_SCORE * np.sqrt(variance / n):
            return best
        previous_support = point.beta != 0
        point = solver.fit_at_lambda(point, LAMBDA_DECAY * point.lam)
        max_size = min((n - forced_count) // 2, 2 * count_selected(best) + PATH_SIZE_MARGIN)
        if count_selected(point) > max_size:
            return best
        if (previous_support != (point.beta != 0)).any():
            refit = solver.refit_unpenalized(point)
            if compute_criterion(refit) < compute_criterion(best) - CRITERION_ATOL:
                best = refit


def _follow_path(solver: _PathSolver, lam: float) -> _PathPoint:
    """Return the penalised fit at `lam`, or raise ValueError if the model saturates before it."""
    point = _init_path(solver)
    while point.lam > lam:
        point = solver.fit_at_lambda(point, max(LAMBDA_DECAY * point.lam, lam))
        if np.count_nonzero(point.beta) > len(solver.y) - MIN_EXCESS_ROWS:
            raise ValueError(
                f"lam={lam:g} is too small: at lam={point.lam:.3g} the model already has "
                f"{np.count_nonzero(point.beta)} variables for {len(solver.y)} rows. Increase lam."
            )
    return point._replace(lam=lam)
