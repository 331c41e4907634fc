"""AnnData on disk and in memory, and agreement with scanpy."""

import json
import shutil
import warnings

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.cli.commands import main
from streampca.schema.row_set import RowSet
from streampca.sources import batching
from streampca.sources.discovery import SourceOpener
from streampca.sources.sparse import stored as stored_sparse
from tests.helpers import REFERENCE_DATA_DIRECTORY, assert_moments_match, requires_reference_data

SINGLE_CELL = REFERENCE_DATA_DIRECTORY / "singlecell"
COUNTS = np.random.default_rng(0).poisson(np.linspace(0.1, 2, 12), (90, 12)).astype("f4")
COUNTS[40:43] = 0
GENES = [f"g{number}" for number in range(12)]
IS_HIGHLY_VARIABLE = np.arange(10) % 3 == 0
PREPROCESSING = ["normalize_total", "log1p"]
LAYOUTS = {"dense": np.array, "csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}


def call_without_warnings(function, *args, **kwargs):
    """For calls into other libraries, which emit deprecation warnings."""
    with warnings.catch_warnings(action="ignore"):
        return function(*args, **kwargs)


def create_anndata(layout="csr"):
    obs = pd.DataFrame(index=[f"c{number}" for number in range(90)])
    data = ad.AnnData(LAYOUTS[layout](COUNTS), obs, pd.DataFrame(index=GENES))
    data.raw = data.copy()
    data = data[:, :10].copy()
    data.var["highly_variable"] = IS_HIGHLY_VARIABLE
    data.layers["double"] = data.X * 2
    data.obsm["X_pca"] = COUNTS[:, :3]
    return data


def create_source(data, directory, kind):
    if kind == "memory":
        return data
    with ad.settings.override(allow_write_nullable_strings=True):
        if kind in ("h5ad", "backed"):
            call_without_warnings(data.write_h5ad, path := directory / "x.h5ad", compression="gzip")
            return (
                call_without_warnings(ad.read_h5ad, path, backed="r") if kind == "backed" else path
            )
        call_without_warnings(data.write_zarr, path := directory / "x.zarr")
    return shutil.make_archive(path, "zip", directory, "x.zarr") if kind == "zip" else path


@pytest.fixture
def short_batches(monkeypatch):
    for module in batching, stored_sparse:
        monkeypatch.setattr(module, "SPARSE_BATCH_VALUES", 200)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["h5ad", "zarr", "zip", "memory", "backed"])
def test_every_format_and_layout(tmp_path, kind, layout, short_batches):
    source, x = create_source(create_anndata(layout), tmp_path, kind), COUNTS[:, :10]
    model = sp.pca(source, 2, workers=2)
    assert_moments_match(model, x)
    assert model.feature_names == GENES[:10]
    assert_allclose(model.transform(source, dtype="f8"), model.transform(x, dtype="f8"), atol=1e-12)
    assert_moments_match(
        sp.accumulate(source, variable="double", rows=slice(5, 70, 3)), 2 * x[5:70:3]
    )
    assert_moments_match(sp.accumulate(source, variable="X_pca"), x[:, :3])
    assert sp.accumulate(source, variable="raw").feature_names == GENES
    for variable in "X", "raw":
        selected = sp.accumulate(source, variable=variable, columns="highly_variable")
        assert_moments_match(selected, x[:, IS_HIGHLY_VARIABLE])
    with pytest.raises(sp.StreamPCAError, match="no matrix named 'z'.* X, layers/double, obsm"):
        sp.accumulate(source, variable="z")
    with pytest.raises(sp.StreamPCAError, match="can only be its rows"):
        sp.accumulate(source, sample_dims=1)


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_every_entry_point(tmp_path, kind, short_batches):
    from distributed import Client

    path, x = create_source(create_anndata(), tmp_path, kind), COUNTS[:, :10]
    assert_moments_match(sp.merge([sp.accumulate(path, part=(i, 3)) for i in range(3)]), x)
    assert_moments_match(sp.StreamingPCA(2).fit(path).moments_, x)
    for _ in range(2):
        assert_moments_match(sp.accumulate(path, checkpoint=tmp_path / "run.npz"), x)
        assert_moments_match(model := sp.update(tmp_path / "model.npz", path, 2), x)
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1"}
    with Client(n_workers=1, threads_per_worker=2, dashboard_address=None, **options) as client:
        assert_moments_match(sp.accumulate(path, client=client), x)
    arguments = ["fit", str(path), "--columns", "highly_variable", "--json"]
    assert json.loads(CliRunner().invoke(main, arguments).stdout)["feature_names"] == GENES[:10:3]
    model.transform(path, tmp_path / "scores.nc")
    assert_array_equal(
        xr.load_dataset(tmp_path / "scores.nc", engine="h5netcdf").cell[:2], ["c0", "c1"]
    )


def test_genes_are_matched_by_name(tmp_path):
    data = create_anndata()
    assert_moments_match(sp.accumulate([data[:50], data[50:, ::-1].copy()]), COUNTS[:, :10])
    call_without_warnings(setattr, data, "var_names", ["a", "b", "a", "a-1", "a", *"cdefg"])
    names = sp.accumulate(data).feature_names
    call_without_warnings(data.var_names_make_unique)
    assert names == list(data.var_names)


def test_update_of_growing_matrix(tmp_path):
    path = create_source(create_anndata()[:50].copy(), tmp_path, "h5ad")
    assert_moments_match(sp.update(tmp_path / "model.npz", path), COUNTS[:50, :10])
    with h5py.File(path, "a") as file:
        file["X/data"].resize(len(file["X/data"]) + 5, 0)
    assert sp.update(tmp_path / "model.npz", path).count == 50
    with pytest.raises(sp.StreamPCAError, match="still being written"):
        sp.accumulate(path)
    assert_moments_match(
        sp.update(tmp_path / "model.npz", create_source(create_anndata(), tmp_path, "h5ad")),
        COUNTS[:, :10],
    )


def test_corrupt_or_oversized_matrix_is_rejected(tmp_path, monkeypatch):
    for name, index, value, message in [
        ("indices", -1, 10, "row 89 has the index 10, outside 0 to 9"),
        ("indptr", 20, 10**6, "indptr is out of order or out of range"),
    ]:
        with h5py.File(path := create_source(create_anndata(), tmp_path, "h5ad"), "a") as file:
            file["X"][name][index] = value
        with pytest.raises(sp.StreamPCAError, match=message):
            sp.accumulate(path)
    monkeypatch.setattr(stored_sparse, "_MAX_CSC_VALUES", 100)
    with pytest.raises(sp.StreamPCAError, match=r"CSC.*adata.X.tocsr\(\)"):
        sp.accumulate(create_source(create_anndata("csc"), tmp_path, "h5ad"))


def test_absent_chunk_of_data(tmp_path):
    matrix = create_anndata().X
    with h5py.File(path := create_source(create_anndata(), tmp_path, "h5ad"), "a") as file:
        del file["X/data"]
        data = file.create_dataset("X/data", matrix.data.shape, "f4", chunks=(50,))
        data[:100], data[150:] = matrix.data[:100], matrix.data[150:]
    with pytest.raises(sp.StreamPCAError, match=r"\[100:150\] of .*X/data is not stored"):
        sp.accumulate(path)
    is_complete = (matrix.indptr[1:] <= 100) | (matrix.indptr[:-1] >= 150)
    assert_moments_match(sp.accumulate(path, absent="skip"), COUNTS[is_complete, :10])
    shutil.rmtree(
        (path := create_source(create_anndata(), tmp_path, "zarr")) / "X/data/c", ignore_errors=True
    )
    (path / "X/data/0").unlink(missing_ok=True)
    with pytest.raises(sp.StreamPCAError, match="X/data is not stored"):
        sp.accumulate(path)


def test_skewed_density_keeps_batches_small(tmp_path, short_batches):
    dense_rows = np.random.default_rng(0).random((200, 10))
    matrix = scipy.sparse.csr_matrix(x := np.vstack([dense_rows, np.zeros((4000, 10))]))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        ad.io.write_elem(file, "m", matrix)
    (source,) = SourceOpener("m").open(tmp_path / "x.h5")
    batches = [batch.values for batch in source.read_batches(RowSet.from_bounds(0, 4200), None)]
    assert max(batch.nnz for batch in batches) <= 310
    assert_array_equal(scipy.sparse.vstack(batches).toarray(), x)


def load_cell_ranger(path):
    with h5py.File(path) as file:
        parts = [file["matrix"][name][()] for name in ("data", "indices", "indptr")]
        return scipy.sparse.csc_matrix(tuple(parts), file["matrix/shape"][()]).T.toarray()


@requires_reference_data
def test_real_files(tmp_path):
    old = call_without_warnings(ad.read_h5ad, SINGLE_CELL / "anndata_v0.7.8.h5ad")
    for name in "anndata_v0.7.8.h5ad", "anndata_v0.7.8.zarr.zip":
        for variable, matrix in ("X", old.X), ("raw", old.raw.X), ("sparse", old.layers["sparse"]):
            assert_moments_match(
                sp.accumulate(SINGLE_CELL / name, variable=variable), matrix.toarray()
            )
    for name in "anndata_v0.11.4.h5ad", "anndata_v0.11.4.zarr.zip":
        with pytest.raises(sp.StreamPCAError, match="no matrix named 'X'. It has no layer"):
            sp.accumulate(SINGLE_CELL / name)
    legacy = call_without_warnings(ad.read_h5ad, path := SINGLE_CELL / "10x_pbmc68k_reduced.h5ad")
    moments = sp.accumulate(path, variable="raw", columns="highly_variable")
    assert moments.feature_names == list(legacy.var_names[legacy.var.highly_variable])
    assert_moments_match(
        moments.select(range(9)), legacy.raw[:, moments.feature_names[:9]].X.toarray()
    )
    for path in path, SINGLE_CELL / "10x_pbmc68k_reduced.zarr.zip":  # noqa: B020
        assert sp.pca(path, 1, ddof=1).variances[0] == pytest.approx(40.35, abs=0.005)
    moments = sp.accumulate(SINGLE_CELL / "10x-10k-subset.zarr", columns=slice(3))
    assert (moments.count, len(moments.feature_names)) == (10_000, 3)
    path = shutil.copyfile(SINGLE_CELL / "10x_v3_filtered_feature_bc_matrix.h5", tmp_path / "x.h5")
    with h5py.File(path, "a") as file:
        file["matrix/features/feature_type"][500:] = b"Antibody"
    assert_allclose(sp.accumulate(path).mean, load_cell_ranger(path).mean(axis=0)[:500], rtol=1e-13)


@requires_reference_data
def test_raw_counts_match_reference_pipeline():
    path = SINGLE_CELL / "10x_v3_filtered_feature_bc_matrix.h5"
    x = load_cell_ranger(path).astype("f8")
    x = np.log1p(x / np.maximum(x.sum(axis=1, keepdims=True), 1) * 1e4)
    std = x.std(axis=0, ddof=1)
    left_vectors, singular_values, _ = np.linalg.svd((x - x.mean(0)) / np.where(std, std, 1), False)
    model = sp.pca(path, 10, preprocess=PREPROCESSING, standardize=True, ddof=1)
    assert_allclose(model.variances, singular_values[:10] ** 2 / (len(x) - 1), rtol=1e-12)
    assert_allclose(
        abs(model.transform(path)), abs(left_vectors * singular_values)[:, :10], atol=1e-9
    )


@requires_reference_data
@pytest.mark.parametrize(
    "name",
    ["10x_v3_filtered_feature_bc_matrix.h5", "10x_pbmc68k_reduced.zarr.zip", "10x-10k-subset.zarr"],
)
def test_agreement_with_scanpy(name):
    sc, path, options = call_without_warnings(pytest.importorskip, "scanpy"), SINGLE_CELL / name, {}
    with warnings.catch_warnings(action="ignore"):
        if name.endswith(".zip"):
            import zarr

            with zarr.storage.ZipStore(path) as store:
                data = ad.read_zarr(store)
            data.X, options = (
                data.layers["counts"],
                {"variable": "counts", "columns": "highly_variable"},
            )
        else:
            data = sc.read_10x_h5(path) if name.endswith(".h5") else ad.read_zarr(path)
        data.X = data.X.astype("f8")
        sc.pp.normalize_total(data, target_sum=1e4)
        sc.pp.log1p(data)
        sc.pp.scale(data)
        sc.pp.pca(data, 10, svd_solver="arpack", dtype="float64")
    model = sp.pca(path, 10, preprocess=PREPROCESSING, standardize=True, ddof=1, **options)
    assert_allclose(model.variances, data.uns["pca"]["variance"], rtol=1e-10)
    assert_allclose(model.variance_ratio, data.uns["pca"]["variance_ratio"], rtol=1e-10)
    assert_allclose(abs(model.transform(path, dtype="f8")), abs(data.obsm["X_pca"]), atol=1e-8)
