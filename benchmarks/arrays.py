"""Each labelled array format, compared with a plain read of the same file by its library."""

import shutil
import warnings
from functools import partial

import numpy as np

import streampca as sp
from benchmarks.measurement import print_table, time_best_run
from benchmarks.workloads import COMPONENT_COUNT, Workload

_GRID_DIMS = ("time", "lat", "lon")


def _create_hdf5_format(**options):
    import h5py

    def write(path, values):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, **options)

    def read(path):
        with h5py.File(path) as file:
            return file["x"][...]

    return ".h5", write, read


def _create_xarray_format(engine, encoding=None, **options):
    import xarray as xr

    def write(path, values):
        data = xr.DataArray(
            values.reshape(len(values), 4, -1), dims=_GRID_DIMS, name="x"
        ).to_dataset()
        save = data.to_zarr if engine == "zarr" else partial(data.to_netcdf, engine=engine)
        save(path, encoding={"x": encoding or {}}, **options)

    def read(path):
        with xr.open_dataset(path, engine=engine, chunks=None) as data:
            return data["x"].to_numpy()

    return ".zarr" if engine == "zarr" else ".nc", write, read


def _create_anndata_format(suffix):
    import anndata
    import h5py
    import scipy.sparse
    import zarr

    def write(path, values):
        # The largest 5% of the values.
        data = anndata.AnnData(
            scipy.sparse.csr_matrix(values * (values > np.quantile(values[:1000], 0.95)))
        )
        (data.write_zarr if suffix == ".zarr" else data.write_h5ad)(path)

    def read(path):
        if suffix == ".zarr":
            return anndata.io.read_elem(zarr.open_group(path, mode="r")["X"])
        with h5py.File(path) as file:
            return anndata.io.read_elem(file["X"])

    return suffix, write, read


def _create_bands_first_format():
    suffix, write, read = _create_hdf5_format()
    return (
        suffix,
        lambda path, values: write(path, values.T.reshape(values.shape[1], -1, 100).copy()),
        read,
    )


def _create_formats(feature_count):
    packed = {"dtype": "int16", "scale_factor": 0.002, "add_offset": 1.0, "_FillValue": -32767}
    chunks = (256, 4, feature_count // 4)
    return {
        "HDF5": _create_hdf5_format(),
        "HDF5, automatic chunks": _create_hdf5_format(chunks=True),
        "HDF5, gzip": _create_hdf5_format(
            chunks=True, compression="gzip", compression_opts=1, shuffle=True
        ),
        "HDF5 image cube, bands first": (*_create_bands_first_format(), (1, 2)),
        "NetCDF-3, records": _create_xarray_format("scipy", unlimited_dims=["time"]),
        "NetCDF-4": _create_xarray_format("h5netcdf", {"_FillValue": 1e20}),
        "NetCDF-4, packed int16": _create_xarray_format("h5netcdf", packed),
        "xarray's Zarr": _create_xarray_format("zarr", {"chunks": (16 * chunks[0], *chunks[1:])}),
        ".h5ad, 5% density": _create_anndata_format(".h5ad"),
        "AnnData Zarr, 5% density": _create_anndata_format(".zarr"),
    }


def _measure_format(path, values, write, read, sample_dims=None):
    fit = partial(sp.pca, n_components=COMPONENT_COUNT, sample_dims=sample_dims)
    try:
        # The other libraries emit deprecation warnings.
        with warnings.catch_warnings(action="ignore"):
            write(path, values)
            read_seconds, loaded = time_best_run(partial(read, path))
        in_memory_seconds, expected = time_best_run(partial(fit, loaded))
        streaming_seconds, model = time_best_run(partial(fit, path))
    finally:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    seconds = (f"{part:.2f} s" for part in (read_seconds, in_memory_seconds, streaming_seconds))
    difference = np.abs(model.variances / expected.variances - 1).max()
    return (
        *seconds,
        f"{streaming_seconds / (read_seconds + in_memory_seconds):.2f}×",
        f"{difference:.0e}",
    )


def run_arrays(directory, scale, peers):
    """Fitting from each format, compared with its library's plain read plus an in-memory fit."""
    workload = Workload("array", 200_000, 512, "float32").scale(scale)
    values = np.concatenate([*workload.iterate_batches()])[: workload.row_count // 100 * 100]
    rows = (
        [name, *_measure_format(directory / f"labelled{suffix}", values, *format_spec)]
        for name, (suffix, *format_spec) in _create_formats(workload.feature_count).items()
    )
    header = (
        f"{len(values):,}×{workload.feature_count} float32",
        "plain read",
        "in memory",
        "from the file",
    )
    print_table([*header, "ratio to their sum", "difference in variances"], rows)
