"""The public function that loads a saved result."""

import os

from .archive import read_archive
from .result import Posterior


def load(path: str | os.PathLike[str]) -> Posterior:
    """Read a result that `Posterior.save` wrote, without executing any code from the file.

    Args:
        path: A file in the current or any earlier format version.

    Raises:
        ValueError: If the file is not a saved result, is truncated or damaged, or has a newer
            format version.

    Examples:
        >>> post.save(output_directory / "fit.npz")
        >>> bool((jss.load(output_directory / "fit.npz").pip == post.pip).all())
        True
    """
    return read_archive(path, Posterior)
