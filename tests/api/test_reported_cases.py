"""Inputs modeled on bug reports against other tools. Covariances here divide by N − 1."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from sklearn.decomposition import PCA

import streampca as sp
from tests.helpers import (
    assert_moments_match,
    create_rows,
    measure_peak_bytes,
    open_counting_array,
    write_zarr,
)


@pytest.mark.parametrize("offset", [0, 1e3, 1e4, 1e5])
def test_two_float32_rows_with_large_offset(offset):
    model = sp.pca(np.array([[offset + 1, offset], [offset, offset + 1]], "f4"), ddof=1)
    np.testing.assert_allclose(model.components[0], [0.5**0.5, -(0.5**0.5)], rtol=1e-15)
    np.testing.assert_allclose(model.variances, [1, 0], rtol=1e-15, atol=0)


def test_sparse_matrix_with_dense_offset_column():
    x = scipy.sparse.random(400, 8, 0.1, random_state=0).toarray()
    x[:, 3] = create_rows(400, 1, 1e8)[:, 0]
    assert_moments_match(sp.accumulate(scipy.sparse.csr_matrix(x)), x)


def test_float32_mean_is_exact_beyond_2_to_the_24_rows():
    moments = sp.accumulate(da.ones((20_000_000, 2), dtype="f4", chunks=-1))
    assert moments.mean.tolist() == [1, 1]
    assert not moments.covariance(1).any()


def test_whitening_does_not_amplify_rounding():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((n, 10)))[0] for n in (1000, 10))
    x = left * np.geomspace(1, 3e-9, 10) @ right
    for precision in ("double", "single"):
        assert np.abs(sp.pca(x, whiten=True, precision=precision).transform(x)).max() < 6


def test_flat_spectrum_matches_full_svd():
    x = np.random.default_rng(0).random((1000, 1000))
    model, full = sp.pca(da.from_array(x, 250), 5, ddof=1), PCA(5, svd_solver="full").fit(x)
    np.testing.assert_allclose(model.variances, full.explained_variance_, rtol=1e-12)
    np.testing.assert_allclose(model.components, full.components_, atol=1e-10)


@pytest.mark.parametrize(
    "create_source", [np.asarray, da.from_array, lambda x: iter([x]), np.ndarray.tolist]
)
def test_complex_values_are_rejected(create_source):
    with pytest.raises(sp.StreamPCAError, match="Complex data not supported"):
        sp.pca(create_source(create_rows() + 1j))


@pytest.mark.parametrize("chunks", [1448, 724])
def test_constant_columns_have_zero_variance(chunks):
    x = da.from_array(np.tile([1.81, 0.576], (1448, 1)), (chunks, 2))
    moments = sp.accumulate(x, workers=2)
    assert moments.variance(1).tolist() == [0, 0]
    assert np.isnan(moments.correlation()).all()
    model = sp.pca(moments, standardize=True, whiten=True)
    assert np.isfinite(model.components).all()
    assert not model.transform(x).compute().any()


def test_window_is_accurate_after_large_values_expire():
    accumulator = sp.Accumulator(window=3)
    for row in [1e12, 1e12 + 3], [1e7, 2e7], [5, 7], [8, 6], [7, 9]:
        moments = accumulator.update(row).moments
    assert moments.covariance(1)[0, 1] == pytest.approx(-1 / 3, rel=1e-14)
    assert moments.correlation()[0, 1] == pytest.approx(-1 / 7, rel=1e-14)


@pytest.mark.parametrize("chunk_rows", [1000, 1])
def test_last_chunk_with_fewer_rows_than_components(chunk_rows):
    x = create_rows(1041, 120)
    model = sp.pca(da.from_array(x, (chunk_rows, -1)), 100)
    np.testing.assert_allclose(model.variances, sp.pca(x, 100).variances, rtol=1e-12)


def test_empty_and_zero_weight_states_merge():
    accumulator = sp.Accumulator.from_moments(sp.Moments() + sp.Moments())
    accumulator.update([[1e9, 1], [2, 3]], weights=[0, 0])
    zero_weight_moments = accumulator.moments
    accumulator.update([20, 20]).update([30, 30])
    for moments in accumulator.moments, zero_weight_moments + sp.accumulate([[20, 20], [30, 30]]):
        assert moments.covariance(1).tolist() == [[50, 50], [50, 50]]


@pytest.mark.parametrize(("shape", "chunks"), [((10, 10), (5, 5)), ((100, 1000), (100, 50))])
def test_column_chunks(shape, chunks, tmp_path):
    x = np.random.default_rng(0).random(shape)
    for source in da.from_array(x, chunks), write_zarr(tmp_path / "x.zarr", x, chunks):
        assert_moments_match(sp.accumulate(source), x)


@pytest.mark.parametrize(("feature_count", "message"), [(32_767, "LAPACK"), (262_144, "549.8 GB")])
def test_too_many_features_are_rejected_before_reading(feature_count, message):
    def fail_on_compute(block):
        raise AssertionError("a block was computed")

    x = da.zeros((40_000, feature_count), chunks=(10, -1)).map_blocks(
        fail_on_compute, meta=np.empty((0, 0))
    )
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.pca(x, None if feature_count < 40_000 else 5, solver="scatter")


def test_each_chunk_is_read_once(tmp_path):
    array, reads = open_counting_array(write_zarr(tmp_path / "x.zarr", create_rows(1000), (70, 4)))
    sp.pca(array, 2, workers=2)
    assert sorted(reads) == sorted(f"c/{i}/{j}" for i in range(15) for j in range(2))


def test_all_zero_input(tmp_path):
    zeros = np.zeros((100, 3))
    for source in zeros, write_zarr(tmp_path / "x.zarr", zeros):
        model = sp.pca(source, 0.9, whiten=True, absent="fill")
        assert model.variances.tolist() == model.variance_ratio.tolist() == [0]
        assert not model.transform(source).any()


def test_inputs_are_not_modified():
    x = create_rows()
    x.flags.writeable = False
    for source in x, da.from_array(x, 100).persist():
        assert_moments_match(sp.pca(source), create_rows())
        np.testing.assert_array_equal(np.asarray(source), create_rows())


def test_fit_transform_equals_fit_then_transform():
    x = create_rows()
    np.testing.assert_array_equal(
        sp.StreamingPCA(3).fit_transform(x), sp.StreamingPCA(3).fit(x).transform(x)
    )


def test_integer_correlation_has_bounded_memory():
    x = np.random.default_rng(0).integers(0, 3, (10_000, 500))
    parts, results = np.split(x, 10), []
    assert (
        measure_peak_bytes(lambda: results.append(sp.accumulate(iter(parts)).correlation())) < 40e6
    )
    np.testing.assert_allclose(results[0], np.corrcoef(x.T), rtol=0, atol=1e-14)
