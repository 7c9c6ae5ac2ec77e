"""Reference posteriors by enumeration and integration, which share no code with the library."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special, stats

RANK_TOLERANCE = 1e-6


class ExactPosterior(NamedTuple):
    pip: np.ndarray
    coef: np.ndarray
    sigma: float
    models: np.ndarray  # (model, p), the inclusion vectors
    probability: np.ndarray  # (model,)
    log_slab_scale: float = 0.0  # the posterior mean


def make_data(n, p, correlation=0.0, seed=0, signal=0.4):
    """Return X with unstandardised columns, and y. By default no PIP is near 0 or 1."""
    rng = np.random.default_rng(seed)
    Z = np.sqrt(1 - correlation) * rng.normal(size=(n, p))
    Z += np.sqrt(correlation) * rng.normal(size=(n, 1))
    y = 3 + signal * (Z[:, 0] - 0.7 * Z[:, -1]) + rng.normal(size=n)
    return Z * rng.uniform(0.5, 2, p) + rng.normal(size=p), y


def iterate_models(p, max_size=None):
    """Yield every inclusion vector of at most `max_size` variables, in order of size."""
    for size in range((p if max_size is None else max_size) + 1):
        for active_indices in itertools.combinations(range(p), size):
            yield np.isin(np.arange(p), active_indices)


def make_bernoulli_log_prior(prob):
    return lambda xi: special.xlogy(1, np.where(xi, prob, 1 - np.asarray(prob))).sum()


def make_beta_bernoulli_log_prior(a, b):
    return lambda xi: special.betaln(a + xi.sum(), b + (~xi).sum())


def make_size_log_prior(log_w):
    return lambda xi: log_w[xi.sum()] - np.log(special.comb(len(xi), xi.sum()))


def _standardize_data(X, y):
    """Return standardised X and centred y, rotated into at most p + 1 rows, and X's scales."""
    X = np.asarray(X, float)
    rows = np.linalg.qr(np.column_stack([stats.zscore(X), y - y.mean()]), mode="r")
    return rows[:, :-1], rows[:, -1], X.std(0)


def _has_full_rank(columns):
    return np.linalg.matrix_rank(columns, RANK_TOLERANCE) == columns.shape[1]


def _average_models(model_results, scale):
    """Average tuples of (xi, log weight, mean standardised coefficients, mean sigma)."""
    models, log_weight, coef, sigma = map(np.array, zip(*model_results, strict=True))
    weight = special.softmax(log_weight)
    return ExactPosterior(weight @ models, weight @ coef / scale, weight @ sigma, models, weight)


def enumerate_conjugate(X, y, log_prior, *, sd=1.0, g=None, a=0.0, b=0.0, always=(), max_size=None):
    """Return the posterior for a Dirac spike and an InverseGamma(a, b) variance.

    The slab is N(0, sd^2 sigma^2), or a g-prior if `g` is given.
    """
    Z, y, scale = _standardize_data(X, y)
    (n, p), model_results = X.shape, []
    is_candidate = ~np.isin(np.arange(p), always)
    shape = a + (n - 1) / 2
    for candidate_xi in iterate_models(is_candidate.sum(), max_size):
        xi = ~is_candidate
        xi[is_candidate] = candidate_xi
        columns, log_weight = Z[:, xi], log_prior(candidate_xi)
        if log_weight == -np.inf or not _has_full_rank(columns):
            continue
        penalty = np.diag(1 / np.broadcast_to(sd, p)[xi]) if g is None else columns / np.sqrt(g)
        stacked, target = np.vstack([columns, penalty]), np.append(y, np.zeros(len(penalty)))
        coef = np.zeros(p)
        coef[xi] = np.linalg.lstsq(stacked, target)[0]
        rate = b + np.square(target - stacked @ coef[xi]).sum() / 2
        log_det = np.linalg.slogdet(penalty.T @ penalty)[1]
        log_det -= np.linalg.slogdet(stacked.T @ stacked)[1]
        sigma = np.sqrt(rate) * np.exp(special.gammaln(shape - 0.5) - special.gammaln(shape))
        model_results.append((xi, log_weight + log_det / 2 - shape * np.log(rate), coef, sigma))
    return _average_models(model_results, scale)


def compute_near_singular_mass(X, posterior, min_variance_fraction):
    """Return the mass of models with a variance inflation above `1 / min_variance_fraction`."""
    R = np.corrcoef(X.T)
    max_inflation = np.array(
        [np.diag(np.linalg.inv(R[np.ix_(xi, xi)])).max(initial=1) for xi in posterior.models]
    )
    return posterior.probability[max_inflation > 1 / min_variance_fraction].sum()


def integrate_posterior(
    X,
    y,
    log_prior,
    spike,
    slab,
    variance,
    *,
    scale_by_sigma=True,
    slab_scale=None,
    point_count=2**12,
):
    """Return the posterior for SciPy priors, by quasi-Monte Carlo and a grid over sigma^2.

    `spike=None` is a point mass, `variance=None` is the Jeffreys prior, and a number is a known
    variance. Half of the coefficients are drawn from the prior, and half near least squares.
    `slab_scale` is the hyperprior of a shared multiplier of the slab.
    """
    Z, y, scale = _standardize_data(X, y)
    n, p = X.shape
    if np.isscalar(variance):
        grid, log_grid_weight = np.array([variance]), np.zeros(1)
    else:
        lower, upper = (0, np.inf) if variance is None else variance.support()
        edges = np.geomspace(max(lower, y @ y / n / 50), min(upper, y @ y / n * 50), 121)
        grid = np.sqrt(edges[1:] * edges[:-1])
        log_grid_weight = 0 if variance is None else variance.logpdf(grid) + np.log(grid)
    unit = np.sqrt(grid) if scale_by_sigma else np.ones_like(grid)
    uniforms = stats.qmc.Sobol(p + (slab_scale is not None), seed=0).random(point_count)
    multipliers = np.ones((point_count, 1))
    if slab_scale is not None:
        uniforms, multipliers = uniforms[:, 1:], slab_scale.ppf(uniforms[:, :1])
    spike_values = 0 if spike is None else spike.ppf(uniforms)
    slab_values = multipliers * slab.ppf(uniforms)
    model_results, log_slab_scales = [], []
    for xi in iterate_models(p):
        if (log_model_prior := log_prior(xi)) == -np.inf or not _has_full_rank(Z[:, xi]):
            continue
        values, log_weight = np.where(xi, slab_values, spike_values), np.zeros(point_count)
        if xi.any():
            values, log_weight = _add_least_squares_proposals(
                values, uniforms, xi, Z, y, n, slab, multipliers, scale_by_sigma
            )
        fitted = values @ Z.T
        rss = y @ y - 2 * np.outer(fitted @ y, unit) + np.outer((fitted**2).sum(1), unit**2)
        log_joint = log_weight[:, None] + log_grid_weight - (n - 1) / 2 * np.log(grid)
        log_joint -= rss / (2 * grid)
        weight = np.exp(log_joint - log_joint.max())
        total = weight.sum()
        coef, sigma = weight @ unit @ values / total, weight.sum(0) @ np.sqrt(grid) / total
        model_results.append((xi, log_model_prior + log_joint.max() + np.log(total), coef, sigma))
        log_slab_scales.append(weight.sum(1) @ np.resize(np.log(multipliers), len(values)) / total)
    posterior = _average_models(model_results, scale)
    return posterior._replace(log_slab_scale=posterior.probability @ log_slab_scales)


def _add_least_squares_proposals(values, uniforms, xi, Z, y, n, slab, multipliers, scale_by_sigma):
    """Append as many points from a Gaussian. Also return the log of prior over proposal mixture."""
    columns = Z[:, xi]
    least_squares = np.linalg.lstsq(columns, y)[0]
    sigma = np.linalg.norm(y - columns @ least_squares) / np.sqrt(n - 1 - xi.sum())
    unit = sigma if scale_by_sigma else 1
    covariance = 2 * sigma**2 * np.linalg.inv(columns.T @ columns)
    covariance += np.outer(least_squares, least_squares) / 10
    proposal = stats.multivariate_normal(least_squares / unit, covariance / unit**2)
    new_values, normals = values.copy(), stats.norm.ppf(uniforms[:, xi])
    new_values[:, xi] = proposal.mean + normals @ np.linalg.cholesky(proposal.cov).T
    values, multipliers = np.vstack([values, new_values]), np.tile(multipliers, (2, 1))
    log_slab = (slab.logpdf(values / multipliers) - np.log(multipliers))[:, xi].sum(1)
    return values, log_slab - np.logaddexp(log_slab, proposal.logpdf(values[:, xi]))


def integrate_smooth_slab(X, y, log_prior, slab, *, point_count=2**10):
    """Return the posterior for a Dirac spike, the Jeffreys prior and a SciPy slab.

    Quasi-random draws of each model's posterior under a flat slab are importance-weighted, so
    `slab` must be wide relative to the likelihood.
    """
    Z, y, scale = _standardize_data(X, y)
    (n, p), model_results = X.shape, []
    uniforms = stats.qmc.Sobol(p + 1, seed=0).random(point_count)
    normals, chi = stats.norm.ppf(uniforms[:, 1:]), stats.chi(n - 1).ppf(uniforms[:, 0])
    for xi in iterate_models(p):
        if not _has_full_rank(columns := Z[:, xi]):
            continue
        least_squares, R = np.linalg.lstsq(columns, y)[0], np.linalg.qr(columns, mode="r")
        residual_norm = np.linalg.norm(y - columns @ least_squares)
        sigma = residual_norm / chi
        values = least_squares / sigma[:, None] + normals[:, : xi.sum()] @ np.linalg.inv(R).T
        log_slab = slab.logpdf(values).sum(1)
        log_flat_evidence = np.log((2 * np.pi) ** 0.5 / np.abs(np.diag(R))).sum()
        log_flat_evidence -= (n - 1) * np.log(residual_norm)
        weight, coef = special.softmax(log_slab), np.zeros(p)
        coef[xi] = (weight * sigma) @ values
        log_weight = log_prior(xi) + log_flat_evidence + special.logsumexp(log_slab)
        model_results.append((xi, log_weight, coef, weight @ sigma))
    return _average_models(model_results, scale)


class MultiscaleReference:
    """An equal mixture of six rescalings of a frozen SciPy distribution, with SciPy's methods."""

    def __init__(self, base, min_scale):
        self.base, self.scales = base, np.geomspace(min_scale, 1, 6)

    def pdf(self, x):
        return np.mean([self.base.pdf(x / scale) / scale for scale in self.scales], axis=0)

    def var(self):
        return self.base.var() * np.mean(self.scales**2)

    def logpdf(self, x):
        return np.log(self.pdf(x))

    def cdf(self, x):
        return np.mean([self.base.cdf(x / scale) for scale in self.scales], axis=0)

    def ppf(self, probability):
        """Bisect between the quantiles of the narrowest and the widest component."""
        lower, upper = np.sort([self.base.ppf(probability) * self.scales[k] for k in (0, -1)], 0)
        for _ in range(30):
            middle = (lower + upper) / 2
            is_below = self.cdf(middle) < probability
            lower, upper = np.where(is_below, middle, lower), np.where(is_below, upper, middle)
        return (lower + upper) / 2


def make_default_slab(n, base=None):
    return MultiscaleReference(base or stats.cauchy(), min(3 / n**0.5, 1))


def integrate_default_prior(X, y, **options):
    log_prior = make_beta_bernoulli_log_prior(1, X.shape[1])
    return integrate_smooth_slab(X, y, log_prior, make_default_slab(len(y)), **options)


def assert_mean_matches(by_chain, expected, *, max_standard_error, atol=0.0):
    """Assert that the mean over independent chains is within 5 standard errors of `expected`.

    `max_standard_error` prevents a noisy run from passing on wide error bars.
    """
    standard_error = by_chain.std(0, ddof=1) / np.sqrt(len(by_chain))
    assert np.max(standard_error) < max_standard_error
    error = np.abs(by_chain.mean(0) - expected)
    np.testing.assert_array_less(error, 5 * standard_error + atol + 1e-12)


def assert_posterior_matches(post, expected, *, atol=1e-4, max_standard_error=0.01):
    """Assert that both the estimates and the draws of `post` match an `ExactPosterior`."""
    assert post.pip_mcse.max() < max_standard_error
    np.testing.assert_array_less(np.abs(post.pip - expected.pip), 5 * post.pip_mcse + atol)
    xi, beta, sigma = post.draws("xi"), post.draws("beta"), np.sqrt(post.draws("sigma2"))
    # An event of this probability may occur in no chain, which gives a standard error of 0.
    resolution = 10 / sigma.size
    assert_mean_matches(
        xi.mean(1), expected.pip, max_standard_error=2 * max_standard_error, atol=atol + resolution
    )

    sigma_ratios = sigma.mean(1) / expected.sigma
    assert_mean_matches(sigma_ratios, 1, max_standard_error=2 * max_standard_error, atol=atol)
    sigma_tolerance = 0.1 * max_standard_error + 5 * sigma_ratios.std() / np.sqrt(len(sigma))
    assert abs(post.sigma / expected.sigma - 1) < sigma_tolerance

    magnitude = np.abs(beta).max((0, 1)) + np.abs(expected.coef).max() * resolution
    assert_mean_matches(
        beta.mean(1) / magnitude,
        expected.coef / magnitude,
        max_standard_error=max_standard_error,
        atol=atol + resolution,
    )
    standard_error = beta.mean(1).std(0, ddof=1) / np.sqrt(len(beta))
    np.testing.assert_array_less(
        np.abs(post.coef - expected.coef), 5 * standard_error + (atol + resolution) * magnitude
    )
