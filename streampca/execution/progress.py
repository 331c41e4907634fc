"""What the driver shares with its local tasks: a progress bar and a cancellation flag."""

import sys
import threading
from typing import Any


class PassCancelledError(Exception):
    """Ends a task whose result is no longer needed."""


class ProgressBar:
    """One bar for any number of passes. ``progress`` is the option's value."""

    def __init__(self, total_rows: int | None = None, progress: bool | None = False) -> None:
        self._total_rows, self._progress = total_rows, progress
        self._lock = threading.Lock()
        self._bar: Any = None

    def start(self) -> None:
        is_enabled = _is_interactive() if self._progress is None else self._progress
        if is_enabled and self._bar is None:
            from tqdm import tqdm

            # Unless it was requested, the bar appears only in a run longer than the delay.
            delay = 0 if self._progress else 1.5
            self._bar = tqdm(
                total=self._total_rows, unit=" rows", unit_scale=True, delay=delay, smoothing=0.05
            )

    def add_rows(self, row_count: int) -> None:
        if self._bar is not None:
            with self._lock:
                self._bar.update(row_count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class ProgressTracker:
    """Tracks one pass. A pickled copy has no bar and is never cancelled."""

    def __init__(self, bar: ProgressBar | None = None) -> None:
        self._bar, self._is_cancelled = bar, False

    def cancel(self) -> None:
        self._is_cancelled = True

    def check_cancelled(self) -> None:
        if self._is_cancelled:
            raise PassCancelledError

    def advance(self, row_count: int) -> None:
        self.check_cancelled()
        if self._bar is not None:
            self._bar.add_rows(row_count)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
