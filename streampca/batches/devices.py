"""Recognizing PyTorch and CuPy arrays, and copying values between the host and their device."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.batches.dtypes import is_bfloat16
from streampca.errors import StreamPCAError, create_missing_extra_error

# A NumPy, PyTorch or CuPy array. The GPU libraries are optional, so their types cannot be named.
type DeviceArray = Any
# Rows in memory: a `DeviceArray`, or a SciPy CSR array.
type RowArray = Any

_ARRAY_TYPES = {"torch": "Tensor", "cupy": "ndarray"}


def get_array_library(data: object) -> str | None:
    """Return ``"torch"``, ``"cupy"`` or None, without importing either library."""
    if type(data) is not np.ndarray:
        for library, class_name in _ARRAY_TYPES.items():
            if isinstance(data, getattr(sys.modules.get(library), class_name, ())):
                return library
    return None


def is_on_device(data: object) -> bool:
    return type(data) is not np.ndarray and get_array_library(data) is not None


def is_asynchronous(array: DeviceArray) -> bool:
    """Whether reading a value of ``array`` makes the host wait for a device."""
    library = get_array_library(array)
    return library is not None and not (library == "torch" and array.is_cpu)


def get_namespace(array: RowArray) -> Any:
    """Return the array API namespace of ``array``."""
    library = get_array_library(array)
    return np if library is None else _import_namespace(library)


@cache
def _import_namespace(library: str) -> Any:
    if not find_spec("array_api_compat"):
        raise create_missing_extra_error("Processing PyTorch and CuPy arrays", "gpu")
    return import_module(f"array_api_compat.{library}")


def to_device_batch(array: DeviceArray, name: str) -> DeviceArray:
    """Validate the array's dtype, layout and device, and detach it from the autograd graph."""
    is_tensor = get_array_library(array) == "torch"
    if array.is_complex() if is_tensor else array.dtype.kind == "c":
        raise StreamPCAError(f"Complex data not supported: {name} has dtype {array.dtype}.")
    if not is_tensor:
        return array
    if array.is_mps or array.is_nested or array.layout != sys.modules["torch"].strided:
        raise StreamPCAError(
            f"{name} has layout={array.layout} and device={array.device}, but a dense tensor on a "
            "device that supports float64 is required. Pass one on the CPU or a CUDA device."
        )
    array = array.detach() if array.requires_grad else array
    # PyTorch supports few operations on float8 other than conversion.
    if array.itemsize == 1 and array.is_floating_point():
        return array.float()
    return array.resolve_neg() if array.is_neg() else array


def unwrap_loader_batch(batch: Any, name: str) -> Any:
    """Extract the tensor from a DataLoader's batch, which is a list of tensors and not of rows."""
    if not (
        type(batch) in (list, tuple) and batch and is_on_device(batch[0]) and batch[0].ndim > 1
    ):
        return batch
    if len(batch) > 1:
        raise StreamPCAError(
            f"{name} is a list of {len(batch)} tensors. Pass only the tensor of rows, as in "
            "(x for x, y in loader)."
        )
    return batch[0]


def get_host_dtype(array: DeviceArray) -> np.dtype[Any]:
    """Return the NumPy dtype for the array's values: float32 for bfloat16 and float8."""
    if get_array_library(array) != "torch":
        dtype: np.dtype[Any] = array.dtype
        return np.dtype(np.float32) if is_bfloat16(dtype) else dtype
    name = str(array.dtype).removeprefix("torch.")
    return np.dtype("float32" if name.startswith(("bfloat", "float8")) else name)


def to_host(array: DeviceArray) -> Array:
    """Return a NumPy array of `get_host_dtype`, once the current stream has computed ``array``."""
    if type(array) is np.ndarray:
        return array.astype(np.float32) if is_bfloat16(array.dtype) else array
    if (library := get_array_library(array)) == "torch":
        if array.is_meta:
            raise StreamPCAError("A tensor with device=meta has no values to read.")
        dtype = getattr(sys.modules["torch"], get_host_dtype(array).name)
        array = array.detach().to("cpu", dtype).numpy()
    return np.asarray(array.get() if library == "cupy" else array)


def synchronize(array: DeviceArray) -> None:
    """Wait for the current stream of the array's device, so that any stream may use the array."""
    if (library := get_array_library(array)) == "cupy":
        sys.modules["cupy"].cuda.get_current_stream(array.device.id).synchronize()
    elif library == "torch" and array.is_cuda:
        sys.modules["torch"].cuda.current_stream(array.device).synchronize()


def copy_to_device(values: Array | None, reference: RowArray) -> DeviceArray:
    """Return host ``values`` on the device of ``reference``, without waiting for that device."""
    if values is None or (library := get_array_library(reference)) is None:
        return values
    if library == "cupy":
        with reference.device:
            return sys.modules["cupy"].asarray(values)
    tensor = sys.modules["torch"].from_numpy(np.array(values, order="C"))
    # A copy from memory that is not pinned would wait for the stream.
    tensor = tensor.pin_memory() if reference.is_cuda else tensor
    return tensor.to(reference.device, non_blocking=True)


def copy_to_same_memory(values: DeviceArray, reference: DeviceArray) -> DeviceArray:
    """Return ``values`` on the host or on a device, whichever holds ``reference``."""
    if (library := get_array_library(values)) is None:
        return copy_to_device(values, reference)
    if library == get_array_library(reference) and values.device == reference.device:
        return values
    return copy_to_device(to_host(values), reference)
