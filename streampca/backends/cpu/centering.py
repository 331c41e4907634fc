"""Subtracting a center from rows of any real dtype, one cache-sized tile at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streampca.array_types import Array, FloatArray
from streampca.backends.base import RowCenter
from streampca.backends.tiles import replace_missing_values
from streampca.batches.devices import RowArray
from streampca.batches.sparse import CsrArray, center_dense_columns, replace_data, to_dense
from streampca.linalg.blocking import MAX_SUM_ROWS, get_tile_rows
from streampca.linalg.buffers import allocate_aligned

# The minimum length of NumPy's inner loop at which its per-call overhead is negligible.
_INNER_LOOP_VALUES = 1024
# Up to this feature count, column-major data is multiplied as fast without being transposed.
_MAX_COLUMN_MAJOR_FEATURES = 64


def iterate_centered_tiles(
    rows: RowArray, center: FloatArray, dtype: DTypeLike = np.float64
) -> Iterator[tuple[slice, Array]]:
    """Yield ``(row_range, rows[row_range] - center)`` in order. The tiles share one buffer."""
    row_count, feature_count = rows.shape
    tile_rows = min(get_tile_rows(feature_count), row_count)
    is_column_major = (
        type(rows) is np.ndarray
        and rows.strides[0] == rows.itemsize < rows.strides[1]
        and feature_count <= _MAX_COLUMN_MAJOR_FEATURES
        and tile_rows >= _INNER_LOOP_VALUES
    )
    if is_column_major:
        # Columns whose stride is a power of two would compete for the same cache sets.
        buffer = allocate_aligned((feature_count, tile_rows + 16), dtype).T
    else:
        allocate = allocate_aligned if tile_rows >= MAX_SUM_ROWS else np.empty
        buffer = allocate((tile_rows, feature_count), dtype)
    # NumPy broadcasts a short row slowly, so narrow data subtracts many copies of the center.
    repeats = 1
    if tile_rows >= MAX_SUM_ROWS and not is_column_major:
        repeats = min(MAX_SUM_ROWS, 1 << (_INNER_LOOP_VALUES // feature_count).bit_length())
    centers = (allocate_aligned if repeats > 1 else np.empty)((repeats, feature_count), dtype)
    centers[...] = center
    exceeds_float64 = exceeds_float64_precision(rows.dtype, center)
    for start in range(0, row_count, max(tile_rows, 1)):
        row_range = slice(start, start + tile_rows)
        values = to_dense(rows[row_range])
        tile = buffer[: len(values)]
        if exceeds_float64:
            _subtract_before_rounding(values, center, tile)
        else:
            # A ufunc casts float16, and gathers strided values, more slowly than a copy does.
            if not (is_column_major or values.flags.c_contiguous) or values.dtype == np.float16:
                np.copyto(tile, values)
                values = tile
            _subtract_repeated(values, centers, tile)
        yield row_range, tile


def iterate_filled_tiles(rows: RowArray, center: RowCenter) -> Iterator[tuple[slice, Array]]:
    """Yield the tiles of ``rows − center.origin``, with their missing values replaced."""
    return replace_missing_values(iterate_centered_tiles(rows, center.origin), center, rows)


def center_sparse_rows(rows: CsrArray, center: RowCenter) -> tuple[CsrArray, FloatArray]:
    """Return ``rows − center`` as sparse rows and a vector that remains to be subtracted."""
    rows, remainder = center_dense_columns(rows, center.origin)
    values = rows.data
    if center.masked.any():
        values = np.where(center.masked[rows.indices], 0.0, values)
    if center.fill is not None:
        values = np.where(np.isnan(values), (center.fill + remainder)[rows.indices], values)
    return replace_data(rows, values), remainder + center.offset


def exceeds_float64_precision(dtype: np.dtype[Any], center: FloatArray) -> bool:
    """Whether a cast to float64 would round away the variation, as for nanoseconds in int64."""
    if dtype.kind == "f":
        return dtype.itemsize > 8
    return dtype.itemsize == 8 and bool(np.abs(center).max() > 2.0**52)


def _subtract_repeated(rows: Array, centers: Array, out: Array) -> None:
    """Subtract the center, of which ``centers`` holds several copies, from every row."""
    split, shape = len(rows) - len(rows) % len(centers), (-1, centers.size)
    with np.errstate():
        # NumPy copies an operand that is shorter than its buffer, which doubles the time.
        np.setbufsize(_INNER_LOOP_VALUES)
        groups = out[:split].reshape(shape)
        np.subtract(rows[:split].reshape(shape), centers.ravel(), out=groups, dtype=out.dtype)
        if split < len(rows):
            np.subtract(rows[split:], centers[0], out=out[split:], dtype=out.dtype)


def _subtract_before_rounding(rows: Array, center: FloatArray, out: Array) -> None:
    if rows.dtype.kind == "f":
        np.subtract(rows, center, out=out)
    else:
        low_bits = rows & 0xFFFF
        np.subtract(rows - low_bits, center, out=out)
        out += low_bits
