"""The suites for sparse and for wide data."""

import math

from benchmarks.measurement import (
    compare_implementations,
    format_result,
    measure_implementation,
    print_table,
)
from benchmarks.workloads import SPARSE, WIDE, Workload

_ITERATIVE_PEERS = (
    "dask-ml",
    "svd_compressed",
    "svd_compressed in memory",
    "sklearn randomized in memory",
)
_TOLERANCE, _TIMEOUT_SECONDS, _MAX_ATTEMPTS = 1e-6, 60, 3


def run_sparse(directory, scale, peers):
    """The top 50 components of a CSR matrix in memory."""
    names = ["streampca", *(name for name in ("scanpy", "sklearn PCA in memory") if name in peers)]
    compare_implementations([workload.scale(scale) for workload in SPARSE], directory, names)


def _measure_to_tolerance(name, path, expected):
    """Format the first run within _TOLERANCE. The error decreases geometrically per iteration."""
    iterations = 3
    for _ in range(_MAX_ATTEMPTS):
        try:
            result = measure_implementation(
                name, path, expected, 1, _TIMEOUT_SECONDS, iterations=iterations
            )
        except TimeoutError:
            return f"over {_TIMEOUT_SECONDS} s at {iterations} iterations"
        except MemoryError:
            return "out of memory"
        formatted = result and f"{format_result(result)}, {iterations} iterations"
        if result is None or result.error <= _TOLERANCE:
            break
        iteration_factor = math.log(_TOLERANCE) / math.log(min(result.error, 0.5))
        iterations = max(iterations + 1, round(iterations * iteration_factor))
    return formatted or ""


def _measure_peer(name, path, expected, repeats):
    if name not in _ITERATIVE_PEERS:
        return format_result(measure_implementation(name, path, expected, repeats))
    # These peers take no sparse matrix.
    return "" if path.suffix == ".npz" else _measure_to_tolerance(name, path, expected)


def run_wide(directory, scale, peers):
    """The top 10 components of wide data on disk, and the top 100 of TF-IDF in memory.

    Iterative peers run until the error is 1e-6.
    """
    peer_names = [name for name in (*_ITERATIVE_PEERS, "sklearn ARPACK in memory") if name in peers]

    def iterate_results():
        for workload in (workload.scale(scale) for workload in WIDE):
            path = workload.materialize(directory)
            expected = workload.load_expected_variances(directory)
            # Like every sparse matrix in memory, this short job takes the best of three runs.
            repeats = 3 if path.suffix == ".npz" else 1
            result = measure_implementation("streampca", path, expected, repeats)
            peer_columns = (_measure_peer(name, path, expected, repeats) for name in peer_names)
            yield workload.name, f"{format_result(result)}, {result.solver_summary}", *peer_columns

    print_table(["seconds, peak memory, error", "streampca", *peer_names], iterate_results())


def run_limits(directory, scale, peers):
    """The Gram and scatter solvers at the sizes that they must reach in 1 GB and 8 GB."""
    cases = [
        (Workload("zarr", 500, 262_144, "float64", spectrum="power"), "gram", "1GB"),
        (WIDE[1], "scatter", None),
    ]

    def iterate_results():
        for workload, solver, memory in cases:
            workload = workload.scale(scale)
            result = measure_implementation(
                "streampca",
                workload.materialize(directory),
                workload.load_expected_variances(directory),
                1,
                solver=solver,
                memory=memory,
            )
            yield workload.name, result.solver_summary, format_result(result)

    print_table(["workload", "solver", "seconds, peak memory, error"], iterate_results())
