"""The `jspikeslab` command: results, options and error reporting."""

import io
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jspikeslab as jss
from jspikeslab.integrations import cli

COVARIATES = ["dose", "=age", "noise", "site"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(100, 3)).round(3), columns=COVARIATES[:3])
    frame["site"] = rng.choice(["a", "b", "c"], 100)
    frame["y"] = (2 * frame["dose"] + 2 * (frame["site"] == "c") + rng.normal(size=100)).round(3)
    frame["id"] = [f"{i:04d}" for i in range(100)]
    frame["w"] = rng.integers(1, 4, 100)
    return frame


@pytest.fixture
def run_cli(frame, tmp_path, monkeypatch, capsys):
    """Return a function that runs a command beside t.csv and returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    frame.to_csv("t.csv", index=False)
    return lambda command_line: (cli.main(command_line.split()), *capsys.readouterr())


FIT_COMMAND = "fit t.csv --response y --exclude id,w"


@pytest.mark.slow
def test_fit_and_predict_match_the_library(run_cli, frame):
    status, stdout, stderr = run_cli(
        f"{FIT_COMMAND} --always noise --seed 3 --out s.csv --save f.npz --plot p.svg"
    )
    post = jss.fit(frame[COVARIATES], frame["y"], always=["noise"], seed=3)
    assert (status, stdout, stderr) == (0, f"{post}\n", "")
    summary = pd.read_csv("s.csv")
    assert summary["variable"].tolist() == ["dose", "'=age", "noise", "site[b]", "site[c]"]
    np.testing.assert_allclose(summary[["pip", "coef"]].T, [post.pip, post.coef])
    assert (summary["pip"] > 0.9).tolist() == [True, False, True, True, True]
    assert summary["group"].tolist() == ["dose", "'=age", "noise", "site", "site"]
    assert sorted(os.listdir()) == ["f.npz", "p.svg", "s.csv", "t.csv"]

    new_rows = frame[frame["site"] == "b"].drop(columns="y").iloc[:, ::-1]
    new_rows.to_csv("new.tsv", sep="\t", index=False)
    status, stdout, stderr = run_cli("predict f.npz new.tsv --interval 0.8 --keep id")
    predictions = pd.read_csv(io.StringIO(stdout), dtype={"id": str})
    assert (status, stderr, predictions["id"].tolist()) == (0, "", new_rows["id"].tolist())
    np.testing.assert_allclose(predictions["prediction"], post.predict(new_rows))
    np.testing.assert_allclose(
        predictions[["lower", "upper"]], post.predict_interval(new_rows, 0.8)
    )
    assert "would overwrite an input" in run_cli("predict f.npz new.tsv --out f.npz")[2]
    assert "Add --interval" in run_cli("predict f.npz new.tsv --weights w")[2]


@pytest.mark.slow
def test_binomial_fit_predicts_labels(run_cli, frame):
    labels = np.where(frame["y"] > 0.5, "sick", "fine")
    frame.assign(y=labels).to_csv("t.csv", index=False)
    assert "binomial family" in run_cli(FIT_COMMAND)[2]
    assert "sick against fine" in run_cli(f"{FIT_COMMAND} --family binomial --save f.npz")[1]
    assert run_cli("predict f.npz t.csv --out p.csv") == (0, "", "")
    predictions = pd.read_csv("p.csv")
    assert ((predictions["prediction"] == "sick") == (predictions["probability"] > 0.5)).all()
    assert (predictions["prediction"] == labels).mean() > 0.75


@pytest.mark.slow
def test_missing_values_are_modelled_and_counted(run_cli):
    data = jss.simulate.dataset(100, 8, beta=[3, 1.5, 0, 0, 2], correlation="ar1", missing="mar")
    incomplete = pd.DataFrame(data.X).add_prefix("x").assign(y=data.y)
    pd.concat([incomplete, incomplete[:2].assign(y=np.nan)]).to_csv(
        "t.csv", index=False, na_rep="NA"
    )
    status, stdout, stderr = run_cli("fit t.csv --response y --pip-tol 0.1 --save f.npz")
    assert (status, stderr) == (0, "") and "100 rows" in stdout and "zero weight: 2" in stdout
    assert jss.load("f.npz").imputed is None
    run_cli("fit t.csv --response y --pip-tol 0.1 --save full.npz --include-data")
    assert jss.load("full.npz").impute(pd.read_csv("t.csv"))[:100].notna().all(axis=None)
    assert jss.load("f.npz").missing == incomplete.drop(columns="y").isna().sum().to_dict()
    predictions = pd.read_csv(io.StringIO(run_cli("predict f.npz t.csv --interval 0.9")[1]))
    interval_width, is_missing = (
        (predictions["upper"] - predictions["lower"])[:100],
        incomplete["x0"].isna(),
    )
    assert (
        len(predictions) == 102
        and interval_width[is_missing].min() > 1.5 * interval_width[~is_missing].min()
    )


def test_each_option_is_passed_to_fit(run_cli, frame, monkeypatch):
    calls = []
    monkeypatch.setattr(
        jss, "fit", lambda *args, **kwargs: calls.append((args, kwargs)), raising=False
    )
    run_cli("fit t.csv --response y --exclude id --weights w --pip-tol 0.03 --expected-size 2.5")
    run_cli("fit t.csv --response y --exclude id --categorical w --prior castillo")
    run_cli("fit t.csv --response y --exclude id --group dose,site --group w")
    ((X, _, prior), settings), ((categorical_X, _, castillo), _), (_, grouped) = calls
    assert grouped["groups"]["site"] == grouped["groups"]["dose"] == "dose+site"
    assert len(set(grouped["groups"].values())) == 4 and settings["groups"] is None
    assert list(X) == COVARIATES and settings["pip_tol"] == 0.03
    assert settings["weights"].tolist() == frame["w"].tolist()
    assert prior is None and settings["expected_size"] == 2.5
    assert categorical_X["w"].dtype == "category" and castillo is jss.presets.castillo
    assert set(cli.PRIOR_NAMES) == set(jss.presets.PRESETS)


EXPECTED_ERRORS = {
    "fit absent.csv --response y": "absent.csv does not exist",
    "fit t.csv --response Y": "--response: There is no column 'Y'. Did you mean 'y'?",
    "fit t.csv --response y": "'id' looks like an identifier",
    f"{FIT_COMMAND} --always dos": "Did you mean 'dose'",
    f"{FIT_COMMAND} --group dose,site --group site": "given to --group twice",
    f"{FIT_COMMAND} --always y": "both --response and --always",
    f"{FIT_COMMAND} --out ./t.csv": "would overwrite an input",
    f"{FIT_COMMAND} --include-data": "applies only to --save",
    f"{FIT_COMMAND} --save link": "would overwrite an input",
    f"{FIT_COMMAND} --out a --save a": "would overwrite the file of --out",
    f"{FIT_COMMAND} --out no/s.csv": "does not exist",
    f"{FIT_COMMAND} --out .": "it is a directory",
    f"{FIT_COMMAND} --out s.xls": "Use .xlsx",
    f"{FIT_COMMAND} --plot p.bmp": ".png",
    f"{FIT_COMMAND} --prior castillo --expected-size 2": "applies only to the default prior",
    f"{FIT_COMMAND} --pip-tol 0": "pip_tol",
    f"{FIT_COMMAND} --family binomial": "classes",
    "predict t.csv t.csv": "t.csv",
    "study t.csv --out results": "t.csv",
}


@pytest.mark.parametrize("command_line", EXPECTED_ERRORS)
def test_error_is_one_line_and_modifies_no_file(command_line, run_cli, tmp_path):
    os.link("t.csv", "link")
    original_contents = (tmp_path / "t.csv").read_bytes()
    status, stdout, stderr = run_cli(command_line)
    assert (status, stdout) == (1, "") and stderr.startswith("jspikeslab: error: ")
    assert EXPECTED_ERRORS[command_line] in stderr and stderr.count("\n") == 1
    assert sorted(os.listdir()) == ["link", "t.csv"]
    assert (tmp_path / "t.csv").read_bytes() == original_contents


def test_wrong_sheet_error_suggests_the_sheet_option(run_cli):
    pd.DataFrame({"notes": ["see the next sheet"]}).to_excel("t.xlsx", index=False)
    assert "--sheet" in run_cli("fit t.xlsx --response y")[2]


def test_unexpected_error_shows_a_traceback_only_on_request(run_cli, monkeypatch):
    monkeypatch.setattr(jss, "fit", lambda *args, **kwargs: 1 / 0, raising=False)
    assert "ZeroDivisionError" in run_cli(FIT_COMMAND)[2]
    with pytest.raises(ZeroDivisionError):
        run_cli(f"{FIT_COMMAND} --traceback")


@pytest.mark.slow
def test_demo_selects_the_true_support(run_cli):
    status, stdout, _ = run_cli("demo")
    assert status == 0 and "5 of the 5 true variables and 0 of the others" in stdout


@pytest.mark.slow
def test_study_writes_one_row_per_replicate(run_cli, tmp_path):
    (tmp_path / "s.toml").write_text("replicates = 2\n[data]\nn = 100\np = 200\nsigma = [1, 2]\n")
    assert run_cli("study s.toml --out results --chunk-size 1 --plot results/p.png")[0] == 0
    assert len(pd.read_csv("results/results.csv")) == 4 and os.path.getsize("results/p.png")


# A background job inherits an ignored SIGINT, so restore the default handler.
FOREGROUND_PROGRAM = (
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "runpy.run_module('jspikeslab', run_name='__main__')"
)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_sigint_stops_the_command_without_a_traceback():
    with subprocess.Popen(
        [sys.executable, "-c", FOREGROUND_PROGRAM, "demo"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline().startswith("Simulated")
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=300)
    assert (process.returncode, stderr.strip()) == (130, "jspikeslab: interrupted")


@pytest.mark.slow
def test_riboflavin_converges_and_reports_the_known_genes(run_cli, shared_data):
    status, stdout, _ = run_cli(
        f"fit {shared_data / 'riboflavin.csv.gz'} --response y --pip-tol 0.03"
    )
    assert status == 0 and "Converged" in stdout and "YOAB_at" in stdout and "YXL" in stdout
