"""The product of a few vectors with the scatter matrix of rows in memory, which is never formed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.codegen.compiler import load_kernel
from streampca.codegen.targets import get_host_target
from streampca.linalg.buffers import allocate_aligned, allocate_zeros
from streampca.linalg.thin.spec import ARGUMENT_COUNT, VECTOR_COUNT, ThinSpec
from streampca.linalg.threads import ThreadTeam

# The rows of one call of the dense kernel, which limits the length of a float32 sum.
_DENSE_CALL_ROWS = 960
# A thread's share must amortize its start, and its own copy of the result.
_MIN_THREAD_VALUES, _MIN_THREAD_VALUES_PER_COLUMN = 2**18, 24
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class WeightedBlock(NamedTuple):
    """Rows that satisfy `supports_thin_product`. The indices of CSR rows must be in range."""

    rows: Any
    weights: FloatArray


def supports_thin_product(rows: Any) -> bool:
    if rows.dtype not in (_FLOAT32, _FLOAT64):
        return False
    if type(rows) is np.ndarray:
        return bool(rows.strides[1] == rows.itemsize)
    is_contiguous = all(a.flags.c_contiguous for a in (rows.data, rows.indices, rows.indptr))
    return is_contiguous and bool(rows.indices.dtype == rows.indptr.dtype == np.int32)


class ScatterOperator:
    """Multiplies by Σw·(x − c)(x − c)ᵀ, where c is ``origin + remainder``.

    The blocks are all dense, of one dtype, or all CSR. ``origin`` is subtracted from each dense
    value. For CSR rows it is applied after the product, as ``remainder`` always is, so it must be
    small enough to cause no cancellation.
    """

    def __init__(
        self,
        blocks: Sequence[WeightedBlock],
        origin: FloatArray,
        remainder: FloatArray,
        team: ThreadTeam,
    ) -> None:
        self._is_dense, self._dtype = type(blocks[0].rows) is np.ndarray, blocks[0].rows.dtype
        for rows, weights in blocks:
            is_same_kind = (type(rows) is np.ndarray) == self._is_dense
            if not (
                is_same_kind
                and supports_thin_product(rows)
                and rows.shape == (len(weights), len(origin))
                and (rows.dtype == self._dtype or not self._is_dense)
                and weights.dtype == _FLOAT64
                and weights.flags.c_contiguous
            ):
                raise TypeError(f"Unsupported block of shape {rows.shape} and dtype {rows.dtype}.")
        self._origin, self._remainder, self._team = origin, remainder, team
        value_count = sum(block.rows.size for block in blocks)
        min_values = max(_MIN_THREAD_VALUES, _MIN_THREAD_VALUES_PER_COLUMN * len(origin))
        # Each thread takes the same fraction of every block.
        self._thread_count = max(1, min(team.size, value_count // min_values))
        self._blocks = blocks

    def multiply(self, panel: Array) -> Array:
        """Return ``panel @ matrix``. Dense products have the precision of ``panel``."""
        if panel.dtype not in (_FLOAT32, _FLOAT64) or panel.shape[1] != len(self._origin):
            raise TypeError(f"Unsupported panel of shape {panel.shape} and dtype {panel.dtype}.")
        products = np.empty_like(panel, order="C")
        for start in range(0, len(panel), VECTOR_COUNT):
            self._multiply_block(panel[start:][:VECTOR_COUNT], products[start:][:VECTOR_COUNT])
        return products

    def _multiply_block(self, vectors: Array, out: Array) -> None:
        size = len(self._origin)
        if self._is_dense:
            operand = allocate_aligned((VECTOR_COUNT, size), vectors.dtype)
            origin = self._origin.astype(max(self._dtype, vectors.dtype))
        else:
            operand, origin = allocate_aligned((size, VECTOR_COUNT), _FLOAT64).T, np.zeros(size)
        operand[: len(vectors)], operand[len(vectors) :] = vectors, 0
        remainder = (self._origin - origin + self._remainder).astype(operand.dtype)
        shift = (
            (operand @ remainder).astype(_FLOAT64) if remainder.any() else np.zeros(VECTOR_COUNT)
        )
        multiply_share = partial(self._multiply_share, operand, origin, shift)
        (total, sums), *others = self._team.map_items(multiply_share, range(self._thread_count))
        for other_total, other_sums in others:
            total += other_total
            sums += other_sums
        out[...] = total[: len(out)]
        if remainder.any():
            for row, row_sum in zip(out, sums.tolist(), strict=False):
                row -= row_sum * remainder

    def _multiply_share(
        self, operand: Array, origin: Array, shift: FloatArray, share: int
    ) -> tuple[Array, FloatArray]:
        size, sums = len(origin), np.zeros(VECTOR_COUNT)
        total = allocate_zeros(
            (VECTOR_COUNT, size) if self._is_dense else (size, VECTOR_COUNT), operand.dtype
        )
        for rows, weights in self._blocks:
            first, stop = (len(weights) * i // self._thread_count for i in (share, share + 1))
            kernel = _load_kernel(self._is_dense, rows.dtype.itemsize, operand.itemsize)
            call_rows = _DENSE_CALL_ROWS if self._is_dense else len(weights) + 1
            for start in range(first, stop, call_rows):
                self._team.check_cancelled()
                row_count, terms = min(call_rows, stop - start), (shift, weights[start:], sums)
                if not self._is_dense:
                    arrays = rows.data, rows.indices, rows.indptr[start:]
                    _call_kernel(kernel, *arrays, row_count, origin, operand, total, *terms)
                    continue
                out = total if start == first else allocate_zeros(total.shape, total.dtype)
                shape = rows.strides[0], row_count, size
                _call_kernel(kernel, rows[start:], *shape, origin, operand, out, *terms)
                if out is not total:
                    total += out
        return (total if self._is_dense else total.T), sums


class KernelTeam(ThreadTeam):
    """Projects one block of rows with the dense kernel, which reads the basis only once."""

    def project(self, rows: Array, basis: Array) -> Array:
        if len(rows) > VECTOR_COUNT:
            return super().project(rows, basis)
        zeros, block = np.zeros(basis.shape[1]), WeightedBlock(basis, np.ones(len(basis)))
        return ScatterOperator([block], zeros, zeros, self).multiply(rows)


def _call_kernel(kernel: Callable[..., None], *arguments: Array | int) -> None:
    kernel(*(each if isinstance(each, int) else each.ctypes.data for each in arguments))


def _load_kernel(is_dense: bool, stored_bytes: int, working_bytes: int) -> Callable[..., None]:
    target = get_host_target()
    assert target is not None
    return load_kernel(ThinSpec(is_dense, stored_bytes, working_bytes, target), ARGUMENT_COUNT)
