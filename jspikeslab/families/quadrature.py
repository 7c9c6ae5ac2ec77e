"""Integrate a likelihood over a normal error in its linear predictor, on the host."""

import numpy as np

HERMITE_NODE_COUNT = 20
NEWTON_STEP_COUNT = 12
MAX_NEWTON_STEP = 2.0
PRECISION_NODE_COUNT = 48
LOG_DENSITY_RANGE = 14.0  # that the nodes cover, on either side of the integrand's mode


def integrate_log_odds(
    successes: np.ndarray | float,
    failures: np.ndarray | float,
    mean: np.ndarray,
    variance: np.ndarray | float,
) -> np.ndarray:
    """Return the log of `E[sigmoid(psi)^successes sigmoid(-psi)^failures]` for a normal psi.

    The Gauss-Hermite nodes are centred on the integrand's mode, so large counts are accurate too.
    """
    from scipy.special import expit

    def compute_log_likelihood(a: np.ndarray, b: np.ndarray, psi: np.ndarray) -> np.ndarray:
        return -a * np.logaddexp(0, -psi) - b * np.logaddexp(0, psi)

    arrays = np.broadcast_arrays(successes, failures, mean, variance)
    result, has_error = compute_log_likelihood(*arrays[:3]), arrays[3] > 0
    a, b, mean, variance = (values[has_error] for values in arrays)
    precision = np.minimum(a, b)  # of the likelihood, within a factor of 2
    mode = mean + (np.log((a + 0.5) / (b + 0.5)) - mean) * precision / (precision + 1 / variance)
    for _ in range(NEWTON_STEP_COUNT):
        p, q = expit(mode), expit(-mode)
        precision = (a + b) * p * q + 1 / variance
        step = (a * q - b * p - (mode - mean) / variance) / precision
        mode += step.clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)
    total = np.full(len(mode), -np.inf)
    for node, weight in zip(*np.polynomial.hermite_e.hermegauss(HERMITE_NODE_COUNT), strict=True):
        psi = mode + node / np.sqrt(precision)
        log_ratio = (node**2 - (psi - mean) ** 2 / variance) / 2
        total = np.logaddexp(total, compute_log_likelihood(a, b, psi) + log_ratio + np.log(weight))
    result[has_error] = total - np.log(2 * np.pi * variance * precision) / 2
    return result


def integrate_student_noise(
    residual: np.ndarray,
    df: np.ndarray | float,
    squared_scale: np.ndarray,
    variance: np.ndarray | float,
) -> np.ndarray:
    """Return the log density at `residual` of Student's t noise plus a normal error.

    The noise is normal given a gamma precision, whose logarithm the trapezoidal rule integrates.
    """
    from scipy.special import betaln, gammaln

    arrays = np.broadcast_arrays(residual**2, df, squared_scale, variance)
    log_constant = -betaln(np.divide(df, 2), 0.5) - np.log(df * squared_scale) / 2
    result = log_constant - (arrays[1] + 1) / 2 * np.log1p(arrays[0] / (df * squared_scale))
    has_error = arrays[3] > 0
    square, df, squared_scale, variance = (values[has_error] for values in arrays)
    shape = df / 2
    width = np.sqrt(2 * LOG_DENSITY_RANGE / shape)
    upper = np.log1p(width + LOG_DENSITY_RANGE / shape)
    lower = -np.log1p((square + variance) / (df * squared_scale)) - width
    lower -= LOG_DENSITY_RANGE / (shape + 0.5)
    spacing, total = (upper - lower) / PRECISION_NODE_COUNT, np.full(len(df), -np.inf)
    for index in range(PRECISION_NODE_COUNT):
        log_precision = lower + (index + 0.5) * spacing
        precision = np.exp(log_precision)
        total_variance = variance + squared_scale / precision
        log_normal = -(square / total_variance + np.log(2 * np.pi * total_variance)) / 2
        total = np.logaddexp(total, log_normal + shape * (log_precision - precision))
    result[has_error] = total + np.log(spacing) + shape * np.log(shape) - gammaln(shape)
    return result
