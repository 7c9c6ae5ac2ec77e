"""Apply a prior to groups of columns, and convert a model to the group kernel."""

from dataclasses import fields, replace

import jax
import numpy as np

from ...data.dataset import Dataset
from ...data.design_matrix import DesignMatrix
from ...data.group_basis import rotate_design
from ...data.grouping import Grouping
from ...families.protocol import Family
from ...missing.grouped import rotate_imputations
from ...priors.spike_slab import SpikeSlab
from ..collapsed import CollapsedKernel
from ..model_builder import ColumnPartition, IncompatiblePriorError, has_mixture_slab, resolve_prior
from ..protocol import Model
from .kernel import GroupKernel
from .layout import build_layout
from .odds import GroupOdds

PER_DUMMY_HINT = "To select each dummy variable separately, pass groups=range({p})."


def resolve_grouped_prior(
    prior: object, dataset: Dataset, family: Family
) -> tuple[SpikeSlab, ColumnPartition, Grouping | None]:
    """Return the result of `resolve_prior`, and the grouping if its groups are the variables.

    Without the user's `groups`, a prior that can only describe columns selects each dummy variable.
    """
    grouping = dataset.grouping
    column_arguments = dataset.n, dataset.constant, dataset.always, family, dataset.schema
    is_column_prior = isinstance(prior, SpikeSlab) and prior.p == dataset.p - len(dataset.always)
    if grouping is None or (is_column_prior and not grouping.is_explicit):
        return *resolve_prior(prior, *column_arguments), None
    try:
        return *_resolve_group_prior(prior, dataset, grouping, family), grouping
    except ValueError as error:
        if not grouping.is_explicit and isinstance(error, IncompatiblePriorError):
            return *resolve_prior(prior, *column_arguments), None
        note = f"Each of the {len(grouping.groups.labels)} groups or factors is one variable."
        hint = "" if grouping.is_explicit else f" {PER_DUMMY_HINT.format(p=dataset.p)}"
        raise type(error)(f"{error} {note}{hint}") from None


def _resolve_group_prior(
    prior: object, dataset: Dataset, grouping: Grouping, family: Family
) -> tuple[SpikeSlab, ColumnPartition]:
    groups = grouping.groups
    leads = groups.select_representatives(~dataset.constant)
    resolved, group_partition = resolve_prior(
        prior,
        dataset.n,
        dataset.constant[leads],
        np.unique(groups.codes[dataset.always]),
        family,
        groups.to_schema(),
    )
    if len(leads) < dataset.p and not has_mixture_slab(resolved):
        raise IncompatiblePriorError(
            "groups requires a Dirac spike, and a GPrior or a centred Normal, Cauchy, StudentT or "
            f"Laplace slab, which may be Multiscale, got {resolved!r}."
        )
    forced_indices = dataset.always[grouping.basis.is_independent[dataset.always]]
    candidate_indices = leads[group_partition.candidate_indices]
    return resolved, ColumnPartition(dataset.p, forced_indices, candidate_indices)


class GroupModelBuilder:
    """Converts models to groups, and rotates a design once for consecutive models that share it."""

    def __init__(self) -> None:
        self._cache: tuple[object, DesignMatrix] | None = None

    def build_model(self, model: Model, grouping: Grouping) -> Model:
        """Return the model of groups, given that of the results of `resolve_grouped_prior`."""
        if not grouping.has_joint_columns:
            return model
        kernel, design, odds = model.kernel, model.design, model.model_odds
        assert isinstance(kernel, CollapsedKernel) and not isinstance(odds, GroupOdds)
        basis = grouping.basis.pad(design.p, design.dtype)
        cache = self._cache
        if cache is None or cache[0] is not design.columns:
            cache = self._cache = design.columns, rotate_design(design, basis)
        lead_log_odds = np.asarray(model.log_odds)[basis.lead_indices]
        log_odds = np.where(basis.is_independent, lead_log_odds, -np.inf)
        layout, codes = build_layout(basis, log_odds), np.resize(grouping.groups.codes, design.p)
        slab = jax.tree.map(lambda values: values[codes] if values.ndim else values, kernel.slab)
        kernel_fields = {field.name: getattr(kernel, field.name) for field in fields(kernel)}
        return model._replace(
            design=replace(cache[1], response=design.response),
            kernel=GroupKernel(**kernel_fields | {"slab": slab}, layout=layout),
            model_odds=GroupOdds(odds, layout.is_follower) if layout.is_follower.any() else odds,
            log_odds=log_odds,  # type: ignore[arg-type]  # as in `build_model`
            augmentation=rotate_imputations(model.augmentation, design, basis),
        )
