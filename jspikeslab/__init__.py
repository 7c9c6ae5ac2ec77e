"""Exact, fast Bayesian variable selection: generic spike-and-slab regression in JAX.

Public names are imported on first use, so `import jspikeslab` does not import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

__all__ = [
    "BetaBernoulli",
    "Complexity",
    "ConvergenceWarning",
    "FailedFit",
    "GPrior",
    "IIDBernoulli",
    "Jeffreys",
    "Multiscale",
    "PenalizedFit",
    "Posterior",
    "PosteriorBatch",
    "SizePrior",
    "SpikeSlab",
    "SpikeSlabGibbs",
    "Study",
    "diagnostics",
    "fit",
    "fit_many",
    "fit_penalized",
    "fit_penalized_many",
    "fit_sias",
    "fit_sias_many",
    "fit_summary",
    "gibbs_block",
    "load",
    "presets",
    "sample",
    "simulate",
]

_DEFINING_MODULES = {
    "BetaBernoulli": "priors.models",
    "Complexity": "priors.models",
    "IIDBernoulli": "priors.models",
    "SizePrior": "priors.models",
    "GPrior": "priors.distributions",
    "Jeffreys": "priors.distributions",
    "Multiscale": "priors.distributions",
    "SpikeSlab": "priors.spike_slab",
    "ConvergenceWarning": "core.errors",
    "fit": "api.fit",
    "fit_many": "api.fit_many",
    "fit_summary": "api.fit_summary",
    "sample": "api.sample",
    "SpikeSlabGibbs": "integrations.numpyro_kernel",
    "gibbs_block": "integrations.numpyro_kernel",
    "FailedFit": "data.batches",
    "Posterior": "posterior.result",
    "PosteriorBatch": "posterior.batch",
    "load": "posterior.storage",
    "fit_penalized": "penalized.fit",
    "fit_penalized_many": "penalized.fit",
    "PenalizedFit": "penalized.result",
    "fit_sias": "api.sias",
    "fit_sias_many": "api.sias",
    "Study": "study.study",
}
_SUBMODULES = ("diagnostics", "presets", "simulate", "sklearn")

if TYPE_CHECKING:
    from . import diagnostics, presets, simulate
    from . import sklearn as sklearn  # not in __all__, since scikit-learn is optional
    from .api.fit import fit
    from .api.fit_many import fit_many
    from .api.fit_summary import fit_summary
    from .api.sample import sample
    from .api.sias import fit_sias, fit_sias_many
    from .core.errors import ConvergenceWarning
    from .data.batches import FailedFit
    from .integrations.numpyro_kernel import SpikeSlabGibbs, gibbs_block
    from .penalized.fit import fit_penalized, fit_penalized_many
    from .penalized.result import PenalizedFit
    from .posterior.batch import PosteriorBatch
    from .posterior.result import Posterior
    from .posterior.storage import load
    from .priors.distributions import GPrior, Jeffreys, Multiscale
    from .priors.models import BetaBernoulli, Complexity, IIDBernoulli, SizePrior
    from .priors.spike_slab import SpikeSlab
    from .study.study import Study
else:  # hidden from type checkers, which would otherwise accept any attribute

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name in _DEFINING_MODULES:
            return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_DEFINING_MODULES, *_SUBMODULES])
