"""Conversion of Arrow schemas to fields, and of Arrow columns to NumPy rows with NaN for nulls."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from streampca.array_types import Array
from streampca.batches.spark import convert_spark_vectors, is_spark_vector, list_vector_lengths
from streampca.batches.text import parse_text_column
from streampca.schema.table import (
    LIST_SAMPLE_ROWS,
    RAGGED_LISTS,
    Field,
    FieldSelection,
    TableSchema,
    create_list_length_error,
    create_table_schema,
    find_majority,
)

_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_STRING_TYPES = pa.string(), pa.large_string(), pa.string_view()
# The last converted schema without list fields. The files of a directory usually share one.
_schema_cache: deque[tuple[pa.Schema, TableSchema]] = deque(maxlen=1)


def convert_schema(
    schema: pa.Schema, read_field: Callable[[int], Iterable[pa.Array]], label: str
) -> TableSchema:
    """``read_field`` yields a field's arrays in order. It is called only for list fields."""
    for cached_schema, converted in [*_schema_cache]:
        if cached_schema.equals(schema, check_metadata=True):
            return converted
    pandas_metadata = json.loads((schema.metadata or {}).get(b"pandas", "{}"))
    index_names = pandas_metadata.get("index_columns", ())
    label_types = [level.get("numpy_type") for level in pandas_metadata.get("column_indexes", ())]
    has_numeric_labels = len(label_types) == 1 and str(label_types[0]).startswith(
        ("int", "uint", "float")
    )
    fields = [
        convert_field(name, data_type, partial(read_field, index))
        for index, (name, data_type) in enumerate(zip(schema.names, schema.types, strict=True))
    ]
    converted = create_table_schema(
        (
            field._replace(is_index=field.name in index_names, has_numeric_label=has_numeric_labels)
            for field in fields
        ),
        label,
    )
    if not any(field.shape or field.non_numeric_type == RAGGED_LISTS for field in fields):
        _schema_cache.append((schema, converted))
    return converted


def convert_field(
    name: str, data_type: pa.DataType, read_arrays: Callable[[], Iterable[pa.Array]]
) -> Field:
    """``read_arrays`` is called only if the type does not give the length of the lists."""
    if data_type in _STRING_TYPES:
        return Field.create_string(name)
    if is_spark_vector(data_type):
        sample = next((a.drop_null() for a in read_arrays() if a.null_count < len(a)), None)
        size = sample and find_majority(list_vector_lengths(sample[:LIST_SAMPLE_ROWS]))
        if not size:
            return Field.create_non_numeric(name, RAGGED_LISTS)
        return Field(name, np.dtype(np.float64), (size,))
    element_type, list_sizes = data_type, []
    while isinstance(storage := getattr(element_type, "storage_type", element_type), _LIST_TYPES):
        list_sizes.append(getattr(storage, "list_size", None))
        element_type = storage.value_type
    dtype = _get_numpy_dtypes().get(element_type.id)
    if dtype is None or (list_sizes and pa.types.is_null(element_type)):
        is_categorical = pa.types.is_dictionary(data_type)
        return Field.create_non_numeric(name, "categories" if is_categorical else str(data_type))
    shape: list[Any] = list_sizes
    if None in list_sizes:
        shape = _infer_list_shape(read_arrays(), len(list_sizes))
    if not all(shape):
        return Field.create_non_numeric(name, RAGGED_LISTS)
    is_integer = pa.types.is_decimal(element_type) and element_type.scale == 0
    return Field(name, dtype, tuple(shape), is_integer=is_integer)


@cache
def _get_numpy_dtypes() -> dict[int, np.dtype[Any]]:
    """The dtype that each numeric Arrow type is read as, by type id."""
    codes = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"
    native = {pa.from_numpy_dtype(np.dtype(code)).id: np.dtype(code) for code in codes}
    others = pa.null(), pa.decimal32(1), pa.decimal64(1), pa.decimal128(1), pa.decimal256(1)
    return native | {data_type.id: np.dtype(np.float64) for data_type in others}


def _infer_list_shape(arrays: Iterable[pa.Array], depth: int) -> list[int | None]:
    """The majority length at each level of nesting, from the first lists that are not null."""
    for array in arrays:
        if array.null_count < len(array):
            shape = []
            for _ in range(depth):
                array = _get_storage(array)
                array = (array.drop_null() if array.null_count else array)[:LIST_SAMPLE_ROWS]
                shape.append(find_majority(array.value_lengths().to_pylist()))
                array = array.flatten()
            return shape
    return [None]


def _get_storage(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def convert_record_batch(
    batch: pa.RecordBatch,
    schema: TableSchema,
    selection: FieldSelection,
    label: str,
    first_row: int,
) -> Array:
    """The selected columns of a batch that has exactly the fields ``selection.fields``."""
    batch_index = {field: index for index, field in enumerate(selection.fields)}

    def read_scalar_fields(fields: list[int]) -> Array:
        if fields == selection.fields:
            return _convert_scalar_columns(batch)
        return _convert_scalar_columns(batch.select([batch_index[field] for field in fields]))

    def read_single_field(field: int) -> Array:
        array = batch.column(batch_index[field])
        return convert_single_array(array, schema.fields[field], label, first_row)

    return schema.assemble_rows(selection, read_scalar_fields, read_single_field)


def _convert_scalar_columns(batch: pa.RecordBatch) -> Array:
    """Column-major, so that each column is one copy. The kernel transposes it tile by tile."""
    types = set(batch.schema.types)
    if len(types) == 1 and (pa.types.is_float64(*types) or pa.types.is_float32(*types)):
        return np.asarray(batch.to_tensor(null_to_nan=True, row_major=False).to_numpy())
    return np.array([_convert_scalar_array(column) for column in batch.columns]).T


def _convert_scalar_array(array: pa.Array) -> Array:
    if pa.types.is_decimal(array.type):
        # Only the cast through a string rounds every decimal to the nearest float.
        array = array.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_null(array.type) or (array.null_count and pa.types.is_boolean(array.type)):
        array = array.cast(pa.float32())
    return np.asarray(array.to_numpy(zero_copy_only=False))


def convert_single_array(array: pa.Array, field: Field, label: str, first_row: int) -> Array:
    """The columns of a field of strings, Spark vectors or lists."""
    if field.is_string:
        return parse_text_column(array.to_pylist(), field.name, label, first_row)
    convert = convert_spark_vectors if is_spark_vector(array.type) else _convert_list_array
    return convert(array, field, label, first_row)


def _convert_list_array(array: pa.Array, field: Field, label: str, first_row: int) -> Array:
    """One row for each list, without a copy where that is possible. A null list is all NaN."""
    row_count, levels = len(array), []
    rows = np.arange(row_count)
    for size in field.shape:
        array, is_valid = _get_storage(array), None
        if array.null_count:
            is_valid = array.is_valid().to_numpy(zero_copy_only=False)
            array, rows = array.drop_null(), rows[is_valid]
        if not isinstance(array, pa.FixedSizeListArray):
            lengths = array.value_lengths().to_numpy()
            if (mismatches := np.flatnonzero(lengths != size)).size:
                row, length = first_row + rows[mismatches[0]], lengths[mismatches[0]]
                raise create_list_length_error(field, label, int(row), length, size)
        levels.append((len(array), size, is_valid))
        array = array.flatten()
        rows = rows.repeat(size) if len(levels) < len(field.shape) else rows
    values, column_count = _convert_scalar_array(array), 1
    for valid_count, size, is_valid in reversed(levels):
        column_count *= size
        values = values.reshape(valid_count, column_count)
        if is_valid is not None:
            dtype = np.result_type(values, np.float16)
            padded = np.full((len(is_valid), column_count), np.nan, dtype)
            padded[is_valid], values = values, padded
    return values.reshape(row_count, math.prod(field.shape))


def to_plain_layout(table: pa.Table) -> pa.Table:
    """The same values without dictionary or view types, which many Arrow functions reject."""
    return pa.table(list(map(_to_plain_array, to_record_batch(table).columns)), table.column_names)


def _to_plain_array(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return _to_plain_array(array.dictionary).take(array.indices)
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if pa.types.is_binary_view(array.type) else array


def to_record_batch(table: pa.Table | pa.RecordBatch) -> pa.RecordBatch:
    """Copies the values only if the table has several chunks."""
    if isinstance(table, pa.RecordBatch):
        return table
    batches = table.combine_chunks().to_batches()
    return batches[0] if batches else pa.RecordBatch.from_pylist([], table.schema)
