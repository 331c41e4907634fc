"""Opening a remote file for a library that hides the cause of a failed read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streampca.filesystem.location import Location
from streampca.filesystem.retries import call_with_retries


@contextmanager
def open_remote_file(location: Location) -> Iterator[Any]:
    """If the block raises after a read has failed, raise the error of that read instead.

    Arrow turns it into text, which would be taken for a truncated file.
    """
    file = call_with_retries(lambda: location.fs.open(location.path, "rb", cache_type="none"))
    recording = _RecordingFile(file)
    with file:
        try:
            yield recording
        except Exception:
            if recording.failure is None:
                raise
    if recording.failure is not None:
        raise recording.failure


class _RecordingFile:
    def __init__(self, file: Any) -> None:
        self._file = file
        self.failure: Exception | None = None

    def read(self, size: int = -1) -> Any:
        try:
            return self._file.read(size)
        except Exception as error:
            self.failure = error
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
