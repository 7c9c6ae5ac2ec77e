"""Matplotlib plots of a posterior."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.validation import validate_choice, validate_integer
from .correlations import DEFAULT_MIN_PURITY
from .credible import find_credible_sets
from .display import CREDIBLE_LEVEL, format_name, select_displayed_columns, select_top_variables
from .intervals import compute_coefficient_intervals
from .record import PosteriorRecord, get_variable_name
from .selection import find_top_models

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PANEL_SIZE = (6.0, 3.8)  # inches
SET_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito
SET_MARKERS = "osD^v"
NEUTRAL_COLOR = "#8c8c8c"
POSITIVE_COLOR, NEGATIVE_COLOR = SET_COLORS[:2]
SIGN_STYLES = (
    (1, POSITIVE_COLOR, "positive"),
    (-1, NEGATIVE_COLOR, "negative"),
    (0, NEUTRAL_COLOR, "group"),
)
MAX_POINTS = 3000  # smaller PIPs are indistinguishable from the horizontal axis
MAX_NAMED_TICKS = 20
MAX_LEGEND_SETS = 8
MAX_MODEL_VARIABLES = 25
DEFAULT_MODEL_COUNT = 10
DEFAULT_TRACE_CHAINS = 4
MAX_TRACE_DRAWS = 1000


def create_figure(row_count: int = 1, column_count: int = 1, **options: Any) -> tuple[Figure, Any]:
    """Return a new figure and its axes from `matplotlib.pyplot.subplots`, which gets `options`.

    As there, the type of the axes depends on the shape of the grid and on `squeeze`.
    """
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plotting requires Matplotlib: pip install 'jspikeslab[plot]'") from error
    options.setdefault("figsize", (PANEL_SIZE[0] * column_count, PANEL_SIZE[1] * row_count))
    return plt.subplots(row_count, column_count, layout="constrained", **options)


def plot_posterior(post: PosteriorRecord, kind: str, ax: Axes | None, top: int | None) -> Figure:
    """Plot the panel `kind`, or all four panels if `kind` is "overview"."""
    validate_choice("kind", kind, ["overview", *PANELS])
    if top is not None:
        top = validate_integer("top", top, 1)
    if kind == "overview":
        if ax is not None:
            raise ValueError(
                f"kind must be one of {', '.join(PANELS)} when ax is given, got 'overview', which "
                "has several panels."
            )
        plot_functions, axes = list(PANELS.values()), list(create_figure(2, 2)[1].flat)
    else:
        plot_functions, axes = [PANELS[kind]], [create_figure()[1] if ax is None else ax]
    for plot_panel, panel_ax in zip(plot_functions, axes, strict=True):
        plot_panel(post, panel_ax, top)
        panel_ax.spines[["top", "right"]].set_visible(False)
    return axes[0].figure.figure


def _plot_pip(post: PosteriorRecord, ax: Axes, top: int | None) -> None:
    """Plot the PIPs against the column index, and mark the first `top` credible sets."""
    p, columns = post.samples.p, select_top_variables(post.pip, MAX_POINTS)
    ax.vlines(columns, 0, post.pip[columns], color=NEUTRAL_COLOR, linewidth=0.6, alpha=0.6)
    ax.plot(columns, post.pip[columns], ".", color=NEUTRAL_COLOR, markersize=4)
    handles, labels = [], []
    credible_sets = find_credible_sets(post, CREDIBLE_LEVEL, DEFAULT_MIN_PURITY)
    for set_index, credible_set in enumerate(credible_sets[:top]):
        variables = credible_set.variables
        handles += ax.plot(
            variables,
            post.pip[variables],
            linestyle="",
            color=SET_COLORS[set_index % len(SET_COLORS)],
            marker=SET_MARKERS[set_index % len(SET_MARKERS)],
        )
        first_member, *other_members = credible_set.members
        suffix = f" or {len(other_members)} more" if other_members else ""
        labels.append(_escape_name(first_member) + suffix)
    if handles:
        prefix = f"first {MAX_LEGEND_SETS} " if len(handles) > MAX_LEGEND_SETS else ""
        ax.legend(
            handles[:MAX_LEGEND_SETS],
            labels[:MAX_LEGEND_SETS],
            title=f"{prefix}{CREDIBLE_LEVEL:.0%} sets",
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
        )
    if p <= MAX_NAMED_TICKS:
        ax.set_xticks(range(p), [_format_variable_name(post, j) for j in range(p)], rotation=90)
    else:
        ax.set_xlabel("column")
    margin = max(0.5, 0.02 * p)
    ax.set(xlim=(-margin, p - 1 + margin), ylim=(-0.02, 1.05))
    ax.set(ylabel="PIP", title="Inclusion probabilities")


def _plot_coefficients(post: PosteriorRecord, ax: Axes, top: int | None) -> None:
    """Plot the means and credible intervals of the `top` variables with the largest PIPs."""
    columns = select_displayed_columns(post, top)
    rows = np.arange(len(columns))
    bounds = compute_coefficient_intervals(post.samples, columns, CREDIBLE_LEVEL, post.unidentified)
    ax.axvline(0, color=NEUTRAL_COLOR, linewidth=0.8)
    ax.hlines(rows, *bounds.T, color=POSITIVE_COLOR)
    ax.plot(post.coef[columns], rows, "o", color=POSITIVE_COLOR)
    ax.set_yticks(rows, [f"{_format_variable_name(post, j)} ({post.pip[j]:.2f})" for j in columns])
    ax.set(ylim=(len(columns) - 0.5, -0.5), ylabel="variable (PIP)", title="Coefficients")
    ax.set_xlabel(f"posterior mean and {CREDIBLE_LEVEL:.0%} interval, over all models")


def _plot_top_models(post: PosteriorRecord, ax: Axes, top: int | None) -> None:
    """Plot the `top` most probable models as a grid, coloured by the signs of `post.coef`."""
    models, probabilities = find_top_models(post.samples, top or DEFAULT_MODEL_COUNT)
    leads = post.samples.lead_indices
    all_columns = np.unique(leads[np.concatenate(models)])
    columns = all_columns[select_top_variables(post.pip[all_columns], MAX_MODEL_VARIABLES)]
    is_included = np.array([np.isin(columns, model) for model in models])
    signs = np.where(np.bincount(leads)[columns] > 1, 0, np.copysign(1, post.coef[columns]))
    for sign, color, label in SIGN_STYLES:
        x, y = np.nonzero(is_included & (signs == sign))
        if len(x):
            ax.bar(x, 0.9, 0.9, y - 0.45, color=color, label=label)
    if len(columns):
        ax.legend(title="mean coefficient", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    ax.set_xticks(range(len(models)), [f"{value:.2g}" for value in probabilities], rotation=90)
    ax.set_yticks(range(len(columns)), [_escape_name(get_variable_name(post, j)) for j in columns])
    ax.set(xlim=(-0.5, len(models) - 0.5), ylim=(max(len(columns), 1) - 0.5, -0.5))
    is_truncated = len(columns) < len(all_columns)
    suffix = f" ({len(columns)} of {len(all_columns)} variables)" if is_truncated else ""
    ax.set(xlabel="posterior probability", title=f"Most probable models{suffix}")


def _plot_traces(post: PosteriorRecord, ax: Axes, top: int | None) -> None:
    """Plot traces of the model size, and of sigma or the intercept, for the first `top` chains."""
    chain_count, draw_count = post.samples.shape
    plotted_count = min(chain_count, top or DEFAULT_TRACE_CHAINS)
    draw_indices = np.arange(0, draw_count, -(-draw_count // MAX_TRACE_DRAWS))
    traces = {"model size": post.samples.get_scalar_site("size")}
    if post.likelihood.has_noise_variance:
        traces["sigma"] = np.sqrt(post.samples.get_scalar_site("sigma2"))
    else:
        traces["intercept"] = post.samples.get_scalar_site("intercept")
    ax.set_title(f"Traces of {plotted_count} of {chain_count} chains")
    ax.set_axis_off()
    upper_ax = ax.inset_axes((0, 0.53, 1, 0.47))
    lower_ax = ax.inset_axes((0, 0, 1, 0.47), sharex=upper_ax)
    for trace_ax, (name, values) in zip((upper_ax, lower_ax), traces.items(), strict=True):
        thinned_values = values[:plotted_count, draw_indices]
        trace_ax.plot(draw_indices, thinned_values.T, linewidth=0.6, alpha=0.7)
        trace_ax.set_ylabel(name)
        trace_ax.spines[["top", "right"]].set_visible(False)
    upper_ax.locator_params(axis="y", integer=True)
    upper_ax.tick_params(labelbottom=False)
    lower_ax.set_xlabel("draw")


def _format_variable_name(post: PosteriorRecord, column: int) -> str:
    return _escape_name(post.schema.names[column])


def _escape_name(name: str) -> str:
    """Return `name`, escaped so that Matplotlib does not parse it as mathtext."""
    return format_name(name).replace("$", r"\$")


PANELS = {
    "pip": _plot_pip,
    "coef": _plot_coefficients,
    "models": _plot_top_models,
    "trace": _plot_traces,
}
