"""SciPy sparse matrices in this process."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streampca.array_types import IndexArray
from streampca.batches.sparse import slice_csr_rows, take_columns, to_csr
from streampca.batches.validation import check_real_dtype
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import Axes, SampleDims, check_samples_are_rows
from streampca.sources.base import Batch, SourceInfo, SourceSchema
from streampca.sources.batching import choose_sparse_batches


@dataclass(frozen=True, eq=False, repr=False)
class SparseSource:
    """``matrix`` is CSR and starts at row ``first_row``, so that a slice keeps its row indices."""

    info: SourceInfo
    matrix: Any
    first_row: int

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        for _, start, stop in self.info.chunks.iterate_chunks(rows):
            yield Batch(start, stop, take_columns(self._get_rows(start, stop), columns))

    def slice_rows(self, rows: RowSet) -> SparseSource:
        matrix = self._get_rows(rows.start, rows.stop)
        return copy.replace(self, matrix=matrix, first_row=rows.start)

    def _get_rows(self, start: int, stop: int) -> Any:
        offset = self.first_row
        return slice_csr_rows(self.matrix, start - offset, stop - offset, self.info.label)


def create_sparse_source(
    matrix: Any, label: str, sample_dims: SampleDims, first_row: int = 0
) -> SparseSource:
    if Axes.from_shape(matrix.shape, sample_dims, label).samples == (1,):
        matrix = matrix.T
    else:
        check_samples_are_rows(sample_dims, label)
    check_real_dtype(matrix.dtype, label)
    csr = to_csr(matrix, label)
    (row_count, column_count), value_count = csr.shape, len(csr.data)
    density = (value_count + 1) / (row_count * column_count + 1)
    info = SourceInfo(
        label,
        first_row + row_count,
        SourceSchema(column_count, matrix.dtype, density=density),
        choose_sparse_batches(row_count, value_count),
    )
    return SparseSource(info, csr, first_row)
