"""Checkpoint files: opening one, and checking that it belongs to the job."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from streampca.array_types import Array
from streampca.errors import StreamPCAError
from streampca.execution.planning.job import Job
from streampca.execution.provenance.versions import attach_versions
from streampca.execution.verification import check_entry
from streampca.filesystem.location import Location
from streampca.filesystem.locks import lock_file
from streampca.formatting import format_list
from streampca.options import Options
from streampca.persistence.state_file import StateFile, StateKind, read_state, write_state
from streampca.schema.features import Features
from streampca.schema.manifest import SourceManifest
from streampca.sources.output_guard import check_output
from streampca.stats.moments import Moments
from streampca.stats.settings import Settings


class Checkpoint:
    """``parameters`` identify the job beyond its sources. A resumed job must have the same."""

    def __init__(
        self, location: Location, kind: StateKind, parameters: dict[str, Any], options: Options
    ) -> None:
        self._options = options
        self.location, self._kind, self._parameters = location, kind, parameters
        self.saved = read_state(location) if location.exists() else None
        if self.saved and (self.saved.kind != kind or "checkpoint" not in self.saved.details):
            raise self.create_mismatch_error(
                "is a saved state, but not a checkpoint of this kind of job"
            )

    def create_mismatch_error(self, difference: str) -> StreamPCAError:
        return StreamPCAError(
            f"checkpoint={self.location.label!r} {difference}. Pass another checkpoint path, or "
            "delete the file."
        )

    def check_parameters(self) -> None:
        if self.saved:
            self._check_equal(self.saved.details["checkpoint"], self._parameters)

    def check_settings(self, settings: Settings) -> None:
        if self.saved:
            self._check_equal(asdict(self.saved.moments.settings), asdict(settings))

    def resume_job(self, job: Job) -> tuple[Job, SourceManifest]:
        """The part of ``job`` that remains, and the manifest of the part that is done.

        If finished rows may have changed, ``saved`` becomes None and the whole job remains.
        """
        if self.saved is None:
            return job, SourceManifest()
        moments = self.saved.moments
        self._check_sources(moments.manifest, job)
        self.check_parameters()
        if self._kind == "moments":
            self.check_settings(job.settings)
            self._check_equal(describe_columns(moments.features), describe_columns(job.features))
        job, entries, inputs, stale_labels = attach_versions(job, self._options), [], [], []
        for job_input, entry in zip(job.inputs, moments.manifest, strict=True):
            if not entry.requested_rows.equals(job_input.requested_rows):
                raise self.create_mismatch_error(
                    f"was made from {entry.requested_rows} of {job_input.source.info.label}, not "
                    f"{job_input.requested_rows}"
                )
            checked, stale_rows, cause = check_entry(entry, job_input, job.settings.absent)
            if cause:
                raise self.create_mismatch_error(f"does not match the data: {cause}")
            if stale_rows:
                stale_labels.append(job_input.source.info.label)
            entries.append(checked)
            inputs.append(replace(job_input, rows=job_input.rows - entry.processed_rows))
        if stale_labels:
            logging.getLogger("streampca").warning(
                "%s may have changed since checkpoint=%r was saved, so the job starts again.",
                format_list(stale_labels, 3),
                self.location.label,
            )
            self.saved = None
            return job, SourceManifest()
        return replace(job, inputs=inputs), moments.manifest.with_entries(entries)

    def save(
        self, moments: Moments, arrays: Mapping[str, Array] | None = None, **details: Any
    ) -> None:
        details = {"checkpoint": self._parameters, **details}
        write_state(StateFile(self._kind, moments, details, dict(arrays or {})), self.location)

    def remove(self) -> None:
        if self.location.exists():
            self.location.fs.rm_file(self.location.resolve_links().path)

    def _check_equal(self, saved: dict[str, Any], current: dict[str, Any]) -> None:
        def format_value(value: object) -> str:
            return f"[{format_list(value)}]" if isinstance(value, list) else repr(value)

        for name in current | saved:
            if (old := saved.get(name)) != (new := current.get(name)):
                raise self.create_mismatch_error(
                    f"was made with {name}={format_value(old)}, not {format_value(new)}"
                )

    def _check_sources(self, manifest: SourceManifest, job: Job) -> None:
        infos = [job_input.source.info for job_input in job.inputs]
        saved, current = [entry.location for entry in manifest], [info.location for info in infos]
        if saved != current:
            common = {*saved} & {*current}
            old, new = (
                format_list([path for path in paths if path not in common] or paths, 3)
                for paths in (saved, current)
            )
            raise self.create_mismatch_error(f"was made from {old}, not {new}")
        for entry, info in zip(manifest, infos, strict=True):
            if entry.column_count != info.schema.column_count:
                raise self.create_mismatch_error(
                    f"has n_features={entry.column_count}, but {info.label!r} has "
                    f"{info.schema.column_count}"
                )


def describe_columns(features: Features) -> dict[str, Any]:
    selected = features.names or features.positions
    return {"columns": "all" if selected is None else list(selected)}


@contextmanager
def open_checkpoint(
    job: Job, options: Options, kind: StateKind, **parameters: Any
) -> Iterator[Checkpoint | None]:
    """The job's checkpoint, if it has one. A second run that names it waits for this one."""
    if options.checkpoint is None:
        yield None
        return
    job.check_persistent("A checkpoint")
    location = Location.parse(options.checkpoint, options.storage_options)
    check_output(location, job.list_locations())
    with lock_file(location):
        yield Checkpoint(location, kind, parameters, options)
