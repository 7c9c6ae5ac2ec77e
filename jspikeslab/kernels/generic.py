"""The generic kernel, for any spike and slab that have `sample` and `log_prob`.

Each variable has a slab value and a spike value. One is its coefficient; the other is drawn from a
pseudo-prior, which leaves the posterior unchanged (Carlin and Chib, 1995). A jump then changes xi_j
and beta_j together, so a narrow spike does not slow the mixing. The coefficients are updated
afterwards, given the model.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Bool, Float, Int

from ..core.indexing import gather_with_fill
from ..core.linalg import compute_min_ridge
from ..core.pytrees import STATIC, register_pytree
from ..core.random_stream import RandomStream
from ..data.design_matrix import DesignMatrix
from . import coefficient_updates, variance
from .coefficient_updates import CoefficientScale, CoefficientState, PriorProposals
from .distribution_pytree import DistributionPytree
from .jump_kernel import JumpKernel
from .jump_process import JumpRates, run_jump_process
from .model_odds import CERTAIN_LOG_ODDS
from .protocol import CoefficientPrior, Model
from .span import Span, build_span, toggle_column
from .state import State, Tuning, Update, build_unseeded_state
from .variance import VariancePrior
from .working_set import WorkingSet

# The slab value's pseudo-prior is a mixture of the slab and three Gaussians. Their means are
# multiples of the pseudo-prior location. Their standard deviations are a multiple of the standard
# error plus a multiple of the location's magnitude.
SLAB_WEIGHT = 0.1
GAUSSIAN_WEIGHTS = (0.7, 0.1, 0.1)
GAUSSIAN_MEANS = (1.0, 1.0, 0.0)
GAUSSIAN_STANDARD_ERRORS = (1.2, 2.0, 3.5)
GAUSSIAN_RELATIVE_STDS = (0.0, 0.3, 0.0)
MAX_COUPLING_PROBABILITY = 0.8  # that the slab and spike values are equal, which suits a wide spike


@register_pytree
@dataclass(frozen=True)
class GenericKernel(JumpKernel):
    """The `Kernel` whose jumps compare likelihoods given the slab and spike values."""

    spike: DistributionPytree | None  # None is a point mass at 0
    slab: DistributionPytree
    variance: VariancePrior
    rss_floor: Float[Array, ""]
    scale_by_sigma: bool = field(metadata=STATIC)

    name = "generic"
    stores_all_coefficients = True

    @property
    def has_continuous_spike(self) -> bool:
        return self.spike is not None

    @property
    def coefficient_prior(self) -> CoefficientPrior:
        common_fields = self.variance, self.scale_by_sigma, self.rss_floor
        return CoefficientPrior(self.spike, self.slab.log_density_at, 0.0, *common_fields)

    def scale_slab(self, factor: Float[Array, ""]) -> "GenericKernel":
        return replace(self, slab=replace(self.slab, multiplier=factor))

    def init(self, model: Model, active_indices: Int[Array, " capacity"]) -> State:
        design = model.design
        sigma2, zeros = variance.init(self.variance, design), jnp.zeros(design.p, design.dtype)
        spike_value = zeros if self.spike is None else self.spike.move_into_support(zeros)
        beta = jnp.where(model.log_odds == jnp.inf, self.slab.move_into_support(zeros), spike_value)
        beta *= (design.inverse_scale > 0) * (jnp.sqrt(sigma2) if self.scale_by_sigma else 1)
        return build_unseeded_state(active_indices, beta, sigma2)

    def count_move_uint32(self, design: DesignMatrix, working_set_size: int, capacity: int) -> int:
        swept_count = design.p if self.has_continuous_spike else capacity
        return 6 + 3 * design.p + coefficient_updates.count_random_uint32(swept_count, capacity)

    def apply_move(
        self,
        stream: RandomStream,
        state: State,
        design: DesignMatrix,
        tuning: Tuning,
        rates: JumpRates,
        active_working_indices: Int[Array, " capacity"],
    ) -> tuple[State, Update]:
        """Draw from the pseudo-priors, run the jump process, then update beta and sigma^2."""
        working_set = rates.working_set
        scale = CoefficientScale.from_design(design, state.sigma2, self.scale_by_sigma)
        values, proposals = self._draw_values(stream, state, design, tuning, scale)
        response = design.get_weighted_response()
        if self.spike is not None:
            response -= design.compute_weighted_predictor(scale.unit * values.spike)
        target = _Target(
            design,
            response,
            working_set,
            span_ridges=compute_min_ridge(working_set.diagonal)[None],
            offset=working_set.gather_values(
                jnp.where(jnp.isnan(values.offset), -jnp.inf, values.offset)
            ),
            entry_change=working_set.gather_values(scale.unit * (values.slab - values.spike)),
            spike_beta=working_set.gather_values(scale.unit * values.spike),
            sigma2=state.sigma2,
        )
        active_working_indices, statistics = run_jump_process(
            stream.draw_seed(), target, rates, active_working_indices
        )
        active_indices = working_set.get_column_indices(active_working_indices, design.p)
        active_values = gather_with_fill(values.slab, active_indices)
        beta = scale.unit * values.spike.at[active_indices].set(active_values, mode="drop")
        coefficients = CoefficientState(
            active_indices,
            beta * (design.inverse_scale > 0),
            target.compute_residual(active_working_indices),
        )

        coefficients = coefficient_updates.update_active_coefficients(
            stream, coefficients, design, self.slab, scale
        )
        coefficients = coefficient_updates.sweep_coefficients(
            stream, coefficients, design, self.spike, self.slab, scale, proposals
        )
        (_, beta, residual), sigma2 = self._update_variance(
            stream, coefficients, design, state.sigma2
        )
        state = state._replace(active_indices=active_indices, beta=beta, sigma2=sigma2)
        if not self.has_continuous_spike:
            beta = gather_with_fill(beta, active_indices)
        return state, Update(beta, beta, residual, statistics)

    def _draw_values(
        self,
        stream: RandomStream,
        state: State,
        design: DesignMatrix,
        tuning: Tuning,
        scale: CoefficientScale,
    ) -> tuple["_Values", PriorProposals]:
        """Return each column's slab and spike values, and proposals for the later sweep."""
        p, dtype = design.p, design.dtype
        is_included = jnp.zeros(p, bool).at[state.active_indices].set(True, mode="drop")
        current = state.beta / scale.unit
        slab_draw, slab_proposal = self.slab.sample_by_column(stream.draw_key(), 2, p, dtype)
        pseudo_prior = _PseudoPrior(tuning.pseudo_prior_location / scale.unit, scale.standard_error)
        slab_value = jnp.where(is_included, current, pseudo_prior.sample(stream, slab_draw))
        log_slab = self.slab.log_density_by_column(slab_value)
        offset = log_slab - pseudo_prior.log_density(slab_value, log_slab)
        if self.spike is None:
            values = _Values(slab_value, jnp.zeros_like(slab_value), offset)
            return values, PriorProposals(slab_proposal, None, None)

        spike_draw, width_draw, spike_proposal = self.spike.sample_by_column(
            stream.draw_key(), 3, p, slab_value.dtype
        )
        relative_width = 1 - 1 / (1 + (width_draw / scale.standard_error) ** 2)
        is_coupled = stream.draw_uniform((p,)) < MAX_COUPLING_PROBABILITY * relative_width
        slab_value = jnp.where(is_coupled, current, slab_value)
        spike_value = jnp.where(is_included & ~is_coupled, spike_draw, current)
        log_ratio = self.slab.log_density_by_column(spike_value)
        log_ratio -= self.spike.log_density_by_column(spike_value)
        log_ratio = jnp.where(log_ratio == jnp.inf, CERTAIN_LOG_ODDS, log_ratio)
        values = _Values(slab_value, spike_value, jnp.where(is_coupled, log_ratio, offset))
        return values, PriorProposals(slab_proposal, spike_proposal, relative_width)

    def _update_variance(
        self,
        stream: RandomStream,
        coefficients: CoefficientState,
        design: DesignMatrix,
        sigma2: Float[Array, ""],
    ) -> tuple[CoefficientState, Float[Array, ""]]:
        """Update sigma^2 given the slab coefficients. The spike coefficients scale with sigma.

        Conditioning on the latter too would determine sigma to within 1 / sqrt(p) of its value.
        """
        active_indices, beta, residual = coefficients
        if not self.scale_by_sigma:
            rss = residual @ residual + self.rss_floor
            new_sigma2 = variance.draw_variance(stream, self.variance, sigma2, design.dof, rss)
            return coefficients, new_sigma2

        is_used, active_beta = active_indices < design.p, gather_with_fill(beta, active_indices)
        slab_residual = residual
        if self.has_continuous_spike:
            slab_residual = design.get_weighted_response()
            slab_residual -= active_beta @ design.get_weighted_columns(active_indices)
        spike_predictor = (slab_residual - residual) / jnp.sqrt(sigma2)  # in units of sigma

        def compute_log_factor(value: Float[Array, ""]) -> Float[Array, ""]:
            sigma = jnp.sqrt(value)
            log_slab = self.slab.log_density_at(active_indices, active_beta / sigma)
            log_slab -= jnp.log(sigma)
            log_likelihood = slab_residual @ spike_predictor / sigma
            log_likelihood -= (slab_residual @ slab_residual + self.rss_floor) / (2 * value)
            return jnp.where(is_used, log_slab, 0).sum() + log_likelihood

        new_sigma2 = variance.draw_variance_on_lattice(
            stream, self.variance, sigma2, design.dof, jax.vmap(compute_log_factor)
        )
        beta *= jnp.sqrt(new_sigma2 / sigma2)
        beta = beta.at[active_indices].set(active_beta, mode="drop")
        residual = slab_residual - jnp.sqrt(new_sigma2) * spike_predictor
        return CoefficientState(active_indices, beta, residual), new_sigma2


class _Values(NamedTuple):
    """Each column's coefficient if included and if excluded, in `CoefficientScale.unit`."""

    slab: Float[Array, " p"]
    spike: Float[Array, " p"]
    offset: Float[Array, " p"]  # the term of the priors and pseudo-priors in the log Bayes factor


class _PseudoPrior(NamedTuple):
    """The distribution of an excluded column's slab value."""

    location: Float[Array, " p"]
    standard_error: Float[Array, ""]

    def sample(self, stream: RandomStream, slab_draw: Float[Array, " p"]) -> Float[Array, " p"]:
        uniform, normal = stream.draw_uniform(slab_draw.shape), stream.draw_normal(slab_draw.shape)
        value, cumulative_weight = slab_draw, SLAB_WEIGHT
        for weight, mean, std in self._compute_gaussian_components():
            value = jnp.where(uniform > cumulative_weight, mean + std * normal, value)
            cumulative_weight += weight
        return value

    def log_density(
        self, value: Float[Array, " p"], log_slab: Float[Array, " p"]
    ) -> Float[Array, " p"]:
        terms = [
            jnp.log(weight) + norm.logpdf(value, mean, std)
            for weight, mean, std in self._compute_gaussian_components()
        ]
        return jax.nn.logsumexp(jnp.stack([jnp.log(SLAB_WEIGHT) + log_slab, *terms]), axis=0)

    def _compute_gaussian_components(
        self,
    ) -> list[tuple[float, Float[Array, " p"], Float[Array, " p"]]]:
        """Return the weight, mean and standard deviation of each Gaussian."""
        return [
            (
                weight,
                relative_mean * self.location,
                error_multiple * self.standard_error + relative_std * jnp.abs(self.location),
            )
            for weight, relative_mean, error_multiple, relative_std in zip(
                GAUSSIAN_WEIGHTS,
                GAUSSIAN_MEANS,
                GAUSSIAN_STANDARD_ERRORS,
                GAUSSIAN_RELATIVE_STDS,
                strict=True,
            )
        ]


class _Tableau(NamedTuple):
    span: Span  # for the rank test only
    correlation: Float[Array, " working"]  # X'(y - X beta)

    @property
    def is_stale(self) -> Bool[Array, ""]:
        return self.span.is_stale


class _Target(NamedTuple):
    """The `JumpTarget` given the slab values, the spike values and sigma^2."""

    design: DesignMatrix
    response: Float[Array, " n"]  # the residual of the empty model
    working_set: WorkingSet
    span_ridges: Float[Array, "1 working"]
    offset: Float[Array, " working"]
    entry_change: Float[Array, " working"]  # the change in each coefficient when it enters
    spike_beta: Float[Array, " working"]  # each coefficient while it is excluded
    sigma2: Float[Array, ""]

    @property
    def odds_dtype(self) -> np.dtype:
        return self.design.dtype

    def compute_residual(
        self, active_working_indices: Int[Array, " capacity"]
    ) -> Float[Array, " n"]:
        active_indices = self.working_set.get_column_indices(active_working_indices, self.design.p)
        columns = self.design.get_weighted_columns(active_indices)
        return self.response - gather_with_fill(self.entry_change, active_working_indices) @ columns

    def build_tableau(self, active_working_indices: Int[Array, " capacity"]) -> _Tableau:
        residual = self.compute_residual(active_working_indices)
        correlation = self.working_set.gram.compute_correlations(residual)
        span, _ = build_span(self.working_set, active_working_indices, self.span_ridges)
        return _Tableau(span, correlation)

    def compute_log_bayes_factors(self, tableau: _Tableau) -> Float[Array, " working"]:
        change = self.entry_change
        half_rss_reduction = change * (tableau.correlation - change * self.working_set.diagonal / 2)
        return self.offset + half_rss_reduction * (1 / self.sigma2)

    def compute_entry_coef(self, tableau: _Tableau) -> Float[Array, " working"]:
        return self.spike_beta + self.entry_change

    def toggle_column(self, tableau: _Tableau, working_index: Int[Array, ""]) -> _Tableau:
        span, pivot = toggle_column(tableau.span, working_index, self.working_set, self.span_ridges)
        change = jnp.where(pivot.is_leaving, -1, 1) * self.entry_change[working_index]
        return _Tableau(span, tableau.correlation - change * pivot.gram_row)
