"""Penalised fits against explicit observed-data likelihoods, which are maximised without EM."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize
from scipy.special import expit

from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.families.registry import get_family
from jspikeslab.penalized.completion import compute_completion
from jspikeslab.penalized.fit import fit_penalized
from jspikeslab.penalized.likelihood import compute_log_likelihood, compute_q_function
from jspikeslab.penalized.model import INTERCEPT_RIDGE, RIDGE, Params
from jspikeslab.penalized.penalties import build_scad_penalty
from jspikeslab.penalized.pilot import PilotFit, fit_pilots
from jspikeslab.penalized.problem import build_problem
from jspikeslab.penalized.sandwich import compute_louis_information

ROW_COUNT = 60
# Indices into theta, the parameter vector of the linear model.
SLOPE_INDICES = np.arange(18, 26)
LOG_VARIANCE_INDICES = np.array([7, 16, 26])


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def standardize_columns(X):
    return (X - np.nanmean(X, axis=0)) / np.nanstd(X, axis=0)


def compute_scad_derivative(magnitude, lam):
    return np.where(magnitude <= lam, lam, np.maximum(3.7 * lam - magnitude, 0) / 2.7)


def fit_pilot(X, y, family="gaussian", mnar=False, num_draws=64):
    dataset = prepare_dataset(X, y, family=get_family(family))
    problem = build_problem(dataset, np.arange(dataset.p), np.empty(0, int), mnar)
    return fit_pilots([problem], [0], num_draws)[0]


def flatten_params(layout, params):
    """Return theta: for each node its coefficients, and then a linear node's log variance."""
    segments = []
    for node, is_parent in enumerate(layout.parent_mask):
        segments.append(params.coef[node, is_parent])
        if node in layout.linear_nodes:
            segments.append([np.log(params.variance[node])])
    return np.concatenate(segments)


def flatten_path(layout, path):
    return [flatten_params(layout, Params(*params)) for params in zip(*path, strict=True)]


def build_scaled_path(pilot, scales):
    """Return a path of the pilot estimate shrunk by each of `scales`, and its thetas."""
    (coef, variance), scales = pilot.params, np.array(scales)[:, None]
    path = Params(coef * scales[..., None], variance**scales)
    return path, flatten_path(pilot.problem.layout, path)


def perturb_params(params):
    return Params(0.8 * params.coef, 1.3 * params.variance)


def find_maximizer(compute_value_and_gradient, initial_theta):
    def compute_loss(theta):
        value, gradient = compute_value_and_gradient(theta)
        return -float(value), -np.asarray(gradient)

    options = {"gtol": 1e-8}
    return optimize.minimize(
        compute_loss, initial_theta, jac=True, method="BFGS", options=options
    ).x


@cache
def make_linear_data():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(ROW_COUNT, 8)) + rng.normal(size=(ROW_COUNT, 1))
    y = X @ [1.0, 0, 0, 0.3, 0, 0, 0.6, 1.5] + rng.normal(size=ROW_COUNT)
    X[:, 6:][rng.random((ROW_COUNT, 2)) < expit(X[:, :2] - 1.5)] = np.nan
    assert np.isnan(X[:, 6:]).all(axis=1).any()
    return standardize_columns(X), standardize_columns(y)


def compute_row_log_densities(theta):
    """Marginalise the missing entries of (x6, x7, y), which is normal given the other columns."""
    X, y = make_linear_data()
    regressors = np.column_stack([np.ones(ROW_COUNT), X[:, :6]])
    outcomes = np.column_stack([X[:, 6:], y])
    outcome_coef = jnp.array([[0, 0, 0], [theta[15], 0, 0], [theta[24], theta[25], 0]])
    mixing = jnp.eye(3) + outcome_coef + outcome_coef @ outcome_coef
    mean = regressors @ jnp.stack([theta[:7], theta[8:15], theta[17:24]]).T @ mixing.T
    covariance = mixing * jnp.exp(theta[LOG_VARIANCE_INDICES]) @ mixing.T
    is_observed = ~np.isnan(outcomes)
    marginal = jnp.where(is_observed[:, :, None] & is_observed[:, None], covariance, np.eye(3))
    residual = jnp.where(is_observed, np.nan_to_num(outcomes) - mean, 0.0)
    return jax.scipy.stats.multivariate_normal.logpdf(residual, jnp.zeros(3), marginal)


def compute_linear_log_likelihood(theta):
    return compute_row_log_densities(theta).sum()


compute_value_and_gradient = jax.jit(jax.value_and_grad(compute_linear_log_likelihood))
compute_hessian = jax.jit(jax.hessian(compute_linear_log_likelihood))
compute_row_scores = jax.jit(jax.jacfwd(compute_row_log_densities))


@cache
def find_linear_mle():
    return find_maximizer(compute_value_and_gradient, np.zeros(27))


def compute_profile_theta(fit):
    """Return theta with the response parameters of `fit`, maximised over the covariates' ones."""
    response = np.array([fit.intercept, *fit.coef, 2 * np.log(fit.sigma)])

    def compute_profile(nuisance):
        value, gradient = compute_value_and_gradient(np.concatenate([nuisance, response]))
        return value, gradient[:17]

    return np.concatenate([find_maximizer(compute_profile, find_linear_mle()[:17]), response])


@pytest.mark.slow
@pytest.mark.parametrize("copy_count", [1, 5])  # with 5, the rows of each pattern are compressed
def test_linear_em_matches_direct_maximisation(copy_count):
    X, y = (np.repeat(array, copy_count, axis=0) for array in make_linear_data())
    fit, theta = fit_penalized(X, y, lam=0), find_linear_mle()
    np.testing.assert_allclose([fit.intercept, *fit.coef], theta[17:26], atol=1e-6)
    assert fit.sigma == pytest.approx(np.exp(theta[26] / 2), rel=1e-6)


@pytest.mark.slow
def test_linear_louis_matrix_matches_the_hessian_away_from_the_maximum():
    pilot = fit_pilot(*make_linear_data())
    problem, params = pilot.problem, perturb_params(pilot.params)
    completion = compute_completion(problem, params, None)
    actual = compute_louis_information(
        problem, params, completion, np.ones(8, bool), pilot.prior_precision
    )
    theta = flatten_params(problem.layout, params)
    np.testing.assert_allclose(actual.matrix, -compute_hessian(theta), atol=1e-8)
    np.testing.assert_allclose(actual.scores, compute_row_scores(theta), atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("penalty", "lam"), [("scad", 0.22), ("alasso", 0.05)])
def test_penalised_fit_is_stationary_and_has_sandwich_standard_errors(penalty, lam):
    fit, n = fit_penalized(*make_linear_data(), penalty, lam=lam, se="sandwich"), ROW_COUNT
    theta, mle = compute_profile_theta(fit), find_linear_mle()
    if penalty == "scad":
        scale = np.exp(mle[26] / 2) * np.sqrt(n / (n - 9))
        magnitude = abs(fit.coef) / scale
        derivative = compute_scad_derivative(magnitude, lam) / scale
        curvature = -1 / 2.7 / scale**2 * ((lam < magnitude) & (magnitude < 3.7 * lam))
        assert curvature.any()
    else:
        derivative, curvature = lam / abs(mle[SLOPE_INDICES]), np.zeros(8)
    gradient, is_active = np.asarray(compute_value_and_gradient(theta)[1]) / n, fit.selected
    assert 0 < is_active.sum() < 8
    np.testing.assert_allclose(
        gradient[SLOPE_INDICES][is_active], (derivative * np.sign(fit.coef))[is_active], atol=1e-5
    )
    np.testing.assert_allclose(gradient[[17, 26]], 0, atol=1e-5)
    assert (abs(gradient[SLOPE_INDICES]) < derivative)[~is_active].all()

    information = -np.array(compute_hessian(theta)) / n
    information[SLOPE_INDICES, SLOPE_INDICES] += curvature
    free_indices = np.delete(np.arange(27), SLOPE_INDICES[~is_active])
    scores = compute_row_scores(theta)[:, free_indices]
    inverse = np.linalg.inv(information[np.ix_(free_indices, free_indices)])
    variance = np.diag(inverse @ (scores.T @ scores / n) @ inverse) / n
    expected_se = variance[np.isin(free_indices, SLOPE_INDICES)] ** 0.5
    np.testing.assert_allclose(fit.se[is_active], expected_se, rtol=1e-4)


@pytest.mark.slow
def test_q_function_has_the_likelihood_gradient_at_its_expansion_point():
    pilot = fit_pilot(*make_linear_data())
    params = perturb_params(pilot.params)
    perturbed_pilot = PilotFit(pilot.problem, pilot.task._replace(initial_params=params), True)
    scales = np.array([1 - 1e-5, 1 + 1e-5])
    path = Params(params.coef * scales[:, None, None], params.variance * scales[:, None])
    thetas = flatten_path(pilot.problem.layout, path)
    expected = np.diff([compute_value_and_gradient(theta)[0] for theta in thetas])
    np.testing.assert_allclose(np.diff(compute_q_function(perturbed_pilot, path)), expected, 1e-6)


@pytest.mark.slow
def test_log_likelihood_along_a_path_matches_the_observed_data_likelihood():
    pilot = fit_pilot(*make_linear_data())
    path, thetas = build_scaled_path(pilot, [1.0, 0.7, 0.2])
    expected = [compute_value_and_gradient(theta)[0] for theta in thetas]
    np.testing.assert_allclose(np.diff(compute_log_likelihood(pilot, path)), np.diff(expected))


@pytest.mark.slow
def test_standard_errors_of_complete_data_match_least_squares():
    X, y = make_linear_data()
    X = np.nan_to_num(X)
    design = np.column_stack([np.ones(ROW_COUNT), X])
    pseudoinverse = np.linalg.pinv(design)
    residual, leverage = y - design @ pseudoinverse @ y, np.diag(design @ pseudoinverse)
    hc0_variance = pseudoinverse**2 @ residual**2
    hc3_variance = pseudoinverse**2 @ (residual / (1 - leverage)) ** 2
    model_variance = (pseudoinverse**2).sum(axis=1) * np.mean(residual**2)
    fit = fit_penalized(X, y, lam=0)
    np.testing.assert_allclose(fit.coef, (pseudoinverse @ y)[1:], atol=1e-9)
    np.testing.assert_allclose(fit.se**2, np.maximum(hc3_variance, model_variance)[1:], rtol=1e-6)
    np.testing.assert_allclose(fit_penalized(X, y, lam=0, se="sandwich").se ** 2, hc0_variance[1:])


@cache
def make_mixed_data():
    """Return a complete column, an incomplete one, an incomplete factor and a binary response."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=90)
    z = 0.5 * x + rng.normal(size=90)
    level = np.digitize(0.4 * z + rng.normal(size=90), [-0.5, 0.5])
    y = rng.random(90) < expit(0.5 * x + z - (level == 2))
    z[rng.random(90) < 0.7 * expit(z - 1.5)] = np.nan
    site = np.where(rng.random(90) < 0.15, None, np.array(list("abc"))[level])
    return {"x": x, "z": z, "site": site}, y


def compute_mixed_objective(theta):
    """Sum over the levels of the factor, and integrate over z by Gauss-Hermite quadrature."""
    table, y = make_mixed_data()
    x, z, site = standardize_columns(table["x"]), standardize_columns(table["z"]), table["site"]
    is_z_missing, is_site_missing = np.isnan(z), ~np.isin(site, list("abc"))
    frequencies = np.array([np.mean(site[~is_site_missing] == name) for name in "bc"])
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    mean, std = (theta[0] + theta[1] * x)[:, None], jnp.exp(theta[2] / 2)
    z_points = jnp.where(is_z_missing[:, None], mean + std * nodes, np.nan_to_num(z)[:, None])
    mass = jnp.where(is_z_missing[:, None], 1.0, jax.scipy.stats.norm.pdf(z_points, mean, std))
    mass = (mass * weights / weights.sum())[:, None]
    mass = mass * (is_site_missing[:, None] | (site[:, None] == np.array(list("abc"))))[..., None]
    is_b, is_c = np.eye(3)[1:, None, :, None]
    dummies = [
        (indicator - frequency) / np.sqrt(frequency * (1 - frequency))
        for indicator, frequency in zip((is_b, is_c), frequencies, strict=True)
    ]
    x_values, *binary_outcomes = (
        column[:, None, None] * 1.0 for column in (x, y, is_z_missing, is_site_missing)
    )
    row = jnp.stack(
        jnp.broadcast_arrays(1.0, x_values, z_points[:, None], *dummies, *binary_outcomes), -1
    )
    regressions = [(is_b, 1), (is_c, 1 - is_b), *((outcome, 1) for outcome in binary_outcomes)]
    offset, ridge_penalty = 3, 0.0
    for size, (outcome, at_risk) in enumerate(regressions, 3):
        coef = theta[offset : offset + size]
        signed_logit = (2 * outcome - 1) * (row[..., :size] @ coef)
        mass *= jax.nn.sigmoid(signed_logit * at_risk) * (2 - at_risk)
        if size != 5:  # the response has no prior
            ridge_penalty += (INTERCEPT_RIDGE * coef[0] ** 2 + RIDGE * coef[1:] @ coef[1:]) / 2
        offset += size
    return jnp.log(mass.sum(axis=(1, 2))).sum() - ridge_penalty


@pytest.mark.slow
def test_logistic_mnar_em_with_a_factor_matches_direct_maximisation():
    draw_count = 512
    tolerance = 5 / draw_count  # the Monte Carlo error of a stratified sample is O(1 / draw_count)
    pilot = fit_pilot(*make_mixed_data(), "binomial", mnar=True, num_draws=draw_count)
    problem, theta = pilot.problem, flatten_params(pilot.problem.layout, pilot.params)
    assert pilot.converged and not pilot.is_regularized
    evaluate_objective = jax.jit(jax.value_and_grad(compute_mixed_objective))
    # This likelihood is multimodal, so start in the basin of the mode that EM found.
    expected_theta = find_maximizer(evaluate_objective, 0.8 * theta)
    np.testing.assert_allclose(theta, expected_theta, atol=tolerance)

    path, path_thetas = build_scaled_path(pilot, [1.0, 0.8])
    expected_change = np.diff([evaluate_objective(point)[0] for point in path_thetas])
    actual_change = np.diff(compute_log_likelihood(pilot, path))
    np.testing.assert_allclose(actual_change, expected_change, rtol=tolerance)

    differences = [
        evaluate_objective(theta + step)[1] - evaluate_objective(theta - step)[1]
        for step in 1e-5 * np.eye(len(theta))
    ]
    hessian = np.array(differences) / 2e-5
    information = compute_louis_information(
        problem, pilot.params, pilot.completion, np.ones(4, bool), pilot.prior_precision
    ).matrix
    scale = np.sqrt(np.diag(information))
    np.testing.assert_allclose((information + hessian) / np.outer(scale, scale), 0, atol=tolerance)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(lam=st.floats(0.01, 5), scale=st.floats(0.1, 10), beta=st.floats(-30, 30))
def test_scad_penalty_is_the_integral_of_its_published_derivative(lam, scale, beta):
    magnitude, penalty = abs(beta) / scale, build_scad_penalty(lam, scale)
    knots = [min(magnitude, knot) for knot in (lam, 3.7 * lam)]
    integral, _ = integrate.quad(compute_scad_derivative, 0, magnitude, args=(lam,), points=knots)
    derivative = compute_scad_derivative(magnitude, lam) / scale
    assert penalty.compute_value(np.array(beta)) == pytest.approx(integral, abs=1e-9)
    assert penalty.compute_derivative(np.array(beta)) == pytest.approx(derivative, abs=1e-9)
