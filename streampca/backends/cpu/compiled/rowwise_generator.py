"""The parts of a kernel that maps each row to a few values: centering, and matrix products."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from streampca.backends.cpu.compiled.loading import RowArguments, RowLoader
from streampca.backends.cpu.compiled.register_tile import multiply_tile
from streampca.backends.cpu.compiled.spec import PANEL_BYTES, KernelSpec
from streampca.codegen.builder import DOUBLE, INT64, Function, Value


class RowwiseGenerator:
    """The arguments are those of `rowwise._call_kernel`, and then ``other_arguments``.

    A buffer holds one run of rows in float64, with ``stride`` bytes for each row.
    """

    def __init__(self, spec: KernelSpec, other_argument_count: int) -> None:
        self.spec, self.lanes, self.vector_bytes = spec, spec.lane_count, spec.target.vector_bytes
        self.function = Function(len(RowArguments._fields) + 4 + other_argument_count)
        self.loader = RowLoader(self.function, spec.dtype_name, self.lanes)
        self.rows, self.doubles = self.loader.rows, ir.VectorType(DOUBLE, self.lanes)
        self.run_rows, self.stride, self.vectors, self.centered, *self.other_arguments = (
            self.loader.other_arguments
        )

    def load_vector(self, index: int, offset: Value) -> Value:
        """Load part of one of the per-column ``vectors``, ``offset`` bytes from its start."""
        return (self.vectors + self.stride * index + offset).load(self.doubles)

    @contextmanager
    def loop_over_runs(self) -> Iterator[tuple[Value, Value]]:
        """Yield each run's first row and row count, with its rows in the buffer ``centered``."""
        with self.function.loop(0, self.rows.row_count, self.run_rows) as start:
            stop = (start + self.run_rows).min(self.rows.row_count)

            def center_strip(panel: Value, row: Value, values: list[Value], _: bool) -> None:
                offset = panel * self.vector_bytes
                origin, fill, mask, remainder = (self.load_vector(i, offset) for i in range(4))
                for index, vector in enumerate(values):
                    centered = self.loader.to_float64(vector) - origin
                    centered = fill.where(centered.compare("uno", centered), centered)
                    # A comparison with 0 would occupy a register that the product needs.
                    bits = centered.cast("bitcast", INT64).apply(
                        "and_", mask.cast("bitcast", INT64)
                    )
                    centered = bits.cast("bitcast", DOUBLE) - remainder
                    (self.centered + (row - start + index) * self.stride + offset).store(centered)

            self.loader.load_strips(start, stop, center_strip)
            yield start, stop - start

    def multiply(
        self,
        buffer: Value,
        row_count: Value,
        matrix: Value,
        shape: tuple[Value, Value],
        out: Value,
        *,
        accumulates: bool = False,
        is_lower: bool = False,
        on_step: Callable[[], None] | None = None,
    ) -> None:
        """Write or add ``buffer @ matrix`` to the buffer ``out``.

        ``matrix`` is from `rowwise.pack_matrix`. ``is_lower`` skips its zeros above the diagonal.
        """
        function, size, (depth, width) = self.function, self.vector_bytes, shape
        group_columns = self.spec.tile_vectors * self.lanes
        panel_rows = PANEL_BYTES // size
        with (
            function.loop(0, width, group_columns) as column,
            function.loop(start := column * int(is_lower), depth, panel_rows) as first,
            function.loop(0, row_count, self.spec.target.tile_rows) as row,
        ):
            left = buffer + row * self.stride + first * 8
            right = matrix + (column * depth + first * group_columns) * 8

            def write_tile(totals: list[list[Value]]) -> None:
                has_terms = first.compare(">", start - int(accumulates))
                for condition, write in (
                    (has_terms, Value.add_in_memory),
                    (has_terms.apply("not_"), Value.store),
                ):
                    with function.when(condition):
                        for i, vectors in enumerate(totals):
                            for j, total in enumerate(vectors):
                                write(out + (row + i) * self.stride + column * 8 + j * size, total)

            multiply_tile(
                function,
                self.spec,
                (depth - first).min(panel_rows),
                (width - column + (self.lanes - 1)) // self.lanes,
                lambda step, i: left + self.stride * i + step * 8,
                lambda step, j: right + step * (8 * group_columns) + j * size,
                write_tile,
                on_step,
            )

    def create_prefetcher(self, start: Value) -> Callable[[], None]:
        """For the first product of the run at ``start``, which has a step for each column."""
        step_bytes = self.loader.item_bytes * self.spec.target.tile_rows
        # Two runs are too close for narrow rows: memory answers after about 2 kB are processed.
        lead_rows = self.run_rows + self.function.create_constant(2048) // self.rows.row_stride.max(
            1
        )
        return self.loader.create_prefetcher(
            start + lead_rows, self.function.create_constant(step_bytes)
        )
