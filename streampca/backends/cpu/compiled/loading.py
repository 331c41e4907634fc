"""Emits the loads of a strided array of any real dtype, as vectors of consecutive columns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from streampca.backends.cpu.compiled.spec import STRIP_ROWS
from streampca.codegen.builder import DOUBLE, FLOAT, INT32, Function, Value, Variable

# Receives a panel's index, a strip's first row, its vectors, and whether all of its rows exist.
type StripConsumer = Callable[[Value, Value, list[Value], bool], None]


class RowArguments(NamedTuple):
    """The leading arguments of every kernel; see `arguments.describe_rows`."""

    address: Value
    row_count: Value
    column_count: Value
    row_stride: Value
    column_stride: Value
    row_major_count: Value
    column_major_count: Value


class RowLoader:
    """A panel is ``lane_count`` columns. Beyond the last row or column, values are arbitrary."""

    def __init__(self, function: Function, dtype_name: str, lane_count: int) -> None:
        self.rows = RowArguments(*function.arguments[: len(RowArguments._fields)])
        self.other_arguments = function.arguments[len(self.rows) :]
        self.panel_count = (self.rows.column_count + (lane_count - 1)) // lane_count
        self._function, self._dtype_name, self._lane_count = function, dtype_name, lane_count
        self.item_bytes = int("".join(filter(str.isdigit, dtype_name)) or 8) // 8
        floats = {"float64": DOUBLE, "float32": FLOAT, "float16": ir.HalfType()}
        self._element = floats.get(dtype_name) or ir.IntType(8 * self.item_bytes)

    def load_strips(self, start: Value, stop: Value, consume: StripConsumer) -> None:
        """Emit loops over all panels of the rows ``start:stop``, in the order of their memory."""
        function, rows = self._function, self.rows
        # At most one of the two counts is positive.
        with (
            function.loop(start, stop.min(rows.row_major_count), STRIP_ROWS) as row,
            function.loop(0, self.panel_count) as panel,
        ):
            consume(panel, row, self._load_row_major(panel, row), True)
        with (
            function.when(start < rows.column_major_count),
            function.loop(0, self.panel_count) as panel,
        ):
            columns = self._get_column_addresses(panel)
            with function.loop(start, stop.min(rows.column_major_count), STRIP_ROWS) as row:
                consume(panel, row, self._load_column_major(columns, row), True)
        remainder = start.max(rows.row_major_count + rows.column_major_count)
        with (
            function.loop(remainder, stop, STRIP_ROWS) as row,
            function.loop(0, self.panel_count) as panel,
        ):
            consume(panel, row, self._load_strided(panel, row), False)

    def create_prefetcher(self, row: Value, step_bytes: Value) -> Callable[[], None]:
        """Each emitted call prefetches ``step_bytes`` more of row-major data, from ``row`` on."""
        step_bytes = step_bytes.min(64).where(self.rows.row_major_count.compare(">", 0), 0)
        address = Variable(self.rows.address + row * self.rows.row_stride)

        def prefetch() -> None:
            address.get().prefetch()
            address.set(address.get() + step_bytes)

        return prefetch

    def clamp_row(self, row: Value) -> Value:
        return row.min(self.rows.row_count - 1)

    def to_float64(self, values: Value) -> Value:
        name = self._dtype_name
        if name == "bfloat16":
            values = values.cast("zext", INT32).apply("shl", 16).cast("bitcast", FLOAT)
        elif not values.is_float and self.item_bytes < 4:
            return self.to_int32(values).cast("sitofp", DOUBLE)
        elif not values.is_float:
            return values.cast("uitofp" if name.startswith("u") else "sitofp", DOUBLE)
        return values.cast("fpext", DOUBLE)

    def to_int32(self, values: Value) -> Value:
        if self._dtype_name == "bool":
            # NumPy reads every nonzero byte as True.
            return values.compare("!=", 0).cast("zext", INT32)
        return values.cast("sext" if self._dtype_name.startswith("i") else "zext", INT32)

    def _get_column_addresses(self, panel: Value) -> list[Value]:
        rows, first = self.rows, panel * self._lane_count
        columns = ((first + lane).min(rows.column_count - 1) for lane in range(self._lane_count))
        return [rows.address + column * rows.column_stride for column in columns]

    def _load_row_major(self, panel: Value, row: Value) -> list[Value]:
        rows, vector = self.rows, ir.VectorType(self._element, self._lane_count)
        first = rows.address + row * rows.row_stride + panel * (self._lane_count * self.item_bytes)
        return [(first + rows.row_stride * index).load(vector) for index in range(STRIP_ROWS)]

    def _load_column_major(self, columns: Sequence[Value], row: Value) -> list[Value]:
        vector = ir.VectorType(self._element, STRIP_ROWS)
        return _transpose([(each + row * self.item_bytes).load(vector) for each in columns])

    def _load_strided(self, panel: Value, row: Value) -> list[Value]:
        """Gathers through memory, because unrolled gathers would double the compile time."""
        function, rows, size = self._function, self.rows, self.item_bytes
        strip = function.allocate_bytes(STRIP_ROWS * self._lane_count * size)
        with function.loop(0, STRIP_ROWS) as index:
            first = rows.address + self.clamp_row(row + index) * rows.row_stride
            with function.loop(0, self._lane_count) as lane:
                column = (panel * self._lane_count + lane).min(rows.column_count - 1)
                value = (first + column * rows.column_stride).load(ir.IntType(8 * size))
                (strip + (index * self._lane_count + lane) * size).store(value)
        vector: Any = ir.VectorType(self._element, self._lane_count)
        return [(strip + i * self._lane_count * size).load(vector) for i in range(STRIP_ROWS)]


def _transpose(columns: list[Value]) -> list[Value]:
    """Turn vectors of `STRIP_ROWS` rows into vectors of columns. The counts are powers of 2."""
    lane_count, half = len(columns), len(columns) // 2
    interleaved = [index for row in range(STRIP_ROWS) for index in (row, row + STRIP_ROWS)]
    vectors = columns
    # Each round of interleaving rotates the bits of an element's index by one.
    for _ in range(lane_count.bit_length() - 1):
        vectors = [
            left.shuffle(right, indices)
            for left, right in zip(vectors[:half], vectors[half:], strict=True)
            for indices in (interleaved[:STRIP_ROWS], interleaved[STRIP_ROWS:])
        ]
    rows = []
    for start in range(0, STRIP_ROWS * lane_count, lane_count):
        index, offset = divmod(start, STRIP_ROWS)
        following = vectors[min(index + 1, lane_count - 1)]
        rows.append(vectors[index].shuffle(following, list(range(offset, offset + lane_count))))
    return rows
