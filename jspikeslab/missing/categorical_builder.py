"""Build the padded `CategoricalModel` of a data set."""

import numpy as np

from ..core.padding import round_up
from ..data.dataset import Dataset
from ..data.design_matrix import DesignMatrix
from .categorical import CategoricalModel
from .indices import MissingIndices
from .padding import pad_to_shape, tabulate_by_row


def build_categorical_model(
    dataset: Dataset, design: DesignMatrix, missing: MissingIndices
) -> CategoricalModel:
    """Return a model with one node for each of `missing.dummy_columns`."""
    columns, factor_count = missing.dummy_columns, len(missing.factor_columns)
    dummy_counts = np.array([len(dummies) for dummies in missing.factor_columns])
    node_count, first_nodes = round_up(len(columns), 4, 4), np.cumsum(dummy_counts) - dummy_counts
    values = dataset.standardize_columns(columns)
    rows, missing_factors = tabulate_by_row(
        np.isnan(values[:, first_nodes]), np.arange(factor_count), factor_count
    )
    offsets = np.arange(dummy_counts.max())
    nodes = np.where(offsets < dummy_counts[:, None], first_nodes[:, None] + offsets, node_count)
    nodes_by_factor = pad_to_shape(nodes, (factor_count + 1, len(offsets)), node_count)
    return CategoricalModel(
        columns=pad_to_shape(columns, node_count, design.p),
        first_node=pad_to_shape(np.repeat(first_nodes, dummy_counts), node_count, 0),
        zero_value=pad_to_shape(np.fmin.reduce(values), node_count, 0, design.dtype),
        one_value=pad_to_shape(np.fmax.reduce(values), node_count, 0, design.dtype),
        rows=rows,
        sweep_nodes=nodes_by_factor[missing_factors.T],
    )
