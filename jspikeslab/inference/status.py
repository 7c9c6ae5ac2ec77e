"""The status codes of the inference loop."""

from enum import IntEnum


class Status(IntEnum):
    """The reason that a run stopped. Compiled code returns a code, and the host handles it."""

    RUNNING = 0
    CONVERGED = 1  # every PIP's standard error is at most `pip_tol`
    DRAW_LIMIT = 2  # the run reached `max_draws` or `num_samples` first
    OVERFLOW = 3  # a model reached the capacity and the window was discarded: grow the capacity
    SWITCH_KERNEL = 4  # the kernel is inefficient for this posterior: rerun with another
    MORE_CHAINS = 5  # the run would exceed `max_serial_jumps`: rerun with more chains
    NON_FINITE = 6  # the response, a running sum or a standard error is NaN or infinite
    OUTSIDE_SUPPORT = 7  # some chain has not reached the support of the model prior
    MISSED_MODE = 8  # the run has ended, but its chains under-sample a mode that the search found


STATUSES_WITH_RESULT = (Status.CONVERGED, Status.DRAW_LIMIT, Status.MISSED_MODE)
