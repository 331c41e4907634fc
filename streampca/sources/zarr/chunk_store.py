"""Fetching the chunks of a Zarr array individually, so that absent and corrupt ones are detected.

zarr-python silently reads an absent chunk as the fill value.
"""

import math
import os
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import batched, groupby
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.storage import FsspecStore, ObjectStore

from streampca.array_types import Array
from streampca.errors import ReadError
from streampca.filesystem.location import Location, strip_credentials
from streampca.filesystem.prefetch import map_prefetched
from streampca.filesystem.retries import call_with_retries
from streampca.linalg.buffers import ScratchBuffer
from streampca.machine import get_usable_memory
from streampca.schema.chunks import ChunkBoundaries
from streampca.sources.arrays.chunk_grid import ChunkIndex
from streampca.sources.files import create_missing_source_error, get_file_version_token
from streampca.sources.zarr.codecs import ChunkDecoder, Json
from streampca.sources.zarr.local_files import read_file
from streampca.sources.zarr.private_api import (
    get_chunk_key_encoder,
    get_metadata_document,
    run_coroutine,
)

# The (offset, length) tables of recently read shards, with None for an absent shard.
type ShardIndexCache = dict[ChunkIndex, Future[Array | None]]
_ABSENT_OFFSET = 2**64 - 1
# A smaller chunk is read too quickly to benefit from a read-ahead thread or from O_DIRECT.
LARGE_CHUNK_BYTES = 2**21
# Chunks of one remote shard are requested together, up to this decoded size and this count.
_MAX_GROUP_BYTES, _MAX_GROUP_CHUNKS = 2**23, 1024
# The most groups of that size in flight, and the most requests in flight for one group.
_MAX_GROUP_REQUESTS, _MAX_RUN_REQUESTS = 8, 4


class ChunkStore:
    """``boundaries`` are those of the smallest readable units, such as a shard's inner chunks.

    ``directory`` has the array's files, or is None for a zip file or a custom store.
    """

    def __init__(self, array: zarr.Array[Any], label: str, directory: Location | None) -> None:
        self._label, self._directory = label, directory
        # Local files are read directly, without zarr's event loop.
        self.local_path = directory.path if directory and directory.is_local else None
        self.is_remote = (
            not directory.is_local
            if directory
            else isinstance(array.store, FsspecStore | ObjectStore)
        )
        self._store_path = None if self.local_path else array.store_path
        self._encode_key = get_chunk_key_encoder(array)
        self._metadata_key, metadata = get_metadata_document(array)
        codecs = metadata.get("codecs")
        self.boundaries = _parse_chunk_grid(metadata)
        self._shard_boundaries: list[ChunkBoundaries] | None = None
        if codecs and [codec["name"] for codec in codecs] == ["sharding_indexed"]:
            config = codecs[0]["configuration"]
            self._shard_boundaries, codecs = self.boundaries, config["codecs"]
            self.boundaries = [ChunkBoundaries(size) for size in config["chunk_shape"]]
            index_codecs = config["index_codecs"]
            self._is_index_at_start = config.get("index_location") == "start"
            self._index_checksum_count = sum(codec["name"] == "crc32c" for codec in index_codecs)
            self._index_decoder = ChunkDecoder(
                {"data_type": "uint64", "fill_value": 0}, np.dtype("u8"), index_codecs
            )
        self.decoder = ChunkDecoder(metadata, array.dtype, codecs)
        chunk_size = math.prod(axis.max_size for axis in self.boundaries)
        self.chunk_bytes = chunk_size * array.dtype.itemsize
        # Filling the page cache with data that will be evicted costs a third of a fit's CPU time.
        is_large = self.chunk_bytes >= LARGE_CHUNK_BYTES
        self._use_direct_io = is_large and self._exceeds_memory(array.shape)

    def _exceeds_memory(self, shape: tuple[int, ...]) -> bool:
        """Whether the local files are larger than memory, estimated from the first file."""
        if self.local_path is None:
            return False
        axes = zip(self._shard_boundaries or self.boundaries, shape, strict=True)
        file_count = math.prod(boundaries.count_chunks(size) for boundaries, size in axes)
        try:
            file_bytes = os.path.getsize(f"{self.local_path}/{self._encode_key((0,) * len(shape))}")
        except OSError:
            return False
        return file_bytes * file_count > get_usable_memory()

    def get_chunk_shape(self, chunk: ChunkIndex) -> tuple[int, ...]:
        return tuple(map(ChunkBoundaries.get_size, self.boundaries, chunk, strict=True))

    def _locate_chunk(self, chunk: ChunkIndex) -> tuple[ChunkIndex, ChunkIndex]:
        """The index of the file that holds ``chunk``, and its index within it if it is a shard."""
        if self._shard_boundaries is None:
            return chunk, ()
        shard, inner = [], []
        for shards, chunks, index in zip(
            self._shard_boundaries, self.boundaries, chunk, strict=True
        ):
            shard.append(shards.find_chunk(chunks.get_offset(index)))
            inner.append(index - shards.get_offset(shard[-1]) // chunks.max_size)
        return tuple(shard), tuple(inner)

    def describe_chunk(self, chunk: ChunkIndex) -> str:
        file, inner = self._locate_chunk(chunk)
        key = self._encode_key(file)
        return f"Chunk {chunk} in shard {key}" if inner else f"Chunk {key}"

    def fetch(
        self, chunk: ChunkIndex, cache: ShardIndexCache, buffer: ScratchBuffer | None = None
    ) -> Array | None:
        """The stored bytes of ``chunk``, or None if the store reports that it is absent."""
        file, inner = self._locate_chunk(chunk)
        if not inner:
            return self._read_key(self._encode_key(file), None, buffer)
        if (byte_range := self._find_byte_range(file, inner, cache)) is None:
            return None
        return self._read_shard_range(chunk, byte_range, buffer)

    def fetch_all(
        self,
        chunks: Iterable[ChunkIndex],
        cache: ShardIndexCache,
        max_requests: int,
        buffer: ScratchBuffer | None,
    ) -> Generator[Array | None]:
        """`fetch` for each of ``chunks``, with up to ``max_requests`` requests in flight."""
        group_size, request_count = self._plan_requests(max_requests)
        if group_size == 1:
            fetch = partial(self.fetch, cache=cache, buffer=buffer)
            yield from map_prefetched(fetch, chunks, request_count)
            return
        by_shard = groupby(chunks, lambda chunk: self._locate_chunk(chunk)[0])
        groups = (group for _, run in by_shard for group in batched(run, group_size, strict=False))
        fetch_group = partial(self._fetch_group, cache=cache)
        with closing(map_prefetched(fetch_group, groups, request_count)) as results:
            for group_data in results:
                yield from group_data

    def count_fetched_chunks(self, max_requests: int) -> int:
        """The most chunks that `fetch_all` holds, besides the one that it has just yielded."""
        group_size, request_count = self._plan_requests(max_requests)
        return group_size * (request_count + 1) - 1

    def _plan_requests(self, max_requests: int) -> tuple[int, int]:
        """The most chunks in one request, and the number of requests in flight."""
        if self.is_remote and self._shard_boundaries is not None:
            shard_size = math.prod(axis.max_size for axis in self._shard_boundaries)
            chunks_per_shard = shard_size // math.prod(axis.max_size for axis in self.boundaries)
            group_size = min(
                _MAX_GROUP_BYTES // self.chunk_bytes, _MAX_GROUP_CHUNKS, chunks_per_shard
            )
            if group_size > 1:
                max_groups = (
                    _MAX_GROUP_REQUESTS * _MAX_GROUP_BYTES // (group_size * self.chunk_bytes)
                )
                return group_size, min(max_requests, max_groups)
        return 1, max_requests

    def _fetch_group(
        self, chunks: tuple[ChunkIndex, ...], cache: ShardIndexCache
    ) -> list[Array | None]:
        """Fetch chunks of one shard, with one request for each run that is stored contiguously."""
        ranges = {
            chunk: byte_range
            for chunk in chunks
            if (byte_range := self._find_byte_range(*self._locate_chunk(chunk), cache))
        }
        runs: list[list[ChunkIndex]] = []
        for chunk in sorted(ranges, key=lambda chunk: ranges[chunk].start):
            if not runs or ranges[runs[-1][-1]].end != ranges[chunk].start:
                runs.append([])
            runs[-1].append(chunk)

        def fetch_run(run: list[ChunkIndex]) -> dict[ChunkIndex, Array]:
            start = ranges[run[0]].start
            data = self._read_shard_range(run[-1], RangeByteRequest(start, ranges[run[-1]].end))
            return {c: data[ranges[c].start - start : ranges[c].end - start] for c in run}

        # A selection of columns, or another order within the shard, gives many short runs.
        fetched = map_prefetched(fetch_run, runs, min(len(runs), _MAX_RUN_REQUESTS))
        data_by_chunk = {chunk: data for parts in fetched for chunk, data in parts.items()}
        return [data_by_chunk.get(chunk) for chunk in chunks]

    def _read_shard_range(
        self, chunk: ChunkIndex, byte_range: RangeByteRequest, buffer: ScratchBuffer | None = None
    ) -> Array:
        data = self._read_key(self._encode_key(self._locate_chunk(chunk)[0]), byte_range, buffer)
        if data is None or len(data) != byte_range.end - byte_range.start:
            raise ReadError(
                f"{self.describe_chunk(chunk)} of {self._label} is corrupt: the shard is truncated."
            )
        return data

    def is_stored(self, chunk: ChunkIndex, cache: ShardIndexCache) -> bool:
        file, inner = self._locate_chunk(chunk)
        if inner:
            return self._find_byte_range(file, inner, cache) is not None
        return self._read_key(self._encode_key(file), RangeByteRequest(0, 1)) is not None

    def _find_byte_range(
        self, shard: ChunkIndex, inner: ChunkIndex, cache: ShardIndexCache
    ) -> RangeByteRequest | None:
        if (future := cache.get(shard)) is None:
            # Reads advance along axis 0, so these are finished. Other threads share the cache.
            for finished in [other for other in list(cache) if other[0] < shard[0] - 1]:
                cache.pop(finished, None)
            # Only the first of several threads requests the index.
            created: Future[Array | None] = Future()
            if (future := cache.setdefault(shard, created)) is created:
                try:
                    future.set_result(self._read_shard_index(shard))
                except BaseException as error:
                    future.set_exception(error)
        if (index := future.result()) is None:
            return None
        offset, length = index[inner].tolist()
        return None if offset == _ABSENT_OFFSET else RangeByteRequest(offset, offset + length)

    def _read_shard_index(self, shard: ChunkIndex) -> Array | None:
        axes = zip(self._shard_boundaries or (), self.boundaries, shard, strict=True)
        shape = (*(shards.get_size(index) // chunks.max_size for shards, chunks, index in axes), 2)
        size = 8 * math.prod(shape) + 4 * self._index_checksum_count
        key = self._encode_key(shard)
        byte_range = (
            RangeByteRequest(0, size) if self._is_index_at_start else SuffixByteRequest(size)
        )
        if (data := self._read_key(key, byte_range)) is None:
            return None
        try:
            return self._index_decoder.decode_chunk(data, shape)
        except Exception as error:
            raise ReadError(
                f"Shard {key} of {self._label} is corrupt: its index cannot be decoded ({error})."
            ) from None

    def check_array_exists(self) -> None:
        """The chunks of an array that is deleted or not mounted must not be read as absent."""
        if self._read_key(self._metadata_key) is None:
            raise create_missing_source_error(self._label)

    def get_metadata_version_token(self) -> str | None:
        return self._get_version_token(self._metadata_key)

    def _get_version_token(self, key: str) -> str | None:
        return get_file_version_token(f"{self.local_path}/{key}") if self.local_path else None

    def _read_key(
        self, key: str, byte_range: ByteRequest | None = None, buffer: ScratchBuffer | None = None
    ) -> Array | None:
        try:
            if self._store_path is None:
                path = f"{self.local_path}/{key}"
                return read_file(path, byte_range, buffer or ScratchBuffer(), self._use_direct_io)
            item = self._store_path / key
            data = call_with_retries(lambda: run_coroutine(item.get(byte_range=byte_range)))
            return None if data is None else data.as_numpy_array()
        except Exception as error:
            directory = self._directory
            reason = directory.describe_error(error) if directory else strip_credentials(str(error))
            raise ReadError(f"Cannot read {key} of {self._label}: {reason}") from None


def _parse_chunk_grid(metadata: Json) -> list[ChunkBoundaries]:
    if not (grid := metadata.get("chunk_grid")):
        return [ChunkBoundaries(size) for size in metadata["chunks"]]
    config = grid["configuration"]
    if grid["name"] == "regular":
        return [ChunkBoundaries(size) for size in config["chunk_shape"]]
    return [ChunkBoundaries(_expand_sizes(sizes)) for sizes in config["chunk_shapes"]]


def _expand_sizes(sizes: int | list[int | list[int]]) -> int | list[int]:
    """An axis of a rectilinear grid is one size, or a list of sizes and [size, repeats] pairs."""
    if isinstance(sizes, int):
        return sizes
    runs = ([item] if isinstance(item, int) else [item[0]] * item[1] for item in sizes)
    return [size for run in runs for size in run]
