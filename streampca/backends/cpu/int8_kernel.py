"""The exact BLAS kernel for unweighted 8-bit and boolean data."""

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.base import ScatterSums
from streampca.backends.cpu.centering import iterate_centered_tiles
from streampca.backends.cpu.products import create_product_accumulator, sum_weighted_rows
from streampca.linalg.blocking import CancellationCheck, get_tile_rows

# 1,024 products of values within ±128 sum to at most 2²⁴, which float32 represents exactly.
_MAX_EXACT_FLOAT32_ROWS = 1024


def get_int8_center(block: Array) -> float:
    """Return the center that maps the block's dtype into the range of int8."""
    return 128.0 if block.dtype == np.uint8 else 0.0


def add_int8_scatter(
    sums: ScatterSums, block: Array, center: FloatArray, check_cancelled: CancellationCheck | None
) -> None:
    """Add exact sums. Every entry of ``center`` must equal `get_int8_center`."""
    scatter_lower, residual_sum = sums
    products = create_product_accumulator(scatter_lower, np.float32, _MAX_EXACT_FLOAT32_ROWS)
    ones = np.ones(min(len(block), get_tile_rows(len(center))), np.float32)
    for _, tile in iterate_centered_tiles(block, center, np.float32):
        if check_cancelled:
            check_cancelled()
        residual_sum += sum_weighted_rows(ones[: len(tile)], tile)
        products.add_tile(tile)
    products.flush()
