"""Choose the augmentation of a data set, and read imputations from its latent variables."""

from typing import SupportsInt

import numpy as np

from ..data.cluster_checks import check_clusters
from ..data.dataset import Dataset
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Augmentation
from ..families.offset import build_response_augmentation
from ..families.random_intercepts import ClusterState, add_random_intercepts
from ..families.registry import get_family
from ..priors.distributions import GPrior, unwrap_distribution
from ..priors.spike_slab import SpikeSlab
from .augmentation import MissingState, get_recent_imputations
from .augmentation_builder import build_missing_augmentation
from .imputation import Imputations
from .indices import is_two_valued


def build_augmentation(
    dataset: Dataset, design: DesignMatrix, prior: SpikeSlab
) -> Augmentation | None:
    """Return the augmentation for the family, missing values and clusters of `dataset`, if any."""
    check_clusters(dataset)
    family = get_family(dataset.family.name, dataset.row_inputs.to_dict())
    family.check_propriety(dataset, prior)
    augmentation = build_response_augmentation(family, dataset.row_inputs, design)
    if (dataset.incomplete & ~dataset.constant).any():
        slab = unwrap_distribution(prior.slab)
        g = slab.g if isinstance(slab, GPrior) else None
        augmentation = build_missing_augmentation(dataset, design, augmentation, g)
    return add_random_intercepts(augmentation, dataset.row_inputs.clusters, family, design, prior)


def extract_imputations(
    dataset: Dataset, latent: object, step_count: SupportsInt
) -> Imputations | None:
    """Return the imputations of the last `step_count` steps, or None if X is complete.

    A constant column is imputed with its constant.
    """
    incomplete_columns = np.flatnonzero(dataset.incomplete)
    if not len(incomplete_columns):
        return None
    observed = dataset.X[:, incomplete_columns]
    column_index, rows = np.nonzero(np.isnan(observed.T))
    columns = incomplete_columns[column_index]
    minimum = np.fmin.reduce(observed)[column_index].astype(float)
    values = minimum[None]
    if isinstance(latent, ClusterState):
        latent = latent.inner
    if isinstance(latent, MissingState):
        is_modelled = ~dataset.constant[columns]
        draws = get_recent_imputations(latent, int(step_count))
        values = np.zeros((len(draws), len(rows)))
        values[:, is_modelled] = draws[:, : is_modelled.sum()]
        values = dataset.center[columns] + dataset.scale[columns] * values
        # A two-valued column gets the nearer observed value, even if it was modelled as normal.
        maximum = np.fmax.reduce(observed)[column_index].astype(float)
        nearest_level = np.where(values > (minimum + maximum) / 2, maximum, minimum)
        values = np.where(is_two_valued(observed)[column_index], nearest_level, values)
    return Imputations(dataset.row_indices[rows], columns, values)
