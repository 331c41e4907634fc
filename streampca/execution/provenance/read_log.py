"""The log of what a pass has read, from which its manifest can be built after any round."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from streampca.execution.planning.job import Job, JobInput
from streampca.schema.manifest import (
    ManifestEntry,
    RowFingerprint,
    RowVersion,
    SourceManifest,
    select_fingerprints,
)
from streampca.schema.row_hashes import CHECKSUM_MODULUS, MemoryFingerprint
from streampca.schema.row_set import RowSet
from streampca.schema.times import TimeSteps, concatenate_times
from streampca.sources.base import SourceInfo


@dataclass(frozen=True)
class ReadRecord:
    """The provenance of some rows of one input."""

    # The end of the rows that were read.
    stop: int = 0
    fingerprints: tuple[RowFingerprint, ...] = ()
    fill_data_columns: frozenset[int] = frozenset()
    # The checksums of the rows before the input's `tail_start`, and from it on.
    body_checksum: int = 0
    tail_checksum: int = 0
    memory_fingerprint: MemoryFingerprint | None = None

    def merge(self, other: ReadRecord) -> ReadRecord:
        return ReadRecord(
            max(self.stop, other.stop),
            select_fingerprints(self.fingerprints + other.fingerprints),
            self.fill_data_columns | other.fill_data_columns,
            (self.body_checksum + other.body_checksum) % CHECKSUM_MODULUS,
            (self.tail_checksum + other.tail_checksum) % CHECKSUM_MODULUS,
            self.memory_fingerprint or other.memory_fingerprint,
        )


class ReadLog:
    """The `ReadRecord` of each input so far, by input index."""

    def __init__(self, logs: Iterable[ReadLog] = ()) -> None:
        self._records: dict[int, ReadRecord] = {}
        for log in logs:
            self.add_records(log.records)

    @property
    def records(self) -> Mapping[int, ReadRecord]:
        return self._records

    def add_records(self, records: Mapping[int, ReadRecord]) -> None:
        for index, record in records.items():
            previous = self._records.get(index)
            self._records[index] = previous.merge(record) if previous else record

    def build_manifest(self, job: Job) -> SourceManifest:
        """Rounds finish in order, so the rows read are a prefix of each input's rows."""
        stored = [each for each in job.inputs if each.source.info.location]
        fingerprints = (record.memory_fingerprint for record in self._records.values())
        return SourceManifest(
            (self._build_entry(each, job.part) for each in stored),
            tuple(filter(None, fingerprints)),
            has_memory_rows=len(stored) < len(job.inputs),
            dependencies=job.dependencies,
            memory_times=concatenate_times(job.stream_times or _iterate_memory_times(job)),
        )

    def _build_entry(self, job_input: JobInput, part: tuple[int, int] | None) -> ManifestEntry:
        info, columns = job_input.source.info, job_input.columns
        record = self._records.get(job_input.input_index) or ReadRecord()
        processed_rows = job_input.rows.clip(0, record.stop)
        return ManifestEntry(
            str(info.location),
            info.row_count,
            info.schema.column_count,
            None if columns is None else tuple(columns.tolist()),
            job_input.requested_rows,
            processed_rows,
            record.fingerprints,
            record.fill_data_columns,
            frozenset([part] if part else []),
            _build_versions(job_input, processed_rows, record),
            find_link_path(info),
            times=info.load_times(),
        )


def _iterate_memory_times(job: Job) -> Iterator[TimeSteps]:
    for job_input in job.inputs:
        info = job_input.source.info
        if not info.location and (times := info.load_times()):
            yield times.take(job_input.rows)


def find_link_path(info: SourceInfo) -> str | None:
    """The path of a local source as it was spelled, if that leads through a symbolic link."""
    location = str(info.location).replace("::", "/").rstrip("/")
    if not location.startswith("/") or "://" in info.label:
        return None
    path = os.path.abspath(os.path.expanduser(info.label))
    return path if path != location and os.path.realpath(path) == location else None


def _build_versions(
    job_input: JobInput, rows: RowSet, record: ReadRecord
) -> tuple[RowVersion, ...]:
    if not (rows and job_input.version):
        return ()
    tail_start = job_input.tail_start
    parts = (
        (rows.clip(0, tail_start), record.body_checksum if job_input.records_checksums else None),
        (rows.clip(tail_start, rows.stop), record.tail_checksum),
    )
    get_token = job_input.version.get_token
    return tuple(RowVersion(part, get_token(part), checksum) for part, checksum in parts if part)
