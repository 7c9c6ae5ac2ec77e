"""One Gibbs sweep over (xi_j, beta_j), under a Dirac spike and a Gaussian slab.

Columns are read in blocks, so that nearly all operations are matrix products over the chains.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..core.random_stream import RandomStream, Seed
from ..data.design_matrix import DesignMatrix

BLOCK_SIZE = 32


class SweepState(NamedTuple):
    seed: Seed
    beta: Float[Array, " column"]
    # The residual for `DesignBlocks`; its inner products with the columns for `GramBlocks`.
    residual: Float[Array, " residual"]
    model_size: Int[Array, ""]  # including columns that are not swept
    sigma2: Float[Array, ""]


class ColumnTerms(NamedTuple):
    """The terms of each column's full conditional that do not depend on the other coefficients."""

    squared_norm: Float[Array, " column"]
    ridge: Float[Array, " column"]  # sigma^2 divided by the slab's variance
    log_odds: Float[Array, " column"]  # of inclusion, without the likelihood and the size prior

    def scale_ridges(self, factor: Float[Array, ""]) -> "ColumnTerms":
        """Return the terms after the ridges are multiplied by `factor`."""
        ridge = factor * self.ridge
        return ColumnTerms(self.squared_norm, ridge, self.log_odds + jnp.log(factor) / 2)


class BlockView(NamedTuple):
    """The data for the update of one block of columns."""

    correlation: Float[Array, " block_size"]  # the columns' inner products with the residual
    gram: Float[Array, "block_size block_size"]
    # Maps a change in the block's coefficients to the new `SweepState.residual`.
    update_residual: Callable[[Float[Array, " block_size"]], Float[Array, " residual"]]


class DesignBlocks(NamedTuple):
    """Blocks of columns that are read from the design."""

    design: DesignMatrix
    grams: Float[Array, "block block_size block_size"]

    def load_block(self, block_index: Int[Array, ""], residual: Float[Array, " n"]) -> BlockView:
        indices = block_index * BLOCK_SIZE + jnp.arange(BLOCK_SIZE, dtype=block_index.dtype)
        columns = self.design.get_weighted_columns(indices)
        return BlockView(
            columns @ residual, self.grams[block_index], lambda change: residual - change @ columns
        )


class GramBlocks(NamedTuple):
    """Blocks of columns that are represented by their Gram matrix, padded to whole blocks."""

    gram: Float[Array, "padded padded"]

    @classmethod
    def from_gram(cls, gram: Float[Array, "column column"]) -> "GramBlocks":
        return cls(jnp.pad(gram, (0, -len(gram) % BLOCK_SIZE)))

    def pad_correlations(self, correlations: Float[Array, " column"]) -> Float[Array, " padded"]:
        return jnp.pad(correlations, (0, len(self.gram) - len(correlations)))

    def load_block(
        self, block_index: Int[Array, ""], correlations: Float[Array, " padded"]
    ) -> BlockView:
        def slice_block(values: Float[Array, "..."], axis: int = 0) -> Float[Array, "..."]:
            return lax.dynamic_slice_in_dim(values, block_index * BLOCK_SIZE, BLOCK_SIZE, axis)

        rows = slice_block(self.gram)
        return BlockView(
            slice_block(correlations),
            slice_block(rows, 1),
            lambda change: correlations - change @ rows,
        )


class _CoordinateInputs(NamedTuple):
    """The inputs of a coordinate's update that can be computed before the sweep."""

    beta: Float[Array, " *column"]
    self_correlation: Float[Array, " *column"]  # the inner product of x_j and x_j * beta_j
    inverse_pivot: Float[Array, " *column"]
    curvature: Float[
        Array, " *column"
    ]  # the coefficient of the squared correlation in the log odds
    log_odds: Float[Array, " *column"]
    threshold: Float[Array, " *column"]  # a logistic variate, which the log odds must exceed
    deviation: Float[Array, " *column"]  # of the new coefficient from its conditional mean


def sweep_coordinates(
    state: SweepState,
    blocks: DesignBlocks | GramBlocks,
    terms: ColumnTerms,
    log_odds_by_size: Float[Array, " size"],
) -> tuple[SweepState, Float[Array, " column"]]:
    """Update every coordinate in turn. Also return their conditional inclusion probabilities."""
    column_count, pivot, sigma2 = len(state.beta), terms.squared_norm + terms.ridge, state.sigma2
    stream = RandomStream(state.seed, 2 + 2 * column_count, state.beta.dtype)
    uniform = stream.draw_uniform((column_count,))
    inputs = _CoordinateInputs(
        beta=state.beta,
        self_correlation=terms.squared_norm * state.beta,
        inverse_pivot=1 / pivot,
        curvature=0.5 / (pivot * sigma2),
        log_odds=terms.log_odds - jnp.log(pivot) / 2,
        threshold=jnp.log(uniform / (1 - uniform)),
        deviation=stream.draw_normal((column_count,)) * jnp.sqrt(sigma2 / pivot),
    )
    table = jnp.pad(jnp.stack(inputs, 1), ((0, -column_count % BLOCK_SIZE), (0, 0)))
    table = table.reshape(-1, BLOCK_SIZE, len(inputs))

    def sweep_block(
        carry: tuple[Float[Array, " residual"], Int[Array, ""]],
        block: tuple[Int[Array, ""], Float[Array, "block_size field"]],
    ) -> tuple[tuple[Float[Array, " residual"], Int[Array, ""]], Float[Array, "block_size 2"]]:
        (residual, model_size), (block_index, rows) = carry, block
        view = blocks.load_block(block_index, residual)
        model_size, outputs = _update_block(
            view.correlation, model_size, view.gram, rows, log_odds_by_size
        )
        return (view.update_residual(outputs[:, 0] - rows[:, 0]), model_size), outputs

    block_indices = jnp.arange(len(table), dtype=jnp.int32)
    (residual, model_size), outputs = lax.scan(
        sweep_block, (state.residual, state.model_size), (block_indices, table)
    )
    beta, log_odds = outputs.reshape(-1, 2)[:column_count].T
    state = SweepState(stream.draw_seed(), beta, residual, model_size, sigma2)
    return state, jax.nn.sigmoid(log_odds)


def _update_block(
    correlation: Float[Array, " block_size"],
    model_size: Int[Array, ""],
    gram: Float[Array, "block_size block_size"],
    rows: Float[Array, "block_size field"],
    log_odds_by_size: Float[Array, " size"],
) -> tuple[Int[Array, ""], Float[Array, "block_size 2"]]:
    """Return the new model size, and each coordinate's coefficient and log odds.

    Each of `rows` has the fields of `_CoordinateInputs`.
    """

    def update_coordinate(
        carry: tuple[Float[Array, " block_size"], Int[Array, ""]],
        coordinate: tuple[Int[Array, ""], Float[Array, " block_size"], Float[Array, " field"]],
    ) -> tuple[tuple[Float[Array, " block_size"], Int[Array, ""]], Float[Array, "2"]]:
        (correlation, model_size), (index, gram_row, row) = carry, coordinate
        inputs = _CoordinateInputs(*row)
        r = correlation[index] + inputs.self_correlation
        model_size -= inputs.beta != 0
        size_log_odds = jnp.where(inputs.log_odds == jnp.inf, 0, log_odds_by_size[model_size])
        log_odds = inputs.log_odds + size_log_odds + r * r * inputs.curvature
        # All inputs of a padding column are 0.
        is_included = (log_odds > inputs.threshold) & (inputs.inverse_pivot > 0)
        beta = jnp.where(is_included, r * inputs.inverse_pivot + inputs.deviation, 0)
        correlation -= (beta - inputs.beta) * gram_row
        return (correlation, model_size + is_included), jnp.stack([beta, log_odds])

    (_, model_size), outputs = lax.scan(
        update_coordinate, (correlation, model_size), (jnp.arange(BLOCK_SIZE), gram, rows)
    )
    return model_size, outputs
