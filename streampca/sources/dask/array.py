"""Dask arrays. Their own graph computes the blocks, which are passed to our tasks."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import zarr
from dask.array.utils import meta_from_array
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from streampca.array_types import IndexArray
from streampca.batches.sparse import is_sparse
from streampca.batches.validation import check_real_dtype
from streampca.errors import StreamPCAError
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.grid import Grid
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import Axes, SampleDims
from streampca.sources.arrays.stored import StoredArraySource
from streampca.sources.base import Batch, Source, SourceInfo, SourceSchema
from streampca.sources.batching import get_table_shape
from streampca.sources.dask.blocks import map_columns, wrap_blocks
from streampca.sources.dask.private_api import (
    find_wrapped_arrays,
    has_unordered_shuffle,
    replace_wrapped_arrays,
    unwrap_array,
)
from streampca.sources.dask.tasks import TASK_COST, compute_batches, find_task_scope, merge_graphs
from streampca.sources.formats import OpenRequest
from streampca.sources.guard.private_api import guard_array
from streampca.sources.zarr.opening import find_array_location, open_handle

# The density of sparse blocks is not known until they are computed.
_ASSUMED_DENSITY = 0.05


@dataclass(frozen=True, eq=False)
class DaskArraySource:
    """If the row counts are unknown, each chunk row is one row of ``info``."""

    info: SourceInfo
    # The samples are along its first axis.
    array: Any
    # If not None, these replace the blocks of ``array``, in C order.
    blocks: list[Delayed] | None = None

    @cached_property
    def _block_keys(self) -> Any:
        keys = np.fromiter((block.key for block in self._blocks), object)
        return keys.reshape(self.array.numblocks)

    @cached_property
    def _blocks(self) -> list[Delayed]:
        if self.blocks is not None:
            return self.blocks
        # Optimization would fuse a shuffle's tasks with later ones, and so hide them.
        if has_unordered_shuffle(self.array):
            return self.list_unoptimized_blocks()
        return list(self.array.to_delayed().flat)

    def list_blocks(self) -> list[Delayed]:
        return self._blocks

    def list_unoptimized_blocks(self) -> list[Delayed]:
        return list(self.array.to_delayed(optimize_graph=False).flat)

    def with_blocks(self, blocks: list[Delayed]) -> Self:
        return replace(self, blocks=blocks)

    def compute_row_counts(self) -> Self:
        # compute_chunk_sizes() works in place, so it must not be called on the user's array.
        array = self.array.map_blocks(_identity, meta=meta_from_array(self.array))
        array.compute_chunk_sizes()
        chunks = ChunkBoundaries(array.chunks[0])
        info = replace(self.info, row_count=len(array), chunks=chunks, has_row_counts=True)
        return replace(self, info=info, array=array)

    def get_graph(self) -> Mapping[Any, Any]:
        return merge_graphs(self._blocks)

    def create_task(self, rows: RowSet, columns: IndexArray | None) -> Task:
        scope = find_task_scope(self.info, rows, "block")
        mappings, schema = map_columns(self.array.chunks[1:], columns), self.info.schema
        block_rows = [
            List(*(TaskRef(self._block_keys[index, *block]) for block in mappings))
            for index in scope.chunk_indices
        ]
        column_count = schema.column_count if columns is None else len(columns)
        task_schema = SourceSchema(column_count, schema.dtype)
        function = partial(wrap_blocks, scope, task_schema, [*mappings.values()])
        return Task(None, function, List(*block_rows))

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        return compute_batches(self, rows, columns)

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        # The current blocks, the next ones, and a copy if their columns are selected or joined.
        copy_count = 2 if columns is None and math.prod(self.array.numblocks[1:]) == 1 else 3
        copy_count += 4 if self.info.schema.density else 0
        return int(copy_count * self.info.chunks.max_size * self.info.row_bytes)


def _identity[T](block: T) -> T:
    return block


def open_object(data: Any, label: str, request: OpenRequest) -> list[Source]:
    # Read directly, a plain Zarr array is faster and has a location, which updates need.
    if isinstance(stored := unwrap_array(data), zarr.Array):
        # Dask ignores the attributes that decode values, valid or not, and any appended rows.
        with suppress(StreamPCAError):
            source = open_handle(stored, request._replace(is_growing=False))
            if isinstance(source, StoredArraySource) and source.metadata.packing is None:
                return [source]
    return [open_dask_array(data, label, request.sample_dims, request)]


def open_dask_array(
    array: Any, label: str, sample_dims: SampleDims, request: OpenRequest
) -> DaskArraySource:
    dependencies = tuple(_find_zarr_locations(array))
    axes = Axes.from_shape(array.shape, sample_dims, label)
    array = replace_wrapped_arrays(array, partial(guard_array, axes=axes, request=request))
    array = move_samples_first(array, sample_dims, label)
    check_real_dtype(array.dtype, label)
    if any(map(math.isnan, array.shape[1:])):
        raise StreamPCAError(
            f"The column count of {label} is unknown (shape={array.shape}). Call "
            f"compute_chunk_sizes() on the array first."
        )
    has_row_counts = not (array.ndim and math.isnan(array.shape[0]))
    shape = array.shape if has_row_counts else (array.numblocks[0], *array.shape[1:])
    row_count, column_count = get_table_shape(shape, label)
    schema = SourceSchema(
        column_count,
        array.dtype,
        grid=Grid(array.shape[1:]) if array.ndim > 2 else None,
        density=_ASSUMED_DENSITY if is_sparse(meta_from_array(array)) else None,
    )
    info = SourceInfo(
        label,
        row_count,
        schema,
        ChunkBoundaries(array.chunks[0] if has_row_counts else 1),
        TASK_COST,
        dependencies=dependencies,
        is_chunked=True,
        has_row_counts=has_row_counts,
    )
    return DaskArraySource(info, array)


def _find_zarr_locations(array: Any) -> Iterator[str]:
    """The Zarr arrays that the graph reads, which an output must not overwrite."""
    for stored in find_wrapped_arrays(array):
        if isinstance(stored, zarr.Array) and (location := find_array_location(stored)):
            yield location


def move_samples_first(array: Any, sample_dims: SampleDims, label: str) -> Any:
    """The array with ``sample_dims`` merged into its first axis."""
    axes = Axes.from_shape(array.shape, sample_dims, label)
    if axes.has_samples_first:
        return array
    if len(axes.samples) == 1:
        return array.transpose(axes.order)
    if any(map(math.isnan, array.shape)):
        raise StreamPCAError(
            f"sample_dims={sample_dims} needs the shape of {label}, which is unknown "
            f"(shape={array.shape}). Call compute_chunk_sizes() on the array first."
        )
    return array.transpose(axes.order).reshape(axes.row_count, *axes.feature_shape)
