"""The CPU kernels agree with the general computation."""

import numpy as np
import pytest

import streampca as sp
from streampca.backends.cpu.backend import BLAS_BACKEND, CPU_BACKEND
from streampca.stats.scatter.dense import compute_block_state
from tests.helpers import assert_moments_match, create_rows, write_zarr


def test_numpy_buffer_size_is_restored():
    before = np.getbufsize()
    sp.accumulate(create_rows(3000))
    assert np.getbufsize() == before


@pytest.mark.parametrize(("feature_count", "dtype"), [(128, "f4"), (60, "u1"), (200, "u1")])
def test_large_blocks_of_narrow_and_int8_rows_are_accurate(feature_count, dtype, tmp_path):
    x = (np.random.default_rng(0).random((48_000, feature_count)) < 0.3) * (
        255 if dtype == "u1" else 0.1
    )
    path = write_zarr(tmp_path / "x.zarr", x := x.astype(dtype), x.shape, compressors=None)
    assert_moments_match(sp.accumulate(path).select(slice(0, None, 20)), x[:, ::20])


@pytest.mark.parametrize("feature_count", [1, 47, 64, 160, 161, 170, 204, 205, 342, 513])
@pytest.mark.parametrize("backend", [BLAS_BACKEND, CPU_BACKEND])
def test_extreme_uint8_values_are_exact_for_any_tile_shape(feature_count, backend):
    x = np.random.default_rng(feature_count).choice(
        np.array([0, 1, 255], "u1"), (5000, feature_count)
    )
    values = x.astype("f8")
    sums = values.sum(axis=0)
    expected = (len(x) * (values.T @ values) - np.outer(sums, sums)) / len(x)
    state = compute_block_state(x, backend=backend)
    np.testing.assert_array_equal(np.tril(state.scatter_lower), np.tril(expected))


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "i2", "u1", "i8"])
@pytest.mark.parametrize("feature_count", [2, 17, 64])
def test_narrow_column_major_data_is_accurate(dtype, feature_count):
    x = np.asfortranarray(create_rows(4999, feature_count, offset=100).astype(dtype))
    if dtype == "i8":
        # More digits than float64 has, at an offset of under 1e12 times the standard deviation.
        x = x * 1_000_003 + 2**60
    weights = np.linspace(0, 2, len(x))
    assert_moments_match(sp.accumulate(x), x)
    assert_moments_match(sp.accumulate(x, weights=weights), x, weights)
    assert_moments_match(sp.accumulate(x, precision="single"), x, tolerance=3e-5)
    model = sp.pca(x, 2)
    scores = [model.transform(rows, dtype="f8") for rows in (x, np.ascontiguousarray(x))]
    np.testing.assert_allclose(*scores, rtol=0, atol=1e-13 * model.variances[0] ** 0.5)
