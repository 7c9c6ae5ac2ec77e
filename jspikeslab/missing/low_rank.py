"""The covariate model for many incomplete columns: they are independent given a few factors.

With the regressors u_i = (1, f_i) and f_i ~ N(0, I), a continuous entry is N(c_j'u_i, psi_j), under
the priors c_j ~ N(0, psi_j / ridge) and psi_j ~ InverseGamma. An incomplete dummy is logistic in
u_i. The columns of a cluster are not independent given u_i: see `cluster_model`.

Drawing the factors and loadings reads all of X, so it runs only every `update_period` steps. Every
step draws the missing values. Each update is a Gibbs draw, so any fixed schedule is exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..core.control_flow import compute_if
from ..core.indexing import gather_with_fill
from ..core.linalg import invert_cholesky
from ..core.random_stream import GAMMA_UINT32_COUNT, RandomStream, Seed
from .categorical import CategoricalModel, LevelCandidates
from .cluster_model import ClusterModel, ConditionalNormal
from .imputed_design import ImputedDesign, ResponseLikelihood

VARIANCE_PRIOR_SHAPE = 1.0  # of the inverse gamma prior of psi_j


class LowRankState(NamedTuple):
    """The factors, and the distribution of each missing value that the parameters imply."""

    regressors: Float[np.ndarray | Array, "regressor n"]  # u_i, and 0 in a padding row
    logit_coef: Float[np.ndarray | Array, "node regressor"]
    mean: Float[np.ndarray | Array, " value"]  # c_j'u_i, which for a dummy is a logit
    std: Float[np.ndarray | Array, " value"]  # sqrt(psi_j); 0 for a dummy or a column in a cluster
    cluster_distributions: tuple[ConditionalNormal, ...]


class LowRankModel(NamedTuple):
    """A factor model. The axis `regressor` has the intercept, then the padded factors."""

    # Normal columns outside clusters, padded with p.
    column_blocks: Int[np.ndarray | Array, "block column"]
    cluster_models: tuple[ClusterModel, ...]  # one for each padded cluster size
    variance_prior_rate: Float[np.ndarray | Array, ""]  # of the inverse gamma prior of psi_j
    ridge: Float[np.ndarray | Array, " regressor"]
    # The prior precisions of a dummy's coefficients.
    logit_ridge: Float[np.ndarray | Array, " regressor"]
    rows: Int[np.ndarray | Array, " value"]  # of each missing value, padded with 0
    columns: Int[np.ndarray | Array, " value"]  # of each missing value, padded with p
    update_period: Int[np.ndarray | Array, ""] | np.int32
    initial_regressors: Float[np.ndarray | Array, "regressor n"]
    initial_logit_coef: Float[np.ndarray | Array, "node regressor"]

    def init(self) -> LowRankState:
        """Return the initial state. Step 0 replaces its placeholder distributions."""
        zeros = (self.rows * 0).astype(self.ridge.dtype)
        distributions = tuple(model.init_distribution() for model in self.cluster_models)
        return LowRankState(
            self.initial_regressors, self.initial_logit_coef, zeros, zeros, distributions
        )

    def update(
        self,
        seed: Seed,
        state: LowRankState,
        step: Int[np.ndarray | Array, ""] | np.int32,
        design: ImputedDesign,
        categorical: CategoricalModel | None,
        likelihood: ResponseLikelihood,
    ) -> tuple[LowRankState, ImputedDesign]:
        """Draw the parameters if `update_period` divides `step`, then all continuous values."""
        stream = RandomStream(seed, 2 + len(self.rows) + len(likelihood.target), jnp.float32)
        parameter_seed, is_due = stream.draw_seed(), jnp.equal(step % self.update_period, 0)
        new_state = compute_if(
            is_due, lambda: self._draw_parameters(parameter_seed, state, design, categorical), state
        )
        return new_state, self._draw_values(stream, new_state, design, likelihood)

    def score_levels(
        self,
        state: LowRankState,
        categorical: CategoricalModel,
        design: ImputedDesign,
        candidates: LevelCandidates,
    ) -> Float[Array, "row level"]:
        """Return the log probability of each candidate given the factors."""
        logit = state.mean[candidates.value_indices]
        is_node = candidates.nodes < len(categorical.columns)
        log_survival = jnp.where(is_node, -jax.nn.softplus(logit), 0).cumsum(1)
        return jnp.concatenate([log_survival[:, -1:], log_survival + logit], axis=1)

    def _draw_values(
        self,
        stream: RandomStream,
        state: LowRankState,
        design: ImputedDesign,
        likelihood: ResponseLikelihood,
    ) -> ImputedDesign:
        """Draw all missing continuous values jointly, by Matheron's rule.

        A draw that ignores the response is shifted by its regression on the perturbed residual.
        """
        normal = stream.draw_normal(state.std.shape)
        values = jnp.where(state.std > 0, state.mean + state.std * normal, design.values)
        value_indices = design.value_index[likelihood.column_indices]
        # The covariance of each value with the linear predictor of its row.
        covariance = state.std[value_indices] ** 2 * likelihood.beta[:, None]
        predictor_variance = likelihood.beta @ covariance
        cluster_covariances = []
        for model, (mean, covariance_factor) in zip(
            self.cluster_models, state.cluster_distributions, strict=True
        ):
            case_indices, rows = model.get_case_value_indices(design), model.case_rows
            values = values.at[case_indices].set(
                mean + jnp.vecmat(normal[case_indices].astype(mean.dtype), covariance_factor)
            )
            case_beta = likelihood.get_coefficients(design, model.get_case_columns(design))
            scaled_beta = jnp.matvec(covariance_factor, case_beta)
            predictor_variance = predictor_variance.at[rows].add((scaled_beta**2).sum(1))
            case_covariance = jnp.vecmat(scaled_beta, covariance_factor)
            cluster_covariances.append((case_indices, rows, case_covariance))
        design = design.replace_values(values)

        sqrt_precision = jnp.sqrt(likelihood.precision)
        scaled_residual = likelihood.precision * likelihood.compute_residual(design)
        scaled_residual += sqrt_precision * stream.draw_normal(sqrt_precision.shape)
        multiplier = scaled_residual / (1 + likelihood.precision * predictor_variance)
        values = jnp.asarray(design.values).at[value_indices].add(covariance * multiplier)
        for case_indices, rows, case_covariance in cluster_covariances:
            values = values.at[case_indices].add(case_covariance * multiplier[rows, None])
        return design.replace_values(values)

    def _draw_parameters(
        self,
        seed: Seed,
        state: LowRankState,
        design: ImputedDesign,
        categorical: CategoricalModel | None,
    ) -> LowRankState:
        """Draw the loadings and variances given the factors, then the factors given those."""
        regressors, dtype = state.regressors, design.dtype
        regressor_count, n = regressors.shape
        seed_count = 1 + len(self.cluster_models)
        column_uint32_count = self.column_blocks.size * (regressor_count + GAMMA_UINT32_COUNT)
        stream = RandomStream(seed, 2 * seed_count + column_uint32_count + regressors.size, dtype)
        row_mask = regressors[0]  # 1 in a row of the data, 0 in a padding row
        regressor_mask = jnp.ones(regressor_count, bool)
        inverse_factor = invert_cholesky(regressors @ regressors.T, self.ridge, regressor_mask)
        posterior_shape = VARIANCE_PRIOR_SHAPE + row_mask.sum() / 2
        gamma_draws = stream.draw_gamma(posterior_shape, self.column_blocks.shape)

        def draw_block(
            linear_term: Array, block: tuple[Array, Array, Array]
        ) -> tuple[Array, tuple[Array, Array]]:
            columns, gamma, normal = block
            values = design.get_standardized_columns(columns)
            whitened = values @ (inverse_factor @ regressors).T
            rss = jnp.maximum((values**2).sum(1) - (whitened**2).sum(1), 0)
            std = jnp.sqrt((self.variance_prior_rate + rss / 2) / gamma)[:, None]
            is_column = columns[:, None] < design.p
            coef = jnp.where(is_column, (whitened + std * normal) @ inverse_factor, 0)
            return linear_term + (coef / std**2).T @ values, (coef, std)

        # `precision` and `linear_term` accumulate the quadratic log likelihood of each u_i.
        normal_draws = stream.draw_normal((*self.column_blocks.shape, regressor_count))
        blocks = jnp.asarray(self.column_blocks), gamma_draws, normal_draws
        linear_term, block_draws = lax.scan(draw_block, jnp.zeros_like(regressors), blocks)
        columns = self.column_blocks.ravel()
        coef, std = block_draws[0].reshape(-1, regressor_count), block_draws[1].reshape(-1, 1)
        precision = ((coef / std).T @ (coef / std))[None]
        column_parameters = jnp.zeros((design.p, 1 + regressor_count), dtype)  # std, then c_j
        column_parameters = column_parameters.at[columns].set(jnp.hstack([std, coef]), mode="drop")

        cluster_whiteners = []
        for model in self.cluster_models:
            whiteners, cluster_precision, cluster_linear_term = model.draw_whiteners(
                stream.draw_seed(), design, regressors
            )
            precision += cluster_precision
            linear_term += cluster_linear_term
            cluster_whiteners.append(whiteners)

        logit_coef = state.logit_coef
        if categorical is not None:
            prior_precision, mask = jnp.diag(self.logit_ridge), jnp.ones(logit_coef.shape, bool)
            logit_coef, augmented = categorical.draw_coefficients(
                stream.draw_seed(), design, regressors, logit_coef, prior_precision, mask
            )
            precision += jnp.einsum("jn,ja,jb->nab", augmented.omega, logit_coef, logit_coef)
            linear_term += logit_coef.T @ augmented.kappa
            column_parameters = column_parameters.at[categorical.columns, 1:].set(
                logit_coef, mode="drop"
            )

        # Condition on u_i[0] = 1. The ridge of 1 is the prior precision of the factors.
        covariance_factor = jax.vmap(invert_cholesky, (0, None, None))(
            precision[:, 1:, 1:], 1, regressor_mask[1:]
        )
        whitened = jnp.matvec(covariance_factor, linear_term[1:].T - precision[:, 1:, 0])
        whitened += stream.draw_normal((n, regressor_count - 1))
        new_regressors = jnp.multiply(
            row_mask, jnp.vstack([row_mask, jnp.vecmat(whitened, covariance_factor).T])
        )
        value_parameters = gather_with_fill(column_parameters, self.columns)
        mean = (value_parameters[:, 1:] * new_regressors.T[self.rows]).sum(1)
        distributions = tuple(
            model.condition_missing_values(whiteners, design, new_regressors)
            for model, whiteners in zip(self.cluster_models, cluster_whiteners, strict=True)
        )
        return LowRankState(new_regressors, logit_coef, mean, value_parameters[:, 0], distributions)
