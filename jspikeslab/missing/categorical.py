"""Incomplete binary and categorical covariates, modelled by continuation-ratio logits.

Each dummy column is a node: one logistic regression. The nodes of a factor are ordered, and a node
gives the odds of its level against all later levels and the reference level. A row is therefore at
risk for a node only if it has none of the factor's earlier levels.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.indexing import gather_with_fill
from ..core.linalg import invert_cholesky
from ..core.random_stream import RandomStream, Seed
from ..families import polya_gamma
from .imputed_design import ImputedDesign, ResponseLikelihood


class AugmentedLikelihood(NamedTuple):
    """The log likelihood `kappa eta - omega eta^2 / 2` of logits eta, given Polya-Gamma draws."""

    omega: Float[Array, "node n"]
    kappa: Float[Array, "node n"]


class LevelCandidates(NamedTuple):
    """The possible levels of one missing variable in each row. Level 0 is the reference."""

    nodes: Int[Array, "row dummy"]  # padded with the node count
    value_indices: Int[Array, "row dummy"]  # into `ImputedDesign.values`
    value_changes: Float[Array, "row level dummy"]  # each level's values minus the current values


class CategoricalModel(NamedTuple):
    """The nodes of the incomplete binary and categorical variables, and their missing entries."""

    columns: Int[np.ndarray | Array, " node"]  # padded with p
    first_node: Int[np.ndarray | Array, " node"]  # the first node of the same factor
    zero_value: Float[np.ndarray | Array, " node"]  # the standardised value of 0
    one_value: Float[np.ndarray | Array, " node"]  # the standardised value of 1
    rows: Int[np.ndarray | Array, " row"]  # the rows with a missing level, padded with 0
    # Entry k has the nodes of each row's k-th missing variable, padded with the node count.
    sweep_nodes: Int[np.ndarray | Array, "variable row dummy"]

    def decode_outcomes(
        self, values: Float[Array, "*batch node"]
    ) -> tuple[Bool[Array, "*batch node"], Bool[Array, "*batch node"]]:
        """Return the binary outcome of each node, and whether the row is at risk for that node."""
        outcome = values > (self.zero_value + self.one_value) / 2
        earlier_count = jnp.cumsum(outcome, axis=-1, dtype=jnp.int32) - outcome
        has_no_earlier_level = earlier_count == earlier_count[..., self.first_node]
        return outcome, has_no_earlier_level & (self.one_value > self.zero_value)

    def draw_coefficients(
        self,
        seed: Seed,
        design: ImputedDesign,
        regressors: Float[np.ndarray | Array, "regressor n"],
        coef: Float[np.ndarray | Array, "node regressor"],
        prior_precision: Float[np.ndarray | Array, "regressor regressor"],
        regressor_mask: Bool[np.ndarray | Array, "node regressor"],
    ) -> tuple[Float[Array, "node regressor"], AugmentedLikelihood]:
        """Draw Polya-Gamma variables given `coef`, then new coefficients given those.

        Coefficients outside `regressor_mask` are 0.
        """
        stream = RandomStream(seed, 2 + coef.size, coef.dtype)
        outcome, is_at_risk = self.decode_outcomes(design.get_standardized_columns(self.columns).T)
        weight = is_at_risk.T * (design.sqrt_weight > 0).astype(coef.dtype)
        omega = weight * polya_gamma.draw_polya_gamma(stream.draw_seed(), coef @ regressors)
        kappa = weight * (outcome.T.astype(coef.dtype) - 0.5)
        precision = jnp.einsum("jn,an,bn->jab", omega, regressors, regressors) + prior_precision
        inverse_factor = jax.vmap(invert_cholesky, (0, None, 0))(precision, 0, regressor_mask)
        whitened = jnp.matvec(inverse_factor, kappa @ regressors.T) + stream.draw_normal(coef.shape)
        return jnp.vecmat(whitened, inverse_factor), AugmentedLikelihood(omega, kappa)

    def draw_levels(
        self,
        seed: Seed,
        design: ImputedDesign,
        likelihood: ResponseLikelihood,
        score_levels: Callable[[ImputedDesign, LevelCandidates], Float[Array, "row level"]],
    ) -> ImputedDesign:
        """Run one Gibbs sweep over the missing variables of each row, for all rows in parallel.

        `score_levels` returns each candidate's log probability under the covariate model. The
        direction of the sweep is random, which makes it reversible.
        """
        max_variable_count, row_count, dummy_count = self.sweep_nodes.shape
        level_count, node_count = 1 + dummy_count, len(self.columns)
        stream = RandomStream(seed, 1 + max_variable_count * row_count * level_count, design.dtype)
        is_reversed = stream.draw_uniform() < 0.5
        gumbel = -jnp.log(stream.draw_exponential((max_variable_count, row_count, level_count)))
        dummy_coding = jnp.eye(level_count, dummy_count, -1, dtype=bool)
        precision = gather_with_fill(likelihood.precision, self.rows)
        node_beta = likelihood.get_coefficients(design, self.columns)
        variable_count = (self.sweep_nodes[:, :, 0] < node_count).any(1).sum(dtype=jnp.int32)

        def draw_variable(iteration: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            current, residual = design.replace_values(carry[0]), carry[1]
            variable_index = jnp.where(is_reversed, variable_count - 1 - iteration, iteration)
            nodes = jnp.asarray(self.sweep_nodes)[variable_index]
            columns = gather_with_fill(self.columns, nodes, current.p)
            value_indices = current.value_index[columns, self.rows[:, None]]
            zero_value = gather_with_fill(self.zero_value, nodes)[:, None]
            one_value = gather_with_fill(self.one_value, nodes)[:, None]
            level_values = jnp.where(dummy_coding, one_value, zero_value)
            changes = level_values - current.values[value_indices][:, None]
            residuals = residual[:, None] - jnp.matvec(changes, gather_with_fill(node_beta, nodes))
            log_prior = score_levels(current, LevelCandidates(nodes, value_indices, changes))
            log_weight = log_prior - precision[:, None] * residuals**2 / 2
            is_valid = jnp.pad(nodes < node_count, ((0, 0), (1, 0)), constant_values=True)
            level = jnp.where(is_valid, log_weight + gumbel[iteration], -jnp.inf).argmax(1)
            sampled = jnp.arange(row_count), level
            values = jnp.asarray(current.values).at[value_indices].set(level_values[sampled])
            return values, residuals[sampled]

        carry = design.values, gather_with_fill(likelihood.compute_residual(design), self.rows)
        values, _ = lax.fori_loop(jnp.int32(0), variable_count, draw_variable, carry)
        return design.replace_values(values)
