"""Calling the fused scatter kernel."""

import threading
from itertools import accumulate

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.base import ScatterSums
from streampca.backends.cpu.compiled.arguments import ScatterWorkspace, describe_rows, get_address
from streampca.backends.cpu.compiled.spec import PANEL_STRIDE, KernelSpec
from streampca.backends.cpu.compiled.threads import map_parts, split_rows
from streampca.codegen.compiler import load_kernel
from streampca.linalg.blocking import CancellationCheck
from streampca.linalg.buffers import allocate_aligned, allocate_zeros

# Each thread has its own matrices, which must be smaller than its part of the block.
MIN_PART_ROWS_PER_FEATURE = 4
# A call cannot be interrupted, so it is limited to about a quarter of a second.
_MAX_CALL_OPERATIONS = 2**33
_MAX_RETAINED_BYTES = 2**21
_ONE = np.ones(1)


class _ThreadWorkspace(threading.local):
    """The latest kernel's workspace, which the next block of a pass usually needs again."""

    key: tuple[KernelSpec, int] | None = None
    buffer: Array
    addresses: ScatterWorkspace[int]

    def allocate(self, spec: KernelSpec, feature_count: int) -> None:
        lanes = spec.lane_count
        panel_count = -(-feature_count // lanes)
        vector_bytes = 8 * panel_count * lanes
        triangle_bytes = vector_bytes * (panel_count + 1) * lanes // 2
        sizes = panel_count * PANEL_STRIDE, vector_bytes, vector_bytes, vector_bytes, triangle_bytes
        self.key, self.buffer = None, allocate_aligned((sum(sizes),), np.uint8)
        self.addresses = ScatterWorkspace(*accumulate(sizes, initial=self.buffer.ctypes.data))
        self.key = spec, feature_count


_workspace = _ThreadWorkspace()


def add_fused_scatter(
    spec: KernelSpec,
    sums: ScatterSums,
    block: Array,
    center: FloatArray,
    weights: FloatArray | None,
    check_cancelled: CancellationCheck | None,
) -> None:
    """Integer arithmetic ignores ``weights``, and needs ``block − center`` to fit in int8."""
    feature_count = block.shape[1]
    min_rows = MIN_PART_ROWS_PER_FEATURE * feature_count
    parts = split_rows(block.shape, feature_count // (2 * spec.rows_per_lane), min_rows)
    if not parts[1:]:
        _call_kernel(spec, sums, block, center, weights, check_cancelled)
        return

    def sum_part(rows: slice) -> ScatterSums:
        out = ScatterSums(*(allocate_zeros(each.shape) for each in sums)) if rows.start else sums
        part_weights = None if weights is None else weights[rows]
        _call_kernel(spec, out, block[rows], center, part_weights, check_cancelled)
        return out

    for part_sums in map_parts(sum_part, parts)[1:]:
        for total, term in zip(sums, part_sums, strict=True):
            total += term


def _call_kernel(
    spec: KernelSpec,
    sums: ScatterSums,
    block: Array,
    center: FloatArray,
    weights: FloatArray | None,
    check_cancelled: CancellationCheck | None,
) -> None:
    row_count, feature_count = block.shape
    factors, factor_stride = (_ONE, 0) if weights is None else (np.sqrt(weights), 8)
    factor_address = get_address(factors, (row_count if factor_stride else 1,))
    center_address = get_address(center, (feature_count,))
    scatter = get_address(sums.scatter_lower, (feature_count, feature_count), is_output=True)
    residual_sum = get_address(sums.residual_sum, (feature_count,), is_output=True)
    if _workspace.key != (spec, feature_count):
        _workspace.allocate(spec, feature_count)
    # This reference keeps the memory valid, even if a signal handler runs another kernel.
    buffer, addresses = _workspace.buffer, _workspace.addresses
    call_rows = 1024 * (_MAX_CALL_OPERATIONS // (1024 * (feature_count + 32) ** 2) or 1)
    for start in range(0, row_count, call_rows):
        if check_cancelled:
            check_cancelled()
        arguments = (
            *describe_rows(block[start : start + call_rows], spec),
            *addresses,
            *(center_address, factor_address + start * factor_stride, factor_stride),
            *(scatter, residual_sum),
        )
        load_kernel(spec, len(arguments))(*arguments)
    if buffer.nbytes > _MAX_RETAINED_BYTES:
        _workspace.key, _workspace.buffer = None, _ONE
