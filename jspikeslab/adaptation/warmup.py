"""Update the adaptation state after each warm-up epoch, and derive the kernel's tuning from it."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..kernels.chain import ScreeningInput, get_extras
from ..kernels.protocol import Model
from ..kernels.state import FlipBlocks, State, Tuning
from .screened_set import select_screened_set
from .screening import correlate_columns, score_columns
from .statistics import ColumnSums, compute_pooled_pip

INITIAL_DURATION = 2.0
INITIAL_FREEZE_PROBABILITY = 0.5  # in the first epoch; it disperses the chains over the modes
ESTIMATE_DECAY = 0.3  # weight of the previous estimates in the exponential moving average
NORM_SAMPLE_SIZE = 16  # columns from which the mean squared norm is estimated
LOG_DRIFT_TOLERANCE, SIZE_DRIFT_TOLERANCE = 0.002, 0.05  # beyond 3 standard errors
SCREENING_SCORE_THRESHOLD = 0.5  # an auxiliary column with a higher score extends warm-up
BLOCK_IMPORTANCE = 0.05  # minimum importance of a column in a flip block


class AdaptationState(NamedTuple):
    """The posterior summaries that warm-up has estimated so far."""

    pip: Float[Array, " p"]
    score: Float[Array, " p"]  # see `score_columns`
    conditional_coef: Float[Array, " p"]  # posterior mean given inclusion; a group's norm
    sigma: Float[Array, ""]
    squared_norm: Float[Array, ""]  # mean over a sample of weighted columns
    # Log sigma, the model size and the log of each scalar in `Draw.extras`, in the last epoch.
    chain_means: Float[Array, "quantity chain"]
    # No drift between the last two epochs, and every high-scoring column is screened.
    is_stationary: Bool[Array, ""]


class EpochSummary(NamedTuple):
    """Statistics of the steps that ran under one tuning."""

    sums: ColumnSums  # over all chains
    time: Float[Array, ""]  # over all chains
    mean_sigma: Float[Array, " chain"]
    mean_size: Float[Array, " chain"]
    active_indices: Int[Array, "chain capacity"]  # after the last step
    screening_input: ScreeningInput  # of the last step
    extras: Mapping[str, Float[Array, "chain ..."]]  # `Draw.extras` after the last step


def init_adaptation(model: Model, initial_state: State, chain_count: int) -> AdaptationState:
    """Return initial estimates from each column's marginal correlation with the response."""
    design = model.design
    stride = max(1, design.p // NORM_SAMPLE_SIZE)
    squared_norms = jnp.square(design.get_weighted_columns(jnp.arange(0, design.p, stride))).sum(1)
    squared_norm = jnp.maximum(squared_norms.sum() / jnp.maximum((squared_norms > 0).sum(), 1), 1)
    response = design.get_weighted_response()
    if model.augmentation is not None:
        conditional_design = model.augmentation.condition_design(initial_state.latent, design)
        sqrt_weight = conditional_design.sqrt_weight
        response = conditional_design.get_weighted_response()
        response = response / jnp.where(sqrt_weight > 0, sqrt_weight, 1)
    coef = correlate_columns(design, response[None], design.dtype)[0] / squared_norm
    chi_square = coef**2 * squared_norm / (response @ response) * design.dof
    if (groups := model.kernel.groups) is not None:
        chi_square = 2 * groups.pool_log_evidence(chi_square / 2)
        coef = jnp.where(groups.ranks > 1, jnp.sqrt(groups.tables.sum_at_leads(coef**2)), coef)
    score = jnp.where(model.log_odds > -jnp.inf, chi_square**2 / (1 + (chi_square**2).sum()), 0)
    extra_count = sum(jnp.ndim(value) == 0 for value in get_extras(initial_state, model).values())
    chain_means = jnp.zeros((2 + extra_count, chain_count), design.dtype)
    sigma = jnp.sqrt(initial_state.sigma2)
    return AdaptationState(
        jnp.zeros_like(coef), score, coef, sigma, squared_norm, chain_means, jnp.array(False)
    )


def update_adaptation(
    adaptation: AdaptationState, model: Model, tuning: Tuning, epoch: EpochSummary
) -> AdaptationState:
    """Return `adaptation` updated with the statistics of an `epoch` that ran under `tuning`."""
    sums, dtype = epoch.sums, model.design.dtype
    pip = compute_pooled_pip(sums, epoch.time, tuning.log_base_rate)
    was_frozen = tuning.freeze_probability > 0
    decay = jnp.where(was_frozen, 0, ESTIMATE_DECAY)
    pip = decay * adaptation.pip + (1 - decay) * pip

    # Under a Dirac spike, pool a coefficient's draws with its expected values on entry.
    draw_count = sums.inclusion_count * (not model.kernel.has_continuous_spike)
    if model.kernel.groups is not None:  # the value on entry of a group is a norm
        draw_count *= model.kernel.groups.ranks == 1
    weight = draw_count + sums.expected_entry_count
    coef = (sums.coef * (draw_count > 0) + sums.entry_coef_sum) / (weight + 1e-30)
    coef = jnp.where((weight > 1e-20) & ~was_frozen, coef, adaptation.conditional_coef)

    log_extras = [jnp.log(values) for values in epoch.extras.values() if values.ndim == 1]
    chain_means = jnp.stack([jnp.log(epoch.mean_sigma), epoch.mean_size, *log_extras])
    is_stationary, score = has_no_drift(chain_means - adaptation.chain_means), jnp.zeros_like(pip)
    if tuning.screened.position is not None:
        score = score_columns(
            model.design,
            model.log_odds,
            epoch.active_indices,
            epoch.screening_input,
            adaptation.squared_norm,
            model.kernel.groups,
        )
        score = decay * jnp.minimum(adaptation.score, 1) + (1 - ESTIMATE_DECAY) * score
        is_auxiliary = tuning.screened.position < 0
        is_stationary &= ~(is_auxiliary & (score > SCREENING_SCORE_THRESHOLD)).any()
    pip, score, coef = (x.astype(dtype) for x in (pip, score, coef))
    return AdaptationState(
        pip,
        score,
        coef,
        epoch.mean_sigma.mean(),
        adaptation.squared_norm,
        chain_means,
        is_stationary,
    )


def has_no_drift(change: Float[Array, "quantity chain"]) -> Bool[Array, ""]:
    """Return whether the chains' changes in each of `chain_means` have a mean near 0."""
    standard_error = change.std(1) / max(change.shape[1] - 1, 1) ** 0.5
    tolerances = [LOG_DRIFT_TOLERANCE, SIZE_DRIFT_TOLERANCE] + [LOG_DRIFT_TOLERANCE] * (
        len(change) - 2
    )
    return (jnp.abs(change.mean(1)) <= 3 * standard_error + jnp.array(tolerances)).all()


def init_tuning(
    model: Model,
    adaptation: AdaptationState,
    blocks: FlipBlocks,
    capacity: int,
    freezes_variables: Bool[Array, ""],
) -> Tuning:
    """Return the first epoch's tuning: equal base rates, and optionally random freezing."""
    dtype = model.design.dtype
    freeze_probability = jnp.where(freezes_variables, INITIAL_FREEZE_PROBABILITY, 0)
    return Tuning(
        screened=select_screened_set(model, adaptation.score, capacity),
        log_base_rate=jnp.zeros_like(adaptation.pip),
        duration=jnp.array(INITIAL_DURATION, dtype),
        pseudo_prior_location=adaptation.conditional_coef,
        sigma=adaptation.sigma,
        freeze_probability=freeze_probability.astype(dtype),
        blocks=blocks,
    )


def update_tuning(
    tuning: Tuning,
    model: Model,
    adaptation: AdaptationState,
    capacity: int,
    jump_count: Float[Array, ""],
) -> Tuning:
    """Return the tuning under which a step makes about `jump_count` jumps."""
    screened = tuning.screened
    if len(screened.indices) < model.design.p:
        screened = select_screened_set(model, compute_importance(adaptation, tuning), capacity)
    log_base_rate, duration = model.kernel.tune_rates(model, adaptation.pip, jump_count)
    return Tuning(
        screened=screened,
        log_base_rate=log_base_rate,
        duration=duration,
        pseudo_prior_location=adaptation.conditional_coef,
        sigma=adaptation.sigma,
        freeze_probability=jnp.zeros_like(adaptation.sigma),
        blocks=tuning.blocks,
    )


def compute_importance(adaptation: AdaptationState, tuning: Tuning) -> Float[Array, " p"]:
    """Return each column's priority for the screened set: its PIP plus its screening score.

    The columns of flip blocks get at least `BLOCK_IMPORTANCE`.
    """
    assert tuning.blocks is not None
    importance = adaptation.pip + adaptation.score
    return importance.at[tuning.blocks.indices].max(BLOCK_IMPORTANCE, mode="drop")
