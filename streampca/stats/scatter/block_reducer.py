"""Reducing batches of any row count to one state, through blocks of an efficient row count."""

from functools import partial
from itertools import pairwise

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.base import Backend
from streampca.backends.cpu.backend import CPU_BACKEND
from streampca.backends.cpu.sparse_kernel import is_sparse_kernel_faster
from streampca.backends.selection import get_array_backend
from streampca.batches.devices import RowArray
from streampca.batches.queue import BatchQueue
from streampca.batches.sparse import SPARSE_BATCH_VALUES, is_sparse
from streampca.batches.validation import check_values, compute_square_bound
from streampca.errors import MAX_ABS_VALUE, InvalidValueError
from streampca.linalg.blocking import CancellationCheck, exceeds_matrix_limit, get_block_rows
from streampca.options import MissingPolicy
from streampca.stats.merge_tree import Merge, MergeTree
from streampca.stats.scatter.dense import ScatterKernel, compute_block_state
from streampca.stats.scatter.missing_values import (
    compute_state_with_missing_values,
    merge_with_missing_values,
)
from streampca.stats.scatter.running_sums import MAX_RUNNING_FEATURES, RunningSums
from streampca.stats.scatter.sparse import compute_sparse_block_state
from streampca.stats.scatter.state import ScatterState, StateFunction


class BlockReducer:
    """Buffers small batches, splits large ones, and merges the blocks' states in a tree.

    With ``half_life``, each row's weight halves whenever that many later rows have arrived.
    ``missing`` is ``"error"``, ``"drop_columns"`` or ``"mean"``; `StreamingReducer` drops rows.
    Dense blocks are sent to ``backend``, or by default are processed on their own device.
    """

    def __init__(
        self,
        feature_count: int,
        *,
        single: bool = False,
        half_life: float | None = None,
        block_rows: int | None = None,
        check_cancelled: CancellationCheck | None = None,
        missing: MissingPolicy = "error",
        diagonal: bool = False,
        backend: Backend | None = None,
    ) -> None:
        self._feature_count, self._half_life = feature_count, half_life
        self._missing, self._diagonal = missing, diagonal
        self._backend, self._check_cancelled = backend, check_cancelled
        self._compute_block_state = partial(
            compute_block_state,
            single=single,
            check_cancelled=check_cancelled,
            diagonal=diagonal,
            backend=backend,
        )
        self._block_rows = block_rows or get_block_rows(feature_count)
        self._merge: Merge[ScatterState] = (
            merge_with_missing_values if half_life is None else partial(merge_with_decay, half_life)
        )
        self._tree = MergeTree(self._merge)
        # Copying a batch to fill a block pays off for wide rows, and seldom for narrow ones.
        is_wide = feature_count > 256 and not diagonal
        self._min_unbuffered_rows = self._block_rows // (2 if is_wide else 8)
        self._buffer_capacity = self._block_rows if diagonal else 2 * self._min_unbuffered_rows
        # Small NumPy batches are copied into one buffer.
        self._buffer: Array = np.empty((0, feature_count))
        self._buffer_weights: FloatArray | None = None
        self._buffered_row_count = 0
        # Small batches of any other type wait here. At most one of the two holds rows.
        self._queue = BatchQueue()
        self._kernel = ScatterKernel(CPU_BACKEND, single, False, check_cancelled)
        self._is_cpu_matrix = not diagonal and backend in (None, CPU_BACKEND)
        self._running_sums = None
        is_plain = self._is_cpu_matrix and missing != "drop_columns" and half_life is None
        if is_plain and feature_count <= MAX_RUNNING_FEATURES:
            self._running_sums = RunningSums(self._kernel, imputes=missing == "mean")

    def set_initial_state(self, state: ScatterState) -> None:
        # The tree never overwrites its first value, so the caller may keep using `state`.
        self._tree.push(state)

    def add_state(self, state: ScatterState) -> None:
        """Accumulate the state of later rows, which may be overwritten."""
        self._flush()
        self._tree.push(state)

    def add(self, rows: RowArray, weights: FloatArray | None = None) -> None:
        """Accumulate all rows or, after any error, none. No reference to ``rows`` is kept."""
        if not (row_count := rows.shape[0]):
            return
        if type(rows) is np.ndarray:
            if row_count < self._min_unbuffered_rows and self._try_buffer_rows(rows, weights):
                return
        # The kernel validates a large batch on a device, which saves a pass over it.
        elif (is_sparse(rows) or BatchQueue.is_small(rows)) and (
            compute_square_bound(rows) * _get_weight_bound(weights) <= MAX_ABS_VALUE**2
        ):
            self._enqueue_rows(rows, weights)
            return
        self._flush()
        self._add_dense_rows(rows, weights)

    def get_state(self) -> ScatterState:
        self._flush()
        for state in self._running_sums.pop_states() if self._running_sums else ():
            self._tree.push(state)
        return self._get_total(self._tree)

    def _add_dense_rows(self, rows: RowArray, weights: FloatArray | None) -> None:
        states = self._running_sums.add(rows, weights) if self._running_sums else None
        for state in [self._reduce_dense_blocks(rows, weights)] if states is None else states:
            self._tree.push(state)

    def _get_total(self, tree: MergeTree[ScatterState]) -> ScatterState:
        return tree.get_total() or ScatterState.create_zero(self._feature_count, 0, self._diagonal)

    def _try_buffer_rows(self, rows: Array, weights: FloatArray | None) -> bool:
        """Copy ``rows`` to the buffer, unless the kernel might reject them and must run now."""
        stop = self._buffered_row_count + len(rows)
        if rows.dtype != self._buffer.dtype or stop > len(self._buffer):
            self._reset_buffer(rows)
        elif self._queue:
            self._flush()
        start = self._buffered_row_count
        stop = start + len(rows)
        buffered = self._buffer[start:stop]
        buffered[...] = rows
        bound = compute_square_bound(buffered)
        if bound != bound and self._missing != "error":
            check_values(buffered, allow_nan=True)
            bound = 1.0
        if weights is not None:
            bound *= _get_weight_bound(weights)
        if not bound <= MAX_ABS_VALUE**2:
            return False
        if weights is not None and self._buffer_weights is None:
            self._buffer_weights = np.ones(self._buffer_capacity)
        if self._buffer_weights is not None:
            self._buffer_weights[start:stop] = 1.0 if weights is None else weights
        self._buffered_row_count = stop
        return True

    def _reset_buffer(self, rows: Array) -> None:
        self._flush()
        if rows.dtype != self._buffer.dtype or not len(self._buffer):
            self._buffer = np.empty((self._buffer_capacity, self._feature_count), rows.dtype)

    def _enqueue_rows(self, rows: RowArray, weights: FloatArray | None) -> None:
        is_small = BatchQueue.is_small(rows)
        if self._buffered_row_count or not (is_small and self._queue.has_room(rows)):
            self._flush()
        if is_small:
            self._queue.append_copy(rows, weights)
        else:
            self._tree.push(self._reduce_finite_rows(rows, weights))

    def _flush(self) -> None:
        if row_count := self._buffered_row_count:
            weights = None if self._buffer_weights is None else self._buffer_weights[:row_count]
            self._add_dense_rows(self._buffer[:row_count], weights)
        if self._queue:
            self._tree.push(self._reduce_finite_rows(*self._queue.concatenate()))
        self._buffered_row_count, self._buffer_weights, self._queue = 0, None, BatchQueue()

    def _reduce_finite_rows(self, rows: RowArray, weights: FloatArray | None) -> ScatterState:
        if not is_sparse_kernel_faster(rows, self._diagonal):
            return self._reduce_dense_blocks(rows, weights)
        compute_state = partial(
            compute_sparse_block_state,
            diagonal=self._diagonal,
            check_cancelled=self._check_cancelled,
        )
        block_count = round(rows.nnz / SPARSE_BATCH_VALUES / 2)
        return self._reduce_blocks(compute_state, rows, weights, block_count)

    def _reduce_dense_blocks(self, rows: RowArray, weights: FloatArray | None) -> ScatterState:
        block_count = self._count_dense_blocks(rows, weights is not None or bool(self._half_life))
        return self._reduce_blocks(self._compute_dense_state, rows, weights, block_count)

    def _count_dense_blocks(self, rows: RowArray, weighted: bool) -> int:
        plan = get_array_backend(rows).plan_block(rows, weighted=weighted, diagonal=self._diagonal)
        # Each block allocates a matrix, which is too expensive if the matrix is very large.
        if not plan.split_rows or (
            exceeds_matrix_limit(self._feature_count) and not (self._diagonal or is_sparse(rows))
        ):
            return 1
        block_rows = self._block_rows
        # Larger blocks need no more memory if they reach the kernel without a copy.
        is_zero_copy = self._missing == "error" and self._backend is None
        if is_zero_copy and block_rows == get_block_rows(self._feature_count):
            block_rows = max(block_rows, plan.preferred_row_count)
        return round(int(rows.shape[0]) / block_rows)

    def _compute_dense_state(self, rows: RowArray, weights: FloatArray | None) -> ScatterState:
        block = rows.toarray() if is_sparse(rows) else rows
        if self._missing == "error":
            return self._compute_block_state(block, weights)
        if self._missing == "mean" and self._is_cpu_matrix:
            sums = RunningSums(self._kernel, imputes=True)
            if sums.add(block, weights) is not None:
                return sums.pop_states()[0]
        return compute_state_with_missing_values(
            self._compute_block_state, block, weights, self._missing, self._diagonal
        )

    def _reduce_blocks(
        self,
        compute_state: StateFunction,
        rows: RowArray,
        weights: FloatArray | None,
        block_count: int,
    ) -> ScatterState:
        row_count, tree = rows.shape[0], MergeTree(self._merge)
        block_count = min(max(1, block_count), row_count)
        boundaries = (row_count * index // block_count for index in range(block_count + 1))
        for start, stop in pairwise(boundaries):
            block_weights = None if weights is None else weights[start:stop]
            if self._half_life is not None:
                with np.errstate(under="ignore"):
                    decay = np.exp2(np.arange(start - stop + 1, 1) / self._half_life)
                block_weights = decay if block_weights is None else decay * block_weights
            try:
                tree.push(
                    compute_state(rows if block_count == 1 else rows[start:stop], block_weights)
                )
            except InvalidValueError as error:
                raise InvalidValueError(start + error.row, error.column, error.value) from None
        return self._get_total(tree)


def _get_weight_bound(weights: FloatArray | None) -> float:
    return 1.0 if weights is None else max(1.0, float(weights.max()))


def merge_with_decay(
    half_life: float, earlier: ScatterState, later: ScatterState, scratch: ScatterState | None
) -> ScatterState:
    """Decay ``earlier`` by the row count of ``later``, and merge. This is still associative."""
    decayed = earlier.scale_weights(2.0 ** (-later.count / half_life))
    return merge_with_missing_values(decayed, later, scratch)
