"""Hashes of decoded rows, which do not depend on the format or on how rows are batched."""

from typing import Any

import numpy as np

from streampca.array_types import Array, IndexArray

CHECKSUM_MODULUS = 2**64
# Rows are hashed in tiles of this many values, which stay in the cache.
_TILE_VALUES = 2**14


def count_sample_rows(column_count: int) -> int:
    """About 4,096 values, so that the cost is small even for a small file."""
    return min(max(2**12 // column_count, 4), 64)


def _mix_bits(values: Array) -> Array:
    """The finalizer of SplitMix64 (Steele, Lea and Flood, 2014)."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31))


def _fold_bits(values: Array) -> Array:
    # Without the shift, two sign changes in one row would cancel modulo 2**64.
    bits = np.ascontiguousarray(values, np.float64).view(np.uint64)
    return np.asarray(bits ^ (bits >> 32))


def hash_rows(rows: Any) -> Array:
    """One uint64 for each row of a dense or CSR array."""
    row_count, column_count = rows.shape
    factors = _mix_bits(np.arange(column_count, dtype=np.uint64)) | np.uint64(1)
    if not isinstance(rows, np.ndarray):
        sums = np.zeros(len(rows.data) + 1, np.uint64)
        np.cumsum(_fold_bits(rows.data) * factors[rows.indices], out=sums[1:])
        return np.asarray(np.diff(sums[rows.indptr]))
    hashes, step = np.empty(row_count, np.uint64), max(1, _TILE_VALUES // max(1, column_count))
    for start in range(0, row_count, step):
        hashes[start : start + step] = _fold_bits(rows[start : start + step]) @ factors
    return hashes


def compute_checksum(rows: Any, weights: Array | None, row_indices: IndexArray) -> int:
    """The checksums of disjoint rows add up, modulo `CHECKSUM_MODULUS`, to that of their union."""
    hashes = hash_rows(rows) + _mix_bits(row_indices.astype(np.uint64))
    if weights is not None:
        hashes = _mix_bits(hashes) + _fold_bits(weights)
    return int(_mix_bits(hashes).sum())


class MemoryFingerprint:
    """The first rows of data that has no location, by which a file that holds it is recognized.

    Hashing would slow down a small fit, so it waits until the state is saved or pickled.
    """

    def __init__(self, rows: Array | None, hashes: list[list[int]] | None = None) -> None:
        self._rows, self._hashes = rows, hashes or []

    @staticmethod
    def from_batch(values: Any) -> MemoryFingerprint:
        rows = values[: count_sample_rows(values.shape[1])]
        return MemoryFingerprint(rows.copy() if isinstance(rows, np.ndarray) else rows.toarray())

    @property
    def hashes(self) -> list[list[int]]:
        """For float64 and for float32, which hides the rounding of another parser or of a cast."""
        if (rows := self._rows) is not None:
            with np.errstate(over="ignore"):
                variants = rows, rows.astype(np.float32)
            self._hashes = [(_mix_bits(hash_rows(each)) >> 32).tolist() for each in variants]
            self._rows = None
        return self._hashes

    def matches(self, other: MemoryFingerprint) -> bool:
        """Rows that are all equal identify nothing."""
        for own, others in zip(self.hashes, other.hashes, strict=True):
            length = min(len(own), len(others))
            if own[:length] == others[:length] and len(set(own[:length])) > 1:
                return True
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryFingerprint, (None, self.hashes)
