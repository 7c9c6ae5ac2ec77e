"""The plot of a contraction report."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..posterior.plots import NEGATIVE_COLOR, NEUTRAL_COLOR, POSITIVE_COLOR, create_figure
from .report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_SIZE = (12.0, 3.6)  # inches
BIN_COUNT = 40


def plot_contraction(
    report: Report, distances: np.ndarray, variance_ratios: np.ndarray, false_positives: np.ndarray
) -> Figure:
    """Plot a histogram of each statistic, (draws,), with the bound that the posterior achieves."""
    from matplotlib.ticker import MaxNLocator

    figure, (distance_ax, variance_ax, size_ax) = create_figure(1, 3, figsize=FIGURE_SIZE)
    weights = np.full(len(distances), 1 / len(distances))
    distance_ax.hist(distances, BIN_COUNT, weights=weights, color=NEUTRAL_COLOR)
    distance_ax.axvline(report.l2_radius, color=POSITIVE_COLOR, label="achieved radius")
    rate = report.sigma * report.epsilon_n
    distance_ax.axvline(rate, color=NEGATIVE_COLOR, linestyle="--", label=r"$\sigma_* \epsilon_n$")
    distance_ax.set(xlabel=r"$\|\beta - \beta_*\|$", ylabel="posterior mass", xlim=(0, None))

    variance_error = report.M1_achieved * report.epsilon_n
    max_ratio = (1 + variance_error) / (1 - variance_error)
    variance_ax.hist(variance_ratios, BIN_COUNT, weights=weights, color=NEUTRAL_COLOR)
    label = f"achieved $M_1$ = {report.M1_achieved:.2g}"
    variance_ax.axvline(max_ratio, color=POSITIVE_COLOR, label=label)
    variance_ax.axvline(1 / max_ratio, color=POSITIVE_COLOR)
    variance_ax.set(xlabel=r"$\sigma^2 / \sigma_*^2$")

    masses = np.bincount(false_positives, weights)
    size_ax.bar(np.arange(len(masses)), masses, color=NEUTRAL_COLOR)
    label = f"achieved $K$ = {report.K_achieved:.2g}"
    size_ax.axvline(report.K_achieved * report.s + 0.5, color=POSITIVE_COLOR, label=label)
    size_ax.set(xlabel="false positives")
    size_ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    for ax in (distance_ax, variance_ax, size_ax):
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
        ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle(report.title)
    return figure
