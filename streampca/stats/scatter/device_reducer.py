"""Accumulating batches on their device, without ever waiting for it."""

import threading
from array import array
from bisect import bisect_right
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from streampca.backends.gpu.backend import DeviceBackend
from streampca.backends.gpu.memory import check_device_memory
from streampca.batches.devices import DeviceArray, get_namespace, to_host
from streampca.batches.queue import BatchQueue
from streampca.errors import MAX_ABS_VALUE, StreamPCAError
from streampca.stats.merge_tree import DEFAULT_FAN_IN, UNBOUNDED_FAN_IN, Merge, MergeTree
from streampca.stats.scatter.block_reducer import merge_with_decay
from streampca.stats.scatter.dense import create_overflow_error
from streampca.stats.scatter.device_block import compute_device_state
from streampca.stats.scatter.missing_values import merge_with_missing_values
from streampca.stats.scatter.state import ScatterState
from streampca.stats.settings import Settings

# Small batches wait until there are this many values, which amortizes a block's O(p²) steps.
_MAX_STAGED_VALUES = 2**26
# All the reducers on a device divide this many staged values between them.
_SHARED_STAGED_VALUES = 2**29
# Beyond this feature count, a reducer holds one matrix instead of a tree of them.
_MAX_TREE_FEATURES = 1024
# The temporary memory of a block grows with its row count, so a longer one is split.
_MAX_BLOCK_ROWS = 2**23
_NO_FAULT = float("inf")

_reducers: dict[DeviceBackend, WeakSet[DeviceReducer]] = {}
_reducers_lock = threading.Lock()


class DeviceResult(NamedTuple):
    """A final state, the number of invalid rows left out of it, and the error for the first."""

    state: ScatterState
    dropped: int
    error: StreamPCAError | None


class _Progress(NamedTuple):
    """The outcome of the rows so far. Every array is on the device."""

    state: ScatterState
    # Includes invalid rows and padding.
    row_count: int
    dropped: DeviceArray
    # Twice the index of the first row that must raise, plus 1 if its weight is what is invalid.
    first_fault: DeviceArray


class DeviceReducer:
    """Reduces batches under ``missing="error"`` or ``"drop"``, and defers errors to `finish`.

    All its work and memory belong to the stream that was current at the first batch. That stream
    is ordered after and before the caller's, whenever they differ.
    """

    def __init__(self, backend: DeviceBackend, feature_count: int, settings: Settings) -> None:
        check_device_memory(backend, feature_count)
        self._backend, self._settings = backend, settings
        self._stream = backend.get_current_stream()
        merge: Merge[ScatterState] = merge_with_missing_values
        if settings.half_life is not None:
            merge = partial(merge_with_decay, settings.half_life)
        self._merge: Merge[_Progress] = partial(_merge_progress, merge)
        fan_in = DEFAULT_FAN_IN if feature_count <= _MAX_TREE_FEATURES else UNBOUNDED_FAN_IN
        self._tree, self._queue = MergeTree(self._merge, fan_in), BatchQueue()
        # For each batch, its index in the caller's sequence and the number of rows before it.
        self._batch_indices, self._row_offsets = array("q"), array("q", [0])
        with _reducers_lock:
            self._peers = _reducers.setdefault(backend, WeakSet())
            self._peers.add(self)

    def add(self, rows: DeviceArray, weights: DeviceArray | None, batch_index: int) -> None:
        """Accumulate all rows or none. ``weights`` are unvalidated float64 on the same device."""
        capacity = min(_MAX_STAGED_VALUES, _SHARED_STAGED_VALUES // len(self._peers))
        is_small = BatchQueue.is_small(rows, capacity)
        can_stage = is_small and self._queue.has_room(rows, capacity)
        if can_stage and self._backend.get_current_stream() == self._stream:
            self._queue.append_copy(rows, weights)
        else:
            with self._backend.switch_stream(self._stream):
                if not can_stage:
                    self._flush()
                if is_small:
                    self._queue.append_copy(rows, weights)
                else:
                    self._tree.push(self._reduce_rows(rows, weights))
        self._batch_indices.append(batch_index)
        self._row_offsets.append(self._row_offsets[-1] + rows.shape[0])

    def finish(self) -> DeviceResult | None:
        """Wait for the device, and copy all but the matrix to the host. None if it has no rows."""
        with self._backend.switch_stream(self._stream):
            self._flush()
            if (total := self._tree.get_total()) is None:
                return None
            state, xp = total.state, get_namespace(total.dropped)
            scalars = xp.stack([state.count, state.weight, total.dropped, total.first_fault])
            count, weight, dropped, first_fault = to_host(scalars).tolist()
            origin, offset = to_host(state.origin), to_host(state.offset)
            state = ScatterState(int(count), weight, origin, offset, state.matrix)
            if not np.isfinite(state.diagonal).all():
                raise create_overflow_error()
        error = None if first_fault == _NO_FAULT else self._describe_fault(int(first_fault))
        return DeviceResult(state, int(dropped), error)

    def _flush(self) -> None:
        if self._queue:
            self._tree.push(self._reduce_rows(*self._queue.concatenate()))
            self._queue = BatchQueue()

    def _reduce_rows(self, rows: DeviceArray, weights: DeviceArray | None) -> _Progress:
        tree = MergeTree(self._merge)
        for start in range(0, len(rows), _MAX_BLOCK_ROWS):
            block = slice(start, start + _MAX_BLOCK_ROWS)
            tree.push(self._reduce_block(rows[block], None if weights is None else weights[block]))
        total = tree.get_total()
        assert total is not None
        return total

    def _reduce_block(self, block: DeviceArray, weights: DeviceArray | None) -> _Progress:
        xp, settings = get_namespace(block), self._settings
        is_included = self._backend.find_valid_rows(block)
        is_invalid = ~is_included
        if weights is None:
            weights = xp.ones(len(block), dtype=xp.float64, device=block.device)
            has_bad_weight = xp.zeros_like(is_included)
        else:
            has_bad_weight = ~((weights >= 0) & (weights <= MAX_ABS_VALUE))
            is_row = weights != 0 if settings.sample_dims else True
            is_invalid = (is_invalid | has_bad_weight) & is_row
            is_included = ~is_invalid & is_row
        if settings.half_life is not None:
            counts = xp.cumulative_sum(xp.astype(is_included, xp.float64))
            weights = weights * 2.0 ** ((counts - counts[-1]) / settings.half_life)
        state = compute_device_state(
            self._backend, block, weights, is_included, settings.is_single_precision
        )
        codes = xp.arange(0, 2 * len(block), 2, dtype=xp.float64, device=block.device)
        is_fault = is_invalid if settings.missing == "error" else has_bad_weight
        first_fault = xp.min(xp.where(is_fault, codes + has_bad_weight, _NO_FAULT))
        return _Progress(state, len(block), xp.sum(is_invalid, dtype=xp.float64), first_fault)

    def _describe_fault(self, code: int) -> StreamPCAError:
        row, is_weight = divmod(code, 2)
        position = bisect_right(self._row_offsets, row) - 1
        if is_weight:
            fault, remedy = f"a weight that is not between 0 and {MAX_ABS_VALUE:g}", ""
        else:
            fault = "NaN, infinity or a value out of range"
            remedy = ' Pass missing="drop" to leave out such rows without this error.'
        return StreamPCAError(
            f"Batch {self._batch_indices[position]} (counting calls to update from 0) has {fault} "
            f"at row {row - self._row_offsets[position]}. Every such row was left out and counted "
            f"in dropped. All other rows were accumulated, and the next read returns them.{remedy}"
        )


def _merge_progress(
    merge: Merge[ScatterState], earlier: _Progress, later: _Progress, scratch: _Progress | None
) -> _Progress:
    xp = get_namespace(earlier.dropped)
    return _Progress(
        merge(earlier.state, later.state, scratch.state if scratch else None),
        earlier.row_count + later.row_count,
        earlier.dropped + later.dropped,
        xp.minimum(earlier.first_fault, later.first_fault + 2 * earlier.row_count),
    )
