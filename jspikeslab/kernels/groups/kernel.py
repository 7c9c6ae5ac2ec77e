"""The collapsed kernel for groups of columns, which enter and leave a model together."""

from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...core.pytrees import register_pytree
from ...core.random_stream import RandomStream, Seed
from ...data.design_matrix import DesignMatrix
from .. import mixtures
from ..collapsed import CollapsedKernel, CollapsedTarget, Zellner
from ..jump_process import JumpRates, run_jump_process
from ..protocol import CoefficientPrior, Model
from ..state import JumpStatistics, ScreenedSet, State, Tuning, Update
from ..working_set import WorkingSet
from . import slab, working_set
from .layout import GroupLayout, GroupTables
from .target import GroupTarget


@register_pytree
@dataclass(frozen=True)
class GroupKernel(CollapsedKernel):
    """The `Kernel` for a design that `rotate_design` has orthonormalised within groups."""

    layout: GroupLayout

    @property
    def groups(self) -> GroupLayout:
        return self.layout

    @property
    def name(self) -> str:
        return "collapsed, groups"

    @property
    def precision_uint32_count(self) -> int:
        return slab.RANDOM_UINT32_COUNT

    @property
    def coefficient_prior(self) -> CoefficientPrior:
        prior = super().coefficient_prior
        if isinstance(self.slab, Zellner):
            return prior
        leads, ranks = map(jnp.asarray, (self.layout.basis.lead_indices, self.layout.ranks))
        return prior._replace(
            log_slab=partial(slab.compute_log_group_slab, self.slab, leads, ranks)
        )

    def count_screened_columns(self, model: Model, capacity: int) -> int:
        limit = super().count_screened_columns(model, capacity)
        group_count = working_set.count_screened_groups(self.layout, limit, capacity)
        return len(self.layout.resident_indices) + group_count * self.layout.narrow_width

    def count_auxiliary_columns(self, design: DesignMatrix, capacity: int) -> int:
        group_count = working_set.count_auxiliary_groups(self.layout, design, capacity)
        return group_count * self.layout.narrow_width

    def tune_rates(
        self, model: Model, pip: Float[Array, " p"], jump_count: Float[Array, ""]
    ) -> tuple[Float[Array, " p"], Float[Array, ""]]:
        return super().tune_rates(model, jnp.where(self.layout.is_follower, 0, pip), jump_count)

    def draw_working_set(
        self,
        stream: RandomStream,
        design: DesignMatrix,
        screened: ScreenedSet,
        active_indices: Int[Array, " capacity"],
    ) -> tuple[WorkingSet, Int[Array, " capacity"]]:
        return working_set.draw_working_set(stream, design, self.layout, screened, active_indices)

    def apply_move(
        self,
        stream: RandomStream,
        state: State,
        design: DesignMatrix,
        tuning: Tuning,
        rates: JumpRates,
        active_working_indices: Int[Array, " capacity"],
    ) -> tuple[State, Update]:
        layout, screened, capacity = self.layout, tuning.screened, len(active_working_indices)
        tables = working_set.locate_groups(layout, screened, rates.working_set)
        local_kernel = replace(self, layout=replace(layout, tables=tables))
        new_state, update = super(GroupKernel, local_kernel).apply_move(
            stream, state, design, tuning, rates, active_working_indices
        )
        if screened.position is None:
            return new_state, update
        is_auxiliary = working_set.find_auxiliary_leads(layout, screened, state.active_indices)
        is_full = is_auxiliary.sum() >= working_set.count_auxiliary_groups(layout, design, capacity)
        max_size = jnp.where(is_full, capacity, update.statistics.max_model_size)
        statistics = update.statistics._replace(max_model_size=max_size)
        return new_state, update._replace(statistics=statistics)

    def run_jumps(
        self,
        seed: Seed,
        target: CollapsedTarget,
        rates: JumpRates,
        active_working_indices: Int[Array, " capacity"],
    ) -> tuple[Int[Array, " capacity"], JumpStatistics]:
        tables = GroupTables(self.layout.tables.candidates, ())
        if not tables.candidates:
            return super().run_jumps(seed, target, rates, active_working_indices)
        indices = jnp.arange(rates.working_set.size, dtype=jnp.int32)
        leads = tables.broadcast_leads(indices)
        is_lead = leads == indices
        entry_sizes = is_lead * tables.sum_at_leads(jnp.ones_like(target.offset))
        target = target._replace(offset=tables.sum_at_leads(target.offset))
        rates = rates._replace(
            log_exit_rate=jnp.where(is_lead, rates.log_exit_rate, -jnp.inf),
            entry_sizes=entry_sizes.astype(jnp.int32),
        )
        active_working_indices, statistics = run_jump_process(
            seed,
            GroupTarget(target, tables.candidates, leads, entry_sizes),
            rates,
            active_working_indices,
        )
        inclusion_time = statistics.inclusion_time * is_lead
        return active_working_indices, statistics._replace(inclusion_time=inclusion_time)

    def draw_precisions(
        self,
        stream: RandomStream,
        is_included: Bool[Array, " column"],
        value: Float[Array, " column"],
        pseudo_prior_location: Float[Array, " column"],
        gather: mixtures.Gather,
    ) -> tuple[Float[Array, " column"], Float[Array, " column"]]:
        """Return one precision for each group, and divide its term in the log odds by its rank."""
        assert not isinstance(self.slab, Zellner)
        tables, rank = self.layout.tables, gather(jnp.asarray(self.layout.ranks), 1)
        precision, offset = slab.draw_group_precisions(
            stream,
            mixtures.gather_hyperparameters(self.slab, gather),
            rank,
            is_included,
            jnp.sqrt(tables.sum_at_leads(value**2)),
            pseudo_prior_location,
        )
        return tables.broadcast_leads(precision), tables.broadcast_leads(offset / rank)
