"""The interface between the statistics, which hold the formulas, and a device's kernels."""

import sys
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

from streampca.array_types import BoolArray, FloatArray
from streampca.batches.devices import DeviceArray, RowArray
from streampca.linalg.blocking import CancellationCheck


@runtime_checkable
class Backend(Protocol):
    """Kernels for one device. Pass an instance as ``device=`` to use it.

    An instance is shared by threads and pickled to workers. Its arrays are NumPy, PyTorch or CuPy
    arrays. A ``block`` is an (n, p) array from `transfer`, of any real dtype and layout, and must
    not be modified. The other inputs are float64 NumPy arrays. A kernel subtracts the center
    before it multiplies, and propagates NaN and infinity instead of raising.
    """

    def transfer(self, rows: RowArray, /) -> AbstractContextManager[DeviceArray]:
        """Provide dense ``rows`` on this device. The kernels are called inside the context."""

    def allocate_zeros(self, shape: tuple[int, ...], /) -> DeviceArray:
        """Return a float64 array of zeros on this device."""

    def plan_block(self, rows: RowArray, /, *, weighted: bool, diagonal: bool) -> BlockPlan:
        """Say how `add_scatter` should be called for ``rows``. ``BlockPlan()`` is always valid."""

    def add_scatter(
        self,
        sums: ScatterSums,
        block: DeviceArray,
        center: FloatArray,
        weights: FloatArray | None,
        /,
        *,
        single: bool,
        check_cancelled: CancellationCheck | None,
    ) -> None:
        """Add the block's terms to ``sums``. ``single`` allows products in float32."""

    def project(
        self, block: DeviceArray, center: RowCenter, matrix: FloatArray, out: DeviceArray, /
    ) -> bool:
        """Write ``(block − center) @ matrix`` to ``out``, which is on this device or the host.

        Return False if a score may be NaN or infinite.
        """

    def solve_eigenproblem(
        self, scatter_lower: DeviceArray, count: int, /, *, max_rank: int, single: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Return ``count`` eigenpairs, as `streampca.linalg.eigen.find_leading_eigenpairs` does."""


class ScatterSums(NamedTuple):
    """Sums over rows x with weights w about a center c, in arrays from `Backend.allocate_zeros`."""

    # Σw(x − c)(x − c)ᵀ. Only the lower triangle is defined. With shape (p,), it is the diagonal.
    scatter_lower: DeviceArray
    # Σw(x − c), shape (p,).
    residual_sum: DeviceArray


class RowCenter(NamedTuple):
    """The center ``origin + offset``, in two parts, and the treatment of missing values."""

    origin: FloatArray
    # Small enough to be subtracted after the product without loss of precision.
    offset: FloatArray
    # Columns that count as 0 once ``origin`` is subtracted, whatever they hold.
    masked: BoolArray
    # The replacement for NaN once ``origin`` is subtracted, or None to propagate NaN.
    fill: FloatArray | None


class BlockPlan(NamedTuple):
    """A backend's preferences for the blocks that `Backend.add_scatter` receives."""

    # False to receive a batch as one block, because each block's result is expensive to copy.
    split_rows: bool = True
    # The row count that amortizes the cost of a block. It is used if it needs no extra memory.
    preferred_row_count: int = 0
    # For diagonal sums, whose columns are independent: the maximum column count of one call.
    max_column_count: int = sys.maxsize
    # A center, the same for all columns, about which the sums are exact integers.
    exact_center: float | None = None
