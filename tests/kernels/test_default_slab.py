"""The slab of a prior that omits it depends on the family."""

import numpy as np
import numpyro.distributions as dist
import pytest

import jspikeslab as jss
from jspikeslab.families.registry import get_family
from jspikeslab.kernels import model_builder

N = 120


@pytest.mark.parametrize("wrap", [lambda prior: prior, lambda prior: lambda n, p: prior])
@pytest.mark.parametrize(
    ("slab", "family", "expected"),
    [
        (None, "binomial", "StudentT(4, 0, 1)"),
        (None, "gaussian", "Cauchy(0, 1)"),
        (dist.Cauchy(0.0, 1.0), "binomial", "Cauchy(0, 1)"),
    ],
)
def test_omitted_slab_is_the_default_of_the_family(wrap, slab, family, expected):
    prior = wrap(jss.SpikeSlab(jss.IIDBernoulli(3, 0.3), slab=slab))
    actual, _ = model_builder.resolve_prior(
        prior, N, np.zeros(3, bool), np.empty(0, int), get_family(family)
    )
    assert f"slab={expected}" in repr(actual)
