"""Summary statistics give the posterior of their rows, and inconsistent ones raise ValueError."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import linregress

import jspikeslab as jss
from jspikeslab.execution.settings import BATCH_CHAIN_COUNT
from jspikeslab.execution.solver import Solver


def make_conjugate_prior(n, p):
    """Return a prior that is enumerated for small p, so that results have no Monte Carlo error."""
    model = jss.IIDBernoulli(p, min(0.3, 3 / p))
    return jss.SpikeSlab(model, slab=dist.Normal(0.0, 1.0), variance=dist.InverseGamma(2.0, 1.0))


def simulate_regression(n=60, p=8, rho=0.8, seed=0, beta=(0.6, 0, 0, -0.5)):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    for j in range(1, p):
        X[:, j] = rho * X[:, j - 1] + np.sqrt(1 - rho**2) * X[:, j]
    return X, 3 + X[:, : len(beta)] @ beta[:p] + rng.normal(size=n)


def compute_cross_products(X, y):
    X, y = X - X.mean(axis=0), y - y.mean()
    return {"XtX": X.T @ X, "Xty": X.T @ y, "yty": y @ y, "n": len(y)}


def compute_z_scores(X, y):

    fits = [linregress(column, y) for column in X.T]
    z = np.array([fit.slope / fit.stderr for fit in fits])
    return {"z": z, "R": np.corrcoef(X.T), "n": len(y)}


def round_statistics(statistics, decimals):
    return statistics | {"z": statistics["z"].round(2), "R": statistics["R"].round(decimals)}


def estimate_sigma_mcse(post):
    chain_means = np.sqrt(post.draws("sigma2")).mean(1)
    return chain_means.std(ddof=1) / np.sqrt(len(chain_means))


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.integers(0, 99),
    st.sampled_from([(60, 1), (60, 8), (6, 9), (10, 9), (5000, 5)]),
    st.sampled_from(["generic", "duplicate", "constant", "units", "always"]),
)
def test_cross_products_match_fit(seed, shape, kind):
    X, y = simulate_regression(*shape, seed=seed)
    X = np.column_stack([X, {"duplicate": X[:, 0], "constant": np.full(len(y), 7)}.get(kind, y**2)])
    if kind == "units":
        X *= np.geomspace(1e-6, 1e6, X.shape[1])
    always = [0] if kind == "always" else None
    expected = jss.fit(X, y, make_conjugate_prior, always=always)
    post = jss.fit_summary(
        **compute_cross_products(X, y), prior=make_conjugate_prior, always=always
    )
    np.testing.assert_allclose(post.pip, expected.pip, atol=1e-8)
    np.testing.assert_allclose(post.coef, expected.coef, rtol=1e-6)
    np.testing.assert_allclose(
        post.predict(X - X.mean(0)) + y.mean(), expected.predict(X), atol=1e-7
    )
    assert post.sigma == pytest.approx(expected.sigma) and post.n == len(y)


@pytest.mark.parametrize("is_trusted", [False, True])
@pytest.mark.parametrize("shape", [(60, 8), (7, 10)])
def test_z_scores_match_fit_on_standardized_data(shape, is_trusted):
    X, y = simulate_regression(*shape)
    post = jss.fit_summary(
        **compute_z_scores(X * np.arange(1, shape[1] + 1), 9 * y),
        reference_size=len(y) if is_trusted else None,
        prior=make_conjugate_prior,
    )
    assert post.ld == (0, 0, 0, [], [])
    expected = jss.fit(X / X.std(axis=0), y / y.std(), make_conjugate_prior)
    np.testing.assert_allclose([post.pip, post.coef], [expected.pip, expected.coef], atol=1e-8)
    assert post.sigma == pytest.approx(expected.sigma)


@pytest.mark.slow
@pytest.mark.parametrize("decimals", [None, 4], ids=["exact", "rounded"])
def test_sampler_matches_fit_when_p_exceeds_n(decimals):
    X, y = simulate_regression(100, 200, rho=0.9, beta=(1.0, 0, 0, 0, 0, 0, 0, 0, 0, -0.6))
    statistics = compute_z_scores(X, y)
    if decimals is not None:
        statistics = round_statistics(statistics, decimals)
    expected = jss.fit(X, y, seed=0, pip_tol=0.005)
    post = jss.fit_summary(**statistics, seed=1, pip_tol=0.005)
    assert ((expected.pip > 0.1) & (expected.pip < 0.9)).any()
    # The constant term allows for rounding and for rarely included variables.
    tolerance = 4.5 * np.hypot(expected.pip_mcse, post.pip_mcse) + 0.005
    np.testing.assert_array_less(np.abs(post.pip - expected.pip), tolerance)
    sigma_error = np.hypot(estimate_sigma_mcse(post) * y.std(), estimate_sigma_mcse(expected))
    assert post.sigma * y.std() == pytest.approx(expected.sigma, abs=5 * sigma_error)
    assert post.credible_sets(0.8)[0].variables[0] == expected.credible_sets(0.8)[0].variables[0]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 99), st.sampled_from([(200, 12), (10, 14), (13, 12)]), st.integers(3, 6))
def test_rounded_statistics_approximate_exact_posterior(seed, shape, decimals):
    X, y = simulate_regression(*shape, rho=0.95, seed=seed)
    X[:, 5] = X[:, 4]
    exact = compute_z_scores(X, y)
    expected = jss.fit_summary(**exact, prior=make_conjugate_prior)
    post = jss.fit_summary(**round_statistics(exact, decimals), prior=make_conjugate_prior)
    np.testing.assert_allclose(post.pip, expected.pip, atol=0.02)
    assert post.pip[4] == pytest.approx(post.pip[5])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jspikeslab.ConvergenceWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1},
        {"expected_size": 4},
        {"pip_tol": 1e-4, "max_draws": 2000},
        {"num_chains": BATCH_CHAIN_COUNT},
        {"num_warmup": 3},
        {"num_samples": 37},
        {"max_draws": 160},
    ],
    ids=lambda options: next(iter(options)),
)
def test_run_options_reach_solver_as_in_fit(options, monkeypatch):
    solve, calls = Solver.solve, []

    def record_call(solver, models, rows, seeds, forced_indices):
        calls.append((solver.settings, seeds, models.to_model().model_odds))
        return solve(solver, models, rows, seeds, forced_indices)

    monkeypatch.setattr(Solver, "solve", record_call)
    X, y = simulate_regression()
    post = jss.fit_summary(**compute_cross_products(X, y), **options)
    expected = jss.fit(X, y, **options)
    np.testing.assert_equal(calls[0], calls[1])
    assert len(post.draws("sigma2")) == len(expected.draws("sigma2"))
    tolerance = 5 * np.hypot(post.pip_mcse, expected.pip_mcse) + 1e-6
    np.testing.assert_array_less(np.abs(post.pip - expected.pip), tolerance)


def test_cross_products_of_rounding_error_are_constant():
    X, y = simulate_regression()
    X[:, 2] = np.where(y > 3, 0.1 + 0.2, 0.3)
    post = jss.fit_summary(**compute_cross_products(X, y), prior=make_conjugate_prior)
    expected = jss.fit(X, y, make_conjugate_prior)
    np.testing.assert_allclose([post.pip, post.coef], [expected.pip, expected.coef], atol=1e-8)
    assert post.pip[2] == 0


def test_float32_cross_products_are_accepted():
    X, y = simulate_regression(10, 14)
    post = jss.fit_summary(
        **compute_cross_products(np.float32(X), np.float32(y)), prior=make_conjugate_prior
    )
    np.testing.assert_allclose(post.pip, jss.fit(X, y, make_conjugate_prior).pip, atol=1e-3)


def test_labels_name_variables_and_survive_saving(tmp_path):
    X, y = simulate_regression()
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    post = jss.fit_summary(
        **compute_cross_products(frame, pd.Series(y)), prior=make_conjugate_prior, always=["h"]
    )
    post.save(tmp_path / "fit.npz")
    post = jss.load(tmp_path / "fit.npz")
    assert post.names == list("abcdefgh") and post.pip[7] == 1
    assert list(post.to_arviz().children) == ["posterior"]
    renamed = jss.fit_summary(
        **compute_cross_products(X, y), prior=make_conjugate_prior, names=list("stuvwxyz")
    )
    assert renamed.summary().index[0] == "s"


X, y = simulate_regression(200, 8, rho=0.99, beta=(2.0,))
CROSS_PRODUCTS, Z_SCORES = compute_cross_products(X, y), compute_z_scores(X, y)
WIDE_Z_SCORES = compute_z_scores(*simulate_regression(100, 200, beta=(2.0,)))
FIRST_SIGN_FLIP = np.where(np.arange(200) == 0, -1, 1)
INCONSISTENT_STATISTICS = {
    "flipped sign": Z_SCORES | {"z": Z_SCORES["z"] * FIRST_SIGN_FLIP[:8]},
    "flipped sign, p > n": WIDE_Z_SCORES | {"z": WIDE_Z_SCORES["z"] * FIRST_SIGN_FLIP},
    "flipped sign, rounded": round_statistics(
        WIDE_Z_SCORES | {"z": WIDE_Z_SCORES["z"] * FIRST_SIGN_FLIP}, 3
    ),
    "permuted z": WIDE_Z_SCORES | {"z": WIDE_Z_SCORES["z"][::-1]},
    "duplicates with different z": {"z": [6.0, 5.0], "R": np.ones((2, 2)), "n": 10_000},
    "variance instead of yty": CROSS_PRODUCTS | {"yty": y.var()},
    "X'y not centred": CROSS_PRODUCTS | {"Xty": (X + 5).T @ y},
    "too few rows": WIDE_Z_SCORES | {"n": 50},
    "pairwise correlations": {"z": [1, 1, 1], "R": 1.9 * np.eye(3) - 0.9, "n": 100},
    "upper triangle only": Z_SCORES | {"R": np.triu(Z_SCORES["R"])},
    "negative diagonal": CROSS_PRODUCTS | {"XtX": -CROSS_PRODUCTS["XtX"]},
    "constant column with non-zero Xty": {
        "XtX": np.diag([9.0, 0]),
        "Xty": [1, 2],
        "yty": 9,
        "n": 10,
    },
}


@pytest.mark.parametrize("case", INCONSISTENT_STATISTICS)
def test_inconsistent_trusted_statistics_raise(case):
    statistics = INCONSISTENT_STATISTICS[case]
    reference_size = statistics["n"] if "z" in statistics else None
    with pytest.raises(ValueError, match="statistics are inconsistent"):
        jss.fit_summary(**statistics, reference_size=reference_size, prior=make_conjugate_prior)


LABELLED_R = pd.DataFrame(Z_SCORES["R"], list("abcdefgh"), list("abcdefgh"))
INVALID_ARGUMENTS = {
    "either XtX": CROSS_PRODUCTS | {"z": Z_SCORES["z"]},
    "n must be an integer.*got None": Z_SCORES | {"n": None},
    "yty must be .*> 0, got 0": CROSS_PRODUCTS | {"yty": 0},
    r"yty must be a scalar.*\(200,\)": CROSS_PRODUCTS | {"yty": y},
    r"R has shape \(8, 8\) but z has 7": Z_SCORES | {"z": Z_SCORES["z"][:7]},
    "z must be finite, got inf for 'x2'": Z_SCORES | {"z": np.where(np.arange(8) == 2, np.inf, 1)},
    "Every variable has a missing value": Z_SCORES | {"z": np.full(8, np.nan)},
    "se must be finite and > 0, got 0": Z_SCORES | {"z": None, "beta_hat": X[0], "se": 0 * X[0]},
    r"got \['beta_hat', 'R', 'n'\]": Z_SCORES | {"z": None, "beta_hat": X[0]},
    "got .*'yty', 'reference_size'": CROSS_PRODUCTS | {"reference_size": 200},
    "reference_size must be an integer >= 3, got 0": Z_SCORES | {"reference_size": 0},
    "n must be finite and >= 3, got 1 for 'x0'": Z_SCORES | {"n": np.arange(1, 9)},
    "n must be one integer": CROSS_PRODUCTS | {"n": np.full(8, 200)},
    "n has 2 rows but z has 3": Z_SCORES | {"z": X[:3], "n": [[50], [60]]},
    "pass z.T": Z_SCORES | {"z": X[:3].T},
    "XtX and Xty must be finite": CROSS_PRODUCTS | {"Xty": np.full(8, np.nan)},
    "y is constant up to rounding": CROSS_PRODUCTS | {"yty": 1e-31},
    "NaN in only one of its triangles": Z_SCORES | {"R": np.where(np.tri(8), 1, np.nan)},
    "negative eigenvalues sum to 27%": INCONSISTENT_STATISTICS["pairwise correlations"],
    "R must be a correlation matrix with a unit diagonal": Z_SCORES | {"R": CROSS_PRODUCTS["XtX"]},
    "only R has 'h'; only z has 'i'": Z_SCORES
    | {"R": LABELLED_R, "z": LABELLED_R["a"].rename({"h": "i"})},
    "expected_size and prior are mutually exclusive": Z_SCORES | {"expected_size": 2},
    "2 names for 8": Z_SCORES | {"names": ["a", "b"]},
    "More than one column is named 'a'": Z_SCORES | {"names": list("aacdefgh")},
    "collinear": {"z": [2.0, 2.0], "R": np.ones((2, 2)), "n": 50, "always": [0, 1]},
}


@pytest.mark.parametrize("message", INVALID_ARGUMENTS)
def test_invalid_argument_error_names_cause(message):
    with pytest.raises(ValueError, match=message):
        jss.fit_summary(**INVALID_ARGUMENTS[message], prior=make_conjugate_prior)
