"""Timing each implementation in a separate process, which isolates its peak memory."""

import json
import math
import os
import platform
import resource
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Repeats stop when their total time exceeds this. The first call may include JIT compilation, so
# it is repeated unless it took twice this time.
_REPEAT_BUDGET_SECONDS = 4


def time_best_run(call, repeats=3):
    times = []
    while len(times) < repeats and (
        sum(times) < _REPEAT_BUDGET_SECONDS
        or (len(times) == 1 and times[0] < 2 * _REPEAT_BUDGET_SECONDS)
    ):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def compute_relative_error(variances, expected):
    return float(np.abs(np.asarray(variances) / expected - 1).max())


class Result(NamedTuple):
    seconds: float
    megabytes: float
    error: float
    solver_summary: str


def _warm_page_cache(path):
    """Read every file, so that the first implementation's time does not include disk reads."""
    buffer = bytearray(2**22)
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with open(file, "rb", buffering=0) as handle:
            while handle.readinto(buffer):
                pass


def measure_implementation(
    implementation, path, expected, repeats=3, timeout=None, cold_cache=False, **options
):
    """Return a Result, or None if the implementation is not installed or rejects the format."""
    if not cold_cache:
        _warm_page_cache(Path(path))
    outputs = run_in_subprocess(
        [implementation, str(path), len(expected), repeats, options], timeout
    )
    if outputs is None:
        return None
    seconds, peak_megabytes, variances, solver_summary = outputs
    return variances and Result(
        seconds, peak_megabytes, compute_relative_error(variances, expected), solver_summary
    )


def run_in_subprocess(job, timeout):
    """Return ``time_job(*job)``, or None if the implementation is not installed."""
    implementation, path, *_ = job
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.measurement", json.dumps(job)]
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parents[1], timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if process.returncode:
        if "ModuleNotFoundError" in process.stderr:
            return None
        if "MemoryError" in process.stderr:
            raise MemoryError(f"{implementation} ran out of memory on {path}")
        raise RuntimeError(f"{implementation} failed on {path}:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def time_job(name, path, component_count, repeats, options):
    from benchmarks.implementations import IMPLEMENTATIONS, open_data

    call = IMPLEMENTATIONS[name](**options)
    if path.endswith(".npz"):
        open_data(path)
    seconds, variances = time_best_run(lambda: call(path, component_count), repeats)
    variance_list = None if variances is None else [float(value) for value in variances]
    return seconds, _get_peak_megabytes(), variance_list, getattr(call, "solver_summary", "")


def format_result(result):
    return "" if result is None else "{:.2f} s, {:,.0f} MB, {:.0e}".format(*result)


def compare_implementations(workloads, directory, names):
    results = {}

    def iterate_results():
        for workload in workloads:
            path = workload.materialize(directory)
            expected = workload.load_expected_variances(directory)
            results[workload] = {
                name: measure_implementation(name, path, expected) for name in names
            }
            yield [workload.name, *map(format_result, results[workload].values())]

    print_table(["seconds, peak memory, error", *names], iterate_results())
    return results


def _get_peak_megabytes():
    # On Linux, getrusage would also count the parent's memory at the time of the fork.
    with suppress(OSError):
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def compute_geometric_mean(values):
    return math.exp(np.mean(np.log(list(values))))


def print_table(header, rows):
    print("", "| " + " | ".join(header) + " |", "|---" * len(header) + "|", sep="\n")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def print_machine_info():
    import scipy.linalg  # noqa: F401
    from threadpoolctl import threadpool_info

    from streampca.machine import get_usable_cores, get_usable_memory

    processor = platform.processor()
    with suppress(OSError, IndexError):
        processor = (
            Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip(" \t:")
        )
    kernels = {f"{i['internal_api']} {i.get('architecture')}" for i in threadpool_info()}
    print(
        f"{processor}, {get_usable_cores()} cores, {get_usable_memory() / 1e9:.1f} GB; "
        f"{', '.join(kernels)}"
    )
    versions = [f"Python {platform.python_version()}"]
    for name in [
        "numpy",
        "scipy",
        "zarr",
        "dask",
        "scikit-learn",
        "scanpy",
        "scikit-learn-intelex",
        "dask-ml",
        "llvmlite",
    ]:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    print(", ".join(versions))
    if core_type := os.environ.get("OPENBLAS_CORETYPE"):
        print(f"OPENBLAS_CORETYPE={core_type} is set, which may slow every implementation.")


if __name__ == "__main__":
    from streampca.machine import get_usable_memory

    # A peer that is not out of core must raise MemoryError before the machine runs out.
    resource.setrlimit(resource.RLIMIT_DATA, (int(0.7 * get_usable_memory()),) * 2)
    print(json.dumps(time_job(*json.loads(sys.argv[1]))))
