"""Dividing a block among spare cores, for a caller that has fewer tasks than cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from streampca.linalg.threads import get_blas_thread_count

# About a millisecond, which is ten times the cost of starting a thread.
_MIN_THREAD_OPERATIONS = 2**25
# Loading and centering a value takes as long as this many multiplications.
_OPERATIONS_PER_LOAD = 16


def split_rows(shape: tuple[int, ...], operations_per_value: int, min_rows: int = 1) -> list[slice]:
    """BLAS's thread limit gives the cores to use: a pass lowers it to those without a task."""
    row_count, feature_count = shape
    operations = row_count * feature_count * (operations_per_value + _OPERATIONS_PER_LOAD)
    count = min(operations // _MIN_THREAD_OPERATIONS, row_count // min_rows)
    count = min(count, get_blas_thread_count()) if count > 1 else 1
    return [slice(row_count * i // count, row_count * (i + 1) // count) for i in range(count)]


def map_parts[Result](function: Callable[[slice], Result], parts: list[slice]) -> list[Result]:
    first, *others = parts
    if not others:
        return [function(first)]
    with ThreadPoolExecutor(len(others), "streampca-kernel") as pool:
        results = pool.map(function, others)
        return [function(first), *results]
