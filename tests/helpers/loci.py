"""Simulated GWAS loci."""

import numpy as np


def make_ar1(p, rho):
    return rho ** np.abs(np.arange(p)[:, None] - np.arange(p))


def simulate_z(R, effects, seed):
    """Return z-scores from Normal(R lambda, R), for `effects` that map indices to lambda."""
    noise = np.linalg.cholesky(R) @ np.random.default_rng(seed).normal(size=len(R))
    return R[:, list(effects)] @ np.array(list(effects.values()), float) + noise


def simulate_panel(R, row_count, seed):
    """Return the sample correlations of `row_count` rows from Normal(0, R)."""
    normals = np.random.default_rng([seed, 1]).normal(size=(len(R), row_count))
    return np.corrcoef(np.linalg.cholesky(R) @ normals)


def negate(z, indices):
    return np.where(np.isin(np.arange(len(z)), indices), -z, z)
