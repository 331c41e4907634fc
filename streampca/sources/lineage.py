"""The files and arrays that a lazy object reads, found by following its references.

No library has a public API for this, so the search recognizes the handles of stored data wherever
they are referenced. `tests/sources/test_lineage.py` has a case for each library.
"""

import gc
import hashlib
import io
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileOpener
from fsspec.spec import AbstractBufferedFile

from streampca.filesystem.location import Location, strip_credentials
from streampca.sources.base import Source, SourceInfo
from streampca.sources.formats import detect_file_format, detect_object_format, is_instance

# Bounds the search of a user's object to a few seconds. Breadth-first order finds inputs early.
_MAX_OBJECTS = 2_000_000
_CONTENT_VALUE_COUNT = 2**16
CONTENT_PROTOCOL = "npy-content"
_MAX_PATH_LENGTH = 4096
# These reference process-wide state, such as xarray's cache of all open files.
_SKIPPED_MODULES = (
    *("asyncio", "concurrent", "distributed", "logging", "threading", "weakref"),
    *("fsspec", "s3fs", "zarr", "xarray.backends.lru_cache"),
)
_SCALAR_TYPES = {int, float, bool, slice, type, types.NoneType}
_SKIPPED_TYPES = (type, types.ModuleType, types.CodeType, types.FrameType)
_CONTAINER_PACKAGES = {"builtins", "collections", "functools", "itertools", "toolz"}
_ZARR_METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")


class _PathScope(IntEnum):
    """Where a string may be the path of an input. A user's configuration also names outputs."""

    NONE = 0
    # The variables of a function, and the sequences in them.
    SEQUENCES = 1
    ALL = 2


def find_dependencies(
    data: Any, sources: Iterable[Source], storage_options: Mapping[str, Any] | None
) -> tuple[str, ...]:
    """Return what ``sources``, opened from ``data``, depend on besides their own locations.

    These are the canonical names of the listed directories and globs, and of the files and arrays
    behind lazy objects.
    """
    names: list[str] = []
    roots: list[object] = []
    locations = set()
    for source in sources:
        names += source.info.dependencies
        if source.info.location:
            locations.add(source.info.location.split("::")[0])
        else:
            roots.append(source)
    # Without locations, a list holds arrays or rows, which the sources reference.
    for item in (data if locations else ()) if isinstance(data, list | tuple) else [data]:
        if isinstance(item, str | os.PathLike):
            name = Location.parse(item, storage_options).canonical_name
            names += [name] * (name not in locations)
        # Of a container such as a Dataset, only the array that a source references is read.
        elif is_instance(item, "h5py", "Dataset") or not detect_object_format(item):
            roots.append(item)
    return tuple(dict.fromkeys([*names, *find_lineage(*roots)]))


def find_lineage(*roots: object) -> list[str]:
    """Return the canonical names of the stored data that ``roots`` reference. Nothing is read."""
    names: dict[str, None] = {}
    # The queue keeps the objects alive, so that their ids stay unique.
    queue: list[tuple[Any, _PathScope]] = [(root, _PathScope.ALL) for root in roots]
    seen: dict[_PathScope, set[int]] = {scope: set() for scope in _PathScope}
    # A graph has many tasks of a few types, each of which is classified once.
    child_scopes: dict[tuple[type, _PathScope], _PathScope] = {}
    for value, scope in queue:
        if (child_scope := child_scopes.get((type(value), scope))) is not None:
            children = gc.get_referents(value)
        elif isinstance(value, str | os.PathLike):
            if scope and (name := _resolve_data_path(value)):
                names[name] = None
            continue
        elif (handle_names := _locate_handle(value)) is not None:
            names |= dict.fromkeys(filter(None, handle_names))
            continue
        else:
            child_scope = _get_child_scope(value, scope)
            if (special_children := _list_special_references(value)) is None:
                child_scopes[type(value), scope] = child_scope
            children = gc.get_referents(value) if special_children is None else special_children
        seen_ids = seen[child_scope]
        for child in children if len(queue) < _MAX_OBJECTS else ():
            if type(child) not in _SCALAR_TYPES and id(child) not in seen_ids:
                seen_ids.add(id(child))
                queue.append((child, child_scope))
    return list(names)


def compute_content_name(array: Any) -> str:
    """Identify a .npy file by its shape and leading values.

    `dask.array.from_array` copies a memory map, and the copy has no path.
    """
    digest = hashlib.sha256(repr((array.dtype, array.shape)).encode())
    digest.update(array.flat[:_CONTENT_VALUE_COUNT].tobytes())
    return f"{CONTENT_PROTOCOL}://{digest.hexdigest()[:32]}"


def _get_module_name(value: object) -> str:
    return str(type(value).__module__)


def _get_child_scope(value: object, scope: _PathScope) -> _PathScope:
    package = _get_module_name(value).partition(".")[0]
    if package in ("dask", "xarray"):
        return _PathScope.ALL
    if isinstance(value, types.FunctionType | types.GeneratorType):
        return min(scope, _PathScope.SEQUENCES)
    if isinstance(value, Mapping) and scope < _PathScope.ALL:
        return _PathScope.NONE
    if package in _CONTAINER_PACKAGES:
        return scope
    # An array-like object, such as a custom reader in ``dask.array.from_array``.
    is_array_like = hasattr(type(value), "__getitem__") and not isinstance(value, Mapping | tuple)
    return _PathScope.ALL if is_array_like and package != "pandas" else _PathScope.NONE


def _list_special_references(value: Any) -> list[Any] | None:
    """Return None if objects of this type are searched through all their references."""
    if type(value) is dict:
        return [] if "__builtins__" in value else gc.get_referents(value)
    if isinstance(value, np.ndarray):
        return [value.base]
    if isinstance(value, types.FunctionType):
        references: list[Any] = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if _is_user_function(value):
            references += map(value.__globals__.get, value.__code__.co_names)
        return references
    if isinstance(value, _SKIPPED_TYPES):
        return []
    module = _get_module_name(value)
    if module in _SKIPPED_MODULES or module.partition(".")[0] in _SKIPPED_MODULES:
        return []
    if module.startswith("dask.") and type(value).__name__.startswith("ReadParquet"):
        # Unlike other strings, this operand is known to be a path, even if it has no suffix.
        paths = value.path if isinstance(value.path, list | tuple) else [value.path]
        known_paths = [_KnownPath(path) for path in paths if isinstance(path, str | os.PathLike)]
        return [*known_paths, *gc.get_referents(value)]
    return None


class _KnownPath:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = _get_canonical_name(os.fspath(path))


def _is_user_function(function: types.FunctionType) -> bool:
    package = str(function.__module__).partition(".")[0]
    is_installed = "-packages" in function.__code__.co_filename
    return not (is_installed or package == "streampca" or package in sys.stdlib_module_names)


def _locate_handle(value: Any) -> list[str | None] | None:
    """Return the names of the stored data that ``value`` is a handle of, or None if it is not."""
    if type(value) in (dict, list, tuple):
        return None
    if isinstance(value, _KnownPath):
        return [value.name]
    if isinstance(value, SourceInfo):
        return [value.location, *value.dependencies]
    if isinstance(value, np.memmap) and value.filename:
        return [os.path.realpath(value.filename)]
    if isinstance(value, np.memmap) and value.base is None and value.dtype.kind in "biuf":
        return [compute_content_name(value)]
    if isinstance(value, OpenFile | AbstractBufferedFile | LocalFileOpener):
        return [Location(value.fs, value.path, "").canonical_name]
    if isinstance(value, io.FileIO):
        is_input = not value.closed and value.readable() and isinstance(value.name, str)
        return [os.path.realpath(value.name)] if is_input else []
    if is_instance(value, "zarr", "Array", "Group"):
        from streampca.sources.zarr.opening import find_array_location

        return [find_array_location(value)]
    if is_instance(value, "h5py", "Dataset", "Group"):
        return [*map(os.path.realpath, _list_hdf5_files(value))] if value else []
    if is_instance(value, "pyarrow.dataset", "FileSystemDataset"):
        return [*map(_resolve_data_path, value.files)]
    return None


def _list_hdf5_files(node: Any) -> Iterator[str]:
    yield (path := node.file.filename)
    yield from (name for name, *_ in getattr(node, "external", None) or ())
    if getattr(node, "is_virtual", False):
        for source in node.virtual_sources():
            if source.file_name != ".":
                yield os.path.join(os.path.dirname(path), source.file_name)


def _get_canonical_name(path: str) -> str:
    if "://" in path:
        # Parsing a URL would create a client, without the credentials that its reader has.
        return strip_credentials(path.rpartition("::")[2])
    return os.path.realpath(os.path.expanduser(path))


def _resolve_data_path(value: str | os.PathLike[str]) -> str | None:
    """Return the canonical name of ``value`` if it names stored data, and not a key or a column."""
    text = os.fspath(value)
    is_path_like = not isinstance(value, str) or "/" in text or "." in text
    if not (isinstance(text, str) and is_path_like) or len(text) > _MAX_PATH_LENGTH or "\0" in text:
        return None
    path = (strip_credentials(text) if "://" in text else os.path.expanduser(text)).rstrip("/")
    has_data_suffix = detect_file_format(path, named=True) or path.endswith((".zarr", ".npz"))
    if "://" in path:
        is_data = has_data_suffix
    elif os.path.isdir(path):
        is_data = has_data_suffix or any(
            os.path.exists(os.path.join(path, name)) for name in _ZARR_METADATA_NAMES
        )
    else:
        is_data = os.path.isfile(path)
    return _get_canonical_name(text) if is_data else None
