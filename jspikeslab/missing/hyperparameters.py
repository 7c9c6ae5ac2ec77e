"""The prior hyperparameters that the covariate models share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .tight_relations import LinearRelation, compute_prior_gram

LOGIT_RIDGES = (0.1, 0.5)  # the prior precisions of a dummy's intercept and of its slopes


class WishartPrior(NamedTuple):
    """A prior in the user's units for the full covariance model, given every complete column.

    Continuous columns have `inv(Sigma) ~ Wishart(dof, I)` and coefficients `N(0, Sigma / ridge)`,
    and a dummy has coefficients `N(0, 1 / logit_ridge)`.
    """

    continuous_columns: Int[np.ndarray, " column"]  # modelled as normal even if two-valued
    dof: int
    intercept_ridge: float
    slope_ridge: float
    logit_ridge: float


def compute_posterior_dof(
    n: int, column_count: int, prior_dof: int | None = None
) -> Int[np.ndarray, " column"]:
    """Return the posterior degrees of freedom of each column's regression on the earlier ones."""
    prior_dof = column_count + 2 if prior_dof is None else prior_dof
    return prior_dof + n - np.arange(column_count)[::-1]


def compute_rounding_ridge(n: int, dtype: np.dtype) -> float:
    """Return a ridge that keeps cross-products positive definite despite an exact relation."""
    return n * max(100 * float(np.finfo(dtype).eps), 1e-11)


def compute_regularized_prior_gram(
    relations: Sequence[LinearRelation],
    columns: Int[np.ndarray, " column"],
    n: int,
    dtype: np.dtype,
    scale: float = 1.0,
) -> Float[np.ndarray, "1+column 1+column"]:
    """Return `compute_prior_gram` plus the rounding ridge for `n` rows of `dtype`."""
    ridge = compute_rounding_ridge(n, dtype)
    return compute_prior_gram(relations, columns, scale) + ridge * np.eye(1 + len(columns))
