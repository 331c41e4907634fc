"""What differs between PyTorch and CuPy: allocation, streams and copies."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from streampca.array_types import Array
from streampca.backends.gpu.backend import DeviceBackend
from streampca.batches.devices import DeviceArray

# Rows pass through pinned memory in pieces of this size, so that filling one overlaps sending one.
_STAGING_BYTES = 2**23


@dataclass(frozen=True)
class TorchBackend(DeviceBackend):
    """The `Backend` for the PyTorch device ``device_name``, such as ``"cuda:1"`` or ``"cpu"``."""

    library = "torch"

    @classmethod
    def from_array(cls, array: DeviceArray) -> Self:
        return cls(str(array.device))

    @staticmethod
    def count_gpus() -> int:
        try:
            import torch

            return int(torch.cuda.device_count())
        except ImportError, RuntimeError:
            return 0

    @staticmethod
    def get_current_index() -> int:
        import torch

        return int(torch.cuda.current_device())

    def bind_thread(self) -> None:
        import torch

        if self._is_cuda:
            torch.cuda.set_device(self.device_name)

    @property
    def _is_cuda(self) -> bool:
        return self.device_name.startswith("cuda")

    def allocate_zeros(self, shape: tuple[int, ...]) -> DeviceArray:
        import torch

        return torch.zeros(shape, dtype=torch.float64, device=self.device_name)

    def get_free_bytes(self) -> int | None:
        from torch import cuda

        if not self._is_cuda:
            return None
        name = self.device_name
        cached = cuda.memory_reserved(name) - cuda.memory_allocated(name)
        return int(cuda.mem_get_info(name)[0] + cached)

    def get_current_stream(self) -> Any:
        import torch

        return torch.cuda.current_stream(self._index) if self._is_cuda else None

    def has_ieee_float32(self) -> bool:
        import torch

        library = torch.backends.cuda if self._is_cuda else torch.backends.mkldnn
        return library.matmul.fp32_precision in ("ieee", "none")

    @contextmanager
    def activate(self, stream: Any = None) -> Iterator[None]:
        import torch

        with ExitStack() as stack:
            if self._is_cuda:
                stack.enter_context(torch.cuda.device(self.device_name))
                stack.enter_context(torch.cuda.stream(stream))
            # A tensor that is created in inference mode cannot be updated outside it.
            stack.enter_context(torch.inference_mode(False))
            kind = self.device_name.partition(":")[0]
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def _create_stream(self) -> Any:
        import torch

        return torch.cuda.Stream(self.device_name) if self._is_cuda else None

    def _order_streams(self, earlier: Any, later: Any) -> None:
        later.wait_stream(earlier)

    def _copy_from_host(self, rows: Array) -> DeviceArray:
        import torch

        dtype = getattr(torch, _get_device_dtype(rows).name)
        block = torch.empty(rows.shape, dtype=dtype, device=self.device_name)
        step = max(1, _STAGING_BYTES // max(1, rows[:1].nbytes))
        for start in range(0, len(rows), step):
            piece = rows[start : start + step]
            # PyTorch reuses pinned memory only once the copy from it has finished.
            staged = torch.empty(piece.shape, dtype=dtype, device="cpu", pin_memory=self._is_cuda)
            np.copyto(staged.numpy(), piece, casting="same_kind")
            block[start : start + step].copy_(staged, non_blocking=True)
        return block

    def _copy_from_device(self, rows: DeviceArray) -> DeviceArray:
        return rows.to(self.device_name)


@dataclass(frozen=True)
class CuPyBackend(DeviceBackend):
    """The `Backend` for CuPy on ``device_name``, such as ``"cuda:1"``."""

    library = "cupy"

    @classmethod
    def from_array(cls, array: DeviceArray) -> Self:
        return cls(f"cuda:{array.device.id}")

    @staticmethod
    def count_gpus() -> int:
        try:
            import cupy

            return int(cupy.cuda.runtime.getDeviceCount())
        except ImportError, RuntimeError:  # CuPy raises if there is no driver.
            return 0

    @staticmethod
    def get_current_index() -> int:
        import cupy

        return int(cupy.cuda.runtime.getDevice())

    def bind_thread(self) -> None:
        self._get_device().use()

    def _get_device(self) -> Any:
        import cupy

        return cupy.cuda.Device(self._index)

    def allocate_zeros(self, shape: tuple[int, ...]) -> DeviceArray:
        import cupy

        with self._get_device():
            return cupy.zeros(shape, cupy.float64)

    def get_free_bytes(self) -> int:
        import cupy

        with self._get_device() as device:
            return int(device.mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    def get_current_stream(self) -> Any:
        import cupy

        return cupy.cuda.get_current_stream(self._index)

    def has_ieee_float32(self) -> bool:
        return os.environ.get("CUPY_TF32", "0") == "0"

    @contextmanager
    def activate(self, stream: Any = None) -> Iterator[None]:
        with self._get_device(), self.get_current_stream() if stream is None else stream:
            yield

    def _create_stream(self) -> Any:
        import cupy

        with self._get_device():
            return cupy.cuda.Stream(non_blocking=True)

    def _order_streams(self, earlier: Any, later: Any) -> None:
        later.wait_event(earlier.record())

    def _copy_from_host(self, rows: Array) -> DeviceArray:
        import cupy

        # CuPy stages the rows in pinned memory itself.
        return cupy.asarray(rows, _get_device_dtype(rows))

    def _copy_from_device(self, rows: DeviceArray) -> DeviceArray:
        import cupy

        return cupy.asarray(rows)


def _get_device_dtype(rows: Array) -> np.dtype[Any]:
    """Devices support neither another byte order nor extended precision."""
    return rows.dtype.newbyteorder("=") if rows.itemsize <= 8 else np.dtype(np.float64)
