"""The lasso update against an exhaustive search over sign patterns."""

from itertools import product

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.penalized import mstep

update_lasso = jax.jit(mstep.update_lasso)


@pytest.mark.slow
@settings(derandomize=True, max_examples=25, deadline=None)
@given(seed=st.integers(0, 10**6), factor_loading=st.floats(0, 100))
def test_lasso_updates_descend_to_the_minimum_over_all_sign_patterns(seed, factor_loading):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(9, 4)) + factor_loading * rng.normal(size=(9, 1))
    hessian, linear_term = X.T @ X, X.T @ rng.normal(size=9)
    threshold, beta = rng.exponential(size=4) * [0, 1, 1, 1], rng.normal(size=4)

    def compute_loss(beta):
        return beta @ hessian @ beta / 2 - linear_term @ beta + threshold @ abs(beta)

    def find_stationary_point(signs):
        mask = np.abs(signs)
        matrix = hessian * np.outer(mask, mask) + np.diag(1 - mask)
        return np.linalg.solve(matrix, mask * (linear_term - threshold * signs))

    sign_patterns = np.array(list(product((-1, 0, 1), repeat=4)))
    min_loss = min(compute_loss(find_stationary_point(signs)) for signs in sign_patterns)
    for _ in range(30):
        previous_loss = compute_loss(beta)
        with jax.enable_x64(True):
            beta = np.asarray(update_lasso(hessian, linear_term, threshold, beta))
        assert compute_loss(beta) <= previous_loss + 1e-9
    assert compute_loss(beta) == pytest.approx(min_loss, abs=1e-8)
