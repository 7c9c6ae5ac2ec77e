"""Select the screened set and the proposal distribution for auxiliary columns."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..kernels.groups.working_set import select_screened_columns
from ..kernels.protocol import Model
from ..kernels.state import ScreenedSet
from ..kernels.working_set import CDF_BITS

UNIFORM_FRACTION = 0.2  # weight of the uniform component in the proposal mixture
IMPORTANCE_EXPONENT = 0.75  # tempers the importance in the other component


def select_screened_set(model: Model, importance: Float[Array, " p"], capacity: int) -> ScreenedSet:
    """Return the columns of highest `importance`, with a proposal that weights the others by it."""
    kernel, p = model.kernel, model.design.p
    screened_count = kernel.get_screened_count(model, capacity)
    if screened_count == p:
        return attach_gram(model, ScreenedSet(jnp.arange(p, dtype=jnp.int32), *[None] * 4))
    priority = kernel.pool_importance(importance) + jnp.maximum(model.log_odds, 0)
    is_allowed = model.log_odds > -jnp.inf
    priority = jnp.where(is_allowed, priority, -1).astype(jnp.float32)
    is_sampled = kernel.samples_auxiliary_columns(model, capacity)
    if is_sampled and kernel.groups is not None:
        indices = select_screened_columns(kernel.groups, priority, screened_count)
        is_allowed &= ~kernel.groups.is_follower
    else:
        _, indices = lax.top_k(priority, screened_count)
    position = proposal_cdf = None
    if is_sampled:
        position = (
            jnp.full(p, -1, jnp.int32).at[indices].set(np.arange(screened_count, dtype=np.int32))
        )
        proposal_cdf = _build_proposal_cdf(is_allowed & (position < 0), importance)
    return attach_gram(model, ScreenedSet(indices, position, proposal_cdf, None, None))


def attach_gram(model: Model, screened: ScreenedSet) -> ScreenedSet:
    """Return `screened` with its weighted columns and their Gram matrix.

    With an augmentation these change in every step, so `screened` is returned unchanged.
    """
    if model.augmentation is not None:
        return screened
    if len(screened.indices) == model.design.p:
        columns = model.design.get_all_weighted_columns()
    else:
        columns = model.design.get_weighted_columns(screened.indices)
    return screened._replace(columns=columns, gram=columns @ columns.T)


def _build_proposal_cdf(
    is_auxiliary: Bool[Array, " p"], importance: Float[Array, " p"]
) -> Int[Array, " p"]:
    """Return the proposal's CDF in units of `2**-CDF_BITS`.

    Each auxiliary column has positive mass; the rounding remainder maps to the padding index.
    """
    weight = jnp.where(is_auxiliary, jnp.minimum(importance, 1) ** IMPORTANCE_EXPONENT + 1e-30, 0)
    mass = (1 - UNIFORM_FRACTION) * weight / jnp.maximum(weight.sum(), 1e-30)
    mass += UNIFORM_FRACTION * is_auxiliary / jnp.maximum(is_auxiliary.sum(), 1)
    total_mass = 0.999 * (2**CDF_BITS - len(is_auxiliary))
    return jnp.cumsum((mass * total_mass).astype(jnp.int32) + is_auxiliary, dtype=jnp.int32)
