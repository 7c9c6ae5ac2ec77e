"""A model of z-scores whose correlation matrix R has errors, and its maximum likelihood fit.

With `u = sqrt(n) r` for the marginal correlations r, and effects `lambda = sqrt(n) beta`,

    u ~ Normal(R lambda, scale * (R + ridge * I + background * R^2)).

The R of a panel of m rows makes an error in `R lambda` whose covariance is about
`lambda' R lambda / m` times the true R. So `scale` grows with the effects, and `ridge` covers the
directions in which the panel has too little variance. The largest effects are found by forward
selection; `background` absorbs the others, and the errors along the leading eigenvectors that
adjusting z for principal components causes.
"""

from typing import NamedTuple

import numpy as np

from ..data.arrays import FLOAT64_EPS
from ..data.gram_factors import Z_SCORE_ROUNDING_VARIANCE, GramMatrix

RIDGES = np.concatenate([np.geomspace(1e-6, 1e-3, 7)[:-1], np.geomspace(1e-3, 1e2, 26)])
BACKGROUNDS = np.concatenate([[0], np.geomspace(1e-2, 1e4, 13)])
MAX_FACTOR_ERROR = 1e-4  # times sqrt(p); a less accurate Cholesky factor is not used
MIN_NOISE_VARIANCE = 0.01  # as a fraction of the variance of y
MAX_SIGNALS = 30
LOOKAHEAD = 4  # opposite effects in LD raise the likelihood only jointly
SIGNAL_PENALTY = 3.0  # plus log p, the log likelihood that a selected effect must gain
MIN_ERROR_EVIDENCE = 4.0  # the log likelihood ratio above which an error component is retained
MAX_ROUNDING_RIDGE = 1e-3  # a ridge up to this value can be due to rounding alone
WEAK_EFFECT_CHI_SQUARE = 400.0  # at this total, half of the background counts as error
NOMINAL_RIDGE = 0.02  # the common error, beside which that of a smaller sample size is weighted


class LDFit(NamedTuple):
    """The fitted parameters for one vector u."""

    score: float  # the log likelihood, less the penalty of `signals`
    signals: list[int]
    effects: np.ndarray  # lambda at `signals`
    noise_variance: float  # of y given `signals`; the value of `scale` if R has no error
    scale: float
    grid_index: int  # into `LDModel.ridges` and `LDModel.backgrounds`
    null_variance: float  # of u in the null space of R
    residual: np.ndarray  # of u given `signals`, in the eigenbasis


class LDError(NamedTuple):
    """The error in R, in the terms of the likelihood that the sampler targets."""

    inflation: float
    ridge: float
    background: float

    @property
    def is_negligible(self) -> bool:
        """Whether rounding the statistics could have caused it."""
        return self.inflation == 1 and self.ridge <= MAX_ROUNDING_RIDGE and not self.background


class LDModel:
    """The eigendecomposition of R, which all traits with the same variables share.

    Args:
        R: (p, p), without missing values.
        sample_fractions: Each variable's sample size over the largest. A variable with the
            fraction f has independent noise of variance `1 / f - 1` in u. The model applies to u
            and R divided by `noise_scales`, for which that noise is part of `ridge`.

    Attributes:
        negative_fraction: The sum of the discarded negative eigenvalues, relative to the trace.
    """

    def __init__(self, R: np.ndarray, sample_fractions: np.ndarray) -> None:
        self.R, self.p, self.sample_fractions = R, len(R), sample_fractions
        self.noise_scales = np.sqrt(1 + (1 / sample_fractions - 1) / NOMINAL_RIDGE)
        self.matrix = GramMatrix(R, np.diagonal(R) ** -0.5)
        factor, self.negative_fraction = _factorize(self.matrix)
        factor = factor / self.noise_scales
        eigenvalues, rotation = np.linalg.eigh(factor @ factor.T)
        is_retained = eigenvalues > self.p * FLOAT64_EPS * eigenvalues[-1]
        self.eigenvalues = eigenvalues[is_retained]
        self.eigenvectors = factor.T @ (rotation[:, is_retained] / np.sqrt(self.eigenvalues))
        self._squared_eigenvectors = self.eigenvectors**2
        self.ridges, self.backgrounds = (
            grid.ravel() for grid in np.meshgrid(RIDGES, BACKGROUNDS, indexing="ij")
        )
        variances = self.eigenvalues + self.ridges[:, None]
        variances += self.backgrounds[:, None] * self.eigenvalues**2
        self._precisions, self._log_determinants = 1 / variances, np.log(variances).sum(axis=1)

    @property
    def rank(self) -> int:
        return len(self.eigenvalues)

    def fit(self, u: np.ndarray, n: float, max_signals: int = MAX_SIGNALS) -> LDFit:
        """Add effects by forward selection, and return the fit with the highest score."""
        components, null_residual = self._decompose(u)
        null_count = self.p - self.rank
        null_variance = max(
            null_residual @ null_residual / max(null_count, 1), Z_SCORE_ROUNDING_VARIANCE
        )
        null_quadratic = null_residual @ null_residual / null_variance
        null_score = -(null_count * np.log(null_variance) + null_quadratic) / 2

        def fit_signals(signals: list[int], grid_index: int) -> LDFit:
            loadings = self._get_loadings(signals)
            for _ in range(2):  # alternates between the effects and the variances
                weights = np.sqrt(self._precisions[grid_index])
                effects = np.linalg.lstsq((loadings * weights).T, components * weights)[0]
                mean = effects @ loadings
                explained = 2 * effects @ u[signals] - mean @ (mean / self.eigenvalues)
                noise_variance = float(np.clip(1 - explained / n, MIN_NOISE_VARIANCE, 1))
                scores, scales = self._profile_scale(components - mean, noise_variance)
                grid_index = int(scores.argmax())
            penalty = len(signals) * (np.log(self.p) + SIGNAL_PENALTY)
            return LDFit(
                scores[grid_index] + null_score - penalty,
                signals,
                effects,
                noise_variance,
                scales[grid_index],
                grid_index,
                null_variance,
                components - mean,
            )

        best = current = fit_signals([], 0)
        max_signals = min(max_signals, self.rank // 2)
        while len(current.signals) < min(max_signals, len(best.signals) + LOOKAHEAD):
            signals = [*current.signals, self._select_signal(current)]
            current = fit_signals(signals, current.grid_index)
            if current.score > best.score:
                best = current
        return best

    def estimate_error(self, fit: LDFit, n: float, reference_size: int | None) -> LDError:
        """Return the error components for which `fit` has evidence.

        A `reference_size` determines the inflation, in place of the residuals.
        """
        noise_variance = fit.noise_variance
        scores, scales = self._profile_scale(fit.residual, noise_variance)
        rounding_scores, _ = self._profile_scale(fit.residual, noise_variance, noise_variance)
        rounding_scores[self.ridges > MAX_ROUNDING_RIDGE] = -np.inf
        has_error = scores.max() - rounding_scores.max() >= MIN_ERROR_EVIDENCE
        if not has_error:
            scales = np.full_like(scales, noise_variance)
            scores = rounding_scores - MIN_ERROR_EVIDENCE * (self.ridges > RIDGES[0])
        else:  # errors and small effects are hard to separate, and only errors create false signals
            scores -= MIN_ERROR_EVIDENCE * (self.backgrounds > 0)
        index = scores.argmax()
        selected = n * (1 - noise_variance)
        unselected = fit.scale * self.backgrounds[fit.grid_index] * self.eigenvalues.sum()
        # A panel has more rows than its rank. A larger scale reflects its small eigenvalues.
        excess = min(selected + unselected, n) / noise_variance / (reference_size or self.rank)
        if reference_size is None:
            excess = min(excess, scales[index] / noise_variance - 1)
        ratio = max(scales[index] / noise_variance / (1 + excess), 1)
        ridge = self.ridges[index] * ratio
        # Errors grow with the effects, so beside weak effects the background is more weak effects.
        error_fraction = has_error * selected / (selected + WEAK_EFFECT_CHI_SQUARE * (1 + excess))
        # An excess well below 1 rarely creates a signal, but allowing for it would lose real ones.
        inflation = 1 + excess**3 / (1 + excess**2)
        background = self.backgrounds[index] * ratio * error_fraction
        return LDError(float(inflation), float(ridge), float(background))

    def measure_disagreement(self, fit: LDFit, max_variance: float) -> float:
        """Return the log likelihood ratio for independent noise in u above `max_variance`."""
        scores, _ = self._profile_scale(fit.residual, fit.noise_variance)
        bounded, _ = self._profile_scale(
            fit.residual, fit.noise_variance, max_variance / self.ridges
        )
        ratio = max(fit.null_variance / max_variance, 1)
        return scores.max() - bounded.max() + (self.p - self.rank) / 2 * (ratio - 1 - np.log(ratio))

    def predict_from_others(self, u: np.ndarray, fit: LDFit) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of each entry of u, given all other entries.

        Each effect of `fit` has a normal prior whose variance is 1 plus its square.
        """
        components, null_residual = self._decompose(u)
        precision = self._precisions[fit.grid_index] / fit.scale
        loadings = self._get_loadings(fit.signals)
        # By Woodbury's identity, the precision matrix is diag(precision) - update' update.
        capacitance = np.diag(1 / (1 + fit.effects**2)) + (loadings * precision) @ loadings.T
        update = np.linalg.solve(np.linalg.cholesky(capacitance), loadings * precision)
        product = self.eigenvectors @ (precision * components - (update @ components) @ update)
        diagonal = self._squared_eigenvectors @ precision
        diagonal -= np.square(self.eigenvectors @ update.T).sum(axis=1)
        if self.rank < self.p:
            product += null_residual / fit.null_variance
            diagonal += (1 - self._squared_eigenvectors.sum(axis=1)).clip(0) / fit.null_variance
        return u - self.noise_scales * product / diagonal, self.noise_scales / np.sqrt(diagonal)

    def whiten(self, r: np.ndarray, error: LDError) -> tuple[np.ndarray, np.ndarray]:
        """Return X, (rank, p), and y of a regression with the likelihood of the correlations r.

        That is `r ~ Normal(R beta, variance * (R + ridge * I + background * R^2))`, where
        `variance` is the regression's noise variance. It ignores r's part in the null space of R.
        """
        weights = (self.eigenvalues + error.ridge + error.background * self.eigenvalues**2) ** -0.5
        columns = self.eigenvectors * (self.eigenvalues * weights) * self.noise_scales[:, None]
        return columns.T, self._decompose(r)[0] * weights

    def get_factor(self) -> np.ndarray:
        """Return F, (rank, p), with `F.T @ F = R` up to the noise in R."""
        return (self.eigenvectors * np.sqrt(self.eigenvalues) * self.noise_scales[:, None]).T

    def _decompose(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates of the scaled u in the eigenbasis, and its null-space part."""
        scaled = u / self.noise_scales
        components = scaled @ self.eigenvectors
        return components, scaled - self.eigenvectors @ components

    def _get_loadings(self, signals: list[int]) -> np.ndarray:
        """Return the mean of the components for a unit effect of each of `signals`."""
        return self.eigenvectors[signals] * self.eigenvalues * self.noise_scales[signals, None]

    def _profile_scale(
        self, residual: np.ndarray, min_scale: float, max_scale: np.ndarray | float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the maximum log likelihood at each grid point, and the scale that attains it."""
        quadratic = self._precisions @ residual**2
        scales = (quadratic / self.rank).clip(min_scale, max_scale)
        deviance = self._log_determinants + self.rank * np.log(scales) + quadratic / scales
        return -deviance / 2, scales

    def _select_signal(self, fit: LDFit) -> int:
        """Return the variable whose effect would most reduce the weighted residual."""
        weights = np.sqrt(self._precisions[fit.grid_index])
        basis = np.linalg.qr((self._get_loadings(fit.signals) * weights).T)[0]
        residual = fit.residual * weights
        residual -= basis @ (residual @ basis)
        weights = weights * self.eigenvalues
        products = self.eigenvectors @ (np.column_stack([residual, basis]) * weights[:, None])
        norms = self._squared_eigenvectors @ weights**2
        remaining_norms = norms - np.square(products[:, 1:]).sum(axis=1)
        return int(np.argmax(products[:, 0] ** 2 / np.maximum(remaining_norms, 1e-6 * norms)))


def _factorize(matrix: GramMatrix) -> tuple[np.ndarray, float]:
    """Return a factor of R up to its noise, and its negative eigenvalues' fraction of the trace."""
    p = len(matrix.gram)
    if matrix.cholesky.error <= MAX_FACTOR_ERROR * np.sqrt(p):
        return matrix.cholesky.factor, 0.0
    eigenvalues, eigenvectors = matrix.spectrum
    is_retained = eigenvalues > 0
    factor = (eigenvectors[:, is_retained] * np.sqrt(eigenvalues[is_retained])).T
    return factor, -eigenvalues[~is_retained].sum() / p
