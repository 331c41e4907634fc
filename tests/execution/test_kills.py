"""Real processes, killed and signaled at random times.

STREAMPCA_KILLS sets the number of kills in each test; 70 gives over 200 in all.
"""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import time

import numpy as np
import pytest
import zarr

import streampca as sp
from streampca.cli.commands import main
from streampca.sources.zarr.chunk_store import ChunkStore
from tests.helpers import COMMAND, assert_moments_match, create_rows, wait_until, write_zarr

KILL_COUNT = int(os.environ.get("STREAMPCA_KILLS", "6"))
X = create_rows(6000, 8, offset=1e9)
# The fork server preloads the imports, so that a kill interrupts the job itself.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    ["streampca.api.functions", "streampca.cli", "dask.threaded", "zarr", "pytest"]
)


def _run_child(ready, fetch_delay, function, arguments):
    # A shell makes a background job ignore SIGINT, and child processes inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fetch = ChunkStore.fetch
    ChunkStore.fetch = lambda *args, **kwargs: time.sleep(fetch_delay) or fetch(*args, **kwargs)
    ready.set()
    function(*arguments)


def start_process(function, *arguments, fetch_delay=0.0):
    """Return a process that is about to call ``function``. ``fetch_delay`` is in seconds."""
    ready = PROCESS_CONTEXT.Event()
    process = PROCESS_CONTEXT.Process(
        target=_run_child, args=(ready, fetch_delay, function, arguments), daemon=True
    )
    process.start()
    assert ready.wait(60)
    return process


def kill_process(process, timeout):
    """Kill it unless it exits within ``timeout`` seconds. Return whether it was still running."""
    process.join(timeout)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def wait_for_save(process, path):
    def get_mtime():
        with contextlib.suppress(FileNotFoundError):
            return path.stat().st_mtime_ns

    before = get_mtime()
    wait_until(lambda: get_mtime() != before or not process.is_alive())


def run_command(*arguments):
    main([*map(str, arguments)], standalone_mode=False)


@pytest.fixture
def path(tmp_path):
    return write_zarr(tmp_path / "x.zarr", X, (50, 5))


def test_kills_during_fit(path, tmp_path):
    rng, kill_count, unfinished_count = random.Random(1), 0, 0
    checkpoint, out = tmp_path / "run.npz", tmp_path / "m.npz"
    while kill_count < KILL_COUNT or not unfinished_count:
        options = ["--checkpoint", checkpoint, "--checkpoint-every", 0]
        options += ["--workers", rng.randint(1, 3)]
        process = start_process(run_command, "fit", path, "-o", out, *options, fetch_delay=0.002)
        if rng.random() < 0.8:
            wait_for_save(process, checkpoint)
        if kill_process(process, rng.uniform(0, 0.08)):
            kill_count += 1
            if checkpoint.exists():
                unfinished_count += (count := sp.load(checkpoint).count) < len(X)
                assert_moments_match(sp.load(checkpoint), X[:count])
        else:
            assert out.exists()
            checkpoint.unlink()
        if out.exists():
            assert_moments_match(sp.load(out), X)
    assert_moments_match(sp.accumulate(path, checkpoint=checkpoint), X)


def save_forever(path, feature_count):
    states = [sp.accumulate(create_rows(n, feature_count)) for n in (20, 30)]
    while True:
        sp.save(states[0], path)
        states.reverse()


def test_kills_during_save(tmp_path):
    rng, path = random.Random(2), tmp_path / "m.npz"
    for _ in range(KILL_COUNT):
        process = start_process(save_forever, path, 150)
        wait_for_save(process, path)
        assert kill_process(process, rng.uniform(0, 0.02))
        assert_moments_match(state := sp.load(path), create_rows(state.count, 150))
    sp.save(state, path)
    assert os.listdir(tmp_path) == ["m.npz"]


def update_in_steps(state, path):
    for stop_row in range(sp.load(state).count, len(X), 130):
        sp.update(state, path, rows=slice(stop_row + 130))


def test_kills_during_update(path, tmp_path):
    rng, kill_count, state = random.Random(3), 0, tmp_path / "m.npz"
    while kill_count < KILL_COUNT:
        if not state.exists():
            sp.update(state, path, rows=slice(10))
        wait_for_save(process := start_process(update_in_steps, state, path), state)
        kill_count += kill_process(process, rng.uniform(0, 0.08))
        assert_moments_match(model := sp.load(state), X[: model.count])
        if model.count == len(X):
            state.unlink()
    assert_moments_match(sp.update(state, path), X)
    assert sorted(os.listdir(tmp_path)) == ["m.npz", "x.zarr"]


@pytest.mark.parametrize("name", ["s.npy", "s.zarr"])
def test_kills_during_transform(path, tmp_path, name):
    rng, kill_count, model, out = random.Random(4), 0, sp.pca(X, 3), tmp_path / name
    sp.save(model, tmp_path / "m.npz")
    checkpoint = tmp_path / "run.npz"
    arguments = ["transform", tmp_path / "m.npz", path, "-o", out, "--checkpoint", checkpoint]
    while kill_count < KILL_COUNT // 3 or not out.exists():
        process = start_process(run_command, *arguments, "--checkpoint-every", 0, fetch_delay=0.002)
        wait_for_save(process, checkpoint)
        kill_count += kill_process(
            process, rng.uniform(0, 0.15) if kill_count < KILL_COUNT // 3 else 60
        )
        if out.exists():
            scores = np.load(out) if name == "s.npy" else zarr.open_array(out, mode="r")[...]
            np.testing.assert_allclose(scores, model.transform(X), rtol=0, atol=1e-13)


def transform_until_killed(out, marker):
    def generate_batches():
        yield X[:10]
        marker.touch()
        signal.pause()

    sp.pca(X, 3).transform(generate_batches(), out)


@pytest.mark.parametrize("name", ["s.npy", "s.zarr", "s.parquet", "s.nc"])
def test_rerun_removes_temporary_files_only_after_their_run_is_killed(tmp_path, name):
    (directory := tmp_path / "output").mkdir()
    model, marker = sp.pca(X, 3), tmp_path / "marker"
    process = start_process(transform_until_killed, directory / name, marker)
    try:
        wait_until(marker.exists)
        temporary_names = os.listdir(directory)
        assert any(name.endswith(".scores") for name in temporary_names)
        model.transform(X[:10], directory / name)
        assert sorted(os.listdir(directory)) == sorted([*temporary_names, name])
    finally:
        assert kill_process(process, 0)
    model.transform(X[:10], directory / name)
    assert os.listdir(directory) == [name]


def fit_with_progress_marker(path, checkpoint, marker):
    fetch = ChunkStore.fetch

    def fetch_and_mark(store, chunk, **options):
        if chunk[0] > 30:
            marker.touch()
            time.sleep(0.2)
        return fetch(store, chunk, **options)

    ChunkStore.fetch = fetch_and_mark
    run_command("fit", path, "--workers", 2, *(["--checkpoint", checkpoint] if checkpoint else []))


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_signal_saves_checkpoint_and_exits(path, tmp_path, signum, has_checkpoint):
    checkpoint, marker = tmp_path / "run.npz", tmp_path / "marker"
    process = start_process(fit_with_progress_marker, path, has_checkpoint and checkpoint, marker)
    wait_until(marker.exists)
    os.kill(process.pid, signum)
    process.join(60)
    assert process.exitcode == 128 + signum
    if has_checkpoint:
        assert 0 < sp.load(checkpoint).count < len(X)
        assert_moments_match(sp.accumulate(path, checkpoint=checkpoint), X)


def append_rows(path, start_row, stop_row):
    array, rng = zarr.open_array(path), random.Random(start_row)
    while start_row < stop_row:
        array.append(X[start_row : (start_row := min(stop_row, start_row + rng.randint(1, 300)))])
        time.sleep(0.02)


@pytest.mark.parametrize("chunks", [(50, 8), (50, 3)])
def test_update_is_correct_during_concurrent_appends(tmp_path, chunks):
    path, state = write_zarr(tmp_path / "x.zarr", X[:10], chunks), tmp_path / "m.npz"
    writer = start_process(append_rows, path, 10, len(X))
    while writer.is_alive():
        moments = sp.update(state, path).moments
        assert_moments_match(moments, X[next(iter(moments.manifest)).processed_rows.to_indices()])
    assert writer.exitcode == 0
    assert_moments_match(sp.update(state, path), X)


def crash_during_append(path):
    class CrashingStore(zarr.storage.WrapperStore):
        async def set(self, key, value):
            if key == "c/4/0":
                os.kill(os.getpid(), signal.SIGKILL)
            await super().set(key, value)

    with zarr.config.set({"async.concurrency": 1}):
        zarr.open_array(CrashingStore(zarr.storage.LocalStore(path))).append(X[120:330])


@pytest.mark.usefixtures("disable_settle_delay")
def test_update_after_writer_is_killed_during_append(tmp_path):
    path, state = write_zarr(tmp_path / "x.zarr", X[:120], (50, 8)), tmp_path / "m.npz"
    assert kill_process(start_process(crash_during_append, path), 60)
    assert zarr.open_array(path).shape[0] == 330
    assert_moments_match(sp.update(state, path), X[:200])
    start_process(append_rows, path, 330, 1000).join()
    with pytest.raises(sp.StreamPCAError, match=r"rows (200:250|250:300|200:330)"):
        sp.update(state, path)
    assert_moments_match(sp.update(state, path, absent="skip"), X[np.r_[:200, 330:1000]])


def test_concurrent_updates_lose_no_rows(tmp_path):
    state = tmp_path / "m.npz"
    for index, part in enumerate(np.split(X, 4)):
        write_zarr(tmp_path / f"{index}.zarr", part, (100, 8))
    processes = [
        start_process(run_command, "update", state, tmp_path / f"{n}.zarr", fetch_delay=0.02)
        for n in range(4)
    ]
    assert not any(kill_process(process, 60) for process in processes)
    assert_moments_match(sp.load(state), X)


def test_watch_resumes_after_restart(tmp_path):
    path, state = write_zarr(tmp_path / "x.zarr", X[:100]), tmp_path / "m.npz"
    options = ["-k", "2", "--watch", "--interval", "0.05", "--json"]
    arguments = [*COMMAND, "update", state, path, *options]
    for start_row, stop_row in (100, 500), (700, 900):
        append_rows(path, zarr.open_array(path).shape[0], start_row)
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as watcher:
            try:
                assert json.loads(watcher.stdout.readline())["count"] == start_row
                append_rows(path, start_row, stop_row)
                wait_until(lambda: sp.load(state).count == stop_row)  # noqa: B023
            finally:
                watcher.kill()
    assert_moments_match(sp.load(state), X[:900])
