"""Inferring the header, column types and first row of a delimited file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby, islice
from typing import NamedTuple

from streampca.errors import ReadError, StreamPCAError
from streampca.options.csv import CsvOptions
from streampca.schema.table import is_identifier_name, is_unnamed
from streampca.sources.csv.dialect import WHITESPACE, Dialect, count_lines
from streampca.sources.csv.header import is_header
from streampca.sources.csv.sniffing import SAMPLE_ROWS, detect_dialect
from streampca.sources.csv.values import (
    ColumnType,
    infer_column_type,
    infer_decimal_separator,
    is_boolean,
    is_integer_column,
    is_missing,
    is_numeric,
    is_placeholder_column,
    parse_number,
)

_BOM = b"\xef\xbb\xbf"
_EXTENDED_SAMPLE_ROWS = 2000
_INTEGER = "-?+[0-9]++"
_PLAIN_NUMBER = rf"{_INTEGER}(?:\.[0-9]++)?+(?:[eE][-+]?+[0-9]++)?+"
_TOTAL_LABEL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|mean|average):?", re.I)
type _CacheKey = tuple[bytes, CsvOptions]
# Recent dialects by header line. Detection takes longer than reading a small file.
_dialect_cache: dict[_CacheKey, Dialect] = {}
# Recent layouts by header line, for files with only plain numbers below non-numeric names.
_layout_cache: dict[_CacheKey, Layout] = {}


class Layout(NamedTuple):
    dialect: Dialect
    # The byte offset of the first row of data.
    data_offset: int
    names: list[str] | None
    column_types: list[ColumnType]
    decimal_separator: str
    # Whether rows before the last have a label such as "Total", which is then an ordinary value.
    has_total_rows: bool
    # The indices of the integer columns that are unnamed or named like identifiers.
    identifier_columns: tuple[int, ...]


def has_total_label(values: Iterable[str]) -> bool:
    return any(map(_TOTAL_LABEL.fullmatch, values))


def list_skipped_lines(options: CsvOptions) -> Sequence[int]:
    """The indices of the lines that ``skip_rows`` names, in increasing order."""
    skip_rows = options.skip_rows or 0
    return range(skip_rows) if isinstance(skip_rows, int) else skip_rows


def detect_layout(head: bytes, is_final: bool, options: CsvOptions, label: str) -> Layout:
    """``head`` is the start of the file or, if ``is_final``, all of it."""
    if head[:2] in (b"\xff\xfe", b"\xfe\xff") or b"\0" in head[:2]:
        raise StreamPCAError(
            f"{label} is not UTF-8 text; it may be UTF-16. "
            'Pass csv_options={"encoding": "utf-16"}.'
        )
    if head.startswith((b"PK\3\4", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise StreamPCAError(
            f"{label} is not text: its content is a binary or compressed format. Rename it with "
            f"the suffix of that format."
        )
    bom_size = len(_BOM) * head.startswith(_BOM)
    head = head[bom_size:]
    head, skipped_stop = _blank_lines(head, list_skipped_lines(options))
    key = re.split(rb"[\r\n]", head, maxsplit=1)[0], options
    layout = _layout_cache.get(key)
    if not (layout and _has_only_numeric_rows(head, layout)):
        # A header does not show whether the rows escape their quotes.
        dialect = None if b"\\" in head else _dialect_cache.get(key)
        dialect = dialect or detect_dialect(head, is_final, options, label)
        layout = _LayoutDetector(head, is_final, dialect, options, label).detect()
        _cache_layout(key, layout)
    if skipped_stop > layout.data_offset:
        raise StreamPCAError(
            f'csv_options["skip_rows"] names a line below the first row of data in {label}. '
            "Select among the rows with rows=."
        )
    return layout._replace(data_offset=_find_first_row_offset(head, layout) + bom_size)


def _find_first_row_offset(head: bytes, layout: Layout) -> int:
    """The offset of the data, including the empty rows directly above its first value."""
    offset = layout.data_offset
    for line in reversed(head[:offset].splitlines(keepends=True)):
        if not layout.dialect.is_empty_row(line.rstrip(b"\r\n"), len(layout.column_types)):
            # Without a header, empty rows below a title only separate it from the table.
            return offset if layout.names else layout.data_offset
        offset -= len(line)
    return offset


def _blank_lines(head: bytes, indices: Sequence[int]) -> tuple[bytes, int]:
    """``head`` with spaces for these lines, which keeps all offsets, and the end of the last."""
    if not indices:
        return head, 0
    blanked, stop = bytearray(head), 0
    lines = re.finditer(rb"([^\r\n]*)(?:\r\n?|\n|\Z)", head)
    for index, line in enumerate(islice(lines, indices[-1] + 1)):
        if index in indices:
            start, stop = line.span(1)
            blanked[start:stop] = b" " * (stop - start)
    return bytes(blanked), stop


def _cache_layout(key: _CacheKey, layout: Layout) -> None:
    dialect, names = layout.dialect, layout.names
    if not (names and len(names) > 1 and names == dialect.split_row(key[0])):
        return
    if len(_dialect_cache) > 16:
        _dialect_cache.clear()
        _layout_cache.clear()
    if not dialect.escape:
        _dialect_cache[key] = dialect
        is_all_numeric = {*layout.column_types} == {"number"} and layout.decimal_separator == "."
        has_plain_names = not any(map(is_numeric, names)) and (
            sum(map(is_identifier_name, names)) == len(layout.identifier_columns)
        )
        has_plain_names = has_plain_names and not any(map(is_unnamed, names[1:]))
        if is_all_numeric and dialect.delimiter == "," and has_plain_names:
            _layout_cache[key] = layout


def _has_only_numeric_rows(head: bytes, layout: Layout) -> bool:
    """Whether complete rows of plain numbers start at ``layout.data_offset``."""
    header = head[: layout.data_offset]
    if not header.endswith(b"\n") or len(header.splitlines()) > 1:
        return False
    pattern = _compile_rows_pattern(len(layout.column_types), layout.identifier_columns)
    if not (match := pattern.match(head, layout.data_offset)):
        return False
    return match.end() == len(head) or head.count(b"\n", 0, match.end()) > SAMPLE_ROWS


@lru_cache(maxsize=16)
def _compile_rows_pattern(field_count: int, integer_columns: tuple[int, ...]) -> re.Pattern[bytes]:
    """Matches up to `SAMPLE_ROWS` lines of plain numbers."""
    fields = [_INTEGER if i in integer_columns else _PLAIN_NUMBER for i in range(field_count)]
    runs = (f"(?:{field},){{{len([*run])}}}+" for field, run in groupby(fields[:-1]))
    row = rf"{''.join(runs)}{fields[-1]}(?:\r?\n|\Z)"
    return re.compile(f"(?:{row}){{1,{SAMPLE_ROWS}}}+".encode())


class _LayoutDetector:
    """Row indices here count the non-blank lines of ``head``, including titles and comments."""

    def __init__(
        self, head: bytes, is_final: bool, dialect: Dialect, options: CsvOptions, label: str
    ) -> None:
        self._head, self._dialect, self._label = head, dialect, label
        self._options = options
        self._starts, self._stops, self._consumed_bytes, *_ = dialect.find_rows(head, 0, is_final)
        self._rows = self._split_rows(0, SAMPLE_ROWS)

    def detect(self) -> Layout:
        rows, delimiter = self._rows, self._dialect.delimiter
        if not (candidates := [row for row in range(len(rows)) if not self._is_comment(row)]):
            raise StreamPCAError(f"There are no rows in {self._label}.")
        # If field counts tie, the last is the table's and the others belong to title lines.
        field_count = Counter(len(rows[row]) for row in reversed(candidates)).most_common(1)[0][0]
        complete_rows = [row for row in candidates if len(rows[row]) == field_count]
        if self._options.header is False:
            first_row = candidates[0]
        elif self._options.header and self._options.skip_rows is not None:
            first_row = 1
        else:
            first_row = self._find_first_data_row(complete_rows)
        body = [rows[row] for row in complete_rows if row >= first_row]
        columns = list(zip(*body, strict=True)) or [()] * field_count
        types = [infer_column_type(values) for values in columns]
        # A sparse column's values or a rare decimal comma may first appear after the sample.
        if "empty" in types or delimiter == ";" or any(map(is_placeholder_column, columns)):
            later_rows = self._split_rows(SAMPLE_ROWS, _EXTENDED_SAMPLE_ROWS)
            if later_rows := [row for row in later_rows if len(row) == field_count]:
                columns = list(zip(*body, *later_rows, strict=True))
                types = [infer_column_type(values) for values in columns]
        names, first_row = self._find_header(first_row, columns, types)
        if self._options.header and names is None:
            raise StreamPCAError(
                f"The header on {self._format_line(0)} does not have {field_count} fields."
            )
        numeric_columns = [columns[i] for i in range(field_count) if types[i] == "number"]
        text_columns = [columns[i] for i in range(field_count) if types[i] == "text"]
        has_data = first_row != len(self._starts)
        return Layout(
            self._dialect,
            int(self._starts[first_row]) if has_data else self._consumed_bytes,
            names,
            types,
            self._options.decimal or infer_decimal_separator(numeric_columns, delimiter),
            any(has_total_label({*values[:-1]}) for values in text_columns),
            tuple(
                index
                for index, name in enumerate(names or ())
                if (is_identifier_name(name) or (index and is_unnamed(name)))
                and is_integer_column(columns[index])
            ),
        )

    def _find_first_data_row(self, complete_rows: list[int]) -> int:
        """``complete_rows`` are the rows that have the table's number of fields."""
        rows = self._rows
        sample = [rows[row] for row in complete_rows[1:] or complete_rows]
        types = [infer_column_type(values) for values in zip(*sample, strict=True)]
        value_columns = [i for i in range(len(types)) if types[i] in ("number", "boolean")]
        has_seen_names = False
        for candidate in complete_rows:
            values = [rows[candidate][i] for i in value_columns]
            if any(is_numeric(value) or is_boolean(value) for value in values):
                break
            # Empty fields mark a title above the names, but missing values below them.
            if values and all(map(is_missing, values)) and (has_seen_names or any(values)):
                return candidate
            has_seen_names = has_seen_names or any(values)
        else:
            return complete_rows[0] + 1
        above = rows[candidate - 1] if candidate and not self._is_comment(candidate - 1) else []
        if max(1, len(types) - 1) <= min(len(above), 2 * sum(map(bool, above))):
            return candidate
        if self._options.header:
            is_comment_above = candidate and self._is_comment(candidate - 1)
            has_header = is_comment_above and self._find_commented_header(candidate, len(types))
            return candidate if has_header else candidate + 1
        numeric_columns = [i for i in value_columns if types[i] == "number"]
        body = [rows[row] for row in complete_rows if row > candidate]
        if body and is_header(rows[candidate], body, numeric_columns, self._format_line(candidate)):
            return candidate + 1
        return candidate

    def _find_header(
        self, first_row: int, columns: list[tuple[str, ...]], types: list[ColumnType]
    ) -> tuple[list[str] | None, int]:
        """The names from the lines above ``first_row``, and the row that follows them."""
        field_count = len(columns)
        if self._options.header is False:
            return None, first_row
        if not (rows_above := [row for row in range(first_row) if not self._is_comment(row)]):
            return self._find_commented_header(first_row, field_count), first_row
        *title_rows, header_row = rows_above
        names = self._dialect.split_row(
            self._head[self._starts[header_row] : self._stops[header_row]]
        )
        has_unique_first_column = columns[0] and len({*columns[0]}) == len(columns[0])
        if len(names) == field_count + 1 and not names[-1]:
            names = names[:-1]
        elif len(names) == field_count - 1 and types[-1] == "empty":
            names = [*names, ""]
        elif (
            len(names) == field_count - 1
            and has_unique_first_column
            and (types[0] == "text" or self._is_quoted(first_row))
        ):
            # R writes no name for the column of row names.
            names = ["", *names]
        if len(names) != field_count:
            raise StreamPCAError(
                f"The header on {self._format_line(header_row)} has {len(names)} fields, but the "
                f"rows below it have {field_count}."
            )
        for row in title_rows:
            self._check_title_row(row, header_row, names)
        self._check_encoding(names)
        return names, header_row + 1

    def _find_commented_header(self, first_row: int, field_count: int) -> list[str] | None:
        """``numpy.savetxt`` writes the names as a comment."""
        if not first_row:
            return None
        values = self._rows[first_row - 1]
        if self._dialect.delimiter == WHITESPACE:
            names = " ".join(values).lstrip("# ").split()
        else:
            names = [values[0].lstrip("# "), *values[1:]]
        if not len(names) == field_count > 1:
            return None
        self._check_encoding(names)
        return names

    def _check_title_row(self, row: int, header_row: int, names: list[str]) -> None:
        """Raise if a line above the presumed header looks like data, or like the real header."""
        nonempty = [value for value in self._rows[row] if value]
        if len(nonempty) > 1 and all(map(is_numeric, nonempty)):
            raise StreamPCAError(
                f"There are numbers above the header, on {self._format_line(row)}. A file must "
                f"contain only one table, whose rows all have the same number of fields."
            )
        min_name_count = max(min(2, len(names)), sum(map(bool, names)))
        if len(self._rows[row]) == len(names) and len(nonempty) >= min_name_count:
            raise StreamPCAError(
                f"Below the header, {self._format_line(header_row)} has no numbers: it starts "
                f"with {self._dialect.delimiter.join(names[:4])!r}. If it contains units, pass "
                f'csv_options={{"skip_rows": [{self._count_lines_above(header_row)}]}}.'
            )

    def _check_encoding(self, names: list[str]) -> None:
        if invalid := [name for name in names if "\ufffd" in name]:
            raise StreamPCAError(
                f"{self._label} is not UTF-8 text: it has the column name {invalid[0]!r}. "
                'Pass its encoding, as in csv_options={"encoding": "cp1252"}.'
            )

    def _split_rows(self, first_row: int, stop_row: int) -> list[list[str]]:
        starts, stops = self._starts[first_row:stop_row], self._stops[first_row:stop_row]
        bounds = zip(starts.tolist(), stops.tolist(), strict=True)
        try:
            rows = [self._dialect.split_row(self._head[start:stop]) for start, stop in bounds]
        except csv.Error as error:
            raise ReadError(f"{self._label} has an unclosed quote: {error}.") from None
        null_words = {
            value for value in self._options.null_values or () if parse_number(value) is None
        }
        if null_words:
            return [["NA" if value in null_words else value for value in row] for row in rows]
        return rows

    def _count_lines_above(self, row: int) -> int:
        return count_lines(self._head, self._starts[row])

    def _format_line(self, row: int) -> str:
        return f"line {self._count_lines_above(row) + 1} of {self._label}"

    def _is_comment(self, row: int) -> bool:
        first_value, *other_values = self._rows[row]
        if not first_value.startswith(("#", "sep=")) or is_missing(first_value):
            return False
        return self._dialect.delimiter == WHITESPACE or not any(map(is_numeric, other_values))

    def _is_quoted(self, row: int) -> bool:
        return chr(self._head[int(self._starts[row])]) == self._dialect.quote
