"""The library's warning categories."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before its estimates were as accurate as was asked for."""
