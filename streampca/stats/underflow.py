"""Detecting columns whose squares underflow float64, which would pass for constant.

Only the final state decides, because other blocks may have large values in the same column. A tiny
mean reveals the underflow. Where the mean is exactly 0, a subnormal sum of squares records it.
"""

import numpy as np

from streampca.array_types import BoolArray, FloatArray, IndexArray
from streampca.batches.devices import DeviceArray, RowArray, copy_to_device, is_on_device, to_host
from streampca.batches.sparse import is_sparse

# Below this, a variance's rounding error is subnormal, and its inverse may overflow.
MIN_VARIANCE = 1e-290
_MIN_SQUARES = 1e-305
# Around a larger mean, the squared difference of two distinct values cannot underflow.
_MAX_MEAN = 1e-130
# A mean below this, with a variance below `MIN_VARIANCE`, comes from vanishing weights.
_MIN_WEIGHTED_MEAN = 1e-250
_SMALLEST_SUBNORMAL = 5e-324


def record_underflow(matrix: DeviceArray, mean: FloatArray, rows: RowArray) -> None:
    """Round up, in place, the sum of squares of each column of ``rows`` that left no other trace.

    ``matrix`` is the scatter matrix or its diagonal. Call this only for rows of positive weight.
    """
    if mean.all() or (rows.itemsize if is_on_device(rows) else rows.dtype.itemsize) < 8:
        return
    diagonal = to_host(matrix if matrix.ndim == 1 else matrix.diagonal())
    if len(columns := np.flatnonzero((mean == 0) & (diagonal == 0))):
        columns = columns[_find_nonzero_columns(rows, columns)]
        index = copy_to_device(columns, matrix)
        matrix[(index,) * matrix.ndim] = _SMALLEST_SUBNORMAL


def _find_nonzero_columns(rows: RowArray, columns: IndexArray) -> BoolArray:
    if is_sparse(rows):
        return np.isin(columns, rows.indices[(abs(rows.data) < _MAX_MEAN) & (rows.data != 0)])
    values = rows[:, copy_to_device(columns, rows)]
    # A larger value leaves no trace only if its weight is 0.
    return to_host(((values != 0) & (abs(values) < _MAX_MEAN)).any(0))


def find_underflowed_columns(
    squares: FloatArray, mean: FloatArray, weight: float, *, is_weighted: bool, is_decayed: bool
) -> BoolArray:
    """Return which columns' sums of squares about the mean are too small to be accurate."""
    is_tiny = squares < max(MIN_VARIANCE * weight, _MIN_SQUARES)
    if not is_tiny.any():
        return is_tiny
    magnitudes = np.abs(mean)
    has_values = magnitudes > (_MIN_WEIGHTED_MEAN if is_weighted else 0.0)
    # With decay, a column that stays at 0 passes through every small mean and variance.
    if not is_decayed:
        has_values |= (mean == 0) & (squares > 0)
    is_tiny &= has_values & (magnitudes * min(weight, 1.0) ** 0.5 < _MAX_MEAN)
    return is_tiny
