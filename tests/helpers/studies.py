"""Small inputs of studies. With `DATA_SETTINGS` and `ENUMERATED_PRIOR`, no sampler compiles."""

import numpy as np
import numpyro.distributions as dist

import jspikeslab as jss

DATA_SETTINGS = dict(n=30, p=6, s=2, signal=0.6, correlation="ar1")
ENUMERATED_PRIOR = jss.SpikeSlab(jss.BetaBernoulli(6, 1, 6), slab=dist.Normal(0.0, 1.0))
GENOTYPES = np.random.default_rng(0).integers(3, size=(40, 12)).astype(np.int8)


def derive_fit_seed(study, setting, replicate):
    """Return the seed of the fit in one row of `study`."""
    return study._settings[setting].source.derive_seeds(study.seed, replicate)[1]
