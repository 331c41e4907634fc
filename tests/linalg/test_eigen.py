import numpy as np
import pytest

from streampca.linalg import eigen
from streampca.linalg.eigen import find_leading_eigenpairs
from tests.decomposition.solvers.spectra import create_rows_with_spectrum
from tests.helpers import measure_peak_bytes


@pytest.mark.parametrize("spectrum", ["decaying", "flat", "repeated", "equal", "low rank"])
@pytest.mark.parametrize("exceeds_limit", [False, True])
def test_direct_and_iterative_solvers_find_leading_eigenpairs(spectrum, exceeds_limit, monkeypatch):
    monkeypatch.setattr(eigen, "exceeds_matrix_limit", lambda size: exceeds_limit)
    values = {
        "decaying": 0.9 ** np.arange(500),
        "flat": np.linspace(2, 1, 500),
        "repeated": np.r_[[9] * 5, [4] * 9, np.linspace(1, 0.5, 486)],
        "equal": np.ones(500),
        "low rank": np.r_[3, 2, 1, np.zeros(497)],
    }[spectrum]
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((500, 500)))[0]
    matrix = basis * values @ basis.T
    eigenvalues, vectors = eigen.find_leading_eigenpairs(np.tril(matrix), 8, 10**6, False)
    np.testing.assert_allclose(eigenvalues, values[:8], rtol=1e-12)
    np.testing.assert_allclose(vectors @ matrix, eigenvalues[:, None] * vectors, atol=1e-12)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(8), atol=1e-12)


def test_leading_eigenpairs_do_not_copy_matrix():
    x = create_rows_with_spectrum(0.9 ** np.arange(50), 60, 3000)
    matrix = x.T @ x
    assert (
        measure_peak_bytes(lambda: find_leading_eigenpairs(matrix, 5, 60, False))
        < matrix.nbytes / 4
    )


@pytest.mark.parametrize("spectrum", ["power", "repeated", "low rank"])
def test_lanczos_start_finds_many_eigenpairs(spectrum):
    values = {
        "power": 1 / np.arange(1, 60),
        "repeated": np.r_[[9] * 12, 0.8 ** np.arange(40)],
        "low rank": np.array([3.0, 2, 1]),
    }[spectrum]
    x = create_rows_with_spectrum(values, 60, 800)
    matrix = x.T @ x / 60
    eigenvalues, vectors = find_leading_eigenpairs(np.tril(matrix), 18, 59, False)
    np.testing.assert_allclose(eigenvalues, np.r_[values, np.zeros(18)][:18], rtol=1e-12)
    np.testing.assert_allclose(vectors @ matrix, eigenvalues[:, None] * vectors, atol=1e-12)
