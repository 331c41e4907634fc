"""Triton kernels. Each reads rows in their stored dtype, and casts and centers them in registers.

``weights`` may be None. A row of negative weight is excluded, whatever it holds.
"""

# Triton reads a kernel's annotations, and they cannot describe its pointers and scalars.
# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _load_centered(values, strides, rows, columns, is_included, is_column, center):
    offsets = rows[:, None] * strides[0] + columns[None, :].to(tl.int64) * strides[1]
    mask = is_included[:, None] & is_column[None, :]
    loaded = tl.load(values + offsets, mask, 0)
    if loaded.dtype.primitive_bitwidth < 32:
        # Triton 3.6 lays out a product for the narrowest type that it can trace to an operand,
        # and then fails to compile it in float64. A sum of one term ends that trace.
        loaded = tl.sum(loaded.to(tl.float32)[:, :, None], 2)
    return loaded.to(tl.float64) - center[None, :]


@triton.jit
def _load_weights(weights, rows, stop):
    """Return the weights of ``rows``, with -1 from ``stop`` on."""
    if weights is None:
        return tl.where(rows < stop, 1.0, -1.0).to(tl.float64)
    else:  # noqa: RET505 - Triton compiles only the branch that is taken.
        return tl.load(weights + rows, rows < stop, -1.0)


@triton.jit(do_not_specialize=["row_count", "split_rows"])
def scatter_kernel(
    values, strides, center, weights, out, row_count, feature_count, split_rows,
    TILE: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """One tile of the lower triangle, for one range of rows.

    ``out`` has shape (splits, p + 1, p) and starts as zeros. Its last row is the residual sums.
    The products are added to it after every ``RUN`` rows.
    """
    pair, split = tl.program_id(0), tl.program_id(1).to(tl.int64)
    tile_row = ((tl.sqrt(8.0 * pair + 1.5) - 1) / 2).to(tl.int32)
    tile_column = pair - tile_row * (tile_row + 1) // 2
    left, right = tile_row * TILE + tl.arange(0, TILE), tile_column * TILE + tl.arange(0, TILE)
    is_left, is_right = left < feature_count, right < feature_count
    left_center = tl.load(center + left, is_left, 0.0)
    right_center = tl.load(center + right, is_right, 0.0)
    out += split * (feature_count + 1) * feature_count
    sums = tl.zeros((DEPTH, TILE), tl.float64)
    start = split * split_rows
    stop = tl.minimum(start + split_rows, row_count)
    for run_start in range(start, stop, RUN):
        products = tl.zeros((TILE, TILE), tl.float64)
        for first_row in range(run_start, tl.minimum(run_start + RUN, stop), DEPTH):
            rows = first_row + tl.arange(0, DEPTH)
            is_included = rows < stop
            if weights is not None:
                row_weights = tl.load(weights + rows, is_included, -1.0)
                is_included = row_weights >= 0
            a = _load_centered(values, strides, rows, left, is_included, is_left, left_center)
            b = _load_centered(values, strides, rows, right, is_included, is_right, right_center)
            if weights is not None:
                a *= row_weights[:, None]
            a = tl.where(is_included[:, None], a, 0.0)
            products = tl.dot(tl.trans(a), b, products, out_dtype=tl.float64)
            sums += a
        # No other program writes this tile, so the order of the additions is fixed.
        targets = out + left[:, None] * feature_count + right[None, :]
        tl.atomic_add(targets, products, is_left[:, None] & is_right[None, :], sem="relaxed")
    if tile_column == 0:
        tl.store(out + feature_count * feature_count + left, tl.sum(sums, 0), is_left)


@triton.jit(do_not_specialize=["row_count", "split_rows"])
def center_kernel(
    values, strides, center, weights, scale, tile, out, row_count, feature_count, split_rows,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The residual sums and sums of squares of some columns, for one range of rows.

    ``out`` has shape (splits, 2, p). ``tile``, unless None, receives ``√w·(x − center)·scale``.
    """
    columns, split = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.program_id(0).to(tl.int64)
    is_column = columns < feature_count
    column_center = tl.load(center + columns, is_column, 0.0)
    sums, squares = tl.zeros((DEPTH, TILE), tl.float64), tl.zeros((DEPTH, TILE), tl.float64)
    start = split * split_rows
    stop = tl.minimum(start + split_rows, row_count)
    for first_row in range(start, stop, DEPTH):
        rows = first_row + tl.arange(0, DEPTH)
        row_weights = _load_weights(weights, rows, stop)
        is_included, roots = row_weights >= 0, tl.sqrt(tl.abs(row_weights))[:, None]
        centered = _load_centered(
            values, strides, rows, columns, is_included, is_column, column_center
        )
        if weights is not None:
            centered *= roots
        centered = tl.where(is_included[:, None], centered, 0.0)
        sums += centered if weights is None else centered * roots
        squares += centered * centered
        if scale is not None:
            centered *= tl.load(scale + columns, is_column, 0.0)[None, :]
        if tile is not None:
            targets = tile + rows[:, None] * feature_count + columns[None, :]
            tl.store(targets, centered, (rows < stop)[:, None] & is_column[None, :])
    out += split * 2 * feature_count + columns
    tl.store(out, tl.sum(sums, 0), is_column)
    tl.store(out + feature_count, tl.sum(squares, 0), is_column)


@triton.jit(do_not_specialize=["row_count"])
def validate_kernel(
    values, strides, out, row_count, feature_count,
    LIMIT: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Whether each row has only values of magnitude up to ``LIMIT``, and so no NaN."""
    rows = tl.program_id(0).to(tl.int64) * DEPTH + tl.arange(0, DEPTH)
    is_row = rows < row_count
    is_invalid = tl.zeros((DEPTH, TILE), tl.int1)
    for first_column in range(0, feature_count, TILE):
        columns = first_column + tl.arange(0, TILE)
        offsets = rows[:, None] * strides[0] + columns[None, :].to(tl.int64) * strides[1]
        loaded = tl.load(values + offsets, is_row[:, None] & (columns < feature_count)[None, :], 0)
        if loaded.dtype != tl.float64:
            loaded = loaded.to(tl.float32)
        is_invalid |= ~(tl.abs(loaded) <= tl.full((), LIMIT, loaded.dtype))
    tl.store(out + rows, tl.max(is_invalid.to(tl.int32), 1) == 0, is_row)
