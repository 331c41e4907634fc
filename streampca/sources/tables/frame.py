"""In-memory pandas, Polars and Arrow tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from streampca.array_types import IndexArray
from streampca.batches.frames import Frame, wrap_frame
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import SampleDims, check_samples_are_rows
from streampca.sources.base import Batch, SourceInfo
from streampca.sources.batching import choose_dense_batches
from streampca.sources.tables.base import TableSource, create_source_schema


@dataclass(frozen=True, eq=False)
class FrameSource(TableSource):
    """Only the rows from ``frame.first_row`` on can be read."""

    frame: Frame

    @classmethod
    def from_frame(cls, frame: Frame) -> Self:
        schema = create_source_schema(frame.schema)
        chunks = choose_dense_batches(schema.column_count, schema.dtype.itemsize)
        return cls(SourceInfo(frame.label, frame.first_row + len(frame), schema, chunks), frame)

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        for _, start, stop in self.info.chunks.iterate_chunks(rows):
            yield Batch(start, stop, self.frame.slice_rows(start, stop).to_array(columns))

    def read_kept_batches(self, rows: RowSet, kept: tuple[int, ...]) -> Iterator[Batch]:
        for _, start, stop in self.info.chunks.iterate_chunks(rows):
            yield Batch(start, stop, self.frame.slice_rows(start, stop).to_arrow(kept))

    def read_sample(self, fields: list[int]) -> list[list[Any]]:
        return self.frame.read_sample(fields)

    def list_virtual_fields(self) -> list[str]:
        return self.frame.list_index_names()

    def slice_rows(self, rows: RowSet) -> Self:
        return replace(self, frame=self.frame.slice_rows(rows.start, rows.stop))


def create_frame_source(
    data: object, label: str, sample_dims: SampleDims, first_row: int = 0
) -> FrameSource:
    check_samples_are_rows(sample_dims, label)
    return FrameSource.from_frame(wrap_frame(data, label, first_row))
