"""Aligned arrays from a pool of reusable buffers.

New memory costs a page fault for every 4 kB. Dask's workers configure malloc to return freed memory
to the system immediately, and there those faults took a third of a pass.
"""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from streampca.array_types import Array

_CACHE_LINE_BYTES = 64
# Idle buffers by size class, which is the base-2 logarithm of their size: 128 kB to 32 MB.
_idle_buffers: dict[int, deque[mmap.mmap]] = {
    size_class: deque(maxlen=4) for size_class in range(17, 26)
}


def _get_size_class(size: int) -> int:
    return (size - 1).bit_length()


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Like ``np.empty``, but aligned to a cache line, so that no vector load spans two lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if (idle := _idle_buffers.get(_get_size_class(size))) is None:
        padded = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
        return np.reshape(
            padded[-padded.ctypes.data % _CACHE_LINE_BYTES :][:size].view(dtype), shape
        )
    try:
        memory = idle.pop()
    except IndexError:
        memory = _map_anonymous_memory(1 << _get_size_class(size))
    # Every view references this array, so the memory is reused only once it is unreachable.
    owner = np.frombuffer(memory, dtype, math.prod(shape))
    # It is not released at exit, because the program's own atexit handlers may still use it.
    weakref.finalize(owner, idle.append, memory).atexit = False
    return owner.reshape(shape)


def _map_anonymous_memory(size: int) -> mmap.mmap:
    """Bypass malloc, whose per-thread arenas would retain freed memory."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """Like ``np.zeros``. A large array comes from NumPy, whose untouched pages use no memory."""
    if _get_size_class(math.prod(shape) * np.dtype(dtype).itemsize) not in _idle_buffers:
        return np.zeros(shape, dtype)
    array = allocate_aligned(shape, dtype)
    array.fill(0)
    return array


def release_idle_buffers() -> None:
    for idle in _idle_buffers.values():
        idle.clear()


class ScratchBuffer:
    """A reusable byte buffer that grows on demand."""

    def __init__(self) -> None:
        self._bytes: Array = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        """Return ``size`` bytes, which may share memory with any earlier result."""
        if size > len(self._bytes):
            # The margin avoids reallocating for compressed chunks of slightly different sizes.
            self._bytes = allocate_aligned((size + size // 32,), np.uint8)
        return self._bytes[:size]
