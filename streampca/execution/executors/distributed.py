"""Running a plan on dask.distributed."""

import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import distributed

from streampca.errors import StreamPCAError
from streampca.execution.executors.base import Plan, Rounds
from streampca.execution.executors.graph import build_round_graph, get_upstream_graph
from streampca.execution.planning.budget import MemoryBudget
from streampca.execution.planning.job import Job
from streampca.execution.planning.partitions import Partition, Partitioning, create_partitioning
from streampca.execution.planning.sizing import Workload, choose_sizing
from streampca.execution.progress import ProgressBar, ProgressTracker
from streampca.filesystem.location import strip_credentials
from streampca.formatting import format_list
from streampca.options import Options
from streampca.version import VERSION

# While one round is merged and fetched, the next is already running.
CONCURRENT_ROUNDS = 2
# Workers start to spill at 60% of their memory, and pause at 80%.
_TARGET_FRACTION, _LIMIT_FRACTION = 0.6, 0.8
# An adaptive cluster has no workers until it has tasks, so this many threads are assumed.
_ASSUMED_THREADS = 16


def connect_client(client: Any) -> AbstractContextManager[Any]:
    """``client`` is a `distributed.Client`, which stays open, or the address of a scheduler."""
    if isinstance(client, distributed.Client):
        return nullcontext(client)
    try:
        return distributed.Client(client, set_as_default=False, timeout=10)
    except (OSError, ValueError, TypeError) as error:
        address = strip_credentials(str(client))
        raise StreamPCAError(
            f"Cannot connect to a Dask scheduler at client={address!r}: {error}"
        ) from None


class ClusterExecutor:
    shares_memory = False

    def __init__(self, client: Any, options: Options, progress_bar: ProgressBar) -> None:
        self._client, self.options, self.progress_bar = client, options, progress_bar

    def create_plan(self, job: Job, workload: Workload) -> Plan:
        self._check_versions()
        workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        threads = [worker["nthreads"] for worker in workers] or [1] * _ASSUMED_THREADS
        memory = min((w["memory_limit"] for w in workers if w["memory_limit"]), default=0)
        return Plan(self, partition_for_cluster(job, workload, threads, memory, self.options))

    def limit_driver_threads(self) -> AbstractContextManager[None]:
        return nullcontext()

    def run_rounds[Output](
        self,
        partitioning: Partitioning,
        run: Callable[[Partition], Output],
        merge: Callable[[list[Output]], Output],
        tracker: ProgressTracker,
    ) -> Rounds[Output]:
        job, tasks_per_process = partitioning.sizing.job, partitioning.tasks_per_process
        upstream = get_upstream_graph(job)
        throttled = partial(_run_throttled, uuid.uuid4().hex, tasks_per_process, run)
        pending: deque[tuple[Sequence[Partition], Any]] = deque()

        def collect_round() -> tuple[Sequence[Partition], Output]:
            partitions, future = pending[0]
            try:
                output = future.result()
            except distributed.KilledWorker as error:
                raise StreamPCAError(
                    f"Several workers exited while reading the same rows of {job.label}, the last "
                    f"being {error.last_worker.address}. They may be out of memory: check their "
                    "logs, and reduce memory= or select fewer columns."
                ) from None
            pending.popleft()
            if job.row_count is not None:
                tracker.advance(sum(partition.row_count or 0 for partition in partitions))
            return partitions, output

        try:
            for partitions in partitioning.iterate_rounds():
                graph, key = build_round_graph(partitions, throttled, merge, upstream)
                pending.append((partitions, self._client.get(graph, key, sync=False)))
                if len(pending) == CONCURRENT_ROUNDS:
                    yield collect_round()
            while pending:
                yield collect_round()
        finally:
            if pending:
                with suppress(Exception):
                    self._client.cancel([future for _, future in pending])

    def _check_versions(self) -> None:
        # Defined here so that it is pickled by value, for processes that cannot import this module.
        def get_installed_version() -> str | None:
            import importlib

            try:
                return str(importlib.import_module("streampca").__version__)
            except ImportError:
                return None

        versions = self._client.run(get_installed_version, on_error="ignore")
        versions["the scheduler"] = self._client.run_on_scheduler(get_installed_version)
        if mismatched := {host: found for host, found in versions.items() if found != VERSION}:
            problems = {
                f"has streampca {found}" if found else "lacks streampca"
                for found in mismatched.values()
            }
            raise StreamPCAError(
                f"Part of the cluster {' or '.join(sorted(problems))}: "
                f"{format_list(list(mismatched), 3)}. Install streampca {VERSION} on every worker "
                "and on the scheduler."
            )


def partition_for_cluster(
    job: Job, workload: Workload, threads: list[int], worker_memory: int, options: Options
) -> Partitioning:
    """``threads`` has the thread count of each worker, and ``worker_memory`` the smallest limit."""
    budget = MemoryBudget.from_option(options.memory)
    if options.memory is None and worker_memory:
        target, limit = int(_TARGET_FRACTION * worker_memory), int(_LIMIT_FRACTION * worker_memory)
        budget = MemoryBudget(target, limit, "four fifths of the smallest worker's memory")
    sizing = choose_sizing(job, workload, budget, max(threads), has_driver=False)
    memory = workload.estimate_bytes(sizing.job, sizing.block_rows)
    driver_budget = MemoryBudget.from_option(None)
    if (driver_bytes := max(memory.post_pass, memory.driver)) > driver_budget.limit:
        raise driver_budget.create_error(
            driver_bytes, "That is on this machine, which merges and solves the result."
        )
    tasks_per_process = sizing.worker_count
    slot_count = sum(min(thread_count, tasks_per_process) for thread_count in threads)
    partitioning = create_partitioning(
        sizing._replace(worker_count=min(slot_count, options.workers or sys.maxsize)),
        partition_seconds=2.0,
        use_all_workers=True,
        has_checkpoint=options.checkpoint is not None,
        is_distributed=True,
    )
    return replace(partitioning, tasks_per_process=tasks_per_process)


@lru_cache(maxsize=64)
def _get_semaphore(pass_id: str, task_count: int) -> threading.Semaphore:
    return threading.Semaphore(task_count)


def _run_throttled[Output](
    pass_id: str, task_count: int, run: Callable[[Partition], Output], partition: Partition
) -> Output:
    """Keeps a worker process that has more threads than memory within its budget."""
    with _get_semaphore(pass_id, task_count):
        return run(partition)
