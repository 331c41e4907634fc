"""The mean and scatter matrix as a `Statistic`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from streampca.backends.gpu.backend import estimate_kernel_bytes
from streampca.backends.gpu.memory import check_device_memory
from streampca.backends.selection import select_backend
from streampca.linalg.blocking import (
    DEVICE_TILE_VALUES,
    exceeds_matrix_limit,
    get_batch_rows,
    get_block_rows,
    get_tile_rows,
)
from streampca.stats.merge_tree import DEFAULT_FAN_IN, UNBOUNDED_FAN_IN, count_tree_levels
from streampca.stats.scatter.missing_values import merge_with_missing_values
from streampca.stats.scatter.running_sums import MAX_RUNNING_FEATURES
from streampca.stats.scatter.state import MissingValueState, ScatterState
from streampca.stats.scatter.streaming_reducer import StreamingReducer
from streampca.stats.settings import Settings
from streampca.stats.statistic import (
    InputShape,
    PassCost,
    SerializedState,
    StateBytes,
    Statistic,
    UpdateContext,
    WeightedRows,
)

# Stands for the row count of an input whose size is unknown.
_UNKNOWN_ROWS = 2**40
# About how many cores one GPU equals in a matrix product. It only sizes partitions.
_GPU_SPEEDUP = 100


@dataclass(frozen=True)
class ScatterStatistic(Statistic[ScatterState]):
    """``is_diagonal`` keeps only each column's sum of squares. ``device`` is the option's value."""

    settings: Settings
    is_diagonal: bool = False
    device: object = None

    def create_state(self, feature_count: int) -> ScatterState:
        shape = (feature_count,) * (1 if self.is_diagonal else 2)
        # A broadcast view, because the plan budgets no matrix for the empty state.
        zeros = np.broadcast_to(np.float64(0), shape)
        return ScatterState(0, 0.0, np.zeros(feature_count), np.zeros(feature_count), zeros)

    def update_state(
        self, state: ScatterState, batches: Iterable[WeightedRows], context: UpdateContext
    ) -> ScatterState:
        # Selected here, because on a cluster only the workers may have the device.
        backend = None if self.device is None else select_backend(self.device)
        if not self.is_diagonal:
            check_device_memory(backend, state.feature_count)
        reducer = StreamingReducer(
            state.feature_count,
            self.settings,
            context.block_rows,
            context.check_cancelled,
            self.is_diagonal,
            backend,
        )
        for batch in batches:
            reducer.add(*batch)
            del batch
        added = reducer.get_state()
        if not (state.count or state.missing_values):
            return added
        return self.merge_states(state, added, added)

    def merge_states(
        self, left: ScatterState, right: ScatterState, scratch: ScatterState | None, /
    ) -> ScatterState:
        return merge_with_missing_values(left, right, scratch)

    def estimate_cost(self, shape: InputShape) -> PassCost:
        feature_count, density = shape.feature_count, shape.density
        if self.is_diagonal:
            block_rows = max(8, 2**22 // feature_count)
            return PassCost(100.0 * feature_count * density, block_rows=block_rows)
        block_rows = get_block_rows(feature_count)
        if density == 1 and self._reads_blocks_in_place():
            block_rows = max(block_rows, get_batch_rows(feature_count, shape.itemsize))
        flops_per_row = float(feature_count) ** 2 * min(1.0, 40 * density**2)
        if self._uses_gpu(shape):
            block_rows = max(block_rows, DEVICE_TILE_VALUES // feature_count)
            flops_per_row /= _GPU_SPEEDUP
        return PassCost(
            flops_per_row,
            self._get_single_block_rows(shape) or np.inf,
            block_rows,
            UNBOUNDED_FAN_IN if exceeds_matrix_limit(feature_count) else DEFAULT_FAN_IN,
        )

    def _reads_blocks_in_place(self) -> bool:
        settings = self.settings
        return settings.missing == "error" and not (
            settings.preprocess or settings.is_order_dependent
        )

    def _uses_gpu(self, shape: InputShape) -> bool:
        if self.device is None:
            return shape.is_on_gpu
        return str(getattr(self.device, "device_name", self.device)).startswith("cuda")

    def _get_single_block_rows(self, shape: InputShape) -> int | None:
        """For very large matrices, a partition size that needs no matrix besides its result."""
        is_dense_matrix = not (self.is_diagonal or self._uses_gpu(shape)) and shape.density == 1
        if exceeds_matrix_limit(shape.feature_count) and is_dense_matrix and not shape.is_stream:
            return get_block_rows(shape.feature_count) // 2
        return None

    def estimate_bytes(self, shape: InputShape, block_rows: int) -> StateBytes:
        settings, feature_count, itemsize = self.settings, shape.feature_count, shape.itemsize
        row_count = _UNKNOWN_ROWS if shape.row_count is None else shape.row_count
        is_imputing = settings.missing == "mean"
        # At worst, imputation adds an indicator column for each column.
        matrix_bytes = 64 * feature_count if self.is_diagonal else 8 * feature_count**2
        matrix_bytes *= 4 if is_imputing else 1

        single_block_rows = self._get_single_block_rows(shape)
        partition_rows = (single_block_rows or _UNKNOWN_ROWS) + shape.max_batch_rows
        block_values = min(block_rows, row_count, partition_rows) * feature_count
        # The block, and the copies of it that the missing-value policy makes.
        buffers = block_values * itemsize
        if is_imputing:
            buffers += 64 * block_values
        elif settings.missing == "drop_columns":
            buffers += 2 * block_values * itemsize
        tile_columns = min(feature_count, 2**10) if self.is_diagonal else feature_count
        buffers += 28 * min(get_tile_rows(feature_count), block_rows, row_count) * tile_columns
        if settings.weights is not None:
            buffers += 32 * min(row_count, block_rows + shape.max_batch_rows)
        # The matrix of the current block and the partial merges, besides the result.
        if single_block_rows and block_rows > partition_rows:
            matrix_count = 0.5 if settings.is_single_precision else 0.0
        else:
            matrix_count = 2.5 if row_count > block_rows * DEFAULT_FAN_IN else 1.5
        # The running sums, and the compiled kernel's triangle.
        matrix_count += (feature_count <= MAX_RUNNING_FEATURES) + 0.5 * (feature_count <= 4096)
        buffers += int(matrix_count * matrix_bytes)

        window_bytes = (settings.window or 0) * (feature_count * itemsize + 8) * 5 // 4
        level_count = count_tree_levels(
            1 if single_block_rows else row_count // (4 * block_rows) + 1
        )
        driver_matrices = min(level_count, 3) * matrix_bytes
        device = None
        if self._uses_gpu(shape):
            # A block is up to twice its nominal size, and each has a matrix of its own.
            block_bytes = 0 if shape.is_on_gpu else 2 * block_values * itemsize
            kernel_bytes = estimate_kernel_bytes(feature_count, row_count, self.is_diagonal)
            device_buffers = block_bytes + kernel_bytes + int(matrix_count * matrix_bytes)
            device = StateBytes(matrix_bytes, device_buffers, driver_matrices)
        return StateBytes(matrix_bytes, buffers, window_bytes + driver_matrices, device)

    def serialize_state(self, state: ScatterState) -> SerializedState:
        """The keys are those of the state file, which packs the triangle of ``scatter_lower``."""
        matrix_key = "scatter_diagonal" if state.is_diagonal else "scatter_lower"
        arrays = {
            "mean": state.origin,
            "mean_remainder": state.offset,
            matrix_key: state.scatter_lower,
        }
        metadata = {"count": state.count, "weight": state.weight, "gaps": None}
        if (missing := state.missing_values) is None:
            return SerializedState(arrays, metadata)
        missing_arrays = {
            "gaps_masked": missing.masked,
            "gaps_imputed": missing.imputed,
            "gaps_present": missing.observed_weight,
            "gaps_products": missing.indicator_scatter,
        }
        missing_metadata = {"gaps": {"missing": missing.policy, "first_row": missing.first_row}}
        return SerializedState(arrays | missing_arrays, metadata | missing_metadata)

    def deserialize_state(self, serialized: SerializedState) -> ScatterState:
        arrays, metadata = serialized
        missing = None
        if saved := metadata["gaps"]:
            label, row = saved["first_row"]
            missing = MissingValueState(
                saved["missing"],
                arrays["gaps_masked"],
                (label, row),
                arrays["gaps_imputed"],
                arrays["gaps_present"],
                arrays["gaps_products"],
            )
        matrix = arrays["scatter_diagonal" if "scatter_diagonal" in arrays else "scatter_lower"]
        mean = arrays["mean"], arrays["mean_remainder"]
        return ScatterState(metadata["count"], metadata["weight"], *mean, matrix, missing)
