"""A progress bar that by default appears only for a long run, on a terminal or in a notebook."""

import sys
from types import TracebackType

from tqdm import tqdm

DISPLAY_DELAY_SECONDS = 5.0


class ProgressBar:
    """A tqdm bar whose total can be revised during the run.

    With `show=None` it appears after `DISPLAY_DELAY_SECONDS`, and only in a terminal or a notebook.
    """

    def __init__(
        self, show: bool | None, unit: str, total: int | None = None, initial: int = 0
    ) -> None:
        delay = DISPLAY_DELAY_SECONDS if show is None else 0
        if show is None:
            show = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._bar = tqdm(
            total=total,
            initial=initial,
            unit=f" {unit}",
            delay=delay,
            disable=not show,
            leave=False,
        )

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._bar.close()

    def advance(self, count: int) -> None:
        """Add `count` completed units."""
        self._bar.update(count)

    def update_projection(self, remaining_count: int, max_mcse: float) -> None:
        """Set the total to the completed units plus `remaining_count`, and display `max_mcse`."""
        self._bar.total = self._bar.n + remaining_count
        self._bar.set_postfix_str(f"largest pip_mcse {max_mcse:.2g}", refresh=False)
