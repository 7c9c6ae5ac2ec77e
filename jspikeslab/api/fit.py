"""The main entry point: from a table to a posterior."""

import warnings

from jax.typing import DTypeLike

from ..core.validation import validate_integer
from ..data.dataset import prepare_dataset
from ..data.row_inputs import RowInputs
from ..execution.scheduler import open_solver
from ..execution.settings import Settings, validate_settings
from ..families.registry import get_family
from ..kernels.model_builder import PriorLike, apply_expected_size
from ..posterior.result import Posterior
from .preparation import FitPreparer, PreparedFit, stack_fits
from .results import FittedBlock, raise_if_failed


def fit(
    X: object,
    y: object,
    prior: PriorLike = None,
    *,
    expected_size: float | None = None,
    family: str = "gaussian",
    always: object = None,
    groups: object = None,
    weights: object = None,
    offset: object = None,
    trials: object = None,
    censored: object = None,
    clusters: object = None,
    seed: int = 0,
    pip_tol: float = 0.01,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    max_draws: int | None = None,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
) -> Posterior:
    """Fit a spike-and-slab regression, sampling until every PIP's standard error meets `pip_tol`.

    Args:
        X: An (n, p) array or a data frame. NaN marks a missing value, which is imputed jointly.
        y: The response, (n,). Rows with a missing response are dropped and counted in
            `rows_dropped`.
        prior: A `SpikeSlab`, or a function of `(n, p)` such as a preset; by default
            `presets.default`.
        expected_size: The expected model size under the default prior; about 1 by default.
        family: "gaussian"; "binomial" for 0/1, booleans or two labels; "negative_binomial" for
            counts; or "student_t" for noise with outliers.
        always: Indices or names of columns that are in every model.
        groups: A label for each column. Columns with equal labels enter and leave the model
            together, and count as one variable in the prior. By default each factor is a group.
        weights: Precision weights: row i has noise variance `sigma^2 / weights[i]`.
        offset: A known term of each row's linear predictor, such as the log of its exposure.
        trials: The number of trials of each row, of which a binomial y counts the successes.
        censored: Whether each Gaussian y is only a lower bound of the response.
        clusters: A label for each row. The rows of a cluster share a random intercept.
        seed: The random seed. The same seed gives the same result on the same machine.
        pip_tol: The maximum Monte Carlo standard error of any inclusion probability (PIP).
        num_chains: The number of chains; by default 16 on a CPU, and 128 for each accelerator.
        num_warmup: Warm-up steps per chain; adaptive by default.
        num_samples: Draws per chain. It fixes the length of the run, and `pip_tol` then determines
            only `converged`.
        max_draws: The maximum number of draws over all chains; by default 500,000, or
            proportionally fewer once the model capacity exceeds 32. A run that reaches it sets
            `converged` to False and issues a `ConvergenceWarning`.
        dtype: The precision of the kernel: "float64" by default, and "float32" on a TPU.
        progress: Whether to show a progress bar; by default, after five seconds on a terminal or
            in a notebook.

    Examples:
        >>> post = fit(X, y, seed=0)  # y = 2 x0 - x1 + noise
        >>> np.flatnonzero(post.pip > 0.5).tolist(), post.converged
        ([0, 1], True)
    """
    settings = validate_settings(pip_tol, num_chains, num_warmup, num_samples, max_draws, dtype)
    prior, seed = apply_expected_size(prior, expected_size), validate_integer("seed", seed, 0)
    row_inputs = RowInputs(offset, trials, censored, clusters)
    likelihood = get_family(family, row_inputs.to_dict())
    dataset = prepare_dataset(
        X,
        y,
        family=likelihood,
        always=always,
        groups=groups,
        weights=weights,
        row_inputs=row_inputs,
    )
    with settings.use_precision():
        prepared = FitPreparer(prior, likelihood, settings).prepare_fit(dataset)
    return run_fit(prepared, settings, seed, progress)


def run_fit(
    prepared: PreparedFit, settings: Settings, seed: int, show_progress: bool | None
) -> Posterior:
    """Run one fit on all devices. Warnings point at the public function's caller."""
    group = stack_fits([0], [prepared])
    with open_solver(settings, show_progress) as solver:
        [solved] = solver.solve(group.models, group.rows, [seed], group.partition.forced_indices)
        block = FittedBlock(group, solved, [seed])
    raise_if_failed(block.estimates.status[0])
    for warning in block.collect_warnings(settings).get(0, []):
        warnings.warn(warning, stacklevel=3)
    return block.get_posterior(0)
