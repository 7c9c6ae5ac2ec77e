"""Monte Carlo EM for lambda against numerical integration of the marginal likelihood."""

import numpy as np
import pytest
from scipy import optimize

from jspikeslab.penalized.penalties import build_scad_penalty
from jspikeslab.penalized.random_effects import (
    CUTOFF_STANDARD_ERRORS,
    NormalLikelihood,
    estimate_lambdas,
)


@pytest.mark.parametrize("penalty", ["scad", "alasso"])
def test_lambda_maximises_the_marginal_likelihood(penalty):
    n, mean = 60, np.array([2.0, 0.9, 0.3, 0.15, -0.1, 0.05])
    # Three independent pairs, so that the marginal likelihood is a product of double integrals.
    covariance = (np.eye(6) + np.kron(np.eye(3), [[0, -0.6], [-0.6, 0]])) / n
    cutoff = 2.0 + CUTOFF_STANDARD_ERRORS / np.sqrt(n)
    grid = np.linspace(-1, 1, 601) ** 3 * (cutoff if penalty == "scad" else 40.0)
    if penalty == "alasso":
        grid = np.union1d(grid, np.linspace(-3, 3, 301))
    precision = np.linalg.inv(covariance[:2, :2])
    pairs = np.stack(np.meshgrid(grid, grid, indexing="ij"), axis=-1)
    errors = [pairs - pair_mean for pair_mean in mean.reshape(3, 2)]
    likelihoods = [np.exp(-(error @ precision * error).sum(axis=-1) / 2) for error in errors]

    def compute_negative_log_marginal(log_lambda):
        lam = np.exp(log_lambda)
        if penalty == "scad":
            energy = build_scad_penalty(lam).compute_value(grid)
        else:
            energy = lam * abs(grid / mean[:, None])
        prior = np.broadcast_to(np.exp(-n * energy) * np.gradient(grid), (6, len(grid)))
        prior = prior / prior.sum(axis=1, keepdims=True)
        return -sum(np.log(prior[2 * k] @ likelihoods[k] @ prior[2 * k + 1]) for k in range(3))

    expected = optimize.minimize_scalar(compute_negative_log_marginal, bounds=(-5, 0)).x
    likelihood = NormalLikelihood(mean, covariance, n, (1e-3, 10.0))
    log_lambdas = np.log(estimate_lambdas([likelihood] * 16, penalty, range(16)))
    mcse, quadrature_error = log_lambdas.std(ddof=1) / np.sqrt(len(log_lambdas)), 1e-3
    assert 0 < log_lambdas.std() < 0.05
    assert abs(log_lambdas.mean() - expected) < 4.5 * mcse + quadrature_error
