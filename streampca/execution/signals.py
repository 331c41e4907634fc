"""Applying steps so that progress is saved at intervals, and before a signal ends the run."""

import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from types import FrameType
from typing import Any, Self

from streampca.options import DEFAULT_CHECKPOINT_SECONDS

# By default, saves are spaced so that they take at most this fraction of the run.
_MAX_SAVE_OVERHEAD = 0.02


def apply_steps[Step](
    steps: Generator[Step],
    apply: Callable[[Step], None],
    save: Callable[[], None] | None,
    interval_seconds: float | None,
) -> None:
    """If there is a ``save``, it and ``apply`` are never interrupted, so it sees whole steps."""
    if save is None:
        with closing(steps):
            for step in steps:
                apply(step)
                del step
        return

    def schedule_save(save_seconds: float) -> float:
        default = max(DEFAULT_CHECKPOINT_SECONDS, save_seconds / _MAX_SAVE_OVERHEAD)
        return time.monotonic() + (default if interval_seconds is None else interval_seconds)

    with _SignalHandler() as signals, closing(steps):
        deadline = schedule_save(0)
        try:
            for step in steps:
                with signals.defer():
                    apply(step)
                    del step
                    if (start := time.monotonic()) >= deadline:
                        save()
                        deadline = schedule_save(time.monotonic() - start)
        except KeyboardInterrupt, SystemExit:
            with signals.defer():
                save()
            raise
        with signals.defer():
            save()


class _SignalHandler:
    """Turns SIGTERM into an exception, as SIGINT is, and can defer both."""

    def __init__(self) -> None:
        self._previous_handlers: dict[int, Any] = {}
        self._deferred: list[int] | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signum in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(signum) not in (signal.SIG_IGN, None):
                    self._previous_handlers[signum] = signal.signal(signum, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for signum, handler in self._previous_handlers.items():
            signal.signal(signum, handler)

    def _handle_signal(self, signum: int, frame: FrameType | None) -> None:
        if self._deferred is not None:
            self._deferred.append(signum)
        elif callable(handler := self._previous_handlers[signum]):
            handler(signum, frame)
        else:
            raise SystemExit(128 + signum)

    @contextmanager
    def defer(self) -> Iterator[None]:
        deferred: list[int] = []
        self._deferred = deferred
        try:
            yield
        finally:
            self._deferred = None
        if deferred:
            self._handle_signal(deferred[0], None)
