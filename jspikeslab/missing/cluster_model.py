"""Clusters of tightly related columns, whose residuals from the factors have a full covariance.

Given u = (1, factors), the columns x of a cluster follow a multivariate regression with a
normal-inverse-Wishart prior. A whitener W gives a row the log density `-|W (u, x)|^2 / 2`.

A case is one cluster in one row where it has a missing value. The axis `joint` runs over (u, x).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..core.linalg import invert_cholesky
from ..core.random_stream import RandomStream, Seed
from .imputed_design import ImputedDesign
from .wishart import count_whitener_uint32, draw_whitener


class ConditionalNormal(NamedTuple):
    """The distribution of each case's missing values, not conditioned on the response."""

    mean: Float[np.ndarray | Array, "case missing"]
    # R, for the covariance R'R.
    covariance_factor: Float[np.ndarray | Array, "case missing missing"]


class ClusterModel(NamedTuple):
    """The clusters of one padded size, which are read in blocks."""

    columns: Int[np.ndarray | Array, "block cluster size"]  # padded with p
    prior_gram: Float[np.ndarray | Array, "block cluster joint joint"]
    dof: Float[np.ndarray | Array, "block cluster joint"]  # as for `draw_whitener`
    case_rows: Int[np.ndarray | Array, " case"]
    # Indices into the flattened (block, cluster) axes.
    case_clusters: Int[np.ndarray | Array, " case"]
    # Indices within the cluster, padded with `size`.
    case_positions: Int[np.ndarray | Array, "case missing"]

    def init_distribution(self) -> ConditionalNormal:
        """Return a placeholder, which the first step replaces."""
        shape, dtype = self.case_positions.shape, self.dof.dtype
        return ConditionalNormal(np.zeros(shape, dtype), np.zeros((*shape, shape[1]), dtype))

    def get_case_columns(self, design: ImputedDesign) -> Int[Array, "case missing"]:
        """Return the column of each missing value, padded with p."""
        columns = jnp.reshape(self.columns, (-1, self.columns.shape[2]))
        index = self.case_clusters[:, None], self.case_positions
        return columns.at[index].get(mode="fill", fill_value=design.p)

    def get_case_value_indices(
        self, design: ImputedDesign
    ) -> Int[np.ndarray | Array, "case missing"]:
        """Return the index of each missing value in `design.values`."""
        return design.value_index[self.get_case_columns(design), self.case_rows[:, None]]

    def draw_whiteners(
        self,
        seed: Seed,
        design: ImputedDesign,
        regressors: Float[np.ndarray | Array, "regressor n"],
    ) -> tuple[
        Float[Array, "block cluster size joint"],
        Float[Array, "regressor regressor"],
        Float[Array, "regressor n"],
    ]:
        """Return a draw of each W, and the precision and linear term that they contribute to u."""
        regressor_count, regressor_gram = len(regressors), regressors @ regressors.T

        def draw_block(linear_term: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            block_seed, columns, prior_gram, dof = block
            values = design.get_standardized_columns(columns)
            cross = values @ regressors.T
            shared_gram = jnp.broadcast_to(regressor_gram, (len(columns), *regressor_gram.shape))
            gram = prior_gram + jnp.block([[shared_gram, cross.mT], [cross, values @ values.mT]])
            stream = RandomStream(block_seed, count_whitener_uint32(dof), design.dtype)
            whitener = draw_whitener(stream, gram, dof)[:, regressor_count:]
            regressor_weights, value_weights = jnp.split(whitener, [regressor_count], axis=2)
            linear_term -= jnp.einsum("csr,csn->rn", regressor_weights, value_weights @ values)
            return linear_term, whitener

        block_count = len(self.columns)
        seeds = RandomStream(seed, 2 * block_count, design.dtype).draw_bits((block_count, 2))
        blocks = seeds, *map(jnp.asarray, (self.columns, self.prior_gram, self.dof))
        linear_term, whiteners = lax.scan(draw_block, jnp.zeros_like(regressors), blocks)
        regressor_weights = whiteners[..., :regressor_count].reshape(-1, regressor_count)
        return whiteners, regressor_weights.T @ regressor_weights, linear_term

    def condition_missing_values(
        self,
        whiteners: Float[Array, "block cluster size joint"],
        design: ImputedDesign,
        regressors: Float[Array, "regressor n"],
    ) -> ConditionalNormal:
        """Return the distribution of the missing values given u and the observed values."""
        regressor_count, size = len(regressors), self.columns.shape[2]

        def scatter_gradient(gradient: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            columns, whitener = block
            regressor_weights, value_weights = jnp.split(whitener, [regressor_count], axis=2)
            residuals = regressor_weights @ regressors
            residuals += value_weights @ design.get_standardized_columns(columns)
            return gradient.at[design.value_index[columns]].set(-value_weights.mT @ residuals), None

        blocks = jnp.asarray(self.columns), whiteners
        gradient, _ = lax.scan(scatter_gradient, jnp.zeros_like(design.values), blocks)
        value_weights = whiteners[..., regressor_count:].reshape(-1, size, size)
        positions = jnp.minimum(self.case_positions, size - 1)
        precision = (value_weights.mT @ value_weights)[
            self.case_clusters[:, None, None], positions[:, :, None], positions[:, None]
        ]
        is_missing = self.case_positions < size
        covariance_factor = jax.vmap(invert_cholesky, (0, None, 0))(precision, 0, is_missing)
        value_indices = self.get_case_value_indices(design)
        # The log density is quadratic, so one Newton step from the current values gives the mean.
        whitened_gradient = jnp.matvec(covariance_factor, gradient[value_indices])
        newton_step = jnp.vecmat(whitened_gradient, covariance_factor)
        return ConditionalNormal(design.values[value_indices] + newton_step, covariance_factor)
