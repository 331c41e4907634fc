"""Approximate eigenvectors by block Lanczos with thick restarts, for `BlockKrylov` to certify.

A narrow block needs several times fewer products than a wide one, in more steps. That is faster
when a step reads only memory. It may run in float32, because no result rests on its accuracy.
"""

from collections.abc import Callable

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.linalg.krylov import find_accurate_pairs
from streampca.linalg.orthonormal import orthonormalize
from streampca.linalg.thin.spec import VECTOR_COUNT
from streampca.linalg.threads import ThreadTeam

BLOCK_SIZE = VECTOR_COUNT
# Eigenvalues that agree to this relative difference may be copies of one.
_CLUSTER_WIDTH = 1e-4
# Up to this basis size, testing convergence costs less than a step.
_MAX_ALWAYS_TESTED_SIZE = 160


def count_start_vectors(count: int) -> int:
    """The vectors beyond ``count`` measure the spectral gap. They fill a whole block."""
    return BLOCK_SIZE * -(-(count + 6) // BLOCK_SIZE)


def get_basis_size(count: int) -> int:
    return 2 * count_start_vectors(count) + 10 * BLOCK_SIZE


def run_lanczos(
    multiply: Callable[[Array], Array],
    size: int,
    count: int,
    dtype: type[np.floating],
    tolerance: float,
    max_steps: int,
    team: ThreadTeam,
) -> tuple[FloatArray, Array] | None:
    """Return `count_start_vectors` Ritz pairs of a positive semidefinite matrix, or None.

    ``multiply`` returns ``panel @ matrix``, and ``size`` must exceed `get_basis_size`. The result
    is None if a product is not finite, if ``max_steps`` are too few, or if an eigenvalue may have
    more copies than one block can find.
    """
    start_count, capacity = count_start_vectors(count), get_basis_size(count)
    basis, projected = np.empty((capacity, size), dtype), np.zeros((capacity, capacity))
    basis[:BLOCK_SIZE] = orthonormalize(basis[:0], BLOCK_SIZE, (), 0, team)
    # In exact arithmetic, the newest block's products have no part along basis[:first_coupled].
    first_coupled, stop = 0, BLOCK_SIZE
    for step in range(1, max_steps + 1):
        newest, coupled = slice(stop - BLOCK_SIZE, stop), slice(first_coupled, stop)
        residuals = multiply(basis[newest]).astype(dtype, copy=False)
        coefficients = team.multiply(residuals, basis[coupled].T)
        if not np.isfinite(coefficients).all():
            return None
        projected[newest, coupled] = coefficients
        residuals -= team.multiply(coefficients, basis[coupled])
        if stop == capacity or start_count < stop <= _MAX_ALWAYS_TESTED_SIZE:
            values, rotation = np.linalg.eigh(projected[:stop, :stop], "L")
            values, rotation = values[::-1], rotation.T[::-1]
            tails = rotation[:start_count, newest]
            norms = np.sqrt(np.abs(np.vecdot(tails @ (residuals @ residuals.T), tails)))
            # The margin leaves room for the rounding errors that these estimates omit.
            is_converged = find_accurate_pairs(values[:start_count], 2 * norms, tolerance)
            if (is_converged | (norms <= np.finfo(dtype).eps * values[0] / 8))[:count].all():
                if _has_full_cluster(values, count):
                    return None
                vectors = team.multiply(rotation[:start_count].astype(dtype), basis[:stop])
                return values[:start_count], vectors
        panel = orthonormalize(residuals, BLOCK_SIZE, [basis[:stop]], step, team)
        first_coupled = newest.start
        if stop == capacity:
            first_coupled, stop = 0, BLOCK_SIZE * (5 * start_count // 4 // BLOCK_SIZE + 3)
            basis[:stop] = team.multiply(rotation[:stop].astype(dtype), basis)
            projected[...] = np.diag(np.r_[values[:stop], np.zeros(capacity - stop)])
        basis[stop : (stop := stop + BLOCK_SIZE)] = panel
    return None


def _has_full_cluster(values: FloatArray, count: int) -> bool:
    """Whether one of the first ``count`` values starts a cluster that nearly fills a block."""
    first, last = values[:count], values[BLOCK_SIZE - 2 :][:count]
    return bool(((first > 0) & (first - last < _CLUSTER_WIDTH * first)).any())
