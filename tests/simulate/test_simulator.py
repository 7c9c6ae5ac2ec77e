"""Simulated data sets have the distribution that their settings specify."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

from jspikeslab.simulate.settings import SETTING_RULES
from jspikeslab.simulate.simulator import Design, dataset

N, P = 20_000, 7
LAG = np.abs(np.subtract.outer(np.arange(P), np.arange(P)))
SAME_BLOCK = np.equal.outer(np.arange(P) // 3, np.arange(P) // 3)
MEAN_TOLERANCE = 4.5 / np.sqrt(N)  # 4.5 standard errors of a mean of N terms of variance 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, np.eye(P)),
        (dict(correlation="ar1", rho=-0.8), (-0.8) ** LAG),
        (dict(correlation="equicorrelated", rho=0.3), np.where(LAG, 0.3, 1)),
        (dict(correlation="block", rho=0.6, block_size=3), np.where(LAG, 0.6 * SAME_BLOCK, 1)),
    ],
)
def test_covariates_have_the_specified_covariance(options, expected):
    X = dataset(N, P, **options).X.astype(float)
    np.testing.assert_allclose(X.T @ X / N, expected, atol=np.sqrt(2) * MEAN_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "distribution"),
    [
        ({}, stats.norm()),
        (dict(noise="laplace"), stats.laplace(scale=0.5**0.5)),
        (dict(noise="student_t", df=5), stats.t(5, scale=0.6**0.5)),
    ],
)
def test_noise_has_the_specified_distribution_and_standard_deviation(options, distribution):
    data = dataset(N, P, sigma=2.5, intercept=4, **options)
    assert distribution.std() == pytest.approx(1)
    assert stats.kstest((data.y - 4 - data.X @ data.beta) / 2.5, distribution.cdf).pvalue > 1e-3


def test_binomial_response_has_zero_score_at_the_true_parameters():
    data = dataset(N, P, family="binomial", intercept=-1)
    residual = data.y - special.expit(data.X @ data.beta - 1)
    assert set(data.y) == {0, 1}
    assert np.abs(residual @ np.c_[np.ones(N), data.X] / N).max() < MEAN_TOLERANCE / 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(pattern="alternating", placement="first"), [2, -2, 2, 0, 0, 0, 0]),
        (dict(pattern="ramp", placement="spread"), [2, 0, 5, 0, 8, 0, 0]),
        (dict(pattern="decay", placement="first"), [2, 1, 2 / 3, 0, 0, 0, 0]),
        (
            dict(placement="first", signal_unit="threshold", sigma=3),
            6 * np.sqrt(2 * np.log(P) / N) * (np.arange(P) < 3),
        ),
    ],
)
def test_coefficients_follow_pattern_and_placement(options, expected):
    np.testing.assert_allclose(dataset(N, P, s=3, signal=2, **options).beta, expected, rtol=1e-6)


@pytest.mark.slow
def test_random_signals_are_uniform_and_draw_supports_vmap():
    design = Design(n=2, p=P, s=3, pattern="random_sign")
    keys = jax.random.split(jax.random.key(0), N)
    batch = jax.jit(jax.vmap(design.draw))(keys)
    beta = np.asarray(batch.beta)
    assert (np.abs(beta).sum(axis=1) == 3).all()
    np.testing.assert_allclose(np.abs(beta).mean(axis=0), 3 / P, atol=MEAN_TOLERANCE / 2)
    np.testing.assert_allclose(beta.mean(axis=0), 0, atol=MEAN_TOLERANCE)
    np.testing.assert_allclose(batch.y[5], design.draw(keys[5]).y, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "slopes"),
    [
        (dict(missing="mcar"), [0, 0]),
        (dict(missing="mar", missing_strength=1.5), [1.5, 0]),
        (dict(missing="mnar", missing_strength=-1), [0, -1]),
    ],
)
def test_missingness_follows_its_mechanism(options, slopes):

    data = dataset(N, P, missing_rate=0.3, missing_columns=2, **options)
    is_missing = np.isnan(data.X)
    np.testing.assert_allclose(
        is_missing.mean(axis=0), [0.3, 0.3, 0, 0, 0, 0, 0], atol=MEAN_TOLERANCE / 2
    )
    np.testing.assert_array_equal(data.X[~is_missing], data.X_complete[~is_missing])
    predictors = stats.zscore(np.c_[data.y, data.X_complete[:, 0]])
    fitted = LogisticRegression().fit(predictors, is_missing[:, 0])
    regressors, probability = np.c_[predictors, np.ones(N)], fitted.predict_proba(predictors)[:, 1]
    information = regressors.T * (probability * (1 - probability)) @ regressors
    standard_errors = np.sqrt(np.diag(np.linalg.inv(information)))[:2]
    np.testing.assert_array_less(np.abs(fitted.coef_[0] - slopes), 4 * standard_errors)


def test_fixed_matrix_is_not_copied_and_signals_are_per_standard_deviation():
    X = np.random.default_rng(0).normal(size=(N, 4)) * [1e-3, 0, 50, 1] + [0, 7, 1e9, 0]
    data = dataset(X=X, s=3, signal=2, sigma=0.01)
    assert data.X is X
    np.testing.assert_allclose(data.beta * X.std(axis=0), [2, 0, 2, 2])
    assert np.std(data.y - data.intercept - X @ data.beta) == pytest.approx(
        0.01, rel=MEAN_TOLERANCE
    )
    assert abs(np.mean(data.y - data.intercept - X @ data.beta)) < 0.01 * MEAN_TOLERANCE
    incomplete = dataset(X=pd.DataFrame(X), beta=[1.0], missing="mcar")
    assert np.isnan(incomplete.X).mean() == pytest.approx(0.2, abs=MEAN_TOLERANCE / 2)
    assert incomplete.beta.tolist() == [1, 0, 0, 0]


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**63), rho=st.floats(-0.99, 0.99))
def test_data_depend_on_all_seed_bits_and_not_on_jax_enable_x64(seed, rho):
    design = Design(n=6, p=P, correlation="ar1", rho=rho, missing="mar")
    baseline = design.simulate(seed)
    with jax.enable_x64(True):
        np.testing.assert_equal(tuple(design.simulate(seed)), tuple(baseline))
    for high_bits in (0, 2**32):
        key_data = np.array(divmod(seed + high_bits, 2**32), np.uint32)
        expected = design.draw(jax.random.wrap_key_data(key_data, impl="threefry2x32")).y
        np.testing.assert_array_equal(design.simulate(seed + high_bits).y, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(corelation="ar1"), "Did you mean 'correlation'"),
        (dict(correlation="AR1"), "must be one of 'independent', 'ar1'"),
        (dict(rho=0.5), "rho has no effect"),
        (dict(correlation="ar1", rho=1), r"rho must be .* in \(-1, 1\), got 1"),
        (dict(correlation="block", rho=-0.1), r"rho must be .* in \[0, 1\), got -0.1"),
        (dict(s=8), r"s must be an integer in \[0, 7\], got 8"),
        (dict(s=2.5), "s must be an integer .* got 2.5"),
        (dict(s=True), "s must be an integer .* got True"),
        (dict(beta=[1] * 8), "at most p = 7"),
        (dict(beta=[1], signal=2), "signal has no effect"),
        (dict(sigma=float("nan")), "sigma must be .* got nan"),
        (dict(family="binomial", sigma=2), "sigma has no effect"),
        (dict(noise="student_t", df=2), "df must be .* > 2, got 2"),
        (dict(missing_rate=0.1), "missing_rate has no effect"),
        (dict(n=None), "n is required"),
        (dict(n=10**9), "too large"),
        (dict(X=np.ones((9, 7))), r"n = 10 but X has shape \(9, 7\)"),
        (dict(X=np.ones((10, 7))), "non-constant columns of X, 0, got 5"),
        (dict(X=np.full((10, 7), np.nan)), r"X\[0, 0\] is nan"),
        (dict(X=pd.DataFrame({"id": ["a", "b"]})), "only numbers"),
    ],
)
def test_invalid_settings_raise_a_specific_error(options, message):
    with pytest.raises(ValueError, match=message):
        Design(**{"n": 10, "p": P, **options})


def test_every_setting_is_documented():
    assert [name for name in SETTING_RULES if f"`{name}`" not in Design.__doc__] == []
