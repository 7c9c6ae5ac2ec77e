"""Least squares with random intercepts integrated out.

Let cluster c have the total row weight W_c, and an effect of variance `variance_ratio * sigma^2`.
Integrating the effect out multiplies the precision of the cluster's mean by
`1 / (1 + variance_ratio * W_c)`, and leaves the deviations from that mean unchanged. Scaling the
means by the square root of that factor therefore gives a regression with independent errors.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.indexing import gather_with_fill
from ..core.padding import round_up

_Segment = tuple[Float[Array, "..."], Bool[Array, "..."]]  # a sum, and whether it starts a cluster


class ClusterIndex(NamedTuple):
    """The cluster of each row. Padding rows are in cluster 0, and padding clusters have no rows."""

    codes: Int[np.ndarray | Array, " n"]
    row_order: Int[np.ndarray | Array, " n"]  # sorts `codes`
    last_position: Int[np.ndarray | Array, " cluster"]  # in `row_order`; n for a padding cluster

    @classmethod
    def from_codes(cls, codes: np.ndarray, padded_row_count: int) -> "ClusterIndex":
        """Return the index of `codes`, which must contain every integer from 0 to their maximum."""
        codes = np.pad(codes, (0, padded_row_count - len(codes))).astype(np.int32)
        last_position = np.bincount(codes).cumsum() - 1
        padding = round_up(len(last_position), 4, 16) - len(last_position)
        last_position = np.pad(last_position, (0, padding), constant_values=padded_row_count)
        row_order = np.argsort(codes, kind="stable")
        return cls(codes, row_order.astype(np.int32), last_position.astype(np.int32))

    def sum_rows(
        self, values: Float[np.ndarray | Array, "*batch n"]
    ) -> Float[Array, "*batch cluster"]:
        """Return the sum over each cluster's rows.

        A scatter-add with duplicate indices rounds reproducibly only on a CPU.
        """
        rows = jnp.moveaxis(values, -1, 0)
        sums = lax.platform_dependent(self, rows, cpu=sum_by_scatter, default=sum_by_scan)
        return jnp.moveaxis(sums, 0, -1)

    def compute_means(
        self, values: Float[np.ndarray | Array, "*batch n"], weight: Float[Array, " n"]
    ) -> tuple[Float[Array, "*batch cluster"], Float[Array, " cluster"]]:
        """Return each cluster's weighted mean of `values`, and its total weight."""
        total_weight = self.sum_rows(weight)
        sums = self.sum_rows(values * weight)
        return sums / jnp.where(total_weight > 0, total_weight, 1), total_weight

    def expand_to_rows(self, values: Float[Array, "*batch cluster"]) -> Float[Array, "*batch n"]:
        """Return the value of each row's cluster."""
        return jnp.take(values, self.codes, axis=-1, mode="clip")


def sum_by_scatter(index: ClusterIndex, rows: Float[Array, "n ..."]) -> Float[Array, "cluster ..."]:
    """Return the sum of each cluster's `rows`."""
    return jax.ops.segment_sum(rows, index.codes, len(index.last_position), mode="clip")


@jax.jit  # caches the trace of the scan
def sum_by_scan(index: ClusterIndex, rows: Float[Array, "n ..."]) -> Float[Array, "cluster ..."]:
    """Return `sum_by_scatter` from a segmented prefix sum, whose order of additions is fixed."""

    def join_segments(left: _Segment, right: _Segment) -> _Segment:
        return jnp.where(right[1], 0, left[0]) + right[0], left[1] | right[1]

    is_first = jnp.diff(index.codes[index.row_order], prepend=-1) > 0
    is_first = is_first.reshape(-1, *[1] * (rows.ndim - 1))
    prefix_sums, _ = lax.associative_scan(join_segments, (rows[index.row_order], is_first))
    return gather_with_fill(prefix_sums, index.last_position)


class ClusterDesign(NamedTuple):
    """Random intercepts whose variance is `variance_ratio * sigma^2`."""

    cluster_index: ClusterIndex
    variance_ratio: Float[Array, ""]

    def center_partially(
        self, values: Float[np.ndarray | Array, "*batch n"], weight: Float[Array, " n"]
    ) -> Float[Array, "*batch n"]:
        """Return `values` with the cluster means centred and shrunk, and the rest unchanged."""
        means, total_weight = self.cluster_index.compute_means(values, weight)
        shrinkage = lax.rsqrt(1 + self.variance_ratio * total_weight)
        precision = total_weight * shrinkage**2
        deviations = means - (means @ precision / precision.sum())[..., None]
        return values - self.cluster_index.expand_to_rows(means - shrinkage * deviations)
