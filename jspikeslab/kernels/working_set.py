"""The few hundred columns that one step can add or remove, and rows of their Gram matrix.

A working set is the screened set, fixed in warm-up, and m auxiliary positions. The model's s active
columns outside the screened set take one position each, and independent draws from a fixed proposal
nu fill the others. Given the working set, a model has probability proportional to

    posterior(model) * (m - s)! / product of nu_j over its active auxiliary columns.

So an auxiliary column's odds are multiplied by 1 / ((m - s) nu_j), and the posterior stays exact. A
column that is drawn twice cannot enter twice, because the model would lose full rank.

A working index is a position in the working set, and the set's size is its padding index.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..core.indexing import gather_with_fill
from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from .state import ScreenedSet

CDF_BITS = 30  # nu_j is a multiple of 2**-30, so it is exact in any dtype
AUXILIARY_PER_ACTIVE = 2  # auxiliary positions for each unit of capacity


class CachedGram(NamedTuple):
    """For fixed data: the screened block is computed once, and the auxiliary rows once a step."""

    screened_columns: Float[Array, "screened n"]
    screened_block: Float[Array, "screened screened"]
    auxiliary_columns: Float[Array, "auxiliary n"] | None
    auxiliary_rows: Float[Array, "auxiliary working"] | None

    def get_row(self, working_index: Int[Array, ""]) -> Float[Array, " working"]:
        row = jnp.take(self.screened_block, working_index, axis=0, mode="clip")
        if self.auxiliary_rows is None:
            return row
        screened_count = len(self.screened_block)
        cross_products = jnp.take(self.auxiliary_rows, working_index, axis=1, mode="clip")
        row = jnp.concatenate([row, cross_products])
        return jnp.where(
            working_index < screened_count,
            row,
            jnp.take(self.auxiliary_rows, working_index - screened_count, axis=0, mode="clip"),
        )

    def compute_diagonal(self) -> Float[Array, " working"]:
        screened_diagonal = jnp.diagonal(self.screened_block)
        if self.auxiliary_columns is None:
            return screened_diagonal
        return jnp.concatenate([screened_diagonal, (self.auxiliary_columns**2).sum(1)])

    def compute_correlations(self, vector: Float[Array, " n"]) -> Float[Array, " working"]:
        """Return the inner product of each column with `vector`."""
        blocks = (self.screened_columns, self.auxiliary_columns)
        return jnp.concatenate([columns @ vector for columns in blocks if columns is not None])


class OnDemandGram(NamedTuple):
    """For data that change in every step, where most cached rows would never be read."""

    columns: Float[Array, "working n"]

    def get_row(self, working_index: Int[Array, ""]) -> Float[Array, " working"]:
        return self.columns @ jnp.take(self.columns, working_index, axis=0, mode="clip")

    def compute_diagonal(self) -> Float[Array, " working"]:
        return (self.columns**2).sum(1)

    def compute_correlations(self, vector: Float[Array, " n"]) -> Float[Array, " working"]:
        """Return the inner product of each column with `vector`."""
        return self.columns @ vector


class WorkingSet(NamedTuple):
    """The screened columns, followed by any auxiliary columns."""

    indices: Int[Array, " working"]  # of the columns in the design
    gram: CachedGram | OnDemandGram
    diagonal: Float[Array, " working"]  # of `gram`
    log_proposal_probability: Float[Array, " auxiliary"] | None  # log nu; None if all are screened

    @property
    def size(self) -> int:
        return len(self.indices)

    def gather_values(
        self, values: Float[Array, " p"], fill: int | float = 0
    ) -> Float[Array, " working"]:
        """Return the entries of `values` for the working set's columns, and `fill` for padding."""
        if self.log_proposal_probability is None:
            return values
        return gather_with_fill(values, self.indices, fill)

    def get_column_indices(
        self, working_indices: Int[Array, " capacity"], p: int
    ) -> Int[Array, " capacity"]:
        """Return the indices in the design of `working_indices`, padded with `p`."""
        return gather_with_fill(self.indices, working_indices, p)

    def get_gram_rows(
        self, working_indices: Int[Array, " capacity"]
    ) -> Float[Array, "capacity working"]:
        """Return rows of the Gram matrix. Those for the padding index are arbitrary but finite."""
        return jax.vmap(self.gram.get_row)(working_indices)

    def compute_log_importance_weight(
        self, active_working_indices: Int[Array, " capacity"]
    ) -> Float[Array, " working"] | float:
        """Return the log of the factor by which sampling the set multiplies each column's odds."""
        log_probability = self.log_proposal_probability
        if log_probability is None:
            return 0.0
        auxiliary_count = len(log_probability)
        screened_count = self.size - auxiliary_count
        is_auxiliary = active_working_indices >= screened_count
        is_auxiliary &= active_working_indices < self.size
        proposal_count = auxiliary_count - is_auxiliary.sum()
        log_inverse_count = -jnp.log(jnp.maximum(proposal_count, 1).astype(log_probability.dtype))
        return jnp.where(
            jnp.arange(self.size) < screened_count,
            0,
            log_inverse_count - jnp.pad(log_probability, (screened_count, 0)),
        )

    def compute_importance_weight(
        self, active_working_indices: Int[Array, " capacity"]
    ) -> Float[Array, " working"]:
        """Return the weight of each proposed column. For any auxiliary column its mean is 1."""
        assert self.log_proposal_probability is not None
        working_indices = jnp.arange(self.size, dtype=active_working_indices.dtype)
        is_proposed = working_indices >= self.size - len(self.log_proposal_probability)
        is_proposed &= (active_working_indices[:, None] != working_indices).all(0)
        log_weight = self.compute_log_importance_weight(active_working_indices)
        return jnp.where(is_proposed, jnp.exp(log_weight), 0)


def get_auxiliary_count(capacity: int) -> int:
    """Return the number of positions that are resampled in each step."""
    return AUXILIARY_PER_ACTIVE * capacity


def draw_working_set(
    stream: RandomStream,
    design: DesignMatrix,
    screened: ScreenedSet,
    active_indices: Int[Array, " capacity"],
) -> tuple[WorkingSet, Int[Array, " capacity"]]:
    """Return a random working set that contains `active_indices`, and their working indices."""
    cdf = screened.proposal_cdf
    if cdf is None:
        gram = build_gram(design, screened, None)
        return WorkingSet(screened.indices, gram, gram.compute_diagonal(), None), active_indices

    assert screened.position is not None
    capacity, screened_count = len(active_indices), len(screened.indices)
    auxiliary_count = get_auxiliary_count(capacity)
    auxiliary_indices = draw_auxiliary_indices(stream, cdf, auxiliary_count)
    position = gather_with_fill(screened.position, active_indices, screened_count + auxiliary_count)
    auxiliary_indices = auxiliary_indices.at[:capacity].set(
        jnp.where(position < 0, active_indices, auxiliary_indices[:capacity])
    )
    active_working_indices = jnp.where(
        position < 0, screened_count + jnp.arange(capacity, dtype=jnp.int32), position
    )

    log_probability = compute_log_proposal_probability(cdf, auxiliary_indices)
    gram = build_gram(design, screened, auxiliary_indices)
    indices = jnp.concatenate([screened.indices, auxiliary_indices])
    working_set = WorkingSet(indices, gram, gram.compute_diagonal(), log_probability)
    return working_set, active_working_indices


def draw_auxiliary_indices(
    stream: RandomStream, cdf: Int[Array, " p"], count: int
) -> Int[Array, " auxiliary"]:
    """Return `count` independent draws from the proposal nu."""
    uniforms = (stream.draw_bits((count,)) >> (32 - CDF_BITS)).astype(jnp.int32)
    return jnp.searchsorted(cdf, uniforms, side="right").astype(jnp.int32)


def compute_log_proposal_probability(
    cdf: Int[Array, " p"], indices: Int[Array, " auxiliary"]
) -> Float[Array, " auxiliary"]:
    """Return log nu, which is finite for the padding index too."""
    lower_cdf = jnp.where(indices > 0, gather_with_fill(cdf, indices - 1), 0)
    mass = jnp.where(indices < len(cdf), gather_with_fill(cdf, indices) - lower_cdf, 1)
    return jnp.log(mass.astype(jnp.float32) * 2.0**-CDF_BITS)


def build_gram(
    design: DesignMatrix, screened: ScreenedSet, auxiliary_indices: Int[Array, " auxiliary"] | None
) -> CachedGram | OnDemandGram:
    """Return the Gram matrix of the screened columns, followed by `auxiliary_indices`."""
    if screened.gram is None or screened.columns is None:
        indices = screened.indices
        if auxiliary_indices is not None:
            indices = jnp.concatenate([indices, auxiliary_indices])
        return OnDemandGram(design.get_weighted_columns(indices))
    if auxiliary_indices is None:
        return CachedGram(screened.columns, screened.gram, None, None)
    columns = design.get_weighted_columns(auxiliary_indices)
    rows = jnp.concatenate([columns @ screened.columns.T, columns @ columns.T], axis=1)
    return CachedGram(screened.columns, screened.gram, columns, rows)
