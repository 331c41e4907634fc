import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from tests.helpers import create_rows

METHODS = ["zca", "pca", "cholesky"]
X = create_rows(400, 6, 1e6)


def test_each_method_matches_its_definition():
    moments = sp.accumulate(X)
    covariance, model = moments.covariance(ddof=1), sp.pca(moments, ddof=1)
    expected = {
        "zca": np.linalg.inv(scipy.linalg.sqrtm(covariance)),
        "pca": model.components / np.sqrt(model.variances)[:, None],
        "cholesky": np.linalg.inv(np.linalg.cholesky(covariance)),
    }
    for method in METHODS:
        assert_allclose(moments.whitening_matrix(method, ddof=1), expected[method], atol=1e-13)


@pytest.mark.parametrize("method", METHODS)
def test_columns_in_very_different_units_are_whitened(method):
    x = create_rows(400, 6, 0) * np.logspace(-4, 4, 6)
    moments = sp.accumulate(x)
    whitened = (x - moments.mean) @ moments.whitening_matrix(method).T
    assert_allclose(np.cov(whitened.T, ddof=0), np.eye(6), atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_directions_without_variance_map_to_zero(method):
    x = create_rows(400, 6, 5)
    x[:, 1], x[:, 4] = 3, x[:, 0] + x[:, 2]
    moments = sp.accumulate(x)
    matrix = moments.whitening_matrix(method)
    assert_allclose(matrix @ np.array([[0, 1, 0, 0, 0, 0], [1, 0, 1, 0, -1, 0]]).T, 0, atol=1e-13)
    variances = np.linalg.eigvalsh(matrix @ moments.covariance() @ matrix.T)
    assert_allclose(variances, [0, 0, 1, 1, 1, 1], atol=1e-13)
    shrunk = moments.whitening_matrix(method, shrinkage=0.1)
    assert_allclose(shrunk @ moments.covariance(shrinkage=0.1) @ shrunk.T, np.eye(6), atol=1e-13)
    assert_array_equal(sp.accumulate(x[:1]).whitening_matrix(method), 0)


def test_cholesky_zeroes_the_output_of_a_constant_column():
    expected = sp.accumulate(X).whitening_matrix("cholesky")
    expected = np.insert(np.insert(expected, 2, 0, axis=0), 2, 0, axis=1)
    actual = sp.accumulate(np.insert(X, 2, 7, axis=1)).whitening_matrix("cholesky")
    assert_allclose(actual, expected, atol=1e-13)


def test_a_masked_column_is_nan_and_a_wrong_method_is_named():
    moments = sp.accumulate(np.c_[X, np.full(400, np.nan)])
    assert_allclose(moments.whitening_matrix()[:6, :6], sp.accumulate(X).whitening_matrix())
    assert np.isnan(moments.whitening_matrix()[6]).all()
    with pytest.raises(sp.StreamPCAError, match="method must be .* not 'ZCA'"):
        moments.whitening_matrix("ZCA")
