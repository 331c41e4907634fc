"""Selecting the number of components."""

import math

import numpy as np
from scipy.special import gammaln

from streampca.array_types import FloatArray
from streampca.errors import StreamPCAError


def select_count_by_fraction(variances: FloatArray, total_variance: float, fraction: float) -> int:
    """Return the smallest count whose cumulative variance ratio exceeds ``fraction``."""
    count = int(np.searchsorted(np.cumsum(variances), fraction * total_variance, side="right")) + 1
    return min(count, max(1, int(np.count_nonzero(variances))))


def select_count_by_evidence(variances: FloatArray, sample_count: float, feature_count: int) -> int:
    """Return the count that maximizes the Laplace approximation of the Bayesian evidence.

    See Minka, Automatic choice of dimensionality for PCA (2000).
    """
    if sample_count < feature_count:
        raise StreamPCAError(
            'n_components="mle" needs at least as many rows as features, but there are '
            f"{sample_count:,.10g} rows and {feature_count:,} features. Pass a count or a fraction."
        )
    rank = int(np.count_nonzero(variances))
    if rank < feature_count or feature_count == 1:
        return max(rank, 1)
    log_variances, log_n = np.log(variances), math.log(sample_count)
    half_dimensions = (feature_count - np.arange(feature_count)) / 2
    log_priors = np.cumsum(
        gammaln(half_dimensions) - half_dimensions * math.log(math.pi) - math.log(2)
    )
    log_evidence, log_eigengaps, retained_pairs = [], 0.0, 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        for k in range(1, feature_count):
            noise_variance, dropped_count = variances[k:].mean(), feature_count - k
            log_eigengaps += np.log(variances[k - 1] - variances[k:]).sum()
            retained_pairs += np.log(1 / variances[k - 1] - 1 / variances[: k - 1]).sum()
            parameter_count = feature_count * k - k * (k + 1) / 2
            mixed_pairs = dropped_count * np.log(1 / noise_variance - 1 / variances[:k]).sum()
            log_hessian = log_eigengaps + retained_pairs + mixed_pairs + parameter_count * log_n
            log_determinant = log_variances[:k].sum() + dropped_count * math.log(noise_variance)
            log_likelihood = -sample_count / 2 * log_determinant
            log_volume = (
                (parameter_count + k) / 2 * math.log(2 * math.pi) - log_hessian / 2 - k / 2 * log_n
            )
            log_evidence.append(log_priors[k - 1] + log_likelihood + log_volume)
    return int(np.argmax(np.nan_to_num(log_evidence, nan=-np.inf))) + 1
