"""The base class of stored N-d arrays, which applies `FillRule` and ``absent`` to what it reads."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from streampca.array_types import Array, BoolArray, IndexArray
from streampca.filesystem.prefetch import map_prefetched
from streampca.options import AbsentPolicy
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import Box
from streampca.sources.arrays.chunk_grid import ChunkGrid, ChunkIndex
from streampca.sources.arrays.fill_rule import MIN_SUSPECT_ROWS, FillRule, FillRun
from streampca.sources.arrays.fill_runs import (
    SlabGrid,
    StoredChunk,
    find_fill_rows,
    find_fill_values,
    find_runs,
)
from streampca.sources.arrays.metadata import ArrayMetadata
from streampca.sources.arrays.pending import find_pending_start, has_recent_suspect
from streampca.sources.base import Batch, SourceInfo
from streampca.sources.capabilities import UnwrittenRowsError, WriteState


class MaskedBatch(NamedTuple):
    """Rows ``start:stop``. ``skipped`` marks those with an absent chunk, if there are any."""

    start: int
    stop: int
    values: Array
    skipped: BoolArray | None


# Reads rows ``start:stop``, with all columns, into memory that later reads do not reuse.
type RangeReader = Callable[[int, int, AbsentPolicy], MaskedBatch]
type ChunkPredicate = Callable[[ChunkIndex], bool]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredArraySource(ABC):
    """An array with any axes as the samples. Subclasses read values and detect absent chunks."""

    info: SourceInfo
    metadata: ArrayMetadata
    chunk_grid: ChunkGrid
    # The number of requests to keep in flight.
    max_requests: int = 1
    write_state: WriteState = "unknown"
    _array_id: bytes = field(default_factory=lambda: uuid.uuid4().bytes)
    # Holds True once a suspect has been read as data. Copies of the source share it.
    _accepted: set[bool] = field(default_factory=set)
    # Memoizes `_has_stored_chunk`.
    _is_block_stored: dict[ChunkIndex, bool] = field(default_factory=dict)

    @abstractmethod
    def read_masked_batches(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> Iterator[MaskedBatch]:
        """One batch for each part of ``info.chunks`` that holds some of the ``rows``."""

    @abstractmethod
    def open_range_reader(self) -> AbstractContextManager[RangeReader]:
        """Random access to rows, as the components of a sparse matrix need."""

    @abstractmethod
    def read_chunk(self, chunk: ChunkIndex, box: Box, /) -> StoredChunk | None:
        """The undecoded values in ``box``, which ``chunk`` covers, or None if it is absent."""

    @abstractmethod
    def create_stored_predicate(self) -> ChunkPredicate | None:
        """A function that tells whether a chunk is stored, or None if all are known to be."""

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        return self.read_stored_batches(rows, columns, "error")

    def read_stored_batches(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> Iterator[Batch]:
        has_suspects = absent != "fill" and self.write_state != "committed" and self.has_number_fill
        by_column = self.metadata.packing and self.metadata.packing.by_column
        for start, stop, values, skipped in self.read_masked_batches(rows, columns, absent):
            if has_suspects and (skipped is None or not skipped.all()):
                for suspect in self._find_suspects(start, stop, values, columns, absent):
                    suspect_rows = rows.clip(start, stop).clip(*self._get_rows(suspect))
                    if suspect_rows and self.should_skip_suspect(suspect, absent):
                        skipped = np.zeros(stop - start, bool) if skipped is None else skipped
                        skipped[suspect_rows.start - start : suspect_rows.stop - start] = True
            if by_column and (skipped is None or not skipped.all()):
                # Until here the fill value is one number, by which unwritten rows are found.
                values = by_column.unpack(values, columns)
            if skipped is None:
                yield Batch(start, stop, values)
            else:
                for low, high, is_skipped in iterate_runs(skipped):
                    yield Batch(start + low, start + high, None if is_skipped else values[low:high])
            # Free this batch before the next one is allocated.
            del values

    def with_write_state(self, write_state: WriteState) -> Self:
        return replace(self, write_state=write_state)

    def has_accepted_fill(self) -> bool:
        return bool(self._accepted)

    def find_pending_start(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> int:
        rule = self.create_fill_rule()
        rule.discard_findings()
        selected = self._list_rule_columns(rule.grid, columns)
        start, has_accepted = find_pending_start(rule, rows, selected, absent, self.has_nan_fill)
        self._accepted.update([True] * has_accepted)
        return start

    def has_recent_suspect(self, rows: RowSet, columns: IndexArray | None) -> bool:
        rule = self.create_fill_rule()
        selected = self._list_rule_columns(rule.grid, columns)
        return has_recent_suspect(rule.grid, rows, selected, self.create_stored_predicate())

    @property
    def has_nan_fill(self) -> bool:
        return self.info.fill_value is not None and math.isnan(self.info.fill_value)

    @property
    def has_number_fill(self) -> bool:
        """Whether an unwritten value looks like data. NaN is left to the ``missing`` policy."""
        return self.info.fill_value is not None and not self.has_nan_fill

    def create_fill_rule(self) -> FillRule:
        return FillRule(self._slab_grid, self._array_id)

    @cached_property
    def _slab_grid(self) -> SlabGrid:
        is_appended = self.write_state == "appended"
        return SlabGrid(self.metadata, self.chunk_grid.axes, self.read_chunk, is_appended)

    def should_skip_absent(
        self, chunk: ChunkIndex, start: int, stop: int, absent: AbsentPolicy
    ) -> bool:
        """Apply ``absent`` to an absent chunk: skip its rows, read the fill value, or raise."""
        if absent == "skip":
            # A column block of NaN in every row, such as land in an ocean field, is masked instead.
            column_index = tuple(chunk[axis] for axis in self.chunk_grid.axes.features)
            return not self.has_nan_fill or self._has_stored_chunk(column_index)
        if self.has_nan_fill:
            return False
        if absent == "error" and not (rule := self.create_fill_rule()).is_absent_chunk_data(chunk):
            rule.discard_findings()
            raise UnwrittenRowsError(
                f"{self.describe_chunk(chunk, start, stop)} is not stored, and no stored chunk has "
                f"a comparable run of the fill value, {self.info.fill_value}. If it was lost or "
                "is not written yet, restore it or wait for the writer. If it was omitted because "
                'it holds only the fill value, pass absent="fill". To exclude the rows of absent '
                'chunks, pass absent="skip".'
            )
        self._accepted.add(True)
        return False

    def should_skip_suspect(self, suspect: FillRun, absent: AbsentPolicy) -> bool:
        """As `should_skip_absent`, for a run of fill rows."""
        if absent == "skip":
            return True
        if not (rule := self.create_fill_rule()).is_data(suspect):
            rule.discard_findings()
            start, stop = self._get_rows(suspect)
            is_partial = suspect.column is not None and len(rule.grid.columns) > 1
            position = "to its end" if stop == self.info.row_count else "before newer rows"
            raise UnwrittenRowsError(
                f"{self.info.label} holds only the fill value, {self.info.fill_value}, in rows "
                f"{start}:{stop}{' of some of its columns' * is_partial} (from row {start:,}, "
                f"{position}), and its other rows have no comparable run of it. If a writer is "
                'still running, wait for it. If the rows were never written, pass absent="skip". '
                'If they are data, pass absent="fill".'
            )
        self._accepted.add(True)
        return False

    def describe_chunk(self, chunk: ChunkIndex, start: int, stop: int) -> str:
        """The subject of a message about a chunk that the batch ``start:stop`` needs."""
        return f"The chunk {self.chunk_grid.format_bounds(chunk)} of {self.info.label}"

    def _find_suspects(
        self, start: int, stop: int, values: Array, columns: IndexArray | None, absent: AbsentPolicy
    ) -> Iterator[FillRun]:
        """A superset of the runs of fill rows in a batch. Most batches need no further read."""
        if self.write_state == "appended":
            runs = self._find_long_runs(start, stop, values, columns)
            if absent == "error":
                runs += self._find_absent_row_runs(start, values)
            yield from (run for run in runs if self._get_rows(run)[1] > self.info.fitted_row_count)
            return
        yield from self._find_trailing_runs(stop, values, columns)
        if absent == "skip":
            # An unwritten region need not start or end at a chunk boundary.
            runs = self._find_long_runs(start, stop, values, columns)
            yield from (run for run in runs if self.create_fill_rule().has_absent_chunk(run))

    def _find_trailing_runs(
        self, stop: int, values: Array, columns: IndexArray | None
    ) -> list[FillRun]:
        is_fill = find_fill_values(values[-1], self.info.fill_value)
        may_have_suspect = bool(is_fill.all()) or (
            stop > self._last_chunk_row_start
            and any(
                is_fill[block.batch_columns].all()
                for block in (self.chunk_grid.split_columns(columns) if is_fill.any() else ())
            )
        )
        if not may_have_suspect:
            return []
        rule = self.create_fill_rule()
        selected = self._list_rule_columns(rule.grid, columns)
        suspects = rule.find_trailing_suspects()
        return [run for run in suspects if run.column is None or run.column in selected]

    def _find_long_runs(
        self, start: int, stop: int, values: Array, columns: IndexArray | None
    ) -> list[FillRun]:
        blocks, fill_value = self.chunk_grid.split_columns(columns), self.info.fill_value or 0
        masks = (find_fill_rows(values[:, block.batch_columns], fill_value) for block in blocks)
        if not any(mask is not None and _list_suspect_runs(mask) for mask in masks):
            return []
        rule = self.create_fill_rule()
        slabs = start // rule.grid.rows_per_slab, -(-stop // rule.grid.rows_per_slab)
        return list(rule.iterate_long_runs(*slabs, self._list_rule_columns(rule.grid, columns)))

    def _find_absent_row_runs(self, start: int, values: Array) -> list[FillRun]:
        """The long runs of whole fill rows that intersect a batch and contain an absent chunk."""
        if (is_fill_row := find_fill_rows(values, self.info.fill_value or 0)) is None:
            return []
        rule = self.create_fill_rule()
        rows_per_slab = rule.grid.rows_per_slab
        # `values` may be a subset of the columns, so each run is measured in the stored array.
        slabs = (
            (start + (low + high) // 2) // rows_per_slab
            for low, high in _list_suspect_runs(is_fill_row)
        )
        runs = (rule.extend_run(slab, slab, None) for slab in slabs)
        return [
            run
            for run in runs
            if (run.stop - run.start) * rows_per_slab >= MIN_SUSPECT_ROWS
            and rule.has_absent_chunk(run)
        ]

    @cached_property
    def _last_chunk_row_start(self) -> int:
        axes = self.chunk_grid.axes
        slab_count, chunk_rows = axes.sample_shape[0], self.chunk_grid.boundaries[axes.samples[0]]
        offset = chunk_rows.get_offset(chunk_rows.find_chunk(slab_count - 1))
        return offset * (axes.row_count // slab_count)

    def _get_rows(self, run: FillRun) -> tuple[int, int]:
        rows_per_slab = math.prod(self.chunk_grid.axes.sample_shape[1:])
        return run.start * rows_per_slab, run.stop * rows_per_slab

    def _list_rule_columns(self, grid: SlabGrid, columns: IndexArray | None) -> list[ChunkIndex]:
        """The columns of ``grid`` that hold the table's ``columns``."""
        if columns is None:
            return grid.columns
        blocks = {block.chunk_index for block in self.chunk_grid.split_columns(columns)}
        positions = [axis - (axis > grid.axis) for axis in grid.axes.features]
        return [column for column in grid.columns if tuple(column[i] for i in positions) in blocks]

    def _has_stored_chunk(self, column_index: ChunkIndex) -> bool:
        """Whether a column block has a stored chunk in any row."""
        if column_index not in self._is_block_stored:
            if (is_stored := self.create_stored_predicate()) is None:
                return True
            grid = self.chunk_grid
            chunks = (
                grid.join_indices(index, column_index) for index in grid.iterate_row_indices()
            )
            with closing(map_prefetched(is_stored, chunks, self.max_requests)) as results:
                self._is_block_stored[column_index] = any(results)
        return self._is_block_stored[column_index]


def _list_suspect_runs(is_fill_row: BoolArray) -> list[tuple[int, int]]:
    """A run at the edge of a batch may continue in the adjacent one."""
    starts, stops = find_runs(is_fill_row)
    is_suspect = (starts == 0) | (stops == len(is_fill_row)) | (stops - starts >= MIN_SUSPECT_ROWS)
    return list(zip(starts[is_suspect].tolist(), stops[is_suspect].tolist(), strict=True))


def iterate_runs(mask: BoolArray) -> Iterator[tuple[int, int, bool]]:
    """``(start, stop, value)`` for each run of equal values in ``mask``."""
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(mask)]):
        yield start, stop, bool(mask[start])
