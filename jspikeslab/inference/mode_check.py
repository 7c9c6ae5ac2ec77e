"""Check that the chains visited the modes in proportion to their posterior probabilities."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from ..adaptation.modes.dispersal import Modes, hash_model

NO_MODE = -1
MIN_MISSED_MASS = 0.02  # a mode with a smaller implied posterior probability is never reported
LOG_TOLERANCE = 1.0  # for the log ratio of two modes' visit counts, beyond their `log_error`
# An overcount by a factor f has a probability below 1 / f, which matters for small counts.
SINGLE_VISIT_LOG_ERROR = 12.0


def find_missed_mode(
    modes: Modes,
    active_indices: Int[Array, "chain draw capacity"],
    draw_count: Int[Array, ""],
    p: int,
) -> Int[Array, ""]:
    """Return the index of the most under-sampled mode, or `NO_MODE` if there is none.

    A mode is under-sampled if its visit count is below the count that another mode's visits and
    the ratio of their posteriors imply. Only the first `draw_count` draws of each chain are used.
    """
    is_draw = jnp.arange(active_indices.shape[1]) < draw_count
    is_visit = (hash_model(active_indices, p) == modes.model_hash[:, None, None]) & is_draw
    visit_counts = is_visit.sum((1, 2)).astype(modes.log_posterior.dtype)
    is_reference = (visit_counts > 0) & (modes.log_posterior > -jnp.inf)
    # A lower bound on log(visit count / posterior probability).
    log_rate = jnp.log(visit_counts) - SINGLE_VISIT_LOG_ERROR / jnp.sqrt(visit_counts)
    log_rate = jnp.where(is_reference, log_rate - modes.log_posterior - modes.log_error, -jnp.inf)
    log_expected = log_rate.max() + modes.log_posterior - modes.log_error - LOG_TOLERANCE
    reference_count = jnp.maximum(visit_counts, MIN_MISSED_MASS * len(active_indices) * draw_count)
    deficit = log_expected - jnp.log(reference_count)
    return jnp.where(deficit.max() > 0, jnp.argmax(deficit), NO_MODE).astype(jnp.int32)
