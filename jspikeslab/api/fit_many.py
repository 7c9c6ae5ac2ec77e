"""Fit many data sets at once."""

import copy
from collections.abc import Sequence

from jax.typing import DTypeLike

from ..core.validation import validate_integer
from ..data.batches import read_batch
from ..data.row_inputs import RowInputs, check_supported
from ..execution.settings import validate_settings
from ..families.registry import get_family
from ..kernels.model_builder import PriorLike, apply_expected_size
from ..posterior.batch import PosteriorBatch
from .batching import BatchPlan, fit_batch
from .preparation import FitPreparer


def fit_many(
    Xs: object,
    ys: object,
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
    seed: int | Sequence[int] = 0,
    pip_tol: float = 0.01,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    max_draws: int | None = None,
    dtype: DTypeLike | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> PosteriorBatch:
    """Fit many data sets on all cores or devices, each until it meets `pip_tol`.

    Converged data sets leave the batch, so a slowly mixing one does not delay the others. A data
    set that cannot be fitted gives a `FailedFit` with the reason. The other options are those of
    `fit`. Each of `offset`, `trials`, `censored` and `clusters` is one vector for all data sets, or
    has one for each, like `ys`.

    Args:
        Xs: One (n, p) matrix or frame for all responses, a (batch, n, p) array, or a list.
        ys: A (batch, n) array or a list of responses.
        seed: One seed per data set, or an integer s for the seeds s, s + 1, ...
        num_chains: The number of chains; 8 by default. An accelerator reruns a slowly mixing data
            set with 128.
        batch_size: The number of data sets that a device runs at a time. By default up to 4096 on
            an accelerator, as its memory allows, and 1 on a CPU, where each core runs one data set.

    Examples:
        >>> posts = fit_many(X, [y, -y])  # y = 2 x0 - x1 + noise
        >>> [round(post.coef[0]) for post in posts]
        [2, -2]
    """
    row_inputs = RowInputs(offset, trials, censored, clusters)
    run_options = pip_tol, num_chains, num_warmup, num_samples, max_draws, dtype
    plan = plan_batch(
        prior,
        expected_size,
        family,
        always,
        groups,
        weights,
        batch_size,
        *run_options,
        tuple(row_inputs.to_dict()),
    )
    check_supported(row_inputs, get_family(family))
    return fit_batch(plan, read_batch(Xs, ys, seed, row_inputs), progress)


def plan_batch(
    prior: PriorLike,
    expected_size: float | None,
    family: str,
    always: object,
    groups: object,
    weights: object,
    batch_size: int | None,
    pip_tol: float,
    num_chains: int | None,
    num_warmup: int | None,
    num_samples: int | None,
    max_draws: int | None,
    dtype: DTypeLike | None,
    row_input_names: Sequence[str] = (),
) -> BatchPlan:
    """Validate the options of `fit_many`."""
    settings = validate_settings(pip_tol, num_chains, num_warmup, num_samples, max_draws, dtype)
    settings, likelihood = settings.to_batched(), get_family(family, row_input_names)
    preparer = FitPreparer(apply_expected_size(prior, expected_size), likelihood, settings)
    return BatchPlan(
        settings,
        None if batch_size is None else validate_integer("batch_size", batch_size, 1),
        {
            "family": likelihood,
            "always": copy.deepcopy(always),
            "groups": copy.deepcopy(groups),
            "weights": weights,
        },
        preparer.prepare_fit,
        preparer.prepare_stack,
    )
