"""Trace every kernel without compiling it, while jaxtyping's import hook checks the annotations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jaxtyping import TypeCheckError

import jspikeslab as jss
from jspikeslab.adaptation.modes.dispersal import init_modes
from jspikeslab.adaptation.screened_set import select_screened_set
from jspikeslab.api.preparation import FitPreparer
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.execution.settings import validate_settings
from jspikeslab.families.registry import get_family
from jspikeslab.kernels import approximation, chain, sweep_builder
from jspikeslab.kernels.state import Tuning

N, P, CAPACITY = 20, 60, 8  # at this ratio of P to CAPACITY, a step samples a working set
MODEL_PRIOR = jss.BetaBernoulli(P, 1.0, P)
NORMAL, LAPLACE = dist.Normal(0.0, 1.0), dist.Laplace(0.0, np.linspace(1, 2, P))


class Case(NamedTuple):
    kernel_name: str
    prior: jss.SpikeSlab | None
    family: str = "gaussian"
    has_missing_values: bool = False
    groups: np.ndarray | None = None


CASES = {
    "g-prior": Case("collapsed", jss.SpikeSlab(MODEL_PRIOR, slab=jss.GPrior(9.0))),
    "whitened": Case(
        "collapsed, whitened", jss.SpikeSlab(MODEL_PRIOR, dist.Normal(0.0, 0.1), NORMAL)
    ),
    "binomial, missing values": Case("collapsed, scale mixture", None, "binomial", True),
    "generic, Dirac spike": Case(
        "generic",
        jss.SpikeSlab(
            dist.Bernoulli(np.full(P, 0.1)),
            slab=dist.Exponential(1.0),
            variance=dist.LogNormal(),
            scale_by_sigma=False,
        ),
    ),
    "generic, continuous spike": Case(
        "generic", jss.SpikeSlab(MODEL_PRIOR, dist.Laplace(0.0, 0.1), LAPLACE)
    ),
    "groups": Case("collapsed, groups", None, "binomial", True, np.arange(P) // 3),
    "groups, g-prior": Case(
        "collapsed, groups",
        jss.SpikeSlab(dist.Bernoulli(np.full(P - 4, 0.1)), slab=jss.GPrior(9.0)),
        groups=np.maximum(np.arange(P), 4),
    ),
    "sweep": Case("sweep", jss.SpikeSlab(MODEL_PRIOR, slab=LAPLACE)),
    "learned scale": Case(
        "collapsed, scale mixture", jss.presets.polygenic(N, P), "binomial", True
    ),
    "learned scale, sweep": Case("sweep", jss.presets.polygenic(N, P)),
    "learned scale, Gaussian spike": Case(
        "generic",
        jss.SpikeSlab(MODEL_PRIOR, dist.Normal(0.0, 0.1), NORMAL, slab_scale=dist.HalfCauchy()),
    ),
}


def build_model(case):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(N, P)), rng.normal(size=N)
    if case.has_missing_values:
        X[0, 0] = np.nan
    family = get_family(case.family)
    dataset = prepare_dataset(
        X, y if family.is_gaussian else y > 0, family=family, groups=case.groups
    )
    settings = validate_settings(0.01, None, None, None, None, "float32")
    model = FitPreparer(case.prior, family, settings).prepare_fit(dataset).model
    return sweep_builder.build_sweep_model(model) if case.kernel_name == "sweep" else model


def init_and_step(model):
    """Return the initial state, and the outputs of `chain.step` under an arbitrary tuning."""
    ones, one = jnp.ones(model.design.p), jnp.ones(())
    screened = select_screened_set(model, ones, CAPACITY)
    tuning = Tuning(screened, ones, one, ones, one, one, init_modes(model)[1])
    state = chain.init(model, jnp.full(CAPACITY, model.design.p, jnp.int32))
    state = state._replace(seed=jnp.ones(2, jnp.uint32))
    return state, *chain.step(state, model, tuning)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_step_preserves_the_shapes_of_the_initial_state(case):
    model = build_model(case)
    assert model.kernel.name == case.kernel_name
    initial_state, state, info, screening_input = jax.eval_shape(init_and_step, model)
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), initial_state, state)
    )
    coef_count = model.design.p if model.kernel.has_continuous_spike else CAPACITY
    assert info.draw.beta.shape == info.mean.shape == (coef_count,)
    assert screening_input.residual.shape == model.design.response.shape


@pytest.mark.parametrize(
    "active_indices",
    [np.zeros((2, CAPACITY), np.int32), np.zeros(CAPACITY, np.float32)],
    ids=["wrong rank", "wrong dtype"],
)
def test_init_rejects_invalid_active_indices(active_indices):
    with pytest.raises(TypeCheckError, match="active_indices"):
        jax.eval_shape(chain.init, build_model(CASES["g-prior"]), active_indices)


def test_inconsistent_axis_sizes_are_rejected():
    """Without the check, `beta` of length 1 would be broadcast against `indices`."""

    def match_ridge(model, beta):
        prior, indices = model.kernel.coefficient_prior, jnp.arange(CAPACITY)
        return approximation.match_ridge(prior, model.design, indices, beta, jnp.ones(()))

    model = build_model(CASES["sweep"])
    assert jax.eval_shape(match_ridge, model, np.ones(CAPACITY, np.float32)).shape == (CAPACITY,)
    with pytest.raises(TypeCheckError, match="beta"):
        jax.eval_shape(match_ridge, model, np.ones(1, np.float32))
