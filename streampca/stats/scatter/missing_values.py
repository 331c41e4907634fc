"""The state of a block with NaN, and the merge that reconciles two states' missing values.

No partition can know that a column is missing in every row. Each one masks the columns that are
missing in all of its own rows, and the merge decides.
"""

from dataclasses import replace

import numpy as np

from streampca.array_types import FloatArray
from streampca.batches.devices import RowArray, synchronize, to_host
from streampca.batches.validation import check_values, find_nan_columns
from streampca.errors import InvalidValueError
from streampca.options import MissingPolicy
from streampca.stats.scatter.imputation import compute_imputed_state, merge_imputed_states
from streampca.stats.scatter.state import (
    MissingValueState,
    ScatterState,
    StateFunction,
    clear_columns,
    merge_scatter_states,
)


def compute_state_with_missing_values(
    compute_state: StateFunction,
    block: RowArray,
    weights: FloatArray | None,
    missing: MissingPolicy,
    diagonal: bool,
) -> ScatterState:
    """Impute a dense block's NaN under ``"mean"``; otherwise mask each column that has one."""
    if (has_nan := find_nan_columns(block)) is None:
        return compute_state(block, weights)
    block = to_host(block)
    check_values(block, allow_nan=True)
    if missing == "mean":
        return compute_imputed_state(
            lambda *rows: compute_state(*rows).to_host(), block, weights, has_nan, diagonal
        )
    row_count, feature_count = block.shape
    if len(complete := np.flatnonzero(~has_nan)):
        state = compute_state(block.take(complete, axis=1), weights).embed(complete, feature_count)
    else:
        weight = float(row_count if weights is None else weights.sum())
        state = replace(ScatterState.create_zero(feature_count, row_count, diagonal), weight=weight)
    return replace(state, missing_values=MissingValueState(missing, has_nan))


def merge_with_missing_values(
    left: ScatterState, right: ScatterState, scratch: ScatterState | None = None
) -> ScatterState:
    """Like `merge_scatter_states`, for states that may have missing values.

    ``scratch`` is an operand whose matrix may be overwritten. Under ``"drop"`` the count can
    decrease. Under ``"error"``, a column that only one state masks raises `InvalidValueError`.
    """
    out = scratch and scratch.matrix
    # A result from a cluster may be read-only.
    if isinstance(out, np.ndarray) and not out.flags.carray:
        out = None
    if (missing_values := left.missing_values or right.missing_values) is None:
        return merge_scatter_states(left, right, out)
    if not all(state.count or state.missing_values for state in (left, right)):
        return replace(merge_scatter_states(left, right, out), missing_values=missing_values)
    if missing_values.policy == "mean":
        return merge_imputed_states(left.to_host(), right.to_host())
    if missing_values.policy == "drop_columns":
        masked, total = left.masked | right.masked, merge_scatter_states(left, right, out)
        clear_columns(total.matrix, masked)
        synchronize(total.matrix)
        origin, offset = (np.where(masked, 0.0, part) for part in (total.origin, total.offset))
        missing_values = replace(missing_values, masked=masked)
        return replace(total, origin=origin, offset=offset, missing_values=missing_values)
    masked, states = left.masked & right.masked, [left, right]
    for index, state in enumerate(states):
        if state.missing_values and (unmasked := state.masked & ~masked).any():
            if missing_values.policy == "error":
                label, row = state.missing_values.first_row
                raise InvalidValueError(row, int(unmasked.argmax()), np.nan, label)
            # Every row of this state is missing a value that the other state's rows have.
            states[index] = ScatterState.create_zero(state.feature_count, 0, state.is_diagonal)
    total = merge_scatter_states(states[0], states[1], out)
    return replace(total, missing_values=replace(missing_values, masked=masked))
