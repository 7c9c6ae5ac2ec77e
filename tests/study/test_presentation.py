"""Paired differences, tables and figures, from rows with known scores."""

import html
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown import markdown
from matplotlib.colors import to_hex
from scipy import stats

import jspikeslab as jss
from jspikeslab.study.plan import Chunk
from jspikeslab.study.tables import format_markdown

REPLICATE_COUNT = 5
MARKUP_NAME = "a|b_ & <i>50%$"
METHODS = ["first", "second", MARKUP_NAME]
# The axes are n, sigma, method and replicate. Methods share most of the noise of a data set.
_rng = np.random.default_rng(0)
ERRORS = _rng.uniform(1, 2, (2, 2, 1, 5)) + _rng.uniform(0, 0.1, (2, 2, 3, 5))
ERRORS[0, 0, 0, 1] = ERRORS[0, 0, 1, 3] = np.nan  # failed fits


def build_rows(chunk):
    errors = ERRORS.reshape(-1, REPLICATE_COUNT)[chunk.setting_index]
    return {
        index: {"error": "failed"}
        if np.isnan(errors[index])
        else {"l2_error": errors[index], "power": int(index > 0), "fdp": int(index == 0)}
        for index in chunk.replicates
    }


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    fit = dict(method=dict.fromkeys(METHODS, lambda X, y, seed: None))
    study = jss.Study(
        replicates=REPLICATE_COUNT, data=dict(n=[20, 200], p=6, sigma=[1, 2]), fit=fit
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Chunk, "run", build_rows)
        return study.run(tmp_path_factory.mktemp("study"))


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def read_html_cells(table):
    cells = re.findall(r"<t[dh](?: [^>]*)?>(.*?)</t[dh]>", markdown(table, extensions=["tables"]))
    assert not any("<" in cell for cell in cells)
    return list(map(html.unescape, cells))


def get_line_colors(ax):
    return {line.get_label(): to_hex(line[0].get_color()) for line in ax.containers}


def test_paired_differences_match_a_paired_t_test(result):
    comparison = result.compare_methods("second", "l2_error")
    assert comparison.method.tolist() == ["first", MARKUP_NAME] * 4
    assert comparison.pairs.tolist() == [3, 4, 5, 5, 5, 5, 5, 5]
    errors, baseline = ERRORS[:, :, [0, 2]], ERRORS[:, :, [1, 1]]
    expected = stats.ttest_rel(errors, baseline, axis=-1, nan_policy="omit").statistic.ravel()
    np.testing.assert_allclose(comparison.l2_error, np.nanmean(errors - baseline, -1).ravel())
    np.testing.assert_allclose(comparison.l2_error / comparison.l2_error_se, expected)
    with pytest.raises(ValueError, match="Did you mean 'second'"):
        result.compare_methods("secnd")


def test_markdown_table_renders_the_names_and_the_estimates(result):
    cells = np.reshape(read_html_cells(result.to_markdown("l2_error", digits=2)), (-1, 5))
    assert cells[0].tolist() == ["n", "sigma", "method", "failed", "Estimation error"]
    estimate = f"{ERRORS[1, 1, 2].mean():.2f} ({stats.sem(ERRORS[1, 1, 2]):.2f})"
    assert cells[-1].tolist() == ["200", "2", MARKUP_NAME, "0", estimate]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.text("ab1 \n\\`*_{}[]()<>#!|&;$~:@", max_size=12))
def test_markdown_renders_any_name_as_text(result, name):
    table = format_markdown(result.settings[:1].assign(method=name), ["method", "n"], [], 3)
    assert read_html_cells(table) == ["method", "n", " ".join(name.split()), "20"]


def test_latex_table_of_differences_escapes_text(result):
    lines = result.to_latex("l2_error", baseline="first").splitlines()
    assert (lines[0], lines[-1]) == (r"\begin{tabular}{llllr}", r"\end{tabular}")
    differences = ERRORS[1, 1, 2] - ERRORS[1, 1, 0]
    estimate = f"{differences.mean():.3f} ({stats.sem(differences):.3f})".replace("-", "$-$")
    name = r"a\textbar{}b\_ \& \textless{}i\textgreater{}50\%\$"
    assert lines[-3] == rf"200 & 2 & {name} vs first & 5 & {estimate} \\"


def test_facets_show_their_settings_with_one_colour_per_method(result):
    figure = result.plot(["l2_error", "power"], x="n", col="sigma", yscale="log")
    figure.draw_without_rendering()
    assert [ax.get_title() for ax in figure.axes] == ["sigma = 1", "sigma = 2"] * 2
    assert (figure.axes[0].get_xscale(), figure.axes[0].get_yscale()) == ("log", "log")
    expected = np.c_[[20, 200], ERRORS[:, 1, 2].mean(-1)]
    np.testing.assert_allclose(figure.axes[1].containers[2][0].get_xydata(), expected)
    colors = get_line_colors(figure.axes[0])
    assert len(set(colors.values())) == len(figure.legends[0].texts) == 3
    other_figure, ax = plt.subplots()
    assert result.plot("fdp", where={"method": "second", "n": 20}, ax=ax) is other_figure
    assert get_line_colors(ax) == {"second": colors["second"]} and ax.get_xlabel() == "sigma"


def test_error_bars_stay_within_the_range_of_a_proportion(result):
    figure = result.plot(["power", "fdp"], x="method", where={"n": 200, "sigma": 1})
    bars = [ax.containers[0][2][0].get_segments()[0][:, 1] for ax in figure.axes]
    np.testing.assert_allclose(bars, [[0.4, 1], [0, 0.6]])  # the standard errors are 0.2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(col="sigm"), "Did you mean 'sigma'"),
        (dict(row="n", col="sigma"), "metrics must be one score"),
        (dict(where={"n": 30}), r"must be among \[20, 200\], got 30"),
        (dict(yscale="ln"), "yscale must be one of"),
        (dict(x="method", xscale="log"), "requires positive values of method"),
    ],
)
def test_invalid_plot_arguments_raise(result, keywords, message):
    with pytest.raises(ValueError, match=message):
        result.plot(**keywords)
