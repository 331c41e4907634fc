"""Concurrent updates of one state file, without lost writes."""

import io
from contextlib import ExitStack

from streampca.errors import ReadError, StreamPCAError
from streampca.filesystem.atomic import translate_write_errors
from streampca.filesystem.location import Location
from streampca.filesystem.locks import lock_file
from streampca.persistence.state_file import (
    StateFile,
    parse_state,
    read_state,
    serialize_state_file,
    write_state,
)


class ConflictError(StreamPCAError):
    """Another writer replaced the state after it was read."""


class SharedState:
    """A local file is locked while it is open. An S3 object is replaced only if it is unchanged."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.state: StateFile | None = None
        self._lock = ExitStack()
        self._etag: str | None = None

    def __enter__(self) -> SharedState:
        location = self.location
        if not (location.is_local or "s3" in location.fs.protocol):
            raise StreamPCAError(
                f"{location.label} cannot be protected from concurrent updates, because its store "
                "has no locks or conditional writes. Keep the state on a local disk or in S3."
            )
        with ExitStack() as stack:
            stack.enter_context(lock_file(location))
            if location.exists():
                self.state = read_state(location) if location.is_local else self._download_state()
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def _download_state(self) -> StateFile:
        location = self.location
        try:
            # The ETag is read first: if the object changes in between, the save is refused.
            self._etag = location.fs.info(location.path, refresh=True)["ETag"]
            data = location.fs.cat_file(location.path)
        except Exception as error:
            raise ReadError(
                f"Cannot read {location.label}: {location.describe_error(error)}"
            ) from None
        return parse_state(io.BytesIO(data), location)

    def replace(self, state: StateFile) -> None:
        location = self.location
        if location.is_local:
            write_state(state, location)
            return
        bucket, key, _ = location.fs.split_path(location.path)
        condition = {"IfMatch": self._etag} if self._etag else {"IfNoneMatch": "*"}
        with translate_write_errors(location):
            try:
                location.fs.call_s3(
                    "put_object",
                    Bucket=bucket,
                    Key=key,
                    Body=serialize_state_file(state),
                    **condition,
                )
            except OSError as error:
                error_details = getattr(error.__cause__, "response", {}).get("Error", {})
                if error_details.get("Code") in (
                    "PreconditionFailed",
                    "ConditionalRequestConflict",
                ):
                    raise ConflictError from None
                raise
            finally:
                location.fs.invalidate_cache(location.path)
