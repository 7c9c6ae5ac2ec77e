"""The rows of a study: the scores of a batch of fits against their true parameters."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike

from ..api.preparation import FitGroup
from ..api.results import is_exact_fit
from ..core.devices import use_float64
from ..core.padding import round_up
from ..data.batches import FailedFit
from ..diagnostics.batch import PosteriorComparison, compute_contraction_scalars
from ..execution.model_batch import take_rows
from ..execution.solver import SolvedBlock
from ..inference.status import Status
from ..posterior.selection import mask_discoveries
from ..simulate.simulator import Simulated
from .metrics import GroundTruth, score_point_estimate, score_posteriors
from .store import ResultRow

SCORES = (
    "epsilon_n",
    "l2_error",
    "prediction_error",
    "true_discoveries",
    "false_discoveries",
    "power",
    "fdp",
    "exact_recovery",
    "true_model_mass",
    "model_size",
    "coverage",
    "interval_width",
    "sigma_hat",
    "missing_share",
    "converged",
    "max_pip_mcse",
)
DIAGNOSTICS = (
    *("l2_ratio", "prediction_ratio", "l2_radius", "A1", "A2", "A3", "K", "M1", "M2"),
    *("lambda_lower", "lambda_upper", "mass_variance", "mass_size", "mass_spike", "mass_l2"),
    *("mass_contraction", "mass_supersets", "mass_overfitted", "K_achieved", "M1_achieved"),
    *("M2_achieved_lower", "M2_achieved_upper", "beta_min_margin_lower", "beta_min_margin_upper"),
    *("L_n", "r_n_lower", "r_n_upper", "assumption_met", "mass_contraction_achieved"),
    *("lambda_achieved_lower", "lambda_achieved_upper", "M3_achieved_lower", "M3_achieved_upper"),
    *("r_n_achieved_lower", "r_n_achieved_upper"),
)
PROPORTION_SCORES = (
    *("power", "fdp", "exact_recovery", "true_model_mass", "coverage", "missing_share"),
    *("converged", "assumption_met"),
    *(name for name in DIAGNOSTICS if name.startswith(("mass_", "lambda_"))),
)
"""The scores in [0, 1]. Every other score is non-negative."""

TEXT_COLUMNS = ("error", "note")
INTEGER_SCORES = ("true_discoveries", "false_discoveries", "exact_recovery", "converged")
DATA_SCORES = ("epsilon_n", "missing_share")  # also defined for a failed fit


class PointEstimate(NamedTuple):
    """The result of a fit without posterior draws, in the units of the data.

    Attributes:
        is_selected: The mask of the selected variables. It is used only if `pip` is None.
    """

    coef: np.ndarray
    is_selected: np.ndarray
    pip: np.ndarray | None = None
    intervals: np.ndarray | None = None
    sigma: float | None = np.nan
    converged: bool = True
    notes: Sequence[str] = ()


class ScoreTable:
    """Collects the rows of a batch of data sets. Threads may add different rows concurrently.

    Args:
        data: Stacked data sets, as `DataSource.simulate_batches` yields them.
        always: The indices of the columns that are in every model.
        rule: The rule of `Posterior.select`. With None, PIPs select the median model.
        level: The level of the intervals.
        has_diagnostics: Whether to compute the columns in `DIAGNOSTICS`.
        lead_indices: As in `GroundTruth`.
    """

    def __init__(
        self,
        data: Simulated,
        always: np.ndarray,
        rule: str | None,
        level: float,
        has_diagnostics: bool,
        lead_indices: np.ndarray | None = None,
    ) -> None:
        (dataset_count, p), n = data.beta.shape, data.X.shape[-2]
        self._data, self._rule, self.level = data, rule, level
        self.column_count, self._has_diagnostics = p, has_diagnostics
        self._is_forced, self._lead_indices = np.isin(np.arange(p), always), lead_indices
        self._shared_X = None
        if data.X_complete.ndim == 2:
            with use_float64():
                self._shared_X = jax.device_put(data.X_complete)
        self._columns = {name: np.full(dataset_count, np.nan) for name in (*SCORES, *DIAGNOSTICS)}
        self._texts: dict[int, dict[str, str]] = {}
        self._columns["epsilon_n"][:] = np.sqrt(np.count_nonzero(data.beta, 1) * np.log(p) / n)
        # X is a JAX array only if it has no missing values.
        may_be_missing = isinstance(data.X, np.ndarray) and data.X.dtype.kind == "f"
        self._columns["missing_share"][:] = np.isnan(data.X).mean((-2, -1)) if may_be_missing else 0

    def add_posteriors(self, group: FitGroup, solved: SolvedBlock) -> None:
        """Score a block of posterior estimates on the device that holds them."""
        indices, status = group.indices[solved.rows], np.asarray(solved.estimates.status)
        rows = np.resize(solved.rows, len(status))  # cyclic, like the padding of the estimates
        standardization = take_rows(group.standardization, rows)
        with use_float64():
            truth = self._get_truth(group.indices[rows])
            scores, comparison = score_posteriors(
                truth,
                solved.estimates._replace(latent=None),
                standardization,
                has_continuous_spike=group.has_continuous_spike,
                rule=self._rule,
                level=self.level,
            )
            scores = jax.device_get(scores) | {"converged": status == Status.CONVERGED}
            self._store_scores(indices, scores)
            if self._has_diagnostics:
                self._add_diagnostics(group, rows, len(indices), truth, comparison)
        for index in indices[is_exact_fit(scores["sigma_hat"], standardization)[: len(indices)]]:
            self._add_note(index, "y is fitted exactly, up to rounding.")

    def add_point_estimate(self, index: int, estimate: PointEstimate) -> None:
        """Score the estimate of data set `index`."""
        coef, is_selected, pip, intervals = estimate[:4]
        if pip is not None:
            is_selected = mask_discoveries(pip) if self._rule == "fdr" else pip > 0.5
        bounds = np.full((len(coef), 2), np.nan) if intervals is None else intervals
        with use_float64():
            truth = self._get_truth(np.array(index))
            scores = jax.device_get(score_point_estimate(truth, coef, is_selected, bounds))
        scores |= {
            "model_size": (is_selected if pip is None else pip).sum(),
            "sigma_hat": np.array(estimate.sigma, float),
            "converged": estimate.converged,
        }
        if intervals is None:
            del scores["coverage"]
        self._store_scores(np.array([index]), jax.tree.map(np.atleast_1d, scores))
        for note in estimate.notes:
            self._add_note(index, note)

    def add_failure(self, index: int, failure: FailedFit) -> None:
        """Clear the scores of data set `index`, and record the reason for its failure."""
        for name in self._columns.keys() - DATA_SCORES:
            self._columns[name][index] = 0 if name == "converged" else np.nan
        self._texts[index] = {"error": failure.reason}

    def to_rows(self) -> list[ResultRow]:
        """Return each data set's row, omitting the scores that are NaN."""
        table = np.column_stack(list(self._columns.values()))
        values, is_integer = table.astype(object), np.isin(list(self._columns), INTEGER_SCORES)
        values[:, is_integer] = np.nan_to_num(table[:, is_integer]).astype(int)
        values[np.isnan(table)] = None
        return [
            {
                name: value
                for name, value in zip(self._columns, row, strict=True)
                if value is not None
            }
            | self._texts.get(index, {})
            for index, row in enumerate(values.tolist())
        ]

    def _get_truth(self, indices: np.ndarray) -> GroundTruth:
        data = self._data
        beta = data.beta[indices]
        capacity = round_up(max(int(np.count_nonzero(beta, -1).max()), 1), 2, 8)
        support = np.argsort(beta == 0, stable=True)[..., :capacity]
        support = np.where(np.take_along_axis(beta, support, -1) != 0, support, beta.shape[-1])
        X = self._shared_X
        if X is None:
            # A batch of one uses the program for a shared X, so that both round identically.
            X = data.X_complete[indices.item() if indices.size == 1 else indices]
        sigma = np.asarray(data.sigma)[indices]
        return GroundTruth(X, beta, sigma, support, self._is_forced, self._lead_indices)

    def _add_diagnostics(
        self,
        group: FitGroup,
        rows: np.ndarray,
        row_count: int,
        truth: GroundTruth,
        comparison: PosteriorComparison,
    ) -> None:
        """Add the contraction diagnostics, which require a complete X, s > 0 and a known sigma."""
        indices, beta, sigma = group.indices[rows], np.asarray(truth.beta), np.asarray(truth.sigma)
        is_eligible = (self._columns["missing_share"][indices] == 0) & beta.any(1) & (sigma > 0)
        is_eligible[row_count:] = False
        exclusions = {
            "Some responses are missing.": (
                np.take(group.standardization.total_weight, rows) != truth.X.shape[-2]
            ),
            "The true model has a constant column.": (
                np.asarray(comparison.moments.constant) & (beta != 0)
            ).any(1),
        }
        for reason, is_excluded in exclusions.items():
            for index in indices[is_eligible & is_excluded]:
                self._add_note(index, f"No contraction diagnostics. {reason}")
            is_eligible &= ~is_excluded
        if not is_eligible.any():
            return
        # Ineligible rows copy the true parameters of an eligible one, to keep the shapes fixed.
        truth_rows = np.where(is_eligible, np.arange(len(rows)), is_eligible.argmax())
        prior, (_, always, candidates) = group.priors[rows[is_eligible.argmax()]], group.partition
        try:
            scalars = compute_contraction_scalars(
                prior,
                truth.X,
                beta[truth_rows],
                sigma[truth_rows],
                always,
                candidates,
                comparison,
                self.level,
            )
        except ValueError as error:
            for index in indices[is_eligible]:
                self._add_note(index, f"No contraction diagnostics. {error}")
            return
        for name in ("l2", "prediction"):
            error_norm = self._columns[f"{name}_error"][indices]
            scalars[f"{name}_ratio"] = error_norm / (sigma[truth_rows] * scalars["epsilon_n"])
        diagnostics = {
            name: np.broadcast_to(scalars[name], len(rows))[is_eligible] for name in DIAGNOSTICS
        }
        self._store_scores(indices[is_eligible], diagnostics)

    def _store_scores(self, indices: np.ndarray, scores: Mapping[str, ArrayLike]) -> None:
        for name, values in scores.items():
            self._columns[name][indices] = np.asarray(values)[: len(indices)]

    def _add_note(self, index: int, note: str) -> None:
        texts = self._texts.setdefault(int(index), {})
        texts["note"] = f"{texts.get('note', '')} {note}".lstrip()
