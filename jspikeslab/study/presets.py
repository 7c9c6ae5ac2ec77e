"""Resolve a study's prior settings to the `prior` argument of its fits."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ..core.validation import validate_choice
from ..families.registry import get_family
from ..kernels import model_builder
from ..presets import PRESETS
from ..priors.alignment import align_prior
from ..priors.spike_slab import SpikeSlab
from .grid import Labels, Table, to_label, unwrap_value
from .sources import DataSource, check_signature, get_display_name, hash_arrays

Preset = SpikeSlab | Callable[..., object]


class PriorSetting(NamedTuple):
    """One combination of prior settings, validated for one data source.

    Attributes:
        labels: The settings as they appear in the results.
        fingerprint: Distinguishes custom priors of the same name, or versions of the default.
        prior: A `SpikeSlab`, or a function of (n, p) that returns one.
    """

    labels: Labels
    fingerprint: str | None
    prior: Preset


def resolve_preset(source: DataSource, always: np.ndarray, combination: Table) -> PriorSetting:
    """Return the prior of `combination`, after building it once for the shape of `source`."""
    preset, p = combination.get("preset", "default"), source.p - len(always)
    prior = _get_preset(preset)
    name = preset if isinstance(preset, str) else get_display_name(preset)
    option_names = get_option_names(combination)
    options = {key: value for key, value in combination.items() if key in option_names}
    labels: Labels = {"preset": name}
    labels |= {f"prior_{key}": to_label(key, value) for key, value in options.items()}
    instance: object = prior
    if not isinstance(prior, SpikeSlab):
        keywords = {key: unwrap_value(value) for key, value in options.items()}
        if "family" in inspect.signature(prior).parameters:
            keywords["family"] = source.family
        check_signature(name, prior, 2, keywords)
        prior = partial(prior, **keywords)
        try:
            instance = prior(source.n, p)
        except (TypeError, ValueError) as error:
            raise ValueError(f"The prior {name} cannot be built with {options}: {error}") from error
    if not isinstance(instance, SpikeSlab) or instance.p != p:
        raise ValueError(
            f"The prior {name} must be a SpikeSlab for {p} variables, got {instance!r}. To cover "
            "every setting, pass a function of (n, p) that returns one."
        )
    is_constant = np.zeros(source.p, bool)
    resolved, _ = model_builder.resolve_prior(
        instance, source.n, is_constant, always, get_family(source.family), source.schema
    )
    if align_prior(instance, source.schema, np.setdiff1d(range(source.p), always)) is not instance:
        prior = resolved  # the fits receive X without column names
    fingerprint = None if isinstance(preset, str) else _compute_prior_fingerprint(resolved)
    if isinstance(preset, str) and preset == "default":
        fingerprint = repr(resolved.slab)  # version 0.1 stored None, and had another default slab
    return PriorSetting(labels, fingerprint, prior)


def get_option_names(combination: Table) -> list[str]:
    """Return the keyword arguments that a study may pass to the preset of `combination`."""
    prior = _get_preset(combination.get("preset", "default"))
    if isinstance(prior, SpikeSlab):
        return []
    return [name for name in list(inspect.signature(prior).parameters)[2:] if name != "family"]


def _get_preset(preset: object) -> Preset:
    prior = unwrap_value(preset)
    return prior if callable(prior) else PRESETS[validate_choice("preset", prior, PRESETS)]


def _compute_prior_fingerprint(prior: SpikeSlab) -> str:
    """Return the prior's repr and a hash of its leaves, sorted since NumPyro's order can change."""
    leaves = sorted(hash_arrays(np.asarray(leaf, np.float32)) for leaf in jax.tree.leaves(prior))
    return f"{prior!r} {hash_arrays(leaves)}"
