""".npy files, read into a reused buffer. A memory map would keep its pages resident."""

import io
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from streampca.array_types import IndexArray
from streampca.batches.validation import check_real_dtype
from streampca.errors import IncompleteError, ReadError
from streampca.filesystem.location import Location
from streampca.linalg.buffers import allocate_aligned
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import Axes
from streampca.sources.arrays.raw import REMOTE_READ_SECONDS, RawArray, open_raw_file
from streampca.sources.base import Batch, ReadCost, Source, SourceInfo, SourceSchema
from streampca.sources.batching import choose_dense_batches, get_table_shape
from streampca.sources.files import get_file_version_token
from streampca.sources.formats import OpenRequest

_MAX_HEADER_BYTES = 10_240
_FORTRAN_BATCH_BYTES = 2**24
_REMOTE_BATCH_BYTES = 2**25


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype[Any]
    data_offset: int

    def compute_strides(self) -> tuple[int, ...]:
        shape, is_fortran_order, dtype, _ = self
        return tuple(
            dtype.itemsize * math.prod(shape[:axis] if is_fortran_order else shape[axis + 1 :])
            for axis in range(len(shape))
        )


@dataclass(frozen=True, eq=False, repr=False)
class NpySource:
    """A .npy file with its samples along axis 0."""

    info: SourceInfo
    file: Location
    header: NpyHeader

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        max_rows = min(self.info.chunks.max_size, rows.stop - rows.start)
        if self.header.is_fortran_order:
            return self._read_fortran_order(rows, columns, max_rows)
        return self._read_c_order(rows, columns, max_rows)

    def _read_c_order(
        self, rows: RowSet, columns: IndexArray | None, max_rows: int
    ) -> Iterator[Batch]:
        _, _, dtype, data_offset = self.header
        column_count = self.info.schema.column_count
        buffer = allocate_aligned((max_rows, column_count), dtype)
        with open_raw_file(self.file) as file:
            for _, start, stop in self.info.chunks.iterate_chunks(rows):
                values = buffer[: stop - start]
                file.read_into(data_offset + start * column_count * dtype.itemsize, values)
                yield Batch(
                    start, stop, values if columns is None else values.take(columns, axis=1)
                )

    def _read_fortran_order(
        self, rows: RowSet, columns: IndexArray | None, max_rows: int
    ) -> Iterator[Batch]:
        shape, _, dtype, data_offset = self.header
        # Columns are numbered in C order, but the file stores them in Fortran order.
        positions = np.arange(self.info.schema.column_count).reshape(shape[1:], order="F").ravel()
        positions = positions if columns is None else positions[columns]
        # Without padding, columns a power of two apart would compete for the same cache sets.
        buffer = allocate_aligned((len(positions), max_rows + 16), dtype).T
        with open_raw_file(self.file) as file:
            for _, start, stop in self.info.chunks.iterate_chunks(rows):
                values = buffer[: stop - start]
                for column, position in zip(values.T, positions.tolist(), strict=True):
                    index = position * shape[0] + start
                    file.read_into(data_offset + index * dtype.itemsize, column)
                yield Batch(start, stop, values)

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        return self.info.estimate_batch_bytes(columns) * (1 if self.file.is_local else 3)

    def get_version_token(self, start: int, stop: int, columns: IndexArray | None) -> str | None:
        return get_file_version_token(self.file.path) if self.file.is_local else None


def open_file(location: Location, request: OpenRequest) -> Source:
    label = location.label
    with open_raw_file(location) as file:
        size, prefix = file.get_size(), file.read_prefix(_MAX_HEADER_BYTES)
        # A file created at full size, as by open_memmap, has holes where it is unwritten.
        has_holes = (
            file.handle is not None
            and size > 0
            and hasattr(os, "SEEK_HOLE")
            and file.handle.seek(0, os.SEEK_HOLE) < size
        )
    fill_value = 0.0 if has_holes else None
    header = _parse_prefix(prefix, label)
    check_real_dtype(header.dtype, label)
    row_count, column_count = get_table_shape(header.shape, label)
    _check_size(size, header.data_offset + row_count * column_count * header.dtype.itemsize, label)
    axes = Axes.from_shape(header.shape, request.sample_dims, label)
    if has_holes or not axes.has_samples_first:
        array = RawArray(location, header.dtype, header.data_offset, header.compute_strides())
        return array.create_source(
            axes, label=label, location=location.canonical_name, fill_value=fill_value
        )
    info = SourceInfo(
        label,
        row_count,
        SourceSchema(column_count, header.dtype, grid=axes.grid),
        *_choose_batches(header, column_count, location.is_local),
        location=location.canonical_name,
        is_portable=True,
    )
    return NpySource(info, location, header)


def _choose_batches(
    header: NpyHeader, column_count: int, is_local: bool
) -> tuple[ChunkBoundaries, ReadCost]:
    row_bytes = max(1, column_count * header.dtype.itemsize)
    if not is_local:
        cost = ReadCost(REMOTE_READ_SECONDS * (column_count if header.is_fortran_order else 1))
        return ChunkBoundaries(max(1, _REMOTE_BATCH_BYTES // row_bytes)), cost
    if header.is_fortran_order:
        # Each column is a separate read, which should be long.
        return ChunkBoundaries(max(1, _FORTRAN_BATCH_BYTES // row_bytes)), ReadCost()
    return choose_dense_batches(column_count, header.dtype.itemsize), ReadCost()


def _parse_prefix(prefix: bytes, label: str) -> NpyHeader:
    try:
        # The header ends with a newline. The search skips its length field, which may hold one.
        return _parse_header(prefix[: prefix.find(b"\n", 12) + 1] or prefix)
    except Exception as error:  # A corrupt header raises many exception types.
        if npy_format.MAGIC_PREFIX.startswith(prefix[:6]) and "EOF" in str(error):
            raise IncompleteError(
                f"{label} is truncated or still being written: its header is incomplete."
            ) from None
        raise ReadError(f"{label} is not a .npy file, or its header is corrupt: {error}") from None


@lru_cache(maxsize=64)
def _parse_header(header: bytes) -> NpyHeader:
    """Cached: parsing takes longer than reading a small file, and many files share a header."""
    stream = io.BytesIO(header)
    is_version_1 = npy_format.read_magic(stream) == (1, 0)
    parse = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    return NpyHeader(*parse(stream), stream.tell())


def _check_size(size: int, expected: int, label: str) -> None:
    if size < expected:
        raise IncompleteError(
            f"{label} is truncated or still being written: it has {size:,} of {expected:,} bytes."
        )
    if size > expected:
        raise IncompleteError(
            f"{label} has {size - expected:,} bytes beyond the array that its header describes. "
            "If several arrays were saved to it, save each to a separate file."
        )
