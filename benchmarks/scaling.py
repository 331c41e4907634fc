"""What limits a pass on many cores, measured on any number of them."""

import itertools
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import dask.threaded
import numpy as np

import streampca as sp
from benchmarks.measurement import print_table, time_best_run
from benchmarks.workloads import CHUNK_BYTES, DENSE
from streampca.execution import passes
from streampca.machine import get_usable_cores

_SAMPLES_PER_SECOND, _SAMPLING_SECONDS = 200, 6
_MANY_WORKERS = 32


def _iterate_cases(directory, scale):
    """Yield a name, the size in chunks, and a function that opens the data."""
    for zarr_workload in (workload.scale(scale) for workload in DENSE[:2]):
        npy_workload = next(w.scale(scale) for w in DENSE[5:] if w.dtype == zarr_workload.dtype)
        npy_path = npy_workload.materialize(directory)
        sources = {
            "Zarr": zarr_workload.materialize(directory),
            ".npy": npy_path,
            "Parquet": _write_parquet(npy_path, npy_workload.chunk_row_count),
            "memory": npy_path,
        }
        for name, path in sources.items():
            label = f"{name} {npy_workload.name.removeprefix('npy ')}"
            yield label, npy_workload.nbytes / CHUNK_BYTES, str(path), name == "memory"


def _write_parquet(npy_path, row_group_size):
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (path := npy_path.with_suffix(".parquet")).exists():
        columns = {f"x{i}": column for i, column in enumerate(np.load(npy_path).T)}
        pq.write_table(pa.table(columns), path, row_group_size, use_dictionary=False)
    return path


def _create_job(path, is_in_memory):
    return partial(sp.accumulate, np.load(path) if is_in_memory else path, progress=False)


def count_calls(job):
    """Python and C calls on all threads."""
    counter = itertools.count()
    threading.setprofile_all_threads(lambda _, event, __: event.endswith("call") and next(counter))
    try:
        job()
    finally:
        threading.setprofile_all_threads(None)
    return next(counter)


def measure_driver_seconds(job):
    """CPU time for opening and planning on this thread, for scheduling, and for merging."""
    seconds = []

    def add_timer(function):
        def call_timed(*args, **keywords):
            start = time.thread_time()
            result = function(*args, **keywords)
            seconds.append(time.thread_time() - start)
            return result

        return call_timed

    with (
        patch.object(dask.threaded, "get", add_timer(dask.threaded.get)),
        patch.object(passes, "merge_outputs", add_timer(passes.merge_outputs)),
    ):
        add_timer(job)()
    return sum(seconds)


def measure_gil_share(path, is_in_memory, seconds):
    """The share of the workers' time in which one of them holds the GIL, or None without py-spy."""
    if not (py_spy := shutil.which("py-spy")):
        return None
    command = [sys.executable, "-m", "benchmarks.scaling", path, "1" * is_in_memory]
    root = Path(__file__).parents[1]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as process,
        tempfile.NamedTemporaryFile("r") as output,
    ):
        try:
            process.stdout.readline()
            options = "--gil", "--nonblocking", "--threads", "--format=raw", f"--pid={process.pid}"
            sampling = f"--rate={_SAMPLES_PER_SECOND}", f"--duration={seconds}"
            result = subprocess.run(
                [py_spy, "record", *options, *sampling, f"--output={output.name}"],
                capture_output=True,
            )
        finally:
            process.kill()
        stacks = Path(output.name).read_text().splitlines()
    count = sum(int(stack.rpartition(" ")[2]) for stack in stacks if "streampca_" in stack)
    return (
        None if result.returncode else count / (_SAMPLES_PER_SECOND * seconds * get_usable_cores())
    )


def run_scaling(directory, scale, peers):
    """Calls for each 16 MB, the workers' share of time with the GIL, and the driver's time."""

    def iterate_results():
        for label, chunk_count, path, is_in_memory in _iterate_cases(directory, scale):
            (job := _create_job(path, is_in_memory))()
            driver_seconds = (
                min(measure_driver_seconds(partial(job, workers=count)) for _ in range(3))
                for count in (2, _MANY_WORKERS)
            )
            seconds = round(_SAMPLING_SECONDS * scale)
            share = measure_gil_share(path, is_in_memory, seconds) if seconds else None
            yield (
                label,
                f"{count_calls(partial(job, workers=2)) / chunk_count:,.0f}",
                "" if share is None else f"{share:.1%}",
                *(f"{seconds * 1e3:.1f} ms" for seconds in driver_seconds),
            )

    header = "data", "calls for 16 MB", "GIL", "driver, 2 workers", f"{_MANY_WORKERS} workers"
    print_table(header, iterate_results())


def run_workers(directory, scale, peers):
    """Seconds for each value of `workers`, up to this machine's core count."""
    core_count = get_usable_cores()
    counts = sorted({core_count, *(2**i for i in range(core_count.bit_length()))})

    def iterate_results():
        for label, _, path, is_in_memory in _iterate_cases(directory, scale):
            job = _create_job(path, is_in_memory)
            times = [time_best_run(partial(job, workers=count))[0] for count in counts]
            yield label, *(f"{seconds:.3f}" for seconds in times), f"{times[0] / times[-1]:.1f}×"

    print_table(["data", *(f"workers={count}" for count in counts), "speedup"], iterate_results())


if __name__ == "__main__":
    repeat_job = _create_job(sys.argv[1], bool(sys.argv[2]))
    repeat_job()
    print("ready", flush=True)
    while True:
        repeat_job()
