"""Continuing `Moments` with more rows."""

from dataclasses import replace

import numpy as np

from streampca.linalg.blocking import CancellationCheck
from streampca.stats.moments import Moments
from streampca.stats.scatter.block_reducer import BlockReducer
from streampca.stats.scatter.streaming_reducer import StreamingReducer
from streampca.stats.scatter.window import SlidingWindow


class MomentsReducer(StreamingReducer):
    """A `StreamingReducer` that starts from `Moments` and produces them."""

    @staticmethod
    def from_moments(
        moments: Moments, check_cancelled: CancellationCheck | None = None
    ) -> MomentsReducer:
        """Create a reducer that continues from ``moments``, which is not modified."""
        reducer = MomentsReducer(moments.n_features, moments.settings, None, check_cancelled)
        if moments.count or moments.scatter_state.missing_values:
            reducer._restore_moments(moments)
        return reducer

    def _restore_moments(self, moments: Moments) -> None:
        state = moments.scatter_state
        if self._is_row_wise and state.missing_values:
            self._masked = np.flatnonzero(state.masked)
            self._first_row = state.missing_values.first_row
            state = state.with_missing_policy("drop_columns")
        self._reducer = self._create_reducer(self._masked)
        if isinstance(self._reducer, BlockReducer):
            self._reducer.set_initial_state(state)
        for rows, weights in moments.window_rows:
            self._reducer.add(rows, weights)

    def to_moments(self, moments: Moments) -> Moments:
        """Return ``moments`` with this reducer's state, and with ``dropped`` added to its own."""
        reducer = self._reducer
        return replace(
            moments,
            scatter_state=self.get_state(),
            window_rows=reducer.get_rows() if isinstance(reducer, SlidingWindow) else (),
            dropped=moments.dropped + self.dropped,
            segments=(),
        )
