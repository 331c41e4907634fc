"""Refusing a default selection that leaves out the column that probably holds the data."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from streampca.errors import StreamPCAError
from streampca.formatting import format_list
from streampca.schema.features import Features
from streampca.schema.table import TableSchema, is_identifier_name

# Returns the first values of each of the given fields, with None for a null.
type SampleReader = Callable[[list[int]], list[list[Any]]]

# The descriptions of the non-numeric types whose values may consist of numbers.
_CANDIDATE_TYPE = re.compile(r"text|.*list|.*binary|(struct|map)<.*(float|double)")
_NUMBER = r"[+-]?(?:\d++[.,]?\d*+|\.\d++)(?:[eE][+-]?\d++)?"
_NUMBER_TEXT = re.compile(_NUMBER)
# The start of a list as JSON, NumPy, PyTorch or PostgreSQL prints it, or of four bare numbers.
_VECTOR_TEXT = re.compile(
    rf"(?:\w*\()?[\[{{]+\s*{_NUMBER}[,;\s]+{_NUMBER}|(?:{_NUMBER}[,;| ]\s*){{3}}{_NUMBER}"
)
_MAX_SAMPLED_FIELDS, _MAX_SAMPLED_ELEMENTS = 16, 16
# Binary values: each dtype, its minimum element count, and a range of magnitudes that text and
# hashes of that length seldom decode to.
_PACKED_FLOAT_RULES = ("<f4", 4, 1e-12, 1e6), ("<f8", 2, 1e-12, 1e9), ("<f2", 32, 0, 100)
# Other binary values of more bytes than a hash has may be quantized vectors.
_MAX_HASH_BYTES = 64
# An integer list up to this length may be a one-hot label as well as a vector.
_MAX_AMBIGUOUS_LIST_SIZE = 16


class _Content(NamedTuple):
    is_vector: bool
    has_fractions: bool


def _has_fraction(number: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError):
        return float(number.replace(",", ".") if isinstance(number, str) else number) % 1 > 0
    return False


def _classify_bytes(value: bytes) -> _Content | None:
    """None unless ``value`` may be the result of `numpy.ndarray.tobytes`."""
    if value.isascii():
        return None
    for code, min_count, low, high in _PACKED_FLOAT_RULES:
        count, remainder = divmod(len(value), np.dtype(code).itemsize)
        if count >= min_count and not remainder:
            numbers = np.frombuffer(value, code, min(count, 64)).tolist()
            if all(number == 0 or low < abs(number) < high for number in numbers):
                return _Content(True, True)
    return _Content(True, False) if len(value) > _MAX_HASH_BYTES else None


def _classify_value(value: Any) -> _Content | None:
    """None unless ``value`` consists of numbers."""
    if isinstance(value, str):
        text = value[:200].strip()
        if _NUMBER_TEXT.fullmatch(text):
            return _Content(False, _has_fraction(text))
        if _VECTOR_TEXT.match(text):
            return _Content(True, any(map(_has_fraction, re.findall(r"\d*\.\d+", text))))
        return None
    if isinstance(value, bytes):
        return _classify_bytes(value)
    if isinstance(value, Collection) and getattr(value, "ndim", None) != 0:
        members = value.values() if isinstance(value, Mapping) else value
        contents = [*filter(None, map(_classify_value, islice(members, _MAX_SAMPLED_ELEMENTS)))]
        return _Content(True, any(each.has_fractions for each in contents)) if contents else None
    return _Content(False, _has_fraction(value)) if hasattr(value, "__float__") else None


def _classify_column(values: list[Any]) -> _Content | None:
    """None unless at least half of the values that are not null consist of numbers."""
    present = [value for value in values if value is not None]
    contents = [*filter(None, map(_classify_value, present))]
    if not contents or 2 * len(contents) < len(present):
        return None
    return _Content(*map(any, zip(*contents, strict=True)))


def _check_displaced_fields(
    table: TableSchema, list_field: int, excluded_fields: Collection[int], label: str
) -> None:
    """Raise if the float fields are as probably the data as the ``list_field`` that is used."""
    field, size = table.fields[list_field], table.field_sizes[list_field]
    floats = table.list_float_fields(excluded_fields)
    is_short_integer_list = field.has_integers and size <= _MAX_AMBIGUOUS_LIST_SIZE
    if size < len(floats) or (is_short_integer_list and len(floats) > 1):
        names = format_list([repr(table.fields[index].name) for index in floats])
        raise StreamPCAError(
            f"Either the list column {field.name!r} of {label}, of length {size}, or the float "
            f"columns {names} may be the data. Pass columns={field.name!r} or "
            f"exclude={field.name!r}."
        )


def check_unused_fields(
    table: TableSchema,
    features: Features,
    excluded: Collection[int],
    read_sample: SampleReader,
    label: str,
) -> None:
    """Raise if a field in neither ``features`` nor the ``excluded`` columns looks like data.

    Numbers with fractions are measurements. Whole numbers may be codes, labels or tokens.
    """
    excluded_fields = {table.get_field_index(column) for column in excluded}
    candidates = [
        index
        for index, field in enumerate(table.fields)
        if _CANDIDATE_TYPE.match(field.non_numeric_type or "")
        and not (field.is_index or is_identifier_name(field.name) or index in excluded_fields)
    ]
    if not candidates and table.column_count == features.count:
        return
    columns = np.array(features.positions or range(features.count), np.intp)
    used = table.select_fields(columns, label).fields
    if list_fields := [index for index in used if table.fields[index].shape]:
        _check_displaced_fields(table, list_fields[0], excluded_fields, label)
    if list_fields or not candidates:
        return
    samples = zip(candidates, read_sample(candidates), strict=False)
    contents = {
        index: content for index, values in samples if (content := _classify_column(values))
    }
    if not contents:
        return
    used_samples = read_sample(used[:_MAX_SAMPLED_FIELDS])
    measurement_count = sum(any(map(_has_fraction, values)) for values in used_samples)

    def is_probable_data(content: _Content) -> bool:
        if content.has_fractions:
            return not content.is_vector or measurement_count < 2
        return not measurement_count and len(used) <= 2

    if probable := [index for index, content in contents.items() if is_probable_data(content)]:
        field = table.fields[probable[0]]
        description, advice = field.non_numeric_type, "store it as numeric lists of one length"
        if not contents[probable[0]].is_vector:
            description, advice = "numbers stored as text", "convert it, or name it in columns="
        elif description == "text" or "binary" in str(description):
            description = "vectors that are not stored as lists"
        names, used_names = (
            format_list([repr(table.fields[index].name) for index in indices])
            for indices in (probable, used)
        )
        raise StreamPCAError(
            f"Column {field.name!r} of {label} contains {description}, so only {used_names} would "
            f"be used. To use it, {advice}. To leave out {names}, pass exclude=."
        )
