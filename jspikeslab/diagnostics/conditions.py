"""Assumption 2.1, and the other constants that depend only on the prior and true parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution

from ..core.validation import validate_integer, validate_real
from ..data.labels import get_column_labels
from ..data.schema import Schema
from ..priors.alignment import align_prior
from ..priors.distributions import GPrior, Jeffreys, is_dirac, unwrap_distribution
from ..priors.spike_slab import SpikeSlab
from .densities import SlabProperties, compute_tail_quantile, evaluate_log_density, measure_slab
from .model_mass import ModelMass, compute_model_mass
from .report import Report, Row, ScalarOrBatch, get_status

# A density counts as continuous if a relative step changes its log by less than the tolerance.
CONTINUITY_STEP = 1e-9
CONTINUITY_TOLERANCE = 1e-3
# Almost every prior has a finite A3 and a positive A2, so their verdicts use these conventions.
MAX_A3 = 3.0
MIN_SIZE_DECAY = 0.5  # of A2 log p


def check_prior(
    prior: SpikeSlab | Callable[[int, int], SpikeSlab], *, n: int, beta: object, sigma: float = 1.0
) -> Report:
    """Evaluate Assumption 2.1 (a) to (d) for one sample size and one set of true parameters.

    Args:
        prior: A `SpikeSlab`, or a function of (n, p) that returns one, such as a preset.
        n: The number of rows.
        beta: All p true coefficients, of columns scaled to norm sqrt(n).
        sigma: The true noise standard deviation.

    Returns:
        A report with the smallest constants `.A1` and `.A3`, the largest `.A2`, `.z0n`, `.z1n`,
        `.L_n`, `.epsilon_n`, `.pi_empty`, and the smallest `.K` that Theorem 3.7 accepts.
        `.assumption_met` is 1 if every condition is met, 0 if one is not, and otherwise NaN. By
        convention, 2.1(b) requires A2 log p >= 0.5, and 2.1(d) requires A3 <= 3.

    Examples:
        >>> import jspikeslab as jss
        >>> prior = jss.SpikeSlab(jss.IIDBernoulli(1000, 0.001), spike=dist.Normal(0.0, 1e-6))
        >>> report = check_prior(prior, n=100, beta=np.arange(1000) < 5, sigma=1.0)
        >>> round(report.A2, 4), round(report.z0n / 1e-6, 3)
        (0.1826, 13.938)
    """
    labels = get_column_labels(beta, "beta")
    n, beta = validate_integer("n", n, 1), validate_beta(beta)
    if not isinstance(prior, Distribution) and callable(prior):
        prior = prior(n, len(beta))
    if not isinstance(prior, SpikeSlab):
        raise TypeError(f"prior must be a SpikeSlab or a function of (n, p), got {prior!r}.")
    if len(beta) != prior.p:
        raise ValueError(
            f"beta must have the prior's p = {prior.p} entries, got {len(beta)} entries. "
            "Include the zero coefficients."
        )
    prior = align_prior(prior, Schema.from_labels(labels, prior.p), np.arange(prior.p))
    conditions = compute_conditions(prior, n, beta != 0, np.abs(beta).max(), validate_sigma(sigma))
    return Report(
        f"Assumption 2.1 at {conditions.size_description}",
        conditions.rows,
        conditions.scalars,
        conditions.notes,
    )


def validate_beta(beta: object) -> np.ndarray:
    """Return true coefficients as a finite float64 vector."""
    values = np.asarray(beta, np.float64)
    if values.ndim != 1 or not np.isfinite(values).all():
        raise ValueError(
            f"beta must be a vector of finite numbers, one per column, got shape {values.shape} "
            f"with {np.count_nonzero(~np.isfinite(values))} non-finite entries."
        )
    return values


def validate_sigma(sigma: object) -> float:
    """Return the true noise standard deviation as a float. `sigma` may be a 0-d array."""
    if getattr(sigma, "shape", None) == ():
        sigma = np.asarray(sigma).item()
    return validate_real("sigma", sigma, "> 0", lambda value: value > 0)


class ConditionTest(NamedTuple):
    """A condition at one set of true parameters or a batch. With neither flag, it is undecided."""

    title: str
    value: ScalarOrBatch
    threshold: float | None
    is_met: bool | np.ndarray
    is_violated: bool | np.ndarray


@dataclass(frozen=True)
class Conditions:
    """The constants of a prior at the true parameters.

    For a batch of true parameters, the fields that depend on them are vectors, and `K`,
    `tests` and `scalars` are the only valid properties.
    """

    prior: SpikeSlab
    n: int
    p: int
    true_size: ScalarOrBatch
    s: ScalarOrBatch  # max(true_size, 1)
    sigma: ScalarOrBatch
    mass: ModelMass
    epsilon_n: ScalarOrBatch
    A1: ScalarOrBatch
    A2: float
    A3: ScalarOrBatch
    z0n: ScalarOrBatch
    z1n: ScalarOrBatch
    L_n: ScalarOrBatch
    max_slab_density: ScalarOrBatch  # sup h1, the maximum of the slab density

    @property
    @np.errstate(divide="ignore", invalid="ignore")
    def K(self) -> ScalarOrBatch:
        """The infimum of the K with A1 + A3 + 1 < A2 K."""
        total = self.A1 + self.A3 + 1
        return np.where((self.A2 == 0) | (total == np.inf), np.inf, total / self.A2)[()]

    @property
    def notes(self) -> list[str]:
        """Remarks on the constants that are missing or conventional."""
        notes = []
        if not self.true_size:
            notes.append("The theory does not cover an empty true model; the rates use s = 1.")
        if isinstance(self.prior.slab, GPrior):
            notes.append("A g-prior is outside the paper's class, so A3 and K are undefined.")
        if np.isnan(self.A2):
            notes.append("A2 is unknown: this model prior has too many models to enumerate.")
        return notes

    @property
    def max_false_positives(self) -> ScalarOrBatch:
        """The maximum number of false positives in a full-rank superset of the true model."""
        return min(self.n - 1, self.p) - self.s

    @property
    def size_description(self) -> str:
        """The values of n, p, s and epsilon_n, for a report's title."""
        return f"n = {self.n}, p = {self.p}, s = {self.s}: epsilon_n = {self.epsilon_n:.4g}"

    @property
    def scalars(self) -> dict[str, ScalarOrBatch]:
        """The constants by name."""
        names = ("n", "p", "s", "epsilon_n", "A1", "A2", "A3", "z0n", "z1n", "L_n", "K")
        is_met = np.all(np.broadcast_arrays(*(test.is_met for test in self.tests)), 0)
        is_violated = np.any(np.broadcast_arrays(*(test.is_violated for test in self.tests)), 0)
        return {name: getattr(self, name) for name in names} | {
            "pi_empty": np.exp(self.mass.log_empty),
            "assumption_met": np.where(is_violated, 0, np.where(is_met, 1, np.nan)),
        }

    @cached_property
    def tests(self) -> list[ConditionTest]:
        """The conditions of Assumption 2.1."""
        p, A1, A2, A3, z0n = self.p, self.A1, self.A2, self.A3, self.z0n
        pi_empty, is_never_empty = np.exp(self.mass.log_empty), self.mass.log_empty == -np.inf
        min_A2, max_z0n = MIN_SIZE_DECAY / np.log(p), np.sqrt(np.log(p) / self.n) / p
        z1n = np.max(self.z1n)
        tests = [
            ("2.1(b) pi(empty) of order 1", pi_empty, 1 / p, pi_empty >= 1 / p, is_never_empty),
            ("2.1(b) A1, mass on the true model", A1, np.inf, np.isfinite(A1), np.isinf(A1)),
            ("2.1(b) A2, decay in size", A2, min_A2, min_A2 <= A2, min_A2 > A2),
            ("2.1(c) z0n, width of the spike", z0n, max_z0n, z0n < max_z0n, z0n >= max_z0n),
            (f"2.1(d) A3, slab on [-{z1n:.3g}, {z1n:.3g}]", A3, MAX_A3, A3 <= MAX_A3, A3 > MAX_A3),
        ]
        variance_test = _test_variance_prior(self.prior.variance, np.square(self.sigma))
        return [variance_test, *map(ConditionTest._make, tests)]

    @property
    def rows(self) -> list[Row]:
        """One row for each condition of Assumption 2.1, and one for K."""
        K, max_K = float(self.K), float(self.max_false_positives / self.s)
        K_status = get_status(max_K > K, np.isinf(K), is_vacuous=max_K <= K < np.inf)
        rows = [
            Row(title, float(value), threshold, get_status(bool(is_met), bool(is_violated)))
            for title, value, threshold, is_met, is_violated in self.tests
        ]
        return [*rows, Row("3.7 least K: (A1 + A3 + 1) / A2", K, max_K, K_status)]


def compute_conditions(
    prior: SpikeSlab,
    n: int,
    support: np.ndarray,
    max_abs_beta: ScalarOrBatch,
    sigma: ScalarOrBatch,
    forced_count: int = 0,
) -> Conditions:
    """Compute the constants for one set of true parameters, or for a batch with a leading axis.

    Args:
        support: The true model, as a mask of the columns that the model prior covers.
        max_abs_beta: The largest absolute true coefficient of a standardised column.
        forced_count: The number of other columns. They are in every model and count in p and s.
    """
    if prior.slab_scale is not None:
        raise ValueError(
            "The prior must have slab_scale=None, because the theorems assume independent slab "
            f"coefficients, got {prior!r}. Use a fixed slab, such as that of presets.jiang_sun."
        )
    p, true_size = support.shape[-1] + forced_count, support.sum(-1) + forced_count
    if p < 2:
        raise ValueError(f"p must be at least 2, because the rates are powers of p, got {p}.")
    s, log_p = np.maximum(true_size, 1), float(np.log(p))
    epsilon_n = np.sqrt(s * log_p / n)
    z1n = max_abs_beta / sigma + epsilon_n
    # The argument of the spike and slab densities is `unit * beta / sigma`.
    unit = 1.0 if prior.scale_by_sigma else sigma
    if isinstance(prior.slab, GPrior):
        slab = SlabProperties(np.nan, np.nan, np.nan)
    else:
        slab = measure_slab(prior.slab, z1n * unit)
    mass = compute_model_mass(prior.model, support)
    return Conditions(
        prior=prior,
        n=n,
        p=p,
        true_size=true_size,
        s=s,
        sigma=sigma,
        mass=mass,
        epsilon_n=epsilon_n,
        A1=np.maximum(-mass.log_true_model, 0) / (s * log_p),
        A2=mass.compute_tail_exponent(log_p),
        A3=np.maximum(-slab.min_log_density - np.log(unit), 0) / log_p,
        z0n=compute_tail_quantile(prior.spike, n) / unit,
        z1n=z1n,
        L_n=slab.lipschitz * unit,
        max_slab_density=np.exp(slab.max_log_density) * unit,
    )


def _test_variance_prior(prior: Distribution, true_variance: ScalarOrBatch) -> ConditionTest:
    """Test Assumption 2.1(a), whose g is the density of `prior`."""
    if is_dirac(prior):
        return ConditionTest("2.1(a) g is a point mass, not a density", np.nan, None, False, True)
    if isinstance(unwrap_distribution(prior), Jeffreys | dist.ImproperUniform):
        return ConditionTest("2.1(a) g is improper: its total mass", np.inf, 1.0, False, True)
    points = np.multiply.outer(1 + CONTINUITY_STEP * np.arange(-1, 2), true_variance)
    log_left, log_center, log_right = log_densities = evaluate_log_density(prior, points)
    with np.errstate(invalid="ignore"):
        relative_jump = abs(log_right - log_left) / np.maximum(1, abs(log_center))
    is_met = np.isfinite(log_densities).all(0) & (relative_jump < CONTINUITY_TOLERANCE)
    title = "2.1(a) g continuous and positive at sigma^2"
    return ConditionTest(title, np.exp(log_center), 0.0, is_met, ~is_met)
