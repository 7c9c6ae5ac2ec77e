"""Spike-and-slab regression as scikit-learn estimators."""

from numbers import Integral
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .api.fit import fit
from .core.validation import validate_choice
from .data.labels import check_row_labels
from .kernels.model_builder import PriorLike
from .posterior.record import remove_training_rows
from .posterior.result import Posterior
from .presets import PRESETS

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(
        "jspikeslab.sklearn requires scikit-learn 1.6 or later: pip install 'jspikeslab[sklearn]'."
    ) from error

__all__ = ["SpikeSlabClassifier", "SpikeSlabRegressor"]

_ARRAY_CHECKS = {"ensure_all_finite": "allow-nan"}


class _BaseSpikeSlabEstimator(BaseEstimator):
    """The parameters, input validation and call to `jspikeslab.fit` of both estimators."""

    def __init__(
        self,
        prior: PriorLike | str = None,
        *,
        expected_size: float | None = None,
        always: object = None,
        groups: object = None,
        pip_tol: float = 0.01,
        random_state: int | np.random.RandomState | None = 0,
        include_data: bool = False,
    ) -> None:
        self.prior = prior
        self.expected_size = expected_size
        self.always = always
        self.groups = groups
        self.pip_tol = pip_tol
        self.random_state = random_state
        self.include_data = include_data

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        if "posterior_" in state and not self.include_data:
            return state | {"posterior_": remove_training_rows(state["posterior_"])}
        return state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def feature_importances_(self) -> np.ndarray:
        """The inclusion probability of each input column; for a factor, its dummies' maximum."""
        check_is_fitted(self)
        return np.maximum.reduceat(self.pip_, self.posterior_.schema.column_offsets[:-1])

    def _validate_training_data(
        self, X: object, y: object, weights: object = None, **y_checks: bool
    ) -> tuple[object, np.ndarray]:
        """Apply scikit-learn's checks. A data frame is not converted, to preserve its factors."""
        check_row_labels(X=X, y=y, weights=weights)
        if hasattr(X, "columns"):
            X, y = validate_data(self, X, y, skip_check_array=True)
            return X, column_or_1d(y, warn=True)
        return validate_data(self, X, y, ensure_min_samples=2, **_ARRAY_CHECKS, **y_checks)

    def _validate_new_rows(self, X: object) -> object:
        check_is_fitted(self)
        is_frame = hasattr(X, "columns")
        return validate_data(self, X, reset=False, skip_check_array=is_frame, **_ARRAY_CHECKS)

    def _fit_posterior(
        self, X: object, y: np.ndarray, family: str, weights: ArrayLike | None = None
    ) -> Posterior:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(np.iinfo(np.int32).max)
        post = fit(
            X,
            y,
            self._resolve_prior(),
            expected_size=self.expected_size,
            family=family,
            always=self.always,
            groups=self.groups,
            weights=weights,
            seed=seed,
            pip_tol=self.pip_tol,
            progress=False,
        )
        self.posterior_, self.pip_ = post, post.pip
        return post

    def _resolve_prior(self) -> PriorLike:
        if not isinstance(self.prior, str):
            return self.prior
        name = validate_choice("prior", self.prior, PRESETS)
        return None if name == "default" else PRESETS[name]


class SpikeSlabRegressor(RegressorMixin, _BaseSpikeSlabEstimator):
    """Model-averaged linear regression with a spike-and-slab prior.

    Args:
        prior: A `SpikeSlab`, a function of `(n, p)`, the name of a preset, or None for the default.
        expected_size: The expected number of included variables under the default prior.
        always: Indices or names of the columns that are in every model.
        groups: A label for each column, as in `fit`. By default each factor is a group.
        pip_tol: The maximum Monte Carlo standard error of an inclusion probability.
        random_state: The seed, a `RandomState` to draw it from, or None for NumPy's global state.
        include_data: Whether a pickle or a copy retains the training rows, as in `Posterior.save`.

    Attributes:
        posterior_: The full `Posterior`, with credible sets, draws and plots.
        pip_: The inclusion probabilities, with shape (p,), in the order of `posterior_.names`.
        coef_: The posterior mean coefficients, with shape (p,).
        intercept_: The posterior mean intercept.

    Examples:
        >>> X, y, *_ = jss.simulate.dataset(100, 200, beta=[2, -1])
        >>> SpikeSlabRegressor().fit(X, y).coef_[:2].round().tolist()
        [2.0, -1.0]
    """

    def fit(self, X: object, y: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """Fit the model. `weights` are precisions, unlike the frequencies of `sample_weight`."""
        X, y = self._validate_training_data(X, y, weights, y_numeric=True)
        post = self._fit_posterior(X, y, "gaussian", weights)
        self.coef_, self.intercept_ = post.coef, post.intercept
        return self

    def predict(self, X: object) -> np.ndarray:
        """Return the posterior mean response of each of the m rows of X, with shape (m,)."""
        X = self._validate_new_rows(X)
        return self.posterior_.predict(X)

    def predict_interval(
        self, X: object, level: float = 0.9, *, weights: ArrayLike | None = None
    ) -> np.ndarray:
        """Return the (m, 2) prediction intervals of `Posterior.predict_interval`."""
        X = self._validate_new_rows(X)
        return self.posterior_.predict_interval(X, level, weights=weights)


class SpikeSlabClassifier(ClassifierMixin, _BaseSpikeSlabEstimator):
    """Model-averaged binary logistic regression with a spike-and-slab prior.

    The parameters and attributes are those of `SpikeSlabRegressor`, except that `coef_` has shape
    (1, p) and `intercept_` has shape (1,), as in `LogisticRegression`. Both are on the scale of the
    log odds of `classes_[1]`.

    Examples:
        >>> X, y, *_ = jss.simulate.dataset(100, 10, beta=[3], family="binomial")
        >>> SpikeSlabClassifier().fit(X, y > 0).predict(3 * np.eye(10)[:1]).tolist()
        [True]
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: object, y: ArrayLike) -> Self:
        """Fit the model to a response `y` with two classes."""
        X, y = self._validate_training_data(X, y)
        check_classification_targets(y)
        classes, class_indices = np.unique(y, return_inverse=True)
        if len(classes) > 2:
            # scikit-learn's estimator checks match the start of this message.
            raise ValueError(
                f"Only binary classification is supported, but y has {len(classes)} classes. "
                "Wrap this estimator in OneVsRestClassifier."
            )
        post = self._fit_posterior(X, class_indices, "binomial")
        post.labels = tuple(classes.tolist())
        self.classes_ = classes
        self.coef_, self.intercept_ = post.coef[None], np.array([post.intercept])
        return self

    def predict_proba(self, X: object) -> np.ndarray:
        """Return the posterior mean probability of each class, with shape (m, 2)."""
        X = self._validate_new_rows(X)
        probability = self.posterior_.predict(X)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: object) -> np.ndarray:
        """Return the more probable class of each of the m rows of X, with shape (m,)."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]
