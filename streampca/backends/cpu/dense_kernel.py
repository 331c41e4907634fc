"""The general CPU kernel: center a tile, scale it by the weights, and add its product."""

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.base import ScatterSums
from streampca.backends.cpu.centering import iterate_centered_tiles
from streampca.backends.cpu.products import create_product_accumulator, sum_weighted_rows
from streampca.linalg.blocking import CancellationCheck, get_tile_rows


def add_dense_scatter(
    sums: ScatterSums,
    block: Array,
    center: FloatArray,
    weights: FloatArray | None,
    single: bool,
    check_cancelled: CancellationCheck | None,
) -> None:
    scatter_lower, residual_sum = sums
    dtype = np.float32 if single else np.float64
    products = create_product_accumulator(scatter_lower, dtype, len(block))
    if weights is None:
        factors = np.ones(min(len(block), get_tile_rows(len(center))))
    else:
        factors = np.sqrt(weights)
    for row_range, tile in iterate_centered_tiles(block, center):
        if check_cancelled:
            check_cancelled()
        if weights is None:
            residual_sum += sum_weighted_rows(factors[: len(tile)], tile)
        else:
            tile *= factors[row_range, np.newaxis]
            residual_sum += sum_weighted_rows(factors[row_range], tile)
        products.add_tile(tile)
    products.flush()
