"""A lower bound on a job's time: decoding plus BLAS products, divided by the core count."""

import time
from pathlib import Path

import numcodecs
import numpy as np
import zarr
from threadpoolctl import threadpool_limits

from streampca.linalg.blas import add_products
from streampca.machine import get_usable_cores


def _time_fastest_run(call, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_product_seconds(row_count, feature_count, dtype):
    """Time syrk on one core, on rows that already have ``dtype`` and are in cache."""
    rows = (
        np.random.default_rng(0)
        .random((max(2048, 2**16 // feature_count), feature_count))
        .astype(dtype)
    )
    out = np.zeros((feature_count, feature_count), dtype)
    with threadpool_limits(1):
        return (
            _time_fastest_run(lambda: add_products(out, rows), 3 if feature_count > 1000 else 30)
            * row_count
            / len(rows)
        )


def measure_read_seconds(path):
    """Time one core reading every file and decoding compressed chunks."""
    path, decode = Path(path), None
    files = (
        [path]
        if path.is_file()
        else [f for f in path.rglob("*") if f.is_file() and f.suffix != ".json"]
    )
    if (path / "zarr.json").exists():
        array = zarr.open_array(path, mode="r")
        if array.shards:
            start = time.process_time()
            array[: array.shards[0]]
            return (time.process_time() - start) * array.shape[0] / array.shards[0]
        if array.compressors:
            decode = numcodecs.get_codec({"id": array.compressors[0].to_dict()["name"]}).decode
    sample = files[:: max(1, len(files) // 8 if len(files) < 1000 else 10)]
    buffer = bytearray(2**22)

    def read():
        for file in sample:
            with open(file, "rb", buffering=0) as handle:
                if decode:
                    decode(handle.read())
                while handle.readinto(buffer):
                    pass

    sizes = [sum(file.stat().st_size for file in group) for group in (files, sample)]
    return _time_fastest_run(read) * sizes[0] / sizes[1]


def measure_lower_bound(path, row_count, feature_count, dtype):
    return (
        measure_read_seconds(path) + measure_product_seconds(row_count, feature_count, dtype)
    ) / get_usable_cores()
