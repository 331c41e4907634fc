"""The plan, its memory bound, and running it on threads."""

import threading
from functools import partial

import numpy as np
import pytest
import zarr
from dask.callbacks import Callback
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

import streampca as sp
from streampca.api.fitting import prepare_job
from streampca.execution.executors.threads import ThreadExecutor
from streampca.execution.passes import PartitionRunner
from streampca.execution.tasks.moments import create_scatter_task
from tests.helpers import (
    assert_moments_match,
    create_rows,
    measure_peak_bytes,
    open_counting_array,
    write_zarr,
)


def create_test_plan(source, **options):
    job, parsed = prepare_job(source, options)
    return ThreadExecutor(parsed).create_plan(job, create_scatter_task(job))


@given(
    st.lists(st.tuples(st.integers(0, 10**6), st.integers(500, 10**5)), min_size=1, max_size=4),
    st.integers(1, 16),
    st.integers(0, 10**5),
)
def test_partitions_cover_the_rows_once_and_share_no_chunk(shapes, workers, first_row):
    arrays = [zarr.create_array({}, shape=(n, 99), chunks=(h, 50), dtype="f4") for n, h in shapes]
    plan = create_test_plan(arrays, workers=workers, rows=slice(first_row, None))
    next_rows = {job_input.input_index: job_input.rows.start for job_input in plan.job.inputs}
    covered_count = 0
    for partition in plan.partitioning.iterate_partitions():
        assert partition.first_row == covered_count
        covered_count += partition.row_count
        for input_slice in partition.slices:
            assert input_slice.rows.start == next_rows[input_slice.input_index]
            next_rows[input_slice.input_index] = stop = input_slice.rows.stop
            assert (
                stop == shapes[input_slice.input_index][0]
                or stop % shapes[input_slice.input_index][1] == 0
            )
    assert covered_count == max(0, sum(n for n, _ in shapes) - first_row)


def test_same_plan_gives_bitwise_equal_results(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", create_rows(20_000), (100, 6))
    runs = [sp.accumulate(path, workers=4).scatter for _ in range(5)]
    assert all(np.array_equal(run, runs[0]) for run in runs)


@pytest.mark.parametrize(
    ("feature_count", "chunks", "options"),
    [
        (16, (20_000, 16), {}),
        (64, (10_000, 8), {}),
        (400, (500, 400), {}),
        (400, (500, 400), {"precision": "single"}),
        (64, (5000, 64), {"rows": slice(1, None, 2), "columns": slice(40), "missing": "drop"}),
    ],
)
@pytest.mark.parametrize("suffix", ["zarr", "npy"])
def test_run_stays_within_memory_budget(feature_count, chunks, options, suffix, tmp_path):
    x, path = create_rows(8_000_000 // feature_count, feature_count), tmp_path / f"x.{suffix}"
    np.save(path, x) if suffix == "npy" else write_zarr(path, x, chunks, compressors=None)
    model = sp.pca(path, 3, workers=4, **options)
    for budget in 25_000_000, 50_000_000:
        limits = {"memory": budget, "workers": 4}
        assert measure_peak_bytes(partial(sp.pca, path, 3, **limits, **options)) < budget
        transform = partial(model.transform, path, tmp_path / "s.zarr", **limits)
        assert measure_peak_bytes(transform) < budget


def test_worker_count_is_reduced_to_fit_the_budget():
    array = zarr.create_array({}, shape=(10**7, 1000), chunks=(31_250, 32), dtype="f4")
    workers = [
        create_test_plan(array, workers=16, memory=size).partitioning.sizing.worker_count
        for size in ("250MB", "1GB", "9GB")
    ]
    assert workers[0] == 1 < workers[1] < workers[2] == 16


def test_job_over_budget_is_refused_before_reading(tmp_path):
    array, reads = open_counting_array(
        write_zarr(tmp_path / "x.zarr", create_rows(50_000, 20), (50_000, 2))
    )
    with pytest.raises(MemoryError, match=r"needs [\d.]+ MB.*limit is 5 MB.*have 50,000 rows"):
        sp.pca(array, memory="5MB")
    with pytest.raises(MemoryError, match="pass out="):
        sp.pca(create_rows(50, 20)).transform(array, memory="5MB")
    assert not reads
    assert_moments_match(
        sp.accumulate(array, memory="5MB", columns=[0, 1]), create_rows(50_000, 20)[:, :2]
    )


def test_blas_thread_limits_are_restored():
    sp.accumulate(create_rows(), workers=2)
    before = [library["num_threads"] for library in threadpool_info()]
    with pytest.raises(sp.StreamPCAError):
        sp.accumulate(create_rows() * np.nan, workers=2)
    assert [library["num_threads"] for library in threadpool_info()] == before


def test_progress_bar_appears_only_if_requested(capsys):
    sp.accumulate(create_rows(), workers=2)
    assert capsys.readouterr() == ("", "")
    sp.accumulate(create_rows(), workers=2, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert all(part in err for part in ("100%", "500/500", "rows/s", "<00:00"))


def test_rounds_run_concurrently_and_merge_in_order(tmp_path, monkeypatch):
    path, run_partition = (
        write_zarr(tmp_path / "x.zarr", create_rows(4096)),
        PartitionRunner.__call__,
    )
    expected = sp.accumulate(path, workers=2, checkpoint=tmp_path / "a.npz")
    started, later_round_started = [], threading.Event()

    def delay_first_partition(runner, partition):
        started.append(partition.first_row)
        if len(started) > 2:
            later_round_started.set()
        assert partition.first_row or later_round_started.wait(20)
        return run_partition(runner, partition)

    monkeypatch.setattr(PartitionRunner, "__call__", delay_first_partition)
    with Callback() as user_callback:
        actual = sp.accumulate(path, workers=2, checkpoint=tmp_path / "b.npz")
        assert user_callback._callback in Callback.active
    np.testing.assert_array_equal(actual.scatter, expected.scatter)
