"""Running a plan on this machine's threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from streampca.backends.gpu.backend import DeviceBackend
from streampca.execution.executors.base import Plan, Rounds
from streampca.execution.planning.budget import MemoryBudget
from streampca.execution.planning.devices import fit_device_memory, select_job_backend
from streampca.execution.planning.job import Job
from streampca.execution.planning.partitions import Partition, Partitioning, create_partitioning
from streampca.execution.planning.sizing import Workload, choose_sizing
from streampca.execution.progress import ProgressBar, ProgressTracker
from streampca.filesystem.prefetch import map_prefetched
from streampca.linalg.threads import limit_blas_threads
from streampca.machine import get_usable_cores
from streampca.options import Options

# The planner estimates the time of one core, which a device takes about a second to match.
_DEVICE_PARTITION_SECONDS = 1000.0

_get_cached_cores = cache(get_usable_cores)


@dataclass
class ThreadExecutor:
    options: Options
    progress_bar: ProgressBar = field(default_factory=ProgressBar)
    # A Dask `get` function that the user has configured, to use instead of our threads.
    scheduler: Any = None
    # Run the partitions one at a time, in order, on the calling thread.
    is_sequential: bool = False

    def __post_init__(self) -> None:
        self.shares_memory = self.scheduler is None
        self._core_count = self.options.workers or _get_cached_cores()

    def create_plan(self, job: Job, workload: Workload) -> Plan:
        options = self.options
        backend = select_job_backend(job, options.device)
        max_workers = (
            1 if job.stream or self.is_sequential or job.is_on_device else self._core_count
        )
        sizing = choose_sizing(job, workload, MemoryBudget.from_option(options.memory), max_workers)
        partitioning = create_partitioning(
            fit_device_memory(sizing, backend),
            partition_seconds=_DEVICE_PARTITION_SECONDS if job.is_on_device else 0.7,
            use_all_workers=options.workers is not None,
            has_checkpoint=options.checkpoint is not None,
        )
        return Plan(self, partitioning)

    def run_rounds[Output](
        self,
        partitioning: Partitioning,
        run: Callable[[Partition], Output],
        merge: Callable[[list[Output]], Output],
        tracker: ProgressTracker,
    ) -> Rounds[Output]:
        job, _, worker_count, _, memory = partitioning.sizing
        is_parallel = partitioning.partition_count > 1 and not job.is_on_device
        needs_graph = job.graph_sources or is_parallel
        if job.stream or self.is_sequential or not needs_graph:
            with self.limit_driver_threads():
                for partition in partitioning.iterate_partitions():
                    yield [partition], run(partition)
            return

        from dask.threaded import get

        from streampca.execution.executors.graph import build_round_graph, get_upstream_graph

        upstream = get_upstream_graph(job)
        # In a new thread, device="cuda" would otherwise mean the first GPU, not the caller's.
        backend = select_job_backend(job, self.options.device)
        initializer = backend.bind_thread if isinstance(backend, DeviceBackend) else None
        pool = ThreadPoolExecutor(worker_count, "streampca", initializer)
        # Dask's global callbacks, such as its progress bar, cannot serve two graphs at once.
        compute = self.scheduler or partial(get, pool=pool, callbacks=None if upstream else ())

        def run_round(partitions: Sequence[Partition]) -> tuple[Sequence[Partition], Output]:
            return partitions, compute(*build_round_graph(partitions, run, merge, upstream))

        rounds = partitioning.iterate_rounds()
        first_round = list(islice(rounds, 1))
        # Cores without a partition go to the kernels.
        busy_cores = min([worker_count, *map(len, first_round)])
        depth = 1 if upstream else memory.concurrent_rounds
        try:
            with (
                limit_blas_threads(self._core_count // busy_cores),
                closing(map_prefetched(run_round, chain(first_round, rounds), depth)) as outputs,
            ):
                yield from outputs
        finally:
            tracker.cancel()
            # Tasks that write files must have ended before the caller cleans up after them.
            _shut_down_pool(pool, timeout_seconds=1.0)

    def limit_driver_threads(self) -> AbstractContextManager[None]:
        workers = self.options.workers
        return nullcontext() if workers is None else limit_blas_threads(workers)


def _shut_down_pool(pool: ThreadPoolExecutor, timeout_seconds: float) -> None:
    """Wait for running tasks, but not indefinitely for one that is blocked in a read."""
    shutdown = threading.Thread(target=pool.shutdown, kwargs={"cancel_futures": True}, daemon=True)
    shutdown.start()
    shutdown.join(timeout_seconds)
