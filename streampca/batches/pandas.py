"""Conversion of pandas columns to fields and NumPy rows. Only Arrow dtypes need pyarrow."""

import math
from contextlib import suppress
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np

from streampca.array_types import Array
from streampca.batches.text import parse_text_column
from streampca.batches.validation import check_real_dtype, to_real_array
from streampca.errors import StreamPCAError
from streampca.schema.table import (
    LIST_SAMPLE_ROWS,
    RAGGED_LISTS,
    SPARK_VECTOR_KEYS,
    Field,
    TableSchema,
    create_list_length_error,
    create_table_schema,
    find_majority,
)

if TYPE_CHECKING:
    import pandas as pd

# The types of the values in an object column of lists.
LIST_VALUE_TYPES = list, tuple, np.ndarray
_FLOAT64 = np.dtype(np.float64)


def _is_real_numpy_dtype(dtype: object) -> TypeIs[np.dtype[Any]]:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def infer_schema(frame: pd.DataFrame, label: str) -> TableSchema:
    """The default column labels 0, 1, 2, ... do not count as names."""
    names = list(frame.columns)
    is_number = {kind: issubclass(kind, Real) for kind in {*map(type, names)}}
    fields = (
        Field(str(name), dtype, has_numeric_label=is_number[type(name)])
        if _is_real_numpy_dtype(dtype)
        else _infer_field(str(name), frame.iloc[:, index])._replace(
            has_numeric_label=is_number[type(name)]
        )
        for index, (name, dtype) in enumerate(zip(names, frame.dtypes, strict=True))
    )
    return create_table_schema(fields, label, has_names=names != list(range(len(names))))


def _infer_field(name: str, column: pd.Series) -> Field:
    """The field for a column whose dtype is not a real NumPy dtype."""
    dtype = column.dtype
    if hasattr(dtype, "pyarrow_dtype"):
        from streampca.batches.arrow import convert_field

        return convert_field(
            name, dtype.pyarrow_dtype, lambda: column.array.__arrow_array__().chunks
        )
    if dtype.kind in "biufc":
        # Nullable integers become floats, to hold NaN. Complex numbers raise when they are read.
        return Field(name, _FLOAT64, is_integer=dtype.kind in "iu")
    if dtype.kind in "Mm":
        return Field.create_non_numeric(name, "dates or times")
    if dtype != np.dtype(object):
        is_string = "str" in str(dtype)
        return (
            Field.create_string(name) if is_string else Field.create_non_numeric(name, str(dtype))
        )
    column = column.dropna()
    if len(column) and isinstance(column.iloc[0], LIST_VALUE_TYPES):
        return _infer_list_field(name, column.iloc[:LIST_SAMPLE_ROWS])
    if len(column) and isinstance(first := column.iloc[0], dict) and {*first} == SPARK_VECTOR_KEYS:
        from streampca.batches.arrow import convert_field

        sample = _convert_to_arrow(column.iloc[:LIST_SAMPLE_ROWS])
        return convert_field(name, sample.type, lambda: [sample])
    value_types = set(map(type, column))
    # A numeric column with one invalid value must raise when read, not be excluded silently.
    if any(hasattr(value_type, "__float__") for value_type in value_types):
        is_integer = all(issubclass(value_type, Integral) for value_type in value_types)
        return Field(name, _FLOAT64, is_integer=is_integer)
    return Field.create_string(name)


def _convert_to_arrow(column: pd.Series) -> Any:
    import pyarrow as pa

    array = pa.array(column, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def list_values(column: pd.Series) -> list[Any]:
    """The values as Python objects, with None for each missing value."""
    return list(column.to_numpy(object, na_value=None))


def _infer_list_field(name: str, sample: pd.Series) -> Field:
    arrays = []
    for value in sample:
        with suppress(StreamPCAError):
            arrays.append(to_real_array(value, name))
    if 2 * len(arrays) <= len(sample):
        return Field.create_non_numeric(name, "lists of non-numeric values")
    shape = find_majority([array.shape for array in arrays])
    if not (shape and all(shape)):
        return Field.create_non_numeric(name, RAGGED_LISTS)
    return Field(name, np.result_type(*{array.dtype for array in arrays}), shape)


def convert_scalar_columns(frame: pd.DataFrame, label: str, first_row: int) -> Array:
    """All the columns of ``frame`` as one array, with NaN for missing values."""
    dtypes = set(frame.dtypes)
    if all(map(_is_real_numpy_dtype, dtypes)):
        return np.asarray(frame.to_numpy(np.result_type(*dtypes)))
    values = np.empty(frame.shape, order="F")
    for index, (name, column) in enumerate(frame.items()):
        column_label, is_object = f"Column {name!r} of {label}", column.dtype.kind == "O"
        if not is_object:
            check_real_dtype(column.dtype, column_label)
        array = column.to_numpy(object if is_object else float, na_value=np.nan)
        values[:, index] = _to_real_column(array, column_label, first_row)
    return values


def _to_real_column(array: Array, label: str, first_row: int) -> Array:
    with suppress(StreamPCAError):
        return to_real_array(array, label)
    # Repeated with padding for the earlier rows, so that the error gives the index in the frame.
    return to_real_array(np.concatenate([np.zeros(first_row, object), array]), label)


def convert_single_column(column: pd.Series, field: Field, label: str, first_row: int) -> Array:
    """The columns of a field of strings, Spark vectors or lists. A missing list is all NaN."""
    if field.is_string:
        return parse_text_column(list_values(column), field.name, label, first_row)
    if hasattr(column.dtype, "pyarrow_dtype") or dict in map(type, column):
        from streampca.batches.arrow import convert_single_array

        return convert_single_array(_convert_to_arrow(column), field, label, first_row)
    lists, column_count = column.tolist(), math.prod(field.shape)
    column_label = f"Column {field.name!r} of {label}"
    for row in np.flatnonzero(column.isna()).tolist():
        lists[row] = np.full(field.shape, np.nan, np.float32)
    with suppress(StreamPCAError):
        if (values := to_real_array(lists, column_label)).shape[1:] == field.shape:
            return values.reshape(len(lists), column_count)
    for row, value in enumerate(lists, first_row):
        array = to_real_array(value, f"Row {row} of column {field.name!r} of {label}")
        if array.shape != field.shape:
            raise create_list_length_error(field, label, row, array.size, column_count)
    return to_real_array(lists, column_label).reshape(len(lists), column_count)
