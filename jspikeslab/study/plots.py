"""Figures of a study's summary, on seaborn's facet grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from ..posterior.plots import SET_COLORS
from .labels import format_score_title, format_value
from .scores import PROPORTION_SCORES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.container import ErrorbarContainer
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

PANEL_SIZE = (3.3, 2.6)  # inches
MAX_PANEL_COLUMNS, MAX_PANELS = 3, 100
COLORS = (*SET_COLORS, "#000000")
MARKERS, LINE_STYLES = "osD^vPX", ("-", "--", ":", "-.")
ERROR_BAR_STANDARD_ERRORS = 2
DODGE_WIDTH = 0.4  # the range of the lines' horizontal offsets, as a fraction of a category
LOG_AXIS_RATIO = 8  # by default an integer axis is logarithmic if max / min is at least this
MAX_TICKS = 8
MAX_HORIZONTAL_LABEL_LENGTH = 30  # the total length of the categories' labels
AXIS_TITLES = {"epsilon_n": r"$\epsilon_n = \sqrt{s \log p \,/\, n}$"}


@dataclass(frozen=True)
class SummaryPlot:
    """The points of a figure. Each series has one entry per row of `summary`.

    Attributes:
        x: The horizontal coordinates, which are numbers or the names of categories.
        hues: The labels that select colours. The categories include those of omitted settings.
        styles: The labels that distinguish lines of the same colour.
    """

    summary: pd.DataFrame
    x: pd.Series
    x_title: str
    hues: pd.Series
    styles: pd.Series
    xscale: str | None
    yscale: str

    def draw_axes(self, ax: Axes, metric: str) -> Figure:
        """Draw one metric into an existing Axes."""
        handles = self._draw_panel(ax, self.summary.index, metric)
        if len(handles) > 1:
            ax.legend(handles.values(), handles.keys(), frameon=False)
        return cast("Figure", ax.figure.figure)  # the root of a subfigure

    def draw_grid(self, metrics: Sequence[str], facets: Mapping[str, pd.Series]) -> Figure:
        """Draw a panel per metric and facet. `facets` maps "row" and "col" to panel titles."""
        try:
            import seaborn
        except ImportError as error:
            raise ImportError(
                "Plotting requires seaborn: pip install 'jspikeslab[plot]'"
            ) from error
        points = pd.DataFrame({"point": self.summary.index, **facets}, self.summary.index)
        points = points.merge(pd.DataFrame({"metric": metrics}), how="cross")
        panel_count = len(metrics) * np.prod([titles.nunique() for titles in facets.values()])
        if panel_count > MAX_PANELS:
            raise ValueError(
                f"A figure must have at most {MAX_PANELS} panels, got {panel_count}. Pass fewer "
                "metrics, or select settings with `where`."
            )
        layout: dict[str, object] = {"row": "metric", "col": "metric"} | {
            key: key for key in facets
        }
        if not facets:
            layout = {"col": "metric", "col_wrap": min(len(metrics), MAX_PANEL_COLUMNS)}
        sharey = {(): False, ("col",): "row", ("row",): "col"}.get(tuple(facets), True)
        width, height = PANEL_SIZE
        grid = seaborn.FacetGrid(
            points, **layout, sharex=False, sharey=sharey, height=height, aspect=width / height
        )
        handles: dict[str, ErrorbarContainer] = {}
        for (row, column, _), panel in grid.facet_data():
            ax = grid.facet_axis(row, column, modify_state=False)
            if panel.empty:
                ax.set_axis_off()
                continue
            handles |= self._draw_panel(ax, pd.Index(panel["point"]), panel["metric"].iloc[0])
            title = ", ".join(panel[key].iloc[0] for key in facets)
            ax.set_title(_escape_mathtext(title), fontsize="medium")
            if sharey in ("row", True) and column > 0:
                ax.set_ylabel("")
        figure = grid.figure
        figure.set_layout_engine("constrained")
        if len(handles) > 1:
            legend = figure.legend(
                handles.values(), handles.keys(), loc="outside right center", frameon=False
            )
            legend_width, legend_height = legend.get_window_extent().size / figure.dpi
            figure.set_figwidth(figure.get_figwidth() + legend_width)
            figure.set_figheight(max(figure.get_figheight(), legend_height))
        return figure

    def _draw_panel(self, ax: Axes, points: pd.Index, metric: str) -> dict[str, ErrorbarContainer]:
        """Draw the rows `points` of the summary, and return the lines by their legend labels."""
        is_numeric = pd.api.types.is_numeric_dtype(self.x)
        codes, categories = pd.factorize(self.x)
        mean = self.summary[metric].where(np.isfinite(self.summary[metric]))
        half_width = ERROR_BAR_STANDARD_ERRORS * self.summary[f"{metric}_se"].fillna(0)
        maximum = 1 if metric in PROPORTION_SCORES else np.inf
        frame = pd.DataFrame(
            {
                "x": self.x.astype(float) if is_numeric else codes,
                "mean": mean,
                "below": half_width.clip(upper=mean).clip(lower=0),
                "above": half_width.clip(upper=maximum - mean).clip(lower=0),
                "hue": self.hues.cat.codes,
                "style": pd.factorize(self.styles)[0],
            }
        ).loc[points]
        frame = frame.dropna().sort_values(["x", "hue", "style"])
        if not is_numeric:
            ties = frame.groupby("x")["x"]
            frame["x"] += DODGE_WIDTH * ((ties.cumcount() + 0.5) / ties.transform("size") - 0.5)
        colors, handles = _get_colors(len(self.hues.cat.categories)), {}
        for (hue, style), line in frame.groupby(["hue", "style"]):
            names = self.hues[line.index[0]], self.styles[line.index[0]]
            label = _escape_mathtext(", ".join(filter(None, names)))
            handles[label] = ax.errorbar(
                line["x"],
                line["mean"],
                line[["below", "above"]].to_numpy().T,
                color=colors[hue],
                marker=MARKERS[(hue + style) % len(MARKERS)],
                markersize=4,
                linewidth=1.2,
                linestyle=LINE_STYLES[style % len(LINE_STYLES)] if is_numeric else "",
                label=label,
            )
        if is_numeric:
            self._format_numeric_axis(ax, sorted(categories))
        else:
            ax.set_xticks(range(len(categories)), map(_escape_mathtext, categories))
            ax.set_xlim(-0.5, len(categories) - 0.5)
            if sum(map(len, categories)) > MAX_HORIZONTAL_LABEL_LENGTH:
                for tick_label in ax.get_xticklabels():
                    tick_label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
        if frame.empty:
            ax.text(0.5, 0.5, "undefined", transform=ax.transAxes, horizontalalignment="center")
        if self.yscale == "log" and (frame["mean"] > 0).any():
            ax.set_yscale("log")
            _format_log_axis(ax.yaxis, mean)
        x_title = AXIS_TITLES.get(str(self.x.name), _escape_mathtext(self.x_title))
        ax.set(xlabel=x_title, ylabel=format_score_title(metric))
        ax.spines[["top", "right"]].set_visible(False)
        return handles

    def _format_numeric_axis(self, ax: Axes, values: Sequence[float]) -> None:
        ax.update_datalim([(values[0], 0), (values[-1], 0)], updatey=False)  # as in other panels
        is_integer = pd.api.types.is_integer_dtype(self.x)
        is_wide = is_integer and 0 < LOG_AXIS_RATIO * values[0] <= values[-1]
        if self.xscale == "log" or (self.xscale is None and is_wide):
            ax.set_xscale("log")
            _format_log_axis(ax.xaxis, self.x)
        if is_integer:
            ticks = values[:: -(-len(values) // MAX_TICKS)]
            ax.set_xticks(ticks, map(format_value, ticks))
            ax.set_xticks([], minor=True)


def _format_log_axis(axis: Axis, values: pd.Series) -> None:
    """Label a logarithmic axis with plain numbers, several per decade if its range is narrow."""
    from matplotlib.ticker import LogLocator, NullFormatter

    ratio = values.max() / values[values > 0].min()
    if ratio < 1000:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio > 8 else (1, 1.5, 2, 3, 5, 7)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())


def _get_colors(count: int) -> Sequence[ColorType]:
    from matplotlib import colormaps

    return COLORS if count <= len(COLORS) else list(colormaps["turbo"](np.linspace(0, 1, count)))


def _escape_mathtext(label: object) -> str:
    """Return `label` as text that Matplotlib does not parse as mathtext."""
    return str(label).replace("$", r"\$")
