"""Operators and control flow over llvmlite's IR builder, so that generators read as loops."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

INT64, INT32, DOUBLE, FLOAT = ir.IntType(64), ir.IntType(32), ir.DoubleType(), ir.FloatType()

type Operand = Value | int | float


class Value:
    """An integer or floating-point value, or a vector of them. Addresses are 64-bit integers."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir, self.type = builder, value, value.type

    @property
    def is_float(self) -> bool:
        return not isinstance(getattr(self.type, "element", self.type), ir.IntType)

    def apply(self, instruction: str, *arguments: Any) -> Value:
        """Emit one of the builder's instructions. A number becomes a constant of this type."""
        converted = [self._to_ir(argument) for argument in arguments]
        return Value(self.builder, getattr(self.builder, instruction)(self.ir, *converted))

    def _to_ir(self, operand: Any) -> Any:
        if isinstance(operand, int | float):
            return self.type(float(operand) if self.is_float else operand)
        return operand.ir if isinstance(operand, Value) else operand

    def __add__(self, other: Operand) -> Value:
        return self.apply("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.apply("fmul" if self.is_float else "mul", other)

    def __floordiv__(self, other: Operand) -> Value:
        return self.apply("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self.apply("urem", other)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("<", other)

    def compare(self, operator: str, other: Operand) -> Value:
        """For floats, every comparison with NaN is true."""
        emit = self.builder.fcmp_unordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, emit(operator, self.ir, self._to_ir(other)))

    def where(self, condition: Value, other: Operand) -> Value:
        """Return this value where ``condition`` holds, and ``other`` elsewhere."""
        return condition.apply("select", self, self._to_ir(other))

    def min(self, other: Operand) -> Value:
        return self.where(self < other, other)

    def max(self, other: Operand) -> Value:
        return self.where(self.compare(">", other), other)

    def cast(self, instruction: str, element: Any) -> Value:
        is_vector = isinstance(self.type, ir.VectorType)
        return self.apply(
            instruction, ir.VectorType(element, len(self.type)) if is_vector else element
        )

    def shuffle(self, other: Value, indices: Sequence[int]) -> Value:
        return self.apply("shuffle_vector", other, ir.VectorType(INT32, len(indices))(indices))

    def broadcast(self, lane_count: int) -> Value:
        undefined = Value(self.builder, ir.VectorType(self.type, lane_count)(ir.Undefined))
        return undefined.set_lane(0, self).shuffle(undefined, [0] * lane_count)

    def sum_lanes(self) -> Value:
        vector = self
        while (half := len(vector.type) // 2) > 0:
            low, high = (vector.shuffle(vector, list(range(i, i + half))) for i in (0, half))
            vector = low + high
        return vector.apply("extract_element", INT32(0))

    def set_lane(self, index: int, value: Value) -> Value:
        return self.apply("insert_element", value, INT32(index))

    def call(self, name: str, *arguments: Value, result_type: Any = None) -> Value:
        """Call the intrinsic ``name`` with this value as its first argument."""
        values, module = [self.ir, *(each.ir for each in arguments)], self.builder.module
        signature = ir.FunctionType(result_type or self.type, [each.type for each in values])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.builder, self.builder.call(function, values))

    def call_assembly(self, text: str, constraints: str, *arguments: Value) -> Value:
        """Emit inline assembly whose first operand, and whose result's type, is this value's."""
        values = [self.ir, *(each.ir for each in arguments)]
        signature = ir.FunctionType(self.type, [each.type for each in values])
        return Value(self.builder, self.builder.asm(signature, text, constraints, values, not text))

    def multiply_add(self, factor: Value, addend: Value) -> Value:
        bits = 64 if self.type.element == DOUBLE else 32
        return self.call(f"llvm.fmuladd.v{len(self.type)}f{bits}", factor, addend)

    def load(self, value_type: Any) -> Value:
        pointer = self.builder.inttoptr(self.ir, value_type.as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1))

    def store(self, value: Value) -> None:
        self.builder.store(value.ir, self.builder.inttoptr(self.ir, value.type.as_pointer()), 1)

    def add_in_memory(self, value: Value) -> None:
        self.store(self.load(value.type) + value)

    def prefetch(self) -> None:
        """Start loading this address into the L2 cache. An invalid address is ignored."""
        read, locality, data = (Value(self.builder, INT32(each)) for each in (0, 2, 1))
        pointer = self.apply("inttoptr", ir.IntType(8).as_pointer())
        pointer.call("llvm.prefetch.p0", read, locality, data, result_type=ir.VoidType())


class Variable:
    """A mutable value, which LLVM keeps in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Function:
    """The function ``kernel``, whose ``arguments`` are all 64-bit integers."""

    def __init__(self, argument_count: int) -> None:
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [INT64] * argument_count)
        function = ir.Function(self.module, signature, "kernel")
        function.attributes.add("nounwind")
        self._builder = ir.IRBuilder(function.append_basic_block())
        self._builder.branch(body := function.append_basic_block())
        self._builder.position_at_end(body)
        self.arguments = [Value(self._builder, argument) for argument in function.args]

    def create_constant(self, value: float, value_type: Any = INT64) -> Value:
        return Value(self._builder, value_type(value or None))

    def allocate_bytes(self, size: int) -> Value:
        with self._builder.goto_entry_block():
            slot = self._builder.alloca(ir.ArrayType(ir.IntType(8), size))
        return Value(self._builder, self._builder.ptrtoint(slot, INT64))

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, *, may_skip: bool = True
    ) -> Iterator[Value]:
        """Like ``for index in range(start, stop, step)``, for a positive ``step``.

        Without ``may_skip``, the range must not be empty.
        """
        builder = self._builder
        counter = Variable(self.create_constant(0) + start)
        body, end = builder.append_basic_block(), builder.append_basic_block()
        if may_skip:
            builder.cbranch((counter.get() < stop).ir, body, end)
        else:
            builder.branch(body)
        builder.position_at_end(body)
        yield (index := counter.get())
        counter.set(index + step)
        builder.cbranch((counter.get() < stop).ir, body, end)
        builder.position_at_end(end)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        block: AbstractContextManager[None] = self._builder.if_then(condition.ir)
        return block

    def finish(self) -> str:
        self._builder.ret_void()
        return str(self.module)
