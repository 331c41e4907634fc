"""Cursors, which select each row of growing sources once, by the same rules as an update."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.errors import StreamPCAError
from streampca.execution.planning.job import Job, JobInput
from streampca.execution.planning.opening import open_aligned_job
from streampca.execution.provenance.versions import attach_versions
from streampca.filesystem.location import Location
from streampca.incremental.changes import reconcile_state
from streampca.incremental.followed import UpdateSources
from streampca.incremental.new_rows import add_new_rows
from streampca.options import Options
from streampca.persistence.shared_state import ConflictError, SharedState
from streampca.persistence.state_file import StateFile
from streampca.schema.features import Features
from streampca.schema.manifest import SourceManifest
from streampca.schema.row_set import RowSet
from streampca.sources.output_guard import check_not_input, check_output
from streampca.stats.moments import Moments
from streampca.stats.preprocessing import PreprocessingPipeline
from streampca.stats.settings import Settings


@contextmanager
def open_cursor_job(
    location: Location, source: Any, state: Moments, options: Options
) -> Iterator[tuple[Job, list[str]]]:
    """Yield a job for the rows after the cursor, and messages about deferred rows.

    The job has the settings of ``state``. The cursor is locked during the ``with`` block, and
    advances only if the block raises no exception.
    """
    check_output(location, ())
    deferred: list[str] = []
    job = open_aligned_job(source, options, state, unfinished=deferred)
    job.check_persistent("A cursor")
    check_not_input(location, job.list_locations() + state.manifest.list_locations())
    with SharedState(location) as file:
        if file.state and file.state.kind != "cursor":
            raise StreamPCAError(
                f"since={location.label!r} is a state file of kind {file.state.kind!r}, not a "
                "cursor. Pass another path."
            )
        if not job.inputs:
            yield job, deferred
            return
        saved_manifest = file.state.moments.manifest if file.state else SourceManifest()
        sources = UpdateSources(_create_validation_job(job, options), options)
        verified = reconcile_state(
            Moments(manifest=saved_manifest), sources, location.label, is_cursor=True
        )
        before = verified.moments.manifest
        progress = add_new_rows(Moments(manifest=before), sources.job, options)
        after = progress.moments.manifest
        inputs = [
            _select_added_rows(job_input, before, after, job.settings) for job_input in job.inputs
        ]
        yield replace(job, inputs=inputs), deferred + progress.deferred
        if verified.is_changed or progress.new_row_count:
            try:
                file.replace(StateFile("cursor", Moments(manifest=after)))
            except ConflictError:
                raise StreamPCAError(
                    f"A concurrent run advanced the cursor since={location.label!r}, and may have "
                    "scored the same rows. Run one process per cursor at a time."
                ) from None


def _create_validation_job(job: Job, options: Options) -> Job:
    """The job of a one-column state, which checks whole rows without the cost of their products."""
    first_column = PreprocessingPipeline((), np.zeros(1, np.intp))
    inputs = [replace(job_input, preprocessing=first_column) for job_input in job.inputs]
    settings = Settings(absent=job.settings.absent, missing="drop_columns")
    validation_job = Job(inputs, Features.from_count(1), settings)
    return attach_versions(validation_job, options, lists_all_rows=True, records_checksums=True)


def _select_added_rows(
    job_input: JobInput, before: SourceManifest, after: SourceManifest, settings: Settings
) -> JobInput:
    old_entry, new_entry = (
        manifest.get(job_input.source.info.location) for manifest in (before, after)
    )
    if new_entry is None:
        return replace(job_input, rows=RowSet())
    rows = (
        new_entry.processed_rows - old_entry.processed_rows
        if old_entry
        else new_entry.processed_rows
    )
    return replace(
        job_input,
        rows=rows,
        fill_data_columns=new_entry.fill_data_columns if settings.absent == "skip" else None,
    )
