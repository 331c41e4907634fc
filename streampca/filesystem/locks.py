"""Exclusive access to a local file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from streampca.filesystem.atomic import check_output_directory, translate_write_errors
from streampca.filesystem.location import Location
from streampca.filesystem.lock_files import acquire_lock, get_lock_path
from streampca.filesystem.temporary import remove_stale_files


@contextmanager
def lock_file(output: Location) -> Iterator[None]:
    """Hold an exclusive lock on a local ``output``, waiting for other processes and threads.

    The lock of a killed process is released, and the next holder deletes that process's temporary
    files. A remote ``output`` is not locked.
    """
    if not output.is_local:
        yield
        return
    # filelock would create a missing directory.
    check_output_directory(output)
    target = output.resolve_links()
    with ExitStack() as stack:
        with translate_write_errors(output):
            stack.enter_context(acquire_lock(get_lock_path(target)))
        remove_stale_files(target)
        yield
