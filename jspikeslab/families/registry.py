"""Find families by name. Each module of `likelihoods` defines one, as `FAMILY`."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from ..core.validation import validate_choice
from . import likelihoods

if TYPE_CHECKING:  # `jspikeslab --help` lists the families without importing NumPy
    from .protocol import Family

FAMILY_NAMES = sorted(
    (module.name for module in iter_modules(likelihoods.__path__)),
    key=lambda name: name != "gaussian",  # the default is first
)


def get_family(name: str, row_input_names: Iterable[str] = ()) -> Family:
    """Return the family called `name`, or raise ValueError if there is none.

    `row_input_names` select a variant, such as the censored Gaussian, whose values `bind` sets.

    Examples:
        >>> get_family("binomial").compute_mean(np.zeros(1)).tolist()
        [0.5]
    """
    validate_choice("family", name, FAMILY_NAMES)
    family: Family = import_module(f"{likelihoods.__name__}.{name}").FAMILY
    return family.bind(dict.fromkeys(row_input_names, float("nan")))
