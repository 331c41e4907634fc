"""A lock on a local path: ``flock``, or a renewed marker file where the file system lacks it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streampca.errors import WriteError
from streampca.filesystem.location import Location

SOFT_SUFFIX = ".soft"
# A marker of another host expires after this long without renewal. It must exceed the minute for
# which NFS may cache a file's timestamps.
_MARKER_SECONDS = 90.0
# 524 is the kernel's ENOTSUPP, which some parallel file systems return.
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524)
# The token in each marker that this process has acquired, by the lock's path.
_held_tokens: dict[str, str] = {}


def get_lock_path(target: Location) -> str:
    return target.get_hidden_sibling("lock").path


@contextmanager
def acquire_lock(path: str, timeout: float = -1) -> Iterator[None]:
    """Hold an exclusive lock on a file that exists only meanwhile, or until a kill."""
    from filelock import FileLock

    # filelock's own fallback never expires if the holder is killed on another host.
    lock = FileLock(path, timeout, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except TimeoutError:
        raise
    except OSError as error:
        with suppress(OSError):
            os.remove(path)
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    if not lock.is_locked:
        with _hold_marker(path, timeout):
            yield
        return
    try:
        yield
    finally:
        # Deleting the file before the release is safe: a waiter that locks a deleted file retries.
        with suppress(OSError):
            os.remove(path)
        lock.release()


@contextmanager
def _hold_marker(path: str, timeout: float) -> Iterator[None]:
    """The marker of a dead process of this host is taken over at once."""
    from filelock import SoftFileLease

    with SoftFileLease(
        path + SOFT_SUFFIX, lease_duration=_MARKER_SECONDS, timeout=timeout, thread_local=False
    ) as lease:
        _held_tokens[path] = str(lease.token)
        try:
            yield
        finally:
            _held_tokens.pop(path, None)


def check_lock_held(target: Location) -> None:
    """Raise if this process was suspended for so long that another took over its marker."""
    if (token := _held_tokens.get(path := get_lock_path(target))) is None:
        return
    with suppress(FileNotFoundError):
        if token in Path(path + SOFT_SUFFIX).read_text():
            return
    raise WriteError(
        f"Cannot write {target.label}: its lock was not renewed for {_MARKER_SECONDS:g} s, and "
        "another process has taken it. The file is unchanged by this call. Run it again."
    )
