"""Standardization and feature weights, which every solver applies before it decomposes."""

from typing import NamedTuple

import numpy as np

from streampca.array_types import FloatArray
from streampca.decomposition.pca_options import PCAOptions
from streampca.errors import StreamPCAError
from streampca.schema.features import Features
from streampca.schema.grid import Grid
from streampca.stats.moments import Moments
from streampca.stats.underflow import MIN_VARIANCE


class Scaling(NamedTuple):
    """Columns are divided by ``scale`` and multiplied by ``weights``. None means all ones.

    ``squares`` is the diagonal of the scaled scatter matrix.
    """

    scale: FloatArray | None
    weights: FloatArray | None
    squares: FloatArray

    @property
    def factors(self) -> FloatArray | None:
        return combine_factors(self.scale, self.weights)


def combine_factors(scale: FloatArray | None, weights: FloatArray | None) -> FloatArray | None:
    """Return ``weights / scale``, or None if both are None."""
    if scale is None:
        return weights
    return (1.0 if weights is None else weights) / scale


def compute_scaling(state: Moments, pca_options: PCAOptions) -> Scaling:
    state.check_underflow()
    squares, scale = state.scatter_state.diagonal, None
    if not pca_options.center:
        squares = squares + state.weight * state.scatter_state.origin**2
    if pca_options.standardize:
        scale = np.sqrt(squares / state.get_divisor(pca_options.ddof))
        scale[scale == 0] = 1
    weights = resolve_feature_weights(pca_options, state.features)
    if weights is not None:
        if len(invalid := np.flatnonzero(np.isnan(weights) & ~state.masked)):
            raise StreamPCAError(
                f"feature_weights has NaN for column {state.features.get_label(int(invalid[0]))}, "
                "which is not masked. Pass a number for it, or 0 to ignore it."
            )
        weights = np.nan_to_num(weights)
    factors = combine_factors(scale, weights)
    if factors is not None:
        has_variance = (squares > 0) & (factors != 0)
        with np.errstate(over="ignore"):
            squares = squares * factors * factors
        if not squares.max() <= 1e300:
            raise StreamPCAError(
                "The weighted sums of squares exceed 1e300 and may overflow float64. "
                "Rescale feature_weights."
            )
        if (
            weights is not None
            and has_variance.any()
            and squares.max() < MIN_VARIANCE * state.weight
        ):
            raise StreamPCAError(
                f"The weighted variances are below {MIN_VARIANCE:g} and underflow float64. "
                "Rescale feature_weights."
            )
    return Scaling(scale, weights, squares)


def resolve_feature_weights(pca_options: PCAOptions, features: Features) -> FloatArray | None:
    """Return shape (p,) from weights given per feature, per source column or per grid point."""
    option, grid = pca_options.feature_weights, features.grid
    if option is None:
        return None
    weights: FloatArray
    if isinstance(option, str):
        latitudes = (grid or Grid((features.source_column_count,))).get_latitudes()
        weights = np.sqrt(np.cos(np.deg2rad(latitudes)).clip(0))
    else:
        weights = np.asarray(option.align_to(features))
    if weights.size not in (features.count, features.source_column_count):
        raise StreamPCAError(
            f"feature_weights has shape {weights.shape}, but there are {features.count:,} "
            "features. Pass one weight per feature."
        )
    is_per_source_column = weights.size != features.count or bool(
        isinstance(option, str) and features.positions
    )
    return np.ravel(weights.take(features.positions or ()) if is_per_source_column else weights)
