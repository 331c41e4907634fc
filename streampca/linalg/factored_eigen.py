"""Small eigenvalues to full relative accuracy, through a Cholesky factor.

With columns in very different units, a symmetric eigensolver loses the small eigenvalues in the
rounding of the large ones. Factoring the correlation matrix is independent of units, and reveals
the rank; the factor's singular values then give the eigenvalues (Demmel and Veselić, 1992).
"""

import ctypes

import numpy as np
from scipy.linalg import lapack

from streampca.array_types import FloatArray
from streampca.linalg.interruptible import call_interruptibly
from streampca.linalg.scipy_routines import create_int_pointer, load_routine
from streampca.linalg.threads import limit_lapack_threads


def find_factored_eigenpairs(
    lower: FloatArray, count: int, max_rank: int, rounding_level: float
) -> tuple[FloatArray, FloatArray]:
    size, std = len(lower), np.sqrt(lower.diagonal())
    factor = call_interruptibly(lambda: _compute_factor(lower, std, rounding_level), size)
    factor = factor[:, : max(max_rank, 1)]
    vectors, singular_values, _ = call_interruptibly(
        lambda: np.linalg.svd(factor, full_matrices=False), max(factor.shape[1], size // 4)
    )
    rank = min(len(singular_values), count)
    if singular_values[rank - 1] < 1e-5 * singular_values[0] and std.max() > 100 * std.min():
        vectors, singular_values = call_interruptibly(lambda: _compute_jacobi_svd(factor), size)
    values = np.zeros(count)
    values[:rank] = singular_values[:rank] ** 2
    return values, complete_orthonormal_basis(vectors[:, :rank], count).T


def _compute_factor(lower: FloatArray, std: FloatArray, rounding_level: float) -> FloatArray:
    """Return F with FFᵀ = ``lower``, with a column for each direction above ``rounding_level``."""
    size = len(lower)
    work = lower / std
    work /= std[:, np.newaxis]
    pivots, scratch = np.zeros(size, np.intc), np.empty(2 * size)
    rank, n = ctypes.c_int(), create_int_pointer(size)
    load_routine("dpstrf")(
        b"U", n, work.ctypes.data, n, pivots.ctypes.data, ctypes.byref(rank),
        ctypes.byref(ctypes.c_double(rounding_level)), scratch.ctypes.data, create_int_pointer(0),
    )  # fmt: skip
    factor = np.empty((size, rank.value))
    factor[pivots - 1] = np.tril(work[:, : rank.value])
    factor *= std[:, np.newaxis]
    return factor


def _compute_jacobi_svd(factor: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return left singular vectors and values, accurate for any scaling of rows and columns."""
    row_count, rank = factor.shape
    matrix = np.array(factor, order="F")
    singular_values, left = np.empty(rank), np.empty((row_count, rank), order="F")
    right = np.empty((rank, rank), order="F")
    work = np.zeros(max(2 * row_count + rank, 6 * rank + 2 * rank**2, 7) + 64 * row_count)
    int_work, status = np.zeros(row_count + 3 * rank + 3, np.intc), ctypes.c_int()
    load_routine("dgejsv")(
        b"F", b"U", b"V", b"N", b"N", b"N",
        create_int_pointer(row_count), create_int_pointer(rank),
        matrix.ctypes.data, create_int_pointer(row_count), singular_values.ctypes.data,
        left.ctypes.data, create_int_pointer(row_count),
        right.ctypes.data, create_int_pointer(rank),
        work.ctypes.data, create_int_pointer(len(work)),
        int_work.ctypes.data, ctypes.byref(status),
    )  # fmt: skip
    if status.value:
        raise np.linalg.LinAlgError(f"The Jacobi SVD failed (LAPACK status {status.value}).")
    return left, singular_values * (work[0] / work[1])


def complete_orthonormal_basis(vectors: FloatArray, count: int) -> FloatArray:
    """Extend the orthonormal columns ``vectors`` to ``count`` orthonormal columns."""
    size, rank = vectors.shape
    if rank in (0, count):
        return vectors if rank else np.eye(size, count)
    unit_vectors = np.asfortranarray(np.eye(size, count - rank, -rank))
    with limit_lapack_threads(count):
        reflectors, scales, *_ = lapack.dgeqrf(vectors, lwork=64 * size)
        complement, *_ = lapack.dormqr("L", "N", reflectors, scales, unit_vectors, 64 * size)
    return np.hstack([vectors, complement])
