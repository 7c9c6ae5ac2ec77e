"""The jspikeslab samplers of the benchmark: `jss.fit` under each of `PRIORS`."""

from collections.abc import Callable
from functools import partial

import numpy as np
import numpyro.distributions as dist

import jspikeslab as jss
from jspikeslab.kernels.model_builder import PriorLike
from jspikeslab.presets import PRESETS

MAX_PIP_TOLERANCE = 0.1
UNLIMITED_DRAWS = 10**9


def make_benchmark_prior(n: int, p: int, s: float, **overrides: object) -> jss.SpikeSlab:
    """Return a Dirac spike, a N(0, sigma^2) slab, Bernoulli(s / p) and Jeffreys' variance prior."""
    defaults = {"spike": dist.Delta(0.0), "slab": dist.Normal(0.0, 1.0), "variance": jss.Jeffreys()}
    return jss.SpikeSlab(model=jss.IIDBernoulli(p, s / p), **defaults | overrides)


def _make_two_laplace_prior(n: int, p: int, s: float) -> jss.SpikeSlab:
    preset = jss.presets.spike_slab_lasso(n, p)
    return make_benchmark_prior(n, p, s, spike=preset.spike, slab=preset.slab)


PRIORS: dict[str, Callable[[int, int, float], PriorLike]] = {
    "jspikeslab": make_benchmark_prior,
    "jspikeslab-unscaled": partial(make_benchmark_prior, scale_by_sigma=False),
    "jspikeslab-laplace": partial(make_benchmark_prior, slab=dist.Laplace(0.0, 1.0)),
    "jspikeslab-student": partial(make_benchmark_prior, slab=dist.StudentT(4.0, 0.0, 1.0)),
    "jspikeslab-cauchy": partial(make_benchmark_prior, slab=dist.Cauchy(0.0, 1.0)),
    "jspikeslab-learned": partial(make_benchmark_prior, slab_scale=dist.LogUniform(0.01, 10.0)),
    "jspikeslab-logistic": partial(make_benchmark_prior, slab=dist.Logistic(0.0, 1.0)),
    "jspikeslab-laplaces": _make_two_laplace_prior,
    **{f"jspikeslab-{name}": lambda *_, preset=preset: preset for name, preset in PRESETS.items()},
}


def run_sampler(
    name: str, X: np.ndarray, y: np.ndarray, s: float, family: str, effort: float, seed: int
) -> np.ndarray:
    """Return the PIPs at a `pip_tol` proportional to 1 / sqrt(effort), for linear run time."""
    prior = PRIORS[name](*X.shape, s)
    tolerance = MAX_PIP_TOLERANCE / np.sqrt(effort)
    settings = {"pip_tol": tolerance, "max_draws": UNLIMITED_DRAWS, "progress": False}
    return jss.fit(X, y, prior, family=family, seed=seed, **settings).pip
