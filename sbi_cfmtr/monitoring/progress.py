"""Progress output: a bar on a terminal or in a notebook, and a few lines in a log."""

import sys
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm
from tqdm.auto import tqdm as interactive_tqdm

_MIN_LOG_INTERVAL_SECONDS = 30.0
_MAX_LOG_INTERVAL_SECONDS = 3600.0


class _ProgressLog(tqdm):
    """A progress display that writes complete lines, at doubling intervals and on completion."""

    def __init__(self, iterable: Iterable | None, *, delay: float, **options: Any) -> None:
        self._start_time = time.monotonic()
        self._next_line_time = self._start_time + (_MIN_LOG_INTERVAL_SECONDS if delay else 0.0)
        self._has_written = False
        # ncols=0 omits the bar. With leave=False, `close` calls `display` with an empty message.
        super().__init__(iterable, delay=delay, ncols=0, leave=False, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Write a line if one is due. Returning False suppresses tqdm's carriage return."""
        now = time.monotonic()
        is_due = now >= self._next_line_time if msg is None else self._has_written
        if is_due:
            print(self, file=self.fp, flush=True)
            interval = max(_MIN_LOG_INTERVAL_SECONDS, now - self._start_time)
            self._next_line_time = now + min(interval, _MAX_LOG_INTERVAL_SECONDS)
            self._has_written = True
        return False


def create_progress_bar(
    description: str,
    total: int | None = None,
    *,
    iterable: Iterable | None = None,
    initial: int = 0,
    unit: str = "it",
    delay: float = 0.0,
    enabled: bool = True,
) -> tqdm:
    """Create a tqdm progress bar on stderr, or its line-based form if stderr is redirected.

    Args:
        description: The label, such as "Training".
        total: The expected count, if known.
        iterable: Items to count while the caller iterates over the result.
        initial: The count at the start, for a resumed run.
        unit: The unit of the count.
        delay: The time in seconds before the first output, so that short calls print nothing.
        enabled: Whether to print any output.
    """
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    is_notebook = "ipykernel.zmqshell" in sys.modules or sys.platform == "emscripten"
    bar_class = interactive_tqdm if is_terminal or is_notebook else _ProgressLog
    return bar_class(
        iterable,
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        delay=delay,
        disable=not enabled or sys.stderr is None,
    )
