"""Reading a byte range of a local file, through the page cache or with ``O_DIRECT``."""

import errno
import os

from zarr.abc.store import ByteRequest, RangeByteRequest, SuffixByteRequest

from streampca.array_types import Array
from streampca.linalg.buffers import ScratchBuffer

# With O_DIRECT, the file offset, the length and the memory address must be multiples of this.
_DIRECT_IO_ALIGNMENT = 4096


def read_file(
    path: str, byte_range: ByteRequest | None, buffer: ScratchBuffer, use_direct_io: bool
) -> Array | None:
    """None if the file does not exist. ``use_direct_io`` is ignored where it is not supported."""
    direct_flag = getattr(os, "O_DIRECT", 0) if use_direct_io else 0
    try:
        descriptor = os.open(path, os.O_RDONLY | direct_flag)
        try:
            alignment = _DIRECT_IO_ALIGNMENT if direct_flag else 1
            return _read_range(descriptor, byte_range, buffer, alignment)
        finally:
            os.close(descriptor)
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError as error:
        if direct_flag and error.errno == errno.EINVAL:
            return read_file(path, byte_range, buffer, use_direct_io=False)
        raise


def _read_range(
    descriptor: int, byte_range: ByteRequest | None, buffer: ScratchBuffer, alignment: int
) -> Array:
    start, stop = 0, os.fstat(descriptor).st_size
    if isinstance(byte_range, RangeByteRequest):
        start, stop = min(byte_range.start, stop), min(byte_range.end, stop)
    elif isinstance(byte_range, SuffixByteRequest):
        start = max(0, stop - byte_range.suffix)
    offset = start - start % alignment
    size = stop + -stop % alignment - offset
    data, bytes_read = buffer.take(size + alignment - 1), 0
    if alignment > 1:
        data = data[-data.ctypes.data % alignment :][:size]
    while offset + bytes_read < stop and (
        byte_count := os.preadv(descriptor, [data[bytes_read:].data], offset + bytes_read)
    ):
        bytes_read += byte_count
    return data[start - offset : min(bytes_read, stop - offset)]
