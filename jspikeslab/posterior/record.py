"""The data of a fitted result, which the other modules of this package operate on."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from ..data.groups import ColumnGroups, get_input_labels
from ..data.schema import Schema
from ..families.protocol import Family
from ..families.registry import get_family
from ..missing.imputation import Imputations, MissingCounts, count_missing
from ..missing.new_rows import NewRowModel
from .aggregates import TrainingAggregates
from .correlations import StoredCorrelations
from .draws import Draws
from .saved_prior import SavedPrior
from .training import TrainingData

if TYPE_CHECKING:  # reading a saved result must not import JAX
    from ..priors.spike_slab import SpikeSlab


class LDReport(NamedTuple):
    """How `fit_summary` allowed for disagreement between z and R. The field names are stored keys.

    Attributes:
        error: The fraction of the noise variance of the z-scores that is attributed to error in R.
            The fit has the information of `n * (1 - error)` rows.
        ridge: The variance of independent noise in each z-score, relative to the correlated noise.
        background: The relative variance of noise whose covariance is the square of R.
        flipped: The names of the variables whose z-scores were negated.
        missing: The names of the variables that were left out for a missing value.
    """

    error: float
    ridge: float
    background: float
    flipped: list[str]
    missing: list[str]


@dataclass(eq=False, repr=False, kw_only=True)
class PosteriorRecord:
    """The fields of `Posterior`, which documents the public ones and adds the public methods.

    Attributes:
        stated_prior: The prior of the fit, or its serialised form after `load`.
        schema: The map from the input columns to the model's columns.
        training: The retained training data, or the aggregates that replace them.
        row_input_names: The fields of `RowInputs` that the fit had.
    """

    pip: np.ndarray
    pip_mcse: np.ndarray
    coef: np.ndarray
    intercept: float
    sigma: float
    converged: bool
    kernel: str
    stated_prior: SpikeSlab | SavedPrior
    family: str
    labels: Sequence[Hashable] | None
    n: int
    rows_dropped: int
    always: np.ndarray
    samples: Draws
    schema: Schema
    training: TrainingData | TrainingAggregates
    imputed: Imputations | None = None
    unidentified: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    ld: LDReport | None = None
    row_input_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.pip = np.asarray(self.pip, np.float64).clip(0, 1)
        self.pip_mcse = np.array(self.pip_mcse, np.float64)
        self.coef = np.array(self.coef, np.float64)
        self.intercept, self.sigma = float(self.intercept), float(self.sigma)
        self.converged = bool(self.converged)
        self.always = np.array(self.always, np.intp)

    @property
    def likelihood(self) -> Family:
        """The implementation of `family`."""
        return get_family(self.family)

    @cached_property
    def row_model(self) -> NewRowModel:
        """The covariate distribution, for predicting new rows with missing values."""
        if isinstance(self.training, TrainingAggregates):
            return self.training.row_model
        return NewRowModel.from_posterior(self)


RecordT = TypeVar("RecordT", bound=PosteriorRecord)


def get_missing_counts(post: PosteriorRecord) -> MissingCounts:
    """Return the counts of missing values, whether or not `post` has its imputations."""
    if isinstance(post.training, TrainingAggregates):
        return post.training.missing_counts
    return count_missing(post.imputed)


def get_groups(post: PosteriorRecord) -> ColumnGroups:
    """Return the groups of a fit, which are single columns if it had none."""
    if post.samples.groups is not None:
        return post.samples.groups
    columns = np.arange(post.samples.p)
    return ColumnGroups(tuple(get_input_labels(post.schema)), columns, columns)


def get_variable_name(post: PosteriorRecord, column: int) -> str:
    """Return the label of the group of `column`, or its name if the fit had no groups."""
    groups = post.samples.groups
    return post.schema.names[column] if groups is None else str(groups.labels[groups.codes[column]])


def find_candidate_columns(post: PosteriorRecord) -> np.ndarray:
    """Return the sorted columns that can be in a credible set: the drawn leads, unless forced."""
    return np.setdiff1d(np.flatnonzero(post.samples.by_group.inclusion_counts), post.always)


def remove_training_rows(post: RecordT) -> RecordT:
    """Return a copy of `post` with aggregates instead of its row-level data."""
    training = post.training
    if not isinstance(training, TrainingData):
        return post
    aggregates = TrainingAggregates(
        columns=training.columns,
        std=training.compute_std(training.columns, post.n),
        is_weighted=training.is_weighted,
        row_model=post.row_model,
        correlations=StoredCorrelations.from_rows(
            training, post.schema, post.samples.groups, find_candidate_columns(post), post.pip
        ),
        missing_counts=get_missing_counts(post),
    )
    # The effect of a small cluster reveals the responses of its rows.
    extras = {name: x for name, x in post.samples.extras.items() if name != "cluster_effects"}
    samples = replace(post.samples, extras=extras)
    return replace(post, training=aggregates, imputed=None, samples=samples)
