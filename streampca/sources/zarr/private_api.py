"""Every use of zarr-python's internals. `tests/sources/test_private_apis.py` pins each one."""

import json
from collections.abc import Callable, Coroutine
from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import WrapperStore


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a store's coroutine on zarr's event loop, to which its HTTP session may be bound.

    The public ``get_sync`` exists only for local and in-memory stores.
    """
    return sync(coroutine)


def unwrap_store(store: Store) -> Store:
    """The innermost store. A `WrapperStore` has no public accessor for the one that it wraps."""
    while isinstance(store, WrapperStore):
        store = store._store
    return store


def get_metadata_document(array: zarr.Array[Any]) -> tuple[str, dict[str, Any]]:
    """The store key and the JSON of the metadata that ``array`` was opened with."""
    key = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
    documents = array.metadata.to_buffer_dict(default_buffer_prototype())
    return key, json.loads(documents[key].to_bytes())


def get_chunk_key_encoder(array: zarr.Array[Any]) -> Callable[[tuple[int, ...]], str]:
    """The function from the index of a chunk or shard to its store key."""
    return array.metadata.encode_chunk_key


def drop_attributes(array: zarr.Array[Any]) -> zarr.Array[Any]:
    """Another handle of ``array``, without attributes. The store is not changed."""
    return zarr.Array(zarr.AsyncArray(array.metadata.update_attributes({}), array.store_path))
