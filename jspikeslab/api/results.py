"""Convert the sampler's estimates into posteriors, warnings and errors."""

from collections.abc import Callable, Sequence
from typing import SupportsInt, TypedDict

import jax
import numpy as np
from jaxtyping import ArrayLike

from ..core.compilation import bounded_jit
from ..core.errors import ConvergenceWarning
from ..core.padding import round_up
from ..data.arrays import format_list
from ..data.dataset import Dataset
from ..data.groups import ColumnGroups
from ..data.schema import Schema
from ..data.standardization import Standardization, to_user_units
from ..execution.model_batch import take_rows
from ..execution.settings import Settings
from ..execution.solver import SolvedBlock
from ..families.augmentation import Draw
from ..inference.loop import Estimates
from ..inference.status import Status
from ..inference.window import count_bytes
from ..missing import dataset_augmentation
from ..posterior.draws import Draws
from ..posterior.result import Posterior
from ..priors.spike_slab import SpikeSlab
from .preparation import FitGroup

EXACT_FIT_RATIO = 3e-6  # a sigma below this fraction of y's standard deviation is rounding error
MIN_TRIMMED_BYTES = 2**25  # smaller draw buffers are copied to the host with their unused part

ERRORS_BY_STATUS: dict[int, tuple[type[Exception], str]] = {
    Status.NON_FINITE: (
        FloatingPointError,
        "The sampler produced a non-finite value. Check that the prior's hyperparameters "
        "match the scale of y, and that its log_prob is finite on its support; in float32, "
        "rescale y or pass dtype='float64'.",
    ),
    Status.OUTSIDE_SUPPORT: (
        ValueError,
        "The chains found no model in the prior's support: every model visited has too many "
        "columns for the number of rows, or constant or collinear columns. Use a model prior that "
        "allows smaller models.",
    ),
}


class PosteriorFields(TypedDict):
    """The keyword arguments of `Posterior.from_fit` that come from the sampler."""

    draws: Draws
    pip: ArrayLike
    pip_mcse: ArrayLike
    coef: ArrayLike
    intercept: ArrayLike
    sigma: ArrayLike
    converged: ArrayLike


def fetch_estimates(block: SolvedBlock) -> Estimates:
    """Copy a block's estimates to the host, without padding rows or unused draws."""
    estimates, row_count = block.estimates, len(block.rows)
    draw_count = int(np.asarray(estimates.draw_count)[:row_count].max())
    draws = estimates.draws
    if count_bytes(draws) > MIN_TRIMMED_BYTES and isinstance(draws.sigma2, jax.Array):
        draws = _trim_draws(draws, length=round_up(draw_count, 1, 32))
    estimates = jax.device_get(estimates._replace(draws=draws))
    draws = jax.tree.map(
        lambda x: np.ascontiguousarray(x[:row_count, :, :draw_count]), estimates.draws
    )
    return take_rows(estimates, slice(row_count))._replace(draws=draws)


@bounded_jit
def _trim_draws(draws: Draw, *, length: int) -> Draw:
    return jax.tree.map(lambda x: x[:, :, :length], draws)


def convert_estimates(
    estimates: Estimates,
    standardization: Standardization,
    has_continuous_spike: bool,
    seed: int,
    groups: ColumnGroups | None = None,
) -> PosteriorFields:
    """Return one data set's estimates and draws in the units of the user's data."""
    p = len(standardization.scale)
    draws = jax.tree.map(lambda x: x[:, : estimates.draw_count], estimates.draws)
    indices, sigma2 = np.minimum(draws.active_indices, p), draws.sigma2.astype(float)
    intercepts, mean_intercept = draws.intercept, float(estimates.intercept)
    if standardization.total_weight == np.inf:  # the model has no intercept
        intercepts, mean_intercept = np.zeros(sigma2.shape), 0.0
    elif intercepts is None:
        normals = np.random.default_rng([seed, 1]).standard_normal(sigma2.shape)
        intercepts = normals * np.sqrt(sigma2 / standardization.total_weight)
    beta, intercepts = to_user_units(
        standardization,
        draws.beta,
        intercepts.astype(float),
        None if has_continuous_spike else indices,
    )
    coef, intercept = to_user_units(standardization, np.asarray(estimates.coef), mean_intercept)
    extras = {name: np.asarray(values) for name, values in draws.extras.items()}
    return {
        "draws": Draws(p, indices, beta, intercepts, sigma2, has_continuous_spike, extras, groups),
        "pip": estimates.pip[:p],
        "pip_mcse": estimates.pip_mcse[:p],
        "coef": coef,
        "intercept": intercept,
        "sigma": estimates.sigma,
        "converged": estimates.status == Status.CONVERGED,
    }


def is_exact_fit(sigma: ArrayLike, standardization: Standardization) -> np.ndarray:
    """Return whether the residuals are no more than rounding error."""
    return np.less(sigma, EXACT_FIT_RATIO * standardization.y_std)


def collect_warnings(
    estimates: Estimates, standardization: Standardization, settings: Settings, schema: Schema
) -> list[Warning]:
    """Return the warnings about one data set's result."""
    warnings: list[Warning] = []
    if estimates.status == Status.DRAW_LIMIT:
        warnings.append(_build_draw_limit_warning(estimates, settings, schema))
    if estimates.status == Status.MISSED_MODE:
        assert estimates.missed_indices is not None
        mode_names = [schema.names[j] for j in estimates.missed_indices if j < len(schema.names)]
        warnings.append(
            ConvergenceWarning(
                f"The model with the variables {mode_names} has substantial posterior probability, "
                "but the chains visited it too rarely, so the PIPs are unreliable. Increase "
                "num_warmup, or compare this fit with one that has those variables in always."
            )
        )
    if is_exact_fit(estimates.sigma, standardization):
        columns = np.flatnonzero(estimates.pip >= min(0.25, float(estimates.pip.max())))
        names = format_list(schema.names[j] for j in columns)
        warnings.append(
            UserWarning(
                f"y is fitted exactly, up to rounding, by {names}. If y was computed from these "
                "columns, or one of them from y, remove that column from X."
            )
        )
    return warnings


def _build_draw_limit_warning(estimates: Estimates, settings: Settings, schema: Schema) -> Warning:
    worst_index = int(np.argmax(estimates.pip_mcse))
    max_mcse = estimates.pip_mcse[worst_index]
    parameter, limit = "num_samples", settings.num_samples
    if limit is None:
        capacity = estimates.draws.active_indices.shape[-1]
        parameter, limit = "max_draws", settings.get_max_draws(capacity)
    required_factor = np.ceil((max_mcse / settings.pip_tol) ** 2)
    return ConvergenceWarning(
        f"The run reached its limit of {parameter} = {limit}, and the PIP of "
        f"{schema.names[worst_index]!r} still has a standard error of {max_mcse:.2g}, above "
        f"pip_tol = {settings.pip_tol:g}. Raise {parameter} about {required_factor:.0f}-fold, "
        "or accept a larger pip_tol; a prior that favours smaller models also mixes faster."
    )


class FittedBlock:
    """The results of some rows of a group, on the host. It holds no device memory.

    Attributes:
        indices: The data sets' indices in the batch. The other arrays are in the same order.
    """

    def __init__(self, group: FitGroup, solved: SolvedBlock, seeds: Sequence[int]) -> None:
        self.indices, self._rows = group.indices[solved.rows], solved.rows.tolist()
        self.estimates = estimates = fetch_estimates(solved)
        self._standardization = take_rows(group.standardization, solved.rows)
        p = group.partition.p
        self.pip = np.asarray(estimates.pip[:, :p], float)
        self.pip_mcse = np.asarray(estimates.pip_mcse[:, :p], float)
        self.coef = np.asarray(estimates.coef[:, :p]) / self._standardization.scale
        self.sigma = np.asarray(estimates.sigma, float)
        self.converged = np.asarray(estimates.status) == Status.CONVERGED
        self._kernel, self._has_continuous_spike = solved.kernel, group.has_continuous_spike
        self._seeds = [seeds[index] for index in self.indices.tolist()]
        self._priors: Sequence[SpikeSlab] = group.priors
        self._schemas, self._has_groups = group.schemas, group.has_groups
        self._get_dataset: Callable[[int], Dataset] = group.get_dataset
        self._posteriors: dict[int, Posterior] = {}

    def get_posterior(self, position: int) -> Posterior:
        """Return the posterior of data set `indices[position]`, which is built on first access."""
        if position not in self._posteriors:
            row, estimates = self._rows[position], take_rows(self.estimates, position)
            dataset = self._get_dataset(row)
            standardization = take_rows(self._standardization, position)
            grouping = dataset.grouping if self._has_groups else None
            groups = None if grouping is None else grouping.groups
            self._posteriors[position] = Posterior.from_fit(
                dataset,
                **convert_estimates(
                    estimates,
                    standardization,
                    self._has_continuous_spike,
                    self._seeds[position],
                    groups,
                ),
                kernel=self._kernel,
                prior=self._priors[row],
                imputed=dataset_augmentation.extract_imputations(
                    dataset, estimates.latent, estimates.draw_count
                ),
            )
        return self._posteriors[position]

    def build_posteriors(self) -> None:
        """Build every result now, and drop the references to the data."""
        for position in np.flatnonzero(~np.isin(self.estimates.status, list(ERRORS_BY_STATUS))):
            self.get_posterior(int(position))
        del self._get_dataset

    def collect_warnings(self, settings: Settings) -> dict[int, list[Warning]]:
        """Return the warnings of the data sets that have any, by index in the batch."""
        has_warning = np.isin(self.estimates.status, (Status.DRAW_LIMIT, Status.MISSED_MODE))
        has_warning |= is_exact_fit(self.sigma, self._standardization)
        return {
            int(self.indices[position]): collect_warnings(
                take_rows(self.estimates, position),
                take_rows(self._standardization, position),
                settings,
                self._schemas[self._rows[position]],
            )
            for position in np.flatnonzero(has_warning)
        }


def raise_if_failed(status: SupportsInt) -> None:
    """Raise the exception for `status` if it is in `ERRORS_BY_STATUS`."""
    if int(status) in ERRORS_BY_STATUS:
        error_type, message = ERRORS_BY_STATUS[int(status)]
        raise error_type(message)
