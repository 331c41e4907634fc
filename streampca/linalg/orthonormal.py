"""Orthonormalizing a block of vectors through its Gram matrix (Stathopoulos and Wu, 2002)."""

from collections.abc import Sequence

import numpy as np

from streampca.array_types import Array
from streampca.linalg.threads import ThreadTeam


def orthonormalize(
    rows: Array, count: int, bases: Sequence[Array], seed: int, team: ThreadTeam
) -> Array:
    """Return ``count`` orthonormal rows that are orthogonal to the orthonormal rows of ``bases``.

    They span the new directions in ``rows``, and are completed with random ones.
    """
    bases, size = [basis for basis in bases if len(basis)], rows.shape[1]
    rng, limits = np.random.default_rng(seed), np.finfo(rows.dtype)
    largest = np.maximum(rows.max(axis=1, keepdims=True), -rows.min(axis=1, keepdims=True))
    rows, is_projected = rows / (largest + limits.tiny), not bases
    while True:
        if len(rows):
            squared_norms, rotation = np.linalg.eigh(team.multiply(rows, rows.T).astype(np.float64))
            is_new = squared_norms > 45 * limits.eps * max(squared_norms[-1], 1)
            whitening = (rotation[:, is_new] / np.sqrt(squared_norms[is_new])).T
            rows = team.multiply(whitening.astype(rows.dtype), rows)
            # Rows that were already nearly orthonormal are now orthonormal to working precision.
            is_orthonormal = 0.5 < squared_norms[0] <= squared_norms[-1] < 2
            if is_projected and is_orthonormal and len(rows) == count:
                return rows
        if len(rows) < count:
            extra = (rng.random((count - len(rows), size)) - 0.5) / np.sqrt(size / 12)
            rows = np.concatenate([rows, extra], dtype=rows.dtype)
        for basis in bases:
            rows -= team.project(rows, basis)
        is_projected = True
