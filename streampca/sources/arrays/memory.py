"""NumPy arrays and memory maps in this process."""

import copy
import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from streampca.array_types import Array, IndexArray
from streampca.batches.frames import stack_list_column
from streampca.batches.validation import check_real_dtype, to_real_array
from streampca.schema.grid import Grid
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import Axes, Box, SampleDims
from streampca.sources.base import Batch, SourceInfo, SourceSchema
from streampca.sources.batching import choose_dense_batches, get_table_shape


@dataclass(frozen=True, eq=False, repr=False)
class ArraySource:
    """An array whose first ``sample_ndim`` axes are the sample axes.

    ``array`` starts at row ``first_row``, so that a slice of it keeps its row indices.
    """

    info: SourceInfo
    array: Array
    first_row: int
    sample_ndim: int

    @staticmethod
    def from_array(data: Any, label: str, first_row: int = 0, sample_ndim: int = 1) -> ArraySource:
        array = _to_array(data, label)
        check_real_dtype(array.dtype, label)
        row_count, _ = get_table_shape(array.shape, label)
        row_count *= math.prod(array.shape[1:sample_ndim])
        feature_shape = array.shape[sample_ndim:]
        column_count = math.prod(feature_shape)
        grid = Grid(feature_shape) if len(feature_shape) > 1 else None
        memmap = _find_memmap(array)
        mapped_path = None if memmap is None else memmap.filename
        info = SourceInfo(
            label,
            first_row + row_count,
            SourceSchema(column_count, array.dtype, grid=grid),
            choose_dense_batches(column_count, array.dtype.itemsize),
            dependencies=(os.path.realpath(mapped_path),) if mapped_path else (),
        )
        return ArraySource(info, array, first_row, sample_ndim)

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        for _, start, stop in self.info.chunks.iterate_chunks(rows):
            low, high = start - self.first_row, stop - self.first_row
            if self.sample_ndim == 1:
                accessed = part = self.array[low:high]
            else:
                axes = Axes(self.array.shape, tuple(range(self.sample_ndim)))
                accessed, part = self.array, axes.read_rows(self._read_box, low, high)
            yield Batch(start, stop, self._to_table(part, columns))
            _release_pages(accessed)

    def _read_box(self, box: Box) -> Array:
        return to_real_array(self.array[box], self.info.label)

    def _to_table(self, part: Array, columns: IndexArray | None) -> Array:
        values = to_real_array(part, self.info.label).reshape(-1, self.info.schema.column_count)
        return values if columns is None else values.take(columns, axis=1)

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        if self.sample_ndim > 1:
            return 2 * self.info.estimate_batch_bytes(columns)
        is_plain_table = type(self.array) is np.ndarray and self.array.ndim <= 2
        yields_views = is_plain_table and columns is None and _find_memmap(self.array) is None
        return 0 if yields_views else self.info.estimate_batch_bytes(columns)

    def slice_rows(self, rows: RowSet) -> ArraySource:
        stride = math.prod(self.array.shape[1 : self.sample_ndim])
        low, high = (
            (rows.start - self.first_row) // stride,
            -((self.first_row - rows.stop) // stride),
        )
        first_row = self.first_row + low * stride
        return copy.replace(self, array=self.array[low:high], first_row=first_row)


def create_array_source(
    data: Any, label: str, sample_dims: SampleDims, first_row: int = 0
) -> ArraySource:
    data = stack_list_column(data)
    if sample_dims is None:
        return ArraySource.from_array(data, label, first_row)
    array = _to_array(data, label)
    axes = Axes.from_shape(array.shape, sample_dims, label)
    return ArraySource.from_array(array.transpose(axes.order), label, first_row, len(axes.samples))


def _to_array(data: Any, label: str) -> Array:
    """A masked array is converted batch by batch, since filling it makes a copy."""
    return data if isinstance(data, np.ma.MaskedArray) else to_real_array(data, label)


def _find_memmap(array: Any) -> Any:
    """The ``np.memmap`` that ``array`` is a view of, or None."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def _release_pages(array: Array) -> None:
    """Mapped pages that were read count toward resident memory until they are released."""
    memmap = _find_memmap(array)
    # A copy-on-write map would lose its changes.
    if memmap is None or memmap.mode == "c" or not hasattr(mmap, "MADV_DONTNEED"):
        return
    base_address = np.frombuffer(memmap.base, np.uint8).ctypes.data
    low, high = (bound - base_address for bound in byte_bounds(array))
    low -= low % mmap.PAGESIZE
    memmap.base.madvise(mmap.MADV_DONTNEED, low, high - low)
