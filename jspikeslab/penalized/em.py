"""Penalised EM for one data set and one penalty, as a pure function."""

from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..core.array_types import ArrayT
from .completion import ImportanceSample
from .estep import PatternStatistics, compute_exact_moments, compute_sample_weights
from .model import Params, RowLayout
from .mstep import update_covariate_nodes, update_linear_response, update_logistic_nodes
from .penalties import Penalty

ROUNDING_ERROR = 2e-15
"""Rounding changes the parameters by this much, divided by the minimum residual variance."""


class EMTask(NamedTuple, Generic[ArrayT]):
    """The inputs of an EM run other than its penalty. Scalars are arrays when traced.

    Attributes:
        data: Sufficient statistics if the E-step is exact, and an importance sample otherwise.
        initial_params: The starting point.
        n: The number of rows.
        ridge: See `compute_prior_precision`.
        has_fixed_variance: Whether the residual variances stay at their initial values.
        covariate_scale: See `compute_prior_precision`.
    """

    data: PatternStatistics[ArrayT] | ImportanceSample
    initial_params: Params[ArrayT]
    n: float
    ridge: float = 0.0
    has_fixed_variance: bool = False
    covariate_scale: ArrayT | float = 1.0


class StoppingRule(NamedTuple):
    """The convergence tolerance and the iteration limit of an EM run."""

    tolerance: float  # on the largest change of a parameter in one step
    max_steps: int


class EMResult(NamedTuple, Generic[ArrayT]):
    """The final parameters of an EM run, and whether it reached its tolerance."""

    params: Params[ArrayT]
    converged: ArrayT | bool


class _LoopState(NamedTuple):
    params: Params[Array]
    change: Float[Array, ""]
    step_count: Int[Array, ""]


def step(
    layout: RowLayout, task: EMTask[Array], penalty: Penalty[Array], params: Params[Array]
) -> Params[Array]:
    """Take an E-step, and an M-step with the penalty linearised at the current coefficients."""
    data, previous = task.data, params
    beta = params.coef[layout.response_node, 1 : layout.response_index]
    threshold = task.n * jnp.append(0.0, penalty.compute_derivative(beta))
    if isinstance(data, PatternStatistics):
        moments = compute_exact_moments(layout, params, data)
    else:
        weight = compute_sample_weights(layout, params, data)
        moments = (data.values.T * weight) @ data.values
        coef = update_logistic_nodes(layout, params.coef, data, weight, threshold, task.ridge)
        params = params._replace(coef=coef)
    # In the linear nodes the ridge is a fractional pseudo-observation with uncorrelated entries.
    ridge = jnp.diag(task.ridge * (jnp.arange(layout.column_count) > 0))
    row_count = task.n + task.ridge
    if layout.continuous_count:
        covariate_moments = moments + ridge * task.covariate_scale
        params = update_covariate_nodes(layout, params, covariate_moments, row_count)
    if layout.is_linear:
        params = update_linear_response(layout, params, moments + ridge, row_count, threshold)
    variance = jnp.where(task.has_fixed_variance, previous.variance, params.variance)
    return Params(params.coef, variance)


def run_em(
    layout: RowLayout, task: EMTask[Array], penalty: Penalty[Array], stopping_rule: StoppingRule
) -> EMResult[Array]:
    """Iterate from `task.initial_params` to a local maximum of the penalised likelihood."""

    def is_running(state: _LoopState) -> Array:
        tolerance, max_steps = stopping_rule
        return (state.change > tolerance) & (state.step_count < max_steps)

    def update_state(state: _LoopState) -> _LoopState:
        params = step(layout, task, penalty, state.params)
        change = _compute_parameter_change(state.params, params)
        return _LoopState(params, change, state.step_count + 1)

    initial_state = _LoopState(task.initial_params, jnp.asarray(jnp.inf), jnp.asarray(0))
    params, change, _ = jax.lax.while_loop(is_running, update_state, initial_state)
    return EMResult(params, change <= stopping_rule.tolerance)


def _compute_parameter_change(old: Params[Array], new: Params[Array]) -> Float[Array, ""]:
    """Return the largest scale-free change of a node, minus the expected rounding error."""
    coef_change = jnp.abs(new.coef - old.coef).max(axis=1) / jnp.sqrt(new.variance)
    node_change = coef_change + jnp.abs(old.variance / new.variance - 1)
    return node_change.max() - ROUNDING_ERROR / new.variance.min()
