"""Calling the kernels that map each row to scores, distances or filled values."""

from collections.abc import Sequence

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.base import RowCenter
from streampca.backends.cpu.compiled.arguments import describe_rows, get_address
from streampca.backends.cpu.compiled.spec import STRIP_ROWS, KernelSpec
from streampca.backends.cpu.compiled.threads import map_parts, split_rows
from streampca.codegen.compiler import load_kernel
from streampca.linalg.buffers import allocate_aligned, allocate_zeros

# A run of rows this large stays in the L1 cache beside a part of the matrix.
_RUN_BYTES = 2**14
# A panel of the matrix is loaded once for this many rows. Column-major runs also fill cache lines.
_MIN_RUN_ROWS = 32


def project_rows(
    spec: KernelSpec, rows: Array, center: RowCenter, matrix: FloatArray, out: Array
) -> bool:
    """Write the scores to ``out``, of float32 or float64. Return True if they are finite."""
    score_count, packed = matrix.shape[1], pack_matrix(spec, matrix, rows.shape[1])
    dtype = np.float32 if out.itemsize == 4 else np.float64
    address = get_address(out, (len(rows), score_count), is_output=True, dtype=dtype)

    def project_part(part: slice) -> bool:
        checksum, first = np.zeros(1), address + part.start * score_count * out.itemsize
        arguments = get_address(packed, packed.shape), score_count, first, out.itemsize
        _call_kernel(
            spec, rows[part], center, (), 2, score_count, (*arguments, get_address(checksum, (1,)))
        )
        return bool(np.isfinite(checksum[0]))

    return all(map_parts(project_part, split_rows(rows.shape, score_count)))


def compute_squared_distances(
    spec: KernelSpec,
    rows: Array,
    center: RowCenter,
    scaling: tuple[FloatArray, FloatArray],
    basis: FloatArray,
    variances: FloatArray,
    whitener: FloatArray,
) -> FloatArray:
    """Return ‖z − sVᵀ‖², Σ s²/variances and ‖y @ whitener‖² for each row, with shape (n, 3).

    Here y is the centered row, z = y · scaling[0] + scaling[1], V is ``basis``, and s = zV.
    ``whitener`` is lower trapezoidal.
    """
    feature_count, score_count, rank = rows.shape[1], len(variances), whitener.shape[1]
    if basis.shape[1] != score_count or rank > feature_count:
        raise TypeError(f"basis {basis.shape} or whitener {whitener.shape} has too many columns.")
    matrices = [
        pack_matrix(spec, basis, feature_count),
        pack_matrix(spec, -basis.T, score_count),
        pack_matrix(spec, whitener, feature_count),
    ]
    out = np.empty((len(rows), 3))
    forward, backward, whitening, results = (get_address(a, a.shape) for a in (*matrices, out))
    vectors = *scaling, 1 / variances

    def measure_part(part: slice) -> None:
        first = results + part.start * out.strides[0]
        arguments = forward, backward, score_count, whitening, rank, first
        _call_kernel(spec, rows[part], center, vectors, 3, score_count, arguments)

    map_parts(measure_part, split_rows(rows.shape, 2 * score_count + rank // 2))
    return out


def split_missing_values(
    spec: KernelSpec, rows: Array, origin: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return Y = ``rows − origin`` with 0 for NaN, MᵀWY and MᵀWM, where M indicates the NaN.

    The time for the products is proportional to the number of NaN.
    """
    row_count, feature_count = rows.shape
    width = -(-feature_count // spec.lane_count) * spec.lane_count
    filled = allocate_aligned((row_count, width), np.float64)
    cross, pairs = allocate_zeros((2, feature_count, width))
    weights, zeros = np.ascontiguousarray(weights), np.zeros(feature_count)
    arguments = (
        get_address(weights, (row_count,)),
        get_address(filled, filled.shape),
        8 * width,
        get_address(cross, cross.shape),
        get_address(pairs, pairs.shape),
    )
    _call_kernel(spec, rows, RowCenter(origin, zeros, zeros != 0, None), (), 2, 0, arguments)
    return filled[:, :feature_count], cross[:, :feature_count], pairs[:, :feature_count]


def pack_matrix(spec: KernelSpec, matrix: FloatArray, row_count: int) -> FloatArray:
    """Return contiguous groups of columns, each as wide as a register tile and padded with 0."""
    if len(matrix) != row_count:
        raise TypeError(f"The matrix has {len(matrix)} rows, but {row_count} are needed.")
    width = spec.tile_vectors * spec.lane_count
    packed = allocate_aligned((-(-matrix.shape[1] // width), row_count, width), np.float64)
    packed[-1:] = 0
    for index, group in enumerate(packed):
        columns = matrix[:, index * width : (index + 1) * width]
        group[:, : columns.shape[1]] = columns
    return packed


def _call_kernel(
    spec: KernelSpec,
    rows: Array,
    center: RowCenter,
    other_vectors: Sequence[FloatArray],
    buffer_count: int,
    score_count: int,
    other_arguments: Sequence[int],
) -> None:
    # An odd number of cache lines keeps the rows of a buffer in different cache sets.
    width = 8 * (-(-max(rows.shape[1], score_count) // 8) | 1)
    run_rows = max(_MIN_RUN_ROWS, _RUN_BYTES // (8 * width) // STRIP_ROWS * STRIP_ROWS)
    fill = np.full(len(center.origin), np.nan) if center.fill is None else center.fill
    mask = np.where(center.masked, 0, -1).view(np.float64)
    vectors = center.origin, fill, mask, center.offset, *other_vectors
    workspace = allocate_aligned((len(vectors) + buffer_count * run_rows, width), np.float64)
    workspace.fill(0)
    for index, vector in enumerate(vectors):
        workspace[index, : len(vector)] = vector
    address, stride = get_address(workspace, workspace.shape), 8 * width
    buffers = [address + (len(vectors) + i * run_rows) * stride for i in range(buffer_count)]
    arguments = (
        *describe_rows(rows, spec),
        *(run_rows, stride, address, *buffers),
        *other_arguments,
    )
    load_kernel(spec, len(arguments))(*arguments)
