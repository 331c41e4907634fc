"""A Zarr hierarchy as a `Group`. Consolidated metadata can be stale, so it is never used."""

import json
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, StorePath

from streampca.array_types import Array
from streampca.errors import ReadError, StreamPCAError
from streampca.filesystem.location import Location
from streampca.sources.arrays.axes import Axes
from streampca.sources.groups.base import Group, Node, complete_dims
from streampca.sources.zarr.private_api import run_coroutine
from streampca.sources.zarr.source import ZarrSource, create_zarr_source


class ZarrGroup(Group):
    """The nodes under ``root`` in ``store``.

    ``list_candidates`` returns the paths, relative to the store, that may be arrays.
    ``open_array`` is an array that is already open, and keeps the shape that it had then.
    """

    def __init__(
        self,
        store: Store,
        location: Location | None,
        list_candidates: Callable[[], Iterable[str]],
        root: str = "",
        *,
        is_zip: bool = False,
        open_array: zarr.Array[Any] | None = None,
    ) -> None:
        self._store, self._location, self._root = store, location, root
        self._list_candidates, self._is_zip = list_candidates, is_zip
        self._store_label = "the Zarr store" if location is None else location.label
        self.label = f"{self._store_label}/{root}" if root else self._store_label
        self._open_arrays = {} if open_array is None else {open_array.path: open_array}
        # The node at each path that was looked up, and its Zarr format.
        self._nodes: dict[str, tuple[Node | None, Any]] = {}

    def get_node(self, path: str) -> Node | None:
        if (array := self._open_arrays.get(path)) is not None:
            dims = _parse_dims(getattr(array.metadata, "dimension_names", None), array.attrs)
            return Node(array.attrs, array.shape, array.dtype, dims)
        if path not in self._nodes:
            self._nodes[path] = self._read_node(path)
        return self._nodes[path][0]

    def is_array(self, path: str) -> bool:
        return (node := self.get_node(path)) is not None and node.shape is not None

    def list_arrays(self) -> list[str]:
        paths = (path.removeprefix(self._root).strip("/") for path in self._list_candidates())
        return [path for path in paths if self.is_array(path)]

    def load_array(self, path: str) -> Array:
        with translate_open_errors(self._location, f"{self.label}/{path}"):
            return np.asarray(self._open_array(path)[...])

    def open_source(self, path: str, axes: Axes, *, is_component: bool = False) -> ZarrSource:
        store_path, label = self._to_store_path(path), self._store_label
        label = f"{label.rstrip('/')}/{store_path}" if store_path else label
        location, directory = None, None
        if self._location is not None:
            location, directory = locate_array(self._location, store_path, self._is_zip)
        # A wrapped or subclassed store may do more than read files, so it is not bypassed.
        is_plain_store = type(self._store) in (LocalStore, FsspecStore)
        array = self._open_array(path)
        return create_zarr_source(
            array,
            # A writer may have appended rows since the node was read.
            Axes(array.shape, axes.samples, axes.dims),
            label=label,
            location=location,
            directory=directory if is_plain_store else None,
            is_component=is_component,
        )

    def _to_store_path(self, path: str) -> str:
        return posixpath.join(self._root, path).strip("/")

    def _read_json(self, path: str, name: str) -> Any:
        data = run_coroutine(StorePath(self._store, f"{self._to_store_path(path)}/{name}").get())
        return None if data is None else json.loads(data.to_bytes())

    def _read_node(self, path: str) -> tuple[Node | None, Any]:
        """Some writers leave the metadata of both formats, in which case v3 takes precedence."""
        if (metadata := self._read_json(path, "zarr.json")) is not None:
            attrs, zarr_format = metadata.get("attributes") or {}, 3
        elif metadata := self._read_json(path, ".zarray") or self._read_json(path, ".zgroup"):
            attrs, zarr_format = self._read_json(path, ".zattrs") or {}, 2
        else:
            return None, None
        if "shape" not in metadata:
            return Node(attrs), zarr_format
        dtype = _parse_dtype(metadata.get("data_type") or metadata.get("dtype"))
        dims = _parse_dims(metadata.get("dimension_names"), attrs)
        return Node(attrs, tuple(metadata["shape"]), dtype, dims), zarr_format

    def _open_array(self, path: str) -> zarr.Array[Any]:
        if path in self._open_arrays:
            return self._open_arrays[path]
        self.get_node(path)
        _, zarr_format = self._nodes[path]
        store_path = self._to_store_path(path)
        return zarr.open_array(self._store, path=store_path, mode="r", zarr_format=zarr_format)


def _parse_dtype(name: Any) -> np.dtype[Any]:
    """Enough of a dtype to choose among arrays, even if zarr cannot open some of them."""
    with suppress(TypeError, ValueError):
        if isinstance(name, list):
            return np.dtype([tuple(field) for field in name])
        if isinstance(name, str):
            return np.dtype(name)
    return np.dtype(object)


def _parse_dims(dimension_names: Any, attrs: Any) -> tuple[str, ...] | None:
    return complete_dims(dimension_names or attrs.get("_ARRAY_DIMENSIONS") or ())


@contextmanager
def translate_open_errors(location: Location | None, label: str) -> Iterator[None]:
    try:
        yield
    except StreamPCAError:
        raise
    except Exception as error:  # Invalid metadata and unknown codecs raise many exception types.
        is_codec_error = "codec" in type(error).__name__.lower() + str(error).lower()
        advice = " If a codec is not available, install the package that provides it."
        reason = location.describe_error(error) if location else error
        raise ReadError(f"Cannot open {label} as Zarr: {reason}{advice * is_codec_error}") from None


def locate_array(store: Location, path: str, is_zip: bool) -> tuple[str, Location | None]:
    """The canonical name of the array at ``path``, and its directory unless it is in a zip."""
    if is_zip:
        return f"{store.canonical_name}::{path}", None
    directory = store / path if path else store
    return directory.canonical_name, directory
