"""The shape of an array as a table, and batch sizes for data that has no chunks."""

import math

from streampca.batches.sparse import SPARSE_BATCH_VALUES
from streampca.errors import StreamPCAError
from streampca.linalg.blocking import get_batch_rows
from streampca.schema.chunks import ChunkBoundaries


def get_table_shape(shape: tuple[int, ...], label: str) -> tuple[int, int]:
    """The row and column counts, with rows along axis 0 and the other axes flattened."""
    if not shape:
        raise StreamPCAError(
            f"{label} is a single value (shape=()). Pass an array with at least one dimension."
        )
    return int(shape[0]), int(math.prod(shape[1:]))


def choose_dense_batches(column_count: int, itemsize: int) -> ChunkBoundaries:
    """The largest batches that a pass may request."""
    return ChunkBoundaries(get_batch_rows(column_count, itemsize))


def choose_sparse_batches(row_count: int, value_count: int) -> ChunkBoundaries:
    """Batches with about `SPARSE_BATCH_VALUES` of the matrix's ``value_count`` stored values."""
    return ChunkBoundaries(max(1, SPARSE_BATCH_VALUES * row_count // (value_count + row_count + 1)))
