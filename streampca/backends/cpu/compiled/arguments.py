"""The arguments of generated code, which trusts them. Every bound is checked here."""

from typing import NamedTuple

import numpy as np

from streampca.array_types import Array
from streampca.backends.cpu.compiled.spec import STRIP_ROWS, KernelSpec, get_loadable_dtype_name


class ScatterWorkspace[Address](NamedTuple):
    """Consecutive regions of one buffer. The kernel clears those from ``run_sums`` to ``end``."""

    panels: Address
    center: Address
    run_sums: Address
    sums: Address
    products: Address
    end: Address


def describe_rows(rows: Array, spec: KernelSpec) -> tuple[int, ...]:
    """Return the fields of `loading.RowArguments`.

    The last two count the leading rows that may be loaded as vectors, along a row or a column.
    """
    if get_loadable_dtype_name(rows.dtype) != spec.dtype_name:
        raise TypeError(f"Expected rows of dtype {spec.dtype_name}, not {rows.dtype}.")
    (row_count, column_count), (row_stride, column_stride) = rows.shape, rows.strides
    row_major_count = column_major_count = 0
    if row_stride > 0 and (column_stride == rows.itemsize or column_count == 1):
        # A row's last vector extends into later rows, and must end within the array.
        excess_bytes = -column_count % spec.lane_count * rows.itemsize
        row_major_count = max(0, row_count + excess_bytes // -row_stride)
    elif row_stride == rows.itemsize:
        column_major_count = row_count
    return (
        rows.__array_interface__["data"][0],
        row_count,
        column_count,
        row_stride,
        column_stride,
        row_major_count // STRIP_ROWS * STRIP_ROWS,
        column_major_count // STRIP_ROWS * STRIP_ROWS,
    )


def get_address(
    array: Array, shape: tuple[int, ...], *, is_output: bool = False, dtype: type = np.float64
) -> int:
    """Return the address of ``array``, which must be C-contiguous with this shape and dtype."""
    address, is_read_only = array.__array_interface__["data"]
    is_valid = array.shape == shape and array.dtype == dtype and array.flags.c_contiguous
    if not is_valid or (is_output and is_read_only):
        raise TypeError(
            f"Expected a {'writable ' * is_output}C-contiguous {dtype.__name__} array of shape "
            f"{shape}, not {array.dtype} with shape {array.shape} and strides {array.strides}."
        )
    return address  # type: ignore[no-any-return]
