"""The state of one block, computed without reading any value back from its device.

The host cannot repeat a product whose center proves poor, as `compute_block_state` does. A pass
that only reads the block finds a good center first.
"""

from streampca.backends.base import ScatterSums
from streampca.backends.gpu.backend import DeviceBackend
from streampca.backends.gpu.panels import round_to_power_of_two
from streampca.batches.devices import DeviceArray, get_host_dtype, get_namespace
from streampca.stats.scatter.dense import (
    ScatterKernel,
    create_corrected_state,
    is_cancelled,
    is_poorly_centered,
)
from streampca.stats.scatter.state import ScatterState, clear_columns, get_diagonal

# Multiples of this number have fractional parts that follow no pattern in the rows.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def compute_device_state(
    backend: DeviceBackend,
    block: DeviceArray,
    weights: DeviceArray,
    is_included: DeviceArray,
    single: bool,
) -> ScatterState:
    """Return the state of the rows that ``is_included`` selects. The others may hold anything."""
    xp = get_namespace(block)
    weights = xp.where(is_included, weights, -1.0)
    count = xp.sum(is_included, dtype=xp.float64)
    weight = xp.sum(xp.where(is_included, weights, 0.0))
    divisor = weight + (weight == 0)

    reference = xp.astype(_take_reference_row(block, weights), xp.float64)
    reference = xp.where(count > 0, reference, 0.0)
    column_sums = ScatterKernel(backend, False, True, None).compute_sums(block, reference, weights)
    center = _choose_center(reference, column_sums, divisor)

    matrix, residual_sum = ScatterKernel(backend, single, False, None).compute_sums(
        block, center, weights
    )
    dtype = get_host_dtype(block)
    squares = get_diagonal(matrix) + 0 if dtype.kind != "f" and dtype.itemsize == 8 else None
    state = create_corrected_state(count, weight, center, residual_sum / divisor, matrix)
    if squares is not None:
        clear_columns(matrix, is_cancelled(get_diagonal(matrix), squares))
    return state


def _take_reference_row(block: DeviceArray, weights: DeviceArray) -> DeviceArray:
    """Return an arbitrary one of the heaviest rows. The first is often atypical, as a token is."""
    xp = get_namespace(block)
    jitter = xp.arange(len(block), dtype=xp.float64, device=block.device) * _GOLDEN_RATIO % 1
    index = xp.argmax(weights * (1 + jitter / 1024))
    # PyTorch would read a scalar index back to the host.
    return block[index[None]][0]


def _choose_center(reference: DeviceArray, sums: ScatterSums, weight: DeviceArray) -> DeviceArray:
    """Return a center near the mean whose differences from the rows have as few bits as possible.

    Sums of such terms are exact for integers, and seldom round in the same direction otherwise.
    It is the reference if that is near enough, and else a multiple of a power of two near σ.
    """
    squares, residual_sum = sums
    xp, offset = get_namespace(squares), residual_sum / weight
    # The reference is the heaviest row, which keeps this difference well above its rounding error.
    step = round_to_power_of_two(xp.sqrt((squares / weight - offset * offset).clip(1e-300, None)))
    rounded_mean = xp.round((reference + offset) / step) * step
    return xp.where(is_poorly_centered(residual_sum, offset, squares), rounded_mean, reference)
