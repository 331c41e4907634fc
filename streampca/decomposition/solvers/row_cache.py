"""Keeping the rows of the first pass in memory, so that a solver need not read them again."""

import threading
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.batches.sparse import is_sparse, subtract_from_columns
from streampca.batches.validation import count_nans
from streampca.decomposition.projection import Centering
from streampca.decomposition.solvers.products import RowScaling
from streampca.execution.planning.job import Job
from streampca.execution.reader import RowBatch
from streampca.linalg.thin.products import WeightedBlock, supports_thin_product
from streampca.sources.arrays.memory import ArraySource
from streampca.sources.sparse.memory import SparseSource
from streampca.stats.moments import Moments


@dataclass(frozen=True, eq=False, repr=False)
class CachedRows:
    """One dense block with every row at its index, or CSR blocks. No value is missing."""

    blocks: list[WeightedBlock]
    scaling: RowScaling
    # The weighted sum of squares of each column, before scaling.
    squares: FloatArray
    # The part of the memory budget that neither the rows nor the solver's estimate takes.
    spare_bytes: int


class RowCache:
    """Pass every batch of a pass to `add_batch`, from any thread, and then call `finish`.

    It gives up, and frees its memory, if a batch is not of the kind that the sources declare.
    """

    def __init__(self, job: Job, max_bytes: int) -> None:
        self._free_bytes, self._is_valid = max_bytes, True
        self.weights, self._lock = np.zeros(job.row_count or 0), threading.Lock()
        self._sparse_batches: dict[int, Any] = {}
        self.dense: Array | None = None
        resident = _get_resident_rows(job)
        self._is_borrowed = resident is not None
        if is_sparse(resident):
            self._sparse_batches[0] = resident
        elif not is_sparse_job(job):
            shape = len(self.weights), job.features.count
            self.dense = resident if self._is_borrowed else np.zeros(shape, _choose_dtype(job))
            self._free_bytes -= estimate_cache_bytes(job)

    def add_batch(self, batch: RowBatch) -> slice | None:
        """Return the indices of the batch's rows, or None if they are not kept."""
        values, dense = batch.values, self.dense
        if values is None or not (self._is_valid and batch.row_count):
            return None
        rows = slice(batch.first_row, batch.first_row + batch.row_count)
        self.weights[rows] = 1.0 if batch.weights is None else batch.weights
        if self._is_borrowed:
            return rows
        if dense is not None and _is_exact_in(values, dense.dtype):
            dense[rows] = values
        elif dense is None and is_sparse(values) and supports_thin_product(values := values.copy()):
            self._sparse_batches[rows.start] = values
            self._reserve_bytes(_count_sparse_bytes(values))
        else:
            self._discard()
        return rows if self._is_valid else None

    def finish(self, state: Moments, scaling: RowScaling) -> CachedRows | None:
        """``state`` is that of the pass. None if the rows must be read again."""
        centering, scatter_state = scaling.centering, state.scatter_state
        squares = (
            scatter_state.diagonal + state.weight * (scatter_state.origin - centering.origin) ** 2
        )
        is_imputed = bool(
            scatter_state.missing_values and len(scatter_state.missing_values.imputed)
        )
        has_missing_values = is_imputed or scaling.drops_rows or bool(state.masked.any())
        if not self._is_valid or (self.dense is None and has_missing_values):
            return None
        if self.dense is None:
            blocks, centering = self._center_sparse_blocks(centering, squares / state.weight)
        else:
            blocks = [WeightedBlock(self.dense, self.weights)]
            if has_missing_values:
                centering = self._replace_missing_values(self.dense, scaling, is_imputed)
        no_columns = np.zeros_like(centering.masked)
        centering = replace(centering, masked=no_columns, missing="error")
        scaling = replace(scaling, centering=centering, drops_rows=False)
        return CachedRows(blocks, scaling, squares, self._free_bytes) if self._is_valid else None

    def _replace_missing_values(
        self, dense: Array, scaling: RowScaling, is_imputed: bool
    ) -> Centering:
        centering, step = scaling.centering, max(1, 2**20 // dense.shape[1])
        for start in range(0, len(dense), step):
            rows = dense[start : start + step]
            if is_imputed:
                # The mean has more digits than a float64, unless the origin is subtracted first.
                for row_range, tile in centering.iterate_tiles(rows):
                    rows[row_range] = tile
                continue
            np.copyto(rows, 0, where=centering.masked)
            if scaling.drops_rows and (nans := count_nans(rows)):
                dropped = np.flatnonzero(nans.per_row)
                rows[dropped] = self.weights[start + dropped] = 0
        origin = np.where(centering.masked | is_imputed, 0.0, centering.origin)
        return replace(centering, origin=origin)

    def _center_sparse_blocks(
        self, centering: Centering, variances: FloatArray
    ) -> tuple[list[WeightedBlock], Centering]:
        """Subtract each mean that is too large to be subtracted after the product."""
        origin, blocks = centering.origin.copy(), []
        columns = np.flatnonzero(origin**2 > 100 * variances)
        for start in sorted(self._sparse_batches):
            rows = self._sparse_batches.pop(start)
            if len(columns):
                added_bytes = 12 * (rows.nnz + rows.shape[0] * len(columns))
                self._reserve_bytes(
                    added_bytes - (0 if self._is_borrowed else _count_sparse_bytes(rows))
                )
                if not self._is_valid:
                    break
                rows = subtract_from_columns(rows, columns, origin[columns])
                rows.indices, rows.indptr = (
                    a.astype(np.int32) for a in (rows.indices, rows.indptr)
                )
            blocks.append(WeightedBlock(rows, self.weights[start : start + rows.shape[0]]))
        origin[columns] = 0
        return blocks, replace(centering, origin=origin)

    def _reserve_bytes(self, size: int) -> None:
        with self._lock:
            self._free_bytes -= size
        if self._free_bytes < 0:
            self._discard()

    def _discard(self) -> None:
        self._is_valid, self.dense, self._sparse_batches = False, None, {}


def is_sparse_job(job: Job) -> bool:
    return all(each.source.info.schema.density is not None for each in job.inputs)


def estimate_cache_bytes(job: Job) -> int:
    row_count = job.row_count or 0
    if _get_resident_rows(job) is not None:
        return 12 * row_count
    if not is_sparse_job(job):
        return row_count * (8 + job.features.count * _choose_dtype(job).itemsize)
    density = max(each.source.info.schema.density or 0 for each in job.inputs)
    return int(row_count * (12 + job.features.count * density * (4 + _choose_dtype(job).itemsize)))


def _choose_dtype(job: Job) -> np.dtype[Any]:
    dtypes = {each.source.info.schema.dtype for each in job.inputs}
    is_single = np.result_type(np.float32, *dtypes) == np.float32
    needs_double = job.settings.preprocess or job.settings.missing == "mean"
    return np.dtype(np.float32 if is_single and not needs_double else np.float64)


def _is_exact_in(values: Any, dtype: np.dtype[Any]) -> bool:
    if type(values) is not np.ndarray or not np.can_cast(values.dtype, dtype):
        return False
    is_wide_integer = values.dtype.kind in "iu" and values.itemsize == 8
    return not is_wide_integer or max(int(values.max()), -int(values.min())) <= 2**53


def _get_resident_rows(job: Job) -> Any:
    """The caller's own matrix, if the solver can use it without a copy, or else None."""
    source, settings = job.inputs[0].source, job.settings
    is_whole = job.inputs[0].columns is None and job.row_count == source.info.row_count
    if len(job.inputs) > 1 or not is_whole or settings.missing != "error" or settings.preprocess:
        return None
    if isinstance(source, SparseSource):
        rows = source.matrix
    elif isinstance(source, ArraySource) and not source.estimate_reader_bytes(None):
        rows = source.array
    else:
        return None
    has_same_shape = rows.shape == (job.row_count, job.features.count)
    return rows if has_same_shape and supports_thin_product(rows) else None


def _count_sparse_bytes(rows: Any) -> int:
    return int(rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes)
