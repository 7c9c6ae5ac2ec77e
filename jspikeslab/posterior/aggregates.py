"""The column statistics that replace the training rows in a saved result."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from ..missing.imputation import MissingCounts
from ..missing.new_rows import NewRowModel
from .correlations import StoredCorrelations
from .training import raise_rows_required


@dataclass(frozen=True, eq=False)
class TrainingAggregates:
    """A substitute for `TrainingData` in prediction, credible sets, printing and diagnostics.

    Attributes:
        columns: The sorted indices of the columns that `std` and `row_model` cover.
        std: Their standard deviations, from `TrainingData.compute_std`.
        is_weighted: Whether the fit had precision weights.
        row_model: The covariate distribution, for new rows with missing values.
        correlations: The correlations that the search for credible sets requires.
        missing_counts: The numbers of missing values in the training data.
    """

    columns: np.ndarray
    std: np.ndarray
    is_weighted: bool
    row_model: NewRowModel
    correlations: StoredCorrelations
    missing_counts: MissingCounts

    has_response = False

    def get_rows(self, operation: str) -> NoReturn:
        """Raise a ValueError that names `operation` and `include_data`."""
        raise_rows_required(operation)

    def compute_std(self, columns: np.ndarray, n: int) -> np.ndarray:
        """Return the stored standard deviations of `columns`."""
        return self.std[np.searchsorted(self.columns, columns)]
