"""Compare rank-one updates of a model's span with a direct computation."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.kernels import span
from jspikeslab.kernels.working_set import CachedGram, WorkingSet

N, P, CAPACITY = 20, 9, 6
build_span, toggle_column = jax.jit(span.build_span), jax.jit(span.toggle_column)


def compute_reference(gram, ridge, indices):
    """Return the inverse of the block at `indices`, and every column's Schur complement."""
    inverse = np.linalg.inv(gram[np.ix_(indices, indices)] + np.diag(ridge[indices]))
    return inverse, np.diag(gram - gram[:, indices] @ inverse @ gram[indices])


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(0, 0.99), st.lists(st.integers(0, P - 1), max_size=30))
def test_toggles_match_a_direct_inverse(seed, correlation, toggled_indices):
    rng = np.random.default_rng(seed)
    X = np.sqrt(1 - correlation) * rng.normal(size=(P, N))
    X += np.sqrt(correlation) * rng.normal(size=N)
    gram, ridges = X @ X.T, np.stack([rng.uniform(0.1, 3, P), np.zeros(P)])
    working_set = WorkingSet(np.arange(P), CachedGram(X, gram, None, None), np.diag(gram), None)
    expected_indices = {1, 4}
    with jax.enable_x64(True):
        actual, _ = build_span(working_set, np.array([4, P, 1, P, P, P], np.int32), ridges)
        for index in toggled_indices:
            if len(expected_indices ^ {index}) > CAPACITY:
                continue
            expected_indices ^= {index}
            actual, _ = toggle_column(actual, np.int32(index), working_set, ridges)
        actual = jax.device_get(actual)

    is_used = actual.active_working_indices < P
    indices = actual.active_working_indices[is_used]
    assert sorted(indices) == np.flatnonzero(actual.is_included).tolist()
    assert sorted(indices) == sorted(expected_indices)
    for ridge, inverse, schur in zip(ridges, actual.inverse, actual.schur, strict=True):
        expected_inverse, expected_schur = compute_reference(gram, ridge, indices)
        np.testing.assert_allclose(inverse[np.ix_(is_used, is_used)], expected_inverse, 1e-7, 1e-9)
        np.testing.assert_allclose(schur, expected_schur, atol=1e-8)
        assert not inverse[~is_used].any()
