"""Imputing means when few values are missing, with sparse products for the indicator columns."""

from typing import NamedTuple

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.cpu.compiled.rowwise import split_missing_values
from streampca.backends.cpu.compiled.selection import select_imputation_kernel
from streampca.errors import MAX_ABS_VALUE, InvalidValueError
from streampca.stats.scatter.dense import CenteredSums, ScatterKernel, compute_centered_sums
from streampca.stats.scatter.imputation import replace_fill_with_means
from streampca.stats.scatter.state import ScatterState, split_mean

_SAMPLE_ROWS = 256
# With more missing values, a dense product of the indicator columns is as fast.
_MAX_MISSING_FRACTION = 0.25


class IndicatorSums(NamedTuple):
    """The results of `split_missing_values` about ``fill``, summed over some blocks."""

    fill: FloatArray
    filled: CenteredSums
    cross: FloatArray
    pairs: FloatArray

    @property
    def row_count(self) -> int:
        return self.filled.row_count

    def to_state(self) -> ScatterState:
        """This overwrites the sums of ``filled``."""
        state, fill = self.filled.to_state(), self.fill
        imputed, feature_count = np.flatnonzero(self.pairs.diagonal()), len(fill)
        mean, missing_weight = state.origin + state.offset, self.pairs.diagonal()[imputed]
        fractions = missing_weight / state.weight
        matrix = np.zeros((feature_count + len(imputed),) * 2)
        features, indicators = slice(feature_count), slice(feature_count, None)
        matrix[features, features] = state.scatter_lower
        matrix[indicators, features] = self.cross[imputed] - np.outer(missing_weight, mean)
        matrix[indicators, indicators] = self.pairs[imputed][:, imputed]
        matrix[indicators, indicators] -= np.outer(missing_weight, fractions)
        origin, offset = split_mean(np.r_[fill, fractions], np.r_[mean, 0 * fractions])
        augmented = ScatterState(state.count, state.weight, origin, offset, matrix)
        observed_weight, masked = state.weight - missing_weight, np.zeros(feature_count, bool)
        return replace_fill_with_means(augmented, imputed, fill[imputed], observed_weight, masked)


def add_indicator_sums(
    kernel: ScatterKernel, earlier: IndicatorSums | None, block: Array, weights: FloatArray | None
) -> IndicatorSums | None:
    """The result includes ``earlier`` if the block can share its fill values.

    Return None if the dense computation is needed, for speed, accuracy or an error message.
    """
    if (fill := _estimate_observed_mean(block)) is None:
        return None
    with np.errstate(all="ignore"):
        if earlier and earlier.filled.is_near(fill - earlier.fill):
            fill = earlier.fill
    if not (spec := select_imputation_kernel(block, fill)):
        return None
    row_weights, zeros = np.ones(len(block)) if weights is None else weights, np.zeros(len(fill))
    filled, cross, pairs = split_missing_values(spec, block, fill, row_weights)
    try:
        sums = compute_centered_sums(kernel, filled, weights, center=zeros)
    except InvalidValueError:
        return None
    # Replacing a fill value would cancel digits if it is far from the mean, or most of a column.
    if sums.center is not zeros or 2 * pairs.diagonal().max() >= sums.weight:
        return None
    if earlier is None or fill is not earlier.fill:
        return IndicatorSums(fill, sums, cross, pairs)
    cross += earlier.cross
    pairs += earlier.pairs
    return IndicatorSums(fill, sums.add_earlier(earlier.filled), cross, pairs)


def _estimate_observed_mean(block: Array) -> FloatArray | None:
    sample = block[:: (len(block) // _SAMPLE_ROWS) | 1].astype(np.float64)
    is_nan = np.isnan(sample)
    if is_nan.mean() > _MAX_MISSING_FRACTION:
        return None
    with np.errstate(all="ignore"):
        # Computed about one of its own values, a constant column's mean is exact.
        reference = np.fmax.reduce(sample)
        mean: FloatArray = reference + np.nansum(sample - reference, axis=0) / (~is_nan).sum(axis=0)
    return mean if (np.abs(mean) <= MAX_ABS_VALUE).all() else None
