"""The description of a stored N-d array, whatever its format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.batches.packing import Packing
from streampca.batches.validation import check_real_dtype
from streampca.schema.chunks import ChunkBoundaries
from streampca.sources.arrays.axes import Axes
from streampca.sources.base import ReadCost, SourceInfo, SourceSchema
from streampca.sources.batching import choose_dense_batches
from streampca.sources.files import get_file_version_token

# Small chunks are read together, in batches of up to about this size.
_TARGET_BATCH_BYTES = 2**23
# A read that takes longer is remote, and too slow to be split into smaller ones.
_MAX_LOCAL_READ_SECONDS = 0.01


@dataclass(frozen=True, slots=True, kw_only=True)
class ArrayMetadata:
    """``dtype`` and ``fill_value`` are as stored, before ``packing`` is applied."""

    label: str
    dtype: np.dtype[Any]
    location: str | None = None
    # Other files that hold its values.
    dependencies: tuple[str, ...] = ()
    is_portable: bool = False
    # The boundaries along each axis, if the array is stored in chunks.
    chunks: Sequence[ChunkBoundaries] | None = None
    packing: Packing | None = None
    # What an unwritten element reads as, if it can be read.
    fill_value: Any = None
    seconds_per_read: float = 1e-4
    # The memory that a reader holds in addition to its batch.
    buffer_bytes: int = 0
    # The local file that changes whenever the array does, if there is one.
    version_path: str | None = None

    @property
    def native_dtype(self) -> np.dtype[Any]:
        return self.dtype.newbyteorder("=")

    def decode_values(self, stored: Array) -> Array:
        values = stored.astype(self.native_dtype, copy=False)
        return self.packing.unpack(values) if self.packing else values

    def get_version_token(self) -> str | None:
        return get_file_version_token(self.version_path) if self.version_path else None

    def create_info(self, axes: Axes, batches: ChunkBoundaries | None = None) -> SourceInfo:
        """The array as a table. Unless ``batches`` is given, small chunks are read together."""
        check_real_dtype(self.dtype, self.label)
        is_packed = self.packing is not None and self.packing.declared
        dtype = np.dtype(np.float64) if is_packed else self.native_dtype
        is_chunked = self.chunks is not None or self.seconds_per_read > _MAX_LOCAL_READ_SECONDS
        if batches is None and is_chunked:
            batches = self._choose_aligned_batches(axes)
        fill_value = self.fill_value
        if fill_value is not None:
            fill_value = self.decode_values(np.full(1, fill_value, self.dtype)).item()
        return SourceInfo(
            self.label,
            axes.row_count,
            SourceSchema(axes.column_count, dtype, grid=axes.grid),
            batches or choose_dense_batches(axes.column_count, dtype.itemsize),
            ReadCost(self.seconds_per_read),
            self.location,
            self.dependencies,
            fill_value=fill_value,
            is_chunked=is_chunked,
            is_portable=self.is_portable,
            has_revised_decoding=self.packing is not None and self.packing.is_revised,
            missing_markers=self.packing.descriptions if self.packing else (),
        )

    def _choose_aligned_batches(self, axes: Axes) -> ChunkBoundaries:
        """Batches of which no two share a chunk."""
        shape = axes.sample_shape
        target_rows = max(1, _TARGET_BATCH_BYTES // max(1, axes.column_count * self.dtype.itemsize))
        # Split the first sample axis along which chunks extend, or one index fits in a batch.
        for depth, axis in enumerate(axes.samples):
            stride = max(1, math.prod(shape[depth + 1 :]))
            chunk_size = self.chunks[axis].max_size if self.chunks else 1
            if min(chunk_size, shape[depth]) > 1 or stride <= target_rows:
                break
        step = chunk_size * max(1, target_rows // (chunk_size * stride))
        if depth == 0:
            return ChunkBoundaries(step * stride)
        length = shape[depth]
        sizes = [min(step, length - start) * stride for start in range(0, length, step)]
        return ChunkBoundaries(sizes * math.prod(shape[:depth]))
