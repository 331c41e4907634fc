"""Stored arrays that are read by slicing: HDF5 datasets, raw arrays and lazy xarray variables."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streampca.array_types import Array, BoolArray, IndexArray
from streampca.batches.packing import UNPACKING_BYTES_PER_VALUE
from streampca.options import AbsentPolicy
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import Axes, Box, BoxReader, get_box_shape
from streampca.sources.arrays.chunk_grid import ChunkGrid, ChunkIndex
from streampca.sources.arrays.fill_runs import StoredChunk
from streampca.sources.arrays.metadata import ArrayMetadata
from streampca.sources.arrays.stored import (
    ChunkPredicate,
    MaskedBatch,
    RangeReader,
    StoredArraySource,
)

# It is called for each task. No file stays open in between, so there can be any number of files.
type ReaderOpener = Callable[[], AbstractContextManager[BoxReader]]


class _ColumnSelection(NamedTuple):
    """The bounding box of some columns (None: all), and their indices in it (None: all)."""

    feature_box: Box | None = None
    indices: IndexArray | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SlicedSource(StoredArraySource):
    """``stored_chunks`` has one flag for each chunk, or is None if all chunks are stored."""

    open_reader: ReaderOpener
    stored_chunks: BoolArray | None

    @staticmethod
    def create(
        metadata: ArrayMetadata,
        axes: Axes,
        open_reader: ReaderOpener,
        stored_chunks: BoolArray | None = None,
    ) -> SlicedSource:
        boundaries = metadata.chunks or [ChunkBoundaries(max(1, size)) for size in axes.shape]
        return SlicedSource(
            info=metadata.create_info(axes),
            metadata=metadata,
            chunk_grid=ChunkGrid(axes, boundaries),
            open_reader=open_reader,
            stored_chunks=stored_chunks,
        )

    def read_masked_batches(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> Iterator[MaskedBatch]:
        selection = self._select_columns(columns)
        with self.open_reader() as read_box:
            for _, start, stop in self.info.chunks.iterate_chunks(rows):
                yield self._read_range(read_box, start, stop, selection, absent)

    @contextmanager
    def open_range_reader(self) -> Iterator[RangeReader]:
        with self.open_reader() as read_box:
            yield lambda start, stop, absent: self._read_range(
                read_box, start, stop, _ColumnSelection(), absent
            )

    def _read_range(
        self,
        read_box: BoxReader,
        start: int,
        stop: int,
        selection: _ColumnSelection,
        absent: AbsentPolicy,
    ) -> MaskedBatch:
        skipped = None
        if is_stored := self.create_stored_predicate():
            indices = list(self.chunk_grid.iterate_column_indices(selection.feature_box))
            skipped = self._find_skipped_rows(start, stop, indices, absent, is_stored)
        if skipped is not None and skipped.all():
            # No value is used, so none is read.
            placeholder = np.broadcast_to(np.zeros((), self.info.schema.dtype), (stop - start, 1))
            return MaskedBatch(start, stop, placeholder, skipped)

        def read_decoded(box: Box) -> Array:
            return self.metadata.decode_values(read_box(box))

        values = self.chunk_grid.axes.read_rows(read_decoded, start, stop, selection.feature_box)
        if selection.indices is not None:
            values = values.take(selection.indices, axis=1)
        return MaskedBatch(start, stop, values, skipped)

    def _select_columns(self, columns: IndexArray | None) -> _ColumnSelection:
        if columns is None or not (shape := self.chunk_grid.axes.feature_shape):
            return _ColumnSelection()
        coordinates = np.unravel_index(columns, shape)
        box = tuple(slice(int(axis.min()), int(axis.max()) + 1) for axis in coordinates)
        box_shape = get_box_shape(box)
        indices = np.ravel_multi_index([axis - axis.min() for axis in coordinates], box_shape)
        is_whole_box = np.array_equal(indices, np.arange(math.prod(box_shape)))
        return _ColumnSelection(box, None if is_whole_box else indices)

    def create_stored_predicate(self) -> ChunkPredicate | None:
        return None if self.stored_chunks is None else self.stored_chunks.item

    def read_chunk(self, chunk: ChunkIndex, box: Box, /) -> StoredChunk | None:
        # A contiguous array has one flag, but is examined in several parts.
        flag_index = chunk if self.metadata.chunks else 0
        if self.stored_chunks is not None and not self.stored_chunks.item(flag_index):
            return None
        with self.open_reader() as read_box:
            return StoredChunk(np.asarray(read_box(box)))

    def _find_skipped_rows(
        self,
        start: int,
        stop: int,
        column_indices: list[ChunkIndex],
        absent: AbsentPolicy,
        is_stored: ChunkPredicate,
    ) -> BoolArray | None:
        """The mask of rows ``start:stop`` that ``absent`` skips, found without reading values."""
        skipped = np.zeros(stop - start, bool)
        for row_index, overlaps in self.chunk_grid.split_rows(start, stop).items():
            for column_index in column_indices:
                chunk = self.chunk_grid.join_indices(row_index, column_index)
                if not is_stored(chunk) and self.should_skip_absent(chunk, start, stop, absent):
                    for overlap in overlaps:
                        overlap.get_batch_view(skipped).fill(True)
                    break
        return skipped if skipped.any() else None

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        metadata, axes = self.metadata, self.chunk_grid.axes
        box, indices = self._select_columns(columns)
        column_count = math.prod(get_box_shape(box)) if box else axes.column_count
        # The previous batch may still be referenced while this one is read.
        copy_count = 2 + (not axes.has_samples_first) + (indices is not None)
        copy_count += not metadata.dtype.isnative
        value_bytes = copy_count * metadata.dtype.itemsize
        value_bytes += UNPACKING_BYTES_PER_VALUE if metadata.packing else 0
        return self.info.max_batch_rows * column_count * value_bytes + metadata.buffer_bytes

    def get_version_token(self, start: int, stop: int, columns: IndexArray | None) -> str | None:
        return self.metadata.get_version_token()

    def is_size_stable(self) -> bool:
        return self.metadata.get_version_token() is not None
