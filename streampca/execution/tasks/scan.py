"""A pass that reduces each batch with a function, such as an outlier test or a histogram."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from streampca.array_types import IndexArray
from streampca.execution.executors.selection import open_executor
from streampca.execution.passes import run_pass
from streampca.execution.planning.budget import MemoryBudget, MemoryEstimate
from streampca.execution.planning.job import Job
from streampca.execution.planning.sizing import estimate_job_reader_bytes
from streampca.execution.reader import PartitionReader
from streampca.linalg.blocking import get_tile_rows
from streampca.options import Options
from streampca.stats.statistic import PassCost

_MAX_RESULT_BYTES = 2**23


class BatchReducer[Result](Protocol):
    def reduce_batch(self, rows: Any, row_indices: IndexArray, input_index: int, /) -> Result:
        """The result for ``rows``, which are at ``row_indices`` in the job's input."""

    def merge_results(self, results: list[Result], /) -> Result:
        """Combine any number of consecutive results, including none."""


@dataclass(frozen=True, eq=False, repr=False)
class ScanTask[Result]:
    """The reducer multiplies each row by ``matrix_size`` values and keeps ``row_bytes`` of it."""

    reducer: BatchReducer[Result]
    matrix_size: int
    row_bytes: int
    memory_limit: int

    def run_partition(self, reader: PartitionReader, /) -> Result:
        total = self.reducer.merge_results([])
        for batch in reader:
            if batch.values is not None and (row_count := batch.values.shape[0]):
                row_indices = batch.position.get_row_indices(row_count)
                input_index = batch.position.input_slice.input_index
                result = self.reducer.reduce_batch(batch.values, row_indices, input_index)
                total = self.reducer.merge_results([total, result])
            del batch
        return total

    def merge_results(self, left: Result, right: Result, scratch: Result | None, /) -> Result:
        return self.reducer.merge_results([left, right])

    def estimate_cost(self, job: Job, /) -> PassCost:
        return PassCost(2.0 * self.matrix_size, self._max_partition_rows)

    def estimate_bytes(self, job: Job, block_rows: int, /) -> MemoryEstimate:
        feature_count, batch_rows = job.features.count, job.max_batch_rows
        result_rows = min(self._max_partition_rows + batch_rows, job.row_count or batch_rows)
        result = result_rows * self.row_bytes
        tiles = 64 * min(get_tile_rows(feature_count), batch_rows) * feature_count
        reader = estimate_job_reader_bytes(job)
        return MemoryEstimate(reader, tiles + result, result, 8 * self.matrix_size)

    @property
    def _max_partition_rows(self) -> int:
        return max(1, min(_MAX_RESULT_BYTES, self.memory_limit // 64) // self.row_bytes)


def scan_job[Result](
    job: Job,
    reducer: BatchReducer[Result],
    options: Options,
    consume: Callable[[Result], None],
    *,
    matrix_size: int,
    row_bytes: int,
) -> None:
    """Pass the results to ``consume`` in row order, a few partitions at a time."""
    task = ScanTask(reducer, matrix_size, row_bytes, MemoryBudget.from_option(options.memory).limit)
    with open_executor(job, options) as executor:
        run_pass(executor.create_plan(job, task), task, consume=consume)
