"""Arrow IPC files and streams, including Feather 2."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from streampca.array_types import IndexArray
from streampca.batches.arrow import convert_schema
from streampca.errors import IncompleteError, ReadError
from streampca.filesystem.location import Location
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.schema.table import TableSchema
from streampca.sources.formats import OpenRequest
from streampca.sources.tables.file import (
    RecordBatches,
    TableFileSource,
    choose_batch_rows,
    create_file_changed_error,
    create_file_info,
    estimate_seek_seconds,
    open_binary,
)

_FILE_MAGIC, _STREAM_MAGIC = b"ARROW1", b"\xff" * 4
# Releasing mapped pages costs as much as copying a batch, so it is done once for this many batches.
_BATCHES_PER_RELEASE = 4


class _Encoding(NamedTuple):
    """``is_mapped``: the file is local and uncompressed, so batches are views of a memory map."""

    is_stream: bool
    is_mapped: bool = False

    def open_reader(self, data: Any, fields: list[int] | None = None) -> Any:
        data.seek(0)
        # Arrow copies the included fields even from a memory map, so there `select` is used.
        included_fields = None if self.is_mapped else fields
        options = pa.ipc.IpcReadOptions(included_fields=included_fields, use_threads=False)
        return (pa.ipc.open_stream if self.is_stream else pa.ipc.open_file)(data, options=options)

    def select(self, batch: pa.RecordBatch, fields: list[int]) -> pa.RecordBatch:
        """The ``fields`` of a batch from ``open_reader(data, fields)``."""
        return batch.select(fields) if self.is_mapped else batch

    def read_all(self, data: Any, fields: list[int]) -> RecordBatches:
        start = 0
        for batch in _iterate_batches(self.open_reader(data, fields)):
            yield start, self.select(batch, fields)
            start += len(batch)


@dataclass(frozen=True, eq=False)
class ArrowSource(TableFileSource):
    encoding: _Encoding
    # The record batches as they were written.
    stored_batches: ChunkBoundaries

    def read_record_batches(self, rows: RowSet, fields: list[int], is_raw: bool) -> RecordBatches:
        batch_rows = self.info.chunks.max_size
        with _map_file(self.file) as (data, release_pages):
            for start, batch in self._read_stored(data, rows, fields):
                # A corrupt length would otherwise cause a read beyond the end of the file.
                batch.validate()
                offsets = range(max(0, rows.start - start), len(batch), batch_rows)
                for batch_count, offset in enumerate(offsets, 1):
                    yield start + offset, batch.slice(offset, batch_rows)
                    if not batch_count % _BATCHES_PER_RELEASE:
                        release_pages()
                release_pages()

    def _read_stored(self, data: Any, rows: RowSet, fields: list[int]) -> RecordBatches:
        """The stored batches that contain ``rows``, or all of them if the file is a stream."""
        if self.encoding.is_stream:
            yield from self.encoding.read_all(data, fields)
            return
        reader = self.encoding.open_reader(data, fields)
        for index, _, _ in self.stored_batches.iterate_chunks(rows):
            if len(batch := reader.get_batch(index)) != self.stored_batches.get_size(index):
                raise create_file_changed_error(self.file)
            yield self.stored_batches.get_offset(index), self.encoding.select(batch, fields)

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        table = self.table_schema
        selection = table.select_fields(columns, self.info.label)
        # A compressed or remote record batch can only be read whole.
        stored_rows = 0 if self.encoding.is_mapped else 3 * self.stored_batches.max_size
        resident_rows = (2 + _BATCHES_PER_RELEASE) * choose_batch_rows(table)
        row_count = stored_rows + min(resident_rows, 3 * self.info.row_count)
        return int(row_count * selection.stored_value_count * selection.dtype.itemsize)


def open_file(file: Location, request: OpenRequest) -> ArrowSource:
    with open_binary(file) as handle:
        magic = handle.read(len(_FILE_MAGIC))
    is_stream = not _FILE_MAGIC.startswith(magic)
    if is_stream and not _STREAM_MAGIC.startswith(magic[:4]):
        raise ReadError(f"{file.label} is not an Arrow IPC file or stream, or is corrupt.")
    with _map_file(file) as (data, release_pages):
        try:
            encoding, table, batch_sizes = _scan_file(file, is_stream, data, release_pages)
        except (pa.ArrowInvalid, OSError) as error:
            raise IncompleteError(
                f"{file.label} is truncated or still being written: {file.describe_error(error)}"
            ) from None
    # To reach a batch of a stream, all earlier batches are read, which is free only if mapped.
    chunk_sizes = [sum(batch_sizes)] if is_stream and not encoding.is_mapped else batch_sizes
    info = create_file_info(
        file,
        table,
        chunk_sizes,
        choose_batch_rows(table),
        seconds_per_chunk=1e-4 if file.is_local else estimate_seek_seconds(file),
        is_chunked=not encoding.is_mapped,
    )
    return ArrowSource(info, file, encoding, ChunkBoundaries(batch_sizes))


def _scan_file(
    file: Location, is_stream: bool, data: Any, release_pages: Callable[[], None]
) -> tuple[_Encoding, TableSchema, list[int]]:
    """The encoding, the schema, and each record batch's row count, read from the smallest field."""
    reader = _Encoding(is_stream).open_reader(data)
    is_mapped = file.is_local and _is_zero_copy(next(filter(len, _iterate_batches(reader)), None))
    encoding = _Encoding(is_stream, is_mapped)

    def read_field(field: int) -> Iterator[pa.Array]:
        return (batch.column(0) for _, batch in encoding.read_all(data, [field]))

    table = convert_schema(reader.schema, read_field, file.label)
    smallest_field = sorted(range(len(table.fields)), key=table.field_sizes.__getitem__)[:1]
    batch_sizes = []
    for _, batch in encoding.read_all(data, smallest_field):
        batch_sizes.append(len(batch))
        release_pages()
    return encoding, table, batch_sizes


@contextmanager
def _map_file(file: Location) -> Iterator[tuple[Any, Callable[[], None]]]:
    """The file, memory-mapped if it is local, and a function that releases the pages read."""
    with open_binary(file) as handle:
        if file.is_local and handle.size():
            mapping = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
            yield (
                pa.BufferReader(pa.py_buffer(mapping)),
                lambda: mapping.madvise(mmap.MADV_DONTNEED),
            )
        else:
            yield handle, lambda: None


def _iterate_batches(reader: Any) -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchReader):
        yield from reader
    else:
        yield from map(reader.get_batch, range(reader.num_record_batches))


def _is_zero_copy(batch: pa.RecordBatch | None) -> bool:
    """A mutable buffer is not a view of the read-only map, so it has been decompressed."""
    columns = () if batch is None else batch.columns
    buffers = (buffer for column in columns for buffer in column.buffers())
    return not any(buffer and buffer.size and buffer.is_mutable for buffer in buffers)
