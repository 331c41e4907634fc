"""Products with Z, the matrix that the Gram and Krylov solvers decompose.

Z is the job's rows: centered, scaled, and multiplied by the square roots of their weights. Rows
that the first pass dropped are rows of zeros, so that every row keeps its index.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import FloatArray, IndexArray
from streampca.backends.selection import select_backend
from streampca.batches.devices import (
    DeviceArray,
    copy_to_device,
    get_namespace,
    is_on_device,
    synchronize,
    to_host,
)
from streampca.batches.sparse import supports_sparse_product
from streampca.batches.validation import count_nans
from streampca.decomposition.projection import Centering
from streampca.errors import ReadError
from streampca.execution.executors.base import Plan
from streampca.execution.passes import run_pass
from streampca.execution.planning.budget import MemoryEstimate
from streampca.execution.planning.job import Job
from streampca.execution.planning.sizing import WorkloadTask, estimate_job_reader_bytes
from streampca.execution.reader import PartitionReader
from streampca.linalg.blas import multiply_thin
from streampca.linalg.blocking import MAX_SUM_ROWS, CancellationCheck, get_device_tile_values
from streampca.sources.base import SourceInfo
from streampca.stats.merge_tree import UNBOUNDED_FAN_IN
from streampca.stats.statistic import PassCost

_MAX_BUFFER_BYTES = 80_000_000
_TILE_VALUES = 2**18


class IndexedRows(NamedTuple):
    """Rows, with their indices in the job and the square roots of their weights."""

    row_indices: IndexArray
    values: Any
    sqrt_weights: FloatArray


@dataclass(frozen=True, eq=False, repr=False)
class RowScaling:
    """How to compute Z from a job's rows."""

    centering: Centering
    factors: FloatArray
    # Whether the first pass dropped rows for their missing values.
    drops_rows: bool
    # The `device` option for the products. Each task resolves it, since it may be on a cluster.
    device: object = "cpu"

    def take(self, columns: slice) -> RowScaling:
        return replace(self, centering=self.centering.take(columns), factors=self.factors[columns])

    def iterate_rows(self, reader: PartitionReader) -> Iterator[IndexedRows]:
        for values, weights, row_count, first_row, _ in reader:
            if values is None:
                continue
            rows = IndexedRows(
                np.arange(first_row, first_row + row_count),
                values,
                np.ones(row_count) if weights is None else np.sqrt(weights),
            )
            if self.drops_rows and (nans := count_nans(rows.values)):
                kept = np.flatnonzero(nans.per_row <= self.centering.masked.sum())
                rows = IndexedRows._make(part[copy_to_device(kept, part)] for part in rows)
            yield rows
            del values, rows


@dataclass(frozen=True, eq=False, repr=False)
class ProductWorkload:
    """The cost of multiplying by ``vector_count`` vectors, with the solver's ``driver_bytes``."""

    vector_count: int
    driver_bytes: int

    def estimate_cost(self, job: Job, /) -> PassCost:
        feature_count, density = job.features.count, _get_widest_input(job).schema.density
        # A thin product runs at about half the usual rate, and a sparse one at a tenth.
        slowdown = 2 if density is None else 10 * density
        return PassCost(
            4.0 * feature_count * self.vector_count * slowdown,
            block_rows=max(8, 2**22 // feature_count),
            merge_fan_in=UNBOUNDED_FAN_IN,
        )

    def estimate_bytes(self, job: Job, block_rows: int, /) -> MemoryEstimate:
        info, result = _get_widest_input(job), 8 * job.features.count * self.vector_count
        batch_rows = min(max(info.chunks.max_size, MAX_SUM_ROWS), job.row_count or 2**40)
        if info.schema.density is None:
            buffers = _get_buffer_rows(info.row_bytes) * info.row_bytes + 24 * _TILE_VALUES
        else:
            buffers = 3 * batch_rows * info.row_bytes + result
        buffers += 24 * batch_rows * self.vector_count
        reader = estimate_job_reader_bytes(job)
        return MemoryEstimate(reader, int(buffers), result, self.driver_bytes + 3 * result)


@dataclass(frozen=True, eq=False, repr=False)
class ProductTask(WorkloadTask):
    """Computes ZᵀC, shape (p, b). C is ``operand``, or Z @ ``operand`` if ``applies_z_first``.

    In the second case, ``operand`` already includes the column factors.
    """

    scaling: RowScaling
    operand: FloatArray
    applies_z_first: bool

    def compute_product(self, plan: Plan) -> FloatArray:
        result = run_pass(plan, self).result
        assert result is not None
        product = self.finish_product(result)
        check_finite(product, plan.job)
        return product

    def finish_product(self, result: FloatArray) -> FloatArray:
        product, coefficient_sums = result[:-1], result[-1]
        product -= np.outer(self.scaling.centering.offset, coefficient_sums)
        product *= self.scaling.factors[:, np.newaxis]
        return product

    def run_partition(self, reader: PartitionReader, /) -> FloatArray:
        return self.sum_products(self.scaling.iterate_rows(reader), reader.check_cancelled)

    def sum_products(
        self, batches: Iterator[IndexedRows], check_cancelled: CancellationCheck
    ) -> FloatArray:
        """The product before the mean's offset and the factors, and a last row of C's sums."""
        backend, centering = select_backend(self.scaling.device), self.scaling.centering
        result = backend.allocate_zeros((len(centering.origin) + 1, self.operand.shape[1]))
        operand = copy_to_device(self.operand, result)
        offset_scores = (
            copy_to_device(centering.offset, result) @ operand if self.applies_z_first else None
        )
        # Each batch may be multiplied on another stream.
        synchronize(result)
        for rows in _join_batches(batches):
            if supports_sparse_product(rows.values):
                self._add_sparse_product(result, rows)
                continue
            with backend.transfer(rows.values) as block:
                row_factors = copy_to_device(rows.sqrt_weights[:, np.newaxis], block)
                if offset_scores is None:
                    coefficients = operand[copy_to_device(rows.row_indices, block)]
                else:
                    scores = self._compute_scores(block, operand, check_cancelled)
                    coefficients = (scores - offset_scores) * row_factors
                coefficients *= row_factors
                for row_range, columns, tile in self._iterate_tiles(block, check_cancelled):
                    result[:-1][columns] += multiply_thin(tile.T, coefficients[row_range])
                result[-1] += coefficients.sum(axis=0)
        return to_host(result)

    def _add_sparse_product(self, result: FloatArray, rows: IndexedRows) -> None:
        values, remainder = self.scaling.centering.center_sparse(rows.values)
        operand, row_factors = self.operand, rows.sqrt_weights[:, np.newaxis]
        if self.applies_z_first:
            coefficients = (values @ operand - remainder @ operand) * row_factors
        else:
            coefficients = operand[rows.row_indices]
        coefficients *= row_factors
        result[:-1] += values.T @ coefficients
        result[:-1] -= np.outer(remainder, coefficients.sum(axis=0))

    @staticmethod
    def merge_results(
        left: FloatArray, right: FloatArray, scratch: FloatArray | None, /
    ) -> FloatArray:
        return left + right

    def _compute_scores(
        self, values: Any, operand: DeviceArray, check_cancelled: CancellationCheck
    ) -> DeviceArray:
        xp, shape = get_namespace(operand), (values.shape[0], operand.shape[1])
        scores = xp.zeros(shape, dtype=xp.float64, device=operand.device)
        for rows, columns, tile in self._iterate_tiles(values, check_cancelled):
            scores[rows] += multiply_thin(tile, operand[columns])
        return scores

    def _iterate_tiles(
        self, values: Any, check_cancelled: CancellationCheck
    ) -> Iterator[tuple[slice, slice, DeviceArray]]:
        """Centering twice in cache is faster than holding whole rows in float64."""
        tile_values = get_device_tile_values(values) if is_on_device(values) else _TILE_VALUES
        tile_columns = tile_values // min(max(values.shape[0], 1), MAX_SUM_ROWS)
        for start in range(0, values.shape[1], tile_columns):
            check_cancelled()
            columns = slice(start, start + tile_columns)
            for rows, tile in self.scaling.centering.take(columns).iterate_tiles(
                values[:, columns]
            ):
                yield rows, columns, tile


def check_finite(product: FloatArray, job: Job) -> None:
    if not np.isfinite(product).all():
        raise ReadError(f"{job.label} changed between two passes: it now has NaN or infinity.")


def _join_batches(batches: Iterator[IndexedRows]) -> Iterator[IndexedRows]:
    """The same rows, with short dense batches joined in one reused buffer."""
    pending: list[tuple[IndexArray, FloatArray]] = []
    buffer, stop = np.empty((0, 0)), 0

    def flush_pending() -> IndexedRows:
        row_indices, sqrt_weights = map(np.concatenate, zip(*pending, strict=True))
        pending.clear()
        return IndexedRows(row_indices, buffer[: len(row_indices)], sqrt_weights)

    for batch in batches:
        row_indices, values, sqrt_weights = batch
        buffer_rows = _get_buffer_rows(values.shape[1] * values.dtype.itemsize)
        if type(values) is not np.ndarray or 2 * len(row_indices) > buffer_rows:
            yield batch
            continue
        if pending and (buffer.dtype != values.dtype or stop + len(row_indices) > buffer_rows):
            yield flush_pending()
        if buffer.dtype != values.dtype or not len(buffer):
            buffer = np.empty((buffer_rows, values.shape[1]), values.dtype)
        start = stop if pending else 0
        buffer[start : (stop := start + len(row_indices))] = values
        pending.append((row_indices, sqrt_weights))
    if pending:
        yield flush_pending()


def _get_buffer_rows(row_bytes: float) -> int:
    """With fewer rows, the time goes to loading the operand rather than to multiplying by it."""
    return min(MAX_SUM_ROWS, int(_MAX_BUFFER_BYTES // row_bytes))


def _get_widest_input(job: Job) -> SourceInfo:
    return max((each.source.info for each in job.inputs), key=lambda info: info.row_bytes)
