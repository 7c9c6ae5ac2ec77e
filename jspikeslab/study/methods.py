"""The methods that fit the data sets of a study."""

import inspect
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..api import fit_many, sias
from ..api.batching import BatchPlan
from ..core.array_types import AnyArray
from ..core.validation import format_choice_hint, validate_choice
from ..data.batches import BatchInputs, FailedFit
from ..data.dataset import find_always_columns
from ..data.groups import ColumnGroups, read_group_labels
from ..data.row_inputs import RowInputs
from ..families.registry import get_family
from ..penalized.fit import fit_penalized_many
from ..penalized.result import PenalizedFit
from ..posterior.result import SELECTION_RULES
from ..simulate.simulator import Simulated
from . import presets
from .fingerprints import compute_method_fingerprint
from .grid import Label, Labels, Table, to_label, unwrap_value
from .rivals import RivalBackend, fit_estimator, is_estimator
from .scores import PointEstimate, ScoreTable
from .sources import DataSource, check_signature, get_display_name, hash_arrays
from .store import ResultRow

MISSING_DATA_TREATMENTS = ("model", "complete_cases", "mean", "oracle")
RESERVED_KEYWORDS: tuple[str, ...] = (
    "Xs",
    "ys",
    "prior",
    "penalty",
    "family",
    "seed",
    "progress",
    "weights",
)
RESERVED_KEYWORDS += tuple(vars(RowInputs()))


class BayesianBackend(NamedTuple):
    """A public batch function whose posteriors are scored on the device.

    Attributes:
        function: Defines the keyword arguments and their defaults, and validates them.
        planner: Returns the plan that `function` runs, from a subset of its arguments.
        default_rule: The default rule of `Posterior.select`.
    """

    function: Callable[..., object]
    planner: Callable[..., BatchPlan]
    default_rule: str

    def fit_batch(
        self, inputs: BatchInputs, keywords: Table, table: ScoreTable
    ) -> Mapping[int, FailedFit]:
        """Add the scores of each successful fit to `table`, and return the failures by index."""
        bound = inspect.signature(self.function).bind_partial(**keywords)
        bound.apply_defaults()
        bound.arguments["row_input_names"] = tuple(inputs.row_inputs.to_dict())
        names = inspect.signature(self.planner).parameters
        plan = self.planner(**{name: bound.arguments[name] for name in names})
        return plan.run(inputs, table.add_posteriors)


class PenalizedBackend(NamedTuple):
    """A public batch function whose point estimates are scored one at a time."""

    function: Callable[..., Sequence[PenalizedFit | FailedFit]]

    def fit_batch(
        self, inputs: BatchInputs, keywords: Table, table: ScoreTable
    ) -> Mapping[int, FailedFit]:
        """Add the scores of each successful fit to `table`, and return the failures by index."""
        with warnings.catch_warnings():  # the columns `error` and `note` record these
            warnings.filterwarnings("ignore", r"\d+ of \d+ data sets ")
            fits = self.function(inputs.Xs, inputs.ys, seed=inputs.seeds, **keywords)
        failures = {}
        for index, fit in enumerate(fits):
            if isinstance(fit, FailedFit):
                failures[index] = fit
                continue
            intervals = fit.coef_interval(table.level)
            estimate = PointEstimate(
                fit.coef, fit.selected, None, intervals, fit.sigma, fit.converged, fit.notes
            )
            table.add_point_estimate(index, estimate)
        return failures


Backend = BayesianBackend | PenalizedBackend | RivalBackend

FIT_BACKENDS: dict[str, BayesianBackend | PenalizedBackend] = {
    "bayes": BayesianBackend(fit_many.fit_many, fit_many.plan_batch, "median"),
    "sias": BayesianBackend(sias.fit_sias_many, sias.plan_batch, "map"),
    "scad": PenalizedBackend(partial(fit_penalized_many, penalty="scad")),
    "alasso": PenalizedBackend(partial(fit_penalized_many, penalty="alasso")),
}


@dataclass(frozen=True, eq=False)
class FitMethod:
    """One combination of fit and prior settings, validated for one data source.

    Attributes:
        labels: The settings as they appear in the results.
        fingerprints: Distinguish custom priors and methods of the same name.
        keywords: The keyword arguments of the backend's function.
        always: The indices of the columns that are in every model.
        rule: The rule of `Posterior.select`; None for the default of a point estimate.
        source: The source of the data sets.
        groups: The groups that the method selects, if any.
    """

    backend: Backend
    labels: Labels
    fingerprints: dict[str, str | None]
    keywords: Table
    always: np.ndarray
    rule: str | None
    source: DataSource
    groups: ColumnGroups | None = None

    def fit_and_score(
        self, data: Simulated, seeds: Sequence[int], level: float, diagnostics: bool
    ) -> list[ResultRow]:
        """Fit stacked data sets, and return their rows. Posterior draws stay on the device."""
        rows, treatment = self.source.get_row_inputs(data.y), self.labels.get("missing_data")
        inputs = _apply_missing_data_treatment(data, RowInputs(**rows), treatment, seeds)
        has_diagnostics = (
            diagnostics
            and not rows
            and self.groups is None
            and "preset" in self.labels
            and get_family(str(self.keywords["family"])).is_gaussian
        )
        leads = None if self.groups is None else self.groups.lead_indices
        table = ScoreTable(data, self.always, self.rule, level, has_diagnostics, leads)
        failures = self.backend.fit_batch(inputs, self.keywords, table)
        for index, failure in failures.items():
            table.add_failure(index, failure)
        return table.to_rows()


def iterate_methods(
    source: DataSource,
    fit_combinations: Sequence[Table],
    prior_combinations: Sequence[Table],
    level: float,
) -> Iterator[FitMethod]:
    """Yield a method for each combination of fit settings and, for "bayes", of prior settings.

    Settings that do not apply to a method are omitted from its labels.
    """
    for combination in fit_combinations:
        method = combination.get("method", "bayes")
        backend, value = _resolve_backend(method), unwrap_value(method)
        name = method if isinstance(method, str) else get_display_name(method)
        if source.row_input_names and backend is not FIT_BACKENDS["bayes"]:
            raise ValueError(
                f"Data with {' and '.join(source.row_input_names)} require method='bayes', got "
                f"{name!r}, which receives only X and y. Run that method in a study without them."
            )
        labels: Labels = {"method": name}
        fingerprints: dict[str, str | None] = {"prior": None}
        if name != value:
            fingerprints["method"] = compute_method_fingerprint(value)
        if source.may_have_missing_values:
            labels["missing_data"] = validate_choice(
                "missing_data", combination.get("missing_data", "model"), MISSING_DATA_TREATMENTS
            )
        option_names = _get_option_names(method)
        options = {key: value for key, value in combination.items() if key in option_names}
        if isinstance(backend, RivalBackend) and unwrap_value(options.get("select")) == "map":
            del options["select"]  # that rule requires draws
        labels |= {_get_column_name(key): to_label(key, value) for key, value in options.items()}
        keywords = {key: unwrap_value(value) for key, value in options.items()}
        select = keywords.pop("select", getattr(backend, "default_rule", None))
        rule = None if select is None else validate_choice("select", select, SELECTION_RULES)
        if isinstance(backend, RivalBackend):
            parameters = inspect.signature(backend.function).parameters
            context = {"family": source.family, "level": level}
            keywords |= {key: context[key] for key in context if key in parameters}
            check_signature(f"The method {name}", backend.function, 3, keywords)
        else:
            keywords["family"] = source.family
            backend.function([], [], **keywords)  # an empty batch validates the keywords
        always = find_always_columns(keywords.get("always"), source.schema)
        if "always" in keywords:  # the fits receive X without column names
            keywords["always"] = always if len(always) else None
        if backend is not FIT_BACKENDS["bayes"]:
            yield FitMethod(backend, labels, fingerprints, keywords, always, rule, source)
            continue
        groups, variables, forced_variables = None, source, always
        if keywords.get("groups") is not None:
            group_labels = read_group_labels(keywords["groups"], source.schema)
            groups = ColumnGroups.from_labels(group_labels, np.zeros(source.p, bool))
            keywords["groups"], fingerprints["grouping"] = groups.codes, hash_arrays(groups.codes)
            variables = replace(source, p=len(groups.labels), schema=groups.to_schema())
            forced_variables, always = (
                np.unique(groups.codes[always]),
                groups.expand_columns(always),
            )
        for prior_combination in prior_combinations:
            prior_labels, fingerprint, prior = presets.resolve_preset(
                variables, forced_variables, prior_combination
            )
            yield FitMethod(
                backend,
                prior_labels | labels,
                fingerprints | {"prior": fingerprint},
                keywords | {"prior": prior},
                always,
                rule,
                source,
                groups,
            )


def check_keys_used(
    fit_combinations: Sequence[Table],
    prior_combinations: Sequence[Table],
    methods: Sequence[FitMethod],
) -> None:
    """Raise ValueError if a key of the fit or prior tables applies to none of `methods`."""
    used_labels = {label for method in methods for label in method.labels}
    names = dict.fromkeys(str(method.labels["method"]) for method in methods)
    for key in dict.fromkeys(chain.from_iterable(fit_combinations)):
        if key == "missing_data" and key not in used_labels:
            raise ValueError("missing_data has no effect, because no data setting has `missing`.")
        if _get_column_name(key) not in used_labels:
            option_names = (
                _get_option_names(fit.get("method", "bayes")) for fit in fit_combinations
            )
            options = chain(["method", "missing_data"], *option_names)
            hint = format_choice_hint(key, dict.fromkeys(options))
            raise ValueError(f"{key!r} is not a fit setting of {' or '.join(names)}. {hint}")
    for key in dict.fromkeys(chain.from_iterable(prior_combinations)):
        if "preset" not in used_labels:
            raise ValueError(
                f"prior has no effect, because only method='bayes' uses it, got {list(names)}."
            )
        if key != "preset" and f"prior_{key}" not in used_labels:
            options = chain(["preset"], *map(presets.get_option_names, prior_combinations))
            hint = format_choice_hint(key, dict.fromkeys(options))
            raise ValueError(f"{key!r} is not a setting of these priors. {hint}")


def _resolve_backend(method: object) -> Backend:
    """Return the backend of a built-in method's name, an estimator or a function."""
    method = unwrap_value(method)
    if isinstance(method, type):
        raise ValueError(
            f"method must be an estimator instance or a function, got the class {method.__name__}. "
            f"Pass {method.__name__}()."
        )
    if is_estimator(method):
        return RivalBackend(partial(fit_estimator, method))
    if callable(method):
        return RivalBackend(method)
    try:
        return FIT_BACKENDS[validate_choice("method", method, FIT_BACKENDS)]
    except ValueError as error:
        raise ValueError(
            f"{error} It may also be a scikit-learn estimator or a function of (X, y, seed); in "
            "TOML, 'file.py:name'."
        ) from None


def _get_option_names(method: object) -> list[str]:
    """Return the keys of a fit table that apply to a method."""
    backend = _resolve_backend(method)
    parameters = list(inspect.signature(backend.function).parameters)
    if isinstance(backend, RivalBackend):
        names = [name for name in parameters[3:] if name not in ("family", "level")]
        if "seed" in names:
            raise ValueError(f"seed must be the third parameter of a method, got {parameters}.")
        return [] if is_estimator(unwrap_value(method)) else [*names, "select"]
    names = [name for name in parameters if name not in RESERVED_KEYWORDS]
    return [*names, "select"] if isinstance(backend, BayesianBackend) else names


def _get_column_name(option: str) -> str:
    """Return the result column of a fit option. `missing` is taken by the data setting."""
    return "assumed_missing" if option == "missing" else option


def _apply_missing_data_treatment(
    data: Simulated, rows: RowInputs[np.ndarray], treatment: Label, seeds: Sequence[int]
) -> BatchInputs:
    """Return the inputs of the fits of stacked data sets, given `missing_data=treatment`."""
    X = data.X_complete if treatment == "oracle" else data.X
    if treatment == "complete_cases":
        X = np.broadcast_to(X, (len(seeds), *X.shape[-2:]))
        is_complete = np.logical_not(np.isnan(X).any(axis=2))

        def select_complete(values: AnyArray) -> list[object]:
            return list(map(operator.getitem, values, is_complete))

        Xs, ys = select_complete(X), select_complete(data.y)
        return BatchInputs(
            Xs, ys, seeds, has_shared_matrix=False, row_inputs=rows.map(select_complete)
        )
    if treatment == "mean":
        is_missing = np.isnan(X)
        observed_count = np.maximum(1, np.count_nonzero(~is_missing, axis=-2, keepdims=True))
        means = np.nansum(X, axis=-2, keepdims=True) / observed_count
        X = np.where(is_missing, means.astype(X.dtype), X)
    return BatchInputs(X, data.y, seeds, has_shared_matrix=X.ndim == 2, row_inputs=rows)
