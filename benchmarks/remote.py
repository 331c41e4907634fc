"""The suites that need other processes: a Dask cluster and an S3 server, both on loopback."""

import logging
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import zarr

import streampca as sp
from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.measurement import compute_relative_error, print_table, time_best_run
from benchmarks.workloads import COMPONENT_COUNT, DENSE

_CLUSTER_PEERS = ("dask.array.cov", "dask-ml", "scanpy")
_BARE_REQUEST_COUNT = 64


def _pop_received_bytes(dask_worker):
    total = sum(transfer["total"] for transfer in dask_worker.transfer_incoming_log)
    dask_worker.transfer_incoming_log.clear()
    return total


def run_cluster(directory, scale, peers):
    """A cluster of two processes, compared with two local threads and with peers on the cluster."""
    import dask
    from distributed import Client, LocalCluster

    workloads = [workload.scale(scale) for workload in DENSE if workload.file_format == "zarr"]
    run_streampca = IMPLEMENTATIONS["streampca"]()
    thread_seconds = {
        workload: time_best_run(
            partial(run_streampca, workload.materialize(directory), COMPONENT_COUNT)
        )[0]
        for workload in workloads
    }
    calls = {"streampca": run_streampca}
    for name in (name for name in _CLUSTER_PEERS if name in peers):
        try:
            calls[name] = IMPLEMENTATIONS[name]()
        except ModuleNotFoundError:
            continue

    def measure_call(client, call, workload):
        def run_once():
            client.run(_pop_received_bytes)
            start = time.perf_counter()
            variances = call(workload.materialize(directory), COMPONENT_COUNT)
            return (
                time.perf_counter() - start,
                sum(client.run(_pop_received_bytes).values()),
                variances,
            )

        runs = []
        time_best_run(lambda: runs.append(run_once()))
        return min(runs, key=lambda run: run[0])

    def iterate_results(client):
        for workload in workloads:
            runs = [measure_call(client, call, workload) for call in calls.values()]
            expected = workload.load_expected_variances(directory)
            columns = [
                f"{seconds:.2f} s, {transferred_bytes / 1e6:,.2f} MB, "
                f"{compute_relative_error(variances, expected):.0e}"
                for seconds, transferred_bytes, variances in runs
            ]
            yield (
                workload.name,
                f"{thread_seconds[workload]:.2f} s",
                f"{runs[0][0] / thread_seconds[workload]:.2f}",
                *columns,
            )

    environment = dict(os.environ)
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        warnings.catch_warnings(action="ignore"),
        dask.config.set({"distributed.admin.low-level-log-length": None}),
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as workers,
        Client(workers) as client,
    ):
        header = [
            "seconds, transferred between workers, error",
            "streampca on threads",
            "cluster / threads",
        ]
        print_table([*header, *calls], iterate_results(client))
    # The cluster limits BLAS threads through this process's environment.
    os.environ.clear()
    os.environ.update(environment)


def run_plan(directory, scale, peers):
    """Planning 100 TB for 1,000 workers, from the metadata alone."""
    from streampca.api.fitting import prepare_job
    from streampca.execution.executors.distributed import CONCURRENT_ROUNDS, partition_for_cluster
    from streampca.execution.executors.graph import build_round_graph
    from streampca.execution.tasks.moments import create_scatter_task

    def iterate_results():
        for total_bytes in 10**13, 10**14:
            shape, path = (int(total_bytes * scale) // (768 * 4), 768), directory / "unwritten.zarr"
            zarr.create_array(path, shape=shape, chunks=(5208, 768), dtype="f4", overwrite=True)
            start = time.perf_counter()
            job, options = prepare_job(path, {})
            partitioning = partition_for_cluster(
                job, create_scatter_task(job), [1] * 1000, 4 * 10**9, options
            )
            task_counts = [
                len(build_round_graph(partitions, repr, repr, {})[0])
                for partitions in partitioning.iterate_rounds()
            ]
            seconds = time.perf_counter() - start
            max_in_flight = CONCURRENT_ROUNDS * max(task_counts)
            yield (
                f"{total_bytes * scale / 1e12:g} TB",
                f"{seconds:.1f} s",
                f"{sum(task_counts):,}",
                f"{max_in_flight:,}",
            )

    print_table(
        ["float32, 768 features", "graph construction time", "tasks", "maximum in flight"],
        iterate_results(),
    )


def _serve_s3(port, delay):
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = DomainDispatcherApplication(create_backend_app)

    def delayed_app(request, respond):
        time.sleep(delay.value)
        return app(request, respond)

    server = make_server("127.0.0.1", 0, delayed_app, threaded=True)
    port.value = server.port
    server.serve_forever()


def _fetch_objects(fs, paths):
    """Download known objects concurrently, and discard them without decoding."""
    with ThreadPoolExecutor(_BARE_REQUEST_COUNT) as pool:
        return sum(pool.map(lambda path: len(fs.cat_file(path)), paths))


def run_s3(directory, scale, peers):
    """Reading from an S3 server, against a bare fetch, with and without 50 ms for each request."""
    import fsspec

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    context = multiprocessing.get_context("spawn")
    port, delay = context.Value("i", 0), context.Value("d", 0.0)
    server = context.Process(target=_serve_s3, args=(port, delay), daemon=True)
    server.start()
    while not port.value and server.is_alive():
        time.sleep(0.05)
    options = {"key": "bench", "secret": "bench", "endpoint_url": f"http://127.0.0.1:{port.value}"}
    options["client_kwargs"] = {"region_name": "eu-west-1"}

    def iterate_results():
        # With max_concurrency=1, s3fs sends no HEAD before a GET.
        connections = {"max_pool_connections": _BARE_REQUEST_COUNT}
        fs = fsspec.filesystem("s3", max_concurrency=1, config_kwargs=connections, **options)
        workload = DENSE[1].scale(scale)
        fs.mkdir("bench")
        data = zarr.open_array(workload.materialize(directory), mode="r")[...]
        for chunk_row_count, shards in (
            (workload.chunk_row_count, None),
            (workload.chunk_row_count // 16, None),
            (2048, 2048 * 4),
        ):
            delay.value, url = 0.0, f"s3://bench/{chunk_row_count}-{shards}.zarr"
            layout = {
                "chunks": (chunk_row_count, workload.feature_count),
                "shards": shards and (shards, workload.feature_count),
            }
            zarr.create_array(url, data=data, storage_options=options, **layout)
            fit = partial(sp.pca, url, COMPONENT_COUNT, storage_options=options)
            fetch, columns = partial(_fetch_objects, fs, fs.find(url)), []
            for delay.value in 0.0, 0.05:
                (seconds, model), fetch_seconds = time_best_run(fit), time_best_run(fetch)[0]
                columns += [f"{seconds:.2f} s", f"{seconds / fetch_seconds:.2f}"]
            delay.value = 0.0
            fs.rm(url, recursive=True)
            chunk = f"{chunk_row_count * workload.feature_count * 4 / 1e6:.0f} MB" + (
                " in shards" if shards else ""
            )
            expected = workload.load_expected_variances(directory)
            relative_error = f"{compute_relative_error(model.variances, expected):.0e}"
            yield workload.name, chunk, *columns, relative_error

    try:
        ratio = "fit / bare fetch"
        print_table(
            ["workload", "chunks", "no delay", ratio, "50 ms per request", ratio, "error"],
            iterate_results(),
        )
    finally:
        server.kill()
        server.join()
