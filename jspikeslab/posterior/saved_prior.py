"""Serialise a prior as JSON data and arrays.

JAX and NumPyro are imported inside functions, so that loading a result does not import them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

    from ..priors.spike_slab import SpikeSlab

Recipe = dict[str, "Recipe | str | float | None"]
"""`{"law": class name, **arguments}`. An argument is a scalar, a recipe or `{"array": key}`."""

# The allowlist of the classes that a file can name, with their constructor arguments.
JSPIKESLAB_DISTRIBUTIONS = {
    "SpikeSlab": ("model", "spike", "slab", "variance", "scale_by_sigma", "slab_scale"),
    "IIDBernoulli": ("p", "prob"),
    "BetaBernoulli": ("p", "a", "b"),
    "Complexity": ("p", "c", "a"),
    "SizePrior": ("log_w",),
    "GPrior": ("g",),
    "Multiscale": ("base", "min_scale"),
    "Jeffreys": (),
}
NUMPYRO_DISTRIBUTIONS = {
    **dict.fromkeys(
        ("Normal", "Cauchy", "Laplace", "SoftLaplace", "Logistic", "Gumbel", "LogNormal"),
        ("loc", "scale"),
    ),
    **dict.fromkeys(("HalfNormal", "HalfCauchy"), ("scale",)),
    **dict.fromkeys(("Gamma", "InverseGamma"), ("concentration", "rate")),
    "StudentT": ("df", "loc", "scale"),
    "Delta": ("v",),
    **dict.fromkeys(("Uniform", "LogUniform"), ("low", "high")),
    "Exponential": ("rate",),
    "Weibull": ("scale", "concentration"),
    "Pareto": ("scale", "alpha"),
}
SERIALIZABLE_DISTRIBUTIONS: dict[str, tuple[str, ...]] = {
    **JSPIKESLAB_DISTRIBUTIONS,
    **NUMPYRO_DISTRIBUTIONS,
}


@dataclass(frozen=True, eq=False, repr=False)
class SavedPrior:
    """A prior in serialised form.

    Attributes:
        description: The `repr` of the prior.
        recipe: Its class names and scalar arguments, or None if one of its distributions is not in
            `SERIALIZABLE_DISTRIBUTIONS`.
        arrays: The array arguments that `recipe` refers to, by key.
    """

    description: str
    recipe: Recipe | None
    arrays: dict[str, np.ndarray]

    def __repr__(self) -> str:
        return self.description

    @classmethod
    def from_prior(cls, prior: SpikeSlab | SavedPrior) -> SavedPrior:
        """Serialise `prior`, unless it is already a `SavedPrior`."""
        if isinstance(prior, SavedPrior):
            return prior
        arrays: dict[str, np.ndarray] = {}
        recipe = _serialize_distribution(prior, "", arrays)
        return cls(repr(prior), recipe, arrays if recipe else {})

    @cached_property
    def restored(self) -> SpikeSlab | SavedPrior:
        """The rebuilt `SpikeSlab`, which imports JAX, or `self` if there is no recipe."""
        return self if self.recipe is None else self._deserialize_distribution(self.recipe)

    def _deserialize_distribution(self, recipe: Recipe) -> Distribution:
        class_name = str(recipe["law"])
        arguments = {
            name: self._deserialize_argument(recipe[name])
            for name in SERIALIZABLE_DISTRIBUTIONS[class_name]
            if name in recipe
        }
        return _get_distribution_class(class_name)(**arguments)

    def _deserialize_argument(self, value: Recipe | str | float | None) -> object:
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return self.arrays[str(value["array"])]
        return self._deserialize_distribution(value)


def _get_distribution_class(name: str) -> type[Distribution]:
    import numpyro.distributions

    import jspikeslab

    return getattr(jspikeslab if name in JSPIKESLAB_DISTRIBUTIONS else numpyro.distributions, name)


def _serialize_distribution(
    distribution: Distribution, key_prefix: str, arrays: dict[str, np.ndarray]
) -> Recipe | None:
    """Return the recipe of `distribution`, if it has one, and add its arrays to `arrays`."""
    from numpyro.distributions import Distribution

    from ..priors.distributions import unwrap_distribution

    distribution = unwrap_distribution(distribution)
    class_name = type(distribution).__name__
    if class_name not in SERIALIZABLE_DISTRIBUTIONS:
        return None
    if type(distribution) is not _get_distribution_class(class_name):
        return None  # a custom class with the same name
    recipe: Recipe = {"law": class_name}
    for name in SERIALIZABLE_DISTRIBUTIONS[class_name]:
        value = getattr(distribution, name)
        if value is None:  # an optional argument at its default
            continue
        if isinstance(value, Distribution):
            recipe[name] = _serialize_distribution(value, f"{key_prefix}{name}.", arrays)
        elif np.ndim(value):
            arrays[key_prefix + name] = np.asarray(value)
            recipe[name] = {"array": key_prefix + name}
        else:
            recipe[name] = np.asarray(value).item()
    return None if None in recipe.values() else recipe
