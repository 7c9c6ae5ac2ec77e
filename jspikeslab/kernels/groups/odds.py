"""The prior odds of models in which each group counts once."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...core.indexing import gather_with_fill
from ..model_odds import GenericOdds, SizeOdds

MAX_SEARCH_LOG_ODDS = 20.0  # the search counts columns, so it must ignore bounds on the model size


class GroupOdds(NamedTuple):
    """The methods of `odds`, applied to a model without its followers."""

    odds: SizeOdds | GenericOdds
    is_follower: Bool[np.ndarray | Array, " p"]

    def remove_followers(self, indices: Int[np.ndarray | Array, "*slot"]) -> Int[Array, "*slot"]:
        """Return `indices` with the padding index instead of each follower."""
        is_follower = gather_with_fill(self.is_follower, indices)
        return jnp.where(is_follower, len(self.is_follower), indices)

    def compute_log_entry_odds(
        self, active_indices: Int[Array, " capacity"], candidates: Int[Array, " candidate"]
    ) -> Float[Array, "*candidate_or_scalar"]:
        return self.odds.compute_log_entry_odds(
            *map(self.remove_followers, (active_indices, candidates))
        )

    def compute_log_prior(self, active_indices: Int[Array, " capacity"]) -> Float[Array, ""]:
        return self.odds.compute_log_prior(self.remove_followers(active_indices))

    def approximate_by_size(
        self, active_indices: Int[Array, " capacity"], candidates: Int[Array, " candidate"]
    ) -> Float[Array, " size"]:
        """Return the odds of adding a group to this model, for every number of columns."""
        leads = self.remove_followers(active_indices)
        log_odds = self.odds.approximate_by_size(leads, candidates)
        current = log_odds[jnp.maximum((leads < len(self.is_follower)).sum() - 1, 0)]
        return jnp.full_like(log_odds, jnp.clip(current, -MAX_SEARCH_LOG_ODDS, 0))

    def is_in_support(
        self,
        active_indices: Int[np.ndarray | Array, "model capacity"],
        log_odds: Float[np.ndarray | Array, " p"],
    ) -> Bool[Array, ""] | np.bool_:
        lead_log_odds = jnp.where(self.is_follower, 0, log_odds)
        leads = self.remove_followers(active_indices)
        return self.odds.is_in_support(leads, lead_log_odds)
