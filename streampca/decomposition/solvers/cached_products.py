"""The Krylov solver's products for rows in memory, and its start from a Lanczos iteration."""

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.decomposition.solvers.row_cache import CachedRows
from streampca.linalg.lanczos import get_basis_size, run_lanczos
from streampca.linalg.thin.products import ScatterOperator
from streampca.linalg.threads import ThreadTeam

# Below this fraction of the largest eigenvalue, a float32 vector is too inexact to be worth having.
_MIN_SINGLE_RATIO = 1e-3
# Sums of squares and of weights in this range keep every float32 intermediate in range.
_SINGLE_RANGE = 1e-20, 1e30
_MAX_LANCZOS_STEPS = 2000


class CachedProducts:
    """Multiplies by ZᵀZ / max(``squares``), on the columns whose ``squares`` are positive."""

    def __init__(self, cached: CachedRows, squares: FloatArray, team: ThreadTeam) -> None:
        centering, self._team, self._is_used = cached.scaling.centering, team, squares > 0
        self._operator = ScatterOperator(cached.blocks, centering.origin, centering.offset, team)
        self._factors = cached.scaling.factors * self._is_used / np.sqrt(squares.max())
        weight = sum(block.weights.sum() for block in cached.blocks)
        sums, (low, high) = np.r_[cached.squares[self._is_used], weight], _SINGLE_RANGE
        self._allows_single = bool(low <= sums.min() and sums.max() <= high)

    def multiply_panel(self, panel: Array) -> Array:
        """Return ``panel @ matrix``, in the precision of ``panel``."""
        factors = self._factors.astype(panel.dtype)
        if has_all_columns := panel.shape[1] == len(factors):
            operand = panel * factors
        else:
            operand = np.zeros((len(panel), len(factors)), panel.dtype)
            operand[:, self._is_used] = panel * factors[self._is_used]
        products = self._operator.multiply(operand)
        products *= factors
        return products if has_all_columns else products.compress(self._is_used, axis=1)

    def find_start_vectors(self, count: int, tolerance: float) -> Array | None:
        """Approximate eigenvectors as rows, or None if the solver must start from random ones."""
        size = int(np.count_nonzero(self._is_used))
        if size < 2 * get_basis_size(count):
            return None
        for dtype in (np.float32, np.float64) if self._allows_single else (np.float64,):
            # A float32 overflow is detected in the products.
            with np.errstate(all="ignore"):
                pairs = run_lanczos(
                    self.multiply_panel,
                    size,
                    count,
                    dtype,
                    tolerance,
                    _MAX_LANCZOS_STEPS,
                    self._team,
                )
            if pairs is None:
                return None
            values, vectors = pairs
            if values[count - 1] >= _MIN_SINGLE_RATIO * values[0]:
                break
        return vectors
