"""A sliding window of stored segments. Subtracting an expired outlier would destroy the sums."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.batches.devices import RowArray, to_host
from streampca.batches.sparse import is_sparse, to_dense
from streampca.batches.validation import check_values
from streampca.linalg.blocking import get_block_rows
from streampca.options import MissingPolicy
from streampca.stats.merge_tree import MergeTree
from streampca.stats.scatter.block_reducer import BlockReducer
from streampca.stats.scatter.missing_values import merge_with_missing_values
from streampca.stats.scatter.state import ScatterState


class WindowRows(NamedTuple):
    """Rows of a window with their weights. They never change once they have been returned."""

    rows: Array
    weights: FloatArray


@dataclass
class _Segment:
    """Each row is written once, so views of ``start:stop`` can be shared with snapshots."""

    rows: Array
    weights: FloatArray
    start: int = 0
    stop: int = 0
    cached_state: ScatterState | None = None

    def get_rows(self) -> WindowRows:
        return WindowRows(self.rows[self.start : self.stop], self.weights[self.start : self.stop])


class SlidingWindow:
    """Holds exactly the last ``size`` rows. Only the states of changed segments are recomputed."""

    def __init__(
        self,
        feature_count: int,
        size: int,
        *,
        single: bool = False,
        missing: MissingPolicy = "error",
    ) -> None:
        self._feature_count, self._size = feature_count, size
        self._single, self._missing = single, missing
        # A snapshot recomputes two segments and merges the rest. This row count balances the two
        # costs, and keeps the segments' matrices under a quarter of the size of their rows.
        balanced_rows = min(8 * math.isqrt(size), get_block_rows(feature_count))
        self._segment_rows = min(size, max(balanced_rows, 4 * feature_count))
        self._block_rows = min(self._segment_rows, get_block_rows(feature_count))
        self._segments: deque[_Segment] = deque()
        self._row_count = 0

    def add(self, rows: RowArray, weights: FloatArray | None = None) -> None:
        """Append all rows or, if a value is invalid, none."""
        rows = rows if is_sparse(rows) else to_host(rows)
        check_values(rows, allow_nan=self._missing != "error")
        start = max(0, rows.shape[0] - self._size)
        while start < rows.shape[0]:
            segment = self._get_writable_segment(rows)
            row_count = min(rows.shape[0] - start, self._segment_rows - segment.stop)
            source = slice(start, start + row_count)
            target = slice(segment.stop, segment.stop + row_count)
            segment.rows[target] = to_dense(rows[source])
            segment.weights[target] = 1.0 if weights is None else weights[source]
            segment.stop, segment.cached_state = target.stop, None
            self._row_count += row_count
            start += row_count
            self._evict_oldest_rows()

    def _get_writable_segment(self, rows: RowArray) -> _Segment:
        last = self._segments[-1] if self._segments else None
        if last is None or last.stop == self._segment_rows:
            values = np.empty((self._segment_rows, self._feature_count), rows.dtype)
            self._segments.append(last := _Segment(values, np.empty(self._segment_rows)))
        elif last.rows.dtype != rows.dtype:
            values = np.empty_like(last.rows, np.promote_types(last.rows.dtype, rows.dtype))
            values[: last.stop] = last.rows[: last.stop]
            last.rows = values
        return last

    def _evict_oldest_rows(self) -> None:
        while self._row_count > self._size:
            oldest = self._segments[0]
            evicted_count = min(self._row_count - self._size, oldest.stop - oldest.start)
            oldest.start, oldest.cached_state = oldest.start + evicted_count, None
            self._row_count -= evicted_count
            if oldest.start == self._segment_rows:
                self._segments.popleft()

    def get_rows(self) -> tuple[WindowRows, ...]:
        return tuple(segment.get_rows() for segment in self._segments)

    def get_state(self) -> ScatterState:
        tree = MergeTree(merge_with_missing_values)
        for segment in self._segments:
            if segment.cached_state is None:
                segment.cached_state = self._compute_state(*segment.get_rows())
            # The tree may overwrite its values, so it receives a copy.
            tree.push(segment.cached_state.scale_weights(1.0))
        return tree.get_total() or ScatterState.create_zero(self._feature_count)

    def _compute_state(self, rows: Array, weights: FloatArray) -> ScatterState:
        reducer = BlockReducer(
            self._feature_count,
            single=self._single,
            block_rows=self._block_rows,
            missing=self._missing,
        )
        reducer.add(rows, None if (weights == 1).all() else weights)
        return reducer.get_state()
