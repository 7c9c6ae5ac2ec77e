"""Reduce summary statistics to a Gaussian regression with few rows, which the kernels can fit."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from ..data.arrays import format_list
from ..data.gram_factors import GramMatrix, append_residual_row
from ..data.summary_inputs import MIN_SAMPLE_SIZE, CrossProducts, Trait, ZScores
from ..diagnostics.ld_agreement import check_agreement
from ..diagnostics.ld_model import LDModel
from ..posterior.record import LDReport

CACHED_FACTORIZATIONS = 4  # of R, for traits that differ in their missing values or sample sizes


class SummaryRegression(NamedTuple):
    """A regression whose cross-products are `effective_n` times those of `X` and `y`."""

    X: np.ndarray  # (rows, p); a column has norm 1, or less if its information is discounted
    y: np.ndarray
    n: int
    effective_n: float
    is_excluded: np.ndarray  # (p,) constant, or with a missing value
    scale: np.ndarray  # (p,) the standard deviations of the variables
    y_std: float
    get_factor: Callable[[], np.ndarray]  # a factor of the correlation matrix of the variables
    ld: LDReport | None = None

    def collect_warnings(self) -> list[Warning]:
        """Return the warnings about the input."""
        messages = []
        if self.ld and self.ld.flipped:
            messages.append(
                f"The z-scores of {format_list(self.ld.flipped)} agree with R only when negated, "
                "as after an allele flip, so they were negated. Check their alleles. "
                f"post.ld.flipped lists all {len(self.ld.flipped)}."
            )
        if self.ld and self.ld.missing:
            messages.append(
                f"The variables {format_list(self.ld.missing)} have a missing value in their "
                "statistics, in n or in R, so they were left out. Their PIP of 0 is not evidence "
                f"against an effect. post.ld.missing lists all {len(self.ld.missing)}."
            )
        return [UserWarning(message) for message in messages]


def reduce_cross_products(statistics: CrossProducts) -> SummaryRegression:
    """Return the regression with these cross-products, or raise ValueError if there is none."""
    XtX, Xty, yty, n, is_constant, *_ = statistics
    norms = np.sqrt(np.where(is_constant, n, np.diagonal(XtX)))
    inverse_norms = ~is_constant / norms
    X, y = GramMatrix(XtX, inverse_norms).factorize_with_response(
        Xty * inverse_norms / np.sqrt(yty), n
    )
    return SummaryRegression(X, y, n, n, is_constant, norms / np.sqrt(n), (yty / n) ** 0.5, X.view)


class ZScoreReducer:
    """Reduces the traits of one call, and caches the factorisations of R that they share."""

    def __init__(self, scores: ZScores, reference_size: int | None) -> None:
        self._scores, self._reference_size = scores, reference_size
        self._lock = threading.Lock()  # so that concurrent traits do not repeat a factorisation
        self._get_model = lru_cache(CACHED_FACTORIZATIONS)(self._build_model)
        self._get_matrix = lru_cache(CACHED_FACTORIZATIONS)(self._build_matrix)

    def reduce_trait(self, index: int) -> SummaryRegression:
        """Return the regression of trait `index`, or raise ValueError if it disagrees with R."""
        trait, names = self._scores.get_trait(index), self._scores.schema.names
        expand = partial(_expand_columns, indices=trait.indices, p=len(names))
        is_missing = ~expand(np.ones(len(trait.indices), bool))
        report = LDReport(0.0, 0.0, 0.0, [], [names[j] for j in np.flatnonzero(is_missing)])
        if self._reference_size == trait.n and (trait.sample_fractions == 1).all():
            with self._lock:
                matrix = self._get_matrix(trait.indices.tobytes())
                X, y = matrix.factorize_with_response(trait.correlations, trait.n)
            get_factor: Callable[[], np.ndarray] = X.view
        else:
            with self._lock:
                model = self._get_model(trait.indices.tobytes(), trait.sample_fractions.tobytes())
            X, y, report = self._whiten_trait(model, trait, report)
            get_factor = model.get_factor
        return SummaryRegression(
            expand(X),
            y,
            trait.n,
            max(trait.n * (1 - report.error), MIN_SAMPLE_SIZE),
            is_missing,
            expand(trait.scale) + is_missing,
            1.0,
            lambda: expand(get_factor()),
            report,
        )

    def _whiten_trait(
        self, model: LDModel, trait: Trait, report: LDReport
    ) -> tuple[np.ndarray, np.ndarray, LDReport]:
        is_flipped, fit = check_agreement(model, trait.correlations * np.sqrt(trait.n), trait.n)
        correlations = np.where(is_flipped, -trait.correlations, trait.correlations)
        error = model.estimate_error(fit, trait.n, self._reference_size)
        flipped = [self._scores.schema.names[j] for j in trait.indices[is_flipped]]
        if error.is_negligible and (trait.sample_fractions == 1).all():
            with self._lock, suppress(ValueError):  # raised unless the statistics are in-sample
                X, y = model.matrix.factorize_with_response(correlations, trait.n)
                return X, y, report._replace(flipped=flipped)
        report = LDReport(
            1 - 1 / error.inflation, error.ridge, error.background, flipped, report.missing
        )
        return *append_residual_row(*model.whiten(correlations, error)), report

    def _build_model(self, indices: bytes, sample_fractions: bytes) -> LDModel:
        R = self._scores.get_submatrix(np.frombuffer(indices, np.intp))
        return LDModel(R, np.frombuffer(sample_fractions))

    def _build_matrix(self, indices: bytes) -> GramMatrix:
        R = self._scores.get_submatrix(np.frombuffer(indices, np.intp))
        return GramMatrix(R, np.diagonal(R) ** -0.5)


def _expand_columns(values: np.ndarray, indices: np.ndarray, p: int) -> np.ndarray:
    """Scatter the last axis of `values` to `indices`, among p zeros."""
    if len(indices) == p:
        return values
    expanded = np.zeros((*values.shape[:-1], p), values.dtype)
    expanded[..., indices] = values
    return expanded
