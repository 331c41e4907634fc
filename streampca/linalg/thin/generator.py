"""Kernels for the two products of a Krylov step, C = ((X − origin) Vᵀ − shift) · weights and CᵀX.

BLAS copies X into packed panels first, which for so few vectors takes longer than the arithmetic.
These kernels read X in place, and center and cast it in registers. They check no bounds.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from streampca.codegen.builder import DOUBLE, FLOAT, INT32, INT64, Function, Value, Variable
from streampca.linalg.thin.spec import ARGUMENT_COUNT, VECTOR_COUNT, ThinSpec

# The rows that share one read of V and one update of the result: a multiple of _TILE_ROWS.
_SLAB_ROWS = 96
# The rows that the second product reads side by side.
_STRIP_ROWS = 16
# The register tiles of both products fit in 16 vector registers.
_TILE_ROWS, _TILE_VECTORS = 3, 4
# The columns of V that stay in cache for a slab. It also limits the length of a float32 sum.
_CHUNK_COLUMNS = 2048
_FLOAT_TYPES = {4: FLOAT, 8: DOUBLE}
_SCORES, _SCORE_BYTES = ir.VectorType(DOUBLE, VECTOR_COUNT), 8 * VECTOR_COUNT


def generate_kernel(spec: ThinSpec) -> str:
    function = Function(ARGUMENT_COUNT)
    if spec.is_dense:
        _DenseGenerator(function, spec).emit_kernel()
    else:
        _emit_sparse_kernel(function, spec)
    return function.finish()


def _cast_floats(values: Value, element: Any) -> Value:
    return values.cast("fpext" if element == DOUBLE else "fptrunc", element)


def _create_sums(function: Function, count: int, vector: Any) -> list[Variable]:
    return [Variable(function.create_constant(0, vector)) for _ in range(count)]


def _weigh_scores(function: Function, scores: Value, row: Value) -> Value:
    """Return the row's coefficients C, and add them to the ``sums`` argument."""
    shift, weights, sums = function.arguments[-3:]
    weight = (weights + row * 8).load(DOUBLE).broadcast(VECTOR_COUNT)
    sums.add_in_memory(coefficients := (scores - shift.load(_SCORES)) * weight)
    return coefficients


class _DenseGenerator:
    """V and ``out`` are (`VECTOR_COUNT`, p). ``origin`` is in the wider of the two dtypes."""

    def __init__(self, function: Function, spec: ThinSpec) -> None:
        self._function, self._spec = function, spec
        self._data, self._row_stride, self._row_count, self._column_count = function.arguments[:4]
        self._origin, self._operand, self._out = function.arguments[4:7]
        self._size, self._element = spec.working_bytes, _FLOAT_TYPES[spec.working_bytes]
        self._scores = function.allocate_bytes(_SLAB_ROWS * _SCORE_BYTES)
        self._coefficients = function.allocate_bytes(_SLAB_ROWS * VECTOR_COUNT * self._size)

    def emit_kernel(self) -> None:
        function, lanes = self._function, self._spec.target.vector_bytes // self._size
        vector_stop = self._column_count - self._column_count % (2 * lanes)
        with function.loop(0, self._row_count, _SLAB_ROWS) as first_row:
            slab = self._data + first_row * self._row_stride
            height = (self._row_count - first_row).min(_SLAB_ROWS)
            with function.loop(0, _SLAB_ROWS) as row:
                (self._scores + row * _SCORE_BYTES).store(function.create_constant(0, _SCORES))
            with function.loop(0, vector_stop, _CHUNK_COLUMNS) as start:
                stop = vector_stop.min(start + _CHUNK_COLUMNS)
                self._add_scores(slab, height, start, stop, lanes)
            self._add_scores(slab, height, vector_stop, self._column_count, 1)
            with function.loop(0, height) as row:
                scores = (self._scores + row * _SCORE_BYTES).load(_SCORES)
                values = _cast_floats(
                    _weigh_scores(function, scores, first_row + row), self._element
                )
                (self._coefficients + row * (VECTOR_COUNT * self._size)).store(values)
            with (
                function.loop(0, vector_stop, _CHUNK_COLUMNS) as start,
                function.loop(0, height, _STRIP_ROWS) as row,
                function.loop(start, vector_stop.min(start + _CHUNK_COLUMNS), 2 * lanes) as column,
            ):
                strip = row, height.min(row + _STRIP_ROWS)
                self._add_outputs(slab, strip, [column, column + lanes], lanes)
            with function.loop(vector_stop, self._column_count) as column:
                self._add_outputs(slab, (0, height), [column], 1)

    def _load_origin(self, column: Value, lanes: int) -> Value:
        size = max(self._size, self._spec.stored_bytes)
        return (self._origin + column * size).load(ir.VectorType(_FLOAT_TYPES[size], lanes))

    def _load_centered(self, row: Value, column: Value, origin: Value) -> Value:
        size = self._spec.stored_bytes
        values = (row + column * size).load(ir.VectorType(_FLOAT_TYPES[size], len(origin.type)))
        return _cast_floats(_cast_floats(values, origin.type.element) - origin, self._element)

    def _add_scores(
        self, slab: Value, height: Value, start: Value, stop: Value, lanes: int
    ) -> None:
        function, vector = self._function, ir.VectorType(self._element, lanes)
        with (
            function.loop(0, height, _TILE_ROWS) as first_row,
            function.loop(0, VECTOR_COUNT, _TILE_VECTORS) as first_vector,
        ):
            # A tile beyond the last row repeats that row, and its extra scores are never read.
            rows = [
                slab + (first_row + i).min(height - 1) * self._row_stride for i in range(_TILE_ROWS)
            ]
            stride = self._column_count * self._size
            operands = [self._operand + (first_vector + i) * stride for i in range(_TILE_VECTORS)]
            sums = [_create_sums(function, _TILE_ROWS, vector) for _ in operands]
            with function.loop(start, stop, lanes) as column:
                origin = self._load_origin(column, lanes)
                values = [self._load_centered(row, column, origin) for row in rows]
                for operand, vector_sums in zip(operands, sums, strict=True):
                    _add_products(vector_sums, values, (operand + column * self._size).load(vector))
            tile = self._scores + first_row * _SCORE_BYTES + first_vector * 8
            for vector_index, vector_sums in enumerate(sums):
                for row_index, total in enumerate(vector_sums):
                    score = _cast_floats(total.get().sum_lanes(), DOUBLE)
                    (tile + (row_index * _SCORE_BYTES + vector_index * 8)).add_in_memory(score)

    def _add_outputs(
        self, slab: Value, rows: tuple[Value | int, Value], columns: list[Value], lanes: int
    ) -> None:
        function, vector = self._function, ir.VectorType(self._element, lanes)
        origins = [self._load_origin(column, lanes) for column in columns]
        for first_vector in range(0, VECTOR_COUNT, _TILE_VECTORS):
            indices = range(first_vector, first_vector + _TILE_VECTORS)
            sums = {index: _create_sums(function, len(columns), vector) for index in indices}
            with function.loop(*rows) as row_index:
                row = slab + row_index * self._row_stride
                values = [
                    self._load_centered(row, *pair) for pair in zip(columns, origins, strict=True)
                ]
                if not first_vector:
                    # The hardware prefetcher does not follow this many rows at once.
                    (row + (columns[0] + 8 * lanes) * self._spec.stored_bytes).prefetch()
                coefficients = self._coefficients + row_index * (VECTOR_COUNT * self._size)
                for index, vector_sums in sums.items():
                    factor = (coefficients + index * self._size).load(self._element)
                    _add_products(vector_sums, values, factor.broadcast(lanes))
            for index, vector_sums in sums.items():
                for column, total in zip(columns, vector_sums, strict=True):
                    position = self._column_count * index + column
                    (self._out + position * self._size).add_in_memory(total.get())


def _add_products(sums: Sequence[Variable], values: Sequence[Value], factor: Value) -> None:
    for total, value in zip(sums, values, strict=True):
        total.set(value.multiply_add(factor, total.get()))


def _emit_sparse_kernel(function: Function, spec: ThinSpec) -> None:
    """Vᵀ and ``out`` are (p, `VECTOR_COUNT`) in float64: one cache line for each stored value."""
    data, indices, indptr, row_count, _, operand, out = function.arguments[:7]

    def load_index(array: Value, position: Value) -> Value:
        return (array + position * 4).load(INT32).cast("zext", INT64)

    def load_entry(position: Value) -> tuple[Value, Value]:
        value = (data + position * spec.stored_bytes).load(_FLOAT_TYPES[spec.stored_bytes])
        offset = load_index(indices, position) * _SCORE_BYTES
        return _cast_floats(value, DOUBLE).broadcast(VECTOR_COUNT), offset

    def add_score(total: Variable, position: Value) -> None:
        value, offset = load_entry(position)
        _add_products([total], [value], (operand + offset).load(_SCORES))
        (out + offset).prefetch()

    with function.loop(0, row_count) as row:
        start, stop = load_index(indptr, row), load_index(indptr, row + 1)
        # Four independent sums hide the latency of the multiply-add.
        sums, split = _create_sums(function, 4, _SCORES), stop - (stop - start) % 4
        with function.loop(start, split, 4) as position:
            for index, total in enumerate(sums):
                add_score(total, position + index)
        with function.loop(split, stop) as position:
            add_score(sums[0], position)
        a, b, c, d = (total.get() for total in sums)
        coefficients = _weigh_scores(function, (a + b) + (c + d), row)
        with function.loop(start, stop) as position:
            value, offset = load_entry(position)
            (out + offset).store(value.multiply_add(coefficients, (out + offset).load(_SCORES)))
