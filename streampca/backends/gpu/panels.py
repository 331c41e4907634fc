"""Centering and triangular products in the array API, for every device library and size."""

import math

from streampca.batches.devices import DeviceArray, get_array_library, get_host_dtype, get_namespace
from streampca.linalg.blocking import MAX_SUM_ROWS, get_device_tile_values

# No library exposes a symmetric product, so the lower triangle is computed in panels of columns.
_PANEL_COLUMNS = 512
# Up to this feature count, one product is too small to fill a GPU, so runs of rows are batched.
_MAX_BATCHED_FEATURES = 1024
_BATCHED_PANEL_COLUMNS = 128


def subtract_center(rows: DeviceArray, center: DeviceArray) -> DeviceArray:
    """Return ``rows − center`` in a new float64 array."""
    xp, dtype = get_namespace(rows), get_host_dtype(rows)
    if dtype.kind == "f":
        return rows - center
    if dtype.itemsize < 8:
        return xp.astype(rows, xp.float64) - center
    # A cast would round a 64-bit integer before its center is subtracted.
    low_bits = xp.astype(rows, xp.int64) & 0xFFFF
    high_bits = xp.astype(xp.astype(rows, xp.int64) - low_bits, rows.dtype)
    return xp.astype(high_bits, xp.float64) - center + xp.astype(low_bits, xp.float64)


def add_lower_products(
    lower: DeviceArray, tile: DeviceArray, scale: DeviceArray | None = None
) -> None:
    """Add ``tile.T @ tile`` to the lower triangle. ``tile`` has been multiplied by ``scale``."""
    xp, (row_count, feature_count) = get_namespace(tile), tile.shape
    is_batched = feature_count <= _MAX_BATCHED_FEATURES
    panel_columns = _BATCHED_PANEL_COLUMNS if is_batched else _PANEL_COLUMNS
    panels = [slice(i, i + panel_columns) for i in range(0, feature_count, panel_columns)]
    if not is_batched and tile.dtype == lower.dtype:
        for panel in panels:
            add_product(lower[panel, : panel.stop], tile[:, panel].T, tile[:, : panel.stop])
        return
    # Runs are as short as on the CPU, unless their products would be larger than half a tile.
    product_values = row_count * feature_count * min(feature_count, panel_columns)
    max_values = get_device_tile_values(tile) // 2
    run_rows = MAX_SUM_ROWS * math.ceil(product_values / (MAX_SUM_ROWS * max_values))
    split = row_count - row_count % run_rows
    full_runs = xp.reshape(tile[:split], (split // run_rows, run_rows, feature_count))
    for runs in full_runs, tile[None, split:]:
        for panel in panels if runs.shape[0] * runs.shape[1] else ():
            products = runs[..., panel].mT @ runs[..., : panel.stop]
            total = xp.sum(products, axis=0, dtype=xp.float64)
            if scale is not None:
                total /= scale[panel, None] * scale[: panel.stop]
            lower[panel, : panel.stop] += total


def add_product(out: DeviceArray, left: DeviceArray, right: DeviceArray) -> None:
    """Add ``left @ right`` to ``out``, without a temporary matrix where the library allows it."""
    if get_array_library(out) != "torch":
        out += left @ right
    elif len(right) == 1:
        out.addcmul_(left, right)
    else:
        out.addmm_(left, right)


def round_to_power_of_two(values: DeviceArray) -> DeviceArray:
    """Round positive float64 values down to a power of two, by clearing their mantissas."""
    xp = get_namespace(values)
    return (values.view(xp.int64) & (0x7FF << 52)).view(xp.float64)
