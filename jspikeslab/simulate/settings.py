"""The settings of a simulated data set: defaults, constraints and applicability conditions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from ..core.validation import format_choice_hint, validate_choice, validate_integer, validate_real
from ..data.labels import get_labels
from ..data.schema import Schema
from ..families.registry import FAMILY_NAMES, get_family
from .generators import NOISE_DISTRIBUTIONS, PATTERNS, PLACEMENTS

MAX_MATRIX_ELEMENTS = 2**31 - 1  # of one generated design matrix
MAX_MAGNITUDE = 1e30  # of signal, intercept and sigma, because data are drawn in float32
MAX_TRIALS = 10**5  # for the same reason


class Settings(TypedDict):
    """The validated keywords of `Design`. A setting that does not apply is absent."""

    X: np.ndarray | None
    n: int
    p: int
    correlation: NotRequired[str]
    rho: NotRequired[float]
    block_size: NotRequired[int]
    beta: tuple[float, ...] | None
    s: NotRequired[int]
    signal: NotRequired[float]
    signal_unit: NotRequired[str]
    pattern: NotRequired[str]
    placement: NotRequired[str]
    family: str
    intercept: float
    sigma: NotRequired[float]
    noise: NotRequired[str]
    df: NotRequired[float]
    dispersion: NotRequired[float]
    trials: NotRequired[int | None]
    censor_at: NotRequired[float | None]
    max_offset: float | None
    cluster_size: int | None
    cluster_sd: NotRequired[float]
    missing: str
    missing_rate: NotRequired[float]
    missing_columns: NotRequired[int]
    missing_strength: NotRequired[float]


class Condition(NamedTuple):
    """When a setting applies, as a predicate on the preceding settings and as text."""

    is_met: Callable[[Settings], bool]
    description: str


UNCONDITIONAL = Condition(lambda _: True, "")


class SettingRule(NamedTuple):
    """The rule for one setting. Its functions receive the preceding ones in `SETTING_RULES`."""

    get_default: Callable[[Settings], object]
    validate: Callable[[str, object, Settings], object]
    condition: Condition = UNCONDITIONAL


def _require_value(name: str, *values: str) -> Condition:
    description = f"{name} is {' or '.join(map(repr, values))}"
    return Condition(lambda settings: settings.get(name) in values, description)


def _require_omitted(name: str) -> Condition:
    return Condition(lambda settings: settings.get(name) is None, f"{name} is not given")


def _make_choice_rule(*choices: str, condition: Condition = UNCONDITIONAL) -> SettingRule:
    """Return the rule for one of `choices`, the first by default."""
    return SettingRule(
        lambda _: choices[0],
        lambda name, value, _: validate_choice(name, value, choices),
        condition,
    )


def _make_real_rule(
    default: float,
    constraint_description: str,
    predicate: Callable[[float], bool],
    condition: Condition = UNCONDITIONAL,
) -> SettingRule:
    return SettingRule(
        lambda _: default,
        lambda name, value, _: validate_real(name, value, constraint_description, predicate),
        condition,
    )


def _make_count_rule(
    get_default: Callable[[Settings], int], minimum: int, condition: Condition
) -> SettingRule:
    """Return the rule for an integer in [minimum, p]."""
    return SettingRule(
        get_default,
        lambda name, value, settings: validate_integer(name, value, minimum, settings["p"]),
        condition,
    )


def _make_optional(rule: SettingRule) -> SettingRule:
    """Return `rule` with the default None, which disables the setting."""
    return rule._replace(
        get_default=lambda _: None,
        validate=lambda name, value, settings: (
            None if value is None else rule.validate(name, value, settings)
        ),
    )


def _make_size_rule(axis: int, minimum: int) -> SettingRule:
    return SettingRule(
        lambda settings: None if settings["X"] is None else settings["X"].shape[axis],
        partial(_validate_size, axis, minimum),
    )


def _validate_matrix(name: str, value: object, _: Settings) -> np.ndarray | None:
    if value is None:
        return None
    X = np.asarray(value)
    if X.dtype == object:  # a data frame of mixed numeric types
        try:
            X = X.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"X must contain only numbers ({error}).") from None
    if X.ndim != 2 or X.dtype.kind not in "biuf" or 0 in X.shape:
        raise ValueError(f"X must be a non-empty numeric matrix, got {X.dtype} of shape {X.shape}.")
    if X.dtype.kind == "f" and not np.isfinite(X).all():
        row, column = np.argwhere(~np.isfinite(X))[0]
        raise ValueError(
            f"X must be finite, but X[{row}, {column}] is {X[row, column]}. The response is "
            "simulated from a complete X; to add missing values afterwards, set `missing`."
        )
    return X


def _validate_size(axis: int, minimum: int, name: str, value: object, settings: Settings) -> int:
    if value is None:
        raise ValueError(
            f"{name} is required: give the number of {('rows', 'columns')[axis]}, or X."
        )
    size, X = validate_integer(name, value, minimum), settings["X"]
    if X is not None and size != X.shape[axis]:
        raise ValueError(f"{name} = {size} but X has shape {X.shape}. Omit {name}.")
    if X is None and size * settings.get("n", 1) > MAX_MATRIX_ELEMENTS:
        raise ValueError(
            f"{name} = {size} is too large: n * p must be at most {MAX_MATRIX_ELEMENTS}."
        )
    return size


def _validate_rho(name: str, value: object, settings: Settings) -> float:
    if settings["correlation"] == "ar1":
        return validate_real(name, value, "in (-1, 1)", lambda rho: -1 < rho < 1)
    return validate_real(name, value, "in [0, 1)", lambda rho: 0 <= rho < 1)


def _validate_beta(name: str, value: object, settings: Settings) -> tuple[float, ...] | None:
    if value is None:
        return None
    beta, p = np.asarray(value), settings["p"]
    if beta.ndim != 1 or len(beta) > p:
        raise ValueError(f"beta must be a list of at most p = {p} numbers, got {value}.")
    return tuple(validate_real("Each entry of beta", entry) for entry in beta.tolist())


def _has_valid_magnitude(value: float) -> bool:
    return abs(value) < MAX_MAGNITUDE


def _is_valid_scale(value: float) -> bool:
    return 0 < value < MAX_MAGNITUDE


_WITHOUT_BETA = _require_omitted("beta")
_WITH_NOISE = _require_value(
    "family", *(name for name in FAMILY_NAMES if get_family(name).has_noise_variance)
)
_WITH_MISSING_VALUES = _require_value("missing", "mcar", "mar", "mnar")

SETTING_RULES: dict[str, SettingRule] = {
    "X": SettingRule(lambda _: None, _validate_matrix),
    "n": _make_size_rule(axis=0, minimum=2),
    "p": _make_size_rule(axis=1, minimum=1),
    "correlation": _make_choice_rule(
        "independent", "ar1", "equicorrelated", "block", condition=_require_omitted("X")
    ),
    "rho": SettingRule(
        lambda _: 0.5,
        _validate_rho,
        _require_value("correlation", "ar1", "equicorrelated", "block"),
    ),
    "block_size": _make_count_rule(
        lambda settings: min(10, settings["p"]), 1, _require_value("correlation", "block")
    ),
    "beta": SettingRule(lambda _: None, _validate_beta),
    "s": _make_count_rule(lambda settings: min(5, settings["p"]), 0, _WITHOUT_BETA),
    "signal": _make_real_rule(1.0, "in (-1e30, 1e30)", _has_valid_magnitude, _WITHOUT_BETA),
    "signal_unit": _make_choice_rule("absolute", "threshold", condition=_WITHOUT_BETA),
    "pattern": _make_choice_rule(*PATTERNS, condition=_WITHOUT_BETA),
    "placement": _make_choice_rule(*PLACEMENTS, condition=_WITHOUT_BETA),
    "family": _make_choice_rule(*FAMILY_NAMES),
    "intercept": _make_real_rule(0.0, "in (-1e30, 1e30)", _has_valid_magnitude),
    "sigma": _make_real_rule(1.0, "in (0, 1e30)", _is_valid_scale, _WITH_NOISE),
    "noise": _make_choice_rule(*NOISE_DISTRIBUTIONS, condition=_WITH_NOISE)._replace(
        get_default=lambda settings: (
            settings["family"] if settings["family"] in NOISE_DISTRIBUTIONS else "gaussian"
        )
    ),
    "df": _make_real_rule(3.0, "> 2", lambda df: df > 2, _require_value("noise", "student_t")),
    "dispersion": _make_real_rule(
        5.0, "in (0, 1e30)", _is_valid_scale, _require_value("family", "negative_binomial")
    ),
    "trials": _make_optional(
        SettingRule(
            lambda _: 1,
            lambda name, value, _: validate_integer(name, value, 1, MAX_TRIALS),
            _require_value("family", "binomial"),
        )
    ),
    "censor_at": _make_optional(
        _make_real_rule(
            0.0, "in (-1e30, 1e30)", _has_valid_magnitude, _require_value("family", "gaussian")
        )
    ),
    "max_offset": _make_optional(_make_real_rule(1.0, "in (0, 1e30)", _is_valid_scale)),
    "cluster_size": _make_optional(
        SettingRule(
            lambda _: 1,
            lambda name, value, settings: validate_integer(name, value, 1, settings["n"]),
        )
    ),
    "cluster_sd": _make_real_rule(
        1.0,
        "in [0, 1e30)",
        lambda std: 0 <= std < MAX_MAGNITUDE,
        Condition(lambda settings: settings["cluster_size"] is not None, "cluster_size is given"),
    ),
    "missing": _make_choice_rule("none", "mcar", "mar", "mnar"),
    "missing_rate": _make_real_rule(
        0.2, "in [0, 1)", lambda rate: 0 <= rate < 1, _WITH_MISSING_VALUES
    ),
    "missing_columns": _make_count_rule(lambda settings: settings["p"], 1, _WITH_MISSING_VALUES),
    "missing_strength": _make_real_rule(
        1.0,
        "in [-100, 100]",
        lambda strength: abs(strength) <= 100,
        _require_value("missing", "mar", "mnar"),
    ),
}


def resolve_settings(keywords: Mapping[str, object]) -> Settings:
    """Validate `keywords` and add the defaults. Settings that do not apply are omitted."""
    for name in keywords:
        if name not in SETTING_RULES:
            raise ValueError(
                f"{name!r} is not a data setting. {format_choice_hint(name, SETTING_RULES)}"
            )
    values: dict[str, object] = {}
    settings = cast(Settings, values)  # an alias, as a TypedDict accepts only literal keys
    for name, rule in SETTING_RULES.items():
        if rule.condition.is_met(settings):
            value = keywords[name] if name in keywords else rule.get_default(settings)
            if name == "beta" and get_labels(value, name) is not None:
                value = get_schema(keywords.get("X"), settings["p"]).align_values(value, name)
            values[name] = rule.validate(name, value, settings)
    return settings


def get_schema(X: object, p: int) -> Schema:
    """Return the schema of a numeric matrix or frame `X` with `p` columns. `X` may be None."""
    return Schema.from_labels(get_labels(X, "X", axis=1), p)


def make_inapplicable_error(name: str) -> ValueError:
    """Return the error for the setting `name`, which was given although it does not apply."""
    description = SETTING_RULES[name].condition.description
    return ValueError(f"{name} has no effect here: it applies only when {description}.")
