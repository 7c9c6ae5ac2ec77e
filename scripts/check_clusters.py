"""Check fits with random intercepts: python scripts/check_clusters.py PART.

null: how often a null cluster-level covariate gets a PIP above 0.95, with and without `clusters`.
integration: a logistic fit against numerical integration.
scaling: the time and the estimates, for 1000 and for 10,000 clusters.
"""

import argparse
import itertools
import resource
import time
import warnings

import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

import jspikeslab as jss

NULL_CASES = (("gaussian", False), ("gaussian", True), ("binomial", True))
SCALING_CASES = (("gaussian", 1000), ("gaussian", 10_000), ("binomial", 1000))
NULL_DATASET_COUNT = 300


def simulate_clusters(
    seed: int, codes: np.ndarray, beta: np.ndarray, family: str, cluster_sd: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return standardised X, whose even-numbered columns are constant within clusters, and y."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(len(codes), len(beta)))
    X[:, ::2] = X[codes, ::2]
    X = stats.zscore(X)
    eta = X @ beta + cluster_sd * rng.normal(size=codes.max() + 1)[codes]
    if family == "gaussian":
        return X, eta + rng.normal(size=len(eta))
    return X, 1.0 * (eta + rng.logistic(size=len(eta)) > 0)


def make_normal_prior(p: int, probability: float) -> jss.SpikeSlab:
    """Return independent indicators and a N(0, sigma^2) slab."""
    return jss.SpikeSlab(jss.IIDBernoulli(p, probability), slab=dist.Normal(0.0, 1.0))


def check_null() -> None:
    """Fit 30 clusters of 10 rows, with one cluster-level and one row-level null covariate."""
    codes = np.arange(300) // 10
    for family, has_clusters in NULL_CASES:
        datasets = [
            simulate_clusters(seed, codes, np.zeros(2), family)
            for seed in range(NULL_DATASET_COUNT)
        ]
        Xs, ys = map(np.stack, zip(*datasets, strict=True))
        clusters = np.tile(codes, (len(ys), 1)) if has_clusters else None
        pip = jss.fit_many(Xs, ys, family=family, clusters=clusters, pip_tol=0.05).pip
        print(
            f"{family}, {has_clusters=}: in {np.isfinite(pip[:, 0]).sum()} fits, PIP > 0.95 in "
            f"{(pip > 0.95).sum(0)}, and PIP > 0.5 in {(pip > 0.5).sum(0)}"
        )


def integrate_logistic_posterior(X: np.ndarray, y: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return both PIPs and the mean log cluster sd, under `make_normal_prior(2, 0.5)`.

    Every integral is a trapezoidal rule. Column 0 shifts a cluster's intercept, so each cluster's
    likelihood is tabulated by that intercept, and convolved with the density of the effects.
    """
    shifts, slopes = np.linspace(-30, 30, 3001), np.linspace(-4, 4, 41)
    intercepts, log_sds = np.linspace(-10, 10, 101), np.linspace(-7, 2, 46)
    slab_weights = np.stack([slopes == 0, stats.norm.pdf(slopes) * (slopes[1] - slopes[0])])
    eta = shifts[:, None, None] + slopes[:, None] * X[:, 1]
    likelihood = np.exp(special.log_expit((2 * y - 1) * eta) @ np.eye(codes.max() + 1)[codes])
    cluster_values = X[np.unique(codes, return_index=True)[1], 0]
    evidence = np.empty((len(log_sds), 2, 2))
    for index, sd in enumerate(np.exp(log_sds)):
        kernel = special.softmax(-(((shifts[:, None] - shifts) / sd) ** 2) / 2, axis=1)
        marginal = np.tensordot(kernel, likelihood, 1)
        joint = np.ones((len(slopes), len(intercepts), len(slopes)))
        for cluster, slope_index in itertools.product(*map(range, marginal.shape[:0:-1])):
            points = intercepts + slopes[:, None] * cluster_values[cluster]
            joint[..., slope_index] *= np.interp(points, shifts, marginal[:, slope_index, cluster])
        evidence[index] = sd * stats.t(4).pdf(sd) * slab_weights @ joint.sum(1) @ slab_weights.T
    evidence /= evidence.sum()
    return np.array([evidence[:, 1].sum(), evidence[..., 1].sum(), evidence.sum((1, 2)) @ log_sds])


def check_integration() -> None:
    """Compare a logistic fit to 12 clusters of 1 to 12 rows with the integrals."""
    codes = np.repeat(np.arange(12), np.arange(1, 13))
    X, y = simulate_clusters(0, codes, np.array([0.8, 0.4]), "binomial")
    prior = make_normal_prior(2, 0.5)
    post = jss.fit(X, y, prior, family="binomial", clusters=codes, num_samples=1500)
    log_sds = np.log(post.draws("cluster_sd")).mean(1)
    actual, error = np.append(post.pip, log_sds.mean()), [*post.pip_mcse, stats.sem(log_sds)]
    expected = integrate_logistic_posterior(X, y, codes)
    print(f"PIPs and mean log sd: {actual}, standard errors {np.round(error, 4)}, exact {expected}")
    np.testing.assert_array_less(np.abs(actual - expected), 4 * np.array(error))


def check_scaling() -> None:
    """Fit clusters of 3 rows with a cluster sd of 2, and 10 columns of which two have an effect."""
    beta = np.pad([0.5, 0.5], (0, 8))
    for family, cluster_count in SCALING_CASES:
        codes = np.arange(3 * cluster_count) % cluster_count
        X, y = simulate_clusters(0, codes, beta, family, cluster_sd=2.0)
        jss.fit(X, y, family=family, clusters=codes, max_draws=32, pip_tol=0.5)
        start = time.process_time()
        post = jss.fit(X, y, family=family, clusters=codes)
        seconds, cluster_sd = time.process_time() - start, post.draws("cluster_sd")
        print(
            f"{family}, {cluster_count} clusters: {seconds:.1f} s, {cluster_sd.size} draws, "
            f"cluster sd {cluster_sd.mean():.3f} +- {cluster_sd.std():.3f}, selected "
            f"{post.select()}, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB"
        )


PARTS = {
    "null": check_null,
    "integration": check_integration,
    "scaling": check_scaling,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    warnings.simplefilter("ignore", jss.ConvergenceWarning)
    PARTS[parser.parse_args().part]()
