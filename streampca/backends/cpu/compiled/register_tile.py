"""Emits the innermost loop of every kernel: a matrix product whose result stays in registers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from streampca.backends.cpu.compiled.spec import KernelSpec
from streampca.codegen.builder import DOUBLE, FLOAT, INT32, Function, Value, Variable

# The "int8" instruction needs one unsigned operand, so this is added to the right one.
UNSIGNED_BIAS = 128


def get_vector_type(spec: KernelSpec) -> Any:
    element = {"float64": DOUBLE, "float32": FLOAT}.get(spec.arithmetic, INT32)
    return ir.VectorType(element, spec.lane_count)


def multiply_tile(
    function: Function,
    spec: KernelSpec,
    depth: Value,
    vector_count: Value,
    get_left: Callable[[Value, int], Value],
    get_right: Callable[[Value, int], Value],
    consume: Callable[[list[list[Value]]], None],
    on_step: Callable[[], None] | None = None,
) -> None:
    """Pass ``consume`` the sums over ``step < depth`` of left[step, i] · right[step, j].

    ``get_left`` gives the address of a scalar for each of the tile's rows, and ``get_right`` that
    of a vector for ``j < min(vector_count, spec.tile_vectors)``. Each count gets its own loop.
    """
    vector, rows = get_vector_type(spec), range(spec.target.tile_rows)
    # AVX2 has no spare register, so LLVM must not start a row's broadcast before the previous ends.
    needs_barrier = spec.target.instruction_set == "avx2" and "+avx2" in spec.target.features
    for count in range(1, spec.tile_vectors + 1):
        with function.when(vector_count.min(spec.tile_vectors).compare("==", count)):
            zero = function.create_constant(0, vector)
            totals = [[Variable(zero) for _ in range(count)] for _ in rows]
            # A path around the loop would keep zeros in a register that the tile needs.
            with function.loop(0, depth, may_skip=False) as step:
                right = [get_right(step, j).load(vector) for j in range(count)]
                for i in rows:
                    left = get_left(step, i).load(vector.element).broadcast(len(vector))
                    for total, factor in zip(totals[i], right, strict=True):
                        total.set(_multiply_add(spec, left, factor, total.get()))
                    for total in totals[i] if needs_barrier else ():
                        total.set(total.get().call_assembly("", "=x,0,~{memory}"))
                if on_step:
                    on_step()
            consume([[total.get() for total in row] for row in totals])


def _multiply_add(spec: KernelSpec, left: Value, right: Value, total: Value) -> Value:
    if left.is_float:
        return left.multiply_add(right, total)
    if spec.arithmetic == "int8":
        right = right.apply("xor", UNSIGNED_BIAS * 0x01010101 - 2**32)
    if spec.arithmetic == "int8" and "+avx512vnni" in spec.target.features:
        # The instruction is stable, but the signature of LLVM's intrinsic for it is not.
        return total.call_assembly("vpdpbusd $3, $2, $0", "=v,0,v,v", right, left)
    # LLVM recognizes the 16-bit form of this dot product as one instruction, vpmaddwd.
    group, count = spec.rows_per_lane, spec.rows_per_lane * spec.lane_count
    narrow = ir.VectorType(ir.IntType(32 // group), count)
    right = right.apply("bitcast", narrow).cast("zext" if group == 4 else "sext", INT32)
    products = left.apply("bitcast", narrow).cast("sext", INT32) * right
    first, *others = (
        products.shuffle(products, list(range(i, count, group))) for i in range(group)
    )
    return total + sum(others, first)
