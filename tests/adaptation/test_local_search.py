"""The local search, compared with least-squares fits of all neighbouring models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.adaptation.modes import local_search
from jspikeslab.core.compilation import bounded_jit

pytestmark = pytest.mark.slow


@bounded_jit
def optimize_from_start(columns, response, start):
    objective = local_search.PoolObjective(jnp.full(10, -2.0), jnp.zeros(11), np.float64(29), 10)
    origin = local_search.build_tableau(columns, response)
    return local_search.optimize_model(objective, origin, start, np.zeros(10, bool))[0]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_optimize_model_reaches_local_optimum_of_flips_and_swaps(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 10)) + 2 * rng.normal(size=(30, 1))
    y = X[:, :4] @ rng.normal(size=4) + rng.normal(size=30)

    def compute_score(xi):
        rss = np.square(y - X[:, xi] @ np.linalg.lstsq(X[:, xi], y)[0]).sum()
        return -29 / 2 * np.log(rss / (y @ y)) - xi.sum() * (3 + np.log(29) / 2)

    with jax.enable_x64(True):
        _, xi, score = jax.device_get(optimize_from_start(X.T, y, rng.random(10) < 0.5))
    flips = np.eye(10, dtype=bool)
    moves = [
        *flips,
        *(flips[j] | flips[k] for j in np.flatnonzero(xi) for k in np.flatnonzero(~xi)),
    ]
    assert score == pytest.approx(compute_score(xi), abs=1e-6)
    assert max(compute_score(xi ^ move) for move in moves) <= score + local_search.MIN_GAIN
