"""The manifest, and the rows of each segment, as values of a state file's JSON header."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.schema.manifest import ManifestEntry, RowFingerprint, RowVersion, SourceManifest
from streampca.schema.row_hashes import MemoryFingerprint
from streampca.schema.row_set import RowRun, RowSet
from streampca.schema.times import TimeSteps


class ManifestEncoder:
    """Collects row masks in ``patterns``, and stores each distinct column list once."""

    def __init__(self, manifest: SourceManifest) -> None:
        self.patterns = bytearray()
        self._manifest = manifest
        self._entry_indices = {entry.location: index for index, entry in enumerate(manifest)}
        self._column_lists: dict[tuple[int, ...] | None, int] = {}
        self._pattern_offsets: dict[bytes, int] = {}

    def encode_manifest(self) -> dict[str, Any]:
        manifest = self._manifest
        return {
            "ledger": [self._encode_entry(entry) for entry in manifest],
            "column_lists": list(self._column_lists),
            "memory_probes": [fingerprint.hashes for fingerprint in manifest.memory_fingerprints],
            "memory_rows": manifest.has_memory_rows,
            "dependencies": manifest.dependencies,
            **_encode_times("memory_", manifest.memory_times),
        }

    def encode_segment_rows(self, rows: Mapping[str, RowSet]) -> list[Any]:
        return [[self._entry_indices[name], self._encode_rows(each)] for name, each in rows.items()]

    def _encode_entry(self, entry: ManifestEntry) -> dict[str, Any]:
        return {
            "location": entry.location,
            "n_rows": entry.row_count,
            "width": entry.column_count,
            "columns": self._column_lists.setdefault(entry.columns, len(self._column_lists)),
            "wanted": self._encode_rows(entry.requested_rows),
            "done": self._encode_rows(entry.processed_rows),
            "probes": entry.fingerprints,
            "filled": sorted(entry.fill_data_columns),
            "parts": sorted(entry.parts),
            "versions": [[self._encode_rows(rows), *others] for rows, *others in entry.versions],
            "listed_in": entry.link_path,
            "removed": entry.is_removed,
            "exhausted": entry.is_exhausted,
            **_encode_times("", (entry.times,) if entry.times else ()),
        }

    def _encode_rows(self, rows: RowSet) -> list[list[int]]:
        return [self._encode_run(run) for run in rows.runs]

    def _encode_run(self, run: RowRun) -> list[int]:
        if len(run.pattern) == 1:
            return [run.start, run.stop]
        bits = np.packbits(run.pattern).tobytes()
        if bits not in self._pattern_offsets:
            self._pattern_offsets[bits] = len(self.patterns)
            self.patterns += bits
        return [run.start, run.stop, self._pattern_offsets[bits], len(run.pattern)]


class ManifestDecoder:
    def __init__(self, header: dict[str, Any], patterns: Array) -> None:
        self._header, self._patterns = header, patterns
        self._column_lists = [columns and tuple(columns) for columns in header["column_lists"]]
        # Files of equal length share their immutable row sets.
        self._row_sets: dict[tuple[tuple[int, ...], ...], RowSet] = {}
        self.manifest = SourceManifest(
            map(self._decode_entry, header["ledger"]),
            tuple(MemoryFingerprint(None, hashes) for hashes in header["memory_probes"]),
            header["memory_rows"],
            tuple(header["dependencies"]),
            tuple(_decode_times("memory_", header)),
        )

    def decode_segment_rows(self, saved: list[Any]) -> dict[str, RowSet]:
        entries = self._header["ledger"]
        return {entries[index]["location"]: self._decode_rows(runs) for index, runs in saved}

    def _decode_entry(self, saved: dict[str, Any]) -> ManifestEntry:
        return ManifestEntry(
            saved["location"],
            saved["n_rows"],
            saved["width"],
            self._column_lists[saved["columns"]],
            self._decode_rows(saved["wanted"]),
            self._decode_rows(saved["done"]),
            tuple(RowFingerprint(*fingerprint) for fingerprint in saved["probes"]),
            frozenset(saved["filled"]),
            frozenset((index, total) for index, total in saved["parts"]),
            tuple(RowVersion(self._decode_rows(runs), *rest) for runs, *rest in saved["versions"]),
            saved["listed_in"],
            saved["removed"],
            saved["exhausted"],
            next(_decode_times("", saved), None),
        )

    def _decode_rows(self, runs: list[list[int]]) -> RowSet:
        key = tuple(map(tuple, runs))
        if key not in self._row_sets:
            self._row_sets[key] = RowSet(self._decode_run(*run) for run in runs)
        return self._row_sets[key]

    def _decode_run(self, start: int, stop: int, offset: int = 0, length: int = 0) -> RowRun:
        if not length:
            return RowRun(start, stop)
        bits = np.unpackbits(self._patterns[offset : offset + (length + 7) // 8], count=length)
        return RowRun(start, stop, bits.view(bool))


def _encode_times(prefix: str, parts: tuple[TimeSteps, ...]) -> dict[str, Any]:
    raw = {times.raw_units: times.encode_runs() for times in parts}
    encoded = {f"{prefix}times": raw.pop(None, None), f"{prefix}raw_times": raw}
    return {key: value for key, value in encoded.items() if value}


def _decode_times(prefix: str, saved: Mapping[str, Any]) -> Iterator[TimeSteps]:
    if runs := saved.get(f"{prefix}times"):
        yield TimeSteps.from_runs(runs)
    for units, runs in saved.get(f"{prefix}raw_times", {}).items():
        yield TimeSteps.from_runs(runs, units)
