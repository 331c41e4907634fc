"""Passes on a cluster of worker processes."""

import os
import sys

import dask.array as da
import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from distributed import Client

import streampca as sp
from streampca import errors
from streampca.api.fitting import prepare_job
from streampca.cli.commands import main
from streampca.execution.executors.distributed import partition_for_cluster
from streampca.execution.tasks.moments import create_scatter_task
from tests.helpers import assert_moments_match, create_rows, write_zarr

X = create_rows(4000, offset=1e9)


@pytest.fixture
def path(tmp_path):
    return write_zarr(tmp_path / "x.zarr", X, (50, 4))


def count_finished_tasks(cluster):
    """How many of our partition tasks and merges the workers have run."""
    prefixes = cluster.scheduler.task_prefixes
    return {
        name: sum(p.state_counts["memory"] for key, p in prefixes.items() if name in key)
        for name in ("streampca-partition", "streampca-merge")
    }


def test_every_source_type_runs_on_workers(client, cluster, path, tmp_path):
    np.save(tmp_path / "x.npy", X)
    chunked, weights = da.from_array(X, (500, 4)), np.arange(4000.0)
    read_only = X.view()
    read_only.flags.writeable = False
    for source in path, tmp_path / "x.npy", read_only, chunked, chunked[chunked[:, 0] > 0]:
        before = count_finished_tasks(cluster)
        assert_moments_match(sp.accumulate(source, client=client), X)
        assert all(count > before[name] for name, count in count_finished_tasks(cluster).items())
        moments = sp.accumulate(source, client=client, weights=weights, rows=slice(1, None, 2))
        assert_moments_match(moments, X[1::2], weights[1::2])


def test_transform_update_and_checkpoint_run_on_workers(client, path, tmp_path):
    model = sp.pca(path, 2, client=client, checkpoint=tmp_path / "run.npz", checkpoint_every=0)
    assert_moments_match(sp.load(tmp_path / "run.npz"), X)
    results = [model.transform(path, client=client)]
    for name, read in ("s.npy", np.load), ("s.zarr", zarr.open_array):
        model.transform(path, tmp_path / name, client=client)
        results.append(read(tmp_path / name)[...])
    for scores in results:
        np.testing.assert_allclose(scores, model.transform(X), rtol=0, atol=1e-13)
    sp.save(model, tmp_path / "m.npz")
    zarr.open_array(path).append(X[:777] + 1)
    assert_moments_match(sp.update(tmp_path / "m.npz", path, client=client), np.r_[X, X[:777] + 1])


@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_wide_solvers_run_on_workers(client, tmp_path, solver):
    x = create_rows(60, 600, 1e6)
    expected = sp.pca(x, 3, weights=np.arange(60))
    for source in write_zarr(tmp_path / "wide.zarr", x, (16, 250)), da.from_array(x, (25, 600)):
        model = sp.pca(source, 3, weights=np.arange(60), solver=solver, client=client)
        np.testing.assert_allclose(model.variances, expected.variances, rtol=1e-9)
    np.testing.assert_allclose(
        sp.pca(tmp_path / "wide.zarr", 3, solver=solver, client=client).variances,
        sp.pca(x, 3).variances,
        rtol=1e-9,
    )


def test_missing_values_are_reconciled_between_workers(client, tmp_path):
    x = X.copy()
    x[:, 1] = x[:2500, 3] = np.nan
    path = write_zarr(tmp_path / "missing.zarr", x, (500, 6))
    moments = sp.accumulate(path, missing="drop", client=client)
    assert_moments_match(moments.select(~moments.masked), np.delete(x[2500:], 1, axis=1))
    with pytest.raises(sp.StreamPCAError, match="NaN at row .*, column 3"):
        sp.accumulate(path, client=client)


def test_command_line_accepts_scheduler_address(cluster, path, tmp_path):
    arguments = [
        "fit",
        str(path),
        "-o",
        str(tmp_path / "m.npz"),
        "--scheduler",
        cluster.scheduler_address,
    ]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert_moments_match(sp.load(tmp_path / "m.npz"), X)


def test_default_client_is_used_for_data_that_workers_can_read(cluster, path):
    with Client(cluster) as client:
        for source, expects_cluster in (path, True), (da.from_array(X, 500), True), (X, False):
            before = count_finished_tasks(cluster)
            assert_moments_match(sp.accumulate(source), X)
            assert (count_finished_tasks(cluster) != before) == expects_cluster
        assert_moments_match(client.submit(sp.accumulate, path).result(30), X)


def test_persisted_blocks_are_reduced_on_their_own_workers(cluster):
    def get_received_bytes(dask_worker):
        return sum(transfer["total"] for transfer in dask_worker.transfer_incoming_log)

    with Client(cluster) as client:
        array = da.random.default_rng(0).random((400_000, 16), chunks=(10_000, 16)).persist()
        expected = np.concatenate(client.gather(client.compute(list(array.to_delayed().flat))))
        assert all(client.has_what().values())
        before = sum(client.run(get_received_bytes).values())
        assert_moments_match(sp.accumulate(array), expected)
        transferred_bytes = sum(client.run(get_received_bytes).values()) - before
    assert 0 < transferred_bytes < array.nbytes / 100


def test_rewritten_data_is_not_served_from_a_cache(client, path):
    sp.accumulate(path, client=client)
    zarr.open_array(path)[...] = X * 2
    assert_moments_match(sp.accumulate(path, client=client), X * 2)


def test_killed_worker_does_not_change_the_result(client, path, tmp_path):
    expected, marker = sp.accumulate(path, client=client), tmp_path / "crashed"

    def install_crash_on_fetch():
        from streampca.sources.zarr.chunk_store import ChunkStore

        fetch = ChunkStore.fetch

        def fetch_or_crash(store, chunk, **options):
            if chunk == (55, 1) and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), 9)
            return fetch(store, chunk, **options)

        ChunkStore.fetch = fetch_or_crash

    client.run(install_crash_on_fetch)
    moments = sp.accumulate(path, client=client)
    assert marker.exists()
    assert_moments_match(moments, X)
    np.testing.assert_array_equal(moments.scatter, expected.scatter)
    client.restart()


def test_errors_from_workers_name_their_cause(client, path):
    zarr.open_array(path)[3333, 5] = np.nan
    with pytest.raises(sp.StreamPCAError, match="NaN at row 3333, column 5"):
        sp.accumulate(path, client=client)


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
def test_error_when_worker_cannot_read_the_path(client, path, monkeypatch):
    # This path resolves to the store only in the process that changed its working directory.
    monkeypatch.chdir(path.parent)
    np.save("x.npy", X)
    for name in "x.zarr", "x.npy":
        with pytest.raises(sp.StreamPCAError, match="this worker cannot see it"):
            sp.accumulate(f"/proc/self/cwd/{name}", client=client, absent="fill")


def test_error_when_worker_lacks_the_package(client, path):
    worker = min(client.scheduler_info()["workers"])
    client.run(exec, "import sys; sys.modules['streampca'] = None", workers=[worker])
    try:
        with pytest.raises(sp.StreamPCAError, match=f"lacks streampca: {worker}"):
            sp.accumulate(path, client=client)
    finally:
        client.restart()


def test_plan_for_100_terabytes_has_bounded_rounds(tmp_path):
    row_count = 10**14 // (768 * 4)
    zarr.create_array(
        tmp_path / "huge.zarr", shape=(row_count, 768), chunks=(5461, 768), dtype="f4"
    )
    job, options = prepare_job(tmp_path / "huge.zarr", {})
    plan = partition_for_cluster(job, create_scatter_task(job), [1] * 1000, 4 * 10**9, options)
    sizes = [
        (len(partitions), sum(partition.row_count for partition in partitions))
        for partitions in plan.iterate_rounds()
    ]
    assert max(count for count, _ in sizes) == 2 * 1000
    assert sum(size for _, size in sizes) == row_count


def test_every_error_type_is_picklable_from_a_worker(client):
    def raise_error(error_type):
        raise error_type("the cause")

    error_types = [
        error_type
        for error_type in vars(errors).values()
        if isinstance(error_type, type) and issubclass(error_type, ValueError)
    ]
    for error_type in error_types:
        with pytest.raises(error_type, match="^the cause$"):
            client.submit(raise_error, error_type).result()
    assert len(error_types) > 5
