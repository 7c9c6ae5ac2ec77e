"""SciPy's likelihoods for counts, trials, t noise and censoring, and their exact posteriors.

The prior has a N(0, sigma^2) slab, independent inclusion, a flat intercept and Jeffreys' variance.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import jspikeslab as jss

INCLUSION_PROBABILITY = 0.4
PARAMETER_NAMES = {"negative_binomial": "dispersion", "student_t": "df"}
PROPOSAL_DF, ADAPTATION_ROUND_COUNT = 5, 24


class Case(NamedTuple):
    """A data set of two standardised columns. `parameter` is the dispersion or the df."""

    family: str
    intercept: float = 0.3
    beta: tuple[float, float] = (0.35, 0.1)
    parameter: float = 3.0
    row_count: int = 40
    max_offset: float | None = None
    trials: float | None = None
    censored_fraction: float | None = None

    def simulate(self, seed=0):
        """Return X, y and the other keywords of `fit`."""
        rng, n = np.random.default_rng(seed), self.row_count
        X, rows = stats.zscore(rng.normal(size=(n, 2))), {}
        if self.max_offset is not None:
            rows["offset"] = rng.uniform(-self.max_offset, self.max_offset, n)
        if self.trials is not None:
            rows["trials"] = rng.integers(self.trials / 2, self.trials, n, endpoint=True)
        eta = self.intercept + X @ self.beta
        y = build_reference(self.family, eta, 1.0, self.parameter, rows).rvs(random_state=rng)
        if self.censored_fraction is not None:
            bound = np.quantile(y, 1 - self.censored_fraction)
            y, rows["censored"] = np.minimum(y, bound), y > bound
        return X, y, rows


def build_prior(p=2):
    """Return the prior of `integrate_posterior`."""
    return jss.SpikeSlab(jss.IIDBernoulli(p, INCLUSION_PROBABILITY), slab=dist.Normal(0.0, 1.0))


def build_reference(family, eta, sigma, parameter, rows):
    """Return the SciPy distribution of the uncensored response."""
    eta = eta + rows.get("offset", 0)
    if family == "negative_binomial":
        return stats.nbinom(parameter, expit(np.log(parameter) - eta))
    if family == "binomial":
        return stats.binom(rows.get("trials", 1), expit(eta))
    return stats.t(parameter, eta, sigma) if family == "student_t" else stats.norm(eta, sigma)


def compute_reference_log_density(family, y, eta, sigma, parameter, rows):
    """Return the log likelihood of each row."""
    reference = build_reference(family, eta, sigma, parameter, rows)
    if hasattr(reference.dist, "logpmf"):
        return reference.logpmf(y)
    if "censored" in rows:
        return np.where(rows["censored"], reference.logsf(y), reference.logpdf(y))
    return reference.logpdf(y)


def _transform_parameter(family, value):
    """Map a real `value` to the dispersion or the df, and return its prior log density too."""
    if family == "student_t":
        return 1 + np.exp(value), stats.gamma.logpdf(1 + np.exp(value), 2, scale=10) + value
    log_prior = stats.expon.logpdf(np.exp(-value / 2)) - value / 2
    return np.exp(np.minimum(value, 25)), log_prior  # SciPy's density loses accuracy above it


def integrate_posterior(family, X, y, rows, point_count=2**14):
    """Return the posterior means of the statistics of `summarize_chains`.

    Each model's integral uses quasi-random points from an adapted multivariate t distribution.
    """
    has_sigma, has_parameter = family in ("gaussian", "student_t"), family in PARAMETER_NAMES
    start = np.log(y.mean()) if family == "negative_binomial" else np.median(y) * has_sigma
    log_masses, means, rng = [], [], np.random.default_rng(0)
    for xi in map(np.array, product([False, True], repeat=2)):
        is_free = np.r_[xi, True, has_sigma, has_parameter]

        def evaluate(points, xi=xi, is_free=is_free):
            """Return the log posterior and the statistics at `points`."""
            values = np.zeros((len(points), 5))
            values[:, is_free] = points
            beta, (intercept, log_sigma, value) = values[:, :2], values[:, 2:].T[..., None]
            parameter, log_prior = _transform_parameter(family, value)
            sigma, eta = np.exp(log_sigma), intercept + beta @ X.T
            with np.errstate(all="ignore"):
                log_density = compute_reference_log_density(family, y, eta, sigma, parameter, rows)
            log_density = np.nan_to_num(log_density, nan=-np.inf).clip(-1e100).sum(1)
            log_density += stats.norm.logpdf(beta[:, xi], 0, sigma).sum(1) + log_prior[:, 0]
            values[:, 4] = has_parameter * parameter[:, 0] ** -0.5
            return log_density, np.column_stack([np.tile(xi, (len(points), 1)), values])

        center, covariance = np.array([0, 0, start, 0, 1.0])[is_free], np.eye(is_free.sum())
        for count in [2**9] * ADAPTATION_ROUND_COUNT + [2**11, point_count]:
            uniform = stats.qmc.Sobol(len(center) + 1, rng=rng).random(count)
            normals = stats.norm.ppf(uniform[:, 1:]) @ np.linalg.cholesky(covariance).T
            chi_square = stats.chi2.ppf(uniform[:, :1], PROPOSAL_DF)
            points = center + normals * np.sqrt(PROPOSAL_DF / chi_square)
            log_weights, statistics = evaluate(points)
            scale = np.sqrt(np.diag(covariance))
            proposal = stats.multivariate_t(
                0 * center, covariance / np.outer(scale, scale), PROPOSAL_DF
            )
            log_weights -= proposal.logpdf((points - center) / scale) - np.log(scale).sum()
            weights = softmax(log_weights)
            while count < point_count and weights @ weights > 10 / count:  # temper the target
                weights = softmax(log_weights := log_weights / 2)
            center, covariance = weights @ points, np.atleast_2d(np.cov(points.T, aweights=weights))
        assert 1 / (weights @ weights) > point_count / 10, "the proposal has not adapted"
        log_prior = stats.bernoulli(INCLUSION_PROBABILITY).logpmf(xi).sum()
        log_masses.append(logsumexp(log_weights) + log_prior)
        means.append(weights @ statistics)
    return np.exp(log_masses - logsumexp(log_masses)) @ means


def summarize_chains(post):
    """Return means and standard errors of xi, beta, intercept, log sigma and parameter^-0.5."""
    name = PARAMETER_NAMES.get(post.family)
    scalars = [post.draws("intercept"), np.log(post.draws("sigma2")) / 2]
    scalars.append(post.draws(name) ** -0.5 if name else 0 * scalars[0])
    chain_means = np.dstack([post.draws("beta"), *scalars]).mean(1)
    return np.r_[post.pip, chain_means.mean(0)], np.r_[post.pip_mcse, stats.sem(chain_means)]
