"""CSV and TSV files, compressed or not. Opening one scans it, to find where its rows are."""

import csv
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from streampca.array_types import IndexArray
from streampca.errors import IncompleteError, StreamPCAError
from streampca.filesystem.location import Location
from streampca.filesystem.prefetch import map_prefetched
from streampca.options.csv import CsvOptions
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.schema.table import LIST_SAMPLE_ROWS, Field, TableSchema
from streampca.sources.csv.dialect import count_lines
from streampca.sources.csv.layout import Layout, detect_layout, list_skipped_lines
from streampca.sources.csv.parser import SegmentParser
from streampca.sources.csv.segments import (
    Segment,
    SegmentIndex,
    TextFile,
    read_head,
    read_segments,
    scan_segments,
)
from streampca.sources.csv.values import ColumnType, is_missing
from streampca.sources.formats import OpenRequest
from streampca.sources.tables.file import (
    RecordBatches,
    TableFileSource,
    create_file_info,
    estimate_seek_seconds,
)

# A last line without a line ending is complete once its file has been unmodified for this long.
_IDLE_SECONDS = 60
_PARSED_BYTES_PER_SECOND = 2e8
_OPTIONS_ADVICE = (
    "To specify the delimiter, decimal, quotechar, header, skip_rows, encoding or null_values, "
    "pass csv_options=."
)


@dataclass(frozen=True, eq=False)
class CsvSource(TableFileSource):
    text_file: TextFile
    options: CsvOptions
    layout: Layout
    index: SegmentIndex
    segment_boundaries: ChunkBoundaries
    max_segment_bytes: int

    def read_record_batches(self, rows: RowSet, fields: list[int], is_raw: bool) -> RecordBatches:
        row_count = self.info.row_count
        if self.index.ends_with_total_row and rows.clip(row_count - 1, row_count):
            raise StreamPCAError(
                f"The last row of {self.info.label} is labeled as a total, so it is not a sample. "
                f"Remove it, or exclude it with rows=slice(-1). {_OPTIONS_ADVICE}"
            )

        def parse_segment(item: tuple[Segment, bytes]) -> tuple[int, pa.RecordBatch]:
            segment, text = item
            clipped = rows.clip(segment.start, segment.stop)
            with _suggest_options():
                return clipped.start, self._create_parser(segment, text, clipped).parse(
                    fields, is_raw
                )

        boundaries = self.segment_boundaries
        segments = (self.index.segments[index] for index, _, _ in boundaries.iterate_chunks(rows))
        # Other threads parse while this one decodes.
        depth = 1 if self.text_file.is_seekable or rows.count <= boundaries.max_size else 2
        with closing(read_segments(self.text_file, segments)) as texts:
            yield from map_prefetched(parse_segment, texts, depth)

    def read_sample(self, fields: list[int]) -> list[list[Any]]:
        rows: list[list[str]] = []
        for segment, text in read_segments(self.text_file, self.index.segments[:1]):
            head = RowSet.from_bounds(0, min(segment.stop, LIST_SAMPLE_ROWS))
            # A field that is too long for the csv module is reported, if at all, by the parser.
            with suppress(csv.Error):
                rows = self._create_parser(segment, text, head).split_rows()
        return [[None if is_missing(row[i]) else row[i] for row in rows] for i in fields]

    def _create_parser(self, segment: Segment, text: bytes, rows: RowSet) -> SegmentParser:
        null_values = self.options.null_values or ()
        return SegmentParser(
            self.text_file, self.layout, null_values, self.table_schema, segment, text, rows
        )

    def estimate_reader_bytes(self, columns: IndexArray | None) -> int:
        # The text, the parser's copy and index of it, the Arrow columns, and the NumPy array.
        value_count = self.segment_boundaries.max_size * self.info.schema.column_count
        return (3 * self.max_segment_bytes + 24 * value_count) * (
            1 if self.text_file.is_seekable else 3
        )


@contextmanager
def _suggest_options() -> Iterator[None]:
    """Name ``csv_options`` in each error about a file's content, which detection may cause."""
    try:
        yield
    except StreamPCAError as error:
        if not isinstance(error, IncompleteError) and "csv_options" not in str(error):
            error.args = (f"{error} {_OPTIONS_ADVICE}",)
        raise


def open_file(file: Location, request: OpenRequest) -> CsvSource:
    options = request.csv_options
    text_file = TextFile.create(file, options.encoding)
    skipped_lines = list_skipped_lines(options)
    with _suggest_options(), text_file.open() as stream:
        head, is_whole_file = read_head(stream, skipped_lines[-1] + 1 if skipped_lines else 0)
        may_be_mid_line = request.is_growing and not text_file.codec and not _is_idle(file)
        is_final = is_whole_file and not may_be_mid_line
        if request.is_growing and _count_complete_lines(head, is_final) < 2 + len(skipped_lines):
            raise _create_no_rows_error(file)
        layout = detect_layout(head, is_final, options, file.label)
        dialect = layout.dialect._replace(reads_empty_rows=request.allows_missing_rows)
        layout = layout._replace(dialect=dialect)
        table = _create_schema(
            tuple(layout.names) if layout.names else None,
            tuple(layout.column_types),
            layout.identifier_columns,
        )
        index = scan_segments(stream, head, is_whole_file, layout, options, file.label)
    if request.is_growing and not index.segments:
        raise _create_no_rows_error(file)
    segment_sizes = [segment.stop - segment.start for segment in index.segments]
    boundaries = ChunkBoundaries(segment_sizes)
    max_segment_bytes = max((segment.size for segment in index.segments), default=0)
    info = create_file_info(
        file,
        table,
        # One task reads all the text that is not seekable.
        segment_sizes if text_file.is_seekable else [sum(segment_sizes)],
        boundaries.max_size,
        estimate_seek_seconds(file) + max_segment_bytes / _PARSED_BYTES_PER_SECOND,
        has_partial_last_row=index.is_unterminated and may_be_mid_line,
    )
    if index.has_empty_rows:
        info = replace(info, has_revised_decoding=True)
    return CsvSource(info, file, text_file, options, layout, index, boundaries, max_segment_bytes)


def _is_idle(file: Location) -> bool:
    """An object store publishes whole objects, so only a local file can be partly written."""
    return not file.is_local or time.time() - os.stat(file.path).st_mtime > _IDLE_SECONDS


def _count_complete_lines(head: bytes, is_final: bool) -> int:
    return count_lines(head.strip(), len(head)) + (is_final or head[-1:].isspace())


def _create_no_rows_error(file: Location) -> IncompleteError:
    return IncompleteError(f"{file.label} has no rows yet.")


def _rename_duplicates(names: list[str]) -> list[str]:
    """Later columns named ``a`` become ``a.1``, ``a.2`` and so on, as in pandas."""
    taken, suffixes, renamed = set(names), dict[str, int](), []
    for name in names:
        unique_name = name
        while name in suffixes and unique_name in taken:
            suffixes[name] += 1
            unique_name = f"{name}.{suffixes[name]}"
        suffixes.setdefault(name, 0)
        taken.add(unique_name)
        renamed.append(unique_name)
    return renamed


# The files of a directory usually have the same columns.
@lru_cache(maxsize=16)
def _create_schema(
    header: tuple[str, ...] | None,
    column_types: tuple[ColumnType, ...],
    identifier_columns: tuple[int, ...],
) -> TableSchema:
    given_names = header or tuple(map(str, range(len(column_types))))
    names = [name or f"Unnamed: {index}" * (index > 0) for index, name in enumerate(given_names)]
    fields = []
    for index, name in enumerate(_rename_duplicates(names)):
        column_type, is_unnamed = column_types[index], index > 0 and not given_names[index]
        # A delimiter at the end of each line creates an unnamed, empty column.
        if column_type == "text" or (is_unnamed and column_type == "empty"):
            fields.append(Field.create_non_numeric(name, "text"))
        else:
            fields.append(Field(name, np.dtype(np.float64), is_integer=index in identifier_columns))
    return TableSchema(tuple(fields), has_names=header is not None)
