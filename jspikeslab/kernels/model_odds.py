"""The prior odds of adding each variable to a model.

An active variable leaves at a rate that does not depend on its odds, so the jump process can enter
a model outside the prior's support. Jumps back into the support then have `CERTAIN_LOG_ODDS`, so
the time spent outside is 0. This is also how it swaps variables under a prior of fixed model size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..core.indexing import gather_with_fill
from .distribution_pytree import DistributionPytree

CERTAIN_LOG_ODDS = 200.0  # represents infinity: exp(-200) is negligible against any holding time


class SizeOdds(NamedTuple):
    """The odds under a prior that depends on a model through its size."""

    log_odds_by_size: Float[
        np.ndarray | Array, " p+1"
    ]  # of adding one variable to a model of each size

    def compute_log_entry_odds(
        self, active_indices: Int[Array, " capacity"], candidates: Int[Array, " candidate"]
    ) -> Float[Array, ""]:
        """Return the log odds of adding a candidate, which are the same for all candidates."""
        return jnp.asarray(self.log_odds_by_size)[self._count_active(active_indices)]

    def compute_log_prior(self, active_indices: Int[Array, " capacity"]) -> Float[Array, ""]:
        """Return the log weight of the model's size, up to a constant."""
        log_odds = jnp.asarray(self.log_odds_by_size)[: len(active_indices)]
        size = self._count_active(active_indices)
        # The log odds are -inf for sizes below the number of `always` columns.
        is_counted = (jnp.arange(len(log_odds)) < size) & (jnp.cumsum(log_odds > -jnp.inf) > 0)
        return jnp.where(is_counted, log_odds, 0).sum()

    def approximate_by_size(
        self, active_indices: Int[Array, " capacity"], candidates: Int[Array, " candidate"]
    ) -> Float[Array, " size"]:
        """Return the log odds of adding one variable, for model sizes 0 to p."""
        return jnp.asarray(self.log_odds_by_size)

    def is_in_support(
        self,
        active_indices: Int[np.ndarray | Array, "model capacity"],
        log_odds: Float[np.ndarray | Array, " p"],
    ) -> Bool[Array, ""] | np.bool_:
        """Return whether every model has the minimum size and all variables of probability 1."""
        is_active = active_indices < len(log_odds)
        is_certain = log_odds == CERTAIN_LOG_ODDS
        certain_count = (is_certain[active_indices * is_active] & is_active).sum(1)
        is_too_small = self.log_odds_by_size[is_active.sum(1)] == CERTAIN_LOG_ODDS
        return (~is_too_small & (certain_count == is_certain.sum())).all()

    def _count_active(self, active_indices: Int[Array, " capacity"]) -> Int[Array, ""]:
        return (active_indices < len(self.log_odds_by_size) - 1).sum()


class GenericOdds(NamedTuple):
    """The odds under any distribution of the inclusion vector, at one `log_prob` a candidate."""

    distribution: DistributionPytree
    # Each column's index in the inclusion vector; the vector's length if it is not a candidate.
    candidate_index: Int[np.ndarray | Array, " p"]
    feasible_model: Int[
        np.ndarray | Array, " event"
    ]  # in the support, for chains that start outside it

    def compute_log_entry_odds(
        self, active_indices: Int[Array, " capacity"], candidates: Int[Array, " candidate"]
    ) -> Float[Array, " candidate"]:
        """Return the log odds of adding each candidate.

        From outside the support, the odds lead into it if one addition can reach it, and otherwise
        towards `feasible_model`.
        """
        log_current = self.compute_log_prior(active_indices)
        log_extended = jax.vmap(
            lambda candidate: self.compute_log_prior(jnp.append(active_indices, candidate))
        )(candidates)
        event_indices = gather_with_fill(self.candidate_index, candidates, len(self.feasible_model))
        is_in_feasible_model = gather_with_fill(self.feasible_model, event_indices) == 1
        log_return_odds = jnp.where(is_in_feasible_model, CERTAIN_LOG_ODDS, -jnp.inf)
        log_return_odds = jnp.where(
            log_extended.max() > -jnp.inf,
            log_extended - log_extended.max() + CERTAIN_LOG_ODDS,
            log_return_odds,
        )
        return jnp.where(log_current > -jnp.inf, log_extended - log_current, log_return_odds)

    def compute_log_prior(self, active_indices: Int[Array, " capacity"]) -> Float[Array, ""]:
        """Return the log prior probability of the model."""
        event_size = len(self.feasible_model)
        xi = jnp.zeros(event_size, jnp.int32)
        event_indices = gather_with_fill(self.candidate_index, active_indices, event_size)
        return self.distribution.log_density(xi.at[event_indices].set(1, mode="drop"))

    def approximate_by_size(
        self, active_indices: Int[Array, " capacity"], candidates: Int[Array, " candidate"]
    ) -> Float[Array, " size"]:
        """Return the mean log odds of adding a candidate to this model, for sizes 0 to p."""
        log_odds = self.compute_log_entry_odds(active_indices, candidates)
        is_counted = jnp.abs(log_odds) < CERTAIN_LOG_ODDS / 2
        is_counted &= (candidates[:, None] != active_indices).all(1)
        mean = jnp.where(is_counted, log_odds, 0).sum() / jnp.maximum(is_counted.sum(), 1)
        return jnp.full(len(self.candidate_index) + 1, mean)

    def is_in_support(
        self, active_indices: Int[Array, "model capacity"], log_odds: Float[Array, " p"]
    ) -> Bool[Array, ""]:
        """Return whether every model has positive prior probability."""
        return (jax.vmap(self.compute_log_prior)(active_indices) > -jnp.inf).all()
