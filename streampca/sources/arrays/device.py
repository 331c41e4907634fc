"""PyTorch and CuPy arrays, whose batches stay on their device."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streampca.array_types import IndexArray
from streampca.batches.devices import get_host_dtype, get_namespace, synchronize, to_device_batch
from streampca.batches.sparse import take_columns
from streampca.linalg.blocking import get_device_tile_values
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import Axes, SampleDims
from streampca.sources.base import Batch, SourceInfo, SourceSchema

_TILES_PER_BATCH = 64


@dataclass(frozen=True, eq=False, repr=False)
class DeviceSource:
    """``table`` is 2-D and starts at row ``first_row``, so that a slice keeps its row indices."""

    info: SourceInfo
    table: Any
    first_row: int

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        for _, start, stop in self.info.chunks.iterate_chunks(rows):
            yield Batch(start, stop, take_columns(self._get_rows(start, stop), columns))

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        return 0

    def slice_rows(self, rows: RowSet) -> DeviceSource:
        return copy.replace(self, table=self._get_rows(rows.start, rows.stop), first_row=rows.start)

    def _get_rows(self, start: int, stop: int) -> Any:
        return self.table[start - self.first_row : stop - self.first_row]


def create_device_source(
    array: Any, label: str, sample_dims: SampleDims, first_row: int = 0
) -> DeviceSource:
    xp, array = get_namespace(array), to_device_batch(array, label)
    axes = Axes.from_shape(tuple(array.shape), sample_dims, label)
    table = xp.reshape(xp.permute_dims(array, axes.order), (axes.row_count, axes.column_count))
    # A pass may read the array on another thread, whose stream knows nothing of this one.
    synchronize(table)
    batch_values = _TILES_PER_BATCH * get_device_tile_values(array)
    info = SourceInfo(
        label,
        first_row + axes.row_count,
        SourceSchema(axes.column_count, get_host_dtype(array), grid=axes.grid),
        ChunkBoundaries(max(1, batch_values // max(axes.column_count, 1))),
        # Batches are views on the device, so shortening them would save no host memory.
        is_chunked=True,
        is_on_device=True,
    )
    return DeviceSource(info, table, first_row)
