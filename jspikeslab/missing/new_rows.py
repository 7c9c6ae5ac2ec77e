"""The distribution of a new row's missing values given its observed values, for prediction.

The columns are modelled as jointly normal, with the moments of the imputed training rows. The
covariance is low rank plus diagonal, and is full among the columns with the largest effects and
those correlated with them. Any fit can therefore predict a row with any pattern of missing values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ..core.blocks import split_into_blocks
from ..data.moments import compute_column_moments
from ..data.schema import Schema
from .imputation import Imputations
from .principal_components import (
    compute_leading_factors,
    find_correlated_columns,
    get_max_covariance_columns,
)
from .tight_relations import TIGHT_VARIANCE, find_tight_relations

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_FULL_COVARIANCE_COLUMNS = 48
MIN_RELATIVE_EFFECT = 0.02  # of the largest effect, for a column to get a full covariance
MAX_STACKED_ELEMENTS = 2**20  # of all imputed copies of the training rows
MAX_STACKED_COPIES = 32
MIN_VARIANCE = 1e-6  # of a standardised column, given the others
MIN_EIGENVALUE = 1e-10  # of a given correlation matrix, which may be singular


@runtime_checkable
class TrainingRows(Protocol):
    """The retained columns of the training data."""

    @property
    def columns(self) -> np.ndarray:
        """The sorted indices of the retained columns."""

    @property
    def X(self) -> np.ndarray:
        """Their values; without `y`, any matrix that has their centred cross-products."""

    @property
    def y(self) -> np.ndarray | None:
        """The response, or None after a fit to summary statistics."""

    def find_single_row_columns(self, schema: Schema) -> np.ndarray:
        """Return a mask of the retained columns in which one row differs from all the others."""


@runtime_checkable
class TrainingSource(Protocol):
    """What a result stores of its training data."""

    def get_rows(self, purpose: str) -> TrainingRows:
        """Return the rows, or raise a ValueError that names `purpose` if they were not saved."""


@runtime_checkable
class FittedRegression(Protocol):
    """The attributes of a `Posterior` from which a `NewRowModel` is estimated."""

    @property
    def n(self) -> int: ...
    @property
    def coef(self) -> np.ndarray: ...
    @property
    def schema(self) -> Schema: ...
    @property
    def imputed(self) -> Imputations | None: ...
    @property
    def training(self) -> TrainingSource: ...


class NewRowModel(NamedTuple):
    """The model `x = center + scale * (f @ loadings + sqrt(variance) * e)` of the retained columns.

    The vectors f and e are standard normal. The field names are keys in saved results.
    """

    center: np.ndarray  # (column,)
    scale: np.ndarray  # (column,); 0 for a constant column
    loadings: np.ndarray  # (rank, column)
    variance: np.ndarray  # (column,)
    inflation: float  # multiplies conditional variances, because the moments are estimates

    @classmethod
    def from_posterior(cls, post: FittedRegression) -> NewRowModel:
        """Estimate the model from the training rows of `post`."""
        training = post.training.get_rows("The covariate model")
        Z, center, scale = _stack_standardized_rows(training, post.imputed, post.n)
        # The covariances of a column that identifies one row would disclose that row's values.
        is_single_row = training.find_single_row_columns(post.schema)
        Z[:, is_single_row] = 0
        model = cls._estimate(Z, center, scale, post.coef[training.columns], post.n)
        return model._replace(variance=np.where(is_single_row, 1, model.variance))

    @classmethod
    def from_correlation(
        cls, center: np.ndarray, scale: np.ndarray, correlation: np.ndarray
    ) -> NewRowModel:
        """Return the model with exactly these moments, by splitting a diagonal off the matrix."""
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        variance = max(eigenvalues.min(initial=1) / 2, MIN_EIGENVALUE)
        loadings = (eigenvectors * np.sqrt(np.maximum(eigenvalues - variance, 0))).T
        return cls(center, scale, loadings, np.full(len(center), variance), 1.0)

    @classmethod
    def _estimate(
        cls, Z: np.ndarray, center: np.ndarray, scale: np.ndarray, coef: np.ndarray, n: int
    ) -> NewRowModel:
        stacked_row_count, column_count = Z.shape
        max_full_count = min(MAX_FULL_COVARIANCE_COLUMNS, get_max_covariance_columns(n))
        all_columns, no_loadings = np.arange(column_count), np.empty((0, column_count))
        if column_count <= max_full_count:
            return cls(center, scale, *_estimate_covariance(Z, no_loadings, all_columns, n))
        effect = np.abs(coef) * scale
        targets = np.argsort(-effect)[: max_full_count // 2]
        targets = targets[effect[targets] >= MIN_RELATIVE_EFFECT * effect.max()]
        if stacked_row_count >= n:
            relations = find_tight_relations(Z[:n], targets)
            related = [j for relation in relations for j in relation.columns.tolist()]
            targets = np.array(list(dict.fromkeys([*targets.tolist(), *related]))[:max_full_count])
        other_columns = np.setdiff1d(all_columns, targets)

        def estimate_given_factors(scores: np.ndarray, loadings: np.ndarray) -> NewRowModel:
            residuals = Z - scores @ loadings
            indices = find_correlated_columns(residuals[:, targets], residuals[:, other_columns], n)
            full_columns = np.append(targets, other_columns[indices])[:max_full_count]
            return cls(center, scale, *_estimate_covariance(residuals, loadings, full_columns, n))

        def compute_prediction_variance(model: NewRowModel) -> float:
            return effect[targets] ** 2 @ model.compute_unexplained_variance(targets)

        # If columns are correlated only with their neighbours, common factors add only noise.
        candidates = [
            estimate_given_factors(*compute_leading_factors(Z, n)),
            estimate_given_factors(np.empty((stacked_row_count, 0)), no_loadings),
        ]
        return min(candidates, key=compute_prediction_variance)

    def compute_unexplained_variance(self, columns: np.ndarray) -> np.ndarray:
        """Return the standardised variance of each of `columns` given all the other columns."""
        weighted = self.loadings / self.variance
        factor_precision = np.eye(len(weighted)) + weighted @ self.loadings.T
        solution = np.linalg.solve(factor_precision, weighted[:, columns])
        woodbury_term = (weighted[:, columns] * solution).sum(axis=0)
        return self.inflation / (1 / self.variance[columns] - woodbury_term)

    def condition_rows(
        self, rows: np.ndarray, weights: np.ndarray | csr_array | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Condition the missing values of each row on its observed values.

        Args:
            rows: Shape (row, column), with NaN for a missing value.
            weights: The coefficients of some posterior draws, with shape (draw, column).

        Returns:
            `rows` with conditional means in place of NaN, and the conditional variance of
            `weights @ row`, with shape (row, draw).
        """
        rank, column_count = self.loadings.shape
        draw_count = 0 if weights is None else weights.shape[0]
        imputed, predictor_variance = rows.astype(np.float64), np.zeros((len(rows), draw_count))
        incomplete_rows = np.flatnonzero(np.isnan(imputed).any(axis=1))
        for block in split_into_blocks(len(incomplete_rows), rank * max(column_count, draw_count)):
            index = incomplete_rows[block]
            Z = (imputed[index] - self.center) / np.where(self.scale > 0, self.scale, np.inf)
            missing_mask = np.isnan(Z)
            weighted = self.loadings * (~missing_mask / self.variance)[:, None]
            factor_precision = np.eye(rank) + weighted @ self.loadings.T
            inverse_cholesky = np.linalg.inv(np.linalg.cholesky(factor_precision))
            whitened = inverse_cholesky @ (weighted @ np.where(missing_mask, 0, Z)[..., None])
            mean = (whitened * inverse_cholesky).sum(axis=1) @ self.loadings
            imputed[index] = np.where(missing_mask, self.center + self.scale * mean, imputed[index])
            if weights is not None and draw_count:
                missing_scale = missing_mask * self.scale
                scaled_loadings = inverse_cholesky @ self.loadings * missing_scale[:, None]
                squares = np.square(weights @ scaled_loadings.reshape(-1, column_count).T)
                common_variance = squares.reshape(draw_count, -1, rank).sum(axis=2)
                specific_variance = weights**2 @ (missing_scale**2 * self.variance).T
                predictor_variance[index] = (common_variance + specific_variance).T
        return imputed, self.inflation * predictor_variance


def _estimate_covariance(
    residuals: np.ndarray, loadings: np.ndarray, full_columns: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the `loadings`, `variance` and `inflation` that add the covariance of `residuals`.

    That covariance is full among `full_columns` and diagonal elsewhere. One pseudo-observation of
    independent columns keeps it positive definite. In that observation, a column that the others
    determine tightly has only its residual variance.
    """
    row_weight = n / (n + 1) / len(residuals)
    variance = np.einsum("ij,ij->j", residuals, residuals) * row_weight + 1 / (n + 1)
    variance[full_columns] = 1 / (n + 1)
    upper_factor = np.linalg.qr(residuals[:, full_columns], mode="r") * np.sqrt(row_weight)
    if 2 * len(full_columns) <= n:
        covariance = upper_factor.T @ upper_factor + MIN_VARIANCE * np.eye(len(full_columns))
        conditional_variance = 1 / np.linalg.inv(covariance).diagonal()
        is_tight = conditional_variance < TIGHT_VARIANCE
        variance[full_columns[is_tight]] = np.maximum(
            conditional_variance[is_tight] / (n + 1), MIN_VARIANCE
        )
    residual_loadings = np.zeros((len(upper_factor), residuals.shape[1]))
    residual_loadings[:, full_columns] = upper_factor
    regressors_per_row = min((len(full_columns) + len(loadings)) / n, 0.5)
    inflation = (1 + regressors_per_row) / (1 - regressors_per_row)
    return np.vstack([loadings, residual_loadings]), variance, inflation


def _stack_standardized_rows(
    training: TrainingRows, imputed: Imputations | None, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return stacked imputed copies of the standardised rows, and the centres and scales."""
    X = training.X.astype(np.float64)
    if training.y is None:  # only the centred cross-products are known
        norm = np.linalg.norm(X, axis=0)
        Z = X * np.sqrt(len(X)) / np.where(norm > 0, norm, 1)
        return Z, np.zeros_like(norm), norm / np.sqrt(n)
    if imputed is not None:
        values = imputed.values[: min(max(MAX_STACKED_ELEMENTS // X.size, 1), MAX_STACKED_COPIES)]
        columns, rows = np.nonzero(np.isnan(X.T))
        copies = np.tile(X, (len(values), 1, 1))
        copies[:, rows, columns] = values[:, np.isin(imputed.columns, training.columns)]
        X = np.concatenate(copies)
    center, scale, is_constant, _ = compute_column_moments(
        X, None, np.finfo(float).eps, lambda column: None
    )
    return np.where(is_constant, 0, (X - center) / scale), center, scale * ~is_constant
