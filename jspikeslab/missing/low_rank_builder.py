"""Choose the prior of a `LowRankModel` and of its clusters, and pad their arrays."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ..core.padding import round_up
from ..data.dataset import Dataset
from ..data.design_matrix import DesignMatrix
from .categorical import CategoricalModel
from .cluster_model import ClusterModel
from .clustering import Cluster
from .hyperparameters import (
    LOGIT_RIDGES,
    compute_posterior_dof,
    compute_regularized_prior_gram,
    compute_rounding_ridge,
)
from .indices import MissingIndices
from .low_rank import LowRankModel
from .padding import pad_to_shape, tabulate_by_row
from .principal_components import Factors
from .tight_relations import MAX_RELATION_SIZE, TIGHT_VARIANCE

BLOCK_ELEMENTS = 2**16  # entries of X in one iteration of the scan over columns
COLUMNS_PER_STEP = 64  # the update period is the number of columns divided by this
MAX_UPDATE_PERIOD = 16
PADDING_RIDGE = 1e12  # shrinks the loadings of a padding factor to 0
PADDED_CLUSTER_SIZES = (4, 16, MAX_RELATION_SIZE)


def build_low_rank_model(
    dataset: Dataset,
    design: DesignMatrix,
    missing: MissingIndices,
    categorical: CategoricalModel | None,
    value_count: int,
    factors: Factors,
    residual_variance: float,
    clusters: Sequence[Cluster],
) -> LowRankModel:
    """Return a model that starts at `factors`, for `value_count` padded missing values.

    `residual_variance` is the variance that `factors` leave unexplained in an average column.
    """
    (scores, loadings), padded_n = factors, len(design.sqrt_weight)
    regressor_count = 1 + round_up(max(len(loadings), 1), 1, 4)
    # The prior adds `prior_scale` to each residual sum of squares: at most as much as ten rows.
    prior_scale = max(
        min(residual_variance / TIGHT_VARIANCE, 1), compute_rounding_ridge(dataset.n, design.dtype)
    )
    # Each factor's loadings get their empirical variance, relative to that of the residuals.
    loading_variance = np.square(loadings).sum(axis=1) / np.count_nonzero(~dataset.constant)
    ridge = np.maximum(residual_variance / loading_variance, prior_scale / dataset.n)
    padded_ridge = pad_to_shape([prior_scale, *ridge], regressor_count, PADDING_RIDGE, float)

    cluster_sizes = [len(cluster.columns) for cluster in clusters]
    size_indices = np.searchsorted(PADDED_CLUSTER_SIZES, cluster_sizes)
    cluster_models = tuple(
        _build_cluster_model(
            dataset,
            design,
            [clusters[k] for k in np.flatnonzero(size_indices == size_index).tolist()],
            PADDED_CLUSTER_SIZES[size_index],
            padded_ridge,
        )
        for size_index in np.unique(size_indices)
    )
    excluded = np.concatenate([missing.dummy_columns, *(cluster.columns for cluster in clusters)])
    columns = np.setdiff1d(np.flatnonzero(~dataset.constant), excluded)
    block_count = -(-design.p * padded_n // BLOCK_ELEMENTS)
    block_size = -(-design.p // block_count)
    padded_columns = pad_to_shape(columns, block_count * block_size, design.p)
    node_count = 0 if categorical is None else len(categorical.columns)
    update_period = (dataset.p + 8 * node_count) // COLUMNS_PER_STEP
    logit_ridge = [LOGIT_RIDGES[0], *np.maximum(ridge / 4, LOGIT_RIDGES[0])]
    regressors = np.vstack([np.ones(dataset.n), scores.T])
    return LowRankModel(
        column_blocks=padded_columns.reshape(block_count, block_size),
        cluster_models=cluster_models,
        variance_prior_rate=np.asarray(prior_scale / 2, design.dtype),
        ridge=padded_ridge.astype(design.dtype),
        logit_ridge=pad_to_shape(logit_ridge, regressor_count, PADDING_RIDGE, design.dtype),
        rows=pad_to_shape(missing.rows, value_count, 0),
        columns=pad_to_shape(missing.columns, value_count, design.p),
        update_period=np.int32(np.clip(update_period, 1, MAX_UPDATE_PERIOD)),
        initial_regressors=pad_to_shape(regressors, (regressor_count, padded_n), 0, design.dtype),
        initial_logit_coef=np.zeros((node_count, regressor_count), design.dtype),
    )


def _build_cluster_model(
    dataset: Dataset,
    design: DesignMatrix,
    clusters: Sequence[Cluster],
    size: int,
    ridge: Float[np.ndarray, " regressor"],
) -> ClusterModel:
    """Pad `clusters` to `size` columns. `ridge[0]`, the intercept's, scales their prior."""
    n, regressor_count = dataset.n, len(ridge)
    cluster_count = round_up(len(clusters), 2, 1)
    block_count = -(-cluster_count * size * len(design.sqrt_weight) // BLOCK_ELEMENTS)
    shape = min(block_count, cluster_count), -(-cluster_count // block_count)
    columns = np.full((shape[0] * shape[1], size), design.p, np.int32)
    prior_gram = np.tile(np.diag(np.append(ridge, np.ones(size))), (len(columns), 1, 1))
    dof = np.zeros((len(columns), regressor_count + size))
    missing_mask = np.zeros((len(clusters), n, size), bool)
    for k, cluster in enumerate(clusters):
        column_count = len(cluster.columns)
        index = np.append(0, regressor_count + np.arange(column_count))
        columns[k, :column_count] = cluster.columns
        dof[k, index[1:]] = compute_posterior_dof(n, column_count)
        prior_gram[k][np.ix_(index, index)] = compute_regularized_prior_gram(
            cluster.relations, cluster.columns, n, design.dtype, ridge[0]
        )
        missing_mask[k, :, :column_count] = np.isnan(dataset.X[:, cluster.columns])
    cases, positions = tabulate_by_row(missing_mask.reshape(-1, size), np.arange(size), size)
    return ClusterModel(
        columns=columns.reshape(*shape, size),
        prior_gram=prior_gram.reshape(*shape, *prior_gram.shape[1:]).astype(design.dtype),
        dof=dof.reshape(*shape, -1).astype(design.dtype),
        case_rows=cases % n,
        case_clusters=cases // n,
        case_positions=positions,
    )
