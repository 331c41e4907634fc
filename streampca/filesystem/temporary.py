"""Temporary files beside an output, and the removal of those whose run was killed.

A run's files are named ``.OUTPUT.TAG.SUFFIX``, and exist only while it holds the lease of its tag,
unless a checkpoint refers to them. A local lease is a lock, which ends with the process.
A remote lease is an object that identifies the process.
"""

import json
import os
import re
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from streampca.filesystem.location import Location
from streampca.filesystem.lock_files import SOFT_SUFFIX, acquire_lock

_SUFFIXES = ("lease", "partial", "scores", "old", "removed")


def create_tag() -> str:
    return uuid.uuid4().hex[:12]


def get_temporary(output: Location, tag: str, suffix: str) -> Location:
    assert suffix in _SUFFIXES
    return output.get_hidden_sibling(f"{tag}.{suffix}")


@contextmanager
def hold_lease(output: Location, tag: str) -> Iterator[None]:
    """Protect the temporary files with ``tag`` from `remove_stale_files`."""
    lease = get_temporary(output, tag, "lease")
    with ExitStack() as stack:
        if output.is_local:
            # The write that follows reports an unusable directory.
            with suppress(OSError):
                stack.enter_context(acquire_lock(lease.path))
        else:
            lease.fs.pipe_file(lease.path, json.dumps([_get_host_id(), os.getpid()]).encode())
            stack.callback(_remove_quietly, lease)
        yield


def remove_stale_files(output: Location) -> None:
    """Remove the temporary files of ``output`` whose lease no running process holds.

    This never raises, because another user's files or a denied listing must not fail a write.
    """
    directory, _, name = output.path.rpartition("/")
    suffixes = "|".join(map(re.escape, (*_SUFFIXES, f"lease{SOFT_SUFFIX}")))
    pattern = re.compile(rf"\.{re.escape(name)}\.([0-9a-f]{{12}})\.({suffixes})")
    names: list[str] = []
    with suppress(Exception):
        if output.is_local:
            names = os.listdir(directory or "/")
        else:
            output.fs.invalidate_cache(directory)
            paths = output.fs.ls(directory, detail=False)
            names = [path.rstrip("/").rpartition("/")[2] for path in paths]
    for tag in {match[1] for match in map(pattern.fullmatch, names) if match}:
        with suppress(Exception):
            if output.is_local:
                with acquire_lock(get_temporary(output, tag, "lease").path, timeout=0):
                    _remove_local_files(output, tag)
            elif not _is_remote_lease_held(get_temporary(output, tag, "lease")):
                for suffix in "partial", "scores", "lease":
                    _remove_quietly(get_temporary(output, tag, suffix))


def replace_directory(finished_path: str, output: Location, tag: str) -> None:
    """Rename a local directory to ``output``. After a kill, the next run restores the backup."""
    try:
        with suppress(FileNotFoundError):
            os.rename(output.path, get_temporary(output, tag, "old").path)
        os.rename(finished_path, output.path)
    finally:
        _resolve_backup(output, tag)


def _resolve_backup(output: Location, tag: str) -> None:
    backup = get_temporary(output, tag, "old").path
    if os.path.exists(backup) and not os.path.exists(output.path):
        os.rename(backup, output.path)
    _remove_local(output, tag, "old")


def _remove_local_files(output: Location, tag: str) -> None:
    shutil.rmtree(get_temporary(output, tag, "removed").path, ignore_errors=True)
    _resolve_backup(output, tag)
    for suffix in "partial", "scores":
        _remove_local(output, tag, suffix)


def _remove_local(output: Location, tag: str, suffix: str) -> None:
    path, removed_path = (get_temporary(output, tag, name).path for name in (suffix, "removed"))
    with suppress(OSError):
        if os.path.isdir(path):
            # Renamed first, so that a partly deleted directory is never restored or resumed.
            os.rename(path, removed_path)
            shutil.rmtree(removed_path)
        else:
            os.remove(path)


def _remove_quietly(location: Location) -> None:
    with suppress(Exception):
        location.fs.rm(location.path, recursive=True)


def _get_host_id() -> str:
    """Identify the scope of process ids, which on Linux is a namespace of one running kernel."""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id} {os.readlink('/proc/self/ns/pid')}"
    return f"{socket.gethostname()} {uuid.getnode()}"


def _is_remote_lease_held(lease: Location) -> bool:
    """A process on another host cannot be probed, so it is assumed to be running."""
    try:
        host_id, process_id = json.loads(lease.fs.cat_file(lease.path))
        if os.name == "posix" and host_id == _get_host_id():
            os.kill(process_id, 0)
    except FileNotFoundError, ProcessLookupError:
        return False
    return True
