"""Convert a model to the sweep kernel, for models that are too large for the jump process."""

import jax
import numpy as np

from ..core.blocks import split_into_blocks
from ..data.design_builder import CHUNK_ELEMENTS
from ..data.design_matrix import DesignMatrix
from ..priors.models import compute_log_binomials
from .collapsed import CollapsedKernel, Zellner
from .coordinate_sweep import BLOCK_SIZE
from .model_odds import SizeOdds
from .protocol import Model
from .sweep import DuplicateColumns, SweepKernel

DUPLICATE_TOLERANCE_ULPS = 64  # standardisation may round two equal columns differently


def supports_sweep(model: Model) -> bool:
    """Return whether `build_sweep_model` accepts `model`."""
    kernel = model.kernel
    return (
        isinstance(kernel, CollapsedKernel)
        and not isinstance(kernel.slab, Zellner)
        and isinstance(model.model_odds, SizeOdds)
        and model.augmentation is None
    )


def estimate_size_tail(model: Model, size: int) -> float:
    """Return the prior probability of more than `size` candidates, at their median prior odds.

    `model` must support sweeps. If its leaves are stacked, the first data set is used.
    """
    assert isinstance(model.model_odds, SizeOdds)
    log_odds, log_odds_by_size = (
        np.atleast_2d(values)[0] for values in (model.log_odds, model.model_odds.log_odds_by_size)
    )
    forced_count, log_odds = np.isposinf(log_odds).sum(), log_odds[np.isfinite(log_odds)]
    if len(log_odds) <= size:
        return 0.0
    increments = log_odds_by_size[forced_count:][: len(log_odds)] + np.median(log_odds)
    log_weights = compute_log_binomials(len(log_odds)) + np.append(0, np.cumsum(increments))
    weights = np.exp(log_weights - log_weights.max())
    return weights[size + 1 :].sum() / weights.sum()


def build_sweep_model(model: Model) -> Model:
    """Return a model of the same posterior with a `SweepKernel`. It runs on the host."""
    design, kernel = model.design, model.kernel
    assert isinstance(kernel, CollapsedKernel)
    block_indices = np.arange(-(-design.p // BLOCK_SIZE) * BLOCK_SIZE).reshape(-1, BLOCK_SIZE)
    direction = np.random.default_rng(0).standard_normal(design.columns.shape[1])
    grams, projections = [], []
    for chunk in split_into_blocks(len(block_indices), BLOCK_SIZE * len(direction), CHUNK_ELEMENTS):
        columns = design.get_weighted_columns(block_indices[chunk])
        grams.append(columns @ columns.mT)
        projections.append((columns @ direction).ravel())
    column_log_odds = np.asarray(model.log_odds)
    # Duplicates must have the same slab, so none are grouped if it varies by column.
    is_slab_shared = all(np.ndim(parameter) == 0 for parameter in jax.tree.leaves(kernel.slab))
    candidates = np.flatnonzero((column_log_odds > -np.inf) & is_slab_shared)
    representative_index, sign = _find_duplicates(design, np.concatenate(projections), candidates)

    group_log_odds = np.full_like(column_log_odds, -np.inf)
    np.logaddexp.at(group_log_odds, representative_index, column_log_odds)
    total_log_odds = group_log_odds[representative_index]
    with np.errstate(invalid="ignore"):
        log_odds_fraction = np.where(
            column_log_odds == total_log_odds, 0, column_log_odds - total_log_odds
        )
    duplicates = DuplicateColumns(representative_index, sign, log_odds_fraction)
    sweep_kernel = SweepKernel(kernel, np.concatenate(grams), duplicates, group_log_odds)
    return model._replace(kernel=sweep_kernel)


def _find_duplicates(
    design: DesignMatrix, projections: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's representative among `candidates`, and its sign relative to that.

    Duplicates have equal `projections` up to sign, so only neighbours in sorted order are compared.
    """
    representative_index = np.arange(design.p, dtype=np.int32)
    sign = np.ones(design.p, design.dtype)
    order = candidates[np.argsort(np.abs(projections[candidates]), kind="stable")]
    tolerance = DUPLICATE_TOLERANCE_ULPS * np.finfo(design.dtype).eps
    is_close = np.diff(np.abs(projections[order])) <= tolerance * design.dof
    for first, second in zip(order[:-1][is_close], order[1:][is_close], strict=True):
        pair = design.get_weighted_columns(np.array([first, second]))
        relative_sign = np.sign(projections[first] * projections[second])
        if np.abs(pair[0] - relative_sign * pair[1]).max() <= tolerance * np.abs(pair).max():
            representative_index[second] = representative_index[first]
            sign[second] = relative_sign * sign[first]
    return representative_index, sign
