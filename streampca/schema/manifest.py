"""The record of which rows of which sources a state holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from streampca.errors import StreamPCAError
from streampca.formatting import format_list
from streampca.schema.row_hashes import MemoryFingerprint
from streampca.schema.row_set import RowSet
from streampca.schema.times import TimeSteps, check_distinct_times, concatenate_times

# A state that is fed many arrays keeps the fingerprints of this many.
_MAX_MEMORY_FINGERPRINTS = 16


class RowFingerprint(NamedTuple):
    """A digest of rows ``start:stop``, by which a source can be recognized later.

    ``is_distinctive`` is false if all the rows are equal, as they may be in unrelated sources.
    """

    start: int
    stop: int
    digest: str
    is_distinctive: bool


class RowVersion(NamedTuple):
    """The version token that some processed rows had before they were read.

    ``token`` is None for rows from format version 1. A ``checksum`` of the decoded rows tells
    whether they have changed when their token has.
    """

    rows: RowSet
    token: str | None
    checksum: int | None = None


def select_fingerprints(fingerprints: Iterable[RowFingerprint]) -> tuple[RowFingerprint, ...]:
    """Keep the first, the middle and the last, so that a check costs the same at any size."""
    ordered = sorted(
        {fingerprint[:2]: fingerprint for fingerprint in fingerprints}.values(),
        key=lambda fingerprint: fingerprint[:2],
    )
    if len(ordered) <= 3:
        return tuple(ordered)
    center = (ordered[0].start + ordered[-1].start) / 2
    middle = min(ordered[1:-1], key=lambda fingerprint: abs(fingerprint.start - center))
    return ordered[0], middle, ordered[-1]


@dataclass(frozen=True)
class ManifestEntry:
    """One source, with the rows that jobs requested and the rows that they processed."""

    location: str
    row_count: int
    column_count: int
    columns: tuple[int, ...] | None
    requested_rows: RowSet
    processed_rows: RowSet = field(default_factory=RowSet)
    fingerprints: tuple[RowFingerprint, ...] = ()
    # Not empty if suspect fill values were read as data.
    fill_data_columns: frozenset[int] = frozenset()
    parts: frozenset[tuple[int, int]] = frozenset()
    # Together they cover ``processed_rows``.
    versions: tuple[RowVersion, ...] = ()
    # Its path as it was spelled, if that leads through a symbolic link.
    link_path: str | None = None
    # Whether it was removed under on_change="keep".
    is_removed: bool = False
    # Whether its token was taken before it was opened, and all its rows are processed.
    is_exhausted: bool = False
    # The time of each row of the source, processed or not, if time is its sample dimension.
    times: TimeSteps | None = None

    def merge(self, other: ManifestEntry) -> ManifestEntry:
        if overlap := self.processed_rows & other.processed_rows:
            raise StreamPCAError(
                f"The states overlap: both hold {overlap} of {self.location}, which would be "
                "counted twice."
            )
        has_same_columns = self.columns == other.columns
        other_versions = tuple(
            version if has_same_columns else version._replace(checksum=None)
            for version in other.versions
        )
        return replace(
            self,
            row_count=max(self.row_count, other.row_count),
            requested_rows=self.requested_rows | other.requested_rows,
            processed_rows=self.processed_rows | other.processed_rows,
            fingerprints=select_fingerprints(self.fingerprints + other.fingerprints)
            if has_same_columns
            else self.fingerprints,
            fill_data_columns=self.fill_data_columns | other.fill_data_columns,
            parts=self.parts | other.parts,
            versions=self.versions + other_versions,
            times=other.times if other.times and other.row_count >= self.row_count else self.times,
        )

    def remove_rows(self, rows: RowSet, row_count: int) -> ManifestEntry:
        """This entry without ``rows``, for a source that now has ``row_count`` rows."""
        processed_rows = self.processed_rows - rows
        versions = (
            version._replace(rows=remaining, checksum=None)
            if remaining.count < version.rows.count
            else version
            for version in self.versions
            if (remaining := version.rows - rows)
        )
        fingerprints = (
            fingerprint
            for fingerprint in self.fingerprints
            if processed_rows
            and fingerprint.stop <= row_count
            and not (fingerprint.start < rows.stop and rows.start < fingerprint.stop)
        )
        return replace(
            self,
            row_count=row_count,
            requested_rows=self.requested_rows.clip(0, row_count),
            processed_rows=processed_rows,
            fingerprints=tuple(fingerprints),
            versions=tuple(versions),
        )

    def get_identity_key(self) -> tuple[int, int, str] | None:
        """A key shared by copies of one source, if its rows are distinctive."""
        if any(fingerprint.is_distinctive for fingerprint in self.fingerprints):
            return self.fingerprints[0][:3]
        return None


class SourceManifest:
    """An immutable set of entries, one for each source that has a persistent location.

    ``has_memory_rows`` says that the state also has rows from data without a location, and
    ``memory_fingerprints`` identify some of that data. ``dependencies`` are the listed
    directories and globs, and the files behind lazy inputs, which an output must not replace.
    ``memory_times`` are the time steps of the rows without a location.
    """

    def __init__(
        self,
        entries: Iterable[ManifestEntry] = (),
        memory_fingerprints: tuple[MemoryFingerprint, ...] = (),
        has_memory_rows: bool = False,
        dependencies: tuple[str, ...] = (),
        memory_times: tuple[TimeSteps, ...] = (),
    ) -> None:
        self.memory_times = memory_times
        self.dependencies = tuple(dict.fromkeys(dependencies))
        self.memory_fingerprints = memory_fingerprints[:_MAX_MEMORY_FINGERPRINTS]
        self.has_memory_rows = has_memory_rows
        self._entries: dict[str, ManifestEntry] = {}
        for entry in entries:
            existing = self._entries.get(entry.location)
            self._entries[entry.location] = existing.merge(entry) if existing else entry

    def __iter__(self) -> Iterator[ManifestEntry]:
        return iter(self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, location: str | None) -> ManifestEntry | None:
        return None if location is None else self._entries.get(location)

    def __add__(self, other: SourceManifest) -> SourceManifest:
        return SourceManifest(
            [*self, *other],
            self.memory_fingerprints + other.memory_fingerprints,
            self.has_memory_rows or other.has_memory_rows,
            self.dependencies + other.dependencies,
            concatenate_times(self.memory_times + other.memory_times),
        )

    def list_locations(self) -> list[str]:
        return [*self._entries, *self.dependencies]

    def with_entries(self, entries: Iterable[ManifestEntry]) -> SourceManifest:
        """A manifest of ``entries``, with this one's other records."""
        return SourceManifest(
            entries,
            self.memory_fingerprints,
            self.has_memory_rows,
            self.dependencies,
            self.memory_times,
        )

    def with_memory_rows(self) -> SourceManifest:
        if self.has_memory_rows:
            return self
        return SourceManifest(
            self, self.memory_fingerprints, True, self.dependencies, self.memory_times
        )

    def replace_entries(self, entries: Iterable[ManifestEntry]) -> SourceManifest:
        """This manifest with ``entries`` instead of those at the same locations."""
        replaced = {entry.location: entry for entry in entries}
        return self.with_entries((self._entries | replaced).values()) if replaced else self

    def check_no_duplicates(self, other: SourceManifest) -> None:
        """Raise if ``other`` has the same rows from a copied or moved source."""
        entries_by_key: dict[object, list[ManifestEntry]] = {}
        for entry in self:
            if key := entry.get_identity_key():
                entries_by_key.setdefault(key, []).append(entry)
        for other_entry in other:
            for entry in entries_by_key.get(other_entry.get_identity_key(), ()):
                if entry.location != other_entry.location and _have_duplicate_rows(
                    entry, other_entry
                ):
                    raise StreamPCAError(
                        f"The states overlap: {entry.location} and {other_entry.location} have the "
                        f"same fingerprint, so {entry.processed_rows & other_entry.processed_rows} "
                        "would be counted twice."
                    )

    def check_distinct_times(self, calendar: str | None) -> None:
        """Raise if two of the processed rows have the same time."""
        parts = [
            (entry.location.split("::")[0], entry.times.take(entry.processed_rows))
            for entry in self
            if entry.times
        ]
        parts += [("the data from memory", times) for times in self.memory_times]
        check_distinct_times(parts, calendar)

    def covers(self, other: SourceManifest) -> bool:
        """Whether every row processed in ``other`` is also processed in this manifest."""
        for other_entry in other:
            entry = self.get(other_entry.location)
            if other_entry.processed_rows - (entry.processed_rows if entry else RowSet()):
                return False
        return True

    def describe_unread_rows(self) -> list[str]:
        """Describe the parts and rows that were requested but not processed."""
        unfinished = [
            (entry, unread_rows)
            for entry in self
            if (unread_rows := entry.requested_rows - entry.processed_rows)
        ]
        parts = {part for entry, _ in unfinished for part in entry.parts}
        totals = sorted({total for _, total in parts})
        missing_parts = [
            f"{i}/{total}" for total in totals for i in range(total) if (i, total) not in parts
        ]
        descriptions = (
            [f"part{'s' * (len(missing_parts) > 1)} {format_list(missing_parts, 20)}"]
            if missing_parts
            else []
        )
        return descriptions + [
            f"{unread_rows} of {entry.location}" for entry, unread_rows in unfinished
        ]


def _have_duplicate_rows(entry: ManifestEntry, other_entry: ManifestEntry) -> bool:
    digests = {fingerprint[:2]: fingerprint.digest for fingerprint in entry.fingerprints}
    shared = [fingerprint for fingerprint in other_entry.fingerprints if fingerprint[:2] in digests]
    return (
        any(fingerprint.is_distinctive for fingerprint in shared)
        and all(digests[fingerprint[:2]] == fingerprint.digest for fingerprint in shared)
        and bool(entry.processed_rows & other_entry.processed_rows)
    )
