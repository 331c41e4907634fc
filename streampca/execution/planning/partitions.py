"""Dividing a job into partitions that follow its chunk boundaries."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from streampca.execution.planning.job import InputSlice, Job, JobInput
from streampca.execution.planning.sizing import MAX_GRAPH_PARTITION_BYTES, Sizing
from streampca.sources.base import SourceInfo

# Approximate throughput of one core. It only decides how finely a job is partitioned.
_BYTES_PER_SECOND, FLOPS_PER_SECOND = 1.5e9, 7e10
# A shorter job finishes before a Dask graph could be started.
_MAX_INLINE_SECONDS = 0.004
# Scheduling and merging a partition takes about a millisecond, with the GIL held.
_MIN_PARTITION_SECONDS = 0.1
# An interrupt loses the current round, so even a short job with a checkpoint gets this many.
_MIN_CHECKPOINT_ROUNDS = 16


class Partition(NamedTuple):
    """One task's rows. ``first_row`` is the number of the job's rows that precede them.

    For a stream, ``slices`` is an iterator and ``row_count`` is None.
    """

    slices: Iterable[InputSlice]
    first_row: int
    row_count: int | None
    # For a pass that divides the columns: the index of the first feature in this partition.
    first_feature: int = 0


@dataclass(frozen=True)
class Partitioning:
    """Partitions are generated on demand, so that a plan's size is independent of the data's."""

    sizing: Sizing
    partition_count: int
    partitions_per_round: int
    # On a cluster, the number of partitions that fit in one worker process at the same time.
    tasks_per_process: int = 1

    def iterate_rounds(self) -> Iterator[list[Partition]]:
        """The groups of partitions that are submitted together, in row order."""
        partitions = self.iterate_partitions()
        while group := list(islice(partitions, self.partitions_per_round)):
            yield group

    def iterate_partitions(self) -> Iterator[Partition]:
        job, cost = self.sizing.job, self.sizing.cost
        if job.stream:
            yield from _partition_stream(job.stream, cost.max_partition_rows)
            return
        first_row = 0
        for slices in filter(None, self._group_slices()):
            row_count = sum(input_slice.rows.count for input_slice in slices)
            yield Partition(slices, first_row, row_count)
            first_row += row_count

    def _group_slices(self) -> Iterator[list[InputSlice]]:
        """Split the inputs into groups of about equal estimated time."""
        job, flops_per_row = self.sizing.job, self.sizing.cost.flops_per_row
        total_seconds = estimate_job_seconds(job, flops_per_row)
        slices: list[InputSlice] = []
        elapsed, ordinal = 0.0, 1
        for job_input in job.inputs:
            info = job_input.source.info
            row_seconds = _estimate_row_seconds(info, flops_per_row)
            for start, end in _find_row_ranges(job_input):
                while start < end:
                    stop_seconds = total_seconds * ordinal / self.partition_count
                    # Stops are rounded to chunk boundaries, so the last takes the remainder.
                    if ordinal == self.partition_count and info.has_row_counts:
                        stop = end
                    else:
                        target_rows = round((stop_seconds - elapsed) / row_seconds)
                        stop = min(end, _find_stop(info, start, target_rows))
                    if (input_slice := job_input.slice_rows(start, stop)).rows:
                        slices.append(input_slice)
                    elapsed, start = elapsed + (stop - start) * row_seconds, stop
                    if stop < end or elapsed >= stop_seconds * (1 - 1e-9):
                        yield slices
                        slices, ordinal = [], ordinal + 1
        yield slices


def create_partitioning(
    sizing: Sizing,
    *,
    partition_seconds: float,
    use_all_workers: bool = False,
    has_checkpoint: bool = False,
    is_distributed: bool = False,
) -> Partitioning:
    """``use_all_workers`` partitions even a job that is too small to benefit from it."""
    job, cost, worker_count, block_rows, memory = sizing
    seconds = estimate_job_seconds(job, cost.flops_per_row)
    extent = sum(map(_count_covered_rows, job.inputs))
    round_size = worker_count * memory.partitions_per_worker
    # Each partition has an O(p²) overhead, which takes a few blocks to amortize.
    block_count = max(1, extent // block_rows if job.features.count > 256 else extent)
    count = min(math.ceil(seconds / partition_seconds), max(1, block_count // 4))
    if use_all_workers or (seconds > _MAX_INLINE_SECONDS and not job.is_on_device):
        count = max(count, worker_count, min(round_size, int(seconds / _MIN_PARTITION_SECONDS)))
    if not is_distributed:
        round_size //= memory.concurrent_rounds
    if has_checkpoint:
        round_size = worker_count
        count = max(count, min(_MIN_CHECKPOINT_ROUNDS * worker_count, max(1, block_count // 2)))
    count = max(count, math.ceil(extent / cost.max_partition_rows), 1)
    if infos := [source.info for source in job.graph_sources]:
        max_bytes = MAX_GRAPH_PARTITION_BYTES
        if is_distributed:
            # Moving blocks to one worker saves transfers only if they are smaller than a result.
            max_bytes = min(max_bytes, max(memory.result, 2**16))
        count = max(count, math.ceil(extent * max(info.row_bytes for info in infos) / max_bytes))
        if not all(info.has_row_counts for info in infos):
            count = max(count, math.ceil(seconds))
        # Blocks may share upstream tasks, which separate rounds would compute again.
        round_size = sys.maxsize
    if count > 1:
        count = worker_count * math.ceil(count / worker_count)
    return Partitioning(sizing, count, round_size)


def estimate_job_seconds(job: Job, flops_per_row: float) -> float:
    """The approximate time of one pass on one core."""
    return sum(
        _count_covered_rows(each) * _estimate_row_seconds(each.source.info, flops_per_row)
        for each in job.inputs
    )


def _partition_stream(stream: Iterator[InputSlice], max_rows: float) -> Iterator[Partition]:
    """Each partition must be consumed before the next: a producer may reuse its buffer."""
    consumed_rows = 0

    def take_slices(pending: list[InputSlice]) -> Iterator[InputSlice]:
        nonlocal consumed_rows
        limit = consumed_rows + max_rows
        while pending:
            consumed_rows += pending[0].rows.count
            # Popped, so that this frame does not keep the batch alive.
            yield pending.pop()
            if consumed_rows < limit:
                pending.extend(islice(stream, 1))

    while first := list(islice(stream, 1)):
        yield Partition(take_slices(first), consumed_rows, None)


def _find_stop(info: SourceInfo, start: int, target_rows: int) -> int:
    """The end of a slice of about ``target_rows`` rows, such that no chunk is read twice."""
    target, chunks = start + max(1, target_rows if info.has_row_counts else 1), info.chunks
    if not info.is_chunked:
        return target
    return max(chunks.find_nearest_offset(target), chunks.get_offset(chunks.find_chunk(start) + 1))


def _find_row_ranges(job_input: JobInput) -> list[tuple[int, int]]:
    """The input's runs of rows, joined where they share a chunk."""
    ranges: list[tuple[int, int]] = []
    find_chunk = job_input.source.info.chunks.find_chunk
    for start, stop, _ in job_input.rows.runs:
        if ranges and find_chunk(ranges[-1][1] - 1) == find_chunk(start):
            start = ranges.pop()[0]
        ranges.append((start, stop))
    return ranges


def _count_covered_rows(job_input: JobInput) -> int:
    return sum(stop - start for start, stop in _find_row_ranges(job_input))


def _estimate_row_seconds(info: SourceInfo, flops_per_row: float) -> float:
    if not info.has_row_counts:
        return 1.0
    overhead = info.cost.seconds_per_chunk / max(1, info.max_batch_rows)
    return overhead + info.row_bytes / _BYTES_PER_SECOND + flops_per_row / FLOPS_PER_SECOND
