"""The passes of the Gram solver, which sum ZZᵀ over blocks of columns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.gpu.panels import add_lower_products
from streampca.backends.selection import select_backend
from streampca.batches.devices import (
    DeviceArray,
    copy_to_device,
    get_namespace,
    is_on_device,
    synchronize,
    to_host,
)
from streampca.batches.sparse import to_dense
from streampca.decomposition.solvers.products import IndexedRows, RowScaling
from streampca.execution.planning.budget import MemoryEstimate
from streampca.execution.planning.job import Job
from streampca.execution.planning.partitions import Partition, Partitioning
from streampca.execution.planning.sizing import WorkloadTask
from streampca.execution.reader import PartitionReader
from streampca.linalg.blas import add_products
from streampca.linalg.blocking import MAX_SUM_ROWS, get_device_tile_values
from streampca.linalg.buffers import allocate_aligned
from streampca.linalg.cholesky import get_rounding_level
from streampca.stats.statistic import PassCost

# The number of columns in one BLAS call.
PANEL_COLUMNS = 1024


class DtypeMismatchError(Exception):
    """A batch does not fit its source's declared dtype, as when nulls turn integers into NaN."""


@dataclass(frozen=True, eq=False, repr=False)
class ColumnBlocks:
    """Loads and multiplies blocks of ``block_columns`` columns."""

    scaling: RowScaling
    sqrt_weights: FloatArray
    # Eigenvectors that are already known, as rows. They are projected out of every column.
    deflation: FloatArray
    block_columns: int
    # The dtype in which a block is held as stored. If None, it is held centered, in float64.
    dtype: np.dtype[Any] | None
    # Whether batches have all the features, because preprocessing needs whole rows.
    reads_whole_rows: bool

    def allocate_block(self, first_feature: int, row_count: int) -> Array:
        column_count = min(self.block_columns, len(self.scaling.factors) - first_feature)
        return np.zeros((row_count, column_count), self.dtype)

    def load_rows(self, reader: PartitionReader, first_feature: int, out: Array) -> None:
        """Copy the rows of ``reader`` into ``out``, whose first row is that of the partition."""
        columns = slice(first_feature, first_feature + self.block_columns)
        for row_indices, values, _ in replace(self.scaling, drops_rows=False).iterate_rows(reader):
            values = values[:, columns] if self.reads_whole_rows else values
            values = to_host(values) if is_on_device(values) else values
            target = out[row_indices[0] - reader.partition.first_row :][: len(row_indices)]
            if self.dtype is None:
                for rows, tile in self.scaling.centering.take(columns).iterate_tiles(values):
                    target[rows] = tile
            elif _can_cast_exactly(values.dtype, self.dtype):
                target[...] = to_dense(values)
            else:
                raise DtypeMismatchError

    def compute_gram(
        self, first_feature: int, block: Array, check_cancelled: Callable[[], None] | None = None
    ) -> FloatArray:
        """The lower triangle of the block's term of ZZᵀ."""
        backend, (row_count, column_count) = select_backend(self.scaling.device), block.shape
        gram = backend.allocate_zeros((row_count, row_count))
        # Each panel may be multiplied on another stream.
        synchronize(gram)
        # Ctrl-C waits for one product, whose time grows with the square of the row count.
        panel_columns = PANEL_COLUMNS if row_count <= 4096 else MAX_SUM_ROWS
        if is_on_device(gram):
            panel_columns = max(panel_columns, get_device_tile_values(gram) // row_count)
        for start in range(0, column_count, panel_columns):
            if check_cancelled:
                check_cancelled()
            with backend.transfer(block[:, start : start + panel_columns]) as stored:
                panel = self._compute_panel(stored, first_feature + start)
                (add_lower_products if is_on_device(gram) else add_products)(gram, panel.T)
        return to_host(gram)

    def _compute_panel(self, stored: DeviceArray, first_feature: int) -> DeviceArray:
        """The columns of Z for ``stored``, less their part along the known eigenvectors."""
        xp, columns = get_namespace(stored), slice(first_feature, first_feature + stored.shape[1])
        centering = self.scaling.centering.take(columns)
        if is_on_device(stored):
            panel = xp.empty(stored.shape, dtype=xp.float64, device=stored.device)
        else:
            panel = allocate_aligned(stored.shape, np.float64)
        if self.dtype is None:
            centering = replace(centering, origin=np.zeros_like(centering.origin))
        offset = copy_to_device(centering.offset, panel)
        for rows, tile in centering.iterate_tiles(stored):
            xp.subtract(tile, offset, out=panel[rows])
        if ((factors := self.scaling.factors[columns]) != 1).any():
            panel *= copy_to_device(factors, panel)
        if (self.sqrt_weights != 1).any():
            panel *= copy_to_device(self.sqrt_weights[:, np.newaxis], panel)
            panel[copy_to_device(np.flatnonzero(self.sqrt_weights == 0), panel)] = 0
        if len(self.deflation):
            deflation = copy_to_device(self.deflation, panel)
            squares = xp.einsum("ij,ij->j", panel, panel)
            panel -= deflation.T @ (deflation @ panel)
            rounding_level = get_rounding_level(len(self.scaling.factors), False)
            panel[:, xp.einsum("ij,ij->j", panel, panel) <= rounding_level * squares] = 0
        return panel


@dataclass(frozen=True, eq=False, repr=False)
class BlockWorkload:
    """The memory of a pass over one column block, which does not depend on the block size."""

    memory: MemoryEstimate
    block_rows: int | None

    def estimate_bytes(self, job: Job, block_rows: int, /) -> MemoryEstimate:
        return self.memory

    def estimate_cost(self, job: Job, /) -> PassCost:
        return PassCost(0.0, block_rows=self.block_rows)


class _AdditiveTask(WorkloadTask):
    @staticmethod
    def merge_results(left: Any, right: Any, scratch: Any, /) -> Any:
        """Concatenates lists, and adds matrices."""
        return left + right


@dataclass(frozen=True, eq=False, repr=False)
class RowWeightsTask(_AdditiveTask):
    """Finds the rows that count, and their weights."""

    scaling: RowScaling

    def run_partition(self, reader: PartitionReader, /) -> list[IndexedRows]:
        return [rows._replace(values=None) for rows in self.scaling.iterate_rows(reader)]


@dataclass(frozen=True, eq=False, repr=False)
class LoadBlockTask(_AdditiveTask):
    """Copies rows into ``out``, the driver's column block, or else returns them."""

    blocks: ColumnBlocks
    first_feature: int
    out: Array | None

    def run_partition(self, reader: PartitionReader, /) -> list[tuple[int, Array]]:
        first_row, row_count = reader.partition.first_row, reader.partition.row_count or 0
        if self.out is not None:
            self.blocks.load_rows(reader, self.first_feature, self.out[first_row:])
            return []
        rows = self.blocks.allocate_block(self.first_feature, row_count)
        self.blocks.load_rows(reader, self.first_feature, rows)
        return [(first_row, rows)]


@dataclass(frozen=True, eq=False, repr=False)
class GramTask(_AdditiveTask):
    """Loads and multiplies a whole column block, on a worker that can read the data itself."""

    blocks: ColumnBlocks

    def run_partition(self, reader: PartitionReader, /) -> FloatArray:
        first_feature = reader.partition.first_feature
        block = self.blocks.allocate_block(first_feature, len(self.blocks.sqrt_weights))
        self.blocks.load_rows(reader, first_feature, block)
        return self.blocks.compute_gram(first_feature, block, reader.check_cancelled)


@dataclass(frozen=True, kw_only=True)
class ColumnPartitioning(Partitioning):
    """One partition of all the rows for each column block that starts at one of ``starts``."""

    starts: range

    def iterate_partitions(self) -> Iterator[Partition]:
        for start in self.starts:
            job = select_column_block(self.sizing.job, start, start + self.starts.step)
            slices = [i.slice_rows(0, i.source.info.row_count) for i in job.inputs if i.rows]
            yield Partition(slices, 0, job.row_count, start)


def select_column_block(job: Job, start: int, stop: int) -> Job:
    """The job for features ``start:stop``. One with preprocessing must still read whole rows."""
    features = np.arange(start, min(stop, job.features.count))
    if job.settings.preprocess or len(features) == job.features.count:
        return job
    inputs = [
        replace(each, columns=features if each.columns is None else each.columns[features])
        for each in job.inputs
    ]
    return replace(job, inputs=inputs, features=job.features.take(features))


def _can_cast_exactly(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    is_wider = source.kind == target.kind or source.itemsize < target.itemsize
    return np.can_cast(source, target) and is_wider
