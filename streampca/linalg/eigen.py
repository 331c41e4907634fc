"""The leading eigenpairs of a covariance matrix, by the fastest solver that is accurate for it."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from streampca.array_types import FloatArray, IndexArray
from streampca.errors import StreamPCAError
from streampca.linalg.blas import symmetrize_lower
from streampca.linalg.blocking import exceeds_matrix_limit
from streampca.linalg.cholesky import get_rounding_level
from streampca.linalg.factored_eigen import find_factored_eigenpairs
from streampca.linalg.interruptible import call_interruptibly
from streampca.linalg.krylov import MIN_RELIABLE_RATIO, BlockKrylov
from streampca.linalg.lanczos import BLOCK_SIZE, run_lanczos
from streampca.linalg.scipy_routines import create_int_pointer, load_routine
from streampca.linalg.threads import ThreadTeam, get_blas_thread_count

# Eigenvalues in descending order, shape (k,), and their eigenvectors as rows, shape (k, p).
type Eigenpairs = tuple[FloatArray, FloatArray]

# Beyond this size, a full decomposition overflows LAPACK's 32-bit workspace size.
_MAX_FULL_SOLVE_FEATURES = 32_766
# The number of Krylov steps that a quickly decaying spectrum needs.
_MIN_KRYLOV_STEPS = 12
_KRYLOV_BLOCK_COUNT = 8
_TOLERANCE = 1e-13


class SymmetricMatrix(Protocol):
    """The operations of the eigensolver that run where its matrix is: on the host or a device."""

    def get_diagonal(self) -> FloatArray: ...

    def take(self, columns: IndexArray) -> SymmetricMatrix: ...

    def create_multiplier(self) -> Callable[[FloatArray], FloatArray]:
        """Return the function ``panel @ matrix``."""

    def solve_direct(self, count: int) -> Eigenpairs: ...

    def to_host(self) -> FloatArray:
        """Return the lower triangle."""


class HostMatrix(NamedTuple):
    """A `SymmetricMatrix` whose lower triangle is the NumPy array ``lower``."""

    lower: FloatArray
    team: ThreadTeam = ThreadTeam(1)

    def get_diagonal(self) -> FloatArray:
        return self.lower.diagonal()

    def take(self, columns: IndexArray) -> HostMatrix:
        return HostMatrix(self.lower[np.ix_(columns, columns)])

    def create_multiplier(self) -> Callable[[FloatArray], FloatArray]:
        matrix = symmetrize_lower(self.lower)
        return lambda panel: self.team.multiply(panel, matrix)

    def solve_direct(self, count: int) -> Eigenpairs:
        return _solve_direct(self.lower, count)

    def to_host(self) -> FloatArray:
        return self.lower


def _is_small_subset(feature_count: int, count: int) -> bool:
    return count <= feature_count // 16


def _get_krylov_block_size(count: int) -> int:
    return count + max(6, count // 4)


def estimate_eigensolver_bytes(feature_count: int, count: int | None) -> int:
    """Return the memory for ``count`` pairs (None: all), with the matrix and a scaled copy."""
    if count is not None and _is_small_subset(feature_count, count):
        panel_count = BlockKrylov.count_stored_panels(_KRYLOV_BLOCK_COUNT)
        krylov_rows = panel_count * _get_krylov_block_size(count)
        lapack_rows = 0 if exceeds_matrix_limit(feature_count) else feature_count
        return 8 * feature_count * (2 * feature_count + max(krylov_rows, lapack_rows))
    if feature_count > _MAX_FULL_SOLVE_FEATURES:
        raise StreamPCAError(
            f"LAPACK cannot find all the components of more than {_MAX_FULL_SOLVE_FEATURES:,} "
            f"features, but n_features={feature_count}. Pass n_components={feature_count // 16} "
            "or fewer."
        )
    return 8 * 8 * feature_count**2


def find_leading_eigenpairs(
    lower: FloatArray, count: int, max_rank: int, single: bool
) -> Eigenpairs:
    """`find_matrix_eigenpairs` for a lower triangle on the host."""
    return find_matrix_eigenpairs(HostMatrix(lower), count, max_rank, single)


def find_matrix_eigenpairs(
    matrix: SymmetricMatrix, count: int, max_rank: int, single: bool
) -> Eigenpairs:
    """Return the ``count`` largest pairs of a positive semidefinite matrix.

    Eigenvalues below the rounding level, which is that of float32 if ``single``, are set to 0, as
    are all beyond ``max_rank``. The largest entry of each eigenvector is positive.
    """
    diagonal = matrix.get_diagonal()

    def solve(columns: IndexArray, pair_count: int) -> Eigenpairs:
        submatrix = matrix if len(columns) == len(diagonal) else matrix.take(columns)
        rounding_level = get_rounding_level(len(diagonal), single)
        return _solve_matrix(submatrix, pair_count, max_rank, rounding_level)

    return solve_nonconstant_columns(diagonal, count, solve)


def solve_nonconstant_columns(
    diagonal: FloatArray, count: int, solve: Callable[[IndexArray, int], Eigenpairs]
) -> Eigenpairs:
    """Call ``solve`` on the nonconstant columns, and append unit vectors for the constant ones."""
    nonconstant = np.flatnonzero(diagonal > 0)
    solved_count = min(count, len(nonconstant))
    values, vectors = np.zeros(count), np.zeros((count, len(diagonal)))
    if solved_count:
        solved = slice(solved_count)
        values[solved], vectors[solved, nonconstant] = solve(nonconstant, solved_count)
    constant = np.flatnonzero(diagonal <= 0)[: count - solved_count]
    vectors[np.arange(solved_count, count), constant] = 1
    return values, _normalize_signs(vectors)


def _solve_matrix(
    matrix: SymmetricMatrix, count: int, max_rank: int, rounding_level: float
) -> Eigenpairs:
    """Try the Krylov solver, then the direct one, and then the Cholesky factor on the host."""
    size = len(diagonal := matrix.get_diagonal())
    if _is_small_subset(size, count) and (pairs := _solve_krylov(matrix, count, rounding_level)):
        pairs[0][max_rank:] = 0
        return pairs
    # The count-th eigenvalue is at most the sum of the variances from the count-th largest down.
    upper_bound = np.sort(diagonal)[: size - count + 1].sum()
    is_ill_conditioned = upper_bound < MIN_RELIABLE_RATIO * diagonal.max()
    if count <= max_rank and max_rank > size // 8 and not is_ill_conditioned:
        values, vectors = matrix.solve_direct(count)
        if values[-1] > max(MIN_RELIABLE_RATIO * values[0], rounding_level * diagonal.sum()):
            return values, vectors
        del vectors
    return find_factored_eigenpairs(matrix.to_host(), count, max_rank, rounding_level)


def _solve_direct(lower: FloatArray, count: int) -> Eigenpairs:
    size = len(lower)
    use_subset = size > 64 and _is_small_subset(size, count)
    if use_subset and (pairs := call_interruptibly(lambda: _solve_subset(lower, count), size)):
        return pairs
    values, vectors = call_interruptibly(lambda: np.linalg.eigh(lower, "L"), size)
    return values[::-1][:count], vectors.T[::-1][:count]


def _solve_subset(lower: FloatArray, count: int) -> Eigenpairs | None:
    """Call LAPACK's dsyevr without the GIL.

    Return None if bisection finds too few pairs, as it can when many eigenvalues are equal.
    """
    size, matrix = len(lower), np.array(lower, order="C")
    values, vectors, work = np.empty(size), np.empty((count, size)), np.empty(70 * size)
    support, int_work = np.empty(2 * size, np.intc), np.empty(10 * size, np.intc)
    found_count, status, n = ctypes.c_int(), ctypes.c_int(), create_int_pointer(size)
    zero = ctypes.byref(ctypes.c_double(0))
    load_routine("dsyevr")(
        b"V", b"I", b"U", n, matrix.ctypes.data, n,
        zero, zero, create_int_pointer(size - count + 1), n, zero, ctypes.byref(found_count),
        values.ctypes.data, vectors.ctypes.data, n, support.ctypes.data,
        work.ctypes.data, create_int_pointer(len(work)),
        int_work.ctypes.data, create_int_pointer(len(int_work)), ctypes.byref(status),
    )  # fmt: skip
    if status.value or found_count.value != count:
        return None
    return values[:count][::-1], vectors[::-1]


def _solve_krylov(matrix: SymmetricMatrix, count: int, rounding_level: float) -> Eigenpairs | None:
    """Return None once LAPACK would have been faster, or if only a factor can reveal the rank."""
    diagonal = matrix.get_diagonal()
    size, block_size = len(diagonal), _get_krylov_block_size(count)
    max_steps = size // (3 * block_size)
    if exceeds_matrix_limit(size):
        # There is no memory for LAPACK's copy of the matrix, so iterate for longer.
        max_steps = max(500, 4 * size // block_size)
    # A Lanczos step takes about 1/16 of the time that LAPACK needs for each row.
    max_lanczos_steps = size // 20 if isinstance(matrix, HostMatrix) else 0
    uses_lanczos = count > 2 * BLOCK_SIZE and max_lanczos_steps >= 20 + count
    if max_steps < _MIN_KRYLOV_STEPS and not uses_lanczos:
        return None
    # The squares of the residuals must not overflow or underflow.
    scale, start = 2.0 ** -np.frexp(diagonal.max())[1], None
    with ThreadTeam(get_blas_thread_count()) as team:
        matrix = matrix._replace(team=team) if isinstance(matrix, HostMatrix) else matrix
        multiply = matrix.create_multiplier()
        if uses_lanczos:
            limits = _TOLERANCE, max_lanczos_steps
            pairs = run_lanczos(
                lambda v: multiply(v) * scale, size, count, np.float64, *limits, team
            )
            if pairs is None and max_steps < _MIN_KRYLOV_STEPS:
                return None
            start = pairs[1] if pairs else None
        settings = block_size, _KRYLOV_BLOCK_COUNT, _TOLERANCE, rounding_level
        solver = BlockKrylov(diagonal * scale, count, *settings, team, start)
        for _ in range(max_steps):
            solver.apply_step(multiply(solver.panel) * scale)
            if solver.is_converged or solver.is_rank_uncertain:
                break
    if not (solver.is_converged and solver.is_reliable):
        return None
    return solver.values / scale, solver.vectors


def _normalize_signs(vectors: FloatArray) -> FloatArray:
    """Make each row's largest entry positive, as scikit-learn does, but stably under near ties."""
    magnitudes = np.abs(vectors)
    largest = (magnitudes >= magnitudes.max(axis=1, keepdims=True) * (1 - 1e-8)).argmax(axis=1)
    vectors *= np.sign(vectors[np.arange(len(vectors)), largest])[:, np.newaxis]
    vectors += 0.0  # Replaces negative zeros.
    return vectors
