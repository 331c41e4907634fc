"""Prefetching: order, errors, bounded read-ahead and cancellation."""

import itertools
import threading

import pytest

from streampca.filesystem.prefetch import map_prefetched, prefetch_next


def test_prefetch_next_preserves_order_falsy_items_and_errors():
    def generate_items():
        yield from [0, None, []]
        raise OSError("read failed")

    results = prefetch_next(generate_items())
    assert [next(results) for _ in range(3)] == [0, None, []]
    with pytest.raises(OSError, match="read failed"):
        next(results)


@pytest.mark.parametrize("depth", [1, 4])
def test_map_prefetched_preserves_order_and_errors(depth):
    results = map_prefetched(lambda divisor: 6 // divisor, [1, 2, 3, 0, 6], depth)
    assert [next(results) for _ in range(3)] == [6, 3, 2]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_prefetched_reads_depth_items_ahead():
    items = itertools.count()
    results = map_prefetched(str, items, 3)
    assert [next(results), next(results)] == ["0", "1"]
    results.close()
    assert next(items) == 2 + 3


def test_closing_map_prefetched_does_not_wait_for_running_calls():
    release, finished = threading.Event(), []

    def block_after_first_item(item):
        if item:
            release.wait(timeout=10)
        finished.append(item)

    results = map_prefetched(block_after_first_item, range(100), 2)
    next(results)
    results.close()
    assert finished == [0]
    release.set()
