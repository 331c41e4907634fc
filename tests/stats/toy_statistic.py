"""A minimal `Statistic`, as a user would write one."""

from dataclasses import dataclass

import numpy as np

from streampca.batches.sparse import to_dense
from streampca.stats.statistic import SerializedState, StateBytes, Statistic


@dataclass(frozen=True)
class RangeStatistic(Statistic):
    """The state has shape (2, p): each column's minimum and maximum, ignoring NaN and weights."""

    def create_state(self, feature_count):
        return np.full((2, feature_count), np.nan)

    def update_state(self, state, batches, context):
        for batch in batches:
            if len(rows := to_dense(batch.values)):
                added = np.array([np.fmin.reduce(rows), np.fmax.reduce(rows)])
                state = self.merge_states(state, added, None)
        return state

    def merge_states(self, left, right, scratch, /):
        return np.array([np.fmin(left[0], right[0]), np.fmax(left[1], right[1])])

    def estimate_bytes(self, shape, block_rows):
        state_bytes = 16 * shape.feature_count
        dense_bytes = shape.max_batch_rows * shape.feature_count * shape.itemsize
        return StateBytes(state_bytes, 4 * state_bytes + dense_bytes * (shape.density < 1))

    def serialize_state(self, state):
        return SerializedState({"range": state})

    def deserialize_state(self, serialized):
        return serialized.arrays["range"]
