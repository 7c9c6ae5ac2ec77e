"""Estimate lambda as a hyperparameter: beta has a prior density proportional to exp(-n p_lambda).

Monte Carlo EM maximises the marginal likelihood of lambda. The observed likelihood of beta is
replaced by its normal approximation at the unpenalised estimate, with Louis's information matrix,
which integrates out the missing values and the other parameters. SCAD's density is improper, so it
is truncated `CUTOFF_STANDARD_ERRORS` beyond the largest estimate.

For the adaptive lasso the maximiser satisfies n lambda = p / sum(E|beta_j| / |unpenalised_j|). Each
of s strong signals adds 1 to the sum, so n lambda stays below p / s. Consistent selection requires
n lambda to diverge, so this rule selects false variables at every n.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .criterion import compute_lambda_range
from .penalties import (
    MIN_DENOMINATOR,
    SCAD_A,
    Penalty,
    build_adaptive_lasso_penalty,
    build_scad_penalty,
)
from .pilot import PilotFit
from .sandwich import compute_inverse_rows, compute_louis_information

CHAIN_COUNT = 32
EM_STEP_COUNT = 60
"""Each EM step follows one sweep of every chain. The second half of the steps is averaged."""

CUTOFF_STANDARD_ERRORS = 4.0
FINITE_DIFFERENCE_STEP = 0.03
MAX_NEWTON_STEP = 0.4
"""SCAD's M-step is a Newton step in log lambda, by finite differences and clipped to this size."""

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(24)


class NormalLikelihood(NamedTuple):
    """The approximate likelihood of the penalised slopes, in units of `PilotFit.slope_scale`."""

    mean: np.ndarray
    covariance: np.ndarray
    n: float
    bounds: tuple[float, float]  # on lambda


def approximate_likelihood(pilot: PilotFit, penalty: str) -> NormalLikelihood:
    """Return the normal approximation of the likelihood at the unpenalised estimate."""
    problem = pilot.problem
    information = compute_louis_information(
        problem, pilot.params, pilot.completion, ~problem.excluded_mask, pilot.prior_precision
    )
    is_penalized = problem.penalized_mask[~problem.excluded_mask]
    inverse = compute_inverse_rows(information)
    covariance = inverse[np.ix_(is_penalized, information.slope_indices[is_penalized])]
    if np.linalg.eigvalsh(covariance).min() <= 0:
        raise ValueError(
            "tuning='re' requires a positive definite information matrix, but that of the "
            "unpenalised fit is not. Use tuning='likelihood', or jss.fit."
        )
    mean = pilot.beta[problem.penalized_mask] / pilot.slope_scale
    return NormalLikelihood(
        mean, covariance / pilot.slope_scale**2, problem.n, compute_lambda_range(pilot, penalty)
    )


def estimate_lambdas(
    likelihoods: Sequence[NormalLikelihood], penalty: str, seeds: Sequence[int]
) -> np.ndarray:
    """Return the lambda that maximises each marginal likelihood. All must have the same p."""
    mean, covariance, n, bounds = map(np.array, zip(*likelihoods, strict=True))
    rngs = [np.random.default_rng([seed, 1]) for seed in seeds]
    p, n = mean.shape[1], n[:, None]
    precision = np.linalg.inv(covariance)
    standard_error = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    cutoff = (abs(mean) + CUTOFF_STANDARD_ERRORS * standard_error).max(axis=1, keepdims=True)
    if penalty != "scad":
        cutoff = np.full_like(cutoff, np.inf)
    normal = np.array([rng.standard_normal((p, CHAIN_COUNT)) for rng in rngs])
    beta = mean[..., None] + np.linalg.cholesky(covariance) @ normal  # (problem, p, chain)
    lam = n**-0.5 if penalty == "scad" else 1 / n
    history = []
    for _ in range(EM_STEP_COUNT):
        sweep_variates = np.stack([_sample_proposal_variates(rng, p) for rng in rngs], axis=2)
        for j, variates in enumerate(sweep_variates):
            prior = (
                build_scad_penalty(lam)
                if penalty == "scad"
                else build_adaptive_lasso_penalty(lam, mean[:, [j]])
            )
            gradient = (precision[:, [j]] @ (beta - mean[..., None]))[:, 0]
            diagonal = precision[:, j, [j]]
            center = beta[:, j] - gradient / diagonal
            conditional = _FullConditional(center, diagonal**-0.5, prior, n, cutoff)
            beta[:, j] = conditional.step(beta[:, j], *variates)
        if penalty == "scad":
            lam = _update_scad_lambda(lam, beta.reshape(len(n), -1), n, cutoff)
        else:
            relative_magnitude = abs(beta).mean(axis=2) / (abs(mean) + MIN_DENOMINATOR)
            lam = p / (n * relative_magnitude.sum(axis=1, keepdims=True))
        lam = lam.clip(max=bounds[:, 1:])
        history.append(lam[:, 0])
    return np.exp(np.log(history[EM_STEP_COUNT // 2 :]).mean(axis=0))


class _FullConditional(NamedTuple):
    """The distribution of one slope given the others: a normal likelihood times the prior."""

    center: np.ndarray
    std: np.ndarray
    prior: Penalty[np.ndarray]
    n: np.ndarray
    cutoff: np.ndarray

    def step(
        self, beta: np.ndarray, normal: np.ndarray, laplace: np.ndarray, *uniform: np.ndarray
    ) -> np.ndarray:
        """Take an independence Metropolis step.

        The proposal is an equal mixture of the likelihood and the prior's Laplace peak at zero.
        """
        prior_proposal = laplace / (self.n * self.prior.rate)
        proposal = np.where(uniform[0] < 0.5, self.center + self.std * normal, prior_proposal)
        log_ratio = self._compute_log_weight(proposal) - self._compute_log_weight(beta)
        is_accepted = (np.log1p(-uniform[1]) < log_ratio) & (abs(proposal) <= self.cutoff)
        return np.where(is_accepted, proposal, beta)

    def _compute_log_weight(self, beta: np.ndarray) -> np.ndarray:
        """Return the log ratio of the target density to the proposal density, up to a constant."""
        rate, z_score = self.n * self.prior.rate, (beta - self.center) / self.std
        log_likelihood = -(z_score**2) / 2 - np.log(self.std * np.sqrt(2 * np.pi))
        log_proposal = np.logaddexp(log_likelihood, np.log(rate / 2) - rate * abs(beta))
        return log_likelihood - self.n * self.prior.compute_value(beta) - log_proposal


def _sample_proposal_variates(rng: np.random.Generator, p: int) -> np.ndarray:
    """Return (p, 4, chain) variates for one sweep: a normal, a Laplace and two uniforms."""
    size = p, CHAIN_COUNT
    draws = rng.standard_normal(size), rng.laplace(size=size), rng.random(size), rng.random(size)
    return np.stack(draws, axis=1)


def _update_scad_lambda(
    lam: np.ndarray, draws: np.ndarray, n: np.ndarray, cutoff: np.ndarray
) -> np.ndarray:
    stencil = lam * np.exp([-FINITE_DIFFERENCE_STEP, 0.0, FINITE_DIFFERENCE_STEP])
    energy = n * build_scad_penalty(stencil[..., None]).compute_value(draws[:, None]).mean(axis=2)
    below, center, above = (energy + _compute_scad_log_normalizer(stencil, n, cutoff)).T[..., None]
    second_difference = np.maximum(below - 2 * center + above, MIN_DENOMINATOR)
    newton_step = FINITE_DIFFERENCE_STEP * (below - above) / 2 / second_difference
    return lam * np.exp(newton_step.clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP))


def _compute_scad_log_normalizer(lam: np.ndarray, n: np.ndarray, cutoff: np.ndarray) -> np.ndarray:
    """Return the log integral of exp(-n p_lambda) over [0, cutoff], by its three pieces."""
    first_knot, second_knot = np.minimum(lam, cutoff), np.minimum(SCAD_A * lam, cutoff)
    linear_part = -np.expm1(-n * lam * first_knot) / (n * lam)
    half_width = (second_knot - first_knot) / 2
    points = first_knot[..., None] + half_width[..., None] * (1 + _QUADRATURE_NODES)
    density = np.exp(-n[..., None] * build_scad_penalty(lam[..., None]).compute_value(points))
    quadratic_part = half_width * (density @ _QUADRATURE_WEIGHTS)
    tail_density = np.exp(-n * build_scad_penalty(lam).compute_value(second_knot))
    return np.log(linear_part + quadratic_part + (cutoff - second_knot) * tail_density)
