"""The Fréchet distance between the Gaussians that two states define."""

import numpy as np

from streampca.array_types import FloatArray
from streampca.errors import StreamPCAError
from streampca.linalg.cholesky import CholeskyFactor, get_rounding_level
from streampca.stats.moments import Moments


def compute_frechet_distance(first: Moments, second: Moments, ddof: float) -> float:
    """Return ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½) (Dowson and Landau, 1982).

    With Σ = FFᵀ, the trace of the square root is the sum of the singular values of F₁ᵀF₂. Taking
    square roots of eigenvalues instead would lose half the digits for a singular matrix.
    """
    for moments in first, second:
        moments.get_divisor(ddof)
    if first.settings.preprocess != second.settings.preprocess:
        raise StreamPCAError(
            f"The states disagree: one was made with {first.settings.format_option('preprocess')} "
            f"and the other with {second.settings.format_option('preprocess')}."
        )
    if (order := first.features.find_permutation(second.features)) is not None:
        second = second.select(order)
    if len(mismatched := np.flatnonzero(first.masked != second.masked)):
        raise StreamPCAError(
            f"Column {first.features.get_label(int(mismatched[0]))} is masked for missing values "
            "in only one of the states. Select the columns that both have."
        )
    left, right = first.scatter_state, second.scatter_state
    shift = (left.origin - right.origin) + (left.offset - right.offset)
    factors = [_factor_covariance(moments, ddof) for moments in (first, second)]
    root_trace = np.linalg.svdvals(factors[0].T @ factors[1]).sum()
    trace = sum(np.nansum(moments.variance(ddof)) for moments in (first, second))
    return float((shift**2).sum() + max(0.0, trace - 2 * root_trace))


def _factor_covariance(moments: Moments, ddof: float) -> FloatArray:
    """Return F with FFᵀ = Σ, with a column for each direction above the rounding level."""
    level = get_rounding_level(moments.n_features, moments.settings.is_single_precision)
    factor = CholeskyFactor.from_matrix(np.nan_to_num(moments.covariance(ddof)), level)
    rows: FloatArray = factor.lower[np.argsort(factor.pivots), : factor.rank]
    return rows * factor.std[:, np.newaxis]
