"""The augmentation for missing covariates: given imputed values, the design is complete."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..core.linalg import compute_min_ridge, has_full_rank, invert_cholesky
from ..core.pytrees import STATIC, register_pytree
from ..core.random_stream import RandomStream, wrap_seed
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Augmentation, Draw
from .categorical import CategoricalModel
from .full_covariance import FullCovarianceModel
from .imputed_design import ImputedDesign, ResponseLikelihood
from .low_rank import LowRankModel

IMPUTATION_THINNING = 8  # steps between two imputations in a chain's ring buffer
MAX_BUFFERED_IMPUTATIONS = 8  # per chain
MAX_BUFFER_VALUES = 2**18  # per chain; the buffer holds at least one imputation


class MissingState(NamedTuple):
    """The latent variables of one chain."""

    values: Float[np.ndarray | Array, " value"]  # as in `ImputedDesign`
    parameters: PyTree  # the state of the covariate model
    family_latent: PyTree  # None for a Gaussian response
    step: Int[np.ndarray | Array, ""] | np.int32
    # A ring buffer of recent `values`.
    imputation_buffer: Float[np.ndarray | Array, "imputation value"]


@register_pytree
@dataclass(frozen=True)
class MissingAugmentation:
    """Metropolis-within-Gibbs updates of the missing values of X.

    The coefficient prior depends on X: models must have full rank, and a g-prior contains X'X.
    Each proposal is reversible with respect to the other factors of the posterior, so the
    acceptance ratio is the ratio of the coefficient prior alone.
    """

    value_index: Int[np.ndarray | Array, "padded_p n"]  # as in `ImputedDesign`
    initial_values: Float[np.ndarray | Array, " value"]
    covariate_model: FullCovarianceModel | LowRankModel
    categorical_model: CategoricalModel | None  # None if no dummy is modelled as logistic
    family: Augmentation | None  # None for a Gaussian response
    g: Float[np.ndarray | Array, ""] | None  # None unless the slab is a g-prior
    has_intercept: bool = field(default=True, metadata=STATIC)

    @property
    def has_noise_variance(self) -> bool:
        return self.family is None or self.family.has_noise_variance

    def compute_log_likelihood(
        self, eta: Float[Array, "*batch n"], latent: MissingState, design: DesignMatrix
    ) -> Float[Array, "*batch"]:
        assert self.family is not None
        return self.family.compute_log_likelihood(eta, latent.family_latent, design)

    def get_extras(self, latent: MissingState) -> dict[str, Float[Array, "..."]]:
        return {} if self.family is None else self.family.get_extras(latent.family_latent)

    def init(self, design: DesignMatrix) -> MissingState:
        family_latent = None if self.family is None else self.family.init(design)
        value_count = len(self.initial_values)
        buffer_length = min(max(MAX_BUFFER_VALUES // value_count, 1), MAX_BUFFERED_IMPUTATIONS)
        buffer = np.zeros((buffer_length, value_count), np.float32)
        parameters = self.covariate_model.init()
        return MissingState(self.initial_values, parameters, family_latent, np.int32(0), buffer)

    def condition_design(self, latent: MissingState, design: DesignMatrix) -> DesignMatrix:
        imputed = ImputedDesign.from_design(
            replace(design, is_centered=not self.has_intercept), self.value_index, latent.values
        )
        if self.family is None:
            return imputed
        return self.family.condition_design(latent.family_latent, imputed)

    def update(
        self,
        key: PRNGKeyArray,
        latent: MissingState,
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> MissingState:
        stream = RandomStream(jax.random.key_data(key), 8, design.dtype)
        imputed = ImputedDesign.from_design(
            replace(design, is_centered=False), self.value_index, latent.values
        )
        family_latent = None
        conditioned: DesignMatrix = imputed
        if self.family is not None:
            family_latent = self.family.update(
                wrap_seed(stream.draw_seed()),
                latent.family_latent,
                imputed,
                draw,
                has_continuous_spike,
            )
            conditioned = self.family.condition_design(family_latent, imputed)
        column_indices = (
            jnp.arange(design.p, dtype=jnp.int32) if has_continuous_spike else draw.active_indices
        )
        assert draw.intercept is not None
        target = conditioned.response - (draw.intercept if self.has_intercept else 0)
        precision = conditioned.sqrt_weight**2 / draw.sigma2
        likelihood = ResponseLikelihood(column_indices, draw.beta, target, precision)

        categorical = self.categorical_model
        parameters: PyTree
        parameters, proposal = self.covariate_model.update(
            stream.draw_seed(), latent.parameters, latent.step, imputed, categorical, likelihood
        )
        # Continuous values preserve the rank with probability 1, so only a g-prior can reject them.
        if self.g is None:
            imputed = proposal
        else:
            imputed = self._accept_or_reject(stream, imputed, proposal, draw)
        if categorical is not None:
            score_levels = partial(self.covariate_model.score_levels, parameters, categorical)
            proposal = categorical.draw_levels(
                stream.draw_seed(), imputed, likelihood, score_levels
            )
            imputed = self._accept_or_reject(stream, imputed, proposal, draw)

        buffer_index = latent.step // IMPUTATION_THINNING % len(latent.imputation_buffer)
        buffer = lax.dynamic_update_index_in_dim(
            latent.imputation_buffer, imputed.values.astype(jnp.float32), buffer_index, 0
        )
        return MissingState(imputed.values, parameters, family_latent, latent.step + 1, buffer)

    def _accept_or_reject(
        self, stream: RandomStream, current: ImputedDesign, proposal: ImputedDesign, draw: Draw
    ) -> ImputedDesign:
        """Apply the Metropolis test with the prior density of `draw` given each design."""
        is_active = draw.active_indices < current.p

        def compute_log_prior(values: Float[np.ndarray | Array, " value"]) -> Float[Array, ""]:
            columns = replace(current, values=values).get_weighted_columns(draw.active_indices)
            gram = columns @ columns.T
            inverse_factor = invert_cholesky(gram, compute_min_ridge(jnp.diagonal(gram)), is_active)
            log_density: Array | float = 0.0
            if self.g is not None:
                quadratic_form = jnp.square(draw.beta @ columns).sum() / (self.g * draw.sigma2)
                diagonal = jnp.where(is_active, jnp.diagonal(inverse_factor), 1)
                log_density = -jnp.log(diagonal).sum() - quadratic_form / 2
            is_full_rank = has_full_rank(inverse_factor, jnp.diagonal(gram))
            return jnp.where(is_full_rank, log_density, -jnp.inf)

        if self.g is None:
            is_accepted = compute_log_prior(proposal.values) > -jnp.inf
        else:
            stacked_values = jnp.stack([current.values, proposal.values])
            current_log_prior, proposal_log_prior = jax.vmap(compute_log_prior)(stacked_values)
            is_accepted = proposal_log_prior + stream.draw_exponential() > current_log_prior
        return replace(current, values=jnp.where(is_accepted, proposal.values, current.values))


def get_recent_imputations(
    latent: MissingState, step_count: int
) -> Float[np.ndarray, "draw value"]:
    """Return the buffered imputations of the last `step_count` steps, the newest first.

    The leaves of `latent` have a leading chain axis.
    """
    last_step, buffer_length = int(np.ravel(latent.step)[0]) - 1, latent.imputation_buffer.shape[1]
    newest_index = last_step // IMPUTATION_THINNING
    oldest_index = (last_step + 1 - step_count) // IMPUTATION_THINNING
    imputation_count = min(buffer_length, newest_index - oldest_index + 1)
    buffer_indices = (newest_index - np.arange(imputation_count)) % buffer_length
    return np.concatenate(latent.imputation_buffer[:, buffer_indices].swapaxes(0, 1))
