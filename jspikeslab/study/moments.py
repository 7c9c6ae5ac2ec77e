"""Streaming means and standard errors."""

import numpy as np


class RunningMoments:
    """Running moments of several scores in several groups. NaN values are ignored.

    Examples:
        >>> moments = RunningMoments(group_count=1, score_count=2)
        >>> moments.add_rows(0, np.array([[1.0, np.nan]]))
        >>> moments.add_rows(0, np.array([[3.0, 5.0]]))
        >>> [estimate.ravel().tolist() for estimate in moments.compute_estimates()]
        [[2.0, 5.0], [1.0, nan]]
    """

    def __init__(self, group_count: int, score_count: int) -> None:
        self._count, self._total, self._sum_of_squares = np.zeros((3, score_count, group_count))

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def add_rows(self, group: int, rows: np.ndarray) -> None:
        """Merge `rows`, of shape (row, score), into the moments of `group`."""
        old_count, count = self._count[:, group], np.count_nonzero(~np.isnan(rows), axis=0)
        total = np.nansum(rows, axis=0)
        mean_shift = total / count - self._total[:, group] / old_count
        between_squares = np.where(
            old_count * count > 0, mean_shift**2 * old_count * count / (old_count + count), 0
        )
        within_squares = np.nansum((rows - total / count) ** 2, axis=0)
        self._sum_of_squares[:, group] += within_squares + between_squares
        self._total[:, group] += total
        self._count[:, group] += count

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_estimates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and their standard errors, each of shape (score, group)."""
        mean = self._total / self._count
        standard_error = np.sqrt(self._sum_of_squares / (self._count * (self._count - 1)))
        return mean, np.where(np.isfinite(mean), standard_error, np.nan)
