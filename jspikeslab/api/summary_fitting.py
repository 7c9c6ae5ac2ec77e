"""Fit the regressions that summary statistics reduce to, singly or as a batch."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

import numpy as np

from ..data import design_builder
from ..data.batches import FailedFit, warn_about_batch
from ..data.identification import (
    COLLINEARITY_TOLERANCE,
    collect_identification_warnings,
    find_spanned_columns,
)
from ..data.schema import Schema
from ..data.standardization import Standardization
from ..execution.model_batch import ModelBatch, get_signature, take_rows
from ..execution.progress import ProgressBar
from ..execution.scheduler import run_chunks
from ..execution.settings import Settings
from ..execution.solver import Solver
from ..families.registry import get_family
from ..inference.loop import Estimates
from ..inference.status import Status
from ..kernels import model_builder
from ..kernels.model_builder import IncompatiblePriorError, PriorLike
from ..kernels.protocol import Model
from ..posterior.batch import BatchEntry, PosteriorBatch
from ..posterior.result import Posterior
from .results import ERRORS_BY_STATUS, collect_warnings, convert_estimates, fetch_estimates
from .summary_regression import SummaryRegression


class SummaryPlan(NamedTuple):
    """The validated options that all traits of a call share."""

    prior: PriorLike
    forced_indices: np.ndarray
    schema: Schema
    rounding_error: float
    settings: Settings


class SummaryFit:
    """One regression's fit. After `store_estimates` it is a `ResultBlock` with one row."""

    def __init__(self, plan: SummaryPlan, regression: SummaryRegression, seed: int) -> None:
        self._plan, self._seed, self._n, self._ld = plan, seed, regression.n, regression.ld
        self._get_factor = regression.get_factor
        self._unidentified = _find_unidentified_columns(regression, plan)
        self.warnings = regression.collect_warnings()
        self.warnings += collect_identification_warnings(self._unidentified, plan.schema)
        self._prior, self._partition = model_builder.resolve_prior(
            plan.prior,
            regression.n,
            regression.is_excluded,
            plan.forced_indices,
            get_family("gaussian"),
            plan.schema,
        )
        y_mean, y_std, total_weight = np.array([0, regression.y_std, regression.n])
        self._standardization = Standardization(
            np.zeros(len(regression.scale)), regression.scale, y_mean, y_std, total_weight
        )
        self.get_posterior = cache(self._build_posterior)

    def build_model(self, regression: SummaryRegression) -> Model:
        """Return the model of the regression that was passed to the constructor."""
        X, y, _, effective_n, is_excluded, *_ = regression
        design = design_builder.build_padded_design(
            X.T * np.sqrt(effective_n),
            y * np.sqrt(effective_n) * regression.y_std,
            max(round(effective_n), len(y)) - 1,
            is_excluded,
            np.float64,
        )
        # Cross-products are squares, so they determine a residual to half of their precision.
        model = model_builder.build_model(
            design,
            self._prior,
            self._partition,
            row_count=self._n,
            rounding_error=self._plan.rounding_error**0.5,
        )
        self._has_continuous_spike = model.kernel.has_continuous_spike
        return model

    def store_estimates(self, estimates: Estimates, kernel: str) -> None:
        """Store the sampler's result, and add the warnings about it."""
        self._estimates, self._kernel = estimates, kernel
        standardization, plan = self._standardization, self._plan
        self.warnings += collect_warnings(estimates, standardization, plan.settings, plan.schema)
        self.pip, self.pip_mcse, coef = (
            np.asarray(values, float)[None, : self._partition.p]
            for values in (estimates.pip, estimates.pip_mcse, estimates.coef)
        )
        self.coef, self.sigma = coef / standardization.scale, np.array([estimates.sigma], float)
        self.converged = np.array([estimates.status == Status.CONVERGED])

    def _build_posterior(self, position: int) -> Posterior:
        standardization = self._standardization
        return Posterior.from_summary(
            self._get_factor() * (standardization.scale * np.sqrt(self._n)),
            self._n,
            **convert_estimates(
                self._estimates, standardization, self._has_continuous_spike, self._seed
            ),
            names=self._plan.schema.columns,
            always=self._plan.forced_indices,
            unidentified=self._unidentified,
            ld=self._ld,
            kernel=self._kernel,
            prior=self._prior,
        )


def fit_traits(
    plan: SummaryPlan,
    reduce_trait: Callable[[int], SummaryRegression],
    shape: tuple[int, ...],
    first_seed: int,
    show_progress: bool | None,
) -> PosteriorBatch:
    """Fit each row of z-scores of this `shape`. Warnings point at the public function's caller."""
    trait_count, p = shape
    fits: dict[int, SummaryFit] = {}
    failures: dict[int, FailedFit] = {}

    def process_chunk(solver: Solver, indices: np.ndarray) -> None:
        groups: dict[Hashable, dict[int, Model]] = defaultdict(dict)
        for index in indices.tolist():
            try:
                regression = reduce_trait(index)
                fits[index] = SummaryFit(plan, regression, first_seed + index)
                model = fits[index].build_model(regression)
            except IncompatiblePriorError:
                raise
            except ValueError as error:
                failures[index] = FailedFit(str(error))
            else:
                groups[get_signature(model)][index] = model
        for models in groups.values():
            traits, batch = np.array(list(models)), ModelBatch.stack(list(models.values()))
            seeds, rows = (first_seed + traits).tolist(), np.arange(len(traits))
            for block in solver.solve(batch, rows, seeds, plan.forced_indices):
                stacked_estimates = fetch_estimates(block)
                for position, index in enumerate(traits[block.rows].tolist()):
                    estimates = take_rows(stacked_estimates, position)
                    if int(estimates.status) in ERRORS_BY_STATUS:
                        failures[index] = FailedFit(ERRORS_BY_STATUS[int(estimates.status)][1])
                    else:
                        fits[index].store_estimates(estimates, block.kernel)
        bar.advance(len(indices))

    with ProgressBar(show_progress, "traits", trait_count) as bar:
        run_chunks(process_chunk, trait_count, p * p, plan.settings, None)
    trait_warnings = {index: fit.warnings for index, fit in fits.items()}
    warn_about_batch(trait_count, failures, trait_warnings, stacklevel=4)
    entries: list[BatchEntry] = [
        failures.get(index) or (fits[index], 0) for index in range(trait_count)
    ]
    return PosteriorBatch(entries, p)


def _find_unidentified_columns(regression: SummaryRegression, plan: SummaryPlan) -> np.ndarray:
    """Return the other columns in the span of the `always` columns, which must have full rank."""
    forced_indices = plan.forced_indices
    if not len(forced_indices):
        return np.empty(0, np.intp)
    factor = regression.get_factor()
    forced_columns = factor[:, forced_indices]
    rank = np.linalg.matrix_rank(forced_columns, COLLINEARITY_TOLERANCE**0.5)
    if rank < len(forced_indices):
        raise ValueError(
            f"The always columns must have full rank, got rank {rank} for {len(forced_indices)} "
            "columns. Remove the constant, missing or collinear ones from always."
        )
    candidates = np.setdiff1d(np.flatnonzero(~regression.is_excluded), forced_indices)
    return find_spanned_columns(
        lambda rows, columns: factor[rows, columns], forced_columns, candidates, 1.0
    )
