"""The scatter, Gram and Krylov solvers give the same results on the same data."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import streampca as sp
from tests.decomposition.solvers.spectra import WIDE_SOLVERS, X, create_rows_with_spectrum
from tests.helpers import (
    REFERENCE_DATA_DIRECTORY,
    load_reference_results,
    requires_reference_data,
    write_zarr,
)

X_WITH_NAN = X.copy()
X_WITH_NAN[:, 5:300:3] = X_WITH_NAN[7, 400] = X_WITH_NAN[90, 0] = np.nan
X_WITH_NAN[:, 600] = 1.81


def assert_models_match(model, expected, x):
    np.testing.assert_allclose(model.variances, expected.variances, rtol=1e-9)
    np.testing.assert_allclose(model.variance_ratio, expected.variance_ratio, rtol=1e-9)
    np.testing.assert_allclose(model.dropped_variance, expected.dropped_variance, rtol=1e-7)
    max_std = np.sqrt(np.nanmax(expected.moments.variance()))
    np.testing.assert_allclose(model.mean, expected.mean, rtol=4e-16, atol=1e-14 * max_std)
    # The Krylov error is its residual, 1e-6, divided by a relative eigengap of a few percent.
    tolerance = 2e-5 if model.solver == "krylov" else 1e-9
    np.testing.assert_allclose(model.components, expected.components, atol=tolerance)
    scores = expected.transform(x, dtype="f8")
    np.testing.assert_allclose(
        model.transform(x, dtype="f8"), scores, atol=tolerance * np.nanmax(np.abs(scores))
    )
    assert (model.count, model.masked.tolist()) == (expected.count, expected.masked.tolist())


@pytest.mark.parametrize("solver", WIDE_SOLVERS)
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {}),
        (X, {"standardize": True, "whiten": True, "ddof": 1}),
        (X - 1e6 + 0.1, {"center": False, "standardize": True}),
        (X, {"weights": np.arange(120) % 4, "rows": slice(3, None, 2), "exclude": [0, 299]}),
        (X, {"feature_weights": np.linspace(0, 2, 700)}),
        (X - 1e6 + 9, {"preprocess": ["normalize_total", "log1p", "l2"], "columns": slice(600)}),
        (X_WITH_NAN, {"missing": "drop", "standardize": True}),
        (X_WITH_NAN, {"missing": "drop_columns"}),
        (X_WITH_NAN, {"missing": "mean", "weights": np.linspace(1, 2, 120)}),
        ((X % 7).astype("u1"), {}),
    ],
)
@pytest.mark.usefixtures("each_read_path")
def test_wide_solvers_match_scatter_for_each_option(tmp_path, solver, x, options):
    path = write_zarr(tmp_path / "x.zarr", x, (25, 300))
    sp.save(sp.pca(path, 4, solver=solver, workers=2, **options), tmp_path / "m.npz")
    model = sp.load(tmp_path / "m.npz")
    assert (model.solver, model.moments) == (solver, None)
    assert_models_match(model, sp.pca(x, 4, solver="scatter", **options), x)


@pytest.mark.parametrize("solver", WIDE_SOLVERS)
@pytest.mark.usefixtures("each_read_path")
def test_wide_solvers_accept_each_source_type(solver, tmp_path):
    x = np.where(np.abs(X - 1e6) > 0.12, X - 1e6, 0)
    x[:, 9] += 1e8
    np.save(tmp_path / "x.npy", x)
    dask_array, expected = da.from_array(x, (50, 333)), sp.pca(x, 3)
    for source in (
        tmp_path / "x.npy",
        dask_array,
        dask_array[dask_array[:, 9] > 0],
        [x[:9], x[9:]],
        sparse.csr_array(x),
    ):
        assert_models_match(sp.pca(source, 3, solver=solver), expected, x)


@pytest.mark.parametrize("solver", ["scatter", *WIDE_SOLVERS])
@pytest.mark.parametrize(
    "variances",
    [
        np.linspace(1.02, 1, 250),
        np.r_[np.full(4, 9.0), np.full(50, 4.0), np.linspace(3.9, 1, 150)],
        np.r_[5, 5 - 1e-7, np.full(200, 5 - 2e-7)],
        np.r_[7.0, 3, 1, np.zeros(9)],
        10.0 ** -np.arange(10),
    ],
    ids=["flat", "repeated", "clustered", "low rank", "steep"],
)
@pytest.mark.usefixtures("each_read_path")
def test_ill_conditioned_spectra_are_accurate(solver, variances):
    model = sp.pca(create_rows_with_spectrum(variances, 300, 640), 8, solver=solver)
    np.testing.assert_allclose(model.variances, variances[:8], rtol=1e-8)
    np.testing.assert_allclose(model.components @ model.components.T, np.eye(8), atol=1e-12)


@pytest.mark.parametrize("solver", ["scatter", *WIDE_SOLVERS])
@pytest.mark.usefixtures("each_read_path")
def test_mixed_scales_and_large_offsets_are_accurate(solver):
    x = np.random.default_rng(0).standard_normal((60, 600))
    x[:, :3] *= 1e8
    x[:, 10:20] += 1e12
    centered = x - x[0]
    centered -= centered.mean(axis=0)
    large = np.linalg.qr(centered[:, :3])[0]
    residuals = centered - large @ (large.T @ centered)
    expected = (
        np.r_[np.linalg.svd(centered)[1][:3], np.linalg.svd(residuals[:, 3:])[1][:5]] ** 2 / 60
    )
    np.testing.assert_allclose(sp.pca(x, 8, solver=solver).variances, expected, rtol=1e-9)


@pytest.mark.parametrize("solver", WIDE_SOLVERS)
@pytest.mark.parametrize("x", [np.ones((5, 4)), np.eye(3), np.c_[np.arange(9.0), np.zeros(9)]])
@pytest.mark.usefixtures("each_read_path")
def test_wide_solvers_handle_small_and_constant_data(solver, x):
    model, expected = (sp.pca(x, x.shape[1], solver=name) for name in (solver, "scatter"))
    np.testing.assert_allclose(model.variances, expected.variances, rtol=1e-12)
    np.testing.assert_allclose(
        model.components @ model.components.T, np.eye(x.shape[1]), atol=1e-14
    )


def test_gram_accepts_fraction_or_all_components():
    for n_components in 0.9, None:
        model, expected = (
            sp.pca(X - 1e6, n_components, solver=name) for name in ("gram", "scatter")
        )
        np.testing.assert_allclose(model.variances, expected.variances, rtol=1e-8)


@requires_reference_data
def test_nci60_matches_published_values():
    case = load_reference_results()["pca"]["nci60_scaled"]
    model = sp.pca(REFERENCE_DATA_DIRECTORY / case["file"], standardize=True, ddof=1)
    assert (model.solver, model.n_components) == ("gram", 64)
    np.testing.assert_allclose(np.sqrt(model.variances[:8]), case["sdev"], atol=case["atol"])


@pytest.mark.parametrize("solver", ["scatter", *WIDE_SOLVERS])
@pytest.mark.usefixtures("each_read_path")
def test_tiny_scales_are_accurate_and_overflow_is_rejected(solver):
    x = np.random.default_rng(0).standard_normal((50, 4))
    tiny, unscaled = (
        sp.pca(x * factor, 2, standardize=True, solver=solver) for factor in (2.0**-470, 1)
    )
    np.testing.assert_allclose(tiny.variances, unscaled.variances, rtol=1e-12)
    with pytest.raises(sp.StreamPCAError, match="underflow"):
        sp.pca(x * 2.0**-500, 2, standardize=True, solver=solver)
    with pytest.raises(sp.StreamPCAError, match="overflow"):
        sp.pca(x, 2, feature_weights=[1e200, 1, 1, 1], solver=solver)


@pytest.mark.parametrize("solver", ["scatter", *WIDE_SOLVERS])
@pytest.mark.parametrize("feature_count", [100, 900])
@pytest.mark.usefixtures("each_read_path")
def test_large_columns_do_not_corrupt_small_variances(solver, feature_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((300, feature_count))
    x[:, : feature_count // 2] = 1e8 * rng.standard_normal((300, 1))
    centered = x - x.mean(axis=0)
    large, small = (
        centered[:, :1] / np.linalg.norm(centered[:, 0]),
        centered[:, feature_count // 2 :],
    )
    expected = np.linalg.svd(small - large @ (large.T @ small))[1][:2] ** 2 / 300
    np.testing.assert_allclose(sp.pca(x, 3, solver=solver).variances[1:], expected, rtol=1e-8)


@pytest.mark.parametrize("solver", WIDE_SOLVERS)
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.usefixtures("each_read_path")
def test_batch_dtype_may_differ_from_declared_dtype(solver, workers):
    counts = (1000 + 9 * np.random.default_rng(0).standard_normal((50, 600))).astype("i2")
    timestamps = 2**60 + counts.astype("i8")
    for source in [
        np.ma.masked_greater(counts, 1015),
        da.from_array(counts, 20).map_blocks(lambda block: block / 7, dtype="i2"),
        [timestamps[:20], timestamps[20:].astype("u8")],
    ]:
        model = sp.pca(source, 2, missing="mean", solver=solver, workers=workers)
        np.testing.assert_allclose(
            model.variances, sp.pca(source, 2, missing="mean").variances, rtol=1e-9
        )
