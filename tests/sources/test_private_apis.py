"""The internals of zarr, SciPy and xarray that the array readers use. These fail if one changes."""

import asyncio
import json

import numpy as np
import pytest
import xarray as xr
import zarr
from scipy.io import netcdf_file
from zarr.storage import MemoryStore, WrapperStore

from streampca.sources.groups.scipy_private_api import parse_netcdf3_header
from streampca.sources.xarray import is_loaded
from streampca.sources.zarr import private_api


def test_coroutines_run_on_the_event_loop_of_zarr():
    loops = set()

    class LoopRecordingStore(WrapperStore):
        async def get(self, *args, **kwargs):
            loops.add(asyncio.get_running_loop())
            return await super().get(*args, **kwargs)

    array = zarr.create_array(LoopRecordingStore(MemoryStore()), data=np.arange(1, 4))
    array[...]
    assert private_api.run_coroutine((array.store_path / "zarr.json").get()) is not None
    assert len(loops) == 1


def test_wrapper_stores_are_unwrapped():
    store = MemoryStore()
    assert private_api.unwrap_store(WrapperStore(WrapperStore(store))) is store


@pytest.mark.parametrize(
    ("zarr_format", "metadata_key", "chunk_key"), [(2, ".zarray", "1.0"), (3, "zarr.json", "c/1/0")]
)
def test_zarr_metadata_matches_the_store(tmp_path, zarr_format, metadata_key, chunk_key):
    array = zarr.create_array(
        tmp_path, data=np.ones((4, 2)), chunks=(2, 2), zarr_format=zarr_format
    )
    stored = json.loads((tmp_path / metadata_key).read_text())
    assert private_api.get_metadata_document(array) == (metadata_key, stored)
    assert private_api.get_chunk_key_encoder(array)((1, 0)) == chunk_key
    assert (tmp_path / chunk_key).exists()


def test_scipy_exposes_netcdf3_offsets_and_attributes(tmp_path):
    path, expected = tmp_path / "x.nc", np.arange(6.0).reshape(2, 3)
    with netcdf_file(path, "w") as dataset:
        dataset.title = "test"
        dataset.createDimension("row", 2)
        dataset.createDimension("column", 3)
        variable = dataset.createVariable("v", "f8", ("row", "column"))
        variable[:], variable.units = expected, "K"
    nodes, layouts = parse_netcdf3_header(path)
    assert nodes[""].attrs == {"title": "test"}
    assert nodes["v"] == ({"units": "K"}, (2, 3), np.dtype(">f8"), ("row", "column"))
    content = path.read_bytes()
    np.testing.assert_array_equal(np.ndarray((2, 3), ">f8", content, *layouts["v"]), expected)
    # SciPy warns, which fails the test, if the map of a truncated file cannot be closed.
    path.write_bytes(content[:-8])
    with pytest.raises(ValueError, match="shape"):
        parse_netcdf3_header(path)


def test_xarray_reports_whether_a_variable_is_loaded(tmp_path):
    xr.DataArray(np.ones((2, 3))).to_netcdf(tmp_path / "x.nc", engine="h5netcdf")
    with xr.open_dataarray(tmp_path / "x.nc", engine="h5netcdf") as array:
        assert not is_loaded(array.variable)
        assert is_loaded(array.load().variable)
