"""The inputs, the state and the output of the inference loop."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int, PyTree

from ..adaptation.modes.dispersal import Modes
from ..adaptation.warmup import AdaptationState
from ..families.augmentation import Draw
from ..kernels.protocol import Model
from ..kernels.state import State, Tuning
from .accumulator import Accumulator
from .control_variates import ControlMoments
from .estimator import PipEstimate
from .mode_search import SearchState
from .schedule import Budget, Schedule


class Problem(NamedTuple):
    """The inputs that stay constant during a run."""

    model: Model
    budget: Budget


class SamplingPhaseState(NamedTuple):
    """The state that only the epochs after warm-up use."""

    moments: ControlMoments | None
    draws: Draw  # see `draw_buffer`
    estimate: PipEstimate  # at the last stopping test
    missed_mode: Int[Array, ""]  # at the last stopping test; an index of `Modes`, or `NO_MODE`


class InferenceState(NamedTuple):
    """The complete state of one data set's run."""

    status: Int[Array, ""]  # a `Status`
    schedule: Schedule
    chains: State
    tuning: Tuning
    adaptation: AdaptationState
    modes: Modes
    accumulator: Accumulator
    max_size: Int[Array, " chain"]  # size of the largest model visited under this tuning
    sampling: SamplingPhaseState | None  # None for a run that ends with its warm-up

    @property
    def search_state(self) -> SearchState:
        return SearchState(self.chains, self.tuning, self.adaptation, self.modes)


class Estimates(NamedTuple):
    """Posterior summaries and draws, for the standardised columns."""

    status: Int[Array, "*batch"]
    pip: Float[Array, "*batch p"]
    pip_mcse: Float[Array, "*batch p"]
    coef: Float[Array, "*batch p"]
    intercept: Float[Array, "*batch"]
    sigma: Float[Array, "*batch"]
    draws: Draw  # (*batch, chain, buffer length, ...)
    draw_count: Int[Array, "*batch"]  # per chain; the rest of `draws` is arbitrary
    latent: PyTree = None  # the chains' final latent variables
    missed_indices: Int[Array, "*batch size"] | None = None  # for `MISSED_MODE`, padded with p
