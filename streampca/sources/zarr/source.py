"""The reader of Zarr arrays, which assembles batches from a prefetched stream of chunks."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import zarr

from streampca.array_types import Array, IndexArray
from streampca.batches.packing import UNPACKING_BYTES_PER_VALUE, Packing
from streampca.batches.valid_range import create_packing
from streampca.batches.validation import check_real_dtype
from streampca.errors import ReadError
from streampca.filesystem.location import Location
from streampca.filesystem.prefetch import prefetch_next
from streampca.linalg.buffers import ScratchBuffer
from streampca.options import AbsentPolicy
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import Axes, Box, get_box_shape, get_full_box
from streampca.sources.arrays.chunk_grid import ChunkGrid, ChunkIndex, ColumnBlock, RowOverlap
from streampca.sources.arrays.fill_runs import StoredChunk
from streampca.sources.arrays.metadata import ArrayMetadata
from streampca.sources.arrays.stored import (
    ChunkPredicate,
    MaskedBatch,
    RangeReader,
    StoredArraySource,
)
from streampca.sources.zarr.chunk_store import LARGE_CHUNK_BYTES, ChunkStore, ShardIndexCache

_MAX_PREFETCH_BYTES = 2**26
# The most requests in flight for a remote array that is read by chunk rows, and for any other.
_MAX_CHUNK_ROW_REQUESTS, _MAX_OTHER_REQUESTS = 32, 8
# A local chunk of such a size is read on another thread while the previous one is processed.
_READ_AHEAD_BYTES = range(LARGE_CHUNK_BYTES, 2**25)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ZarrSource(StoredArraySource):
    store: ChunkStore
    reads_ahead: bool
    # Whether each batch is one chunk row of axis 0, along which writers append.
    reads_chunk_rows: bool

    def read_masked_batches(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> Iterator[MaskedBatch]:
        return _BatchReader(self, columns, absent, {}).read_batches(rows, self.info.chunks)

    @contextmanager
    def open_range_reader(self) -> Iterator[RangeReader]:
        cache: ShardIndexCache = {}

        def read_range(start: int, stop: int, absent: AbsentPolicy) -> MaskedBatch:
            reader = _BatchReader(self, None, absent, cache)
            (batch,) = reader.read_batches(RowSet.from_bounds(start, stop), ChunkBoundaries(stop))
            native_dtype = batch.values.dtype.newbyteorder("=")
            return batch._replace(values=np.require(batch.values, native_dtype, ["C", "W"]))

        yield read_range

    def read_chunk(self, chunk: ChunkIndex, box: Box, /) -> StoredChunk | None:
        if (data := self.store.fetch(chunk, {})) is None:
            return None
        rows = box[self.chunk_grid.axes.samples[0]]
        stored = self.decode_chunk(data, chunk, rows.start, rows.stop)
        extent = get_full_box(get_box_shape(box))
        is_absent = None if stored.is_absent is None else stored.is_absent[extent]
        return StoredChunk(stored.values[extent], is_absent)

    def decode_chunk(
        self,
        data: Array,
        chunk: ChunkIndex,
        start: int,
        stop: int,
        buffer: ScratchBuffer | None = None,
        finds_absent: bool = True,
    ) -> StoredChunk:
        """The chunk with its padding. The rows ``start:stop`` are named in errors."""
        decoder, shape = self.store.decoder, self.store.get_chunk_shape(chunk)
        try:
            values = decoder.decode_chunk(data, shape, buffer or ScratchBuffer())
            if decoder.decodes_shards and finds_absent:
                return StoredChunk(values, decoder.find_absent_values(data, values))
        except Exception as error:  # Each codec has its own exception types.
            raise ReadError(
                f"{self.describe_chunk(chunk, start, stop)} is corrupt: {str(error).rstrip('.')}."
            ) from None
        return StoredChunk(values)

    def create_stored_predicate(self) -> ChunkPredicate:
        return partial(self.store.is_stored, cache={})

    def _list_column_indices(self, columns: IndexArray | None) -> list[ChunkIndex]:
        return [block.chunk_index for block in self.chunk_grid.split_columns(columns)]

    def describe_chunk(self, chunk: ChunkIndex, start: int, stop: int) -> str:
        name, label = self.store.describe_chunk(chunk), self.info.label
        if self.reads_chunk_rows:
            return f"{name} of {label} (rows {start}:{stop})"
        return f"{name} {self.chunk_grid.format_bounds(chunk)} of {label}"

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        shape, metadata = self.chunk_grid.axes.shape, self.metadata
        has_whole_rows = self.store.get_chunk_shape((0,) * len(shape))[1:] == shape[1:]
        yields_views = self.reads_chunk_rows and has_whole_rows and columns is None
        value_bytes = 0 if yields_views else metadata.dtype.itemsize
        value_bytes += UNPACKING_BYTES_PER_VALUE if metadata.packing else 0
        column_count = self.info.schema.column_count if columns is None else len(columns)
        return metadata.buffer_bytes + self.info.max_batch_rows * column_count * value_bytes

    def is_size_stable(self) -> bool:
        return self.store.get_metadata_version_token() is not None


class _BatchReader:
    """The buffers of one read of a `ZarrSource`, which every batch reuses."""

    def __init__(
        self,
        source: ZarrSource,
        columns: IndexArray | None,
        absent: AbsentPolicy,
        cache: ShardIndexCache,
    ) -> None:
        self._source, self._absent, self._cache = source, absent, cache
        self._grid, self._axis_order = source.chunk_grid, source.chunk_grid.axes.order
        self._blocks = self._grid.split_columns(columns)
        self._column_count = source.info.schema.column_count if columns is None else len(columns)
        self._decode_buffer = ScratchBuffer()
        self._batch_buffer: Array | None = None

    def read_batches(self, rows: RowSet, batches: ChunkBoundaries) -> Iterator[MaskedBatch]:
        packing = self._source.metadata.packing
        max_rows = min(batches.max_size, rows.stop - rows.start)
        with closing(self._fetch_chunks(rows, batches)) as stream:
            for _, start, stop in batches.iterate_chunks(rows):
                batch = self._assemble_batch(stream, start, stop, max_rows)
                yield batch._replace(values=packing.unpack(batch.values)) if packing else batch

    def _fetch_chunks(self, rows: RowSet, batches: ChunkBoundaries) -> Generator[Array | None]:
        """The stored bytes of each chunk of each batch. Prefetching continues across batches."""
        source, grid = self._source, self._grid
        chunks = (
            grid.join_indices(row_index, block.chunk_index)
            for _, start, stop in batches.iterate_chunks(rows)
            for row_index in grid.split_rows(start, stop)
            for block in self._blocks
        )
        is_sequential = source.max_requests == 1 and not source.reads_ahead
        buffer = ScratchBuffer() if is_sequential else None
        stream = source.store.fetch_all(chunks, self._cache, source.max_requests, buffer)
        return prefetch_next(stream) if source.reads_ahead else stream

    def _assemble_batch(
        self, stream: Iterator[Array | None], start: int, stop: int, max_rows: int
    ) -> MaskedBatch:
        row_blocks, row_count = self._grid.split_rows(start, stop), stop - start
        skipped = None
        for row_index, overlaps in row_blocks.items():
            for block in self._blocks:
                chunk = self._grid.join_indices(row_index, block.chunk_index)
                parts, should_skip = self._decode_parts(
                    next(stream), chunk, overlaps, block, start, stop
                )
                if should_skip:
                    skipped = np.zeros(row_count, bool) if skipped is None else skipped
                    for overlap in overlaps:
                        overlap.get_batch_view(skipped).fill(True)
                if len(row_blocks) == len(self._blocks) == len(parts) == 1:
                    # The batch is within one chunk, so it is not copied.
                    return MaskedBatch(start, stop, parts[0].reshape(row_count, -1), skipped)
                values = self._get_batch_buffer(max_rows)[:row_count]
                for overlap in overlaps:
                    overlap.get_batch_view(values)[..., block.batch_columns] = parts.pop(0)
        return MaskedBatch(start, stop, values, skipped)

    def _get_batch_buffer(self, max_rows: int) -> Array:
        if self._batch_buffer is None:
            axes = self._grid.axes
            # With the same innermost axis as the chunks, copying them transposes nothing.
            is_column_major = len(axes.shape) - 1 in axes.samples
            self._batch_buffer = np.empty(
                (max_rows, self._column_count),
                self._source.metadata.native_dtype,
                "F" if is_column_major else "C",
            )
        return self._batch_buffer

    def _decode_parts(
        self,
        data: Array | None,
        chunk: ChunkIndex,
        overlaps: list[RowOverlap],
        block: ColumnBlock,
        start: int,
        stop: int,
    ) -> tuple[list[Array], bool]:
        """The values of ``chunk`` for each of ``overlaps``, and whether to skip their rows."""
        source, store = self._source, self._source.store
        shape = store.get_chunk_shape(chunk)
        if data is None:
            store.check_array_exists()
            should_skip = source.should_skip_absent(chunk, start, stop, self._absent)
            fill = np.full((), source.metadata.fill_value, source.metadata.native_dtype)
            return self._select_parts(np.broadcast_to(fill, shape), overlaps, block), should_skip
        values, is_absent = source.decode_chunk(
            data, chunk, start, stop, self._decode_buffer, finds_absent=self._absent != "fill"
        )
        if is_absent is not None and any(
            map(np.any, self._select_parts(is_absent, overlaps, block))
        ):
            # Such a shard is read as one chunk, so skipping it would drop its stored rows too.
            source.should_skip_absent(chunk, start, stop, "error")
        return self._select_parts(values, overlaps, block), False

    def _select_parts(
        self, chunk_values: Array, overlaps: list[RowOverlap], block: ColumnBlock
    ) -> list[Array]:
        transposed, parts = chunk_values.transpose(self._axis_order), []
        for overlap in overlaps:
            part = transposed[overlap.in_chunk]
            sample_shape = part.shape[: len(overlap.in_chunk)]
            parts.append(part.reshape(*sample_shape, -1)[..., block.chunk_columns])
        return parts


def create_zarr_source(
    array: zarr.Array[Any],
    axes: Axes,
    *,
    label: str,
    location: str | None,
    directory: Location | None,
    is_component: bool = False,
) -> ZarrSource:
    """``is_component``: the array is part of a sparse matrix, and is read by arbitrary ranges."""
    check_real_dtype(array.dtype, label)
    store = ChunkStore(array, label, directory)
    reads_chunk_rows = axes.has_samples_first and not is_component
    max_requests = 1
    if store.is_remote:
        limit = _MAX_CHUNK_ROW_REQUESTS if reads_chunk_rows else _MAX_OTHER_REQUESTS
        max_requests = min(max(_MAX_PREFETCH_BYTES // store.chunk_bytes, 2), limit)
    reads_ahead = (
        reads_chunk_rows and not store.is_remote and store.chunk_bytes in _READ_AHEAD_BYTES
    )
    # Chunks in flight, the one being decoded, the previous one, and a transposed copy.
    chunk_count = store.count_fetched_chunks(max_requests) + reads_ahead + 2
    chunk_count += not axes.has_samples_first
    metadata = ArrayMetadata(
        label=label,
        dtype=array.dtype,
        location=location,
        is_portable=location is not None,
        chunks=store.boundaries,
        packing=_create_packing(array, axes, label, store),
        fill_value=array.fill_value or 0,
        seconds_per_read=_estimate_chunk_row_seconds(array, axes, store)
        if reads_chunk_rows
        else 1e-4,
        buffer_bytes=chunk_count * store.chunk_bytes,
    )
    return ZarrSource(
        info=metadata.create_info(axes, store.boundaries[0] if reads_chunk_rows else None),
        metadata=metadata,
        chunk_grid=ChunkGrid(axes, store.boundaries),
        max_requests=max_requests,
        store=store,
        reads_ahead=reads_ahead,
        reads_chunk_rows=reads_chunk_rows,
    )


def _estimate_chunk_row_seconds(array: zarr.Array[Any], axes: Axes, store: ChunkStore) -> float:
    chunk_row_bytes = axes.column_count * store.boundaries[0].max_size * array.dtype.itemsize
    return max(1, chunk_row_bytes / store.chunk_bytes) * (5e-5 if store.local_path else 2e-3)


def _create_packing(
    array: zarr.Array[Any], axes: Axes, label: str, store: ChunkStore
) -> Packing | None:
    # The fill value marks missing values only in an array that xarray wrote in Zarr v2.
    is_xarray_v2 = array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in array.attrs
    marker = array.fill_value if is_xarray_v2 else None
    return create_packing(
        array.attrs,
        array.dtype,
        axes.shape,
        label,
        lambda box: np.asarray(array[box]),
        column_count=axes.flat_column_count,
        chunk_shape=[boundaries.max_size for boundaries in store.boundaries],
        extra_marker=marker,
    )
