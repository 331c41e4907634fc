"""Scores written as an element of a Zarr group."""

import anndata
import numpy as np
import pytest
import xarray as xr
import zarr

import streampca as sp
from tests.helpers import create_rows, snapshot_directory

X = create_rows(20, 3)
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_anndata_sees_scores_in_consolidated_store(tmp_path, zarr_format):
    path = tmp_path / "counts.zarr"
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    anndata.io.write_elem(group, "/", anndata.AnnData(X))
    zarr.consolidate_metadata(path)
    for component_count in 3, 2:
        model = sp.pca(path, component_count)
        model.transform(path, path / "obsm" / "X_pca")
        scores = anndata.read_zarr(path).obsm["X_pca"]
        np.testing.assert_allclose(scores, model.transform(X), atol=1e-12)
        assert zarr.open_consolidated(path, mode="r")["obsm/X_pca"].shape == scores.shape
    assert sp.accumulate(path / "obsm" / "X_pca").count == len(X)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("chunks", [None, {}])
def test_sibling_of_xarray_input_is_allowed(tmp_path, zarr_format, chunks):
    path, model = tmp_path / "climate.zarr", sp.pca(X, 2)
    xr.Dataset({"sst": (("time", "x"), X)}).to_zarr(path, zarr_format=zarr_format)
    for _ in range(2):
        dataset = xr.open_zarr(path, chunks=chunks)
        model.transform(dataset, path / "scores", variable="sst")
    model.monitor(dataset.sst, path / "distances")
    dataset = xr.open_zarr(path, chunks=chunks, consolidated=True)
    np.testing.assert_allclose(dataset.scores, model.transform(X), atol=1e-12)
    assert dataset.distances.dims == ("sample", "distances_component")
    before = snapshot_directory(tmp_path)
    anomaly = dataset.sst if chunks is None else dataset.sst - dataset.sst.mean("time")
    for out in path, path / "sst":
        with pytest.raises(sp.StreamPCAError, match="also an input"):
            model.transform(anomaly, out, overwrite=True)
    assert snapshot_directory(tmp_path) == before


def test_unconsolidated_group_metadata_is_unchanged(tmp_path):
    zarr.create_group(path := tmp_path / "group.zarr")
    before = (path / "zarr.json").read_bytes()
    sp.pca(X, 2).transform(X, path / "scores")
    assert (path / "zarr.json").read_bytes() == before
    assert list(zarr.open_group(path, mode="r")) == ["scores"]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_output_is_default_variable_only_without_other_arrays(tmp_path, zarr_format):
    group = zarr.create_group(path := tmp_path / "group.zarr", zarr_format=zarr_format)
    group.create_array("X", data=X)
    for _ in range(2):
        sp.pca(path, 2).transform(path, path / "scores")
    np.testing.assert_allclose(sp.accumulate(path).mean, X.mean(axis=0))
    assert sp.accumulate(path, variable="scores").mean.shape == (2,)
    del group["X"]
    assert sp.accumulate(path).mean.shape == (2,)
