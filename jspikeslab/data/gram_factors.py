"""Factors F of Gram matrices, F'F = G, whose rows substitute for the observations of a data set."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .arrays import FLOAT64_EPS

# Times sqrt(p), the magnitude of the negative eigenvalues that rounding to 3 decimals can cause.
CORRELATION_ROUNDING_TOLERANCE = 1e-3
# The squared error of a z-score rounded to 2 decimals, with a safety margin.
Z_SCORE_ROUNDING_VARIANCE = 1e-4
TEST_VECTOR_COUNT = 4  # random vectors that verify a factorisation
PIVOT_TOLERANCE = 16 * FLOAT64_EPS  # times p, the residual variance that is rounding error
PIVOT_BLOCK_SIZE = 128
MIN_RELATIVE_PIVOT = 0.05  # of the largest residual variance; bounds the growth of errors
INCONSISTENCY_MESSAGE = "The summary statistics are inconsistent with any data set:"


class GramFactor(NamedTuple):
    """A pivoted Cholesky factor of a correlation matrix."""

    factor: np.ndarray  # (rank, p)
    pivots: np.ndarray  # `factor[:, pivots]` is upper triangular
    error: float  # the largest entry of the residual matrix times a standard normal vector

    @property
    def is_exact(self) -> bool:
        """Whether `error` is no more than the rounding error of float64."""
        return self.error < _get_max_error(self.factor.shape[1])


def _get_max_error(p: int) -> float:
    return 1e3 * PIVOT_TOLERANCE * p


def compute_gram_factor(gram: np.ndarray, inverse_norms: np.ndarray) -> GramFactor:
    """Factorise `gram` with its rows and columns multiplied by `inverse_norms`, without a copy.

    The scaled diagonal entries must be 1 or 0. The algorithm is left-looking, so it reads only the
    pivot rows and takes O(p rank^2) operations, whereas LAPACK's takes O(p^2 rank).
    """
    from scipy.linalg import solve_triangular
    from scipy.linalg.lapack import dpstrf

    p, rng = len(gram), np.random.default_rng(0)
    buffer = np.empty((p, p))  # the rows beyond the rank are never written, so not committed
    pivots, residual = np.empty(0, np.intp), np.diagonal(gram) * inverse_norms**2
    # A negative residual variance measures the noise in `gram`; smaller pivots would amplify it.
    while residual.max() > (tolerance := max(PIVOT_TOLERANCE * p, -4 * residual.min())):
        min_pivot = max(tolerance, MIN_RELATIVE_PIVOT * residual.max())
        # Adjacent columns are often collinear, so the candidates are a random subset.
        block = rng.permutation(np.flatnonzero(residual > min_pivot))[:PIVOT_BLOCK_SIZE]
        factor = buffer[: len(pivots)]
        rows = gram[block] * inverse_norms * inverse_norms[block, None]
        rows -= factor[:, block].T @ factor
        upper, order, rank, _ = dpstrf(rows[:, block], tol=min_pivot)
        if not rank:
            break
        order = order[:rank] - 1
        rows = solve_triangular(upper[:rank, :rank], rows[order], "T", check_finite=False)
        buffer[len(pivots) : len(pivots) + rank] = rows
        pivots = np.append(pivots, block[order])
        residual = residual - np.einsum("ij,ij->j", rows, rows)
        residual[pivots] = 0
    factor, vectors = buffer[: len(pivots)], rng.standard_normal((TEST_VECTOR_COUNT, p))
    error = (vectors * inverse_norms) @ gram * inverse_norms - (vectors @ factor.T) @ factor
    return GramFactor(factor, pivots, float(np.abs(error).max()))


class GramMatrix:
    """The Gram matrix of X, scaled to correlations. Its factorisations are computed once.

    Args:
        gram: (p, p), symmetric.
        inverse_norms: The inverse square roots of its diagonal, and 1 where that is 0.
    """

    def __init__(self, gram: np.ndarray, inverse_norms: np.ndarray) -> None:
        self.gram, self._inverse_norms = gram, inverse_norms
        self.cholesky = compute_gram_factor(gram, inverse_norms)

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """All eigenvalues of the correlation matrix in increasing order, and the eigenvectors."""
        return np.linalg.eigh(self.gram * self._inverse_norms * self._inverse_norms[:, None])

    def factorize_with_response(
        self, response_correlation: np.ndarray, n: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return X, (k, p), and y, (k,), with the possibly rounded correlations of n rows.

        Raises:
            ValueError: If no data set of n rows has these correlations.
        """
        from scipy.linalg import solve_triangular

        factor, pivots, _ = self.cholesky
        max_error = _get_max_error(factor.shape[1])
        if self.cholesky.is_exact and len(factor) < n:
            fitted = solve_triangular(factor[:, pivots], response_correlation[pivots], "T")
            error = np.abs(fitted @ factor - response_correlation).max()
            unexplained = 1 - fitted @ fitted
            is_saturated = len(factor) == n - 1
            if max(error, abs(unexplained) if is_saturated else -unexplained) < max_error:
                return append_residual_row(factor, fitted)
        eigenvalues, eigenvectors, noise_floor = _truncate_spectrum(*self.spectrum, n)
        fitted = _project_response(response_correlation, eigenvalues, eigenvectors, noise_floor, n)
        return append_residual_row((eigenvectors * np.sqrt(eigenvalues)).T, fitted)


def append_residual_row(factor: np.ndarray, fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Append a row in which X is 0, and y has the part of its unit norm that `fitted` lacks."""
    unexplained = 1 - fitted @ fitted
    residual_norm = np.sqrt(unexplained) if unexplained > PIVOT_TOLERANCE * len(fitted) else 0.0
    return np.pad(factor, ((0, 1), (0, 0))), np.append(fitted, residual_norm)


def _truncate_spectrum(
    eigenvalues: np.ndarray, eigenvectors: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the eigenvalues above the rounding-noise floor, their eigenvectors, and the floor."""
    p = len(eigenvalues)
    tolerance = CORRELATION_ROUNDING_TOLERANCE * np.sqrt(p)
    if -eigenvalues[0] > tolerance:
        raise ValueError(
            f"{INCONSISTENCY_MESSAGE} the correlation matrix of X has the eigenvalue "
            f"{eigenvalues[0]:.3g}. Compute all correlations from the same rows, without omitting "
            "pairs or applying shrinkage."
        )
    excess_eigenvalue = eigenvalues[-n] if p >= n else 0.0
    if excess_eigenvalue > tolerance:
        rank = np.sum(eigenvalues > tolerance)
        raise ValueError(
            f"{INCONSISTENCY_MESSAGE} they have rank {rank}, but n = {n} rows allow at most "
            f"{n - 1}. Check n, and that the correlations come from the same rows as the response."
        )
    noise_floor = max(-2 * eigenvalues[0], excess_eigenvalue, 2 * eigenvalues[-1] * p * FLOAT64_EPS)
    return (
        eigenvalues[eigenvalues > noise_floor],
        eigenvectors[:, eigenvalues > noise_floor],
        noise_floor,
    )


def _project_response(
    response_correlation: np.ndarray,
    eigenvalues: np.ndarray,
    eigenvectors: np.ndarray,
    noise_floor: float,
    n: int,
) -> np.ndarray:
    """Return the coordinates, in the span of X, of the unit-norm y with `response_correlation`.

    If those correlations imply R^2 > 1, a ridge shrinks them to the nearest feasible value.
    """
    from scipy.optimize import brentq

    p, components = len(response_correlation), response_correlation @ eigenvectors

    def shrink_coordinates(ridge: float) -> np.ndarray:
        return components * np.sqrt(eigenvalues) / (eigenvalues + ridge)

    def compute_excess_r2(ridge: float) -> float:
        return np.square(shrink_coordinates(ridge)).sum() - 1

    fitted = shrink_coordinates(0.0)
    if compute_excess_r2(0.0) > 0:
        fitted = shrink_coordinates(
            brentq(compute_excess_r2, 0, components @ components, xtol=FLOAT64_EPS)
        )
    max_squared_error = 2 * noise_floor + Z_SCORE_ROUNDING_VARIANCE * p / n
    if 2 * p < n:
        is_infeasible = (components**2 / (eigenvalues + noise_floor)).sum() > 1 + np.sqrt(
            FLOAT64_EPS
        )
    else:  # with p near n or above, R^2 is close to 1, and rounding can make it exceed 1
        is_infeasible = (
            np.square(components - fitted * np.sqrt(eigenvalues)).sum()
            > max_squared_error + CORRELATION_ROUNDING_TOLERANCE
        )
    if (
        is_infeasible
        or np.square(response_correlation - eigenvectors @ components).sum() > max_squared_error
    ):
        raise ValueError(
            f"{INCONSISTENCY_MESSAGE} X would explain more than all of the variance of y. Check "
            "that they are centred, come from the same rows, and have their variables in the same "
            "order and with the same signs."
        )
    return fitted
