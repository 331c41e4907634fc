"""The suites that run on this machine's threads."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import numpy as np

import streampca as sp
from benchmarks.lower_bounds import measure_lower_bound
from benchmarks.measurement import (
    compare_implementations,
    compute_geometric_mean,
    format_result,
    measure_implementation,
    print_table,
    time_best_run,
)
from benchmarks.workloads import COMPONENT_COUNT, DENSE, OFFSET, Workload, write_repeated_store
from streampca.machine import get_usable_cores, get_usable_memory

_STREAMPCA_NAMES = ["streampca", "streampca single"]
_OUT_OF_CORE_PEERS = ["dask.array.cov", "IncrementalPCA", "scanpy", "oneDAL", "dask-ml"]


def _select_implementations(peers):
    return _STREAMPCA_NAMES + [
        name for name in [*_OUT_OF_CORE_PEERS, "sklearn PCA in memory"] if name in peers
    ]


def run_dense(directory, scale, peers):
    """The top 10 components of each dense workload. The chart is saved in the data directory."""
    results = compare_implementations(
        [workload.scale(scale) for workload in DENSE], directory, _select_implementations(peers)
    )
    ratios = {
        workload: _compute_ratios(workload, measurements, directory)
        for workload, measurements in results.items()
    }
    header = list(next(iter(ratios.values())))
    rows = [
        [workload.name, *(f"{workload_ratios[name]:.2f}" for name in header)]
        for workload, workload_ratios in ratios.items()
    ]
    floats = [values for workload, values in ratios.items() if workload.dtype != "uint8"]
    for label, selected in ("geometric mean", ratios.values()), ("without 8-bit data", floats):
        means = (compute_geometric_mean(values[name] for values in selected) for name in header)
        rows.append([label, *(f"**{mean:.2f}**" for mean in means)])
    print_table(["time relative to streampca", *header], rows)
    _save_chart(results, directory / "dense.png")


def _compute_ratios(workload, measurements, directory):
    double_seconds, single_seconds = (measurements[name].seconds for name in _STREAMPCA_NAMES)
    ratios = {
        name: measurements[name].seconds / double_seconds
        for name in _OUT_OF_CORE_PEERS[:2]
        if measurements.get(name)
    }
    accurate_peer_seconds = [
        measurements[name].seconds
        for name in _OUT_OF_CORE_PEERS
        if measurements.get(name) and measurements[name].error < 1e-3
    ]
    if accurate_peer_seconds:
        ratios["fastest peer, same precision"] = min(accurate_peer_seconds) / (
            single_seconds if workload.dtype == "float32" else double_seconds
        )
        ratios["fastest peer, against double"] = min(accurate_peer_seconds) / double_seconds
    product_dtype = "f4" if workload.dtype == "uint8" else "f8"
    return ratios | {
        "lower bound": measure_lower_bound(
            workload.materialize(directory),
            workload.row_count,
            workload.feature_count,
            product_dtype,
        )
        / double_seconds
    }


def _save_chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    ax = figure.subplots()
    for name, marker in zip(next(iter(results.values())), "oosD^vPX", strict=False):
        times = [
            measurements[name].seconds if measurements[name] else np.nan
            for measurements in results.values()
        ]
        style = {"color": "black", "zorder": 3, "fillstyle": "none" if "single" in name else "full"}
        ax.plot(
            times,
            range(len(times)),
            marker,
            label=name,
            **style if name in _STREAMPCA_NAMES else {},
        )
    ax.set_yticks(range(len(results)), [workload.name for workload in results])
    ax.set(xscale="log", xlabel="seconds to the top 10 components (lower is better)")
    ax.invert_yaxis()
    ax.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def run_offset(directory, scale, peers):
    """Numerical error on data with a large constant offset."""
    compare_implementations(
        [workload.scale(scale) for workload in OFFSET], directory, _select_implementations(peers)
    )


def _create_chunk_aligned_workload(feature_count, dtype, scale, chunk_count=32):
    """About 0.5 GB, in whole chunks so that it can be repeated."""
    workload = Workload("zarr", 10**9, feature_count, dtype)
    if scale < 0.1:
        return workload.scale(1e-7)
    return Workload(
        "zarr", workload.chunk_row_count * max(1, int(chunk_count * scale)), feature_count, dtype
    )


def run_memory(directory, scale, peers):
    """Peak resident memory, and the same at ten times the rows."""

    def iterate_results():
        for feature_count, dtype in (
            (16, "float64"),
            (128, "float32"),
            (784, "uint8"),
            (1024, "float32"),
        ):
            workload = _create_chunk_aligned_workload(feature_count, dtype, scale)
            path = workload.materialize(directory)
            expected = workload.load_expected_variances(directory)
            small = measure_implementation("streampca", path, expected, 1)
            large = measure_implementation(
                "streampca", write_repeated_store(path, 10, directory / "tenfold.zarr"), expected, 1
            )
            shutil.rmtree(directory / "tenfold.zarr")
            changes = (
                f"{large.seconds / small.seconds:.1f}×",
                f"{large.megabytes / small.megabytes - 1:+.1%}",
            )
            yield workload.name, format_result(small), format_result(large), *changes

    print_table(
        ["workload", "original rows", "ten times the rows", "time", "memory"], iterate_results()
    )


def run_large(directory, scale, peers):
    """From a cold cache, a store 25% larger than memory. It needs that much disk space."""
    workload = _create_chunk_aligned_workload(128, "float32", scale)
    repeat_count = (
        int(1.25 * get_usable_memory() * scale / workload.nbytes / 0.92) + 1 if scale >= 0.1 else 2
    )
    path = write_repeated_store(
        workload.materialize(directory), repeat_count, directory / "large.zarr"
    )
    try:
        files = [file for file in path.rglob("*") if file.is_file()]
        _evict_from_page_cache(files)
        result = measure_implementation(
            "streampca", path, workload.load_expected_variances(directory), 1, cold_cache=True
        )
        _evict_from_page_cache(files)
        start = time.perf_counter()
        with ThreadPoolExecutor(get_usable_cores()) as pool:
            stored_bytes = sum(pool.map(lambda file: len(file.read_bytes()), files))
        disk_seconds = time.perf_counter() - start
    finally:
        shutil.rmtree(path)
    compute_seconds = repeat_count * measure_lower_bound(
        workload.materialize(directory), workload.row_count, workload.feature_count, "f8"
    )
    shape = f"{workload.row_count * repeat_count:,}×{workload.feature_count} {workload.dtype}"
    sizes = f"{workload.nbytes * repeat_count / 1e9:.1f} GB", f"{stored_bytes / 1e9:.1f} GB"
    lower_bounds = (
        f"{disk_seconds:.1f} s",
        f"{compute_seconds:.1f} s",
        f"{max(disk_seconds, compute_seconds) / result.seconds:.0%}",
    )
    header = [
        "store",
        "decoded",
        "on disk",
        "streampca",
        "disk read only",
        "compute lower bound",
        "efficiency",
    ]
    print_table(header, [[shape, *sizes, format_result(result), *lower_bounds]])


def _evict_from_page_cache(files):
    for file in files if hasattr(os, "posix_fadvise") else ():
        with open(file, "rb") as handle:
            os.fsync(handle.fileno())
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _update_with_batches(update, batches):
    for batch in batches:
        update(batch)


def _create_onedal_update(peers):
    if "oneDAL" not in peers or not find_spec("sklearnex"):
        return None
    from sklearnex.covariance import IncrementalEmpiricalCovariance

    return IncrementalEmpiricalCovariance().partial_fit


def run_small(directory, scale, peers):
    """Microseconds for one update, and for a whole small fit."""
    from sklearn.decomposition import PCA, IncrementalPCA

    rng, rows = np.random.default_rng(0), []
    for batch_row_count, feature_count in (1, 64), (100, 64), (256, 512):
        batch_count = max(2, int(scale * 40_000 / batch_row_count))
        batches = rng.standard_normal((batch_count, batch_row_count, feature_count))
        row = [f"update of {batch_row_count}×{feature_count}"]
        initial_batch = rng.standard_normal((COMPONENT_COUNT, feature_count))
        updates = sp.Accumulator().update, sp.StreamingPCA(COMPONENT_COUNT).partial_fit
        for update in (
            *updates,
            IncrementalPCA(COMPONENT_COUNT).fit(initial_batch).partial_fit,
            _create_onedal_update(peers),
        ):
            timed_batches = batches if update in updates else batches[:100]
            seconds = (
                update and time_best_run(partial(_update_with_batches, update, timed_batches))[0]
            )
            row.append(f"{seconds / len(timed_batches) * 1e6:,.1f}" if update else "")
        rows.append(row)
    datasets = rng.standard_normal((max(2, int(200 * scale)), 1000, 20))
    fits = partial(sp.pca, n_components=5), sp.StreamingPCA(5).fit, PCA(5).fit
    times = [
        time_best_run(partial(_update_with_batches, fit, datasets))[0] / len(datasets)
        for fit in fits
    ]
    rows.append(["fit of 1000×20", *(f"{seconds * 1e6:,.1f}" for seconds in times), ""])
    print_table(["µs", "Accumulator, pca", "StreamingPCA", "IncrementalPCA, PCA", "oneDAL"], rows)


def run_checkpoint(directory, scale, peers):
    """The overhead of checkpoints, at the default interval and at one second."""

    def iterate_results():
        for feature_count in 128, 512:
            workload = _create_chunk_aligned_workload(feature_count, "float32", scale)
            path = write_repeated_store(workload.materialize(directory), 6, directory / "long.zarr")
            checkpoint_path = directory / "run.npz"
            settings = (
                {},
                {"checkpoint": checkpoint_path},
                {"checkpoint": checkpoint_path, "checkpoint_every": 1},
            )
            times = [[], [], []]
            # Interleaved, so that variation in machine load affects all three settings equally.
            for _ in range(5):
                for samples, options in zip(times, settings, strict=True):
                    samples.append(time_best_run(partial(sp.accumulate, path, **options), 1)[0])
                    checkpoint_path.unlink(missing_ok=True)
            shutil.rmtree(path)
            baseline_seconds, *checkpoint_seconds = map(min, times)
            overheads = (f"{seconds / baseline_seconds - 1:+.1%}" for seconds in checkpoint_seconds)
            yield (
                f"zarr {6 * workload.row_count:,}×{workload.feature_count} float32",
                f"{baseline_seconds:.2f} s",
                *overheads,
            )

    print_table(
        ["workload", "no checkpoint", "default interval", "every second"], iterate_results()
    )
