"""Sparse matrices on disk, stored as the three component arrays indptr, indices and data."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array, BoolArray, IndexArray
from streampca.batches.sparse import (
    SPARSE_BATCH_VALUES,
    build_csr_rows,
    slice_csr_rows,
    take_columns,
)
from streampca.errors import IncompleteError, StreamPCAError
from streampca.options import AbsentPolicy
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.stored import (
    MaskedBatch,
    RangeReader,
    StoredArraySource,
    iterate_runs,
)
from streampca.sources.base import Batch, ReadCost, SourceInfo, SourceSchema
from streampca.sources.batching import choose_sparse_batches

# A CSC matrix has to be loaded whole, which is done for up to this many stored values.
_MAX_CSC_VALUES = 2**24


class Components(NamedTuple):
    indptr: StoredArraySource
    indices: StoredArraySource
    data: StoredArraySource


@dataclass(frozen=True, eq=False, repr=False)
class CsrSource:
    info: SourceInfo
    components: Components

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        return self.read_stored_batches(rows, columns, "error")

    def read_stored_batches(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> Iterator[Batch]:
        with _open_readers(*self.components) as (read_indptr, *entry_readers):
            for _, start, stop in self.info.chunks.iterate_chunks(rows):
                # Without its part of indptr, the rows of an absent chunk are unknown.
                indptr = read_indptr(start, stop + 1, _disallow_skip(absent)).values
                indptr = indptr.astype(np.int64)
                value_count = self.components.data.info.row_count
                if (np.diff(indptr, prepend=0, append=value_count) < 0).any():
                    raise StreamPCAError(
                        f"{self.info.label} is corrupt: its indptr is out of order or out of range "
                        f"(0 to {value_count}) in rows {start}:{stop}."
                    )
                for low, high in _split_by_value_count(indptr):
                    pointers = indptr[low : high + 1]
                    yield from self._read_rows(
                        entry_readers, pointers, start + low, columns, absent
                    )

    def _read_rows(
        self,
        entry_readers: list[RangeReader],
        indptr: Array,
        first_row: int,
        columns: IndexArray | None,
        absent: AbsentPolicy,
    ) -> Iterator[Batch]:
        indices, data = (read(int(indptr[0]), int(indptr[-1]), absent) for read in entry_readers)
        indptr = indptr - indptr[0]
        skipped = _find_skipped_rows(indptr, indices.skipped, data.skipped)
        runs = [(0, len(indptr) - 1, False)] if skipped is None else iterate_runs(skipped)
        for low, high, is_skipped in runs:
            values = None
            if not is_skipped:
                entries = slice(indptr[low], indptr[high])
                values = build_csr_rows(
                    data.values[entries],
                    indices.values[entries],
                    indptr[low : high + 1],
                    self.info.schema.column_count,
                    self.info.label,
                    first_row + low,
                )
                values = take_columns(values, columns)
            if high == len(indptr) - 1:
                # The batch may be a converted copy, so free these while it is processed.
                del indices, data
            yield Batch(first_row + low, first_row + high, values)

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        buffer_bytes = sum(component.metadata.buffer_bytes for component in self.components)
        return self.info.estimate_batch_bytes(columns) + buffer_bytes

    def get_version_token(self, start: int, stop: int, columns: IndexArray | None) -> str | None:
        return self.components.data.metadata.get_version_token()


@dataclass(frozen=True, eq=False, repr=False)
class CscSource(CsrSource):
    """Any row can have values anywhere in the file, so the matrix is one chunk of ``batches``."""

    batches: ChunkBoundaries

    def read_stored_batches(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> Iterator[Batch]:
        matrix = take_columns(self._load_transpose(_disallow_skip(absent)).T, columns).tocsr()
        for _, start, stop in self.batches.iterate_chunks(rows):
            yield Batch(start, stop, slice_csr_rows(matrix, start, stop, self.info.label))

    def _load_transpose(self, absent: AbsentPolicy) -> Any:
        with _open_readers(*self.components) as (read_indptr, *entry_readers):
            indptr = read_indptr(0, self.info.schema.column_count + 1, absent).values
            start, stop = int(indptr[0]), int(indptr[-1])
            indices, data = (read(start, stop, absent).values for read in entry_readers)
        return build_csr_rows(data, indices, indptr, self.info.row_count, self.info.label)


def create_csr_source(components: Components, shape: tuple[int, int], label: str) -> CsrSource:
    _check_components(components, shape[0], label)
    return CsrSource(_create_info(components.data.info, shape, label), components)


def create_csc_source(components: Components, shape: tuple[int, int], label: str) -> CscSource:
    _check_components(components, shape[1], label)
    if (value_count := components.data.info.row_count) > _MAX_CSC_VALUES:
        raise StreamPCAError(
            f"{label} is in CSC format, so its rows cannot be streamed, and its {value_count:,} "
            f"stored values exceed the {_MAX_CSC_VALUES:,} that are loaded at once. Load it with "
            "anndata, set adata.X = adata.X.tocsr(), and write it again."
        )
    # If the matrix exceeds the memory budget, this label makes the error say what to change.
    info = _create_info(components.data.info, shape, f"{label} (CSC; .tocsr() would let it stream)")
    single_chunk = ChunkBoundaries(max(1, info.row_count))
    return CscSource(
        copy.replace(info, chunks=single_chunk, is_chunked=True), components, info.chunks
    )


def _create_info(data: SourceInfo, shape: tuple[int, int], label: str) -> SourceInfo:
    row_count, column_count = shape
    density = (data.row_count + 1) / (row_count * column_count + 1)
    return SourceInfo(
        label,
        row_count,
        SourceSchema(column_count, data.schema.dtype, density=density),
        choose_sparse_batches(row_count, data.row_count),
        ReadCost(1e-3),
        data.location and data.location.removesuffix("data").rstrip("/"),
        is_portable=data.is_portable,
    )


def _check_components(components: Components, major_size: int, label: str) -> None:
    """``major_size`` is the length of the compressed axis."""
    indptr, indices, data = (component.info for component in components)
    if indptr.schema.dtype.kind not in "iu" or indices.schema.dtype.kind not in "iu":
        raise StreamPCAError(
            f"{label} is corrupt: indptr has dtype {indptr.schema.dtype} and indices has dtype "
            f"{indices.schema.dtype}, but both must be integers."
        )
    with _open_readers(components.indptr) as (read_indptr,):
        if (
            indptr.row_count != major_size + 1
            or indices.row_count != data.row_count
            or read_indptr(major_size, major_size + 1, "fill").values[0] != data.row_count
        ):
            raise IncompleteError(
                f"{label} is corrupt or still being written: its shape is inconsistent with indptr "
                f"(length {indptr.row_count:,}), indices (length {indices.row_count:,}) and data "
                f"(length {data.row_count:,})."
            )


@contextmanager
def _open_readers(*components: StoredArraySource) -> Iterator[list[RangeReader]]:
    """A reader of 1-D values for each component."""
    with ExitStack() as stack:
        yield [
            partial(_read_vector, component, stack.enter_context(component.open_range_reader()))
            for component in components
        ]


def _read_vector(
    component: StoredArraySource, read: RangeReader, start: int, stop: int, absent: AbsentPolicy
) -> MaskedBatch:
    if stop <= start:
        return MaskedBatch(start, stop, np.empty(0, component.info.schema.dtype), None)
    batch = read(start, stop, absent)
    return batch._replace(values=batch.values[:, 0])


def _disallow_skip(absent: AbsentPolicy) -> AbsentPolicy:
    return "fill" if absent == "fill" else "error"


def _find_skipped_rows(indptr: Array, *skipped_entries: BoolArray | None) -> BoolArray | None:
    """The mask of rows that have a skipped entry. ``indptr`` starts at zero."""
    if not (masks := [mask for mask in skipped_entries if mask is not None]):
        return None
    entries = np.flatnonzero(np.logical_or.reduce(masks))
    return np.asarray(np.diff(entries.searchsorted(indptr)) > 0)


def _split_by_value_count(indptr: Array) -> Iterator[tuple[int, int]]:
    """Row ranges with similar value counts, since unusually dense rows make a batch too large."""
    batch_count = 1 + int(indptr[-1] - indptr[0]) * 2 // (3 * SPARSE_BATCH_VALUES)
    offsets = np.linspace(indptr[0], indptr[-1], batch_count + 1)
    return pairwise(sorted({0, *indptr.searchsorted(offsets[1:-1]).tolist(), len(indptr) - 1}))
