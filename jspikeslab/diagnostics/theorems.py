"""The quantities and conditions of Theorems 3.7, 4.2 and 4.3, evaluated at a posterior."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .conditions import Conditions
from .report import (
    Interval,
    Row,
    ScalarOrBatch,
    build_maximum_row,
    build_minimum_row,
    get_status,
    to_row_value,
)

DEFAULT_ETA = 0.1
CONSTANT_FACTOR = 8  # each of M1, M2 and M3 must exceed sqrt(CONSTANT_FACTOR * A * K)
ROUNDING_FACTOR = 1 + 1e-12  # so that K = j / s allows j false positives


class Constants(NamedTuple):
    """The constants that define the theorems' sets; NaN where undefined."""

    K: ScalarOrBatch
    M1: ScalarOrBatch
    M2: ScalarOrBatch
    M3: ScalarOrBatch

    def compute_max_false_positives(self, s: ScalarOrBatch) -> ScalarOrBatch:
        """Return the maximum number of false positives that the sets allow."""
        return np.floor(self.K * s * ROUNDING_FACTOR)


class Thresholds(NamedTuple):
    """The keywords of `set_masses` for several sets, each of shape (set,) or (set, batch)."""

    variance_error: np.ndarray
    extra: np.ndarray
    z0n: np.ndarray
    radius: np.ndarray


@np.errstate(invalid="ignore")
def compute_min_constants(conditions: Conditions, given_K: float | None) -> Constants:
    """Return the smallest constants that the theorems accept, at `given_K` or the smallest K."""
    A1, A2, A3 = conditions.A1, conditions.A2, conditions.A3
    K = conditions.K if given_K is None else given_K
    # An infinite A2 allows any A2, and the smallest valid one gives the smallest constants.
    decay = A1 + A3 + 1 if np.isinf(A2) else A2 * K
    finite_constants = np.sqrt(CONSTANT_FACTOR * np.maximum(decay, np.array([K, A3 * K])))
    M, M3 = np.where(np.isinf(K), np.inf, finite_constants)
    return Constants(K, M, M, M3)


@dataclass(frozen=True)
class Theorems:
    """The inputs of the theorems' statements, for one posterior or for a batch.

    Attributes:
        compute_set_masses: Returns `set_masses` of the posterior's draws, stacked over the sets.
        achieved: The result of `achieved_bounds` at `level`.
        eigenvalue: A bracket on lambda at `constants.K`.
        achieved_eigenvalue: A bracket on lambda at the K that the posterior achieves.
        beta_min: The smallest non-zero absolute true coefficient of a standardised column.
    """

    conditions: Conditions
    constants: Constants
    compute_set_masses: Callable[[Thresholds], Mapping[str, np.ndarray]]
    achieved: Mapping[str, ScalarOrBatch]
    eigenvalue: Interval
    achieved_eigenvalue: Interval
    beta_min: ScalarOrBatch
    sigma: ScalarOrBatch
    level: float
    eta: float

    def build_rows(self) -> list[Row]:
        """Return the report's rows. This is valid only for a single posterior."""
        return [
            *self._build_achieved_rows(),
            *self.conditions.rows,
            *self._build_contraction_rows(),
            *self._build_selection_rows(),
        ]

    def compute_scalars(self) -> dict[str, ScalarOrBatch]:
        """Return the report's scalars, for one posterior or for a batch."""
        scalars = {
            **self.constants._asdict(),
            **{name: low for name, (low, _) in self._masses.items()},
            "K_achieved": self.achieved["extra"] / self.conditions.s,
            "M1_achieved": self.achieved["variance_error"] / self.conditions.epsilon_n,
            "l2_radius": self.achieved["radius"],
            "beta_min": self.beta_min,
        }
        for name, (low, high) in self._intervals.items():
            scalars |= {f"{name}_lower": low, f"{name}_upper": high}
        return scalars

    @cached_property
    @np.errstate(divide="ignore", invalid="ignore")
    def _masses(self) -> dict[str, Interval]:
        """The masses of the sets at both bounds on lambda. The larger lambda gives less mass."""
        conditions, (K, M1, M2, _) = self.conditions, self.constants
        radii = M2 * self.sigma * conditions.epsilon_n / np.sqrt(np.array(self.eigenvalue[::-1]))
        extra = self.constants.compute_max_false_positives(conditions.s)
        sets = [(M1 * conditions.epsilon_n, extra, conditions.z0n, radius) for radius in radii]
        achieved = {**self.achieved, "z0n": conditions.z0n}
        sets.append(tuple(achieved[name] for name in Thresholds._fields))  # type: ignore[arg-type]
        thresholds = np.stack([np.broadcast_arrays(*values) for values in sets], axis=1)
        masses = self.compute_set_masses(Thresholds(*thresholds))
        # A mass is NaN if any constant of its set is, and so if the sum of those constants is.
        constant_sums = {"mass_variance": M1, "mass_size": K, "mass_l2": K + M2}
        constant_sums |= dict.fromkeys(["mass_contraction", "mass_overfitted"], K + M1 + M2)
        return {
            name: _to_interval(np.where(np.isnan(constant_sums.get(name, 0)), np.nan, values[:2]))
            for name, values in masses.items()
        } | {"mass_contraction_achieved": _to_interval(masses["mass_contraction"][[2, 2]])}

    @cached_property
    @np.errstate(divide="ignore", invalid="ignore")
    def _intervals(self) -> dict[str, Interval]:
        """The brackets on lambda, and those that follow from them."""
        conditions, M3 = self.conditions, self.constants.M3
        rate = self.sigma * conditions.epsilon_n
        sqrt_lambda = np.sqrt(np.array(self.eigenvalue))
        sqrt_achieved_lambda = np.sqrt(np.array(self.achieved_eigenvalue))
        slab_factor = (
            conditions.max_slab_density * conditions.p ** (1 + self.eta) / np.sqrt(conditions.n)
        )
        max_false_positives = self.constants.compute_max_false_positives(conditions.s)
        odds = conditions.mass.compute_overfit_odds(max_false_positives)
        achieved_odds = conditions.mass.compute_overfit_odds(self.achieved["extra"])
        intervals = {
            "lambda": self.eigenvalue,
            "beta_min_threshold": M3 * rate / sqrt_lambda[::-1],
            "beta_min_margin": self.beta_min * sqrt_lambda / (M3 * rate),
            "r_n": odds * slab_factor / sqrt_lambda[::-1],
            "lambda_achieved": self.achieved_eigenvalue,
            "M2_achieved": self.achieved["radius"] * sqrt_achieved_lambda / rate,
            "M3_achieved": self.beta_min * sqrt_achieved_lambda / rate,
            "r_n_achieved": achieved_odds * slab_factor / sqrt_achieved_lambda[::-1],
        }
        return {name: _to_interval(bounds) for name, bounds in intervals.items()}

    @property
    def _is_singular(self) -> bool:
        return bool(self.eigenvalue[1] == 0)

    @property
    def _is_variance_unbounded(self) -> bool:
        return bool(self.constants.M1 * self.conditions.epsilon_n >= 1)

    @property
    def _is_distance_unbounded(self) -> bool:
        return self._is_singular or bool(np.isposinf(self.constants.M2))

    @property
    def _is_unbounded(self) -> bool:
        """Whether the joint sets of the theorems leave sigma or beta unconstrained."""
        return self._is_variance_unbounded or self._is_distance_unbounded

    def _build_contraction_rows(self) -> list[Row]:
        conditions, (K, M1, M2, _) = self.conditions, self.constants
        is_size_unbounded = bool(K * conditions.s >= conditions.max_false_positives)
        sets = [
            (f"3.7 mass: variance, M1 = {M1:.3g}", "mass_variance", self._is_variance_unbounded),
            (f"3.7 mass: false positives, K = {K:.3g}", "mass_size", is_size_unbounded),
            ("3.7 mass: spike", "mass_spike", False),
            (f"3.7 mass: l2 ball, M2 = {M2:.3g}", "mass_l2", self._is_distance_unbounded),
            ("3.7 mass: all four", "mass_contraction", self._is_unbounded),
        ]
        return [
            _build_eigenvalue_row("3.2 lambda = MUEV((K + 1) s)", self.eigenvalue),
            *(self._build_mass_row(*arguments) for arguments in sets),
        ]

    def _build_selection_rows(self) -> list[Row]:
        conditions, is_singular = self.conditions, self._is_singular
        margin_title = f"4.1 beta-min over its threshold, M3 = {self.constants.M3:.3g}"
        r_n_title = f"4.3(b) r_n, eta = {self.eta:.3g}"
        margin, r_n = self._intervals["beta_min_margin"], self._intervals["r_n"]
        lipschitz_limit = np.sqrt(conditions.n * np.log(conditions.p))
        return [
            build_minimum_row(margin_title, margin, 1.0, is_vacuous=is_singular),
            self._build_mass_row("4.2 mass: supersets of the true model", "mass_supersets"),
            self._build_mass_row("4.2 mass: the whole set", "mass_overfitted", self._is_unbounded),
            build_maximum_row("4.3(a) s L_n", conditions.s * conditions.L_n, lipschitz_limit),
            build_maximum_row(r_n_title, r_n, 1.0, is_vacuous=is_singular),
            self._build_mass_row("4.3 mass: the true model", "mass_true_model"),
        ]

    def _build_mass_row(self, title: str, name: str, is_unbounded: bool = False) -> Row:
        """Return the row of a set. An unbounded set is vacuous unless its mass is below `level`."""
        mass = self._masses[name]
        is_vacuous = is_unbounded and not mass[1] < self.level
        return build_minimum_row(title, mass, self.level, is_vacuous=is_vacuous)

    def _build_achieved_rows(self) -> list[Row]:
        percentage, scalars = f"{100 * self.level:g}%", self.compute_scalars()
        values: dict[str, ScalarOrBatch | Interval] = {
            f"achieved: l2 radius that holds {percentage}": scalars["l2_radius"],
            f"achieved: K that holds {percentage}": scalars["K_achieved"],
            f"achieved: M1 that holds {percentage}": scalars["M1_achieved"],
            f"achieved: M2 that holds {percentage}": self._intervals["M2_achieved"],
            "achieved: mass of all four at these constants": scalars["mass_contraction_achieved"],
            "achieved: largest M3 of beta-min": self._intervals["M3_achieved"],
            "achieved: r_n at that K": self._intervals["r_n_achieved"],
        }
        return [
            *(Row(title, to_row_value(value)) for title, value in values.items()),
            _build_eigenvalue_row("achieved: lambda at that K", self.achieved_eigenvalue),
        ]


def _build_eigenvalue_row(title: str, eigenvalue: Interval) -> Row:
    """Return the row that tests lambda > 0, which only the lower bound can prove."""
    status = get_status(bool(eigenvalue[0] > 0), bool(eigenvalue[1] == 0))
    return Row(title, to_row_value(eigenvalue), 0.0, status)


def _to_interval(bounds: np.ndarray | Interval) -> Interval:
    return bounds[0], bounds[1]
