"""The map from rows to scores."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streampca.array_types import BoolArray, FloatArray
from streampca.backends.base import RowCenter
from streampca.backends.cpu.centering import center_sparse_rows, iterate_filled_tiles
from streampca.backends.selection import get_array_backend, get_device_backend, select_backend
from streampca.batches.devices import DeviceArray, RowArray, is_on_device
from streampca.batches.sparse import CsrArray, is_sparse, replace_data, to_dense
from streampca.batches.validation import check_values
from streampca.options import MissingPolicy
from streampca.stats.scatter.state import ScatterState


@dataclass(frozen=True, eq=False, repr=False)
class Centering:
    """Subtracts ``origin`` from dense or sparse rows, and applies a state's policy to their NaN.

    ``offset`` remains to be subtracted, and is too small to cause cancellation. Masked columns
    become 0. A missing value becomes ``fill`` under ``"mean"``, and stays NaN under ``"drop"``.
    """

    origin: FloatArray
    offset: FloatArray
    fill: FloatArray
    masked: BoolArray
    missing: MissingPolicy

    @staticmethod
    def from_state(state: ScatterState, missing: MissingPolicy, center: bool = True) -> Centering:
        origin, offset = state.origin * center, state.offset * center
        return Centering(origin, offset, state.origin - origin + offset, state.masked, missing)

    def take(self, columns: slice) -> Centering:
        arrays = self.origin, self.offset, self.fill
        origin, offset, fill = (array[columns] for array in arrays)
        return Centering(origin, offset, fill, self.masked[columns], self.missing)

    def to_row_center(self) -> RowCenter:
        fill = self.fill if self.missing == "mean" else None
        return RowCenter(self.origin, self.offset, self.masked, fill)

    def iterate_tiles(self, rows: RowArray) -> Iterator[tuple[slice, DeviceArray]]:
        """Yield ``(row_range, tile)`` on the device of ``rows``. The tiles may share one buffer.

        The values are not validated: call `check_values` if a result is not finite.
        """
        iterate = (
            get_device_backend(rows).iterate_tiles if is_on_device(rows) else iterate_filled_tiles
        )
        return iterate(rows, self.to_row_center())

    def center_sparse(self, rows: CsrArray) -> tuple[CsrArray, FloatArray]:
        """Return centered sparse rows and a vector that remains to be subtracted from them."""
        return center_sparse_rows(rows, self.to_row_center())

    def check_values(self, rows: RowArray) -> None:
        """Raise `InvalidValueError` for the first value that the policy does not allow."""
        if self.masked.any() and is_sparse(rows):
            rows = replace_data(rows, np.where(self.masked[rows.indices], 0, rows.data))
        elif self.masked.any():
            rows = np.where(self.masked, 0, to_dense(rows))
        check_values(rows, allow_nan=self.missing in ("drop", "mean"))


@dataclass(frozen=True, eq=False, repr=False)
class Projection:
    """``(x − center) @ matrix``. Centering first avoids cancellation when the mean is large."""

    centering: Centering
    matrix: FloatArray
    # The `device` option, resolved at each call because only a cluster's workers may have a GPU.
    # With None, and for sparse rows, a batch is projected on the device that holds it.
    device: object = None

    @property
    def output_count(self) -> int:
        return int(self.matrix.shape[1])

    def compute_digest(self) -> str:
        digest = hashlib.sha256(self.centering.missing.encode())
        for array in (self.centering.origin, self.centering.offset, self.matrix):
            digest.update(array.tobytes())
        return digest.hexdigest()[:12]

    def __call__(self, rows: RowArray, out: DeviceArray) -> None:
        """Write the scores to ``out``, which is on the host or on the same device as ``rows``."""
        if self.device is None or is_sparse(rows):
            backend = get_array_backend(rows)
        else:
            backend = select_backend(self.device)
        with backend.transfer(rows) as block:
            with np.errstate(invalid="ignore", over="ignore"):
                is_finite = backend.project(block, self.centering.to_row_center(), self.matrix, out)
            if not is_finite:
                self.centering.check_values(block)
