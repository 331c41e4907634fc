"""The state of one block of CSR rows."""

import numpy as np

from streampca.array_types import FloatArray
from streampca.backends.selection import get_array_backend
from streampca.batches.sparse import CsrArray, find_dense_columns
from streampca.linalg.blocking import CancellationCheck
from streampca.stats.scatter.dense import ScatterKernel, compute_block_state, create_corrected_state
from streampca.stats.scatter.state import ScatterState
from streampca.stats.underflow import record_underflow


def compute_sparse_block_state(
    rows: CsrArray,
    weights: FloatArray | None,
    diagonal: bool,
    check_cancelled: CancellationCheck | None = None,
) -> ScatterState:
    """Compute the state of finite rows. Only mostly dense columns are centered beforehand."""
    row_count, feature_count = rows.shape
    if (weight := float(row_count if weights is None else weights.sum())) == 0:
        return ScatterState.create_zero(feature_count, row_count, diagonal)
    center = np.zeros(feature_count)
    if len(columns := find_dense_columns(rows, weights)):
        values = rows[:, columns].toarray()
        center[columns] = compute_block_state(values, weights, diagonal=True).origin
        del values
    kernel = ScatterKernel(get_array_backend(rows), False, diagonal, check_cancelled)
    scatter_lower, residual_sum = kernel.compute_sums(rows, center, weights)
    state = create_corrected_state(row_count, weight, center, residual_sum / weight, scatter_lower)
    record_underflow(state.matrix, state.origin, rows)
    return state
