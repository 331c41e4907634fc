"""Sparse rows and preprocessing, against the same values in a dense array."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import streampca as sp
from streampca.backends.cpu import sparse_kernel
from tests.helpers import assert_moments_match, measure_peak_bytes, write_zarr


@pytest.fixture(autouse=True, params=["sparse kernel", "dense kernel"])
def select_kernel(request, monkeypatch):
    speedup = 0 if request.param == "sparse kernel" else 1e99
    monkeypatch.setattr(sparse_kernel, "_MIN_OPERATIONS_TO_COMPILE", 0)
    monkeypatch.setattr(sparse_kernel, "_DENSE_SPEEDUP", speedup)
    monkeypatch.setattr(sparse_kernel, "_TILE_VALUES", 3000)


def create_counts(n=2000, p=30, seed=0):
    rng = np.random.default_rng(seed)
    return rng.poisson(rng.random(p) * 0.3, (n, p)).astype("f4")


@pytest.mark.parametrize(
    "class_name", ["csr_array", "csr_matrix", "csc_array", "coo_matrix", "lil_array"]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_dense_column_with_a_large_mean_is_accurate(class_name, weighted):
    x = create_counts().astype("f8")
    x[:, 3] = 1e8 + np.random.default_rng(1).standard_normal(len(x))
    x[:, 4], x[:, 5], x[1:, 6] = 1.81, 0, 1e6
    weights = np.linspace(0, 2, len(x)) if weighted else None
    moments = sp.accumulate(getattr(sparse, class_name)(x), weights=weights)
    assert_moments_match(moments, x, weights)
    assert moments.variance()[4] == 0


def test_long_runs_of_one_value_are_accurate():
    x = np.where(np.random.default_rng(0).random((400_000, 3)) < 0.45, 0.1, 0)
    assert_moments_match(sp.accumulate(sparse.csr_array(x)), x)


def test_every_entry_point_accepts_sparse_rows():
    x = create_counts()
    rows = sparse.csr_array(x)
    lazy = da.from_array(x, (300, 11)).map_blocks(sparse.csr_matrix)
    batches = [rows[start : start + 90] for start in range(0, len(x), 90)]
    for source in lazy, batches, iter(batches):
        moments = sp.accumulate(source, columns=[20, 2, 12], rows=slice(5, None, 3))
        assert_moments_match(moments, x[5::3][:, [20, 2, 12]])
    for accumulator, expected in (sp.Accumulator(), x), (sp.Accumulator(window=200), x[-200:]):
        for index, batch in enumerate(batches):
            accumulator.update(batch if index % 3 else batch.toarray())
        assert_moments_match(accumulator, expected)
    model = sp.pca(x, 3)
    np.testing.assert_allclose(model.transform(rows[4]), model.transform(x[4]), atol=1e-6)
    np.testing.assert_allclose(model.transform(lazy).compute(), model.transform(x), atol=1e-6)


def test_duplicate_indices_are_summed_without_modifying_the_input():
    parts = np.uint8([200, 1, 200, 4]), np.array([2, 0, 2, 1]), np.array([0, 3, 4, 4])
    matrix = sparse.csr_array(parts, shape=(3, 3))
    assert_moments_match(sp.accumulate(matrix), [[1, 0, 400], [0, 4, 0], [0, 0, 0]])
    assert matrix.indices.tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize(
    ("class_name", "axis_name"), [("csr_array", "row"), ("csc_array", "column")]
)
@pytest.mark.parametrize("index", [3, -1])
def test_out_of_range_index_is_rejected(class_name, axis_name, index):
    matrix = getattr(sparse, class_name)(np.eye(3))
    matrix.indices[1] = index
    for call in sp.accumulate, sp.Accumulator().update, sp.pca(np.eye(3)).transform:
        with pytest.raises(sp.StreamPCAError, match=f"{axis_name} 1 has the index {index}"):
            call(matrix)


def test_missing_value_policies_match_dense_rows():
    x = create_counts()
    x[17, 4] = np.nan
    with pytest.raises(sp.StreamPCAError, match="NaN at row 17, column 4"):
        sp.accumulate(sparse.csr_array(x))
    for missing in "drop", "drop_columns", "mean":
        sparse_model, dense_model = (
            sp.pca(data, 2, missing=missing) for data in (sparse.csr_array(x), x)
        )
        np.testing.assert_allclose(sparse_model.variances, dense_model.variances, rtol=1e-13)
        scores = sparse_model.transform(sparse.csr_array(x), dtype="f8")
        np.testing.assert_allclose(scores, dense_model.transform(x, dtype="f8"), atol=1e-11)


def test_transform_is_accurate_and_does_not_densify():
    x = create_counts(p=2000).astype("f8") * (np.arange(2000) % 10 == 0)
    x[:, 3] = 1e9 + np.arange(len(x)) % 7
    model, rows = sp.pca(x, 3, columns=slice(400)), sparse.csr_array(x)
    np.testing.assert_allclose(model.transform(rows), model.transform(x), atol=1e-12)
    assert measure_peak_bytes(lambda: model.transform(rows)) < x[:, :400].nbytes / 2


def normalize_total(x, total=1e4):
    sums = x.sum(axis=1, keepdims=True, dtype="f8")
    return x / np.where(sums, sums, 1) * total


def normalize_l2(x):
    lengths = np.linalg.norm(x.astype("f8"), axis=1, keepdims=True)
    return x / np.where(lengths, lengths, 1)


@pytest.mark.parametrize("array_type", [np.array, sparse.csr_array])
@pytest.mark.parametrize(
    ("steps", "preprocess_directly"),
    [
        (["normalize_total", "log1p"], lambda x: np.log1p(normalize_total(x))[:, 3:20]),
        (
            "log1p,normalize_total:100",
            lambda x: normalize_total(np.log1p(x, dtype="f8"), 100)[:, 3:20],
        ),
        ("l2", lambda x: normalize_l2(x[:, 3:20])),
    ],
)
def test_preprocessing_is_saved_and_replayed(tmp_path, array_type, steps, preprocess_directly):
    x = create_counts()
    data = array_type(x)
    sp.save(sp.pca(data, 3, preprocess=steps, columns=slice(3, 20)), tmp_path / "m.npz")
    model, expected = sp.load(tmp_path / "m.npz"), sp.pca(preprocess_directly(x), 3)
    np.testing.assert_allclose(model.variances, expected.variances, rtol=1e-13)
    for source in data, write_zarr(tmp_path / "x.zarr", x, (500, 7)):
        scores = model.transform(source, dtype="f8")
        np.testing.assert_allclose(scores, expected.transform(preprocess_directly(x)), atol=1e-10)
    continued = sp.Accumulator.from_moments(model.moments).update(data)
    np.testing.assert_allclose(continued.moments.mean, expected.mean, rtol=1e-13)
    assert (sparse.csr_array(data).toarray() == x).all()


def test_invalid_preprocessing_is_rejected():
    x = create_counts()
    totals_model = sp.pca(x, 2, preprocess="normalize_total", columns=slice(5))
    subset_model = sp.pca(sp.accumulate(x, preprocess="l2"), 2, columns=slice(5))
    for call, message in [
        (lambda: sp.pca(x, preprocess="log"), "no step 'log'"),
        (lambda: sp.pca([[1, 2], [3, -4]], preprocess="log1p"), "-4 at row 1, column 1.*log1p"),
        (lambda: totals_model.transform(x[:, :5]), "over the 30 numeric columns"),
        (lambda: subset_model.transform(x), "only some of the columns"),
        (lambda: sp.accumulate(x) + sp.accumulate(x, preprocess="l2"), "preprocess"),
    ]:
        with pytest.raises(sp.StreamPCAError, match=message):
            call()


def test_large_integers_are_exact_and_duplicates_do_not_overflow():
    times = 2**60 + np.random.default_rng(0).integers(0, 100, (50, 2))
    model = sp.pca(sparse.csr_array(times), 1)
    assert_moments_match(model, times)
    np.testing.assert_allclose(model.transform(sparse.csr_array(times)), model.transform(times))
    flags = sparse.csr_array((np.ones(3, bool), [0, 0, 1], [0, 3, 3]), shape=(2, 2))
    assert sp.accumulate(flags).mean.tolist() == [0.5, 0.5]
    repeated = sparse.coo_array((np.uint8([200, 100]), ([0, 0], [0, 0])), shape=(2, 1))
    assert sp.accumulate(repeated).mean.tolist() == [150]


def test_long_columns_of_one_value_keep_their_digits():
    is_stored = np.random.default_rng(0).random((100_000, 6)) < 0.45
    counts, sums = is_stored.T.astype("f8") @ is_stored, is_stored.sum(axis=0)
    expected = (100_000 * counts - np.outer(sums, sums)) / 100_000**2 * 0.7**2
    covariance = sp.accumulate(sparse.csr_array(0.7 * is_stored)).covariance()
    assert np.abs(covariance - expected).max() <= 1e-14 * expected.max()
