"""Build a `Model` inside JAX transformations, where the data may be traced."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..core.array_types import AnyArray
from ..core.tracing import get_array_namespace, is_traced
from ..data.cluster_checks import check_clusters
from ..data.dataset import Dataset, find_always_columns, prepare_covariates, prepare_dataset
from ..data.design_matrix import DesignMatrix
from ..data.duplicate_rows import check_duplicate_rows
from ..data.moments import compute_moments, standardize_matrix
from ..data.row_inputs import NO_ROW_INPUTS, RowInputs, check_supported, read_row_inputs
from ..data.schema import Schema, has_column_names
from ..data.standardization import Standardization
from ..families.offset import build_response_augmentation
from ..families.protocol import Family
from ..families.random_intercepts import add_random_intercepts
from ..kernels import model_builder
from ..kernels.model_builder import PriorLike
from ..kernels.protocol import Model


class TracedModel(NamedTuple):
    """A model of the standardised data, with the map back to the original units."""

    model: Model
    forced_indices: np.ndarray
    standardization: Standardization


def build_traced_model(
    X: AnyArray,
    y: AnyArray,
    prior: PriorLike,
    family: Family,
    always: object,
    row_inputs: RowInputs[object] = NO_ROW_INPUTS,
) -> TracedModel:
    """Standardise X and y, and build their model.

    Concrete inputs may be any that `fit` accepts. They are validated, and standardised in float64.
    Of traced inputs only the shapes are validated, and they are standardised in JAX's precision.
    """
    check_supported(row_inputs, family)
    dataset, is_concrete = None, not is_traced(X, y, row_inputs.to_dict())
    if is_concrete:
        dataset = prepare_dataset(X, y, family=family, always=always, row_inputs=row_inputs)
        check_duplicate_rows(dataset)
        check_clusters(dataset)
        y = dataset.y
    elif has_column_names(X):
        dataset = prepare_covariates(X, always=always)
    if dataset is not None:
        check_no_missing_values(dataset)
        X = dataset.X
    y = y[:, 0] if np.shape(y)[1:] == (1,) else y
    if np.ndim(X) != 2 or np.shape(y) != np.shape(X)[:1]:
        raise ValueError(
            f"X and y must have shapes (n, p) and (n,), got {np.shape(X)} and {np.shape(y)}. "
            "Use jax.vmap for a batch."
        )
    schema = Schema.from_column_count(X.shape[1]) if dataset is None else dataset.schema
    forced_indices = find_always_columns(always, schema)

    xp, n = get_array_namespace(X), len(y)
    eps = float(jnp.finfo(X.dtype if jnp.issubdtype(X.dtype, jnp.floating) else float).eps)
    center, scale, is_constant, _ = compute_moments(xp.array(X, float), xp.full(n, 1 / n), eps)
    columns = standardize_matrix(xp.array(X, float), center, scale, is_constant).T
    is_known_constant = np.zeros(len(center), bool) if is_traced(is_constant) else is_constant
    prior, partition = model_builder.resolve_prior(
        prior, n, is_known_constant, forced_indices, family, schema
    )
    if dataset is not None and is_concrete and not is_traced(prior):
        family.check_propriety(dataset, prior)
    rows = _read_traced_row_inputs(row_inputs, n)
    y = get_array_namespace(y).asarray(y, float)
    if rows.offset is not None and family.has_noise_variance:
        y = y - rows.offset
    y_mean = y.mean() if family.has_noise_variance else 0.0
    # A NaN in a traced X would silently exclude its column, so `0 * center` propagates it to y.
    design = build_raw_design(columns, y - y_mean + 0 * center.sum(), n - 1, ~is_constant)
    augmentation = build_response_augmentation(family, rows, design)
    model = model_builder.build_model(
        design,
        prior,
        partition,
        row_count=n,
        rounding_error=float(jnp.finfo(design.dtype).eps),
        robust_std=family.compute_robust_std(y),  # type: ignore[arg-type]
        augmentation=add_random_intercepts(augmentation, rows.clusters, family, design, prior),
    )
    return TracedModel(model, forced_indices, Standardization(center, scale, y_mean, y.std(), n))


def _read_traced_row_inputs(inputs: RowInputs[object], n: int) -> RowInputs[np.ndarray]:
    """Return `inputs` with shape (n,). Only the shapes of the traced ones can be validated."""
    traced = {name: value for name, value in inputs.to_dict().items() if is_traced(value)}
    if "clusters" in traced:
        raise ValueError(
            "clusters must be concrete, because the number of clusters determines array shapes, "
            "got a traced array. Close over it instead of passing it to the transformed function."
        )
    arrays = read_row_inputs(replace(inputs, **dict.fromkeys(traced)), np.ones(n, bool)).to_dict()
    for name, value in traced.items():
        array = jnp.asarray(value, float)
        if array.shape not in ((), (n,)):
            raise ValueError(f"{name} must be a scalar or have shape ({n},), got {array.shape}.")
        arrays[name] = jnp.broadcast_to(array, n)  # type: ignore[assignment]  # as in `Model`
    return RowInputs(**arrays)


def check_no_missing_values(dataset: Dataset) -> None:
    """Raise ValueError if the X or y of `dataset` had a missing value."""
    if dataset.rows_dropped or dataset.incomplete.any():
        raise ValueError(
            "X and y must have no missing values, which only jspikeslab.fit models, got "
            f"{dataset.incomplete.sum()} incomplete columns in X and {dataset.rows_dropped} "
            "rows with a missing y or 0 trials."
        )


def build_raw_design(
    columns: AnyArray, response: AnyArray, dof: int, is_usable: AnyArray
) -> DesignMatrix:
    """Return the design of the (p, n) `columns`, untransformed and in JAX's current precision."""
    p, n = columns.shape
    fields = (columns, np.zeros(p), is_usable, np.ones(n), response, dof)
    return DesignMatrix(
        *(get_array_namespace(value).asarray(value, jnp.result_type(float)) for value in fields)
    )
