"""Compare logistic fits with numerical integration, and test separated classes and labels."""

from itertools import product

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit, logsumexp

import jspikeslab as jss
from tests.helpers.exact_posteriors import (
    assert_mean_matches,
    make_bernoulli_log_prior,
    make_beta_bernoulli_log_prior,
    make_default_slab,
)

DEFAULT_KERNEL = "collapsed, scale mixture"
PRIORS = {  # by kernel: the prior, and the reference's spike, slab and log model prior
    DEFAULT_KERNEL: (
        None,
        (None, make_default_slab(50, stats.t(4)), make_beta_bernoulli_log_prior(1, 3)),
    ),
    "generic": (
        jss.SpikeSlab(jss.IIDBernoulli(3, 0.4), dist.Normal(0.0, 0.15), dist.Logistic(0.0, 0.7)),
        (stats.norm(0, 0.15), stats.logistic(0, 0.7), make_bernoulli_log_prior(0.4)),
    ),
}


def integrate_logistic_posterior(X, y, spike, slab, log_model_prior):
    """Return the PIPs, mean coefficients and mean intercept, by adaptive Gauss-Hermite rules."""
    center, scale = X.mean(axis=0), X.std(axis=0)
    Z = np.column_stack([np.ones(len(y)), (X - center) / scale])
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    models, log_weights, means = np.array(list(product([False, True], repeat=X.shape[1]))), [], []
    for xi in models:
        indices = np.flatnonzero([True, *(xi | (spike is not None))])  # of non-zero parameters
        columns, priors = Z[:, indices], [slab if xi[j - 1] else spike for j in indices[1:]]

        def compute_log_joint(theta, columns=columns, priors=priors):
            log_prior = sum(prior.logpdf(theta[..., 1 + k]) for k, prior in enumerate(priors))
            return log_prior - np.logaddexp(0, (1 - 2 * y) * (theta @ columns.T)).sum(axis=-1)

        mode = optimize.minimize(lambda theta: -compute_log_joint(theta), np.zeros(len(indices))).x
        probability = expit(columns @ mode)
        precision = columns.T * (probability * (1 - probability)) @ columns
        precision += np.diag([0, *(1 / prior.var() for prior in priors)])
        cholesky_factor = np.linalg.cholesky(np.linalg.inv(precision))
        grid = np.array(list(product(range(len(nodes)), repeat=len(indices))))
        theta = mode + nodes[grid] @ cholesky_factor.T
        log_terms = compute_log_joint(theta) + (np.log(weights) + nodes**2 / 2)[grid].sum(axis=1)
        log_evidence = logsumexp(log_terms) + np.log(np.diag(cholesky_factor)).sum()
        log_weights.append(log_evidence + log_model_prior(xi))
        means.append(np.zeros(Z.shape[1]))
        means[-1][indices] = np.exp(log_terms - logsumexp(log_terms)) @ theta
    model_probability = np.exp(log_weights - logsumexp(log_weights))
    intercept, *coef = model_probability @ means
    return model_probability @ models, coef / scale, intercept - coef / scale @ center


def make_overlapping_data():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(50, 3)) @ [[1, 0.7, 0], [0, 0.7, 0], [0, 0, 3]] + [0, 2, -1]
    return X, (rng.random(50) < expit(0.8 * X[:, 0] - 0.15 * X[:, 2] - 1)).astype(int)


def make_separated_data(p=10):
    X = np.random.default_rng(0).normal(size=(100, p))
    return X, X[:, 0] > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("kernel", PRIORS)
def test_logistic_fit_matches_numerical_integration(kernel):
    X, y = make_overlapping_data()
    prior, reference_prior = PRIORS[kernel]
    pip, coef, intercept = integrate_logistic_posterior(X, y, *reference_prior)
    assert pip.min() > 0.05 and pip.max() < 0.95

    post = jss.fit(X, y, prior, family="binomial", num_samples=300)
    assert post.kernel == kernel and post.sigma == 1 and post.pip_mcse.max() < 0.01
    np.testing.assert_array_less(np.abs(post.pip - pip), 4.5 * post.pip_mcse + 5e-4)
    chain_means = np.dstack([post.draws("beta"), post.draws("intercept")]).mean(axis=1)
    error = np.append(post.coef - coef, post.intercept - intercept)
    np.testing.assert_array_less(np.abs(error), 4.5 * stats.sem(chain_means))


@pytest.mark.slow
def test_fit_many_accepts_any_two_labels_and_reports_a_single_class():
    X, y = make_overlapping_data()
    pip, coef, _ = integrate_logistic_posterior(X, y, *PRIORS[DEFAULT_KERNEL][1])
    ys = [y == 1, np.where(y, "alive", "dead"), np.ones(50)]
    with pytest.warns(UserWarning, match="1 of 3 data sets failed"):
        *posts, failure = jss.fit_many(X, ys, family="binomial", num_samples=1000, pip_tol=0.02)
    assert "only one class" in failure.reason
    for post, sign in zip(posts, (1, -1), strict=True):
        np.testing.assert_array_less(np.abs(post.pip - pip), 4.5 * post.pip_mcse + 5e-4)
        standard_error = stats.sem(post.draws("beta")[..., 0].mean(axis=1))
        assert standard_error < 0.04 * abs(coef[0])
        assert abs(post.coef[0] - sign * coef[0]) < 4.5 * standard_error


@pytest.mark.slow
def test_study_fits_a_binary_response(tmp_path):
    data = {"n": 100, "p": 10, "s": 2, "signal": 2, "family": "binomial"}
    table = jss.Study(replicates=2, data=data, fit={"pip_tol": 0.05}).run(tmp_path).table
    assert (table.exact_recovery == 1).all() and (table.sigma_hat == 1).all()
    assert (table.l2_error < 1.5).all()  # the true beta has norm 2.8


@pytest.mark.slow
def test_separating_column_has_a_finite_coefficient():
    X, y = make_separated_data()
    post = jss.fit(X, y, family="binomial")
    assert post.pip[0] > 0.99 and post.pip[1:].max() < 0.5 and np.isfinite(post.coef).all()
    assert np.mean((post.predict(X) > 0.5) == y) > 0.97


@pytest.mark.slow
def test_separating_coefficient_matches_numerical_integration():
    """Without the scale move, a default fit would stop at a third of the coefficient."""
    X, y = make_separated_data(p=1)
    x = (X[:, 0] - X.mean()) / X.std()
    slope, shift = np.geomspace(1, 1e4, 300), np.linspace(-0.7, 0.3, 300)
    margins = slope[:, None, None] * (2 * y - 1) * (x + shift[:, None])
    slab = make_default_slab(len(y), stats.t(4))
    weights = expit(margins).prod(axis=2).sum(axis=1) * slope**2 * slab.pdf(slope)
    expected = np.average(np.log(slope), weights=weights)
    log_slopes = np.log(jss.fit(X, y, family="binomial").draws("beta")[..., 0] * X.std())
    assert_mean_matches(log_slopes.mean(axis=1), expected, max_standard_error=0.1)


@pytest.mark.parametrize(
    "slab", [dist.Cauchy(0.0, 2.5), dist.StudentT(2.0, 0.0, 1.0), dist.HalfCauchy(1.0)]
)
def test_heavy_tailed_slab_raises_for_separated_classes(slab):
    X, y = make_separated_data()
    prior = jss.SpikeSlab(jss.IIDBernoulli(10, 0.2), slab=slab)
    with pytest.raises(ValueError, match=r"separated by 'x0', and the tails of the slab"):
        jss.fit(X, y, prior, family="binomial")
    with pytest.raises(ValueError, match=r"separated by 'x3', 'x2'"):
        jss.fit(X, X[:, 2] > 2 * X[:, 3], prior, family="binomial")


@pytest.mark.slow
def test_heavy_tailed_slab_is_accepted_for_overlapping_classes():
    X, y = make_separated_data()
    y[:20] = ~y[:20]
    prior = jss.SpikeSlab(jss.BetaBernoulli(10, 1, 10), slab=dist.StudentT(1.0, 0.0, 1.0))
    assert jss.fit(X, y, prior, family="binomial", pip_tol=0.05).select().tolist() == [0]


@pytest.mark.parametrize(("class_count", "message"), [(1, "only one class"), (3, "has 3 classes")])
def test_response_must_have_two_classes(class_count, message):
    with pytest.raises(ValueError, match=message):
        jss.fit(make_separated_data()[0], np.arange(100) % class_count, family="binomial")


@pytest.mark.slow
def test_string_labels_match_booleans_on_pima_data(shared_data):
    X = pd.read_csv(shared_data / "pima_train.csv", nrows=128)  # reuses a compiled padded shape
    y = X.pop("type")
    post = jss.fit(X, y, family="binomial", pip_tol=0.03)
    assert post.converged and tuple(post.labels) == ("No", "Yes")
    assert post.names[post.pip.argmax()] == "glu"
    assert post.predict(X).mean() == pytest.approx(np.mean(y == "Yes"), abs=0.01)
    boolean_post = jss.fit(X, y == "Yes", family="binomial", pip_tol=0.03)
    np.testing.assert_array_equal(boolean_post.pip, post.pip)
