"""The parameters of one kernel, and the layout of its packed data."""

from typing import Literal, NamedTuple

import numpy as np

from streampca.codegen.targets import Target

# "int16" multiplies two rows in each 32-bit lane, and "int8" multiplies four. Both are exact.
type Arithmetic = Literal["float64", "float32", "int16", "int8"]

# The bytes in one packed panel. The three panels of a register tile stay in a 32 kB L1 cache.
PANEL_BYTES = 8192
# The padding keeps panels from competing for the same cache sets.
PANEL_STRIDE = PANEL_BYTES + 64
# The rows that are loaded together. More would evict each other if their stride is a power of 2.
STRIP_ROWS = 8

SCATTER = f"{__package__}.scatter_generator"
PROJECTION = f"{__package__}.projection_generator"
IMPUTATION = f"{__package__}.imputation_generator"
DISTANCES = f"{__package__}.distances_generator"

_LOADABLE_DTYPES = {
    np.dtype(code): np.dtype(code).name for code in np.typecodes["AllInteger"] + "?efd"
}


class KernelSpec(NamedTuple):
    """``generator`` is one of the module names above."""

    generator: str
    dtype_name: str
    arithmetic: Arithmetic
    target: Target

    @property
    def lane_count(self) -> int:
        return self.target.vector_bytes // (8 if self.arithmetic == "float64" else 4)

    @property
    def tile_vectors(self) -> int:
        """The vectors in one row of a register tile.

        The tile's sums and operands use all 16 registers of AVX2, 28 of the 32 of AVX-512, and 31
        of the 32 of NEON. A 16-bit product needs one more, which AVX2 does not have.
        """
        return 2 if (self.arithmetic, self.target.instruction_set) == ("int16", "avx2") else 3

    @property
    def rows_per_lane(self) -> int:
        return {"int16": 2, "int8": 4}.get(self.arithmetic, 1)


def get_byte_arithmetic(target: Target) -> Arithmetic:
    """Return the fastest arithmetic that is exact for 8-bit values."""
    if target.instruction_set == "neon":
        return "float32"
    return "int8" if target.instruction_set == "avx512vnni" else "int16"


def get_loadable_dtype_name(dtype: np.dtype[np.generic]) -> str | None:
    """Return None for a dtype that kernels cannot read, such as one with swapped bytes."""
    return _LOADABLE_DTYPES.get(dtype) or ("bfloat16" if dtype.name == "bfloat16" else None)
