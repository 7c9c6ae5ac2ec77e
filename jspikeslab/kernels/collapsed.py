"""The collapsed kernel: a Dirac spike and a conditionally Gaussian slab, with beta integrated out.

With G = X'X, ridges L, A = G_SS + L_S and m = inv(A) X_S'y, let d_j be the Schur complement of A
for column j, r = X'(y - X_S m) and rss = |y - X_S m|^2 + m'Lm. Adding j has the log Bayes factor

    log(L_j / d_j) / 2 - (a + dof / 2) log(1 - r_j^2 / (d_j (2b + rss)))

under an InverseGamma(a, b) variance, and `log(L_j / d_j) / 2 + r_j^2 / (2 d_j sigma^2)` given
sigma^2. A g-prior has L = 0, the term `-log(1 + g) / 2`, and fitted values shrunk by g / (1 + g).
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..core.indexing import gather_with_fill
from ..core.linalg import compute_min_ridge, invert_cholesky, solve_ridge
from ..core.pytrees import STATIC, register_pytree
from ..core.random_stream import RandomStream, Seed
from ..data.design_matrix import DesignMatrix
from ..families.augmentation import Draw
from ..families.random_intercepts import ClusterState
from . import mixtures, variance
from .jump_kernel import JumpKernel
from .jump_process import JumpRates, run_jump_process
from .protocol import CoefficientPrior, Model
from .scale_move import draw_scale_factor
from .span import Pivot, Span, build_span, get_cancellation_limit, toggle_column
from .state import JumpStatistics, State, Tuning, Update, build_unseeded_state
from .variance import VariancePrior
from .whitening import DenseComponent
from .working_set import WorkingSet


class Zellner(NamedTuple):
    """Zellner's g-prior as a slab. It has no latent precisions."""

    g: Float[np.ndarray | Array, ""]

    @property
    def random_uint32_count(self) -> int:
        return 0


@register_pytree
@dataclass(frozen=True)
class CollapsedKernel(JumpKernel):
    """The `Kernel` whose jumps compare marginal likelihoods."""

    slab: mixtures.ScaleMixture | Zellner
    variance: VariancePrior
    # The rounding error in y, which keeps the posterior proper if a model fits exactly.
    rss_floor: Float[Array, ""]
    dense_component: DenseComponent | None
    scale_by_sigma: bool = field(metadata=STATIC)
    # Whether float32 is accurate enough for logarithms and exponentials.
    use_float32_log_odds: bool = field(metadata=STATIC)

    stores_all_coefficients = False

    @property
    def name(self) -> str:
        if self.has_continuous_spike:
            return "collapsed, whitened"
        return "collapsed, scale mixture" if self.has_latent_precisions else "collapsed"

    @property
    def has_continuous_spike(self) -> bool:
        return self.dense_component is not None

    @property
    def has_latent_precisions(self) -> bool:
        return self.slab.random_uint32_count > 0

    @property
    def precision_uint32_count(self) -> int:
        """The number of random values that `draw_ridges` consumes for each column."""
        return self.slab.random_uint32_count

    @property
    def integrates_variance(self) -> bool:
        """Whether the Bayes factors have sigma^2 integrated out."""
        return self.scale_by_sigma and isinstance(self.variance, variance.InverseGamma)

    @property
    def coefficient_prior(self) -> CoefficientPrior:
        common_fields = self.variance, self.scale_by_sigma, self.rss_floor
        if isinstance(self.slab, Zellner):
            return CoefficientPrior(None, None, 1 / self.slab.g, *common_fields)
        log_slab = partial(mixtures.compute_log_slab, self.slab)
        return CoefficientPrior(None, log_slab, 0.0, *common_fields)

    def scale_slab(self, factor: Float[Array, ""]) -> "CollapsedKernel":
        assert not isinstance(self.slab, Zellner) and self.dense_component is None
        return replace(self, slab=mixtures.scale_slab(self.slab, factor))

    def init(self, model: Model, active_indices: Int[Array, " capacity"]) -> State:
        beta = jnp.zeros(active_indices.shape, model.design.dtype)
        return build_unseeded_state(
            active_indices, beta, variance.init(self.variance, model.design)
        )

    def count_move_uint32(self, design: DesignMatrix, working_set_size: int, capacity: int) -> int:
        precision_count = self.precision_uint32_count * working_set_size
        dense_count = sum(design.columns.shape) if self.has_continuous_spike else 0
        return 2 + precision_count + capacity + variance.RANDOM_UINT32_COUNT + dense_count

    def prefers_long_steps(self, model: Model) -> bool:
        # A step holds any latent data fixed, so with an augmentation short steps mix better.
        return model.augmentation is None

    def rescale_predictor(
        self, stream: RandomStream, state: State, draw: Draw, design: DesignMatrix, model: Model
    ) -> tuple[State, Draw]:
        log_slab = self.coefficient_prior.log_slab
        assert log_slab is not None and draw.intercept is not None
        assert model.augmentation is not None
        factor = draw_scale_factor(
            stream,
            model.augmentation,
            state.latent,
            model.design,
            design,
            log_slab,
            draw.active_indices,
            draw.beta,
            draw.intercept,
        )
        draw = draw._replace(beta=factor * draw.beta, intercept=factor * draw.intercept)
        if isinstance(state.latent, ClusterState):
            state = state._replace(latent=state.latent.scale_effects(factor))
        return state._replace(beta=draw.beta), draw

    def apply_move(
        self,
        stream: RandomStream,
        state: State,
        design: DesignMatrix,
        tuning: Tuning,
        rates: JumpRates,
        active_working_indices: Int[Array, " capacity"],
    ) -> tuple[State, Update]:
        """Draw the precisions, run the jump process, then draw sigma^2 and the coefficients."""
        working_set = rates.working_set
        target = self._build_target(
            stream, state, design, tuning, working_set, active_working_indices
        )
        active_working_indices, statistics = self.run_jumps(
            stream.draw_seed(), target, rates, active_working_indices
        )

        active_indices = working_set.get_column_indices(active_working_indices, design.p)
        columns = design.get_weighted_columns(active_indices)
        ridge = gather_with_fill(target.span_ridges[0], active_working_indices)
        inverse_cholesky = invert_cholesky(columns @ columns.T, ridge, active_indices < design.p)
        fit = target.fit_model(
            active_working_indices, columns, inverse_cholesky.T @ inverse_cholesky
        )
        mean = target.shrinkage * fit.mean
        deviation = jnp.sqrt(target.shrinkage) * stream.draw_normal(mean.shape) @ inverse_cholesky
        draw_sigma2 = partial(
            variance.draw_variance, stream, self.variance, state.sigma2, design.dof
        )
        if self.scale_by_sigma:
            sigma2 = draw_sigma2(fit.rss)
            beta = mean + jnp.sqrt(sigma2) * deviation
            residual = target.response - beta @ columns
        else:
            beta = mean + jnp.sqrt(state.sigma2) * deviation
            residual = target.response - beta @ columns
            sigma2 = draw_sigma2(residual @ residual + self.rss_floor)

        state = state._replace(active_indices=active_indices, beta=beta, sigma2=sigma2)
        return state, self.build_update(stream, design, state, mean, residual, statistics)

    def run_jumps(
        self,
        seed: Seed,
        target: "CollapsedTarget",
        rates: JumpRates,
        active_working_indices: Int[Array, " capacity"],
    ) -> tuple[Int[Array, " capacity"], JumpStatistics]:
        """Return the result of `run_jump_process`."""
        return run_jump_process(seed, target, rates, active_working_indices)

    def build_update(
        self,
        stream: RandomStream,
        design: DesignMatrix,
        state: State,
        mean: Float[Array, " capacity"],
        residual: Float[Array, " n"],
        statistics: JumpStatistics,
    ) -> Update:
        """Return the `Update` for a new `state`, adding a draw of any dense component."""
        if self.dense_component is None:
            return Update(state.beta, mean, residual, statistics)
        dense_draw_and_mean = self.dense_component.draw_coefficients(
            stream, design, residual, jnp.sqrt(state.sigma2)
        )
        beta, mean = (
            values.at[state.active_indices].add(state.beta, mode="drop")
            for values in dense_draw_and_mean
        )
        return Update(beta, mean, residual, statistics)

    def draw_ridges(
        self,
        stream: RandomStream,
        tuning: Tuning,
        sigma2: Float[Array, ""],
        is_included: Bool[Array, " column"],
        beta: Float[Array, " column"],
        gather: mixtures.Gather,
    ) -> tuple[Float[Array, " column"], Float[Array, " column"]]:
        """Return the ridges L and their term in the log odds, for the columns `gather` selects."""
        sigma = jnp.sqrt(sigma2)
        unit, reference_unit = (sigma, tuning.sigma) if self.scale_by_sigma else (1.0, 1.0)
        location = gather(tuning.pseudo_prior_location, 0) / reference_unit
        precision, offset = self.draw_precisions(stream, is_included, beta / unit, location, gather)
        return precision * (sigma / unit) ** 2, offset + jnp.log(sigma / unit)

    def draw_precisions(
        self,
        stream: RandomStream,
        is_included: Bool[Array, " column"],
        value: Float[Array, " column"],
        pseudo_prior_location: Float[Array, " column"],
        gather: mixtures.Gather,
    ) -> tuple[Float[Array, " column"], Float[Array, " column"]]:
        """Return the result of `mixtures.draw_precisions` for the columns that `gather` selects."""
        assert not isinstance(self.slab, Zellner)
        slab = mixtures.gather_hyperparameters(self.slab, gather)
        return mixtures.draw_precisions(stream, slab, is_included, value, pseudo_prior_location)

    def _build_target(
        self,
        stream: RandomStream,
        state: State,
        design: DesignMatrix,
        tuning: Tuning,
        working_set: WorkingSet,
        active_working_indices: Int[Array, " capacity"],
    ) -> "CollapsedTarget":
        zeros = jnp.zeros(working_set.size, design.dtype)
        shrinkage: Float[Array, ""] | float
        if isinstance(self.slab, Zellner):
            ridge, offset = zeros, zeros - jnp.log1p(self.slab.g) / 2
            shrinkage = self.slab.g / (1 + self.slab.g)
        else:
            is_included = zeros.astype(bool).at[active_working_indices].set(True, mode="drop")
            beta = zeros.at[active_working_indices].set(state.beta, mode="drop")
            ridge, offset = self.draw_ridges(
                stream, tuning, state.sigma2, is_included, beta, working_set.gather_values
            )
            shrinkage = 1.0
        min_ridge = compute_min_ridge(working_set.diagonal)
        span_ridges = jnp.stack([jnp.maximum(ridge, min_ridge), min_ridge])
        response = design.get_weighted_response()
        return CollapsedTarget(
            self, design, response, working_set, ridge, span_ridges, offset, shrinkage, state.sigma2
        )


class _Fit(NamedTuple):
    """One model's ridge regression, with one step of iterative refinement."""

    mean: Float[Array, " capacity"]  # m, including `correction`
    rss: Float[Array, ""]  # including the effect of `correction`
    initial_residual: Float[Array, " n"]  # before `correction`
    correction: Float[Array, " capacity"]


class CollapsedTableau(NamedTuple):
    span: Span
    mean: Float[Array, " capacity"]  # m
    correlation: Float[Array, " working"]  # r
    rss: Float[Array, ""]
    max_rss: Float[Array, ""]  # since the last factorisation

    @property
    def is_stale(self) -> Bool[Array, ""]:
        has_cancelled = self.rss * get_cancellation_limit(self.rss.dtype) < self.max_rss
        return self.span.is_stale | has_cancelled


class CollapsedTarget(NamedTuple):
    """The `JumpTarget` given the ridges, and given sigma^2 unless it is integrated out."""

    kernel: CollapsedKernel
    design: DesignMatrix
    response: Float[Array, " n"]
    working_set: WorkingSet
    ridge: Float[Array, " working"]  # L
    span_ridges: Float[Array, "2 working"]  # L and 0, both clipped at the rounding error
    offset: Float[Array, " working"]  # the slab's term in the log Bayes factor
    shrinkage: Float[Array, ""] | float  # g / (1 + g) for a g-prior, otherwise 1
    sigma2: Float[Array, ""]

    @property
    def odds_dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.kernel.use_float32_log_odds else self.design.dtype

    def fit_model(
        self,
        active_working_indices: Int[Array, " capacity"],
        columns: Float[Array, "capacity n"],
        inverse: Float[Array, "capacity capacity"],
    ) -> _Fit:
        """Return the fit of the active `columns`, given `inverse = inv(A)`."""
        ridge = gather_with_fill(self.ridge, active_working_indices)
        mean, residual, gradient, correction = solve_ridge(
            lambda vector: inverse @ vector, columns, self.response, ridge
        )
        rss = jnp.maximum(residual @ residual + ridge @ mean**2 - correction @ gradient, 0)
        if isinstance(self.kernel.slab, Zellner):
            rss = self.shrinkage * rss + self.response @ self.response / (1 + self.kernel.slab.g)
        return _Fit(mean + correction, rss + self.kernel.rss_floor, residual, correction)

    def build_tableau(self, active_working_indices: Int[Array, " capacity"]) -> CollapsedTableau:
        span, _ = build_span(self.working_set, active_working_indices, self.span_ridges)
        return self.complete_tableau(span)

    def complete_tableau(self, span: Span) -> CollapsedTableau:
        """Return the tableau of the model that has `span`."""
        active_working_indices = span.active_working_indices
        active_indices = self.working_set.get_column_indices(active_working_indices, self.design.p)
        columns = self.design.get_weighted_columns(active_indices)
        fit = self.fit_model(active_working_indices, columns, span.inverse[0])
        correlation = self.working_set.gram.compute_correlations(fit.initial_residual)
        correlation -= fit.correction @ span.gram_rows
        return CollapsedTableau(span, fit.mean, correlation, fit.rss, fit.rss)

    def compute_log_bayes_factors(self, tableau: CollapsedTableau) -> Float[Array, " working"]:
        pivots = self.compute_pivots(tableau)
        log_pivots = jnp.log(pivots.astype(self.odds_dtype))
        return self.combine_terms(log_pivots, tableau.correlation**2 / pivots, tableau.rss)

    def combine_terms(
        self,
        log_pivots: Float[Array, " working"],
        explained: Float[Array, " working"],
        rss: Float[Array, ""],
    ) -> Float[Array, " working"]:
        """Return the log Bayes factors, given `log(d_j)` and `r_j^2 / d_j`."""
        dtype, rss_reduction = self.odds_dtype, self.shrinkage * explained
        log_factor = self.offset.astype(dtype)
        if not isinstance(self.kernel.slab, Zellner):
            log_factor -= log_pivots / 2
        if not self.kernel.integrates_variance:
            return log_factor + (rss_reduction * (0.5 / self.sigma2)).astype(dtype)

        assert isinstance(self.kernel.variance, variance.InverseGamma)
        concentration, rate = self.kernel.variance
        explained_fraction = jnp.minimum(
            rss_reduction * (1 / (2 * rate + rss)), 1 - jnp.finfo(rss_reduction.dtype).eps
        )
        # `log` is faster than `log1p`, but its error is multiplied by the number of rows.
        if self.kernel.use_float32_log_odds:
            log_rss_ratio = jnp.log((1 - explained_fraction).astype(dtype))
        else:
            log_rss_ratio = jnp.log1p(-explained_fraction)
        return log_factor - (concentration + self.design.dof / 2).astype(dtype) * log_rss_ratio

    def compute_entry_coef(self, tableau: CollapsedTableau) -> Float[Array, " working"] | None:
        # Only the pseudo-prior of latent precisions needs these coefficients.
        if not self.kernel.has_latent_precisions:
            return None
        return tableau.correlation / self.compute_pivots(tableau)

    def toggle_column(
        self, tableau: CollapsedTableau, working_index: Int[Array, ""]
    ) -> CollapsedTableau:
        span, pivot = toggle_column(tableau.span, working_index, self.working_set, self.span_ridges)
        return self.apply_pivot(tableau, span, pivot, working_index)

    def apply_pivot(
        self, tableau: CollapsedTableau, span: Span, pivot: Pivot, working_index: Int[Array, ""]
    ) -> CollapsedTableau:
        """Return the tableau after the update `pivot`, which resulted in `span`."""
        multiplier = jnp.where(
            pivot.is_leaving, -tableau.mean[pivot.slot], tableau.correlation[working_index]
        )
        multiplier /= pivot.values[0]
        is_used = span.active_working_indices < self.working_set.size
        mean = jnp.where(is_used, tableau.mean - multiplier * pivot.column, 0)
        rss = tableau.rss - self.shrinkage * multiplier**2 * pivot.values[0]
        correlation = tableau.correlation + multiplier * pivot.rows[0]
        return CollapsedTableau(span, mean, correlation, rss, jnp.maximum(tableau.max_rss, rss))

    def compute_pivots(self, tableau: CollapsedTableau) -> Float[Array, " working"]:
        """Return d_j for each column."""
        return jnp.maximum(tableau.span.schur[0], 0) + self.span_ridges[0]
