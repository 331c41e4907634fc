"""The solver for many rows and many columns: block Krylov on ZᵀZ, with one pass for each step."""

from collections.abc import Generator
from dataclasses import replace
from functools import reduce
from operator import or_

import numpy as np

from streampca.array_types import FloatArray, IndexArray
from streampca.decomposition.solvers.cached_products import CachedProducts
from streampca.decomposition.solvers.products import ProductTask, ProductWorkload, RowScaling
from streampca.decomposition.solvers.row_cache import CachedRows
from streampca.errors import StreamPCAError
from streampca.execution.executors.base import Executor, Plan
from streampca.execution.planning.budget import MemoryBudget
from streampca.execution.planning.job import Job
from streampca.execution.planning.partitions import estimate_job_seconds
from streampca.execution.planning.selection import split_rows
from streampca.linalg.cholesky import get_rounding_level
from streampca.linalg.eigen import Eigenpairs
from streampca.linalg.krylov import BlockKrylov
from streampca.linalg.threads import ThreadTeam

_TOLERANCE = 1e-6
_MAX_PASSES = 300
# The time of a pass on one core, from which a warm start on a sample saves time.
_MIN_SAMPLING_SECONDS = 1.0
_MAX_BASIS_BYTES = 3 * 2**28


class KrylovSolver(BlockKrylov):
    """Works on the columns whose ``squares``, the diagonal of ZᵀZ, are positive."""

    def __init__(
        self,
        job: Job,
        executor: Executor,
        scaling: RowScaling,
        squares: FloatArray,
        count: int,
        budget: MemoryBudget,
        team: ThreadTeam,
        cached: CachedRows | None,
    ) -> None:
        self._scaling, self._columns = scaling, np.flatnonzero(squares > 0)
        self._workload = estimate_krylov_workload(job, count, budget)
        self._plan = executor.create_plan(job, self._workload)
        # The matrix is divided by this, so that squared residuals cannot overflow.
        self._scale = float(squares.max())
        shape = _choose_basis_shape(len(squares), count, budget)
        level = get_rounding_level(len(squares), False)
        self._cached = CachedProducts(cached, squares, team) if cached else None
        with team:
            start = self._cached.find_start_vectors(count, _TOLERANCE) if self._cached else None
            diagonal = squares[self._columns] / self._scale
            super().__init__(diagonal, count, *shape, _TOLERANCE, level, team, start)

    def apply_step(self, products: FloatArray) -> None:
        with self._team:
            super().apply_step(products)

    def iterate_steps(self) -> Generator[FloatArray]:
        if not (self.step_count or self._cached) and (sample := _sample_rows(self._plan)):
            sample_plan = self._plan.executor.create_plan(sample, self._workload)
            self.warm_start(lambda: self._multiply_panel(sample_plan))
        while not self.is_converged:
            if self.step_count >= _MAX_PASSES:
                raise StreamPCAError(
                    f'solver="krylov" has not converged after {self.step_count} passes: a residual '
                    f"is still {self.max_residual:.1e} of its eigenvalue. Increase n_components, "
                    'which enlarges its block, or pass solver="scatter" or solver="gram".'
                )
            yield self._multiply_panel(self._plan)

    def find_eigenpairs(self, columns: IndexArray, count: int) -> Eigenpairs:
        if not self.is_reliable:
            raise StreamPCAError(
                'solver="krylov" cannot distinguish the smaller components from the rounding error '
                'of the largest columns. Standardize, or pass solver="scatter" or solver="gram".'
            )
        return self.values * self._scale, self.vectors

    def _multiply_panel(self, plan: Plan) -> FloatArray:
        if self._cached:
            with self._team:
                return self._cached.multiply_panel(self.panel)
        operand = np.zeros((len(self._scaling.factors), len(self.panel)))
        operand[self._columns] = self.panel.T
        operand *= self._scaling.factors[:, np.newaxis]
        task = ProductTask(self._workload, self._scaling, operand, applies_z_first=True)
        return task.compute_product(plan)[self._columns].T / self._scale


def estimate_krylov_workload(job: Job, count: int, budget: MemoryBudget) -> ProductWorkload:
    block_size, block_count = _choose_basis_shape(job.features.count, count, budget)
    panel_bytes = 8 * job.features.count * block_size
    return ProductWorkload(block_size, BlockKrylov.count_stored_panels(block_count) * panel_bytes)


def _choose_basis_shape(feature_count: int, count: int, budget: MemoryBudget) -> tuple[int, int]:
    """The vectors in a block, and the blocks in the basis. Each saves passes and costs memory."""
    max_vectors = min(_MAX_BASIS_BYTES, budget.target // 3) // (8 * feature_count)
    preferred = 8 * ((count + max(22, count // 2) + 7) // 8)
    affordable = max(count + 6, max_vectors // BlockKrylov.count_stored_panels(3))
    block_size = min(feature_count, preferred, affordable)
    return block_size, min(max((max_vectors // block_size - 5) // 2, 3), 12)


def _sample_rows(plan: Plan) -> Job | None:
    """An evenly spread eighth of the rows, whose product saves about one pass."""
    job = plan.job
    seconds = estimate_job_seconds(job, plan.partitioning.sizing.cost.flops_per_row)
    if seconds < _MIN_SAMPLING_SECONDS or job.graph_sources:
        return None
    infos, rows = [each.source.info for each in job.inputs], [each.rows for each in job.inputs]
    parts = (split_rows(infos, rows, (index, 48)) for index in range(4, 48, 8))
    inputs = [
        replace(job_input, rows=reduce(or_, sampled))
        for job_input, *sampled in zip(job.inputs, *parts, strict=True)
    ]
    return replace(job, inputs=inputs) if any(each.rows for each in inputs) else None
