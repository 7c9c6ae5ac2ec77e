"""A study's results: the table of rows, and its summary over replicates."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.validation import validate_choice, validate_integer
from ..io.files import write_atomically
from ..io.tables import escape_formula
from .grid import Labels
from .labels import (
    NAME_COLUMNS,
    find_varying_columns,
    format_score_title,
    format_settings,
    format_value,
)
from .moments import RunningMoments
from .plots import SummaryPlot
from .scores import TEXT_COLUMNS
from .specification import read_specification
from .store import RESULTS_FILE_NAME, SUMMARY_FILE_NAME, ResultRow
from .tables import format_estimate, format_latex, format_markdown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CSV_CHUNK_ROW_COUNT = 10_000
PRINTED_SCORES = ("l2_error", "power", "fdp", "true_model_mass", "coverage", "converged")
DEFAULT_METRICS = ("l2_error", "power", "fdp", "true_model_mass", "coverage", "sigma_hat")
MAX_PRINTED_SETTINGS = 60
MAX_DIGITS = 15
SCALES = ("linear", "log")

Metrics = str | Sequence[str] | None

_read_results = partial(
    pd.read_csv, dtype=dict.fromkeys(TEXT_COLUMNS, object), keep_default_na=False, na_values=[""]
)


class StudyResult:
    """The results in a study's output directory, as `Study.run` and `Study.load` return them.

    The object holds no rows. `table` and the methods read `results.csv` on each use, so they
    also work on an unfinished study and while another process is running it. Printing the object
    shows the main scores of each setting, with their Monte Carlo standard errors.

    Args:
        folder: The output directory of a study.

    Attributes:
        folder: The output directory, as a `pathlib.Path`.
        settings: A data frame with one row per setting, indexed by `setting`, and one column per
            data, prior and fit setting. A setting that does not apply to a row is missing in it.

    Raises:
        FileNotFoundError: If the directory has no `specification.json`.
        ValueError: If that file is damaged or has an unsupported format version.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        specification = read_specification(self.folder)
        self._scores = specification["scores"]
        self._labels = [_format_labels(setting["labels"]) for setting in specification["settings"]]
        self.settings = _build_settings_frame(self._labels)[specification["labels"]]
        # The columns of the data come first, and those of a method begin with one of these names.
        method_start = self.settings.columns.isin(NAME_COLUMNS).argmax()
        self._data_columns = list(self.settings.columns[:method_start])

    @property
    def table(self) -> pd.DataFrame:
        """The contents of `results.csv`, with one row per setting and finished replicate.

        The columns are `setting`, `replicate`, those of `settings`, the scores, `error` (why the
        fit failed) and `note`. A score that is undefined for a row is NaN.
        """
        return _read_results(self.folder / RESULTS_FILE_NAME)

    @property
    def axes(self) -> list[str]:
        """The columns of `settings` that vary, and therefore distinguish its rows."""
        return find_varying_columns(self.settings)

    @property
    def methods(self) -> pd.Series:
        """The name of each setting's method: the values of its prior and fit settings that vary."""
        return self._name_methods()

    def summary(self) -> pd.DataFrame:
        """Return the mean of each score over the finished replicates of each setting.

        Returns:
            A data frame with one row per setting. Its columns are `setting`, those of `settings`,
                `replicates` (the number finished), `failed` (the number with an `error`), and each
                score's mean followed by its Monte Carlo standard error in `<score>_se`. A mean
                omits the replicates whose score is NaN.
        """
        moments = RunningMoments(len(self.settings), len(self._scores))
        replicate_counts, failure_counts = np.zeros((2, len(self.settings)), int)
        with _read_results(
            self.folder / RESULTS_FILE_NAME,
            usecols=["setting", "error", *self._scores],
            chunksize=CSV_CHUNK_ROW_COUNT,
        ) as chunks:
            for chunk in chunks:
                values, has_error = (
                    chunk[self._scores].to_numpy(float),
                    chunk["error"].notna().array,
                )
                for setting, rows in chunk.groupby("setting").indices.items():
                    moments.add_rows(setting, values[rows])
                    replicate_counts[setting] += len(rows)
                    failure_counts[setting] += has_error[rows].sum()
        columns = {"replicates": replicate_counts, "failed": failure_counts}
        for name, mean, se in zip(self._scores, *moments.compute_estimates(), strict=True):
            columns |= {name: mean, f"{name}_se": se}
        return self.settings.join(pd.DataFrame(columns)).reset_index()

    def compare_methods(self, baseline: str, metrics: Metrics = None) -> pd.DataFrame:
        """Return the mean paired difference between each method and `baseline` on the same data.

        Args:
            baseline: One of the names in `methods`.
            metrics: The scores to compare. The default is that of `plot`.

        Returns:
            A data frame with one row per setting of another method. Its columns are `setting`, the
                data settings that vary, `method`, `pairs` (the number of replicates that both
                methods fitted), and each score's mean of method minus baseline, followed by its
                Monte Carlo standard error in `<score>_se`. A mean omits the pairs that have NaN.
        """
        methods = self.methods
        is_baseline = methods == validate_choice("baseline", baseline, dict.fromkeys(methods))
        if is_baseline.all():
            raise ValueError(f"A comparison requires two methods, got only {baseline!r}.")
        scores = self._select_scores(metrics)
        rows = _read_results(
            self.folder / RESULTS_FILE_NAME, usecols=["setting", "replicate", "error", *scores]
        )
        rows = rows[rows.pop("error").isna()].astype(dict.fromkeys(scores, float))
        rows["data"] = rows["setting"].map(format_settings(self.settings, self._data_columns))
        rows = rows.set_index(["data", "replicate"])
        is_baseline_row = rows["setting"].map(is_baseline).astype(bool)
        pairs = rows[~is_baseline_row].join(
            rows[is_baseline_row].add_suffix(" baseline"), how="inner"
        )
        differences = pairs[scores] - pairs[[f"{name} baseline" for name in scores]].to_numpy()
        groups = differences.groupby(pairs["setting"].to_numpy())
        comparison = self.settings[self._get_data_axes()].assign(method=methods)[~is_baseline]
        comparison["pairs"] = groups.size().reindex(comparison.index, fill_value=0)
        for name in scores:
            comparison[name], comparison[f"{name}_se"] = groups[name].mean(), groups[name].sem()
        return comparison.reset_index()

    def to_markdown(
        self, metrics: Metrics = None, *, baseline: str | None = None, digits: int = 3
    ) -> str:
        """Return a Markdown table of mean scores, with standard errors in parentheses.

        Args:
            metrics: The scores, one per column. The default is that of `plot`.
            baseline: If given, the table has the paired differences of `compare_methods`.
            digits: The number of decimal places.
        """
        return format_markdown(*self._prepare_table(metrics, baseline, digits))

    def to_latex(
        self, metrics: Metrics = None, *, baseline: str | None = None, digits: int = 3
    ) -> str:
        """Return the table of `to_markdown` as a LaTeX `tabular`, which requires booktabs."""
        return format_latex(*self._prepare_table(metrics, baseline, digits))

    def plot(
        self,
        metrics: Metrics = None,
        x: str | None = None,
        *,
        row: str | None = None,
        col: str | None = None,
        where: Mapping[str, object] | None = None,
        xscale: str | None = None,
        yscale: str = "linear",
        ax: Axes | None = None,
    ) -> Figure:
        """Plot mean scores with error bars of two Monte Carlo standard errors.

        A method has the same colour in every figure of a study. Error bars end at the limits of
        their score's range.

        Args:
            metrics: The scores to plot, one per panel. The default is those of "l2_error",
                "power", "fdp", "true_model_mass", "coverage" and "sigma_hat" that have values.
            x: The setting or score on the horizontal axis; by default the first of `axes` that
                applies to every setting. Each combination of the other axes is one line.
            row: A setting with one row of panels per value.
            col: A setting with one column of panels per value.
            where: The settings to plot, as a value or a list of values for each key. The key
                "method" takes the names in `methods`.
            xscale: "linear" or "log". By default a wide range of integers is logarithmic.
            yscale: "linear" or "log".
            ax: A Matplotlib Axes to draw into. It requires one metric, and no `row` or `col`.

        Returns:
            A new Matplotlib figure, or that of `ax`.
        """
        validate_choice("yscale", yscale, SCALES)
        if xscale is not None:
            validate_choice("xscale", xscale, SCALES)
        scores, summary = self._select_scores(metrics), self.summary()
        summary = summary.assign(method=self.methods)
        for name, values in (where or {}).items():
            validate_choice("A key of where", name, ["setting", *self.settings.columns])
            summary = _filter_settings(summary, name, values)
        facet_columns = {
            key: validate_choice(key, name, list(self.settings.columns))
            for key, name in {"row": row, "col": col}.items()
            if name is not None
        }
        if len(scores) > 1 and (ax is not None or len(facet_columns) == 2):
            raise ValueError(
                f"metrics must be one score if ax, or both row and col, are given, got {scores}."
            )
        if ax is not None and facet_columns:
            raise ValueError(f"ax is one panel, so row and col must be None, got {facet_columns}.")
        varying_columns = find_varying_columns(summary[self.settings.columns])
        panels = summary.groupby(format_settings(summary, list(facet_columns.values())))
        axes = [name for name in varying_columns if panels[name].nunique(dropna=False).max() > 1]
        if x is None:
            x = next((name for name in axes if summary[name].notna().all()), "method")
        validate_choice("x", x, ["setting", *self.settings.columns, *self._scores])
        if summary[x].isna().all():
            raise ValueError(f"x must have a value in a plotted setting, got {x!r}.")
        summary = summary[summary[x].notna()]
        is_numeric = pd.api.types.is_numeric_dtype(summary[x]) and x != "setting"
        if xscale == "log" and not (is_numeric and (summary[x] > 0).all()):
            values = summary[x].unique().tolist()
            raise ValueError(f"xscale='log' requires positive values of {x}, got {values}.")

        x_axes = ("n", "p", "s") if x == "epsilon_n" else (x,)
        line_axes = [name for name in axes if name in self._data_columns and name not in x_axes]
        hues, styles = self._name_methods(x if is_numeric else None), line_axes
        if hues.nunique() == 1:  # one method leaves the colours to the data settings
            hues, styles = format_settings(self.settings, line_axes), []
        plot = SummaryPlot(
            summary=summary,
            x=summary[x] if is_numeric else summary[x].map(format_value),
            x_title=format_score_title(x) if x in self._scores else x.replace("_", " "),
            hues=hues.astype(pd.CategoricalDtype(hues.unique()))[summary.index],
            styles=format_settings(summary, styles),
            xscale=xscale,
            yscale=yscale,
        )
        if ax is not None:
            return plot.draw_axes(ax, scores[0])
        facets = {
            key: format_settings(summary, [name]).replace("", f"no {name}")
            for key, name in facet_columns.items()
        }
        return plot.draw_grid(scores, facets)

    def __repr__(self) -> str:
        summary = self.summary()
        printed = summary[["setting", *self.axes, "replicates"]].astype(object).fillna("")
        if summary["failed"].any():
            printed["failed"] = summary["failed"]
        for name in PRINTED_SCORES:
            if summary[name].notna().any():
                printed[name] = list(map(format_estimate, summary[name], summary[f"{name}_se"]))
        lines = [
            printed.to_string(index=False, max_rows=MAX_PRINTED_SETTINGS),
            "",
            "Means over replicates, with Monte Carlo standard errors in brackets.",
            f"Every row: {self.folder / RESULTS_FILE_NAME}",
            f"Every score's mean: {self.folder / SUMMARY_FILE_NAME}",
        ]
        if summary["failed"].any():
            lines.append(f"{summary['failed'].sum()} fits failed; see the column `error`.")
        return "\n".join(lines)

    def write_rows(self, rows: Iterable[tuple[int, int, ResultRow]]) -> None:
        """Replace `results.csv` atomically, in constant memory. `Study.run` calls this.

        Args:
            rows: The setting index, the replicate index and the scores of each row.
        """
        names = ["setting", "replicate", *self.settings.columns, *self._scores, *TEXT_COLUMNS]
        escaped_labels = [
            {name: escape_formula(label) for name, label in labels.items()}
            for labels in self._labels
        ]
        with (
            write_atomically(self.folder / RESULTS_FILE_NAME) as path,
            path.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(map(escape_formula, names))
            for setting, replicate, row in rows:
                indices = {"setting": setting, "replicate": replicate}
                texts = {name: escape_formula(row[name]) for name in TEXT_COLUMNS if name in row}
                writer.writerow(
                    map({**indices, **escaped_labels[setting], **row, **texts}.get, names)
                )

    def _get_data_axes(self) -> list[str]:
        return find_varying_columns(self.settings[self._data_columns])

    def _name_methods(self, omitted_column: str | None = None) -> pd.Series:
        """Return `methods`, without the value of `omitted_column`."""
        columns = [name for name in self.axes if name not in (*self._data_columns, omitted_column)]
        if self.settings["method"].nunique() > 1 or "preset" not in columns:
            columns = list(dict.fromkeys(["method", *columns]))
        return format_settings(self.settings, columns).rename("method")

    def _select_scores(self, metrics: Metrics) -> list[str]:
        """Validate `metrics`. The default is those of `DEFAULT_METRICS` that have values."""
        if metrics is None:
            summary = self.summary()
            return [name for name in DEFAULT_METRICS if summary[name].notna().any()] or [
                "converged"
            ]
        names = [metrics] if isinstance(metrics, str) else dict.fromkeys(metrics)
        if not names:
            raise ValueError(f"metrics must not be empty. Choose from: {', '.join(self._scores)}.")
        return [validate_choice("metric", name, self._scores) for name in names]

    def _prepare_table(
        self, metrics: Metrics, baseline: str | None, digits: int
    ) -> tuple[pd.DataFrame, list[str], list[str], int]:
        """Return the arguments of `format_markdown` and `format_latex`."""
        digits = validate_integer("digits", digits, 0, MAX_DIGITS)
        scores, keys = self._select_scores(metrics), [*self._get_data_axes(), "method"]
        if baseline is None:
            estimates = self.summary().assign(method=self.methods)
            keys += ["failed"] if estimates["failed"].any() else []
        else:
            estimates = self.compare_methods(baseline, scores)
            estimates["method"] += f" vs {baseline}"
            keys += ["pairs"] if estimates["pairs"].nunique() > 1 else []
        return estimates, keys, scores, digits


def _filter_settings(summary: pd.DataFrame, name: str, values: object) -> pd.DataFrame:
    """Return the settings in which `name` has one of `values`, or to which it does not apply."""
    column = summary[name]
    is_match = column.isin(values if pd.api.types.is_list_like(values) else [values])
    if not is_match.any():
        choices = column.dropna().unique().tolist()
        raise ValueError(f"where[{name!r}] must be among {choices}, got {values!r}.")
    return summary[is_match | column.isna()]


def _format_labels(labels: Labels) -> Labels:
    return {
        name: str(value) if isinstance(value, list) else value for name, value in labels.items()
    }


def _build_settings_frame(records: list[Labels]) -> pd.DataFrame:
    """Return one row per setting. An integer column with missing values has the dtype Int64."""
    frame = pd.DataFrame(records).rename_axis("setting")
    integer_columns = [
        name
        for name in frame.select_dtypes(float).columns
        if all(type(labels.get(name, 0)) is int for labels in records)
    ]
    return frame.astype(dict.fromkeys(integer_columns, "Int64"))
