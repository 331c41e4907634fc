"""Least squares and ridge regression, from the scatter matrix alone."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.array_types import FloatArray, IndexArray
from streampca.errors import StreamPCAError
from streampca.linalg.blas import symmetrize_lower
from streampca.linalg.cholesky import CholeskyFactor, get_rounding_level
from streampca.schema.features import Features
from streampca.stats.scatter.state import ScatterState


@dataclass(frozen=True, eq=False, repr=False)
class Regression:
    """A linear fit of t target columns to q predictor columns, as returned by `Moments.regress`.

    For a single target, passed as a scalar and not in a list, the arrays have no t axis.

    Attributes
    ----------
    targets, predictors : list of str
        The columns' names or, if they have none, their indices in the source.
    coefficients, standard_errors : ndarray, shape (t, q)
        The slopes and their standard errors. NaN for a masked predictor.
    intercept, intercept_error : float or ndarray, shape (t,)
        The intercept and its standard error.
    r_squared : float or ndarray, shape (t,)
        The coefficient of determination. NaN for a constant target.
    residual_std : float or ndarray, shape (t,)
        The residual standard deviation. Like the standard errors, it is NaN unless
        ``degrees_of_freedom`` is positive.
    degrees_of_freedom : float
        The residual degrees of freedom: the total weight minus the effective parameter count.

    Examples
    --------
    >>> import streampca as sp
    >>> fit = sp.accumulate([[0, 1], [1, 3], [2, 5], [3, 8]]).regress(1)
    >>> print(fit.coefficients.round(6), round(fit.intercept, 6), round(fit.r_squared, 3))
    [2.3] 0.8 0.989
    """

    targets: list[str]
    predictors: list[str]
    coefficients: FloatArray
    standard_errors: FloatArray
    intercept: float | FloatArray
    intercept_error: float | FloatArray
    r_squared: float | FloatArray
    residual_std: float | FloatArray
    degrees_of_freedom: float

    def __repr__(self) -> str:
        return (
            f"Regression(targets={len(self.targets)}, predictors={len(self.predictors)}, "
            f"r_squared={np.array2string(np.asarray(self.r_squared), precision=4, threshold=6)})"
        )


def fit_regression(
    state: ScatterState,
    features: Features,
    targets: Any,
    predictors: Any,
    ridge: float,
    single: bool,
    rounding_variances: FloatArray | None = None,
) -> Regression:
    target_columns, predictor_columns = _resolve_columns(state, features, targets, predictors)
    is_unmasked = ~state.masked[predictor_columns]
    used, scatter = predictor_columns[is_unmasked], symmetrize_lower(state.scatter_lower)
    predictor_scatter, cross_scatter = (
        scatter[np.ix_(used, used)],
        scatter[np.ix_(used, target_columns)],
    )
    factor = CholeskyFactor.from_matrix(
        predictor_scatter + ridge * np.eye(len(used)), get_rounding_level(len(used), single)
    )
    factor.require_full_rank(
        "The predictors' covariance",
        state.count,
        lambda column: features.get_label(used[column]),
        f"Choose other predictors, or pass a {'larger ridge' if ridge else 'ridge above 0'}.",
        None if rounding_variances is None else rounding_variances[used] * state.weight,
    )
    slopes, whitening_matrix = factor.solve(cross_scatter), factor.compute_whitening_matrix()
    total_squares, inverse = (
        scatter[target_columns, target_columns],
        whitening_matrix @ whitening_matrix.T,
    )
    residual_squares = (
        total_squares - np.sum(slopes * (cross_scatter + ridge * slopes), axis=0)
    ).clip(0)
    # The slopes' covariance is σ²·A⁻¹SA⁻¹, where A = S + ridge·I; without a ridge, σ²·S⁻¹.
    hat = inverse @ predictor_scatter if ridge else np.eye(len(used))
    unit_covariance = hat @ inverse if ridge else inverse
    degrees_of_freedom = float(state.weight - 1 - 2 * np.trace(hat) + np.sum(hat * hat.T))
    residual_std = (
        np.sqrt(residual_squares / degrees_of_freedom)
        if degrees_of_freedom > 0
        else np.full(len(target_columns), np.nan)
    )
    mean = state.origin[used]
    intercept = state.origin[target_columns] - mean @ slopes
    intercept += state.offset[target_columns] - state.offset[used] @ slopes
    coefficients, standard_errors = np.full(
        (2, len(target_columns), len(predictor_columns)), np.nan
    )
    coefficients[:, is_unmasked] = slopes.T
    standard_errors[:, is_unmasked] = np.outer(
        residual_std, np.sqrt(unit_covariance.diagonal().clip(0))
    )
    target_index: Any = 0 if isinstance(targets, str | int | np.integer) else slice(None)
    return Regression(
        [features.get_label(column) for column in target_columns],
        [features.get_label(column) for column in predictor_columns],
        coefficients[target_index],
        standard_errors[target_index],
        intercept[target_index],
        residual_std[target_index]
        * math.sqrt(1 / state.weight + max(float(mean @ unit_covariance @ mean), 0.0)),
        (1 - residual_squares / np.where(total_squares, total_squares, np.nan))[target_index],
        residual_std[target_index],
        degrees_of_freedom,
    )


def _resolve_columns(
    state: ScatterState, features: Features, targets: Any, predictors: Any
) -> tuple[IndexArray, IndexArray]:
    target_columns = features.resolve_columns(targets, "targets")
    predictor_columns = features.select_columns(None, target_columns)
    if predictors is not None:
        predictor_columns = features.resolve_columns(predictors, "predictors")
    if len(shared := np.intersect1d(predictor_columns, target_columns)):
        raise StreamPCAError(
            f"Column {features.get_label(int(shared[0]))} is both a target and a predictor. "
            "Remove it from targets or from predictors."
        )
    if len(masked_targets := target_columns[state.masked[target_columns]]):
        label = features.get_label(masked_targets[0])
        raise StreamPCAError(
            f"targets includes column {label}, which is masked for missing values."
        )
    if not len(target_columns) or state.masked[predictor_columns].all():
        raise StreamPCAError(
            f"A regression requires at least one target and one predictor that is not masked, but "
            f"targets={targets!r} and predictors={predictors!r}."
        )
    return target_columns, predictor_columns
