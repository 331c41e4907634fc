"""Emits the kernel of `rowwise.split_missing_values`."""

from llvmlite import ir

from streampca.backends.cpu.compiled.rowwise_generator import RowwiseGenerator
from streampca.backends.cpu.compiled.spec import KernelSpec
from streampca.codegen.builder import DOUBLE, INT64, Variable


def generate_kernel(spec: KernelSpec) -> str:
    generator = RowwiseGenerator(spec, 6)
    function, doubles, size = generator.function, generator.doubles, generator.vector_bytes
    # `offsets` lists the byte offsets of the current row's NaN. All rows have `out_stride` bytes.
    offsets, weights, out, out_stride, cross, pairs = generator.other_arguments
    row_bytes = generator.rows.column_count * 8
    with generator.loop_over_runs() as (start, row_count), function.loop(0, row_count) as row:
        source, target = (
            generator.centered + row * generator.stride,
            out + (start + row) * out_stride,
        )
        end = Variable(offsets)
        with function.loop(0, row_bytes, size) as offset:
            values = (source + offset).load(doubles)
            is_nan = values.compare("uno", values)
            (target + offset).store(values.where(is_nan.apply("not_"), 0))
            has_nan = is_nan.apply("bitcast", ir.IntType(generator.lanes)).compare("!=", 0)
            with function.when(has_nan), function.loop(offset, offset + size, 8) as column:
                value = (source + column).load(DOUBLE)
                end.get().store(column)
                end.set((end.get() + 8).where(value.compare("uno", value), end.get()))
        weight = (weights + (start + row) * 8).load(DOUBLE)
        with function.loop(offsets, end.get(), 8) as entry:
            first = entry.load(INT64) // 8 * out_stride
            with function.loop(0, row_bytes, size) as offset:
                values = (target + offset).load(doubles) * weight.broadcast(generator.lanes)
                (cross + first + offset).add_in_memory(values)
            with function.loop(offsets, end.get(), 8) as other:
                (pairs + first + other.load(INT64)).add_in_memory(weight)
    return function.finish()
