"""Select the capacity, kernel and chain count of a run, and of any rerun that its status needs."""

from dataclasses import dataclass, replace

import numpy as np

from ..core.devices import get_platform
from ..core.padding import round_up
from ..families.random_intercepts import count_effects
from ..inference.loop import pad_forced_indices
from ..inference.schedule import SHORT_STEP_JUMP_COUNT, make_budget
from ..inference.status import Status
from ..kernels import swap_move, sweep_builder
from ..kernels.protocol import Model
from .programs import RunSpecification, WindowReport
from .settings import CHAINS_PER_ACCELERATOR, Settings

MAX_JUMP_CAPACITY = 64  # at a larger capacity, sweeps replace the jump process if supported
# A learned scale lets models be as large as their prior allows. If that gives this probability to
# sizes above `MAX_JUMP_CAPACITY`, starting with sweeps saves the compilation of four capacities.
MIN_LARGE_MODEL_PROBABILITY = 0.15
MIN_DRAWS = 1024  # over all chains, for intervals and credible sets
REDUCED_MIN_DRAWS = 256  # for sweeps and batches, where the draws cost more than the PIPs
MIN_STEPS = 16
# The first capacity has slots for this many groups of maximum rank. They may replace a few slots of
# single columns, so that one small factor does not double the cost of a step.
INITIAL_GROUP_COUNT, SHARED_SLOT_COUNT = 6, 4
# A run of automatic length thins its draws to stay within these limits.
MAX_RETAINED_DRAWS, MAX_BATCH_RETAINED_DRAWS, MAX_RETAINED_BYTES = 2**14, 2**10, 2**26
# On an accelerator, more chains add little run time. A batched data set that is projected to need
# more jumps per chain than this is rerun with `CHAINS_PER_ACCELERATOR` chains.
MAX_SERIAL_JUMPS = {"cpu": np.inf, "gpu": 8000, "tpu": 8000}


@dataclass(frozen=True)
class Attempt:
    """One run's configuration. Data sets with equal attempts run together."""

    settings: Settings
    always: tuple[int, ...]
    capacity: int
    can_sweep: bool  # whether the model supports sweeps and no previous attempt used them
    uses_sweeps: bool = False

    def build_run_specification(self, model: Model) -> RunSpecification:
        """Return the shapes and the budget of a run on `model`."""
        settings, chain_count, p = self.settings, self.settings.chain_count, model.design.p
        has_costly_draws = settings.is_batched or self.uses_sweeps
        min_steps = max(
            (REDUCED_MIN_DRAWS if has_costly_draws else MIN_DRAWS) // chain_count, MIN_STEPS
        )
        can_add_chains = settings.is_batched and settings.num_chains is None
        has_swaps = swap_move.supports_swaps(model)
        budget = make_budget(
            pip_tol=settings.pip_tol,
            num_warmup=settings.num_warmup,
            num_samples=settings.num_samples,
            min_steps=min_steps,
            max_steps=max(settings.get_max_draws(self.capacity) // chain_count, 2),
            jumps_per_step=swap_move.JUMP_COUNT if has_swaps else SHORT_STEP_JUMP_COUNT,
            max_serial_jumps=MAX_SERIAL_JUMPS[get_platform()] if can_add_chains else np.inf,
        )
        beta_count = p if model.kernel.has_continuous_spike else self.capacity
        beta_count += count_effects(model.augmentation)
        draw_count = min(
            MAX_BATCH_RETAINED_DRAWS if settings.is_batched else MAX_RETAINED_DRAWS,
            MAX_RETAINED_BYTES // (beta_count * settings.dtype.itemsize),
        )
        # Thinning may leave half of the buffer unused. Similar lengths are rounded to one program.
        buffer_length = max(draw_count // chain_count, 2 * MIN_STEPS)
        buffer_length = max(buffer_length, round_up(settings.num_samples or 0, 2, 1))
        forced_indices = pad_forced_indices(self.always, self.capacity, p)
        return RunSpecification(budget, forced_indices, chain_count, buffer_length)

    def plan_rerun(self, model: Model, report: WindowReport) -> "Attempt":
        """Return the attempt that follows `OVERFLOW`, `SWITCH_KERNEL` or `MORE_CHAINS`."""
        if report.status == Status.MORE_CHAINS:
            return replace(self, settings=replace(self.settings, num_chains=CHAINS_PER_ACCELERATOR))
        if report.status == Status.SWITCH_KERNEL:
            attempt = replace(self, uses_sweeps=False)
            return attempt._replace_candidate_capacity(model, 2 * MAX_JUMP_CAPACITY)
        # If most chains have reached the capacity, the posterior's models may be much larger.
        growth_factor = 2.5 if report.at_capacity_fraction > 0.5 else 1.25
        capacity = round_up(int(growth_factor * self.capacity), 2, 8)
        max_size = int(min(np.max(model.design.dof), model.design.p))
        return self._replace_capacity(model, min(capacity, round_up(max_size, 8, 8)))

    def _replace_candidate_capacity(self, model: Model, candidate_count: int) -> "Attempt":
        """Return an attempt with slots for the `always` columns and `candidate_count` others."""
        capacity = round_up(min(len(self.always) + candidate_count, model.design.p), 2, 8)
        return self._replace_capacity(model, capacity)

    def _replace_capacity(self, model: Model, capacity: int) -> "Attempt":
        """Return an attempt with `capacity`, or one with sweeps if it is too large for jumps."""
        if self.can_sweep and capacity > MAX_JUMP_CAPACITY:
            attempt = replace(self, can_sweep=False, uses_sweeps=True)
            return attempt._replace_candidate_capacity(model, 4 * MAX_JUMP_CAPACITY)
        return replace(self, capacity=capacity)


def plan_first_attempt(model: Model, always: np.ndarray, settings: Settings) -> Attempt:
    """Return the first run's configuration. `model` may have stacked leaves."""
    attempt = Attempt(settings, tuple(always.tolist()), 0, sweep_builder.supports_sweep(model))
    if attempt.can_sweep and model.slab_scale_prior is not None:
        large_model_probability = sweep_builder.estimate_size_tail(model, MAX_JUMP_CAPACITY)
        if large_model_probability > MIN_LARGE_MODEL_PROBABILITY:
            return attempt._replace_candidate_capacity(model, 2 * MAX_JUMP_CAPACITY)
    slot_count = settings.initial_capacity
    if (groups := model.kernel.groups) is not None:
        slot_count += groups.count_reserved_slots(INITIAL_GROUP_COUNT) - SHARED_SLOT_COUNT
    return attempt._replace_candidate_capacity(model, slot_count)
