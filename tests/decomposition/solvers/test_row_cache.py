"""The solvers give the same results from rows in memory as from repeated passes."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import streampca as sp
from streampca.decomposition.solvers import krylov, selection
from tests.decomposition.solvers.spectra import WIDE_SOLVERS, create_rows_with_spectrum
from tests.helpers import measure_peak_bytes, open_counting_array, write_zarr

SPECTRA = {
    "power": 1 / np.arange(1, 120),
    "flat": np.linspace(1.3, 1, 119),
    "steep": 0.1 ** np.arange(9),
    "dominant": np.r_[1e4, 1 / np.arange(1, 100)],
    "repeated": np.r_[9, np.full(12, 4.0), np.linspace(2, 1, 90)],
    "low rank": np.array([3.0, 2]),
}


@pytest.fixture(autouse=True, scope="module")
def cache_small_inputs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "_MIN_CACHED_VALUES", 0)
        yield


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    solver=st.sampled_from(["krylov", "krylov", "gram"]),
    spectrum=st.sampled_from(list(SPECTRA)),
    feature_count=st.integers(270, 330),
    count=st.integers(1, 14),
    layout=st.sampled_from(["f4", "f8", "fortran", "i8", "csr"]),
    offset=st.sampled_from([0, 1e3, 1e12]),
    scale=st.sampled_from([1, 1, 1e-25, 1e25]),
    option=st.sampled_from(["", "standardize", "weights", "rows", "drop", "mean", "drop_columns"]),
)
def test_cached_fit_equals_scatter_solver(
    solver, spectrum, feature_count, count, layout, offset, scale, option
):
    x = create_rows_with_spectrum(SPECTRA[spectrum], 130, feature_count, seed=feature_count)
    if layout == "csr":
        x[np.abs(x) < np.median(np.abs(x))] = 0
        x[:, :2] += offset
        x *= scale
    elif layout == "i8":
        x = (1e4 * x + offset).astype("i8")
    else:
        x = scale * (x + (min(offset, 1e3) if layout == "f4" else offset))
        x = np.asfortranarray(x) if layout == "fortran" else x.astype(layout)
    x[:, 7] = x[0, 7]
    options = {
        "standardize": {"standardize": True},
        "weights": {"weights": np.arange(130) % 3},
        "rows": {"rows": slice(1, None, 2)},
    }.get(option, {})
    if option in ("drop", "mean", "drop_columns") and layout not in ("i8", "csr"):
        x[:, 9] = x[4, 11] = np.nan
        options = {"missing": option}
    original = x.copy()
    source = sparse.csr_array(x) if layout == "csr" else x
    model = sp.pca(source, count, solver=solver, **options)
    expected = sp.pca(x, count, solver="scatter", **options)
    np.testing.assert_array_equal(x, original)
    assert model.passes == 1 or (solver, layout) == ("gram", "csr")
    largest = expected.variances[0]
    np.testing.assert_allclose(model.variances, expected.variances, 1e-9, 1e-14 * largest)
    if option != "standardize":
        components, covariance = map(
            np.nan_to_num, (model.components, expected.moments.covariance())
        )
        residuals = components @ covariance - model.variances[:, None] * components
        bounds = 1e-6 * model.variances + 1e-13 * largest
        assert (np.linalg.norm(residuals / largest, axis=1) <= bounds / largest).all()


@pytest.mark.parametrize("spectrum", ["power", "dominant"])
def test_one_float64_step_certifies_the_lanczos_start(spectrum, monkeypatch):
    monkeypatch.setattr(krylov, "_MAX_PASSES", 1)
    model = sp.pca(create_rows_with_spectrum(SPECTRA[spectrum], 130, 400, 1e6), 5, solver="krylov")
    np.testing.assert_allclose(model.variances, SPECTRA[spectrum][:5], rtol=1e-8)


def test_eigenvalue_with_more_copies_than_a_lanczos_block_is_found():
    variances = np.r_[np.full(11, 4.0), 3.9, 3.8, 3.7, np.linspace(0.3, 0.01, 90)]
    model = sp.pca(create_rows_with_spectrum(variances, 130, 1200), 10, solver="krylov")
    np.testing.assert_allclose(model.variances, 4, rtol=1e-12)


def test_chunks_are_read_once_only_if_the_rows_fit(tmp_path):
    x = create_rows_with_spectrum(0.5 ** np.arange(9), 800, 8000)
    path = write_zarr(tmp_path / "x.zarr", x, (40, 8000), compressors=None)
    array, reads = open_counting_array(path)
    for solver, megabytes in ("gram", 250), ("krylov", 250), ("krylov", 80):
        reads.clear()
        fit = partial(sp.pca, array, 2, solver=solver, memory=f"{megabytes}MB", workers=2)
        assert measure_peak_bytes(fit) < megabytes * 1e6
        assert (len(reads) == 20) == (megabytes == 250)


@pytest.mark.parametrize("solver", WIDE_SOLVERS)
def test_invalid_value_is_located_and_absent_chunk_is_skipped(solver, tmp_path):
    x = create_rows_with_spectrum(SPECTRA["power"], 130, 300, 1e6)
    x[20:40] = 0
    path = write_zarr(tmp_path / "x.zarr", x, (20, 300))
    (path / "c" / "1" / "0").unlink(missing_ok=True)
    model = sp.pca(path, 3, solver=solver, absent="skip")
    assert (model.count, model.passes) == (110, 1)
    np.testing.assert_allclose(model.variances, sp.pca(x[x[:, 0] > 0], 3).variances, rtol=1e-9)
    x[20:40], x[77, 5] = x[:20], np.inf
    with pytest.raises(sp.StreamPCAError, match="row 77, column 5"):
        sp.pca(write_zarr(tmp_path / "y.zarr", x, (20, 300)), 3, solver=solver)
