"""The posterior over groups of columns, from SVD bases and quasi-Monte Carlo over the variances."""

import numpy as np
from scipy import linalg, special, stats

from .exact_posteriors import ExactPosterior, iterate_models


def make_fixed_variance(scale):
    """Return a function of (uniforms, rank) that gives a coefficient's variance over sigma^2."""
    return lambda uniforms, rank: np.full(len(uniforms), scale**2 / rank)


def make_student_variance(df, scale, min_scale=1.0):
    """Return the variance of a Student-t slab, with six scales if `min_scale` is below 1."""

    def compute_variance(uniforms, rank):
        factor = np.geomspace(min_scale, 1, 6)[(6 * uniforms[:, 1]).astype(int)]
        return (factor * scale) ** 2 * df / stats.chi2.ppf(uniforms[:, 0], df) / rank

    return compute_variance


def make_laplace_variance(scale):
    """Return the variance of the group lasso, whose mean over the coefficients is as for rank 1."""
    return lambda uniforms, rank: stats.gamma.ppf(
        uniforms[:, 0], (rank + 1) / 2, scale=4 * scale**2 / (rank * (rank + 1))
    )


def integrate_groups(X, y, labels, log_prior, variance, *, always=(), max_size=None, points=2**12):
    """Return the posterior under Jeffreys' prior, with fitted values instead of coefficients.

    `labels` are 0, 1, ... in the order of the groups, and `always` lists forced labels.
    """
    n, y = len(y), y - y.mean()
    centered, labels = X - X.mean(0), np.asarray(labels)
    bases = [np.sqrt(n) * linalg.orth(centered[:, labels == g], 1e-7) for g in np.unique(labels)]
    is_candidate = ~np.isin(np.arange(len(bases)), always)
    max_count = len(always) + (is_candidate.sum() if max_size is None else max_size)
    uniforms = stats.qmc.Sobol(2 * max_count, rng=0).random(points).reshape(points, -1, 2)
    results = []
    for candidate_xi in iterate_models(is_candidate.sum(), max_size):
        xi = ~is_candidate
        xi[is_candidate] = candidate_xi
        active = [bases[g] for g in np.flatnonzero(xi)]
        Z = np.hstack([np.empty((n, 0)), *active])
        if np.linalg.matrix_rank(Z, 1e-6) < Z.shape[1]:
            continue
        ranks = [basis.shape[1] for basis in active]
        variances = [np.tile(variance(uniforms[:, i], k), (k, 1)) for i, k in enumerate(ranks)]
        variances = np.vstack([np.empty((0, points)), *variances]).T
        precision = Z.T @ Z + np.eye(Z.shape[1]) / variances[:, None]
        mean = np.linalg.solve(precision, Z.T @ y)
        rate, shape = (y @ y - mean @ Z.T @ y) / 2, (n - 1) / 2
        log_weight = -(np.linalg.slogdet(precision)[1] + np.log(variances).sum(1)) / 2
        log_weight -= shape * np.log(rate)
        weight = special.softmax(log_weight)
        sigma = weight @ np.sqrt(rate) / special.poch(shape - 0.5, 0.5)
        log_evidence = special.logsumexp(log_weight) + log_prior(candidate_xi)
        results.append((xi[labels], log_evidence, Z @ (weight @ mean), sigma))
    models, log_evidence, fitted, sigma = map(np.array, zip(*results, strict=True))
    weight = special.softmax(log_evidence)
    return ExactPosterior(weight @ models, weight @ fitted, weight @ sigma, models, weight)
