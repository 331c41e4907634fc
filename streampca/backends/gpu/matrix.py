"""The eigensolver's operations on a matrix that is on a device."""

from collections.abc import Callable
from dataclasses import dataclass

from streampca.array_types import FloatArray, IndexArray
from streampca.batches.devices import DeviceArray, copy_to_device, get_namespace, to_host


@dataclass(frozen=True, eq=False, repr=False)
class DeviceMatrix:
    """A `SymmetricMatrix` whose lower triangle is the device array ``lower``."""

    lower: DeviceArray

    def get_diagonal(self) -> FloatArray:
        return to_host(self.lower.diagonal())

    def take(self, columns: IndexArray) -> DeviceMatrix:
        index = copy_to_device(columns, self.lower)
        return DeviceMatrix(self.lower[index[:, None], index])

    def create_multiplier(self) -> Callable[[FloatArray], FloatArray]:
        matrix = symmetrize_on_device(self.lower)
        return lambda panel: to_host(copy_to_device(panel, matrix) @ matrix)

    def solve_direct(self, count: int) -> tuple[FloatArray, FloatArray]:
        values, vectors = get_namespace(self.lower).linalg.eigh(self.lower, UPLO="L")
        return to_host(values[-count:])[::-1], to_host(vectors.T[-count:])[::-1]

    def to_host(self) -> FloatArray:
        return to_host(self.lower)


def symmetrize_on_device(lower: DeviceArray) -> DeviceArray:
    """Return a new symmetric matrix with the lower triangle of ``lower``."""
    xp = get_namespace(lower)
    index = xp.arange(len(lower), device=lower.device)
    return xp.where(index[:, None] >= index, lower, lower.T)
