"""The `Executor` protocol, and the plan that it makes."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from streampca.execution.planning.job import Job
from streampca.execution.planning.partitions import Partition, Partitioning
from streampca.execution.planning.sizing import Workload
from streampca.execution.progress import ProgressBar, ProgressTracker
from streampca.options import Options

# The partitions of each round with their merged output, in row order.
type Rounds[Output] = Generator[tuple[Sequence[Partition], Output]]


class Executor(Protocol):
    options: Options
    progress_bar: ProgressBar
    # Whether tasks run in this process, and so can write into its arrays.
    shares_memory: bool

    def create_plan(self, job: Job, workload: Workload) -> Plan:
        """Size and partition the job, or raise `BudgetError` if it cannot fit."""

    def run_rounds[Output](
        self,
        partitioning: Partitioning,
        run: Callable[[Partition], Output],
        merge: Callable[[list[Output]], Output],
        tracker: ProgressTracker,
    ) -> Rounds[Output]: ...

    def limit_driver_threads(self) -> AbstractContextManager[None]:
        """Apply the ``workers`` option to BLAS calls on the calling thread."""


@dataclass(frozen=True)
class Plan:
    """How a job is partitioned and where it runs. It can be used for several passes."""

    executor: Executor
    partitioning: Partitioning

    @property
    def job(self) -> Job:
        return self.partitioning.sizing.job
