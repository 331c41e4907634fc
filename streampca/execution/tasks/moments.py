"""Running the scatter statistic, and converting between its pass state and `Moments`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from streampca.errors import BudgetError, InvalidValueError, StreamPCAError
from streampca.execution.checkpoint import Checkpoint, open_checkpoint
from streampca.execution.executors.base import Executor
from streampca.execution.executors.selection import open_executor
from streampca.execution.passes import PassState, run_pass
from streampca.execution.planning.job import Job
from streampca.execution.planning.roundoff import RoundoffTracker
from streampca.execution.planning.selection import suggest_csv_options
from streampca.execution.provenance.versions import attach_versions, regroup_versions
from streampca.execution.reader import PartitionReader
from streampca.execution.tasks.accumulate import AccumulateTask, iterate_weighted_rows
from streampca.execution.tasks.segmented import SegmentedTask, SegmentState, choose_boundaries
from streampca.options import Options
from streampca.schema.manifest import SourceManifest
from streampca.stats.base_moments import list_segments
from streampca.stats.merge_tree import merge_sequence
from streampca.stats.moments import Moments
from streampca.stats.moments_reducer import MomentsReducer
from streampca.stats.scatter.missing_values import merge_with_missing_values
from streampca.stats.scatter.state import ScatterState
from streampca.stats.scatter.statistic import ScatterStatistic
from streampca.stats.segments import (
    MAX_SEGMENT_BYTES,
    compact_segments,
    estimate_segment_bytes,
    get_max_segments,
)


def create_scatter_task(
    job: Job, device: object = None, post_pass_bytes: int = 0, diagonal: bool = False
) -> AccumulateTask[ScatterState]:
    statistic = ScatterStatistic(job.settings, diagonal, device)
    return AccumulateTask(statistic, job.features.count, post_pass_bytes)


def accumulate_job(job: Job, options: Options, post_pass_bytes: int = 0) -> Moments:
    """The job's moments. The caller needs ``post_pass_bytes`` once they are computed."""
    part = job.part and f"{job.part[0]}/{job.part[1]}"
    with open_checkpoint(job, options, "moments", part=part) as checkpoint:
        return compute_moments(job, options, checkpoint, post_pass_bytes)


def compute_moments(
    job: Job,
    options: Options,
    checkpoint: Checkpoint | None,
    post_pass_bytes: int = 0,
    diagonal: bool = False,
    task: AccumulateTask[ScatterState] | None = None,
) -> Moments:
    """Resume from ``checkpoint``, and refuse a result that has no rows or no columns."""
    if not (job.stream or any(job_input.requested_rows for job_input in job.inputs)):
        selected = "" if options.rows is None else " selected"
        advice = "" if selected else suggest_csv_options(job.list_locations())
        raise StreamPCAError(f"There are no rows{selected} in {job.label}. {advice}".rstrip())
    start = Moments()
    if checkpoint:
        job, manifest = checkpoint.resume_job(job)
    if checkpoint and checkpoint.saved:
        start = replace(checkpoint.saved.moments, manifest=manifest)
    save = checkpoint.save if checkpoint else None
    moments = extend_moments(start, job, options, save, post_pass_bytes, diagonal, task=task)
    if not (moments.count or job.part):
        cause = f": all {moments.dropped:,} were dropped" if moments.dropped else ""
        raise StreamPCAError(f"There are no rows in {job.label}{cause}.")
    if moments.weight and moments.masked.all() and not job.part:
        drops_columns = job.settings.missing == "drop_columns"
        cause = "has a missing value" if drops_columns else "is NaN in every row"
        raise StreamPCAError(f"No column is left: every column of {job.label} {cause}.")
    return moments


def extend_moments(
    start: Moments,
    job: Job,
    options: Options,
    save: Callable[[Moments], None] | None = None,
    post_pass_bytes: int = 0,
    diagonal: bool = False,
    is_segmented: bool = True,
    task: AccumulateTask[ScatterState] | None = None,
) -> Moments:
    """``start`` with the job's rows added. ``save`` receives the moments so far at intervals."""
    task = task or create_scatter_task(job, options.device, post_pass_bytes, diagonal)
    initial = start.scatter_state.with_missing_policy(job.settings.missing)
    manifest = start.manifest
    if start.count and not len(manifest):
        manifest = manifest.with_memory_rows()
    start = replace(start, scatter_state=initial, settings=job.settings, manifest=manifest)
    tracker = RoundoffTracker(start.unit_roundoff, job)
    job, annotate = attach_versions(tracker.job, options), tracker.annotate_moments
    ordered = _OrderedTask(task, start, job) if job.settings.is_order_dependent else None

    def to_moments(state: PassState[Any]) -> Moments:
        assert state.manifest is not None
        manifest = regroup_versions(state.manifest, job, ())
        if ordered:
            dropped = ordered.snapshot.dropped + state.skipped_count
            return annotate(replace(ordered.snapshot, manifest=manifest, dropped=dropped))
        result = state.result or ScatterState.create_zero(job.features.count, 0, diagonal)
        seen_count = start.count + start.dropped + state.read_count + state.skipped_count
        dropped = seen_count - result.count
        return annotate(Moments(result, job.features, job.settings, manifest, dropped))

    save_state = None if save is None else lambda state: save(to_moments(state))
    with open_executor(job, options, is_sequential=ordered is not None) as executor:
        is_segmented &= not diagonal
        if is_segmented and (
            moments := _extend_segments(annotate(start), job, task, executor, save)
        ):
            return moments
        plan = executor.create_plan(job, task)
        if ordered is None:
            first = PassState(initial if start.n_features else None, start.manifest)
            return to_moments(run_pass(plan, task, first, save=save_state))
        empty = PassState[Moments](manifest=start.manifest)
        return to_moments(run_pass(plan, ordered, empty, consume=ordered.commit, save=save_state))


def _extend_segments(
    start: Moments,
    job: Job,
    task: AccumulateTask[ScatterState],
    executor: Executor,
    save: Callable[[Moments], None] | None,
) -> Moments | None:
    """As `extend_moments`. None, before any row is read, if the result is to be one segment."""
    if not (len(start.manifest) or job.inputs[0].version):
        return None
    max_bytes = MAX_SEGMENT_BYTES
    if executor.options.memory is not None:
        max_bytes = min(max_bytes, executor.options.memory // 8)
    max_count = get_max_segments(job.features.count, job.settings, max_bytes)
    if max_count < 2:
        return None
    earlier, earlier_row_count = list_segments(start), start.count + start.dropped
    boundaries = choose_boundaries(job, earlier_row_count, max_count)
    if not (earlier or boundaries):
        return None
    # Compaction holds each earlier segment together with the result of merging it.
    state_count = 2 * len(earlier) + len(boundaries) + 1
    segment_bytes = state_count * estimate_segment_bytes(job.features.count, job.settings)
    segmented = SegmentedTask(task, boundaries, segment_bytes)
    try:
        plan = executor.create_plan(job, segmented)
    except BudgetError:
        return None

    def to_moments(state: PassState[list[SegmentState]]) -> Moments:
        assert state.manifest is not None
        row_count = state.read_count + state.skipped_count
        added = segmented.create_segments(job, state.result or (), state.manifest, row_count)
        manifest = start.manifest + state.manifest
        states = [start.scatter_state] * bool(earlier) + [segment.state for segment in added]
        try:
            states = states or [ScatterState.create_zero(job.features.count)]
            total = merge_sequence(states, merge_with_missing_values)
            segments = compact_segments([*earlier, *added], manifest, max_count)
        except InvalidValueError as error:
            raise job.describe_invalid_value(error) from None
        manifest = regroup_versions(manifest, job, segments)
        dropped = earlier_row_count + row_count - total.count
        moments = Moments(total, job.features, job.settings, manifest, dropped, segments=segments)
        return replace(moments, unit_roundoff=start.unit_roundoff)

    first = PassState[list[SegmentState]](manifest=SourceManifest())
    save_state = None if save is None else lambda state: save(to_moments(state))
    return to_moments(run_pass(plan, segmented, first, save=save_state))


class _OrderedTask:
    """A window or half-life state depends on row order, so its partitions share one reducer.

    It must run sequentially. ``snapshot`` covers whole partitions only, as the manifest does.
    """

    def __init__(self, task: AccumulateTask[ScatterState], start: Moments, job: Job) -> None:
        self.estimate_bytes, self.estimate_cost = task.estimate_bytes, task.estimate_cost
        if not start.n_features:
            start = replace(start, scatter_state=ScatterState.create_zero(job.features.count))
        self._start = self.snapshot = replace(start, features=job.features)
        self._reducer = MomentsReducer.from_moments(self._start)

    def run_partition(self, reader: PartitionReader, /) -> Moments:
        for batch in iterate_weighted_rows(reader):
            self._reducer.add(*batch)
            del batch
        return self._reducer.to_moments(self._start)

    @staticmethod
    def merge_results(left: Moments, right: Moments, scratch: Moments | None, /) -> Moments:
        return right

    def commit(self, snapshot: Moments) -> None:
        self.snapshot = snapshot
