"""`run_pass`, the only loop over a job's rows, and the `PassTask` protocol that it runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from streampca.errors import InvalidValueError, MissingValueError, add_missing_markers
from streampca.execution.executors.base import Plan
from streampca.execution.planning.budget import MemoryEstimate
from streampca.execution.planning.job import InputSlice, Job
from streampca.execution.planning.partitions import Partition
from streampca.execution.progress import ProgressTracker
from streampca.execution.provenance.read_log import ReadLog
from streampca.execution.provenance.versions import attach_versions
from streampca.execution.reader import PartitionReader
from streampca.execution.recording_reader import RecordingReader
from streampca.execution.signals import apply_steps
from streampca.options import AbsentPolicy
from streampca.schema.manifest import SourceManifest
from streampca.stats.merge_tree import Merge, MergeTree, merge_sequence
from streampca.stats.statistic import PassCost


class PassTask[Result](Protocol):
    """The computation of one pass. It is pickled to workers, and Dask may run it twice."""

    def run_partition(self, reader: PartitionReader, /) -> Result:
        """Consume every batch of ``reader``. A repeated call must have the same effect."""

    def merge_results(self, left: Result, right: Result, scratch: Result | None, /) -> Result:
        """Combine adjacent results, associatively. Only ``scratch``, an operand, may be modified.

        Make it a static method if the task holds large arrays, so that merges are not sent them.
        """

    def estimate_bytes(self, job: Job, block_rows: int, /) -> MemoryEstimate:
        """The memory needed, which the planner checks against the budget before reading."""

    def estimate_cost(self, job: Job, /) -> PassCost:
        """The computation for each row, from which the planner sizes the partitions."""


@dataclass(frozen=True)
class PassState[Result]:
    """The outcome of a prefix of a job's rows."""

    # None if there were no rows, or if the results were consumed.
    result: Result | None = None
    # The rows covered. If it is None at the start of a pass, provenance is not recorded.
    manifest: SourceManifest | None = None
    # The rows passed to the task, and those skipped under absent="skip".
    read_count: int = 0
    skipped_count: int = 0


def run_pass[Result](
    plan: Plan,
    task: PassTask[Result],
    start: PassState[Result] | None = None,
    *,
    consume: Callable[[Result], None] | None = None,
    save: Callable[[PassState[Result]], None] | None = None,
) -> PassState[Result]:
    """Run ``task`` on every partition, and merge the results after those of ``start``.

    The merge tree depends only on the plan, so the result does not depend on timing. If
    ``consume`` is given, it receives the results in row order instead. ``save`` receives the state
    at intervals, at the end, and before SIGINT or SIGTERM ends the run.
    """
    start, job, executor = start or PassState(), plan.job, plan.executor
    if start.manifest is not None:
        job = attach_versions(job, executor.options)
    sizing, tracker = (
        plan.partitioning.sizing._replace(job=job),
        ProgressTracker(executor.progress_bar),
    )
    tree, log = MergeTree(task.merge_results, sizing.cost.merge_fan_in), ReadLog()
    if start.result is not None:
        tree.push(start.result)
    read_count, skipped_count = start.read_count, start.skipped_count

    def apply_round(completed: tuple[Sequence[Partition], PartitionOutput[Result]]) -> None:
        nonlocal read_count, skipped_count
        partitions, output = completed
        _check_row_count(job, partitions, output)
        (consume or tree.push)(output.result)
        log.add_records(output.log.records)
        read_count += output.read_count
        skipped_count += output.skipped_count

    def get_state() -> PassState[Result]:
        manifest = None if start.manifest is None else start.manifest + log.build_manifest(job)
        return PassState(tree.get_total(), manifest, read_count, skipped_count)

    run = PartitionRunner(
        task, job.settings.absent, tracker, sizing.block_rows, start.manifest is not None
    )
    merge = partial(merge_outputs, task.merge_results)
    executor.progress_bar.start()
    try:
        rounds = executor.run_rounds(replace(plan.partitioning, sizing=sizing), run, merge, tracker)
        save_state = None if save is None else lambda: save(get_state())
        apply_steps(rounds, apply_round, save_state, executor.options.checkpoint_every)
        return get_state()
    except InvalidValueError as error:
        # Raised by a merge, which finds a column that is missing in only some partitions.
        raise job.describe_invalid_value(error) from None


@dataclass(frozen=True, repr=False)
class PartitionOutput[Result]:
    """A task's result, with what its reader recorded."""

    result: Result
    log: ReadLog
    read_count: int
    skipped_count: int

    def __sizeof__(self) -> int:
        # Dask schedules and spills results by this size.
        from dask.sizeof import sizeof

        return int(sizeof(self.result))


@dataclass(frozen=True, eq=False, repr=False)
class PartitionRunner[Result]:
    """The function that an executor calls for each partition."""

    task: PassTask[Result]
    absent: AbsentPolicy
    tracker: ProgressTracker
    block_rows: int | None = None
    records_provenance: bool = False

    def __call__(self, partition: Partition) -> PartitionOutput[Result]:
        markers: dict[str, tuple[str, ...]] = {}

        def record_markers(input_slice: InputSlice) -> InputSlice:
            if (info := input_slice.source.info).missing_markers:
                markers[info.label] = info.missing_markers
            return input_slice

        # The slices of a stream can be iterated only once, and only as they are read.
        slices = map(record_markers, partition.slices)
        is_stream = isinstance(partition.slices, Iterator)
        partition = partition._replace(slices=slices if is_stream else list(slices))
        reader = (RecordingReader if self.records_provenance else PartitionReader)(
            partition, self.absent, self.tracker, self.block_rows, self.records_provenance
        )
        try:
            result = self.task.run_partition(reader)
        except InvalidValueError as error:
            raise add_missing_markers(reader.describe_invalid_value(error), markers) from None
        except MissingValueError as error:
            raise add_missing_markers(error, markers) from None
        return PartitionOutput(result, reader.log, reader.read_count, reader.skipped_count)


def merge_outputs[Result](
    merge: Merge[Result], outputs: list[PartitionOutput[Result]]
) -> PartitionOutput[Result]:
    return PartitionOutput(
        merge_sequence([output.result for output in outputs], merge),
        ReadLog(output.log for output in outputs),
        sum(output.read_count for output in outputs),
        sum(output.skipped_count for output in outputs),
    )


def _check_row_count[Result](
    job: Job, partitions: Sequence[Partition], output: PartitionOutput[Result]
) -> None:
    """Guards against a source or a task that loses or repeats rows."""
    if job.row_count is None:
        return
    planned = sum(partition.row_count or 0 for partition in partitions)
    if (actual := output.read_count + output.skipped_count) != planned:
        raise RuntimeError(f"Planned {planned} rows of {job.label} but read {actual}.")
