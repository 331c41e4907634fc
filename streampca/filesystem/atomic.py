"""Replacing files atomically."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from streampca.errors import StreamPCAError, WriteError
from streampca.filesystem.location import Location
from streampca.filesystem.lock_files import check_lock_held
from streampca.filesystem.temporary import create_tag, get_temporary, hold_lease, remove_stale_files


def check_output_directory(output: Location) -> None:
    """Raise before any data is read if the directory of a local ``output`` is not writable."""
    if output.is_local:
        directory = os.path.dirname(output.canonical_name)
        if not os.path.isdir(directory):
            raise WriteError(
                f"Cannot write {output.label}: the directory {directory} does not exist. "
                "Create it, or choose another output path."
            )
        if not os.access(directory, os.W_OK):
            raise WriteError(
                f"Cannot write {output.label}: the directory {directory} is read-only. Choose "
                "another output path."
            )


@contextmanager
def translate_write_errors(output: Location) -> Iterator[None]:
    """Convert a write failure into a `WriteError` that names ``output``."""
    try:
        yield
    except StreamPCAError:
        raise
    except Exception as error:
        if output.is_local and not isinstance(error, OSError):
            raise
        raise WriteError(f"Cannot write {output.label}: {output.describe_error(error)}") from None


def sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(source: str, target: str) -> None:
    if os.path.exists(target):
        shutil.copymode(target, source)
    os.replace(source, target)
    # Some file systems cannot sync a directory, and the rename has already succeeded.
    with suppress(OSError):
        sync_path(os.path.dirname(target))


@contextmanager
def write_atomically(output: Location) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces ``output`` only if the block does not raise."""
    target, tag = output.resolve_links(), create_tag()
    temporary = get_temporary(target, tag, "partial")
    with translate_write_errors(output), hold_lease(target, tag):
        remove_stale_files(target)
        try:
            with target.fs.open(temporary.path, "wb") as file:
                yield file
            if target.is_local:
                sync_path(temporary.path)
                check_lock_held(target)
                replace_file(temporary.path, target.path)
            else:
                target.fs.mv(temporary.path, target.path)
        except BaseException:
            with suppress(Exception):
                target.fs.rm_file(temporary.path)
            raise
