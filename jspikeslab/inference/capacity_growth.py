"""Resume a run that has the status `OVERFLOW`, with a larger capacity."""

import jax.numpy as jnp
from jaxtyping import Array

from ..adaptation.screened_set import select_screened_set
from ..adaptation.statistics import ColumnSums
from ..adaptation.warmup import compute_importance
from ..kernels.protocol import Model
from .control_variates import init_moments
from .state import InferenceState
from .status import Status


def grow_capacity(state: InferenceState, model: Model, capacity: int) -> InferenceState:
    """Return the state from before the window that overflowed, padded to `capacity`."""
    chains, kernel, sampling = state.chains, model.kernel, state.sampling
    assert sampling is not None
    added_count = capacity - chains.active_indices.shape[-1]

    def pad_slots(values: Array, fill: int) -> Array:
        padding = [(0, 0)] * (values.ndim - 1) + [(0, added_count)]
        return jnp.pad(values, padding, constant_values=fill)

    chains = chains._replace(
        active_indices=pad_slots(chains.active_indices, model.design.p),
        beta=chains.beta if kernel.stores_all_coefficients else pad_slots(chains.beta, 0),
    )
    draws = sampling.draws._replace(
        active_indices=pad_slots(sampling.draws.active_indices, model.design.p),
        beta=sampling.draws.beta
        if kernel.has_continuous_spike
        else pad_slots(sampling.draws.beta, 0),
    )
    # The screened set grows too, so reset the control variates that depend on it to their means.
    importance = compute_importance(state.adaptation, state.tuning)
    tuning = state.tuning._replace(screened=select_screened_set(model, importance, capacity))
    table, duration = state.accumulator.column_table, state.accumulator.scalars.duration
    field_index = ColumnSums._fields.index("importance_time")
    table = table.at[..., field_index].set(duration[..., None].astype(table.dtype))
    # Repeat the mode search if a mode exceeded the previous capacity.
    is_pending = state.modes.is_pending | (state.modes.required_capacity > 0)
    return state._replace(
        modes=state.modes._replace(is_pending=is_pending, required_capacity=jnp.int32(0)),
        status=jnp.int32(Status.RUNNING),
        chains=chains,
        tuning=tuning,
        accumulator=state.accumulator._replace(column_table=table),
        sampling=sampling._replace(moments=init_moments(model, tuning), draws=draws),
    )
