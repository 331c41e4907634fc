"""The base class of the table formats that are read from a file as Arrow record batches."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from streampca.array_types import IndexArray
from streampca.batches.arrow import convert_record_batch
from streampca.errors import ReadError, StreamPCAError
from streampca.filesystem.location import Location
from streampca.filesystem.prefetch import map_prefetched
from streampca.filesystem.remote_files import open_remote_file
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.schema.table import LIST_SAMPLE_ROWS, TableSchema
from streampca.sources.base import Batch, ReadCost, SourceInfo
from streampca.sources.batching import choose_dense_batches
from streampca.sources.files import create_missing_source_error, get_file_version_token
from streampca.sources.tables.base import TableSource, create_source_schema

# Record batches in order, each with the index of its first row.
type RecordBatches = Iterator[tuple[int, pa.RecordBatch]]


@contextmanager
def open_binary(file: Location) -> Iterator[Any]:
    """Open ``file``. A failure to open or read it becomes a `ReadError` that names it."""
    try:
        with pa.OSFile(file.path) if file.is_local else open_remote_file(file) as handle:
            yield handle
    except StreamPCAError, MemoryError:
        raise
    except FileNotFoundError:
        raise create_missing_source_error(file.label) from None
    except Exception as error:  # Each file system and codec has its own exception types.
        raise ReadError(f"Cannot read {file.label}: {file.describe_error(error)}") from None


def create_file_changed_error(file: Location) -> ReadError:
    return ReadError(
        f"{file.label} was modified while it was being read. Retry when no process is writing it."
    )


@lru_cache(maxsize=16)
def choose_batch_rows(table: TableSchema) -> int:
    # The 16 keeps columns from being a power of two apart, which causes cache conflict misses.
    return min(choose_dense_batches(table.column_count, 8).max_size, 2**15) + 16


def estimate_seek_seconds(file: Location) -> float:
    return 3e-4 if file.is_local else 0.05


def create_file_info(
    file: Location,
    table: TableSchema,
    chunk_sizes: list[int],
    max_batch_rows: int,
    seconds_per_chunk: float,
    *,
    is_chunked: bool = True,
    is_joined: bool = False,
    has_partial_last_row: bool = False,
) -> SourceInfo:
    """Partitions end at the ends of chunks, which are read ``max_batch_rows`` rows at a time.

    If ``is_joined``, a batch may span several chunks.
    """
    chunks = ChunkBoundaries(chunk_sizes, max_batch_rows)
    if is_joined:
        chunks.max_size = max(1, min(sum(chunk_sizes), max_batch_rows))
    return SourceInfo(
        file.label,
        sum(chunk_sizes),
        create_source_schema(table),
        chunks,
        ReadCost(seconds_per_chunk),
        file.canonical_name,
        is_chunked=is_chunked,
        is_portable=True,
        has_partial_last_row=has_partial_last_row,
    )


@dataclass(frozen=True, eq=False)
class TableFileSource(TableSource, ABC):
    """A format implements `read_record_batches`."""

    file: Location

    @property
    def conversion_thread_count(self) -> int:
        """The threads that convert one task's record batches to arrays. 1 is the task's own."""
        return 1

    @abstractmethod
    def read_record_batches(self, rows: RowSet, fields: list[int], is_raw: bool) -> RecordBatches:
        """Batches of ``fields`` that cover ``rows``. If ``is_raw``, text is not parsed."""

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        table, label = self.table_schema, self.info.label
        selection, thread_count = table.select_fields(columns, label), self.conversion_thread_count

        def convert_batch(item: tuple[int, pa.RecordBatch]) -> Batch:
            start, batch = item
            values = convert_record_batch(batch, table, selection, label, start)
            # Spare threads also take the transposition from the task.
            values = np.ascontiguousarray(values) if thread_count > 1 else values
            return Batch(start, start + len(batch), values)

        with closing(self._read_clipped(rows, selection.fields, is_raw=False)) as batches:
            yield from map_prefetched(convert_batch, batches, thread_count)

    def read_kept_batches(self, rows: RowSet, kept: tuple[int, ...]) -> Iterator[Batch]:
        stored_fields, hive_keys = self.table_schema.fields, self._parse_hive_keys()
        names = [*(field.name for field in stored_fields), *hive_keys]
        fields = sorted(field for field in kept if field < len(stored_fields)) or [0]
        for start, batch in self._read_clipped(rows, fields, is_raw=True):
            arrays = {
                names[field]: batch.column(fields.index(field))
                if field in fields
                else pa.repeat(pa.scalar(hive_keys[names[field]], pa.string()), len(batch))
                for field in kept
            }
            yield Batch(start, start + len(batch), pa.table(arrays))

    def read_sample(self, fields: list[int]) -> list[list[Any]]:
        rows = RowSet.from_bounds(0, min(LIST_SAMPLE_ROWS, self.info.row_count))
        samples: list[list[Any]] = [[] for _ in fields]
        for _, batch in self._read_clipped(rows, fields, is_raw=True):
            for sample, column in zip(samples, batch.columns, strict=True):
                sample += column.to_pylist()
        return samples

    def list_virtual_fields(self) -> list[str]:
        return [*self._parse_hive_keys()]

    def get_version_token(self, start: int, stop: int, columns: IndexArray | None) -> str | None:
        return get_file_version_token(self.file.path) if self.file.is_local else None

    def _read_clipped(
        self, rows: RowSet, fields: list[int], is_raw: bool
    ) -> Generator[tuple[int, pa.RecordBatch]]:
        """Record batches without the leading and trailing rows that are not in ``rows``."""
        stop = 0
        for start, batch in self.read_record_batches(rows, fields, is_raw) if rows else ():
            stop = start + len(batch)
            if clipped := rows.clip(start, stop):
                yield (
                    clipped.start,
                    batch.slice(clipped.start - start, clipped.stop - clipped.start),
                )
            if stop >= rows.stop:
                return
        if rows.clip(stop, rows.stop):
            raise create_file_changed_error(self.file)

    def _parse_hive_keys(self) -> dict[str, str | None]:
        """In the Hive layout, a directory named ``key=value`` stands for a constant column."""
        directories = (name.partition("=") for name in self.file.path.split("/")[:-1])
        field_names = {field.name for field in self.table_schema.fields}
        return {
            key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, separator, value in directories
            if separator and key not in field_names
        }
