"""Finding the array in a Zarr directory, URL, zip file, group or handle. Nothing is created."""

import copy
import os
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec
import zarr
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, ZipStore

from streampca.filesystem.location import Location
from streampca.filesystem.retries import call_with_retries
from streampca.sources.arrays.axes import Axes
from streampca.sources.base import Source
from streampca.sources.formats import OpenRequest
from streampca.sources.groups.cf import create_unknown_array_error, open_array
from streampca.sources.groups.opening import open_group
from streampca.sources.zarr.group import ZarrGroup, locate_array, translate_open_errors
from streampca.sources.zarr.private_api import run_coroutine, unwrap_store
from streampca.sources.zarr.source import ZarrSource

_METADATA_KEYS = ("zarr.json", ".zarray", ".zgroup")


def open_file(location: Location, request: OpenRequest) -> Source:
    with translate_open_errors(location, location.label):
        return call_with_retries(lambda: _open_location(location, request))


def _open_location(location: Location, request: OpenRequest) -> Source:
    group = _open_zip(location) if location.suffix == ".zip" else _open_directory(location)
    if not group.is_array(""):
        return open_group(group, request)
    if request.variable:
        raise create_unknown_array_error(location.label, request.variable, [])
    if (node := group.get_node("")) and node.dims and location.suffix not in (".zip", ".zarr"):
        # The coordinates of an array in a dataset are its siblings.
        directory, name = posixpath.split(location.path)
        label = posixpath.dirname(location.label.rstrip("/")) or "."
        parent = _open_directory(copy.replace(location, path=directory, label=label))
        with suppress(PermissionError):
            if parent.get_node(""):
                return open_array(parent, name, request)
    return open_array(group, "", request)


def _open_directory(location: Location) -> ZarrGroup:
    def list_arrays(parent: str = "") -> Iterator[str]:
        for child in location.fs.ls((location / parent).path, detail=True):
            path = posixpath.join(parent, posixpath.basename(child["name"].rstrip("/")))
            if child["type"] == "directory":
                yield from [path] if group.is_array(path) else list_arrays(path)

    store: Store
    if location.is_local:
        store = LocalStore(location.path, read_only=True)
    else:
        store = FsspecStore.from_mapper(location.fs.get_mapper(location.path), read_only=True)
    group = ZarrGroup(store, location, list_arrays)
    return group


def _open_zip(location: Location) -> ZarrGroup:
    with location.fs.open(location.path) as file, zipfile.ZipFile(file) as archive:
        entries = [*map(posixpath.split, archive.namelist())]
    paths = {directory for directory, name in entries if name in _METADATA_KEYS}
    # Zipping a directory prefixes every path with its name.
    root = posixpath.commonpath(list(paths)) if paths else ""
    store: Store
    if location.is_local:
        store = ZipStore(location.path, mode="r")
    else:
        fs = fsspec.filesystem("zip", fo=location.fs.open(location.path), skip_instance_cache=True)
        store = FsspecStore.from_mapper(fs.get_mapper(""), read_only=True)
    return ZarrGroup(store, location, partial(sorted, paths), root, is_zip=True)


def open_handle(handle: zarr.Array[Any] | zarr.Group, request: OpenRequest) -> Source:
    """With ``request.is_growing``, an array includes the rows appended since it was opened."""
    store = unwrap_store(handle.store)
    location, is_zip = _get_store_location(store), isinstance(store, ZipStore)
    if isinstance(handle, zarr.Group):
        list_members = partial(_list_members, handle)
        group = ZarrGroup(handle.store, location, list_members, handle.path, is_zip=is_zip)
        return open_group(group, request)
    if request.is_growing:
        reopened = zarr.AsyncArray.open(handle.store_path, handle.metadata.zarr_format)
        handle = zarr.Array(run_coroutine(reopened))
    group = ZarrGroup(handle.store, location, list, is_zip=is_zip, open_array=handle)
    return open_array(group, handle.path, request)


def open_object(data: Any, label: str, request: OpenRequest) -> list[Source]:
    return [open_handle(data, request)]


def open_stored_array(handle: zarr.Array[Any], axes: Axes) -> ZarrSource:
    """The values of an open array, without its coordinates."""
    store = unwrap_store(handle.store)
    location, is_zip = _get_store_location(store), isinstance(store, ZipStore)
    group = ZarrGroup(handle.store, location, list, is_zip=is_zip, open_array=handle)
    return group.open_source(handle.path, axes)


def find_array_location(handle: zarr.Array[Any]) -> str | None:
    """The canonical name of an array, even one that is not a valid source."""
    store = unwrap_store(handle.store)
    if (location := _get_store_location(store)) is None:
        return None
    return locate_array(location, handle.path, isinstance(store, ZipStore))[0]


def _list_members(group: zarr.Group) -> list[str]:
    return [posixpath.join(group.path, name) for name, _ in group.members(max_depth=None)]


def _get_store_location(store: Store) -> Location | None:
    if isinstance(store, LocalStore):
        return Location.parse(store.root)
    if isinstance(store, ZipStore) and isinstance(store.path, os.PathLike):
        return Location.parse(store.path)
    if isinstance(store, FsspecStore):
        fs = getattr(store.fs, "sync_fs", store.fs)
        if isinstance(fs, LocalFileSystem):
            return Location.parse(store.path)
        if "zip" not in fs.protocol and "reference" not in fs.protocol:
            return Location(fs, "", "").with_path(store.path)
    return None
