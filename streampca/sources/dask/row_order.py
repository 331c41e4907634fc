"""Finding out whether two computations of a Dask graph give their rows in the same order.

A disk or P2P shuffle concatenates rows as they arrive, but a later sort may restore an order. So
the tasks after the shuffle are run twice, the second time on reversed rows, and compared.
"""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from dask.base import compute
from dask.delayed import Delayed
from dask.task_spec import GraphNode, Task, TaskRef
from dask.tokenize import tokenize

from streampca.sources.dask.private_api import convert_graph, follows_barrier, list_shuffle_keys
from streampca.sources.dask.tasks import merge_graphs

# The first block is not tested if it needs more than this many times its share of the tasks.
_MAX_TASK_SHARE = 3


def find_unordered_shuffles(blocks: Sequence[Delayed]) -> frozenset[Any]:
    """The keys of the tasks whose row order depends on timing."""
    return frozenset(list_shuffle_keys(merge_graphs(blocks)))


def has_stable_order(blocks: Sequence[Delayed], client: Any) -> bool:
    """Without an unordered shuffle, only the first block is tested, for a random function."""
    graph = convert_graph(merge_graphs(blocks))
    shuffle_keys = {*list_shuffle_keys(graph)}
    keys = [block.key for block in (blocks if shuffle_keys else blocks[:1])]
    token, repeated = uuid.uuid4().hex, _find_repeatable_keys(graph, keys, shuffle_keys)
    is_costly = len(repeated) * len(blocks) > _MAX_TASK_SHARE * len(graph)
    if not repeated or (is_costly and not shuffle_keys):
        return True
    renamed: dict[Any, Any] = {
        key: (f"streampca-repeat-{token}", index) for index, key in enumerate(repeated)
    }
    for key, new_key in renamed.items():
        if key in shuffle_keys:
            graph[new_key] = Task(new_key, _reverse_rows, TaskRef(key))
        else:
            graph[new_key] = graph[key].substitute(renamed, new_key)
    result_key = f"streampca-compare-{token}"
    comparisons = []
    for index, key in enumerate(keys):
        comparisons.append(comparison := TaskRef((result_key, index)))
        operands = TaskRef(key), TaskRef(renamed.get(key, key))
        graph[comparison.key] = Task(comparison.key, _have_equal_values, *operands)
    graph[result_key] = Task(result_key, _are_all_true, *comparisons)
    return bool(compute(Delayed(result_key, graph), scheduler=client)[0])


def _find_repeatable_keys(
    graph: Mapping[Any, GraphNode], outputs: list[Any], shuffle_keys: set[Any]
) -> set[Any]:
    """The tasks that ``outputs`` depend on, back to stored values and the last shuffles."""
    found, pending = set(), list(outputs)
    while pending:
        if (key := pending.pop()) in found or key not in graph:
            continue
        node = graph[key]
        if key in shuffle_keys:
            found.add(key)
        elif (node.dependencies or isinstance(node, Task)) and not follows_barrier(node):
            found.add(key)
            pending += node.dependencies
    return found


def _reverse_rows(block: Any) -> Any:
    return getattr(block, "iloc", block)[::-1]


def _have_equal_values(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    if hasattr(first, "iloc"):
        first, second = first.reset_index(drop=True), second.reset_index(drop=True)
        # An Arrow column with NaN never equals itself, but its token does.
        if first.equals(second):
            return True
    return bool(tokenize(first) == tokenize(second))


def _are_all_true(*results: bool) -> bool:
    return all(results)
