"""Spark ML vectors: structs that hold either every element, or the indices of the stored ones."""

import numpy as np
import pyarrow as pa

from streampca.array_types import Array
from streampca.errors import StreamPCAError
from streampca.schema.table import SPARK_VECTOR_KEYS, Field, create_list_length_error

# The value of the ``type`` member. A dense vector has 1, and null ``size`` and ``indices``.
_SPARSE = 0


def is_spark_vector(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and {*data_type.names} == SPARK_VECTOR_KEYS


def _flatten_members(array: pa.StructArray) -> dict[str, pa.Array]:
    """The members of a null struct are null. An all-null member may have the null type."""
    members = dict(zip(array.type.names, array.flatten(), strict=True))
    types = {
        "type": pa.int8(),
        "size": pa.int64(),
        "indices": pa.large_list(pa.int64()),
        "values": pa.large_list(pa.float64()),
    }
    return {name: members[name].cast(data_type) for name, data_type in types.items()}


def _count_elements(lists: pa.Array) -> Array:
    return np.asarray(lists.value_lengths().fill_null(0))


def _is_sparse(members: dict[str, pa.Array]) -> Array:
    return np.asarray(np.asarray(members["type"].fill_null(-1)) == _SPARSE)


def _get_lengths(members: dict[str, pa.Array]) -> Array:
    sizes = np.asarray(members["size"].fill_null(0))
    return np.where(_is_sparse(members), sizes, _count_elements(members["values"]))


def list_vector_lengths(array: pa.StructArray) -> list[int]:
    return list(map(int, _get_lengths(_flatten_members(array))))


def convert_spark_vectors(array: pa.StructArray, field: Field, label: str, first_row: int) -> Array:
    """One dense row for each vector. A null vector is all NaN."""
    members, (size,) = _flatten_members(array), field.shape
    is_valid, is_sparse, lengths = (
        np.asarray(array.is_valid()),
        _is_sparse(members),
        _get_lengths(members),
    )
    if (mismatches := np.flatnonzero(is_valid & (lengths != size))).size:
        row = int(mismatches[0])
        raise create_list_length_error(field, label, first_row + row, lengths[row], size)
    rows, is_dense = np.zeros((len(array), size)), is_valid & ~is_sparse
    rows[~is_valid] = np.nan
    rows[is_dense] = np.asarray(members["values"].filter(is_dense).flatten()).reshape(-1, size)
    indices, values = (members[name].filter(is_sparse) for name in ("indices", "values"))
    counts, columns = _count_elements(indices), np.asarray(indices.flatten().fill_null(-1))
    if (counts != _count_elements(values)).any() or ((columns < 0) | (columns >= size)).any():
        raise StreamPCAError(
            f"Column {field.name!r} of {label} has a sparse vector whose indices do not match its "
            f"values and size, in rows {first_row}:{first_row + len(array)}."
        )
    rows[np.flatnonzero(is_sparse).repeat(counts), columns] = np.asarray(values.flatten())
    return rows
