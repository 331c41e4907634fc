"""Distinguishing a numeric header, such as years or wavelengths, from the first row of data."""

import re
from itertools import pairwise
from typing import NamedTuple

from streampca.errors import StreamPCAError
from streampca.schema.table import is_identifier_name
from streampca.sources.csv.values import infer_column_type, is_missing, is_numeric, parse_number

# This many numbers are unlikely to be monotonic by chance.
_MIN_SIGNIFICANT_LABELS = 8
# The minimum number of monotonic numbers, and of rows below them, that counts as weak evidence.
_MIN_EVIDENCE_COUNT = 5
# The usual names of a column of row labels.
_LABEL_COLUMN_NAME = re.compile(
    r"(.*[ _.])?(sample|specimen|spectrum|name|label|class|group|type|species|site|station|subject"
    r"|country|region|date|time|datetime|timestamp|file|filename|index|wavelength|band)s?",
    re.I,
)
_DECIMAL_DIGITS = re.compile(r"[.,](\d*)")


class _TextEvidence(NamedTuple):
    """How the first row's text fields compare with the text columns below them."""

    has_text: bool
    # A field is a usual column name, such as "sample", and does not occur below.
    has_column_name: bool
    # A field is empty above labels, or has no digits above labels that all do.
    breaks_pattern: bool
    # Every field differs from a label below it only in its digits, as s0 does from s1.
    fits_pattern: bool


def is_header(
    row: list[str], body: list[list[str]], numeric_columns: list[int], line_label: str
) -> bool:
    """Whether ``row`` names the columns of ``body``. Raises if that is ambiguous."""
    words = [row[i] for i in numeric_columns if not (is_numeric(row[i]) or is_missing(row[i]))]
    label_columns = [i for i in numeric_columns if parse_number(row[i]) is not None]
    if len(words) > len(label_columns):
        return True
    labels = _parse_numbers(row, label_columns)
    sample = [_parse_numbers(values, label_columns) for values in body[:20]]
    has_integer_labels = bool(label_columns) and all(row[i].isdigit() for i in label_columns)
    # For each integer label, whether the column below it has decimals.
    has_decimals = [False]
    if has_integer_labels:
        has_decimals = [any({*values[i]} & {*".,"} for values in body) for i in label_columns]
    # By default, pandas names the columns 0, 1, 2, ... and leaves the index unnamed.
    is_range = has_integer_labels and labels == list(range(len(labels)))
    is_first_unnamed = not row[0] and all(values[0] for values in body)
    has_index = is_first_unnamed and (
        is_range or [values[0] for values in body[:2]] in (["0", "1"], ["1", "2"])
    )
    has_year_labels = _is_year_sequence(labels) and not any(
        1800 <= value <= 2200 for values in sample for value in values
    )
    if has_index or has_year_labels or (words and all(has_decimals)):
        return True
    is_distinct = _is_distinct_sequence(labels, sample)
    if is_range and len(labels) > 2 and (is_distinct or any(has_decimals)):
        return True
    if is_distinct and (words or is_first_unnamed or len(labels) >= _MIN_SIGNIFICANT_LABELS):
        return True
    text = _compare_text_fields(row, body, numeric_columns)
    is_monotonic = len(labels) > 1 and _is_monotonic(labels)
    is_rounded = is_monotonic and _has_fewer_decimals(row, body, label_columns)
    has_rare_order = (
        is_monotonic
        and len(labels) >= _MIN_EVIDENCE_COUNT
        and 10 * sum(map(_is_monotonic, sample)) <= len(sample)
    )
    is_unlike_data = is_rounded or (has_rare_order and len(labels) >= _MIN_SIGNIFICANT_LABELS)
    if (text.has_column_name or text.breaks_pattern) and (is_distinct or is_unlike_data):
        return True
    if text.has_column_name and (has_rare_order or (is_monotonic and text.breaks_pattern)):
        return True
    has_partial_evidence = (
        (text.has_column_name and (is_monotonic or text.breaks_pattern))
        or (text.breaks_pattern and has_rare_order)
        or (
            is_unlike_data
            and not text.fits_pattern
            and len(body) >= _MIN_EVIDENCE_COUNT
            and len(labels) >= (3 if text.has_text else _MIN_EVIDENCE_COUNT)
        )
    )
    if words or is_distinct or has_partial_evidence or (is_range and all(has_decimals)):
        cause = f"{words[0]!r} among numbers" if words else "numbers that look like labels"
        raise StreamPCAError(
            f"Cannot determine whether {line_label} is a header: it has {cause}. Pass "
            'csv_options={"header": True}, or False.'
        )
    return False


def _compare_text_fields(
    row: list[str], body: list[list[str]], numeric_columns: list[int]
) -> _TextEvidence:
    has_column_name, breaks_pattern, fits = False, False, []
    for column in sorted({*range(len(row))} - {*numeric_columns}):
        field, values = row[column], [values[column] for values in body]
        if infer_column_type(values) != "text":
            continue
        pattern, *patterns = (re.sub(r"\d+", "0", value) for value in (field, *values))
        fits.append(pattern in patterns)
        if not fits[-1]:
            is_numbered = "0" not in pattern and all("0" in each for each in patterns)
            breaks_pattern |= is_numbered or not (field or column)
            has_column_name |= bool(_LABEL_COLUMN_NAME.fullmatch(field))
            has_column_name |= is_identifier_name(field)
    return _TextEvidence(bool(fits), has_column_name, breaks_pattern, bool(fits) and all(fits))


def _count_decimals(value: str) -> int:
    match = _DECIMAL_DIGITS.search(value)
    return len(match[1]) if match else 0


def _has_fewer_decimals(row: list[str], body: list[list[str]], columns: list[int]) -> bool:
    """Whether ``row`` is rounded to fewer decimals than most values in each of ``columns``."""
    decimal_count = max(_count_decimals(row[column]) for column in columns)
    return all(
        sum(_count_decimals(values[column]) > decimal_count for values in body) > 0.75 * len(body)
        for column in columns
    )


def _parse_numbers(row: list[str], columns: list[int]) -> list[float]:
    return [parse_number(row[column]) or 0.0 for column in columns]


def _compute_steps(values: list[float]) -> list[float]:
    return [right - left for left, right in pairwise(values)]


def _is_year_sequence(labels: list[float]) -> bool:
    is_in_range = all(label.is_integer() and 1800 <= label <= 2200 for label in labels)
    return is_in_range and len(labels) > 1 and min(_compute_steps(labels)) > 0


def _is_monotonic(values: list[float]) -> bool:
    steps = _compute_steps(values)
    return min(steps) > 0 or max(steps) < 0


def _is_evenly_spaced(values: list[float]) -> bool:
    steps = _compute_steps(values)
    return max(steps) - min(steps) < 1e-6 * abs(steps[0])


def _is_distinct_sequence(labels: list[float], rows: list[list[float]]) -> bool:
    """Whether ``labels`` are monotonic, with a pattern or magnitude that no row shares."""
    min_row_count = 1 if len(labels) >= _MIN_SIGNIFICANT_LABELS else 5
    if len(labels) < 3 or len(rows) < min_row_count or not _is_monotonic(labels):
        return False
    if _is_evenly_spaced(labels):
        return not any(map(_is_evenly_spaced, rows))
    if len(labels) >= 2 * _MIN_SIGNIFICANT_LABELS and not any(map(_is_monotonic, rows)):
        return True
    columns = zip(labels, zip(*rows, strict=True), strict=True)
    is_out_of_range = all(
        abs(label - values[0]) > 4 * (max(values) - min(values)) for label, values in columns
    )
    return is_out_of_range and len(rows) >= 5
