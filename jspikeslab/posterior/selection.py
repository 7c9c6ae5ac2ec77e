"""Rules that select one model from a posterior."""

import numpy as np
from numpy.typing import ArrayLike

from ..core.array_types import ArrayT
from .draws import Draws
from .intervals import validate_probability

DEFAULT_FDR = 0.05


def select_median_model(pip: ArrayLike) -> np.ndarray:
    """Return the indices of the variables whose inclusion probability exceeds 0.5.

    Examples:
        >>> select_median_model([0.97, 0.08, 0.61]).tolist()
        [0, 2]
    """
    return np.flatnonzero(np.asarray(pip) > 0.5)


def select_fdr_model(pip: ArrayLike, fdr: float) -> np.ndarray:
    """Return the largest set of variables whose posterior false discovery rate is at most `fdr`.

    Variables with tied inclusion probabilities are all selected or all excluded.

    Examples:
        >>> select_fdr_model([0.99, 0.2, 0.93, 0.6], 0.05).tolist()
        [0, 2]
    """
    fdr = validate_probability("fdr", fdr)
    return np.flatnonzero(mask_discoveries(np.asarray(pip, float), fdr))


def mask_discoveries(pip: ArrayT, fdr: float = DEFAULT_FDR) -> ArrayT:
    """Return the selection of `select_fdr_model` as a mask, for a NumPy or JAX vector `pip`."""
    xp = pip.__array_namespace__()
    sorted_pip = xp.sort(pip)[::-1]
    is_last_of_ties = sorted_pip > xp.append(sorted_pip[1:], 0)
    is_within_fdr = xp.cumsum(1 - sorted_pip) <= fdr * xp.arange(1, len(pip) + 1)
    return pip >= xp.where(is_last_of_ties & is_within_fdr, sorted_pip, xp.inf).min(initial=xp.inf)


def hash_models(indices: ArrayT, p: int) -> ArrayT:
    """Return an order-independent 64-bit hash of each row of column indices, padded with p."""
    keys = np.random.default_rng(0).integers(2**64, size=p + 1, dtype=np.uint64)
    return indices.__array_namespace__().asarray(keys)[indices].sum(axis=1)


def find_top_models(draws: Draws, k: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the k most frequent models, as sorted column indices, and their frequencies."""
    hashes = hash_models(draws.flat_index, draws.p)
    _, first_draws, counts = np.unique(hashes, return_index=True, return_counts=True)
    top_indices = np.argsort(-counts, kind="stable")[:k]
    models = [
        indices[indices < draws.p].astype(np.intp)
        for indices in draws.flat_index[first_draws[top_indices]]
    ]
    return [np.sort(draws.expand_groups(model)) for model in models], counts[
        top_indices
    ] / draws.count
