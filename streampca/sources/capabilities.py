"""Optional protocols of a `Source`, each with functions that give the default for other sources."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal, Protocol, TypeGuard, runtime_checkable

import numpy as np

from streampca.array_types import IndexArray
from streampca.batches.sparse import to_dense
from streampca.errors import IncompleteError
from streampca.options import AbsentPolicy
from streampca.schema.features import Features
from streampca.schema.row_set import RowSet
from streampca.sources.base import Batch, Source

# What is known about the rows being read: nothing, that they are written, or that they are new.
type WriteState = Literal["unknown", "committed", "appended"]


class UnwrittenRowsError(IncompleteError):
    """A chunk is absent, or rows hold only the fill value, and nothing shows that this is data."""


@runtime_checkable
class Versioned(Protocol):
    """A source that can report a change without reading rows."""

    def get_version_token(self, start: int, stop: int, columns: IndexArray | None) -> str | None:
        """A token that changes whenever these rows do, or None if there is no reliable one."""


@runtime_checkable
class Skippable(Protocol):
    """A source whose chunks may be absent."""

    def read_stored_batches(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> Iterator[Batch]:
        """As `read_batches`, which is this with ``absent="error"``."""


@runtime_checkable
class ChunkedStorage(Protocol):
    """A source whose unwritten rows read as ``info.fill_value``."""

    def with_write_state(self, write_state: WriteState) -> Source:
        """The same source, which suspects only the fill rows that ``write_state`` calls for."""

    def has_accepted_fill(self) -> bool:
        """Whether an absent chunk or suspect fill rows have been read as data so far."""

    def find_pending_start(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> int:
        """The start of the last rows, from ``rows.start`` on, that may not be written yet."""

    def has_recent_suspect(self, rows: RowSet, columns: IndexArray | None) -> bool:
        """Whether an append in progress may have written later ``rows`` before earlier ones."""

    def is_size_stable(self) -> bool:
        """False if the size may have changed moments ago, so that a writer may be active."""


@runtime_checkable
class Buffered(Protocol):
    """A source whose reader holds more or less memory than one batch."""

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        """The peak memory of one call of `read_batches`."""


@runtime_checkable
class Sliceable(Protocol):
    """A source that holds its data in memory, of which a task should be sent only its own rows."""

    def slice_rows(self, rows: RowSet) -> Source:
        """A source that can read ``rows``, under the same row indices."""


@runtime_checkable
class GraphBacked(Protocol):
    """A source whose rows are computed by Dask tasks."""

    def get_graph(self) -> Mapping[Any, Any]:
        """The tasks that the result of `create_task` depends on."""

    def create_task(self, rows: RowSet, columns: IndexArray | None) -> Any:
        """A Dask task that evaluates to a `Source` of these rows and columns."""

    def compute_row_counts(self) -> Source:
        """The same source with ``info.has_row_counts``, at the cost of computing it once more."""

    def list_blocks(self) -> list[Any]:
        """The `dask.delayed.Delayed` blocks or partitions that `create_task` reads."""

    def list_unoptimized_blocks(self) -> list[Any]:
        """The same values, from tasks that are shared with the collections of the same origin."""

    def with_blocks(self, blocks: list[Any]) -> Source:
        """The same source, which reads ``blocks`` instead of those of `list_blocks`."""


@runtime_checkable
class Tabular(Protocol):
    """A source with fields of several types, which reads only those that are requested."""

    def resolve_kept_columns(self, keep: Sequence[Any]) -> tuple[int, ...]:
        """Identifiers of the fields named by the ``keep`` option."""

    def prepare_columns(
        self, columns: IndexArray | None, weight_column: IndexArray | None, kept: tuple[int, ...]
    ) -> Source:
        """The same source, with the dtype and row size of ``columns``, ready to read these only."""

    def read_kept_batches(self, rows: RowSet, kept: tuple[int, ...]) -> Iterator[Batch]:
        """As `read_batches`, but the values are Arrow tables of the fields as they are stored."""


@runtime_checkable
class Previewable(Protocol):
    """A table that can show the first values of its fields, including non-numeric ones."""

    def read_sample(self, fields: list[int]) -> list[list[Any]]:
        """The first values of each of ``fields``, with None for a null."""


_is_subclass: Callable[[type, type], bool] = cache(issubclass)


def implements[Capability](source: Source, protocol: type[Capability]) -> TypeGuard[Capability]:
    """Checks the class, because that result is cached and ``isinstance`` takes microseconds."""
    return _is_subclass(type(source), protocol)


def get_version_token(
    source: Source, start: int, stop: int, columns: IndexArray | None
) -> str | None:
    return source.get_version_token(start, stop, columns) if implements(source, Versioned) else None


def read_stored_batches(
    source: Source, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
) -> Iterator[Batch]:
    if absent != "error" and implements(source, Skippable):
        return source.read_stored_batches(rows, columns, absent)
    return source.read_batches(rows, columns)


def with_write_state(source: Source, write_state: WriteState) -> Source:
    return source.with_write_state(write_state) if implements(source, ChunkedStorage) else source


def has_accepted_fill(source: Source) -> bool:
    return implements(source, ChunkedStorage) and source.has_accepted_fill()


def estimate_reader_bytes(source: Source, columns: IndexArray | None) -> int:
    if implements(source, Buffered):
        return source.estimate_reader_bytes(columns)
    return source.info.estimate_batch_bytes(columns)


def compute_row_counts(source: Source) -> Source:
    if not source.info.has_row_counts and implements(source, GraphBacked):
        return source.compute_row_counts()
    return source


def resolve_kept_columns(source: Source, keep: Sequence[Any]) -> tuple[int, ...]:
    if implements(source, Tabular):
        return source.resolve_kept_columns(keep)
    schema = source.info.schema
    features = Features.from_count(schema.column_count, schema.names)
    return tuple(features.resolve_columns(keep, "keep").tolist())


def prepare_columns(
    source: Source,
    columns: IndexArray | None,
    weight_column: IndexArray | None = None,
    kept: tuple[int, ...] = (),
) -> Source:
    if implements(source, Tabular):
        return source.prepare_columns(columns, weight_column, kept)
    return source


def read_kept_batches(source: Source, rows: RowSet, kept: tuple[int, ...]) -> Iterator[Batch]:
    import pyarrow as pa

    if implements(source, Tabular):
        yield from source.read_kept_batches(rows, kept)
        return
    names = source.info.schema.names
    kept_names = [names[column] if names else str(column) for column in kept]
    for start, stop, values in read_stored_batches(source, rows, np.array(kept, np.intp), "fill"):
        dense = to_dense(values)
        arrays = dense.T.astype(dense.dtype.newbyteorder("="), order="C")
        yield Batch(start, stop, pa.table(list(arrays), kept_names))


def replace_info(source: Source, **changes: Any) -> Source:
    """A copy of ``source`` with these fields of its `SourceInfo` changed."""
    replaceable: Any = source
    replaced: Source = copy.replace(replaceable, info=copy.replace(source.info, **changes))
    return replaced


def create_task_argument(source: Source, rows: RowSet, columns: IndexArray | None) -> Any:
    """What a Dask task is given in order to read ``rows``: a source, or a task that makes one."""
    if implements(source, GraphBacked):
        return source.create_task(rows, columns)
    if implements(source, Sliceable):
        source = source.slice_rows(rows)
    if (info := source.info).schema.grid or info.sample_axes:
        # Coordinates can be large, and a task does not use them.
        return replace_info(source, schema=copy.replace(info.schema, grid=None), sample_axes=None)
    return source
