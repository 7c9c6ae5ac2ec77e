"""Compare the collapsed kernel and the enumeration with brute-force posteriors."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jspikeslab as jss
from tests.helpers.exact_posteriors import (
    assert_mean_matches,
    assert_posterior_matches,
    compute_near_singular_mass,
    enumerate_conjugate,
    integrate_default_prior,
    make_bernoulli_log_prior,
    make_beta_bernoulli_log_prior,
    make_data,
    make_size_log_prior,
)

P = 10
SIZES = np.arange(P + 1)
PROBABILITIES = np.linspace(0.1, 0.6, P)
SIZES_1_TO_3 = np.where((SIZES > 0) & (SIZES <= 3), 0.0, -np.inf)
ONLY_SIZE_2 = np.where(SIZES == 2, 0.0, -np.inf)
COMPLEXITY_LOG_WEIGHTS = -SIZES * np.log(0.8 * P**0.2)
MODEL_PRIORS = {  # each with its reference log density
    "bernoulli": (jss.IIDBernoulli(P, 0.3), make_bernoulli_log_prior(0.3)),
    "by column": (jss.IIDBernoulli(P, PROBABILITIES), make_bernoulli_log_prior(PROBABILITIES)),
    "beta-bernoulli": (jss.BetaBernoulli(P, 2.0, 3.0), make_beta_bernoulli_log_prior(2, 3)),
    "complexity": (jss.Complexity(P, 0.8, 0.2), make_size_log_prior(COMPLEXITY_LOG_WEIGHTS)),
    "sizes 1 to 3": (jss.SizePrior(SIZES_1_TO_3), make_size_log_prior(SIZES_1_TO_3)),
    "only size 2": (jss.SizePrior(ONLY_SIZE_2), make_size_log_prior(ONLY_SIZE_2)),
}
DATASETS = {
    "independent": make_data(40, P),
    "collinear": make_data(40, P, correlation=0.95),
    "wide": make_data(5, P, correlation=0.3),
}
SAMPLER_OPTIONS = {"num_samples": 400, "pip_tol": 0.5}  # `num_samples` disables the enumeration


def make_normal_prior(model_prior, **options):
    return jss.SpikeSlab(model_prior, slab=dist.Normal(0.0, 1.0), **options)


@pytest.mark.slow
@pytest.mark.parametrize("dataset_name", DATASETS)
@pytest.mark.parametrize("prior_name", MODEL_PRIORS)
def test_model_prior_matches_brute_force(prior_name, dataset_name):
    (model_prior, log_prior), (X, y) = MODEL_PRIORS[prior_name], DATASETS[dataset_name]
    expected = enumerate_conjugate(X, y, log_prior, a=2.0, b=1.5)
    prior = make_normal_prior(model_prior, variance=dist.InverseGamma(2.0, 1.5))
    # Each model prior, and each data set, is tested in both dtypes.
    use_float32 = (list(MODEL_PRIORS).index(prior_name) + list(DATASETS).index(dataset_name)) % 2
    # With 5 rows, some models are singular to within the rank tolerance of each dtype.
    near_singular_mass = compute_near_singular_mass(X, expected, 1e-4 if use_float32 else 1e-8)
    assert near_singular_mass < (0.02 if dataset_name == "wide" else 1e-12)
    post = jss.fit(X, y, prior, dtype="float32" if use_float32 else "float64", **SAMPLER_OPTIONS)
    assert post.kernel == "collapsed"
    assert_posterior_matches(post, expected, atol=1e-4 + near_singular_mass)
    assert set(np.unique(post.draws("size"))) <= set(expected.models.sum(1))

    near_singular_mass = compute_near_singular_mass(X, expected, 1e-8)
    post = jss.fit(X, y, prior)
    assert post.kernel == "enumeration"
    np.testing.assert_allclose(post.pip, expected.pip, atol=1e-10 + near_singular_mass)
    max_beta = np.abs(post.draws("beta")).max()
    np.testing.assert_allclose(post.coef, expected.coef, atol=1e-10 + near_singular_mass * max_beta)
    assert post.sigma == pytest.approx(expected.sigma, rel=1e-10 + near_singular_mass)
    assert_posterior_matches(post, expected, atol=1e-4 + near_singular_mass)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="enumeration"),
        pytest.param(SAMPLER_OPTIONS, id="sampler", marks=pytest.mark.slow),
    ],
)
class TestEnumerationAndSampler:
    def test_g_prior_matches_brute_force(self, options):
        X, y = DATASETS["collinear"]
        post = jss.fit(X, y, jss.SpikeSlab(jss.IIDBernoulli(P, 0.3), slab=jss.GPrior(9)), **options)
        expected = enumerate_conjugate(X, y, make_bernoulli_log_prior(0.3), g=9)
        assert_posterior_matches(post, expected)

    def test_always_columns_match_brute_force(self, options):
        X, y = DATASETS["collinear"]
        prior = make_normal_prior(jss.BetaBernoulli(P - 2, 1, 2))
        post = jss.fit(X, y, prior, always=[1, 4], **options)
        assert (post.pip[[1, 4]] == 1).all()
        expected = enumerate_conjugate(X, y, make_beta_bernoulli_log_prior(1, 2), always=[1, 4])
        assert_posterior_matches(post, expected)

    def test_draws_match_model_probabilities_and_size_parity(self, options):
        """Draws after a fixed number of jumps would all have sizes of the same parity."""
        X, y = DATASETS["independent"]
        post = jss.fit(X, y, make_normal_prior(jss.IIDBernoulli(P, 0.3)), **options)
        expected = enumerate_conjugate(X, y, make_bernoulli_log_prior(0.3))
        top_indices = np.argsort(-expected.probability)[:20]
        is_match = (post.draws("xi")[:, :, None] == expected.models[top_indices]).all(-1)
        assert_mean_matches(
            is_match.mean(1), expected.probability[top_indices], max_standard_error=0.01
        )
        odd_probability = expected.probability @ (expected.models.sum(1) % 2)
        assert_mean_matches(
            (post.draws("size") % 2).mean(1), odd_probability, max_standard_error=0.01
        )

    def test_draws_match_ridge_posterior_variances(self, options):
        X, y = DATASETS["collinear"]
        prior = make_normal_prior(jss.IIDBernoulli(0, 0.5))
        post = jss.fit(X, y, prior, always=range(P), **options)
        Z = (X - X.mean(0)) / X.std(0)
        inverse = np.linalg.inv(Z.T @ Z + np.eye(P))
        sigma2 = (len(y) * y.var() - y @ Z @ inverse @ Z.T @ y) / (len(y) - 3)
        covariance = sigma2 * inverse / np.outer(X.std(0), X.std(0))
        intercept_variance = sigma2 / len(y) + X.mean(0) @ covariance @ X.mean(0)
        for name, expected in (("beta", np.diag(covariance)), ("intercept", intercept_variance)):
            variance_ratios = post.draws(name).var(1, ddof=1) / expected
            assert_mean_matches(variance_ratios, 1, max_standard_error=0.05)

    def test_explicit_prior_is_conditioned_on_excluding_a_constant_column(self, options):
        X, y = DATASETS["independent"]
        X = np.column_stack([X[:, :-1], np.full(len(y), 7.0)])
        post = jss.fit(X, y, make_normal_prior(jss.BetaBernoulli(P, 1, 1)), **options)
        expected = enumerate_conjugate(X[:, :-1], y, make_beta_bernoulli_log_prior(1, 2))
        assert post.pip[-1] == post.coef[-1] == 0
        np.testing.assert_array_less(
            np.abs(post.pip[:-1] - expected.pip), 5 * post.pip_mcse[:-1] + 1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
class TestNumericalStability:
    def test_large_log_odds_are_not_clipped(self, dtype):
        """Two near-duplicates have log odds in the thousands, whose difference sets their PIPs."""
        rng = np.random.default_rng(1)
        X = rng.normal(size=(3000, P))
        X[:, 1] = X[:, 0] + 0.016 * rng.normal(size=3000)
        y = 2 * X[:, 0] + rng.normal(size=3000)
        expected = enumerate_conjugate(X, y, make_bernoulli_log_prior(0.1))
        assert 0.02 < min(expected.pip[:2]) < 0.4
        prior = make_normal_prior(jss.IIDBernoulli(P, 0.1))
        post = jss.fit(X, y, prior, dtype=dtype, **SAMPLER_OPTIONS)
        assert_posterior_matches(post, expected, atol=1e-3, max_standard_error=0.02)

    def test_every_drawn_model_has_full_rank(self, dtype):
        X, y = make_data(40, P, signal=1.0)
        X[:, 2], X[:, 5] = X[:, 0], X[:, 3] - 2 * X[:, 4]
        prior = make_normal_prior(jss.IIDBernoulli(P, 0.6))
        post = jss.fit(X, y, prior, dtype=dtype, **SAMPLER_OPTIONS)
        xi = post.draws("xi")
        assert not xi[..., [0, 2]].all(-1).any() and not xi[..., 3:6].all(-1).any()
        assert_posterior_matches(post, enumerate_conjugate(X, y, make_bernoulli_log_prior(0.6)))

    def test_small_residual_is_not_lost_to_cancellation(self, dtype):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(100, P))
        y = 2 * X[:, 0] - X[:, 1] + 1e-4 * rng.normal(size=100)
        prior = jss.SpikeSlab(jss.IIDBernoulli(P, 0.999), slab=dist.Normal(0.0, 1e4))
        expected = enumerate_conjugate(X, y, make_bernoulli_log_prior(0.999), sd=1e4)
        assert expected.sigma < 2e-4 and expected.pip[2:].max() > 0.01
        post = jss.fit(X, y, prior, dtype=dtype, **SAMPLER_OPTIONS)
        assert_posterior_matches(post, expected, atol=2e-3)


def compute_pip_up_to_size_2(X, y, log_size_weights):
    """Return the exact PIPs for a N(0, sigma^2) slab, the Jeffreys prior and sizes 0 to 2."""
    (n, p), size_weights = X.shape, np.exp(log_size_weights - log_size_weights[0])
    Z, y, identity = stats.zscore(X), y - y.mean(), np.eye(p)
    G, c = Z.T @ Z + identity, Z.T @ y
    d, exponent = np.diag(G), -(n - 1) / 2
    determinant = np.outer(d, d) - G**2 + identity  # the diagonal is not a pair, and is masked
    explained = (np.outer(c**2, d) + np.outer(d, c**2) - 2 * np.outer(c, c) * G) / determinant
    pair_weights = determinant**-0.5 * (1 - explained / (y @ y)) ** exponent * (1 - identity)
    pair_weights *= size_weights[2] / (p * (p - 1) / 2)
    singleton_weights = size_weights[1] / p * d**-0.5 * (1 - c**2 / d / (y @ y)) ** exponent
    total_weight = 1 + singleton_weights.sum() + pair_weights.sum() / 2
    return (singleton_weights + pair_weights.sum(1)) / total_weight


@pytest.mark.slow
def test_sampled_working_sets_preserve_the_posterior():
    """Most of the 400 columns are auxiliary, and the posterior includes several of them."""
    X, y = make_data(30, 400, correlation=0.3, signal=0.7)
    log_size_weights = np.where(np.arange(401) <= 2, np.arange(401) * 2.0, -np.inf)
    expected = compute_pip_up_to_size_2(X, y, log_size_weights)

    post = jss.fit(X, y, make_normal_prior(jss.SizePrior(log_size_weights)), num_samples=2000)
    z_scores = (post.pip - expected) / post.pip_mcse
    assert np.abs(z_scores).max() < stats.t(15).isf(1e-6) and 0.7 < z_scores.std() < 1.5
    rare_indices = np.argsort(expected)[:200]
    expected_count = expected[rare_indices].sum()
    assert post.pip[rare_indices].sum() == pytest.approx(expected_count, rel=0.02)
    counts = post.draws("xi", rare_indices).sum(-1)
    assert_mean_matches(counts.mean(1), expected_count, max_standard_error=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry_point", "correlation"), [("fit", 0), ("fit", 0.97), ("fit_many", 0.97)]
)
def test_pip_mcse_is_calibrated_under_default_settings(entry_point, correlation):
    """The defaults include the stopping rule, which depends on `pip_mcse`."""
    X, y = make_data(60, 8, correlation, signal=3.0 if correlation else 0.45)
    expected = integrate_default_prior(X, y, point_count=2**14).pip
    if entry_point == "fit":
        posts = [jss.fit(X, y, seed=seed) for seed in range(25)]
    else:
        posts = jss.fit_many(X, [y] * 50)
    error, mcse = np.array([(post.pip - expected, post.pip_mcse) for post in posts]).swapaxes(0, 1)
    ratio = np.sqrt(np.square(error).mean(0) / np.square(mcse).mean(0))
    assert 0.75 < np.sqrt(np.mean(ratio**2)) < 1.3 and ratio.max() < 1.7
    # A batch can stop after 256 draws, and stopping on the error of so few biases a PIP near 1.
    # The manual reports that bias; it must remain a fraction of the default `pip_tol`, 0.01.
    max_stopping_bias = 0.005 if entry_point == "fit_many" else 0
    assert_mean_matches(error, 0, max_standard_error=0.002, atol=max_stopping_bias)


HALD_PIP = [0.9019245, 0.6895830, 0.4652762, 0.6329266]
US_CRIME_PIP = [
    0.8503615, 0.2306890, 0.9775864, 0.6654873, 0.4215797, 0.1567424, 0.1603299, 0.3301836,
    0.6792925, 0.2082608, 0.5996084, 0.3124840, 0.9974810, 0.8963338, 0.3333490,
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hald", "uscrime"])
def test_pip_matches_published_values(shared_data, name):
    table = pd.read_csv(shared_data / f"{name}.csv")
    model_prior, expected = jss.BetaBernoulli(4, 1, 1), HALD_PIP
    if name == "uscrime":
        table = table.apply(lambda column: column if column.name == "So" else np.log(column))
        model_prior, expected = jss.IIDBernoulli(15, 0.5), US_CRIME_PIP
    X, y = table.drop(columns="y"), table.y
    prior = jss.SpikeSlab(model_prior, slab=jss.GPrior(len(table)))
    np.testing.assert_allclose(jss.fit(X, y, prior).pip, expected, atol=6e-8)
    post = jss.fit(X, y, prior, num_samples=1000)
    np.testing.assert_array_less(np.abs(post.pip - expected), 5 * post.pip_mcse)
