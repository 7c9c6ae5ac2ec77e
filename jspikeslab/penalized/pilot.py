"""The pilot estimate: the unpenalised fit that initialises every penalised fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import eigh
from scipy.special import expit

from ..missing.tight_relations import find_tight_relations
from .batch import run_tasks
from .completion import Completion, ImportanceSample, compute_completion, draw_importance_sample
from .em import EMTask, StoppingRule
from .estep import compute_pattern_statistics
from .model import (
    EXACT_FIT_VARIANCE,
    RIDGE,
    Params,
    build_null_params,
    compute_prior_precision,
    get_slopes,
)
from .penalties import (
    ZERO_PENALTY,
    Penalty,
    build_adaptive_lasso_penalty,
    build_scad_penalty,
    restrict_penalty,
)
from .problem import Problem

FINAL_STOPPING_RULE = StoppingRule(1e-8, 2000)
PROPOSAL_STOPPING_RULE = StoppingRule(1e-3, 40)
PROPOSAL_ROUND_COUNT = 5
"""The number of times that the importance sample is redrawn at an improved estimate."""

MIN_COVARIATE_SCALE = 1e-4
"""Keeps the ridge of an exactly collinear column positive, so that a maximum exists."""

SEPARATION_THRESHOLD = 1e-3
"""Classes are separated if, in some direction, information / null information is below this."""


@dataclass(frozen=True, eq=False)
class PilotFit:
    """A problem, and an EM task whose initial parameters are its unpenalised estimate."""

    problem: Problem
    task: EMTask[np.ndarray]
    converged: bool
    is_regularized: bool = False  # whether the estimate needed the ridge

    @property
    def params(self) -> Params[np.ndarray]:
        """The unpenalised estimate."""
        return self.task.initial_params

    @property
    def beta(self) -> np.ndarray:
        """The unpenalised slopes of the response."""
        return get_slopes(self.problem.layout, self.params)

    @property
    def sample(self) -> ImportanceSample | None:
        """The importance sample, or None if the E-step is exact."""
        return self.task.data if isinstance(self.task.data, ImportanceSample) else None

    @property
    def prior_precision(self) -> np.ndarray:
        """The (node, column) prior precisions of all coefficients."""
        return compute_prior_precision(
            self.problem.layout, self.task.ridge, self.task.covariate_scale
        )

    @cached_property
    def completion(self) -> Completion:
        """The conditional distribution of the missing values under the unpenalised estimate."""
        return compute_completion(self.problem, self.params, self.sample)

    @property
    def slope_scale(self) -> float:
        """The unit of SCAD's slopes: the residual standard deviation, or 1 for a binary y."""
        problem = self.problem
        if not problem.layout.is_linear:
            return 1.0
        dof = problem.n - 1 - np.count_nonzero(~problem.excluded_mask)
        return np.sqrt(self.params.variance[problem.layout.response_node] * problem.n / dof)

    def build_penalty(self, name: str, lam: np.ndarray | float) -> Penalty[np.ndarray]:
        """Return the penalty `name` on the slopes. `lam` is a scalar or has shape (path, 1)."""
        unrestricted = (
            build_scad_penalty(lam, self.slope_scale)
            if name == "scad"
            else build_adaptive_lasso_penalty(lam, self.beta)
        )
        return restrict_penalty(unrestricted, self.problem.forced_mask, self.problem.excluded_mask)


def fit_pilots(problems: Sequence[Problem], seeds: Sequence[int], num_draws: int) -> list[PilotFit]:
    """Maximise each likelihood, with a ridge if it has no maximum. All must have one layout."""
    pilots = _maximize_likelihoods(problems, seeds, num_draws, 0.0)
    refit_indices = [i for i, pilot in enumerate(pilots) if _has_no_maximum(pilot)]
    if refit_indices:
        regularized_pilots = _maximize_likelihoods(
            [problems[i] for i in refit_indices],
            [seeds[i] for i in refit_indices],
            num_draws,
            RIDGE,
        )
        for i, pilot in zip(refit_indices, regularized_pilots, strict=True):
            pilots[i] = pilot
    return pilots


def find_exact_fit_nodes(params: Params[np.ndarray]) -> np.ndarray:
    """Return the indices of the linear nodes whose residuals are zero up to rounding."""
    return np.flatnonzero(params.variance < EXACT_FIT_VARIANCE)


def find_separating_columns(pilot: PilotFit) -> np.ndarray:
    """Return the columns that dominate a logistic fit's direction of minimum information."""
    weight = abs(_compute_min_relative_information(pilot)[1])
    return np.sort(pilot.problem.columns[~pilot.problem.excluded_mask][weight >= weight.max() / 3])


def _maximize_likelihoods(
    problems: Sequence[Problem], seeds: Sequence[int], num_draws: int, ridge: float
) -> list[PilotFit]:
    layout = problems[0].layout
    penalties = [
        restrict_penalty(ZERO_PENALTY, problem.forced_mask, problem.excluded_mask)
        for problem in problems
    ]
    estimates = [build_null_params(layout)] * len(problems)
    scales = [_compute_covariate_scale(problem, ridge) for problem in problems]
    has_proposal = layout.continuous_count and not layout.has_exact_e_step
    round_count = PROPOSAL_ROUND_COUNT if has_proposal else 0
    for stopping_rule in [*[PROPOSAL_STOPPING_RULE] * round_count, FINAL_STOPPING_RULE]:
        tasks = [
            EMTask(
                compute_pattern_statistics(problem)
                if layout.has_exact_e_step
                else draw_importance_sample(problem, params, num_draws, seed),
                params,
                float(problem.n),
                ridge,
                covariate_scale=scale,
            )
            for problem, params, seed, scale in zip(problems, estimates, seeds, scales, strict=True)
        ]
        results = run_tasks(layout, tasks, penalties, stopping_rule)
        estimates = [
            result.params if _is_finite(result.params) else task.initial_params
            for result, task in zip(results, tasks, strict=True)
        ]
    return [
        PilotFit(problem, task._replace(initial_params=params), bool(result.converged), ridge > 0)
        for problem, task, params, result in zip(problems, tasks, estimates, results, strict=True)
    ]


def _compute_covariate_scale(problem: Problem, ridge: float) -> np.ndarray:
    """Return (column,) ridge multipliers that preserve the variance of near-collinear relations."""
    layout = problem.layout
    scale, end = np.ones(layout.column_count), layout.first_node_index + layout.continuous_count
    if ridge and layout.continuous_count:
        Z = problem.dataset.standardize_columns(problem.columns[: end - 1])
        # In descending order of variance, so that a column in several relations gets the smallest.
        for relation in find_tight_relations(Z, np.arange(layout.complete_count, end - 1))[::-1]:
            scale[1 + relation.columns] = max(relation.variance, MIN_COVARIATE_SCALE)
    return scale


def _is_finite(params: Params[np.ndarray]) -> bool:
    return bool(np.isfinite(params.coef).all() and np.isfinite(params.variance).all())


def _has_no_maximum(pilot: PilotFit) -> bool:
    """Return whether the likelihood has no maximum, for a reason other than noise-free data."""
    problem, layout = pilot.problem, pilot.problem.layout
    exact_nodes = find_exact_fit_nodes(pilot.params)
    if len(exact_nodes):
        end = layout.first_node_index + exact_nodes[0] + 1
        return np.count_nonzero(~problem.missing_mask[:, :end].any(axis=1)) < end
    return not pilot.converged or (
        not layout.is_linear and _compute_min_relative_information(pilot)[0] < SEPARATION_THRESHOLD
    )


def _compute_min_relative_information(pilot: PilotFit) -> tuple[float, np.ndarray]:
    """Return a logistic fit's minimum ratio of information to null information, and its direction.

    They are the smallest generalised eigenvalue and the slopes of its eigenvector.
    """
    problem, (values, _, weight) = pilot.problem, pilot.completion
    mean = expit(values @ pilot.params.coef[problem.layout.response_node])
    design = values[:, np.flatnonzero([True, *~problem.excluded_mask])]
    information = (design.T * weight * mean * (1 - mean)) @ design
    null_information = (design.T * weight * problem.dataset.y.var()) @ design
    ratios, directions = eigh(information, null_information)
    return ratios[0], directions[1:, 0]
