"""The update of missing values preserves the joint distribution of parameters, X and y.

Thousands of complete data sets are simulated in NumPy from the model's definition, and their
masked entries are updated a few times. The mean of every statistic must then be unchanged.
"""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

from jspikeslab.core.compilation import bounded_jit
from jspikeslab.core.padding import round_up
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.data.design_matrix import DesignMatrix
from jspikeslab.families.augmentation import Draw
from jspikeslab.families.registry import get_family
from jspikeslab.missing import (
    augmentation_builder,
    categorical_builder,
    full_covariance_builder,
    low_rank,
    low_rank_builder,
    padding,
)
from jspikeslab.missing.hyperparameters import LOGIT_RIDGES, WishartPrior
from jspikeslab.missing.indices import find_missing_indices
from jspikeslab.missing.tight_relations import LinearRelation

DATASET_COUNT, STEP_COUNT = 6000, 4
FIXED, CONTINUOUS, BINARY, FACTOR = 0, [1, 2], 3, [4, 5]
BETA = np.array([0.5, 1.0, -1.0, 0.8, -0.8, 0.6])
NAN = np.nan
TABLE = pd.DataFrame(
    {
        "fixed": [2.0, 0.5, 1.0, 3.0, -1.0, 0.0, 1.5],
        "first": [NAN, NAN, 1.0, 4.0, 0.0, NAN, 2.0],
        "second": [NAN, -1.0, NAN, 0.0, -3.0, NAN, 0.5],
        "binary": [NAN, NAN, 1.0, NAN, 0.0, 1.0, 0.0],
        "factor": pd.Categorical([None, "a", None, None, "b", "c", "a"]),
    }
)
N, P = 7, 6
CLUSTER = [FIXED, *CONTINUOUS]
RELATION = LinearRelation(np.array(CLUSTER), np.array([1, -0.8, 0.5]), 0.3, 0.02)
PADDING_MODULES = (
    augmentation_builder,
    categorical_builder,
    full_covariance_builder,
    low_rank_builder,
    padding,
)


def round_up_by_small_steps(size, per_octave, minimum_step):
    """Pad by a few entries, which tests the padding as well as hundreds do and runs faster."""
    return round_up(size, per_octave, min(minimum_step, 8))


def build_dataset_and_design(family):
    dataset = prepare_dataset(TABLE, np.arange(N) % 2, family=get_family(family))
    design = DesignMatrix(
        np.zeros((P, N)), np.zeros(P), np.ones(P), np.ones(N), np.zeros(N), np.array(N - 1.0)
    )
    return dataset, design


def draw_dummies(rng, X, compute_logit):
    """Draw the dummy columns of `X` in place, each given the earlier ones."""
    for j in (BINARY, *FACTOR):
        X[..., j] = rng.random(X.shape[:2]) < expit(compute_logit(j))
    X[..., FACTOR[1]] *= 1 - X[..., FACTOR[0]]


def simulate_full_covariance(rng, dataset, wishart_prior):
    """Return standardised covariates, and the dummies' coefficients for them."""
    has_user_units = wishart_prior is not None
    dof, *ridges, logit_ridge = wishart_prior[1:] if has_user_units else (4, 1, 1, None)
    center, scale = (np.zeros(P), np.ones(P)) if has_user_units else (dataset.center, dataset.scale)
    X = np.zeros((DATASET_COUNT, N, P))
    X[..., FIXED] = dataset.X[:, FIXED]
    cholesky_factor = np.linalg.cholesky(stats.invwishart(dof, np.eye(2)).rvs(DATASET_COUNT, rng))
    fixed_regressors = np.column_stack([np.ones(N), ((dataset.X - center) / scale)[:, FIXED]])
    normal = fixed_regressors / np.sqrt(ridges) @ rng.normal(size=(DATASET_COUNT, 2, 2))
    normal += rng.normal(size=normal.shape)
    X[..., CONTINUOUS] = center[CONTINUOUS] + scale[CONTINUOUS] * (normal @ cholesky_factor.mT)

    ridge = logit_ridge or np.repeat(LOGIT_RIDGES, (1, P))
    coef = rng.normal(size=(DATASET_COUNT, 3, 1 + P)) / np.sqrt(ridge)
    coef *= np.arange(1 + P) <= np.array([BINARY, FACTOR[0], FACTOR[0]])[:, None]

    def compute_logit(j):
        node_coef = coef[:, j - BINARY]
        return node_coef[:, :1] + np.einsum("rip,rp->ri", (X - center) / scale, node_coef[:, 1:])

    draw_dummies(rng, X, compute_logit)
    coef[..., 0] += coef[..., 1:] @ ((dataset.center - center) / scale)
    coef[..., 1:] *= dataset.scale / scale
    return (X - dataset.center) / dataset.scale, np.pad(coef, ((0, 0), (0, 1), (0, 1)))


def simulate_low_rank(rng, dataset, model):
    regressor_count = len(model.ridge)
    u = rng.normal(size=(DATASET_COUNT, N, regressor_count))
    u[..., 0] = 1
    std = np.sqrt(
        model.variance_prior_rate
        / rng.gamma(low_rank.VARIANCE_PRIOR_SHAPE, size=(DATASET_COUNT, 1, P))
    )
    loadings = rng.normal(size=(DATASET_COUNT, regressor_count, P)) / np.sqrt(model.ridge)[:, None]
    Z = std * (u @ loadings + rng.normal(size=(DATASET_COUNT, N, P)))
    for clusters in model.cluster_models:
        Z[..., CLUSTER] = simulate_cluster(rng, u, clusters.prior_gram[0, 0])
    X = dataset.center + dataset.scale * Z
    coef = rng.normal(size=(DATASET_COUNT, 4, regressor_count)) / np.sqrt(model.logit_ridge)
    draw_dummies(rng, X, lambda j: np.einsum("rik,rk->ri", u, coef[:, j - BINARY]))
    zeros = np.zeros((DATASET_COUNT, len(model.rows)))
    placeholders = jax.tree.map(
        lambda x: np.zeros((DATASET_COUNT, *x.shape)), model.init().cluster_distributions
    )
    parameters = low_rank.LowRankState(u.mT, coef, zeros, zeros, placeholders)
    return (X - dataset.center) / dataset.scale, parameters


def simulate_cluster(rng, u, prior_gram):
    """Draw columns from the normal-inverse-Wishart regression with these prior cross-products."""
    regressor_count, size = u.shape[2], len(CLUSTER)
    regressors, columns = slice(regressor_count), slice(regressor_count, regressor_count + size)
    precision, cross = prior_gram[regressors, regressors], prior_gram[regressors, columns]
    mean = np.linalg.solve(precision, cross)
    scale = prior_gram[columns, columns] - cross.T @ mean
    cholesky_factor = np.linalg.cholesky(stats.invwishart(size + 2, scale).rvs(DATASET_COUNT, rng))
    coef = np.linalg.cholesky(np.linalg.inv(precision)) @ rng.normal(
        size=(DATASET_COUNT, regressor_count, size)
    )
    return u @ mean + (u @ coef + rng.normal(size=(DATASET_COUNT, N, size))) @ cholesky_factor.mT


def compute_statistics(Z, y):
    """Return bounded functions of each row's entries and response, and of their products."""
    values = np.tanh(np.concatenate([Z, (y - Z @ BETA)[..., None], y[..., None]], axis=2) / 2)
    values = np.concatenate([values, np.ones((*y.shape, 1))], axis=2)
    within_row = values[..., None] * values[:, :, None]
    between_rows = within_row[:, :4] * within_row[:, -1:]  # the last row is complete
    return np.concatenate([within_row, between_rows], axis=1).reshape(len(y), -1)


def update_datasets(augmentation, design, draw, missing_indices, *batched_inputs):
    """Return the standardised covariates of each data set after `STEP_COUNT` updates."""

    def update_dataset(key, Z, y, parameters):
        simulated_design = replace(design, columns=Z.at[missing_indices].set(0).T, response=y)
        values = jax.numpy.zeros(len(augmentation.initial_values))
        values = values.at[: len(missing_indices[0])].set(Z[missing_indices])
        initial_state = augmentation.init(design)._replace(values=values, parameters=parameters)

        def step(latent, step_key):
            return augmentation.update(step_key, latent, simulated_design, draw, False), None

        final_state, _ = jax.lax.scan(step, initial_state, jax.random.split(key, STEP_COUNT))
        imputed = augmentation.condition_design(final_state, simulated_design)
        return imputed.get_standardized_columns(np.arange(P)).T

    return jax.vmap(update_dataset)(*batched_inputs)


CASES = {
    "full, binomial": ("binomial", None, False),
    "full, binomial, Wishart prior": (
        "binomial",
        WishartPrior(np.array(CONTINUOUS), 3, 0.5, 2, 1.5),
        False,
    ),
    "low rank, gaussian": ("gaussian", None, True),
    "low rank with a cluster, gaussian": ("gaussian", None, True),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_updates_preserve_joint_distribution(case, monkeypatch):
    family, wishart_prior, is_low_rank = CASES[case]
    rng = np.random.default_rng(0)
    dataset, design = build_dataset_and_design(family)
    monkeypatch.setattr(
        full_covariance_builder, "MAX_FULL_COVARIANCE_COLUMNS", 0 if is_low_rank else 40
    )
    if "cluster" in case:
        monkeypatch.setattr(augmentation_builder, "find_tight_relations", lambda *_: [RELATION])
    for module in PADDING_MODULES:
        monkeypatch.setattr(module, "round_up", round_up_by_small_steps)
    augmentation = augmentation_builder.build_missing_augmentation(
        dataset, design, get_family(family).build_augmentation(), wishart_prior=wishart_prior
    )
    if is_low_rank:
        ridge = np.array([1, 0.3, 1, 2, 1e12])
        model = augmentation.covariate_model._replace(
            ridge=ridge, logit_ridge=2 * ridge, update_period=np.int32(2)
        )
        assert len(model.cluster_models) == ("cluster" in case)
        for cluster_model in model.cluster_models:
            cluster_model.prior_gram[0, 0, range(1, 5), range(1, 5)] = ridge[1:]
        augmentation = replace(augmentation, covariate_model=model)
        Z, parameters = simulate_low_rank(rng, dataset, model)
    else:
        Z, parameters = simulate_full_covariance(rng, dataset, wishart_prior)

    # P is the padding index, and column 5 is excluded.
    active_indices = np.array([1, 2, BINARY, P, FACTOR[0], FIXED], np.int32)
    beta = np.append(BETA, 0)[active_indices]
    eta = 0.3 + Z[..., :-1] @ BETA[:-1]
    if family == "binomial":
        y, sigma2 = (rng.random(eta.shape) < expit(eta)).astype(float), 1.0
    else:
        design, sigma2 = replace(design, sqrt_weight=np.linspace(0.6, 1.5, N)), 0.8
        y = eta + np.sqrt(sigma2) * rng.normal(size=eta.shape) / design.sqrt_weight
    draw = Draw(active_indices, beta, sigma2, 0.3)
    missing_indices = find_missing_indices(dataset)

    def has_full_rank(Z):
        return np.linalg.matrix_rank(np.diff(Z[..., :-1], axis=1), 1e-9) == 5

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), DATASET_COUNT)
        run_updates = bounded_jit(update_datasets)
        updated_Z = np.asarray(
            run_updates(augmentation, design, draw, missing_indices[:2], keys, Z, y, parameters)
        )

    observed = np.where(np.isnan(dataset.X), np.nan, Z)[..., :-1]
    has_varying_columns = (np.nanmax(observed, axis=1) > np.nanmin(observed, axis=1)).all(axis=1)
    is_in_support = has_varying_columns & has_full_rank(Z)
    assert is_in_support.sum() < 0.99 * has_varying_columns.sum()  # the rank constraint binds
    Z, y, updated_Z = Z[is_in_support], y[is_in_support], updated_Z[is_in_support]
    assert has_full_rank(updated_Z).all()
    change_frequency = (np.abs(updated_Z - Z) > 1e-9).mean(axis=0)
    assert (change_frequency > 0.05).tolist() == np.isnan(dataset.X).tolist()
    change = compute_statistics(updated_Z, y) - compute_statistics(Z, y)
    standard_error = change.std(axis=0) / np.sqrt(len(change))
    np.testing.assert_array_less(np.abs(change.mean(axis=0)), 4.5 * standard_error + 1e-9)
