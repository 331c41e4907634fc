"""The parameters of a thin product's kernel."""

from typing import NamedTuple

from streampca.codegen.targets import Target

# The vectors that a kernel multiplies at once.
VECTOR_COUNT = 8
# Four that describe the rows, and then origin, operand, out, shift, weights and sums.
ARGUMENT_COUNT = 10


class ThinSpec(NamedTuple):
    """The sizes are those of a stored float, and of a float in the operand and the result."""

    is_dense: bool
    stored_bytes: int
    working_bytes: int
    target: Target
    generator: str = f"{__package__}.generator"
