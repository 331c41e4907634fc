"""The rule that decides whether a suspect run of fill values is data.

A value that was never stored reads as the fill value. The suspects are an absent chunk, fill rows
at the end of an array, and a run of fill rows among newly appended rows. Every answer depends only
on the stored array, and so not on workers or partitions. Nothing is read until there is a suspect.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from streampca.array_types import BoolArray
from streampca.sources.arrays.chunk_grid import ChunkIndex
from streampca.sources.arrays.fill_runs import SlabGrid, find_runs

# Fewer consecutive fill rows than this, before a row of data, are not a suspect.
MIN_SUSPECT_ROWS = 8
# Evidence is this many times shorter than the suspect, at most. The longest runs, as shares of a
# chunk, are 0.98 in tiled sparse images and 0.007 in Poisson counts with mean 0.05.
_EVIDENCE_DIVISOR = 10
# These bound the search for evidence, so that refusing a large store takes seconds.
_MAX_SCANNED_VALUES, _MAX_SCANNED_CHUNKS, _MAX_RUNS_PER_CHUNK = 2**28, 2**16, 8


class FillRun(NamedTuple):
    """``length`` consecutive fill values, which cover the slabs ``start:stop`` of ``column``.

    ``column`` is None if the run covers whole slabs.
    """

    start: int
    stop: int
    length: int
    column: ChunkIndex | None


@dataclass
class _Findings:
    """What has been read from one array. The tasks of one process share it."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    written_stop: int | None = None
    trailing_runs: list[FillRun] | None = None
    # The last run found in each column, which the next suspect is often part of.
    last_runs: dict[ChunkIndex | None, FillRun] = field(default_factory=dict)
    has_absent_chunk: dict[FillRun, bool] = field(default_factory=dict)
    # The longest run that cannot be part of any suspect, and the runs that can.
    longest_isolated: int = 0
    row_runs: list[FillRun] = field(default_factory=list)
    # The longest run of adjacent columns that hold the fill value in every row of a chunk.
    longest_column_run: int = 0
    scanned_values: int = 0
    scanned_chunks: int = 0


@lru_cache(maxsize=256)
def _get_findings(array_id: Hashable) -> list[_Findings]:
    """A cell, so that the findings can be replaced."""
    return [_Findings()]


class FillRule:
    """``array_id`` is shared by the copies of one opened array."""

    def __init__(self, grid: SlabGrid, array_id: Hashable) -> None:
        self.grid, self._cell = grid, _get_findings(array_id)
        self._found = self._cell[0]

    def discard_findings(self) -> None:
        """Read the array again for later answers, because a writer may have changed it."""
        self._found = self._cell[0] = _Findings()

    def is_data(self, suspect: FillRun) -> bool:
        """Whether stored chunks, before the last written row, hold a long enough separate run.

        A suspect in one column counts as one chunk at most, because a tile may be empty in any
        number of rows. A suspect of whole slabs counts in full.
        """
        grid, found = self.grid, self._found
        capped_length = min(suspect.length, grid.values_per_chunk) / _EVIDENCE_DIVISOR
        min_length = suspect.length / _EVIDENCE_DIVISOR if suspect.column is None else capped_length
        if min_length > grid.chunk_rows.max_size * grid.values_per_slab:
            # No run is measured beyond one chunk row, so the search is skipped.
            return False
        later_suspects: set[tuple[int, int]] = set()
        # Runs along the columns are evidence only for a suspect that is whole columns too.
        is_column_block = suspect.column is not None and suspect[:2] == (0, grid.slab_count)

        def has_isolated_evidence() -> bool:
            column_run = found.longest_column_run if is_column_block else 0
            return max(found.longest_isolated, column_run) >= min_length

        def is_long_enough(run: FillRun) -> bool:
            return run.length >= min_length or (
                run.length >= capped_length
                and (run.stop - run.start) * grid.values_per_slab >= min_length
                and grid.has_stored_fill_slabs(run.start, run.stop)
            )

        with found.lock:
            for run in self._iterate_row_runs(has_isolated_evidence):
                if not is_long_enough(run) or not self._is_separate(run, suspect):
                    continue
                if run.start < suspect.start or (extent := self._find_suspect_extent(run)) is None:
                    return True
                # A writer that crashed twice leaves two suspects, which must not excuse each other.
                if not any(
                    extent[0] <= stop and start <= extent[1] for start, stop in later_suspects
                ):
                    later_suspects.add(extent)
                if len(later_suspects) > 1:
                    return True
            return has_isolated_evidence()

    def is_absent_chunk_data(self, chunk: ChunkIndex) -> bool:
        """`is_data` for the run that contains ``chunk``, which is not measured unless needed."""
        if self._accepts_every_suspect():
            return True
        chunk_row, column = self.grid.split_index(chunk)
        return self.is_data(self.extend_run(*self.grid.get_slabs(chunk_row), column))

    def _accepts_every_suspect(self) -> bool:
        """Whether the evidence found so far suffices for every suspect in one column."""
        return self._found.longest_isolated * _EVIDENCE_DIVISOR >= self.grid.values_per_chunk

    def find_written_stop(self) -> int:
        """The index after the last slab that holds another value than the fill value."""
        with self._found.lock:
            if self._found.written_stop is None:
                self._found.written_stop = self.grid.find_run_start(
                    self.grid.slab_count, self.grid.columns
                )
            return self._found.written_stop

    def find_trailing_suspects(self) -> list[FillRun]:
        """The fill rows at the end, and the chunks that the last append may have left behind."""
        grid, found = self.grid, self._found
        with found.lock:
            if found.trailing_runs is None:
                stop, runs = self.find_written_stop(), []
                if stop < grid.slab_count:
                    runs.append(self.create_run(stop, grid.slab_count, None))
                offset = grid.get_slabs(grid.chunk_rows.find_chunk(grid.slab_count - 1))[0]
                for column in grid.columns if len(grid.columns) > 1 and stop > offset else ():
                    start = grid.find_run_start(stop, [column], offset)
                    if start > offset and (stop - start) * grid.rows_per_slab >= MIN_SUSPECT_ROWS:
                        runs.append(self.create_run(start, grid.slab_count, column))
                found.trailing_runs = runs
            return found.trailing_runs

    def iterate_long_runs(
        self, start: int, stop: int, columns: Iterable[ChunkIndex]
    ) -> Iterator[FillRun]:
        """The long runs of fill rows that intersect the slabs ``start:stop``, in stored chunks."""
        grid = self.grid
        chunk_rows = range(grid.chunk_rows.find_chunk(start), grid.chunk_rows.count_chunks(stop))
        for column in columns:
            for chunk_row in chunk_rows:
                is_fill = grid.read_fill_slabs(chunk_row, column)
                if is_fill is None or self.is_constant_block(is_fill):
                    continue
                offset = grid.get_slabs(chunk_row)[0]
                for low, high in (np.transpose(find_runs(is_fill)) + offset).tolist():
                    if low < stop and high > start:
                        run = self.create_run(low, high, column)
                        if low == offset or high == offset + len(is_fill):
                            run = self.extend_run(low, high, column)
                        if (run.stop - run.start) * grid.rows_per_slab >= MIN_SUSPECT_ROWS:
                            yield run

    def has_absent_chunk(self, run: FillRun) -> bool:
        if (result := self._found.has_absent_chunk.get(run)) is None:
            result = self.grid.has_absent_values(run.start, run.stop, run.column)
            self._found.has_absent_chunk[run] = result
        return result

    def is_constant_block(self, is_fill_slab: BoolArray) -> bool:
        """Whether a stored chunk holds columns that were written with only the fill value."""
        return len(self.grid.columns) > 1 and bool(is_fill_slab.all())

    def create_run(self, start: int, stop: int, column: ChunkIndex | None) -> FillRun:
        grid = self.grid
        value_count = grid.values_per_slab if column is None else grid.count_column_values(column)
        return FillRun(start, stop, (stop - start) * value_count, column)

    def extend_run(self, start: int, stop: int, column: ChunkIndex | None) -> FillRun:
        """The longest run of fill slabs in ``column`` that contains ``start:stop``."""
        run = self._found.last_runs.get(column)
        if run is None or start < run.start or stop > run.stop:
            columns = self.grid.columns if column is None else [column]
            start = self.grid.find_run_start(start, columns)
            stop = self.grid.find_run_stop(stop, columns)
            run = self._found.last_runs[column] = self.create_run(start, stop, column)
        return run

    def _is_separate(self, run: FillRun, suspect: FillRun) -> bool:
        if run.stop < suspect.start or run.start > suspect.stop:
            return True
        if run.column is None or suspect.column in (None, run.column):
            return False
        # The rows that one writer left unwritten end at the same row in every column.
        return self.extend_run(run.start, run.stop, run.column).stop != suspect.stop

    def _find_suspect_extent(self, run: FillRun) -> tuple[int, int] | None:
        """The slabs around ``run``, if they could be the rows of a crashed writer too."""
        assert run.column is not None
        start, stop, _, _ = run = self.extend_run(run.start, run.stop, run.column)
        is_long = (stop - start) * self.grid.rows_per_slab >= MIN_SUSPECT_ROWS
        is_suspect = is_long if self.grid.is_appended else self.has_absent_chunk(run)
        return (start, stop) if is_suspect else None

    def _iterate_row_runs(self, is_finished: Callable[[], bool]) -> Iterator[FillRun]:
        """The runs that cover whole rows of a chunk, scanning more chunks as needed."""
        found, index = self._found, 0
        while not is_finished():
            if index < len(found.row_runs):
                yield found.row_runs[index]
                index += 1
            elif not self._scan_next_chunk():
                return

    def _scan_next_chunk(self) -> bool:
        """Add one chunk's runs to the findings. False if the search is over."""
        grid, found, written_stop = self.grid, self._found, self.find_written_stop()
        position, column_index = divmod(found.scanned_chunks, len(grid.columns))
        chunk_row = grid.get_spread_chunk_row(position, written_stop)
        is_exhausted = (
            found.scanned_values >= _MAX_SCANNED_VALUES
            or found.scanned_chunks >= _MAX_SCANNED_CHUNKS
        )
        if chunk_row is None or is_exhausted:
            return False
        column, offset = grid.columns[column_index], grid.get_slabs(chunk_row)[0]
        is_fill = grid.read_fill_mask(chunk_row, column)
        found.scanned_chunks += 1
        if is_fill is None:
            return True
        slab_count, slab_values = (is_fill := is_fill[: written_stop - offset]).shape
        found.scanned_values += is_fill.size
        if not (is_fill_column := is_fill.all(axis=0)).all():
            starts, stops = find_runs(is_fill_column)
            column_run = int((stops - starts).max(initial=0)) * slab_count
            found.longest_column_run = max(found.longest_column_run, column_run)
        starts, stops = find_runs(is_fill.ravel())
        lengths, lows, highs = stops - starts, -(-starts // slab_values), stops // slab_values
        is_long = (highs - lows) * grid.rows_per_slab >= MIN_SUSPECT_ROWS
        covers_rows = (highs > lows) & (is_long | (lows == 0) | (highs == slab_count))
        isolated = int(lengths[~covers_rows].max(initial=0))
        found.longest_isolated = max(found.longest_isolated, isolated)
        runs = np.c_[offset + lows, offset + highs, lengths][covers_rows]
        for start, stop, length in runs[np.argsort(-runs[:, 2])[:_MAX_RUNS_PER_CHUNK]].tolist():
            found.row_runs.append(FillRun(start, stop, length, column))
        return True
