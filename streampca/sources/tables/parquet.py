"""Parquet files, decoded one batch at a time, so that a row group of any size fits in memory."""

import io
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streampca.array_types import IndexArray
from streampca.batches.arrow import convert_schema
from streampca.errors import IncompleteError, ReadError
from streampca.filesystem.location import Location
from streampca.filesystem.prefetch import prefetch_next
from streampca.schema.row_set import RowSet
from streampca.schema.table import LIST_SAMPLE_ROWS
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

_MAGIC = b"PAR1"
# A remote row group up to this size is fetched whole, in a few large requests.
_MAX_PREBUFFERED_GROUP_BYTES = 2**26
# A local file up to this size is read in one call, instead of one for each column.
_MAX_PRELOADED_FILE_BYTES = 2**16
# One task reads a whole row group, so a larger one is decoded on additional threads.
_MAX_SERIAL_GROUP_BYTES = 2**26
# Arrow decodes the columns in parallel, so one thread that converts them would be the bottleneck.
_CONVERSION_THREAD_COUNT = 4
# Scalar fields are decoded about this many rows at a time, to keep each dictionary in the cache.
_SCALAR_DECODE_ROWS = 70_000
# Shorter row groups are read together, to make full batches. Joining longer ones costs a copy.
_MIN_SEPARATE_GROUP_ROWS = 16_384
# A column's reader holds a dictionary and a page, which writers limit to about 1 MB each.
_COLUMN_READER_BYTES = 5 * 2**19


@dataclass(frozen=True, eq=False)
class ParquetSource(TableFileSource):
    """Each chunk is a row group. A batch may span several short ones."""

    # The size and modification time of a local file when it was opened.
    version: tuple[int, int] | None
    max_group_bytes: int
    is_prebuffered: bool
    # Whether consecutive row groups are read together.
    joins_groups: bool

    @property
    def _has_large_groups(self) -> bool:
        return self.max_group_bytes > _MAX_SERIAL_GROUP_BYTES

    @property
    def _group_count(self) -> int:
        return self.info.chunks.count_chunks(self.info.row_count)

    @property
    def conversion_thread_count(self) -> int:
        return _CONVERSION_THREAD_COUNT if self._has_large_groups else 1

    def read_record_batches(self, rows: RowSet, fields: list[int], is_raw: bool) -> RecordBatches:
        table, is_threaded = self.table_schema, self._has_large_groups
        names = [table.fields[field].name for field in fields]
        batch_rows = choose_batch_rows(table)
        decode_rows = self._choose_decode_rows(fields)
        groups = [index for index, _, _ in self.info.chunks.iterate_chunks(rows)]
        with open_binary(self.file) as handle:
            reader = self._reopen(handle, is_shared=len(groups) < self._group_count)
            for run in self._join_short_groups(groups):
                start = self.info.chunks.get_offset(run[0])
                size = min(decode_rows, rows.stop - start)
                batches = reader.iter_batches(size, run, names, use_threads=is_threaded)
                with closing(prefetch_next(batches) if is_threaded else batches) as batches:
                    for batch in batches:
                        # A name such as "a.b" also selects the nested field with that path.
                        batch = batch if batch.num_columns == len(names) else batch.select(names)
                        for offset in range(0, len(batch), batch_rows):
                            yield start + offset, batch.slice(offset, batch_rows)
                        start += len(batch)

    def _reopen(self, handle: Any, is_shared: bool) -> pq.ParquetFile:
        """``is_shared``: other tasks read the rest of the file, so its footer is cached."""
        if _get_version(self.file) != self.version:
            raise create_file_changed_error(self.file)
        is_preloaded = self.version is not None and self.version[0] <= _MAX_PRELOADED_FILE_BYTES
        buffer_size = 2**16 if self.file.is_local else 2**20
        reader = pq.ParquetFile(
            pa.BufferReader(handle.read_buffer()) if is_preloaded else handle,
            metadata=_read_footer(self) if is_shared else None,
            buffer_size=0 if self.is_prebuffered or is_preloaded else buffer_size,
            pre_buffer=self.is_prebuffered,
            page_checksum_verification=True,
        )
        if reader.metadata.num_rows != self.info.row_count:
            raise create_file_changed_error(self.file)
        return reader

    def _join_short_groups(self, groups: list[int]) -> list[list[int]]:
        """Runs of consecutive row groups that are read together."""
        if not self.joins_groups:
            return [[group] for group in groups]
        runs = groupby(enumerate(groups), lambda pair: pair[1] - pair[0])
        return [[group for _, group in run] for _, run in runs]

    def _choose_decode_rows(self, fields: list[int]) -> int:
        table = self.table_schema
        batch_rows = choose_batch_rows(table)
        if sum(map(table.field_sizes.__getitem__, fields)) > len(fields):
            return batch_rows
        return batch_rows * max(1, _SCALAR_DECODE_ROWS // batch_rows)

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        info, table = self.info, self.table_schema
        _, fields, dtype, values_per_row = table.select_fields(columns, info.label)
        # The current and next batches, and the repetition and definition levels of list values.
        value_bytes = 3 * dtype.itemsize + 8 * (values_per_row > len(fields))
        row_count = min(self._choose_decode_rows(fields), info.row_count)
        page_bytes = len(fields) * (_COLUMN_READER_BYTES + 2**20 * (not self.file.is_local))
        # Each conversion holds a batch in both layouts.
        batch_count = self._has_large_groups * (2 * _CONVERSION_THREAD_COUNT + 1)
        transposed_bytes = batch_count * info.chunks.max_size * info.row_bytes
        return int(
            row_count * values_per_row * value_bytes
            + transposed_bytes
            + min(page_bytes, 2 * self.max_group_bytes)
            + self.is_prebuffered * self.max_group_bytes
        )


# The footers of a whole directory would not fit in memory.
@lru_cache(maxsize=4)
def _read_footer(source: ParquetSource) -> pq.FileMetaData:
    with open_binary(source.file) as handle:
        return pq.read_metadata(handle)


def _get_version(file: Location) -> tuple[int, int] | None:
    status = os.stat(file.path) if file.is_local else None
    return status and (status.st_size, status.st_mtime_ns)


def open_file(file: Location, request: OpenRequest) -> ParquetSource:
    with open_binary(file) as handle:
        version = _get_version(file)
        reader = _open_reader(handle, file.label)
        schema, footer = reader.schema_arrow, reader.metadata

        def read_field(field: int) -> Iterator[pa.Array]:
            name = schema.names[field]
            batches = reader.iter_batches(LIST_SAMPLE_ROWS, columns=[name], use_threads=False)
            return (batch.column(name) for batch in batches)

        table = convert_schema(schema, read_field, file.label)
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    group_sizes = [group.num_rows for group in groups]
    max_group_bytes = max((group.total_byte_size for group in groups), default=0)
    is_prebuffered = not file.is_local and max_group_bytes <= _MAX_PREBUFFERED_GROUP_BYTES
    joins_groups = not is_prebuffered and sum(group_sizes) < _MIN_SEPARATE_GROUP_ROWS * len(groups)
    batch_rows, seek_seconds = choose_batch_rows(table), estimate_seek_seconds(file)
    info = create_file_info(
        file, table, group_sizes, batch_rows, seek_seconds, is_joined=joins_groups
    )
    return ParquetSource(info, file, version, max_group_bytes, is_prebuffered, joins_groups)


def _open_reader(handle: Any, label: str) -> pq.ParquetFile:
    """Raises `IncompleteError` if the footer, which is written last, is missing."""
    try:
        return pq.ParquetFile(handle, buffer_size=2**16, pre_buffer=False)
    except OSError, ValueError:
        size = handle.seek(0, io.SEEK_END)
        handle.seek(0)
        if not _MAGIC.startswith(handle.read(4)):
            raise ReadError(f"{label} is not a Parquet file, or is corrupt.") from None
        handle.seek(max(0, size - 4))
        if size < 12 or handle.read(4) != _MAGIC:
            raise IncompleteError(
                f"{label} is truncated or still being written: it has no Parquet footer."
            ) from None
        raise
