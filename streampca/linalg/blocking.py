"""Block and tile sizes for the symmetric product.

A block is the rows that produce one state. A tile is the part of a block that is centered at once.
"""

from collections.abc import Callable
from typing import Any

# Called between tiles. It raises to cancel the computation.
type CancellationCheck = Callable[[], None]

# The longest run of additions in one product. Two-valued data rounds in the same direction every
# time, and runs of 384 (a BLAS panel) increased its error beyond 1e-14.
MAX_SUM_ROWS = 256
# Up to this feature count, BLAS's kernels for small general products are faster than syrk.
MAX_NARROW_FEATURES = 160
# A GPU needs this many values in each call to amortize the launch overhead.
DEVICE_TILE_VALUES = 2**25

# At twice this row count, the sums of 8-bit data are still exact.
_BATCH_BYTES, _MAX_BATCH_ROWS = 2**24, 2**18
# Tiles small enough for the L2 cache lost more to GIL contention than they gained.
_TILE_VALUES = 2**18
_MAX_RUNS_PER_TILE = 128
# Beyond this feature count, tiles have fewer than `MAX_SUM_ROWS` rows, to stay within 64 MB.
_MAX_FULL_RUN_FEATURES = 2**15


def exceeds_matrix_limit(feature_count: int) -> bool:
    """Whether p × p matrices dominate memory use, so that at most two should be held."""
    return feature_count > 8192


def get_block_rows(feature_count: int) -> int:
    """Return a row count at which a block's O(p²) overhead is small relative to its product."""
    return 8192 if feature_count > 1024 else max(4096, 4 * get_tile_rows(feature_count))


def get_batch_rows(feature_count: int, itemsize: int) -> int:
    """Return a row count that amortizes the Python calls around a kernel that makes no copy."""
    return max(1, min(_BATCH_BYTES // (max(1, feature_count) * itemsize), _MAX_BATCH_ROWS))


def get_tile_rows(feature_count: int) -> int:
    if feature_count > _MAX_FULL_RUN_FEATURES:
        return max(1, MAX_SUM_ROWS * _MAX_FULL_RUN_FEATURES // feature_count)
    run_count = _TILE_VALUES // (MAX_SUM_ROWS * feature_count)
    return MAX_SUM_ROWS * min(max(1, run_count), _MAX_RUNS_PER_TILE)


def get_device_tile_values(array: Any) -> int:
    """Return the tile size for a tensor. One on the CPU counts against the host's memory budget."""
    return 2**19 if str(array.device) == "cpu" else DEVICE_TILE_VALUES
