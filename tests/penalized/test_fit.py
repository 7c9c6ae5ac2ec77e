"""The public interface of `fit_penalized`, `fit_penalized_many` and `PenalizedFit`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jspikeslab as jss
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.penalized import high_dimensional, pilot, pipeline
from jspikeslab.penalized.em import StoppingRule
from jspikeslab.penalized.fit import fit_penalized, fit_penalized_many
from jspikeslab.penalized.model import VARIANCE_FLOOR
from jspikeslab.penalized.result import CovariateDistribution
from scripts.reproduce_penalized import (
    BETA,
    COVARIANCE,
    ORACLE,
    PAPER_METHODS,
    SUPPORT,
    compute_asymptotics_table,
    compute_coverage,
    simulate_paper_design,
)


@pytest.fixture
def incomplete_data():
    Xs, ys = simulate_paper_design(60, 1.0, 1)
    return Xs[0], ys[0]


@pytest.fixture
def high_dimensional_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(72, 300))
    return X, 2 * X[:, 0] - X[:, 1] + 0.5 * rng.normal(size=72)


def compute_residual_std(X, y):
    """Return the maximum likelihood sigma of the least-squares fit with an intercept."""
    design = np.column_stack([np.ones(len(X)), X])
    return np.std(y - design @ np.linalg.lstsq(design, y)[0])


@pytest.mark.slow
@pytest.mark.parametrize("method", PAPER_METHODS)
def test_fit_is_equivariant_to_units_and_column_order(incomplete_data, method):
    (X, y), options = incomplete_data, PAPER_METHODS[method]
    scale = np.geomspace(1e-6, 1e6, 8)
    fit = jss.fit_penalized(X, y, **options)
    rescaled = fit_penalized((X + 1e3) * scale, 1e-6 * y + 1, **options)
    assert fit.converged and fit.selected[SUPPORT].all() and not fit.selected.all()
    np.testing.assert_allclose(rescaled.coef * scale / 1e-6, fit.coef, rtol=1e-5)
    np.testing.assert_allclose(rescaled.se * scale / 1e-6, fit.se, rtol=1e-5)
    prediction = (rescaled.predict((X + 1e3) * scale) - 1) / 1e-6
    np.testing.assert_allclose(prediction, fit.predict(X), rtol=1e-4)
    permuted = fit_penalized(X[:, ::-1], y, **options)
    np.testing.assert_allclose(permuted.coef[::-1], fit.coef, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["icq", "re"])
def test_batch_matches_single_fits_and_reports_failures(tuning):
    Xs, ys = simulate_paper_design(60, 1.0, 16)
    ys[3] = 7.0
    with pytest.warns(UserWarning, match="1 of 16 data sets failed"):
        fits = fit_penalized_many(Xs, ys, tuning=tuning, seed=5)
    assert "constant" in fits[3].reason
    for index in (0, 4, 15):
        actual = fits[index]
        expected = fit_penalized(Xs[index], ys[index], tuning=tuning, seed=5 + index)
        np.testing.assert_allclose(
            [actual.coef, actual.se], [expected.coef, expected.se], atol=1e-7
        )
        assert actual.lam == pytest.approx(expected.lam)


def test_batch_arguments_are_validated(incomplete_data):
    X, y = incomplete_data
    assert fit_penalized_many([], []) == []
    with pytest.raises(ValueError, match="penalty"):
        fit_penalized_many([], [], "lasso")
    with pytest.raises(ValueError, match="2 matrices, 1 responses"):
        fit_penalized_many([X, X], [y])
    with pytest.raises(ValueError, match=r"ys must be a \(batch, n\) array"):
        fit_penalized_many(X, y)


@pytest.mark.slow
def test_corrected_intervals_have_nominal_coverage_and_sandwich_intervals_undercover():
    Xs, ys = simulate_paper_design(60, 1.0, 400, seed=1)
    mcse = np.sqrt(0.95 * 0.05 / (len(ys) * len(SUPPORT)))
    corrected = fit_penalized_many(Xs, ys)
    sandwich = fit_penalized_many(Xs, ys, se="sandwich", **ORACLE["Oracle"])
    assert compute_coverage(corrected).mean() == pytest.approx(0.95, abs=3 * mcse)
    assert compute_coverage(sandwich).mean() < 0.95 - 2.4 * mcse


@pytest.mark.slow
def test_both_penalties_converge_to_the_oracle():
    table = compute_asymptotics_table(replicates=60, sizes=(60, 2000), tunings=["icq"])
    for penalty in ("scad", "alasso"):
        small_n, large_n = table.loc[penalty, "icq", 60], table.loc[penalty, "icq", 2000]
        assert small_n["true model"] < 0.8 < large_n["true model"]
        assert large_n["|se / oracle's - 1|"] < 0.01 < small_n["|se / oracle's - 1|"]


@pytest.mark.slow
def test_random_effects_tuning_bounds_n_lambda_of_the_adaptive_lasso_by_p_over_s():
    for n in (60, 2000):
        Xs, ys = simulate_paper_design(n, 1.0, 13)
        lambdas = np.array([fit.lam for fit in fit_penalized_many(Xs, ys, "alasso", "re")])
        assert (n * lambdas < len(BETA) / len(SUPPORT)).all()


@pytest.mark.slow
def test_likelihood_tuning_selects_fewer_false_variables_than_icq():
    Xs, ys = simulate_paper_design(40, 1.0, 13)
    Xs[..., :2] = np.random.default_rng(0).normal(size=(13, 40, 2))
    Xs[:, 16:, 0] = Xs[:, 0, 1] = np.nan
    ys = 2 * Xs[..., 4] + np.random.default_rng(1).normal(size=ys.shape)
    default, icq = fit_penalized_many(Xs, ys), fit_penalized_many(Xs, ys, tuning="icq")
    assert {fit.tuning for fit in default} == {"likelihood"}
    assert {fit.tuning for fit in icq} == {"icq"}
    default_sizes, icq_sizes = ([fit.selected.sum() for fit in fits] for fits in (default, icq))
    assert sum(default_sizes) < sum(icq_sizes) - len(Xs)


@pytest.mark.slow
def test_icq_minimises_an_explicit_implementation_of_the_criterion():
    rng = np.random.default_rng(7)
    X = rng.normal(size=(60, 8))
    y = X @ BETA + rng.normal(size=60)
    X[:32, 0] = X[40, 1] = np.nan

    def get_joint_normal(fit):
        """Return the mean and covariance of (x, y)."""
        order, model = np.argsort(fit.covariates.columns), fit.covariates
        covariance = (model.correlation * np.outer(model.sd, model.sd))[np.ix_(order, order)]
        mixing = np.vstack([np.eye(8), fit.coef])
        mean = mixing @ model.mean[order] + np.eye(9)[8] * fit.intercept
        return mean, mixing @ covariance @ mixing.T + np.diag(np.eye(9)[8] * fit.sigma**2)

    mean, covariance = get_joint_normal(fit_penalized(X, y, lam=0))
    rows, conditional_covariance = np.column_stack([X, y]), np.zeros((9, 9))
    precision = np.linalg.inv(covariance)
    for row in rows:
        mask = np.isnan(row)
        inverse = np.linalg.inv(precision[np.ix_(mask, mask)])
        row[mask] = mean[mask] - inverse @ precision[mask] @ np.nan_to_num(row - mean)
        conditional_covariance[np.ix_(mask, mask)] += inverse

    def compute_icq(fit):
        mean, covariance = get_joint_normal(fit)
        scatter = (rows - mean).T @ (rows - mean) + conditional_covariance
        deviance = 60 * np.linalg.slogdet(covariance)[1] + np.trace(
            np.linalg.solve(covariance, scatter)
        )
        return deviance + np.log(60) * fit.selected.sum()

    fit, default = fit_penalized(X, y, tuning="icq"), fit_penalized(X, y)
    path_icq = [compute_icq(fit_penalized(X, y, lam=lam)) for lam in np.geomspace(0.04, 2, 12)]
    assert compute_icq(fit) < min(path_icq) + 0.1 < compute_icq(default) - 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column_count", "options"),
    [
        (300, {}),
        (300, {"always": [7]}),
        (40, {}),
        (40, {"tuning": "icq"}),
        (40, {"tuning": "re"}),
        (8, {}),
    ],
)
def test_tuned_lambda_reproduces_the_fit(high_dimensional_data, column_count, options):
    X, y = high_dimensional_data
    X = X[:, :column_count]
    fit = fit_penalized(X, y, **options)
    refit = fit_penalized(X, y, lam=fit.lam, always=options.get("always"))
    assert fit.selected[:2].all()
    np.testing.assert_allclose([refit.coef, refit.se], [fit.coef, fit.se], atol=1e-7)
    assert refit.sigma == pytest.approx(fit.sigma)


@pytest.mark.slow
def test_criterion_seed_always_and_auxiliary_have_their_documented_effects(incomplete_data):
    X, y = incomplete_data
    y = y + 0.35 * X[:, 7]
    assert fit_penalized(X, y, criterion="aic").lam < fit_penalized(X, y, criterion="ebic").lam
    first, repeated, reseeded = (fit_penalized(X, y, tuning="re", seed=s).lam for s in (0, 0, 1))
    assert first == repeated
    max_log_lambda_std = 0.05  # over seeds, as test_random_effects.py checks
    assert 0 < abs(np.log(reseeded / first)) < 4.5 * np.sqrt(2) * max_log_lambda_std
    forced = fit_penalized(X, y, lam=1e3, always=["x3", 0])
    assert np.flatnonzero(forced.selected).tolist() == [0, 3]
    with_auxiliary = fit_penalized(X, y, lam=0, auxiliary=[1, 2, 4, 5, 6, 7])
    np.testing.assert_allclose(with_auxiliary.coef, forced.coef, atol=1e-6)


@pytest.mark.slow
def test_mnar_model_removes_the_bias_of_the_mar_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    y = x + rng.normal(size=1500)
    mean = x.mean()
    x[rng.random(1500) < expit(2 * x - 1)] = np.nan
    mar, mnar = (
        fit_penalized(x, y, lam=0, missing=mechanism, num_draws=8) for mechanism in ("mar", "mnar")
    )
    assert mar.covariates.mean[0] - mean < -0.2
    assert abs(mnar.covariates.mean[0] - mean) < 0.1
    assert abs(mnar.intercept) < 0.1 < 0.2 < mar.intercept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": "lasso"}, "Did you mean 'alasso'"),
        ({"tuning": "cv"}, "tuning must be one of .* got 'cv'"),
        ({"missing": "mcar"}, "missing must be one of .* got 'mcar'"),
        ({"se": True}, "se must be one of .* got True"),
        ({"lam": -1}, "lam must be .* got -1"),
        ({"lam": 0.1, "tuning": "re"}, "lam is mutually exclusive .* got lam=0.1, tuning='re'"),
        ({"criterion": "aic", "tuning": "re"}, "mutually exclusive, got criterion='aic'"),
        ({"num_draws": 0}, "num_draws must be .* got 0"),
        ({"seed": 0.5}, "seed must be .* got 0.5"),
        ({"auxiliary": [9]}, "auxiliary .*9"),
        ({"auxiliary": [1], "always": [1]}, "always and auxiliary must be disjoint, got 'x1'"),
    ],
)
def test_invalid_keywords_raise(incomplete_data, options, message):
    with pytest.raises(ValueError, match=message):
        fit_penalized(*incomplete_data, **options)


def test_invalid_data_raise_before_fitting(incomplete_data, high_dimensional_data):
    X, y = incomplete_data
    with pytest.raises(ValueError, match=r"'x8'.* no observed value"):
        fit_penalized(np.column_stack([X, np.full(60, np.nan)]), y)
    with pytest.raises(ValueError, match=r"class|constant"):
        fit_penalized(X, np.ones(60), family="binomial")
    with pytest.raises(ValueError, match=r"\b3\b"):
        fit_penalized(X, list("abc") * 20, family="binomial")
    with pytest.raises(ValueError, match="'x8' is collinear"):
        fit_penalized(np.column_stack([X, X[:, 2] - X[:, 3]]), y)
    with pytest.raises(ValueError, match=r"'x8' is observed in 17 rows, and p = 9 requires 18"):
        fit_penalized(np.column_stack([X, np.where(np.arange(60) < 17, y**2, np.nan)]), y)
    with pytest.raises(ValueError, match="'x0' and 'x1' are never observed in the same row"):
        fit_penalized(np.where(np.eye(2)[np.arange(60) % 2], np.nan, X[:, 2:4]), y)
    with pytest.raises(ValueError, match="smaller num_draws"):
        fit_penalized(np.tile(X, (4, 1)), np.tile(y > 0, 4), family="binomial", num_draws=10**5)
    X, y = high_dimensional_data
    with pytest.raises(ValueError, match=r"adaptive lasso.*p = 300 .* n = 72.*'scad'"):
        fit_penalized(X, y, "alasso")
    with pytest.raises(ValueError, match=r"tuning='re'.*too many"):
        fit_penalized(X, y, tuning="re")
    X[0, 0] = np.nan
    with pytest.raises(ValueError, match=r"missing values.*jss\.fit"):
        fit_penalized(X, y)
    with pytest.raises(ValueError, match="at most 4000 coefficients"):
        fit_penalized(
            np.where(np.eye(400, 100), np.nan, np.sin(np.arange(4e4) ** 2).reshape(400, 100)),
            np.arange(400),
        )


@pytest.mark.slow
def test_exact_fits_found_during_fitting_raise(incomplete_data, high_dimensional_data):
    X, y = incomplete_data
    with pytest.raises(ValueError, match="'x1' is collinear"):
        fit_penalized(np.column_stack([X[:, 0], X[:, 2] + 0 * X[:, 1], X[:, 2:]]), y)
    X, y = high_dimensional_data
    with pytest.raises(ValueError, match="lam=1e-09 is too small"):
        fit_penalized(X[:12], y[:12], lam=1e-9)


@pytest.mark.slow
def test_missing_responses_and_constant_columns_are_dropped(incomplete_data):
    X, y = incomplete_data
    expected = fit_penalized(X[2:], y[2:])
    fit = fit_penalized(np.column_stack([X, np.full(60, 7.0)]), [np.nan, np.nan, *y[2:]])
    assert (fit.n, fit.rows_dropped) == (58, 2)
    np.testing.assert_allclose(fit.coef, [*expected.coef, 0], atol=1e-9)
    assert fit.summary().missing.tolist() == [*np.isnan(X[2:]).sum(axis=0), 0]
    assert "x4" in repr(fit) and "x8" not in repr(fit)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The likelihood has no clear maximum")
@pytest.mark.parametrize("has_ridge", [False, True])
def test_near_duplicate_column_is_imputed_with_its_residual_variance(
    incomplete_data, has_ridge, monkeypatch
):
    monkeypatch.setattr(pilot, "_has_no_maximum", lambda _: has_ridge)
    X, y = incomplete_data
    noise = 0.02 * np.random.default_rng(0).normal(size=60)
    X[:, 0] = np.where(np.isnan(X[:, 0]), np.nan, X[:, 2] + noise)
    fit = fit_penalized(X, y, lam=0)
    is_complete = ~np.isnan(X).any(axis=1)
    rows = X[is_complete]
    change = fit.predict(np.where(np.arange(8) == 0, np.nan, rows)) - fit.predict(rows)
    imputation_std = np.std(change / fit.coef[0])
    # Least squares on these rows is the optimum, and the true relation has the realised noise.
    min_std, true_std = compute_residual_std(rows[:, 1:], rows[:, 0]), noise[is_complete].std()
    assert fit.converged and min_std <= imputation_std <= true_std


@pytest.mark.slow
def test_linear_combination_of_always_columns_is_not_identified(high_dimensional_data):
    X, y = high_dimensional_data
    X[:, 9] = X[:, 7] - X[:, 8]
    with pytest.warns(UserWarning, match="'x9' is not identified"):
        fit = fit_penalized(X, y, always=[7, 8])
    assert np.flatnonzero(np.isnan(fit.coef_interval()[:, 0])).tolist() == [9]


@pytest.mark.slow
def test_rows_without_covariates_contribute_to_the_distribution_of_y():
    x = np.array([*np.sin(np.arange(20)), np.nan, np.nan])
    y = np.array([*(2 * x[:20] + np.cos(7 * np.arange(20))), 3.0, 2.0])
    # With one covariate the likelihood factorises into that of y and that of x given y.
    slope, intercept = np.polyfit(y[:20], x[:20], 1)
    variance = np.var(x[:20] - slope * y[:20]) + slope**2 * y.var()
    fit = fit_penalized(x, y, lam=0)
    assert fit.coef[0] == pytest.approx(slope * y.var() / variance)
    assert fit.covariates.mean[0] == pytest.approx(intercept + slope * y.mean())
    assert fit.predict([np.nan])[0] == pytest.approx(y.mean())


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 1e-4])
def test_nearly_noise_free_response_is_recovered(incomplete_data, noise, recwarn):
    X, y = incomplete_data
    y = np.nan_to_num(X, nan=0.3) @ BETA + noise * np.cos(np.arange(60) ** 2) * np.sqrt(2)
    fit = fit_penalized(X, y)
    np.testing.assert_allclose(fit.coef, BETA, atol=1e-4)
    assert fit.converged and np.isfinite(fit.se).all()
    # As sigma tends to 0, only the complete rows are informative about it.
    is_complete = ~np.isnan(X).any(axis=1)
    expected_sigma = compute_residual_std(X[is_complete][:, fit.selected], y[is_complete])
    min_sigma = np.sqrt(VARIANCE_FLOOR) * y.std()
    assert fit.sigma == pytest.approx(max(expected_sigma, min_sigma), rel=1e-3)
    messages = [str(warning.message) for warning in recwarn]
    assert sum("exact function of 'x0', 'x1', 'x4'" in text for text in messages) == (noise == 0)


@pytest.mark.slow
def test_nonconvergence_issues_a_convergence_warning(incomplete_data, monkeypatch):
    for module in (pilot, pipeline):
        monkeypatch.setattr(module, "FINAL_STOPPING_RULE", StoppingRule(1e-8, 3))
    with pytest.warns(Warning) as records:
        assert not fit_penalized(*incomplete_data).converged
    assert jss.ConvergenceWarning in [record.category for record in records]


@pytest.mark.slow
def test_separated_classes_give_finite_estimates_and_standard_errors():
    X = np.random.default_rng(0).normal(size=(200, 7))
    with pytest.warns(UserWarning, match="separated, mainly by 'x2'\\)"):
        fit = fit_penalized(X, np.where(X[:, 2] > 0, "yes", "no"), family="binomial")
    assert np.flatnonzero(fit.selected).tolist() == [2]
    assert 3 < fit.coef[2] / fit.se[2] < 10
    assert fit.labels == ("no", "yes")
    assert np.mean((fit.predict(X) > 0.5) == (X[:, 2] > 0)) > 0.95


@pytest.mark.slow
def test_duplicate_columns_give_the_least_squares_refit(high_dimensional_data):
    X, y = high_dimensional_data
    X[:, 2] = X[:, 0]
    least_squares = np.linalg.lstsq(np.column_stack([np.ones(72), X[:, :2]]), y)[0]
    for column_count in (300, 10):
        fit = fit_penalized(X[:, :column_count], y, criterion="ebic")
        assert np.flatnonzero(fit.selected).tolist() == [0, 1]
        np.testing.assert_allclose([fit.intercept, *fit.coef[:2]], least_squares, atol=1e-8)
    assert np.flatnonzero(fit_penalized(X, y, always=[7]).selected).tolist() == [0, 1, 7]


@pytest.mark.slow
def test_high_dimensional_fit_satisfies_the_kkt_conditions(high_dimensional_data):
    X, y = high_dimensional_data
    X, y, lam = (X - X.mean(axis=0)) / X.std(axis=0), y / y.std(), 0.03
    solver = high_dimensional._PathSolver(prepare_dataset(X, y), np.arange(300))
    point = high_dimensional._follow_path(solver, lam)
    gradient, is_active = (y - point.intercept - X @ point.beta) @ X / 72, point.beta != 0
    penalty_gradient = np.clip((3.7 * lam - abs(point.beta)) / 2.7, 0, lam) * np.sign(point.beta)
    np.testing.assert_array_equal(fit_penalized(X, y, lam=lam).selected, is_active)
    assert is_active.sum() > 20
    np.testing.assert_allclose(gradient[is_active], penalty_gradient[is_active], atol=1e-8)
    assert abs(gradient[~is_active]).max() <= lam * (1 + 1e-6)


@pytest.mark.slow
def test_predict_integrates_out_missing_values(incomplete_data):
    covariates = CovariateDistribution(np.arange(8), np.arange(8.0), np.full(8, 2.0), COVARIANCE)
    fit = fit_penalized(*incomplete_data)
    fit = replace(fit, covariates=covariates, coef=BETA / 4, intercept=-2.0)
    row = covariates.mean + np.array([np.nan, np.nan, 1.0, 0, 0, 0, 0, 0])
    # The columns form a Markov chain, so the first two can be drawn backwards from the third.
    noise = 2 * np.sqrt(0.75) * np.random.default_rng(0).normal(size=(2, 400_000))
    x1_deviation = 0.5 + noise[0]
    x0_deviation = 0.5 * x1_deviation + noise[1]
    predictor = -2 + (3 * x0_deviation + 1.5 * (1 + x1_deviation) + 2 * 4) / 4
    for family, draws in (("gaussian", predictor), ("binomial", expit(predictor))):
        mcse = draws.std() / np.sqrt(len(draws))
        actual = replace(fit, family=family).predict(row)[0]
        assert actual == pytest.approx(draws.mean(), abs=4.5 * mcse)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "expected"),
    [
        ("ozone_la.csv", "gaussian", {"temp_el_monte", "humidity"}),
        ("nhanes.csv", "gaussian", {"age", "alc[>=1]"}),
        ("pima_train.csv", "binomial", {"glu", "age"}),
        ("leukemia.csv.gz", "binomial", set()),
    ],
)
def test_known_predictors_are_selected_in_real_data(shared_data, name, family, expected):
    table = pd.read_csv(shared_data / name)
    X, y = table.iloc[:, 1:], table.iloc[:, 0]
    fit = fit_penalized(X, y, family=family)
    summary = fit.summary()
    assert fit.converged and np.isfinite(summary.astype(float)).all(axis=None)
    assert expected < set(summary.index[summary.selected])
    target = y if family == "gaussian" else y == fit.labels[1]
    assert np.mean((target - fit.predict(X.iloc[:, ::-1])) ** 2) < 0.85 * target.var()
