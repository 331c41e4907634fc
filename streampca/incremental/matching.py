"""Matching the sources of an update with the manifest: unchanged, changed, moved, copied or new."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

import numpy as np

from streampca.errors import StreamPCAError
from streampca.execution.planning.job import JobInput
from streampca.execution.provenance.fingerprint import FingerprintIndex, PartialMatchIndex
from streampca.execution.verification import EntryCheck, check_entry
from streampca.incremental.followed import UpdateSources
from streampca.incremental.removals import RemovalFinder
from streampca.schema.manifest import ManifestEntry, SourceManifest
from streampca.schema.row_hashes import MemoryFingerprint, count_sample_rows
from streampca.schema.row_set import RowSet
from streampca.sources.capabilities import read_stored_batches
from streampca.sources.version_tokens import get_content_key


@dataclass
class SourceMatcher:
    """``has_segments``: whether the state can confirm rows by their moments."""

    manifest: SourceManifest
    sources: UpdateSources
    state_label: str
    verify: bool
    has_segments: bool
    # A clause for each source whose rows were decoded under the rules of format version 1.
    revised: dict[str, str] = field(default_factory=dict)
    # The result for each source that the manifest holds, by its current location.
    checks: dict[str, EntryCheck] = field(default_factory=dict)
    # The new key of each entry whose source has moved, or whose path another source has taken.
    renames: dict[str, str] = field(default_factory=dict)
    # The keys of the latter entries.
    displaced: set[str] = field(default_factory=set)

    def match_sources(self) -> None:
        inputs, checks = self.sources.inputs, self.checks
        for location, job_input in inputs.items():
            if (entry := self.manifest.get(location)) and not entry.is_removed:
                checks[location] = self.check_entry(entry, job_input)
        for entry in self.manifest:
            # Even a source that the call does not name may have been decoded differently.
            is_unnamed = entry.location in self.revised and entry.location not in inputs
            if is_unnamed and (unnamed := self.sources.open_input(entry.location)):
                checks[entry.location] = self.check_entry(entry, unnamed)
        for location, cause in () if self.has_segments else self.revised.items():
            # Without segments, there are no moments with which to compare the rows.
            if check := checks.get(location):
                checks[location] = check._replace(
                    stale_rows=check.entry.processed_rows, cause=cause
                )
        moves: dict[str, EntryCheck] = {}
        for location, job_input in inputs.items():
            if location in checks and not checks[location].cause:
                continue
            if origin := self._find_origin(location, job_input):
                self.renames[origin.location] = location
                moved = replace(origin, location=location, is_removed=False, link_path=None)
                moves[location] = self.check_entry(moved, job_input, is_moved=True)
            elif location not in checks:
                self._check_not_from_memory(job_input)
        for location in self.renames:
            checks.pop(location, None)
        for location in inputs.keys() - self.renames.keys():
            if (entry := self.manifest.get(location)) and (entry.is_removed or location in moves):
                keys = (f"{location}::removed-{index}" for index in count(1))
                self.renames[location] = next(key for key in keys if not self.manifest.get(key))
                self.displaced.add(self.renames[location])
        checks |= moves

    def check_entry(
        self, entry: ManifestEntry, job_input: JobInput, is_moved: bool = False
    ) -> EntryCheck:
        if not (self.has_segments or self.sources.job.settings.is_order_dependent):
            # A cursor may have been advanced by a model with other columns.
            columns = None if entry.columns is None else np.array(entry.columns, np.intp)
            job_input = replace(job_input, columns=columns)
        return check_entry(
            entry,
            job_input,
            self.sources.job.settings.absent,
            verify=self.verify,
            is_moved=is_moved,
            needs_checksums=not self.has_segments,
        )

    @cached_property
    def _index(self) -> FingerprintIndex:
        return FingerprintIndex(self.manifest)

    @cached_property
    def _finder(self) -> RemovalFinder:
        return RemovalFinder(self.sources, {})

    @cached_property
    def _partial_index(self) -> PartialMatchIndex:
        entries = (e for e in self.manifest if not self.sources.is_listed(e.location))
        return PartialMatchIndex(entry for entry in entries if not entry.is_removed)

    def _find_origin(self, location: str, job_input: JobInput) -> ManifestEntry | None:
        """The entry whose source has moved to ``location``. A copy is refused."""
        matches = [
            entry
            for entry in self._index.find_matches(job_input.source)
            if (entry.location != location or entry.is_removed)
            and (entry.get_identity_key() or _has_same_content_key(entry, job_input))
        ]
        matches.sort(key=lambda entry: not _has_same_content_key(entry, job_input))
        if origin := next(filter(self._is_vacated, matches), None):
            return origin
        if original := next((entry for entry in matches if entry.get_identity_key()), None):
            raise StreamPCAError(
                f"{location} has the same fingerprint as "
                f"{self.renames.get(original.location, original.location)}, which still exists and "
                f"is already in {self.state_label}. A copy would be counted twice. Name only "
                "the original, or pass a new state path to follow the copy instead."
            )
        # A source may have been both moved and modified.
        partial_matches = self._partial_index.find_matches(job_input.source)
        return next(filter(self._is_vacated, partial_matches), None)

    def _is_vacated(self, entry: ManifestEntry) -> bool:
        """Whether the rows of ``entry`` are no longer at its location, nor found elsewhere."""
        location, sources = entry.location, self.sources
        if location in self.renames or location in sources.skipped_locations:
            return False
        if location in self.checks:
            return self.checks[location].cause is not None
        if (
            entry.is_removed
            or not sources.exists(location)
            or self._finder.find_removing_path(entry)
        ):
            return True
        job_input = sources.open_input(location)
        return job_input is not None and self.check_entry(entry, job_input).cause is not None

    def _check_not_from_memory(self, job_input: JobInput) -> None:
        source, saved = job_input.source, self.manifest.memory_fingerprints
        if not (saved and job_input.rows):
            return
        start = job_input.rows.start
        stop = min(start + count_sample_rows(1), job_input.rows.stop)
        rows = RowSet.from_bounds(start, stop)
        for batch in read_stored_batches(source, rows, job_input.columns, "fill"):
            if any(map(MemoryFingerprint.from_batch(batch.values).matches, saved)):
                raise StreamPCAError(
                    f"{source.info.label} starts with the same rows as data that "
                    f"{self.state_label} took from memory, so they would be counted twice. Pass a "
                    "new state path, and name all the data, old and new, by its paths."
                )
            return


def _has_same_content_key(entry: ManifestEntry, job_input: JobInput) -> bool:
    """A rename preserves sizes and modification times, which identify even rows that are equal."""
    listing = job_input.version
    return listing is not None and any(
        token and get_content_key(token) == get_content_key(listing.get_token(rows))
        for rows, token, _ in entry.versions
    )
