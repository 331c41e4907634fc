"""The state of the scatter statistic, and the formula that merges two states."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca.array_types import BoolArray, FloatArray, IndexArray
from streampca.backends.gpu.panels import add_product
from streampca.batches.devices import (
    DeviceArray,
    RowArray,
    copy_to_same_memory,
    get_namespace,
    is_on_device,
    synchronize,
    to_host,
)
from streampca.linalg.blas import add_products, symmetrize_lower
from streampca.linalg.buffers import allocate_aligned
from streampca.options import MissingPolicy
from streampca.stats.underflow import record_underflow

# Computes the state of a block of rows with optional weights.
type StateFunction = Callable[[RowArray, FloatArray | None], ScatterState]


@dataclass(frozen=True, eq=False, repr=False)
class MissingValueState:
    """What a state must record about its missing values in order to merge exactly.

    ``masked`` columns are excluded, and hold zeros. ``first_row`` is a source label and the index
    of a row in which they are NaN. The missing values of the ``imputed`` columns are filled with
    the state's own mean. ``observed_weight`` is the weight of those columns' observed values.
    ``indicator_scatter`` is the scatter of their missing-value indicators against every column,
    followed by their scatter against each other.
    """

    policy: MissingPolicy
    masked: BoolArray
    first_row: tuple[str, int] = ("", 0)
    imputed: IndexArray = field(default_factory=lambda: np.empty(0, np.intp))
    observed_weight: FloatArray = field(default_factory=lambda: np.empty(0))
    indicator_scatter: FloatArray = field(default_factory=lambda: np.empty((0, 0)))

    def take(self, columns: IndexArray) -> MissingValueState:
        imputed = np.flatnonzero(np.isin(columns, self.imputed))
        indicators = self.imputed.searchsorted(columns[imputed])
        scatter = self.indicator_scatter
        if scatter.size:
            scatter = scatter[np.ix_(indicators, np.r_[columns, len(self.masked) + indicators])]
        return MissingValueState(
            self.policy,
            self.masked[columns],
            self.first_row,
            imputed,
            self.observed_weight[indicators],
            scatter,
        )


@dataclass(frozen=True, eq=False, repr=False)
class ScatterState:
    """Row count, total weight, mean and scatter matrix of some rows.

    The mean is ``origin + offset``. A single float64 would round it relative to its magnitude,
    and every merge would carry that error into the scatter matrix.
    ``matrix`` stays on the device that computed it, and only its lower triangle is defined. For
    data with too many features for a matrix, it is 1-D and holds only the diagonal.

    Inside a `DeviceReducer`, the counts and the mean are device arrays too.
    """

    count: int
    weight: float
    origin: FloatArray
    offset: FloatArray
    matrix: DeviceArray
    missing_values: MissingValueState | None = None

    @staticmethod
    def create_zero(feature_count: int, count: int = 0, diagonal: bool = False) -> ScatterState:
        scatter_lower = np.zeros(feature_count if diagonal else (feature_count, feature_count))
        return ScatterState(
            count, 0.0, np.zeros(feature_count), np.zeros(feature_count), scatter_lower
        )

    @cached_property
    def scatter_lower(self) -> FloatArray:
        """``matrix`` on the host."""
        return to_host(self.matrix)

    @property
    def feature_count(self) -> int:
        return len(self.origin)

    @property
    def is_diagonal(self) -> bool:
        return bool(self.matrix.ndim == 1)

    @property
    def diagonal(self) -> FloatArray:
        return to_host(get_diagonal(self.matrix))

    @property
    def masked(self) -> BoolArray:
        return (
            np.zeros(self.feature_count, bool)
            if self.missing_values is None
            else self.missing_values.masked
        )

    def to_host(self) -> ScatterState:
        return replace(self, matrix=self.scatter_lower) if is_on_device(self.matrix) else self

    def to_diagonal(self) -> ScatterState:
        missing = self.missing_values
        missing = missing and replace(missing, indicator_scatter=np.empty((0, 0)))
        return replace(self, matrix=self.diagonal.copy(), missing_values=missing)

    def take(self, columns: IndexArray) -> ScatterState:
        """Return the state of ``columns``, in that order."""
        if self.is_diagonal:
            scatter_lower = self.scatter_lower[columns]
        else:
            scatter_lower = symmetrize_lower(self.scatter_lower)[np.ix_(columns, columns)]
        origin, offset = self.origin[columns], self.offset[columns]
        missing_values = self.missing_values and self.missing_values.take(columns)
        return ScatterState(self.count, self.weight, origin, offset, scatter_lower, missing_values)

    def embed(self, columns: IndexArray, feature_count: int) -> ScatterState:
        """Return a wider state with this one at the ascending indices ``columns``, and zeros."""
        padded = ScatterState.create_zero(feature_count, self.count, self.is_diagonal)
        padded.origin[columns], padded.offset[columns] = self.origin, self.offset
        index = columns if self.is_diagonal else np.ix_(columns, columns)
        padded.scatter_lower[index] = self.scatter_lower
        return replace(padded, weight=self.weight)

    def scale_weights(self, factor: float) -> ScatterState:
        """Return a copy with every row's weight multiplied by ``factor``."""
        if missing_values := self.missing_values:
            missing_values = replace(
                missing_values,
                observed_weight=missing_values.observed_weight * factor,
                indicator_scatter=missing_values.indicator_scatter * factor,
            )
        return replace(
            self,
            weight=self.weight * factor,
            matrix=self.matrix * factor,
            missing_values=missing_values,
        )

    def with_missing_policy(self, missing: MissingPolicy) -> ScatterState:
        """Change the policy of a state whose NaN fill entire columns, which every policy masks."""
        return replace(
            self,
            missing_values=self.missing_values and replace(self.missing_values, policy=missing),
        )

    def __sizeof__(self) -> int:
        # Dask uses this size to schedule and spill results.
        indicator_bytes = self.missing_values.indicator_scatter.nbytes if self.missing_values else 0
        return int(self.matrix.nbytes) + 2 * self.origin.nbytes + indicator_bytes

    def __getstate__(self) -> dict[str, Any]:
        # The process that unpickles a state may have no such device.
        host_state = self.to_host()
        return {each.name: getattr(host_state, each.name) for each in fields(self)}


def get_diagonal(matrix: DeviceArray) -> DeviceArray:
    return matrix if matrix.ndim == 1 else matrix.diagonal()


def clear_columns(matrix: DeviceArray, columns: DeviceArray) -> None:
    """Zero the rows and columns of a finite ``matrix`` that the mask ``columns`` selects."""
    if not is_on_device(matrix):
        matrix[columns] = matrix[..., columns] = 0
        return
    is_kept = ~copy_to_same_memory(columns, matrix)
    matrix *= is_kept
    matrix *= is_kept if matrix.ndim == 1 else is_kept[:, None]


def add_outer_product(matrix: DeviceArray, vector: DeviceArray, factor: Any) -> None:
    """Add ``factor`` times the outer square of ``vector`` to the lower triangle of ``matrix``."""
    if not is_on_device(matrix):
        add_products(matrix, vector[np.newaxis], factor)
        return
    vector = copy_to_same_memory(vector, matrix)
    if matrix.ndim == 1:
        matrix += vector * vector * factor
    else:
        add_product(matrix, (vector * factor)[:, None], vector[None])


def merge_scatter_states(
    left: ScatterState, right: ScatterState, out: DeviceArray | None = None
) -> ScatterState:
    """Combine the states of two disjoint row sets (Chan, Golub and LeVeque, 1979).

    S = Sa + Sb + δδᵀ·WaWb/(Wa + Wb), where δ is the difference of the means. ``out``, if given, is
    the matrix of either operand, and may be overwritten. Nothing here branches on a value, so
    states that are wholly on a device merge without waiting for it.
    """
    is_left_heavier = left.weight >= right.weight
    heavy_weight, light_weight = _swap_unless(is_left_heavier, left.weight, right.weight)
    heavy_origin, light_origin = _swap_unless(is_left_heavier, left.origin, right.origin)
    heavy_offset, light_offset = _swap_unless(is_left_heavier, left.offset, right.offset)
    weight = left.weight + right.weight
    delta = (light_origin - heavy_origin) + (light_offset - heavy_offset)
    fraction = light_weight / (weight + (weight == 0))
    matrix = _add_matrices(left.matrix, right.matrix, out)
    add_outer_product(matrix, delta, heavy_weight * fraction)
    mean = split_mean(heavy_origin, heavy_offset + delta * fraction)
    if not is_on_device(delta):
        if light_weight:
            record_underflow(matrix, mean[0], delta[np.newaxis])
        # A state with its mean on the host is final: any thread and stream may use it next.
        synchronize(matrix)
    return ScatterState(left.count + right.count, weight, *mean, matrix)


def _swap_unless(condition: Any, first: Any, second: Any) -> tuple[Any, Any]:
    if not is_on_device(condition):
        return (first, second) if condition else (second, first)
    xp = get_namespace(condition)
    return xp.where(condition, first, second), xp.where(condition, second, first)


def _add_matrices(left: DeviceArray, right: DeviceArray, out: DeviceArray | None) -> DeviceArray:
    """The sum is on a device if either operand is."""
    if not (is_on_device(left) or is_on_device(right)):
        out = out if isinstance(out, np.ndarray) else allocate_aligned(left.shape, np.float64)
        return np.add(left, right, out=out)
    if (out is right and is_on_device(right)) or not is_on_device(left):
        left, right = right, left
    right = copy_to_same_memory(right, left)
    if out is not left:
        return left + right
    left += right
    return left


def split_mean(origin: FloatArray, offset: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the rounded sum and its rounding error (Knuth's two-sum)."""
    total = origin + offset
    rounded_offset = total - origin
    return total, (origin - (total - rounded_offset)) + (offset - rounded_offset)
