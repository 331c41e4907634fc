"""The registry of data formats. To add a format, write its module and list it in `FORMATS`.

A format's module is imported on first use, and defines one or both of::

    open_file(file: Location, request: OpenRequest) -> Source
    open_object(data: Any, label: str, request: OpenRequest) -> list[Source]
"""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from streampca.errors import create_missing_extra_error
from streampca.options import AbsentPolicy
from streampca.options.csv import CsvOptions
from streampca.sources.base import Source


class OpenRequest(NamedTuple):
    """The options that a format's module is given."""

    variable: str | None = None
    # The variable to read from a group if `variable` is None.
    default_variable: str | None = None
    sample_dims: tuple[str | int, ...] | None = None
    # Whether a writer may still be appending to the data.
    is_growing: bool = False
    # For a stored array behind a lazy object: the ``absent`` option, and whether ``rows`` asserts
    # that the selected rows are written.
    absent: AbsentPolicy = "error"
    is_committed: bool = False
    # Opens an array inside a container, such as AnnData's X, given the array and its label.
    open_member: Callable[[Any, str | None], list[Source]] | None = None
    csv_options: CsvOptions = CsvOptions()
    # Whether ``missing`` accepts a row of NaN. If not, a CSV row of empty fields is only spacing.
    allows_missing_rows: bool = False


class Format(NamedTuple):
    # The module that reads it, relative to `streampca.sources`.
    module: str
    suffixes: tuple[str, ...] = ()
    # Suffixes that count only in a path to one file. In a directory, they are usually not data.
    explicit_suffixes: tuple[str, ...] = ()
    # The library and the class names of the objects that it reads.
    library: str | None = None
    class_names: tuple[str, ...] = ()
    # The name of such an object in messages, by default "the" and its class name.
    object_label: str | None = None
    # The extra that installs the module's dependencies.
    extra: str | None = None
    # Whether the module applies `OpenRequest.sample_dims`. If not, the samples must be the rows.
    accepts_sample_dims: bool = False


FORMATS = {
    "npy": Format("arrays.npy", (".npy",), accepts_sample_dims=True),
    # A Zarr store has no fixed suffix: `streampca.sources.listing` detects it by its metadata.
    "zarr": Format(
        "zarr.opening", library="zarr", class_names=("Array", "Group"), accepts_sample_dims=True
    ),
    "hdf5": Format(
        "groups.hdf5",
        (".h5", ".hdf5", ".he5", ".h5ad"),
        explicit_suffixes=(".hdf",),
        library="h5py",
        class_names=("Dataset", "Group"),
        extra="hdf5",
        accepts_sample_dims=True,
    ),
    "netcdf": Format(
        "groups.netcdf", (".nc", ".nc3", ".nc4", ".cdf", ".netcdf"), accepts_sample_dims=True
    ),
    **{
        library: Format(
            "groups.netcdf_objects", library=library, class_names=names, accepts_sample_dims=True
        )
        for library, names in {
            "netCDF4": ("Variable", "Dataset"),
            "h5netcdf": ("Variable", "Group"),
            "scipy.io": ("netcdf_variable", "netcdf_file"),
        }.items()
    },
    "xarray": Format(
        "xarray", library="xarray", class_names=("DataArray", "Dataset"), accepts_sample_dims=True
    ),
    "anndata": Format(
        "groups.anndata", library="anndata", class_names=("AnnData",), accepts_sample_dims=True
    ),
    "anndata_sparse": Format(
        "groups.anndata",
        library="anndata.abc",
        class_names=("CSRDataset", "CSCDataset"),
        accepts_sample_dims=True,
    ),
    "parquet": Format("tables.parquet", (".parquet", ".pq", ".parq"), extra="tables"),
    "arrow": Format("tables.arrow", (".arrow", ".arrows", ".feather", ".ipc"), extra="tables"),
    "csv": Format(
        "csv.source",
        tuple(
            suffix + compression
            for suffix in (".csv", ".tsv")
            for compression in ("", ".gz", ".zst", ".bz2", ".xz")
        ),
        explicit_suffixes=(".txt", ".dat", ".tab", ".txt.gz"),
        extra="tables",
    ),
    "dask_array": Format(
        "dask.array",
        library="dask.array",
        class_names=("Array",),
        object_label="the Dask array",
        accepts_sample_dims=True,
    ),
    "dask_frame": Format(
        "dask.dataframe", library="dask.dataframe", class_names=("DataFrame",), extra="tables"
    ),
}


def is_instance(data: object, module: str, *class_names: str) -> bool:
    """`isinstance` without an import: a library that is not loaded cannot have created ``data``."""
    library = sys.modules.get(module)
    return library is not None and isinstance(
        data, tuple(getattr(library, name, ()) for name in class_names)
    )


def detect_file_format(path: str, named: bool) -> str | None:
    """The key in `FORMATS` for ``path``. If ``named``, the user gave this path explicitly."""
    path = path.lower()
    for name, entry in FORMATS.items():
        if path.endswith(entry.suffixes) or (named and path.endswith(entry.explicit_suffixes)):
            return name
    return None


def detect_object_format(data: object) -> str | None:
    """The key in `FORMATS` for an object of another library."""
    for name, entry in FORMATS.items():
        if entry.library and is_instance(data, entry.library, *entry.class_names):
            return name
    return None


def import_reader(format_name: str, label: str) -> ModuleType:
    """The module of a format. ``label`` names the data in the error for a missing extra."""
    entry = FORMATS[format_name]
    try:
        return import_module(f"streampca.sources.{entry.module}")
    except ModuleNotFoundError:
        if entry.extra is None:
            raise
        raise create_missing_extra_error(f"Reading {label}", entry.extra) from None
