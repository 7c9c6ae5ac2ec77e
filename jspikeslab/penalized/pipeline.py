"""Select an algorithm for each validated data set, and fit those of equal layout together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.dataset import Dataset
from .batch import run_tasks
from .completion import check_memory
from .criterion import TuningResult, tune_by_criterion
from .em import EMResult
from .high_dimensional import fit_high_dimensional
from .identifiability import describe_nonidentifiability
from .model import RowLayout
from .pilot import FINAL_STOPPING_RULE, PilotFit, find_exact_fit_nodes, fit_pilots
from .problem import Problem, build_problem
from .random_effects import approximate_likelihood, estimate_lambdas
from .report import build_result
from .result import PenalizedFit
from .settings import PenalizedSettings

FitResults = dict[int, PenalizedFit | ValueError]


class FitRequest(NamedTuple):
    """One data set, the indices of its auxiliary columns, and its seed."""

    dataset: Dataset
    auxiliary: np.ndarray
    seed: int


def fit_requests(requests: dict[int, FitRequest], settings: PenalizedSettings) -> FitResults:
    """Return the result of each request, or the ValueError that it raised, under its key."""
    results: FitResults = {}
    groups: dict[tuple[RowLayout, int], dict[int, Problem]] = {}
    for key, request in requests.items():
        try:
            routed = _route_request(request, settings)
        except ValueError as error:
            results[key] = error
            continue
        if isinstance(routed, PenalizedFit):
            results[key] = routed
        else:
            groups.setdefault((routed.layout, routed.penalized_mask.sum()), {})[key] = routed
    for problems in groups.values():
        seeds = {key: requests[key].seed for key in problems}
        results |= _fit_group(problems, seeds, settings)
    return results


def _route_request(request: FitRequest, settings: PenalizedSettings) -> Problem | PenalizedFit:
    """Return a problem that starts from a pilot estimate, or the result of a fit without one."""
    dataset, auxiliary = request.dataset, request.auxiliary
    nonconstant = np.flatnonzero(~dataset.constant)
    candidates = np.setdiff1d(nonconstant, auxiliary)
    is_incomplete = dataset.incomplete[candidates].any()
    columns = nonconstant if is_incomplete else candidates
    cause = describe_nonidentifiability(dataset, columns)
    requirement = settings.pilot_requirement or (
        "EM with missing values" if is_incomplete else None
    )
    if cause and requirement:
        remedy = (
            "Use jss.fit" if is_incomplete else "Use penalty='scad' and default tuning, or jss.fit"
        )
        raise ValueError(
            f"{requirement} requires an unpenalised estimate, which does not exist: {cause}. "
            f"{remedy}, or remove columns."
        )
    if requirement or not (cause or _is_high_dimensional(dataset, columns)):
        problem = build_problem(dataset, columns, auxiliary, settings.missing == "mnar")
        check_memory(problem, settings.num_draws)
        return problem
    return _fit_by_path(dataset, columns, settings, settings.lam)


def _is_high_dimensional(dataset: Dataset, columns: np.ndarray) -> bool:
    """Return whether the columns are complete, more than n / 2, and not all in `always`."""
    has_many_columns = len(columns) > max(dataset.n / 2, len(dataset.always))
    return has_many_columns and not dataset.incomplete[columns].any()


def _fit_by_path(
    dataset: Dataset, columns: np.ndarray, settings: PenalizedSettings, lam: float | None
) -> PenalizedFit:
    refit, lam, penalty = fit_high_dimensional(dataset, columns, settings.criterion, lam)
    tuning = TuningResult(lam, refit.params, settings.tuning_rule)
    return build_result(refit, EMResult(refit.params, refit.converged), tuning, penalty, settings)


def _fit_group(
    problems: dict[int, Problem], seeds: dict[int, int], settings: PenalizedSettings
) -> FitResults:
    """Fit problems that have the same layout and the same number of penalised columns."""
    all_pilots = fit_pilots(list(problems.values()), list(seeds.values()), settings.num_draws)
    results: FitResults = {}
    pilots, likelihoods = {}, []
    for key, pilot in zip(problems, all_pilots, strict=True):
        try:
            _check_covariates(pilot)
            if settings.tuning == "re" and pilot.problem.penalized_mask.any():
                likelihoods.append(approximate_likelihood(pilot, settings.penalty))
            pilots[key] = pilot
        except ValueError as error:
            results[key] = error
    if not pilots:
        return results
    valid_pilots = list(pilots.values())
    if likelihoods:
        lambdas = estimate_lambdas(likelihoods, settings.penalty, [seeds[key] for key in pilots])
        tunings = [
            TuningResult(lam, pilot.params, "re")
            for lam, pilot in zip(lambdas, valid_pilots, strict=True)
        ]
    elif settings.lam is None and valid_pilots[0].problem.penalized_mask.any():
        tunings = tune_by_criterion(
            valid_pilots, settings.penalty, settings.tuning, settings.criterion
        )
    else:
        tunings = [
            TuningResult(settings.lam or 0.0, pilot.params, settings.tuning_rule)
            for pilot in valid_pilots
        ]
    pending = dict(zip(pilots, tunings, strict=True))
    if likelihoods and settings.penalty == "scad":
        # High-dimensional data use one estimator for any tuning, so `lam=fit.lam` reproduces a fit.
        for key, pilot in pilots.items():
            dataset, columns = pilot.problem.dataset, pilot.problem.columns
            if _is_high_dimensional(dataset, columns):
                lam = pending.pop(key).lam * pilot.slope_scale
                results[key] = _fit_by_path(dataset, columns, settings, lam)
    if pending:
        fits = _refine_fits([pilots[key] for key in pending], list(pending.values()), settings)
        results |= dict(zip(pending, fits, strict=True))
    return results


def _check_covariates(pilot: PilotFit) -> None:
    """Raise ValueError if the pilot estimate fits an incomplete covariate exactly."""
    problem, layout = pilot.problem, pilot.problem.layout
    for node in find_exact_fit_nodes(pilot.params):
        if node != layout.response_node:
            name = problem.get_column_name(layout.first_node_index + node)
            raise ValueError(
                f"Column {name!r} is collinear with other columns in its observed rows, so no "
                "unpenalised estimate exists. Remove it."
            )


def _refine_fits(
    pilots: Sequence[PilotFit], tunings: Sequence[TuningResult], settings: PenalizedSettings
) -> list[PenalizedFit]:
    """Run EM to convergence at each selected lambda, and return the results."""
    pairs = list(zip(pilots, tunings, strict=True))
    penalties = [pilot.build_penalty(settings.penalty, tuning.lam) for pilot, tuning in pairs]
    tasks = [pilot.task._replace(initial_params=tuning.initial_params) for pilot, tuning in pairs]
    em_results = run_tasks(pilots[0].problem.layout, tasks, penalties, FINAL_STOPPING_RULE)
    return [
        build_result(pilot, em_result, tuning, penalty, settings)
        for (pilot, tuning), em_result, penalty in zip(pairs, em_results, penalties, strict=True)
    ]
