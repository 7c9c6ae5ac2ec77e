"""The search for credible sets, on synthetic draws."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.posterior.result import Posterior
from tests.helpers.synthetic_posteriors import (
    build_posterior,
    sample_exact_posterior,
    simulate_regression,
)

DRAW_COUNT = 4000


def simulate_equicorrelated(p, rho, n=400, seed=0):
    rng = np.random.default_rng(seed)
    return np.sqrt(rho) * rng.normal(size=(n, 1)) + np.sqrt(1 - rho) * rng.normal(size=(n, p))


def build_signal_posterior(X, *choices, **options):
    """Return a posterior of independent signals. Each includes at most one of its columns.

    Each of `choices` maps the columns of one signal to their probabilities.
    """
    rng = np.random.default_rng(0)
    xi = np.zeros((DRAW_COUNT, X.shape[1] + 1), bool)
    for choice in choices:
        probabilities = [*choice.values(), max(0, 1 - sum(choice.values()))]
        xi[np.arange(DRAW_COUNT), rng.choice([*choice, -1], DRAW_COUNT, p=probabilities)] = True
    return build_posterior(prepare_dataset(X, np.arange(len(X)), **options), xi[:, :-1])


def list_set_members(post, **options):
    return sorted(
        sorted(credible_set.variables.tolist()) for credible_set in post.credible_sets(**options)
    )


def test_identical_columns_are_in_one_set():
    X, y = simulate_regression()
    X[:, 2] = X[:, 0]
    post = sample_exact_posterior(X, y)
    assert list_set_members(post) == [[0, 2], [1]]
    assert [
        (credible_set.coverage, credible_set.purity) for credible_set in post.credible_sets()
    ] == [(1, 1), (1, 1)]
    assert list_set_members(post, min_purity=1) == [[0, 2], [1]]


def test_set_includes_all_duplicates_of_its_members():
    X = simulate_equicorrelated(3, 0.9)
    X = np.column_stack([X, 5 - 2 * X[:, 1]])
    post = build_signal_posterior(X, {0: 0.93, 1: 0.03, 3: 0.03, 2: 0.01})
    assert list_set_members(post) == [[0, 1, 3]]


def test_set_excludes_variables_of_correlated_signal():
    weak_substitutes = dict.fromkeys(range(3, 13), 0.01)
    post = build_signal_posterior(
        simulate_equicorrelated(13, 0.8), {0: 0.9, **weak_substitutes}, {1: 0.6, 2: 0.4}
    )
    first, second = list_set_members(post)
    assert second == [1, 2]
    assert first[0] == 0 and set(first[1:]) < set(weak_substitutes)


def test_coverage_is_not_sum_of_pips():
    post = build_signal_posterior(simulate_equicorrelated(2, 0.9), {0: 0.6}, {1: 0.6})
    assert list_set_members(post) == []
    (credible_set,) = post.credible_sets(coverage=0.8)
    expected = 1 - 0.4**2
    standard_error = np.sqrt(expected * (1 - expected) / DRAW_COUNT)
    assert credible_set.coverage == pytest.approx(expected, abs=3 * standard_error)


def test_block_of_inseparable_signals_has_one_set():
    rng = np.random.default_rng(0)
    xi = rng.permuted(np.tile(np.arange(10) < 3, (DRAW_COUNT, 1)), axis=1)
    post = build_posterior(prepare_dataset(simulate_equicorrelated(10, 0.95), np.arange(400)), xi)
    # Of the 120 triples, 4 avoid a given six variables and 10 avoid five.
    assert [len(group) for group in list_set_members(post)] == [6]


def test_min_purity_and_coverage_determine_reported_sets():
    post = build_signal_posterior(simulate_equicorrelated(3, 0.4), {0: 0.7, 1: 0.22, 2: 0.08})
    assert list_set_members(post) == []
    assert list_set_members(post, min_purity=0.2) == [[0, 1, 2]]
    assert list_set_members(post, min_purity=0.2, coverage=0.9) == [[0, 1]]
    assert list_set_members(post, coverage=0.6) == [[0]]


def test_signal_divided_among_300_variables_has_one_set():
    post = build_signal_posterior(
        simulate_equicorrelated(300, 0.9), dict.fromkeys(range(300), 1 / 300)
    )
    (credible_set,) = post.credible_sets()
    assert 250 < len(credible_set.variables) <= 285


def test_forced_columns_are_not_discoveries():
    post = build_signal_posterior(
        simulate_equicorrelated(3, 0.1), {0: 1}, {1: 1}, {2: 0.88}, always=[0]
    )
    assert list_set_members(post) == [[1]]
    assert post.select(fdr=0.05).tolist() == [0, 1]  # column 2 would qualify if column 0 counted
    assert post.select(fdr=0.07).tolist() == [0, 1, 2]


def test_purity_is_weighted_and_affine_invariant():
    X, weights = simulate_equicorrelated(2, 0.8), np.random.default_rng(0).gamma(0.5, size=400)
    cov = np.cov(X.T, aweights=weights)
    post = build_signal_posterior(X * [1e-6, -1] + [0, 1e9], {0: 0.5, 1: 0.5}, weights=weights)
    assert post.credible_sets()[0].purity == pytest.approx(
        cov[0, 1] / np.sqrt(cov.diagonal().prod())
    )


def test_purity_uses_mean_imputation_for_missing_values():
    X = simulate_equicorrelated(2, 0.8) + 10
    X[:20, 0] = np.nan
    imputed = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    (credible_set,) = build_signal_posterior(X, {0: 0.5, 1: 0.5}).credible_sets()
    assert credible_set.purity == pytest.approx(np.corrcoef(imputed.T)[0, 1])


def test_summary_statistics_give_same_sets_as_rows():
    X = simulate_equicorrelated(4, 0.7)
    post = build_signal_posterior(X, {0: 0.6, 3: 0.4})
    field_names = ("pip", "pip_mcse", "coef", "intercept", "sigma", "converged", "kernel", "prior")
    factor = np.linalg.qr(X - X.mean(axis=0), mode="r")
    summary_post = Posterior.from_summary(
        factor,
        400,
        post.samples,
        names=list("abcd"),
        **{key: getattr(post, key) for key in field_names},
    )
    (credible_set,) = summary_post.credible_sets()
    assert credible_set.names == ("a", "d")
    assert credible_set.purity == pytest.approx(np.corrcoef(X.T)[0, 3])
    assert "log_likelihood" not in summary_post.to_arviz()
    with pytest.raises(ValueError, match="no rows"):
        summary_post.to_arviz(log_likelihood=True)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10**6), st.floats(0.5, 0.99), st.floats(0, 0.9))
def test_sets_are_disjoint_valid_and_minimal(seed, coverage, min_purity):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 12)).cumsum(axis=1)
    choices = [
        dict(zip(range(start, start + 4), rng.dirichlet(np.ones(5))[:4], strict=True))
        for start in rng.integers(0, 9, size=4)
    ]
    post = build_signal_posterior(X, *choices)
    xi, correlation = post.draws("xi").reshape(DRAW_COUNT, -1), np.abs(np.corrcoef(X.T))
    sets = post.credible_sets(coverage, min_purity)
    all_members = [j for credible_set in sets for j in credible_set.variables]
    assert len(all_members) == len(set(all_members))
    assert set(np.flatnonzero(post.pip >= coverage)) <= set(all_members)
    for credible_set in sets:
        group = credible_set.variables
        assert credible_set.coverage == xi[:, group].any(axis=1).mean() >= coverage
        assert credible_set.purity == pytest.approx(correlation[np.ix_(group, group)].min())
        assert credible_set.purity >= min_purity - 1e-6
        assert all(xi[:, group[group != j]].any(axis=1).mean() < coverage for j in group)
