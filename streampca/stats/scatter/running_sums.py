"""Adding consecutive blocks about one center, to save estimating and merging a mean for each."""

from functools import cache

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.cpu.int8_kernel import get_int8_center
from streampca.batches.devices import RowArray
from streampca.batches.validation import find_nan_columns
from streampca.linalg.blocking import get_batch_rows, get_block_rows
from streampca.stats.scatter.dense import CenteredSums, ScatterKernel, compute_centered_sums
from streampca.stats.scatter.indicator_sums import IndicatorSums, add_indicator_sums
from streampca.stats.scatter.state import ScatterState

# Beyond this, a block's Python calls are negligible, and one more matrix is not.
MAX_RUNNING_FEATURES = 1024
# The rounding error of a sequential sum grows with its length.
_MAX_BLOCK_COUNT = 32
# Up to this row count, the exact correction of 8-bit sums stays below 2⁵³.
_MAX_EXACT_ROWS = 2**19
_SAMPLE_ROWS = 64


class RunningSums:
    """The sums of the latest NumPy blocks that share a center. With ``imputes``, NaN is allowed."""

    def __init__(self, kernel: ScatterKernel, imputes: bool = False) -> None:
        self._kernel, self._imputes = kernel, imputes
        self._sums: CenteredSums | IndicatorSums | None = None
        self._block_count = 0

    def add(self, rows: RowArray, weights: FloatArray | None) -> list[ScatterState] | None:
        """Return the states of any earlier rows that this displaces, or None to decline ``rows``.

        After an error, nothing has changed.
        """
        if type(rows) is not np.ndarray or not (weights is None or weights.any()):
            return None
        if rows.shape[0] > _get_max_block_rows(rows.shape[1], rows.itemsize):
            return None
        earlier = self._sums if self._block_count < _MAX_BLOCK_COUNT else None
        sums: CenteredSums | IndicatorSums | None
        if self._imputes and (type(earlier) is IndicatorSums or find_nan_columns(rows) is not None):
            earlier = earlier if type(earlier) is IndicatorSums else None
            sums = add_indicator_sums(self._kernel, earlier, rows, weights)
        else:
            earlier = earlier if type(earlier) is CenteredSums else None
            sums = _add_centered_sums(self._kernel, earlier, rows, weights)
        if sums is None:
            return None
        states = [] if sums.row_count > rows.shape[0] else self.pop_states()
        self._sums, self._block_count = sums, self._block_count + 1
        return states

    def pop_states(self) -> list[ScatterState]:
        sums, self._sums, self._block_count = self._sums, None, 0
        return [] if sums is None else [sums.to_state()]


@cache
def _get_max_block_rows(feature_count: int, itemsize: int) -> int:
    return 2 * max(get_batch_rows(feature_count, itemsize), get_block_rows(feature_count))


def _add_centered_sums(
    kernel: ScatterKernel, earlier: CenteredSums | None, block: Array, weights: FloatArray | None
) -> CenteredSums:
    """The result includes ``earlier`` if the block can share its center."""
    if block.itemsize == 1 and weights is None:
        sums = compute_centered_sums(kernel, block, None, get_int8_center(block))
        if earlier and earlier.is_exact and earlier.center[0] == sums.center[0]:
            is_small = earlier.row_count + sums.row_count <= _MAX_EXACT_ROWS
            return sums.add_earlier(earlier) if is_small else sums
        return sums
    center = None
    if earlier and not earlier.is_exact:
        # A sample predicts whether the center suits the block, which spares a second product.
        sample = block[:: (block.shape[0] // _SAMPLE_ROWS) | 1]
        with np.errstate(all="ignore"):
            if earlier.is_near(np.add.reduce(sample - earlier.center) / sample.shape[0]):
                center = earlier.center
    sums = compute_centered_sums(kernel, block, weights, center=center)
    return sums.add_earlier(earlier) if earlier and sums.center is center else sums
