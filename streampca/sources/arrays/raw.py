"""Uncompressed arrays at known offsets in a file. A memory map would keep its pages resident."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import FileIO
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array
from streampca.batches.packing import Packing
from streampca.errors import ReadError, StreamPCAError
from streampca.filesystem.location import Location
from streampca.filesystem.retries import call_with_retries
from streampca.sources.arrays.axes import Axes, Box, BoxReader
from streampca.sources.arrays.metadata import ArrayMetadata
from streampca.sources.arrays.sliced import SlicedSource
from streampca.sources.files import create_missing_source_error

# Up to this stride, reading the bytes in between is faster than making another request.
_MAX_LOCAL_STRIDE, _MAX_REMOTE_STRIDE = 2**14, 2**20
_MAX_STRIDED_READ_BYTES = 2**22
REMOTE_READ_SECONDS = 0.02


class RawFile(NamedTuple):
    """``handle`` is an unbuffered local file, or None for a remote one, which is read by ranges."""

    location: Location
    handle: FileIO | None

    def get_size(self) -> int:
        if self.handle:
            return os.fstat(self.handle.fileno()).st_size
        return int(self.location.fs.size(self.location.path))

    def read_prefix(self, max_bytes: int) -> bytes:
        self.read_into(0, prefix := np.empty(min(self.get_size(), max_bytes), np.uint8))
        return prefix.tobytes()

    def read_into(self, offset: int, out: Array) -> None:
        remaining = out.reshape(-1).view(np.uint8)
        while len(remaining):
            if self.handle:
                byte_count = os.preadv(self.handle.fileno(), [remaining.data], offset)
            else:
                data = self._fetch_range(offset, offset + len(remaining))
                remaining[: (byte_count := len(data))] = np.frombuffer(data, np.uint8)
            if not byte_count:
                raise ReadError(
                    f"{self.location.label} was truncated while it was being read: it has no data "
                    f"at byte {offset:,}."
                )
            offset, remaining = offset + byte_count, remaining[byte_count:]

    def _fetch_range(self, start: int, stop: int) -> bytes:
        fs, path = self.location.fs, self.location.path
        return call_with_retries(lambda: bytes(fs.cat_file(path, start=start, end=stop)))

    def read_strided_into(self, offset: int, strides: tuple[int, ...], out: Array) -> None:
        """Fill ``out`` from values that are ``strides`` bytes apart, in decreasing order."""
        extent = out.itemsize + sum(
            (size - 1) * stride for size, stride in zip(out.shape, strides, strict=True)
        )
        max_stride = _MAX_LOCAL_STRIDE if self.handle else _MAX_REMOTE_STRIDE
        if extent == out.nbytes:
            self.read_into(offset, out)
        elif len(out) == 1 or strides[0] > max_stride:
            for index in range(len(out)):
                self.read_strided_into(offset + index * strides[0], strides[1:], out[index, ...])
        else:
            step = _MAX_STRIDED_READ_BYTES // strides[0]
            for start in range(0, len(out), step):
                part = out[start : start + step]
                buffer = np.empty(extent - (len(out) - len(part)) * strides[0], np.uint8)
                self.read_into(offset + start * strides[0], buffer)
                part[...] = np.ndarray(part.shape, part.dtype, buffer, 0, strides)


@contextmanager
def open_raw_file(location: Location) -> Iterator[RawFile]:
    try:
        if location.is_local:
            with open(location.path, "rb", buffering=0) as handle:
                yield RawFile(location, handle)
        else:
            yield RawFile(location, None)
    except StreamPCAError:
        raise
    except FileNotFoundError:
        raise create_missing_source_error(location.label) from None
    except Exception as error:
        reason = location.describe_error(error)
        raise ReadError(f"Cannot read {location.label}: {reason}") from None


class RawArray(NamedTuple):
    """An array whose first element is at the byte ``offset`` of ``file``."""

    file: Location
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...]

    @contextmanager
    def open_reader(self) -> Iterator[BoxReader]:
        with open_raw_file(self.file) as file:
            yield partial(self._read_box, file)

    def _read_box(self, file: RawFile, box: Box) -> Array:
        order = sorted(range(len(box)), key=lambda axis: -self.strides[axis])
        out = np.empty([box[axis].stop - box[axis].start for axis in order], self.dtype)
        offset = self.offset + sum(box[axis].start * self.strides[axis] for axis in order)
        if out.size:
            file.read_strided_into(offset, tuple(self.strides[axis] for axis in order), out)
        return out.transpose(np.argsort(order).tolist())

    def create_source(
        self,
        axes: Axes,
        *,
        label: str,
        location: str,
        fill_value: Any,
        packing: Packing | None = None,
    ) -> SlicedSource:
        metadata = ArrayMetadata(
            label=label,
            dtype=self.dtype,
            location=location,
            is_portable=True,
            packing=packing,
            fill_value=fill_value,
            seconds_per_read=2e-5 if self.file.is_local else REMOTE_READ_SECONDS,
            buffer_bytes=2 * _MAX_STRIDED_READ_BYTES,
            version_path=self.file.path if self.file.is_local else None,
        )
        return SlicedSource.create(metadata, axes, self.open_reader)
