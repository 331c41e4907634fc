"""Control limits: upper quantiles of the outlier statistics under a normal distribution."""

import math
from typing import NamedTuple

from scipy import special

from streampca.array_types import FloatArray


class ControlLimits(NamedTuple):
    """The upper limit of each column of `PCAModel.monitor`, from `PCAModel.control_limits`.

    A limit is infinite if the fit cannot determine it.

    Attributes
    ----------
    error : float
        The limit of the squared reconstruction error.
    t2 : float
        The limit of Hotelling's T².
    mahalanobis : float
        The limit of the Mahalanobis distance, which is not squared.

    Examples
    --------
    >>> import numpy as np, streampca as sp
    >>> model = sp.pca(np.random.default_rng(0).normal(size=(10_000, 3)), 1)
    >>> round(model.control_limits(alpha=0.03).t2, 1)
    6.6
    """

    error: float
    t2: float
    mahalanobis: float


def _compute_ratio_quantile(numerator_dof: float, denominator_dof: float, alpha: float) -> float:
    """Return the upper ``alpha`` quantile of a ratio of χ² variables, accurate for tiny alpha."""
    beta_quantile = float(special.betaincinv(denominator_dof / 2, numerator_dof / 2, alpha))
    return (1 - beta_quantile) / beta_quantile if beta_quantile else math.inf


def compute_hotelling_limit(rank: int, sample_count: float, alpha: float) -> float:
    """Return the limit of a squared distance in ``rank`` dimensions, for a covariance of ddof 0."""
    if not 0 < rank < sample_count:
        return math.inf
    return (sample_count + 1) * _compute_ratio_quantile(rank, sample_count - rank, alpha)


def compute_error_limit(
    next_variances: FloatArray,
    remaining_variance: float,
    variance_bound: float,
    component_count: int,
    feature_count: int,
    sample_count: float,
    alpha: float,
) -> float:
    """Return the limit of Σλᵢzᵢ² over the discarded variances λᵢ.

    The largest of them are ``next_variances``. The others sum to ``remaining_variance``, and none
    exceeds ``variance_bound``. The usual approximations (Box; Jackson and Mudholkar) underestimate
    extreme quantiles, so this uses the shifted χ² whose cumulants are all at least as large. The
    limit is then inflated, because the out-of-sample error exceeds the in-sample error.
    """
    if (dof := sample_count - component_count - 1) <= 0:
        return math.inf
    variance_bound = min(variance_bound, remaining_variance)
    if not (max_variance := max(next_variances.max(initial=0.0), variance_bound)):
        return 0.0
    term_count = float(
        ((next_variances / max_variance) ** 2).sum()
        + (variance_bound / max_variance) * (remaining_variance / max_variance)
    )
    # The variance of each term is itself an estimate, with `dof` degrees of freedom.
    quantile = dof * term_count * _compute_ratio_quantile(term_count, dof * term_count, alpha)
    limit = next_variances.sum() + remaining_variance + max_variance * (quantile - term_count)
    # Among equal population variances, the smallest estimates were discarded (Marchenko-Pastur).
    bias = (
        1 - component_count / math.sqrt(sample_count * max(feature_count, component_count + 1))
    ) ** 2
    return float(limit * (sample_count + component_count + 1) / dof / bias)
