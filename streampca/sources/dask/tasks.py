"""What the sources of Dask arrays and Dask data frames share."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dask.base import persist
from dask.delayed import Delayed
from dask.threaded import get

from streampca.array_types import IndexArray
from streampca.schema.row_set import RowSet
from streampca.sources.base import Batch, ReadCost, Source, SourceInfo
from streampca.sources.capabilities import GraphBacked

# The scheduler's overhead for one task.
TASK_COST = ReadCost(seconds_per_chunk=1e-3)


class ChunkExtent(NamedTuple):
    start: int
    row_count: int


class TaskScope(NamedTuple):
    """The chunk rows that one task reads. Without row counts, one chunk row and no ``extents``."""

    label: str
    chunk_indices: list[int]
    extents: list[ChunkExtent] | None

    def get_extents(self, computed_row_count: int) -> list[ChunkExtent]:
        """``computed_row_count`` is that of the first chunk row, once it has been computed."""
        return self.extents or [ChunkExtent(0, computed_row_count)]


def find_task_scope(info: SourceInfo, rows: RowSet, chunk_noun: str) -> TaskScope:
    """Without row counts, errors number rows within a chunk, so the label names the chunk."""
    chunks = info.chunks
    indices = [index for index, _, _ in chunks.iterate_chunks(rows)]
    if not info.has_row_counts:
        return TaskScope(f"{chunk_noun} {indices[0]} of {info.label}", indices, None)
    extents = [ChunkExtent(chunks.get_offset(index), chunks.get_size(index)) for index in indices]
    return TaskScope(info.label, indices, extents)


def merge_graphs(blocks: Sequence[Delayed]) -> dict[Any, Any]:
    """The tasks of ``blocks``, which usually share one graph."""
    graphs = {id(block.dask): block.dask for block in blocks}
    return {key: task for graph in graphs.values() for key, task in graph.items()}


def persist_blocks(block_lists: list[list[Delayed]], client: Any) -> list[list[Delayed]]:
    """Compute all the blocks in one graph. A cluster keeps them on its workers."""
    graph = merge_graphs([block for blocks in block_lists for block in blocks])
    persisted = iter(
        persist(
            *(Delayed(block.key, graph) for blocks in block_lists for block in blocks),
            scheduler=client,
        )
    )
    return [[next(persisted) for _ in blocks] for blocks in block_lists]


def compute_batches(
    source: GraphBacked, rows: RowSet, columns: IndexArray | None
) -> Iterator[Batch]:
    """Read ``rows`` outside a pass, by computing all their chunks with the threaded scheduler."""
    if not rows:
        return iter(())
    graph = {**source.get_graph(), "streampca-read": source.create_task(rows, columns)}
    computed: Source = get(graph, "streampca-read")
    return computed.read_batches(rows, columns)
