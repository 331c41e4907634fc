"""Each table format, compared with a plain read of the same file by its library."""

import gzip
import shutil
from functools import partial

import numpy as np

import streampca as sp
from benchmarks.measurement import print_table, time_best_run
from benchmarks.workloads import Workload

_FILE_COUNT = 10_000


def _create_scalar_table(values):
    import pyarrow as pa

    return pa.table(list(np.ascontiguousarray(values.T)), [f"x{i}" for i in range(values.shape[1])])


def _create_list_table(values):
    import pyarrow as pa

    offsets = np.arange(0, values.size + 1, values.shape[1])
    return pa.table(
        {"id": np.arange(len(values)), "emb": pa.ListArray.from_arrays(offsets, values.ravel())}
    )


def _write_parquet(data, path, **options):
    import pyarrow.parquet as pq

    pq.write_table(data, path, **options)


def _write_arrow(data, path):
    import pyarrow as pa

    with pa.ipc.new_file(str(path), data.schema) as writer:
        writer.write_table(data, max_chunksize=2**16)


def _write_csv(data, path):
    from pyarrow import csv

    opener = partial(gzip.open, compresslevel=1) if path.suffix == ".gz" else open
    with opener(path, "wb") as file:
        csv.write_csv(data, file)


def _write_directory(write, data, path):
    path.mkdir()
    file_row_count = max(100, len(data) // _FILE_COUNT)
    for start in range(0, len(data), file_row_count):
        write(data.slice(start, file_row_count), path / f"{start}{path.suffix}")


def _read_parquet(path):
    import pyarrow.parquet as pq

    return pq.read_table(path)


def _read_arrow(path):
    import pyarrow as pa

    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def _read_csv(path):
    import duckdb

    with duckdb.connect() as database:
        pattern = str(path / "*.csv" if path.is_dir() else path)
        return database.read_csv(pattern).to_arrow_table()


def _create_cases():
    """Return the name, suffix, shape and dtype, table factory, writer and reader of each case."""
    write_row_groups = partial(_write_parquet, row_group_size=2**16)
    write_one_row_group = partial(_write_parquet, row_group_size=2**26)
    write_parquet_files, write_csv_files = (
        partial(_write_directory, write) for write in (_write_parquet, _write_csv)
    )
    narrow_spec, wide_spec, csv_spec = (
        (4_000_000, 16, "float64"),
        (500_000, 128, "float32"),
        (1_000_000, 16, "float32"),
    )
    list_spec = 100_000, 768, "float32"
    return [
        ("Parquet", "parquet", narrow_spec, _create_scalar_table, write_row_groups, _read_parquet),
        ("Parquet", "parquet", wide_spec, _create_scalar_table, write_row_groups, _read_parquet),
        (
            "Parquet, one row group",
            "parquet",
            wide_spec,
            _create_scalar_table,
            write_one_row_group,
            _read_parquet,
        ),
        (
            "Parquet, lists",
            "parquet",
            list_spec,
            _create_list_table,
            write_row_groups,
            _read_parquet,
        ),
        (
            "Parquet, small files",
            "parquet",
            csv_spec,
            _create_scalar_table,
            write_parquet_files,
            _read_parquet,
        ),
        ("Arrow IPC", "arrow", wide_spec, _create_scalar_table, _write_arrow, _read_arrow),
        ("Arrow IPC, lists", "arrow", list_spec, _create_list_table, _write_arrow, _read_arrow),
        ("CSV", "csv", csv_spec, _create_scalar_table, _write_csv, _read_csv),
        ("CSV, gzip", "csv.gz", csv_spec, _create_scalar_table, _write_csv, _read_csv),
        ("CSV, small files", "csv", csv_spec, _create_scalar_table, write_csv_files, _read_csv),
    ]


def run_tables(directory, scale, peers):
    """Accumulating each format, compared with a plain read (DuckDB for CSV) plus in-memory time."""

    def iterate_results():
        for name, suffix, shape, create_table, write, read in _create_cases():
            workload = Workload(suffix, *shape).scale(scale)
            values = np.concatenate([*workload.iterate_batches()])
            path = directory / f"table.{suffix}"
            write(create_table(values), path)
            try:
                read_seconds = time_best_run(partial(read, path), 7)[0]
                streaming_seconds, moments = time_best_run(partial(sp.accumulate, path), 7)
            finally:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            in_memory_seconds, expected = time_best_run(partial(sp.accumulate, values), 7)
            error = np.abs(moments.variance() / expected.variance() - 1).max()
            times = (
                f"{seconds:.2f} s"
                for seconds in (read_seconds, in_memory_seconds, streaming_seconds)
            )
            size = workload.name.partition(" ")[2]
            yield (
                name,
                size,
                *times,
                f"{streaming_seconds / (read_seconds + in_memory_seconds):.2f}",
                f"{error:.0e}",
            )

    header = [
        "format",
        "data",
        "plain read",
        "in memory",
        "streampca",
        "ratio to their sum",
        "error",
    ]
    print_table(header, iterate_results())
