"""Priors over models: NumPyro distributions over inclusion vectors in {0, 1}^p."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array
from numpyro.distributions import Distribution, constraints

from ..core.array_types import AnyArray
from ..core.tracing import get_array_namespace, is_traced, to_float_array
from ..core.validation import validate_integer
from ..data.labels import get_column_labels
from .validation import check_hyperparameter, check_scalar, validate_positive_scalar


class ModelPrior(Distribution):
    """A prior with `log pi(xi) = xi @ variable_log_odds + size_log_weight[sum(xi)]`."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.independent(constraints.boolean, 1)

    def __init__(self, p: int) -> None:
        super().__init__(event_shape=(validate_integer("p", p, 0),), validate_args=False)

    @property
    def p(self) -> int:
        """The number of candidate variables."""
        return self.event_shape[0]

    def factors(self) -> tuple[AnyArray, AnyArray]:
        """Return `(variable_log_odds, size_log_weight)`, of lengths p and p + 1.

        A variable with inclusion probability 1 has infinite odds and is omitted from the sum.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        fields = (describe_value(getattr(self, name)) for name in type(self).pytree_data_fields)
        return f"{type(self).__name__}({self.p}, {', '.join(fields)})"


class IIDBernoulli(ModelPrior):
    """Independent inclusion indicators, with a common or a per-variable probability `prob`.

    A fit matches the labels of a pandas Series `prob` with the columns of X.

    Examples:
        >>> round(float(jnp.exp(IIDBernoulli(3, 0.1).log_prob(jnp.array([1, 0, 0])))), 3)
        0.081
    """

    pytree_data_fields = ("prob",)
    pytree_aux_fields = ("labels",)

    def __init__(self, p: int, prob: ArrayLike) -> None:
        super().__init__(p)
        self.prob, self.labels = to_float_array(prob), get_column_labels(prob, "prob")
        if self.prob.shape not in ((), (p,)):
            raise ValueError(
                f"prob must be a scalar or have one entry for each of the {p} variables, got "
                f"shape {self.prob.shape}."
            )
        check_hyperparameter("prob", self.prob, lambda x: (x >= 0) & (x <= 1), "in [0, 1]")

    def factors(self) -> tuple[AnyArray, AnyArray]:
        xp = get_array_namespace(self.prob)
        prob = xp.broadcast_to(to_float_array(self.prob), (self.p,))
        with np.errstate(divide="ignore"):
            log_included, log_excluded = xp.log(prob), xp.log1p(-prob)
        return log_included - log_excluded, xp.full(
            self.p + 1, xp.where(prob < 1, log_excluded, 0).sum()
        )

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jax.random.bernoulli(key, self.prob, self.shape(sample_shape)).astype(jnp.int32)

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        is_included = jnp.asarray(value) == 1
        terms = jnp.where(is_included, jnp.log(self.prob), jnp.log1p(-self.prob))
        return jnp.where(self.support(value), terms.sum(-1), -jnp.inf)


class _ExchangeablePrior(ModelPrior):
    """A prior on the model size, under which all models of one size are equally probable."""

    def log_size_pmf(self) -> AnyArray:
        """Return the log probability of each model size from 0 to p."""
        raise NotImplementedError

    def factors(self) -> tuple[AnyArray, AnyArray]:
        return np.zeros(self.p), self.log_size_pmf() - compute_log_binomials(self.p)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        size_key, order_key = jax.random.split(key)
        size = jax.random.categorical(size_key, self.log_size_pmf(), shape=sample_shape)
        ranks = jnp.broadcast_to(jnp.arange(self.p), self.shape(sample_shape))
        ranks = jax.random.permutation(order_key, ranks, axis=-1, independent=True)
        return (ranks < size[..., None]).astype(jnp.int32)

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        size = (jnp.asarray(value) == 1).sum(-1)
        return jnp.where(self.support(value), jnp.asarray(self.factors()[1])[size], -jnp.inf)


class BetaBernoulli(_ExchangeablePrior):
    """Independent inclusion indicators, given a common probability with a Beta(a, b) prior.

    Examples:
        >>> np.exp(BetaBernoulli(3, 1.0, 1.0).log_size_pmf()).round(2).tolist()
        [0.25, 0.25, 0.25, 0.25]
    """

    pytree_data_fields = ("a", "b")

    def __init__(self, p: int, a: ArrayLike = 1.0, b: ArrayLike = 1.0) -> None:
        super().__init__(p)
        self.a, self.b = validate_positive_scalar("a", a), validate_positive_scalar("b", b)

    def log_size_pmf(self) -> AnyArray:
        xp = get_array_namespace(self.a, self.b)
        a, b, size = to_float_array(self.a), to_float_array(self.b), np.arange(self.p)
        pmf_ratio = (a + size) / (b + (self.p - 1 - size)) * ((self.p - size) / (size + 1))
        return _normalize_log_weights(xp.cumsum(xp.concatenate([xp.zeros(1), xp.log(pmf_ratio)])))


class Complexity(_ExchangeablePrior):
    """The complexity prior: size t has weight `c**-t * p**(-a * t)`.

    Examples:
        >>> np.exp(np.diff(Complexity(10, 2.0, 1.0).log_size_pmf()))[:2].round(2).tolist()
        [0.05, 0.05]
    """

    pytree_data_fields = ("c", "a")

    def __init__(self, p: int, c: ArrayLike = 1.0, a: ArrayLike = 1.0) -> None:
        super().__init__(p)
        check_scalar("a", a)
        check_hyperparameter("a", a, lambda x: (x >= 0) & np.isfinite(x), "finite and >= 0")
        self.c, self.a = validate_positive_scalar("c", c), to_float_array(a)

    def log_size_pmf(self) -> AnyArray:
        xp = get_array_namespace(self.c, self.a)
        penalty = xp.log(to_float_array(self.c)) + to_float_array(self.a) * np.log(max(self.p, 1))
        return _normalize_log_weights(-penalty * np.arange(self.p + 1))


class SizePrior(_ExchangeablePrior):
    """Size t has weight `exp(log_w[t])`, for t from 0 to p; `-inf` excludes a size.

    Examples:
        >>> SizePrior([0.0, 0.0, -np.inf]).p
        2
    """

    pytree_data_fields = ("log_w",)

    def __init__(self, log_w: ArrayLike | Sequence[float]) -> None:
        self.log_w = to_float_array(log_w)
        if self.log_w.ndim != 1 or not self.log_w.size:
            raise ValueError(
                "log_w must be a vector with one log weight for each size from 0 to p, got "
                f"shape {self.log_w.shape}."
            )
        check_hyperparameter("log_w", self.log_w, lambda x: x < np.inf, "finite or -inf")
        if not is_traced(self.log_w) and np.isneginf(self.log_w).all():
            raise ValueError("log_w must have a finite entry, got -inf for every size.")
        super().__init__(len(self.log_w) - 1)

    def log_size_pmf(self) -> AnyArray:
        return _normalize_log_weights(to_float_array(self.log_w))

    def __repr__(self) -> str:
        return f"SizePrior({describe_value(self.log_w)})"


def compute_log_binomials(p: int) -> np.ndarray:
    """Return the log of the number of models of each size from 0 to p."""
    size = np.arange(p)
    return np.concatenate([[0.0], np.cumsum(np.log((p - size) / (size + 1)))])


def describe_value(value: object) -> str:
    """Return a short description of a hyperparameter, for `repr`."""
    if is_traced(value):
        return "<traced>"
    values = np.asarray(value)
    return f"{values.item():.4g}" if values.size == 1 else f"<{values.size} values>"


def _normalize_log_weights(log_weight: AnyArray) -> AnyArray:
    xp = get_array_namespace(log_weight)
    shifted = log_weight - log_weight.max()
    return shifted - xp.log(xp.exp(shifted).sum())
