"""Accumulating rows under a state's settings: its missing-value policy, window or decay."""

from dataclasses import replace

import numpy as np

from streampca.array_types import FloatArray, IndexArray
from streampca.backends.base import Backend
from streampca.batches.devices import RowArray
from streampca.batches.validation import check_values, count_nans, locate_nan
from streampca.errors import InvalidValueError
from streampca.linalg.blocking import CancellationCheck
from streampca.options import MissingPolicy
from streampca.stats.scatter.block_reducer import BlockReducer
from streampca.stats.scatter.state import MissingValueState, ScatterState
from streampca.stats.scatter.window import SlidingWindow
from streampca.stats.settings import Settings


class StreamingReducer:
    """Applies the row-wise policies ``"error"`` and ``"drop"`` before a reducer sees the rows.

    Under those policies, the columns that have had no value so far are masked. ``dropped`` counts
    the rows that were dropped.
    """

    def __init__(
        self,
        feature_count: int,
        settings: Settings,
        block_rows: int | None = None,
        check_cancelled: CancellationCheck | None = None,
        diagonal: bool = False,
        backend: Backend | None = None,
    ) -> None:
        self._feature_count, self._settings, self._diagonal = feature_count, settings, diagonal
        self._block_rows, self._check_cancelled = block_rows, check_cancelled
        self._backend = backend
        self._is_row_wise = settings.missing in ("error", "drop")
        self._reducer: BlockReducer | SlidingWindow | None = None
        self._masked: IndexArray = np.empty(0, np.intp)
        self._first_row = "", 0
        self.dropped = 0

    def _create_reducer(self, masked: IndexArray) -> BlockReducer | SlidingWindow:
        settings, single = self._settings, self._settings.is_single_precision
        missing: MissingPolicy = settings.missing
        if self._is_row_wise:
            missing = "drop_columns" if len(masked) else "error"
        if settings.window is not None:
            return SlidingWindow(
                self._feature_count, settings.window, single=single, missing=missing
            )
        return BlockReducer(
            self._feature_count,
            single=single,
            half_life=settings.half_life,
            block_rows=self._block_rows,
            check_cancelled=self._check_cancelled,
            missing=missing,
            diagonal=self._diagonal,
            backend=self._backend,
        )

    def add(
        self, rows: RowArray, weights: FloatArray | None, first_row: tuple[str, int] = ("", 0)
    ) -> None:
        """Accumulate all rows or none. ``first_row`` is their source's label and first index."""
        reducer, drops_rows = self._reducer, self._settings.missing == "drop"
        if reducer is not None and not (len(self._masked) or drops_rows):
            reducer.add(rows, weights)
        elif self._is_row_wise and rows.shape[0]:
            self._add_complete_rows(rows, weights, first_row, drops_rows)
        elif rows.shape[0]:
            reducer = self._create_reducer(self._masked)
            reducer.add(rows, weights)
            self._reducer = reducer

    @property
    def accepts_states(self) -> bool:
        """Whether rows can be reduced elsewhere, because no column is masked or may become so."""
        may_mask = len(self._masked) or (self._settings.mask and self._reducer is None)
        return self._is_row_wise and self._settings.window is None and not may_mask

    def add_state(self, state: ScatterState, dropped: int) -> None:
        """Accumulate the state of later rows, if `accepts_states`. It may be overwritten."""
        reducer = self._reducer or self._create_reducer(self._masked)
        assert isinstance(reducer, BlockReducer)
        reducer.add_state(state)
        self._reducer, self.dropped = reducer, self.dropped + dropped

    def _add_complete_rows(
        self,
        rows: RowArray,
        weights: FloatArray | None,
        first_row: tuple[str, int],
        drops_rows: bool,
    ) -> None:
        """Update the mask, then drop or reject the rows that have NaN outside it."""
        reducer, masked, dropped = self._reducer, self._masked, 0
        nan_counts = count_nans(rows)
        if reducer is None:
            masked = np.arange(self._feature_count if self._settings.mask else 0)
        still_masked = (
            np.zeros(len(masked), bool)
            if nan_counts is None
            else nan_counts.all_nan_columns[masked]
        )
        if reducer is not None and not still_masked.all():
            if not drops_rows:
                label, row = self._first_row
                raise InvalidValueError(row, int(masked[still_masked.argmin()]), np.nan, label)
            # Every earlier row is missing a value in a column that is no longer masked.
            dropped, reducer = reducer.get_state().count, None
        masked, kept = masked[still_masked], None
        if nan_counts is not None and (incomplete := nan_counts.per_row > len(masked)).any():
            if not drops_rows:
                raise locate_nan(rows, int(incomplete.argmax()), masked)
            check_values(rows, allow_nan=True)
            kept = np.flatnonzero(~incomplete)
            dropped += rows.shape[0] - len(kept)
            rows, weights = rows[kept], None if weights is None else weights[kept]
        reducer = reducer or self._create_reducer(masked)
        try:
            reducer.add(rows, weights)
        except InvalidValueError as error:
            row = error.row if kept is None else int(kept[error.row])
            raise InvalidValueError(row, error.column, error.value) from None
        if self._reducer is None:
            self._first_row = first_row
        self._reducer, self._masked, self.dropped = reducer, masked, self.dropped + dropped

    def get_state(self) -> ScatterState:
        if self._reducer is None:
            return ScatterState.create_zero(self._feature_count, 0, self._diagonal)
        state = self._reducer.get_state()
        if not self._is_row_wise:
            return state
        # A state whose rows were all dropped must still record which columns have values.
        if len(self._masked) or not state.count:
            masked = np.isin(np.arange(self._feature_count), self._masked)
            missing_values = MissingValueState(self._settings.missing, masked, self._first_row)
            return replace(state, missing_values=missing_values)
        return replace(state, missing_values=None) if state.missing_values else state
