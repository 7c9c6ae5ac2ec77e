"""Atomic writes, formula escaping and optional dependencies of table formats."""

import os

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.data.tables import read_table
from jspikeslab.io.files import write_atomically
from jspikeslab.io.tables import write_table

ORIGINAL_CONTENTS = b"y,dose\n1.5,0.25\n"


@pytest.fixture
def existing_path(tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes(ORIGINAL_CONTENTS)
    return path


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.text("=+-@ \ta1(,\"'", min_size=1, max_size=5), st.booleans())
def test_exported_text_is_not_evaluated_as_a_formula(tmp_path_factory, text, is_categorical):
    directory = tmp_path_factory.mktemp("formulas")
    frame = pd.DataFrame({text: pd.Series([text], dtype="category" if is_categorical else None)})
    frame["number"] = -1.5
    write_table(frame, directory / "a.csv")
    write_table(frame, directory / "a.xlsx")
    reloaded = pd.read_csv(directory / "a.csv", header=None, dtype=str, keep_default_na=False)
    for cell in reloaded[0]:
        assert cell in (text, "'" + text) and not cell.lstrip().startswith(tuple("=+-@"))
    sheet = openpyxl.load_workbook(directory / "a.xlsx").active
    assert "f" not in {cell.data_type for row in sheet for cell in row}
    assert reloaded.iloc[1, 1] == "-1.5" and sheet["B2"].value == -1.5


def test_failed_write_preserves_the_file_and_removes_temporary_files(existing_path, tmp_path):
    with pytest.raises(KeyboardInterrupt), write_atomically(existing_path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert existing_path.read_bytes() == ORIGINAL_CONTENTS
    assert os.listdir(tmp_path) == [existing_path.name]


def test_overwriting_preserves_symlink_and_permissions(existing_path, tmp_path):
    link = tmp_path / "link.csv"
    existing_path.chmod(0o640)
    link.symlink_to(existing_path)
    write_table(pd.DataFrame({"a": [1]}), link)
    assert link.is_symlink() and existing_path.read_text().split() == ["a", "1"]
    assert existing_path.stat().st_mode & 0o777 == 0o640


def test_missing_decompressor_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("jspikeslab.io.tables.find_spec", lambda name: None)
    with pytest.raises(
        ImportError, match=r"requires zstandard: pip install 'jspikeslab\[tables\]'"
    ):
        read_table("a.csv.zst")
