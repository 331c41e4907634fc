"""Emits the fused scatter kernel.

Each run of rows is cast, centered, weighted, summed and packed into panels in one pass, and then
multiplied while it is in cache (Goto and van de Geijn, 2008). Sums have three levels, to keep their
rounding errors small: one run, `_RUNS_PER_FLUSH` runs in the workspace, and the output.
"""

from llvmlite import ir

from streampca.backends.cpu.compiled.arguments import ScatterWorkspace
from streampca.backends.cpu.compiled.loading import RowArguments, RowLoader
from streampca.backends.cpu.compiled.register_tile import UNSIGNED_BIAS, multiply_tile
from streampca.backends.cpu.compiled.spec import (
    PANEL_BYTES,
    PANEL_STRIDE,
    KernelSpec,
)
from streampca.codegen.builder import DOUBLE, FLOAT, INT32, Function, Value

_RUNS_PER_FLUSH = 32
# This many left panels stay in the L2 cache while the right panels pass through it.
_BAND_PANELS = 24


def generate_kernel(spec: KernelSpec) -> str:
    return _ScatterGenerator(spec).generate()


class _ScatterGenerator:
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.lanes = spec, spec.lane_count
        self.function = Function(len(RowArguments._fields) + len(ScatterWorkspace._fields) + 5)
        self.loader = RowLoader(self.function, spec.dtype_name, self.lanes)
        self.rows, self.panel_count = self.loader.rows, self.loader.panel_count
        *workspace, self.center, self.factors, self.factor_stride, self.scatter, self.sums = (
            self.loader.other_arguments
        )
        self.workspace = ScatterWorkspace(*workspace)
        self.doubles = ir.VectorType(DOUBLE, self.lanes)
        self.run_rows = PANEL_BYTES // spec.target.vector_bytes * spec.rows_per_lane

    def generate(self) -> str:
        function, rows, workspace = self.function, self.rows, self.workspace
        with function.loop(0, self.panel_count * self.lanes) as column:
            value = (self.center + column.min(rows.column_count - 1) * 8).load(DOUBLE)
            (workspace.center + column * 8).store(value)
        flush_rows = _RUNS_PER_FLUSH * self.run_rows
        with function.loop(0, rows.row_count, flush_rows) as first_row:
            with function.loop(workspace.run_sums, workspace.end, 8 * self.lanes) as address:
                address.store(function.create_constant(0, self.doubles))
            last_row = (first_row + flush_rows).min(rows.row_count)
            with function.loop(first_row, last_row, self.run_rows) as start:
                stop = (start + self.run_rows).min(last_row)
                self.loader.load_strips(start, stop, self._pack_strip)
                with function.loop(0, self.panel_count * 8 * self.lanes, 8 * self.lanes) as offset:
                    run_sums = workspace.run_sums + offset
                    (workspace.sums + offset).add_in_memory(run_sums.load(self.doubles))
                    run_sums.store(function.create_constant(0, self.doubles))
                self._multiply_run(start, stop)
            self._flush()
        return function.finish()

    def _pack_strip(self, panel: Value, row: Value, values: list[Value], is_full: bool) -> None:
        spec, workspace, group = self.spec, self.workspace, self.spec.rows_per_lane
        center = (workspace.center + panel * (8 * self.lanes)).load(self.doubles)
        terms, packed = [], []
        for index, vector in enumerate(values):
            if group > 1:
                term = centered = self.loader.to_int32(vector) - center.cast("fptosi", INT32)
            else:
                factor = self.factors + self.loader.clamp_row(row + index) * self.factor_stride
                factor = factor.load(DOUBLE).broadcast(self.lanes)
                centered = (self.loader.to_float64(vector) - center) * factor
                term = centered * factor
            if not is_full:
                exists = row + index < self.rows.row_count
                term, centered = term.where(exists, 0), centered.where(exists, 0)
            terms.append(term)
            packed.append(
                centered.cast("fptrunc", FLOAT) if spec.arithmetic == "float32" else centered
            )
        while len(terms) > 1:
            terms = [left + right for left, right in zip(terms[::2], terms[1::2], strict=True)]
        (workspace.run_sums + panel * (8 * self.lanes)).add_in_memory(_to_float64(terms[0]))
        size = spec.target.vector_bytes
        address = workspace.panels + panel * PANEL_STRIDE + row % self.run_rows // group * size
        for start in range(0, len(packed), group):
            (address + start // group * size).store(_interleave_rows(packed[start : start + group]))

    def _multiply_run(self, start: Value, stop: Value) -> None:
        function, spec, rows, panel_count = self.function, self.spec, self.rows, self.panel_count
        tile_rows, size = spec.target.tile_rows, spec.target.vector_bytes
        depth = (stop - start + (spec.rows_per_lane - 1)) // spec.rows_per_lane
        # While this run is multiplied, the next one is prefetched at an even rate.
        tile_count = (panel_count * (panel_count + 3) // (2 * spec.tile_vectors)).max(1)
        step_bytes = (
            rows.row_stride * spec.rows_per_lane // (tile_count * (self.lanes // tile_rows))
        )
        prefetch = self.loader.create_prefetcher(stop, step_bytes + 1)
        with function.loop(0, panel_count, _BAND_PANELS) as band:
            band_stop = (band + _BAND_PANELS).min(panel_count)
            row_stop = (band_stop * self.lanes).min(rows.column_count)
            with (
                function.loop(0, band_stop, spec.tile_vectors) as panel,
                function.loop(panel.max(band) * self.lanes, row_stop, tile_rows) as row,
            ):
                row_panel, lane = row // self.lanes, row % self.lanes
                left = (
                    self.workspace.panels + row_panel * PANEL_STRIDE + lane * (size // self.lanes)
                )
                right = self.workspace.panels + panel * PANEL_STRIDE
                out = self._get_product_address(row, panel)

                def add_products(totals: list[list[Value]]) -> None:
                    for i, vectors in enumerate(totals):
                        for j, total in enumerate(vectors):
                            address = out + (j * self.lanes + i) * 8 * self.lanes
                            address.add_in_memory(_to_float64(total))

                multiply_tile(
                    function,
                    spec,
                    depth,
                    row_panel - panel + 1,
                    lambda step, i: left + step * size + i * size // self.lanes,
                    lambda step, j: right + step * size + j * PANEL_STRIDE,
                    add_products,
                    prefetch,
                )

    def _get_product_address(self, row: Value, panel: Value) -> Value:
        """The lower triangle is stored as square blocks, one panel wide, in row-major order."""
        row_panel = row // self.lanes
        block = row_panel * (row_panel + 1) // 2 + panel
        return self.workspace.products + (block * self.lanes + row % self.lanes) * (8 * self.lanes)

    def _flush(self) -> None:
        function, lanes, column_count = self.function, self.lanes, self.rows.column_count

        def add_products(row: Value, column: Value, value_type: object) -> None:
            address = self._get_product_address(row, column // lanes) + column % lanes * 8
            products = address.load(value_type)
            if self.spec.arithmetic == "int8":
                bias = (self.workspace.sums + row * 8).load(DOUBLE) * UNSIGNED_BIAS
                products -= bias if value_type is DOUBLE else bias.broadcast(lanes)
            (self.scatter + (row * column_count + column) * 8).add_in_memory(products)

        with function.loop(0, column_count) as row:
            (self.sums + row * 8).add_in_memory((self.workspace.sums + row * 8).load(DOUBLE))
            with function.loop(0, row - row % lanes, lanes) as column:
                add_products(row, column, self.doubles)
            with function.loop(row - row % lanes, row + 1) as column:
                add_products(row, column, DOUBLE)


def _to_float64(vector: Value) -> Value:
    return vector.cast("fpext" if vector.is_float else "sitofp", DOUBLE)


def _interleave_rows(rows: list[Value]) -> Value:
    """Put the low bits of consecutive rows into one 32-bit lane."""
    if len(rows) == 1:
        return rows[0]
    bits = 32 // len(rows)
    first, *others = (
        row.apply("and_", 2**bits - 1).apply("shl", index * bits) for index, row in enumerate(rows)
    )
    return sum(others, first)
