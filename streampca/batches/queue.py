"""Collecting small sparse or device batches, so that a kernel receives them as one block."""

from streampca.batches.devices import DeviceArray, RowArray, get_array_library, get_namespace
from streampca.batches.sparse import SPARSE_BATCH_VALUES, is_sparse
from streampca.linalg.blocking import get_device_tile_values

# The memory of a batch's Python objects, in values.
_BATCH_OVERHEAD_VALUES = 100


class BatchQueue(list[tuple[RowArray, DeviceArray | None]]):
    """Copies of batches that have the same type, device and dtype, each with its weights.

    ``capacity`` is a number of values. It defaults to a block for the batch's kernel.
    """

    _value_count = 0
    _kind: object = None

    @staticmethod
    def is_small(rows: RowArray, capacity: int | None = None) -> bool:
        """Whether at least two such batches fit, without which copying one gains nothing."""
        return 2 * _count_values(rows) <= (capacity or _get_capacity(rows))

    def has_room(self, rows: RowArray, capacity: int | None = None) -> bool:
        if self and self._kind != _get_batch_kind(rows):
            return False
        value_count = self._value_count + _BATCH_OVERHEAD_VALUES * len(self) + _count_values(rows)
        # The slack lets a power of two of equal batches fill a block exactly.
        return value_count <= (capacity or _get_capacity(rows)) * 1.01

    def append_copy(self, rows: RowArray, weights: DeviceArray | None) -> None:
        if not self:
            self._kind = _get_batch_kind(rows)
        self.append((_copy_array(rows), None if weights is None else _copy_array(weights)))
        self._value_count += _count_values(rows)

    def concatenate(self) -> tuple[RowArray, DeviceArray | None]:
        batches = [rows for rows, _ in self]
        if is_sparse(batches[0]):
            from scipy.sparse import vstack

            block = vstack(batches, format="csr")
        else:
            block = get_namespace(batches[0]).concat(batches)
        example = next((weights for _, weights in self if weights is not None), None)
        if example is None:
            return block, None
        xp = get_namespace(example)
        ones = xp.ones(block.shape[0], dtype=xp.float64, device=example.device)
        return block, xp.concat(
            [ones[: rows.shape[0]] if weights is None else weights for rows, weights in self]
        )


def _copy_array(values: RowArray) -> RowArray:
    return values.clone() if get_array_library(values) == "torch" else values.copy()


def _count_values(rows: RowArray) -> int:
    row_count, column_count = rows.shape
    value_count: int = rows.nnz + row_count if is_sparse(rows) else row_count * column_count
    return value_count


def _get_capacity(rows: RowArray) -> int:
    return SPARSE_BATCH_VALUES if is_sparse(rows) else get_device_tile_values(rows)


def _get_batch_kind(rows: RowArray) -> object:
    return type(rows), getattr(rows, "device", None), rows.dtype
