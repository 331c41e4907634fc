"""Compiling a kernel to machine code, which is cached on disk."""

import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any, Protocol

from streampca.codegen.targets import Target


class KernelSpec(Protocol):
    """A hashable value, whose repr determines the code."""

    @property
    def generator(self) -> str:
        """The name of a module whose ``generate_kernel(spec)`` returns IR for ``kernel``."""

    @property
    def target(self) -> Target: ...


_DIGEST_BYTES = 32
_kernels: dict[KernelSpec, Callable[..., None]] = {}
_lock = threading.Lock()


def load_kernel(spec: KernelSpec, argument_count: int) -> Callable[..., None]:
    """Return a function of 64-bit integers that releases the GIL and checks no bounds."""
    if spec not in _kernels:
        with _lock:
            if spec not in _kernels:
                _kernels[spec] = _link_kernel(spec, argument_count)
    return _kernels[spec]


def create_target_machine(target: Target) -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )


def generate_module(spec: KernelSpec, machine: Any) -> Any:
    from llvmlite import binding

    module = binding.parse_assembly(import_module(spec.generator).generate_kernel(spec))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # The generators vectorize and unroll, so the full pipeline would only take longer.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return module


def _link_kernel(spec: KernelSpec, argument_count: int) -> Callable[..., None]:
    from llvmlite import binding

    machine, path = create_target_machine(spec.target), _get_cache_path(spec)
    if (code := _read_cached_code(path)) is None:
        code = machine.emit_object(generate_module(spec, machine))
        _write_cached_code(path, code)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    # The engine owns the code, which a daemon thread may still run while the interpreter exits.
    engine.detach()
    kernel: Callable[..., None] = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * argument_count)(
        address
    )
    return kernel


def _get_cache_path(spec: KernelSpec) -> Path:
    from platformdirs import user_cache_path

    digest = _compute_source_digest(spec.generator.rpartition(".")[0])
    key = hashlib.sha256(digest + repr(spec).encode()).hexdigest()[:32]
    return user_cache_path("streampca") / f"{key}.kernel"


@cache
def _compute_source_digest(package: str) -> bytes:
    """It covers the generator's package and this one, so that any edit invalidates the cache."""
    import llvmlite

    digest = hashlib.sha256(llvmlite.__version__.encode())
    for directory in files(package), files():
        for path in sorted(directory.iterdir(), key=str):
            digest.update(path.read_bytes() if path.is_file() else b"")
    return digest.digest()


def _read_cached_code(path: Path) -> bytes | None:
    """A damaged object file would crash the process, so each one starts with its digest."""
    with suppress(OSError):
        content = path.read_bytes()
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            return code
    return None


def _write_cached_code(path: Path, code: bytes) -> None:
    """The digest makes a partial write harmless. Without a cache, each process compiles."""
    with suppress(OSError):
        os.makedirs(path.parent, 0o700, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
