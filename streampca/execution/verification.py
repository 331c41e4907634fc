"""Checking a manifest entry against its source: by tokens, then checksums, then sampled rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from streampca.execution.planning.job import JobInput
from streampca.execution.planning.partitions import Partition
from streampca.execution.progress import ProgressTracker
from streampca.execution.provenance.fingerprint import find_changed_fingerprint
from streampca.execution.recording_reader import RecordingReader
from streampca.options import AbsentPolicy
from streampca.schema.manifest import ManifestEntry, RowVersion
from streampca.schema.row_hashes import CHECKSUM_MODULUS
from streampca.schema.row_set import RowSet
from streampca.sources.base import SourceInfo
from streampca.sources.capabilities import WriteState, with_write_state
from streampca.sources.version_tokens import UNLISTED, SourceVersion

_NO_ROWS = RowSet()


class EntryCheck(NamedTuple):
    """``entry`` has the current tokens, which hold for ``stale_rows`` only once they are read."""

    entry: ManifestEntry
    # The rows that may have changed.
    stale_rows: RowSet = _NO_ROWS
    # A clause that describes a change that is certain.
    cause: str | None = None


def has_revised_rows(entry: ManifestEntry, info: SourceInfo) -> bool:
    """Whether rows from format version 1 may now be decoded to other values."""
    return info.has_revised_decoding and any(each.token is None for each in entry.versions)


def describe_revision(info: SourceInfo) -> str:
    if info.schema.table:
        return f"{info.label} was read by streampca 0.1.0, which skipped its rows of empty fields"
    return (
        f"{info.label} was read by streampca 0.1.0, which ignored its valid range, nodata value, "
        "default fill value or per-column scale"
    )


def list_write_states(absent: AbsentPolicy) -> tuple[WriteState, ...]:
    """The ways in which processed rows may have been read, each of which skips other rows."""
    return ("committed", "appended", "unknown") if absent == "skip" else ("committed",)


def select_processed_rows(
    job_input: JobInput, rows: RowSet, write_state: WriteState | None
) -> JobInput:
    """The input that reads ``rows`` again. None keeps the source's own write state."""
    source = with_write_state(job_input.source, write_state) if write_state else job_input.source
    return replace(job_input, source=source, rows=rows, fill_data_columns=None)


def check_entry(
    entry: ManifestEntry,
    job_input: JobInput,
    absent: AbsentPolicy,
    *,
    verify: bool = False,
    is_moved: bool = False,
    needs_checksums: bool = False,
) -> EntryCheck:
    """Compare ``entry`` with the listing of ``job_input``. Rows with unchanged tokens are not read.

    ``verify`` trusts no token. ``needs_checksums`` says that the state has no other means to
    compare rows, so rows from format version 1 are read for their checksums.
    """
    info, listing = job_input.source.info, job_input.version or SourceVersion()
    if info.schema.column_count != entry.column_count:
        cause = f"{info.label} has {info.schema.column_count} columns, not {entry.column_count}"
        return EntryCheck(entry, entry.processed_rows, cause)
    changed = [
        version
        for version in entry.versions
        if verify or version.token == UNLISTED or version.token != listing.get_token(version.rows)
    ]
    if not changed and info.row_count == entry.row_count:
        return EntryCheck(entry)
    stale_rows = entry.processed_rows.clip(info.row_count, entry.processed_rows.stop)
    if stale_rows:
        for version in changed:
            stale_rows |= version.rows
        cause = f"{info.label} has shrunk to {info.row_count:,} rows, from {entry.processed_rows}"
        return EntryCheck(entry, stale_rows, cause)

    is_revised = has_revised_rows(entry, info)
    has_grown = listing.is_appendable and info.row_count > entry.row_count and not is_moved
    columns = None if job_input.columns is None else tuple(job_input.columns.tolist())
    # With other columns, a checksum differs even if the rows do not, so moments are preferred.
    has_checksums = needs_checksums or columns == entry.columns
    reader = _ChecksumReader(entry, job_input, absent) if has_checksums else None
    versions = [version for version in entry.versions if version not in changed]
    sampled_rows, differing_rows = RowSet(), RowSet()
    for rows, saved_token, checksum in changed:
        token = listing.get_token(rows)
        if saved_token is None and is_revised and not needs_checksums:
            stale_rows |= rows
        elif not verify and (saved_token is None or has_grown or saved_token == token):
            sampled_rows |= rows
        elif reader is None or checksum is None:
            stale_rows, checksum = stale_rows | rows, None
        elif all(
            reader.read_checksum(rows, each) != checksum for each in list_write_states(absent)
        ):
            differing_rows |= rows
        if reader and checksum is None and (saved_token is None or not has_grown):
            versions += reader.add_checksums(rows, needs_checksums and saved_token is None)
        else:
            versions.append(RowVersion(rows, token, checksum))
    # A writer may have truncated rows that were never processed.
    requested_rows = entry.requested_rows.clip(0, info.row_count)
    checked = replace(
        entry, row_count=info.row_count, requested_rows=requested_rows, versions=tuple(versions)
    )
    if (sampled_rows or stale_rows) and (
        fingerprint := find_changed_fingerprint(entry, job_input.source)
    ):
        cause = f"its rows {fingerprint.start}:{fingerprint.stop} have changed"
        stale_rows |= sampled_rows | RowSet.from_bounds(fingerprint.start, fingerprint.stop)
    elif differing_rows:
        cause = f"some of its {differing_rows} have changed"
    else:
        return EntryCheck(checked, stale_rows)
    cause = describe_revision(info) if is_revised else f"{info.label} has been rewritten: {cause}"
    return EntryCheck(checked, stale_rows | differing_rows, cause)


class _ChecksumReader(NamedTuple):
    entry: ManifestEntry
    job_input: JobInput
    absent: AbsentPolicy

    def read_checksum(self, rows: RowSet, write_state: WriteState = "committed") -> int:
        job_input = select_processed_rows(self.job_input, rows, write_state)
        input_slice = job_input.slice_rows(rows.start, rows.stop)._replace(
            preprocessing=None, checksum_start=0, tail_start=0
        )
        reader = RecordingReader(Partition([input_slice], 0, None), self.absent, ProgressTracker())
        for batch in reader:
            del batch
        checksum = sum(record.tail_checksum for record in reader.log.records.values())
        return checksum % CHECKSUM_MODULUS

    def add_checksums(self, rows: RowSet, includes_body: bool) -> Iterator[RowVersion]:
        """The current versions of ``rows``, with a checksum of those that an append rewrites."""
        listing = self.job_input.version or SourceVersion()
        tail_start = listing.get_tail_start(self.entry.processed_rows.stop)
        parts = (rows.clip(0, tail_start), includes_body), (rows.clip(tail_start, rows.stop), True)
        for part, has_checksum in parts:
            if part:
                checksum = self.read_checksum(part) if has_checksum else None
                yield RowVersion(part, listing.get_token(part), checksum)
