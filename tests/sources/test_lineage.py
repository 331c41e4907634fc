"""The stored data behind each kind of lazy object."""

import os
from types import SimpleNamespace

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import streampca as sp
from streampca.sources.lineage import find_lineage
from tests.helpers import create_rows, write_zarr

X = create_rows(20, 3)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lineage")
    np.save(directory / "x.npy", X)
    write_zarr(directory / "x.zarr", X)
    FRAME.to_csv(directory / "x.csv", index=False)
    FRAME.to_parquet(directory / "x.parquet")
    (directory / "table").mkdir()
    FRAME.to_parquet(directory / "table" / "part.parquet")
    dataset = xr.Dataset(dict.fromkeys(("sst", "slp"), (("time", "x"), X)))
    dataset.to_zarr(directory / "group.zarr", consolidated=False)
    dataset.to_netcdf(directory / "x.nc", engine="h5netcdf")
    dataset.to_netcdf(directory / "classic.nc", engine="scipy")
    return directory


def open_anomaly(path, **options):
    variable = xr.open_dataset(path, chunks={}, **options).sst
    return variable - variable.mean("time")


def create_closure_array():
    array = zarr.open_array("x.zarr", mode="r")
    return da.from_delayed(dask.delayed(lambda: array[...])(), X.shape, X.dtype)


CASES = {
    "parquet": (lambda: dd.read_parquet("x.parquet") * 2, "x.parquet"),
    "parquet_arrow": (
        lambda: dd.read_parquet(os.path.abspath("x.parquet"), filesystem="arrow"),
        "x.parquet",
    ),
    "parquet_directory": (lambda: dd.read_parquet("table")[["a", "b"]], "table"),
    "parquet_values": (lambda: dd.read_parquet("x.parquet").to_dask_array(True), "x.parquet"),
    "csv": (lambda: dd.read_csv("*.csv") * 2, "x.csv"),
    "csv_values": (lambda: dd.read_csv("x.csv").values, "x.csv"),
    "from_map": (lambda: dd.from_map(pd.read_csv, ["x.csv"]), "x.csv"),
    "delayed": (lambda: da.from_delayed(dask.delayed(np.load)("x.npy"), X.shape, float), "x.npy"),
    "closure": (create_closure_array, "x.zarr"),
    "dask_zarr": (lambda: da.from_zarr("x.zarr").rechunk(5).astype("f4"), "x.zarr"),
    "dask_hdf5": (lambda: da.from_array(h5py.File("x.nc")["sst"]) + 1, "x.nc"),
    "frame_from_zarr": (lambda: dd.from_dask_array(da.from_zarr("x.zarr")), "x.zarr"),
    "xarray_zarr": (lambda: open_anomaly("group.zarr", consolidated=False), "group.zarr/sst"),
    "xarray_netcdf": (lambda: open_anomaly("x.nc"), "x.nc"),
    "xarray_classic": (lambda: open_anomaly("classic.nc"), "classic.nc"),
    "xarray_unchunked": (lambda: xr.open_dataset("x.nc").sst.drop_encoding(), "x.nc"),
    "memmap_view": (lambda: np.asarray(np.load("x.npy", "r"))[2:], "x.npy"),
    "memmap_frame": (lambda: pd.DataFrame(np.load("x.npy", "r"), copy=False), "x.npy"),
    "generator": (lambda: (np.load(path) for path in ["x.npy"]), "x.npy"),
    "lazy_scores": (lambda: sp.pca(X, 2).transform(da.from_zarr("x.zarr")), "x.zarr"),
}


@pytest.mark.parametrize("case", CASES)
def test_lineage_names_the_stored_input_and_nothing_else(case, data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)
    create_object, path = CASES[case]
    names, expected = find_lineage(create_object()), os.path.realpath(path)
    assert expected in names
    assert all(f"{name}/".startswith(f"{expected}/") for name in names)


def test_lineage_of_a_reader_is_its_open_file(data_directory):
    with pd.read_csv(data_directory / "x.csv", chunksize=5) as reader:
        assert find_lineage(reader) == [os.path.realpath(data_directory / "x.csv")]


def test_column_names_and_configuration_are_not_inputs(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)
    configuration = SimpleNamespace(output="x.npy", scale=2)
    frame = dd.from_pandas(FRAME.rename(columns={"a": "table"}))[["table"]]
    assert find_lineage(frame.map_partitions(lambda part: part * configuration.scale)) == []
    settings = {"output": "x.npy", "scale": 2}
    assert find_lineage(batch * settings["scale"] for batch in [X]) == []
