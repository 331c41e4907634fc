"""Limiting the threads of the BLAS libraries, and threads to use instead.

BLAS threads wait for each other by spinning. If another process shares their cores, each call then
lasts a scheduler time slice, however small it is. Threads that block have no such cost.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from functools import cache, reduce
from operator import iadd
from pathlib import Path
from typing import Any, Self

import numpy as np

from streampca.array_types import Array

# Fewer multiplications than this take less time than waking a thread.
_MIN_THREAD_OPERATIONS = 2**22
# Up to this size, more threads save LAPACK a fraction of a second at best.
_MAX_SERIAL_MATRIX_SIZE = 1536
# Five of the kernel's clock ticks.
_LOAD_SAMPLE_SECONDS = 0.05
_CPU_TIMES_PATH = Path("/proc/stat")


@cache
def _get_blas_controller() -> Any:
    import scipy.linalg  # noqa: F401  # threadpoolctl finds only libraries that are loaded.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def get_blas_thread_count() -> int:
    # In an atexit handler, a thread pool accepts no work.
    if not threading.main_thread().is_alive():
        return 1
    return max((each.num_threads for each in _get_blas_controller().lib_controllers), default=1)


_limit_lock = threading.Lock()


@contextmanager
def limit_blas_threads(thread_count: int) -> Iterator[None]:
    """The limit is process-wide, so only the first of several concurrent runs sets it."""
    if not _limit_lock.acquire(blocking=False):
        yield
        return
    try:
        limit = max(1, min(thread_count, get_blas_thread_count()))
        with _get_blas_controller().limit(limits=limit):
            yield
    finally:
        _limit_lock.release()


def limit_lapack_threads(matrix_size: int) -> AbstractContextManager[None]:
    """A factorization makes thousands of small BLAS calls, so it must not share their cores."""
    if matrix_size <= _MAX_SERIAL_MATRIX_SIZE or get_blas_thread_count() == 1:
        return limit_blas_threads(1)
    return limit_blas_threads(count_idle_cores() or get_blas_thread_count())


def count_idle_cores() -> int | None:
    """How many of its cores other processes leave to this one, at least 1. None if not on Linux."""
    try:
        started, available = time.monotonic(), _read_idle_seconds() + time.process_time()
        time.sleep(_LOAD_SAMPLE_SECONDS)
        available = _read_idle_seconds() + time.process_time() - available
    except OSError:
        return None
    return max(1, round(available / (time.monotonic() - started)))


def _read_idle_seconds() -> float:
    """The idle and I/O wait time, since boot, of the cores that this process may run on."""
    lines = [line.split() for line in _CPU_TIMES_PATH.read_text().splitlines()]
    names = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = sum(int(line[4]) + int(line[5]) for line in lines if line and line[0] in names)
    if not ticks:
        raise OSError(f"{_CPU_TIMES_PATH} has no idle times.")
    return ticks / os.sysconf("SC_CLK_TCK")


class ThreadTeam:
    """A reusable context with ``size`` threads, the caller's included, and none for BLAS.

    Outside the context the same tasks run on the calling thread, and give the same result.
    """

    def __init__(self, size: int) -> None:
        self.size, self._is_cancelled, self._stack = size, False, ExitStack()
        self._pool: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        self._stack.enter_context(limit_blas_threads(1))
        self._pool = self._stack.enter_context(ThreadPoolExecutor(self.size, "streampca-solve"))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._pool, self._is_cancelled = None, error_type is not None
        self._stack.close()

    def check_cancelled(self) -> None:
        """A long task calls this, so that an interrupt does not wait for its end."""
        if self._is_cancelled:
            raise CancelledError

    def map_items[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        if self._pool is None:
            return list(map(function, items))
        first, *others = items
        # The context holds NumPy's error state.
        futures = [self._pool.submit(copy_context().run, function, item) for item in others]
        return [function(first), *(future.result() for future in futures)]

    def split_range(self, count: int, max_parts: int) -> list[slice]:
        """Divide ``range(count)`` evenly among at most ``max_parts`` of the threads."""
        parts = max(1, min(self.size, max_parts, count))
        return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]

    def multiply(self, left: Array, right: Array) -> Array:
        """Return ``left @ right``, divided along the longer axis of ``right``."""
        inner_size, column_count = right.shape
        parts = self.split_range(max(right.shape), len(left) * right.size // _MIN_THREAD_OPERATIONS)
        out: Array
        if inner_size >= column_count:
            terms = self.map_items(lambda part: left[:, part] @ right[part], parts)
            out = reduce(iadd, terms)
            return out
        out = np.empty((len(left), column_count), np.result_type(left, right))
        self.map_items(lambda part: np.matmul(left, right[:, part], out=out[:, part]), parts)
        return out

    def project(self, rows: Array, basis: Array) -> Array:
        """Return the part of ``rows`` in the span of the orthonormal rows of ``basis``."""
        return self.multiply(self.multiply(rows, basis.T), basis)
