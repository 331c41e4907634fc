"""The cost of following sources: rows read again, the manifest's size and an update's overhead."""

import os
import tempfile
import time
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

import streampca as sp
from benchmarks.measurement import print_table
from streampca.execution.progress import ProgressTracker

_FEATURE_COUNT, _ROWS_PER_FILE = 8, 8
# Chunk files are hard links, to save disk space. File systems limit the links to one file.
_LINKS_PER_FILE = 1000


def _measure_update(state, source):
    """The CPU seconds of one update, and the rows that it reads."""
    row_counts = []
    with mock.patch.object(ProgressTracker, "advance", lambda _, count: row_counts.append(count)):
        start = time.process_time()
        sp.update(state, source, 2, on_change="replace")
    return time.process_time() - start, sum(row_counts)


def _iterate_corrections(directory, rng, rows_per_day):
    def write_day(day):
        columns = rng.normal(size=(_FEATURE_COUNT, rows_per_day))
        table = pa.table({f"x{index}": column for index, column in enumerate(columns)})
        pq.write_table(table, days / f"{day}.parquet")

    (days := directory / "days").mkdir()
    daily, fitted = directory / "daily.npz", directory / "fitted.npz"
    for day in range(365):
        write_day(day)
        if day % max(1, 100 // rows_per_day) == 0 or day == 364:
            sp.update(daily, days, 2)
    sp.save(sp.pca(days, 2), fitted)
    for age in None, 1, 7, 30, 180:
        if age:
            write_day(365 - age)
        shares = (_measure_update(state, days)[1] / 365 / rows_per_day for state in (fitted, daily))
        yield f"day {366 - age} of 365" if age else "none", *(f"{share:.1%}" for share in shares)


def _create_files(directory, rng, count):
    """Return the directory, and a function that adds one file."""

    def write_file(index=count):
        np.save(directory / f"{index}.npy", rng.normal(size=(_ROWS_PER_FILE, _FEATURE_COUNT)))

    directory.mkdir()
    for index in range(count):
        write_file(index)
    return directory, write_file


def _create_chunks(directory, rng, count):
    """Return the store, and a function that appends one chunk."""
    chunks = _ROWS_PER_FILE, _FEATURE_COUNT
    shape = count * _ROWS_PER_FILE, _FEATURE_COUNT
    array = zarr.create_array(
        directory, shape=shape, chunks=chunks, dtype="f8", zarr_format=2, compressors=None
    )
    for index in range(count):
        if index % _LINKS_PER_FILE:
            os.link(f"{directory}/{index - index % _LINKS_PER_FILE}.0", f"{directory}/{index}.0")
        else:
            rng.normal(size=chunks).tofile(f"{directory}/{index}.0")
    return directory, lambda: array.append(rng.normal(size=chunks))


def _iterate_overheads(directory, rng, scale):
    for name, count, create in ("files", 10**5, _create_files), ("chunks", 10**6, _create_chunks):
        count, state = max(1, int(count * scale)), directory / f"{name}.npz"
        source, append = create(directory / name, rng, count)
        first_seconds, _ = _measure_update(state, source)
        idle_seconds, idle_rows = _measure_update(state, source)
        append()
        append_seconds, _ = _measure_update(state, source)
        with zipfile.ZipFile(state) as archive:
            header_bytes = archive.getinfo("header.npy").compress_size
        yield (
            f"{count:,} {name}",
            f"{header_bytes / 1000:,.1f} kB",
            f"{first_seconds:.1f} s",
            f"{idle_seconds:.1f} s, {idle_rows} rows",
            f"{append_seconds:.1f} s",
        )


def run_updates(directory, scale, peers):
    """The share of rows read after one day is corrected, and CPU time with many small files."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=directory) as name:
        print_table(
            ["corrected", "state from one fit", "state from daily updates"],
            _iterate_corrections(Path(name), rng, max(1, int(1000 * scale))),
        )
        print_table(
            ["source", "manifest", "first update", "nothing new", "one more"],
            _iterate_overheads(Path(name), rng, scale),
        )
