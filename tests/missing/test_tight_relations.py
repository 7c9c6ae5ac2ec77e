"""The search for tight relations, and the covariate models built from its results."""

import numpy as np
import pandas as pd
import pytest

from jspikeslab.data import design_builder
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.missing.augmentation_builder import build_missing_augmentation
from jspikeslab.missing.full_covariance import FullCovarianceModel
from jspikeslab.missing.low_rank import LowRankModel
from jspikeslab.missing.tight_relations import find_tight_relations


def mask_values(X, missing_rate):
    return np.where(np.random.default_rng(1).random(X.shape) < missing_rate, np.nan, X)


def find_column_sets(X):
    dataset = prepare_dataset(X, np.arange(len(X)))
    targets = np.flatnonzero(dataset.incomplete)
    relations = find_tight_relations(dataset.standardize_columns(), targets, dataset.schema.factors)
    return sorted(sorted(relation.columns.tolist()) for relation in relations)


def build_augmentation(X):
    dataset = prepare_dataset(X, np.arange(len(X)))
    design = design_builder.DesignBuilder().build_design(dataset, dataset.y, np.dtype(float))
    return dataset, build_missing_augmentation(dataset, design, None)


@pytest.mark.parametrize("p", [20, 200])
def test_search_finds_copies_sums_and_differences(p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, p))
    X[:, 2] = X[:, 0] + 0.02 * rng.normal(size=100)
    X[:, 9] = X[:, 3:8].sum(axis=1)
    X[:, 11] = X[:, 10] + 0.3 * X[:, 12]
    assert find_column_sets(mask_values(X, 0.1)) == [[0, 2], [3, 4, 5, 6, 7, 9], [10, 11, 12]]


@pytest.mark.parametrize("shape", [(14, 3), (40, 8), (40, 200)])
@pytest.mark.parametrize("distribution", ["standard_normal", "standard_cauchy"])
def test_independent_columns_have_no_relations(shape, distribution):
    draw = getattr(np.random.default_rng(0), distribution)
    assert sum(bool(find_column_sets(mask_values(draw(shape), 0.1))) for _ in range(20)) <= 2


def test_relation_contradicted_by_incomplete_row_is_discarded():
    X = np.random.default_rng(0).normal(size=(100, 4))
    X[:, 2] = X[:, 0] + 0.01 * X[:, 1]
    X[0, 1] = np.nan
    assert find_column_sets(X) == [[0, 1, 2]]
    X[0, 2] += 1  # which would put the missing value at 100 standard deviations
    assert find_column_sets(X) == []


def test_dummies_with_rare_reference_level_form_no_relation():
    site = np.array(["a", None, None, *["b", "c"] * 49], object)
    assert find_column_sets(pd.DataFrame({"site": site, "x": np.arange(101) ** 2 % 7})) == []


def test_terms_of_sum_are_fixed_regressors_among_many_complete_columns():
    X = np.random.default_rng(0).normal(size=(100, 200))
    X[:, 0] = X[:, 50:55].sum(axis=1)
    X[:30, 0] = np.nan
    dataset, augmentation = build_augmentation(X)
    assert isinstance(augmentation.covariate_model, FullCovarianceModel)
    np.testing.assert_allclose(
        augmentation.covariate_model.fixed_regressors[1:6, :100].T,
        dataset.standardize_columns(np.arange(50, 55)),
    )
    initial_values = dataset.center[0] + dataset.scale[0] * augmentation.initial_values[:30]
    np.testing.assert_allclose(initial_values, X[:30, 50:55].sum(axis=1), atol=1e-6)


def test_copies_above_max_cluster_size_are_split_among_clusters():
    X = np.random.default_rng(0).normal(size=(40, 60))
    X[:, :16] = X[:, [0]]
    model = build_augmentation(mask_values(X, 0.05))[1].covariate_model
    clustered_columns = np.concatenate(
        [clusters.columns.ravel() for clusters in model.cluster_models]
    )
    assert sorted(clustered_columns[clustered_columns < 60]) == list(range(16))


@pytest.mark.parametrize("noise_std", [1e-3, 0.02])
def test_low_rank_prior_is_small_relative_to_residual_sum_of_squares(noise_std):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(3, 60))
    X = rng.normal(size=(100, 3)) @ (loadings / np.linalg.norm(loadings, axis=0))
    incomplete = mask_values(X + noise_std * rng.normal(size=X.shape), 0.1)
    incomplete[:30, 0] = np.nan
    dataset, augmentation = build_augmentation(incomplete)
    model = augmentation.covariate_model
    initial_values = dataset.center[0] + dataset.scale[0] * augmentation.initial_values[:30]
    assert np.std(initial_values - X[:30, 0]) < noise_std
    assert isinstance(model, LowRankModel)
    assert 2 * model.variance_prior_rate + model.ridge[1:4].sum() / 3 < 0.2 * 100 * noise_std**2
