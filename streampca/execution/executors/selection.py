"""Choosing between local threads and a cluster."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from types import ModuleType
from typing import Any

from streampca.errors import create_missing_extra_error
from streampca.execution.executors.base import Executor
from streampca.execution.executors.threads import ThreadExecutor
from streampca.execution.planning.job import Job
from streampca.execution.progress import ProgressBar
from streampca.linalg.buffers import release_idle_buffers
from streampca.options import Options
from streampca.sources.base import Source
from streampca.sources.capabilities import GraphBacked, Sliceable, implements


@contextmanager
def open_executor(
    job: Job, options: Options, *, is_sequential: bool = False, is_single_pass: bool = True
) -> Iterator[Executor]:
    """Use the ``client`` option, or else the default client if its workers can read the data."""
    client, scheduler = options.client, None
    if job.stream or is_sequential:
        client = None
    elif client is None and all(_is_readable_on_workers(source, job) for source in job.sources):
        client, scheduler = _find_configured_scheduler(job)
    with closing(ProgressBar(job.row_count if is_single_pass else None, options.progress)) as bar:
        if client is None:
            try:
                yield ThreadExecutor(options, bar, scheduler, is_sequential)
            finally:
                release_idle_buffers()
            return
        try:
            from streampca.execution.executors.distributed import ClusterExecutor, connect_client
        except ImportError:
            raise create_missing_extra_error("Running on a cluster", "cluster") from None
        with connect_client(client) as connected:
            yield ClusterExecutor(connected, options, bar)


def _is_readable_on_workers(source: Source, job: Job) -> bool:
    if source.info.is_portable or implements(source, GraphBacked):
        return True
    # A graph with futures or a P2P shuffle runs only on its cluster, so its weights are sent there.
    return bool(job.graph_sources) and implements(source, Sliceable)


def _find_configured_scheduler(job: Job) -> tuple[Any, Any]:
    """The default client, or else the scheduler that the user has set for Dask collections."""
    dask, distributed = sys.modules.get("dask"), sys.modules.get("distributed")
    # Asking Dask for its scheduler would import distributed, which takes a second.
    if not (distributed or (dask and dask.config.get("scheduler", None))):
        return None, None
    from dask.base import get_scheduler
    from dask.threaded import get

    # A task that waits for other tasks can deadlock its cluster, so it does the work itself.
    if distributed and _is_inside_task(distributed):
        return None, None
    scheduler = get_scheduler()
    # A default client makes its bound `get` method the scheduler.
    client = getattr(scheduler, "__self__", None)
    if distributed and isinstance(client, distributed.Client):
        return client, None
    return None, scheduler if job.graph_sources and scheduler is not get else None


def _is_inside_task(distributed: ModuleType) -> bool:
    try:
        distributed.get_worker()
    except ValueError:
        return False
    return True
