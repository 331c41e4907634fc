"""The leading eigenpairs of a matrix known only by its products with panels of vectors.

Each step extends a basis by the residuals of its best vectors, which spans the same space as block
Lanczos, and a full basis restarts from those vectors (Wu and Simon, 2000). The block is wider than
the number of requested pairs, so repeated eigenvalues are all found.
"""

from collections.abc import Callable

import numpy as np

from streampca.array_types import Array, BoolArray, FloatArray
from streampca.linalg.orthonormal import orthonormalize
from streampca.linalg.threads import ThreadTeam

# A basis finds eigenvalues to about 1e-16 of its largest, so down to this ratio they keep ten
# digits. Smaller ones get a new basis, orthogonal to the pairs that are already locked.
MIN_RELIABLE_RATIO = 1e-5
# Rounding keeps residuals above about a tenth of this fraction of the largest eigenvalue.
_RESIDUAL_FLOOR = 3e-14
_MAX_EIGENVALUE_ERROR = 1e-10
_WARM_START_NOISE = 0.25


class BlockKrylov:
    """Pass ``panel @ matrix`` to `apply_step` until ``is_converged``.

    ``diagonal`` is the matrix's diagonal, which must be positive. The basis holds up to
    ``block_count`` panels of ``block_size`` row vectors. A pair is locked, in ``values`` and
    ``vectors``, once ‖Su − λu‖ ≤ ``tolerance``·λ and that bounds the relative error of λ by 1e-10.
    The iteration is deterministic. ``start`` holds approximate eigenvectors as rows, more than
    ``count`` of them; the first step either certifies them or continues from them.
    """

    def __init__(
        self,
        diagonal: FloatArray,
        count: int,
        block_size: int,
        block_count: int,
        tolerance: float,
        rounding_level: float,
        team: ThreadTeam,
        start: Array | None = None,
    ) -> None:
        self._diagonal, self._count, self._team = diagonal, count, team
        self._block_size = min(block_size, len(diagonal))
        self._tolerance, self._rounding_level = tolerance, rounding_level
        self._basis = np.empty((min(block_count * block_size, len(diagonal)), len(diagonal)))
        self._images = np.empty_like(self._basis)
        self._basis_size = self.step_count = 0
        self.values, self.residuals, self.vectors = np.empty(0), np.empty(0), self._basis[:0].copy()
        # The largest unconverged residual, relative to its eigenvalue.
        self.max_residual = np.inf
        # Whether rounding errors of large columns may hide the directions of small ones.
        self.is_rank_uncertain = False
        if start is None:
            self.panel = self._create_random_panel()
        else:
            start = start[: self._block_size].astype(np.float64)
            self.panel = self._orthonormalize(start, len(start))

    @staticmethod
    def count_stored_panels(block_count: int) -> int:
        return 2 * block_count + 5

    @property
    def is_converged(self) -> bool:
        return len(self.values) == self._count

    def serialize_state(self) -> dict[str, Array]:
        # These keys are stored in checkpoints.
        arrays = {name: getattr(self, name) for name in ("values", "residuals", "vectors", "panel")}
        basis, images = self._basis[: self._basis_size], self._images[: self._basis_size]
        return arrays | {"basis": basis, "images": images, "steps": np.array(self.step_count)}

    def restore_state(self, saved: dict[str, Array]) -> None:
        self.values, self.residuals = saved["values"], saved["residuals"]
        self.vectors, self.panel = saved["vectors"], saved["panel"]
        self._basis_size, self.step_count = len(saved["basis"]), int(saved["steps"])
        if (required_size := self._basis_size + len(self.panel)) > len(self._basis):
            self._basis, self._images = np.empty((2, required_size, len(self._diagonal)))
        self._basis[: self._basis_size] = saved["basis"]
        self._images[: self._basis_size] = saved["images"]

    def warm_start(self, multiply: Callable[[], FloatArray]) -> None:
        """Start from a similar matrix's products, plus random vectors for directions it lacks."""
        free_dimensions, self.panel = len(self._diagonal), self._create_random_panel()
        guess = self._orthonormalize(multiply(), free_dimensions)
        self.panel = self._orthonormalize(guess + _WARM_START_NOISE * self.panel, free_dimensions)

    def apply_step(self, products: FloatArray) -> None:
        self.step_count += 1
        added = slice(self._basis_size, self._basis_size + len(products))
        self._basis[added], self._images[added] = self.panel, products
        if len(self.vectors):
            self._images[added] -= self._team.project(products, self.vectors)
        self._basis_size = added.stop
        basis, images = self._basis[: self._basis_size], self._images[: self._basis_size]
        multiply = self._team.multiply
        projected = multiply(basis, images.T)
        values, rotation = np.linalg.eigh((projected + projected.T) / 2)
        values, rotation = values[::-1], rotation.T[::-1].copy()
        ritz_values, rotations = values[: self._block_size], rotation[: self._block_size]
        vectors, residuals = multiply(rotations, basis), multiply(rotations, images)
        residuals -= ritz_values[:, np.newaxis] * vectors
        norms = np.sqrt(np.einsum("ij,ij->i", residuals, residuals))
        if self._lock_converged_pairs(ritz_values, vectors, norms):
            self._basis_size = 0
            self.panel = self.panel[:0] if self.is_converged else self._create_random_panel()
            return
        del vectors
        free_dimensions = len(self._diagonal) - len(self.values)
        if min(self._basis_size + self._block_size, free_dimensions) > len(self._basis):
            self._basis_size = max(self._block_size, (len(self._basis) - self._block_size) * 2 // 3)
            for array in basis, images:
                array[: self._basis_size] = multiply(rotation[: self._basis_size], array)
        self.panel = self._orthonormalize(residuals, free_dimensions - self._basis_size)

    def _lock_converged_pairs(
        self, values: FloatArray, vectors: FloatArray, norms: FloatArray
    ) -> bool:
        """Lock the pairs that this basis resolves reliably, if all of them have converged."""
        remaining = self._count - len(self.values)
        # The eigenvalue that rounding alone would give each vector, in the units of its columns.
        noise = self._rounding_level * np.einsum("ij,ij,j->i", vectors, vectors, self._diagonal)
        spans_all = self._basis_size + len(self.values) == len(self._diagonal)
        self.is_rank_uncertain = False
        if (values <= noise).all() and (spans_all or self._basis_size > self._block_size):
            self.is_rank_uncertain = not self.explains_every_column()
            if spans_all or not self.is_rank_uncertain:
                self._lock_pairs(np.zeros(remaining), vectors[:remaining], np.zeros(remaining))
                return True
        is_reliable = values[:remaining] >= MIN_RELIABLE_RATIO * values[0]
        reliable = slice(max(1, int(np.count_nonzero(is_reliable))))
        converged: BoolArray = norms <= _RESIDUAL_FLOOR * values[0]
        if reliable.stop == remaining:
            converged |= find_accurate_pairs(values, norms, self._tolerance)
        relative_residuals = norms[reliable] / np.maximum(values[reliable], noise[reliable])
        if not (spans_all or converged[reliable].all()):
            self.max_residual = float(relative_residuals.max())
            return False
        values = np.where(values > noise, values, 0)
        self._lock_pairs(values[reliable], vectors[reliable], relative_residuals)
        return True

    def explains_every_column(self) -> bool:
        """Whether the locked pairs leave only rounding error on the matrix's diagonal."""
        unexplained = self._diagonal - self.values @ self.vectors**2
        errors = self.values * np.maximum(self.residuals, _RESIDUAL_FLOOR) @ np.abs(self.vectors)
        return bool((unexplained <= 4 * (self._rounding_level * self._diagonal + errors)).all())

    @property
    def is_reliable(self) -> bool:
        """An eigenvalue of 0 is reliable only if no column has unexplained variance."""
        return bool(self.values.all()) or self.explains_every_column()

    def _lock_pairs(self, values: FloatArray, vectors: FloatArray, residuals: FloatArray) -> None:
        order = np.argsort(-np.r_[self.values, values], kind="stable")
        self.values = np.r_[self.values, values][order]
        self.residuals = np.r_[self.residuals, residuals][order]
        self.vectors = np.concatenate([self.vectors, vectors])[order]

    def _create_random_panel(self) -> FloatArray:
        return self._orthonormalize(self._basis[:0], len(self._diagonal) - len(self.values))

    def _orthonormalize(self, rows: FloatArray, free_dimensions: int) -> FloatArray:
        """Return an orthonormal panel that is orthogonal to the basis and the locked vectors.

        It spans the new directions in ``rows``, and is completed with random ones.
        """
        vector_count = min(self._block_size, free_dimensions)
        bases = self.vectors, self._basis[: self._basis_size]
        return orthonormalize(rows[:vector_count], vector_count, bases, self.step_count, self._team)


def find_accurate_pairs(values: FloatArray, norms: FloatArray, tolerance: float) -> BoolArray:
    """Which Ritz pairs meet ``tolerance`` and the eigenvalue bound, given their residual norms."""
    # The error is at most the residual, and about its square over the spectral gap.
    error = np.minimum(norms / 10, norms**2 / np.maximum(values - values[-1], norms + 1e-300))
    is_accurate: BoolArray = error <= _MAX_EIGENVALUE_ERROR * values
    return is_accurate & (norms <= tolerance * values)
