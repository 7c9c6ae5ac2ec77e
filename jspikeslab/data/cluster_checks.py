"""Reject clusters whose variance the data cannot identify."""

import numpy as np

from .dataset import Dataset
from .moments import is_constant


def check_clusters(dataset: Dataset) -> None:
    """Raise ValueError if the intercept or the noise is confounded with the cluster effects."""
    inputs = dataset.row_inputs
    if inputs.clusters is None:
        return
    labels, first_rows, codes = np.unique(inputs.clusters, return_index=True, return_inverse=True)
    if len(labels) == 1:
        raise ValueError(
            f"clusters must have at least 2 distinct labels, got only {labels.item()!r}: the "
            "effect of a single cluster is the intercept. Omit clusters."
        )
    if len(labels) == dataset.n:
        # Weights and trials vary the noise between rows, which separates it from the effects.
        if dataset.weights is None and inputs.trials is None:
            raise ValueError(
                f"clusters must have a label with at least 2 rows, got {dataset.n} clusters of one "
                "row each, whose effects cannot be distinguished from the noise. Omit clusters."
            )
    elif dataset.family.has_noise_variance:
        y, first_y = dataset.adjusted_y, dataset.adjusted_y[first_rows[codes]]
        if is_constant(np.minimum(y, first_y), np.maximum(y, first_y), dataset.y_eps).all():
            raise ValueError(
                f"y is constant within each of the {len(labels)} clusters, so sigma would be 0. "
                "Fit one row per cluster, and omit clusters."
            )
