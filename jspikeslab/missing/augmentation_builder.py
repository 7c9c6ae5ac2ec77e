"""Choose the covariate model of an incomplete data set, and the initial imputed values."""

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from ..core.padding import round_up
from ..data.dataset import Dataset
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Augmentation
from .augmentation import MissingAugmentation
from .categorical_builder import build_categorical_model
from .clustering import Cluster, find_clusters, get_related_columns
from .full_covariance import FullCovarianceModel
from .full_covariance_builder import build_full_covariance_model, supports_full_covariance
from .hyperparameters import WishartPrior
from .indices import MissingIndices, find_missing_indices
from .low_rank import LowRankModel
from .low_rank_builder import build_low_rank_model
from .matrix_completion import fit_factors
from .padding import pad_to_shape
from .principal_components import get_max_covariance_columns
from .tight_relations import (
    MAX_RELATION_SIZE,
    TIGHT_VARIANCE,
    LinearRelation,
    find_tight_relations,
    project_onto_relations,
)

MAX_CLUSTER_RATIO = 0.5  # of a clustered relation's variance to the factors' residual variance


def build_missing_augmentation(
    dataset: Dataset,
    design: DesignMatrix,
    family: Augmentation | None,
    g: ArrayLike | None = None,
    wishart_prior: WishartPrior | None = None,
) -> MissingAugmentation:
    """Return the augmentation for the missing values of `dataset`.

    A few incomplete columns get a full covariance, and many a low-rank plus diagonal one.

    Args:
        dataset: The data, with a missing value in a column that is not constant.
        design: The padded design of `dataset`.
        family: The augmentation of the response, if it has one.
        g: The scale of the slab, if that is a g-prior.
        wishart_prior: A prior that replaces the default one and forces a full covariance.
    """
    missing = find_missing_indices(
        dataset, () if wishart_prior is None else wishart_prior.continuous_columns
    )
    Z = dataset.standardize_columns()
    relations: list[LinearRelation] = []
    if wishart_prior is None:
        relations = find_tight_relations(Z, np.unique(missing.columns), dataset.schema.factors)
    related_columns = get_related_columns(relations)
    # A logistic regression cannot express a linear constraint, so related dummies are normal.
    related_factors = [
        dummies for dummies in missing.factor_columns if np.isin(dummies, related_columns).any()
    ]
    if related_factors:
        missing = find_missing_indices(dataset, np.concatenate(related_factors))
    missing_count = len(missing.rows)
    value_count = round_up(missing_count + 1, 4 if missing_count > 2**12 else 1, 512)
    value_index = np.full((design.p + 1, len(design.sqrt_weight)), value_count - 1, np.int32)
    value_index[missing.columns, missing.rows] = np.arange(missing_count)
    categorical = (
        build_categorical_model(dataset, design, missing) if missing.factor_columns else None
    )
    imputed = np.nan_to_num(Z)
    imputed[missing.rows, missing.columns] = _draw_initial_values(dataset, missing)

    model: FullCovarianceModel | LowRankModel
    if wishart_prior is not None or supports_full_covariance(dataset, missing, related_columns):
        clusters = [Cluster(related_columns, relations)] if relations else []
        model = build_full_covariance_model(
            dataset, design, missing, categorical, wishart_prior, relations
        )
    else:
        factors, residual_variance = fit_factors(Z)
        if residual_variance < TIGHT_VARIANCE:
            columns = missing.continuous_columns
            fitted_values = factors.scores @ factors.loadings[:, columns]
            imputed[:, columns] = np.where(np.isnan(Z[:, columns]), fitted_values, Z[:, columns])
        max_variance = MAX_CLUSTER_RATIO * residual_variance
        relations = [relation for relation in relations if relation.variance < max_variance]
        max_cluster_size = min(MAX_RELATION_SIZE, get_max_covariance_columns(dataset.n))
        clusters = find_clusters(Z, relations, max_cluster_size)
        model = build_low_rank_model(
            dataset, design, missing, categorical, value_count, factors, residual_variance, clusters
        )
    for columns, cluster_relations in clusters:
        imputed[:, columns] = project_onto_relations(
            cluster_relations, columns, imputed[:, columns], np.isnan(Z[:, columns])
        )
    values = pad_to_shape(imputed[missing.rows, missing.columns], value_count, 0, design.dtype)
    g_array = None if g is None else np.asarray(g, design.dtype)
    return MissingAugmentation(value_index, values, model, categorical, family, g_array)


def _draw_initial_values(dataset: Dataset, missing: MissingIndices) -> Float[np.ndarray, " value"]:
    """Return standardised hot-deck imputations. The dummies of a factor share one donor row."""
    columns, column_index = np.unique(missing.columns, return_inverse=True)
    is_observed = ~np.isnan(dataset.X[:, columns])
    uniform = np.random.default_rng(0).random(dataset.n)[missing.rows]
    donor_rank = (uniform * is_observed.sum(axis=0)[column_index]).astype(int)
    donor_rows = np.argsort(~is_observed, axis=0, kind="stable")[donor_rank, column_index]
    values = dataset.X[donor_rows, missing.columns] - dataset.center[missing.columns]
    return values / dataset.scale[missing.columns]
