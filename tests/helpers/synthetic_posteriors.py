"""Build a `Posterior` without the sampler, from given draws or from exact independent draws."""

from itertools import product

import numpy as np

from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.posterior.draws import Draws
from jspikeslab.posterior.result import Posterior

CHAIN_COUNT = 4


def simulate_regression(n=60, p=6, seed=0, beta=(2.0, -1.0)):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, 3 + X[:, : len(beta)] @ beta + rng.normal(size=n)


def pack_draws(xi, beta, intercept, sigma2, dense=False):
    """Convert (draws, p) arrays to `Draws`, with each draw's indices and padding shuffled."""
    draw_count, p = xi.shape
    order = np.argsort(~xi, axis=1)[:, : min(p, xi.sum(axis=1).max() + 1)]
    order = np.random.default_rng(0).permuted(order, axis=1)
    index = np.where(np.take_along_axis(xi, order, 1), order, p).astype(np.int32)
    values = beta if dense else np.take_along_axis(beta, order, 1)
    arrays = (
        array.reshape(CHAIN_COUNT, draw_count // CHAIN_COUNT, *array.shape[1:])
        for array in (index, values, intercept, sigma2)
    )
    return Draws(p, *arrays, dense)


def build_posterior(
    dataset, xi, beta=None, intercept=None, sigma2=None, *, dense=False, **overrides
):
    """Return a posterior with one draw per row of `xi`, and the draws' means as its estimates."""
    rng = np.random.default_rng(1)
    if beta is None:
        beta = rng.normal(size=xi.shape) * np.where(xi, 1, 0.01 * dense)
    intercept = rng.normal(size=len(xi)) if intercept is None else intercept
    sigma2 = rng.gamma(8, 1 / 8, len(xi)) if sigma2 is None else sigma2
    estimates = dict(
        pip=xi.mean(axis=0),
        pip_mcse=xi.std(axis=0) / np.sqrt(len(xi)),
        coef=beta.mean(axis=0),
        intercept=intercept.mean(),
        sigma=np.sqrt(sigma2).mean(),
        converged=True,
        kernel="synthetic",
        prior=None,
    )
    draws = pack_draws(xi, beta, intercept, sigma2, dense)
    return Posterior.from_fit(dataset, draws, **{**estimates, **overrides})


def sample_exact_posterior(X, y, *, prob=0.2, draw_count=4000, weights=None, **overrides):
    """Return independent draws under a N(0, sigma^2) slab, Bernoulli(prob) and Jeffreys' prior."""
    rng = np.random.default_rng(2)
    dataset = prepare_dataset(X, y, weights=weights)
    n, p = dataset.X.shape
    weights = np.ones(n) if dataset.weights is None else dataset.weights
    y_mean = np.average(dataset.y, weights=weights)
    Z = dataset.standardize_columns() * np.sqrt(weights)[:, None]
    response = (dataset.y - y_mean) * np.sqrt(weights)
    models, conditionals, log_weight = np.array(list(product([False, True], repeat=p))), [], []
    for model in models:
        k, columns = model.sum(), Z[:, model]
        precision = columns.T @ columns + np.eye(k)
        mean = np.linalg.solve(precision, columns.T @ response)
        rss = response @ response - mean @ precision @ mean
        conditionals.append((mean, np.linalg.cholesky(np.linalg.inv(precision)), rss))
        log_evidence = -np.linalg.slogdet(precision)[1] / 2 - (n - 1) / 2 * np.log(rss)
        is_full_rank = k == 0 or np.linalg.matrix_rank(columns) == k
        log_weight.append(log_evidence + k * np.log(prob / (1 - prob)) if is_full_rank else -np.inf)
    model_weight = np.exp(log_weight - np.max(log_weight))
    model_indices = rng.choice(len(models), draw_count, p=model_weight / model_weight.sum())
    beta, sigma2 = np.zeros((draw_count, p)), np.zeros(draw_count)
    for model_index in np.unique(model_indices):
        rows = np.flatnonzero(model_indices == model_index)
        mean, cholesky_factor, rss = conditionals[model_index]
        sigma2[rows] = rss / rng.chisquare(n - 1, len(rows))
        deviations = rng.normal(size=(len(rows), len(mean))) @ cholesky_factor.T
        beta[np.ix_(rows, models[model_index])] = mean + np.sqrt(sigma2[rows, None]) * deviations
    beta /= dataset.scale
    intercept = rng.normal(y_mean - beta @ dataset.center, np.sqrt(sigma2 / weights.sum()))
    return build_posterior(dataset, models[model_indices], beta, intercept, sigma2, **overrides)
