"""The mode search as an operation of the loop. It runs once, between two warm-up epochs."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..adaptation import warmup
from ..adaptation.modes.dispersal import Modes, disperse_chains
from ..adaptation.modes.search import search_modes
from ..adaptation.warmup import AdaptationState
from ..core.control_flow import compute_if
from ..kernels.protocol import Model
from ..kernels.state import State, Tuning
from .schedule import AUTOMATIC, Budget, Schedule

SEARCH_STEP = 4  # warm-up step by which the chains include the signals that single additions find


class SearchState(NamedTuple):
    """The fields of `InferenceState` that the search changes."""

    chains: State
    tuning: Tuning
    adaptation: AdaptationState
    modes: Modes


def is_search_due(modes: Modes, schedule: Schedule, budget: Budget) -> Bool[Array, ""]:
    """Return whether the search precedes the next window. A warm-up of one epoch has none."""
    steps = schedule.phase_steps
    is_last_epoch = steps + schedule.epoch_length >= budget.num_warmup
    is_last_epoch &= (budget.num_warmup != AUTOMATIC) & (steps > 0)
    is_between_epochs = schedule.is_warmup & (schedule.epoch_steps == 0)
    return modes.is_pending & is_between_epochs & ((steps >= SEARCH_STEP) | is_last_epoch)


def run_search(
    model: Model, state: SearchState, is_due: Bool[Array, ""], jump_count: Float[Array, ""]
) -> SearchState:
    """If `is_due`, search for modes, move chains to them, and tune the kernel for those chains."""

    def search_and_retune() -> SearchState:
        chains, tuning, adaptation, _ = state
        modes, blocks, restarted_chains = disperse_chains(
            model, search_modes(model, chains), chains, adaptation.conditional_coef
        )
        chain_count, capacity = chains.active_indices.shape
        count_change = (
            jnp.zeros_like(adaptation.pip).at[restarted_chains.active_indices].add(1, mode="drop")
        )
        count_change = count_change.at[chains.active_indices].add(-1, mode="drop")
        adaptation = adaptation._replace(
            pip=jnp.clip(adaptation.pip + count_change / chain_count, 0, 1)
        )
        tuning = warmup.update_tuning(
            tuning._replace(blocks=blocks),
            model,
            adaptation,
            capacity,
            jump_count.astype(model.design.dtype),
        )
        return SearchState(restarted_chains, tuning, adaptation, modes)

    return compute_if(is_due, search_and_retune, state)
