"""Sparse rows. Outside this module they are canonical CSR: in range, sorted, no duplicates."""

from typing import Any

import numpy as np

from streampca.array_types import Array, FloatArray, IndexArray
from streampca.batches.devices import RowArray, copy_to_device, is_on_device, to_host
from streampca.errors import StreamPCAError

# A scipy.sparse.csr_array. SciPy is imported only when sparse data is encountered.
type CsrArray = Any
# The stored values of one batch: enough to amortize the O(p²) cost of each block.
SPARSE_BATCH_VALUES = 2**21


def is_sparse(data: object) -> bool:
    return type(data) is not np.ndarray and hasattr(data, "tocsr")


def to_dense(rows: RowArray) -> Array:
    """Return sparse rows, or rows on a device, as a NumPy array."""
    if type(rows) is np.ndarray:
        return rows
    dense: Array = rows.toarray() if is_sparse(rows) else to_host(rows)
    return dense


def to_csr(matrix: Any, label: str) -> CsrArray:
    """Convert to CSR, validating only the indices that SciPy's conversion uses unchecked."""
    if matrix.ndim > 2:
        raise StreamPCAError(
            f"{label} is sparse and has shape {matrix.shape}. Reshape it to 2 dimensions."
        )
    if matrix.ndim == 1:
        matrix = matrix.reshape(1, -1)
    if getattr(matrix, "format", None) == "csc":
        _check_compressed_indices(
            matrix.indices, matrix.indptr, matrix.shape[0], label, axis_name="column"
        )
    if getattr(matrix, "format", None) == "coo" and matrix.dtype.kind in "iu":
        matrix = type(matrix)((_promote_values(matrix.data), matrix.coords), shape=matrix.shape)
    return matrix.tocsr()


def _check_compressed_indices(
    indices: Array,
    indptr: Array,
    index_limit: int,
    label: str,
    first_row: int = 0,
    axis_name: str = "row",
) -> None:
    """Raise unless ``indptr`` is sorted and in range, and each index is below ``index_limit``."""
    if indptr[0] != 0 or indptr[-1] > len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise StreamPCAError(f"{label} is corrupt: its indptr is out of order or out of range.")
    used_indices = indices[: indptr[-1]]
    if len(used_indices) and not 0 <= used_indices.min() <= used_indices.max() < index_limit:
        position = int(np.argmax((used_indices < 0) | (used_indices >= index_limit)))
        major_index = first_row + int(indptr.searchsorted(position, "right")) - 1
        raise StreamPCAError(
            f"{label} is corrupt: its {axis_name} {major_index} has the index "
            f"{used_indices[position]}, outside 0 to {index_limit - 1}."
        )


def build_csr_rows(
    data: Array, indices: Array, indptr: Array, column_count: int, label: str, first_row: int = 0
) -> CsrArray:
    """Build canonical rows of a CSR matrix from ``first_row`` on, without modifying the inputs.

    ``data`` and ``indices`` hold only these rows' entries; ``indptr`` may start at any offset.
    """
    from scipy.sparse import csr_array

    indptr = indptr.astype(np.int64) - int(indptr[0])
    _check_compressed_indices(indices[: len(data)], indptr, column_count, label, first_row)
    data = data if data.dtype == bool else _promote_values(data)
    index_dtype = np.int32 if max(column_count, len(data)) < 2**31 else np.int64
    parts = data, indices.astype(index_dtype, copy=False), indptr.astype(index_dtype)
    rows = csr_array(parts, shape=(len(indptr) - 1, column_count))
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return replace_data(rows, _promote_values(rows.data)) if data.dtype == bool else rows


def _promote_values(data: Array) -> Array:
    """Cast to a float dtype, in which sums of duplicates cannot wrap, unless that would round."""
    dtype = data.dtype.newbyteorder("=")
    if dtype.kind == "f" and dtype.itemsize >= 4:
        return data.astype(dtype, copy=False)
    exceeds_float64 = (
        dtype.itemsize == 8 and max(int(data.max(initial=0)), -int(data.min(initial=0))) > 2**53
    )
    return data.astype(dtype if exceeds_float64 else np.float64, copy=False)


def supports_sparse_product(rows: RowArray) -> bool:
    """False for values with more precision than float64, which must be centered as dense rows."""
    return is_sparse(rows) and rows.dtype in (np.float32, np.float64)


def slice_csr_rows(matrix: CsrArray, start: int, stop: int, label: str) -> CsrArray:
    """Slice and validate rows. SciPy's slicing would silently drop an out-of-range index."""
    indptr = matrix.indptr[start : stop + 1]
    positions = slice(indptr[0], indptr[-1])
    data, indices = matrix.data[positions], matrix.indices[positions]
    return build_csr_rows(data, indices, indptr, matrix.shape[1], label, start)


def take_columns(rows: RowArray, columns: IndexArray | None) -> RowArray:
    """Select ``columns`` of dense or sparse rows, or all columns if it is None."""
    if columns is None:
        return rows
    if is_on_device(rows):
        return rows[:, copy_to_device(columns, rows)]
    if not is_sparse(rows):
        return rows.take(columns, axis=1)
    selected = rows[:, columns]
    selected.sort_indices()
    return selected


def get_row_indices(rows: CsrArray) -> IndexArray:
    return np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))


def replace_data(rows: CsrArray, data: Array) -> CsrArray:
    return type(rows)((data, rows.indices, rows.indptr), shape=rows.shape)


def find_dense_columns(rows: CsrArray, weights: FloatArray | None = None) -> IndexArray:
    """Return the columns that have stored values in more than half of the rows, by weight.

    Any other column's mean is at most its standard deviation, so subtracting it after the product
    causes no cancellation.
    """
    value_weights = None if weights is None else np.repeat(weights, np.diff(rows.indptr))
    stored_weight = np.bincount(rows.indices, value_weights, rows.shape[1])
    return np.flatnonzero(2 * stored_weight > (rows.shape[0] if weights is None else weights.sum()))


def subtract_from_columns(rows: CsrArray, columns: IndexArray, center: FloatArray) -> CsrArray:
    """Return the rows in float64, with ``center`` subtracted from every value of ``columns``."""
    rows = replace_data(rows, rows.data.astype(np.float64, copy=False))
    if not len(columns):
        return rows
    row_count = rows.shape[0]
    indptr = np.arange(row_count + 1) * len(columns)
    parts = np.tile(center, row_count), np.tile(columns, row_count), indptr
    return rows - type(rows)(parts, shape=rows.shape)


def center_dense_columns(rows: CsrArray, origin: FloatArray) -> tuple[CsrArray, FloatArray]:
    """Return ``rows − origin`` as sparse rows and a vector that remains to be subtracted."""
    columns, remainder = find_dense_columns(rows), origin.copy()
    remainder[columns] = 0
    return subtract_from_columns(rows, columns, origin[columns]), remainder
