"""Version tokens: what a listing tells about whether stored rows have changed.

The token of a file is ``size:modified:changed``. That of some rows of a Zarr array is a digest of
the tokens of their chunk files, and of the metadata that decodes them.
"""

import hashlib
import json
import math
import os
import re
import sys
import time
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from stat import S_ISDIR
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.filesystem.location import Location
from streampca.filesystem.retries import call_with_retries
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.base import Source
from streampca.sources.capabilities import get_version_token
from streampca.sources.formats import detect_file_format, is_instance

# The token of a source that cannot be listed.
UNLISTED = ""
# A kernel's timer tick, and the resolution of file systems that store whole seconds.
_TICK_SECONDS, _COARSE_SECONDS = 0.01, 2.0
_APPENDABLE_FORMATS = ("csv", "hdf5", "netcdf", "npy")
_ETAG_KEYS = ("ETag", "etag", "generation", "md5Hash")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")
# An append changes these, and none of them changes how a stored chunk is decoded.
_IGNORED_METADATA = ("shape", "chunk_grid", "attributes", "dimension_names")
_CHUNK_KEY = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")


@dataclass(frozen=True, eq=False)
class SourceVersion:
    """A listing of a source whose rows all have the same token."""

    token: str = UNLISTED
    # Whether it is one file, which a writer extends without rewriting its earlier rows.
    is_appendable: bool = False

    def get_token(self, rows: RowSet) -> str:
        return self.token

    def get_tail_start(self, stop: int) -> int:
        """The first row of the chunk file that an append after row ``stop`` rewrites."""
        return sys.maxsize


@dataclass(frozen=True, eq=False, kw_only=True)
class ChunkedVersion(SourceVersion):
    """A listing of a Zarr array. ``token`` covers its metadata."""

    # The chunk files along the first sample axis, and the rows in one index of that axis.
    boundaries: ChunkBoundaries
    row_stride: int
    # The sorted index of each file along that axis, and the running sum of the files' hashes.
    file_indices: Array
    hash_sums: Array

    def get_token(self, rows: RowSet) -> str:
        total, next_index = 0, 0
        for start, stop, _ in rows.runs:
            first = max(next_index, self._find_file(start))
            next_index = self._find_file(stop - 1) + 1
            low, high = self.hash_sums[self.file_indices.searchsorted([first, next_index])].tolist()
            total += high - low
        return f"{self.token}:{total % 2**64:x}:"

    def get_tail_start(self, stop: int) -> int:
        return self.boundaries.get_offset(self._find_file(stop)) * self.row_stride

    def _find_file(self, row: int) -> int:
        return self.boundaries.find_chunk(row // self.row_stride)


def get_content_key(token: str) -> list[str]:
    """The part of a token that renaming the source preserves."""
    return token.split(":")[:2]


def list_source_version(
    source: Source, rows: RowSet, storage_options: Mapping[str, Any] | None
) -> SourceVersion:
    """List ``source`` before it is read. The result is valid within the bounds of ``rows``."""
    name = str(source.info.location).split("::")[0]
    try:
        if is_instance(source, "streampca.sources.zarr.source", "ZarrSource") and (
            name == source.info.location
        ):
            return _list_zarr_array(source, rows)
        location = getattr(source, "file", None)
        if not isinstance(location, Location):
            location = Location.parse(name, storage_options)
        if (token := get_file_token(location)) is None:
            files = sorted(_list_files(location))
            return SourceVersion(f"{len(files)}:{_hash_text(repr(files)):x}:")
        # An HDF5 file may keep its values in other files, or in the buffers of an open handle.
        for dependency in source.info.dependencies if location.is_local else ():
            token += f" {_get_local_token(dependency)}"
        if name != source.info.location and not source.info.is_portable:
            token += _create_unverified_token()
        format_name = detect_file_format(name, named=True)
        return SourceVersion(token, format_name in _APPENDABLE_FORMATS)
    except Exception:  # Each file system has its own exception types.
        # This differs from any saved token, so a transient error only causes a second read.
        token = get_version_token(source, 0, source.info.row_count, None)
        return SourceVersion(token or UNLISTED)


def get_file_token(file: Location) -> str | None:
    """None for a directory."""
    if file.is_local:
        return _get_local_token(file.path)
    details = call_with_retries(lambda: file.fs.info(file.path))
    return None if details["type"] == "directory" else _get_remote_token(details)


def _get_local_token(path: str) -> str | None:
    status = os.stat(path)
    if S_ISDIR(status.st_mode):
        return None
    changed = _verify_timestamp(status.st_ctime_ns)
    return f"{status.st_size}:{status.st_mtime_ns}:{changed}"


def _get_remote_token(details: Mapping[str, Any]) -> str:
    if etag := next(filter(None, map(details.get, _ETAG_KEYS)), None):
        return f"{details['size']}:{_hash_text(str(etag)):x}:"
    modified = next(filter(None, map(details.get, _TIME_KEYS)), None)
    if isinstance(modified, datetime):
        modified = modified.timestamp()
    if not isinstance(modified, int | float):
        raise NotImplementedError("the file system reports no ETag or modification time")
    nanoseconds = round(modified * 10**6) * 1000
    return f"{details['size']}:{nanoseconds}:{_verify_timestamp(nanoseconds)}"


def _verify_timestamp(nanoseconds: int) -> str:
    """A write within the clock's resolution of the last one would leave the timestamp unchanged.

    A short resolution is waited out, so that any such write precedes the read. Otherwise the
    timestamp is unverified, and is replaced by a value that no later listing gives.
    """
    resolution = _TICK_SECONDS if nanoseconds % 10**9 else _COARSE_SECONDS
    remaining_seconds = nanoseconds / 1e9 + resolution - time.time()
    if remaining_seconds > 2 * _TICK_SECONDS:
        return _create_unverified_token()
    if remaining_seconds > 0:
        time.sleep(remaining_seconds)
    return str(nanoseconds)


def _create_unverified_token() -> str:
    return f"unverified-{os.urandom(6).hex()}"


def _list_files(directory: Location) -> Iterator[tuple[str, str | None]]:
    """The relative path and the token of each file."""
    if directory.is_local:
        for parent, _, names in os.walk(directory.path, followlinks=True):
            for path in (f"{parent}/{name}" for name in names):
                yield path.removeprefix(directory.path), _get_local_token(path)
        return
    if "http" in directory.fs.protocol:
        raise NotImplementedError("HTTP has no listing")
    files = call_with_retries(lambda: directory.fs.find(directory.path, detail=True))
    if not files:
        raise FileNotFoundError(directory.label)
    for path, details in files.items():
        yield path.removeprefix(directory.path).lstrip("/"), _get_remote_token(details)


def _list_zarr_array(source: Any, rows: RowSet) -> SourceVersion:
    store, axes, name = source.store, source.chunk_grid.axes, source.info.location
    if (directory := store._directory) is None:
        if "://" in name:
            # Only the custom store knows the endpoint and the credentials.
            return SourceVersion()
        directory = Location.parse(name)
    axis, row_stride = axes.samples[0], max(1, math.prod(axes.sample_shape[1:]))
    grid = store._shard_boundaries or store.boundaries
    boundaries = grid[axis]
    ranges = [range(each.count_chunks(size)) for each, size in zip(grid, axes.shape, strict=True)]
    first, last = (boundaries.find_chunk(row // row_stride) for row in (rows.start, rows.stop))
    ranges[axis] = ranges[axis][first : last + 1]
    indices, hashes = array("q"), array("Q")
    if directory.is_local:
        # This is several times faster than listing a directory for each chunk row.
        for index in product(*ranges):
            try:
                token = _get_local_token(f"{directory.path}/{(key := store._encode_key(index))}")
            except FileNotFoundError:
                continue
            indices.append(index[axis])
            hashes.append(_hash_text(f"{key} {token}"))
    else:
        for key, token in _list_files(directory):
            if match := _CHUNK_KEY.fullmatch(key):
                indices.append(int(match[1].replace(".", "/").split("/")[axis]))
                hashes.append(_hash_text(f"{key} {token}"))
    order = np.argsort(indices)
    path = (directory / store._metadata_key).path
    document = json.loads(call_with_retries(lambda: directory.fs.cat_file(path)))
    decoding = {key: value for key, value in document.items() if key not in _IGNORED_METADATA}
    text = json.dumps([decoding, repr(source.metadata.packing)], sort_keys=True)
    return ChunkedVersion(
        f"{_hash_text(text):x}",
        boundaries=boundaries,
        row_stride=row_stride,
        file_indices=np.asarray(indices)[order],
        hash_sums=np.cumulative_sum(np.asarray(hashes, np.uint64)[order], include_initial=True),
    )


def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
