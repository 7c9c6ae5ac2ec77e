"""Estimators and functions as the methods of a study."""

import pickle
import warnings
from functools import partial

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jspikeslab as jss
from jspikeslab.study.fingerprints import compute_method_fingerprint
from jspikeslab.study.plan import Chunk
from tests.helpers.studies import DATA_SETTINGS, ENUMERATED_PRIOR, derive_fit_seed

pytestmark = pytest.mark.slow  # every study compiles its simulator and its metrics

PIP = np.array([1.0, 0.99, 0.6, 0.4, 0.0, 0.0])
RIVALS_SOURCE = """
from sklearn.linear_model import Lasso
lasso = Lasso(0.1)
def fit_marginal(X, y, seed, shrinkage=1.0):
    return shrinkage * X.T @ y / len(y)
"""


def make_study(method, replicates=3, prior=None, **fit):
    fit = dict(method=method, **fit)
    return jss.Study(replicates=replicates, data=DATA_SETTINGS, prior=prior, fit=fit, level=0.9)


def fit_least_squares(X, y, seed):
    return np.linalg.lstsq(X - X.mean(0), y)[0]


def make_scaled_method(factor):
    return lambda X, y, seed: factor * fit_least_squares(X, y, seed)


def compute_l2_error(data, coef):
    return np.linalg.norm((coef - data.beta) * data.X.std(0, dtype=float))


def test_rivals_are_scored_on_the_data_of_the_built_in_method(tmp_path):
    def fit_with_uncertainty(X, y, seed, level):
        coef = fit_least_squares(X, y, seed)
        X[:] = 0  # must not affect the scores
        return coef, PIP, coef[:, None] + level * np.array([-0.2, 0.2])

    methods = {"ours": "bayes", "lasso": Lasso(0.2, selection="random", tol=0.1)}
    study = make_study(methods | {"mine": fit_with_uncertainty}, prior=ENUMERATED_PRIOR)
    result = study.run(tmp_path)
    assert result.methods.tolist() == ["ours", "lasso", "mine"]
    table = result.table.set_index(["method", "replicate"])
    assert table.A2.notna().tolist() == [True] * 3 + [False] * 6
    for replicate in range(3):
        data, seed = study.simulate(0, replicate), derive_fit_seed(study, 0, replicate)
        X, y, is_signal = data.X.astype(float), data.y.astype(float), data.beta != 0
        coef = Lasso(0.2, selection="random", tol=0.1, random_state=seed).fit(X, y).coef_
        row = table.loc["lasso", replicate]
        assert row.l2_error == pytest.approx(compute_l2_error(data, coef), rel=1e-9)
        assert (row.model_size, row.power) == ((coef != 0).sum(), (coef[is_signal] != 0).mean())
        assert row[["coverage", "interval_width", "sigma_hat", "error"]].isna().all()
        coef, row = fit_least_squares(X, y, seed), table.loc["mine", replicate]
        assert row.l2_error == pytest.approx(compute_l2_error(data, coef), rel=1e-9)
        assert row.true_discoveries == is_signal[:3].sum() == 3 - row.false_discoveries
        assert row.coverage == np.mean(abs(coef - data.beta)[is_signal] <= 0.18)
        assert (row.interval_width, row.model_size) == pytest.approx((0.36, PIP.sum()))
    assert not hasattr(methods["lasso"], "coef_")


def test_wrapped_estimators_give_coefficients_in_the_units_of_X(tmp_path):
    pipeline = make_pipeline(StandardScaler(), LinearRegression())
    methods = [fit_least_squares, pipeline, GridSearchCV(Ridge(), {"alpha": [1e-9]}, cv=2)]
    table = make_study(methods, replicates=1).run(tmp_path).table
    assert table.method.tolist() == ["fit_least_squares", "Pipeline", "GridSearchCV"]
    np.testing.assert_allclose(table.l2_error, table.l2_error[0], rtol=1e-6)


def test_select_applies_to_the_pips_of_a_function(tmp_path):
    study = make_study(lambda X, y, seed: {"coef": PIP, "pip": PIP}, 1, select=["median", "fdr"])
    table = study.run(tmp_path).table
    assert (table.true_discoveries + table.false_discoveries).tolist() == [3, 2]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda X, y, seed: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda X, y, seed: None, "must return coef"),
        (lambda X, y, seed: {"coef": PIP, "pips": PIP}, r"got \['coef', 'pips'\]"),
        (lambda X, y, seed: np.ones(7), r"coef must have shape \(6,\).*got \(7,\)"),
        (lambda X, y, seed: PIP * np.nan, "coef must be finite, got nan"),
        (lambda X, y, seed: (PIP, 100 * PIP), r"pip must be in \[0, 1\], got 100"),
        (lambda X, y, seed: (PIP, None, np.c_[PIP, -PIP]), r"must be \(lower, upper\)"),
        (RandomForestRegressor(1), "must have coef_.*got RandomForestRegressor"),
    ],
)
def test_exception_or_invalid_output_gives_a_failed_row(tmp_path, method, message):
    result = make_study({"invalid": method, "valid": fit_least_squares}, 1).run(tmp_path)
    assert result.summary().failed.tolist() == [1, 0]
    assert result.table.l2_error.isna().tolist() == [True, False]
    assert result.table.error[:1].str.contains(message).all()


def test_warning_is_recorded_in_the_row(tmp_path):
    def fit_with_warning(X, y, seed):
        warnings.warn("max_iter reached", ConvergenceWarning, stacklevel=1)
        return PIP

    (row,) = make_study(fit_with_warning, 1).run(tmp_path).table.itertuples()
    assert (row.converged, row.note) == (0, "ConvergenceWarning: max_iter reached")


@pytest.mark.parametrize(
    ("method", "fit", "message"),
    [
        (Lasso, {}, r"got the class Lasso. Pass Lasso\(\)"),
        (lambda X, y: PIP, {}, "cannot be called"),
        (lambda X, y, alpha=1, seed=0: PIP, {}, "seed must be the third parameter"),
        (3, {}, r"got 3\. It may also be a scikit-learn estimator"),
        ([Lasso(1), Lasso(2)], {}, "have the same name"),
        (Lasso(), dict(pip_tol=0.1), "'pip_tol' is not a fit setting of Lasso"),
        (lambda X, y, seed, power: PIP, dict(power=2), "'power' has the name of a result column"),
    ],
)
def test_invalid_method_raises_before_any_fit(method, fit, message):
    with pytest.raises(ValueError, match=message):
        make_study(method, **fit)


@pytest.mark.parametrize("make_method", [Lasso, make_scaled_method])
def test_resuming_requires_the_same_rival(tmp_path, make_method):
    make_study({"rival": make_method(0.1)}, 1).run(tmp_path)
    assert make_study({"rival": make_method(0.1)}, 2).run(tmp_path).table.l2_error.count() == 2
    with pytest.raises(ValueError, match="the method has the same name but has changed"):
        make_study({"rival": make_method(0.2)}).run(tmp_path)


def test_fingerprint_depends_on_code_and_parameters_but_not_on_state():
    call_count = 0

    def count_calls(X, y, seed):
        nonlocal call_count
        call_count += 1

    expected = compute_method_fingerprint(count_calls)
    count_calls(None, None, 0)
    assert compute_method_fingerprint(count_calls) == expected
    methods = [count_calls, "bayes", *(partial(count_calls, seed=seed) for seed in (0, 1))]
    methods += [make_pipeline(StandardScaler(), Lasso(alpha)) for alpha in (1, 2)]
    assert len(set(map(compute_method_fingerprint, methods))) == len(methods)


def test_toml_rivals_are_loaded_and_survive_serialization_for_a_worker(tmp_path, monkeypatch):
    (tmp_path / "rivals.py").write_text(RIVALS_SOURCE)
    (tmp_path / "study.toml").write_text(
        'replicates = 2\n[data]\nn = 30\np = 6\ns = 2\ncorrelation = "ar1"\n'
        '[[fit]]\nmethod = {L1 = "rivals.py:lasso"}\n'
        '[[fit]]\nmethod = "rivals.py:fit_marginal"\nshrinkage = [0, 1]\n'
    )
    study = jss.Study.from_toml(tmp_path / "study.toml")
    result = study.run(tmp_path / "local")
    assert result.methods.tolist() == ["L1", *(f"fit_marginal, shrinkage = {k}" for k in (0, 1))]
    assert result.summary().model_size[1:].tolist() == [0, 6]
    run_chunk = Chunk.run
    monkeypatch.setattr(Chunk, "run", lambda task: run_chunk(pickle.loads(cloudpickle.dumps(task))))
    pd.testing.assert_frame_equal(study.run(tmp_path / "serialized").table, result.table)
