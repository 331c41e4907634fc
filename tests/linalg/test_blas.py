"""The BLAS wrappers agree with NumPy's products."""

import numpy as np
import pytest

from streampca.linalg import blas


@pytest.mark.parametrize("shape", [(1000, 30, 4), (7, 30, 4), (515, 900, 50), (40, 4000, 300)])
@pytest.mark.parametrize("order", "CF")
def test_multiply_thin_equals_matmul(shape, order):
    rng, (n, p, k) = np.random.default_rng(0), shape
    rows = rng.integers(-9, 9, (n, p)).astype("f8", order=order)
    matrix = rng.integers(-9, 9, (p, k)).astype("f8")
    np.testing.assert_array_equal(blas.multiply_thin(rows, matrix), rows @ matrix)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_add_products_splits_a_wide_result_into_panels(monkeypatch, order, dtype):
    monkeypatch.setattr(blas, "_MAX_SYRK_COLUMNS", 4)
    rows = np.array(np.arange(55).reshape(5, 11) % 7, dtype, order=order)
    lower = np.ones((11, 11), dtype)
    blas.add_products(lower, rows, 2.0, beta=3.0)
    assert (np.tril(lower) == np.tril(3 + 2 * rows.T @ rows)).all()
