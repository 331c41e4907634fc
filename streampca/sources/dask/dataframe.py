"""Dask data frames. Their own graph computes the partitions, which are passed to our tasks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from dask.base import compute
from dask.dataframe.utils import make_meta  # type: ignore[attr-defined]
from dask.delayed import Delayed, delayed
from dask.task_spec import List, Task, TaskRef

from streampca.array_types import IndexArray
from streampca.batches.frames import PandasFrame
from streampca.errors import StreamPCAError
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.schema.table import TableSchema
from streampca.sources.arrays.axes import Axes
from streampca.sources.base import Batch, Source, SourceInfo
from streampca.sources.dask.private_api import replace_wrapped_entries
from streampca.sources.dask.row_order import find_unordered_shuffles
from streampca.sources.dask.tasks import (
    TASK_COST,
    TaskScope,
    compute_batches,
    find_task_scope,
    merge_graphs,
)
from streampca.sources.formats import OpenRequest
from streampca.sources.guard.private_api import guard_array
from streampca.sources.tables.base import TableSource, create_source_schema
from streampca.sources.tables.frame import FrameSource

_SCHEMA_SAMPLE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class DaskFrameSource(TableSource):
    """Until its rows are counted, each partition is one row of ``info``."""

    frame: Any
    index_names: list[str]
    # After `prepare_columns`, these have only the requested fields, so that Dask reads no others.
    partitions: list[Delayed]
    # Checked proxies of the stored arrays in the graph, by key.
    guarded_arrays: dict[str, Any]

    def list_virtual_fields(self) -> list[str]:
        return self.index_names

    def read_sample(self, fields: list[int]) -> list[list[Any]]:
        # Computing a partition is expensive, and two float columns are probably the data.
        if sum(dtype.kind == "f" for dtype in self.frame.dtypes) >= 2:
            return []
        head = self.partitions[0].head(_SCHEMA_SAMPLE_ROWS).compute()
        return PandasFrame(head, self.info.label, 0, self.table_schema).read_sample(fields)

    def prepare_columns(
        self, columns: IndexArray | None, weight_column: IndexArray | None, kept: tuple[int, ...]
    ) -> Self:
        prepared = super().prepare_columns(columns, weight_column, kept)
        table, label = self.table_schema, self.info.label
        fields = {*table.select_fields(columns, label).fields}
        if weight_column is not None:
            fields.update(table.select_fields(weight_column, label).fields)
        fields.update(field for field in kept if field < len(table.fields))
        return prepared._project(fields)

    def _project(self, fields: Iterable[int]) -> Self:
        # Dask confuses integer labels with positions when it projects a frame made from an array.
        if not self.table_schema.has_names:
            return self
        names = [self.frame.columns[field] for field in sorted(fields)]
        return replace(self, partitions=_list_partitions(self.frame[names]))

    def compute_row_counts(self) -> Self:
        first_column = _list_partitions(self.frame[list(self.frame.columns[:1])])
        sizes = compute(*map(delayed(len), first_column))
        info = replace(
            self.info, row_count=sum(sizes), chunks=ChunkBoundaries(sizes), has_row_counts=True
        )
        return replace(self, info=info)

    def get_graph(self) -> Mapping[Any, Any]:
        return merge_graphs(self.partitions) | self.guarded_arrays

    def list_blocks(self) -> list[Delayed]:
        if not self.guarded_arrays:
            return self.partitions
        graph = self.get_graph()
        return [Delayed(partition.key, graph) for partition in self.partitions]

    def list_unoptimized_blocks(self) -> list[Delayed]:
        return list(self.frame.to_delayed(optimize_graph=False))

    def with_blocks(self, blocks: list[Delayed]) -> Self:
        return replace(self, partitions=blocks)

    def create_task(self, rows: RowSet, columns: IndexArray | None) -> Task:
        scope = find_task_scope(self.info, rows, "partition")
        frames = List(*(TaskRef(self.partitions[index].key) for index in scope.chunk_indices))
        return Task(None, partial(_wrap_partitions, scope, self.table_schema), frames)

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        return compute_batches(self.prepare_columns(columns, None, ()), rows, columns)


def open_object(data: Any, label: str, request: OpenRequest) -> list[Source]:
    partitions = _list_partitions(data)
    sample = PandasFrame(_get_schema_sample(data, partitions), label)
    info = SourceInfo(
        label,
        len(partitions),
        create_source_schema(sample.schema),
        ChunkBoundaries(1),
        TASK_COST,
        is_chunked=True,
        has_row_counts=False,
    )
    guard = partial(guard_array, axes=Axes(()), request=request)
    guarded_arrays = replace_wrapped_entries(partitions[0].__dask_graph__(), guard)
    return [DaskFrameSource(info, data, sample.list_index_names(), partitions, guarded_arrays)]


def defer_shuffled_series(series: Any) -> Any:
    """A shuffled series as a frame, so that a pass computes it together with the data."""
    if find_unordered_shuffles(_list_partitions(series)):
        return series.to_frame("weights")
    return series


def _list_partitions(frame: Any) -> list[Delayed]:
    # Full optimization would also merge partitions, differently for each selection of columns.
    return list(frame.simplify().to_delayed(optimize_graph=False))


def _get_schema_sample(frame: Any, partitions: list[Delayed]) -> Any:
    """An empty pandas frame, or the first rows if a column's type depends on its values."""
    if any(dtype == "object" or "list<" in str(dtype) for dtype in frame.dtypes):
        for partition in partitions:
            if len(head := partition.head(_SCHEMA_SAMPLE_ROWS).compute()):
                return head
    return make_meta(frame)


@dataclass(frozen=True, eq=False)
class _ComputedPartitions(TableSource):
    """The partitions that one task reads."""

    parts: list[FrameSource]

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        for part, part_rows in self._split_rows(rows):
            yield from part.read_batches(part_rows, columns)

    def read_kept_batches(self, rows: RowSet, kept: tuple[int, ...]) -> Iterator[Batch]:
        for part, part_rows in self._split_rows(rows):
            yield from part.read_kept_batches(part_rows, kept)

    def _split_rows(self, rows: RowSet) -> Iterator[tuple[FrameSource, RowSet]]:
        return ((part, rows.clip(part.frame.first_row, part.info.row_count)) for part in self.parts)


def _wrap_partitions(scope: TaskScope, table: TableSchema, frames: list[Any]) -> Source:
    parts = []
    for (start, row_count), frame in zip(scope.get_extents(len(frames[0])), frames, strict=True):
        if len(frame) != row_count:
            raise StreamPCAError(
                f"The partition at row {start} of {scope.label} had {row_count} rows when counted, "
                f"but has {len(frame)} when recomputed. Call persist() on the data frame first."
            )
        parts.append(FrameSource.from_frame(PandasFrame(frame, scope.label, start, table)))
    info = replace(parts[-1].info, has_row_counts=scope.extents is not None)
    return _ComputedPartitions(info, parts)
