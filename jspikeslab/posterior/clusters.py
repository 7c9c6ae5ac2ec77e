"""The random intercepts of a result. The effects are in the sorted order of the training labels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .intervals import compute_tail_probability
from .record import PosteriorRecord

if TYPE_CHECKING:
    import pandas as pd


class RowEffects:
    """The cluster effects of a set of rows, in the draws `draw_indices`.

    A row is in a new cluster if its label was not in the fit, or if `labels` is None.
    """

    def __init__(
        self, post: PosteriorRecord, labels: np.ndarray | None, draw_indices: np.ndarray
    ) -> None:
        self._variance = post.samples.get_scalar_site("cluster_sd").take(draw_indices) ** 2
        self._codes, self._draw_indices = None, draw_indices
        if labels is not None:
            known_labels, self._effects = _get_effects(post, "Predicting with clusters")
            codes = np.searchsorted(known_labels, labels).clip(max=len(known_labels) - 1)
            self._codes = np.where(known_labels[codes] == labels, codes, -1)

    def compute_moments(self, rows: slice) -> tuple[np.ndarray | float, np.ndarray]:
        """Return the effects' means and variances, which broadcast to (rows, draws)."""
        if self._codes is None:
            return 0.0, self._variance
        codes = self._codes[rows, None]
        effects = self._effects[self._draw_indices, codes]
        return np.where(codes < 0, 0, effects), np.where(codes < 0, self._variance, 0)


def summarize_effects(post: PosteriorRecord, level: float) -> pd.DataFrame:
    """Return each cluster's posterior mean effect and its equal-tailed interval."""
    import pandas as pd

    if "clusters" not in post.row_input_names:
        raise ValueError("cluster_effects requires a fit with clusters=, got one without it.")
    tail_probability = compute_tail_probability(level)
    labels, effects = _get_effects(post, "cluster_effects")
    lower, upper = np.quantile(effects, [tail_probability, 1 - tail_probability], axis=0)
    columns = {"effect": effects.mean(axis=0, dtype=float), "lower": lower, "upper": upper}
    return pd.DataFrame(columns, index=pd.Index(labels.tolist(), name="cluster"))


def _get_effects(post: PosteriorRecord, operation: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct training labels, and their effects with shape (draws, clusters)."""
    row_labels = post.training.get_rows(operation).row_inputs.clusters
    assert row_labels is not None
    labels, effects = np.unique(row_labels), post.samples.extras["cluster_effects"]
    return labels, effects.reshape(post.samples.count, -1)[:, : len(labels)]
