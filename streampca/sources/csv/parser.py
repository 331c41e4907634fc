"""Parsing one segment of a delimited file with Arrow, and locating any invalid value or row."""

from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
from pyarrow import csv

from streampca.array_types import IndexArray
from streampca.batches.arrow import to_record_batch
from streampca.batches.text import MISSING_VALUES
from streampca.errors import StreamPCAError
from streampca.schema.row_set import RowSet
from streampca.schema.table import TableSchema
from streampca.sources.csv.layout import Layout
from streampca.sources.csv.segments import Segment, TextFile, find_line_number
from streampca.sources.csv.values import (
    FALSE_VALUES,
    TRUE_VALUES,
    UnparsableValueError,
    explain_unparsable_value,
    get_arrow_type,
    mask_null_numbers,
    parse_padded_values,
)
from streampca.sources.tables.file import create_file_changed_error


class SegmentParser(NamedTuple):
    """A parser of rows ``rows.start:rows.stop`` of ``segment``, whose bytes are ``text``."""

    file: TextFile
    layout: Layout
    # The missing values besides `MISSING_VALUES`.
    null_values: tuple[str, ...]
    table: TableSchema
    segment: Segment
    text: bytes
    rows: RowSet

    def parse(self, fields: list[int], is_raw: bool) -> pa.RecordBatch:
        """The ``fields`` as numbers and booleans or, if ``is_raw``, as strings."""
        text, batch = self._extract_rows(), None
        if not is_raw:
            types = [get_arrow_type(self.layout.column_types[field]) for field in fields]
            with suppress(pa.ArrowInvalid):
                batch = self._read_csv(text, fields, types)
        if batch is None:
            try:
                batch = self._read_csv(text, fields, [pa.binary()] * len(fields))
            except pa.ArrowInvalid as error:
                raise self._create_malformed_row_error(str(error)) from None
            convert = self._decode_column if is_raw else self._parse_column
            arrays = list(map(convert, batch.columns, fields, strict=True))
            batch = pa.record_batch(arrays, batch.schema.names)
        if len(batch) != self.rows.stop - self.rows.start:
            raise self._create_malformed_row_error("a quote is not closed, or the file has changed")
        return batch if is_raw else mask_null_numbers(batch, self.null_values)

    def split_rows(self) -> list[list[str]]:
        """The values of each row that has the expected number of fields."""
        bounds = zip(*self._locate_rows(), strict=True)
        rows = (self.layout.dialect.split_row(self.text[start:stop]) for start, stop in bounds)
        return [row for row in rows if len(row) == self.table.column_count]

    def _extract_rows(self) -> bytes:
        """The text without other rows, comments and repeated whitespace delimiters."""
        segment, text = self.segment, self.text
        if segment.has_skipped_lines:
            starts, stops = self._locate_rows()
            bounds = zip(starts.tolist(), stops.tolist(), strict=True)
            text = b"\n".join(text[start:stop] for start, stop in bounds)
        elif self.rows.stop - self.rows.start < segment.stop - segment.start:
            starts, stops = self._locate_rows()
            text = text[starts[0] : stops[-1]]
        return self.layout.dialect.collapse_whitespace(text)

    def _locate_rows(self) -> tuple[IndexArray, IndexArray]:
        segment, field_count = self.segment, self.table.column_count
        starts, stops, *_ = self.layout.dialect.find_rows(self.text, field_count, is_final=True)
        if len(starts) != segment.stop - segment.start:
            raise create_file_changed_error(self.file.location)
        selected = slice(self.rows.start - segment.start, self.rows.stop - segment.start)
        return starts[selected], stops[selected]

    def _read_csv(self, text: bytes, fields: list[int], types: list[pa.DataType]) -> pa.RecordBatch:
        delimiter, quote, escape, _ = self.layout.dialect
        names = list(map(str, range(self.table.column_count)))
        selected_names = [names[field] for field in fields]
        # read_csv() takes longer to start, which matters for small files.
        reader = csv.open_csv(
            pa.BufferReader(text),
            csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char=quote or False,
                escape_char=escape or False,
                newlines_in_values=self.layout.dialect.has_quotes(text),
            ),
            csv.ConvertOptions(
                column_types=dict(zip(selected_names, types, strict=True)),
                include_columns=selected_names,
                null_values=MISSING_VALUES + self.null_values,
                true_values=TRUE_VALUES,
                false_values=FALSE_VALUES,
                decimal_point=self.layout.decimal_separator,
            ),
        )
        return to_record_batch(reader.read_all())

    def _decode_column(self, values: pa.Array, field: int) -> pa.Array:
        try:
            return values.cast(pa.string())
        except pa.ArrowInvalid:
            raise StreamPCAError(
                f"Column {self.table.fields[field].name!r} of {self.file.label} is not UTF-8 text. "
                'Pass its encoding, as in csv_options={"encoding": "cp1252"}.'
            ) from None

    def _parse_column(self, values: pa.Array, field: int) -> pa.Array:
        column_type, separator = self.layout.column_types[field], self.layout.decimal_separator
        row_mask = self.rows.to_mask(self.rows.start, self.rows.stop)
        try:
            return parse_padded_values(
                values, column_type, separator, MISSING_VALUES + self.null_values, row_mask
            )
        except UnparsableValueError as error:
            value = values[error.row].as_py().decode(errors="replace").strip()
            raise StreamPCAError(
                f"{self.file.label} has {value[:60]!r} at {self._format_row(error.row)}, "
                f"column {field} ({self.table.fields[field].name!r}), "
                f"{explain_unparsable_value(value, column_type, separator)}. Correct the value, "
                f"or omit the column with exclude=."
            ) from None

    def _format_row(self, row: int) -> str:
        """``row`` counts from ``rows.start``. Lines are counted only here, for an error message."""
        offset = self.segment.offset + int(self._locate_rows()[0][row])
        line_ending = b"\n" if b"\n" in self.text or b"\r" not in self.text else b"\r"
        line_number = find_line_number(self.file, offset, line_ending)
        return f"row {self.rows.start + row} (line {line_number})"

    def _create_malformed_row_error(self, cause: str) -> StreamPCAError:
        """Name the first row with a wrong number of fields, or else give ``cause``."""
        expected_count = self.table.column_count
        for row, (start, stop) in enumerate(zip(*self._locate_rows(), strict=True)):
            line = self.text[start:stop]
            with suppress(Exception):
                if (field_count := len(self.layout.dialect.split_row(line))) != expected_count:
                    excerpt = line[:60].decode(errors="replace")
                    return StreamPCAError(
                        f"{self.file.label} has {field_count} fields at {self._format_row(row)}, "
                        f"but {expected_count} in its other rows: {excerpt!r}."
                    )
        return StreamPCAError(f"Cannot parse {self.rows} of {self.file.label}: {cause[:200]}.")
