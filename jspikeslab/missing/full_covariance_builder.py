"""Choose the regressors and the prior of a `FullCovarianceModel`, and pad its arrays."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from ..core.padding import round_up
from ..data.dataset import Dataset
from ..data.design_matrix import DesignMatrix
from .categorical import CategoricalModel
from .clustering import get_related_columns
from .full_covariance import FullCovarianceModel
from .hyperparameters import (
    LOGIT_RIDGES,
    WishartPrior,
    compute_posterior_dof,
    compute_regularized_prior_gram,
)
from .indices import MissingIndices
from .padding import pad_to_shape, tabulate_by_row
from .principal_components import (
    MIN_REGRESSOR_LIMIT,
    compute_leading_factors,
    find_correlated_columns,
    get_max_covariance_columns,
)
from .tight_relations import MAX_RELATION_SIZE, LinearRelation

MAX_FULL_COVARIANCE_COLUMNS = 40  # incomplete columns
MAX_FIXED_REGRESSORS = 23  # complete columns, or summaries of them


def supports_full_covariance(
    dataset: Dataset, missing: MissingIndices, related_columns: Int[np.ndarray, " related"]
) -> bool:
    """Return whether there are enough rows for the incomplete columns and `related_columns`."""
    incomplete_count = len(missing.continuous_columns) + len(missing.dummy_columns)
    max_related_count = _get_max_fixed_count(dataset.n, incomplete_count, MAX_RELATION_SIZE)
    return bool(
        incomplete_count <= min(MAX_FULL_COVARIANCE_COLUMNS, get_max_covariance_columns(dataset.n))
        and np.count_nonzero(~dataset.incomplete[related_columns]) <= max_related_count
    )


def build_full_covariance_model(
    dataset: Dataset,
    design: DesignMatrix,
    missing: MissingIndices,
    categorical: CategoricalModel | None,
    wishart_prior: WishartPrior | None,
    relations: Sequence[LinearRelation],
) -> FullCovarianceModel:
    """Return the model under `wishart_prior`, or else under a prior shrunk along `relations`."""
    n, continuous_count = dataset.n, len(missing.continuous_columns)
    incomplete_columns = np.concatenate([missing.continuous_columns, missing.dummy_columns])
    complete_columns = np.flatnonzero(~dataset.incomplete & ~dataset.constant)
    fixed_values = dataset.standardize_columns(complete_columns)
    max_fixed_count = _get_max_fixed_count(n, len(incomplete_columns))
    if wishart_prior is None and len(complete_columns) > max_fixed_count:
        is_related = np.isin(complete_columns, get_related_columns(relations))
        summary_count = max_fixed_count - int(is_related.sum())
        summaries = np.empty((n, 0))
        if summary_count > 0:
            incomplete_values = np.nan_to_num(dataset.standardize_columns(incomplete_columns))
            summaries = _summarize_complete_columns(
                fixed_values[:, ~is_related], incomplete_values, summary_count
            )
        complete_columns = complete_columns[is_related]
        fixed_values = np.hstack([fixed_values[:, is_related], summaries])
    fixed_count = 1 + fixed_values.shape[1]
    regressor_count = fixed_count + len(incomplete_columns)
    padded_count = round_up(regressor_count, 4, 4)
    continuous_regressors = fixed_count + np.arange(continuous_count)

    prior_gram = np.eye(padded_count)
    logit_precision = np.diag(pad_to_shape(LOGIT_RIDGES[:1], padded_count, LOGIT_RIDGES[1], float))
    if relations:
        index = np.append(np.arange(1 + len(complete_columns)), continuous_regressors)
        prior_gram[np.ix_(index, index)] = compute_regularized_prior_gram(
            relations, np.append(complete_columns, missing.continuous_columns), n, design.dtype
        )
    if wishart_prior is not None:
        unpadded = np.s_[:regressor_count, :regressor_count]
        prior_gram[unpadded], logit_precision[unpadded] = _standardize_wishart_prior(
            wishart_prior, dataset, complete_columns, incomplete_columns
        )
    dof = np.zeros(padded_count)
    prior_dof = None if wishart_prior is None else wishart_prior.dof
    dof[continuous_regressors] = compute_posterior_dof(n, continuous_count, prior_dof)

    first_node = np.empty(0, np.int32) if categorical is None else categorical.first_node
    dummy_offset = fixed_count + continuous_count
    dummy_regressors = dummy_offset + np.arange(len(missing.dummy_columns))
    rows, missing_regressors = tabulate_by_row(
        np.isnan(dataset.X[:, missing.continuous_columns]), continuous_regressors, padded_count
    )
    fixed_regressors = np.vstack([np.ones(n), fixed_values.T])
    padded_shape = padded_count, len(design.sqrt_weight)
    columns = np.append(np.full(fixed_count, design.p), incomplete_columns)
    return FullCovarianceModel(
        fixed_regressors=pad_to_shape(fixed_regressors, padded_shape, 0, design.dtype),
        columns=pad_to_shape(columns, padded_count, design.p),
        prior_gram=prior_gram.astype(design.dtype),
        dof=dof.astype(design.dtype),
        rows=rows,
        missing_regressors=missing_regressors,
        node_regressors=pad_to_shape(dummy_regressors, len(first_node), padded_count),
        logit_regressor_mask=np.arange(padded_count) < (dummy_offset + first_node)[:, None],
        logit_prior_precision=logit_precision.astype(design.dtype),
    )


def _get_max_fixed_count(n: int, incomplete_count: int, limit: int = MAX_FIXED_REGRESSORS) -> int:
    """Return how many complete columns, or summaries of them, `n` rows can support."""
    return min(limit, max(get_max_covariance_columns(n) - incomplete_count, MIN_REGRESSOR_LIMIT))


def _standardize_wishart_prior(
    prior: WishartPrior,
    dataset: Dataset,
    complete_columns: Int[np.ndarray, " complete"],
    incomplete_columns: Int[np.ndarray, " incomplete"],
) -> tuple[Float[np.ndarray, "regressor regressor"], Float[np.ndarray, "regressor regressor"]]:
    """Return the prior cross-products and logistic precision for the standardised regressors."""
    columns = np.concatenate([complete_columns, incomplete_columns])
    transform = np.diag(np.append(1, 1 / dataset.scale[columns]))
    transform[1:, 0] = -dataset.center[columns] / dataset.scale[columns]
    ridges = [prior.intercept_ridge, *[prior.slope_ridge] * len(complete_columns)]
    prior_gram = transform * pad_to_shape(ridges, len(transform), 1, float) @ transform.T
    return prior_gram, prior.logit_ridge * transform @ transform.T


def _summarize_complete_columns(
    complete_values: Float[np.ndarray, "n complete"],
    incomplete_values: Float[np.ndarray, "n incomplete"],
    max_count: int,
) -> Float[np.ndarray, "n summary"]:
    """Return at most `max_count` regressors to use in place of too many complete columns.

    They are the leading factors of the complete columns, then the complete columns that are most
    correlated with an incomplete one given those factors.
    """
    scores, loadings = compute_leading_factors(complete_values)
    scores, loadings = scores[:, : max_count // 2], loadings[: max_count // 2]
    residuals = incomplete_values - scores @ (scores.T @ incomplete_values) / len(scores)
    correlated_columns = find_correlated_columns(residuals, complete_values - scores @ loadings)
    return np.hstack([scores, complete_values[:, correlated_columns]])[:, :max_count]
