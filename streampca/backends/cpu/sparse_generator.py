"""The sparse kernel, which adds Σw·xxᵀ and Σw·x of canonical CSR rows. It checks no bounds.

It sorts the stored values by column, so that the output row being updated stays in cache.
"""

from llvmlite import ir

from streampca.codegen.builder import DOUBLE, INT32, INT64, Function, Value, Variable

# An entry is a stored value times its weight, and the range of its row's values up to itself.
_ENTRY_BYTES = 16
_LANES = 4
# The longest run of additions, and the most runs that are added without compensation. Count data
# has few distinct values, so its rounding errors do not cancel.
_RUN_LENGTH, _MAX_PLAIN_RUNS = 64, 4
# How many entries ahead a row is prefetched. The scratch array has this many spare ones.
_PREFETCH_DISTANCE = 4
_VECTOR = ir.VectorType(DOUBLE, _LANES)


def generate_kernel(_: object) -> str:
    function = Function(12)
    generator = _SparseGenerator(function)
    generator.sort_entries()
    generator.add_columns()
    return function.finish()


def _load_index(address: Value) -> Value:
    return address.load(INT32).cast("zext", INT64)


class _SparseGenerator:
    def __init__(self, function: Function) -> None:
        self._function, arguments = function, function.arguments
        self._data, self._indices, self._indptr, self._weights = arguments[:4]
        self._starts, self._entries, self._run_sums, self._errors = arguments[4:8]
        self._out, self._column_sums, self._row_count, self._column_count = arguments[8:]

    def sort_entries(self) -> None:
        """A counting sort, after which a column's entries are ``starts[column : column + 2]``."""
        function, starts = self._function, self._starts
        with function.loop(0, _load_index(self._indptr + self._row_count * 4)) as position:
            column = _load_index(self._indices + position * 4)
            (starts + column * 8 + 16).add_in_memory(function.create_constant(1))
        with function.loop(1, self._column_count + 1) as column:
            (starts + column * 8 + 8).add_in_memory((starts + column * 8).load(INT64))
        with function.loop(0, self._row_count) as row:
            first, stop = (_load_index(self._indptr + (row + i) * 4) for i in (0, 1))
            weight = (self._weights + row * 8).load(DOUBLE)
            with function.loop(first, stop) as position:
                cursor = starts + _load_index(self._indices + position * 4) * 8 + 8
                cursor.store((index := cursor.load(INT64)) + 1)
                entry = self._entries + index * _ENTRY_BYTES
                entry.store((self._data + position * 8).load(DOUBLE) * weight)
                (entry + 8).store(first.cast("trunc", INT32))
                (entry + 12).store((position + 1).cast("trunc", INT32))
                (entry + 64).prefetch()

    def add_columns(self) -> None:
        function = self._function
        with function.loop(0, self._column_count) as column:
            first, stop = ((self._starts + (column + i) * 8).load(INT64) for i in (0, 1))
            is_long = (stop - first).compare(">", _MAX_PLAIN_RUNS * _RUN_LENGTH)
            out_row = self._out + column * self._column_count * 8
            sum_error = self._errors + self._column_count * 8
            sum_error.store(function.create_constant(0, DOUBLE))
            with function.loop(first, stop, _RUN_LENGTH) as run_start:
                total = Variable(function.create_constant(0, DOUBLE))
                with function.loop(run_start, stop.min(run_start + _RUN_LENGTH)) as index:
                    entry = self._entries + index * _ENTRY_BYTES
                    self._prefetch_row(entry + _PREFETCH_DISTANCE * _ENTRY_BYTES)
                    # The output row arrives from memory while the run is summed.
                    (out_row + ((index - first) * 128).min(column * 8)).prefetch()
                    total.set(total.get() + entry.load(DOUBLE))
                    self._add_scaled_row(entry)
                _add_compensated(self._column_sums + column * 8, sum_error, total.get())
                for condition, is_compensated in (is_long, True), (is_long.apply("not_"), False):
                    with function.when(condition):
                        self._flush_run(out_row, column + 1, is_compensated)
            with function.when(is_long), function.loop(0, column + 1) as index:
                (self._errors + index * 8).store(function.create_constant(0, DOUBLE))

    def _prefetch_row(self, entry: Value) -> None:
        first = _load_index(entry + 8)
        for array, size, line_count in (self._data, 8, 4), (self._indices, 4, 2):
            for line in range(line_count):
                (array + first * size + 64 * line).prefetch()

    def _add_scaled_row(self, entry: Value) -> None:
        factor, first, stop = entry.load(DOUBLE), _load_index(entry + 8), _load_index(entry + 12)
        function, split = self._function, stop - (stop - first) % _LANES
        with function.loop(first, split, _LANES) as position:
            self._add_products(factor, [position + lane for lane in range(_LANES)])
        # Repeating the last position stores the same sum again, and avoids an unpredictable loop.
        with function.when(split < stop):
            self._add_products(factor, [(stop - 1).min(split + i) for i in range(_LANES - 1)])

    def _add_products(self, factor: Value, positions: list[Value]) -> None:
        """A row's columns are distinct, so every sum can be loaded before any is stored."""
        targets = [self._run_sums + _load_index(self._indices + each * 4) * 8 for each in positions]
        sums = [
            (self._data + position * 8)
            .load(DOUBLE)
            .call("llvm.fmuladd.f64", factor, target.load(DOUBLE))
            for position, target in zip(positions, targets, strict=True)
        ]
        for target, total in zip(targets, sums, strict=True):
            target.store(total)

    def _flush_run(self, out_row: Value, length: Value, is_compensated: bool) -> None:
        split = length - length % _LANES
        for start, stop, step, kind in (0, split, _LANES, _VECTOR), (split, length, 1, DOUBLE):
            with self._function.loop(start, stop, step) as column:
                source, target = self._run_sums + column * 8, out_row + column * 8
                if is_compensated:
                    _add_compensated(target, self._errors + column * 8, source.load(kind))
                else:
                    target.add_in_memory(source.load(kind))
                source.store(self._function.create_constant(0, kind))


def _add_compensated(total_address: Value, error_address: Value, term: Value) -> None:
    """One step of Kahan summation."""
    total, term = total_address.load(term.type), term - error_address.load(term.type)
    total_address.store(new_total := total + term)
    error_address.store((new_total - total) - term)
