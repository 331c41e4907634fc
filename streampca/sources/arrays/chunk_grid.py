"""Which chunks of an N-d array hold given rows and columns of its table."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from streampca.array_types import Array, IndexArray
from streampca.schema.chunks import ChunkBoundaries
from streampca.sources.arrays.axes import Axes, Box, get_box_shape, get_full_box, split_flat_range

# The index of a chunk along all axes, or along the sample axes or the feature axes alone.
type ChunkIndex = tuple[int, ...]
_ALL = slice(None)


class RowOverlap(NamedTuple):
    """The samples that a chunk shares with ``batch_rows``, which form a box of ``box_shape``."""

    batch_rows: slice
    box_shape: tuple[int, ...]
    in_box: Box
    in_chunk: Box

    def get_batch_view(self, batch: Array) -> Array:
        """These samples of ``batch``, with one axis for each sample axis and one for columns."""
        return batch[self.batch_rows].reshape(*self.box_shape, -1)[self.in_box]


class ColumnBlock(NamedTuple):
    """The chunks at ``chunk_index`` along the feature axes, and their selected columns."""

    chunk_index: ChunkIndex
    # The smallest of the selected columns, as an index of the table.
    first_column: int
    # The same columns, as indices of a chunk's flattened feature axes and of the batch.
    chunk_columns: IndexArray | slice
    batch_columns: IndexArray | slice


class ChunkGrid:
    """The chunk ``boundaries`` along each axis of an array that is read as a table by ``axes``."""

    def __init__(self, axes: Axes, boundaries: Sequence[ChunkBoundaries]) -> None:
        self.axes, self.boundaries = axes, boundaries
        self._sample_boundaries = [boundaries[axis] for axis in axes.samples]
        self._feature_boundaries = [boundaries[axis] for axis in axes.features]
        order = axes.order
        self._inverse_order = None if axes.has_samples_first else [*map(order.index, sorted(order))]
        self._last_split: tuple[IndexArray | None, list[ColumnBlock]] | None = None

    def join_indices(self, row_index: ChunkIndex, column_index: ChunkIndex) -> ChunkIndex:
        """The chunk at ``row_index`` along the sample axes and ``column_index`` along the rest."""
        index = row_index + column_index
        if self._inverse_order is None:
            return index
        return tuple(index[position] for position in self._inverse_order)

    def iterate_row_indices(self) -> Iterator[ChunkIndex]:
        return _iterate_indices(self._sample_boundaries, get_full_box(self.axes.sample_shape))

    def iterate_column_indices(self, feature_box: Box | None = None) -> Iterator[ChunkIndex]:
        feature_box = feature_box or get_full_box(self.axes.feature_shape)
        return _iterate_indices(self._feature_boundaries, feature_box)

    def format_bounds(self, chunk: ChunkIndex) -> str:
        """The array indices that ``chunk`` covers, such as ``[30:40, 3:6]``."""
        extents = (
            f"{boundaries.get_offset(index)}:{min(size, boundaries.get_offset(index + 1))}"
            for boundaries, index, size in zip(self.boundaries, chunk, self.axes.shape, strict=True)
        )
        return f"[{', '.join(extents)}]"

    def split_rows(self, start: int, stop: int) -> dict[ChunkIndex, list[RowOverlap]]:
        """The parts of the batch ``start:stop``, by their chunk index along the sample axes."""
        if len(self._sample_boundaries) == 1:
            # A shortcut for a batch within one chunk row, since small chunks take only 30 µs each.
            (boundaries,) = self._sample_boundaries
            offset = boundaries.get_offset(position := boundaries.find_chunk(start))
            if stop <= boundaries.get_offset(position + 1):
                rows = slice(start - offset, stop - offset)
                return {(position,): [RowOverlap(_ALL, (stop - start,), (_ALL,), (rows,))]}
        overlaps: dict[ChunkIndex, list[RowOverlap]] = {}
        rows = slice(0, 0)
        for box in split_flat_range(self.axes.sample_shape, start, stop):
            shape = get_box_shape(box)
            rows = slice(rows.stop, rows.stop + math.prod(shape))
            for index, in_box, in_chunk in split_box(self._sample_boundaries, box):
                overlaps.setdefault(index, []).append(RowOverlap(rows, shape, in_box, in_chunk))
        return overlaps

    def split_columns(self, columns: IndexArray | None) -> list[ColumnBlock]:
        """The column blocks that hold ``columns``, in C order."""
        # Every batch of a pass asks with the same array object.
        if (split := self._last_split) is None or split[0] is not columns:
            selected = np.arange(self.axes.column_count) if columns is None else columns
            split = self._last_split = columns, self._compute_column_blocks(selected)
        return split[1]

    def _compute_column_blocks(self, columns: IndexArray) -> list[ColumnBlock]:
        shape = self.axes.feature_shape
        block_ids, chunk_columns = np.zeros_like(columns), np.zeros_like(columns)
        coordinates = np.unravel_index(columns, shape) if shape else ()
        chunk_indices = []
        for boundaries, size, positions in zip(
            self._feature_boundaries, shape, coordinates, strict=True
        ):
            chunk_count = boundaries.count_chunks(size)
            offsets = np.array([boundaries.get_offset(index) for index in range(chunk_count + 1)])
            indices = offsets.searchsorted(positions, "right") - 1
            block_ids = block_ids * chunk_count + indices
            chunk_columns = chunk_columns * np.diff(offsets)[indices] + positions - offsets[indices]
            chunk_indices.append(indices)
        order = np.argsort(block_ids, kind="stable")
        return [
            ColumnBlock(
                tuple(int(indices[batch_columns[0]]) for indices in chunk_indices),
                int(columns[batch_columns].min()),
                _to_slice_if_consecutive(chunk_columns[batch_columns]),
                _to_slice_if_consecutive(batch_columns),
            )
            for batch_columns in np.split(order, np.flatnonzero(np.diff(block_ids[order])) + 1)
        ]


def split_box(
    boundaries: Sequence[ChunkBoundaries], box: Box
) -> Iterator[tuple[ChunkIndex, Box, Box]]:
    """Each chunk that intersects ``box``, and the intersection relative to ``box`` and to it."""
    for index in _iterate_indices(boundaries, box):
        pairs = map(_intersect_chunk, boundaries, index, box, strict=True)
        in_box, in_chunk = zip(*pairs, strict=True)
        yield index, in_box, in_chunk


def _iterate_indices(boundaries: Sequence[ChunkBoundaries], box: Box) -> Iterator[ChunkIndex]:
    """The chunks that intersect ``box``, in C order."""
    ranges = [
        range(axis.find_chunk(extent.start), axis.count_chunks(extent.stop))
        for axis, extent in zip(boundaries, box, strict=True)
    ]
    if not ranges:
        return iter([()])
    # `product` would turn the first range, which can have millions of indices, into a tuple.
    return ((first, *rest) for first in ranges[0] for rest in product(*ranges[1:]))


def _intersect_chunk(boundaries: ChunkBoundaries, index: int, extent: slice) -> tuple[slice, slice]:
    """The part of ``extent`` in chunk ``index``, relative to ``extent`` and to the chunk."""
    offset = boundaries.get_offset(index)
    start, stop = max(offset, extent.start), min(boundaries.get_offset(index + 1), extent.stop)
    return slice(start - extent.start, stop - extent.start), slice(start - offset, stop - offset)


def _to_slice_if_consecutive(indices: IndexArray) -> IndexArray | slice:
    """Indexing with a slice gives a view instead of a copy."""
    is_consecutive = (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_consecutive else indices
