"""The base class of the collapsed and generic kernels: a tuned jump process on a working set."""

from abc import ABC, abstractmethod

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Draw
from .groups.layout import GroupLayout
from .jump_process import JumpRates
from .protocol import Model
from .state import ScreenedSet, State, Tuning, Update
from .working_set import WorkingSet, draw_working_set, get_auxiliary_count

MAX_SCREENED_COUNT = 192  # unless twice the capacity is larger
MIN_COLUMNS_PER_WORKING_SET = 1.25  # below this ratio, sampling a working set saves no time
BASE_RATE_EXCLUDED = 0.4  # of a variable that is nearly always excluded
BASE_RATE_INCLUDED = 0.02  # of a variable that is nearly always included
MAX_TIME_PER_JUMP = 8.0  # bounds the duration if warm-up has missed a signal
REFERENCE_MODEL_SIZE = 8  # above it, the number of jumps in a step is proportional to the size


def get_screened_limit(capacity: int, is_augmented: bool) -> int:
    """Return the screened set's size for large p. If `is_augmented`, every jump rereads the set."""
    return max(0 if is_augmented else min(capacity**2 // 4, MAX_SCREENED_COUNT), 2 * capacity)


class JumpKernel(ABC):
    """The methods of `Kernel` that do not depend on the prior of the coefficients."""

    # Exempts the dataclass `__init__` from jaxtyping: JAX calls it with placeholders for arrays.
    __no_type_check__ = True

    has_control_variates = True

    @property
    def groups(self) -> GroupLayout | None:
        return None

    @abstractmethod
    def count_move_uint32(self, design: DesignMatrix, working_set_size: int, capacity: int) -> int:
        """Return an upper bound on the number of random values that `apply_move` consumes."""

    @abstractmethod
    def apply_move(
        self,
        stream: RandomStream,
        state: State,
        design: DesignMatrix,
        tuning: Tuning,
        rates: JumpRates,
        active_working_indices: Int[Array, " capacity"],
    ) -> tuple[State, Update]:
        """Run the jump process on `rates.working_set`, then update the coefficients and sigma."""

    def count_auxiliary_columns(self, design: DesignMatrix, capacity: int) -> int:
        """Return the number of columns that follow the screened set in a sampled working set."""
        return get_auxiliary_count(capacity)

    def count_screened_columns(self, model: Model, capacity: int) -> int:
        """Return the size of the screened set, if the working set is sampled."""
        return get_screened_limit(capacity, model.augmentation is not None)

    def draw_working_set(
        self,
        stream: RandomStream,
        design: DesignMatrix,
        screened: ScreenedSet,
        active_indices: Int[Array, " capacity"],
    ) -> tuple[WorkingSet, Int[Array, " capacity"]]:
        """Return a working set that contains `active_indices`, and their working indices."""
        return draw_working_set(stream, design, screened, active_indices)

    def count_random_uint32(self, design: DesignMatrix, tuning: Tuning, capacity: int) -> int:
        working_set_size = len(tuning.screened.indices)
        if tuning.screened.proposal_cdf is not None:
            working_set_size += self.count_auxiliary_columns(design, capacity)
        return 2 * working_set_size + self.count_move_uint32(design, working_set_size, capacity)

    def step(
        self, stream: RandomStream, state: State, design: DesignMatrix, model: Model, tuning: Tuning
    ) -> tuple[State, Update]:
        working_set, active_working_indices = self.draw_working_set(
            stream, design, tuning.screened, state.active_indices
        )
        rates = _build_rates(stream, model, tuning, working_set, len(active_working_indices))
        state, update = self.apply_move(
            stream, state, design, tuning, rates, active_working_indices
        )
        if tuning.screened.proposal_cdf is None:
            return state, update
        weight = working_set.compute_importance_weight(active_working_indices)
        return state, update._replace(working_indices=working_set.indices, importance_weight=weight)

    def rescale_predictor(
        self, stream: RandomStream, state: State, draw: Draw, design: DesignMatrix, model: Model
    ) -> tuple[State, Draw]:
        return state, draw

    def get_screened_count(self, model: Model, capacity: int) -> int:
        if self.samples_auxiliary_columns(model, capacity):
            return self.count_screened_columns(model, capacity)
        return model.design.p

    def samples_auxiliary_columns(self, model: Model, capacity: int) -> bool:
        working_set_size = self.count_screened_columns(model, capacity)
        working_set_size += self.count_auxiliary_columns(model.design, capacity)
        return model.design.p > MIN_COLUMNS_PER_WORKING_SET * working_set_size

    def pool_importance(self, importance: Float[Array, " p"]) -> Float[Array, " p"]:
        return importance

    def tune_rates(
        self, model: Model, pip: Float[Array, " p"], jump_count: Float[Array, ""]
    ) -> tuple[Float[Array, " p"], Float[Array, ""]]:
        base_rate = jnp.sqrt(pip * (1 - pip)) + BASE_RATE_EXCLUDED * (1 - pip)
        base_rate += BASE_RATE_INCLUDED * pip
        jump_rate = 2 * jnp.where(model.log_odds < jnp.inf, base_rate * pip, 0).sum()
        jump_count *= jnp.maximum(pip.sum() / REFERENCE_MODEL_SIZE, 1)
        return jnp.log(base_rate), jump_count / jnp.maximum(jump_rate, 1 / MAX_TIME_PER_JUMP)

    def prefers_long_steps(self, model: Model) -> bool:
        return False

    def requires_switch(
        self,
        acceptance_rate: Float[Array, ""],
        step_count: Int[Array, ""],
        between_chain_std: Float[Array, ""],
    ) -> bool:
        return False


def _build_rates(
    stream: RandomStream, model: Model, tuning: Tuning, working_set: WorkingSet, capacity: int
) -> JumpRates:
    """Return the rates for one step. Forced and randomly frozen columns have rates of 0."""
    log_odds = working_set.gather_values(model.log_odds, -jnp.inf)
    is_frozen = stream.draw_uniform(log_odds.shape) < tuning.freeze_probability
    is_frozen |= log_odds == jnp.inf
    log_base_rate = working_set.gather_values(tuning.log_base_rate)
    column_log_rate = jnp.where(is_frozen, -jnp.inf, log_base_rate + log_odds)
    max_size = jnp.minimum(capacity, model.design.dof)

    def compute_log_entry_rate(
        active_working_indices: Int[Array, " capacity"],
    ) -> Float[Array, " working"]:
        active_indices = working_set.get_column_indices(active_working_indices, model.design.p)
        log_rate = column_log_rate + model.model_odds.compute_log_entry_odds(
            active_indices, working_set.indices
        )
        log_rate += working_set.compute_log_importance_weight(active_working_indices)
        model_size = (active_working_indices < working_set.size).sum()
        return jnp.where(model_size < max_size, log_rate, -jnp.inf)

    log_exit_rate = jnp.where(is_frozen, -jnp.inf, log_base_rate)
    return JumpRates(working_set, log_exit_rate, compute_log_entry_rate, tuning.duration)
