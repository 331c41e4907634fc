"""The unit roundoff u of the input's dtype. Rounding moves a value x by at most u·|x|."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from streampca.array_types import FloatArray, IndexArray
from streampca.batches.devices import RowArray, get_namespace, is_on_device
from streampca.batches.dtypes import is_bfloat16
from streampca.schema.table import TableSchema

# One value for all columns, or one for each. It is 0 for integers.
type Roundoff = float | FloatArray


@lru_cache(maxsize=64)
@cache
def get_dtype_roundoff(dtype: np.dtype[Any]) -> float:
    if is_bfloat16(dtype):
        return 2.0**-8
    return float(np.finfo(dtype).eps) / 2 if dtype.kind == "f" else 0.0


def get_array_roundoff(rows: RowArray) -> float:
    """Unlike `get_dtype_roundoff`, this covers the dtypes of PyTorch."""
    if type(rows) is np.ndarray or not is_on_device(rows):
        return get_dtype_roundoff(rows.dtype)
    xp = get_namespace(rows)
    return float(xp.finfo(rows.dtype).eps) / 2 if xp.isdtype(rows.dtype, "real floating") else 0.0


def get_table_roundoff(schema: TableSchema, columns: IndexArray | None) -> Roundoff:
    """Return the roundoff of each column's stored dtype, which a batch may have widened."""
    return take_roundoff(_get_column_roundoffs(schema), columns)


@lru_cache(maxsize=16)
def _get_column_roundoffs(schema: TableSchema) -> Roundoff:
    values = [get_dtype_roundoff(field.dtype) for field in schema.fields]
    return values[0] if len(set(values)) == 1 else np.repeat(values, schema.field_sizes)


def take_roundoff(roundoff: Roundoff, columns: IndexArray | None) -> Roundoff:
    return roundoff if isinstance(roundoff, float) or columns is None else roundoff[columns]


def merge_roundoffs(first: Roundoff, second: Roundoff) -> Roundoff:
    if isinstance(first, float) and isinstance(second, float):
        return first if first > second else second
    return np.maximum(first, second)
