"""Rival methods of a study: scikit-learn estimators, and functions of `(X, y, seed)`."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..data.batches import BatchInputs, FailedFit
from .grid import Table
from .scores import PointEstimate, ScoreTable

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

OUTPUT_NAMES = ("coef", "pip", "intervals")
PIP_TOLERANCE = 1e-6  # rounding error outside [0, 1]

_warnings_lock = threading.Lock()  # `warnings.catch_warnings` modifies global state


class RivalBackend(NamedTuple):
    """A function of `(X, y, seed)` that fits one data set at a time on the host."""

    function: Callable[..., object]

    def fit_batch(
        self, inputs: BatchInputs, keywords: Table, table: ScoreTable
    ) -> Mapping[int, FailedFit]:
        """Add the scores of each successful fit to `table`, and return the failures by index."""
        failures = {}
        for index, (X, y, seed) in enumerate(inputs.iterate_datasets()):
            # Copies, so that a rival that modifies its input cannot change what is scored.
            X, y = np.array(X, float), np.array(y, float)
            try:
                with _warnings_lock, warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    output = self.function(X, y, seed, **keywords)
                estimate = _validate_output(output, table.column_count)
            except Exception as error:
                failures[index] = FailedFit(f"{type(error).__name__}: {error}")
                continue
            # One warning per category: cross-validation can repeat a warning for every fold.
            messages = {warning.category.__name__: warning.message for warning in caught}
            notes = [f"{category}: {message}" for category, message in messages.items()]
            converged = "ConvergenceWarning" not in messages
            table.add_point_estimate(index, estimate._replace(converged=converged, notes=notes))
        return failures


def is_estimator(method: object) -> bool:
    """Return whether `method` is an instance or a class with scikit-learn's estimator interface."""
    return hasattr(method, "fit") and hasattr(method, "get_params")


def fit_estimator(estimator: BaseEstimator, X: np.ndarray, y: np.ndarray, seed: int) -> Table:
    """Fit a clone of `estimator`, in which `seed` replaces each `random_state` that is None."""
    from sklearn.base import clone

    estimator = clone(estimator)
    for name, value in estimator.get_params().items():
        if name.rpartition("__")[2] == "random_state" and value is None:
            estimator.set_params(**{name: seed})
    estimator.fit(X, y)
    return _read_estimator(estimator)


def _read_estimator(estimator: BaseEstimator) -> Table:
    """Return the coefficients of a fitted estimator in the units of X, and its PIPs if any."""
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    if hasattr(estimator, "best_estimator_"):
        return _read_estimator(estimator.best_estimator_)
    if isinstance(estimator, Pipeline):
        *transformers, final_step = (step for _, step in estimator.steps)
        if all(isinstance(step, StandardScaler) for step in transformers):
            output = _read_estimator(final_step)
            scale = np.prod([step.scale_ for step in transformers if step.with_std], axis=0)
            return {**output, "coef": output["coef"] / scale}
    if not hasattr(estimator, "coef_"):
        raise ValueError(
            "An estimator must have coef_, or be a search over or a Pipeline of StandardScaler "
            f"and such an estimator, got {type(estimator).__name__}. Pass a function of "
            "(X, y, seed) that returns the coefficients."
        )
    return {"coef": np.ravel(estimator.coef_), "pip": getattr(estimator, "pip_", None)}


def _validate_output(output: object, p: int) -> PointEstimate:
    """Validate a rival's return value: coefficients, or a tuple or a dict of `OUTPUT_NAMES`."""
    if isinstance(output, tuple) and 1 <= len(output) <= len(OUTPUT_NAMES):
        output = dict(zip(OUTPUT_NAMES, output, strict=False))
    fields = output if isinstance(output, Mapping) else {"coef": output}
    fields = {name: value for name, value in fields.items() if value is not None}
    if "coef" not in fields or not fields.keys() <= set(OUTPUT_NAMES):
        raise ValueError(
            f"A method must return coef, and optionally pip and intervals, got {list(fields)}."
        )
    arrays = {name: np.asarray(value, float) for name, value in fields.items()}
    for name, array in arrays.items():
        expected_shape = (p, 2) if name == "intervals" else (p,)
        if array.shape != expected_shape:
            raise ValueError(
                f"{name} must have shape {expected_shape}, without the intercept, got "
                f"{array.shape}. A tuple has the order (coef, pip, intervals), and pip may be None."
            )
    coef, pip, intervals = arrays["coef"], arrays.get("pip"), arrays.get("intervals")
    if not np.isfinite(coef).all():
        raise ValueError(f"coef must be finite, got {coef[~np.isfinite(coef)][0]}.")
    if pip is not None and not (is_valid := abs(pip - 0.5) <= 0.5 + PIP_TOLERANCE).all():
        raise ValueError(f"pip must be in [0, 1], got {pip[~is_valid][0]}.")
    if intervals is not None and (is_reversed := intervals[:, 0] > intervals[:, 1]).any():
        raise ValueError(f"intervals must be (lower, upper), got {intervals[is_reversed][0]}.")
    return PointEstimate(coef, coef != 0, pip, intervals)
