"""Finding runs of the fill value in stored chunks.

A *slab* is one index along the first sample axis, along which writers append. With one sample axis
it is a row.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from streampca.array_types import Array, BoolArray, IndexArray
from streampca.schema.chunks import ChunkBoundaries
from streampca.sources.arrays.axes import Axes, Box, get_box_shape
from streampca.sources.arrays.chunk_grid import ChunkIndex
from streampca.sources.arrays.metadata import ArrayMetadata

# A contiguous array is examined as if it had chunks of about this many values.
_CONTIGUOUS_CHUNK_VALUES = 2**20


class StoredChunk(NamedTuple):
    """``is_absent`` marks the values in the absent inner chunks of a shard that is read whole."""

    values: Array
    is_absent: BoolArray | None = None


class ChunkReader(Protocol):
    def __call__(self, chunk: ChunkIndex, box: Box, /) -> StoredChunk | None:
        """The undecoded values in ``box``, which ``chunk`` covers, or None if it is absent."""


def find_fill_values(values: Array, fill_value: Any) -> BoolArray:
    is_fill: BoolArray = np.isnan(values) if fill_value != fill_value else values == fill_value
    return is_fill


def find_runs(mask: BoolArray) -> tuple[IndexArray, IndexArray]:
    """The starts and the stops of the runs of true values in a 1-D mask."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


def find_fill_rows(values: Array, fill_value: float) -> BoolArray | None:
    """Which rows hold only ``fill_value``, or None if no row does."""
    # Testing one column first eliminates nearly every row of most data.
    column_count = values.shape[1]
    candidates = np.flatnonzero(find_fill_values(values[:, column_count // 2], fill_value))
    for stride in column_count // 16 + 1, 1:
        if not len(candidates):
            return None
        is_fill = find_fill_values(values[candidates, ::stride], fill_value)
        candidates = candidates[is_fill.all(axis=1)]
    mask = np.zeros(len(values), bool)
    mask[candidates] = True
    return mask if len(candidates) else None


@dataclass(frozen=True)
class SlabGrid:
    """A stored array as a grid of chunks, indexed by chunk row and by chunk *column*.

    A column is the index of a chunk along every axis but that of the slabs.
    """

    metadata: ArrayMetadata
    axes: Axes
    read_chunk: ChunkReader
    # Whether the rows being read are newly appended.
    is_appended: bool

    @property
    def axis(self) -> int:
        return self.axes.samples[0]

    @property
    def slab_count(self) -> int:
        return self.axes.shape[self.axis]

    @property
    def rows_per_slab(self) -> int:
        return self.axes.row_count // self.slab_count

    @property
    def values_per_slab(self) -> int:
        return self.rows_per_slab * self.axes.column_count

    @cached_property
    def boundaries(self) -> list[ChunkBoundaries]:
        if self.metadata.chunks is not None:
            return list(self.metadata.chunks)
        sizes = list(self.axes.shape)
        sizes[self.axis] = max(1, _CONTIGUOUS_CHUNK_VALUES // self.values_per_slab)
        return list(map(ChunkBoundaries, sizes))

    @property
    def chunk_rows(self) -> ChunkBoundaries:
        return self.boundaries[self.axis]

    @cached_property
    def columns(self) -> list[ChunkIndex]:
        counts = list(
            map(ChunkBoundaries.count_chunks, self.boundaries, self.axes.shape, strict=True)
        )
        del counts[self.axis]
        return list(itertools.product(*map(range, counts)))

    @cached_property
    def values_per_chunk(self) -> int:
        sizes = zip(self.boundaries, self.axes.shape, strict=True)
        return math.prod(min(boundaries.max_size, size) for boundaries, size in sizes)

    def split_index(self, chunk: ChunkIndex) -> tuple[int, ChunkIndex]:
        """The chunk row and the column of ``chunk``."""
        return chunk[self.axis], chunk[: self.axis] + chunk[self.axis + 1 :]

    def get_slabs(self, chunk_row: int) -> tuple[int, int]:
        offsets = self.chunk_rows.get_offset(chunk_row), self.chunk_rows.get_offset(chunk_row + 1)
        return offsets[0], min(offsets[1], self.slab_count)

    def get_box(self, chunk_row: int, column: ChunkIndex) -> tuple[ChunkIndex, Box]:
        """The index of a chunk, and its extent without the padding of an edge chunk."""
        chunk = (*column[: self.axis], chunk_row, *column[self.axis :])
        return chunk, tuple(
            slice(boundaries.get_offset(index), min(size, boundaries.get_offset(index + 1)))
            for boundaries, index, size in zip(self.boundaries, chunk, self.axes.shape, strict=True)
        )

    def count_column_values(self, column: ChunkIndex) -> int:
        """The number of values that one slab has in ``column``."""
        sizes = get_box_shape(self.get_box(0, column)[1])
        return math.prod(sizes) // sizes[self.axis]

    def read_fill_mask(self, chunk_row: int, column: ChunkIndex) -> BoolArray | None:
        """The stored fill values of a chunk, with one row per slab, or None if it is absent."""
        if (stored := self.read_chunk(*self.get_box(chunk_row, column))) is None:
            return None
        is_fill = find_fill_values(stored.values, self.metadata.fill_value)
        if stored.is_absent is not None:
            is_fill &= ~stored.is_absent
        return np.moveaxis(is_fill, self.axis, 0).reshape(is_fill.shape[self.axis], -1)

    def read_fill_slabs(self, chunk_row: int, column: ChunkIndex) -> BoolArray | None:
        """Which slabs of a chunk hold only the fill value, or None if the chunk is absent."""
        if (stored := self.read_chunk(*self.get_box(chunk_row, column))) is None:
            return None
        other_axes = tuple(axis for axis in range(stored.values.ndim) if axis != self.axis)
        return np.asarray(find_fill_values(stored.values, self.metadata.fill_value).all(other_axes))

    def find_run_start(self, stop: int, columns: list[ChunkIndex], lower_bound: int = 0) -> int:
        """The start of the slabs before ``stop`` that hold only the fill value in ``columns``."""
        while stop > lower_bound:
            chunk_row = self.chunk_rows.find_chunk(stop - 1)
            offset = start = self.get_slabs(chunk_row)[0]
            for column in columns:
                is_fill = self.read_fill_slabs(chunk_row, column)
                if is_fill is not None and len(data := np.flatnonzero(~is_fill[: stop - offset])):
                    start = max(start, offset + int(data[-1]) + 1)
                if start == stop:
                    break
            if start > offset:
                return max(start, lower_bound)
            stop = offset
        return lower_bound

    def find_run_stop(self, start: int, columns: list[ChunkIndex]) -> int:
        """The end of the slabs from ``start`` on that hold only the fill value in ``columns``."""
        while start < self.slab_count:
            chunk_row = self.chunk_rows.find_chunk(start)
            offset, chunk_stop = self.get_slabs(chunk_row)
            stop = chunk_stop
            for column in columns:
                is_fill = self.read_fill_slabs(chunk_row, column)
                if is_fill is not None and len(data := np.flatnonzero(~is_fill[start - offset :])):
                    stop = min(stop, start + int(data[0]))
                if stop == start:
                    break
            if stop < chunk_stop:
                return stop
            start = stop
        return start

    def has_stored_fill_slabs(self, start: int, stop: int) -> bool:
        """Whether the slabs ``start:stop`` of one chunk row are stored fill in every column."""
        chunk_row = self.chunk_rows.find_chunk(start)
        offset = self.get_slabs(chunk_row)[0]
        masks = (self.read_fill_mask(chunk_row, column) for column in self.columns)
        return all(m is not None and m[start - offset : stop - offset].all() for m in masks)

    def has_absent_values(self, start: int, stop: int, column: ChunkIndex | None) -> bool:
        """Whether the slabs ``start:stop`` of ``column`` (None: all) intersect an absent chunk."""
        chunk_rows = range(self.chunk_rows.find_chunk(start), self.chunk_rows.count_chunks(stop))
        for chunk_row in chunk_rows:
            offset = self.get_slabs(chunk_row)[0]
            slabs = slice(max(0, start - offset), stop - offset)
            for each in self.columns if column is None else [column]:
                if (stored := self.read_chunk(*self.get_box(chunk_row, each))) is None:
                    return True
                is_absent = stored.is_absent
                if is_absent is not None and np.moveaxis(is_absent, self.axis, 0)[slabs].any():
                    return True
        return False

    def get_spread_chunk_row(self, position: int, slab_stop: int) -> int | None:
        """The chunk rows before ``slab_stop``, permuted so that any prefix is spread evenly."""
        if position >= (count := self.chunk_rows.count_chunks(slab_stop)):
            return None
        # A stride near the golden ratio, coprime to the count so that no chunk row repeats.
        stride = next(n for n in itertools.count(int(0.618 * count)) if math.gcd(n, count) == 1)
        return position * stride % count
