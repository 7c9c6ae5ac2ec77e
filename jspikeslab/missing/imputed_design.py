"""A design matrix with imputed values, and the response's likelihood as a function of them."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..core.indexing import gather_with_fill
from ..core.pytrees import register_pytree
from ..core.tracing import get_array_namespace
from ..data.design_matrix import DesignMatrix


@register_pytree
@dataclass(frozen=True, kw_only=True)
class ImputedDesign(DesignMatrix):
    """A design that adds imputed values to the columns as they are read, so chains share one X."""

    # The index into `values` of each entry of X. Observed and padding entries have the last index.
    value_index: Int[np.ndarray | Array, "padded_p n"]  # padded_p is p + 1
    values: Float[np.ndarray | Array, " value"]  # standardised; the last is 0

    @classmethod
    def from_design(
        cls,
        design: DesignMatrix,
        value_index: Int[np.ndarray | Array, "padded_p n"],
        values: Float[np.ndarray | Array, " value"],
    ) -> "ImputedDesign":
        """Return `design`, whose missing entries must be 0, with `values` in those entries."""
        base_fields = {field.name: getattr(design, field.name) for field in fields(DesignMatrix)}
        return cls(**base_fields, value_index=value_index, values=values)

    def get_standardized_columns(
        self, indices: Int[np.ndarray | Array, "*index"]
    ) -> Float[Array, "*index n"]:
        xp = get_array_namespace(self, indices)
        observed = super().get_standardized_columns(indices)
        return observed + xp.asarray(self.values)[xp.asarray(self.value_index)[indices]]

    def replace_values(self, values: Float[Array, " value"]) -> "ImputedDesign":
        """Return a copy with `values`. The last entry, which padding writes to, is reset to 0."""
        return replace(self, values=values.at[-1].set(0))


class ResponseLikelihood(NamedTuple):
    """The log likelihood of X: row i adds `-precision_i * (target_i - x_i @ beta)^2 / 2`."""

    column_indices: Int[Array, " capacity"]  # the column of each entry of `beta`, padded with p
    beta: Float[Array, " capacity"]
    target: Float[Array, " n"]
    precision: Float[Array, " n"]

    def compute_residual(self, design: ImputedDesign) -> Float[Array, " n"]:
        """Return `target - X @ beta` at the imputed values of `design`."""
        return self.target - self.beta @ design.get_standardized_columns(self.column_indices)

    def get_coefficients(
        self, design: ImputedDesign, columns: Int[np.ndarray | Array, "*index"]
    ) -> Float[Array, "*index"]:
        """Return the coefficients of `columns`, with 0 for an excluded column or for padding."""
        zeros = jnp.zeros(design.p, self.beta.dtype)
        return gather_with_fill(zeros.at[self.column_indices].set(self.beta, mode="drop"), columns)
