"""One round of partitions as a Dask graph."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

from dask.task_spec import List, Task, TaskRef

from streampca.execution.planning.budget import GRAPH_FAN_IN
from streampca.execution.planning.job import InputSlice, Job
from streampca.execution.planning.partitions import Partition
from streampca.sources.base import Source
from streampca.sources.capabilities import GraphBacked, create_task_argument, implements
from streampca.stats.merge_tree import MergeTree


def get_upstream_graph(job: Job) -> dict[Any, Any]:
    """The tasks that compute the job's Dask inputs."""
    graphs = (source.get_graph() for source in job.graph_sources if implements(source, GraphBacked))
    return {key: task for graph in graphs for key, task in graph.items()}


def build_round_graph(
    partitions: Sequence[Partition],
    run: Callable[[Partition], Any],
    merge: Callable[[list[Any]], Any],
    upstream: Mapping[Any, Any],
) -> tuple[dict[Any, Any], Any]:
    """The graph, and the key of its merged output."""
    # Dask keys do not reflect stored contents, so each round gets keys that no cache has seen.
    token, graph = uuid.uuid4().hex, dict(upstream)

    def add_merge_task(keys: list[Any]) -> list[Any]:
        if len(keys) == 1:
            return keys
        key = f"streampca-merge-{token}", len(graph)
        graph[key] = Task(key, merge, List(*map(TaskRef, keys)))
        return [key]

    tree = MergeTree[list[Any]](lambda left, right, _: left + right, GRAPH_FAN_IN, add_merge_task)
    for index, partition in enumerate(partitions):
        key = f"streampca-partition-{token}", index
        graph[key] = create_partition_task(key, run, partition)
        tree.push([key])
    root_keys = tree.get_total()
    assert root_keys, "a round has at least one partition"
    return graph, root_keys[0]


def create_partition_task(key: Any, run: Callable[[Partition], Any], partition: Partition) -> Task:
    """A task that is sent only the partition's own rows of each source."""
    slices = [each for outer in partition.slices for each in (outer, *outer.weights)]
    sources = [create_task_argument(each.source, each.rows, each.columns) for each in slices]
    arguments = [s if isinstance(s, Task) else _Untokenized(s, key) for s in sources]
    without_sources = partition._replace(slices=_replace_sources(partition.slices, repeat(None)))
    return Task(key, partial(_run_task, run, without_sources), List(*arguments))


class _Untokenized:
    """Keeps Dask from hashing a source, which would pickle any data in it several times."""

    def __init__(self, source: Source, token: object) -> None:
        self.source, self._token = source, token

    def __dask_tokenize__(self) -> object:
        return self._token


def _run_task(run: Callable[[Partition], Any], partition: Partition, arguments: list[Any]) -> Any:
    sources = (each.source if isinstance(each, _Untokenized) else each for each in arguments)
    return run(partition._replace(slices=_replace_sources(partition.slices, sources)))


def _replace_sources(
    slices: Iterable[InputSlice], sources: Iterator[Any]
) -> tuple[InputSlice, ...]:
    return tuple(
        [
            each._replace(source=next(sources), weights=_replace_sources(each.weights, sources))
            for each in slices
        ]
    )
