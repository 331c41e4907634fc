"""Converting user input to real arrays, and locating values that are not finite."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array, BoolArray, FloatArray, IndexArray
from streampca.batches.devices import (
    RowArray,
    get_namespace,
    is_on_device,
    to_device_batch,
    to_host,
)
from streampca.batches.dtypes import is_bfloat16, is_float_dtype, is_real_dtype
from streampca.batches.masks import has_mask, read_variable
from streampca.batches.sparse import get_row_indices, is_sparse, slice_csr_rows, to_csr, to_dense
from streampca.errors import MAX_ABS_VALUE, InvalidValueError, StreamPCAError

# A longer dot product wakes the threads of NumPy's BLAS, which then spin against SciPy's.
_MAX_UNTHREADED_DOT_SIZE = 10_000


def locate_invalid_value(rows: RowArray, invalid: BoolArray, start: int = 0) -> InvalidValueError:
    """Return the error for the first value that ``invalid`` flags.

    ``invalid`` covers dense rows from row ``start``, or the stored values of sparse rows.
    """
    position = int(invalid.argmax())
    if is_sparse(rows):
        row = int(rows.indptr.searchsorted(position, "right")) - 1
        return InvalidValueError(row, int(rows.indices[position]), float(rows.data[position]))
    row, column = divmod(position, rows.shape[1])
    return InvalidValueError(start + row, column, float(rows[start + row, column]))


def locate_nan(rows: RowArray, row: int, masked: IndexArray) -> InvalidValueError:
    """Return the error for the first NaN of ``row`` outside the ``masked`` columns."""
    invalid = np.isnan(to_dense(rows[row : row + 1])[0])
    invalid[masked] = False
    return InvalidValueError(row, int(invalid.argmax()), np.nan)


def check_values(rows: RowArray, *, allow_nan: bool = False) -> None:
    """Raise `InvalidValueError` for the first value that is not finite or would overflow."""
    rows = to_host(rows) if is_on_device(rows) else rows
    values = rows.data[np.newaxis] if is_sparse(rows) else rows
    if not is_float_dtype(values.dtype) or not values.size:
        return
    limit = np.float64(MAX_ABS_VALUE)
    step = max(1, 2**16 // values.shape[1])
    for start in range(0, len(values), step):
        magnitudes = np.abs(to_host(values[start : start + step]))
        if (invalid := magnitudes > limit if allow_nan else ~(magnitudes <= limit)).any():
            raise locate_invalid_value(rows, invalid, start)


def compute_square_bound(rows: RowArray) -> float:
    """Return a number that is NaN if any value is, and at least the largest square of a float."""
    if type(rows) is np.ndarray or is_sparse(rows):
        values = rows if type(rows) is np.ndarray else rows.data
        if not is_float_dtype(values.dtype):
            return 1.0
        values = to_host(values)
        if values.size <= _MAX_UNTHREADED_DOT_SIZE:
            return float(np.vdot(values, values))
        largest = max(float(values.max()), -float(values.min()))
        return largest * largest
    xp = get_namespace(rows)
    if not xp.isdtype(rows.dtype, "real floating"):
        return 1.0
    largest = float(xp.maximum(xp.max(rows), -xp.min(rows)))
    return largest * largest


def _compute_max(values: Array, axis: int | None = None) -> Any:
    """bfloat16 is compared in float32, without a copy, because its own loop warns about NaN."""
    return np.maximum.reduce(values, axis, np.float32 if is_bfloat16(values.dtype) else None)


def _has_nan(rows: RowArray) -> bool:
    xp = get_namespace(rows)
    is_float = xp.isdtype(rows.dtype, "real floating")
    return bool(is_float and math.prod(rows.shape) and xp.isnan(xp.max(rows)))


def find_nan_columns(rows: RowArray) -> BoolArray | None:
    """Return which columns of dense rows contain NaN, or None if none does."""
    if is_on_device(rows):
        return find_nan_columns(to_host(rows)) if _has_nan(rows) else None
    if not is_float_dtype(rows.dtype):
        return None
    columns: BoolArray = np.isnan(_compute_max(rows, axis=0))
    return columns if columns.any() else None


class NanCounts(NamedTuple):
    """The number of NaN in each row, and which columns are NaN in every row."""

    per_row: IndexArray
    all_nan_columns: BoolArray


def count_nans(rows: RowArray) -> NanCounts | None:
    """Return None if there is no NaN."""
    if is_on_device(rows):
        return count_nans(to_host(rows)) if _has_nan(rows) else None
    values = rows.data if is_sparse(rows) else rows
    if not is_float_dtype(values.dtype) or not values.size or not np.isnan(_compute_max(values)):
        return None
    is_nan, (row_count, column_count) = np.isnan(values), rows.shape
    if not is_sparse(rows):
        return NanCounts(np.count_nonzero(is_nan, axis=1), np.logical_and.reduce(is_nan))
    per_column = np.bincount(rows.indices[is_nan], minlength=column_count)
    return NanCounts(
        np.bincount(get_row_indices(rows)[is_nan], minlength=row_count), per_column == row_count
    )


def check_real_dtype(dtype: np.dtype[Any], name: str) -> None:
    if is_real_dtype(dtype):
        return
    if dtype.kind == "c":
        raise StreamPCAError(
            f"Complex data not supported: {name} has dtype {dtype}. "
            "Pass the real and imaginary parts as separate columns."
        )
    kind = "text" if dtype.kind in "SUT" else "dates or times" if dtype.kind in "Mm" else "objects"
    raise StreamPCAError(f"{name} holds {kind} ({dtype}), not real numbers.")


def to_real_array(data: Any, name: str) -> Array:
    """Convert ``data`` to a real NumPy array, copying only if needed. Masked values become NaN."""
    if type(data) is not np.ndarray and has_mask(data):
        if isinstance(data, list | tuple):
            data = [to_real_array(item, name) for item in data]
        elif not isinstance(data, np.ma.MaskedArray):
            data = read_variable(data, name)
        if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
            return np.where(data.mask, np.nan, to_real_array(data.data, name))
    if is_sparse(data) or is_on_device(data):
        return to_dense(to_batch(data, name))
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise StreamPCAError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype == object and array.ndim:
        return _convert_object_array(array, name)
    check_real_dtype(array.dtype, name)
    return array


def to_batch(data: Any, name: str) -> RowArray:
    """Like `to_real_array`, but sparse data stays sparse and a device array stays on its device."""
    if type(data) is np.ndarray and is_real_dtype(data.dtype):
        return data
    if is_on_device(data):
        return to_device_batch(data, name)
    if not is_sparse(data):
        return to_real_array(data, name)
    check_real_dtype(data.dtype, name)
    matrix = to_csr(data, name)
    return slice_csr_rows(matrix, 0, matrix.shape[0], name)


def _convert_object_array(array: Array, name: str) -> FloatArray:
    non_real_types = (str, bytes, complex, np.complexfloating)
    if not any(issubclass(kind, non_real_types) for kind in set(map(type, array.flat))):
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise StreamPCAError(f"{name} holds objects that are not numbers: {error}") from None
    index, value = next(
        item for item in np.ndenumerate(array) if isinstance(item[1], non_real_types)
    )
    kind = "text" if isinstance(value, str | bytes) else "a complex number"
    raise StreamPCAError(f"{name} has {kind}, {value!r}, at index {index}.")


def create_weights_shape_error(
    shape: tuple[int, ...], sample_shape: tuple[int, ...]
) -> StreamPCAError:
    layout = f" in the shape {sample_shape}" if len(sample_shape) > 1 else ""
    return StreamPCAError(
        f"weights has shape {shape}, but there are {math.prod(sample_shape):,} rows{layout}. "
        "Pass one weight for each row."
    )


def to_weights(
    weights: Any, row_count: int, get_row_numbers: Callable[[], Array] | None = None
) -> FloatArray:
    """Validate one finite, non-negative weight for each of ``row_count`` rows.

    ``get_row_numbers`` returns the rows' indices in their source, for the error message.
    """
    values = np.atleast_1d(to_real_array(weights, "weights")).astype(np.float64, copy=False)
    if values.shape != (row_count,):
        raise create_weights_shape_error(values.shape, (row_count,))
    if row_count and not 0 <= values.min() <= values.max() <= MAX_ABS_VALUE:
        index = int(np.argmin((values >= 0) & (values <= MAX_ABS_VALUE)))
        row = get_row_numbers()[index] if get_row_numbers else index
        raise StreamPCAError(
            f"The weight of row {row} is {values[index]:g}. "
            f"Every value of weights must be between 0 and {MAX_ABS_VALUE:g}."
        )
    return values
