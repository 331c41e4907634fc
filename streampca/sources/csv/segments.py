"""Dividing a delimited file into segments of whole rows, which tasks parse independently."""

import lzma
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streampca.errors import IncompleteError, ReadError, StreamPCAError
from streampca.filesystem.location import Location
from streampca.options.csv import CsvOptions
from streampca.sources.csv.dialect import RowOffsets, count_lines
from streampca.sources.csv.layout import Layout, has_total_label
from streampca.sources.csv.sniffing import SAMPLE_ROWS
from streampca.sources.csv.values import is_missing, is_numeric
from streampca.sources.tables.file import create_file_changed_error, open_binary

_CODEC_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}
_HEAD_BYTES, _SEGMENT_BYTES, _MAX_ROW_BYTES = 2**17, 2**21, 2**25
# Parsing has a fixed cost for each column of each segment, which this many rows amortize.
_MIN_SEGMENT_ROWS = 256


class Segment(NamedTuple):
    """``size`` bytes of decompressed text from ``offset``, which contain rows ``start:stop``."""

    offset: int
    size: int
    start: int
    stop: int
    has_skipped_lines: bool


class SegmentIndex(NamedTuple):
    segments: tuple[Segment, ...]
    # Whether the last row lacks a line ending.
    is_unterminated: bool
    # Whether the last row, and no other, has a label such as "Total".
    ends_with_total_row: bool
    # Whether any row has only empty fields.
    has_empty_rows: bool


class TextFile(NamedTuple):
    """A file and how to decode it. None means uncompressed, or UTF-8."""

    location: Location
    codec: str | None
    encoding: str | None

    @staticmethod
    def create(location: Location, encoding: str | None) -> TextFile:
        encoding = None if encoding in ("utf-8", "utf-8-sig") else encoding
        return TextFile(location, _CODEC_BY_SUFFIX.get(location.suffix), encoding)

    @property
    def label(self) -> str:
        return self.location.label

    @property
    def is_seekable(self) -> bool:
        return not (self.codec or self.encoding)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The text as a stream of UTF-8 bytes."""
        label = self.label
        with open_binary(self.location) as stream:
            if self.codec:
                arrow_codec = None if self.codec == "xz" else self.codec
                stream = pa.input_stream(stream, arrow_codec, buffer_size=_SEGMENT_BYTES)
                stream = stream if arrow_codec else lzma.LZMAFile(stream)  # noqa: SIM115
            if self.encoding:
                stream = pa.input_stream(stream, None)
                stream = pa.transcoding_input_stream(stream, self.encoding, "utf-8")
            try:
                yield stream
            except UnicodeError as error:
                raise StreamPCAError(f"{label} is not {self.encoding} text: {error}.") from None
            except (OSError, EOFError) as error:
                if isinstance(error, EOFError) or "Truncated" in str(error):
                    raise IncompleteError(f"{label} is truncated or still being written.") from None
                raise


def read_head(stream: Any, skipped_line_count: int) -> tuple[bytes, bool]:
    """Enough text to detect the layout, and whether it is the whole file."""
    head = stream.read(size := _HEAD_BYTES)
    min_line_count = skipped_line_count + SAMPLE_ROWS if skipped_line_count else 16
    while len(head) == size < _MAX_ROW_BYTES and count_lines(head, size) < min_line_count:
        head, size = head + stream.read(size), 2 * size
    return head, len(head) < size


def scan_segments(
    stream: Any, head: bytes, is_whole_file: bool, layout: Layout, options: CsvOptions, label: str
) -> SegmentIndex:
    """Locate every row of ``stream``, from which ``head`` has already been read.

    Empty rows after the last row with a value are omitted: spreadsheets save unused rows that way.
    """
    dialect, field_count, offset = layout.dialect, len(layout.column_types), layout.data_offset
    text, read_size, row_count = head[offset:], _SEGMENT_BYTES, 0
    segments: list[Segment] = []
    last_row, is_unterminated, is_final = b"", False, False
    # The segments up to the last row with a value: their count, and the last one cut at that row.
    preceding_count, last_segment, nonempty_count = 0, None, 0
    while not is_final:
        block = b"" if is_whole_file else stream.read(read_size)
        text, is_final = text + block, len(block) < read_size
        offsets = dialect.find_rows(text, field_count, is_final)
        starts, stops, size, has_skipped_lines, quoted_line_ends, empty_rows = offsets
        if len(quoted_line_ends) and options.quotechar is None:
            _check_quoted_lines(text, offsets, layout, row_count, label)
        if segment_rows := len(starts):
            stop = row_count + segment_rows
            segment = Segment(offset, size, row_count, stop, has_skipped_lines)
            if len(nonempty_rows := np.delete(np.arange(segment_rows), empty_rows)):
                last = int(nonempty_rows[-1])
                last_row = text[starts[last] : stops[last]]
                is_unterminated = bool(stops[last] == len(text))
                last_size = size if last + 1 == segment_rows else int(starts[last + 1])
                last_segment = segment._replace(size=last_size, stop=row_count + last + 1)
                preceding_count, nonempty_count = len(segments), nonempty_count + len(nonempty_rows)
            segments.append(segment)
            min_size = _MIN_SEGMENT_ROWS * size // segment_rows
            read_size = min(max(_SEGMENT_BYTES, min_size), _MAX_ROW_BYTES)
        elif len(text) - size > _MAX_ROW_BYTES:
            raise ReadError(
                f"Row {row_count} of {label} is longer than {_MAX_ROW_BYTES:,} bytes. Check it for "
                f"an unclosed quote."
            )
        text, offset, row_count = text[size:], offset + size, row_count + segment_rows
    segments[preceding_count:] = [last_segment] if last_segment else []
    row_count = last_segment.stop if last_segment else 0
    last_label = [*filter(None, dialect.split_row(last_row[:200]))][:1]
    ends_with_total = row_count > 2 and not layout.has_total_rows and has_total_label(last_label)
    return SegmentIndex(
        tuple(segments), is_unterminated, ends_with_total, nonempty_count < row_count
    )


def _check_quoted_lines(
    text: bytes, offsets: RowOffsets, layout: Layout, first_row: int, label: str
) -> None:
    """Raise if a quoted field spans lines that are each a valid row, which a stray quote causes."""
    unquoted, field_count = layout.dialect._replace(quote=""), len(layout.column_types)
    numeric_columns = [i for i, kind in enumerate(layout.column_types) if kind == "number"]

    def is_valid_row(line: bytes) -> bool:
        if len(values := unquoted.split_row(line)) != field_count:
            return False
        present = [values[i] for i in numeric_columns if not is_missing(values[i])]
        return bool(present) and all(map(is_numeric, present))

    rows = np.unique(offsets.stops.searchsorted(offsets.quoted_line_ends))
    for row in rows[rows < len(offsets.stops)].tolist():
        lines = [*filter(None, text[offsets.starts[row] : offsets.stops[row]].splitlines())]
        if len(lines) > 1 and all(map(is_valid_row, lines[:2])):
            raise StreamPCAError(
                f"A quote in row {first_row + row} of {label} joins {len(lines):,} lines that look "
                'like separate rows. If they are, pass csv_options={"quotechar": ""}. If they are '
                "one row, pass the quote as quotechar."
            )


def read_segments(file: TextFile, segments: Iterable[Segment]) -> Generator[tuple[Segment, bytes]]:
    """Yield each of ``segments``, which must be in order, with its text."""
    with file.open() as stream:
        position = 0
        for segment in segments:
            if file.is_seekable:
                position = stream.seek(segment.offset)
            while position < segment.offset:
                skipped_bytes = len(stream.read(min(segment.offset - position, _SEGMENT_BYTES)))
                if not skipped_bytes:
                    raise create_file_changed_error(file.location)
                position += skipped_bytes
            if len(text := stream.read(segment.size)) != segment.size:
                raise create_file_changed_error(file.location)
            position += segment.size
            yield segment, text


def find_line_number(file: TextFile, offset: int, line_ending: bytes) -> int:
    """The line, counted from 1, that contains byte ``offset``. Reads the file up to there."""
    with file.open() as stream:
        return 1 + sum(
            stream.read(min(_SEGMENT_BYTES, offset - start)).count(line_ending)
            for start in range(0, offset, _SEGMENT_BYTES)
        )
