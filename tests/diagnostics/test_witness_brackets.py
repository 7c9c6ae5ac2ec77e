"""The batched brackets on the minimum united eigenvalue against its exact value."""

import numpy as np
import pytest

import jspikeslab as jss
from jspikeslab.core.devices import use_float64
from jspikeslab.data.moments import Moments, compute_column_moments
from jspikeslab.diagnostics.batch_eigenvalues import MIN_POOL_SIZE, bracket_united_eigenvalues
from tests.helpers.studies import GENOTYPES

pytestmark = pytest.mark.slow


def compute_brackets(X, support_indices, extra_counts):
    """Return the lower bounds, the upper bounds and the exact values, each (count, support)."""
    supports = np.array([np.isin(np.arange(X.shape[1]), indices) for indices in support_indices])
    moments = compute_column_moments(X, None, 2.0**-52, None)
    moments = Moments(*(np.tile(values, (len(supports), 1)) for values in moments))
    counts = np.tile([*extra_counts, np.nan], (len(supports), 1))
    with use_float64():
        brackets = bracket_united_eigenvalues(X, moments, supports, counts)
    assert np.isnan(brackets[-1]).all()
    exact = [
        [jss.diagnostics.muev(X, len(indices) + count, indices) for indices in support_indices]
        for count in extra_counts
    ]
    assert all(bracket.exact for row in exact for bracket in row)
    lower, upper = brackets[:-1].transpose(1, 0, 2)
    expected = np.array([[bracket.upper for bracket in row] for row in exact])
    assert (lower - 1e-9 <= expected).all() and (expected <= upper + 1e-9).all()
    return lower, upper, expected


@pytest.mark.parametrize("platform", ["cpu", "gpu"], ids=["sequential", "vectorised"])
def test_brackets_contain_the_exact_eigenvalue_with_duplicate_columns(platform, monkeypatch):
    monkeypatch.setattr("jspikeslab.diagnostics.batch_eigenvalues.get_platform", lambda: platform)
    X = np.column_stack([GENOTYPES[:, :1], GENOTYPES[:, :7], np.ones(40)])
    lower, upper, expected = compute_brackets(X, ([5, 6], [0, 7], [4]), [0, 1, 3, 9])
    np.testing.assert_array_equal(lower[:2], upper[:2])
    np.testing.assert_array_equal(upper == 0, expected == 0)


@pytest.mark.parametrize("p", [70, MIN_POOL_SIZE + 50])
def test_search_is_near_the_exact_eigenvalue_and_lower_bound_is_positive(p):
    rng = np.random.default_rng(0)
    for rho in (0.0, 0.4, 0.8):
        indices = np.arange(p)
        X = rng.normal(size=(60, p)) @ np.linalg.cholesky(rho ** abs(indices - indices[:, None])).T
        supports = [rng.choice(p, size, replace=False) for size in (1, 3, 5)]
        lower, upper, expected = compute_brackets(X, supports, [1, 2, 3])
        np.testing.assert_array_equal(lower[0], upper[0])
        assert np.median(upper[1:] / expected[1:]) < 1.35
        if p <= MIN_POOL_SIZE and rho < 0.5:
            assert (lower[1] > 0.2 * expected[1]).all()
