"""Decompressing HDF5 chunks on the reading thread. h5py would do so under a process-wide lock."""

import math
from collections.abc import Sequence
from typing import Any

import deflate
import h5py
import numcodecs
import numpy as np
from h5py.h5z import FILTER_DEFLATE, FILTER_FLETCHER32, FILTER_SHUFFLE

from streampca.array_types import Array
from streampca.errors import ReadError
from streampca.schema.chunks import ChunkBoundaries
from streampca.sources.arrays.axes import Box, BoxReader, get_box_shape
from streampca.sources.arrays.chunk_grid import ChunkIndex, split_box

# For a smaller chunk, the Python calls cost more than the faster decompression saves.
_MIN_CHUNK_BYTES = 2**14
# The default size of HDF5's own chunk cache, which reading raw chunks bypasses.
_CACHE_BYTES = 2**23
_CHECKSUM_BYTES = 4


def create_box_reader(dataset: Any, label: str) -> BoxReader:
    """A function that returns ``dataset[box]``, for use by one thread."""
    read_box: BoxReader = dataset.__getitem__
    if not dataset.chunks or math.prod(dataset.chunks) * dataset.dtype.itemsize < _MIN_CHUNK_BYTES:
        return read_box
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(index) for index in range(properties.get_nfilters())]
    filter_ids = [filter_id for filter_id, *_ in filters]
    is_decodable = FILTER_DEFLATE in filter_ids and all(
        filter_id in (FILTER_DEFLATE, FILTER_FLETCHER32)
        or (filter_id, parameters) == (FILTER_SHUFFLE, (dataset.dtype.itemsize,))
        for filter_id, _, parameters, _ in filters
    )
    # HDF5 converts a type that NumPy lacks, such as a 24-bit integer, as it reads.
    if is_decodable and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True):
        return _RawChunkReader(dataset, filter_ids, label).read_box
    return read_box


class _RawChunkReader:
    """``filter_ids`` are in the order in which the writer applied the filters."""

    def __init__(self, dataset: Any, filter_ids: Sequence[int], label: str) -> None:
        self._dataset, self._filter_ids, self._label = dataset, filter_ids, label
        # h5py's properties take the lock, so each is read once.
        self._read_raw_chunk = dataset.id.read_direct_chunk
        self._dtype, self._shape, self._chunk_shape = dataset.dtype, dataset.shape, dataset.chunks
        self._boundaries = [*map(ChunkBoundaries, self._chunk_shape)]
        self._chunk_bytes = math.prod(self._chunk_shape) * self._dtype.itemsize
        # The chunks that were read in part, oldest first, since the next box may need the rest.
        self._cache: dict[ChunkIndex, Array] = {}

    def read_box(self, box: Box) -> Array:
        values = np.empty(get_box_shape(box), self._dtype)
        for chunk, in_box, in_chunk in split_box(self._boundaries, box):
            values[in_box] = self._read_part(chunk, in_chunk)
        return values

    def _read_part(self, chunk: ChunkIndex, in_chunk: Box) -> Array:
        if (values := self._cache.pop(chunk, None)) is None:
            if self._cache and (len(self._cache) + 1) * self._chunk_bytes > _CACHE_BYTES:
                del self._cache[next(iter(self._cache))]
            values = self._read_chunk(chunk)
        part: Array = values[in_chunk]
        if part.size < values.size:
            self._cache[chunk] = values
        return part

    def _read_chunk(self, chunk: ChunkIndex) -> Array:
        offsets = tuple(index * size for index, size in zip(chunk, self._chunk_shape, strict=True))
        try:
            data = self._decode_chunk(offsets)
        except deflate.DeflateError, OSError, RuntimeError, ValueError:
            # The chunk may be valid: unwritten, or an edge chunk that was stored unfiltered.
            return self._read_with_hdf5(offsets)
        if len(data) != self._chunk_bytes:
            reason = f"it decodes to {len(data):,} bytes, not {self._chunk_bytes:,}"
            raise self._create_error(offsets, reason)
        return np.ndarray(self._chunk_shape, self._dtype, data)

    def _decode_chunk(self, offsets: tuple[int, ...]) -> Array:
        # Without `out`, h5py allocates an arbitrary size if the dataset has no stored chunk.
        # The margin is for incompressible data.
        data: Any = np.empty(self._chunk_bytes + self._chunk_bytes // 256 + 64, np.uint8)
        skip_mask, data = self._read_raw_chunk(offsets, out=data)
        for position, filter_id in reversed([*enumerate(self._filter_ids)]):
            if skip_mask >> position & 1:
                continue
            if filter_id == FILTER_DEFLATE:
                # Each earlier filter may have appended a checksum.
                data = deflate.zlib_decompress(data, self._chunk_bytes + position * _CHECKSUM_BYTES)
            elif filter_id == FILTER_SHUFFLE:
                data = _unshuffle_bytes(np.frombuffer(data, np.uint8), self._dtype.itemsize)
            elif len(data) > _CHECKSUM_BYTES:
                data = numcodecs.Fletcher32().decode(data)
        return np.frombuffer(data, np.uint8)

    def _read_with_hdf5(self, offsets: tuple[int, ...]) -> Array:
        try:
            return np.asarray(self._dataset[self._get_chunk_box(offsets)])
        except OSError as error:
            if "filter returned failure" not in str(error):
                raise
            raise self._create_error(offsets, "decompression or its checksum failed") from None

    def _get_chunk_box(self, offsets: tuple[int, ...]) -> Box:
        extents = zip(offsets, self._chunk_shape, self._shape, strict=True)
        return tuple(slice(start, min(start + size, length)) for start, size, length in extents)

    def _create_error(self, offsets: tuple[int, ...], reason: str) -> ReadError:
        bounds = ", ".join(f"{each.start}:{each.stop}" for each in self._get_chunk_box(offsets))
        return ReadError(
            f"The chunk [{bounds}] of {self._label} is corrupt: {reason}. Restore the file, or "
            "exclude the chunk with rows=."
        )


def _unshuffle_bytes(data: Array, itemsize: int) -> Array:
    """Unlike numcodecs, this allows trailing bytes, such as the checksum that NetCDF adds first."""
    size = len(data) - len(data) % itemsize
    result = np.empty_like(data)
    for index, plane in enumerate(data[:size].reshape(itemsize, -1)):
        result[index:size:itemsize] = plane
    result[size:] = data[size:]
    return result
