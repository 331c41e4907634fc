"""Shrinkage, precision matrices and regression, against scikit-learn, SciPy and NIST."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import covariance, linear_model

import streampca as sp
from tests.helpers import REFERENCE_DATA_DIRECTORY, create_rows, requires_reference_data

X = create_rows(200, 6)
WEIGHTS = np.arange(200) % 4
REPEATED = np.repeat(X, WEIGHTS, axis=0)


@pytest.mark.parametrize("rows", [4, 30, 200])
def test_shrinkage_matches_scikit_learn(rows):
    x, moments = X[:rows], sp.accumulate(X[:rows])
    oas, shrunk = covariance.OAS().fit(x), covariance.ShrunkCovariance(shrinkage=0.3).fit(x)
    assert moments.oas_shrinkage() == pytest.approx(oas.shrinkage_, rel=1e-12)
    for amount, expected in ("oas", oas), (0.3, shrunk):
        assert_allclose(moments.covariance(shrinkage=amount), expected.covariance_, atol=1e-12)
        assert_allclose(moments.precision(shrinkage=amount), expected.precision_, atol=1e-12)


def test_weights_count_as_repeats_and_masked_columns_are_nan():
    moments = sp.accumulate(np.c_[np.full(200, np.nan), X], weights=WEIGHTS)
    precision, shrunk = moments.precision(ddof=1), moments.covariance(shrinkage="oas")
    assert_allclose(precision[1:, 1:], np.linalg.inv(np.cov(REPEATED.T)), atol=1e-13)
    assert_allclose(shrunk[1:, 1:], covariance.oas(REPEATED)[0], atol=1e-12)
    assert np.isnan([precision[0], precision[:, 0], shrunk[0]]).all()
    fit, expected = moments.regress(6), sp.accumulate(REPEATED).regress(5)
    assert np.isnan(fit.coefficients[0])
    assert_allclose(fit.coefficients[1:], expected.coefficients, rtol=1e-11)
    assert_allclose(fit.standard_errors[1:], expected.standard_errors, rtol=1e-12)


def test_precision_is_invariant_to_units_and_offsets():
    units, x = 2.0 ** np.array([40, 0, -40, 0, 20, 0]), X + 1e9
    expected = np.linalg.inv(np.cov((x - x[0]).T, ddof=0))
    actual = sp.accumulate(x * units).precision()
    assert_allclose(actual * np.outer(units, units), expected, atol=1e-14)
    assert (actual == actual.T).all()


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (pd.DataFrame({"a": X[:, 0], "b": 2.5, "c": X[:, 1]}), "column b is constant"),
        (X[:4], "4 rows cannot span 6 columns"),
        (np.c_[X, X[:, 1] - X[:, 4]], "column [146] is a linear combination of [146], [146]\\."),
    ],
)
def test_a_singular_matrix_is_explained(x, cause):
    moments = sp.accumulate(x)
    with pytest.raises(sp.StreamPCAError, match=f'{cause}.*shrinkage="oas"'):
        moments.precision()
    assert np.isfinite(moments.precision(shrinkage="oas")).all()


@pytest.mark.parametrize("ridge", [0, 50.0])
def test_regression_matches_scikit_learn(ridge):
    fit = sp.accumulate(X, weights=WEIGHTS).regress([0, 3], [1, 2, 5], ridge=ridge)
    x, y = REPEATED[:, [1, 2, 5]], REPEATED[:, [0, 3]]
    expected = linear_model.Ridge(ridge, solver="svd").fit(x, y)
    assert_allclose(fit.coefficients, expected.coef_, rtol=1e-10)
    assert_allclose(fit.intercept, expected.intercept_, rtol=1e-10)
    squares = ((y - expected.predict(x)) ** 2).sum(axis=0)
    assert_allclose(fit.r_squared, 1 - squares / len(y) / y.var(axis=0), rtol=1e-9)
    centered = x - x.mean(axis=0)
    slope_operator = np.linalg.solve(centered.T @ centered + ridge * np.eye(3), centered.T)
    residual_operator = np.eye(len(x)) - 1 / len(x) - centered @ slope_operator
    residual_std = np.sqrt(squares / (residual_operator**2).sum())
    expected = np.outer(residual_std, np.linalg.norm(slope_operator, axis=1))
    assert_allclose(fit.standard_errors, expected, rtol=1e-10)


def test_one_predictor_matches_scipy():
    fit = sp.accumulate(pd.DataFrame(X[:, :2], columns=["x", "y"])).regress("y")
    line = stats.linregress(X[:, 0], X[:, 1])
    actual = *fit.coefficients, fit.intercept, *fit.standard_errors, fit.intercept_error
    assert_allclose(actual, [line.slope, line.intercept, line.stderr, line.intercept_stderr], 1e-11)
    assert (fit.targets, fit.predictors, fit.degrees_of_freedom) == (["y"], ["x"], 198)


@requires_reference_data
def test_longley_has_eleven_digits():
    path = REFERENCE_DATA_DIRECTORY / "nist" / "Longley.dat"
    lines = [line.split() for line in path.read_text().splitlines()[:60]]
    certified = np.array(
        [line[1:] for line in lines if len(line) == 3 and line[0][0] == "B"], float
    )
    fit = sp.accumulate(np.loadtxt(path, skiprows=60)).regress(0)
    assert_allclose([fit.intercept, *fit.coefficients], certified[:, 0], rtol=1e-11)
    assert_allclose([fit.intercept_error, *fit.standard_errors], certified[:, 1], rtol=1e-11)
    assert_allclose([fit.residual_std, fit.r_squared], [304.854073561965, 0.995479004577296], 1e-11)


def test_undefined_statistics_are_nan():
    assert np.isnan(sp.accumulate(X[:3, :3]).regress(0).standard_errors).all()
    assert np.isnan(sp.accumulate(np.c_[X, np.ones(200)]).regress(6).r_squared)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.covariance(shrinkage=1.5), "from 0 to 1"),
        (lambda m: m.precision(shrinkage="best"), "from 0 to 1"),
        (lambda m: m.regress(0, [0, 1]), "both a target and a predictor"),
        (lambda m: m.regress(0, ridge=-1), "ridge must be"),
        (lambda m: m.regress(slice(None)), "one predictor"),
        (lambda m: m.regress(0), "column 6 is constant.*ridge"),
        (lambda m: sp.Moments().precision(), "no rows"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        call(sp.accumulate(np.c_[X, np.ones(200)]))
