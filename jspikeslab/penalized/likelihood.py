"""The Q function and the log likelihood along a path. Both include the ridge and omit constants."""

import numpy as np

from .completion import compute_importance_weights
from .model import Params, compute_logistic_log_density, compute_whitening_matrix
from .pilot import PilotFit


def compute_q_function(pilot: PilotFit, path: Params[np.ndarray]) -> np.ndarray:
    """Return Q(estimate | unpenalised estimate) for each estimate of `path`."""
    problem, layout, completion = pilot.problem, pilot.problem.layout, pilot.completion
    whitening = compute_whitening_matrix(layout, path)
    sum_of_squares = (whitening @ completion.moments * whitening).sum(axis=(1, 2))
    total = _compute_parameter_terms(pilot, path) - sum_of_squares / 2
    if layout.has_exact_e_step:
        return total
    return total + [
        completion.weight
        @ compute_logistic_log_density(layout, coef, problem.coding, completion.values)
        for coef in path.coef
    ]


def compute_log_likelihood(pilot: PilotFit, path: Params[np.ndarray]) -> np.ndarray:
    """Return the observed-data log likelihood of each estimate of `path`."""
    problem, total = pilot.problem, _compute_parameter_terms(pilot, path)
    if pilot.sample is not None:
        return total + [
            compute_importance_weights(problem, Params(*params), pilot.sample)[1]
            for params in zip(*path, strict=True)
        ]
    whitening = compute_whitening_matrix(problem.layout, path)
    for pattern, values in zip(problem.patterns, problem.compressed_rows, strict=True):
        # Integrating out the missing values projects their columns out of the residuals.
        residuals = whitening @ values.T
        q_factor, r_factor = np.linalg.qr(whitening[..., pattern.continuous_indices])
        residuals -= q_factor @ (q_factor.mT @ residuals)
        log_determinant = np.log(abs(np.diagonal(r_factor, axis1=1, axis2=2))).sum(axis=1)
        total -= (residuals**2).sum(axis=(1, 2)) / 2 + len(pattern.rows) * log_determinant
    return total


def _compute_parameter_terms(pilot: PilotFit, path: Params[np.ndarray]) -> np.ndarray:
    """Return the log density of the ridge prior plus the linear nodes' log normalisers."""
    precision = pilot.prior_precision / path.variance[..., None]
    ridge_penalty = (precision * path.coef**2).sum(axis=(1, 2))
    return -(ridge_penalty + pilot.problem.n * np.log(path.variance).sum(axis=1)) / 2
