"""`jspikeslab fit-summary`: file formats, matching by identifier, and errors."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jspikeslab as jss
from jspikeslab.integrations import cli
from tests.api.test_fit_summary_ld import N, P, R, Z, make_prior

IDENTIFIERS = [f"00{j}" for j in range(P)]
TABLE = pd.DataFrame({"SNP": IDENTIFIERS, "BETA": Z / 100, "SE": 0.01, "OBS_CT": N})
TABLE_WITH_IDS = "shuffled.tsv r.ld --ld-ids r.bim"


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command with an enumerated prior, beside its input files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(jss.presets.PRESETS, "castillo", make_prior)
    TABLE.to_csv("ordered.csv", index=False)
    TABLE.sample(P, random_state=0).to_csv("shuffled.tsv", sep="\t", index=False)
    Path("aligned.txt").write_text(TABLE[::-1].to_string(index=False, float_format="%.12g"))
    np.savetxt("r.ld", R, delimiter="\t")
    np.savetxt("r.ld.gz", R, newline=" \n")
    np.save("r.npy", R)
    np.savetxt("r.vcor1", R)
    Path("r.vcor1.vars").write_text("\n".join(IDENTIFIERS))
    Path("r.bim").write_text("".join(f"1\t{name}\t0\t9\tA\tG\n" for name in IDENTIFIERS))
    labels = [f"rs{j}" for j in range(P)]
    pd.DataFrame(R, labels, labels).to_csv("labelled.csv")
    TABLE.assign(SNP=labels)[::-1].to_csv("rs.csv", index=False)

    def run(arguments):
        status = cli.main(f"fit-summary {arguments} --prior castillo --out out.csv".split())
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "arguments",
    [
        "ordered.csv r.npy",
        "ordered.csv r.ld.gz --n 5e4",
        TABLE_WITH_IDS,
        "shuffled.tsv r.vcor1 --id SNP --beta BETA --se SE --n OBS_CT",
        "aligned.txt r.npy --ld-ids r.vcor1.vars --separator space",
        "rs.csv labelled.csv",
    ],
)
def test_file_formats_give_the_result_of_the_library(run_cli, arguments):
    assert run_cli(arguments)[::2] == (0, "")
    expected = jss.fit_summary(beta_hat=TABLE.BETA, se=TABLE.SE, R=R, n=N, prior=make_prior)
    summary = pd.read_csv("out.csv", dtype={"variable": str})
    np.testing.assert_allclose(summary[["pip", "coef"]].T, [expected.pip, expected.coef], atol=1e-8)
    assert summary.variable[5] in ("005", "rs5")


def test_options_and_unmatched_variables_reach_the_result(run_cli):
    table = TABLE.assign(z=Z, BETA=0).replace({"SNP": {"002": "other"}})
    table.to_csv("partial.csv", index=False)
    status, stdout, stderr = run_cli(
        "partial.csv r.vcor1 --always 000,001 --reference-size 100 --save fit.npz"
    )
    post = jss.load("fit.npz")
    assert (status, stdout, post.always.tolist()) == (0, f"{post}\n", [0, 1])
    assert post.ld.missing == ["002"]
    excess = Z[5] ** 2 / 100
    assert 1 / (1 - post.ld.error) == pytest.approx(1 + excess**3 / (1 + excess**2), rel=0.05)
    assert "1 rows of the table are not in the LD matrix" in stderr and "'other'" in stderr


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        (TABLE[1:], "r.ld", "has 11 rows but the LD matrix has 12"),
        (TABLE.drop(columns="SNP"), "r.vcor1", "Name it with --id"),
        (TABLE.drop(columns="SE"), "r.ld", "must have z-scores, or coefficients and standard"),
        (TABLE.drop(columns="OBS_CT"), "r.ld", "Pass --n"),
        (TABLE.assign(ID=1), "r.ld", "'SNP', 'ID' are ambiguous"),
        (TABLE.assign(SE="0,01"), "r.ld", "Column 'SE' must be numeric, got '0,01'"),
        (TABLE.iloc[[0, 1, 1]], "r.vcor1", "more than one row for '001'"),
        (TABLE, "labelled.csv", "share no identifier"),
        (TABLE, "shuffled.tsv", "must be a square matrix"),
        (TABLE, "labelled.csv --ld-ids r.bim", "differs from the header"),
        (TABLE, "r.ld --ld-ids shuffled.tsv", "one identifier per line"),
        (TABLE, "r.ld --z Z", "--z: There is no column 'Z'"),
        (TABLE, "r.ld --save r.ld", "would overwrite an input"),
    ],
)
def test_error_names_cause(run_cli, table, arguments, message):
    table.to_csv("table.csv", index=False)
    status, _, stderr = run_cli(f"table.csv {arguments}")
    assert status == 1 and message in stderr
