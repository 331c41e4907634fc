"""Finding the stored array inside xarray's lazy wrappers, for which there is no public API."""

import copy
import math
import os
from contextlib import suppress
from typing import Any

from streampca.errors import ReadError
from streampca.filesystem.location import Location
from streampca.sources.arrays.axes import Axes
from streampca.sources.arrays.stored import StoredArraySource
from streampca.sources.formats import OpenRequest, import_reader, is_instance
from streampca.sources.guard.proxy import GuardedArray, RegionGuard


def guard_array(array: Any, axes: Axes, request: OpenRequest) -> Any:
    """``array``, or an equivalent whose reads are checked. ``axes`` describes the lazy object."""
    if request.absent == "fill":
        return array
    is_backend = is_instance(array, "xarray.backends", "BackendArray")
    if not is_backend and type(array).__module__.startswith("xarray."):
        # Each of xarray's lazy wrappers holds the next in ``array``.
        inner = getattr(array, "array", None)
        if (guarded := guard_array(inner, axes, request)) is not inner:
            array = copy.copy(array)
            array.array = guarded
        return array
    stored = array
    if is_instance(array, "zarr", "Array"):
        from streampca.sources.zarr.private_api import drop_attributes

        # Dask reads the array even if its attributes are invalid.
        stored = drop_attributes(array)
    if (source := _open_stored_array(stored, axes)) is None:
        return array
    if not is_backend:
        source = _ignore_packing(source)
    if _has_missing_fill(source):
        return array
    if is_backend:
        from streampca.sources.guard.xarray_backend import GuardedBackendArray

        return GuardedBackendArray(array, RegionGuard(source, request))
    return GuardedArray(array, RegionGuard(source, request))


def guard_variable(variable: Any, axes: Axes, request: OpenRequest) -> Any:
    """`guard_array` for an xarray variable that is not backed by Dask."""
    if (guarded := guard_array(variable._data, axes, request)) is not variable._data:
        variable = variable.copy(deep=False)
        variable._data = guarded
    return variable


def _ignore_packing(source: StoredArraySource) -> StoredArraySource:
    """Dask applies no attributes, so a fill value that marks missing data stays a number."""
    metadata = copy.replace(source.metadata, packing=None)
    info = copy.replace(source.info, fill_value=metadata.fill_value)
    return copy.replace(source, metadata=metadata, info=info)


def _has_missing_fill(source: StoredArraySource) -> bool:
    fill_value, packing = source.metadata.fill_value, source.metadata.packing
    is_marker = packing is not None and packing.declared and source.has_nan_fill
    return fill_value is None or math.isnan(fill_value) or is_marker


def _open_stored_array(array: Any, lazy_axes: Axes) -> StoredArraySource | None:
    """None unless ``array`` is a numeric Zarr or HDF5 array, or xarray's backend array for one."""
    shape, dtype = getattr(array, "shape", ()), getattr(array, "dtype", None)
    if not shape or not all(shape) or getattr(dtype, "kind", "O") not in "biuf":
        return None
    axes = Axes(shape, lazy_axes.samples[:1] if shape == lazy_axes.shape else (0,))
    array = getattr(array, "_array", array)
    source: StoredArraySource | None = None
    if is_instance(array, "zarr", "Array"):
        source = import_reader("zarr", "the Zarr array").open_stored_array(array, axes)
    elif is_instance(array, "h5py", "Dataset"):
        source = import_reader("hdf5", "the HDF5 dataset").open_dataset(array, axes)
    elif isinstance(path := getattr(getattr(array, "datastore", None), "_filename", None), str):
        name = f"{getattr(array.datastore, '_group', None) or ''}/{array.variable_name}".strip("/")
        source = _open_hdf5_variable(path, name, axes)
    return source


def _open_hdf5_variable(path: str, name: str, axes: Axes) -> StoredArraySource | None:
    """None if h5py cannot open it, as for NetCDF-3 or a file that is open for writing."""
    with suppress(ImportError):
        from streampca.sources.groups.hdf5 import Hdf5Group
        from streampca.sources.groups.hdf5_file import Hdf5File

        group, node = Hdf5Group(Hdf5File(Location.parse(path), path)), None
        with suppress(ReadError):
            node = group.get_node(name) if os.path.isfile(path) else None
        if node and node.shape == axes.shape:
            return group.open_source(name, axes)
    return None
