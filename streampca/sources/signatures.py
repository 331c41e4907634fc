"""Recognizing data by its first bytes, in a file whose name does not give its format."""

import re
import zlib
from contextlib import suppress

from streampca.filesystem.location import Location

_PREFIX_BYTES = 2**14
_NUMBERS = re.compile(rb"[-+.\deE\s]+")
_FORMAT_BY_SIGNATURE = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\x93NUMPY": "npy",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"CDF\x01": "netcdf",
    b"CDF\x02": "netcdf",
}


def read_prefix(file: Location) -> bytes:
    """The first bytes of ``file``, decompressed if it is gzipped."""
    prefix = bytes(file.fs.cat_file(file.path, start=0, end=_PREFIX_BYTES))
    if prefix.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            return zlib.decompressobj(wbits=31).decompress(prefix, _PREFIX_BYTES)
    return prefix


def detect_binary_format(prefix: bytes) -> str | None:
    """The key in `FORMATS` for a file that starts with ``prefix``."""
    matches = (name for magic, name in _FORMAT_BY_SIGNATURE.items() if prefix.startswith(magic))
    return next(matches, None)


def is_state_file(prefix: bytes) -> bool:
    """Tests the name of the first member of a zip file, which starts at byte 30."""
    return prefix.startswith(b"format_version.npy", 30)


def detect_delimited_layout(prefix: bytes) -> tuple[bytes, int] | None:
    """The delimiter and its count in each line, if ``prefix`` starts a table that has numbers."""
    lines = [line for line in re.sub(rb'"[^"]*"', b"", prefix).splitlines() if line]
    if len(prefix) == _PREFIX_BYTES and len(lines) > 1:
        lines.pop()
    if b"\0" in prefix or not re.search(rb"\d", prefix):
        return None
    for delimiter in b"\t", b";", b",", b"|":
        counts = {line.count(delimiter) for line in lines}
        if len(counts) == 1 and (count := counts.pop()):
            return delimiter, count
    is_numeric = len(lines) > 1 and all(_NUMBERS.fullmatch(line) for line in lines[1:])
    return (b" ", len(lines[-1].split()) - 1) if is_numeric else None
