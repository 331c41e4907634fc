"""Choosing between a compiled kernel and BLAS. docs/benchmarks.md has the measured crossovers."""

from functools import cache

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.backends.cpu.centering import exceeds_float64_precision
from streampca.backends.cpu.compiled.scatter import MIN_PART_ROWS_PER_FEATURE
from streampca.backends.cpu.compiled.spec import (
    IMPUTATION,
    SCATTER,
    Arithmetic,
    KernelSpec,
    get_byte_arithmetic,
    get_loadable_dtype_name,
)
from streampca.codegen.targets import get_host_target
from streampca.linalg.threads import get_blas_thread_count

# Loading LLVM takes as long as a small job does. The choice depends only on the block, and not on
# what the process has loaded, so that a job gives the same bits on every run.
MIN_BLOCK_VALUES = 2**17
# Beyond these feature counts, BLAS is as fast on one thread.
_MAX_FLOAT_FEATURES, _MAX_INTEGER_FEATURES = 1536, 4096
# Up to this feature count, more BLAS threads gain little.
_MAX_SERIAL_FEATURES = 160
# The matrix is packed for each block, which takes many rows to amortize, and memory.
_MAX_MATRIX_VALUES, _MIN_ROWWISE_ROWS = 2**21, 256


def select_scatter_kernel(
    block: Array, center: FloatArray, *, single: bool, is_exact: bool
) -> KernelSpec | None:
    """``is_exact`` means that the block is unweighted, and within ±128 of an integer center."""
    feature_count = block.shape[1]
    if feature_count > (_MAX_INTEGER_FEATURES if is_exact else _MAX_FLOAT_FEATURES):
        return None
    arithmetic: Arithmetic | None = None if is_exact else "float32" if single else "float64"
    spec = _select_kernel(SCATTER, arithmetic, block, center)
    # Short, wide blocks have few parts, but BLAS can divide their columns among many threads.
    if spec and feature_count > _MAX_SERIAL_FEATURES:
        part_count = max(1, len(block) // (MIN_PART_ROWS_PER_FEATURE * feature_count))
        return spec if get_blas_thread_count() <= part_count * spec.rows_per_lane else None
    return spec


def select_rowwise_kernel(
    generator: str, block: object, center: FloatArray, matrix_values: int
) -> KernelSpec | None:
    if type(block) is not np.ndarray or len(block) < _MIN_ROWWISE_ROWS:
        return None
    if not 0 < matrix_values <= _MAX_MATRIX_VALUES:
        return None
    return _select_kernel(generator, "float64", block, center)


def select_imputation_kernel(block: Array, center: FloatArray) -> KernelSpec | None:
    return _select_kernel(IMPUTATION, "float64", block, center)


def _select_kernel(
    generator: str, arithmetic: Arithmetic | None, block: Array, center: FloatArray
) -> KernelSpec | None:
    if block.size < MIN_BLOCK_VALUES or exceeds_float64_precision(block.dtype, center):
        return None
    return _create_spec(generator, arithmetic, block.dtype)


@cache
def _create_spec(
    generator: str, arithmetic: Arithmetic | None, dtype: np.dtype[np.generic]
) -> KernelSpec | None:
    if not ((name := get_loadable_dtype_name(dtype)) and (target := get_host_target())):
        return None
    return KernelSpec(generator, name, arithmetic or get_byte_arithmetic(target), target)
