"""The outlier statistics of each row, their feature contributions and a model's control limits."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from streampca.array_types import Array, FloatArray, IndexArray
from streampca.backends.cpu.compiled.rowwise import compute_squared_distances
from streampca.backends.cpu.compiled.selection import select_rowwise_kernel
from streampca.backends.cpu.compiled.spec import DISTANCES
from streampca.batches.devices import copy_to_same_memory
from streampca.batches.sparse import is_sparse, to_dense
from streampca.batches.validation import compute_square_bound
from streampca.decomposition.model import Decomposition
from streampca.decomposition.projection import Centering, Projection
from streampca.decomposition.solvers.scatter import solve_moments
from streampca.errors import MAX_ABS_VALUE, StreamPCAError
from streampca.execution.planning.budget import MemoryBudget
from streampca.linalg.blas import symmetrize_lower
from streampca.linalg.cholesky import CholeskyFactor, get_rounding_level
from streampca.monitoring.limits import ControlLimits, compute_error_limit, compute_hotelling_limit
from streampca.stats.display import find_constant_columns

# The number of discarded variances that are computed. The others are only bounded.
_NEXT_VARIANCE_COUNT = 32
# The default alpha is this rate divided by the row count (a Bonferroni correction).
_FAMILYWISE_ERROR_RATE = 0.01
_MIN_ROW_COUNT = 10_000
# The column of each statistic, in the order of `ControlLimits`.
ERROR, T2, MAHALANOBIS = range(3)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Distances(Projection):
    """Maps a row to the `ControlLimits` statistics. The columns of ``matrix`` are components.

    The mean is always subtracted. For a model with ``center=False``, ``shift`` adds it back.
    """

    factors: FloatArray
    shift: FloatArray
    variances: FloatArray
    # Maps centered rows to identity covariance. None if the covariance is unknown.
    whitener: FloatArray | None
    constant_columns: IndexArray
    names: ClassVar = ControlLimits._fields

    @staticmethod
    def from_model(model: Decomposition, memory: int | None = None) -> Distances:
        state, factors = model.state, model.factors
        # An unresolved component counts as discarded, so it contributes to the error.
        has_variance = model.is_resolved
        return Distances(
            Centering.from_state(state.scatter_state, state.settings.missing),
            np.nan_to_num(model.components[has_variance]).T,
            factors=factors,
            shift=state.scatter_state.origin * factors * (not model.pca_options.center),
            variances=model.variances[has_variance],
            whitener=_compute_whitener(model, MemoryBudget.from_option(memory)),
            constant_columns=np.flatnonzero(find_constant_columns(state) & (factors != 0)),
        )

    @property
    def output_count(self) -> int:
        return len(self.names)

    @property
    def value_count(self) -> int:
        """The number of matrix elements, for the memory estimate."""
        return 2 * self.matrix.size + (0 if self.whitener is None else self.whitener.size)

    def compute_digest(self) -> str:
        parameters = b"".join(
            array.tobytes() for array in (self.factors, self.shift, self.variances)
        )
        return hashlib.sha256(super().compute_digest().encode() + parameters).hexdigest()[:12]

    def __call__(self, rows: Any, out: Array) -> None:
        rows = rows if is_sparse(rows) else to_dense(rows)
        if (statistics := self.compute_fused_statistics(rows)) is not None:
            out[...] = copy_to_same_memory(statistics, out)
            return
        for row_range, tile in self.iterate_centered_tiles(rows):
            out[row_range] = copy_to_same_memory(self.compute_statistics(tile), out)

    def compute_fused_statistics(self, rows: Any) -> FloatArray | None:
        """Like `compute_statistics` for rows that are not centered. None if no kernel applies."""
        center = self.centering.to_row_center()
        spec = select_rowwise_kernel(DISTANCES, rows, center.origin, self.value_count)
        if not (spec and self.matrix.size):
            return None
        scaling, whitener = (self.factors, self.shift), self._triangular_whitener
        statistics = compute_squared_distances(
            spec, rows, center, scaling, self.matrix, self.variances, whitener
        )
        if not compute_square_bound(rows) <= MAX_ABS_VALUE**2:
            self.centering.check_values(rows)
            statistics[np.isnan(statistics[:, ERROR])] = np.nan
        distances = statistics[:, MAHALANOBIS]
        distances[...] = np.nan if self.whitener is None else np.sqrt(distances)
        return statistics

    @cached_property
    def _triangular_whitener(self) -> FloatArray:
        """A rotation of ``whitener``, which keeps distances and halves their cost."""
        if self.whitener is None:
            return np.empty((len(self.matrix), 0))
        return np.linalg.qr(self.whitener.T, "r").T

    def iterate_centered_tiles(self, rows: Any) -> Iterator[tuple[slice, FloatArray]]:
        rows = rows if is_sparse(rows) else to_dense(rows)
        self.centering.check_values(rows)
        for row_range, tile in self.centering.iterate_tiles(rows):
            tile -= self.centering.offset
            yield row_range, tile

    def compute_statistics(self, centered: FloatArray) -> FloatArray:
        """Return shape (n, 3), with NaN for a row that has a missing value."""
        statistics = np.full((len(centered), self.output_count), np.nan)
        with np.errstate(over="ignore"):
            scores, residuals = self._project(centered)
            statistics[:, ERROR] = np.einsum("ij,ij->i", residuals, residuals)
            statistics[:, T2] = scores**2 @ (1 / self.variances)
            if self.whitener is not None:
                whitened = centered @ self.whitener
                statistics[:, MAHALANOBIS] = np.sqrt(np.einsum("ij,ij->i", whitened, whitened))
        statistics[np.isnan(statistics[:, ERROR])] = np.nan
        return statistics

    def _project(self, centered: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the scores and the reconstruction residuals."""
        scaled = centered * self.factors
        scaled += self.shift
        scores = scaled @ self.matrix
        scaled -= scores @ self.matrix.T
        return scores, scaled

    def compute_contributions(self, centered: FloatArray, statistic: int) -> FloatArray:
        """Return each feature's contribution to the column ``statistic``, shape (n, p).

        For the error and the Mahalanobis distance, this is the reconstruction-based contribution
        (Alcala and Qin, 2009): the reduction from correcting that feature alone. It isolates a
        single faulty feature among correlated ones.
        """
        if statistic == MAHALANOBIS and self.whitener is not None:
            gradients = centered @ self.whitener @ self.whitener.T
            curvature = np.einsum("ij,ij->i", self.whitener, self.whitener)
        else:
            scores, gradients = self._project(centered)
            if statistic == T2:
                terms: FloatArray = (scores / self.variances) @ self.matrix.T
                return terms * (centered * self.factors)
            curvature = (1 - np.einsum("ij,ij->i", self.matrix, self.matrix)).clip(1e-12)
        normalized: FloatArray = gradients / np.sqrt(np.where(curvature, curvature, np.inf))
        return normalized**2

    def impute_row(self, centered: FloatArray, columns: IndexArray) -> None:
        """Overwrite ``columns`` of one row with least-squares predictions from the others."""
        centered[columns] = 0
        if self.whitener is not None:
            centered[columns] = np.linalg.lstsq(
                self.whitener[columns].T, -centered @ self.whitener
            )[0]
            return
        observed = np.delete(centered * self.factors + self.shift, columns)
        scores = np.linalg.lstsq(np.delete(self.matrix, columns, axis=0), observed)[0]
        factors = np.where(self.factors, self.factors, np.inf)[columns]
        centered[columns] = (self.matrix[columns] @ scores - self.shift[columns]) / factors


def _find_varying_columns(model: Decomposition) -> IndexArray:
    return np.flatnonzero((model.state.scatter_state.diagonal > 0) & (model.factors != 0))


def _factor_covariance(model: Decomposition, budget: MemoryBudget) -> CholeskyFactor | None:
    """Return None if the model has no covariance matrix, or too few rows to determine it."""
    state, columns = model.state, _find_varying_columns(model)
    if model.moments is None or not len(columns):
        return None
    if (required_bytes := 8 * 5 * model.n_features**2) > budget.limit:
        raise budget.create_error(
            required_bytes, "Mahalanobis distances need the inverse covariance matrix."
        )
    covariance = symmetrize_lower(state.scatter_state.scatter_lower)[np.ix_(columns, columns)]
    covariance /= state.get_divisor(model.ddof)
    factor = CholeskyFactor.from_matrix(
        covariance, get_rounding_level(len(columns), state.settings.is_single_precision)
    )
    return factor if factor.rank == len(columns) or factor.rank < state.count - 1 else None


def _measure_rounding(model: Decomposition, factor: CholeskyFactor) -> FloatArray:
    rounding_variances = model.state.compute_rounding_variances(model.ddof)
    return factor.measure_rounding(rounding_variances[_find_varying_columns(model)])


def _compute_whitener(model: Decomposition, budget: MemoryBudget) -> FloatArray | None:
    if (factor := _factor_covariance(model, budget)) is None:
        return None
    columns = _find_varying_columns(model)
    # With this floor, rounding error in linearly dependent columns adds less than 0.01 to the
    # squared distance, but a row that violates the dependence is still detected.
    rounding_level = get_rounding_level(len(columns), model.state.settings.is_single_precision)
    floor = 100 * (len(columns) - factor.rank) * rounding_level
    whitener = np.zeros((model.n_features, len(columns)))
    whitener[columns] = factor.compute_whitening_matrix(floor)
    # The same holds for the directions whose variance is the rounding of the input's dtype.
    ratios = _measure_rounding(model, factor)
    rounded = np.flatnonzero(ratios >= 1)
    whitener[:, rounded] /= np.sqrt(100 * len(rounded) * ratios[rounded])
    return whitener


def resolve_alpha(alpha: object, model: Decomposition, row_count: int | None = None) -> float:
    """Validate ``alpha``, or return its default for scoring ``row_count`` rows."""
    if alpha is None:
        return _FAMILYWISE_ERROR_RATE / max(row_count or 0, model.count, _MIN_ROW_COUNT)
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise StreamPCAError(f"alpha must be a probability between 0 and 1, not {alpha!r}.")
    return float(alpha)


def compute_control_limits(
    model: Decomposition, alpha: float, memory: int | None = None
) -> ControlLimits:
    """Compute the three limits, each at a false positive rate of ``alpha / 3``."""
    state, statistic_alpha = model.state, alpha / len(ControlLimits._fields)
    sample_count = float(state.count)
    if half_life := state.settings.half_life:
        sample_count = min(sample_count, 2 * half_life / math.log(2))
    # The formulas are for variances that divide by the total weight.
    ddof_factor = state.get_divisor(model.ddof) / state.weight
    component_count = int(np.count_nonzero(model.is_resolved))
    factor = _factor_covariance(model, MemoryBudget.from_option(memory))
    next_variances, remaining_variance = _compute_dropped_variances(model)
    variance_bound = next_variances[-1] if len(next_variances) else model.variances[-1]
    error = ddof_factor * compute_error_limit(
        next_variances,
        remaining_variance,
        variance_bound,
        component_count,
        len(_find_varying_columns(model)),
        sample_count,
        statistic_alpha,
    )
    if remaining_variance or not (len(next_variances) and next_variances.all()):
        # Part of the discarded variance is known only to within rounding error.
        rounding_level = get_rounding_level(model.n_features, state.settings.is_single_precision)
        error += 30 * rounding_level * model.total_variance
    if (model.variances[~model.is_resolved] > 0).any():
        error += 30 * float(model.rounding_variances.sum())
    rank = int(np.count_nonzero(_measure_rounding(model, factor) < 1)) if factor else 0
    t2 = ddof_factor * compute_hotelling_limit(component_count, sample_count, statistic_alpha)
    squared_distance = ddof_factor * compute_hotelling_limit(rank, sample_count, statistic_alpha)
    return ControlLimits(error, t2, math.sqrt(squared_distance))


def _compute_dropped_variances(model: Decomposition) -> tuple[FloatArray, float]:
    """Return the largest discarded variances, and the sum of the other discarded variances."""
    component_count, max_count = model.n_components, int((~model.masked).sum())
    if model.moments is None or component_count >= max_count:
        next_variances = np.empty(0) if model.next_variances is None else model.next_variances
        return next_variances, max(0.0, model.dropped_variance - float(next_variances.sum()))
    extended = solve_moments(
        model.moments,
        replace(
            model.pca_options, n_components=min(component_count + _NEXT_VARIANCE_COUNT, max_count)
        ),
    )
    return extended.variances[component_count:], extended.dropped_variance
