"""The cores and memory that this process may use, within a container's or batch job's limits."""

import os
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
# glibc reserves this much for each thread's malloc arena, and OpenBLAS for each thread's buffer.
_ARENA_BYTES, _BLAS_BUFFER_BYTES = 2**26, 2**25
_DEFAULT_STACK_BYTES = 2**23
_M_ARENA_MAX = -8
# The threads of Dask and zarr-python can reserve as much address space as this many workers.
_SPARE_WORKERS = 16


def get_usable_cores() -> int:
    from dask.system import cpu_count

    return int(cpu_count())


@cache
def get_usable_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _list_memory_limit_files():
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def get_free_address_space() -> int | None:
    """The bytes that can still be mapped under ``ulimit -v``, or None if there is no limit."""
    if _measure_free_address_space() is None:
        return None
    _limit_malloc_arenas()
    # Every solver needs this library, whose own BLAS and threads take address space.
    import scipy.linalg  # noqa: F401

    return _measure_free_address_space()


def _measure_free_address_space() -> int | None:
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return None
    used_pages = 0
    with suppress(OSError):
        used_pages = int(Path("/proc/self/statm").read_text().split()[0])
    return max(0, limit - used_pages * resource.getpagesize())


def _limit_malloc_arenas() -> None:
    """Under a tight limit, new threads would reserve arenas until no stack or BLAS buffer fits."""
    free, worker_count = _measure_free_address_space(), (os.process_cpu_count() or 1)
    if (
        free is not None
        and free < (worker_count + _SPARE_WORKERS) * estimate_worker_address_space()
    ):
        import ctypes

        # Only glibc has this function.
        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def estimate_worker_address_space() -> int:
    """What a worker thread and its read-ahead thread reserve, besides their arrays."""
    stack_limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    is_unlimited = stack_limit == resource.RLIM_INFINITY
    stack_bytes = _DEFAULT_STACK_BYTES if is_unlimited else stack_limit
    return 2 * (stack_bytes + _ARENA_BYTES) + _BLAS_BUFFER_BYTES


def _list_memory_limit_files() -> list[Path]:
    """Slurm sets its limit on an ancestor of the job's control group, so all of them count."""
    cgroup_file = Path("/proc/self/cgroup")
    files = []
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group_path = Path(group.lstrip("/"))
            files += [
                _CGROUP_ROOT / controllers / directory / name
                for directory in (group_path, *group_path.parents)
            ]
    return files


# Opening a Zarr store starts threads before any budget is computed.
_limit_malloc_arenas()
