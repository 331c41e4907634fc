"""Operations on centered tiles that are the same on every device."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from streampca.array_types import FloatArray
from streampca.backends.base import RowCenter
from streampca.batches.devices import (
    DeviceArray,
    RowArray,
    copy_to_device,
    copy_to_same_memory,
    get_namespace,
    is_on_device,
)
from streampca.linalg.blas import multiply_thin

# A range of a block's rows, and their centered values.
type Tile = tuple[slice, RowArray]


def replace_missing_values(
    tiles: Iterable[Tile], center: RowCenter, block: RowArray
) -> Iterator[Tile]:
    """Apply ``center.masked`` and ``center.fill`` to the tiles of ``block``, in place."""
    masked = copy_to_device(np.flatnonzero(center.masked), block)
    fill = copy_to_device(center.fill, block)
    for row_range, tile in tiles:
        if len(masked):
            tile[:, masked] = 0
        if fill is not None:
            xp = get_namespace(tile)
            tile[...] = xp.where(xp.isnan(tile), fill, tile)
        yield row_range, tile


def project_tiles(
    tiles: Iterable[Tile], offset: FloatArray, matrix: FloatArray, block: RowArray, out: DeviceArray
) -> bool:
    """Write ``(tile − offset) @ matrix`` for the tiles of ``block``. Return True if finite."""
    shift = copy_to_device(offset @ matrix, block)
    matrix = copy_to_device(matrix, block)
    checksum = 0
    for row_range, tile in tiles:
        scores = multiply_thin(tile, matrix)
        # NaN and infinity propagate to every score of their row, even through zeros.
        checksum += scores[:, 0].sum()
        scores -= shift
        if is_on_device(scores) and not is_on_device(out):
            xp = get_namespace(scores)
            scores = xp.astype(scores, getattr(xp, out.dtype.name), copy=False)
        out[row_range] = copy_to_same_memory(scores, out)
    return math.isfinite(checksum)
