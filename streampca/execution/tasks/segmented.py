"""Accumulating a job into several segments in one pass, whatever its partitions are."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple

from streampca.execution.planning.budget import MemoryEstimate
from streampca.execution.planning.job import Job
from streampca.execution.provenance.versions import is_chunked_version
from streampca.execution.reader import PartitionReader, RowBatch
from streampca.execution.tasks.accumulate import AccumulateTask, iterate_weighted_rows
from streampca.schema.manifest import SourceManifest
from streampca.schema.row_set import RowSet
from streampca.stats.scatter.missing_values import merge_with_missing_values
from streampca.stats.scatter.state import ScatterState
from streampca.stats.segments import MIN_SEGMENT_FRACTION, Segment
from streampca.stats.statistic import PassCost, UpdateContext

# A segment's own cost is small beside reading this many files or chunks, or this many bytes.
_MIN_READS, _MIN_BYTES = 4, 2**24

# The input index and the row at which a segment starts.
type Boundary = tuple[int, int]


class SegmentState(NamedTuple):
    segment_index: int
    state: ScatterState
    # Whether another result refers to the state, so that a merge must not overwrite it.
    is_shared: bool = False


def choose_boundaries(job: Job, earlier_row_count: int, max_count: int) -> list[Boundary]:
    """Start a segment at the last half of the rows, the last quarter and so on.

    Only rows that have separate version tokens are separated.
    """
    if max_count < 2 or not all(each.version for each in job.inputs):
        return []
    offsets = [0, *accumulate(each.rows.count for each in job.inputs)]
    read_count = sum(
        -(-each.rows.count // each.source.info.chunks.max_size)
        if is_chunked_version(each.version)
        else bool(each.rows)
        for each in job.inputs
    )
    total, row_bytes = offsets[-1], max(1, job.inputs[0].source.info.row_bytes)
    min_rows = max(
        2 * job.features.count,
        MIN_SEGMENT_FRACTION * (earlier_row_count + total),
        min(_MIN_READS * total / max(1, read_count), _MIN_BYTES / row_bytes),
    )
    # With few segments, the recent ones matter most.
    sizes = [total >> shift for shift in range(1, 8) if total / 2**shift >= min_rows]
    boundaries = set()
    for size in sizes[1 - max_count :]:
        index = bisect_right(offsets, total - size) - 1
        job_input, row = job.inputs[index], 0
        if is_chunked_version(job_input.version):
            rows, chunks = job_input.rows, job_input.source.info.chunks
            extent = (total - size - offsets[index]) * (rows.stop - rows.start) // rows.count
            row = chunks.get_offset(chunks.find_chunk(rows.start + extent))
        if offsets[index] or row > job_input.rows.start:
            boundaries.add((index, row))
    return sorted(boundaries)


@dataclass(frozen=True, eq=False, repr=False)
class SegmentedTask:
    """Its result has the state of each segment that the rows touch, in order."""

    task: AccumulateTask[ScatterState]
    boundaries: Sequence[Boundary]
    # The memory of all segments, including those of earlier passes.
    segment_bytes: int

    def run_partition(self, reader: PartitionReader, /) -> list[SegmentState]:
        def find_segment(batch: RowBatch) -> int:
            input_slice, start, _ = batch.position
            return bisect_right(self.boundaries, (input_slice.input_index, start))

        statistic = self.task.statistic
        context = UpdateContext(reader.block_rows, reader.check_cancelled)
        empty = statistic.create_state(self.task.feature_count)
        return [
            SegmentState(index, statistic.update_state(empty, iterate_weighted_rows(rows), context))
            for index, rows in groupby(reader, find_segment)
        ]

    @staticmethod
    def merge_results(
        left: list[SegmentState], right: list[SegmentState], scratch: list[SegmentState] | None, /
    ) -> list[SegmentState]:
        left, right = (
            side if side is scratch else [each._replace(is_shared=True) for each in side]
            for side in (left, right)
        )
        if not (left and right and left[-1].segment_index == right[0].segment_index):
            return left + right
        owned = next((each.state for each in (left[-1], right[0]) if not each.is_shared), None)
        state = merge_with_missing_values(left[-1].state, right[0].state, owned)
        return [*left[:-1], SegmentState(right[0].segment_index, state), *right[1:]]

    def estimate_cost(self, job: Job, /) -> PassCost:
        return self.task.estimate_cost(job)

    def estimate_bytes(self, job: Job, block_rows: int, /) -> MemoryEstimate:
        estimate = self.task.estimate_bytes(job, block_rows)
        return replace(
            estimate,
            driver=estimate.driver + self.segment_bytes,
            post_pass=estimate.post_pass + self.segment_bytes,
        )

    def create_segments(
        self, job: Job, states: Sequence[SegmentState], manifest: SourceManifest, row_count: int
    ) -> list[Segment]:
        """``manifest`` has the stored rows among the ``row_count`` rows that ``states`` cover."""
        rows_by_segment: list[dict[str, RowSet]] = [{} for _ in range(len(self.boundaries) + 1)]
        for index, job_input in enumerate(job.inputs):
            entry = manifest.get(job_input.source.info.location)
            rows = entry.processed_rows if entry else RowSet()
            while entry and rows:
                segment_index = bisect_right(self.boundaries, (index, rows.start))
                stops = (row for other, row in self.boundaries[segment_index:] if other == index)
                stop = next(stops, rows.stop)
                rows_by_segment[segment_index][entry.location] = rows.clip(0, stop)
                rows = rows.clip(stop, rows.stop)
        segments = []
        for segment_index, state, _ in states:
            segment_rows = rows_by_segment[segment_index]
            count = sum(rows.count for rows in segment_rows.values())
            if count := count if self.boundaries else row_count:
                segments.append(Segment(state, segment_rows, count))
        return segments
