"""Selecting the backend for the ``device`` option, or for an array."""

from functools import cache
from importlib.util import find_spec
from typing import get_protocol_members

from streampca.backends.base import Backend
from streampca.backends.cpu.backend import CPU_BACKEND
from streampca.backends.gpu.backend import DeviceBackend
from streampca.backends.gpu.libraries import CuPyBackend, TorchBackend
from streampca.batches.devices import DeviceArray, RowArray, get_array_library, is_on_device
from streampca.errors import StreamPCAError
from streampca.formatting import format_list

# In order of preference.
_GPU_BACKENDS: dict[str, type[TorchBackend | CuPyBackend]] = {
    "torch": TorchBackend,
    "cupy": CuPyBackend,
}


def get_array_backend(array: RowArray) -> Backend:
    """Return the backend of the device that holds ``array``."""
    return get_device_backend(array) if is_on_device(array) else CPU_BACKEND


def get_device_backend(array: DeviceArray) -> DeviceBackend:
    """Return the backend of a PyTorch or CuPy array."""
    return _GPU_BACKENDS[get_array_library(array) or ""].from_array(array)


def select_backend(device: object) -> Backend:
    """Resolve ``"cpu"``, ``"cuda"``, ``"cuda:N"``, a ``torch.device`` or a `Backend` instance.

    Raises `StreamPCAError` for any other value, and for a GPU that this process cannot access.
    """
    if not isinstance(device, str | type) and isinstance(device, Backend):
        return device
    name = str(device)
    if name == "cpu":
        return TorchBackend(name) if type(device).__module__ == "torch" else CPU_BACKEND
    kind, colon, index = name.partition(":")
    if kind != "cuda" or (colon and not index.isdigit()):
        missing = sorted(set(methods := get_protocol_members(Backend)) - set(dir(device)))
        detail = f" It lacks {format_list(missing)}." if 0 < len(missing) < len(methods) else ""
        raise StreamPCAError(
            f'device must be "cpu", "cuda", "cuda:N" or a Backend instance, not {device!r}.{detail}'
        )
    backend_class = _select_gpu_library(name, int(index or 0))
    return backend_class(f"cuda:{int(index) if index else backend_class.get_current_index()}")


@cache
def _select_gpu_library(name: str, index: int) -> type[DeviceBackend]:
    gpu_counts = {
        library: backend.count_gpus()
        for library, backend in _GPU_BACKENDS.items()
        if find_spec(library)
    }
    for library, gpu_count in gpu_counts.items():
        if index < gpu_count:
            return _GPU_BACKENDS[library]
    found = " and ".join(f"{library} finds {count} GPU(s)" for library, count in gpu_counts.items())
    raise StreamPCAError(
        f'device="{name}" is not available: {found or "neither PyTorch nor CuPy is installed"}.'
    )
