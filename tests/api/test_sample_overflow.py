"""`sample` raises instead of returning draws from a truncated posterior."""

import jax
import numpy as np
import pytest

import jspikeslab as jss
from tests.helpers.synthetic_posteriors import simulate_regression


@pytest.mark.slow
def test_sample_raises_if_the_signals_exceed_max_size():
    X, y = simulate_regression(200, 60, beta=np.ones(45))
    with pytest.raises(ValueError, match=r"reached max_size=32.*Pass max_size=60"):
        jss.sample(jax.random.key(0), X, y, num_warmup=64, num_samples=32)
