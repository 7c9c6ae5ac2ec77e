"""Reorder a prior's labelled hyperparameters to match the columns of X."""

import copy

import jax
import numpy as np
from numpyro.distributions import Distribution

from ..data.labels import get_column_labels
from ..data.schema import Schema
from .models import IIDBernoulli
from .spike_slab import SpikeSlab


def align_prior(prior: SpikeSlab, schema: Schema, candidates: np.ndarray) -> SpikeSlab:
    """Return `prior` without labels, or the same object if it has none.

    The model prior covers the columns `candidates`, and the spike and the slab cover all columns.
    """
    aligned = {
        "model": _align_distribution(prior.model, "the model prior", schema, candidates),
        "spike": _align_distribution(prior.spike, "the spike", schema, None),
        "slab": _align_distribution(prior.slab, "the slab", schema, None),
    }
    changes = {name: part for name, part in aligned.items() if part is not getattr(prior, name)}
    return prior.replace_parts(**changes) if changes else prior


def _align_distribution(
    distribution: Distribution, component_name: str, schema: Schema, columns: np.ndarray | None
) -> Distribution:
    if isinstance(distribution, IIDBernoulli) and distribution.labels is not None:
        indices = schema.match_columns(distribution.labels, columns)
        prob = distribution.prob if indices is None else distribution.prob[indices]
        return IIDBernoulli(distribution.p, prob)

    def align_leaf(leaf: object) -> object:
        if isinstance(leaf, Distribution):
            return _align_distribution(leaf, component_name, schema, columns)
        if get_column_labels(leaf, component_name) is None:
            return leaf
        return schema.align_values(leaf, component_name, columns).astype(float)

    # A custom class may have attributes that flattening would lose, so it is copied instead.
    changes = {}
    for name, value in vars(distribution).items():
        leaves, structure = jax.tree.flatten(value, lambda node: isinstance(node, Distribution))
        aligned_leaves = list(map(align_leaf, leaves))
        if any(new is not old for new, old in zip(aligned_leaves, leaves, strict=True)):
            changes[name] = jax.tree.unflatten(structure, aligned_leaves)
    if changes:
        distribution = copy.copy(distribution)
        vars(distribution).update(changes)
    return distribution
