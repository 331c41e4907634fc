"""The solver for far fewer rows than columns: the eigenvectors of ZZᵀ give those of ZᵀZ.

ZZᵀ is summed over blocks of columns. Each block is held whole, and is centered before it is
multiplied. A store that is chunked by rows is read once for each block.
"""

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array, FloatArray, IndexArray
from streampca.decomposition.solvers.gram_tasks import (
    PANEL_COLUMNS,
    BlockWorkload,
    ColumnBlocks,
    ColumnPartitioning,
    DtypeMismatchError,
    GramTask,
    LoadBlockTask,
    RowWeightsTask,
    select_column_block,
)
from streampca.decomposition.solvers.products import (
    IndexedRows,
    ProductTask,
    ProductWorkload,
    RowScaling,
    check_finite,
)
from streampca.decomposition.solvers.row_cache import CachedRows
from streampca.errors import StreamPCAError
from streampca.execution.executors.base import Executor, Plan
from streampca.execution.passes import run_pass
from streampca.execution.planning.budget import MemoryBudget, MemoryEstimate
from streampca.execution.planning.job import Job
from streampca.execution.planning.sizing import estimate_job_reader_bytes
from streampca.linalg.blocking import MAX_SUM_ROWS
from streampca.linalg.eigen import Eigenpairs, estimate_eigensolver_bytes, find_leading_eigenpairs
from streampca.linalg.factored_eigen import complete_orthonormal_basis
from streampca.linalg.interruptible import call_interruptibly
from streampca.linalg.krylov import MIN_RELIABLE_RATIO
from streampca.linalg.threads import ThreadTeam, limit_lapack_threads

_MAX_BLOCK_BYTES = 800_000_000


class GramStep(NamedTuple):
    """The term of ZZᵀ from the features between the previous step's ``stop`` and this one's."""

    stop: int
    gram: FloatArray


class GramSolver:
    """Pass each of `iterate_steps` to `apply_step`, and then call `find_eigenpairs`.

    ZZᵀ resolves eigenvalues only to 1e-16 of its largest. If smaller ones are requested, the
    eigenvectors found so far are projected out of the data, and ZZᵀ is formed again.
    """

    def __init__(
        self,
        job: Job,
        executor: Executor,
        scaling: RowScaling,
        count: int,
        budget: MemoryBudget,
        has_unit_weights: bool,
        team: ThreadTeam,
        cached: CachedRows | None,
    ) -> None:
        """``count`` is at most the rank. ``has_unit_weights``: no row is weighted or dropped."""
        self._job, self._executor, self._scaling, self._count = job, executor, scaling, count
        self._budget, self._has_unit_weights = budget, has_unit_weights
        self._team, self._cached = team, cached
        # The eigenvalues of ZZᵀ that this process has found. A checkpoint does not store them.
        self._gram_values: list[float] = []
        self._block_columns = choose_block_columns(job, budget)
        self._loading, self._projecting = estimate_gram_workloads(job, max(count, 1), budget)
        row_count = job.row_count or 0
        self._gram, self._eigenvectors = np.zeros((row_count, row_count)), np.empty((0, row_count))
        self._next_feature, self._is_finished, self.step_count = 0, count == 0, 0

    def serialize_state(self) -> dict[str, Array]:
        position = np.array([self._next_feature, self._is_finished, self.step_count])
        return {"gram": self._gram, "known": self._eigenvectors, "place": position}

    def restore_state(self, saved: Mapping[str, Array]) -> None:
        self._gram, self._eigenvectors = saved["gram"], saved["known"]
        self._next_feature, self._is_finished, self.step_count = saved["place"].tolist()

    def iterate_steps(self) -> Generator[GramStep]:
        if self._cached:
            yield from self._multiply_cached(self._cached)
            return
        job, sqrt_weights = self._job, self._read_sqrt_weights()
        dtype: np.dtype[Any] | None = _get_stored_dtype(job)
        is_portable = all(source.info.is_portable for source in job.sources)
        is_remote = is_portable and not self._executor.shares_memory
        while not self._is_finished:
            blocks = ColumnBlocks(
                self._scaling,
                sqrt_weights,
                self._eigenvectors,
                self._block_columns,
                dtype,
                reads_whole_rows=bool(job.settings.preprocess),
            )
            try:
                yield from (self._multiply_on_workers if is_remote else self._multiply_here)(blocks)
            except DtypeMismatchError:
                dtype, self._block_columns = None, choose_block_columns(job, self._budget, 8)

    def apply_step(self, step: GramStep) -> None:
        check_finite(step.gram, self._job)
        self._gram += step.gram
        self.step_count += math.ceil((step.stop - self._next_feature) / self._block_columns)
        self._next_feature = step.stop
        if step.stop == self._job.features.count:
            remaining = self._count - len(self._eigenvectors)
            values, vectors = find_leading_eigenpairs(self._gram, remaining, len(self._gram), False)
            reliable = vectors[(values > 0) & (values >= MIN_RELIABLE_RATIO * values[0])]
            self._gram_values += values[: len(reliable)].tolist()
            basis = np.concatenate([self._eigenvectors, reliable])
            with limit_lapack_threads(len(basis)):
                self._eigenvectors = np.linalg.qr(basis.T)[0].T.copy()
            self._is_finished = len(reliable) in (0, remaining)
            self._gram[...], self._next_feature = 0, 0

    def find_eigenpairs(self, columns: IndexArray, count: int) -> Eigenpairs:
        values, vectors = np.zeros(count), np.empty((len(columns), 0))
        if rank := len(self._eigenvectors):
            self.step_count += 1
            operand = np.ascontiguousarray(self._eigenvectors.T)
            task = ProductTask(self._projecting, self._scaling, operand, applies_z_first=False)
            if self._cached:
                product = self._project_cached(self._cached, task)[columns]
            else:
                product = task.compute_product(self._executor.create_plan(self._job, task))[columns]
            values[:rank], vectors = call_interruptibly(lambda: _orthonormalize(product), 10 * rank)
            self._check_row_order(values[:rank])
        return values, complete_orthonormal_basis(vectors, count).T

    def _check_row_order(self, values: FloatArray) -> None:
        """ZᵀZ has the eigenvalues of ZZᵀ only if every pass read the same row at each index."""
        expected = np.sort(self._gram_values)[::-1]
        if len(expected) == len(values) and np.abs(values - expected).max() > 1e-8 * expected[0]:
            raise StreamPCAError(
                f"The rows of {self._job.label} changed, or changed order, between the passes of "
                'solver="gram". Call persist() on a Dask collection first, or pass solver="krylov".'
            )

    def _read_sqrt_weights(self) -> FloatArray:
        sqrt_weights = np.full(len(self._gram), float(self._has_unit_weights))
        if not (self._has_unit_weights or self._is_finished):
            self.step_count += 1
            task = RowWeightsTask(self._loading, self._scaling)
            for rows in run_pass(self._executor.create_plan(self._job, task), task).result or ():
                sqrt_weights[rows.row_indices] = rows.sqrt_weights
        return sqrt_weights

    def _multiply_cached(self, cached: CachedRows) -> Iterator[GramStep]:
        """Each thread multiplies its own range of columns."""
        ((rows, weights),), team = cached.blocks, self._team
        # A thread holds its own N × N matrix, and two copies of a panel.
        thread_bytes = 8 * len(rows) * (len(rows) + 2 * PANEL_COLUMNS)
        ranges = team.split_range(rows.shape[1], 1 + cached.spare_bytes // thread_bytes)
        while not self._is_finished:
            blocks = ColumnBlocks(
                self._scaling,
                np.sqrt(weights),
                self._eigenvectors,
                rows.shape[1],
                rows.dtype,
                False,
            )

            def multiply_range(columns: slice, blocks: ColumnBlocks = blocks) -> FloatArray:
                return blocks.compute_gram(columns.start, rows[:, columns], team.check_cancelled)

            with team if len(ranges) > 1 else self._executor.limit_driver_threads():
                gram = reduce(iadd, team.map_items(multiply_range, ranges))
            yield GramStep(rows.shape[1], gram)

    def _project_cached(self, cached: CachedRows, task: ProductTask) -> FloatArray:
        ((rows, weights),), team = cached.blocks, self._team
        batch = IndexedRows(np.arange(len(rows)), rows, np.sqrt(weights))

        def project_range(columns: slice) -> FloatArray:
            part = replace(task, scaling=task.scaling.take(columns))
            batches = iter([batch._replace(values=rows[:, columns])])
            return part.finish_product(part.sum_products(batches, team.check_cancelled))

        with team:
            ranges = team.split_range(rows.shape[1], rows.shape[1] // PANEL_COLUMNS)
            return np.concatenate(team.map_items(project_range, ranges))

    def _multiply_here(self, blocks: ColumnBlocks) -> Iterator[GramStep]:
        """Tasks load each block in parallel, and this thread multiplies it."""
        executor, feature_count = self._executor, self._job.features.count
        buffer = blocks.allocate_block(self._next_feature, len(self._gram))

        def copy_rows(fragments: list[tuple[int, Array]]) -> None:
            for first_row, rows in fragments:
                buffer[first_row : first_row + len(rows), : rows.shape[1]] = rows

        for start in range(self._next_feature, feature_count, blocks.block_columns):
            stop = min(start + blocks.block_columns, feature_count)
            block = buffer[:, : stop - start]
            task = LoadBlockTask(
                self._loading, blocks, start, block if executor.shares_memory else None
            )
            plan = executor.create_plan(select_column_block(self._job, start, stop), task)
            run_pass(plan, task, consume=copy_rows)
            with executor.limit_driver_threads():
                gram = blocks.compute_gram(start, block)
            yield GramStep(stop, gram)

    def _multiply_on_workers(self, blocks: ColumnBlocks) -> Iterator[GramStep]:
        """Each task loads and multiplies its own block. A step is one round of them."""
        local, feature_count = self._loading.memory, self._job.features.count
        memory = MemoryEstimate(local.reader, local.buffers + local.driver, self._gram.nbytes, 0)
        workload = replace(self._loading, memory=memory)
        partitioning = self._executor.create_plan(self._job, workload).partitioning
        columns_per_worker = math.ceil(feature_count / partitioning.sizing.worker_count)
        block_columns = min(blocks.block_columns, max(MAX_SUM_ROWS, columns_per_worker))
        task = GramTask(workload, replace(blocks, block_columns=block_columns))
        round_columns = block_columns * partitioning.partitions_per_round
        for start in range(self._next_feature, feature_count, round_columns):
            stop = min(start + round_columns, feature_count)
            by_column = ColumnPartitioning(
                **vars(partitioning), starts=range(start, stop, block_columns)
            )
            gram = run_pass(Plan(self._executor, by_column), task).result
            assert gram is not None
            yield GramStep(stop, gram)


def choose_block_columns(job: Job, budget: MemoryBudget, itemsize: int | None = None) -> int:
    """The column count of equal blocks that fit. ``itemsize`` defaults to the stored one."""
    column_bytes = max(1, job.row_count or 0) * (itemsize or _get_stored_dtype(job).itemsize)
    max_columns = max(MAX_SUM_ROWS, min(_MAX_BLOCK_BYTES, budget.target // 3) // column_bytes)
    return math.ceil(job.features.count / math.ceil(job.features.count / max_columns))


def estimate_gram_workloads(
    job: Job, count: int | None, budget: MemoryBudget
) -> tuple[BlockWorkload, ProductWorkload]:
    """The pass that loads a column block, and the one that turns eigenvectors into components."""
    row_count, feature_count = job.row_count or 0, job.features.count
    block_columns, vector_count = (
        choose_block_columns(job, budget),
        min(count or row_count, feature_count),
    )
    row_bytes = block_columns * _get_stored_dtype(job).itemsize + 16 * min(
        block_columns, PANEL_COLUMNS
    )
    reader = estimate_job_reader_bytes(select_column_block(job, 0, block_columns))
    post_pass = max(
        estimate_eigensolver_bytes(row_count, count and min(count, row_count)),
        4 * 8 * feature_count * vector_count,
    )
    driver = row_count * row_bytes + 16 * row_count**2
    projecting = ProductWorkload(vector_count, 8 * row_count * (row_count + vector_count))
    memory = MemoryEstimate(reader, reader // 2, 0, driver, post_pass)
    return BlockWorkload(memory, projecting.estimate_cost(job).block_rows), projecting


def _get_stored_dtype(job: Job) -> np.dtype[Any]:
    return np.result_type(
        *{np.dtype("f8") if i.preprocessing else i.source.info.schema.dtype for i in job.inputs}
    )


def _orthonormalize(columns: FloatArray) -> Eigenpairs:
    """The squared norms and the directions of columns that are orthogonal up to rounding.

    QR removes from each short column the rounding error that it inherited from the long ones.
    """
    from scipy.linalg import qr

    vectors, triangle = qr(columns, mode="economic", overwrite_a=True, check_finite=False)
    squares = triangle.diagonal() ** 2
    order = np.argsort(-squares, kind="stable")
    return squares[order], vectors[:, order]
