"""Detect a prior whose tails are too heavy for a binary response with separation.

Along a separating direction the likelihood does not decay, and the range of intercepts that fit
grows with the coefficient. So a Student's t tail needs more than 1 degree of freedom for a
proper posterior, and more than 2 for a mean.
"""

import numpy as np
import numpyro.distributions as dist

from ..core.blocks import split_into_blocks
from ..data.arrays import format_list
from ..data.dataset import Dataset
from ..data.design_builder import CHUNK_ELEMENTS
from ..priors.distributions import (
    GPrior,
    Multiscale,
    compute_log_density,
    describe_distribution,
    is_dirac,
    unwrap_distribution,
)
from ..priors.spike_slab import SpikeSlab

HEAVY_TAIL_DOF = 2.001  # a tail with fewer degrees of freedom is heavy
TAIL_POINTS = (1e8, 1e12)  # the log-log slope of a density is measured between these points
MAX_JOINT_COLUMNS = 50  # in the linear program that tests for joint separation
MAX_SHARED_SCALE_COLUMNS = 500  # in that program, if it must cover all columns


def has_heavy_tails(prior: SpikeSlab) -> bool:
    """Return whether `check_separation` must search the data for separation."""
    parts = prior.slab, prior.spike, prior.slab_scale
    return any(_estimate_tail_dof(part) < HEAVY_TAIL_DOF for part in parts)


def check_separation(dataset: Dataset, prior: SpikeSlab) -> None:
    """Raise ValueError if the classes are separated and a part of `prior` has heavy tails."""
    _check_slab_scale(dataset, prior.slab_scale)
    for component, distribution in (("slab", prior.slab), ("spike", prior.spike)):
        tail_dof = _estimate_tail_dof(distribution)
        if not tail_dof < HEAVY_TAIL_DOF:
            continue
        include_quasi_separation = tail_dof < HEAVY_TAIL_DOF - 1
        # Enough columns separate any classes, but a posterior that needs many of them has a mean.
        joint_count = min(MAX_JOINT_COLUMNS, max(dataset.n // 4, 2))
        columns = _find_separating_columns(dataset, include_quasi_separation, joint_count)
        if len(columns):
            names = format_list([dataset.schema.names[j] for j in columns])
            raise ValueError(
                f"The two classes of y are perfectly separated by {names}, and the tails of the "
                f"{component} {describe_distribution(distribution)} are too heavy: the posterior "
                f"may be improper or have no mean. Use a {component} with more than 2 degrees of "
                "freedom, such as the default StudentT(4, 0, 1), or a Normal or Laplace one."
            )


def _check_slab_scale(dataset: Dataset, hyperprior: dist.Distribution | None) -> None:
    """Check a shared multiplier, whose tail applies to separation by any number of columns."""
    tail_dof = _estimate_tail_dof(hyperprior)
    if hyperprior is None or not tail_dof < HEAVY_TAIL_DOF:
        return
    if dataset.p > MAX_SHARED_SCALE_COLUMNS:
        cause = f"may be perfectly separated by the {dataset.p} columns of X"
    elif len(
        columns := _find_separating_columns(dataset, tail_dof < HEAVY_TAIL_DOF - 1, dataset.p)
    ):
        names = format_list([dataset.schema.names[j] for j in columns])
        cause = f"are perfectly separated by {names}"
    else:
        return
    raise ValueError(
        f"The two classes of y {cause}, and the tail of slab_scale="
        f"{describe_distribution(hyperprior)} is too heavy: the posterior may be improper or have "
        "no mean. Use a slab_scale with a light tail, such as LogUniform or HalfNormal."
    )


def _estimate_tail_dof(distribution: dist.Distribution | None) -> float:
    """Return the degrees of freedom of the Student's t that matches the heaviest tail."""
    if distribution is None:
        return np.inf
    distribution = unwrap_distribution(distribution)
    if isinstance(distribution, Multiscale):
        return _estimate_tail_dof(distribution.base)
    if is_dirac(distribution) or isinstance(distribution, dist.Normal | dist.Laplace | GPrior):
        return np.inf
    if isinstance(distribution, dist.StudentT):
        return float(np.min(distribution.df))
    points = np.outer(TAIL_POINTS, (-1, 1))[..., None]
    log_inner, log_outer = np.asarray(compute_log_density(distribution, points), float)
    in_support = log_outer > -np.inf
    log_decay = log_inner[in_support] - log_outer[in_support]
    return np.min(log_decay / np.log(TAIL_POINTS[1] / TAIL_POINTS[0]) - 1, initial=np.inf)


def _find_separating_columns(
    dataset: Dataset, include_quasi_separation: bool, joint_count: int
) -> np.ndarray:
    """Return the columns that each separate the classes, or else a set that does so jointly.

    With `include_quasi_separation`, a column counts even if both classes attain the boundary value.
    The joint test covers the `joint_count` columns that are most correlated with y.
    """
    from scipy.optimize import linprog

    sign = 2 * dataset.y - 1
    class_gap, score = np.empty(dataset.p), np.empty(dataset.p)
    for chunk in split_into_blocks(dataset.p, dataset.n, CHUNK_ELEMENTS):
        Z = dataset.standardize_columns(chunk)
        positive, negative = Z[sign > 0], Z[sign < 0]
        class_gap[chunk] = np.fmax(
            np.fmin.reduce(positive) - np.fmax.reduce(negative),
            np.fmin.reduce(negative) - np.fmax.reduce(positive),
        )
        score[chunk] = np.abs(sign @ Z)
    is_separating = class_gap >= 0 if include_quasi_separation else class_gap > 0
    separating_columns = np.flatnonzero(is_separating & ~dataset.constant)
    if len(separating_columns):
        return separating_columns

    complete_columns = np.flatnonzero(~dataset.constant & ~dataset.incomplete)
    candidates = complete_columns[np.argsort(-score[complete_columns])[:joint_count]]
    design = np.column_stack([dataset.standardize_columns(candidates), np.ones(dataset.n)])
    # Minimise the l1 norm of the coefficients, subject to a margin of at least 1 in every row.
    margins = sign[:, None] * design
    cost = np.tile(np.append(np.ones(len(candidates)), 0), 2)
    solution = linprog(cost, np.hstack([-margins, margins]), -np.ones(dataset.n))
    if not solution.success:
        return separating_columns
    magnitudes = solution.x.reshape(2, -1).sum(0)[:-1]
    return candidates[np.argsort(-magnitudes)[: np.count_nonzero(magnitudes)]]
