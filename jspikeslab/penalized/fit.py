"""Variable selection by penalised likelihood, with missing covariates."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from ..core.errors import ConvergenceWarning
from ..core.validation import validate_choice, validate_integer
from ..data.arrays import format_list
from ..data.batches import FailedFit, read_batch, warn_about_batch
from ..data.dataset import DatasetBuilder
from ..data.duplicate_rows import check_duplicate_rows
from ..families.protocol import Family
from ..families.registry import get_family
from .pipeline import FitRequest, FitResults, fit_requests
from .report import NOT_CONVERGED_MESSAGE
from .result import PenalizedFit
from .settings import PenalizedSettings

MAX_BLOCK_DATASET_COUNT = 240
"""A batch is fitted in blocks of at most this many data sets."""

MAX_BLOCK_CELL_COUNT = 1_000_000
"""A block also ends once its matrices have more than this many elements."""


def fit_penalized(
    X: object,
    y: object,
    penalty: str = "scad",
    tuning: str = "likelihood",
    *,
    family: str = "gaussian",
    criterion: str | None = None,
    lam: float | None = None,
    always: object = None,
    auxiliary: object = None,
    missing: str = "mar",
    se: str = "corrected",
    num_draws: int = 64,
    seed: int = 0,
) -> PenalizedFit:
    """Maximise the observed-data log likelihood minus n sum p_lambda(|beta_j|), by EM.

    The method is that of Garcia, Ibrahim and Zhu (2010). Columns are standardised and SCAD measures
    slopes in residual standard deviations, so the selection does not depend on units.

    Args:
        X: An (n, p) array or a data frame. NaN marks a missing value.
        y: The response. Rows with a missing response are dropped.
        penalty: "scad", or "alasso" for the adaptive lasso.
        tuning: The rule that selects lambda. "likelihood" minimises an information criterion on
            the observed-data likelihood. The paper's rules select more false variables: "icq" uses
            the same criterion on EM's Q function, and "re" treats the coefficients as random
            effects.
        family: "gaussian", or "binomial" for 0/1, booleans or two labels.
        criterion: The cost of each variable: log n ("bic"), 2 ("aic") or log n + 2 log p
            ("ebic"). The default is "bic", or "ebic" if p > n / 2.
        lam: A fixed lambda, instead of tuning. 0 gives the maximum likelihood estimate, and
            a result's `lam` reproduces that result.
        always: Indices or names of columns that are not penalised.
        auxiliary: Indices or names of columns that are used only to predict missing values.
        missing: "mar" for values missing at random. "mnar" adds a logistic model of each column's
            missingness, given all covariates and y.
        se: "corrected" for small-sample standard errors, or "sandwich" for the asymptotic formula.
        num_draws: The number of Monte Carlo draws per incomplete row, if the E-step is not exact.
        seed: The seed of those draws, and of tuning="re".

    Returns:
        The estimates, their standard errors and the selected variables.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(60, 8))
        >>> y = 3 * X[:, 0] + 2 * X[:, 4] + rng.normal(size=60)
        >>> X[:10, 0] = X[5:15, 1] = np.nan
        >>> fit_penalized(X, y).coef.round().tolist()
        [3.0, 0.0, 0.0, 0.0, 2.0, 0.0, 0.0, 0.0]
    """
    settings = PenalizedSettings(penalty, tuning, criterion, lam, missing, se, num_draws)
    request = _build_request(X, y, family, always, auxiliary, validate_integer("seed", seed, 0))
    result = fit_requests({0: request}, settings)[0]
    if isinstance(result, ValueError):
        raise result
    for warning in _collect_warnings(result):
        warnings.warn(warning, stacklevel=2)
    return result


def fit_penalized_many(
    Xs: object,
    ys: object,
    penalty: str = "scad",
    tuning: str = "likelihood",
    *,
    family: str = "gaussian",
    criterion: str | None = None,
    lam: float | None = None,
    always: object = None,
    auxiliary: object = None,
    missing: str = "mar",
    se: str = "corrected",
    num_draws: int = 64,
    seed: int | Sequence[int] = 0,
) -> list[PenalizedFit | FailedFit]:
    """Fit a batch of data sets, each as `fit_penalized` would with that data set's seed.

    Args:
        Xs: One (n, p) matrix for all data sets, a (batch, n, p) array, or a list of matrices or
            data frames.
        ys: A (batch, n) array, or a list of responses.
        penalty: As in `fit_penalized`.
        tuning: As in `fit_penalized`.
        family: As in `fit_penalized`.
        criterion: As in `fit_penalized`.
        lam: As in `fit_penalized`.
        always: As in `fit_penalized`.
        auxiliary: As in `fit_penalized`.
        missing: As in `fit_penalized`.
        se: As in `fit_penalized`.
        num_draws: As in `fit_penalized`.
        seed: One seed per data set, or an integer s for the seeds s, s + 1, ...

    Returns:
        One result per data set. A data set that cannot be fitted gives a `FailedFit` with the
            reason, and does not affect the others.

    Examples:
        >>> fits = fit_penalized_many(
        ...     np.arange(6.0)[:, None], [[0.1, 2.1, 3.8, 6.2, 7.9, 10.0], [1, 0, 2, 2, 0, 1]]
        ... )
        >>> [fit.selected.tolist() for fit in fits]
        [[True], [False]]
    """
    settings = PenalizedSettings(penalty, tuning, criterion, lam, missing, se, num_draws)
    _get_supported_family(family)
    results: FitResults = {}
    block: dict[int, FitRequest] = {}
    cell_count = 0
    for key, (X, y, dataset_seed) in enumerate(read_batch(Xs, ys, seed).iterate_datasets()):
        try:
            block[key] = _build_request(X, y, family, always, auxiliary, dataset_seed)
            cell_count += block[key].dataset.X.size
        except ValueError as error:
            results[key] = error
        if len(block) == MAX_BLOCK_DATASET_COUNT or cell_count > MAX_BLOCK_CELL_COUNT:
            results |= fit_requests(block, settings)
            block, cell_count = {}, 0
    results |= fit_requests(block, settings)
    fits = [_convert_error(results[key]) for key in range(len(results))]
    failures = {index: fit for index, fit in enumerate(fits) if isinstance(fit, FailedFit)}
    warn_about_batch(len(fits), failures, dict(enumerate(map(_collect_warnings, fits))))
    return fits


def _get_supported_family(name: str) -> Family:
    """Return the family, if it is one of the two whose M-step the EM algorithm implements."""
    return get_family(validate_choice("family", name, ("gaussian", "binomial")))


def _build_request(
    X: object, y: object, family: str, always: object, auxiliary: object, seed: int
) -> FitRequest:
    dataset = DatasetBuilder(X, family=_get_supported_family(family), always=always).build_dataset(
        y
    )
    check_duplicate_rows(dataset)
    auxiliary_columns = np.unique(
        dataset.schema.find_columns(() if auxiliary is None else auxiliary, "auxiliary")
    )
    overlap = np.intersect1d(auxiliary_columns, dataset.always)
    if len(overlap):
        names = format_list(dataset.schema.names[j] for j in overlap)
        raise ValueError(
            f"always and auxiliary must be disjoint, got {names} in both. Remove it from one."
        )
    return FitRequest(dataset, auxiliary_columns, seed)


def _convert_error(result: PenalizedFit | ValueError) -> PenalizedFit | FailedFit:
    return result if isinstance(result, PenalizedFit) else FailedFit(str(result))


def _collect_warnings(fit: PenalizedFit | FailedFit) -> list[Warning]:
    notes = () if isinstance(fit, FailedFit) else fit.notes
    return [_get_warning_category(note)(note) for note in notes]


def _get_warning_category(note: str) -> type[Warning]:
    return ConvergenceWarning if note == NOT_CONVERGED_MESSAGE else UserWarning
