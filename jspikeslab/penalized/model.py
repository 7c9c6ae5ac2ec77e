"""The joint distribution of a row, factorised as a sequence of regressions.

A row is the vector

    v = (1, complete columns, incomplete continuous columns, incomplete dummies, y,
         missingness indicators)

The complete columns are conditioned on. Each later entry is a *node*: a linear or a logistic
regression on all entries before it. The linear nodes are equivalent to a multivariate normal
distribution with an unrestricted covariance. The dummies of a factor are continuation-ratio logits:
each is at risk only in the rows where the factor's earlier dummies are 0.

The functions here accept NumPy or JAX arrays.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from ..core.array_types import ArrayT

RIDGE = 1 / 2.5**2
"""The precision of the weakly informative normal prior that keeps a standardised slope finite."""

INTERCEPT_RIDGE = 1 / 10**2
"""The prior precision of the intercept of a logistic node other than the response."""

VARIANCE_FLOOR = 1e-13
"""The minimum residual variance of a standardised node. Smaller values are rounding error."""

EXACT_FIT_VARIANCE = 10 * VARIANCE_FLOOR
"""A node whose residual variance is below this is fitted exactly."""


@dataclass(frozen=True)
class RowLayout:
    """The number of entries of each kind in v. Data sets with one layout share compiled code.

    Attributes:
        complete_count: The number of complete columns.
        continuous_count: The number of incomplete continuous columns.
        dummy_count: The number of incomplete dummy columns.
        indicator_count: The number of missingness indicators.
        is_linear: Whether the response is a linear node, and not a logistic one.
    """

    complete_count: int
    continuous_count: int
    dummy_count: int
    indicator_count: int
    is_linear: bool

    @property
    def first_node_index(self) -> int:
        """The index in v of the first node."""
        return 1 + self.complete_count

    @property
    def response_index(self) -> int:
        """The index in v of y, which is also the number of its coefficients."""
        return self.first_node_index + self.continuous_count + self.dummy_count

    @property
    def response_node(self) -> int:
        """The index of y among the nodes."""
        return self.continuous_count + self.dummy_count

    @property
    def column_count(self) -> int:
        """The length of v."""
        return self.response_index + 1 + self.indicator_count

    @property
    def node_count(self) -> int:
        """The number of regressions."""
        return self.column_count - self.first_node_index

    @property
    def linear_nodes(self) -> np.ndarray:
        """The indices, among the nodes, of the linear regressions."""
        response = [self.response_node] * self.is_linear
        return np.array([*range(self.continuous_count), *response], dtype=int)

    @property
    def logistic_nodes(self) -> np.ndarray:
        """The indices, among the nodes, of the logistic regressions."""
        linear_response = self.response_node if self.is_linear else None
        candidates = range(self.continuous_count, self.node_count)
        return np.array([node for node in candidates if node != linear_response], dtype=int)

    @property
    def has_exact_e_step(self) -> bool:
        """Whether all nodes are linear, so that the E-step has a closed form."""
        return self.is_linear and self.dummy_count + self.indicator_count == 0

    @property
    def parent_mask(self) -> np.ndarray:
        """A (node, column) mask of the entries of v on which each node is regressed."""
        return np.tri(self.node_count, self.column_count, self.first_node_index - 1, dtype=bool)


class Params(NamedTuple, Generic[ArrayT]):
    """The parameters of all nodes. Those of a path have an additional leading axis."""

    coef: ArrayT  # (node, column), zero from the node's index in v onwards
    variance: ArrayT  # (node,), 1 for a logistic node


class LogisticCoding(NamedTuple):
    """(column, logistic node) matrices that map v to each node's 0/1 outcome and risk indicator."""

    outcome: np.ndarray
    at_risk: np.ndarray


def build_null_params(layout: RowLayout) -> Params[np.ndarray]:
    """Return the parameters under which all entries of v are independent."""
    return Params(np.zeros((layout.node_count, layout.column_count)), np.ones(layout.node_count))


def get_slopes(layout: RowLayout, params: Params[ArrayT]) -> ArrayT:
    """Return the coefficients of the response on the covariates, without the intercept."""
    return params.coef[..., layout.response_node, 1 : layout.response_index]


def compute_whitening_matrix(layout: RowLayout, params: Params[ArrayT]) -> ArrayT:
    """Return the (linear node, column) matrix that maps v to standardised residuals."""
    nodes = layout.linear_nodes
    selector = np.eye(layout.node_count, layout.column_count, layout.first_node_index)[nodes]
    return (selector - params.coef[..., nodes, :]) / params.variance[..., nodes, None] ** 0.5


def compute_logistic_log_density(
    layout: RowLayout, coef: ArrayT, coding: LogisticCoding, values: ArrayT
) -> ArrayT:
    """Return the joint log probability of the logistic nodes in each row of `values`."""
    xp = coef.__array_namespace__()
    logit = values @ coef[layout.logistic_nodes].T
    log_probability = (values @ coding.outcome) * logit - xp.logaddexp(0.0, logit)
    return ((values @ coding.at_risk) * log_probability).sum(axis=-1)


def compute_log_density(
    layout: RowLayout, params: Params[ArrayT], coding: LogisticCoding, values: ArrayT
) -> ArrayT:
    """Return the log density of each row of `values`, up to terms that are equal for all rows."""
    sum_of_squares = ((values @ compute_whitening_matrix(layout, params).T) ** 2).sum(axis=-1)
    return compute_logistic_log_density(layout, params.coef, coding, values) - sum_of_squares / 2


def compute_prior_precision(
    layout: RowLayout, ridge: float, covariate_scale: np.ndarray | float = 1.0
) -> np.ndarray:
    """Return the (node, column) prior precisions; a linear node's are relative to its variance.

    Logistic nodes other than the response always have the weakly informative prior, since a rare
    level is often separated.

    Args:
        layout: The layout of v.
        ridge: The precision of the other nodes' slopes: 0 unless the likelihood has no maximum.
        covariate_scale: (column,) multipliers of `ridge` in the covariates' linear nodes.
    """
    is_slope = layout.parent_mask & (np.arange(layout.column_count) > 0)
    is_nuisance = np.zeros((layout.node_count, 1), dtype=bool)
    is_nuisance[layout.logistic_nodes] = True
    is_nuisance[layout.response_node] = False
    fixed_precision = is_nuisance * layout.parent_mask * np.where(is_slope, RIDGE, INTERCEPT_RIDGE)
    is_linear_covariate = np.arange(layout.node_count)[:, None] < layout.continuous_count
    scale = is_linear_covariate * covariate_scale + ~is_linear_covariate
    return fixed_precision + ridge * scale * (is_slope & ~is_nuisance)
