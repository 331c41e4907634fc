"""The compiled scatter kernel against the BLAS kernel, which locates their crossovers."""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.measurement import print_table, time_best_run
from streampca.backends.base import ScatterSums
from streampca.backends.cpu.backend import BLAS_BACKEND
from streampca.backends.cpu.compiled.scatter import add_fused_scatter
from streampca.backends.cpu.compiled.spec import SCATTER, KernelSpec, get_byte_arithmetic
from streampca.codegen.targets import get_host_target
from streampca.linalg.blocking import get_batch_rows

_FEATURE_COUNTS = 5, 16, 37, 128, 200, 384, 768, 1000, 1536, 2500, 4096


def _measure_speedup(block, arithmetic, target):
    feature_count = block.shape[1]
    center, sums = (
        np.full(feature_count, 128.0),
        ScatterSums(np.zeros((feature_count,) * 2), np.zeros(feature_count)),
    )
    spec = KernelSpec(SCATTER, block.dtype.name, arithmetic, target)
    blas = partial(BLAS_BACKEND.add_scatter, single=arithmetic == "float32", check_cancelled=None)
    kernels = blas, partial(add_fused_scatter, spec, check_cancelled=None)
    with threadpool_limits(1):
        slow, fast = (time_best_run(partial(k, sums, block, center, None), 7)[0] for k in kernels)
    return f"{slow / fast:.2f}×, {block.size * feature_count / fast / 1e9:.0f}"


def run_kernels(directory, scale, peers):
    """One block on one core: the speed relative to the BLAS kernel, and GFLOP/s.

    For AVX2 on a newer CPU, set STREAMPCA_ISA=avx2 and OPENBLAS_CORETYPE=Haswell.
    """
    import scipy.linalg  # noqa: F401  # threadpoolctl limits only libraries that are loaded.

    if not (target := get_host_target()):
        print("No kernels are generated for this CPU.")
        return

    def iterate_results():
        for feature_count in _FEATURE_COUNTS if scale >= 0.1 else _FEATURE_COUNTS[:2]:
            row_count = max(256, int(scale * max(4096, get_batch_rows(feature_count, 4))))
            values = np.random.default_rng(0).integers(0, 256, (row_count, feature_count), "u1")
            cases = (
                (values.astype("f4"), "float64"),
                (values.astype("f4", order="F"), "float64"),
                (values.astype("f4"), "float32"),
                (values, get_byte_arithmetic(target)),
            )
            yield feature_count, *(_measure_speedup(*case, target) for case in cases)

    header = f"p, {target.instruction_set}", "double", "double, column-major", "single", "8-bit"
    print_table(header, iterate_results())
