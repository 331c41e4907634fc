"""The CPUs that kernels are generated for."""

import os
from functools import cache
from typing import Literal, NamedTuple

from streampca.errors import StreamPCAError

type InstructionSet = Literal["avx512vnni", "avx512", "avx2", "neon"]

_AVX2_FEATURES = "avx2", "fma", "f16c"
_AVX512_FEATURES = *_AVX2_FEATURES, "avx512f", "avx512vl", "avx512bw", "avx512dq"
# In order of preference.
_REQUIRED_FEATURES: dict[InstructionSet, tuple[str, ...]] = {
    "avx512vnni": (*_AVX512_FEATURES, "avx512vnni"),
    "avx512": _AVX512_FEATURES,
    "avx2": _AVX2_FEATURES,
}


class Target(NamedTuple):
    """``instruction_set`` determines the generated IR. The other fields are passed to LLVM."""

    instruction_set: InstructionSet
    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        # On NEON, a vector is a pair of registers, which gives the register tile of AVX2.
        return 64 if self.instruction_set in ("avx512", "avx512vnni") else 32

    @property
    def tile_rows(self) -> int:
        return self.vector_bytes // 8


@cache
def get_host_target() -> Target | None:
    """Return None if BLAS must be used. ``STREAMPCA_ISA`` can restrict the instruction set."""
    if (limit := os.environ.get("STREAMPCA_ISA")) == "none":
        return None
    if limit and limit not in _REQUIRED_FEATURES:
        choices = ", ".join([*_REQUIRED_FEATURES, "none"])
        raise StreamPCAError(f"STREAMPCA_ISA={limit!r} must be unset or one of {choices}.")
    from llvmlite import binding

    triple, cpu = binding.get_process_triple(), binding.get_host_cpu_name()
    if triple.startswith(("aarch64", "arm64")):
        return Target("neon", triple, cpu, "")
    available = binding.get_host_cpu_features() if triple.startswith("x86_64") else {}
    for name, required in _REQUIRED_FEATURES.items():
        if limit in _REQUIRED_FEATURES and len(required) > len(_REQUIRED_FEATURES[limit]):
            continue
        if all(available.get(feature) for feature in required):
            # With a generic CPU, no instruction is used that a hypervisor may have disabled.
            return Target(name, triple, "x86-64", ",".join(f"+{each}" for each in required))
    return None
