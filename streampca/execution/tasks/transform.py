"""Mapping each row of a job to a row of scores, in memory or in a lazy Dask array."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from streampca.array_types import Array
from streampca.execution.executors.selection import open_executor
from streampca.execution.passes import PartitionRunner, run_pass
from streampca.execution.planning.budget import MemoryBudget, MemoryEstimate
from streampca.execution.planning.job import Job
from streampca.execution.planning.partitions import Partition
from streampca.execution.planning.sizing import estimate_job_reader_bytes
from streampca.execution.progress import ProgressTracker
from streampca.execution.reader import PartitionReader, RowBatch
from streampca.formatting import format_bytes
from streampca.linalg.blocking import get_tile_rows
from streampca.options import Options
from streampca.stats.statistic import PassCost
from streampca.writers.base import Fragment, get_chunk_bytes

# A task may hold the scores of its whole partition.
_MAX_PARTITION_BYTES = 2**24


class RowMap(Protocol):
    """Writes ``output_count`` values for each row into ``out``."""

    @property
    def output_count(self) -> int: ...

    def __call__(self, rows: Any, out: Any) -> None: ...


@dataclass(frozen=True, eq=False, repr=False)
class TransformTask:
    """Writes scores into ``out``, an array for all the job's rows, or else returns them."""

    row_map: RowMap
    dtype: np.dtype[Any]
    memory_limit: int = 0
    out: Any = None

    def run_partition(self, reader: PartitionReader, /) -> list[Fragment]:
        first_row, row_count = reader.partition.first_row, reader.partition.row_count
        if row_count is None:
            scores = np.concatenate([self._allocate_scores(0), *self.iterate_scores(reader)])
            return [Fragment(first_row, scores)]
        scores = self._allocate_scores(row_count) if self.out is None else self.out[first_row:]
        for batch in reader:
            start = batch.first_row - first_row
            self._map_batch(batch, scores[start : start + batch.row_count])
            del batch
        return [Fragment(first_row, scores)] if self.out is None else []

    @staticmethod
    def merge_results(
        left: list[Fragment], right: list[Fragment], scratch: list[Fragment] | None, /
    ) -> list[Fragment]:
        return left + right

    def estimate_cost(self, job: Job, /) -> PassCost:
        flops_per_row = 2.0 * job.features.count * self.row_map.output_count
        return PassCost(flops_per_row, self._max_partition_rows)

    def estimate_bytes(self, job: Job, block_rows: int, /) -> MemoryEstimate:
        feature_count, output_count = job.features.count, self.row_map.output_count
        batch_rows = job.max_batch_rows
        score_rows = min(self._max_partition_rows + batch_rows, job.row_count or batch_rows)
        scores = score_rows * self._row_bytes
        tiles = 16 * min(get_tile_rows(feature_count), batch_rows) * (feature_count + output_count)
        matrix = 8 * feature_count * output_count
        # Writing part of an output chunk takes several copies of the whole chunk.
        chunk = min(get_chunk_bytes(self.memory_limit), (job.row_count or 2**40) * self._row_bytes)
        buffers, driver = tiles + matrix + scores + 3 * chunk, 2 * scores + 6 * chunk
        return MemoryEstimate(estimate_job_reader_bytes(job), buffers, scores, driver)

    def iterate_scores(self, batches: Iterable[RowBatch]) -> Iterator[Array]:
        for batch in batches:
            self._map_batch(batch, scores := self._allocate_scores(batch.row_count))
            del batch
            yield scores

    @property
    def _row_bytes(self) -> int:
        return self.row_map.output_count * self.dtype.itemsize

    @property
    def _max_partition_rows(self) -> int:
        return max(1, min(_MAX_PARTITION_BYTES, self.memory_limit // 32) // self._row_bytes)

    def _allocate_scores(self, row_count: int) -> Array:
        return np.empty((row_count, self.row_map.output_count), self.dtype)

    def _map_batch(self, batch: RowBatch, out: Any) -> None:
        if batch.values is None:
            out[...] = np.nan
        else:
            self.row_map(batch.values, out)


def transform_to_memory(job: Job, row_map: RowMap, dtype: np.dtype[Any], options: Options) -> Array:
    budget = MemoryBudget.from_option(options.memory)
    if (size := (job.row_count or 0) * row_map.output_count * dtype.itemsize) > budget.limit:
        advice = f"The scores take {format_bytes(size)}; pass out= to write them to disk."
        raise budget.create_error(size, advice)
    task = TransformTask(row_map, dtype, budget.limit)
    with open_executor(job, options) as executor:
        plan = executor.create_plan(job, task)
        scores = np.empty((job.row_count or 0, row_map.output_count), dtype)
        if job.stream:
            fragments = run_pass(plan, task).result or []
            return np.concatenate([scores, *(fragment.scores for fragment in fragments)])

        def copy_fragments(fragments: list[Fragment]) -> None:
            for first_row, values in fragments:
                scores[first_row : first_row + len(values)] = values

        task = replace(task, out=scores) if executor.shares_memory else task
        run_pass(plan, task, consume=copy_fragments)
        return scores


def transform_in_place(job: Job, row_map: RowMap, dtype: np.dtype[Any], out: Any) -> None:
    """Fill ``out``, a device array, on the calling thread and so on the caller's stream."""
    (job_input,) = job.inputs
    input_slice = job_input.slice_rows(0, job_input.source.info.row_count)
    run = PartitionRunner(
        TransformTask(row_map, dtype, out=out), job.settings.absent, ProgressTracker()
    )
    run(Partition([input_slice], 0, input_slice.rows.count))


def transform_lazily(
    job: Job, row_map: RowMap, dtype: np.dtype[Any], block_offsets: Sequence[int]
) -> Any:
    """A Dask array with a block of scores for the rows between each pair of ``block_offsets``."""
    import dask.array as da

    from streampca.execution.executors.graph import create_partition_task, get_upstream_graph

    (job_input,), name = job.inputs, f"streampca-scores-{uuid.uuid4().hex}"
    run = PartitionRunner(TransformTask(row_map, dtype), job.settings.absent, ProgressTracker())
    graph, block_sizes = get_upstream_graph(job), []
    for index, (start, stop) in enumerate(pairwise(block_offsets)):
        input_slice, key = job_input.slice_rows(start, stop), (name, index, 0)
        row_count = None if job.row_count is None else input_slice.rows.count
        partition = Partition([input_slice] if input_slice.rows else [], 0, row_count)
        graph[key] = create_partition_task(key, partial(_compute_block, run), partition)
        block_sizes.append(np.nan if row_count is None else row_count)
    chunks = (tuple(block_sizes), (row_map.output_count,))
    return da.Array(graph, name, chunks, meta=np.empty((0, 0), dtype))


def _compute_block(run: PartitionRunner[list[Fragment]], partition: Partition) -> Array:
    return run(partition).result[0].scores
