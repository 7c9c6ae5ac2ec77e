"""The interface between the inference loop and the transition kernels."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Augmentation, Draw
from .distribution_pytree import DistributionPytree
from .groups.layout import GroupLayout
from .groups.odds import GroupOdds
from .model_odds import GenericOdds, SizeOdds
from .state import State, Tuning, Update
from .variance import VariancePrior

# Maps column indices and coefficients to each coefficient's log density under the slab.
LogSlab = Callable[[Int[Array, " slot"], Float[Array, "... slot"]], Float[Array, "... slot"]]


class CoefficientPrior(NamedTuple):
    """The prior of the coefficients and of sigma^2, in a form that all kernels share."""

    spike: DistributionPytree | None  # None if the excluded coefficients are 0 or integrated out
    log_slab: LogSlab | None  # None for a g-prior
    inverse_g: Float[Array, ""] | float  # 0 unless the slab is a g-prior
    variance: VariancePrior
    scale_by_sigma: bool
    rss_floor: Float[Array, ""]  # the rounding error in the residual sum of squares

    def get_unit(self, sigma: Float[Array, ""]) -> Float[Array, ""]:
        """Return the unit in which coefficients follow the spike and the slab."""
        return sigma if self.scale_by_sigma else jnp.ones_like(sigma)


class Kernel(Protocol):
    """A pytree with the coefficients' prior, and a transition that preserves the posterior."""

    @property
    def name(self) -> str:
        """The value of `Posterior.kernel`."""

    @property
    def has_continuous_spike(self) -> bool:
        """Whether excluded columns have non-zero coefficients, so that draws have length p."""

    @property
    def stores_all_coefficients(self) -> bool:
        """Whether `State.beta` is indexed by column, and not by slot."""

    @property
    def has_control_variates(self) -> bool:
        """Whether `JumpStatistics.expected_entry_count` adds information to `inclusion_time`."""

    @property
    def groups(self) -> GroupLayout | None:
        """The groups of columns that enter and leave together, if there are any."""

    @property
    def rss_floor(self) -> Float[Array, ""]:
        """The rounding error in the residual sum of squares."""

    @property
    def coefficient_prior(self) -> CoefficientPrior:
        """The densities that the mode search and the block flips evaluate."""

    def scale_slab(self, factor: Float[Array, ""]) -> "Kernel":
        """Return the kernel whose slab is the distribution of `factor` times a draw of this one."""

    def init(self, model: "Model", active_indices: Int[Array, " capacity"]) -> State:
        """Return a state that includes `active_indices`. The caller sets `seed` and `latent`."""

    def count_random_uint32(self, design: DesignMatrix, tuning: Tuning, capacity: int) -> int:
        """Return an upper bound on the number of random values that `step` consumes."""

    def step(
        self,
        stream: RandomStream,
        state: State,
        design: DesignMatrix,
        model: "Model",
        tuning: Tuning,
    ) -> tuple[State, Update]:
        """Update the model, the coefficients and sigma, given the latent data in `design`."""

    def rescale_predictor(
        self, stream: RandomStream, state: State, draw: Draw, design: DesignMatrix, model: "Model"
    ) -> tuple[State, Draw]:
        """Apply a scale move to the linear predictor, if the kernel has one."""

    def get_screened_count(self, model: "Model", capacity: int) -> int:
        """Return the size of the screened set."""

    def samples_auxiliary_columns(self, model: "Model", capacity: int) -> bool:
        """Return whether a step samples a working set, so that warm-up must screen the columns."""

    def pool_importance(self, importance: Float[Array, " p"]) -> Float[Array, " p"]:
        """Return each column's priority for the screened set."""

    def tune_rates(
        self, model: "Model", pip: Float[Array, " p"], jump_count: Float[Array, ""]
    ) -> tuple[Float[Array, " p"], Float[Array, ""]]:
        """Return `log_base_rate` and `duration` for steps of about `jump_count` jumps."""

    def prefers_long_steps(self, model: "Model") -> bool:
        """Return whether longer steps give a smaller Monte Carlo error at equal cost."""

    def requires_switch(
        self,
        acceptance_rate: Float[Array, ""],
        step_count: Int[Array, ""],
        between_chain_std: Float[Array, ""],
    ) -> Bool[Array, ""] | bool:
        """Return whether a run is so inefficient that another kernel should replace this one.

        Args:
            acceptance_rate: `JumpStatistics.time` divided by `JumpStatistics.jump_count`.
            step_count: The number of steps of each chain that the statistics cover.
            between_chain_std: The largest standard deviation of a PIP over chains; 0 if unknown.
        """


class Model(NamedTuple):
    """The data and the prior."""

    design: DesignMatrix
    kernel: Kernel
    model_odds: SizeOdds | GenericOdds | GroupOdds
    log_odds: Float[Array, " p"]  # by column; -inf excludes, +inf forces inclusion
    augmentation: Augmentation | None = None
    slab_scale_prior: DistributionPytree | None = None  # of a multiplier of the kernel's slab
