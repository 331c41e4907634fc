"""Refusing a scatter matrix that cannot fit on its device."""

from streampca.backends.base import Backend
from streampca.backends.gpu.backend import DeviceBackend, estimate_kernel_bytes
from streampca.errors import BudgetError
from streampca.formatting import format_bytes

# Asking the driver takes longer than a small batch does, and such a matrix takes at most 8 MB.
_MAX_UNCHECKED_FEATURES = 1024


def check_device_memory(backend: Backend | None, feature_count: int) -> None:
    """Raise `BudgetError` unless a total, and one block's matrix and tiles, fit on the device."""
    if feature_count <= _MAX_UNCHECKED_FEATURES or not isinstance(backend, DeviceBackend):
        return
    matrix_bytes = 8 * feature_count**2
    required = 2 * matrix_bytes + estimate_kernel_bytes(feature_count, feature_count)
    if (free_bytes := backend.get_free_bytes()) is not None and required > free_bytes:
        raise BudgetError(
            f"Accumulating n_features={feature_count} needs {format_bytes(required)} on "
            f"{backend.device_name}, but {format_bytes(free_bytes)} is free. One matrix takes "
            f"{format_bytes(matrix_bytes)}. Free some device memory, or accumulate on the CPU."
        )
