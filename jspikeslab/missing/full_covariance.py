"""The covariate model for a few incomplete columns: each is regressed on all earlier regressors.

The regressors are ordered: fixed ones (the intercept, and complete columns or their summaries),
continuous incomplete columns, then incomplete dummies. The continuous columns are jointly normal
given the fixed ones, under a normal-inverse-Wishart prior, and the dummies are logistic.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..core.indexing import gather_with_fill
from ..core.linalg import invert_cholesky
from ..core.random_stream import RandomStream, Seed
from .categorical import CategoricalModel, LevelCandidates
from .imputed_design import ImputedDesign, ResponseLikelihood
from .wishart import count_whitener_uint32, draw_whitener


class FullCovarianceModel(NamedTuple):
    """A chain of regressions, whose state is the logistic coefficients of the dummies.

    Each step draws the other parameters exactly from their conditional, so they are not carried.
    """

    fixed_regressors: Float[np.ndarray | Array, "regressor n"]  # 0 for an incomplete regressor
    # The column of each incomplete regressor, otherwise p.
    columns: Int[np.ndarray | Array, " regressor"]
    # The prior's contribution to the cross-products of the regressors.
    prior_gram: Float[np.ndarray | Array, "regressor regressor"]
    # The posterior degrees of freedom of a continuous column's residual precision, otherwise 0.
    dof: Float[np.ndarray | Array, " regressor"]
    rows: Int[np.ndarray | Array, " row"]  # the rows with a missing continuous value, padded with 0
    missing_regressors: Int[np.ndarray | Array, "row missing"]  # padded with the regressor count
    # The regressor index of each dummy, padded with the regressor count.
    node_regressors: Int[np.ndarray | Array, " node"]
    # The regressors in each dummy's logistic regression.
    logit_regressor_mask: Bool[np.ndarray | Array, "node regressor"]
    # The prior precision of a dummy's coefficients.
    logit_prior_precision: Float[np.ndarray | Array, "regressor regressor"]

    def init(self) -> Float[np.ndarray | Array, "node regressor"]:
        """Return logistic coefficients of 0."""
        return (self.logit_regressor_mask * 0).astype(self.prior_gram.dtype)

    def update(
        self,
        seed: Seed,
        logit_coef: Float[np.ndarray | Array, "node regressor"],
        step: Int[np.ndarray | Array, ""] | np.int32,
        design: ImputedDesign,
        categorical: CategoricalModel | None,
        likelihood: ResponseLikelihood,
    ) -> tuple[Float[np.ndarray | Array, "node regressor"], ImputedDesign]:
        """Draw the parameters, then the missing continuous values of each row jointly."""
        uint32_count = 2 + count_whitener_uint32(self.dof) + self.missing_regressors.size
        stream = RandomStream(seed, uint32_count, design.dtype)
        regressors = self._get_regressors(design)

        def gather_rows(values: Array) -> Array:
            return gather_with_fill(values.T, self.rows)

        # A row's log density is a sum of quadratic terms in linear functions of its regressors.
        # An entry of `terms` has those functions' slopes, and the terms' curvatures and gradients.
        row_regressors = gather_rows(regressors)
        whitener = draw_whitener(stream, regressors @ regressors.T + self.prior_gram, self.dof)
        response_precision = gather_rows(likelihood.precision)[:, None]
        terms = [
            (whitener, jnp.ones_like(row_regressors), -row_regressors @ whitener.T),
            (
                likelihood.get_coefficients(design, self.columns)[None],
                response_precision,
                response_precision * gather_rows(likelihood.compute_residual(design)[None]),
            ),
        ]
        if categorical is not None:
            logit_coef, augmented = categorical.draw_coefficients(
                stream.draw_seed(),
                design,
                regressors,
                logit_coef,
                self.logit_prior_precision,
                self.logit_regressor_mask,
            )
            omega = gather_rows(augmented.omega)
            gradient = gather_rows(augmented.kappa) - omega * (row_regressors @ logit_coef.T)
            terms.append((logit_coef, omega, gradient))
        if not self.missing_regressors.size:
            return logit_coef, design

        slopes, curvatures, gradients = zip(*terms, strict=True)
        jacobian = gather_with_fill(jnp.concatenate(slopes).T, self.missing_regressors)
        precision = (jacobian * jnp.concatenate(curvatures, axis=1)[:, None]) @ jacobian.mT
        is_missing = self.missing_regressors < len(self.dof)
        inverse_factor = jax.vmap(invert_cholesky, (0, None, 0))(precision, 0, is_missing)
        gradient = jnp.matvec(jacobian, jnp.concatenate(gradients, axis=1))
        whitened = jnp.matvec(inverse_factor, gradient) + stream.draw_normal(is_missing.shape)
        changes = jnp.vecmat(whitened, inverse_factor)
        columns = gather_with_fill(self.columns, self.missing_regressors, design.p)
        value_indices = design.value_index[columns, self.rows[:, None]]
        values = jnp.asarray(design.values).at[value_indices].add(changes)
        return logit_coef, design.replace_values(values)

    def score_levels(
        self,
        logit_coef: Float[np.ndarray | Array, "node regressor"],
        categorical: CategoricalModel,
        design: ImputedDesign,
        candidates: LevelCandidates,
    ) -> Float[Array, "row level"]:
        """Return the joint log probability of all the dummies of a row, under each candidate."""
        row_regressors = gather_with_fill(self._get_regressors(design).T, categorical.rows)
        regressor_count = len(self.dof)
        changed_indices = gather_with_fill(self.node_regressors, candidates.nodes, regressor_count)
        one_hot = jax.nn.one_hot(changed_indices, regressor_count, dtype=row_regressors.dtype)
        candidate_regressors = row_regressors[:, None] + candidates.value_changes @ one_hot
        outcome, is_at_risk = categorical.decode_outcomes(
            jnp.take(candidate_regressors, self.node_regressors, axis=2, mode="clip")
        )
        logit = candidate_regressors @ logit_coef.T
        return -jnp.where(is_at_risk, jax.nn.softplus(jnp.where(outcome, -logit, logit)), 0).sum(2)

    def _get_regressors(self, design: ImputedDesign) -> Float[Array, "regressor n"]:
        return jnp.add(self.fixed_regressors, design.get_standardized_columns(self.columns))
