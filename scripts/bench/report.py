"""The benchmark's Markdown tables and its plot of error against time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bench.bias import MAX_Z_SCORE
from bench.runs import Runs

LIBRARY_NAME = "jspikeslab"
BASELINE_NAMES = ("pyblip", "BGLR", "millipede")
MAX_PANEL_COLUMNS = 3


@dataclass
class Trial:
    """The results on one data set: each sampler's runs by duration. Costs use the first."""

    workload: str
    seed: int
    runs: dict[str, list[Runs]] = field(default_factory=dict)
    z_scores: dict[str, float] = field(default_factory=dict)
    enumeration_z_score: float = np.nan

    def get_cost(self, sampler: str) -> float:
        """Return a sampler's cost, or NaN if it was not run."""
        return self.runs[sampler][0].cost if sampler in self.runs else np.nan

    def is_biased(self, sampler: str) -> bool:
        """Return whether `sampler` failed one of the bias checks that were run."""
        return self.z_scores.get(sampler, 0) > MAX_Z_SCORE or (
            sampler == LIBRARY_NAME and self.enumeration_z_score > MAX_Z_SCORE
        )

    def compute_speedup(self, *, unbiased_only: bool = False) -> float:
        """Return the ratio of the lowest baseline cost to the cost of jspikeslab."""
        baselines = [
            sampler
            for sampler in BASELINE_NAMES
            if sampler in self.runs and not (unbiased_only and self.is_biased(sampler))
        ]
        return min(map(self.get_cost, baselines), default=np.nan) / self.get_cost(LIBRARY_NAME)


def compute_geometric_mean(values: Iterable[float]) -> float:
    """Return the geometric mean, NaN if any value is."""
    return float(np.exp(np.mean(np.log(list(values)))))


def format_summary_table(trials: Sequence[Trial]) -> str:
    """Tabulate costs and speed-ups by workload, as geometric means over its data sets."""
    samplers = _list_samplers(trials)
    rows, speedups = [], []
    for workload, group in _group_by_workload(trials).items():
        costs = [
            _format_cell(compute_geometric_mean(trial.get_cost(sampler) for trial in group), ".1e")
            + "*" * any(trial.is_biased(sampler) for trial in group)
            for sampler in samplers
        ]
        speedups.append(compute_geometric_mean(trial.compute_speedup() for trial in group))
        unbiased_speedup = compute_geometric_mean(
            trial.compute_speedup(unbiased_only=True) for trial in group
        )
        is_biased = any(trial.is_biased(LIBRARY_NAME) for trial in group)
        speedup_cells = [
            _format_cell(speedup, ".1f") + "*" * is_biased
            for speedup in (speedups[-1], unbiased_speedup)
        ]
        rows.append([workload, str(len(group)), *costs, *speedup_cells])
    header = ["workload", "data sets", *samplers, "speed-up", "speed-up over unstarred baselines"]
    return (
        f"{format_markdown_table(header, rows)}\n\nGeometric mean of the speed-ups: "
        f"{_format_cell(compute_geometric_mean(speedups), '.1f')}. "
        "A star marks a failed bias check."
    )


def format_detail_table(trials: Sequence[Trial]) -> str:
    """Tabulate every sampler on every data set, with the z-scores of its bias checks."""
    header = ["workload", "data seed", "sampler", "seconds per run", "compilation, s", "cost"]
    rows = [
        [
            trial.workload,
            str(trial.seed),
            sampler,
            f"{runs.seconds.mean():.2f}",
            _format_cell(runs.compile_seconds or np.nan, ".1f"),
            f"{runs.cost:.1e}",
            _format_cell(trial.z_scores.get(sampler, np.nan), ".1f"),
            _format_cell(trial.enumeration_z_score if sampler == LIBRARY_NAME else np.nan, ".1f"),
        ]
        for trial in trials
        for sampler, (runs, *_) in trial.runs.items()
    ]
    return format_markdown_table([*header, "max z, other algorithm", "max z, enumeration"], rows)


def plot_errors(trials: Sequence[Trial], path: Path) -> None:
    """Plot each sampler's error against time; dashed lines extrapolate it as 1 / sqrt(time)."""
    from matplotlib.figure import Figure

    groups = _group_by_workload(trials)
    column_count = min(MAX_PANEL_COLUMNS, len(groups))
    row_count = -(-len(groups) // column_count)
    figure = Figure(figsize=(1.5 + 3.5 * column_count, 3.2 * row_count), layout="constrained")
    samplers = _list_samplers(trials)
    handles = {}
    for i, (workload, group) in enumerate(groups.items()):
        axes = figure.add_subplot(row_count, column_count, i + 1, title=workload)
        for k, sampler in enumerate(samplers):
            if all(sampler in trial.runs for trial in group):
                time, error = _compute_error_curve([trial.runs[sampler] for trial in group])
                (handles[sampler],) = axes.loglog(time, error, "o-", color=f"C{k}")
                time_factors = np.array([1.0, 10.0])
                axes.loglog(
                    time[-1] * time_factors, error[-1] / np.sqrt(time_factors), "--", color=f"C{k}"
                )
    figure.supxlabel("CPU seconds per run (dashes are extrapolated)")
    figure.supylabel("root summed variance of PIPs")
    figure.legend(handles.values(), handles.keys(), loc="outside right upper")
    figure.savefig(path, dpi=130)


def _compute_error_curve(by_data_set: list[list[Runs]]) -> np.ndarray:
    points = [
        (
            compute_geometric_mean(runs.seconds.mean() for runs in duration_runs),
            compute_geometric_mean(np.sqrt(runs.variance.sum()) for runs in duration_runs),
        )
        for duration_runs in zip(*by_data_set, strict=True)
    ]
    return np.array(sorted(points)).T


def _list_samplers(trials: Sequence[Trial]) -> list[str]:
    return list(dict.fromkeys(sampler for trial in trials for sampler in trial.runs))


def _group_by_workload(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.workload, []).append(trial)
    return groups


def _format_cell(value: float, format_spec: str) -> str:
    return "-" if np.isnan(value) else format(value, format_spec)


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
