"""Emits the kernel that writes the three sums of squares of `rowwise.compute_squared_distances`."""

from streampca.backends.cpu.compiled.rowwise_generator import RowwiseGenerator
from streampca.backends.cpu.compiled.spec import KernelSpec
from streampca.codegen.builder import Value, Variable


def generate_kernel(spec: KernelSpec) -> str:
    generator = RowwiseGenerator(spec, 8)
    function, doubles, size = generator.function, generator.doubles, generator.vector_bytes
    scaled, scores, matrix, transpose, score_count, whitener, rank, out = generator.other_arguments
    centered, feature_count = generator.centered, generator.rows.column_count
    with generator.loop_over_runs() as (start, row_count):

        def sum_squares(
            buffer: Value, width: Value, index: int, weights: int | None = None
        ) -> None:
            with function.loop(0, row_count) as row:
                total = Variable(function.create_constant(0, doubles))
                with function.loop(0, width * 8, size) as offset:
                    term = (buffer + row * generator.stride + offset).load(doubles)
                    factor = (
                        term if weights is None else term * generator.load_vector(weights, offset)
                    )
                    total.set(term.multiply_add(factor, total.get()))
                (out + ((start + row) * 3 + index) * 8).store(total.get().sum_lanes())

        with function.loop(0, feature_count * 8, size) as offset:
            factors, shift = generator.load_vector(4, offset), generator.load_vector(5, offset)
            with function.loop(offset, row_count * generator.stride, generator.stride) as index:
                (scaled + index).store((centered + index).load(doubles) * factors + shift)
        shape, prefetch = (feature_count, score_count), generator.create_prefetcher(start)
        generator.multiply(scaled, row_count, matrix, shape, scores, on_step=prefetch)
        generator.multiply(scores, row_count, transpose, shape[::-1], scaled, accumulates=True)
        sum_squares(scaled, feature_count, 0)
        sum_squares(scores, score_count, 1, weights=6)
        shape = feature_count, rank
        generator.multiply(centered, row_count, whitener, shape, scores, is_lower=True)
        sum_squares(scores, rank, 2)
    return function.finish()
