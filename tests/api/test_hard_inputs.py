"""Degenerate and ill-conditioned inputs to `fit` and `fit_many`.

Unless a test says otherwise, y = 2 x0 - x1 + noise with 100 rows. There are few enough columns to
enumerate the exact posterior.
"""

from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jspikeslab as jss
from tests.helpers import exact_posteriors

P = 8
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def make_data(n=100, noise=1.0, p=P):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, 2 * X[:, 0] - X[:, 1] + noise * stats.zscore(rng.normal(size=n))


def replace_values(array, index, value):
    array = array.copy()
    array[index] = value
    return array


class KernelCase(NamedTuple):
    """A kernel and a dtype to fit with. `slab_std` applies only to the cases with a Normal slab."""

    kernel: str
    dtype: str = "float64"

    @property
    def has_default_prior(self):
        return self.kernel == "collapsed, scale mixture"

    def fit(self, X, y, slab_std=1.0, **options):
        def make_conjugate_prior(n, p):
            return jss.SpikeSlab(
                jss.BetaBernoulli(p, 1, max(p, 1)), slab=dist.Normal(0.0, slab_std)
            )

        if self.kernel != "enumeration":
            options = {"num_warmup": 16, "num_samples": 150, "pip_tol": 0.5} | options
        post = jss.fit(
            X,
            y,
            None if self.has_default_prior else make_conjugate_prior,
            dtype=self.dtype,
            **options,
        )
        # Cross-products cannot resolve a near-exact fit, so enumeration falls back to sampling.
        assert post.kernel == self.kernel or (self.kernel == "enumeration" and slab_std > 1)
        assert ((post.pip >= 0) & (post.pip <= 1)).all()
        assert np.isfinite([*post.coef, *post.pip_mcse, post.intercept, post.sigma]).all()
        return post

    def assert_matches_exact(self, post, X, y, slab_std=1.0):
        if self.has_default_prior:
            expected = exact_posteriors.integrate_default_prior(X, y)
        else:
            expected = exact_posteriors.enumerate_conjugate(
                X, y, exact_posteriors.make_beta_bernoulli_log_prior(1, X.shape[1]), sd=slab_std
            )
        exact_posteriors.assert_posterior_matches(
            post, expected, atol=5e-4, max_standard_error=0.02
        )


KERNEL_CASES = {
    "default prior": KernelCase("collapsed, scale mixture"),
    "default prior, float32": KernelCase("collapsed, scale mixture", "float32"),
    "enumeration": KernelCase("enumeration"),
    "sampler, float32": KernelCase("collapsed", "float32"),
}


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name == "enumeration" else pytest.mark.slow)
        for name in KERNEL_CASES
    ]
)
def kernel_case(request):
    return KERNEL_CASES[request.param]


def estimate_mcse(draws):
    """Return the standard error of the mean of (chain, draw, ...) draws, from the chain means."""
    return draws.mean(1).std(0, ddof=1) / np.sqrt(len(draws))


def estimate_sigma_mcse(post):
    return estimate_mcse(np.sqrt(post.draws("sigma2")))


def assert_posteriors_agree(post, expected, columns=slice(None), scale=1.0):
    """Compare within Monte Carlo error, because rounding can make two chains' paths diverge."""
    pip_error = np.hypot(post.pip_mcse[columns], expected.pip_mcse)
    np.testing.assert_array_less(np.abs(post.pip[columns] - expected.pip), 5 * pip_error + 1e-6)
    coef_tolerance = 1e-6
    if post.kernel != "enumeration":
        coef_mcse = estimate_mcse(post.draws("beta")[..., columns]) / scale
        coef_tolerance += 5 * np.hypot(coef_mcse, estimate_mcse(expected.draws("beta")))
    np.testing.assert_array_less(np.abs(post.coef[columns] / scale - expected.coef), coef_tolerance)


def test_constant_columns_do_not_affect_posterior(kernel_case):
    X, y = make_data()
    post = kernel_case.fit(
        np.column_stack([np.full(100, 7), X, np.resize([0.1 + 0.2, 0.3], 100)]), y
    )
    assert not post.pip[[0, -1]].any() and not post.coef[[0, -1]].any()
    assert not post.draws("xi")[..., [0, -1]].any()
    assert_posteriors_agree(post, kernel_case.fit(X, y), slice(1, -1))


def test_all_constant_columns_give_intercept_only_model(kernel_case):
    _, y = make_data()
    post = kernel_case.fit(np.full((100, 2), 7.0), y)
    assert not post.pip.any() and post.intercept == pytest.approx(y.mean())
    # Under Jeffreys' prior, sigma^2 is inverse gamma with 99 degrees of freedom.
    expected_sigma = stats.invgamma(99 / 2, scale=100 * y.var() / 2).expect(np.sqrt)
    assert post.sigma == pytest.approx(expected_sigma, abs=5 * estimate_sigma_mcse(post))


def test_duplicate_columns_split_inclusion_probability(kernel_case):
    X, y = make_data()
    X[:, 2] = X[:, 0]
    post = kernel_case.fit(X, y)
    kernel_case.assert_matches_exact(post, X, y)
    np.testing.assert_allclose(post.pip[[0, 2]], 0.5, atol=0.02)
    assert (post.draws("xi")[..., [0, 2]].sum(-1) == 1).all()
    assert sorted(sorted(group.variables) for group in post.credible_sets()) == [[0, 2], [1]]


def test_collinear_columns_are_never_all_included(kernel_case):
    X, y = make_data()
    X[:, 2] = X[:, 0] + X[:, 1]
    post = kernel_case.fit(X, y)
    assert (post.draws("xi")[..., :3].sum(-1) == 2).all()
    kernel_case.assert_matches_exact(post, X, y)


def test_model_size_is_below_row_count(kernel_case):
    X, y = make_data(10, p=16)
    slab = None if kernel_case.has_default_prior else dist.Normal(0.0, 1.0)
    options = {} if kernel_case.kernel == "enumeration" else {"num_samples": 50, "pip_tol": 0.5}
    prior = jss.SpikeSlab(jss.IIDBernoulli(16, 0.9), slab=slab)
    post = jss.fit(X, y, prior, dtype=kernel_case.dtype, **options)
    assert post.draws("size").max() == 9 and np.isfinite(post.draws("beta")).all()
    sizes = post.draws("size")
    tolerance = 5 * (estimate_mcse(sizes) + np.linalg.norm(post.pip_mcse))
    assert post.pip.sum() == pytest.approx(sizes.mean(), abs=tolerance)


def test_posterior_is_equivariant_to_scale_and_shift(kernel_case):
    X, y = make_data()
    post = kernel_case.fit(X, y)
    kernel_case.assert_matches_exact(post, X, y)
    for X_scale, y_scale in [(1e-6, 1e6), (1e6, 1e-6), (np.geomspace(1e-6, 1e6, P), 1.0)]:
        scaled = kernel_case.fit(X * X_scale, y * y_scale)
        assert_posteriors_agree(scaled, post, scale=y_scale / X_scale)
        sigma_error = np.hypot(estimate_sigma_mcse(scaled) / y_scale, estimate_sigma_mcse(post))
        assert scaled.sigma / y_scale == pytest.approx(post.sigma, abs=5 * sigma_error)
    shifted = kernel_case.fit(X + 1e9 * (np.arange(P) == 1), y + 1e9)
    assert_posteriors_agree(shifted, post)
    assert shifted.intercept == pytest.approx(1e9 * (1 - shifted.coef[1]), abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["noise 1e-4", "correlation 0.995", "both"])
def test_concentrated_likelihood_matches_exact_posterior(kernel_case, case):
    noise = 1.0 if case == "correlation 0.995" else 1e-4
    X, y = make_data(noise=noise)
    if case != "noise 1e-4":
        X[:, 2] = 0.995 * X[:, 0] + 0.1 * X[:, 2]
    post = kernel_case.fit(X, y, slab_std=1 / noise)
    kernel_case.assert_matches_exact(post, X, y, slab_std=1 / noise)
    # The posterior standard deviation of sigma is about sigma / sqrt(2 n).
    assert post.sigma == pytest.approx(noise, rel=1 / np.sqrt(2 * len(y)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "noise"),
    [("default prior", 1e-4), ("default prior, float32", 1.0), ("enumeration", 1.0)],
)
def test_large_row_count_matches_exact_posterior(name, noise):
    X, y = make_data(50_000, noise, p=5)
    X[:, 2] = 0.995 * X[:, 0] + 0.1 * X[:, 2]
    y += 0.015 * noise * X[:, 3]
    post = KERNEL_CASES[name].fit(X, y)
    KERNEL_CASES[name].assert_matches_exact(post, X, y)
    assert post.sigma == pytest.approx(noise, rel=3 / np.sqrt(2 * len(y)))


@pytest.mark.slow
def test_false_selection_rate_under_pure_noise():
    """Test at the 5% level that at most 6% of null data sets select a variable."""
    rng = np.random.default_rng(0)
    posts = jss.fit_many(rng.normal(size=(60, 20, 16)), rng.normal(size=(60, 20)))
    assert sum(post.pip.max() > 0.5 for post in posts) <= stats.binom(60, 0.06).isf(0.05)


@pytest.mark.slow
def test_noiseless_response_gives_exact_coefficients_and_warning(kernel_case):
    X, y = make_data(noise=0.0)
    with pytest.warns(UserWarning, match="fitted exactly.*x0.*x1") as recorded:
        post = kernel_case.fit(X, y, slab_std=1e12)
    assert "x2" not in str(recorded[0].message)
    np.testing.assert_allclose(post.pip[:2], 1, atol=1e-9)
    np.testing.assert_allclose(post.coef, [2, -1, *[0] * (P - 2)], atol=1e-5)
    assert post.sigma < 1e-5


@pytest.mark.parametrize("dtype", ["int8", "bool", "Int64"])
def test_compact_dtypes_match_float64_posterior(kernel_case, dtype):
    rng = np.random.default_rng(0)
    genotypes = rng.binomial(1 if dtype == "bool" else 2, 0.5, (1000, P)).astype(float)
    y = 0.2 * genotypes[:, 0] - 0.15 * genotypes[:, 1] + rng.normal(size=1000)
    X = pd.DataFrame(genotypes).astype(dtype) if dtype == "Int64" else genotypes.astype(dtype)
    kernel_case.assert_matches_exact(kernel_case.fit(X, y), genotypes, y)


def test_rows_with_missing_response_are_dropped_and_counted(kernel_case):
    X, y = make_data()
    post = kernel_case.fit(X, replace_values(y, slice(7), np.nan))
    assert (post.n, post.rows_dropped) == (93, 7)
    kernel_case.assert_matches_exact(post, X[7:], y[7:])


INVALID_DATA = {
    "'x3' of X is infinite in row 5": lambda X, y: (replace_values(X, (5, 3), np.inf), y),
    "y is infinite in row 9": lambda X, y: (X, replace_values(y, 9, -np.inf)),
    "100 rows but y has 99": lambda X, y: (X, y[1:]),
    "y is constant": lambda X, y: (X, np.full(100, 3.0)),
    "no rows": lambda X, y: (X[:0], y[:0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", INVALID_DATA)
def test_invalid_data_raise_in_fit_and_fail_one_batch_entry(cause):
    X, y = make_data()
    invalid_X, invalid_y = INVALID_DATA[cause](X, y)
    with pytest.raises(ValueError, match=cause):
        jss.fit(invalid_X, invalid_y)
    with pytest.warns(UserWarning, match=f"1 of 3 data sets failed.*{cause}"):
        first, failed, last = jss.fit_many([X, invalid_X, X], [y, invalid_y, -y])
    assert isinstance(failed, jss.FailedFit) and cause in failed.reason and not failed.converged
    assert (round(first.coef[0]), round(last.coef[0])) == (2, -2)


def test_single_column_with_2d_response_predicts_single_row(kernel_case):
    X, y = exact_posteriors.make_data(100, 1, signal=0.8)
    post = kernel_case.fit(X, y[:, None])
    kernel_case.assert_matches_exact(post, X, y)
    assert post.predict(X[:1]) == pytest.approx(post.intercept + post.coef * X[0, 0])
    assert post.predict_interval(X[:1]).shape == (1, 2)


def test_new_rows_use_training_categorical_encoding(kernel_case):
    X, y = make_data()
    frame = pd.DataFrame({"a": X[:, 0], "site": np.resize(["n", "e", "s"], 100), "b": X[:, 1]})
    post = kernel_case.fit(frame, y + 2 * (frame.site == "s"), groups=range(4))
    is_south = (frame.site == "s").to_numpy()
    predictions = post.predict(frame)
    assert np.mean((predictions - y)[is_south]) - np.mean(
        (predictions - y)[~is_south]
    ) == pytest.approx(2, abs=0.5)
    np.testing.assert_allclose(
        post.predict(frame[is_south][["site", "b", "a"]]), predictions[is_south]
    )
    with pytest.raises(ValueError, match="west"):
        post.predict(frame.assign(site="west"))


PROBS = np.array([0.4, 1, 0, 0.4, 0.6, 0.8])
LOG_W = np.array([-np.inf, 0, 1, 2, *[-np.inf] * 3])
MODEL_PRIORS = {
    "bernoulli": (jss.IIDBernoulli(6, PROBS), exact_posteriors.make_bernoulli_log_prior(PROBS)),
    "complexity": (
        jss.Complexity(6, 0.5, 0.0),
        exact_posteriors.make_size_log_prior(np.arange(7) * np.log(2)),
    ),
    "sizes 1 to 3": (jss.SizePrior(LOG_W), exact_posteriors.make_size_log_prior(LOG_W)),
}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="enumeration"),
        pytest.param({"num_warmup": 0, "num_samples": 200}, id="sampler", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("model", MODEL_PRIORS)
def test_always_columns_under_any_model_prior(model, options):
    """Without warm-up, even the first draws must be in the prior's support."""
    (X, y), (model_prior, log_prior) = make_data(), MODEL_PRIORS[model]
    post = jss.fit(
        X, y, jss.SpikeSlab(model_prior, slab=dist.Normal(0.0, 1.0)), always=[0, 5], **options
    )
    expected = exact_posteriors.enumerate_conjugate(X, y, log_prior, always=[0, 5])
    assert (post.pip[[0, 5]] == 1).all() and post.draws("xi")[..., [0, 5]].all()
    assert set(np.unique(post.draws("size"))) <= set(expected.models.sum(1))
    exact_posteriors.assert_posterior_matches(post, expected, atol=1e-3, max_standard_error=0.02)


@pytest.mark.slow
def test_prior_without_full_rank_model_raises():
    X, y = make_data(p=2)
    prior = jss.SpikeSlab(jss.SizePrior([-np.inf, -np.inf, 0]), slab=dist.Normal(0.0, 1.0))
    with pytest.raises(ValueError, match="no model in the prior's support"):
        jss.fit(X[:, [0, 0]], y, prior)


def test_constant_indicators_converge_without_warning(kernel_case):
    X, y = make_data(noise=0.1)
    prior = jss.SpikeSlab(jss.IIDBernoulli(P, 1e-12), slab=dist.Normal(0.0, 10.0))
    options = {} if kernel_case.kernel == "enumeration" else {"num_warmup": 16}
    post = jss.fit(X, y, prior, dtype=kernel_case.dtype, **options)
    assert (post.draws("xi") == (np.arange(P) < 2)).all() and post.converged
    assert np.isfinite(post.summary().select_dtypes("number")).all(axis=None)
