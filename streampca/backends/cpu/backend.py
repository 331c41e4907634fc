"""The CPU backend, which selects a kernel by the dtype, shape and format of a block."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.base import BlockPlan, RowCenter, ScatterSums
from streampca.backends.cpu.centering import center_sparse_rows, iterate_filled_tiles
from streampca.backends.cpu.compiled.rowwise import project_rows
from streampca.backends.cpu.compiled.scatter import add_fused_scatter
from streampca.backends.cpu.compiled.selection import select_rowwise_kernel, select_scatter_kernel
from streampca.backends.cpu.compiled.spec import PROJECTION
from streampca.backends.cpu.dense_kernel import add_dense_scatter
from streampca.backends.cpu.int8_kernel import add_int8_scatter, get_int8_center
from streampca.backends.cpu.sparse_kernel import add_sparse_scatter
from streampca.backends.tiles import project_tiles
from streampca.batches.devices import DeviceArray, RowArray, to_host
from streampca.batches.sparse import is_sparse, supports_sparse_product
from streampca.linalg.blocking import MAX_SUM_ROWS, CancellationCheck, get_batch_rows
from streampca.linalg.buffers import allocate_zeros

# Diagonal sums use column blocks of this many values, which stay in cache.
_COLUMN_BLOCK_VALUES = 2**17
_OUT_DTYPES = np.dtype(np.float64), np.dtype(np.float32)


@dataclass(frozen=True)
class CPUBackend:
    """The `Backend` for NumPy arrays. Its kernels also accept blocks of CSR rows."""

    # False to use only BLAS, which needs no compiler to be loaded.
    compiles: bool = True

    def transfer(self, rows: RowArray) -> AbstractContextManager[RowArray]:
        return nullcontext(rows if is_sparse(rows) or type(rows) is np.ndarray else to_host(rows))

    def allocate_zeros(self, shape: tuple[int, ...]) -> FloatArray:
        return allocate_zeros(shape)

    def plan_block(self, rows: RowArray, *, weighted: bool, diagonal: bool) -> BlockPlan:
        if type(rows) is not np.ndarray:
            return BlockPlan()
        row_count, feature_count = rows.shape
        is_int8 = rows.itemsize == 1 and not weighted
        return BlockPlan(
            preferred_row_count=0 if diagonal else get_batch_rows(feature_count, rows.itemsize),
            max_column_count=_COLUMN_BLOCK_VALUES // min(row_count or 1, MAX_SUM_ROWS),
            exact_center=get_int8_center(rows) if is_int8 and not diagonal else None,
        )

    def add_scatter(
        self,
        sums: ScatterSums,
        block: RowArray,
        center: FloatArray,
        weights: FloatArray | None,
        *,
        single: bool,
        check_cancelled: CancellationCheck | None,
    ) -> None:
        if is_sparse(block):
            add_sparse_scatter(sums, block, center, weights, check_cancelled)
            return
        is_matrix = sums.scatter_lower.ndim == 2
        is_exact = is_matrix and weights is None and _is_int8_center(block, center)
        spec = None
        if self.compiles and is_matrix:
            spec = select_scatter_kernel(block, center, single=single, is_exact=is_exact)
        if spec:
            add_fused_scatter(spec, sums, block, center, weights, check_cancelled)
        elif is_exact:
            add_int8_scatter(sums, block, center, check_cancelled)
        else:
            add_dense_scatter(sums, block, center, weights, single, check_cancelled)

    def project(
        self, block: RowArray, center: RowCenter, matrix: FloatArray, out: DeviceArray
    ) -> bool:
        if supports_sparse_product(block):
            centered, remainder = center_sparse_rows(block, center)
            return project_tiles([(slice(None), centered)], remainder, matrix, block, out)
        is_plain_output = type(out) is np.ndarray and out.flags.carray and out.dtype in _OUT_DTYPES
        if self.compiles and is_plain_output:
            spec = select_rowwise_kernel(PROJECTION, block, center.origin, matrix.size)
            if spec:
                return project_rows(spec, block, center, matrix, out)
        return project_tiles(iterate_filled_tiles(block, center), center.offset, matrix, block, out)

    def solve_eigenproblem(
        self, scatter_lower: FloatArray, count: int, *, max_rank: int, single: bool
    ) -> tuple[FloatArray, FloatArray]:
        # Imported here because it loads SciPy, which importing `Accumulator` should not.
        from streampca.linalg.eigen import find_leading_eigenpairs

        return find_leading_eigenpairs(scatter_lower, count, max_rank, single)


CPU_BACKEND = CPUBackend()
BLAS_BACKEND = CPUBackend(compiles=False)


def _is_int8_center(block: Array, center: FloatArray) -> bool:
    return block.itemsize == 1 and bool((center == get_int8_center(block)).all())
