"""One 3-D array in every file format and object type that has N-d arrays."""

import dask.array as da
import fsspec
import h5py
import numpy as np
import xarray as xr

from tests.helpers import (
    create_rows,
    write_zarr,
)

DIMS = ("time", "y", "x")

CUBE = create_rows(40, 30).reshape(40, 6, 5)


def to_data_array(cube=CUBE):
    return xr.DataArray(cube, dims=DIMS, name="v")


def write_hdf5(path, x, name="v", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=x, **options)
    return path


def write_netcdf(path, x, engine="h5netcdf", **options):
    to_data_array(x).to_netcdf(path, engine=engine, **options)
    return path


def write_npy(path, x):
    np.save(path, x)
    return path


def upload_to_memory_fs(path):
    fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    return f"memory://{path}"


def write_netcdf3_records(path, x):
    """With a second record variable, the rows are not contiguous in the file."""
    data = to_data_array(x).assign_coords(time=np.arange(len(x), dtype="i4"))
    data.to_netcdf(path, engine="scipy", unlimited_dims=["time"])
    return path


FILE_WRITERS = {
    "hdf5": lambda directory, x: write_hdf5(directory / "x.h5", x),
    "hdf5 chunks": lambda directory, x: write_hdf5(
        directory / "x.h5", x, "a/b", chunks=(7, 4, 2), compression="gzip"
    ),
    "hdf5 url": lambda directory, x: upload_to_memory_fs(
        write_hdf5(directory / "x.h5", x.astype(">f8"), chunks=(1, 2, 5))
    ),
    "netcdf4": lambda directory, x: write_netcdf(directory / "x.nc", x, unlimited_dims=["time"]),
    "netcdf3": lambda directory, x: write_netcdf(directory / "x.nc", x, "scipy"),
    "netcdf3 records": lambda directory, x: write_netcdf3_records(directory / "x.nc", x),
    "netcdf3 url": lambda directory, x: upload_to_memory_fs(
        write_netcdf3_records(directory / "x.nc", x)
    ),
    "npy": lambda directory, x: write_npy(directory / "x.npy", x),
    "npy fortran": lambda directory, x: write_npy(directory / "x.npy", np.asfortranarray(x)),
    "zarr": lambda directory, x: write_zarr(directory / "x.zarr", x, (7, 4, 2)),
    "zarr shards": lambda directory, x: write_zarr(
        directory / "x.zarr", x, (1, 3, 5), shards=(8, 6, 5)
    ),
}

OBJECT_FACTORIES = {
    "numpy": lambda directory, x: x,
    "masked": lambda directory, x: np.ma.masked_array(x),
    "memmap": lambda directory, x: np.load(write_npy(directory / "x.npy", x), "r"),
    "dask": lambda directory, x: da.from_array(x, (7, 4, 2)),
    "dask zarr": lambda directory, x: da.from_zarr(write_zarr(directory / "x.zarr", x, (7, 4, 2))),
    "h5py": lambda directory, x: h5py.File(write_hdf5(directory / "x.h5", x))["v"],
    "h5py group": lambda directory, x: h5py.File(write_hdf5(directory / "x.h5", x, "a/b"))["a"],
    "xarray": lambda directory, x: to_data_array(x),
    "xarray lazy": lambda directory, x: xr.open_dataset(
        write_netcdf(directory / "x.nc", x), engine="h5netcdf"
    ),
    "xarray dask": lambda directory, x: to_data_array(x).chunk(time=7, y=4),
}


def to_table(cube, dims):
    transposed = np.moveaxis(cube, dims, range(len(dims)))
    return transposed.reshape(np.prod(transposed.shape[: len(dims)]), -1)
