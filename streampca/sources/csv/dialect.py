"""The syntax of delimited text. Locating its rows is much faster than parsing them."""

import csv
import re
from typing import NamedTuple

import numpy as np

from streampca.array_types import BoolArray, IndexArray

# The delimiter that stands for any run of spaces and tabs.
WHITESPACE = " "
_LF, _CR, _HASH = b"\n\r#"


class RowOffsets(NamedTuple):
    """Row ``i`` is ``text[starts[i]:stops[i]]``. A new row starts after ``consumed_bytes``."""

    starts: IndexArray
    stops: IndexArray
    consumed_bytes: int
    # Whether lines other than empty ones, such as comments, were skipped.
    has_skipped_lines: bool
    # The offsets of the line endings that are within quotes.
    quoted_line_ends: IndexArray
    # The indices of the rows whose fields are all empty.
    empty_rows: IndexArray


class Dialect(NamedTuple):
    delimiter: str
    # An empty string disables quoting.
    quote: str = '"'
    escape: str | None = None
    # False to skip a line of empty fields, as a blank line is.
    reads_empty_rows: bool = True

    def has_quotes(self, text: bytes) -> bool:
        return bool(self.quote) and self.quote.encode() in text

    def find_rows(self, text: bytes, field_count: int, is_final: bool) -> RowOffsets:
        """Locate the rows, skipping blank lines and, unless ``field_count`` is 0, comments.

        Unless ``is_final``, the text after the last line ending is not consumed.
        """
        codes = np.frombuffer(text, np.uint8)
        ends = np.flatnonzero((codes == _LF) | (codes == _CR) if b"\r" in text else codes == _LF)
        quoted_ends = ends[:0]
        if self.has_quotes(text):
            is_quoted = self._find_quoted(text, ends)
            ends, quoted_ends = ends[~is_quoted], ends[is_quoted]
        if is_final:
            ends = np.append(ends, len(text))
        starts = np.concatenate([[0], ends + 1])
        consumed_bytes, is_nonempty = min(int(starts[-1]), len(text)), starts[:-1] < ends
        starts, stops = starts[:-1][is_nonempty], ends[is_nonempty]
        # In a table of one column, "" is a missing value and not a blank line.
        padding = f" \t{self.delimiter}{self.quote * (field_count != 1)}".encode()
        is_padding = np.zeros(256, bool)
        is_padding[list(padding)] = True
        first_codes = codes[starts]
        may_be_blank = (
            is_padding[first_codes]
            & is_padding[codes[stops - 1]]
            & is_padding[codes[(starts + stops) // 2]]
        )
        skipped, is_empty = [], np.zeros(len(starts), bool)
        for row in np.flatnonzero(may_be_blank | (first_codes == _HASH)).tolist():
            line = text[starts[row] : stops[row]]
            if self.reads_empty_rows and self.is_empty_row(line, field_count):
                is_empty[row] = True
            elif self._is_blank_or_comment(line, padding, field_count):
                skipped.append(row)
        if skipped:
            starts, stops = np.delete(starts, skipped), np.delete(stops, skipped)
            is_empty = np.delete(is_empty, skipped)
        empty_rows = np.flatnonzero(is_empty)
        return RowOffsets(starts, stops, consumed_bytes, bool(skipped), quoted_ends, empty_rows)

    def is_empty_row(self, line: bytes, field_count: int) -> bool:
        """Whether ``line`` has ``field_count`` empty fields, as pandas writes a row of NaN."""
        return (
            self.delimiter != WHITESPACE
            and line.count(self.delimiter.encode()) + 1 == field_count > 1
            and not line.strip(f" \t{self.delimiter}{self.quote}".encode())
        )

    def _is_blank_or_comment(self, line: bytes, padding: bytes, field_count: int) -> bool:
        if line[0] != _HASH:
            return not line.strip(padding)
        # A row may start with #N/A, or with a name such as #12.
        line_field_count = line.count(self.delimiter.encode()) + 1
        return field_count > 0 and (self.delimiter == WHITESPACE or line_field_count < field_count)

    def _find_quoted(self, text: bytes, ends: IndexArray) -> BoolArray:
        quotes = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(self.quote))
        if not (self.escape or (quotes.searchsorted(ends) & 1).any()):
            return np.zeros(len(ends), bool)
        delimiter, quote = map(re.escape, (self.delimiter, self.quote))
        content = create_content_pattern(self.quote, self.escape)
        # A quote opens a field only at the field's start. Elsewhere it is literal, as in 7" pipe.
        field = f"{quote}(?<![^{delimiter}\r\n]{quote}){content}{quote}?"
        edges = [edge for match in re.finditer(field.encode(), text, re.S) for edge in match.span()]
        return np.asarray(np.searchsorted(edges, ends, "right") % 2 == 1)

    def collapse_whitespace(self, text: bytes) -> bytes:
        """The same rows with exactly one delimiter between fields."""
        if self.delimiter != WHITESPACE:
            return text
        text = text.replace(b"\t", b" ")
        while b"  " in text:
            text = text.replace(b"  ", b" ")
        for end in b"\n", b"\r":
            text = text.replace(end + b" ", end).replace(b" " + end, end)
        return text.strip(b" ")

    def split_row(self, row: bytes) -> list[str]:
        """The stripped values of one row."""
        # Only names must be UTF-8: invalid bytes in an excluded text column are harmless.
        text = self.collapse_whitespace(row).decode(errors="replace")
        if self.has_quotes(row):
            reader = csv.reader(
                [text],
                delimiter=self.delimiter,
                quotechar=self.quote,
                escapechar=self.escape,
                skipinitialspace=True,
            )
            return [value.strip() for value in next(reader)]
        values = text.split(self.delimiter)
        return values if text.isprintable() and " " not in text else list(map(str.strip, values))


def create_content_pattern(quote: str, escape: str | None) -> str:
    """A regular expression for the text between a field's quotes."""
    quote, escape = re.escape(quote), re.escape(escape or "")
    escaped = f"|{escape}." if escape else ""
    return f"(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+"


def count_lines(text: bytes, stop: int) -> int:
    """The number of line endings in ``text[:stop]``."""
    return text.count(b"\n" if b"\n" in text else b"\r", 0, stop)
