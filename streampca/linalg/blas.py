"""Matrix products that accumulate in place and release the GIL.

NumPy's ``a.T @ a`` would allocate and mirror a new matrix for every product.
"""

import ctypes
import math
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.linalg.blocking import MAX_SUM_ROWS
from streampca.linalg.buffers import allocate_aligned
from streampca.linalg.scipy_routines import create_int_pointer, load_routine

# OpenBLAS's threaded syrk crashes on a very wide result, so that is computed in panels.
_MAX_SYRK_COLUMNS = 4096
# Up to this many multiplications, OpenBLAS does not first pack its operands.
_MAX_SMALL_PRODUCT_OPERATIONS = 10**6
# A square tile of this side length stays in cache while it is transposed.
_TRANSPOSE_TILE_SIZE = 128
# The routines' name prefix and scalar type for each dtype.
_BLAS_TYPES: dict[object, tuple[str, type[ctypes.c_double | ctypes.c_float]]] = {
    np.dtype(np.float64): ("d", ctypes.c_double),
    np.dtype(np.float32): ("s", ctypes.c_float),
}


def add_products(lower: Array, rows: Array, alpha: float = 1.0, beta: float = 1.0) -> None:
    """Set the lower triangle of ``lower`` to ``alpha * rows.T @ rows + beta * lower``.

    A 1-D ``lower`` represents the diagonal.
    """
    row_count, column_count = rows.shape
    if lower.ndim == 1:
        lower[:] = beta * lower + alpha * np.einsum("ij,ij->j", rows, rows)
        return
    if not (
        lower.shape == (column_count, column_count)
        and rows.dtype == lower.dtype
        and rows.flags.forc
        and lower.flags.carray
    ):
        raise TypeError(
            f"lower ({lower.dtype}, shape {lower.shape}) and rows ({rows.dtype}, shape "
            f"{rows.shape}) must be contiguous and match, and lower must be writable."
        )
    prefix, scalar = _BLAS_TYPES[lower.dtype]
    is_row_major, itemsize = rows.flags.c_contiguous, rows.itemsize
    k, out_stride = create_int_pointer(row_count), create_int_pointer(column_count)
    stride = create_int_pointer(column_count if is_row_major else row_count)
    alpha_pointer, beta_pointer = ctypes.byref(scalar(alpha)), ctypes.byref(scalar(beta))
    values, out = rows.ctypes.data, lower.ctypes.data
    # Fortran sees both arrays transposed, so its upper triangle is our lower one.
    trans_a, trans_b = (b"N", b"T") if is_row_major else (b"T", b"N")
    for start in range(0, column_count, _MAX_SYRK_COLUMNS):
        panel = values + start * itemsize * (1 if is_row_major else row_count)
        n = create_int_pointer(min(_MAX_SYRK_COLUMNS, column_count - start))
        load_routine(f"{prefix}syrk")(
            b"U", trans_a, n, k, alpha_pointer, panel, stride,
            beta_pointer, out + start * (column_count + 1) * itemsize, out_stride,
        )  # fmt: skip
        if start:
            load_routine(f"{prefix}gemm")(
                trans_a, trans_b, create_int_pointer(start), n, k,
                alpha_pointer, values, stride, panel, stride,
                beta_pointer, out + start * column_count * itemsize, out_stride,
            )  # fmt: skip


def compute_weighted_sum(factors: Array, rows: Array) -> Array:
    """Return ``factors @ rows``, computed by SciPy's BLAS."""
    (row_count, column_count), (prefix, scalar) = rows.shape, _BLAS_TYPES[rows.dtype]
    factors, rows = np.ascontiguousarray(factors, rows.dtype), np.ascontiguousarray(rows)
    if len(factors) != row_count:
        raise TypeError(f"factors has {len(factors)} entries, but rows has {row_count} rows.")
    out, one = np.zeros(column_count, rows.dtype), ctypes.byref(scalar(1))
    m, increment = create_int_pointer(column_count), create_int_pointer(1)
    load_routine(f"{prefix}gemv")(
        b"N", m, create_int_pointer(row_count), one, rows.ctypes.data, m,
        factors.ctypes.data, increment, one, out.ctypes.data, increment,
    )  # fmt: skip
    return out


def symmetrize_lower(lower: Array) -> Array:
    """Copy the lower triangle to the upper one, in place unless ``lower`` is read-only."""
    # A result from a cluster may be read-only.
    lower = lower if lower.flags.writeable else lower.copy()
    for start in range(0, len(lower), _TRANSPOSE_TILE_SIZE):
        rows = slice(start, start + _TRANSPOSE_TILE_SIZE)
        tile = lower[rows, rows]
        np.copyto(tile, tile.T.copy(), where=~np.tri(len(tile), dtype=bool))
        for column_start in range(0, start, _TRANSPOSE_TILE_SIZE):
            columns = slice(column_start, column_start + _TRANSPOSE_TILE_SIZE)
            lower[columns, rows] = lower[rows, columns].T
    return lower


def multiply_thin(rows: Any, matrix: Any) -> Any:
    """Return ``rows @ matrix`` for any array type.

    NumPy rows are multiplied in runs that are short enough for BLAS's small-matrix kernels.
    """
    run_rows = min(MAX_SUM_ROWS, _MAX_SMALL_PRODUCT_OPERATIONS // max(1, math.prod(matrix.shape)))
    if type(rows) is not np.ndarray or not 8 <= run_rows <= len(rows):
        return rows @ matrix
    run_rows -= run_rows % 8
    split = len(rows) - len(rows) % run_rows
    out = allocate_aligned((len(rows), matrix.shape[1]), np.float64)
    runs = rows[:split].reshape(-1, run_rows, rows.shape[1])
    np.matmul(runs, matrix, out=out[:split].reshape(len(runs), run_rows, -1))
    np.matmul(rows[split:], matrix, out=out[split:])
    return out
