"""Convert user data into groups of models that one compiled program can run."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Required, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Real

from ..core.compilation import bounded_jit
from ..core.devices import use_float64
from ..data import design_builder
from ..data.arrays import get_rounding_error
from ..data.batches import BatchInputs, is_numeric_array
from ..data.dataset import Dataset, DatasetBuilder, find_regular_responses
from ..data.design_matrix import DesignMatrix
from ..data.duplicate_rows import check_duplicate_rows, has_tied_responses
from ..data.moments import compute_moments, standardize_matrix
from ..data.schema import Schema
from ..data.standardization import Standardization
from ..execution.memory import check_memory
from ..execution.model_batch import ModelBatch, get_signature
from ..execution.settings import Settings
from ..execution.solver import is_enumerated
from ..families.augmentation import Augmentation
from ..families.protocol import Family
from ..families.registry import get_family
from ..kernels import model_builder
from ..kernels.groups.builder import GroupModelBuilder, resolve_grouped_prior
from ..kernels.model_builder import ColumnPartition, PriorLike
from ..kernels.protocol import Model
from ..missing import dataset_augmentation
from ..priors.spike_slab import SpikeSlab

MAX_UNREDUCED_ROWS = 1024  # tall matrices with more rows are reduced one by one, not stacked

# Builds a design from a data set, its centred responses and the kernel's dtype.
_DesignFactory = Callable[[Dataset, np.ndarray, np.dtype], DesignMatrix]


class DatasetOptions(TypedDict, total=False):
    """The keyword arguments of `DatasetBuilder`."""

    family: Required[Family]
    always: object
    groups: object
    weights: object


class PreparedFit(NamedTuple):
    """One data set, ready to sample."""

    dataset: Dataset
    model: Model
    prior: SpikeSlab
    partition: ColumnPartition
    standardization: Standardization
    has_groups: bool = False  # whether the variables are those of `Dataset.grouping`

    @property
    def group_key(self) -> Hashable:
        """A key that is equal for the fits that `stack_fits` can stack."""
        partition = self.partition
        indices = partition.forced_indices.tobytes(), partition.candidate_indices.tobytes()
        return get_signature(self.model), (partition.p, self.has_groups, *indices)


class FitGroup(NamedTuple):
    """Data sets whose models have the same shapes.

    Every field except `rows`, `partition` and `has_groups` has one entry per data set.
    """

    indices: np.ndarray  # in the batch
    rows: np.ndarray  # the entries to fit; the others are invalid
    models: ModelBatch
    partition: ColumnPartition
    standardization: Standardization
    priors: Sequence[SpikeSlab]
    schemas: Sequence[Schema]
    data_warnings: Sequence[list[Warning]]
    get_dataset: Callable[[int], Dataset]
    has_groups: bool  # as in `PreparedFit`

    @property
    def has_continuous_spike(self) -> bool:
        return self.models.to_model().kernel.has_continuous_spike


def assemble_fit(
    dataset: Dataset,
    design: DesignMatrix,
    augmentation: Augmentation | None,
    prior: SpikeSlab,
    partition: ColumnPartition,
    y_mean: np.ndarray,
) -> PreparedFit:
    """Build the model of a design. Its response and `y_mean` may have a leading batch axis."""
    robust_std = get_family(dataset.family.name).compute_robust_std(dataset.adjusted_y)
    model = model_builder.build_model(
        design,
        prior,
        partition,
        row_count=dataset.n,
        rounding_error=dataset.y_eps,
        robust_std=robust_std,
        augmentation=augmentation,
    )
    y_std = np.sqrt(np.square(design.get_weighted_response()).sum(-1) / dataset.n)
    if not dataset.family.has_noise_variance:
        y_std = y_std * np.nan
    elif robust_std is not None:  # an outlier must not make the fit appear exact
        y_std = robust_std
    total_weight = np.asarray(dataset.n if dataset.weights is None else dataset.weights.sum())
    standardization = Standardization(dataset.center, dataset.scale, y_mean, y_std, total_weight)
    return PreparedFit(dataset, model, prior, partition, standardization)


def stack_fits(indices: Sequence[int], fits: Sequence[PreparedFit]) -> FitGroup:
    """Stack fits that have the same `group_key`. `indices` are their indices in the batch."""
    datasets, models, priors, partitions, standardizations, _ = zip(*fits, strict=True)
    return FitGroup(
        indices=np.array(indices),
        rows=np.arange(len(fits)),
        models=ModelBatch.stack(models),
        partition=partitions[0],
        standardization=Standardization(*map(np.array, zip(*standardizations, strict=True))),
        priors=priors,
        schemas=[dataset.schema for dataset in datasets],
        data_warnings=[dataset.collect_warnings() for dataset in datasets],
        get_dataset=datasets.__getitem__,
        has_groups=fits[0].has_groups,
    )


@dataclass(frozen=True)
class DataReader:
    """Validates the data sets of one batch, and a shared X only once."""

    inputs: BatchInputs
    options: DatasetOptions
    shared_builder: DatasetBuilder | None  # None unless the data sets share one X

    @classmethod
    def from_inputs(cls, inputs: BatchInputs, options: DatasetOptions) -> Self:
        builder = DatasetBuilder(inputs.Xs, **options) if inputs.has_shared_matrix else None
        return cls(inputs, options, builder)

    def read_dataset(self, index: int) -> Dataset:
        builder = self.shared_builder or DatasetBuilder(self.inputs.Xs[index], **self.options)
        row_inputs = self.inputs.row_inputs.map(lambda entries: entries[index])
        return builder.build_dataset(self.inputs.ys[index], row_inputs)


class FitPreparer:
    """Prepares the fits of one call, and caches the priors and designs that they share."""

    def __init__(self, prior: PriorLike, family: Family, settings: Settings) -> None:
        self._family = family
        self._prior = model_builder.cache_prior(prior, family)
        self._settings, self._design_builder = settings, design_builder.DesignBuilder()
        self._group_builder = GroupModelBuilder()

    def prepare_fit(self, dataset: Dataset) -> PreparedFit:
        """Prepare one data set."""
        check_duplicate_rows(dataset)
        return self._prepare_responses(
            dataset, dataset.adjusted_y, self._design_builder.build_design
        )

    def prepare_stack(self, reader: DataReader, indices: np.ndarray) -> FitGroup | None:
        """Prepare consecutive data sets in one vectorised pass, or return None if that fails.

        The group's `rows` omit the data sets that need `prepare_fit`: those with a missing or
        invalid response, and those whose unshared X has a missing value or a constant column.
        """
        inputs, chunk = reader.inputs, slice(indices[0], indices[-1] + 1)
        if (
            not is_numeric_array(inputs.ys, 2)
            or not inputs.ys.shape[1]
            or inputs.row_inputs.to_dict()
        ):
            return None
        ys, is_regular = find_regular_responses(np.asarray(inputs.ys)[chunk], self._family)
        if not is_regular.any() or not (inputs.has_shared_matrix or _can_stack_matrices(reader)):
            return None
        build_design: _DesignFactory = self._design_builder.build_design
        moments: dict[str, np.ndarray] = {}
        if not inputs.has_shared_matrix:
            assert is_numeric_array(inputs.Xs, 3)  # `_can_stack_matrices` checked it
            design, moments, has_regular_matrix = self._standardize_stack(inputs.Xs, chunk)
            is_regular &= has_regular_matrix
            if not is_regular.any():
                return None

            def replace_response(dataset: Dataset, y: np.ndarray, dtype: np.dtype) -> DesignMatrix:
                return design_builder.replace_response(design, y)

            build_design = replace_response

        try:
            dataset = reader.read_dataset(indices[is_regular.argmax()])
            if dataset.rows_dropped:  # a response may be constant without the rows of weight 0
                retained_ys = np.asarray(inputs.ys)[chunk][:, dataset.row_indices]
                ys, is_still_regular = find_regular_responses(retained_ys, self._family)
                is_regular &= is_still_regular
            if self._family.has_noise_variance:
                for index in indices[is_regular & has_tied_responses(ys)]:
                    check_duplicate_rows(reader.read_dataset(index))
            fit = self._prepare_responses(dataset, ys, build_design)
        except ValueError:
            return None  # `prepare_fit` then reports the error of each data set
        if self._family.requires_propriety_check(fit.prior) or is_enumerated(
            fit.model, self._settings
        ):
            return None

        dataset_count, model = len(indices), fit.model
        batched_leaves = [model.design.response, model.kernel.rss_floor]
        batched_leaves += [
            leaf for leaf in jax.tree.leaves(model) if moments and np.ndim(leaf) == 3
        ]
        standardization = fit.standardization._replace(**moments)
        shapes = [(dataset_count, dataset.p)] * 2 + [(dataset_count,)] * 3
        return FitGroup(
            indices=indices,
            rows=np.flatnonzero(is_regular),
            models=ModelBatch.from_model(model, batched_leaves),
            partition=fit.partition,
            standardization=Standardization(*map(np.broadcast_to, standardization, shapes)),
            priors=[fit.prior] * dataset_count,
            schemas=[dataset.schema] * dataset_count,
            data_warnings=[dataset.collect_warnings()] * dataset_count,
            get_dataset=partial(_read_row_dataset, reader, int(indices[0])),
            has_groups=fit.has_groups,
        )

    def _prepare_responses(
        self,
        dataset: Dataset,
        y: np.ndarray,
        build_design: _DesignFactory,
    ) -> PreparedFit:
        """Prepare `dataset` with the responses `y`, (..., n), instead of `dataset.y`."""
        prior, partition, grouping = resolve_grouped_prior(self._prior, dataset, self._family)
        has_joint_columns = grouping is not None and grouping.has_joint_columns
        check_memory(dataset, prior, self._settings, has_joint_columns)
        y_mean = design_builder.compute_response_mean(dataset, y)
        design = build_design(dataset, y - y_mean[..., None], self._settings.dtype)
        augmentation = dataset_augmentation.build_augmentation(dataset, design, prior)
        fit = assemble_fit(dataset, design, augmentation, prior, partition, y_mean)
        if grouping is None:
            return fit
        model = self._group_builder.build_model(fit.model, grouping)
        return fit._replace(model=model, has_groups=True)

    def _standardize_stack(
        self, Xs: Real[np.ndarray | Array, "batch n p"], chunk: slice
    ) -> tuple[DesignMatrix, dict[str, np.ndarray], np.ndarray]:
        """Return a design whose columns are stacked on the device, their moments, and a mask.

        The mask is True for the matrices without a non-finite value or a constant column.
        """
        _, n, p = Xs.shape
        dtype = self._settings.dtype
        design = design_builder.build_padded_design(
            np.zeros((p, n)),
            np.zeros(n),
            n - 1,
            np.zeros(p, bool),
            dtype,
            minimal_padding=not self._family.is_gaussian,
        )
        with use_float64():
            columns, *results = _standardize_matrices(
                Xs[chunk],
                eps=get_rounding_error(Xs.dtype),
                shape=design.columns.shape,
                dtype=dtype,
            )
        center, scale, is_regular = jax.device_get(results)
        return replace(design, columns=columns), {"center": center, "scale": scale}, is_regular


def _can_stack_matrices(reader: DataReader) -> bool:
    Xs, ys = reader.inputs.Xs, reader.inputs.ys
    names = "always", "groups", "weights"
    has_options = any(reader.options.get(name) is not None for name in names)
    if has_options or not is_numeric_array(Xs, 3) or not is_numeric_array(ys, 2):
        return False
    if Xs.shape[1] != ys.shape[1]:
        return False
    _, n, p = Xs.shape
    is_reduced = reader.options["family"].is_gaussian and n > max(2 * p, MAX_UNREDUCED_ROWS)
    return 0 < n * p <= design_builder.MAX_COPIED_ELEMENTS and not is_reduced


def _read_row_dataset(reader: DataReader, first_index: int, row: int) -> Dataset:
    return reader.read_dataset(first_index + row)


@bounded_jit
def _standardize_matrices(
    Xs: Real[Array, "batch n p"], *, eps: float, shape: tuple[int, int], dtype: np.dtype
) -> tuple[
    Float[Array, "batch padded_p padded_n"],
    Float[Array, "batch p"],
    Float[Array, "batch p"],
    Bool[Array, " batch"],
]:
    """Return each matrix's columns padded to `shape`, its centres and scales, and `is_regular`."""

    def standardize_and_pad(X: Real[Array, "n p"]) -> tuple[Array, Array, Array, Array]:
        X = X.astype(jnp.float64)
        center, scale, is_constant, _ = compute_moments(X, jnp.full(len(X), 1 / len(X)), eps)
        is_regular = (jnp.isfinite(center) & ~is_constant).all()
        standardized = standardize_matrix(X, center, scale, is_constant)
        columns = jnp.where(is_regular, standardized, 0).T.astype(dtype)
        padding = [(0, padded - size) for padded, size in zip(shape, columns.shape, strict=True)]
        return jnp.pad(columns, padding), jnp.asarray(center), jnp.asarray(scale), is_regular

    return jax.vmap(standardize_and_pad)(Xs)
