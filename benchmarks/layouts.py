"""Shapes, layouts, options and interfaces other than those of the dense suite."""

import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import zarr

import streampca as sp
from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.lower_bounds import measure_lower_bound
from benchmarks.measurement import print_table, time_best_run
from benchmarks.workloads import Workload


def _generate_rows(scale, feature_count, dtype="float32"):
    workload = Workload("zarr", 64_000_000 // feature_count, feature_count, "float32").scale(scale)
    rows = np.concatenate(list(workload.iterate_batches()))
    return (rows * 100 if dtype == "int16" else rows).astype(dtype, copy=False)


def _write_zarr(directory, rows, chunk_row_count=None, **layout):
    chunk_row_count = min(len(rows), chunk_row_count or 16_000_000 // rows[0].nbytes)
    layout = {"chunks": (chunk_row_count, rows.shape[1])} | layout
    zarr.create_array(directory / "x.zarr", data=rows, overwrite=True, **layout)
    return directory / "x.zarr"


def _write_npy(directory, rows):
    np.save(directory / "x.npy", rows)
    return directory / "x.npy"


def _write_npy_files(directory, rows):
    (directory / "files").mkdir()
    for index, part in enumerate(np.array_split(rows, min(10_000, len(rows) // 10))):
        np.save(directory / "files" / f"{index}.npy", part)
    return directory / "files"


def _insert_missing_values(rows, fraction):
    rows = rows.copy()
    rows.ravel()[np.random.default_rng(0).integers(rows.size, size=int(fraction * rows.size))] = (
        np.nan
    )
    return rows


def _iterate_cases(directory, scale):
    """Yield the name, rows, stored path and fit options of each case."""
    for feature_count in 5, 37, 200, 1000, 2500:
        yield (
            f"{feature_count:,} columns",
            (rows := _generate_rows(scale, feature_count)),
            _write_zarr(directory, rows),
            {},
        )
    for dtype in "float16", "int16":
        yield dtype, (rows := _generate_rows(scale, 100, dtype)), _write_zarr(directory, rows), {}
    rows = _generate_rows(scale, 100)
    yield "chunks of 100 rows", rows, _write_zarr(directory, rows, 100), {}
    yield "chunks of 7,919 rows", rows, _write_zarr(directory, rows, 7919), {}
    tall = np.tile(rows, (4, 1))
    yield "chunks of 500 MB", tall, _write_zarr(directory, tall, len(tall) // 2), {}
    del tall
    yield "automatic chunks", rows, _write_zarr(directory, rows, chunks="auto"), {}
    shards = {"chunks": (100, rows.shape[1]), "shards": (200, rows.shape[1])}
    if scale >= 0.1:
        shards = {"chunks": (2000, 100), "shards": (80_000, 100)}
    yield "shards", rows, _write_zarr(directory, rows, **shards), {}
    yield (
        "Blosc",
        rows,
        _write_zarr(directory, rows, compressors=zarr.codecs.BloscCodec(cname="lz4")),
        {},
    )
    yield "Fortran-order .npy", rows, _write_npy(directory, np.asfortranarray(rows)), {}
    yield "10,000 .npy files", rows, _write_npy_files(directory, rows), {}
    yield "weights", rows, _write_zarr(directory, rows), {"weights": np.linspace(1, 2, len(rows))}
    missing_values_path = _write_zarr(directory, _insert_missing_values(rows, 1e-3))
    for missing in "drop", "mean":
        yield f'missing="{missing}"', rows, missing_values_path, {"missing": missing}
    yield (
        "a third of the columns masked",
        rows,
        _write_zarr(directory, np.where(np.arange(rows.shape[1]) % 3, rows, np.nan)),
        {},
    )


def run_breadth(directory, scale, peers):
    """Seconds for 64 million values; 100 columns of float32 in 16 MB Zarr chunks by default."""
    (directory := directory / "breadth").mkdir(exist_ok=True)
    peer = IMPLEMENTATIONS["dask.array.cov"]()

    def iterate_results():
        for name, rows, path, options in _iterate_cases(directory, scale):
            streampca_seconds = time_best_run(partial(sp.pca, path, 3, **options))[0]
            lower_bound = measure_lower_bound(path, *rows.shape, "f8")
            is_comparable = (
                not options and path.suffix and "masked" not in name and "dask.array.cov" in peers
            )
            peer_seconds = time_best_run(partial(peer, path, 3))[0] if is_comparable else None
            peer_columns = (
                (f"{peer_seconds:.2f}", f"{peer_seconds / streampca_seconds:.1f}×")
                if peer_seconds
                else ("", "")
            )
            yield (
                name,
                f"{streampca_seconds:.2f}",
                f"{lower_bound:.2f}",
                f"{lower_bound / streampca_seconds:.0%}",
                *peer_columns,
            )

    try:
        print_table(
            ["case", "streampca", "lower bound", "efficiency", "dask.array.cov", "ratio"],
            iterate_results(),
        )
    finally:
        shutil.rmtree(directory)


def _run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def _accumulate_batches(accumulator, rows):
    for start in range(0, len(rows), 1000):
        accumulator.update(rows[start : start + 1000])
    return accumulator.moments


def _transform_with_sklearn(sklearn_model, source, target):
    array = zarr.open_array(source, mode="r")
    scores = np.lib.format.open_memmap(
        target, "w+", "f4", (array.shape[0], sklearn_model.n_components)
    )
    for start in range(0, len(scores), array.chunks[0]):
        scores[start : start + array.chunks[0]] = sklearn_model.transform(
            array[start : start + array.chunks[0]]
        )
    scores.flush()


def _save_with_fsync(path, matrix):
    with open(path, "wb") as file:
        np.savez(file, matrix)
        os.fsync(file.fileno())


def run_interfaces(directory, scale, peers):
    """Seconds for each interface on 640,000×100 float32, and for the closest alternative."""
    from sklearn.decomposition import PCA, IncrementalPCA

    (directory := directory / "interfaces").mkdir(exist_ok=True)
    rows = _generate_rows(scale, 100)
    path, small_path, window = (
        _write_zarr(directory, rows),
        _write_npy(directory, rows[:1000, :20]),
        len(rows) // 10,
    )
    model, sklearn_model = sp.pca(rows, 10), PCA(10).fit(rows)
    wide_moments = sp.accumulate(
        rows.ravel()[: 40 * (4096 if scale >= 0.1 else 32)].reshape(40, -1)
    )
    script = "import sys, numpy, zarr; from sklearn.decomposition import PCA; PCA(10).fit({})"
    comparisons = {
        "pca, in memory": (partial(sp.pca, rows, 10), "PCA", partial(PCA(10).fit, rows)),
        "the same, single precision": (
            partial(sp.pca, rows, 10, precision="single"),
            "PCA",
            partial(PCA(10).fit, rows),
        ),
        "StreamingPCA.fit": (
            partial(sp.StreamingPCA(10).fit, rows),
            "PCA",
            partial(PCA(10).fit, rows),
        ),
        "Accumulator, 1,000 rows per batch": (
            lambda: _accumulate_batches(sp.Accumulator(), rows),
            "IncrementalPCA",
            partial(IncrementalPCA(10, batch_size=1000).fit, rows),
        ),
        "the same, with half_life": (
            lambda: _accumulate_batches(sp.Accumulator(half_life=window), rows),
            "no decay",
            lambda: _accumulate_batches(sp.Accumulator(), rows),
        ),
        "the same, with a window": (
            lambda: _accumulate_batches(sp.Accumulator(window=window), rows),
            "no window",
            lambda: _accumulate_batches(sp.Accumulator(), rows),
        ),
        "transform, in memory": (
            partial(model.transform, rows),
            "PCA",
            partial(sklearn_model.transform, rows),
        ),
        "transform, Zarr to .npy": (
            partial(model.transform, path, directory / "s.npy"),
            "PCA by chunks",
            partial(_transform_with_sklearn, sklearn_model, path, directory / "t.npy"),
        ),
        "monitor, in memory": (
            partial(model.monitor, rows),
            "PCA.score_samples",
            partial(sklearn_model.score_samples, rows),
        ),
        "save, 4,096 features": (
            partial(sp.save, wide_moments, directory / "m.npz"),
            "numpy.savez, synced",
            partial(_save_with_fsync, directory / "n.npz", wide_moments.scatter),
        ),
        "load, 4,096 features": (
            partial(sp.load, directory / "m.npz"),
            "numpy.load",
            lambda: np.load(directory / "n.npz")["arr_0"],
        ),
        "streampca fit": (
            partial(_run_python, "-m", "streampca", "fit", path, "-k", 10),
            "a script with PCA",
            partial(_run_python, "-c", script.format("zarr.open_array(sys.argv[1])[:]"), path),
        ),
        "streampca fit, 1000×20": (
            partial(_run_python, "-m", "streampca", "fit", small_path, "-k", 10),
            "a script with PCA",
            partial(_run_python, "-c", script.format("numpy.load(sys.argv[1])"), small_path),
        ),
        "streampca --help": (
            partial(_run_python, "-m", "streampca", "--help"),
            "Python startup",
            partial(_run_python, "-c", ""),
        ),
        "import streampca": (
            partial(_run_python, "-c", "import streampca"),
            "Python startup",
            partial(_run_python, "-c", ""),
        ),
    }

    def iterate_results():
        for name, (call, baseline_name, baseline_call) in comparisons.items():
            times = [
                time_best_run(function, 3 if scale >= 0.1 else 1)[0]
                for function in (call, baseline_call)
            ]
            yield (
                name,
                f"{times[0]:.3f}",
                baseline_name,
                f"{times[1]:.3f}",
                f"{times[1] / times[0]:.2f}×",
            )

    try:
        print_table(["job", "streampca", "baseline", "baseline time", "ratio"], iterate_results())
    finally:
        shutil.rmtree(directory)
