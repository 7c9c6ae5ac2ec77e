"""The pivoted Cholesky factor reproduces the matrix, and reports when it cannot."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.data.gram_factors import compute_gram_factor


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 99), st.sampled_from([(5, 1), (5, 40), (150, 400), (400, 300)]))
def test_factor_has_the_rank_and_correlations_of_the_rows(seed, shape):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape).cumsum(axis=1)[:, rng.integers(shape[1], size=shape[1])]
    X *= 10 ** rng.uniform(-6, 6, shape[1])
    norms = np.linalg.norm(X, axis=0)
    result, Z = compute_gram_factor(X.T @ X, 1 / norms), X / norms
    assert result.is_exact and len(result.factor) == np.linalg.matrix_rank(Z)
    np.testing.assert_allclose(result.factor.T @ result.factor, Z.T @ Z, atol=1e-10)
    np.testing.assert_allclose(np.tril(result.factor[:, result.pivots], -1), 0, atol=1e-8)


def test_factor_of_rounded_matrix_is_close_but_not_exact():
    R = np.corrcoef(np.random.default_rng(0).normal(size=(300, 50)))
    result = compute_gram_factor(R.round(6), np.ones(300))
    assert not result.is_exact
    np.testing.assert_allclose(result.factor.T @ result.factor, R, atol=1e-3)
