"""Run the inference loop directly, window by window, in float64."""

import jax
import numpy as np

from jspikeslab.api.preparation import FitPreparer
from jspikeslab.core.compilation import bounded_jit
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.execution.programs import make_chain_seeds
from jspikeslab.execution.settings import validate_settings
from jspikeslab.families.registry import get_family
from jspikeslab.inference import loop
from jspikeslab.inference.schedule import make_budget
from jspikeslab.inference.status import Status

CHAIN_COUNT, BUFFER_LENGTH = 8, 32
_init, _finalize = bounded_jit(loop.init), bounded_jit(loop.finalize)
_run_window = bounded_jit(loop.run_window, profile="sampling")


def build_model(X, y, prior, groups=None):
    """Return the float64 model that `fit` builds for a Gaussian response."""
    settings = validate_settings(0.01, None, None, None, None, "float64")
    with settings.use_precision():
        return (
            FitPreparer(prior, get_family("gaussian"), settings)
            .prepare_fit(prepare_dataset(X, y, groups=groups))
            .model
        )


@jax.enable_x64(True)
def init_run(model, capacity=16, seed=0, **budget_options):
    """Return the initial state and the problem. Each padded shape and capacity compiles anew."""
    problem = loop.Problem(model, make_budget(**{"min_steps": 32} | budget_options))
    [seeds] = make_chain_seeds([seed], CHAIN_COUNT)
    forced_indices = np.full(capacity, model.design.p, np.int32)
    state = _init(seeds, forced_indices, problem, draw_buffer_length=BUFFER_LENGTH)
    return jax.device_get(state), problem


@jax.enable_x64(True)
def run_window(state, problem):
    return jax.device_get(_run_window(state, problem))


@jax.enable_x64(True)
def finalize(state, problem):
    return jax.device_get(_finalize(state, problem))


def run_loop(model, **options):
    """Return the initial state and the state after each window as a list, and the problem."""
    state, problem = init_run(model, **options)
    states = [state]
    while states[-1].status == Status.RUNNING:
        states.append(run_window(states[-1], problem))
    return states, problem
