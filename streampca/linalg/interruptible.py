"""Keeping Ctrl-C responsive during one long LAPACK call, and choosing its threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from streampca.linalg.threads import limit_lapack_threads

# Smaller matrices are solved too quickly for the delay of an interrupt to be noticed.
_MIN_THREADED_MATRIX_SIZE = 1000
# BLAS starts no threads for such a matrix, and limiting them would take longer than the solve.
_MAX_SERIAL_MATRIX_SIZE = 64


def call_interruptibly[T](solve: Callable[[], T], matrix_size: int) -> T:
    """Call ``solve`` in another thread, because Python handles signals only between C calls.

    ``solve`` must release the GIL. After an interrupt it continues, and its result is discarded.
    """
    if matrix_size <= _MAX_SERIAL_MATRIX_SIZE:
        return solve()
    with limit_lapack_threads(matrix_size):
        return solve() if matrix_size < _MIN_THREADED_MATRIX_SIZE else _call_in_thread(solve)


def _call_in_thread[T](solve: Callable[[], T]) -> T:
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(solve())
        except BaseException as error:
            future.set_exception(error)

    # Not a ThreadPoolExecutor: its threads are joined at exit, which would wait for LAPACK.
    threading.Thread(target=resolve_future, name="streampca-solve", daemon=True).start()
    return future.result()
