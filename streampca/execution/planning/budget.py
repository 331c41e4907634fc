"""The memory estimate of a pass, and the budget that it is checked against before reading."""

import math
from dataclasses import dataclass, replace

from streampca.errors import BudgetError
from streampca.formatting import format_bytes
from streampca.machine import (
    estimate_worker_address_space,
    get_free_address_space,
    get_usable_memory,
)

# The number of results that one merge task combines.
GRAPH_FAN_IN = 4
# Pairs of (partitions for each worker, the largest result size that allows that many).
_PARTITIONS_BY_RESULT_BYTES = (8, 2**18), (4, 2**21), (2, 2**25)


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes for one task's reader, its other buffers and its result, and for the driver."""

    reader: int
    buffers: int
    result: int
    driver: int
    # Needed after the pass has released its memory, for example by an eigensolver.
    post_pass: int = 0
    max_partitions_per_worker: int = 8
    # The same sizes on a GPU, if the task holds more there than one tile.
    device: MemoryEstimate | None = None

    @property
    def partitions_per_worker(self) -> int:
        """Several partitions for each worker balance the load, if their results are small."""
        allowed = (count for count, size in _PARTITIONS_BY_RESULT_BYTES if self.result <= size)
        return min(next(allowed, 1), self.max_partitions_per_worker)

    @property
    def concurrent_rounds(self) -> int:
        """With two rounds in flight, no worker waits for the end of a round."""
        return min(self.partitions_per_worker, 2)

    def get_total(self, worker_count: int) -> int:
        result_count = worker_count * self.partitions_per_worker
        if result_count > 1:
            result_count += math.ceil(result_count / GRAPH_FAN_IN) + self.concurrent_rounds - 1
        running = worker_count * (self.reader + self.buffers) + result_count * self.result
        return max(running + self.driver, self.post_pass)


@dataclass(frozen=True)
class MemoryBudget:
    """Parallelism is reduced to stay within ``target``. A job that exceeds ``limit`` is refused."""

    target: int
    limit: int
    # Where the limit comes from, for error messages.
    origin: str
    # Under ``ulimit -v``, the bytes that the arrays and the workers' threads can still map.
    address_space: int | None = None

    @staticmethod
    def from_option(memory: int | None) -> MemoryBudget:
        if memory is not None:
            budget = MemoryBudget(memory, memory, "the memory option")
        else:
            usable = get_usable_memory()
            origin = "three quarters of the usable memory"
            budget = MemoryBudget(usable // 4, usable * 3 // 4, origin)
        free = get_free_address_space()
        return budget if free is None else budget._limit_address_space(free)

    def _limit_address_space(self, free: int) -> MemoryBudget:
        # A small job starts no thread, so it can run even if a worker's reservations would not fit.
        limit = max(free - estimate_worker_address_space(), free // 8) * 3 // 4
        budget = replace(self, target=min(self.target, limit // 2), address_space=free)
        origin = "what ulimit -v leaves after libraries and threads, so raise that limit first"
        return replace(budget, limit=limit, origin=origin) if limit < self.limit else budget

    def count_fitting_workers(self, estimate: MemoryEstimate, max_workers: int) -> int:
        """The largest number of workers that fits, or 0 if not even one does."""
        if estimate.get_total(1) > self.limit:
            return 0
        target = max(self.target, estimate.post_pass)
        if self.address_space is not None:
            # The threads that schedule the workers reserve as much as one of them.
            spare_bytes = self.address_space - min(target, estimate.get_total(max_workers))
            max_workers = min(max_workers, spare_bytes // estimate_worker_address_space() - 1)
        return next((n for n in range(max_workers, 0, -1) if estimate.get_total(n) <= target), 1)

    def create_error(self, required_bytes: int, advice: str) -> BudgetError:
        return BudgetError(
            f"This job needs {format_bytes(required_bytes)} of memory, but the limit is "
            f"{format_bytes(self.limit)} ({self.origin}). {advice}"
        )
