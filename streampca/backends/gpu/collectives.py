"""Exchanging objects and matrices between the ranks of a ``torch.distributed`` group."""

import sys
from contextlib import nullcontext
from typing import Any

from streampca.batches.devices import (
    DeviceArray,
    copy_to_same_memory,
    get_array_library,
    synchronize,
)
from streampca.errors import StreamPCAError


class RankGroup:
    """A process group. Under NCCL, data travels on the device of ``example`` if that is a GPU."""

    def __init__(self, group: Any, example: DeviceArray) -> None:
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            raise StreamPCAError(
                "all_reduce needs a process group. Call torch.distributed.init_process_group first."
            )
        self._torch, self._distributed, self._group = sys.modules["torch"], distributed, group
        self.rank: int = distributed.get_rank(group)
        if self.rank < 0:
            raise StreamPCAError(
                f"Rank {distributed.get_rank()} is not in group, so it must not call all_reduce."
            )
        self._device = self._torch.device("cpu")
        if "nccl" in distributed.get_backend(group):
            is_cuda = get_array_library(example) == "torch" and example.is_cuda
            self._device = example.device if is_cuda else self._torch.device("cuda")

    def gather_objects[T](self, value: T) -> list[T]:
        """Return the value of every rank, in rank order."""
        values = [value] * self._distributed.get_world_size(self._group)
        is_cuda = self._device.type == "cuda"
        with self._torch.cuda.device(self._device) if is_cuda else nullcontext():
            self._distributed.all_gather_object(values, value, self._group)
        return values

    def broadcast_matrix(self, matrix: DeviceArray, size: int, source_rank: int) -> DeviceArray:
        """Return a copy of the ``matrix`` of ``source_rank``, whose shape is (size, size)."""
        buffer = self._torch.empty((size, size), dtype=self._torch.float64, device=self._device)
        if self.rank == source_rank:
            buffer.copy_(copy_to_same_memory(matrix, buffer))
        self._distributed.broadcast(buffer, group=self._group, group_src=source_rank)
        synchronize(buffer)
        return buffer if buffer.is_cuda else buffer.numpy()
