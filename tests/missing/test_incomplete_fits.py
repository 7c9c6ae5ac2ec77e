"""Fits with missing values in X: exactness, imputation, prediction and real data."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.special import log_expit

import jspikeslab as jss
from tests.helpers.incomplete_data import (
    assert_matches_importance_sampling,
    make_mixed_table,
    make_small_data,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("has_near_copy", [False, True])
def test_weighted_g_prior_matches_importance_sampling(has_near_copy):
    X, y = make_small_data([0, 0.9, 0])
    if has_near_copy:
        X[:, 1] = X[:, 0] + 0.04 * np.random.default_rng(2).normal(size=14) + 0 * X[:, 1]
    n, g, weights = len(y), 2.0, np.linspace(0.5, 2, len(y))
    prior = jss.SpikeSlab(jss.IIDBernoulli(3, 0.5), slab=jss.GPrior(g))
    post = jss.fit(X, y, prior, weights=weights, num_samples=300)
    observed = np.ma.masked_invalid(X)
    center = np.ma.average(observed, axis=0, weights=weights).data
    scale = np.sqrt(np.ma.average((observed - center) ** 2, axis=0, weights=weights).data)
    prior_gram, proposal = np.eye(4), None
    if has_near_copy:  # the prior is shrunk along x1 - x0, to the residuals of ten rows
        Z = ((X - center) / scale)[~np.isnan(X[:, 1])]
        (slope, intercept), [rss], *_ = np.polyfit(Z[:, 0], Z[:, 1], 1, full=True)
        direction = np.array([-intercept, -slope, 1, 0])
        shrinkage = 1 - 10 * rss / (len(Z) - 2) / (direction @ direction)
        prior_gram -= shrinkage * np.outer(direction, direction) / (direction @ direction)
        proposal = stats.t(5, [X[0, 0], X[3, 0], 2, 2], [0.1, 0.1, 2, 2])

    def compute_log_covariate_density(completed):  # matrix t, with 2 + 2 degrees of freedom
        U = np.dstack([np.ones(completed.shape[:2]), (completed - center) / scale])
        return -(4 + n) / 2 * np.linalg.slogdet(U.mT @ U + prior_gram)[1]

    def compute_log_evidence(completed, model):
        Z, response = completed[..., model], (y - weights @ y / weights.sum()) * np.sqrt(weights)
        Z = (Z - (weights @ Z)[:, None] / weights.sum()) * np.sqrt(weights)[:, None]
        explained_ss = (
            np.linalg.solve(Z.mT @ Z, (response @ Z)[..., None])[..., 0] * (response @ Z)
        ).sum(axis=1)
        return -model.sum() / 2 * np.log1p(g) - (n - 1) / 2 * np.log(
            response @ response - g / (1 + g) * explained_ss
        )

    assert_matches_importance_sampling(
        post, X, compute_log_covariate_density, compute_log_evidence, proposal=proposal
    )


def test_logistic_fit_matches_importance_sampling():
    X, latent_response = make_small_data([0, 1.5, 0])
    y, rng = latent_response > np.median(latent_response), np.random.default_rng(2)
    y[[2, 6]] = ~y[[2, 6]]
    prior = jss.SpikeSlab(jss.IIDBernoulli(3, 0.5), slab=dist.StudentT(4.0, 0.0, 1.0))
    post = jss.fit(X, y, prior, family="binomial", num_samples=400)

    def build_design(completed):
        scaled = (completed - np.nanmean(X, axis=0)) / np.nanstd(X, axis=0)
        return np.dstack([np.ones(completed.shape[:2]), scaled])

    def compute_log_covariate_density(completed):
        U = build_design(completed)
        return -(4 + len(y)) / 2 * np.linalg.slogdet(U.mT @ U + np.eye(4))[1]

    def compute_log_evidence(completed, model):  # from one draw of the coefficients
        theta = rng.standard_t(4, (len(completed), 4)) * [1, *model]
        margins = (2 * y - 1) * np.einsum("knp,kp->kn", build_design(completed), theta)
        return log_expit(margins).sum(axis=1) - stats.t(4).logpdf(theta[:, 0])

    assert_matches_importance_sampling(
        post, X, compute_log_covariate_density, compute_log_evidence, 100_000
    )


def compute_predictive_rmse(complete):
    """Return the RMSE of least-squares predictive draws of `complete[:30, 0]`, from rows 30-98."""
    regressors = np.column_stack([np.ones(len(complete)), complete[:, 1:]])
    pseudoinverse = np.linalg.pinv(regressors[30:99])
    residuals = complete[:, 0] - regressors @ (pseudoinverse @ complete[30:99, 0])
    variance = np.square(residuals[30:99]).sum() / (69 - regressors.shape[1])
    leverage = np.square(regressors[:30] @ pseudoinverse).sum(axis=1)
    return np.sqrt(np.mean(residuals[:30] ** 2 + variance * (1 + leverage)))


@pytest.mark.parametrize(
    ("weights", "noise_std", "is_binary"),
    [
        ([1, 0, 0, 0, 0, 0], 0.02, False),
        ([1, 0, 0, 0, 0, 0], 0, False),
        ([1, 0, 0, 0, 0, 0], 0, True),
        ([1, 0, 0, 1, -1, 1], 0.02, False),
        ([1, 0, 0, 1, -1, 1], 0, False),
    ],
)
def test_imputation_error_of_tight_relation_matches_its_noise(weights, noise_std, is_binary):
    rng = np.random.default_rng(0)
    complete = rng.normal(size=(100, 8))
    if is_binary:
        complete[:, 0] = complete[:, 0] > 0
    complete[:, 2] = complete[:, :6] @ weights + noise_std * rng.normal(size=100)
    y = 2 * complete[:, 0] - complete[:, 1] + 0.3 * rng.normal(size=100)
    X = complete.copy()
    X[:30, 0] = X[99, 3:] = np.nan  # the shape of the manual's example
    post = jss.fit(X, y, pip_tol=0.03)
    draws = post.imputed.values[:, :30]
    rmse = np.sqrt(np.mean((draws - complete[:30, 0]) ** 2))
    # The prior changes the predictive variance, which is half of the MSE, by at most 10 rows in 70.
    tolerance = 10 / 70 / 4 + 4.5 / np.sqrt(2 * draws.size)
    assert rmse == pytest.approx(compute_predictive_rmse(complete), rel=tolerance, abs=1e-4)
    assert not is_binary or rmse == 0
    # These are different posteriors: 30% of the rows that distinguish x0 from its copy are missing.
    np.testing.assert_allclose(post.pip, jss.fit(complete, y).pip, atol=0.2)


@pytest.fixture(scope="module")
def mixed_fit():
    complete, incomplete, y = make_mixed_table()
    return complete, incomplete, y, jss.fit(incomplete, y, pip_tol=0.03)


def test_posterior_counts_and_imputes_missing_values(mixed_fit):
    complete, incomplete, _, post = mixed_fit
    assert [post.names[j] for j in post.select()] == ["dose", "site[north]", "site[west]", "smoker"]
    assert (
        post.rows_dropped == 1 and post.pip[-1] == 0 and post.sigma == pytest.approx(0.5, abs=0.1)
    )
    missing_mask = incomplete.drop(index=2).isna()
    assert (
        post.missing["dose"] == missing_mask.dose.sum()
        and post.missing["site[west]"] == missing_mask.site.sum()
    )
    assert f"Missing values modelled in {missing_mask.any(axis=1).sum()} rows" in str(post)

    mean_imputation, one_draw = (
        post.impute(incomplete),
        post.impute(incomplete[incomplete.columns[::-1]], draw=3),
    )
    for completed in (mean_imputation, one_draw[incomplete.columns]):
        pd.testing.assert_frame_equal(completed.mask(incomplete.isna()), incomplete)
        assert (
            completed.drop(index=2).notna().all(axis=None) and (completed.seven.dropna() == 7).all()
        )
    assert set(one_draw.smoker.dropna()) == {0, 1}
    rows = missing_mask.index[missing_mask.smoker]
    assert (
        np.mean(mean_imputation.smoker[rows].round() == complete.smoker[rows]) > 0.8
    )  # inferred from y alone
    rows = missing_mask.index[missing_mask.site]
    assert (
        np.mean((mean_imputation.site[rows] == "north") == (complete.site[rows] == "north")) > 0.8
    )
    assert (mean_imputation.dose - complete.dose)[missing_mask.index[missing_mask.dose]].std() < 5
    with pytest.raises(ValueError, match="missing values of the training table, got 0"):
        post.impute(complete)
    with pytest.raises(ValueError, match=r"draw must be .* got 999"):
        post.impute(incomplete, 999)


def test_prediction_intervals_cover_incomplete_rows(mixed_fit):
    complete, incomplete, y = make_mixed_table(3000, seed=1)
    post, y = mixed_fit[-1], y.fillna(0)
    for rows in (incomplete.dose.isna(), incomplete.smoker.isna(), incomplete.notna().all(axis=1)):
        lower, upper = post.predict_interval(incomplete[rows], 0.9).T
        assert 0.84 < np.mean((lower < y[rows]) & (y[rows] < upper)) < 0.98
    assert np.std(post.predict(complete.assign(dose=np.nan)) - y) < 1.05  # 2.06 without `proxy`


def test_imputations_survive_save_and_load(mixed_fit, tmp_path):
    _, incomplete, y, post = mixed_fit
    post.save(tmp_path / "fit.npz", include_data=True)
    loaded = jss.load(tmp_path / "fit.npz")
    assert str(loaded) == str(post)
    pd.testing.assert_frame_equal(loaded.impute(incomplete, 0), post.impute(incomplete, 0))
    np.testing.assert_array_equal(
        loaded.predict_interval(incomplete), post.predict_interval(incomplete)
    )
    pointwise = loaded.to_arviz()["log_likelihood"]["y"].mean(("chain", "draw")).to_numpy()
    assert pointwise[4] == pytest.approx(stats.norm(y.mean(), y.std()).logpdf(y[5]), abs=0.3)


def test_fit_is_reproducible_and_scale_invariant(mixed_fit):
    _, incomplete, y, post = mixed_fit
    repeated = jss.fit(incomplete, y, pip_tol=0.03)
    np.testing.assert_array_equal(repeated.imputed.values, post.imputed.values)
    scaled = jss.fit(incomplete.assign(proxy=1e-6 * incomplete.proxy), 1e6 * y, pip_tol=0.03)
    error = np.hypot(post.pip_mcse, scaled.pip_mcse)
    np.testing.assert_array_less(np.abs(scaled.pip - post.pip), 4.5 * error + 1e-6)


def test_complete_data_fit_predicts_incomplete_rows():
    data = jss.simulate.dataset(4100, 200, beta=[2, 0, 0, 0, 0, -1], correlation="ar1", rho=0.9)
    post = jss.fit(data.X[:100], data.y[:100])
    assert post.imputed is None and post.missing == {}
    X, y = data.X[100:400].copy(), data.y[100:400]
    X[:, 150] = np.nan
    np.testing.assert_allclose(post.predict(X), post.predict(data.X[100:400]), atol=0.02)
    X[:, 0] = np.nan
    assert np.std(post.predict(X) - y) < 1.5  # 1.33 at best, and 2.24 with the column's mean
    lower, upper = post.predict_interval(X, 0.9).T
    assert 0.84 < np.mean((lower < y) & (y < upper)) < 0.97


@pytest.mark.parametrize("weights", [[1, 0, 0, 0], [1, 1, -1, 1]])
def test_new_row_error_of_tight_relation_matches_its_noise(weights):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 200))
    noise = 0.02 * rng.normal(size=400)
    X[:, 2] = X[:, [0, 3, 4, 5]] @ weights + noise
    post = jss.fit(X[:100], 2 * X[:100, 0] - X[:100, 1] + 0.3 * rng.normal(size=100))
    change = post.predict(np.where(np.arange(200) == 0, np.nan, X[100:])) - post.predict(X[100:])
    # The true relation leaves exactly `noise`. Estimating at most 25 coefficients from 100 rows
    # adds an independent error, whose covariance with `noise` has the standard error below.
    max_excess_variance = 25 / (100 - 25 - 1)
    standard_error = 2 * np.sqrt(max_excess_variance / 300)
    variance_ratio = np.var(change / post.coef[0]) / np.var(noise[100:])
    assert 1 - 3 * standard_error < variance_ratio < 1 + max_excess_variance + 3 * standard_error


def test_missing_values_in_dropped_rows_do_not_affect_fit():
    data = jss.simulate.dataset(102, 200, s=2)
    X, y = data.X.copy(), data.y.copy()
    X[100:, :5] = y[100:] = np.nan
    np.testing.assert_array_equal(jss.fit(X, y).pip, jss.fit(X[:100], y[:100]).pip)


def test_high_dimensional_binomial_fit_imputes_in_float32(shared_data):
    X = pd.read_csv(shared_data / "leukemia.csv.gz")
    y = X.pop("y")
    X.iloc[:, 1] = X.iloc[:, 0] + 0.02 * np.random.default_rng(1).normal(size=len(X))
    incomplete = X.mask(np.random.default_rng(0).random(X.shape) < 0.05)
    with pytest.warns(jss.ConvergenceWarning):
        post = jss.fit(
            incomplete,
            y,
            family="binomial",
            num_chains=4,
            num_warmup=30,
            num_samples=60,
            dtype="float32",
        )
    assert 1 < post.pip.sum() < 8 and np.mean((post.predict(incomplete) > 0.5) == y) > 0.95
    missing_mask = incomplete.isna().to_numpy()
    errors = [
        (completed - X).to_numpy()[missing_mask].std()
        for completed in (post.impute(incomplete), incomplete.fillna(incomplete.mean()))
    ]
    assert errors[0] < 0.9 * errors[1]
    is_determined = missing_mask[:, :2] & ~missing_mask[:, 1::-1]
    copy_errors = (post.impute(incomplete, 0) - X).to_numpy()[:, :2][is_determined]
    assert len(copy_errors) >= 3 and np.abs(copy_errors).max() < 4.5 * np.sqrt(2) * 0.02
