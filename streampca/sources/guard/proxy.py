"""The proxy of a stored array, which checks each region that is read."""

import logging
from itertools import product
from typing import Any

import numpy as np

from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.fill_runs import find_fill_values
from streampca.sources.arrays.stored import StoredArraySource
from streampca.sources.capabilities import UnwrittenRowsError
from streampca.sources.formats import OpenRequest


class RegionGuard:
    """Checks regions of the array that ``source`` reads, given the values read from them."""

    def __init__(self, source: StoredArraySource, request: OpenRequest) -> None:
        self._source, self._is_committed = source, request.is_committed

    def check_region(self, key: Any, values: Any) -> None:
        """``key`` has an integer, a slice or an array of indices for each leading axis."""
        source, shape = self._source, self._source.chunk_grid.axes.shape
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (len(shape) - len(key))
        if not (values := np.asarray(values)).size or not self._may_have_suspect(key, values):
            return
        had_accepted = source.has_accepted_fill()
        indices = [_list_indices(item, size) for item, size in zip(key, shape, strict=True)]
        try:
            self._check_indices(indices)
        except UnwrittenRowsError as error:
            raise UnwrittenRowsError(
                f'{error} Behind a Dask or xarray object, absent="skip" has no effect: pass the '
                "array's path with it, or select the written rows with rows=slice(n)."
            ) from None
        if source.has_accepted_fill() and not had_accepted:
            logging.getLogger("streampca").warning(
                "Fill values read as data: %s", source.info.label
            )

    def _may_have_suspect(self, key: tuple[Any, ...], values: Any) -> bool:
        """For slices, tests only the last slab that the region has in each chunk."""
        grid, fill_value = self._source.chunk_grid, self._source.metadata.fill_value
        if not all(isinstance(item, slice) and item.step in (None, 1) for item in key):
            return bool(find_fill_values(values, fill_value).any())
        parts = list(map(_split_at_chunks, key, grid.axes.shape, grid.boundaries, strict=True))
        axis = grid.axes.samples[0]
        parts[axis] = [slice(part.stop - 1, part.stop) for part in parts[axis]]
        return any(find_fill_values(values[box], fill_value).all() for box in product(*parts))

    def _check_indices(self, indices: list[Any]) -> None:
        source, rule = self._source, self._source.create_fill_rule()
        axis, chunk_indices = (
            rule.grid.axis,
            list(map(_list_chunks, indices, rule.grid.boundaries, strict=True)),
        )
        if is_stored := source.create_stored_predicate():
            for chunk in (
                product(*chunk_indices) if source.metadata.chunks else [(0,) * len(indices)]
            ):
                if not is_stored(chunk):
                    source.should_skip_absent(chunk, *rule.grid.get_slabs(chunk[axis]), "error")
        if not self._is_committed:
            columns = {None, *product(*chunk_indices[:axis], *chunk_indices[axis + 1 :])}
            for suspect in rule.find_trailing_suspects():
                if suspect.column in columns and indices[axis][-1] >= suspect.start:
                    source.should_skip_suspect(suspect, "error")


def _list_indices(item: Any, size: int) -> Any:
    """The sorted indices that ``item`` selects along an axis."""
    if isinstance(item, slice):
        return np.sort(np.arange(*item.indices(size)))
    return np.unique(np.asarray(item) % size)


def _list_chunks(indices: Any, boundaries: ChunkBoundaries) -> list[int]:
    chunks, position = [], 0
    while position < len(indices):
        chunks.append(boundaries.find_chunk(int(indices[position])))
        position = indices.searchsorted(boundaries.get_offset(chunks[-1] + 1))
    return chunks


def _split_at_chunks(item: slice, size: int, boundaries: ChunkBoundaries) -> list[slice]:
    """The parts of ``item`` in each chunk, relative to its start."""
    start, stop, _ = item.indices(size)
    parts = boundaries.iterate_chunks(RowSet.from_bounds(start, stop))
    return [slice(low - start, high - start) for _, low, high in parts]


class GuardedArray:
    """A stored array, or one of xarray's backend arrays, whose reads are checked."""

    def __init__(self, array: Any, guard: RegionGuard) -> None:
        self.array, self._guard = array, guard
        self.shape, self.dtype = array.shape, array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        values = self.array[key]
        # xarray wraps the tuple in an indexer.
        self._guard.check_region(getattr(key, "tuple", key), values)
        return values
