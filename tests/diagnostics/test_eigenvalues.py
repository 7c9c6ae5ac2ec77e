"""The four local eigenvalues, compared with their definitions and closed forms."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import toeplitz
from scipy.optimize import minimize

from jspikeslab.diagnostics import branch_and_bound, mnev, mrev, msev, muev, restricted, sparse
from jspikeslab.diagnostics import columns as columns_module
from jspikeslab.diagnostics.bracket import Bounds
from jspikeslab.diagnostics.certificates import apply_semidefinite_bound
from jspikeslab.diagnostics.columns import NormalizedColumns
from jspikeslab.diagnostics.operation_budget import OperationBudget

RANK_TOLERANCE = 1e-10
ATOL = 1e-9
DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, max_examples=60)
DESIGN_KINDS = ["independent", "ar1", "factor", "duplicates", "sums", "low rank", "genotypes"]


def make_design(kind, n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    if kind == "ar1":
        X = X @ np.linalg.cholesky(toeplitz(0.8 ** np.arange(p))).T
    elif kind == "factor":
        X += 2 * rng.normal(size=(n, 1)) * rng.choice([-1, 1], p)
    elif kind == "duplicates":
        X[:, -1], X[:, -2] = X[:, 2], -3 * X[:, 2]
    elif kind == "sums":
        X[:, -1] = X[:, 0] + X[:, 2] - X[:, 3]
    elif kind == "low rank":
        X = X[:, :3] @ rng.normal(size=(3, p))
    elif kind == "genotypes":  # many correlations tie
        X = rng.permuted(np.tile(np.arange(n)[:, None] % 3, p), axis=0)
    return X * rng.integers(1, 9, p) + 5


def make_design_with_gram(gram, seed=0):
    """Return a centred design with X'X / n equal to `gram`."""
    p = len(gram)
    basis = np.random.default_rng(seed).normal(size=(p + 1, p))
    basis = np.linalg.qr(basis - basis.mean(axis=0))[0]
    return np.sqrt(p + 1) * basis @ np.linalg.cholesky(gram).T


def make_equicorrelated_design(p, rho):
    return make_design_with_gram(np.full((p, p), rho) + (1 - rho) * np.eye(p))


def compute_spectra(X, models):
    models = np.array(models)
    return np.linalg.eigvalsh(np.corrcoef(X.T)[models[:, :, None], models[:, None, :]])


def enumerate_eigenvalues(X, t, support):
    """Return MSEV, MNEV and MUEV by enumerating the models in their definitions."""
    spectrum = {}
    for size in range(1, min(t, X.shape[1]) + 1):
        models = list(combinations(range(X.shape[1]), size))
        spectrum.update(zip(models, compute_spectra(X, models), strict=True))
    full_rank = [(), *(model for model, values in spectrum.items() if values[0] > RANK_TOLERANCE)]
    unions = {tuple(sorted({*model, *support})) for model in full_rank}
    return (
        min(values[0] for values in spectrum.values()),
        min(values[values > RANK_TOLERANCE][0] for values in spectrum.values()),
        min(spectrum[union][0] for union in unions if 0 < len(union) <= t),
    )


def compute_brackets(X, t, support, **options):
    return msev(X, t, **options), mnev(X, t, **options), muev(X, t, support, **options)


def assert_subset_witness(X, bracket, t):
    assert len(bracket.witness) <= t
    assert compute_spectra(X, [bracket.witness])[0, 0] == pytest.approx(bracket.upper, abs=ATOL)


def assert_cone_witness(X, bracket, t, alpha):
    magnitudes = np.sort(np.abs(bracket.witness))[::-1]
    assert magnitudes[t:].sum() <= alpha * magnitudes[:t].sum() * (1 + ATOL)
    assert np.linalg.norm(bracket.witness) == pytest.approx(1)
    value = bracket.witness @ np.corrcoef(X.T) @ bracket.witness
    assert value == pytest.approx(bracket.upper, abs=ATOL)


@st.composite
def generate_problems(draw, max_p=11):
    p = draw(st.integers(5, max_p))
    n = draw(st.sampled_from([4, 7, 15, 60]))
    X = make_design(draw(st.sampled_from(DESIGN_KINDS)), n, p, draw(st.integers(0, 999)))
    support = draw(st.lists(st.integers(0, p - 1), min_size=1, max_size=3, unique=True))
    return X, len(support) + draw(st.integers(0, 6)), support


@pytest.fixture
def without_heuristics(monkeypatch):
    """Disable the local search and spectral pruning, so that only the tree finds the minimum."""
    monkeypatch.setattr(sparse, "search_subsets", lambda *arguments: None)
    monkeypatch.setattr(branch_and_bound, "MAX_SPECTRAL_COLUMNS", 0)


@pytest.mark.slow
@DETERMINISTIC
@given(generate_problems())
def test_small_designs_match_enumeration(problem):
    X, t, support = problem
    brackets = compute_brackets(X, t, support)
    for bracket, expected in zip(brackets, enumerate_eigenvalues(X, t, support), strict=True):
        assert bracket.exact
        assert bracket.lower == pytest.approx(expected, abs=ATOL)
        assert_subset_witness(X, bracket, t)
    assert set(support) <= set(brackets[2].witness)


@pytest.mark.parametrize("kind", DESIGN_KINDS)
@pytest.mark.parametrize(("n", "restart_fraction"), [(9, 0), (12, 2), (40, 0)])
def test_branch_and_bound_matches_enumeration(
    kind, n, restart_fraction, without_heuristics, monkeypatch
):
    # A fraction of 0 continues the traversal whenever possible, and 2 always restarts it.
    monkeypatch.setattr(branch_and_bound, "MAX_RESTART_FRACTION", restart_fraction)
    X = make_design(kind, n, 13, seed=n)
    for t in range(2, 8):
        for bracket, expected in zip(
            compute_brackets(X, t, [1]), enumerate_eigenvalues(X, t, [1]), strict=True
        ):
            assert bracket.exact
            assert bracket.upper == pytest.approx(expected, abs=ATOL)


@pytest.mark.parametrize("t", [3, 4, 5, 6, 7])
def test_branch_and_bound_finds_model_with_small_correlations(t, without_heuristics):
    """The branching threshold is tight for equal correlations; one pair is a near-minimiser."""
    gram = np.eye(2 * t + 2)
    gram[0, 1] = gram[1, 0] = 0.599
    gram[-t:, -t:] = np.where(np.eye(t), 1, -0.6 / (t - 1))
    bracket = msev(make_design_with_gram(gram), t)
    assert bracket.exact
    assert bracket.upper == pytest.approx(0.4)
    assert bracket.witness.tolist() == list(range(t + 2, 2 * t + 2))


@pytest.mark.slow
def test_compiled_tree_matches_enumeration(monkeypatch, without_heuristics):
    monkeypatch.setattr(branch_and_bound, "MIN_COMPILED_COLUMNS", 0)
    monkeypatch.setattr(branch_and_bound, "BATCH_ELEMENTS", 12 * 12)
    X = make_design("duplicates", 20, 12)
    for bracket, expected in zip(
        compute_brackets(X, 5, [0]), enumerate_eigenvalues(X, 5, [0]), strict=True
    ):
        assert bracket.exact
        assert bracket.upper == pytest.approx(expected, abs=ATOL)


@pytest.mark.slow
@DETERMINISTIC
@given(generate_problems(), st.sampled_from([0, 3e4, 2e5, 6e5, 2e6]))
def test_bracket_contains_exact_value_for_any_budget(problem, work):
    X, t, support = problem
    brackets = compute_brackets(X, t, support, work=work)
    for bracket, expected in zip(brackets, enumerate_eigenvalues(X, t, support), strict=True):
        assert bracket.lower - ATOL <= expected <= bracket.upper + ATOL
        assert_subset_witness(X, bracket, t)


@settings(DETERMINISTIC, max_examples=30)
@given(generate_problems(max_p=7), st.sampled_from([1.0, 1.5, 3.0]))
def test_lemma_3_6(problem, alpha):
    X, t, support = problem
    sparse_bracket, nonzero_bracket, united_bracket = compute_brackets(X, t + 1, support)
    assert united_bracket.lower + ATOL >= sparse_bracket.upper >= mrev(X, t + 1, alpha).upper - ATOL
    Z = X - X.mean(axis=0)
    competing_models = (m for k in range(1, t + 2) for m in combinations(range(X.shape[1]), k))
    rank = np.linalg.matrix_rank
    if all(
        rank(Z[:, [*m, *support]]) > rank(Z[:, m])
        for m in competing_models
        if set(support) - set(m)
    ):
        assert united_bracket.lower + ATOL >= nonzero_bracket.upper


def test_duplicates_zero_muev_only_within_support():
    X = make_design("duplicates", 40, 10)
    assert msev(X, 4).upper == muev(X, 4, [2]).upper == 0
    assert muev(X, 4, [0]).lower + 1e-12 >= mnev(X, 4).upper > 0.3


@pytest.mark.parametrize("kind", ["independent", "ar1", "factor"])
@pytest.mark.parametrize("n", [12, 40])
def test_semidefinite_bound_is_valid_and_exceeds_interlacing_bound(kind, n):
    X = make_design(kind, n, 16)
    expected, bounds = msev(X, 3).upper, Bounds()
    bounds.upper = 1.2 * expected
    apply_semidefinite_bound(bounds, NormalizedColumns(X), 3, OperationBudget(1e9))
    min_eigenvalue = np.linalg.eigvalsh(np.corrcoef(X.T))[0]
    assert min_eigenvalue + 0.4 * (expected - min_eigenvalue) < bounds.lower <= expected


def test_larger_budget_narrows_bracket():
    X = make_design("independent", 60, 120)
    low_budget, medium_budget, high_budget = (msev(X, 5, work=work) for work in (1e5, 5e7, 1e10))
    assert (
        low_budget.lower
        == 0
        < medium_budget.lower
        < high_budget.lower
        == high_budget.upper
        <= medium_budget.upper
        < low_budget.upper
    )


@pytest.mark.parametrize("rho", [0.0, 0.6, -0.002])
def test_closed_forms_at_large_p(rho):
    p, t, alpha = 400, 20, 2.0
    X = make_equicorrelated_design(p, rho)
    expected = min(1 - rho, 1 + (t - 1) * rho)
    for bracket in compute_brackets(X, t, [3, 7]):
        assert bracket.exact
        assert bracket.upper == pytest.approx(expected, abs=ATOL)
    # With a negative correlation the minimiser is constant on its head and on its tail.
    max_squared_l1_norm = (1 + alpha) ** 2 / (1 / t + alpha**2 / (p - t))
    bracket = mrev(X, t, alpha)
    assert bracket.exact
    assert bracket.upper == pytest.approx(
        min(1 - rho, 1 + (max_squared_l1_norm - 1) * rho), abs=ATOL
    )
    assert_cone_witness(X, bracket, t, alpha)


def minimize_over_cone(X, t, alpha):
    """Return the best local minimum by SLSQP, with the tail split into two non-negative parts."""
    gram, p, rng = np.corrcoef(X.T), X.shape[1], np.random.default_rng(0)
    min_value = np.inf
    for head in map(list, combinations(range(p), t)):
        for _ in range(2**t + 2):
            signs = rng.choice([-1, 1], t)
            basis = np.delete(np.eye(p), head, axis=1)
            basis = np.hstack([np.eye(p)[:, head] * signs, basis, -basis])
            weights = np.r_[np.full(t, alpha), -np.ones(2 * (p - t))]
            result = minimize(
                lambda x, B=basis: (B @ x) @ gram @ (B @ x) / np.square(B @ x).sum(),
                np.r_[np.ones(t) / t, rng.random(2 * (p - t)) / (2 * p)],
                bounds=[(0, None)] * len(weights),
                constraints=[
                    {"type": "ineq", "fun": weights.dot},
                    {"type": "eq", "fun": lambda x: x[:t].sum() - 1},
                ],
                method="SLSQP",
                tol=1e-12,
            )
            min_value = min(min_value, result.fun if result.success else np.inf)
    return min_value


@pytest.mark.parametrize(
    ("kind", "n", "t", "alpha"),
    [("ar1", 9, 1, 1.0), ("independent", 5, 1, 1.5), ("factor", 7, 2, 1.0), ("sums", 9, 1, 3.0)],
)
@pytest.mark.slow
def test_mrev_matches_slsqp(kind, n, t, alpha):
    X = make_design(kind, n, 6)
    bracket = mrev(X, t, alpha)
    assert bracket.exact
    assert bracket.upper == pytest.approx(minimize_over_cone(X, t, alpha), abs=1e-6)
    assert_cone_witness(X, bracket, t, alpha)


@pytest.mark.slow
@settings(DETERMINISTIC, max_examples=20)
@given(st.sampled_from(DESIGN_KINDS), st.integers(0, 999), st.sampled_from([0, 1e6, 1e7, 1e9]))
def test_mrev_without_enumeration_brackets_exact_value(kind, seed, work):
    X = make_design(kind, 10, 8, seed)
    expected = mrev(X, 1, 1.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(restricted, "MAX_ENUMERATED_COLUMNS", 0)
        bracket = mrev(X, 1, 1.5, work=work)
    assert expected.exact
    assert bracket.lower - ATOL <= expected.upper <= bracket.upper + ATOL
    assert_cone_witness(X, bracket, 1, 1.5)
    if work == 1e9:
        assert bracket.upper == pytest.approx(expected.upper, abs=1e-6)


@pytest.mark.slow
def test_mrev_finds_null_vector_when_msev_is_positive():
    X = make_design("independent", 20, 40)
    bracket = mrev(X, 4, 3.0)
    assert bracket.exact
    assert bracket.upper == 0 < msev(X, 4).lower
    assert_cone_witness(X, bracket, 4, 3.0)


def test_wide_design_does_not_form_gram_matrix(monkeypatch):
    X = make_design("independent", 30, 300)
    X[:, 290] = X[:, 150] + 0.1 * X[:, 7]
    sparse_expected, united_expected = msev(X, 2), muev(X, 3, [150, 9])
    monkeypatch.setattr(columns_module, "MAX_GRAM_COLUMNS", 40)
    monkeypatch.setattr(
        NormalizedColumns, "gram", property(lambda self: pytest.fail("a p x p matrix"))
    )
    for bracket, expected in [
        (msev(X, 2), sparse_expected),
        (muev(X, 3, [150, 9]), united_expected),
    ]:
        assert bracket.exact
        assert bracket.witness.tolist() == expected.witness.tolist()
    bracket = muev(X, 6, [150, 9], work=1e8)
    assert bracket.lower <= bracket.upper < united_expected.upper
    assert_subset_witness(X, bracket, 6)


def test_size_above_rank_gives_zero_with_zero_budget():
    X = make_design("independent", 30, 5000)
    for bracket in msev(X, 10**9, work=0), muev(X, 30, [4], work=0), mrev(X, 30, work=0):
        assert bracket.exact
        assert bracket.upper == 0


def test_columns_are_standardized_and_constant_columns_dropped():
    X = make_design("genotypes", 30, 8)
    baseline = msev(X, 3)
    frame = pd.DataFrame(X.astype(np.int8), columns=list("abcdefgh"))
    frame["c"] = frame["c"] * 1e-6 + 1e3
    frame.insert(0, "seven", 7)
    bracket = msev(frame, 3)
    assert bracket.upper == pytest.approx(baseline.upper, abs=1e-6)
    assert bracket.witness.tolist() == (baseline.witness + 1).tolist()
    assert muev(frame, 3, ["b"]).upper == pytest.approx(muev(X, 3, [1]).upper, abs=1e-6)
    assert mrev(frame, 1).witness[0] == 0
    with pytest.raises(ValueError, match="'seven' is constant"):
        muev(frame, 3, [0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: msev(X, 0), "t must be .*got 0"),
        (lambda X: mnev(X, 2.5), r"t must be .*got 2\.5"),
        (lambda X: msev(X, 2, work=np.inf), "work must be .*got inf"),
        (lambda X: mrev(X, 2, 0.5), r"alpha must be .*got 0\.5"),
        (lambda X: muev(X, 1, [0, 1]), "at least the 2 columns of support, got 1"),
        (lambda X: muev(X, 3, [6]), "support must be .*got the entry 6"),
        (lambda X: msev(np.where(np.eye(9, 6), np.nan, X), 2), "missing values"),
        (lambda X: msev(np.where(np.eye(9, 6), np.inf, X), 2), "infinite"),
        (lambda X: msev(X[:1], 2), "at least 2 rows.*got 1"),
        (lambda X: msev(0 * X, 2), "non-constant column, got 6 constant"),
    ],
)
def test_invalid_input_error_names_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_design("independent", 9, 6))
