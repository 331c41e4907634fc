"""Opening an HDF5 file for each use, and translating HDF5's errors."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py

from streampca.errors import IncompleteError, ReadError, StreamPCAError
from streampca.filesystem.location import Location
from streampca.sources.files import create_missing_source_error

_REMOTE_BLOCK_BYTES, _REMOTE_BLOCK_COUNT = 2**22, 4
REMOTE_CACHE_BYTES = _REMOTE_BLOCK_COUNT * _REMOTE_BLOCK_BYTES
# HDF5's messages for a file that is locked by a writer, or truncated.
_INCOMPLETE_MESSAGES = ("unable to lock", "already open for", "truncated file", "bad object header")


class Hdf5File:
    """``handle`` is the user's open file, or ours during `keep_open`, or else None.

    This is not a dataclass, because Dask would hash its fields and bypass `__getstate__`.
    """

    def __init__(
        self, location: Location | None, label: str, handle: Any = None, is_portable: bool = True
    ) -> None:
        self.location, self.label, self.handle, self.is_portable = (
            location,
            label,
            handle,
            is_portable,
        )

    @contextmanager
    def open(self) -> Iterator[Any]:
        try:
            with ExitStack() as stack:
                if self.handle is not None and not self.handle:
                    raise ReadError(f"{self.label} has been closed. Reopen it, or pass its path.")
                yield self._open_handle(stack) if self.handle is None else self.handle
        except StreamPCAError:
            raise
        except FileNotFoundError:
            raise create_missing_source_error(self.label) from None
        except Exception as error:  # h5py maps HDF5's errors to many exception types.
            raise self._translate_error(error) from None

    @contextmanager
    def keep_open(self) -> Iterator[None]:
        """Share one handle among the many metadata reads that opening a source takes."""
        with self.open() as handle:
            self.handle = handle
            try:
                yield
            finally:
                self.handle = None

    def _open_handle(self, stack: ExitStack) -> Any:
        assert self.location
        file = self.location.path
        if not self.location.is_local:
            cache = {
                "cache_type": "blockcache",
                "cache_options": {"maxblocks": _REMOTE_BLOCK_COUNT},
            }
            file = stack.enter_context(
                self.location.fs.open(file, "rb", _REMOTE_BLOCK_BYTES, **cache)
            )
        try:
            return stack.enter_context(h5py.File(file, "r"))
        except OSError as error:
            # A writer in SWMR mode admits only readers that also use SWMR mode.
            if "already open for write" not in str(error):
                raise
            return stack.enter_context(h5py.File(file, "r", swmr=True))

    def _translate_error(self, error: Exception) -> ReadError:
        location = self.location
        reason = location.describe_error(error) if location else f"{error}."
        is_incomplete = any(message in reason for message in _INCOMPLETE_MESSAGES)
        if location and location.is_local:
            # The file may end within its signature, or within the superblock that gives its size.
            is_incomplete |= os.path.getsize(location.path) < (8 if "signature" in reason else 256)
        if is_incomplete:
            return IncompleteError(f"{self.label} is truncated or still being written: {reason}")
        if "signature not found" in reason:
            return ReadError(f"{self.label} is not an HDF5 or NetCDF file, or is corrupt.")
        lacks_plugin = "plugin" in reason or "can't open directory" in reason
        advice = " If it uses a filter such as Blosc, import hdf5plugin first." * lacks_plugin
        return ReadError(f"Cannot read {self.label}: {reason}{advice}")

    def __getstate__(self) -> dict[str, Any]:
        if not self.is_portable:
            raise StreamPCAError(
                f"Other processes cannot open {self.label}, which is open for writing or has no "
                "path. Close it and pass its path."
            )
        return vars(self) | {"handle": None}
