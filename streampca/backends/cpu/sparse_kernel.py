"""The kernel for CSR rows, and the estimate of when it is faster than the dense kernel."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streampca.array_types import FloatArray
from streampca.backends.base import ScatterSums
from streampca.batches.devices import RowArray
from streampca.batches.sparse import (
    CsrArray,
    replace_data,
    subtract_from_columns,
    supports_sparse_product,
)
from streampca.codegen.compiler import load_kernel
from streampca.codegen.targets import Target, get_host_target
from streampca.linalg.blocking import CancellationCheck
from streampca.linalg.buffers import allocate_aligned

# BLAS does this many multiply-adds in the time that the sparse loop does one.
_DENSE_SPEEDUP = 35
# Fewer dense operations than this take less time than loading LLVM.
_MIN_OPERATIONS_TO_COMPILE = 2e9
# The stored values in one call of the compiled loop, which accesses them in random order.
_TILE_VALUES = 2**18


class _SparseSpec(NamedTuple):
    target: Target
    generator: str = f"{__package__}.sparse_generator"


def is_sparse_kernel_faster(rows: RowArray, diagonal: bool) -> bool:
    if not supports_sparse_product(rows):
        return False
    if diagonal:
        return True
    row_count, feature_count = rows.shape
    row_lengths = np.diff(rows.indptr).astype(np.float64)
    dense_cost = float(row_count) * feature_count**2
    sparse_cost = _DENSE_SPEEDUP * (row_lengths @ row_lengths)
    return dense_cost > max(_MIN_OPERATIONS_TO_COMPILE, sparse_cost) and bool(get_host_target())


def add_sparse_scatter(
    sums: ScatterSums,
    rows: CsrArray,
    center: FloatArray,
    weights: FloatArray | None,
    check_cancelled: CancellationCheck | None,
) -> None:
    """Add the sums of finite ``rows``. Columns with a nonzero ``center`` become dense."""
    (scatter_lower, residual_sum), (row_count, feature_count) = sums, rows.shape
    weights = np.ones(row_count) if weights is None else weights
    columns = np.flatnonzero(center)
    rows = subtract_from_columns(rows, columns, center[columns])
    if scatter_lower.ndim == 1:
        residual_sum += weights @ rows
        scatter_lower += weights @ replace_data(rows, rows.data**2)
        return
    target = get_host_target()
    assert target is not None
    kernel = load_kernel(_SparseSpec(target), 12)
    tile_values = max(_TILE_VALUES, feature_count**2 // 32)
    starts = rows.indptr.searchsorted(np.arange(0, rows.nnz, tile_values))
    indices = np.ascontiguousarray(rows.indices, np.int32)
    data, weights = (np.ascontiguousarray(each, np.float64) for each in (rows.data, weights))
    if scatter_lower.shape != (feature_count,) * 2 or not scatter_lower.flags.carray:
        raise TypeError(f"scatter_lower must be contiguous, with {feature_count} rows and columns.")
    for start, stop in pairwise([*starts.tolist(), row_count]):
        if check_cancelled:
            check_cancelled()
        first = rows.indptr[start]
        indptr = (rows.indptr[start : stop + 1] - first).astype(np.int32)
        entries = allocate_aligned((int(indptr[-1]) + 8, 2), np.float64)
        scratch = np.zeros(feature_count + 2, np.int64), entries, *np.zeros((2, feature_count + 1))
        arrays = data[first:], indices[first:], indptr, weights[start:stop], *scratch
        addresses = (each.ctypes.data for each in (*arrays, scatter_lower, residual_sum))
        kernel(*addresses, stop - start, feature_count)
