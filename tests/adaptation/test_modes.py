"""Fits of multimodal posteriors: the mode search, block flips and the missed-mode check."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, special

import jspikeslab as jss
from jspikeslab.execution.programs import LoopPrograms
from tests.helpers import exact_posteriors
from tests.helpers.multimodal_data import make_equal_signals, make_masked_set

pytestmark = pytest.mark.slow

N, P = 100, 200  # one shape, so that the tests share compiled programs


def get_selected_indices(pip):
    return np.flatnonzero(np.asarray(pip) > 0.5).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"size": 2, "gap": 0.04},
        {"size": 2, "proxy_noise": 0.6},
        {"size": 3},
        {"size": 5, "effect": 4.0},
    ],
)
def test_fit_selects_masked_set(options):
    for seed in range(3):
        X, y, true_indices = make_masked_set(N, P, seed=seed, **options)
        post = jss.fit(X, y)
        assert (get_selected_indices(post.pip), post.converged) == (true_indices, True)


def test_fit_and_fit_summary_select_masked_pair_with_other_signals():
    X, y, true_indices = make_masked_set(N, P, 2, seed=0, gap=0.04, proxy_noise=0.6)
    other_indices = np.setdiff1d(range(5), true_indices)
    y = y + 4 * X[:, other_indices].sum(1)
    assert get_selected_indices(jss.fit(X, y).pip) == sorted([*true_indices, *other_indices])
    X, y = X - X.mean(0), y - y.mean()
    post = jss.fit_summary(XtX=X.T @ X, Xty=X.T @ y, yty=y @ y, n=N)
    assert get_selected_indices(post.pip) == sorted([*true_indices, *other_indices])


def test_fit_selects_mode_larger_than_initial_capacity():
    X, y, true_indices = make_equal_signals(N, P, 32, seed=0)
    post = jss.fit(X, y, pip_tol=0.03)
    assert (get_selected_indices(post.pip), post.converged) == (true_indices, True)


def test_fit_many_searches_each_dataset():
    Xs, ys, true_indices = zip(*(make_masked_set(N, P, k, k, 0.05) for k in (2, 3, 2)), strict=True)
    batch = jss.fit_many(np.array(Xs), np.array(ys), batch_size=4)
    assert tuple(map(get_selected_indices, batch.pip)) == true_indices and batch.converged.all()


def make_pair_against_triple(rng):
    """x0 - x1 and x2 + x3 - sqrt(2) x4 are both nearly the signal."""
    X, signal = rng.normal(size=(N, 8)), rng.normal(size=N)
    X[:, 0] = X[:, 1] + 0.1 * (signal + 0.1 * rng.normal(size=N))
    X[:, 4] = (X[:, 2] + X[:, 3]) / 2**0.5 + 0.1 * (signal + 0.1 * rng.normal(size=N))
    return X, 2 * signal + rng.normal(size=N), [0, 1], [2, 3, 4]


def make_pair_against_proxy(rng):
    """x0 - x1 is proportional to the signal, and x2 is a noisy copy of it."""
    X, signal = rng.normal(size=(N, 8)), rng.normal(size=N)
    X[:, 0], X[:, 2] = X[:, 1] + 0.1 * signal, signal + 0.25 * X[:, 2]
    return X, 2 * signal + rng.normal(size=N), [0, 1], [2]


@pytest.mark.parametrize("make_data", [make_pair_against_triple, make_pair_against_proxy])
@pytest.mark.parametrize("p", [8, P])
def test_bimodal_pips_match_enumeration(make_data, p):
    rng = np.random.default_rng(1)
    X, y, first_mode, second_mode = make_data(rng)

    def compute_prior_probabilities(log_odds):
        """Return inclusion probabilities that balance the modes and penalise their union."""
        return np.where(np.isin(range(8), first_mode), np.exp(log_odds), 1e-7)

    log_prior = exact_posteriors.make_bernoulli_log_prior(0.5)
    uniform_posterior = exact_posteriors.enumerate_conjugate(X, y, log_prior, sd=20.0)

    def enumerate_pip(log_odds):
        """Return the exact PIPs, by reweighting the posterior under a uniform model prior."""
        log_weights = uniform_posterior.models @ special.logit(
            compute_prior_probabilities(log_odds)
        )
        weights = uniform_posterior.probability * np.exp(log_weights)
        return weights @ uniform_posterior.models / weights.sum()

    log_odds = optimize.brentq(lambda x: enumerate_pip(x)[first_mode[0]] - 0.35, -40, -1, xtol=0.05)
    expected = enumerate_pip(log_odds)
    assert 0.3 < expected[first_mode].min() < 0.4 and 0.6 < expected[second_mode].min() < 0.7
    # The additional columns have negligible prior mass, so the first 8 PIPs are unchanged.
    probabilities = np.pad(compute_prior_probabilities(log_odds), (0, p - 8), constant_values=1e-9)
    prior = jss.SpikeSlab(jss.IIDBernoulli(p, probabilities), slab=dist.Normal(0.0, 20.0))
    post = jss.fit(np.hstack([X, rng.normal(size=(N, p - 8))]), y, prior, num_warmup=16)
    assert post.converged and post.kernel == "collapsed"
    np.testing.assert_array_less(np.abs(post.pip[:8] - expected), 4.5 * post.pip_mcse[:8] + 1e-4)
    # The mean would also be correct without mixing, so check that every chain visits both modes.
    chain_means = post.draws("xi")[..., first_mode[0]].mean(1)
    assert chain_means.min() > 0.1 and chain_means.max() < 0.7


def test_missed_mode_warns_and_is_not_converged(monkeypatch):
    original_run_search = LoopPrograms.run_search

    def search_without_restarting_chains(self, models, state, is_due):
        return state._replace(modes=original_run_search(self, models, state, is_due).modes)

    monkeypatch.setattr(LoopPrograms, "run_search", search_without_restarting_chains)
    X, y, (a, b, c) = make_masked_set(N, P, 3, seed=0, gap=0.04)
    with pytest.warns(jss.ConvergenceWarning, match=f"'x{a}', 'x{b}', 'x{c}'"):
        post = jss.fit(X, y)
    assert not post.converged and post.pip_mcse.max() < 0.01
