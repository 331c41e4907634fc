"""Imputing each column's overall mean, in one pass.

Missing values are filled with the mean so far, and the moments are computed together with
indicator columns for the missing values. Changing a fill value adds a multiple of an indicator to
its column, which is an exact linear update of the moments.
"""

from dataclasses import replace

import numpy as np

from streampca.array_types import Array, BoolArray, FloatArray, IndexArray
from streampca.linalg.blas import symmetrize_lower
from streampca.linalg.buffers import allocate_aligned
from streampca.stats.scatter.state import (
    MissingValueState,
    ScatterState,
    StateFunction,
    merge_scatter_states,
    split_mean,
)


def compute_imputed_state(
    compute_state: StateFunction,
    block: Array,
    weights: FloatArray | None,
    has_nan: BoolArray,
    diagonal: bool,
) -> ScatterState:
    """Compute the state of ``block``, with the NaN in the columns ``has_nan`` set to their mean."""
    row_count, feature_count = block.shape
    row_weights = np.ones(row_count) if weights is None else weights
    is_nan = np.isnan(block)
    observed_weight = np.einsum("i,ij->j", row_weights, ~is_nan)
    masked = has_nan & (observed_weight == 0)
    imputed = np.flatnonzero(has_nan & ~masked)
    indicator_count = 0 if diagonal else len(imputed)
    augmented = allocate_aligned((row_count, feature_count + indicator_count), np.float64)
    values = augmented[:, :feature_count]
    values[...] = block
    # Computed about one of its own values, a constant column's mean is exact.
    rows = (~is_nan if weights is None else ~is_nan * weights[:, np.newaxis]).argmax(axis=0)
    reference = np.nan_to_num(values[rows, np.arange(feature_count)])
    np.copyto(values, reference, where=is_nan)
    residual_sum = np.einsum("i,ij->j", row_weights, values - reference)
    fill = reference + residual_sum / np.where(observed_weight, observed_weight, 1)
    np.copyto(values, fill, where=is_nan)
    values[:, masked] = 0
    if not diagonal:
        augmented[:, feature_count:] = (
            is_nan if len(imputed) == feature_count else is_nan.take(imputed, axis=1)
        )
    fill, observed_weight = fill[imputed], observed_weight[imputed]
    del values, is_nan
    return replace_fill_with_means(
        compute_state(augmented, weights), imputed, fill, observed_weight, masked
    )


def replace_fill_with_means(
    state: ScatterState,
    imputed: IndexArray,
    fill: FloatArray,
    observed_weight: FloatArray,
    masked: BoolArray,
) -> ScatterState:
    """Replace ``fill``, which only approximates the means, in a state with indicator columns."""
    shift = state.origin[imputed] - fill + state.offset[imputed]
    shift *= state.weight / observed_weight
    if state.is_diagonal:
        squares = _compute_indicator_squares(observed_weight, state.weight)
        state.scatter_lower[imputed] -= shift**2 * squares
    else:
        _shift_fill_values(symmetrize_lower(state.scatter_lower), imputed, shift)
    state.origin[imputed], state.offset[imputed] = split_mean(fill, shift)
    return _remove_indicators(state, masked, imputed, observed_weight)


def merge_imputed_states(left: ScatterState, right: ScatterState) -> ScatterState:
    """Merge two states, after setting the missing values of both to their combined mean."""
    left_weight, right_weight = _get_observed_weight(left), _get_observed_weight(right)
    operands = (left, left_weight), (right, right_weight)
    observed_weight = left_weight + right_weight
    masked = observed_weight == 0
    incomplete = _find_incomplete_columns(left) | _find_incomplete_columns(right)
    imputed = np.flatnonzero(incomplete & ~masked)
    # Each column's combined mean, relative to that of the state with more observed weight.
    origin = np.where(right_weight > left_weight, right.origin, left.origin)
    offset = sum(
        (state.origin - origin + state.offset) * (weight / np.where(masked, 1, observed_weight))
        for state, weight in operands
    )
    mean = split_mean(origin[imputed], np.take(offset, imputed))
    left, right = (
        _append_indicators(state, imputed, weight[imputed], *mean) for state, weight in operands
    )
    total = merge_scatter_states(left, right, left.scatter_lower)
    total.origin[imputed], total.offset[imputed] = mean
    return _remove_indicators(total, masked, imputed, observed_weight[imputed])


def _get_observed_weight(state: ScatterState) -> FloatArray:
    observed_weight = np.where(state.masked, 0.0, state.weight)
    if state.missing_values:
        observed_weight[state.missing_values.imputed] = state.missing_values.observed_weight
    return observed_weight


def _find_incomplete_columns(state: ScatterState) -> BoolArray:
    incomplete = state.masked.copy()
    if state.missing_values:
        incomplete[state.missing_values.imputed] = True
    return incomplete


def _compute_indicator_squares(observed_weight: FloatArray, weight: float) -> FloatArray:
    return observed_weight * (1 - observed_weight / (weight or 1))


def _append_indicators(
    state: ScatterState,
    imputed: IndexArray,
    observed_weight: FloatArray,
    origin: FloatArray,
    offset: FloatArray,
) -> ScatterState:
    """Return ``state`` with indicator columns, and ``origin + offset`` as its fill values."""
    feature_count, features = state.feature_count, slice(state.feature_count)
    indicator_count = 0 if state.is_diagonal else len(imputed)
    shift = (origin - state.origin[imputed]) + (offset - state.offset[imputed])
    shift[observed_weight == 0] = 0
    augmented = replace(
        ScatterState.create_zero(feature_count + indicator_count, state.count, state.is_diagonal),
        weight=state.weight,
    )
    matrix, observed_fraction = augmented.scatter_lower, observed_weight / (state.weight or 1)
    augmented.origin[features], augmented.offset[features] = state.origin, state.offset
    augmented.origin[imputed] = origin
    augmented.offset[imputed] = offset - shift * observed_fraction
    if state.is_diagonal:
        matrix[:] = state.scatter_lower
        matrix[imputed] += shift**2 * _compute_indicator_squares(observed_weight, state.weight)
        return augmented
    augmented.origin[feature_count:] = 1 - observed_fraction
    matrix[features, features] = state.scatter_lower
    if (missing_values := state.missing_values) and len(missing_values.imputed):
        # Decay can reduce a column's observed weight to 0, so that it is no longer imputed.
        kept = np.flatnonzero(np.isin(missing_values.imputed, imputed))
        indicators = feature_count + imputed.searchsorted(missing_values.imputed[kept])
        scatter = missing_values.indicator_scatter
        matrix[indicators, features] = scatter[kept, features]
        matrix[np.ix_(indicators, indicators)] = scatter[np.ix_(kept, feature_count + kept)]
    _shift_fill_values(symmetrize_lower(matrix), imputed, shift)
    return augmented


def _shift_fill_values(matrix: FloatArray, imputed: IndexArray, shift: FloatArray) -> None:
    """Add ``shift`` times each indicator to its column. The indicators are the last columns."""
    feature_count = len(matrix) - len(imputed)
    columns = slice(feature_count) if len(imputed) == feature_count else imputed
    matrix[columns] += shift[:, np.newaxis] * matrix[feature_count:]
    matrix[:, columns] += matrix[:, feature_count:] * shift


def _remove_indicators(
    state: ScatterState, masked: BoolArray, imputed: IndexArray, observed_weight: FloatArray
) -> ScatterState:
    """Move the indicator columns of an augmented state into its `MissingValueState`."""
    feature_count, scatter_lower = len(masked), state.scatter_lower
    missing_values = MissingValueState(
        "mean", masked, imputed=imputed, observed_weight=observed_weight
    )
    if not state.is_diagonal and len(imputed):
        indicator_scatter = symmetrize_lower(scatter_lower)[feature_count:].copy()
        missing_values = replace(missing_values, indicator_scatter=indicator_scatter)
        scatter_lower = scatter_lower[:feature_count, :feature_count].copy()
    origin, offset = (
        np.where(masked, 0.0, part[:feature_count]) for part in (state.origin, state.offset)
    )
    return ScatterState(state.count, state.weight, origin, offset, scatter_lower, missing_values)
