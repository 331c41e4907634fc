"""The state of one dense block: the choice of center, and the correction for the true mean."""

from typing import NamedTuple

import numpy as np

from streampca.array_types import FloatArray
from streampca.backends.base import Backend, ScatterSums
from streampca.backends.selection import get_array_backend
from streampca.batches.devices import (
    DeviceArray,
    RowArray,
    copy_to_device,
    get_namespace,
    synchronize,
    to_host,
)
from streampca.batches.validation import check_values
from streampca.errors import MAX_ABS_VALUE, InvalidValueError, StreamPCAError
from streampca.linalg.blas import add_products
from streampca.linalg.blocking import CancellationCheck
from streampca.stats.scatter.state import (
    ScatterState,
    add_outer_product,
    clear_columns,
    get_diagonal,
    split_mean,
)
from streampca.stats.underflow import record_underflow

# The number of rows from which the center is estimated.
_SAMPLE_ROWS = 128
# Diagonal sums are so cheap that a sample of the default size would double their time.
_DIAGONAL_SAMPLE_ROWS = 48


def compute_block_state(
    block: RowArray,
    weights: FloatArray | None = None,
    single: bool = False,
    check_cancelled: CancellationCheck | None = None,
    diagonal: bool = False,
    backend: Backend | None = None,
) -> ScatterState:
    """Compute the state of a dense block of up to about twice `get_block_rows` rows.

    ``backend`` defaults to that of the block's device, where the matrix stays.
    ``single`` allows float32 products, and ``diagonal`` computes only the sums of squares.
    ``check_cancelled`` is called between tiles and may raise. The block is not modified.
    Raises `InvalidValueError` for a value that is not finite.
    """
    backend = get_array_backend(block) if backend is None else backend
    kernel = ScatterKernel(backend, single and not diagonal, diagonal, check_cancelled)
    with backend.transfer(block) as block:
        plan = backend.plan_block(block, weighted=weights is not None, diagonal=diagonal)
        if diagonal and block.shape[1] > plan.max_column_count:
            return _compute_column_block_states(kernel, block, weights, plan.max_column_count)
        return _compute_state(kernel, block, weights, plan.exact_center)


class ScatterKernel(NamedTuple):
    """A backend with the arguments that are the same for every block."""

    backend: Backend
    single: bool
    diagonal: bool
    check_cancelled: CancellationCheck | None

    def compute_sums(
        self, block: RowArray, center: FloatArray, weights: FloatArray | None
    ) -> ScatterSums:
        """Return Σw(x − c)(x − c)ᵀ and Σw(x − c), on the backend's device."""
        backend, shape = self.backend, center.shape
        sums = ScatterSums(
            backend.allocate_zeros(shape if self.diagonal else shape * 2),
            backend.allocate_zeros(shape),
        )
        backend.add_scatter(
            sums, block, center, weights, single=self.single, check_cancelled=self.check_cancelled
        )
        return sums


def create_corrected_state(
    row_count: int,
    weight: float,
    center: FloatArray,
    offset: FloatArray,
    scatter_lower: DeviceArray,
) -> ScatterState:
    """Move ``scatter_lower``, in place, from ``center`` to the mean ``center + offset``."""
    add_outer_product(scatter_lower, offset, -weight)
    return ScatterState(row_count, weight, *split_mean(center, offset), scatter_lower)


class CenteredSums(NamedTuple):
    """The sums of some rows about a ``center`` that is close enough to their mean.

    If ``is_exact``, they are integers, and the center may be far from the mean.
    """

    row_count: int
    weight: float
    center: FloatArray
    scatter_lower: DeviceArray
    residual_sum: FloatArray
    is_exact: bool = False

    def is_near(self, shift: FloatArray) -> bool:
        """Whether rows like these, with the mean ``center + shift``, would be well centered."""
        return bool((3 * self.weight * shift * shift <= self.scatter_lower.diagonal()).all())

    def add_earlier(self, earlier: CenteredSums) -> CenteredSums:
        """Add sums about the same center. Only this object's matrix is overwritten."""
        return CenteredSums(
            earlier.row_count + self.row_count,
            earlier.weight + self.weight,
            self.center,
            np.add(earlier.scatter_lower, self.scatter_lower, out=self.scatter_lower),
            earlier.residual_sum + self.residual_sum,
            self.is_exact,
        )

    def to_state(self) -> ScatterState:
        """This overwrites ``scatter_lower``."""
        if self.is_exact:
            return _create_exact_state(self)
        row_count, weight, center, scatter_lower, residual_sum, _ = self
        squares = to_host(get_diagonal(scatter_lower)).copy()
        state = create_corrected_state(
            row_count, weight, center, residual_sum / weight, scatter_lower
        )
        if (constant := is_cancelled(state.diagonal, squares)).any():
            clear_columns(state.matrix, constant)
        synchronize(state.matrix)
        return state


def compute_centered_sums(
    kernel: ScatterKernel,
    block: DeviceArray,
    weights: FloatArray | None,
    exact_center: float | None = None,
    center: FloatArray | None = None,
) -> CenteredSums:
    """The result has the given ``center`` unless it loses digits. Some weight must be positive."""
    row_count, feature_count = block.shape
    weight = float(row_count if weights is None else weights.sum())
    if exact_center is not None:
        center = np.full(feature_count, exact_center)
        scatter_lower, residual_sum = map(to_host, kernel.compute_sums(block, center, None))
        return CenteredSums(row_count, weight, center, scatter_lower, residual_sum, is_exact=True)
    with np.errstate(all="ignore"):
        if center is None:
            sample_rows = _DIAGONAL_SAMPLE_ROWS if kernel.diagonal else _SAMPLE_ROWS
            center = _estimate_mean(block, weights, sample_rows)
        for retries_left in (2, 1, 0):
            scatter_lower, residual_sum, squares = _compute_finite_sums(
                kernel, block, center, weights
            )
            offset = residual_sum / weight
            if not retries_left or not is_poorly_centered(residual_sum, offset, squares).any():
                break
            center = center + offset
            scatter_lower = np.empty(0)  # Frees the matrix before the retry allocates another.
    record_underflow(scatter_lower, center + offset, block)
    return CenteredSums(row_count, weight, center, scatter_lower, residual_sum)


def _compute_state(
    kernel: ScatterKernel,
    block: DeviceArray,
    weights: FloatArray | None,
    exact_center: float | None = None,
) -> ScatterState:
    if len(block) and (weights is None or weights.any()):
        return compute_centered_sums(kernel, block, weights, exact_center).to_state()
    check_values(block)
    return ScatterState.create_zero(block.shape[1], len(block), kernel.diagonal)


def is_poorly_centered(
    residual_sum: DeviceArray, offset: DeviceArray, squares: DeviceArray
) -> DeviceArray:
    """Which columns would lose over a third of their sum of squares to the correction."""
    return 3 * residual_sum * offset > squares


def is_cancelled(corrected_squares: DeviceArray, squares: DeviceArray) -> DeviceArray:
    """Only a constant with more digits than float64, such as a large int64, cancels this far."""
    return corrected_squares < squares * 2.0**-48


def _create_exact_state(sums: CenteredSums) -> ScatterState:
    """For unweighted rows whose sums G and s are exact integers."""
    row_count, _, centers, scatter_lower, residual_sum, _ = sums
    # nG − ssᵀ is a difference of integers below 2⁵³, so the division is the only rounding.
    add_products(scatter_lower, residual_sum[np.newaxis], -1.0, beta=row_count)
    scatter_lower /= row_count
    quotient, remainder = np.divmod(residual_sum, row_count)
    origin, offset = split_mean(centers + quotient, remainder / row_count)
    return ScatterState(row_count, float(row_count), origin, offset, scatter_lower)


def _compute_column_block_states(
    kernel: ScatterKernel, block: DeviceArray, weights: FloatArray | None, column_count: int
) -> ScatterState:
    """Compute a diagonal state ``column_count`` columns at a time."""
    try:
        states = [
            _compute_state(kernel, block[:, start : start + column_count], weights)
            for start in range(0, block.shape[1], column_count)
        ]
    except InvalidValueError:
        # Raises again, with the first invalid value's location in the whole block.
        check_values(block)
        raise
    return ScatterState(
        len(block),
        states[0].weight,
        np.concatenate([state.origin for state in states]),
        np.concatenate([state.offset for state in states]),
        np.concatenate([state.scatter_lower for state in states]),
    )


def _estimate_mean(block: DeviceArray, weights: FloatArray | None, sample_rows: int) -> FloatArray:
    """Return the mean of a sample of rows, computed about one row so that a constant stays exact.

    A nearly constant column gets that row's value instead. If its many equal squares were added
    to an outlier's large one, every addition would round in the same direction.
    """
    xp, sampled = get_namespace(block), slice(None, None, (len(block) // sample_rows) | 1)
    reference_index = len(block) // 2 if weights is None else int(weights.argmax())
    reference = xp.astype(block[reference_index], xp.float64)
    sample = xp.astype(block[sampled], xp.float64, copy=True)
    sample -= reference
    if weights is None:
        fractions = np.full(len(sample), 1 / len(sample))
    else:
        fractions = weights[sampled] / (weights[sampled].sum() + weights[reference_index])
    fractions = copy_to_device(fractions, block)
    # einsum avoids NumPy's BLAS, whose threads, once woken, would spin against those of SciPy's.
    shift = xp.einsum("i,ij->j", fractions, sample)
    is_varying = xp.einsum("i,ij->j", fractions, xp.astype(sample != 0, xp.float64)) > 0.2
    # With a shift of 12 bits (Veltkamp's split), sums of float32 or integer data are exact.
    scaled = shift * (2.0**41 + 1)
    return to_host(xp.where(is_varying, reference + (scaled - (scaled - shift)), reference))


def _compute_finite_sums(
    kernel: ScatterKernel, block: DeviceArray, center: FloatArray, weights: FloatArray | None
) -> tuple[DeviceArray, FloatArray, FloatArray]:
    """Return the validated sums and their diagonal, in float64 if float32 lacks the range."""
    scatter_lower, residual_sum = kernel.compute_sums(block, center, weights)
    squares = to_host(get_diagonal(scatter_lower)).copy()
    if not (squares.max() <= MAX_ABS_VALUE**2 and np.abs(center).max() <= MAX_ABS_VALUE):
        check_values(block)
        if not kernel.single and not squares.max() <= 1e300:
            raise create_overflow_error()
    if kernel.single and _exceeds_float32_range(block, center, squares):
        return _compute_finite_sums(kernel._replace(single=False), block, center, weights)
    return scatter_lower, to_host(residual_sum), squares


def create_overflow_error() -> StreamPCAError:
    return StreamPCAError(
        "The weighted sums of squares overflow float64. Divide weights by a constant."
    )


def _exceeds_float32_range(block: DeviceArray, center: FloatArray, squares: FloatArray) -> bool:
    """Whether ``squares`` overflowed, or underflowed in a column that is not constant."""
    if not np.isfinite(squares).all():
        return True
    if not len(columns := np.flatnonzero(squares < 1e-25)):
        return False
    values = block[:, copy_to_device(columns, block)]
    return bool((values != copy_to_device(center[columns], block)).any())
