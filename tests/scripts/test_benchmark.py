"""The statistics, calibration and cache of scripts/benchmark.py."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))

from bench import bias, report
from bench.processes import SamplerError
from bench.runs import BenchmarkRunner, Runs, calibrate_effort
from bench.workloads import Workload

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="pins a process to a core")


@pytest.fixture(scope="module")
def problem():
    return Workload(n=100, p=6, s=2, signal=0.4).load(seed=0)


def make_runs(mean, std, seconds=1.0):
    """Return runs of six seeds whose PIPs have exactly this `mean` and `std`."""
    deviations = np.resize([-1.0, 1.0], (6, 1)) * np.sqrt(5 / 6)
    return Runs(np.asarray(mean) + std * deviations, np.full(6, seconds), 1.0, 0.0)


@pytest.mark.slow
def test_enumeration_matches_the_marginal_covariance_of_y(problem):
    X, y = problem.X, problem.y
    models = np.array(list(itertools.product([False, True], repeat=6)))
    log_weight = models.sum(axis=1) * np.log(0.3 / 0.7)
    for i, model in enumerate(models):
        covariance = np.eye(100) + X[:, model] @ X[:, model].T
        quadratic = y @ np.linalg.solve(covariance, y)
        log_weight[i] -= (np.linalg.slogdet(covariance)[1] + 99 * np.log(quadratic)) / 2
    weight = np.exp(log_weight - log_weight.max())
    np.testing.assert_allclose(bias.enumerate_pip(X, y, 0.3), weight @ models / weight.sum())


def test_z_score_uses_combined_standard_errors_and_ignores_small_pips():
    z_score = bias.compute_max_z_between(
        make_runs([0.5, 0.009], 0.003), make_runs([0.51, 0.0], 0.004)
    )
    assert z_score == pytest.approx(0.01 / (0.005 / np.sqrt(6)))


def test_speedup_uses_the_best_baseline_and_marks_a_biased_one():
    runs_by_sampler = {"jspikeslab": make_runs([0.5], 0.001, 2.0), "pyblip": make_runs([0.5], 0.01)}
    runs_by_sampler["BGLR"] = make_runs([0.5], 0.02)
    trial = report.Trial(
        "W1",
        0,
        {name: [sampler_runs] for name, sampler_runs in runs_by_sampler.items()},
        {"pyblip": 9.0},
    )
    expected_row = "| W1 | 1 | 2.0e-06 | 1.0e-04* | 4.0e-04 | 50.0 | 200.0 |"
    assert expected_row in report.format_summary_table([trial])


@pytest.mark.parametrize(
    ("setup_seconds", "seconds_per_effort"), [(0.001, 1e-5), (0.01, 0.02), (2.0, 0.01)]
)
def test_calibration_reaches_the_target_time_and_dominates_setup(setup_seconds, seconds_per_effort):
    effort = calibrate_effort(
        lambda effort, seed: (setup_seconds + seconds_per_effort * effort, 0.0, None), 1.0
    )
    target_seconds = max(1.0, 3 * setup_seconds)
    assert target_seconds <= setup_seconds + seconds_per_effort * effort <= 1.3 * target_seconds


@pytest.mark.slow
@linux_only
def test_runs_are_cached_unless_redo_is_set_or_the_data_change(problem, tmp_path):
    mock_interpreter = tmp_path / "peer"
    mock_interpreter.write_text(
        "#!/bin/sh\nwhile read effort seed; do echo 1 0 $seed 0 0 0 0 0; done\n"
    )
    mock_interpreter.chmod(0o755)
    initial_runs = BenchmarkRunner(tmp_path, str(mock_interpreter)).measure(
        "W", problem, "pyblip", 3, 1.0
    )
    assert initial_runs.pips[:, 0].tolist() == [0, 1, 2] and initial_runs.cost == 1.0
    assert BenchmarkRunner(tmp_path, "absent").measure("W", problem, "pyblip", 3, 1.0).cost == 1.0
    with pytest.raises(SamplerError, match="Could not start absent"):
        BenchmarkRunner(tmp_path, "absent", redo={"pyblip"}).measure("W", problem, "pyblip", 3, 1.0)
    with pytest.raises(SamplerError):
        BenchmarkRunner(tmp_path, "absent").measure(
            "W", problem._replace(y=-problem.y), "pyblip", 3, 1.0
        )
