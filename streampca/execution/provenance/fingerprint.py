"""Identifying a source by a digest of a few of its decoded rows.

Stored bytes would not work: an append rewrites the last chunk although its old rows are unchanged.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from streampca.array_types import IndexArray
from streampca.batches.sparse import to_dense
from streampca.schema.manifest import ManifestEntry, RowFingerprint, select_fingerprints
from streampca.schema.row_hashes import count_sample_rows
from streampca.schema.row_set import RowSet
from streampca.sources.base import Source
from streampca.sources.capabilities import read_stored_batches

# With more distinct row ranges than this, only a source's first and last rows are compared.
_MAX_PARTIAL_READS = 16


class FingerprintRecorder:
    """Takes fingerprints of the first and the last rows of a sequence of batches."""

    def __init__(self, source: Source, columns: IndexArray | None) -> None:
        self._first: RowFingerprint | None = None
        self._last_rows: tuple[int, Any] | None = None

    def add_batch(self, start: int, values: Any) -> None:
        row_count, column_count = values.shape
        sample_rows = count_sample_rows(column_count)
        if self._first is None:
            self._first = _compute_fingerprint(start, values[:sample_rows])
        self._last_rows = start + max(0, row_count - sample_rows), values[-sample_rows:].copy()

    def finish(self) -> tuple[RowFingerprint, ...]:
        if self._first is None or self._last_rows is None:
            return ()
        last = _compute_fingerprint(*self._last_rows)
        return select_fingerprints([self._first, last])


def find_changed_fingerprint(entry: ManifestEntry, source: Source) -> RowFingerprint | None:
    """The first fingerprint of ``entry`` whose rows differ in ``source``."""
    for saved in entry.fingerprints:
        current = _read_fingerprint(source, _get_columns(entry), saved.start, saved.stop)
        if current.digest != saved.digest:
            return saved
    return None


class FingerprintIndex:
    """Finds the manifest entries that a source matches, reading few of its rows."""

    def __init__(self, entries: Iterable[ManifestEntry]) -> None:
        # By the columns and rows of the first fingerprint, and then by its digest.
        self._entries: dict[tuple[int, object, int, int], dict[str, list[ManifestEntry]]] = {}
        for entry in entries:
            if entry.fingerprints:
                start, stop, digest, *_ = entry.fingerprints[0]
                key = entry.column_count, entry.columns, start, stop
                self._entries.setdefault(key, {}).setdefault(digest, []).append(entry)

    def find_matches(self, source: Source) -> list[ManifestEntry]:
        matches, info = [], source.info
        for (column_count, _, start, stop), by_digest in self._entries.items():
            if column_count == info.schema.column_count and stop <= info.row_count:
                columns = _get_columns(next(iter(by_digest.values()))[0])
                digest = _read_fingerprint(source, columns, start, stop).digest
                matches += [
                    entry for entry in by_digest.get(digest, []) if _is_match(entry, source)
                ]
        return matches


class PartialMatchIndex:
    """Finds the entries of which a source has any distinctive fingerprint, as after an edit."""

    def __init__(self, entries: Iterable[ManifestEntry]) -> None:
        self._entries: dict[tuple[int, object, int, int], dict[str, list[ManifestEntry]]] = {}
        for entry in entries:
            for start, stop, digest, is_distinctive in entry.fingerprints:
                if is_distinctive:
                    key = entry.column_count, entry.columns, start, stop
                    self._entries.setdefault(key, {}).setdefault(digest, []).append(entry)

    def find_matches(self, source: Source) -> list[ManifestEntry]:
        matches, info = [], source.info
        reads_all = len(self._entries) <= _MAX_PARTIAL_READS
        for (column_count, _, start, stop), by_digest in self._entries.items():
            is_read = reads_all or start == 0 or stop == info.row_count
            if is_read and column_count == info.schema.column_count and stop <= info.row_count:
                columns = _get_columns(next(iter(by_digest.values()))[0])
                matches += by_digest.get(_read_fingerprint(source, columns, start, stop).digest, [])
        return matches


def _is_match(entry: ManifestEntry, source: Source) -> bool:
    """A truncated copy matches, if the rows that it has are distinctive."""
    present = [saved for saved in entry.fingerprints if saved.stop <= source.info.row_count]
    if len(present) < len(entry.fingerprints) and not any(f.is_distinctive for f in present):
        return False
    return all(
        _read_fingerprint(source, _get_columns(entry), saved.start, saved.stop).digest
        == saved.digest
        for saved in present[1:]
    )


def _compute_fingerprint(start: int, rows: Any) -> RowFingerprint:
    stop = start + rows.shape[0]
    values = np.ascontiguousarray(to_dense(rows), "<f8")
    digest = hashlib.sha256(values.data).hexdigest()[:24]
    bits = values.view(np.uint64)
    is_distinctive = bool((bits != (bits[0] if len(bits) > 1 else bits[0, 0])).any())
    return RowFingerprint(start, stop, digest, is_distinctive)


def _read_fingerprint(
    source: Source, columns: IndexArray | None, start: int, stop: int
) -> RowFingerprint:
    batches = read_stored_batches(source, RowSet.from_bounds(start, stop), columns, "fill")
    rows = np.concatenate([np.array(to_dense(batch.values)) for batch in batches])
    return _compute_fingerprint(start, rows)


def _get_columns(entry: ManifestEntry) -> IndexArray | None:
    return None if entry.columns is None else np.array(entry.columns, np.intp)
