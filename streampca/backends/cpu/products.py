"""Adding ``tile.T @ tile`` to a float64 matrix, by the fastest routine for its shape.

A run is a range of rows whose products are summed in one BLAS call.
"""

from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from streampca.array_types import Array, FloatArray
from streampca.linalg.blas import add_products, compute_weighted_sum
from streampca.linalg.blocking import MAX_NARROW_FEATURES, MAX_SUM_ROWS
from streampca.linalg.buffers import ScratchBuffer, allocate_aligned, allocate_zeros

# The products of up to this many runs are summed in their own dtype rather than in float64.
_MAX_RUNS_PER_SUM = 16


class ProductAccumulator(Protocol):
    def add_tile(self, tile: Array) -> None: ...

    def flush(self) -> None:
        """Add any pending products to the output."""


def create_product_accumulator(
    out: FloatArray, dtype: DTypeLike, max_pending_rows: int
) -> ProductAccumulator:
    """Return an accumulator for the lower triangle of ``out``, or the diagonal if it is 1-D.

    Matrix products are computed in ``dtype``, which sums at most ``max_pending_rows`` rows.
    """
    if out.ndim == 1:
        return _DiagonalAccumulator(out)
    if len(out) <= MAX_NARROW_FEATURES:
        return _PanelAccumulator(out, dtype, max_pending_rows)
    return _SyrkAccumulator(out, dtype, max_pending_rows)


def sum_weighted_rows(factors: Array, tile: Array) -> Array:
    """Return ``factors @ tile``, from the same BLAS library as the tile's product.

    NumPy and SciPy each load their own, and idle threads of one would spin against the other's.
    """
    if tile.shape[1] <= MAX_NARROW_FEATURES:
        total: Array = factors @ tile
        return total
    return compute_weighted_sum(factors, tile)


class _CastBuffer:
    """Casts tiles to ``dtype``, reusing one buffer."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype, self._scratch = np.dtype(dtype), ScratchBuffer()

    def cast_tile(self, tile: Array) -> Array:
        if tile.dtype == self._dtype:
            return tile
        out: Array = self._scratch.take(tile.size * self._dtype.itemsize).view(self._dtype)
        out = out.reshape(tile.shape, order="F" if tile.strides[0] < tile.strides[1] else "C")
        np.copyto(out, tile, casting="same_kind")
        return out


class _SyrkAccumulator:
    """BLAS's symmetric product, in place for float64 and through a second matrix for float32."""

    def __init__(self, out: FloatArray, dtype: DTypeLike, max_pending_rows: int) -> None:
        self._out, self._buffer = out, _CastBuffer(dtype)
        self._pending = out if out.dtype == dtype else allocate_zeros(out.shape, dtype)
        self._pending_rows, self._max_pending_rows = 0, max_pending_rows

    def add_tile(self, tile: Array) -> None:
        tile = self._buffer.cast_tile(tile)
        for start in range(0, len(tile), MAX_SUM_ROWS):
            run = tile[start : start + MAX_SUM_ROWS]
            if self._pending_rows + len(run) > self._max_pending_rows:
                self.flush()
            overwrite = self._pending_rows == 0 and self._pending is not self._out
            add_products(self._pending, run, beta=0.0 if overwrite else 1.0)
            self._pending_rows += len(run)

    def flush(self) -> None:
        if self._pending_rows and self._pending is not self._out:
            self._out += self._pending
        self._pending_rows = 0


class _PanelAccumulator:
    """For narrow data: a tile is a stack of runs, and each call multiplies a panel of all runs."""

    def __init__(self, out: FloatArray, dtype: DTypeLike, max_pending_rows: int) -> None:
        self._out, self._buffer = out, _CastBuffer(dtype)
        self._max_runs = min(_MAX_RUNS_PER_SUM, max_pending_rows // MAX_SUM_ROWS)
        self._run_products = np.zeros((0, *out.shape), dtype)
        panel_size = 16 if len(out) <= 64 else 32
        # Without the first column no product is square, which NumPy would dispatch to syrk.
        self._panels = [
            (slice(max(start, 1), start + panel_size), slice(start + panel_size))
            for start in range(0, len(out), panel_size)
        ]

    def add_tile(self, tile: Array) -> None:
        tile = self._buffer.cast_tile(tile)
        run_count, remainder_rows = divmod(len(tile), MAX_SUM_ROWS)
        if run_count:
            self._add_runs(tile[: run_count * MAX_SUM_ROWS].reshape(run_count, MAX_SUM_ROWS, -1))
        if remainder_rows:
            remainder = tile[run_count * MAX_SUM_ROWS :]
            self._out += remainder.T @ remainder

    def _add_runs(self, runs: Array) -> None:
        if len(runs) > len(self._run_products):
            self._run_products = allocate_zeros((len(runs), *self._out.shape), runs.dtype)
        products, columns = self._run_products[: len(runs)], runs.mT
        np.vecdot(columns[:, 0], columns[:, 0], out=products[:, 0, 0])
        for left, right in self._panels:
            np.matmul(columns[:, left], runs[..., right], out=products[:, left, right])
        dtype = runs.dtype if len(runs) <= self._max_runs else np.float64
        total = allocate_aligned(self._out.shape, dtype)
        self._out += np.add.reduce(products, dtype=total.dtype, out=total)

    def flush(self) -> None:
        pass


class _DiagonalAccumulator:
    def __init__(self, out: FloatArray) -> None:
        self._out = out

    def add_tile(self, tile: Array) -> None:
        for start in range(0, len(tile), MAX_SUM_ROWS):
            add_products(self._out, tile[start : start + MAX_SUM_ROWS])

    def flush(self) -> None:
        pass
