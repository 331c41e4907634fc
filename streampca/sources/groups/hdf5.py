"""HDF5 files, including NetCDF-4 and .h5ad, read through h5py."""

import math
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import h5py
import numpy as np

from streampca.array_types import Array, BoolArray
from streampca.batches.packing import NETCDF_DEFAULT_FILLS, Packing
from streampca.batches.valid_range import create_packing
from streampca.batches.validation import check_real_dtype
from streampca.errors import ReadError
from streampca.filesystem.location import Location
from streampca.sources.arrays.axes import Axes, BoxReader
from streampca.sources.arrays.metadata import ArrayMetadata
from streampca.sources.arrays.sliced import SlicedSource
from streampca.sources.base import Source
from streampca.sources.formats import OpenRequest
from streampca.sources.groups.base import Group, Node, complete_dims, normalize_attribute
from streampca.sources.groups.cf import open_array
from streampca.sources.groups.hdf5_chunks import create_box_reader
from streampca.sources.groups.hdf5_file import REMOTE_CACHE_BYTES, Hdf5File
from streampca.sources.groups.hdf5_storage import get_fill_value, inspect_storage
from streampca.sources.groups.opening import open_group


class Hdf5Group(Group):
    def __init__(self, file: Hdf5File, root: str = "/") -> None:
        self._file, self._root = file, root
        self.label = file.label + root.rstrip("/")
        self._nodes: dict[str, Node | None] = {}

    def get_node(self, path: str) -> Node | None:
        if path not in self._nodes:
            self._nodes[path] = self._read_node(path)
        return self._nodes[path]

    def _read_node(self, path: str) -> Node | None:
        with self._file.open() as handle:
            if not isinstance(item := handle.get(self._root + path), h5py.Dataset):
                return None if item is None else Node(_read_attributes(item))
            attrs = _read_attributes(item)
            if item.shape is None or "not a netCDF variable" in str(attrs.get("NAME")):
                return None
            return Node(attrs, item.shape, item.dtype, _read_dims(item))

    def list_arrays(self) -> list[str]:
        paths: list[str] = []
        with self._file.open() as handle:
            handle[self._root].visit(paths.append)
            return [
                path for path in paths if (node := self.get_node(path)) and node.shape is not None
            ]

    def load_array(self, path: str) -> Array:
        with self._file.open() as handle:
            return np.asarray(handle[self._root + path][()])

    def open_source(self, path: str, axes: Axes, *, is_component: bool = False) -> SlicedSource:
        file, absolute_path, label = self._file, self._root + path, f"{self.label}/{path}"
        with file.open() as handle:
            dataset = handle[absolute_path]
            metadata, stored_chunks = _read_metadata(
                file, dataset, axes, absolute_path, label, handle.id.fileno
            )
            open_reader = partial(_open_reader, file, absolute_path, dataset.shape, label)
        return SlicedSource.create(metadata, axes, open_reader, stored_chunks)


def _read_metadata(
    file: Hdf5File, dataset: Any, axes: Axes, path: str, label: str, file_number: Any
) -> tuple[ArrayMetadata, BoolArray | None]:
    """The metadata, and which chunks are stored."""
    location, dtype = file.location, dataset.dtype
    check_real_dtype(dtype, label)
    attrs, is_netcdf = _read_attributes(dataset), _is_netcdf_variable(dataset)

    def is_missing(value: Any) -> bool:
        packing = Packing.from_attributes(
            attrs, dtype, is_netcdf=is_netcdf, column_count=axes.column_count
        )
        return bool(value != value or (packing and value in packing.markers))

    chunks, stored_chunks, dependencies = inspect_storage(dataset, label, is_missing)
    if location and location.is_local and dataset.id.fileno != file_number:
        # The dataset is behind an external link.
        dependencies += (os.path.realpath(dataset.file.filename),)
    packing = create_packing(
        attrs,
        dtype,
        axes.shape,
        label,
        dataset.__getitem__,
        column_count=axes.flat_column_count,
        chunk_shape=dataset.chunks,
        is_netcdf=is_netcdf,
    )
    is_remote = location is not None and not location.is_local
    is_self_contained = not (is_remote or dependencies)
    chunk_bytes = math.prod(dataset.chunks) * dtype.itemsize if dataset.chunks else 0
    metadata = ArrayMetadata(
        label=label,
        dtype=dtype,
        location=f"{location.canonical_name}::{path.strip('/')}" if location else None,
        dependencies=dependencies,
        is_portable=file.is_portable,
        chunks=chunks,
        packing=packing,
        fill_value=get_fill_value(dataset),
        seconds_per_read=0.05 if is_remote else 1e-4,
        buffer_bytes=3 * chunk_bytes + (2 * REMOTE_CACHE_BYTES if is_remote else 0),
        # A file that this process has open for writing may have unflushed changes.
        version_path=location.path if location and is_self_contained and file.is_portable else None,
    )
    return metadata, stored_chunks


def _is_netcdf_variable(dataset: Any) -> bool:
    """Plain HDF5 may have dimension scales too, and 16-bit data often uses its whole range."""
    return "DIMENSION_LIST" in dataset.attrs and (
        dataset.dtype.itemsize > 2
        or "_NCProperties" in dataset.file.attrs
        or dataset.fillvalue == NETCDF_DEFAULT_FILLS.get(dataset.dtype.str[1:])
    )


@contextmanager
def _open_reader(
    file: Hdf5File, path: str, shape: tuple[int, ...], label: str
) -> Iterator[BoxReader]:
    with file.open() as handle:
        dataset = handle[path]
        if any(size < expected for size, expected in zip(dataset.shape, shape, strict=True)):
            raise ReadError(
                f"{label} shrank from shape {shape} to {dataset.shape} while it was being read."
            )
        yield create_box_reader(dataset, label)


def _read_attributes(item: Any) -> dict[str, Any]:
    attrs = {}
    for key in item.attrs:
        if not key.endswith("_LIST") and not key.startswith(("_Netcdf4", "_NC", "CLASS")):
            # No attribute that is used here has a type that h5py cannot read.
            with suppress(OSError, TypeError):
                attrs[key] = normalize_attribute(item.attrs[key])
    return attrs


def _read_dims(dataset: Any) -> tuple[str, ...] | None:
    if dataset.is_scale:
        return (posixpath.basename(dataset.name), *[""] * (dataset.ndim - 1))
    names = [posixpath.basename(dim[0].name) if len(dim) else dim.label for dim in dataset.dims]
    return complete_dims(names)


def open_file(location: Location, request: OpenRequest) -> Source:
    file = Hdf5File(location, location.label)
    with file.keep_open():
        return open_group(Hdf5Group(file), request)


def open_object(item: Any, label: str, request: OpenRequest) -> list[Source]:
    if not item:
        raise ReadError(f"The HDF5 file of {label} has been closed. Reopen it, or pass its path.")
    handle, file = item.file, _wrap_handle(item.file)
    if not isinstance(item, h5py.Dataset):
        return [open_group(Hdf5Group(file, item.name.rstrip("/") + "/"), request)]
    if handle.swmr_mode:
        item.refresh()
    return [open_array(Hdf5Group(file), item.name.strip("/"), request)]


def open_dataset(dataset: Any, axes: Axes) -> SlicedSource:
    """The values of an open dataset, without its coordinates."""
    return Hdf5Group(_wrap_handle(dataset.file)).open_source(dataset.name.strip("/"), axes)


def _wrap_handle(handle: Any) -> Hdf5File:
    location = None
    with suppress(OSError):
        # The name may be relative to an earlier working directory, or now name another file.
        if handle.driver == "sec2" and os.path.samestat(
            os.fstat(handle.id.get_vfd_handle()), os.stat(handle.filename)
        ):
            location = Location.parse(handle.filename)
    is_portable = location is not None and handle.mode == "r"
    return Hdf5File(location, location.label if location else "the HDF5 file", handle, is_portable)
