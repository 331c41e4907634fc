"""Finding the device of a job, and the number of tasks that fit in its memory."""

from streampca.backends.base import Backend
from streampca.backends.gpu.backend import DeviceBackend
from streampca.backends.selection import get_array_backend, select_backend
from streampca.batches.devices import DeviceArray
from streampca.errors import BudgetError
from streampca.execution.planning.budget import MemoryBudget
from streampca.execution.planning.job import Job
from streampca.execution.planning.sizing import Sizing
from streampca.formatting import format_bytes
from streampca.schema.row_set import RowSet

# The allocator's rounding and the libraries' workspaces take some of the free memory.
_TARGET_FRACTION = 0.7


def get_device_rows(job: Job) -> DeviceArray | None:
    """A row of the first input that is a PyTorch or CuPy array, if there is one."""
    for each in job.inputs if job.is_on_device else ():
        if each.source.info.is_on_device and each.rows:
            row = RowSet.from_bounds(each.rows.start, each.rows.start + 1)
            return next(each.source.read_batches(row, None)).values
    return None


def select_job_backend(job: Job, device: object) -> Backend:
    """The backend of the ``device`` option, or else that of the job's arrays."""
    return get_array_backend(get_device_rows(job)) if device is None else select_backend(device)


def fit_device_memory(sizing: Sizing, backend: Backend) -> Sizing:
    """Reduce the worker count to what the device can hold, or raise `BudgetError`."""
    estimate = sizing.memory.device
    if estimate is None or not isinstance(backend, DeviceBackend):
        return sizing
    if (free_bytes := backend.get_free_bytes()) is None:
        return sizing
    budget = MemoryBudget(int(_TARGET_FRACTION * free_bytes), free_bytes, backend.device_name)
    if not (worker_count := budget.count_fitting_workers(estimate, sizing.worker_count)):
        raise BudgetError(
            f"This job needs {format_bytes(estimate.get_total(1))} on {backend.device_name}, but "
            f"{format_bytes(free_bytes)} is free. It has {sizing.job.features.count:,} features. "
            'Free some device memory, select fewer columns, or pass device="cpu".'
        )
    return sizing._replace(worker_count=worker_count)
