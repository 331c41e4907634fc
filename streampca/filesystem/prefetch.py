"""Keeping several requests in flight, to hide the latency of a disk or a remote store."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice


def map_prefetched[T, R](
    function: Callable[[T], R], items: Iterable[T], depth: int
) -> Generator[R]:
    """``map(function, items)``, running up to ``depth`` calls ahead of the consumer.

    Closing the generator cancels the queued calls and does not wait for the running ones.
    """
    if depth <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(depth, thread_name_prefix="streampca-fetch")
    try:
        yield from pool.map(function, items, buffersize=depth)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def prefetch_next[T](items: Iterator[T]) -> Generator[T]:
    """Yield ``items``, producing each on another thread while the previous one is consumed."""

    def read_next() -> list[T]:
        return [*islice(items, 1)]

    with ThreadPoolExecutor(1, thread_name_prefix="streampca-read") as pool:
        future = pool.submit(read_next)
        while result := future.result():
            future = pool.submit(read_next)
            # pop() drops this frame's reference, so that the consumer can free the item.
            yield result.pop()
