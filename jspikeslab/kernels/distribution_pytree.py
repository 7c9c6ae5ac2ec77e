"""A pytree wrapper that makes any NumPyro distribution a valid argument of a compiled kernel."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Key
from numpyro.distributions import Distribution

from ..core.indexing import gather_with_fill
from ..core.pytrees import STATIC, register_pytree
from ..priors.distributions import compute_log_density


@register_pytree
@dataclass(frozen=True)
class DistributionPytree:
    """A distribution, stored in exactly one of two fields.

    Library classes are traced as pytrees, so new hyperparameters need no recompilation.
    A user-defined class may have attributes that flattening would lose, so it is a static field.
    With a `multiplier`, the methods describe that multiple of the stored distribution's variable.
    """

    dynamic_distribution: Distribution | None
    static_distribution: Distribution | None = field(metadata=STATIC)
    multiplier: Float[Array, ""] | None = None

    @classmethod
    def from_distribution(cls, distribution: Distribution) -> "DistributionPytree":
        if _has_only_library_nodes(distribution):
            return cls(distribution, None)
        return cls(None, distribution)

    @property
    def distribution(self) -> Distribution:
        if self.dynamic_distribution is not None:
            return self.dynamic_distribution
        assert self.static_distribution is not None
        return self.static_distribution

    def log_density(self, value: ArrayLike) -> Float[Array, "..."]:
        """Return `log_prob(value)`, or `-inf` outside the support."""
        if self.multiplier is None:
            return compute_log_density(self.distribution, value)
        log_density = compute_log_density(self.distribution, value / self.multiplier)
        return log_density - jnp.log(self.multiplier)

    def log_density_by_column(self, values: Float[Array, " p"]) -> Float[Array, " p"]:
        """Return the log density of one value for each column, including padding."""
        column_count = self._batch_size or len(values)
        log_density = self.log_density(values[:column_count])
        return jnp.pad(log_density, (0, len(values) - column_count)).astype(values.dtype)

    def log_density_at(
        self, indices: Int[Array, " slot"], values: Float[Array, " slot"]
    ) -> Float[Array, " slot"]:
        """Return the log density of `values` for the distinct columns `indices`."""
        if not self._batch_size:
            return self.log_density(values).astype(values.dtype)
        by_column = jnp.zeros(self._batch_size, values.dtype).at[indices].set(values, mode="drop")
        return gather_with_fill(self.log_density(by_column), indices).astype(values.dtype)

    def sample_by_column(
        self, key: Key[Array, ""], draw_count: int, p: int, dtype: np.dtype
    ) -> Float[Array, "draw p"]:
        """Return `draw_count` draws for each of `p` columns, including padding."""
        shape = (draw_count,) if self._batch_size else (draw_count, p)
        draws = self.distribution.sample(key, shape).reshape(draw_count, -1)
        draws = draws if self.multiplier is None else self.multiplier * draws
        return jnp.pad(draws, ((0, 0), (0, p - draws.shape[1]))).astype(dtype)

    def move_into_support(self, values: Float[Array, " p"]) -> Float[Array, " p"]:
        """Replace each value whose log density is not finite by a draw with a fixed key."""
        draws = self.sample_by_column(jax.random.key(0), 1, len(values), values.dtype)[0]
        return jnp.where(jnp.isfinite(self.log_density_by_column(values)), values, draws)

    @property
    def _batch_size(self) -> int:
        """The number of columns if hyperparameters vary by column, otherwise 0."""
        shape = self.distribution.batch_shape
        return shape[0] if shape and shape[0] > 1 else 0


def _has_only_library_nodes(node: object) -> bool:
    """Return whether a pytree has no user-defined node, and only numeric leaves."""
    children, _ = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    if len(children) == 1 and children[0] is node:
        return hasattr(node, "dtype") or isinstance(node, int | float)
    package = type(node).__module__.partition(".")[0]
    return package in ("numpyro", "jspikeslab", "builtins") and all(
        map(_has_only_library_nodes, children)
    )
