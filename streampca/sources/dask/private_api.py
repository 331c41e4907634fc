"""Every use of Dask's undocumented key names. A test fails if Dask changes them.

No public API returns the array that a Dask array wraps.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from dask._task_spec import convert_legacy_graph
from dask.array import Array
from dask.array.core import getter, getter_nofancy
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, GraphNode, Task

_UNORDERED_SHUFFLES = ("diskshuffle-", "p2pshuffle-", "hashjoinp2p-")


def find_wrapped_arrays(array: Any) -> list[Any]:
    """The stored arrays that ``from_array`` and ``from_zarr`` put in the graph of ``array``."""
    layers = getattr(array.__dask_graph__(), "layers", {})
    return [
        _get_value(layer[name]) for name, layer in layers.items() if name.startswith("original-")
    ]


def unwrap_array(array: Any) -> Any:
    """The stored array if ``array`` is directly from ``from_array`` or ``from_zarr``, or None."""
    layers, original_name = getattr(array.__dask_graph__(), "layers", {}), f"original-{array.name}"
    if {*layers} != {array.name, original_name}:
        return None
    # ``from_array(getitem=...)`` can compute anything.
    function = getattr(getattr(layers[array.name], "task", None), "func", None)
    stored = _get_value(layers[original_name][original_name])
    is_plain = function in (getter, getter_nofancy) and stored.shape == array.shape
    return stored if is_plain else None


def _get_value(node: Any) -> Any:
    return node.value if isinstance(node, DataNode) else node


def convert_graph(graph: Mapping[Any, Any]) -> dict[Any, GraphNode]:
    """``graph`` with its tuple tasks and plain values as nodes. Futures are left out."""
    return dict(convert_legacy_graph(graph))


def list_shuffle_keys(graph: Mapping[Any, Any]) -> list[Any]:
    """The output partitions of the shuffles that keep rows in order of arrival."""
    return [
        key
        for key, task in graph.items()
        if isinstance(key, tuple)
        and str(key[0]).startswith(_UNORDERED_SHUFFLES)
        # A persisted partition keeps its name, but is a value, a future or an alias.
        and (isinstance(task, Task) or (type(task) is tuple and callable(task[0])))
    ]


def has_unordered_shuffle(array: Any) -> bool:
    layers = getattr(array.__dask_graph__(), "layers", {}).values()
    return any(list_shuffle_keys(each) for each in layers if isinstance(each, MaterializedLayer))


def follows_barrier(node: GraphNode) -> bool:
    """Whether ``node`` collects the result of a P2P operation, which it can do only once."""
    return any(str(key).startswith("shuffle-barrier-") for key in node.dependencies)


def replace_wrapped_arrays(array: Any, substitute: Callable[[Any], Any]) -> Any:
    """``array`` with each array that its graph wraps replaced by the result of ``substitute``."""
    graph = array.__dask_graph__()
    replaced: dict[str, Any] = {}
    for name, layer in getattr(graph, "layers", {}).items():
        if isinstance(layer, MaterializedLayer):
            if entries := replace_wrapped_entries(layer, substitute):
                replaced[name] = {**layer, **entries}
        elif isinstance(layer, Blockwise) and not graph.dependencies[name] and layer.indices:
            # With inline_array=True, the array is the first argument of the layer that slices it.
            (argument, index), *others = layer.indices
            if index is None and (wrapped := substitute(argument)) is not argument:
                replaced[name] = inlined = copy.copy(layer)
                inlined.indices = ((wrapped, None), *others)
                vars(inlined).pop("_cached_dict", None)
    if not replaced:
        return array
    graph = HighLevelGraph({**graph.layers, **replaced}, graph.dependencies)
    return Array(graph, array.name, array.chunks, meta=array)


def replace_wrapped_entries(
    graph: Mapping[Any, Any], substitute: Callable[[Any], Any]
) -> dict[str, Any]:
    """The entries of a low-level graph whose wrapped array ``substitute`` replaces."""
    entries = {}
    for key in graph:
        if isinstance(key, str) and key.startswith("original-"):
            stored = _get_value(graph[key])
            if (wrapped := substitute(stored)) is not stored:
                entries[key] = DataNode(key, wrapped)
    return entries
