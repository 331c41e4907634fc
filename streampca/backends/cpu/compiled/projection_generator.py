"""Emits the kernel that writes ``(rows − center) @ matrix``."""

from streampca.backends.cpu.compiled.rowwise_generator import RowwiseGenerator
from streampca.backends.cpu.compiled.spec import KernelSpec
from streampca.codegen.builder import DOUBLE, FLOAT, Variable


def generate_kernel(spec: KernelSpec) -> str:
    generator = RowwiseGenerator(spec, 6)
    function, rows, lanes = generator.function, generator.rows, generator.lanes
    scores, matrix, score_count, out, out_item_bytes, checksum = generator.other_arguments
    last_column = (score_count - 1) // lanes * lanes
    # A row's last vector extends into later rows, so the final rows are written as scalars.
    vector_stop = rows.row_count - (score_count + (lanes - 1)) // score_count
    with generator.loop_over_runs() as (start, row_count):
        shape, prefetch = (rows.column_count, score_count), generator.create_prefetcher(start)
        generator.multiply(generator.centered, row_count, matrix, shape, scores, on_step=prefetch)
        # NaN and infinity propagate to every score of their row, even through zeros.
        total = Variable(checksum.load(DOUBLE))
        with function.loop(0, row_count, 2) as row:
            first, second = (
                scores + r * generator.stride for r in (row, (row + 1).min(row_count - 1))
            )
            total.set(total.get() + (first.load(DOUBLE) + second.load(DOUBLE)))
        checksum.store(total.get())
        vector_rows = (vector_stop - start).min(row_count).max(0)
        for size, element in (8, DOUBLE), (4, FLOAT):
            with function.when(out_item_bytes.compare("==", size)):
                # From right to left, so that the excess of each last vector is overwritten.
                with (
                    function.loop(0, last_column + 1, lanes) as distance,
                    function.loop(0, vector_rows) as row,
                ):
                    column = last_column - distance
                    value = (scores + row * generator.stride + column * 8).load(generator.doubles)
                    address = out + ((start + row) * score_count + column) * size
                    address.store(value.cast("fptrunc", element))
                with (
                    function.loop(vector_rows, row_count) as row,
                    function.loop(0, score_count) as column,
                ):
                    value = (scores + row * generator.stride + column * 8).load(DOUBLE)
                    address = out + ((start + row) * score_count + column) * size
                    address.store(value.cast("fptrunc", element))
    return function.finish()
