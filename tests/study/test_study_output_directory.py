"""Studies in directories with another study's rows, without file locks, or without a terminal."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import jspikeslab as jss
from jspikeslab.execution import progress
from tests.helpers.studies import ENUMERATED_PRIOR

pytestmark = pytest.mark.slow

FORMAT_1_STUDY = Path(__file__).parents[1] / "stored" / "study_format_1"
PREVIOUS_DEFAULT_STUDY = FORMAT_1_STUDY.with_name("study_format_1_default_prior")


def run_study(directory, seed=5, **options):
    data = dict(n=30, p=6, s=2, signal=0.6, correlation="ar1")
    study = jss.Study(replicates=3, seed=seed, prior=ENUMERATED_PRIOR, data=data, diagnostics=False)
    return study.run(directory, **options)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def completed_study_directory(tmp_path_factory):
    return run_study(tmp_path_factory.mktemp("study")).folder


def test_rows_of_different_study_raise_without_modifying_directory(
    completed_study_directory, tmp_path
):
    shutil.copy(completed_study_directory / "rows.sqlite", tmp_path)
    expected_files = read_files(tmp_path)
    with pytest.raises(ValueError, match="different study: seed was 5, got 6"):
        run_study(tmp_path, seed=6)
    assert read_files(tmp_path) == expected_files
    run_study(tmp_path)
    assert (
        read_files(tmp_path)["results.csv"] == read_files(completed_study_directory)["results.csv"]
    )


def test_rows_without_specification_raise_without_modifying_directory(tmp_path):
    shutil.copy(FORMAT_1_STUDY / "rows.sqlite", tmp_path)
    expected_files = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="rows may be those of a different study"):
        run_study(tmp_path)
    assert read_files(tmp_path) == expected_files


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.ENOSYS])
def test_unsupported_file_locks_raise_os_error(error_code, tmp_path, monkeypatch):
    def raise_os_error(*arguments):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "lockf", raise_os_error)
    with pytest.raises(OSError, match=rf"not support file locks \({os.strerror(error_code)}\)"):
        run_study(tmp_path)
    assert not read_files(tmp_path)


@pytest.mark.parametrize(("options", "is_shown"), [({}, False), ({"progress": True}, True)])
def test_study_shows_progress_on_non_terminal_only_if_requested(
    options, is_shown, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    run_study(tmp_path, **options)
    assert ("fits" in capsys.readouterr().err) == is_shown


def test_directory_of_previous_default_prior_is_readable_and_never_extended(tmp_path):
    shutil.copytree(PREVIOUS_DEFAULT_STUDY, tmp_path, dirs_exist_ok=True)
    expected_files = read_files(tmp_path)
    study = jss.Study(replicates=3, seed=5, data=dict(n=30, p=6, s=2), diagnostics=False)
    with pytest.raises(ValueError, match=r"default prior had the slab of jspikeslab 0\.1"):
        study.run(tmp_path)
    assert read_files(tmp_path) == expected_files
    assert jss.Study.load(tmp_path).table.replicate.tolist() == [0, 1]
