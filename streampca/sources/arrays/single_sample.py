"""An array that is one sample, such as a map with a scalar time."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streampca.array_types import IndexArray
from streampca.options import AbsentPolicy
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.base import Batch, Source, SourceInfo, SourceSchema
from streampca.sources.capabilities import (
    estimate_reader_bytes,
    get_version_token,
    read_stored_batches,
    with_write_state,
)


@dataclass(frozen=True, eq=False, repr=False)
class SingleSampleSource:
    """All the rows of ``table``, in order, as one row."""

    info: SourceInfo
    table: Source

    @staticmethod
    def create(table: Source) -> SingleSampleSource:
        info = table.info
        schema = SourceSchema(info.row_count * info.schema.column_count, info.schema.dtype)
        info = copy.replace(
            info,
            row_count=1,
            schema=schema,
            chunks=ChunkBoundaries(1),
            fill_value=None,
            is_chunked=True,
        )
        # No writer appends along the first axis of a map, so its last rows are not suspect.
        return SingleSampleSource(info, with_write_state(table, "committed"))

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        return self.read_stored_batches(rows, columns, "error")

    def read_stored_batches(
        self, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
    ) -> Iterator[Batch]:
        if not rows:
            return
        parts, all_rows = [], RowSet.from_bounds(0, self.table.info.row_count)
        # With a NaN fill, an absent chunk is missing data, such as land, and not a missing sample.
        fill_value = self.table.info.fill_value
        for batch in read_stored_batches(
            self.table, all_rows, None, absent if fill_value == fill_value else "fill"
        ):
            if batch.values is None:
                yield Batch(0, 1, None)
                return
            parts.append(batch.values.flatten())
        row = np.concatenate(parts)[np.newaxis]
        yield Batch(0, 1, row if columns is None else row.take(columns, axis=1))

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        return estimate_reader_bytes(self.table, None) + 3 * 8 * self.info.schema.column_count

    def get_version_token(self, start: int, stop: int, columns: IndexArray | None) -> str | None:
        return get_version_token(self.table, 0, self.table.info.row_count, None)
