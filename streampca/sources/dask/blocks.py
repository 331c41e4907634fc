"""Assembling rows from the computed blocks of a Dask array, which may split the columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import IndexArray
from streampca.batches.sparse import is_sparse, slice_csr_rows, take_columns, to_csr
from streampca.batches.validation import to_real_array
from streampca.errors import StreamPCAError
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.base import Batch, Source, SourceInfo, SourceSchema
from streampca.sources.dask.tasks import ChunkExtent, TaskScope


class ColumnMapping(NamedTuple):
    """The columns to take from a flattened block, and their indices in the batch."""

    block_columns: IndexArray | slice
    batch_columns: IndexArray | slice


# Keyed by the index of a block along every axis but the first. Unneeded blocks are absent.
type ColumnMappings = dict[tuple[int, ...], ColumnMapping]
type ChunkSizes = tuple[tuple[int, ...], ...]


def map_columns(feature_chunks: ChunkSizes, columns: IndexArray | None) -> ColumnMappings:
    """``feature_chunks`` is ``array.chunks[1:]``."""
    key = None if columns is None else np.asarray(columns, np.intp).tobytes()
    return _compute_mappings(feature_chunks, key)


# Every task of a pass needs the same mappings.
@lru_cache(maxsize=4)
def _compute_mappings(feature_chunks: ChunkSizes, column_bytes: bytes | None) -> ColumnMappings:
    shape = tuple(map(sum, feature_chunks))
    # For each column of the array, its index in the batch, or -1.
    batch_indices = np.arange(np.prod(shape, dtype=np.intp))
    if column_bytes is not None:
        columns = np.frombuffer(column_bytes, np.intp)
        batch_indices[:] = -1
        batch_indices[columns] = np.arange(len(columns))
    grid = batch_indices.reshape(shape)
    offsets = [np.cumsum([0, *sizes]) for sizes in feature_chunks]
    mappings: ColumnMappings = {}
    for block in np.ndindex(*map(len, feature_chunks)):
        region = tuple(slice(axis[i], axis[i + 1]) for axis, i in zip(offsets, block, strict=True))
        targets = np.ravel(grid[region])
        if (selected := np.flatnonzero(targets >= 0)).size == len(targets) > 0:
            is_contiguous = (np.diff(targets) == 1).all()
            batch_columns = slice(targets[0], targets[-1] + 1) if is_contiguous else targets
            mappings[block] = ColumnMapping(slice(None), batch_columns)
        elif selected.size:
            mappings[block] = ColumnMapping(selected, targets[selected])
    return mappings


@dataclass(frozen=True, eq=False)
class _ComputedBlocks:
    """The blocks that one task reads. They belong to Dask, and are never modified."""

    info: SourceInfo
    mappings: list[ColumnMapping]
    extents: list[ChunkExtent]
    block_rows: list[list[Any]]

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        """``columns`` is ignored: ``mappings`` already selects them."""
        for (start, row_count), blocks in zip(self.extents, self.block_rows, strict=True):
            if any(block.shape[0] != row_count for block in blocks):
                raise StreamPCAError(
                    f"{self.info.label} declares a block of {row_count} rows at row {start}, but "
                    f"the computed block has {blocks[0].shape[0]}. Pass the correct chunks= to the "
                    f"Dask function that creates it."
                )
            if clipped := rows.clip(start, start + row_count):
                values = self._join_blocks(blocks, clipped.start - start, clipped.stop - start)
                yield Batch(clipped.start, clipped.stop, values)

    def _join_blocks(self, blocks: list[Any], start: int, stop: int) -> Any:
        label, column_count = self.info.label, self.info.schema.column_count
        if are_sparse := all(map(is_sparse, blocks)):
            parts = [slice_csr_rows(to_csr(block, label), start, stop, label) for block in blocks]
        else:
            parts = [
                to_real_array(block, label)[start:stop].reshape(stop - start, -1)
                for block in blocks
            ]
        parts = [
            part if isinstance(block_columns, slice) else take_columns(part, block_columns)
            for part, (block_columns, _) in zip(parts, self.mappings, strict=True)
        ]
        if (actual_count := sum(part.shape[1] for part in parts)) != column_count:
            raise StreamPCAError(
                f"{label} declares {column_count} columns, but its computed blocks have "
                f"{actual_count}. Pass the correct chunks= to the Dask function that creates it."
            )
        targets = [mapping.batch_columns for mapping in self.mappings]
        if len(parts) == 1 and isinstance(targets[0], slice):
            return parts[0]
        if are_sparse:
            from scipy.sparse import hstack

            order = np.concatenate([np.arange(column_count)[target] for target in targets])
            return take_columns(hstack(parts, format="csr"), np.argsort(order))
        values = np.empty((stop - start, column_count), np.result_type(*parts))
        for part, target in zip(parts, targets, strict=True):
            values[:, target] = part
        return values


def wrap_blocks(
    scope: TaskScope,
    schema: SourceSchema,
    mappings: list[ColumnMapping],
    block_rows: list[list[Any]],
) -> Source:
    """The source for one task. ``block_rows`` has a block for each mapping in each chunk row."""
    extents = scope.get_extents(block_rows[0][0].shape[0])
    info = SourceInfo(
        scope.label,
        sum(extents[-1]),
        schema,
        ChunkBoundaries(max(extent.row_count for extent in extents)),
        has_row_counts=scope.extents is not None,
    )
    return _ComputedBlocks(info, mappings, extents, block_rows)
