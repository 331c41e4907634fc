"""The `Backend` for a device library: its choice of kernels, and its use of streams."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from streampca.array_types import Array, FloatArray
from streampca.backends.base import BlockPlan, RowCenter, ScatterSums
from streampca.backends.gpu import fused
from streampca.backends.gpu.panels import (
    add_lower_products,
    round_to_power_of_two,
    subtract_center,
)
from streampca.backends.tiles import Tile, project_tiles, replace_missing_values
from streampca.batches.devices import (
    DeviceArray,
    RowArray,
    copy_to_same_memory,
    get_array_library,
    get_host_dtype,
    get_namespace,
    is_asynchronous,
    to_host,
)
from streampca.errors import MAX_ABS_VALUE
from streampca.linalg.blocking import (
    DEVICE_TILE_VALUES,
    MAX_SUM_ROWS,
    CancellationCheck,
    get_device_tile_values,
)

# The product of a shorter tile would spend its time on reading and writing the matrix.
_MIN_GPU_PRODUCT_ROWS = 4096
# Allocators cache memory by stream, so streams are reused rather than created for each thread.
_idle_streams: defaultdict[DeviceBackend, deque[Any]] = defaultdict(deque)


@dataclass(frozen=True)
class DeviceBackend(ABC):
    """Kernels on the device ``device_name``. Only `project` and the eigensolver wait for it.

    Beyond the `Backend` protocol, `add_scatter` accepts its center and weights as device arrays,
    and excludes each row of negative weight, even if it is not finite.
    """

    library: ClassVar[str]
    device_name: str

    @property
    def _index(self) -> int:
        return int(self.device_name.partition(":")[2])

    @staticmethod
    @abstractmethod
    def get_current_index() -> int:
        """Return the index of the calling thread's current GPU."""

    @abstractmethod
    def bind_thread(self) -> None:
        """Make this device the calling thread's current one."""

    @abstractmethod
    def allocate_zeros(self, shape: tuple[int, ...]) -> DeviceArray: ...

    @abstractmethod
    def get_free_bytes(self) -> int | None:
        """Return the memory that this process can still allocate, or None if that is unknown."""

    @abstractmethod
    def get_current_stream(self) -> Any:
        """Return the calling thread's stream on this device, or None if it has no streams."""

    @abstractmethod
    def has_ieee_float32(self) -> bool:
        """Whether float32 products keep all 24 bits, which they do not under TF32."""

    @abstractmethod
    def activate(self, stream: Any = None) -> AbstractContextManager[None]:
        """Make this device current, and ``stream`` if it is given."""

    @abstractmethod
    def _create_stream(self) -> Any: ...

    @abstractmethod
    def _order_streams(self, earlier: Any, later: Any) -> None:
        """Make future work on ``later`` wait for the work so far on ``earlier``."""

    @abstractmethod
    def _copy_from_host(self, rows: Array) -> DeviceArray:
        """Start copying ``rows``, in their own dtype, on the current stream."""

    @abstractmethod
    def _copy_from_device(self, rows: DeviceArray) -> DeviceArray:
        """Return an array of this library on this device, without a copy if it is there."""

    @contextmanager
    def transfer(self, rows: RowArray) -> Iterator[DeviceArray]:
        """A device array stays on the caller's stream. A host array gets a stream of its own.

        The copies and products of several threads therefore overlap.
        """
        if get_array_library(rows) == self.library:
            with self.activate():
                yield self._copy_from_device(rows)
            return
        host_rows, idle = to_host(rows), _idle_streams[self]
        try:
            stream = idle.pop()
        except IndexError:
            stream = self._create_stream()
        try:
            with self.activate(stream):
                # Transposing on the host would take longer than the copy.
                is_transposed = host_rows.flags.fnc
                block = self._copy_from_host(host_rows.T if is_transposed else host_rows)
                yield block.T if is_transposed else block
        finally:
            if stream is not None:
                stream.synchronize()
                idle.append(stream)

    @contextmanager
    def switch_stream(self, stream: Any) -> Iterator[None]:
        """Run on ``stream``, after the current stream's earlier work and before its later work."""
        current = self.get_current_stream()
        with self.activate(stream):
            if current == stream:
                yield
                return
            self._order_streams(current, stream)
            try:
                yield
            finally:
                self._order_streams(stream, current)

    def plan_block(self, rows: RowArray, *, weighted: bool, diagonal: bool) -> BlockPlan:
        # The host waits for each block's sums.
        return BlockPlan(split_rows=False)

    def add_scatter(
        self,
        sums: ScatterSums,
        block: DeviceArray,
        center: DeviceArray,
        weights: DeviceArray | None,
        *,
        single: bool,
        check_cancelled: CancellationCheck | None,
    ) -> None:
        scatter_lower, residual_sum = sums
        center, weights = copy_to_same_memory(center, block), copy_to_same_memory(weights, block)
        if scatter_lower.ndim == 1:
            column_sums = self._compute_column_sums(block, center, weights)
            residual_sum += column_sums[0]
            scatter_lower += column_sums[1]
            return
        scale = None
        if single and self.has_ieee_float32():
            # A power of two near each column's norm keeps its products within float32's range.
            squares = self._compute_column_sums(block, center, weights)[1]
            scale = round_to_power_of_two(squares.clip(1e-290, 1e290) ** -0.5)
        elif block.shape[1] <= fused.MAX_FUSED_FEATURES and self._supports_triton(block):
            fused.add_fused_scatter(sums, block, center, weights)
            return
        min_rows = _MIN_GPU_PRODUCT_ROWS if is_asynchronous(block) else MAX_SUM_ROWS
        for rows in _iterate_tile_ranges(block, min_rows):
            if check_cancelled:
                check_cancelled()
            tile_weights = None if weights is None else weights[rows]
            tile, tile_sums = self._center_tile(block[rows], center, tile_weights, scale)
            residual_sum += tile_sums[0]
            # A long product would round its squares in the same direction more often than not.
            diagonal = scatter_lower.diagonal() + tile_sums[1]
            add_lower_products(scatter_lower, tile, scale)
            scatter_lower.reshape(-1)[:: len(diagonal) + 1] = diagonal
            del tile

    def project(
        self, block: DeviceArray, center: RowCenter, matrix: FloatArray, out: DeviceArray
    ) -> bool:
        return project_tiles(self.iterate_tiles(block, center), center.offset, matrix, block, out)

    def solve_eigenproblem(
        self, scatter_lower: DeviceArray, count: int, *, max_rank: int, single: bool
    ) -> tuple[FloatArray, FloatArray]:
        # Imported here because they load SciPy, which importing `Accumulator` should not.
        from streampca.backends.gpu.matrix import DeviceMatrix
        from streampca.linalg.eigen import find_matrix_eigenpairs

        return find_matrix_eigenpairs(DeviceMatrix(scatter_lower), count, max_rank, single)

    def iterate_tiles(self, block: DeviceArray, center: RowCenter) -> Iterator[Tile]:
        """Yield the tiles of ``block − center.origin``, with their missing values replaced."""
        origin = copy_to_same_memory(center.origin, block)
        ranges = _iterate_tile_ranges(block)
        tiles = ((rows, subtract_center(block[rows], origin)) for rows in ranges)
        return replace_missing_values(tiles, center, block)

    def find_valid_rows(self, block: DeviceArray) -> DeviceArray:
        """Return which rows have only finite values of magnitude up to ``MAX_ABS_VALUE``."""
        xp = get_namespace(block)
        if get_host_dtype(block).kind != "f":
            return xp.ones(len(block), dtype=xp.bool, device=block.device)
        if self._supports_triton(block):
            return fused.find_valid_rows(block)
        largest = xp.maximum(xp.max(block, axis=1), -xp.min(block, axis=1))
        return xp.astype(largest, xp.float64) <= MAX_ABS_VALUE

    def _supports_triton(self, block: DeviceArray) -> bool:
        return self.library == "torch" and fused.supports_triton(block)

    def _compute_column_sums(
        self, block: DeviceArray, center: DeviceArray, weights: DeviceArray | None
    ) -> DeviceArray:
        """Return Σw(x − c) and Σw(x − c)², shape (2, p)."""
        if self._supports_triton(block):
            return fused.center_rows(block, center, weights, None, None)
        sums = self.allocate_zeros((2, block.shape[1]))
        for rows in _iterate_tile_ranges(block):
            tile_weights = None if weights is None else weights[rows]
            sums += self._center_tile(block[rows], center, tile_weights, None)[1]
        return sums

    def _center_tile(
        self,
        rows: DeviceArray,
        center: DeviceArray,
        weights: DeviceArray | None,
        scale: DeviceArray | None,
    ) -> tuple[DeviceArray, DeviceArray]:
        """Return √w·(x − c), or that times ``scale`` in float32, and the column sums."""
        xp = get_namespace(rows)
        dtype = xp.float64 if scale is None else xp.float32
        if self._supports_triton(rows):
            tile = rows.new_empty(rows.shape, dtype=dtype)
            return tile, fused.center_rows(rows, center, weights, scale, tile)
        tile = subtract_center(rows, center)
        if weights is None:
            residual_sum = xp.sum(tile, axis=0)
        else:
            roots = xp.sqrt(xp.abs(weights))
            tile = xp.where(weights[:, None] < 0, 0.0, tile)
            tile *= roots[:, None]
            residual_sum = roots @ tile
        sums = xp.stack([residual_sum, xp.sum(tile * tile, axis=0)])
        if scale is not None:
            tile *= scale
        return xp.astype(tile, dtype, copy=False), sums


def estimate_kernel_bytes(feature_count: int, row_count: int, diagonal: bool = False) -> int:
    """Return the temporary memory of a GPU kernel: three tiles, or partial sums of less size."""
    min_values = feature_count * (1 if diagonal else _MIN_GPU_PRODUCT_ROWS)
    return 3 * 8 * min(max(DEVICE_TILE_VALUES, min_values), 2 * row_count * feature_count)


def _iterate_tile_ranges(block: DeviceArray, min_rows: int = 1) -> Iterator[slice]:
    step = max(min_rows, get_device_tile_values(block) // block.shape[1])
    step -= step % MAX_SUM_ROWS if step > MAX_SUM_ROWS else 0
    return (slice(start, start + step) for start in range(0, len(block), step))
