"""The sweep kernel: Gibbs sweeps over (xi_j, beta_j), for models of hundreds of variables.

A jump of the collapsed kernel is quadratic in the model size, whereas a coordinate update is O(n)
at any size. A round is one sweep over all columns and many over the screened columns, which mix
most slowly and are cheap to update through their Gram matrix.

A sweep does not test rank. The chain therefore runs without the full-rank condition and is observed
only when its model has full rank, which leaves the restricted posterior exact. Duplicate columns,
a common cause of rank deficiency, are swept as one variable, and one of them is then sampled.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.control_flow import max_over_batch
from ..core.indexing import gather_with_fill
from ..core.linalg import compute_min_ridge, compute_pivots, get_rank_tolerance
from ..core.pytrees import register_pytree
from ..core.random_stream import RandomStream, Seed
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Draw
from . import variance
from .collapsed import CollapsedKernel
from .coordinate_sweep import ColumnTerms, DesignBlocks, GramBlocks, SweepState, sweep_coordinates
from .groups.layout import GroupLayout
from .model_odds import SizeOdds
from .protocol import CoefficientPrior, Model
from .state import JumpStatistics, State, Tuning, Update

MAX_ROUND_COUNT = 200  # in one step
EXTRA_ROW_COUNT = 32  # this many more rows than columns usually suffice to prove full rank
SCREENED_SWEEP_COUNT = 24  # in a round; they then cost about as much as the full sweep
MIN_FULL_RANK_FRACTION = 0.1  # of the rounds; below it, the jump process is faster
# The chains have not mixed if, after this many steps, a PIP has this standard deviation over them.
MIXING_CHECK_STEP_COUNT, MAX_BETWEEN_CHAIN_STD = 64, 0.35


class DuplicateColumns(NamedTuple):
    """Groups of columns that are equal up to sign. The first of a group is its representative."""

    representative_index: Int[np.ndarray | Array, " p"]
    sign: Float[np.ndarray | Array, " p"]  # relative to the representative
    log_odds_fraction: Float[
        np.ndarray | Array, " p"
    ]  # the log of the column's fraction of its group's odds


class _RoundState(NamedTuple):
    seed: Seed
    beta: Float[Array, " p"]  # a group of duplicates has its coefficient at its representative
    residual: Float[Array, " n"]
    sigma2: Float[Array, ""]


# The state, each column's inclusion time, the round count, and whether the model has full rank.
_StepCarry = tuple[_RoundState, Float[Array, " p"], Float[Array, ""], Bool[Array, ""]]
# The state, its residual sum of squares, and the sum of the conditional inclusion probabilities.
_ScreenedCarry = tuple[SweepState, Float[Array, ""], Float[Array, " screened"]]


@register_pytree
@dataclass(frozen=True)
class SweepKernel:
    """A `Kernel` for the prior of `collapsed_kernel`, with summaries of the design."""

    collapsed_kernel: CollapsedKernel
    grams: Float[
        np.ndarray | Array, "block block_size block_size"
    ]  # of consecutive blocks of columns
    duplicates: DuplicateColumns
    log_odds: Float[
        np.ndarray | Array, " p"
    ]  # a representative has its group's total odds, the others -inf

    # Exempts the dataclass `__init__` from jaxtyping: JAX calls it with placeholders for arrays.
    __no_type_check__ = True

    name = "sweep"
    stores_all_coefficients = False
    has_control_variates = False

    @property
    def has_continuous_spike(self) -> bool:
        return self.collapsed_kernel.has_continuous_spike

    @property
    def groups(self) -> GroupLayout | None:
        """Only forced groups, because sweeps require `SizeOdds`."""
        return self.collapsed_kernel.groups

    @property
    def rss_floor(self) -> Float[Array, ""]:
        return self.collapsed_kernel.rss_floor

    @property
    def coefficient_prior(self) -> CoefficientPrior:
        return self.collapsed_kernel.coefficient_prior

    @property
    def squared_norms(self) -> Float[Array, " padded"]:
        """The squared norm of each column, padded with zeros to whole blocks."""
        return jnp.diagonal(self.grams, axis1=1, axis2=2).ravel()

    def scale_slab(self, factor: Float[Array, ""]) -> "SweepKernel":
        return replace(self, collapsed_kernel=self.collapsed_kernel.scale_slab(factor))

    def init(self, model: Model, active_indices: Int[Array, " capacity"]) -> State:
        return self.collapsed_kernel.init(model, active_indices)

    def count_random_uint32(self, design: DesignMatrix, tuning: Tuning, capacity: int) -> int:
        return 2 + 2 * design.p + self.has_continuous_spike * sum(design.columns.shape)

    def rescale_predictor(
        self, stream: RandomStream, state: State, draw: Draw, design: DesignMatrix, model: Model
    ) -> tuple[State, Draw]:
        return self.collapsed_kernel.rescale_predictor(stream, state, draw, design, model)

    def get_screened_count(self, model: Model, capacity: int) -> int:
        return min(2 * capacity, model.design.p)

    def samples_auxiliary_columns(self, model: Model, capacity: int) -> bool:
        return False

    def pool_importance(self, importance: Float[Array, " p"]) -> Float[Array, " p"]:
        """Assign the total importance of each group of duplicates to its representative."""
        return jnp.where(
            self.log_odds > -jnp.inf, importance / jnp.exp(self.duplicates.log_odds_fraction), 0
        )

    def tune_rates(
        self, model: Model, pip: Float[Array, " p"], jump_count: Float[Array, ""]
    ) -> tuple[Float[Array, " p"], Float[Array, ""]]:
        return jnp.zeros_like(pip), jnp.full_like(jump_count, SCREENED_SWEEP_COUNT)

    def prefers_long_steps(self, model: Model) -> bool:
        return False

    def requires_switch(
        self,
        acceptance_rate: Float[Array, ""],
        step_count: Int[Array, ""],
        between_chain_std: Float[Array, ""],
    ) -> Bool[Array, ""]:
        is_unmixed = step_count >= MIXING_CHECK_STEP_COUNT
        is_unmixed &= between_chain_std > MAX_BETWEEN_CHAIN_STD
        return is_unmixed | (acceptance_rate < MIN_FULL_RANK_FRACTION)

    def step(
        self, stream: RandomStream, state: State, design: DesignMatrix, model: Model, tuning: Tuning
    ) -> tuple[State, Update]:
        """Run rounds, each with `tuning.duration` screened sweeps, until the model has full rank.

        The statistics are those of the unrestricted chain, minus the rank-deficient models. Their
        `jump_count` is the number of rounds, or infinite if `MAX_ROUND_COUNT` did not suffice.
        """
        assert isinstance(model.model_odds, SizeOdds)
        p, capacity = design.p, len(state.active_indices)
        representative_index, sign, log_odds_fraction = self.duplicates
        zeros = jnp.zeros(p, design.dtype)
        beta = zeros.at[gather_with_fill(representative_index, state.active_indices, p)].set(
            state.beta * gather_with_fill(sign, state.active_indices), mode="drop"
        )
        is_frozen = stream.draw_uniform((p,)) < tuning.freeze_probability
        is_frozen &= self.log_odds < jnp.inf
        log_odds = jnp.where(is_frozen, jnp.where(beta == 0, -jnp.inf, jnp.inf), self.log_odds)
        log_odds_by_size = jnp.where(
            jnp.arange(p + 1) < design.dof, model.model_odds.log_odds_by_size, -jnp.inf
        )

        def find_active_indices(beta: Float[Array, " p"]) -> Int[Array, " capacity"]:
            return jnp.flatnonzero(beta, size=capacity, fill_value=p).astype(jnp.int32)

        def run_checked_round(carry: _StepCarry) -> _StepCarry:
            current, inclusion_time, round_count, _ = carry
            current, pip = self._run_round(current, design, tuning, log_odds, log_odds_by_size)
            active_indices = find_active_indices(current.beta)
            squared_norms = gather_with_fill(self.squared_norms[:p], active_indices)
            is_full_rank = _has_full_rank(design, active_indices, squared_norms)
            inclusion_time = inclusion_time + pip - (~is_full_rank & (current.beta != 0))
            return current, inclusion_time, round_count + 1, is_full_rank

        residual = design.get_weighted_response()
        residual -= state.beta @ design.get_weighted_columns(state.active_indices)
        initial = _RoundState(stream.draw_seed(), beta, residual, state.sigma2)
        final, inclusion_time, round_count, is_full_rank = lax.while_loop(
            lambda carry: ~carry[3] & (carry[2] < MAX_ROUND_COUNT),
            run_checked_round,
            (initial, zeros, zeros[0], jnp.array(False)),
        )

        representatives = find_active_indices(final.beta)
        sampled_duplicates = _draw_duplicates(stream, self.duplicates)
        active_indices = gather_with_fill(sampled_duplicates, representatives, p)
        beta = gather_with_fill(final.beta, representatives)
        beta *= gather_with_fill(sign, active_indices)
        state = state._replace(active_indices=active_indices, beta=beta, sigma2=final.sigma2)
        inclusion_time = inclusion_time[representative_index] * jnp.exp(log_odds_fraction)
        statistics = JumpStatistics(
            max_model_size=(final.beta != 0).sum(dtype=jnp.int32),
            jump_count=jnp.where(is_full_rank, round_count, jnp.inf),
            time=zeros[0] + 1,
            inclusion_time=inclusion_time,
            expected_entry_count=inclusion_time,
            entry_coef_sum=inclusion_time * tuning.pseudo_prior_location,
        )
        return state, self.collapsed_kernel.build_update(
            stream, design, state, beta, final.residual, statistics
        )

    def _run_round(
        self,
        current: _RoundState,
        design: DesignMatrix,
        tuning: Tuning,
        log_odds: Float[Array, " p"],
        log_odds_by_size: Float[Array, " p+1"],
    ) -> tuple[_RoundState, Float[Array, " p"]]:
        """Draw the precisions and sweep. Also return the conditional inclusion probabilities."""
        kernel, (seed, beta, residual, sigma2) = self.collapsed_kernel, current
        stream = RandomStream(seed, 2 + kernel.precision_uint32_count * design.p, design.dtype)
        ridge, offset = kernel.draw_ridges(
            stream, tuning, sigma2, beta != 0, beta, lambda values, _: values
        )
        terms = ColumnTerms(self.squared_norms[: design.p], ridge, log_odds + offset)
        model_size = (beta != 0).sum(dtype=jnp.int32)
        state = SweepState(stream.draw_seed(), beta, residual, model_size, sigma2)
        blocks = DesignBlocks(design, jnp.asarray(self.grams))
        state, pip = sweep_coordinates(state, blocks, terms, log_odds_by_size)
        return self._sweep_screened_columns(state, pip, design, tuning, terms, log_odds_by_size)

    def _sweep_screened_columns(
        self,
        initial: SweepState,
        pip: Float[Array, " p"],
        design: DesignMatrix,
        tuning: Tuning,
        terms: ColumnTerms,
        log_odds_by_size: Float[Array, " p+1"],
    ) -> tuple[_RoundState, Float[Array, " p"]]:
        """Alternate updates of sigma^2 and sweeps of the screened columns.

        This order equilibrates the model size fastest. `pip` is averaged with those of the sweeps.
        """
        kernel, sweep_count = self.collapsed_kernel, tuning.duration.astype(jnp.int32)
        indices, _, _, columns, gram = tuning.screened
        assert columns is not None and gram is not None
        blocks = GramBlocks.from_gram(gram)
        screened_terms = jax.tree.map(lambda values: values[indices], terms)
        unscreened_penalty = terms.ridge @ initial.beta.at[indices].set(0) ** 2

        def run_sweep(_: Int[Array, ""], carry: _ScreenedCarry) -> _ScreenedCarry:
            old, rss, pip_sum = carry
            stream = RandomStream(old.seed, 2 + variance.RANDOM_UINT32_COUNT, rss.dtype)
            dof, squares = design.dof, jnp.maximum(rss, 0) + kernel.rss_floor
            if kernel.scale_by_sigma:
                dof = dof + old.model_size
                squares = squares + unscreened_penalty + screened_terms.ridge @ old.beta**2
            sigma2 = variance.draw_variance(stream, kernel.variance, old.sigma2, dof, squares)
            current_terms = screened_terms
            if not kernel.scale_by_sigma:
                current_terms = screened_terms.scale_ridges(sigma2 / initial.sigma2)
            new = old._replace(seed=stream.draw_seed(), sigma2=sigma2)
            new, pip = sweep_coordinates(new, blocks, current_terms, log_odds_by_size)
            rss -= (new.beta - old.beta) @ (old.residual + new.residual)[: len(pip)]
            return new, rss, pip_sum + pip

        initial_beta, residual = initial.beta[indices], initial.residual
        correlations = blocks.pad_correlations(columns @ residual)
        state = initial._replace(beta=initial_beta, residual=correlations)
        carry = state, residual @ residual, pip[indices]
        state, _, pip_sum = lax.fori_loop(jnp.int32(0), sweep_count, run_sweep, carry)
        residual -= (state.beta - initial_beta) @ columns
        beta = initial.beta.at[indices].set(state.beta)
        pip = pip.at[indices].set(pip_sum / (sweep_count + 1))
        return _RoundState(state.seed, beta, residual, state.sigma2), pip


def _has_full_rank(
    design: DesignMatrix,
    active_indices: Int[Array, " capacity"],
    squared_norms: Float[Array, " capacity"],
) -> Bool[Array, ""]:
    """Return whether the active columns have full rank.

    More rows cannot reduce a column's distance from the others' span, so a subset is tested first.
    """

    def is_full_rank_in(row_count: int) -> Bool[Array, ""]:
        subset = replace(
            design,
            columns=design.columns[:, :row_count],
            sqrt_weight=design.sqrt_weight[:row_count],
        )
        columns = subset.get_weighted_columns(active_indices)
        squared_distances = compute_pivots(
            columns @ columns.T, compute_min_ridge(squared_norms), active_indices < design.p
        )
        return (squared_distances > get_rank_tolerance(design.dtype) * squared_norms).all()

    subset_size, n = len(active_indices) + EXTRA_ROW_COUNT, design.columns.shape[1]
    if 2 * subset_size > n:
        return is_full_rank_in(n)
    return lax.cond(
        max_over_batch(~is_full_rank_in(subset_size)),
        lambda: is_full_rank_in(n),
        lambda: jnp.array(True),
    )


def _draw_duplicates(stream: RandomStream, duplicates: DuplicateColumns) -> Int[Array, " p"]:
    """Return, at each representative, a column of its group, sampled in proportion to its odds."""
    groups = duplicates.representative_index
    # The Gumbel-max trick, within each group.
    score = duplicates.log_odds_fraction - jnp.log(stream.draw_exponential(groups.shape))
    max_score = jnp.full_like(score, -jnp.inf).at[groups].max(score)
    indices = jnp.arange(len(score), dtype=jnp.int32)
    return jnp.zeros_like(indices).at[groups].max(jnp.where(score == max_score[groups], indices, 0))
