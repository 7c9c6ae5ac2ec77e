"""One chain: a kernel's transition, composed with block flips and the update of latent data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..core.control_flow import compute_if
from ..core.indexing import gather_with_fill
from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Draw, compute_linear_predictor
from . import cluster_update, scale_move, swap_move
from .block_flip import flip_block
from .protocol import Model
from .slab_scale import fix_slab_scale, init_slab_scale, update_slab_scale
from .state import FlipBlocks, JumpStatistics, State, Tuning

# The intercept takes 1 value, and the latent data's key and the next seed take 2 each.
RANDOM_UINT32_COUNT = 5 + scale_move.RANDOM_UINT32_COUNT
FLIP_SEED_MASK = np.uint32(0x9E3779B9)  # distinct Threefry keys give independent streams
SLAB_SCALE_SEED_MASK = np.uint32(0x85EBCA77)


class ScreeningInput(NamedTuple):
    """A residual and the active coefficients, scaled to unit noise variance."""

    residual: Float[Array, "*chain n"]
    beta: Float[Array, "*chain capacity"]


class StepInfo(NamedTuple):
    """The outputs of one step. The fields after `draw` are those of `Update`."""

    draw: Draw
    mean: Float[Array, " coef"]
    statistics: JumpStatistics
    working_indices: Int[Array, " working"] | None
    importance_weight: Float[Array, " working"] | None


def init(model: Model, active_indices: Int[Array, " capacity"]) -> State:
    """Return a state that includes the columns `active_indices`. The caller sets `seed`."""
    latent = None if model.augmentation is None else model.augmentation.init(model.design)
    slab_scale = init_slab_scale(model)
    model = fix_slab_scale(model, slab_scale)
    return model.kernel.init(model, active_indices)._replace(latent=latent, slab_scale=slab_scale)


def get_extras(state: State, model: Model) -> dict[str, Float[Array, "..."]]:
    """Return the `Draw.extras` of a state."""
    extras = {} if model.augmentation is None else model.augmentation.get_extras(state.latent)
    return extras if state.slab_scale is None else extras | {"slab_scale": state.slab_scale}


@jax.default_matmul_precision("highest")
def step(state: State, model: Model, tuning: Tuning) -> tuple[State, StepInfo, ScreeningInput]:
    """Update the model and its coefficients, then any latent data, preserving the posterior."""
    augmentation, kernel, design = model.augmentation, model.kernel, model.design
    if augmentation is not None:
        design = augmentation.condition_design(state.latent, design)
    if state.slab_scale is not None:
        state = update_slab_scale(state.seed ^ SLAB_SCALE_SEED_MASK, state, design, model)
        model = fix_slab_scale(model, state.slab_scale)
        kernel = model.kernel
    uint32_count = kernel.count_random_uint32(design, tuning, len(state.active_indices))
    uint32_count += cluster_update.count_random_uint32(model)
    uint32_count += swap_move.count_random_uint32(model, tuning)
    stream = RandomStream(state.seed, RANDOM_UINT32_COUNT + uint32_count, design.dtype)
    state, proposed_size = _flip_if_multimodal(state, design, model, tuning.blocks)
    state, update = kernel.step(stream, state, design, model, tuning)
    max_model_size = jnp.maximum(update.statistics.max_model_size, proposed_size)
    statistics = update.statistics._replace(max_model_size=max_model_size)

    draw = Draw(state.active_indices, update.beta, state.sigma2)
    has_continuous_spike = kernel.has_continuous_spike
    active_beta = (
        gather_with_fill(draw.beta, draw.active_indices) if has_continuous_spike else draw.beta
    )
    residual, active_beta = (x / jnp.sqrt(state.sigma2) for x in (update.residual, active_beta))
    if augmentation is not None:
        if design.clusters is None:
            intercept = _draw_intercept(stream, design, draw, has_continuous_spike)
            draw = draw._replace(intercept=intercept)
        else:
            state, draw = cluster_update.draw_intercepts(stream, state, draw, design, model)
        if not augmentation.has_noise_variance:
            state, draw = kernel.rescale_predictor(stream, state, draw, design, model)
        last_draw = draw  # the step reports `draw`, whose slots are those of `update.mean`
        if swap_move.supports_swaps(model):
            state, last_draw = swap_move.swap_columns(stream, state, draw, design, model, tuning)
        latent = augmentation.update(
            stream.draw_key(), state.latent, model.design, last_draw, has_continuous_spike
        )
        state = state._replace(latent=latent)
        rms_weight = jnp.sqrt((design.sqrt_weight**2).sum() / (design.dof + 1))
        residual, active_beta = residual * design.sqrt_weight / rms_weight, active_beta * rms_weight
    draw = draw._replace(extras=get_extras(state, model))
    mean = update.mean
    if kernel.groups is not None:
        beta, mean = kernel.groups.basis.convert_coefficients(
            draw.active_indices, jnp.stack([draw.beta, mean])
        )
        draw = draw._replace(beta=beta)
    info = StepInfo(draw, mean, statistics, update.working_indices, update.importance_weight)
    return state._replace(seed=stream.draw_seed()), info, ScreeningInput(residual, active_beta)


def _flip_if_multimodal(
    state: State, design: DesignMatrix, model: Model, blocks: FlipBlocks | None
) -> tuple[State, Int[Array, ""]]:
    """Return the state after any block flip, and the size of the model that it proposed."""
    if blocks is None:
        return state, jnp.int32(0)
    parameters = state._replace(latent=None)
    parameters, proposed_size = compute_if(
        blocks.cumulative_probability[-1] > 0,
        lambda: flip_block(state.seed ^ FLIP_SEED_MASK, parameters, design, model, blocks),
        (parameters, jnp.int32(0)),
    )
    return parameters._replace(latent=state.latent), proposed_size


def _draw_intercept(
    stream: RandomStream, design: DesignMatrix, draw: Draw, has_continuous_spike: bool
) -> Float[Array, ""]:
    """Draw the intercept from its Gaussian full conditional under a flat prior."""
    predictor = compute_linear_predictor(design, draw, has_continuous_spike)
    standard_error = jnp.sqrt(draw.sigma2 / (design.sqrt_weight**2).sum())
    mean = design.compute_weighted_mean(design.response - predictor)
    return mean + standard_error * stream.draw_normal()
