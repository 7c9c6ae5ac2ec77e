"""The correlation between two groups of columns: their root mean square canonical correlation.

It depends only on the groups' spans. It is the absolute correlation for two single columns, the
multiple correlation for a column and a group, and 1 if one span contains the other.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ..data.identification import COLLINEARITY_TOLERANCE

Correlator = Callable[[np.ndarray | slice, np.ndarray | slice], np.ndarray]
"""Maps two sets of indices into a list of columns to the matrix of their absolute correlations."""


def build_span_correlator(spans: list[np.ndarray], dtype: DTypeLike) -> Correlator:
    """Return the `Correlator` of groups, each given as (columns, rows) centred unit vectors."""
    from scipy.linalg import orth

    bases = [orth(span.T, COLLINEARITY_TOLERANCE**0.5).T.astype(dtype) for span in spans]
    ranks = np.array([len(basis) for basis in bases])

    def stack_bases(selection: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the selected groups' basis vectors, and the index of each group's first one."""
        vectors = np.vstack([bases[index] for index in np.arange(len(bases))[selection]])
        return vectors, np.cumsum(ranks[selection]) - ranks[selection]

    def correlate_groups(first: np.ndarray | slice, second: np.ndarray | slice) -> np.ndarray:
        min_ranks = np.minimum.outer(ranks[first], ranks[second])
        if not min_ranks.size:
            return np.zeros(min_ranks.shape)
        (left, left_starts), (right, right_starts) = stack_bases(first), stack_bases(second)
        squares = np.add.reduceat(np.square(left @ right.T), left_starts, axis=0)
        return np.sqrt(np.add.reduceat(squares, right_starts, axis=1) / min_ranks)

    return correlate_groups
