"""Choosing the number of workers and the block size that fit in the memory budget."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from streampca.execution.planning.budget import MemoryBudget, MemoryEstimate
from streampca.execution.planning.job import Job, JobInput
from streampca.formatting import format_bytes
from streampca.linalg.blocking import get_block_rows
from streampca.sources.capabilities import GraphBacked, estimate_reader_bytes, implements
from streampca.stats.statistic import PassCost

# All the Dask blocks of a partition are in memory when it starts, so their total size is limited.
MAX_GRAPH_PARTITION_BYTES = 2**24


class Workload(Protocol):
    """The part of a `PassTask` that the planner uses."""

    def estimate_bytes(self, job: Job, block_rows: int, /) -> MemoryEstimate: ...

    def estimate_cost(self, job: Job, /) -> PassCost: ...


@dataclass(frozen=True, eq=False, repr=False)
class WorkloadTask:
    """A base for a task whose estimates are needed before the task's own data exists."""

    workload: Workload

    def estimate_bytes(self, job: Job, block_rows: int, /) -> MemoryEstimate:
        return self.workload.estimate_bytes(job, block_rows)

    def estimate_cost(self, job: Job, /) -> PassCost:
        return self.workload.estimate_cost(job)


class Sizing(NamedTuple):
    """``job`` has batches of at most ``block_rows`` rows, where its sources allow that."""

    job: Job
    cost: PassCost
    worker_count: int
    block_rows: int
    memory: MemoryEstimate


def estimate_job_reader_bytes(job: Job) -> int:
    """The peak memory of reading any one input, with its weights and preprocessing."""

    def estimate_input_bytes(job_input: JobInput) -> int:
        source, info = job_input.source, job_input.source.info
        size = estimate_reader_bytes(source, job_input.columns)
        if job.graph_sources and implements(source, GraphBacked):
            size += 2 * MAX_GRAPH_PARTITION_BYTES
        if job_input.preprocessing:
            value_count = info.max_batch_rows * info.schema.column_count
            size += int(26 * value_count * (info.schema.density or 1))
        weights = (estimate_reader_bytes(w.source, w.columns) for w in job_input.weights)
        return size + max(weights, default=0)

    return max(map(estimate_input_bytes, job.inputs))


def choose_sizing(
    job: Job, workload: Workload, budget: MemoryBudget, max_workers: int, *, has_driver: bool = True
) -> Sizing:
    """Prefer more workers, and then larger blocks.

    Without ``has_driver``, the budget is that of a remote worker and excludes the driver's memory.
    """
    cost = workload.estimate_cost(job)
    preferred = cost.block_rows or get_block_rows(job.features.count)
    candidates = []
    for block_rows in preferred, max(1, preferred // 4), max(1, min(256, preferred // 16)):
        job = job.limit_batch_rows(block_rows)
        memory = workload.estimate_bytes(job, block_rows)
        if not has_driver:
            memory = replace(memory, driver=0, post_pass=0)
        minimal = replace(memory, max_partitions_per_worker=1)
        worker_count = budget.count_fitting_workers(minimal, max_workers)
        if memory.get_total(max(worker_count, 1)) > budget.target:
            memory = minimal
        candidates.append(Sizing(job, cost, worker_count, block_rows, memory))
        # With a large matrix, one worker with threaded BLAS outperforms several with short blocks.
        is_result_dominant = memory.result > memory.reader + memory.buffers / 2
        if worker_count == max_workers or (worker_count and is_result_dominant):
            break
    best = max(candidates, key=lambda sizing: (sizing.worker_count, sizing.block_rows))
    if not best.worker_count:
        raise budget.create_error(memory.get_total(1), _explain_memory(job, memory))
    return best


def _explain_memory(job: Job, memory: MemoryEstimate) -> str:
    total, feature_count = memory.get_total(1), job.features.count
    if 2 * memory.reader > total:
        largest = max(job.inputs, key=lambda each: estimate_reader_bytes(each.source, each.columns))
        info = largest.source.info
        return (
            f"Reading {info.label}, whose chunks have {info.chunks.max_size:,} rows, takes "
            f"{format_bytes(memory.reader)}. Increase memory=, select fewer columns, or store it "
            "in chunks of fewer rows."
        )
    if (matrix_bytes := 8 * feature_count**2) < total / 20:
        return "Increase memory=, or store the data in chunks of fewer rows."
    return (
        f"It has {feature_count:,} features, and one {feature_count:,} × {feature_count:,} matrix "
        f"takes {format_bytes(matrix_bytes)}. Increase memory= or select fewer columns."
    )
