"""Reading of tables, and round trips through each file format."""

import gzip
import os

import numpy as np
import pandas as pd
import pytest

from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.data.tables import check_no_totals, read_table
from jspikeslab.io.tables import write_table

CLEAN_CSV = "y,dose,site\n1.5,0.25,Zürich\n2.5,,None\n0.5,3,Zürich\n4,1,None\n"
DECIMAL_COMMA_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
LINES = CLEAN_CSV.splitlines()


def assert_matches_clean_table(frame):
    dataset = prepare_dataset(frame.drop(columns="y"), frame["y"])
    assert dataset.schema.names == ["dose", "site[Zürich]"] and dataset.rows_dropped == 0
    np.testing.assert_array_equal(dataset.X, [[0.25, 1], [np.nan, 0], [3, 1], [1, 0]])
    assert dataset.y.tolist() == [1.5, 2.5, 0.5, 4]


def write_file(directory, contents, name="table.csv"):
    path = directory / name
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


READABLE = {
    "clean": (CLEAN_CSV, {}),
    "byte order mark": ("\ufeff" + CLEAN_CSV, {}),
    "Windows line ends": (CLEAN_CSV.replace("\n", "\r\n"), {}),
    "empty rows": ("\n" + CLEAN_CSV.replace("\n", "\n\n,,\n"), {}),
    "padding": (CLEAN_CSV.replace(",", " , ").replace("\n", " \n"), {}),
    "trailing commas": (CLEAN_CSV.replace("\n", ",,\n"), {}),
    "row labels": ("\n".join(f"{i or ''},{line}" for i, line in enumerate(LINES)), {}),
    **{
        f"missing as {marker!r}": (CLEAN_CSV.replace(",,", f",{marker},"), {})
        for marker in ("NA ", "#N/A", ".")
    },
    "custom missing marker": (CLEAN_CSV.replace(",,", ",-999,"), {"missing": ["-999"]}),
    "decimal commas": (DECIMAL_COMMA_CSV, {"separator": ";", "decimal": ","}),
    "title": ("Trial 7\n" + CLEAN_CSV, {"skip_rows": 1}),
    "cp1252": (CLEAN_CSV.encode("cp1252"), {"encoding": "cp1252"}),
}


@pytest.mark.parametrize("case", READABLE)
def test_formatting_variants_are_read_as_the_clean_table(case, tmp_path):
    contents, options = READABLE[case]
    assert_matches_clean_table(read_table(write_file(tmp_path, contents), **options))


UNREADABLE = [
    (DECIMAL_COMMA_CSV, {}, "semicolons.*--decimal"),
    (DECIMAL_COMMA_CSV, {"separator": ";"}, "'1,5' in data row 1. .*decimal point"),
    (DECIMAL_COMMA_CSV.replace(";3;", ";3.000;"), {"separator": ";", "decimal": ","}, "thousands"),
    (CLEAN_CSV.replace(",", "\t"), {}, "tabs"),
    ("Trial 7\n" + CLEAN_CSV, {}, "--skip-rows"),
    ("Trial 7,,\n" + CLEAN_CSV, {}, "--skip-rows"),
    (CLEAN_CSV.replace("0.25", "0,25"), {}, "do not match its column names"),
    (CLEAN_CSV.replace("0.5", "0,5"), {}, "line 4"),
    (CLEAN_CSV.replace(",3,", ",high,"), {}, "'dose' must be numeric, got 'high' in data row 3"),
    (CLEAN_CSV.replace("dose", "y "), {}, "More than one column is named 'y'"),
    (CLEAN_CSV.replace("dose", ""), {}, "Column 2 .* no name"),
    (CLEAN_CSV.encode("cp1252"), {}, "--encoding"),
    (CLEAN_CSV, {"sheet": "A"}, "--sheet does not apply"),
    (CLEAN_CSV, {"separator": "::"}, "one character"),
    (CLEAN_CSV, {"skip_rows": -1}, "--skip-rows must be an integer .* got -1"),
    (LINES[0], {}, "no rows"),
    ("", {}, "is empty"),
]


@pytest.mark.parametrize(("contents", "options", "message"), UNREADABLE)
def test_ambiguous_table_raises_a_specific_error(contents, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        assert_matches_clean_table(read_table(write_file(tmp_path, contents), **options))


@pytest.mark.parametrize("level", ["zürich", "Zürich.", "Zu\u0308rich", "Zürich\u200b"])
def test_two_spellings_of_a_level_raise(level, tmp_path):
    frame = read_table(write_file(tmp_path, CLEAN_CSV + "\n".join([*LINES[1:], f"1,2,{level}"])))
    with pytest.raises(ValueError, match="two spellings of one level"):
        prepare_dataset(frame[["site"]], frame["y"])


def test_unicode_minus_is_parsed_and_trailing_minus_raises(tmp_path):
    frame = read_table(write_file(tmp_path, "y,a,b\n" + "1,\u22122.5,1.5-\n2,3,2.5-\n" * 3))
    assert prepare_dataset(frame[["a"]], frame["y"]).X[:2, 0].tolist() == [-2.5, 3]
    with pytest.raises(ValueError, match="'b' must be numeric"):
        prepare_dataset(frame[["b"]], frame["y"])


def test_row_of_totals_raises(tmp_path):
    for last_row in ("", "8.5,1,None", "1,4.25,None"):
        check_no_totals(read_table(write_file(tmp_path, CLEAN_CSV + last_row)))
    check_no_totals(pd.DataFrame({"a": [0, 1, 0, 1], "b": [0, 0, 1, 1], "y": [0, 1, 0, 1]}))
    with pytest.raises(ValueError, match=r"data row 5\) contains the totals"):
        check_no_totals(read_table(write_file(tmp_path, CLEAN_CSV + "8.5,4.25,Total")))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx"])
def test_truncated_file_error_includes_the_path(name, tmp_path):
    with pytest.raises(ValueError, match=f"Could not read .*{name}"):
        read_table(write_file(tmp_path, gzip.compress(CLEAN_CSV.encode())[:30], name))


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.tsv.gz", "a.csv.zip", "a.parquet", "a.xlsx"])
def test_each_format_round_trips(name, tmp_path):
    write_table(read_table(write_file(tmp_path, CLEAN_CSV)), tmp_path / name)
    assert_matches_clean_table(read_table(tmp_path / name))
    assert sorted(os.listdir(tmp_path)) == [name, "table.csv"]


def test_sheet_is_selected_by_name(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        pd.DataFrame({"notes": []}).to_excel(workbook, sheet_name="Notes")
        clean = read_table(write_file(tmp_path, CLEAN_CSV))
        clean.to_excel(workbook, sheet_name="Data", index=False, startrow=2)
    assert_matches_clean_table(read_table(tmp_path / "a.xlsx", sheet="Data", skip_rows=2))
    with pytest.raises(ValueError, match="pass --sheet"):
        read_table(tmp_path / "a.xlsx")


def test_text_columns_are_read_as_strings(tmp_path):
    frame = read_table(write_file(tmp_path, "code ,x\n007,007\n"), text=["code"])
    assert frame.to_dict("list") == {"code": ["007"], "x": [7]}


def test_zstandard_round_trips(tmp_path):
    pytest.importorskip("zstandard")
    write_table(read_table(write_file(tmp_path, CLEAN_CSV)), tmp_path / "a.tsv.zst")
    assert_matches_clean_table(read_table(tmp_path / "a.tsv.zst"))
