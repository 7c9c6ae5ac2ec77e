"""The scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jspikeslab as jss
from jspikeslab.sklearn import SpikeSlabClassifier, SpikeSlabRegressor

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def regression_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 10))
    return X, 2 * X[:, 0] - X[:, 1] + rng.normal(size=100)


@parametrize_with_checks([SpikeSlabRegressor(pip_tol=0.1), SpikeSlabClassifier(pip_tol=0.1)])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_regressor_matches_fit_after_pickling(regression_data):
    X, y = regression_data
    weights = np.resize([1.0, 3.0], 100)
    model = SpikeSlabRegressor(expected_size=3, always=[4], pip_tol=0.05, random_state=7)
    model = pickle.loads(pickle.dumps(model.fit(X, y, weights=weights)))
    post = jss.fit(X, y, expected_size=3, always=[4], weights=weights, pip_tol=0.05, seed=7)
    np.testing.assert_array_equal(model.pip_, post.pip)
    np.testing.assert_allclose(model.predict(X), X @ model.coef_ + model.intercept_)
    np.testing.assert_array_equal(
        model.predict_interval(X, 0.5, weights=weights),
        post.predict_interval(X, 0.5, weights=weights),
    )


def test_preset_is_selected_by_name():
    X, y, *_ = jss.simulate.dataset(100, 200, beta=[2, -1])
    prior = SpikeSlabRegressor("castillo", pip_tol=0.1).fit(X, y).posterior_.prior
    assert repr(prior) == repr(jss.presets.castillo(100, 200))


def test_grid_search_over_pipeline_rejects_prior_with_negligible_expected_size(regression_data):
    pipeline = make_pipeline(StandardScaler(), SpikeSlabRegressor(pip_tol=0.05))
    grid = {"spikeslabregressor__expected_size": [1e-30, 2.0]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(*regression_data)
    assert search.best_index_ == 1 and search.best_score_ > 0.7


def test_selection_by_pip_is_scale_invariant(regression_data):
    X, y = regression_data
    selector = SelectFromModel(SpikeSlabRegressor(), importance_getter="pip_", threshold=0.5)
    make_pipeline(selector, LinearRegression()).fit(X * 10.0 ** -np.arange(10), y)
    assert selector.get_support(indices=True).tolist() == [0, 1]
    assert SelectFromModel(SpikeSlabRegressor()).fit(X, y).get_support()[:2].all()


def test_frame_factors_are_preserved(regression_data):
    X, y = regression_data
    frame = pd.DataFrame({"site": np.resize(list("abc"), 100), "u": X[:, 0], "v": X[:, 5]})
    model = SpikeSlabRegressor().fit(frame, y + 3 * (frame["site"] == "c"))
    assert model.posterior_.names == ["site[b]", "site[c]", "u", "v"]
    assert (model.feature_importances_ > 0.5).tolist() == [True, True, False]
    np.testing.assert_allclose(model.predict(frame[2:3]), model.predict(frame)[2:3])


def test_frame_supports_degenerate_columns_and_missing_response(regression_data):
    X, y = regression_data
    frame = pd.DataFrame(
        {"u": X[:, 0], "duplicate": X[:, 0], "shifted": X[:, 1] + 1e9, "constant": 7}
    )
    frame = frame.assign(flag=X[:, 2] > 0, count=pd.array(np.resize([0, 1, 2], 100), "Int8"))
    model = SpikeSlabRegressor().fit(frame, np.where(np.arange(100) < 3, np.nan, y))
    np.testing.assert_allclose(model.pip_[:3], [0.5, 0.5, 1], atol=4 * model.pip_tol)
    assert model.pip_[3] == model.coef_[3] == 0 and model.posterior_.rows_dropped == 3
    assert model.score(frame, y) > 0.7
    with pytest.raises(ValueError, match="'shifted' of X is infinite in row 0"):
        model.predict(frame.assign(shifted=np.inf))


def test_separating_column_gives_finite_probabilities(regression_data):
    X, _ = regression_data
    model = SpikeSlabClassifier(pip_tol=0.1).fit(X, X[:, 3] > 0)
    assert model.pip_[3] > 0.99 and model.score(X, X[:, 3] > 0) > 0.97
    assert np.isfinite(model.predict_proba(1e6 * X)).all()


def test_classifier_coefficients_are_log_odds_of_second_class(regression_data):
    X, y = regression_data
    labels = np.where(y > 0, "high", "low")
    model = SpikeSlabClassifier(pip_tol=0.1).fit(X, labels)
    assert model.classes_.tolist() == ["high", "low"] and model.coef_[0, 0] < -1
    assert model.score(X, labels) > 0.8


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"prior": "castilo"}, "castillo"), ({"prior": "castillo", "expected_size": 2}, "default")],
)
def test_invalid_parameter_raises_value_error(parameters, message, regression_data):
    with pytest.raises(ValueError, match=message):
        SpikeSlabRegressor(**parameters).fit(*regression_data)
