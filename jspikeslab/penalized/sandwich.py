"""Louis's observed information matrix, and the standard errors derived from it."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ..core.blocks import split_into_blocks
from .completion import Completion
from .model import EXACT_FIT_VARIANCE, Params
from .penalties import Penalty
from .problem import Problem

BLOCK_CELL_COUNT = 2_000_000
"""Scores are computed for about this many (point, parameter) pairs at a time."""

MAX_LEVERAGE = 0.99


class ObservedInformation(NamedTuple):
    """Derivatives of the observed-data log likelihood.

    The parameters are ordered by node: its free coefficients, then a linear node's log variance.
    """

    matrix: np.ndarray  # the negative Hessian n A, including the ridge
    scores: np.ndarray  # (n, parameter): the gradient of each row
    leverage: np.ndarray  # (n,) in the regression of the response
    slope_indices: np.ndarray  # of the response's active slopes among the parameters


class _NodeDerivatives(NamedTuple):
    """Derivatives of one node's complete-data log density with respect to its linear predictor."""

    parent_indices: np.ndarray  # in v
    gradient: np.ndarray  # (point,)
    curvature: np.ndarray  # the negative second derivative
    variance: float | None  # None for a logistic node
    ridge: np.ndarray

    def compute_scores(self, values: np.ndarray, points: slice) -> np.ndarray:
        """Return the (point, parameter) complete-data scores of `values[points]`."""
        gradient = self.gradient[points, None]
        scores = gradient * values[points][:, self.parent_indices]
        if self.variance is None:
            return scores
        return np.hstack([scores, (gradient**2 * self.variance - 1) / 2])

    def compute_information(self, completion: Completion) -> np.ndarray:
        """Return the expected complete-data information of the node's parameters."""
        design, weight = completion.values[:, self.parent_indices], completion.weight
        coef_block = (design.T * (weight * self.curvature)) @ design + np.diag(self.ridge)
        if self.variance is None:
            return coef_block
        cross_terms = (weight * self.gradient) @ design
        variance_term = weight @ self.gradient**2 * self.variance / 2
        if self.variance < EXACT_FIT_VARIANCE:  # the residuals are rounding error
            variance_term = weight.sum() / 2  # the expected value
        return np.vstack(
            [np.column_stack([coef_block, cross_terms]), np.append(cross_terms, variance_term)]
        )


def compute_louis_information(
    problem: Problem,
    params: Params[np.ndarray],
    completion: Completion,
    is_active: np.ndarray,
    precision: np.ndarray,
) -> ObservedInformation:
    """Sum -Q''_i - E[s_i s_i'] + Q'_i Q'_i' over the rows, with the inactive slopes fixed at 0."""
    nodes = _compute_node_derivatives(problem, params, completion.values, is_active, precision)
    blocks = [node.compute_information(completion) for node in nodes]
    offsets = np.cumsum([0, *map(len, blocks)])
    matrix = np.zeros((offsets[-1], offsets[-1]))
    for block, (start, end) in zip(blocks, pairwise(offsets), strict=True):
        matrix[start:end, start:end] = block
    scores = np.zeros((problem.n, offsets[-1]))
    values, row_index, weight = completion
    for points in split_into_blocks(len(row_index), offsets[-1], BLOCK_CELL_COUNT):
        point_scores = np.hstack([node.compute_scores(values, points) for node in nodes])
        weighted_scores = weight[points, None] * point_scores
        matrix -= weighted_scores.T @ point_scores
        row_starts = np.flatnonzero(np.diff(row_index[points], prepend=-1))
        scores[row_index[points][row_starts]] += np.add.reduceat(weighted_scores, row_starts)
    response_node = problem.layout.response_node
    return ObservedInformation(
        matrix + scores.T @ scores,
        scores,
        _compute_leverage(nodes[response_node], blocks[response_node], completion),
        offsets[response_node] + 1 + np.arange(np.count_nonzero(is_active)),
    )


def compute_inverse_rows(
    information: ObservedInformation, slope_curvature: np.ndarray | float = 0.0
) -> np.ndarray:
    """Add `slope_curvature` to the slopes' diagonal, and return their rows of the inverse."""
    matrix, indices = information.matrix.copy(), information.slope_indices
    matrix[indices, indices] += slope_curvature
    scale = np.abs(np.diag(matrix)) ** -0.5
    right_hand_side = np.eye(len(matrix))[:, indices] * scale[:, None]
    return np.linalg.solve(matrix * scale * scale[:, None], right_hand_side).T * scale


def compute_sandwich_se(
    information: ObservedInformation, penalty: Penalty[np.ndarray], beta: np.ndarray
) -> np.ndarray:
    """Return the active slopes' standard errors from (A + G)^-1 B (A + G)^-1 / n.

    G is the second derivative of `penalty` at `beta`, and B the mean outer product of the scores.
    """
    n = len(information.scores)
    inverse = compute_inverse_rows(information, n * penalty.compute_second_derivative(beta))
    influence = information.scores @ inverse.T
    return np.sqrt((influence**2).sum(axis=0))


def compute_corrected_se(
    information: ObservedInformation, penalty: Penalty[np.ndarray], beta: np.ndarray
) -> np.ndarray:
    """Return the active slopes' standard errors with small-sample corrections.

    Each row's score is divided by one minus its leverage, as in a jackknife. The variance is at
    least the model-based A^-1 / n, since a sandwich underestimates it when few rows determine a
    coefficient. G is omitted, since A + G may be nearly singular, and the squared shrinkage bias is
    added instead.
    """
    n = len(information.scores)
    inverse = compute_inverse_rows(information)
    leverage = information.leverage.clip(max=MAX_LEVERAGE)
    influence = information.scores @ inverse.T / (1 - leverage[:, None])
    covariance = inverse[:, information.slope_indices]
    shrinkage = covariance @ (n * penalty.compute_derivative(beta) * np.sign(beta))
    return np.sqrt(np.maximum((influence**2).sum(axis=0), np.diag(covariance)) + shrinkage**2)


def _compute_node_derivatives(
    problem: Problem,
    params: Params[np.ndarray],
    values: np.ndarray,
    is_active: np.ndarray,
    precision: np.ndarray,
) -> list[_NodeDerivatives]:
    layout = problem.layout
    parent_mask = layout.parent_mask
    parent_mask[layout.response_node, 1 : layout.response_index] = is_active
    coding_index = {node: k for k, node in enumerate(layout.logistic_nodes)}
    nodes = []
    for node, predictor in enumerate(params.coef @ values.T):
        parents, variance = np.flatnonzero(parent_mask[node]), params.variance[node]
        ridge = precision[node, parents] / variance
        if node in coding_index:
            outcome, at_risk = (values @ matrix[:, coding_index[node]] for matrix in problem.coding)
            mean = expit(predictor)
            gradient, curvature = at_risk * (outcome - mean), at_risk * mean * (1 - mean)
            nodes.append(_NodeDerivatives(parents, gradient, curvature, None, ridge))
        else:
            gradient = (values[:, layout.first_node_index + node] - predictor) / variance
            nodes.append(_NodeDerivatives(parents, gradient, 1 / variance, variance, ridge))
    return nodes


def _compute_leverage(
    node: _NodeDerivatives, information: np.ndarray, completion: Completion
) -> np.ndarray:
    design, size = completion.values[:, node.parent_indices], len(node.parent_indices)
    squared_distance = (design @ np.linalg.inv(information[:size, :size]) * design).sum(axis=1)
    return np.bincount(completion.row_index, completion.weight * node.curvature * squared_distance)
