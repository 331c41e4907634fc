"""Mapping each row of a job to a row of scores, which are streamed to a writer."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streampca.errors import StreamPCAError
from streampca.execution.checkpoint import Checkpoint, open_checkpoint
from streampca.execution.executors.selection import open_executor
from streampca.execution.passes import PassState, run_pass
from streampca.execution.planning.budget import MemoryBudget
from streampca.execution.planning.job import Job
from streampca.execution.planning.opening import get_kept_columns
from streampca.execution.provenance.read_log import ReadLog
from streampca.execution.reader import PartitionReader, read_kept_tables
from streampca.execution.tasks.transform import RowMap, TransformTask
from streampca.filesystem.atomic import translate_write_errors
from streampca.filesystem.location import Location, are_nested
from streampca.filesystem.temporary import hold_lease, remove_stale_files
from streampca.options import Options
from streampca.schema.manifest import SourceManifest
from streampca.sources.output_guard import check_not_input, check_output
from streampca.stats.moments import Moments
from streampca.writers.base import Fragment, InputScores, OutputLayout, ScoreWriter


class ScoreOutput(NamedTuple):
    """``inputs`` and ``overwrite`` are as for `check_output`."""

    location: Location
    inputs: list[str]
    overwrite: bool


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WriteScoresTask(TransformTask):
    """If it runs twice, it writes the same bytes to the same location."""

    writer: ScoreWriter
    # The number of rows that an earlier run has written.
    row_offset: int

    def run_partition(self, reader: PartitionReader, /) -> list[Fragment]:
        inputs = (
            InputScores(
                input_slice.input_index,
                self.iterate_scores(reader.read_slice(input_slice)),
                read_kept_tables(input_slice) if input_slice.kept_columns else None,
            )
            for input_slice in reader.partition.slices
        )
        return self.writer.write_partition(self.row_offset + reader.partition.first_row, inputs)


def transform_to_file(
    job: Job,
    row_map: RowMap,
    dtype: np.dtype[Any],
    options: Options,
    *,
    output: ScoreOutput,
    model_digest: str,
    open_writer: Callable[[OutputLayout], ScoreWriter],
) -> None:
    """``model_digest`` identifies ``row_map``, so that another model's checkpoint is refused."""
    parameters = {
        "model": model_digest,
        "output": output.location.canonical_name,
        "dtype": str(dtype),
        "absent": job.settings.absent,
        "keep": get_kept_columns(options) or None,
    }
    writer = open_writer(OutputLayout.create(MemoryBudget.from_option(options.memory).limit))
    check_destination = partial(
        check_output, kind="scores", overwrite=output.overwrite, is_directory=writer.is_directory
    )
    check_destination(output.location, output.inputs, members=writer.members)
    if options.checkpoint is not None:
        location = Location.parse(options.checkpoint, options.storage_options)
        check_not_input(location, output.inputs)
        if are_nested(location.canonical_name, output.location.canonical_name):
            raise StreamPCAError(
                f"checkpoint={location.label!r} overlaps "
                f"out={output.location.label!r}. Pass another checkpoint path."
            )
    with open_checkpoint(job, options, "scores", **parameters) as checkpoint, ExitStack() as stack:
        resumed, manifest = checkpoint and checkpoint.resume_job(job), SourceManifest()
        if checkpoint and checkpoint.saved:
            writer = open_writer(OutputLayout(*checkpoint.saved.details["layout"]))
        with translate_write_errors(writer.output):
            stack.enter_context(hold_lease(writer.output, writer.layout.tag))
        remove_stale_files(writer.output)
        # Without the temporary output, the checkpoint's rows have to be written again.
        if resumed and writer.temporary.exists():
            job, manifest = resumed
        try:
            _write_rows(job, row_map, options, writer, manifest, checkpoint)
            # Another program may have created the output during the pass.
            check_destination(output.location, ())
            writer.commit()
        except BaseException:
            if checkpoint is None:
                writer.discard()
            raise
        if checkpoint:
            checkpoint.remove()


def _write_rows(
    job: Job,
    row_map: RowMap,
    options: Options,
    writer: ScoreWriter,
    manifest: SourceManifest,
    checkpoint: Checkpoint | None,
) -> None:
    row_offset = sum(entry.processed_rows.count for entry in manifest)
    memory_limit = MemoryBudget.from_option(options.memory).limit
    task = WriteScoresTask(
        row_map, writer.dtype, memory_limit, writer=writer, row_offset=row_offset
    )

    def count_written_rows(state: PassState[list[Fragment]]) -> int:
        return row_offset + state.read_count + state.skipped_count

    def save(state: PassState[list[Fragment]]) -> None:
        assert checkpoint is not None
        assert state.manifest is not None
        writer.sync(count_written_rows(state))
        checkpoint.save(Moments(manifest=state.manifest), layout=writer.layout)

    with open_executor(job, options) as executor:
        plan = executor.create_plan(job, task)
        if row_offset:
            writer.resume(row_offset)
        else:
            writer.create(job.row_count)
        start = PassState[list[Fragment]](manifest=manifest if checkpoint else None)
        if checkpoint:
            # Records the name of the temporary output, with an entry for every input.
            save(PassState(manifest=manifest + ReadLog().build_manifest(job)))
        consume = writer.write_fragments
        end = run_pass(plan, task, start, consume=consume, save=save if checkpoint else None)
        writer.finish(count_written_rows(end))
