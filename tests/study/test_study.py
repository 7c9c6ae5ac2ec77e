"""Running a study: its rows, its summary and its output directory."""

import gc
import json
import shutil
import tracemalloc
import weakref
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jspikeslab as jss
from jspikeslab.study.plan import Chunk
from jspikeslab.study.scores import ScoreTable
from tests.helpers.studies import DATA_SETTINGS, ENUMERATED_PRIOR, derive_fit_seed

pytestmark = pytest.mark.slow  # every study compiles its simulator and its metrics

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "stored" / "study_format_1"


def make_study(**overrides):
    data = dict(DATA_SETTINGS, sigma=[1, 2])
    return jss.Study(**dict(seed=3, replicates=6, data=data, prior=ENUMERATED_PRIOR) | overrides)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def refit_row(study, setting, replicate, fit=jss.fit, get_inputs=lambda data: data[:2], **options):
    """Return the data set of one row, and its single fit with that row's seed."""
    data = study.simulate(setting, replicate)
    return data, fit(*get_inputs(data), seed=derive_fit_seed(study, setting, replicate), **options)


def compute_l2_error(data, fit):
    return np.linalg.norm((fit.coef - data.beta) * data.X_complete.std(axis=0, dtype=float))


def make_simulator(sigma):
    def simulate_data(key, n, family="gaussian"):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        X, beta = rng.normal(size=(n, 6)), np.array([2.0, 0, 0, 0, 0, 0])
        return X, X @ beta + sigma * rng.normal(size=n), beta, sigma

    return simulate_data


@pytest.fixture(scope="module")
def baseline_result(tmp_path_factory):
    return make_study().run(tmp_path_factory.mktemp("baseline"))


@pytest.fixture
def copied_directory(baseline_result, tmp_path):
    return Path(shutil.copytree(baseline_result.folder, tmp_path / "copy"))


@pytest.fixture
def computed_rows(monkeypatch):
    """A list that records the (setting, replicate) of each row that is computed."""
    rows, run_chunk = [], Chunk.run

    def record_and_run(chunk):
        rows.extend((chunk.setting_index, replicate) for replicate in chunk.replicates)
        return run_chunk(chunk)

    monkeypatch.setattr(Chunk, "run", record_and_run)
    return rows


def test_each_row_matches_the_scores_of_a_single_fit(baseline_result):
    table, study = baseline_result.table, make_study()
    assert len(table) == 12 and table.true_discoveries.nunique() > 1
    for row in table.itertuples():
        data, post = refit_row(study, row.setting, row.replicate, prior=ENUMERATED_PRIOR)
        is_signal, is_selected = data.beta != 0, post.pip > 0.5
        lower, upper = post.coef_interval(0.95)[is_signal].T
        report = jss.diagnostics.contraction(post, data.X, beta=data.beta, sigma=row.sigma)
        expected = dict(
            epsilon_n=np.sqrt(2 * np.log(6) / 30),
            l2_error=compute_l2_error(data, post),
            prediction_error=np.std(data.X @ (post.coef - data.beta)),
            true_discoveries=(is_selected & is_signal).sum(),
            false_discoveries=(is_selected & ~is_signal).sum(),
            power=is_selected[is_signal].mean(),
            fdp=(~is_signal[is_selected]).mean() if is_selected.any() else 0,
            exact_recovery=(is_selected == is_signal).all(),
            true_model_mass=(post.draws("xi") == is_signal).all(axis=2).mean(),
            model_size=post.pip.sum(),
            coverage=np.mean((lower <= data.beta[is_signal]) & (data.beta[is_signal] <= upper)),
            interval_width=np.mean(upper - lower),
            sigma_hat=post.sigma,
            converged=1,
            l2_ratio=compute_l2_error(data, post) / (row.sigma * row.epsilon_n),
            mass_supersets=post.draws("xi")[..., is_signal].all(axis=2).mean(),
            A2=report.A2,
        )
        for name, value in expected.items():
            assert getattr(row, name) == pytest.approx(float(value), rel=1e-4), name


def test_summary_is_correct_when_the_table_is_read_in_chunks(baseline_result, monkeypatch):
    monkeypatch.setattr("jspikeslab.study.result.CSV_CHUNK_ROW_COUNT", 4)
    groups = baseline_result.table.groupby("setting")
    for summary in (baseline_result.summary(), pd.read_csv(baseline_result.folder / "summary.csv")):
        assert summary[["sigma", "replicates", "failed"]].values.tolist() == [[1, 6, 0], [2, 6, 0]]
        for name in ("l2_error", "power", "epsilon_n"):
            np.testing.assert_allclose(summary[name], groups[name].mean())
            np.testing.assert_allclose(summary[f"{name}_se"], groups[name].sem(), atol=1e-12)
    errors = groups.get_group(1).l2_error
    assert f"{errors.mean():.3f} ({errors.sem():.3f})" in str(baseline_result)


def test_plot_shows_the_mean_scores(baseline_result):
    (panel,) = baseline_result.plot("l2_error").axes
    expected = baseline_result.table.groupby("sigma").l2_error.mean().reset_index()
    np.testing.assert_allclose(panel.lines[0].get_xydata(), expected)
    assert len(baseline_result.plot(x="correlation").legends[0].texts) == 2
    with pytest.raises(ValueError, match="Did you mean 'l2_error'"):
        baseline_result.plot("l2error")


def test_sampled_row_matches_a_single_fit_for_any_chunk_size(tmp_path):
    study = jss.Study(replicates=3, data=dict(n=100, p=200, signal=0.4), fit=dict(pip_tol=0.05))
    default, chunked = (
        study.run(tmp_path / "default"),
        study.run(tmp_path / "chunked", chunk_size=2),
    )
    assert read_files(chunked.folder)["results.csv"] == read_files(default.folder)["results.csv"]
    data, post = refit_row(
        study, 0, 1, lambda X, y, seed: jss.fit_many(X, [y], pip_tol=0.05, seed=seed)[0]
    )
    assert post.kernel != "enumeration"
    assert default.table.l2_error[1] == pytest.approx(compute_l2_error(data, post), rel=1e-5)
    assert default.table.max_pip_mcse[1] == pytest.approx(post.pip_mcse.max())


def test_select_sets_the_selection_rule(tmp_path):
    study = make_study(data=DATA_SETTINGS, fit=dict(select=["median", "fdr"]), diagnostics=False)
    table = study.run(tmp_path).table
    posteriors = [refit_row(study, 0, index, prior=ENUMERATED_PRIOR)[1] for index in range(6)]
    median_sizes, fdr_sizes = (
        [len(post.select(rule)) for post in posteriors] for rule in ("median", "fdr")
    )
    assert median_sizes != fdr_sizes  # otherwise these data could not distinguish the rules
    assert (table.true_discoveries + table.false_discoveries).tolist() == median_sizes + fdr_sizes


def test_level_diagnostics_and_progress_take_effect(baseline_result, tmp_path, capsys):
    study = make_study(level=0.5, diagnostics=False)
    table = study.run(tmp_path, progress=False).table
    assert "A2" in baseline_result.table and "A2" not in table and not capsys.readouterr().err
    for row in table.itertuples():
        data, post = refit_row(study, row.setting, row.replicate, prior=ENUMERATED_PRIOR)
        expected_width = np.diff(post.coef_interval(0.5)[data.support]).mean()
        assert row.interval_width == pytest.approx(expected_width, rel=1e-4)
    make_study(level=0.5, diagnostics=False, replicates=7).run(tmp_path, progress=True)
    assert "12/14" in capsys.readouterr().err


def test_undefined_diagnostics_are_nan_with_a_note(tmp_path):
    prior = jss.SpikeSlab(jss.IIDBernoulli(1, 0.5), slab=ENUMERATED_PRIOR.slab)
    study = make_study(replicates=1, data=dict(n=30, p=1), prior=prior)
    (row,) = study.run(tmp_path).table.itertuples()
    assert row.power == 1 and np.isnan(row.A1) and "p must be at least 2" in row.note


def test_always_columns_are_not_discoveries(tmp_path):
    def build_prior(n, p):
        return jss.SpikeSlab(jss.IIDBernoulli(p, 1e-4), slab=dist.Normal(0.0, 5.0))

    data, fit = dict(n=30, p=6, beta=[5, 5]), [dict(always=[1, 2]), {}]
    result = make_study(replicates=1, data=data, prior=build_prior, fit=fit).run(tmp_path)
    table = result.table
    assert table[["true_discoveries", "false_discoveries"]].values.tolist() == [[1, 0], [2, 0]]
    assert table.true_model_mass.min() > 0.9 and result.axes == ["always"]


def test_increasing_replicates_computes_only_the_new_rows(baseline_result, tmp_path, computed_rows):
    make_study(replicates=4).run(tmp_path)
    computed_rows.clear()
    expected = read_files(baseline_result.folder)["results.csv"]
    for replicates in (6, 6, 2):
        make_study(replicates=replicates).run(tmp_path)
        assert read_files(tmp_path)["results.csv"] == expected
    assert computed_rows == [(0, 4), (0, 5), (1, 4), (1, 5)]
    assert json.loads(read_files(tmp_path)["specification.json"])["replicates"] == 6


def test_keyboard_interrupt_preserves_the_finished_chunks(baseline_result, tmp_path, monkeypatch):
    run_chunk = Chunk.run

    def run_until_second_setting(chunk):
        if chunk.setting_index == 1:
            raise KeyboardInterrupt
        return run_chunk(chunk)

    monkeypatch.setattr(Chunk, "run", run_until_second_setting)
    with pytest.raises(KeyboardInterrupt):
        make_study().run(tmp_path, chunk_size=2)
    result = jss.Study.load(tmp_path)
    pd.testing.assert_frame_equal(result.table, baseline_result.table[:6])
    assert result.summary().replicates.tolist() == [6, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(seed=4), "seed was 3, got 4"),
        (dict(level=0.9), "level was 0.95, got 0.9"),
        (dict(data=dict(DATA_SETTINGS, sigma=[1, 3])), "in setting 1, sigma was 2.0, got 3.0"),
        (dict(data=dict(DATA_SETTINGS, sigma=[1, 2, 3])), "number of settings was 2, got 3"),
        (dict(prior="castillo"), "preset was 'custom', got 'castillo'"),
        (dict(fit=dict(pip_tol=0.05)), "pip_tol was None, got 0.05"),
    ],
)
def test_different_study_raises_and_changes_no_file(copied_directory, overrides, message):
    original_files = read_files(copied_directory)
    with pytest.raises(ValueError, match=message):
        make_study(replicates=7, **overrides).run(copied_directory)
    assert read_files(copied_directory) == original_files


@pytest.mark.parametrize(
    "make_variant",
    [
        lambda k: dict(data=dict(simulator=make_simulator(k), n=30)),
        lambda k: dict(data=dict(X={"custom": np.random.default_rng(k).normal(size=(30, 6))})),
        lambda k: dict(
            data=DATA_SETTINGS,
            prior=jss.SpikeSlab(jss.BetaBernoulli(6, k, 3 - k), slab=ENUMERATED_PRIOR.slab),
        ),
    ],
    ids=["simulator", "matrix", "prior"],
)
def test_changed_object_with_the_same_name_raises(tmp_path, make_variant):
    make_study(replicates=1, **make_variant(1)).run(tmp_path)
    assert make_study(replicates=2, **make_variant(1)).run(tmp_path).table.l2_error.count() == 2
    with pytest.raises(ValueError, match="has the same name but has changed"):
        make_study(replicates=3, **make_variant(2)).run(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("specification.json", None, "may not belong to a study"),
        ("specification.json", b'{"format_version": 2}', "format version 2"),
        ("specification.json", b'{"format_ver', "is damaged"),
        ("rows.sqlite", None, "cannot be resumed"),
        ("rows.sqlite", b"not a database" * 100, "Cannot use"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_missing_or_damaged_file_raises_and_changes_no_file(
    copied_directory, name, content, message
):
    (copied_directory / name).unlink()
    if content:
        (copied_directory / name).write_bytes(content)
    original_files = read_files(copied_directory)
    with pytest.raises((ValueError, OSError), match=message):
        make_study().run(copied_directory)
    assert read_files(copied_directory) == original_files


def test_directory_of_format_1_is_loaded_and_resumed(tmp_path, computed_rows):
    shutil.copytree(FORMAT_1_DIRECTORY, tmp_path, dirs_exist_ok=True)
    stored = jss.Study.load(tmp_path).table
    data, fit = dict(DATA_SETTINGS, missing="mcar"), dict(missing_data=["mean", "oracle"])
    study = make_study(replicates=3, data=data, fit=fit, diagnostics=False)
    resumed = study.run(tmp_path).table
    assert computed_rows == [(0, 2), (1, 2)]
    pd.testing.assert_frame_equal(resumed[resumed.replicate < 2].reset_index(drop=True), stored)
    # The missing fraction does not depend on the fit, so it checks that the data are unchanged.
    fractions = [np.isnan(study.simulate(0, replicate).X).mean() for replicate in range(2)]
    assert stored.missing_share[:2].tolist() == pytest.approx(fractions, rel=1e-12)


def test_directory_with_fewer_diagnostic_columns_is_loaded_and_resumed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for module in ("study", "scores"):
            patch.setattr(f"jspikeslab.study.{module}.DIAGNOSTICS", ("A1", "lambda_upper"))
        make_study(replicates=1, data=DATA_SETTINGS).run(tmp_path)
    assert "assumption_met" not in jss.Study.load(tmp_path).summary()
    table = make_study(replicates=2, data=DATA_SETTINGS).run(tmp_path).table
    assert table.A1.notna().all() and table.assumption_met.notna().tolist() == [False, True]


def test_failed_fit_gives_a_row_and_formulas_in_names_are_escaped(tmp_path):
    def simulate_possibly_constant_response(key):
        X, y, beta, _ = make_simulator(1)(key, 30)
        return X, y * (X[0, 0] > 0), beta

    study = make_study(data=dict(simulator={"=1+1": simulate_possibly_constant_response}))
    result = study.run(tmp_path)
    is_constant = [not study.simulate(0, replicate).y.any() for replicate in range(6)]
    table, failure_count = result.table, sum(is_constant)
    assert 0 < failure_count < 6
    assert table.error.notna().tolist() == table.l2_error.isna().tolist() == is_constant
    assert table.error[is_constant].str.contains("constant").all()
    assert result.summary().failed.tolist() == [failure_count]
    assert f"{failure_count} fits failed" in str(result)
    assert set(table.simulator) == set(pd.read_csv(tmp_path / "summary.csv").simulator) == {"'=1+1"}


def select_complete_cases(data):
    is_complete = ~np.isnan(data.X).any(axis=1)
    return data.X[is_complete], data.y[is_complete]


MISSING_DATA_TREATMENTS = {
    "model": lambda data: (data.X, data.y),
    "complete_cases": select_complete_cases,
    "mean": lambda data: (np.where(np.isnan(data.X), np.nanmean(data.X, 0), data.X), data.y),
    "oracle": lambda data: (data.X_complete, data.y),
}


def test_penalised_rows_match_single_fits_for_each_missing_data_treatment(tmp_path):
    study = make_study(
        replicates=1,
        data=dict(DATA_SETTINGS, signal=2, missing="mar", missing_columns=2),
        prior=None,
        fit=dict(method="scad", missing_data=list(MISSING_DATA_TREATMENTS)),
    )
    table = study.run(tmp_path).table
    assert table.l2_error.nunique() == 4  # these data distinguish the treatments
    for row in table.itertuples():
        get_inputs = MISSING_DATA_TREATMENTS[row.missing_data]
        data, fit = refit_row(study, row.setting, 0, jss.fit_penalized, get_inputs)
        assert row.l2_error == pytest.approx(compute_l2_error(data, fit), rel=1e-4)
        assert row.model_size == fit.selected.sum()
        assert row.missing_share == np.isnan(data.X).mean()


def test_finished_chunk_releases_its_data_and_draws(tmp_path, monkeypatch):
    references, live_counts, add_posteriors = [], [], ScoreTable.add_posteriors

    def count_live_arrays(table, group, solved):
        gc.collect()
        references.append((weakref.ref(table._data.X), weakref.ref(solved.estimates.draws.beta)))
        live_counts.append(sum(X() is not None or draws() is not None for X, draws in references))
        return add_posteriors(table, group, solved)

    monkeypatch.setattr(ScoreTable, "add_posteriors", count_live_arrays)
    gc.freeze()  # so that each collection skips the objects of earlier tests
    try:
        make_study(data=DATA_SETTINGS).run(tmp_path, chunk_size=2)
    finally:
        gc.unfreeze()
    assert len(live_counts) == 6 and max(live_counts) == 2


def test_memory_does_not_grow_with_replicates(tmp_path, monkeypatch):
    row = dict.fromkeys(["l2_error", "power", "fdp", "coverage"], 1 / 3)
    monkeypatch.setattr(Chunk, "run", lambda chunk: {i: dict(row) for i in chunk.replicates})
    monkeypatch.setattr("jspikeslab.study.result.CSV_CHUNK_ROW_COUNT", 1000)
    peak_bytes = []
    for replicates in (10, 2000, 12_000):
        study = make_study(replicates=replicates, data=DATA_SETTINGS, diagnostics=False)
        tracemalloc.start()
        result = study.run(tmp_path / str(replicates), chunk_size=500, progress=False)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert result.summary().replicates.tolist() == [12_000]
    assert peak_bytes[2] - peak_bytes[1] < 20 * 10_000  # a retained row would take over 200 bytes
