"""Build the `DesignMatrix` that kernels read from a validated `Dataset`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..core.blocks import split_into_blocks
from ..core.padding import round_up
from .dataset import Dataset
from .design_matrix import DesignMatrix

BuildDesign = Callable[[np.ndarray], DesignMatrix]  # takes centred responses, (..., n)

# A larger X is not padded and, if `can_keep_dtype`, is standardised on access instead of copied.
MAX_COPIED_ELEMENTS = 2**22
MIN_PADDED_ELEMENTS = 2**13  # smaller problems are no faster, so they share one padded shape
MAX_GRAM_COLUMNS = 2048  # the maximum p for which tall data are reduced to a Gram factor
# In units of sigma. float32 rounds a reduced y of larger norm by more than 0.01 sigma.
MAX_FLOAT32_SIGNAL = 1e5
CHUNK_ELEMENTS = 2**21  # converted to float64 at a time


def compute_response_mean(dataset: Dataset, y: np.ndarray) -> np.ndarray:
    """Return the offset that centres each response in `y`, (..., n), before sampling."""
    if not dataset.family.has_noise_variance:
        return np.zeros(y.shape[:-1])
    return np.asarray(np.average(y, axis=-1, weights=dataset.weights))


class DesignBuilder:
    """Builds design matrices, reusing the processed X for consecutive data sets that share it."""

    def __init__(self) -> None:
        self._cache: tuple[np.ndarray, BuildDesign] | None = None

    def build_design(self, dataset: Dataset, y: np.ndarray, dtype: np.dtype) -> DesignMatrix:
        """Return the design of `dataset.X` and the centred responses `y`, (..., n).

        Missing values are replaced by the column mean.
        """
        cache = self._cache
        if cache is None or cache[0] is not dataset.center:
            make_builder = _make_gram_builder if is_tall(dataset) else _make_row_builder
            cache = self._cache = dataset.center, make_builder(dataset, dtype)
        return cache[1](y)


def is_augmented(dataset: Dataset) -> bool:
    """Return whether data augmentation changes the regression, so each step reads every row."""
    has_latent_data = not dataset.row_inputs.to_dict().keys().isdisjoint(("censored", "clusters"))
    return not dataset.family.is_gaussian or has_latent_data or bool(dataset.incomplete.any())


def is_tall(dataset: Dataset) -> bool:
    """Return whether the n rows are reduced to at most p + 1 with the same cross-products."""
    n, p = dataset.X.shape
    return max(2 * p, 256) < n and p <= MAX_GRAM_COLUMNS and not is_augmented(dataset)


def can_keep_dtype(dataset: Dataset, dtype: DTypeLike) -> bool:
    """Return whether a large X can keep its dtype and be standardised on access, in `dtype`.

    float32 cannot accurately centre a column with a large mean, but is exact for small integers.
    """
    return not dataset.incomplete.any() and (dtype == np.float64 or dataset.X.itemsize <= 2)


def _compute_sqrt_weights(dataset: Dataset) -> np.ndarray:
    return np.ones(dataset.n) if dataset.weights is None else np.sqrt(dataset.weights)


def _make_row_builder(dataset: Dataset, dtype: DTypeLike) -> BuildDesign:
    """Return a builder of designs that retain all n rows."""
    (n, p), sqrt_weight = dataset.X.shape, _compute_sqrt_weights(dataset)
    if n * p <= MAX_COPIED_ELEMENTS:
        columns = np.nan_to_num(dataset.standardize_columns(), copy=False).T
        minimal_padding = is_augmented(dataset)
        design = build_padded_design(
            columns, np.zeros(n), n - 1, dataset.constant, dtype, sqrt_weight, minimal_padding
        )
    else:
        if not can_keep_dtype(dataset, dtype):
            columns = np.empty((p, n), dtype)
            for chunk in split_into_blocks(p, n, CHUNK_ELEMENTS):
                columns[chunk] = np.nan_to_num(dataset.standardize_columns(chunk), copy=False).T
            center, inverse_scale = np.zeros(p), ~dataset.constant
        else:
            columns = jax.device_put(dataset.X.T)  # a faster transpose than NumPy's
            center, inverse_scale = dataset.center, ~dataset.constant / dataset.scale
        to_dtype = partial(np.asarray, dtype=dtype)
        design = DesignMatrix(
            columns,
            to_dtype(center),
            to_dtype(inverse_scale),
            to_dtype(sqrt_weight),
            np.zeros(n, dtype),
            to_dtype(n - 1),
        )
    return lambda response: replace_response(design, response)


def replace_response(design: DesignMatrix, values: np.ndarray) -> DesignMatrix:
    """Return `design` with `values`, (..., n), padded to its number of rows."""
    response = np.zeros((*values.shape[:-1], len(design.sqrt_weight)), design.dtype)
    response[..., : values.shape[-1]] = values
    return replace(design, response=response)


def build_padded_design(
    columns: np.ndarray,
    response: np.ndarray,
    dof: int,
    constant: np.ndarray,
    dtype: DTypeLike,
    sqrt_weight: np.ndarray | float = 1.0,
    minimal_padding: bool = False,
) -> DesignMatrix:
    """Return the design of standardised `columns`, (p, n), padded so that programs are reused."""
    p, n = columns.shape
    padded_p = round_up(p, 8, 16)
    min_elements, per_octave = (
        (MIN_PADDED_ELEMENTS // 4, 4) if minimal_padding else (MIN_PADDED_ELEMENTS, 2)
    )
    padded_n = round_up(max(n, min_elements // padded_p), per_octave, 16)

    def pad_with_zeros(
        values: ArrayLike, unpadded_shape: tuple[int, ...], shape: tuple[int, ...]
    ) -> np.ndarray:
        padded = np.zeros(shape, dtype)
        padded[tuple(map(slice, unpadded_shape))] = values
        return padded

    return DesignMatrix(
        columns=pad_with_zeros(columns, (p, n), (padded_p, padded_n)),
        center=np.zeros(padded_p, dtype),
        inverse_scale=pad_with_zeros(~constant, (p,), (padded_p,)),
        sqrt_weight=pad_with_zeros(sqrt_weight, (n,), (padded_n,)),
        response=pad_with_zeros(response, (n,), (padded_n,)),
        dof=np.asarray(dof, dtype),
    )


def _make_gram_builder(dataset: Dataset, dtype: DTypeLike) -> BuildDesign:
    """Return a builder of designs of at most p + 1 rows, with the cross-products of all n rows."""
    (n, p), sqrt_weight = dataset.X.shape, _compute_sqrt_weights(dataset)
    inverse_scale = ~dataset.constant / dataset.scale

    def iterate_blocks() -> Iterator[tuple[slice, np.ndarray]]:
        for rows in split_into_blocks(n, p, CHUNK_ELEMENTS):
            block = np.subtract(dataset.X[rows], dataset.center, dtype=float)
            block *= inverse_scale
            if dataset.weights is not None:
                block *= sqrt_weight[rows, None]
            yield rows, block

    eigenvalues, eigenvectors = np.linalg.eigh(
        sum(block.T @ block for _, block in iterate_blocks())
    )
    is_nonzero = eigenvalues > eigenvalues[-1] * p * np.finfo(float).eps
    basis, singular_values = eigenvectors[:, is_nonzero], np.sqrt(eigenvalues[is_nonzero])
    columns = np.pad(basis * singular_values * ~dataset.constant[:, None], ((0, 0), (0, 1)))
    design = build_padded_design(
        columns, np.zeros(len(singular_values) + 1), n - 1, dataset.constant, dtype
    )

    def build_design(centered: np.ndarray) -> DesignMatrix:
        response = centered * sqrt_weight
        fitted = (
            sum(response[..., rows] @ block for rows, block in iterate_blocks())
            @ basis
            / singular_values
        )
        coef = (fitted / singular_values) @ basis.T
        # Computing rss as y'y - explained would cancel catastrophically for a near-exact fit.
        residuals = (response[..., rows] - coef @ block.T for rows, block in iterate_blocks())
        rss = sum(np.square(residual).sum(-1, keepdims=True) for residual in residuals)
        explained = np.square(fitted).sum(-1, keepdims=True)
        if dtype == np.float32 and (n * explained > MAX_FLOAT32_SIGNAL**2 * rss).any():
            return _make_row_builder(dataset, dtype)(centered)
        return replace_response(design, np.concatenate([fitted, np.sqrt(rss)], axis=-1))

    return build_design
