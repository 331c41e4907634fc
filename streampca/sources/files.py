"""Version tokens and errors that are common to all file formats."""

import os
import time

from streampca.errors import ReadError

_RACY_SECONDS = 2


def create_missing_source_error(label: str) -> ReadError:
    return ReadError(
        f"{label} no longer exists, or this worker cannot see it. On a cluster, mount the data at "
        "the same path on every worker."
    )


def get_file_version_token(path: str) -> str | None:
    """A token that changes whenever the file does, or None if it is missing or too recent."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    # A file that was just modified could change again without its timestamps changing.
    if time.time() - status.st_ctime < _RACY_SECONDS:
        return None
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
