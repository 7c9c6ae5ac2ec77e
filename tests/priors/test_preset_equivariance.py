"""A preset that is given the variance of y does not depend on the units of y."""

import numpy as np
import pytest

import jspikeslab as jss
from tests.helpers.synthetic_posteriors import simulate_regression

N = 120
_, y = simulate_regression(N, 3)


@pytest.mark.slow
def test_narisetty_he_with_the_variance_of_y_is_equivariant():
    """The log density changes by the Jacobian alone, so the posterior of xi does not change."""
    xi, beta = np.array([[1, 0, 0], [0, 1, 1]]), np.array([[0.5, 0.02, -0.01], [0.03, 1.0, -2.0]])

    def compute_log_prob(scale):
        prior = jss.presets.narisetty_he(N, 3, y_variance=(scale * y).var())
        return prior.log_prob(prior.pack(xi, scale * beta, scale**2 * np.array([0.7, 1.4])))

    actual = compute_log_prob(100.0) - compute_log_prob(1.0)
    np.testing.assert_allclose(actual, -5 * np.log(100), rtol=1e-5)
