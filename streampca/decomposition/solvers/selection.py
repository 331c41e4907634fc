"""Choosing a solver from the job's shape and the memory budget, before anything is read."""

import math
from dataclasses import replace
from typing import NamedTuple

from streampca.backends.cpu.backend import CPU_BACKEND
from streampca.codegen.targets import get_host_target
from streampca.decomposition.model import Decomposition
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.solvers.gram import choose_block_columns, estimate_gram_workloads
from streampca.decomposition.solvers.krylov import estimate_krylov_workload
from streampca.decomposition.solvers.row_cache import estimate_cache_bytes, is_sparse_job
from streampca.decomposition.solvers.scatter import solve_moments
from streampca.decomposition.solvers.wide import fit_wide
from streampca.errors import BudgetError, StreamPCAError
from streampca.execution.executors.selection import open_executor
from streampca.execution.executors.threads import ThreadExecutor
from streampca.execution.planning.budget import MemoryBudget
from streampca.execution.planning.devices import select_job_backend
from streampca.execution.planning.job import Job
from streampca.execution.planning.partitions import FLOPS_PER_SECOND, estimate_job_seconds
from streampca.execution.planning.sizing import Workload
from streampca.execution.tasks.accumulate import get_input_shape
from streampca.execution.tasks.moments import accumulate_job, create_scatter_task
from streampca.formatting import format_bytes
from streampca.linalg.blocking import MAX_NARROW_FEATURES
from streampca.linalg.lanczos import get_basis_size
from streampca.linalg.threads import limit_blas_threads
from streampca.options import Options

SOLVERS = ("scatter", "gram", "krylov")
# Up to this feature count the scatter matrix is cheap, and only it can be updated and merged.
_MAX_DEFAULT_SCATTER_FEATURES = 4096
# More than most spectra need, because a flat one needs several times as many.
_EXPECTED_KRYLOV_PASSES = 10
# The same for rows in memory, in addition to one step for each component.
_EXPECTED_LANCZOS_STEPS = 20
# Measured on one AVX2 core: the time of a Lanczos step for each stored value, and the rate of syrk.
_DENSE_STEP_SECONDS, _SPARSE_STEP_SECONDS, _FLOAT64_FLOPS_PER_SECOND = 6e-10, 3e-9, 4e10
# The time that the Gram solver takes to center a value twice, as a number of operations.
_GRAM_CENTERING_FLOPS = 200
# Fewer stored values are read again in less time than it takes to load a kernel.
_MIN_CACHED_VALUES = 2**17


class SolverChoice(NamedTuple):
    solver: str
    # The memory in which the first pass may keep the rows. If 0, each pass reads them again.
    cache_bytes: int


def validate_solver(solver: object) -> str:
    if solver not in ("auto", *SOLVERS):
        raise StreamPCAError(
            f'solver must be "auto", "scatter", "gram" or "krylov", not {solver!r}.'
        )
    return str(solver)


def fit_job(job: Job, options: Options, pca_options: PCAOptions, solver: str) -> Decomposition:
    """Unless `is_scatter_only`, the job's row count must be known."""
    if (choice := choose_solver(job, options, pca_options, solver)).solver != "scatter":
        return fit_wide(job, options, pca_options, *choice)
    moments = accumulate_job(job, options, pca_options.estimate_solver_bytes(job.features.count))
    # For so small a matrix, BLAS's threads would only spin and slow down the next job.
    is_narrow = job.features.count <= MAX_NARROW_FEATURES
    with limit_blas_threads(1) if is_narrow else ThreadExecutor(options).limit_driver_threads():
        return solve_moments(moments, pca_options, options.device)


def is_scatter_only(job: Job, solver: str) -> bool:
    """Whether the scatter solver is certain. Raises if ``solver`` cannot run this job."""
    obstacle = "cannot apply a window or half_life" if job.settings.is_order_dependent else None
    if job.stream:
        obstacle = "reads the data several times, but a stream of batches can be read only once"
    elif job.part:
        obstacle = "keeps no moments, so its parts could not be merged"
    if validate_solver(solver) == "auto":
        return job.features.count <= _MAX_DEFAULT_SCATTER_FEATURES or obstacle is not None
    if obstacle and solver != "scatter":
        raise StreamPCAError(f'solver="{solver}" {obstacle}. Pass solver="scatter".')
    return solver == "scatter"


def choose_solver(
    job: Job, options: Options, pca_options: PCAOptions, requested: str
) -> SolverChoice:
    if is_scatter_only(job, requested):
        return SolverChoice("scatter", 0)
    budget, costs, obstacles = MemoryBudget.from_option(options.memory), {}, []
    exceeds_memory = False
    for solver in SOLVERS if requested == "auto" else (requested,):
        try:
            workloads, seconds = _estimate_solver(job, pca_options, solver, budget)
        except StreamPCAError as error:
            obstacles.append(f'solver="{solver}": {str(error).rstrip(".")}')
            continue
        min_bytes = max(_estimate_min_bytes(job, workload) for workload in workloads)
        if min_bytes <= budget.limit:
            if cache_bytes := _get_cache_bytes(job, options, solver, workloads, budget):
                seconds = _estimate_cached_seconds(job, solver, pca_options.count, workloads[0])
            # A solver that would take most of the machine's memory must be much faster.
            costs[SolverChoice(solver, cache_bytes)] = seconds * (
                1 if min_bytes <= budget.target else 3
            )
        else:
            obstacles.append(f'solver="{solver}" needs {format_bytes(min_bytes)}')
            exceeds_memory = True
    if costs:
        return min(costs, key=costs.__getitem__)
    shape = f"{job.row_count:,} rows of {job.features.count:,} features"
    if not exceeds_memory:
        raise StreamPCAError(f"Cannot solve for {shape}. {'; '.join(obstacles)}.")
    raise BudgetError(
        f"The memory limit of {format_bytes(budget.limit)} ({budget.origin}) is too low for "
        f"{shape}: {'; '.join(obstacles)}. Increase memory=, or request fewer components or "
        "columns."
    )


def _get_cache_bytes(
    job: Job, options: Options, solver: str, workloads: list[Workload], budget: MemoryBudget
) -> int:
    """The memory that the solver leaves for the rows, or 0 if they are not to be kept."""
    if solver == "scatter" or (solver == "gram" and is_sparse_job(job)):
        return 0
    # A checkpoint saves the state between passes, which a run from memory does not make.
    if options.checkpoint is not None or _count_values(job) < _MIN_CACHED_VALUES:
        return 0
    if options.client is not None or select_job_backend(job, options.device) is not CPU_BACKEND:
        return 0
    if solver == "krylov" and get_host_target() is None:
        return 0
    with open_executor(job, replace(options, progress=False)) as executor:
        if not executor.shares_memory:
            return 0
        sizings = [executor.create_plan(job, each).partitioning.sizing for each in workloads]
    free_bytes = budget.target - max(each.memory.get_total(each.worker_count) for each in sizings)
    return free_bytes if estimate_cache_bytes(job) <= free_bytes else 0


def _count_values(job: Job) -> float:
    return (job.row_count or 0) * job.features.count * get_input_shape(job).density


def _estimate_cached_seconds(
    job: Job, solver: str, count: int | None, first_pass: Workload
) -> float:
    """A solver's approximate time on one core, if it reads the rows once."""
    row_count, value_count = job.row_count or 0, _count_values(job)
    seconds = estimate_job_seconds(job, first_pass.estimate_cost(job).flops_per_row)
    if solver == "gram":
        operations = value_count * (row_count + 4 * (count or row_count) + _GRAM_CENTERING_FLOPS)
        return (
            seconds
            + operations / _FLOAT64_FLOPS_PER_SECOND
            + _estimate_eigensolver_seconds(row_count, count)
        )
    assert count is not None
    value_seconds = _SPARSE_STEP_SECONDS if is_sparse_job(job) else _DENSE_STEP_SECONDS
    basis_values = job.features.count * get_basis_size(count)
    step_seconds = value_count * value_seconds + 2 * basis_values * _DENSE_STEP_SECONDS
    return seconds + (_EXPECTED_LANCZOS_STEPS + count) * step_seconds


def _estimate_min_bytes(job: Job, workload: Workload) -> int:
    """The memory of one worker with the smallest blocks that the planner tries."""
    block_rows = max(1, min(256, (workload.estimate_cost(job).block_rows or 4096) // 16))
    memory = workload.estimate_bytes(job, block_rows)
    return replace(memory, max_partitions_per_worker=1).get_total(1)


def _estimate_solver(
    job: Job, pca_options: PCAOptions, solver: str, budget: MemoryBudget
) -> tuple[list[Workload], float]:
    """A solver's passes, and its approximate time on one core."""
    row_count, feature_count, count = job.row_count or 0, job.features.count, pca_options.count

    def estimate_seconds(workload: Workload) -> float:
        return estimate_job_seconds(job, workload.estimate_cost(job).flops_per_row)

    if solver == "scatter":
        task = create_scatter_task(
            job, post_pass_bytes=pca_options.estimate_solver_bytes(feature_count)
        )
        return [task], estimate_seconds(task) + _estimate_eigensolver_seconds(feature_count, count)
    first_pass = create_scatter_task(job, diagonal=True)
    if solver == "gram":
        pass_count = 2 + math.ceil(feature_count / choose_block_columns(job, budget))
        seconds = pass_count * estimate_seconds(first_pass)
        seconds += row_count**2 * feature_count / FLOPS_PER_SECOND
        seconds += _estimate_eigensolver_seconds(row_count, count)
        return [first_pass, *estimate_gram_workloads(job, count, budget)], seconds
    if count is None:
        raise StreamPCAError(
            f"n_components={pca_options.n_components!r} must be a whole number, because this "
            "solver finds only that many."
        )
    step = estimate_krylov_workload(job, count, budget)
    seconds = estimate_seconds(first_pass) + _EXPECTED_KRYLOV_PASSES * estimate_seconds(step)
    return [first_pass, step], seconds


def _estimate_eigensolver_seconds(size: int, count: int | None) -> float:
    return size**2 * min(6 * size, 100 * (count or size) + 2000) / FLOPS_PER_SECOND
