"""Add a known offset to the linear predictor of any augmentation."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core.pytrees import register_pytree
from ..core.tracing import get_array_namespace
from ..data.design_matrix import DesignMatrix
from ..data.row_inputs import RowInputs
from .augmentation import Augmentation, Draw
from .protocol import Family


@register_pytree
@dataclass(frozen=True)
class OffsetAugmentation:
    """The `Augmentation` of a family without a noise variance, with an offset."""

    family: Augmentation
    offset: Float[np.ndarray | Array, " n"]

    has_noise_variance = False

    def compute_log_likelihood(
        self, eta: Float[Array, "*batch n"], latent: PyTree, design: DesignMatrix
    ) -> Float[Array, "*batch"]:
        return self.family.compute_log_likelihood(eta + self.offset, latent, design)

    def get_extras(self, latent: PyTree) -> dict[str, Float[Array, "..."]]:
        return self.family.get_extras(latent)

    def init(self, design: DesignMatrix) -> PyTree:
        return self.family.init(design)

    def condition_design(self, latent: PyTree, design: DesignMatrix) -> DesignMatrix:
        design = self.family.condition_design(latent, design)
        return replace(design, response=design.response - self.offset)

    def update(
        self,
        key: Array,
        latent: PyTree,
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> PyTree:
        assert draw.intercept is not None
        draw = draw._replace(intercept=draw.intercept + self.offset)
        return self.family.update(key, latent, design, draw, has_continuous_spike)


def build_response_augmentation(
    family: Family, row_inputs: RowInputs[np.ndarray], design: DesignMatrix
) -> Augmentation | None:
    """Return the augmentation of `family` with its offset, trials or censoring.

    If the family has a noise variance, the response of `design` must already exclude the offset.
    """

    def pad_rows(values: np.ndarray) -> np.ndarray:
        xp, padding = get_array_namespace(values), len(design.sqrt_weight) - len(values)
        return xp.pad(xp.asarray(values, design.dtype), (0, padding), constant_values=1)

    row_inputs = replace(row_inputs, clusters=None).map(pad_rows)
    augmentation = family.bind(row_inputs.to_dict()).build_augmentation()
    if augmentation is None or family.has_noise_variance or row_inputs.offset is None:
        return augmentation
    return OffsetAugmentation(augmentation, row_inputs.offset)
