"""The inference loop lowers for CUDA and TPU, which can be checked without an accelerator."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspikeslab as jss
from jspikeslab.execution import attempts, single_fit
from jspikeslab.inference import loop
from tests.helpers.conjugate_problem import INCOMPLETE_X, KEY, N, P, X, make_prior, y
from tests.helpers.exact_posteriors import make_data

pytestmark = pytest.mark.slow

WIDE_DATA = make_data(N, 400)
CASES = {
    "collapsed": (X, y, make_prior(), "gaussian"),
    "scale mixture, screened": (*WIDE_DATA, None, "gaussian"),
    "g-prior": (X, y, jss.SpikeSlab(jss.Complexity(P), slab=jss.GPrior(N)), "gaussian"),
    "whitened": (X, y, jss.presets.narisetty_he, "gaussian"),
    "generic": (X, y, jss.presets.spike_slab_lasso, "gaussian"),
    "sweep": (X, y, jss.presets.castillo, "gaussian"),
    "binomial": (X, y > 3, None, "binomial"),
    "missing": (INCOMPLETE_X, y, None, "gaussian"),
}


class InterceptedFit(Exception):
    """Stops a fit before compilation. Its arguments are the model and the loop specification."""


def assert_lowers_for_accelerators(function, *arguments):
    """Require the highest precision in each product, and no host call or float64 array."""
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments)
    mlir = exported.mlir_module()
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", mlir)
    assert products and not [line for line in products if "[HIGHEST, HIGHEST]" not in line]
    assert not re.search(r"custom_call @\w*(callback|lapack)", mlir) and "f64>" not in mlir


@pytest.mark.parametrize("name", CASES)
def test_batched_loop_lowers_for_accelerators(name, monkeypatch):
    def intercept_fit(models, specification, *_):
        raise InterceptedFit(models.to_model(), specification)

    monkeypatch.setattr(single_fit, "LoopPrograms", intercept_fit)
    if name == "sweep":
        monkeypatch.setattr(attempts, "MAX_JUMP_CAPACITY", 4)
    *arguments, family = CASES[name]
    with pytest.raises(InterceptedFit) as exception_info:
        jss.fit(*arguments, family=family, num_samples=2, dtype="float32")
    model, (budget, forced_indices, chain_count, buffer_length) = exception_info.value.args
    assert (model.kernel.name == "sweep") == (name == "sweep")

    @jax.default_matmul_precision("highest")
    def run_loop(seeds, model, budget):
        problem = loop.Problem(model, budget)
        state = loop.init(seeds, jnp.asarray(forced_indices), problem, buffer_length)
        return loop.finalize(loop.run_to_completion(state, problem), problem)

    seeds = np.zeros((2, chain_count, 2), np.uint32)
    assert_lowers_for_accelerators(jax.vmap(run_loop, (0, None, None)), seeds, model, budget)


def test_sample_lowers_with_whitening_screening_and_adaptation():
    prior = jss.presets.narisetty_he(N, 400)
    assert_lowers_for_accelerators(
        lambda key, X, y: jss.sample(key, X, y, prior).coef, KEY, *WIDE_DATA
    )
