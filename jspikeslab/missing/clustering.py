"""Group tightly related columns into clusters for the low-rank covariate model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .tight_relations import LinearRelation, find_tight_relations


class Cluster(NamedTuple):
    """A set of columns, and the tight relations among them."""

    columns: Int[np.ndarray, " column"]
    relations: list[LinearRelation]


def find_clusters(
    Z: Float[np.ndarray, "n p"], relations: Sequence[LinearRelation], max_size: int
) -> list[Cluster]:
    """Merge the relations that share a column, in their order, up to `max_size` columns.

    A longer relation is a cluster by itself. The columns that fit in no cluster are searched
    again, so that a large set of near copies is split among several clusters.
    """
    cluster_by_column: dict[int, Cluster] = {}
    for relation in relations:
        columns = relation.columns.tolist()
        overlapping = {
            id(cluster_by_column[j]): cluster_by_column[j]
            for j in columns
            if j in cluster_by_column
        }
        merged_columns = np.unique(
            np.concatenate([columns, *(cluster.columns for cluster in overlapping.values())])
        )
        sizes = [
            max_size,
            len(columns),
            *(len(cluster.columns) for cluster in overlapping.values()),
        ]
        if len(merged_columns) <= max(sizes):
            earlier_relations = [
                earlier for cluster in overlapping.values() for earlier in cluster.relations
            ]
            merged = Cluster(merged_columns, [*earlier_relations, relation])
            cluster_by_column.update(dict.fromkeys(merged_columns.tolist(), merged))
    clusters = list({id(cluster): cluster for cluster in cluster_by_column.values()}.values())

    remaining = np.setdiff1d(get_related_columns(relations), list(cluster_by_column))
    if len(remaining) < 2:
        return clusters
    values = Z[:, remaining]
    remaining_relations = [
        relation._replace(columns=remaining[relation.columns])
        for relation in find_tight_relations(values, np.flatnonzero(np.isnan(values).any(axis=0)))
    ]
    return clusters + find_clusters(Z, remaining_relations, max_size)


def get_related_columns(relations: Sequence[LinearRelation]) -> Int[np.ndarray, " column"]:
    """Return the sorted columns that are in some relation."""
    columns = [relation.columns for relation in relations]
    return np.unique(np.concatenate([np.empty(0, np.intp), *columns]))
