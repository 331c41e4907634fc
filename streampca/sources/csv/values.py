"""Classifying and parsing the values of delimited text: numbers, missing values, booleans, text."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import pyarrow as pa

from streampca.array_types import BoolArray
from streampca.batches.text import MISSING_VALUES

type ColumnType = Literal["number", "boolean", "text", "empty"]

TRUE_VALUES, FALSE_VALUES = ("True", "TRUE", "true"), ("False", "FALSE", "false")
_MISSING_SET, _BOOLEAN_SET = frozenset(MISSING_VALUES), frozenset(TRUE_VALUES + FALSE_VALUES)
_NUMBER = re.compile(r"[+-]?(?:(?:\d++[.,]?\d*+|[.,]\d++)(?:e[+-]?\d++)?|inf|infinity)", re.I)
# Numbers with a currency, a unit or grouped digits. A column of these is meant to be numeric, so
# it must raise an error that names it instead of being excluded as text.
_FORMATTED_NUMBER = re.compile(
    r"[(<>~≤≥]?[+\-−–]?[$€£¥₹]?\s?[+\-−]?(?:\d{1,3}(?:[ ,.'’_\xa0\u202f]\d{3})+|\d+)(?:[.,]\d+)?"
    r"(?:[de][+\-−]?\d+)?\s?[%‰$€£¥₹)\-]?",
    re.I,
)
# Numbers such as 1,234, whose separator may be a decimal or a thousands separator.
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Common spellings of "no value" that are not read as NaN unless null_values lists them.
_PLACEHOLDER = re.compile(r"[\W_]+|n\.?[ad]\.?|nil|missing|unknown|no data|bdl|<\s?lo[dq]", re.I)


def is_missing(value: str) -> bool:
    return value in _MISSING_SET


def is_boolean(value: str) -> bool:
    return value in _BOOLEAN_SET


def is_numeric(value: str) -> bool:
    """True for formatted numbers too, such as "$5", which `parse_number` rejects."""
    if len(value) > 2 and value[0] == value[-1] == "'":
        value = value[1:-1]
    return bool(_NUMBER.fullmatch(value) or _FORMATTED_NUMBER.fullmatch(value))


def is_integer_column(values: Sequence[str]) -> bool:
    present = [value for value in values if value not in _MISSING_SET]
    return bool(present) and all(value.lstrip("+-").isdigit() for value in present)


def is_placeholder_column(values: Sequence[str]) -> bool:
    """Whether every value is missing or a placeholder such as "-", which gives no type."""
    return all(value in _MISSING_SET or _PLACEHOLDER.fullmatch(value) for value in values)


def _has_numbers_among_placeholders(values: Sequence[str]) -> bool:
    """Beside numbers with fractions, a column's only word is a placeholder too."""
    numbers = {*filter(is_numeric, values)}
    words = [*{*values} - numbers]
    has_fractions = any((parse_number(number) or 0) % 1 for number in numbers)
    return is_placeholder_column(words) or (len(words) == 1 and has_fractions)


def parse_number(value: str) -> float | None:
    return float(value.replace(",", ".")) if _NUMBER.fullmatch(value) else None


def infer_column_type(values: Sequence[str]) -> ColumnType:
    """The majority type, so that one invalid value raises an error instead of hiding its column."""
    # The first half decides most columns.
    with suppress(ValueError):
        first_half = values[: len(values) // 2 + 1]
        is_finite = first_half and math.isfinite(sum(map(float, first_half)))
        # float() accepts an identifier such as 2024_01.
        if is_finite and "_" not in "".join(first_half):
            return "number"
    if not (present := [value for value in values if value not in _MISSING_SET]):
        return "empty"
    number_count = sum(map(is_numeric, present))
    if 2 * number_count >= len(present) or (
        number_count and _has_numbers_among_placeholders(present)
    ):
        return "number"
    return "boolean" if 2 * sum(map(is_boolean, present)) >= len(present) else "text"


def infer_decimal_separator(columns: Sequence[Sequence[str]], delimiter: str) -> str:
    """If no value decides it, the separator with which 1,234 or 1.234 raises an error."""
    if delimiter != ";" and not any("," in "".join(values) for values in columns):
        return "."
    decimals = [
        value
        for values in columns
        for value in values
        if ("," in value or "." in value) and _NUMBER.fullmatch(value)
    ]
    if unambiguous := [value for value in decimals if not _AMBIGUOUS_NUMBER.fullmatch(value)]:
        return "," if 2 * sum("," in value for value in unambiguous) > len(unambiguous) else "."
    return "," if delimiter == ";" and not any("," in value for value in decimals) else "."


def get_arrow_type(column_type: ColumnType) -> pa.DataType:
    return pa.bool_() if column_type == "boolean" else pa.float64()


class UnparsableValueError(Exception):
    """The first invalid value of an array is at index ``row``."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row


def parse_padded_values(
    values: pa.Array,
    column_type: ColumnType,
    decimal_separator: str,
    null_values: Sequence[str],
    row_mask: BoolArray | None,
) -> pa.Array:
    """Trim and parse binary values. Rows outside ``row_mask`` become null without being parsed."""
    import pyarrow.compute as pc

    text = pc.replace_substring_regex(values, r'^(?:[ \t"]|\xc2\xa0)+|(?:[ \t"]|\xc2\xa0)+$', "")
    is_null = pc.is_in(text, pa.array(null_values, pa.binary()))
    text = pc.if_else(is_null if row_mask is None else pc.or_(is_null, ~row_mask), None, text)
    if decimal_separator != ".":
        # A period may be a thousands separator here, so it is made unparsable.
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), decimal_separator, ".")
    arrow_type = get_arrow_type(column_type)
    with suppress(pa.ArrowInvalid):
        return text.cast(arrow_type)
    low, high = 0, len(text)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            text[low:middle].cast(arrow_type)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    raise UnparsableValueError(low)


def mask_null_numbers(batch: pa.RecordBatch, null_values: Sequence[str]) -> pa.RecordBatch:
    """A null value such as -999 also matches -999.0 and -9.99e2, as in pandas."""
    numbers = [number for number in map(parse_number, null_values) if number is not None]
    if not numbers:
        return batch
    import pyarrow.compute as pc

    columns = [
        pc.if_else(pc.is_in(column, pa.array(numbers)), None, column)
        if pa.types.is_floating(column.type)
        else column
        for column in batch.columns
    ]
    return pa.record_batch(columns, batch.schema.names)


def explain_unparsable_value(value: str, column_type: ColumnType, decimal_separator: str) -> str:
    """A clause for an error message."""
    if _AMBIGUOUS_NUMBER.fullmatch(value):
        return "whose separator could be either a decimal or a thousands separator"
    if column_type == "boolean":
        return "which is not true or false"
    if parse_number(value) is not None and value.isascii():
        return f"but the file's decimal separator is {decimal_separator!r}"
    return "which is not a plain number"
