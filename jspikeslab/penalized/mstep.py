"""The M-step. Each update increases the penalised Q function over a subset of the nodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .completion import ImportanceSample
from .linalg import compute_inverse_ldl, solve_subset
from .model import (
    VARIANCE_FLOOR,
    Params,
    RowLayout,
    compute_logistic_log_density,
    compute_prior_precision,
)

THRESHOLD_MARGIN = 1 + 1e-9
"""A gradient must exceed its threshold by this factor, or rounding could admit a duplicate."""

MIN_CURVATURE = 1e-10
MAX_HALVINGS = 20
LINE_SEARCH_RTOL = 1e-13


def update_lasso(
    hessian: Float[Array, "coef coef"],
    linear_term: Float[Array, " coef"],
    threshold: Float[Array, " coef"],
    beta: Float[Array, " coef"],
) -> Float[Array, " coef"]:
    """Decrease beta' H beta / 2 - linear_term' beta + threshold' |beta|.

    The minimiser is a fixed point. One sweep of coordinate descent finds the signs. Newton steps on
    the nonzero entries then make progress independent of collinearity; a step is truncated where an
    entry reaches zero, and that entry leaves the active set.
    """
    diagonal = jnp.maximum(jnp.diagonal(hessian), MIN_CURVATURE)

    def update_coordinate(j: Array, beta: Array) -> Array:
        score = linear_term[j] - (hessian[j] * beta).sum() + diagonal[j] * beta[j]
        thresholded = (score - jnp.sign(score) * threshold[j]) / diagonal[j]
        updated = jnp.where(jnp.abs(score) > THRESHOLD_MARGIN * threshold[j], thresholded, 0.0)
        return jnp.where(jnp.arange(len(beta)) == j, updated, beta)

    def take_newton_step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Return the new beta, and whether the step was truncated."""
        beta, _ = state
        descent = linear_term - (hessian * beta).sum(axis=1) - threshold * jnp.sign(beta)
        step = solve_subset(hessian, descent, beta != 0)
        zero_crossing = jnp.where((threshold > 0) & (beta * step < 0), -beta / step, jnp.inf)
        step_size = jnp.minimum(zero_crossing.min(), 1.0)
        return jnp.where(zero_crossing <= step_size, 0.0, beta + step_size * step), step_size < 1

    beta = jax.lax.fori_loop(0, len(beta), update_coordinate, beta)
    initial_state = beta, jnp.asarray(True)
    return jax.lax.while_loop(lambda state: state[1], take_newton_step, initial_state)[0]


def update_covariate_nodes(
    layout: RowLayout,
    params: Params[Array],
    moments: Float[Array, "column column"],
    row_count: float,
) -> Params[Array]:
    """Fit the linear nodes of the covariates by least squares."""
    start, node_count = layout.first_node_index, layout.continuous_count
    end = start + node_count
    transform, sums_of_squares = compute_inverse_ldl(moments[:end, :end])
    variance = jnp.maximum(sums_of_squares[start:] / row_count, VARIANCE_FLOOR)
    return Params(
        params.coef.at[:node_count, :end].set((jnp.eye(end) - transform)[start:]),
        params.variance.at[:node_count].set(variance),
    )


def update_linear_response(
    layout: RowLayout,
    params: Params[Array],
    moments: Float[Array, "column column"],
    row_count: float,
    threshold: Float[Array, " coef"],
) -> Params[Array]:
    """Update the coefficients of y given its variance, and then its variance."""
    node, y_index = layout.response_node, layout.response_index
    beta = update_lasso(
        moments[:y_index, :y_index],
        moments[y_index, :y_index],
        threshold * params.variance[node],
        params.coef[node, :y_index],
    )
    contrast = jnp.append(-beta, 1.0)  # maps v to the residual of y
    sum_of_squares = (moments[: y_index + 1, : y_index + 1] * contrast * contrast[:, None]).sum()
    return Params(
        params.coef.at[node, :y_index].set(beta),
        params.variance.at[node].set(jnp.maximum(sum_of_squares / row_count, VARIANCE_FLOOR)),
    )


def update_logistic_nodes(
    layout: RowLayout,
    coef: Float[Array, "node column"],
    sample: ImportanceSample,
    weight: Float[Array, " point"],
    threshold: Float[Array, " coef"],
    ridge: float,
) -> Float[Array, "node column"]:
    """Take a proximal Newton step in every logistic node, with a backtracking line search."""
    import optax  # slow to import, and unused by linear-normal fits

    precision = compute_prior_precision(layout, ridge)

    def compute_loss(coef: Array) -> Array:
        log_density = compute_logistic_log_density(layout, coef, sample.coding, sample.values)
        loss = (precision * coef**2)[layout.logistic_nodes].sum() / 2 - weight @ log_density
        if layout.is_linear:
            return loss
        return loss + threshold @ jnp.abs(coef[layout.response_node, : layout.response_index])

    step = _compute_newton_step(layout, coef, sample, weight, threshold, precision)
    line_search = optax.scale_by_backtracking_linesearch(
        MAX_HALVINGS, slope_rtol=0.0, decrease_factor=0.5, rtol=LINE_SEARCH_RTOL
    )
    # The loss is not differentiable, so only a decrease is required and the gradient is unused.
    step, _ = line_search.update(
        step,
        line_search.init(coef),
        coef,
        value=compute_loss(coef),
        grad=jnp.zeros_like(coef),
        value_fn=compute_loss,
    )
    return coef + step


def _compute_newton_step(
    layout: RowLayout,
    coef: Float[Array, "node column"],
    sample: ImportanceSample,
    weight: Float[Array, " point"],
    threshold: Float[Array, " coef"],
    precision: np.ndarray,
) -> Float[Array, "node column"]:
    nodes, values = layout.logistic_nodes, sample.values
    mean = jax.nn.sigmoid(coef[nodes] @ values.T)
    at_risk_weight = weight * (values @ sample.coding.at_risk).T
    residual = at_risk_weight * ((values @ sample.coding.outcome).T - mean)
    gradient = residual @ values - (precision * coef)[nodes]
    hessian = ((at_risk_weight * mean * (1 - mean))[:, None] * values.T) @ values
    hessian += precision[nodes, :, None] * jnp.eye(layout.column_count)
    step = jnp.zeros_like(coef)
    nuisance = np.flatnonzero(nodes != layout.response_node)
    if len(nuisance):
        parent_mask = layout.parent_mask[nodes[nuisance]]
        step = step.at[nodes[nuisance]].set(
            jax.vmap(solve_subset)(hessian[nuisance], gradient[nuisance], jnp.asarray(parent_mask))
        )
    if layout.is_linear:
        return step
    node, y_index = layout.response_node, layout.response_index
    curvature, beta = hessian[layout.dummy_count, :y_index, :y_index], coef[node, :y_index]
    linear_term = curvature @ beta + gradient[layout.dummy_count, :y_index]
    return step.at[node, :y_index].set(update_lasso(curvature, linear_term, threshold, beta) - beta)
