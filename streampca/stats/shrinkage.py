"""Shrinkage of a covariance matrix towards a multiple of the identity."""

from numbers import Real

import numpy as np

from streampca.array_types import FloatArray
from streampca.errors import StreamPCAError

type Shrinkage = float | str | None


def estimate_oas_shrinkage(covariance: FloatArray, sample_count: float) -> float:
    """Chen, Wiesel, Eldar and Hero (2010), eq. 23, without its 2/p terms, as in scikit-learn."""
    feature_count = len(covariance)
    normalized = covariance / (covariance.diagonal().mean() or 1.0)
    mean_square = float(np.vdot(normalized, normalized)) / feature_count**2
    denominator = (sample_count + 1) * (mean_square - 1 / feature_count)
    return min((mean_square + 1) / denominator, 1.0) if denominator > 0 else 1.0


def shrink_covariance(
    covariance: FloatArray, shrinkage: Shrinkage, sample_count: float
) -> FloatArray:
    """Compute (1 − s)·S + s·(trace S / p)·I, in place."""
    amount: object = shrinkage
    if isinstance(amount, str) and amount == "oas":
        amount = estimate_oas_shrinkage(covariance, sample_count)
    if isinstance(amount, bool) or not (isinstance(amount, Real) and 0 <= float(amount) <= 1):
        raise StreamPCAError(f'shrinkage must be "oas" or a number from 0 to 1, not {amount!r}.')
    target = covariance.diagonal().mean()
    covariance *= 1 - float(amount)
    covariance[np.diag_indices_from(covariance)] += float(amount) * target
    return covariance
