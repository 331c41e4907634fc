"""Launching the Triton kernels on PyTorch tensors."""

import math
import os
from functools import cache
from typing import Any

from streampca.backends.base import ScatterSums
from streampca.batches.devices import DeviceArray
from streampca.errors import MAX_ABS_VALUE

# Beyond this feature count, centering once for cuBLAS is faster than centering for every tile.
MAX_FUSED_FEATURES = 1024
# Enough programs to fill a large GPU many times over, so that the last ones leave little idle.
_PROGRAM_COUNT = 4224
_MIN_SPLIT_ROWS = 1024
# The rows that are summed in registers. Squares of float32 values round in the same direction more
# often than not, so the error of a run grows in proportion to its length.
_RUN_ROWS = 512
# The other dtypes have more digits than float64, or no arithmetic in Triton.
_DTYPE_NAMES = "float64", "float32", "float16", "bfloat16", "int32", "int16", "int8", "uint8"


def supports_triton(block: DeviceArray) -> bool:
    """Whether the kernels accept the tensor ``block``."""
    is_interpreted = block.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    has_dtype = str(block.dtype).removeprefix("torch.") in _DTYPE_NAMES
    return (
        (block.is_cuda or is_interpreted) and has_dtype and _can_launch(block.device, block.dtype)
    )


@cache
def _can_launch(device: Any, dtype: Any) -> bool:
    """Triton also needs a C compiler and a recent GPU, which only a launch can verify."""
    import torch

    matrix = torch.zeros((16, 16), dtype=torch.float64, device=device)
    try:
        add_fused_scatter(
            ScatterSums(matrix.clone(), matrix[0].clone()), matrix.to(dtype), matrix[0], None
        )
    except Exception:  # Triton has no common base class for its failures.
        return False
    return True


def add_fused_scatter(
    sums: ScatterSums, block: DeviceArray, center: DeviceArray, weights: DeviceArray | None
) -> None:
    from streampca.backends.gpu.triton_kernels import scatter_kernel

    row_count, feature_count = block.shape
    tile, depth, warp_count = _choose_scatter_tile(feature_count)
    pair_count = math.comb(math.ceil(feature_count / tile) + 1, 2)
    split_count, split_rows = _split_rows(row_count, pair_count, depth)
    partial = center.new_zeros((split_count, feature_count + 1, feature_count))
    scatter_kernel[pair_count, split_count](
        block, block.stride(), center, weights, partial, row_count, feature_count, split_rows,
        tile, depth, _RUN_ROWS, num_warps=warp_count, num_stages=2,
    )  # fmt: skip
    total = partial.sum(0)
    sums.scatter_lower.add_(total[:-1])
    sums.residual_sum.add_(total[-1])


def center_rows(
    block: DeviceArray,
    center: DeviceArray,
    weights: DeviceArray | None,
    scale: DeviceArray | None,
    tile: DeviceArray | None,
) -> DeviceArray:
    """Return the residual sums and the sums of squares, and fill ``tile`` if it is given."""
    from streampca.backends.gpu.triton_kernels import center_kernel

    row_count, feature_count = block.shape
    column_count, depth = _choose_memory_tile(feature_count, 128, 1024)
    tile_count = math.ceil(feature_count / column_count)
    split_count, split_rows = _split_rows(row_count, tile_count, depth, min_rows=16 * depth)
    partial = center.new_empty((split_count, 2, feature_count))
    center_kernel[split_count, tile_count](
        block, block.stride(), center, weights, scale, tile, partial,
        row_count, feature_count, split_rows, column_count, depth,
    )  # fmt: skip
    return partial.sum(0)


def find_valid_rows(block: DeviceArray) -> DeviceArray:
    import torch

    from streampca.backends.gpu.triton_kernels import validate_kernel

    row_count, feature_count = block.shape
    column_count, depth = _choose_memory_tile(feature_count, 512, 2048)
    is_valid = block.new_empty(row_count, dtype=torch.bool)
    limit = min(MAX_ABS_VALUE, torch.finfo(block.dtype).max)
    validate_kernel[(math.ceil(row_count / depth),)](
        block, block.stride(), is_valid, row_count, feature_count, limit, column_count, depth
    )
    return is_valid


def _choose_scatter_tile(feature_count: int) -> tuple[int, int, int]:
    """Return the tile's side, its rows for each step, and the warp count, as chosen for Hopper."""
    return (16, 64, 1) if feature_count <= 16 else (64, 32, 4)


def _choose_memory_tile(feature_count: int, max_columns: int, value_count: int) -> tuple[int, int]:
    """Return the columns and rows of a tile for a kernel that is limited by memory bandwidth."""
    column_count = min(max_columns, 1 << (feature_count - 1).bit_length())
    return column_count, value_count // column_count


def _split_rows(
    row_count: int, tile_count: int, depth: int, min_rows: int = _MIN_SPLIT_ROWS
) -> tuple[int, int]:
    """Return a number of row ranges, and their length, which is a multiple of ``depth``."""
    split_count = max(1, min(_PROGRAM_COUNT // tile_count, row_count // min_rows))
    return split_count, depth * math.ceil(row_count / (split_count * depth))
