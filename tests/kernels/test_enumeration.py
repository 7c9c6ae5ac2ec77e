"""Compare the enumeration with a brute-force posterior on random problems."""

import numpy as np
import numpyro.distributions as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import jspikeslab as jss
from tests.helpers.exact_posteriors import enumerate_conjugate, make_bernoulli_log_prior, make_data


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(3, 30), st.integers(1, 7), st.floats(0, 0.99), st.floats(0.1, 30), st.data())
def test_enumeration_matches_brute_force(n, p, correlation, slab_std, data):
    X, y = make_data(n, p, correlation, seed=data.draw(st.integers(0, 99)))
    probabilities = np.array(data.draw(st.lists(st.floats(0.01, 0.99), min_size=p, max_size=p)))
    prior = jss.SpikeSlab(jss.IIDBernoulli(p, probabilities), slab=dist.Normal(0.0, slab_std))
    post = jss.fit(X, y, prior)
    expected = enumerate_conjugate(X, y, make_bernoulli_log_prior(probabilities), sd=slab_std)
    np.testing.assert_allclose([post.pip, post.coef], [expected.pip, expected.coef], atol=1e-7)
