"""Compare fits to groups of unequal sizes with enumeration and numerical integration."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jspikeslab as jss
from jspikeslab.adaptation.screened_set import select_screened_set
from jspikeslab.core.random_stream import draw_seeds
from jspikeslab.kernels import chain
from jspikeslab.kernels.state import Tuning
from tests.helpers.exact_posteriors import (
    assert_mean_matches,
    enumerate_conjugate,
    make_beta_bernoulli_log_prior,
    make_size_log_prior,
)
from tests.helpers.group_posteriors import (
    integrate_groups,
    make_fixed_variance,
    make_laplace_variance,
    make_student_variance,
)
from tests.helpers.loop_helpers import build_model

pytestmark = pytest.mark.slow


def simulate_groups(n, sizes, effects, seed):
    """Return correlated, unstandardised columns in shuffled order, their labels, and y."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    Z = rng.normal(size=(n, len(labels))) + rng.normal(size=(n, len(sizes)))[:, labels]
    Z += rng.normal(size=(n, 1))
    scales = np.pad(effects, (0, len(sizes) - len(effects))) / np.sqrt(sizes)
    y = 3 + Z @ (scales[labels] * rng.choice([-1, 1], len(labels))) + rng.normal(size=n)
    order = rng.permutation(len(labels))
    return (Z * rng.uniform(0.5, 2, len(labels)) + 1)[:, order], labels[order], y


def assert_groups_match(post, X, expected, atol):
    assert post.kernel == "collapsed, groups" and post.converged
    assert np.any((expected.pip > 0.2) & (expected.pip < 0.8))
    np.testing.assert_array_less(np.abs(post.pip - expected.pip), 5 * post.pip_mcse + atol)
    centered = X - X.mean(0)
    fitted = post.draws("beta").mean(1) @ centered.T
    assert_mean_matches(fitted, expected.coef, max_standard_error=0.03, atol=atol)
    np.testing.assert_allclose(centered @ post.coef, expected.coef, atol=0.05)
    sigma = np.sqrt(post.draws("sigma2")).mean(1)
    assert_mean_matches(sigma, expected.sigma, max_standard_error=0.005, atol=atol)


def test_default_prior_matches_integration_for_unequal_groups():
    """The groups use each elimination method, and include a forced and a rank-deficient one."""
    X, labels, y = simulate_groups(60, [1, 3, 6, 18, 2], [0.2, 0.35, 0.3, 0.2, 0.4], seed=0)
    first, second, third = np.flatnonzero(labels == 2)[:3]
    X[:, third] = X[:, first] - 2 * X[:, second]
    post = jss.fit(X, y, groups=labels, always=[np.argmax(labels == 4)], pip_tol=0.004)
    variance, log_prior = (
        make_student_variance(1, 1, 3 / 60**0.5),
        make_beta_bernoulli_log_prior(1, 4),
    )
    expected = integrate_groups(X, y, labels, log_prior, variance, always=[4])
    assert_groups_match(post, X, expected, atol=2e-3)


def test_sampled_working_set_matches_enumeration():
    """Narrow groups are sampled, a wide one is resident, and two groups share a column."""
    sizes = [2, 3, 1, 9, *[3, 4, 2] * 45]
    X, labels, y = simulate_groups(120, sizes, [0.2, 0.25, 0, 0.2], seed=1)
    X[:, np.argmax(labels == 2)] = X[:, np.argmax(labels == 0)]
    log_weights = np.append([0, 3, 5], np.full(len(sizes) - 2, -np.inf))
    prior = jss.SpikeSlab(jss.SizePrior(log_weights), slab=dist.Normal(0.0, 0.5))
    post = jss.fit(X, y, prior, groups=labels, pip_tol=0.004)
    log_prior, variance = make_size_log_prior(log_weights), make_fixed_variance(0.5)
    expected = integrate_groups(X, y, labels, log_prior, variance, max_size=2, points=1)
    assert_groups_match(post, X, expected, atol=1e-3)


@jax.jit
def run_chains(model):
    """Return each chain's inclusion frequencies, from the kernel under an arbitrary tuning."""
    p, ones = model.design.p, jnp.ones(model.design.p)
    tuning = Tuning(
        select_screened_set(model, ones, 8), 0 * ones, ones[0], ones / 2, ones[0], 0 * ones[0]
    )
    initial_state = chain.init(model, jnp.full(8, p, jnp.int32))

    def run_step(state, _):
        state, *_ = chain.step(state, model, tuning)
        return state, (state.active_indices[:, None] == jnp.arange(p)).any(0)

    def run_chain(seed):
        return jax.lax.scan(run_step, initial_state._replace(seed=seed), length=400)[1][50:].mean(0)

    return jax.vmap(run_chain)(draw_seeds(jax.random.key(0), (24,)))


SLABS = {
    "student": (dist.StudentT(3.0, 0.0, 0.5), make_student_variance(3, 0.5)),
    "laplace": (dist.Laplace(0.0, 0.5), make_laplace_variance(0.5)),
    "g-prior": (jss.GPrior(5.0), None),
}


@pytest.mark.parametrize(("slab", "variance"), SLABS.values(), ids=SLABS)
def test_kernel_preserves_the_posterior_under_each_slab(slab, variance):
    X, labels, y = simulate_groups(30, [1, 2, 4], [0.2, 0.3, 0.3], seed=5)
    log_prior = make_beta_bernoulli_log_prior(1, 1)
    if variance is None:

        def compute_log_column_prior(xi):
            group_xi = np.bincount(labels, xi) > 0
            return log_prior(group_xi) if (group_xi[labels] == xi).all() else -np.inf

        expected = enumerate_conjugate(X, y, compute_log_column_prior, g=5.0)
    else:
        expected = integrate_groups(X, y, labels, log_prior, variance)
    model = build_model(X, y, jss.SpikeSlab(jss.BetaBernoulli(3, 1.0, 1.0), slab=slab), labels)
    with jax.enable_x64(True):
        frequencies = np.asarray(run_chains(model))[:, : len(labels)]
    assert_mean_matches(frequencies, expected.pip, max_standard_error=0.012, atol=1e-3)
