"""Listing a job's sources before they are read, and recording the tokens of the rows read."""

import operator
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from streampca.execution.planning.job import Job, JobInput
from streampca.filesystem.prefetch import map_prefetched
from streampca.options import Options
from streampca.schema.manifest import RowVersion, SourceManifest
from streampca.schema.row_hashes import CHECKSUM_MODULUS
from streampca.schema.row_set import RowSet
from streampca.sources.base import Source
from streampca.sources.version_tokens import (
    UNLISTED,
    ChunkedVersion,
    SourceVersion,
    list_source_version,
)
from streampca.stats.segments import Segment

_REMOTE_CONCURRENCY = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class _WeightedVersion(SourceVersion):
    """The version of rows whose weights are stored elsewhere, each with its row shift."""

    data: SourceVersion
    weights: Sequence[tuple[SourceVersion, int]]

    def get_token(self, rows: RowSet) -> str:
        tokens = (
            version.get_token(rows.shift(shift).clip(0, sys.maxsize))
            for version, shift in self.weights
        )
        return " ".join([self.data.get_token(rows), *tokens])

    def get_tail_start(self, stop: int) -> int:
        starts = (
            version.get_tail_start(max(0, stop + shift)) - shift for version, shift in self.weights
        )
        return max(0, min(self.data.get_tail_start(stop), *starts))


def attach_versions(
    job: Job, options: Options, *, lists_all_rows: bool = False, records_checksums: bool = False
) -> Job:
    """``job`` with a listing of each stored input that has none yet."""
    unlisted = [each for each in job.inputs if each.source.info.location and not each.version]
    if job.stream or not unlisted:
        return job
    # A state that depends on row order has no segments with which to compare rows.
    records_checksums |= job.settings.is_order_dependent
    weight_versions: dict[int, SourceVersion] = {}

    def list_source(source: Source, rows: RowSet | None = None) -> SourceVersion:
        rows = RowSet.from_bounds(0, source.info.row_count) if rows is None else rows
        return list_source_version(source, rows, options.storage_options)

    def list_input(job_input: JobInput) -> JobInput:
        version = list_source(job_input.source, None if lists_all_rows else job_input.rows)
        weights = []
        for source, _, row_shift in job_input.weights:
            if source.info.location not in (None, job_input.source.info.location):
                if id(source) not in weight_versions:
                    weight_versions[id(source)] = list_source(source)
                weights.append((weight_versions[id(source)], row_shift))
        if weights and version.token != UNLISTED:
            version = _WeightedVersion(
                version.token, version.is_appendable, data=version, weights=weights
            )
        return replace(job_input, version=version, records_checksums=records_checksums)

    is_remote = "://" in str(unlisted[0].source.info.location)
    inputs = list(job.inputs)
    for listed in map_prefetched(list_input, unlisted, _REMOTE_CONCURRENCY if is_remote else 1):
        inputs[listed.input_index] = listed
    return replace(job, inputs=inputs)


def is_chunked_version(version: SourceVersion | None) -> bool:
    """Whether different rows can have different tokens."""
    return isinstance(version, ChunkedVersion | _WeightedVersion)


def regroup_versions(
    manifest: SourceManifest, job: Job, segments: Sequence[Segment]
) -> SourceManifest:
    """Leave one token for each file, and for a store one for each segment and one for its tail."""
    regrouped = []
    for job_input in job.inputs:
        entry, version = manifest.get(job_input.source.info.location), job_input.version
        if entry and version and (len(entry.versions) > 1 or is_chunked_version(version)):
            groups = [s.rows[entry.location] for s in segments if entry.location in s.rows]
            versions = _regroup(
                entry.versions,
                version,
                version.get_tail_start(entry.processed_rows.stop),
                groups if is_chunked_version(version) else [],
                job_input.records_checksums,
            )
            regrouped.append(replace(entry, versions=tuple(versions)))
    return manifest.replace_entries(regrouped)


def _regroup(
    versions: Iterable[RowVersion],
    listing: SourceVersion,
    tail_start: int,
    groups: Sequence[RowSet],
    keeps_checksums: bool,
) -> Iterable[RowVersion]:
    tail, body, other_rows = [], [], RowSet()
    for version in versions:
        if version.token != listing.get_token(version.rows):
            # It was recorded under another listing, which an update has yet to check.
            yield version
        elif version.checksum is not None and version.rows.stop > tail_start:
            tail.append(version)
        elif version.checksum is not None and keeps_checksums:
            body.append(version)
        else:
            other_rows |= version.rows
    for rows in filter(None, [other_rows & group for group in groups] or [other_rows]):
        yield RowVersion(rows, listing.get_token(rows))
    for members in filter(None, [body, tail]):
        rows = reduce(operator.or_, (member.rows for member in members))
        checksum = sum(member.checksum or 0 for member in members) % CHECKSUM_MODULUS
        yield RowVersion(rows, listing.get_token(rows), checksum)
