"""Random intercepts for every family: cluster c adds `u_c ~ N(0, variance_ratio * sigma^2)` to eta.

The kernels' design has the effects integrated out. `kernels.cluster_update` then draws the ratio
and the effects, on which the update of the other latent variables conditions.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core.pytrees import register_pytree
from ..data.cluster_design import ClusterDesign, ClusterIndex
from ..data.design_matrix import DesignMatrix
from ..priors.distributions import GPrior, unwrap_distribution
from ..priors.spike_slab import SpikeSlab
from .augmentation import Augmentation, Draw
from .protocol import Family


class ClusterState(NamedTuple):
    """The latent variables of one chain."""

    variance_ratio: Float[Array, ""]
    std: Float[Array, ""]  # of the effects: sqrt(variance_ratio) * sigma
    effects: Float[Array, " cluster"]
    inner: PyTree

    def scale_effects(self, factor: Float[Array, ""]) -> "ClusterState":
        """Return the state with the effects and their standard deviation multiplied by `factor`."""
        return ClusterState(
            factor**2 * self.variance_ratio, factor * self.std, factor * self.effects, self.inner
        )


@register_pytree
@dataclass(frozen=True)
class ClusterAugmentation:
    """The `Augmentation` that adds random intercepts to the augmentation `inner`."""

    cluster_index: ClusterIndex
    prior_df: Float[np.ndarray | Array, ""]  # see `Family.cluster_prior_df`
    inner: Augmentation | None  # None for a Gaussian response and a complete X

    @property
    def has_noise_variance(self) -> bool:
        return self.inner is None or self.inner.has_noise_variance

    def compute_log_prior(self, variance_ratio: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Return the unnormalised prior log density of `log(variance_ratio)`."""
        log_tail = (self.prior_df + 1) * jnp.log1p(variance_ratio / self.prior_df)
        return (jnp.log(variance_ratio) - log_tail) / 2

    def compute_log_likelihood(
        self, eta: Float[Array, "*batch n"], latent: ClusterState, design: DesignMatrix
    ) -> Float[Array, "*batch"]:
        assert self.inner is not None
        return self.inner.compute_log_likelihood(eta, latent.inner, design)

    def get_extras(self, latent: ClusterState) -> dict[str, Float[Array, "..."]]:
        extras = {} if self.inner is None else self.inner.get_extras(latent.inner)
        return extras | {"cluster_sd": latent.std, "cluster_effects": latent.effects}

    def init(self, design: DesignMatrix) -> ClusterState:
        effects = jnp.zeros(self.cluster_index.last_position.shape, design.dtype)
        one = jnp.ones((), design.dtype)
        inner = None if self.inner is None else self.inner.init(design)
        return ClusterState(one, one, effects, inner)

    def condition_design(self, latent: ClusterState, design: DesignMatrix) -> DesignMatrix:
        if self.inner is not None:
            design = self.inner.condition_design(latent.inner, design)
        clusters = ClusterDesign(self.cluster_index, latent.variance_ratio)
        return replace(design, clusters=clusters, is_centered=False)

    def update(
        self,
        key: Array,
        latent: ClusterState,
        design: DesignMatrix,
        draw: Draw,
        has_continuous_spike: bool,
    ) -> ClusterState:
        """Update the latent variables of `inner`, for which each row has its own intercept."""
        if self.inner is None:
            return latent
        assert draw.intercept is not None
        row_intercepts = draw.intercept + self.cluster_index.expand_to_rows(latent.effects)
        draw = draw._replace(intercept=row_intercepts)
        inner = self.inner.update(key, latent.inner, design, draw, has_continuous_spike)
        return latent._replace(inner=inner)


def count_effects(augmentation: Augmentation | None) -> int:
    """Return the number of cluster effects in a draw, including padding."""
    if not isinstance(augmentation, ClusterAugmentation):
        return 0
    return augmentation.cluster_index.last_position.shape[-1]


def add_random_intercepts(
    inner: Augmentation | None,
    labels: np.ndarray | None,
    family: Family,
    design: DesignMatrix,
    prior: SpikeSlab,
) -> Augmentation | None:
    """Return `inner` with an effect for each distinct label, in sorted order, if there are any."""
    if labels is None:
        return inner
    if isinstance(unwrap_distribution(prior.slab), GPrior):
        raise ValueError(
            "clusters cannot be combined with a GPrior slab, whose covariance assumes independent "
            "rows. Use another slab, such as the default or a Normal."
        )
    codes = np.unique(labels, return_inverse=True)[1]
    cluster_index = ClusterIndex.from_codes(codes, len(design.sqrt_weight))
    prior_df = np.asarray(family.cluster_prior_df, design.dtype)
    return ClusterAugmentation(cluster_index, prior_df, inner)
