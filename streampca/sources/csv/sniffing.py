"""Delimiter detection with DuckDB.

DuckDB's other detection is not used. It skips rows that do not fit, classifies a numeric column
with one invalid value as text, takes apostrophes in two rows for one quoted field, and takes the
backslash that ends a Windows path for an escape.
"""

import re
import tempfile
from functools import cache

import duckdb

from streampca.errors import ReadError, StreamPCAError
from streampca.options.csv import CsvOptions
from streampca.sources.csv.dialect import WHITESPACE, Dialect, create_content_pattern
from streampca.sources.csv.values import is_numeric

# The number of leading rows from which a dialect and a layout are inferred.
SAMPLE_ROWS = 100
_COMMA_DECIMAL = r"[+-]?\d++,\d++(?:[eE][+-]?\d++)?"


@cache
def _get_connection() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


def detect_dialect(head: bytes, is_final: bool, options: CsvOptions, label: str) -> Dialect:
    """``head`` is the start of the file or, if ``is_final``, all of it."""
    quote, escape = '"' if options.quotechar is None else options.quotechar, None
    text = head.decode(errors="replace").replace("\0", "")
    has_decimal_commas = options.decimal == "," and not (
        quote and re.search(f"{re.escape(quote)}{_COMMA_DECIMAL}{re.escape(quote)}", text)
    )
    if quote:
        # Backslashes are escapes only if that leaves fewer quotes unpaired.
        escapes = [None, "\\"] if f"\\{quote}" in text else [None]
        masked = {each: _mask_quoted_fields(text, quote, each, options) for each in escapes}
        escape, text = min(masked.items(), key=lambda item: item[1].count(quote))
    # Unless the decimals are quoted, their comma cannot also be the delimiter.
    if has_decimal_commas and re.search(rf"(?<![^\s;|]){_COMMA_DECIMAL}(?![^\s;|])", text):
        text = text.replace(",", ".")
    default = ";" if has_decimal_commas else ","
    delimiter = options.delimiter or _detect_delimiter(text, is_final, default, label)
    return Dialect(delimiter, quote, escape)


def _mask_quoted_fields(text: str, quote: str, escape: str | None, options: CsvOptions) -> str:
    """Replace each quoted field by a letter, so that its content cannot pass for delimiters."""
    other = f"[^,;|\t \r\n{re.escape(options.delimiter or '')}]"
    content, quote = create_content_pattern(quote, escape), re.escape(quote)
    return re.sub(f"(?s){quote}(?<!{other}{quote}){content}{quote}(?!{other})", "x", text)


def _detect_delimiter(text: str, is_final: bool, default: str, label: str) -> str:
    """``default`` is the delimiter of a file with one column."""
    lines = re.split(r"[\r\n]+", text)[: None if is_final else -1]
    lines = [line for line in lines if line.strip(" \t,;|")][:SAMPLE_ROWS]
    if not (lines := [line for line in lines if not line.startswith("# ")]):
        raise StreamPCAError(f"There are no rows in {label}.")
    # Title lines mislead DuckDB, and its time grows with the input, so it gets only the last lines.
    sample = lines[-max(4, min(len(lines) * 3 // 4, 2**15 // len(lines[-1]))) :]
    if delimiter := _find_non_comma_delimiter(lines[0], sample):
        return delimiter
    query = (
        "SELECT Delimiter, len(Columns) FROM sniff_csv(?, quote='', escape='', all_varchar=true, "
        f"ignore_errors=true, max_line_size={2**21 + 4 * len(text)})"
    )
    with tempfile.NamedTemporaryFile("w", suffix=".csv", encoding="utf-8", newline="") as file:
        file.write("\n".join(sample) + "\n")
        file.flush()
        try:
            with _get_connection().cursor() as cursor:
                delimiter, field_count = cursor.execute(query, [file.name]).fetchall()[0]
        except duckdb.Error:
            raise ReadError(
                f"{label} is not delimited text: no delimiter splits its rows consistently."
            ) from None
    rows = [line.split() for line in sample[1:] or sample]
    if field_count == 1 and all(len(row) > 1 and any(map(is_numeric, row)) for row in rows):
        return WHITESPACE
    return default if field_count == 1 and delimiter == "," else str(delimiter)


def _find_non_comma_delimiter(first_line: str, sample: list[str]) -> str | None:
    """A semicolon or tab on every line. Decimal commas can split the rows just as evenly."""
    for delimiter in ";\t":
        is_on_every_line = all(delimiter in line for line in sample)
        is_padding = all(re.search(f", *{delimiter}|{delimiter} *,", line) for line in sample)
        if (
            is_on_every_line
            and not is_padding
            and (delimiter in first_line or "," not in first_line)
        ):
            return delimiter
    return None
