"""The SIAS model: exactness, its default hyperparameters and input validation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

import jspikeslab as jss
from tests.helpers.incomplete_data import assert_matches_importance_sampling, make_small_data


@pytest.mark.slow
def test_printed_linear_model_matches_importance_sampling():
    X, y = make_small_data([0.5, 0.5, 0.1])
    n, se, c, delta = len(y), np.array([0.2, 0.15, 0.05]), 5.0, 0.001
    post = jss.fit_sias(X, y, se=2 * se, ratio=4, c=c**2, as_printed=True, num_samples=700)
    assert post.intercept == 0 and not post.draws("intercept").any()
    sigma2 = np.geomspace(0.05, 20, 24)
    log_prior = stats.invgamma(0.001 / 2, scale=0.001**2 / 2).logpdf(sigma2) + np.log(sigma2)

    def compute_log_covariate_density(completed):  # normal-inverse-Wishart, on all three columns
        total = completed.sum(axis=1, keepdims=True)
        scatter = np.eye(3) + completed.mT @ completed - total.mT @ total / (n + delta)
        return -(3 + n) / 2 * np.linalg.slogdet(scatter)[1]

    def compute_log_evidence(completed, model):
        scaled_X = completed * se * np.where(model, c, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(scaled_X.mT @ scaled_X)
        projections = ((y @ scaled_X)[:, None] @ eigenvectors)[:, 0, :, None] ** 2
        total = eigenvalues[..., None] + sigma2
        quadratic = (y @ y - (projections / total).sum(axis=1)) / sigma2
        log_det = np.log(total.prod(axis=1)) + (n - 3) * np.log(sigma2)
        return logsumexp(log_prior - (quadratic + log_det) / 2, axis=1)

    assert_matches_importance_sampling(
        post, X, compute_log_covariate_density, compute_log_evidence, 25_000
    )


@pytest.mark.slow
def test_spike_scale_is_complete_case_standard_error():
    X, y = make_small_data([0.5, 0.5, 0.1])
    rows = ~np.isnan(X).any(axis=1)
    rss = np.linalg.lstsq(X[rows], y[rows])[1]
    se = np.sqrt(np.diag(np.linalg.inv(X[rows].T @ X[rows])) * rss / (rows.sum() - 3))
    post = jss.fit_sias(X, y, squared=False, as_printed=True, num_samples=700)
    with pytest.warns(UserWarning, match="1 of 1 data sets failed"):
        [failed] = jss.fit_sias_many([X[:5]], [y[:5]], as_printed=True)
    np.testing.assert_allclose(post.prior.spike.scale, se * np.nanstd(X, axis=0), rtol=1e-6)
    np.testing.assert_allclose(post.prior.slab.scale, 10 * post.prior.spike.scale, rtol=1e-6)
    assert "3 complete rows do not determine its 3 coefficients" in failed.reason


@pytest.mark.slow
def test_labelled_standard_errors_are_aligned_with_columns():
    X, y = make_small_data([0.5, 0.5, 0.1])
    se = pd.Series({"c": 0.1, "a": 0.4, "b": 0.3})
    frame = pd.DataFrame(X, columns=list("abc"))
    post = jss.fit_sias(frame, y, se=se, as_printed=True, pip_tol=0.1)
    np.testing.assert_allclose(post.prior.spike.scale, [0.4, 0.3, 0.1] * np.nanstd(X, axis=0))


@pytest.mark.slow
def test_default_fit_is_invariant_to_location_and_scale():
    data = jss.simulate.dataset(100, 4, beta=[2, -1])
    X = np.where(np.eye(100, 4), np.nan, data.X)  # the shape of the docstring's example
    baseline = jss.fit_sias(X, data.y, pip_tol=0.05)
    assert baseline.select("map").tolist() == [0, 1]
    for x_scale, y_scale in [(1, 1), (1e-6, 1e-6)]:
        post = jss.fit_sias(x_scale * (X + 7), y_scale * (data.y + 50), pip_tol=0.05)
        error = np.hypot(post.pip_mcse, baseline.pip_mcse)
        np.testing.assert_array_less(np.abs(post.pip - baseline.pip), 4.5 * error + 1e-6)
        # The posterior standard deviations are about 0.1, and 0.07 for sigma.
        np.testing.assert_allclose(post.coef * x_scale / y_scale, baseline.coef, atol=0.03)
        assert post.sigma / y_scale == pytest.approx(baseline.sigma, abs=0.03)


@pytest.mark.slow
def test_default_intervals_have_nominal_coverage_in_published_design(tmp_path):
    data = {"n": 60, "p": 8, "beta": [3, 1.5, 0, 0, 2], "correlation": "ar1", "missing": "mar"}
    fit = {"method": "sias", "pip_tol": 0.3, "num_warmup": 30, "num_samples": 30}
    table = jss.Study(replicates=8, data=data, fit=fit).run(tmp_path).table
    assert table.exact_recovery.mean() >= 0.75 and table.l2_error.median() < 0.6
    assert table.coverage.mean() >= stats.binom(24, 0.95).ppf(0.001) / 24
    assert table.missing_share[0] > 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"c": 1}, "c must be .* > 1, got 1"),
        ({"se": [1, 2]}, r"se must be a scalar .* got shape \(2,\)"),
        ({"se": -1}, "se must be positive"),
        ({"family": "binomial", "intercept": False}, "requires an intercept"),
        ({"family": "binomial"}, "perfectly separated"),
    ],
)
def test_invalid_input_raises_value_error(options, message):
    X, _ = make_small_data([0, 0, 0])
    with pytest.raises(ValueError, match=message):
        jss.fit_sias(X, X[:, 0] > 1, **options)
